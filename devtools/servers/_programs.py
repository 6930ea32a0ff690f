"""Finding a server's program: on this machine, or else in conda-forge."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

DOWNLOADS = Path(__file__).resolve().parents[2] / ".servers"


class Unavailable(RuntimeError):
    """A program that the tests need is not on this machine and could not be fetched."""


def find_program(name: str, *, package: str, folders: Iterable[Path] = ()) -> Path:
    """Look in `folders`, then on PATH, then install `package`, which is a conda match spec."""
    search_path = os.pathsep.join([*map(str, folders), *os.get_exec_path()])
    if found := shutil.which(name, path=search_path):
        return Path(found)
    return fetch(package) / "bin" / name


def fetch(package: str) -> Path:
    """Install `package` once, whichever of several processes asks first, and return its prefix."""
    prefix = DOWNLOADS / re.sub(r"[^\w.]+", "-", package).strip("-.")
    complete = prefix / ".complete"
    if complete.exists():
        return prefix
    DOWNLOADS.mkdir(exist_ok=True)
    with open(DOWNLOADS / f"{prefix.name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            shutil.rmtree(prefix, ignore_errors=True)
            _install_in_child(package, prefix)
            complete.touch()
    return prefix


def _install_in_child(package: str, prefix: Path) -> None:
    # rattler leaves native threads running, which a caller that forks afterwards must not inherit.
    print(f"Fetching {package} from conda-forge into {prefix}", file=sys.stderr)
    installer = Path(__file__).with_name("_conda_install.py")
    result = subprocess.run(
        [sys.executable, "-I", installer, package, prefix, DOWNLOADS / "cache"],
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        raise Unavailable(
            f"{package} is not on this machine, and fetching it from conda-forge failed. "
            f"Install it and put it on PATH.\n{result.stderr[-1000:]}"
        )
