"""`python -m devtools.make_venv FOLDER`: a virtual environment whose pip understands dependency groups.

This runs before anything is installed, so it uses the standard library alone.
"""

import importlib.util
import subprocess
import sys
import venv
from pathlib import Path

PIP = "pip>=25.1"


def make_venv(folder: Path) -> None:
    python = str(folder / "bin" / "python")
    install = ["install", "--quiet", "--disable-pip-version-check", PIP]
    has_ensurepip = importlib.util.find_spec("ensurepip") is not None
    if not (folder / "bin" / "pip").exists():
        venv.create(folder, with_pip=has_ensurepip, symlinks=True)
    if (folder / "bin" / "pip").exists():
        subprocess.run([python, "-m", "pip", *install], check=True)
    elif importlib.util.find_spec("pip"):
        # Debian packages ensurepip separately, but the system's pip can install into another environment.
        site = subprocess.check_output(
            [python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"], text=True
        )
        subprocess.run([sys.executable, "-m", "pip", *install, "--upgrade", "--target", site.strip()], check=True)
    else:
        sys.exit(
            f"{sys.executable} has neither ensurepip nor pip. Install python3-venv, "
            "or name another interpreter: make PYTHON=/path/to/python3"
        )


if __name__ == "__main__":
    make_venv(Path(sys.argv[1]))
