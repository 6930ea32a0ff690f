"""Building the guest, once, from Debian's kernel and busybox. Nothing is installed on the host."""

import fcntl
import hashlib
import lzma
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from devtools.servers import Unavailable
from devtools.servers._programs import DOWNLOADS

_INIT = Path(__file__).with_name("init.sh")

# What mounting the host's files takes, in the order of loading. Some kernels have a few built in.
_MODULES = (
    *("virtio_ring", "virtio", "virtio_pci_modern_dev", "virtio_pci_legacy_dev", "virtio_pci"),
    *("netfs", "fscache", "9pnet", "9pnet_virtio", "9p"),
)


def guest_files() -> tuple[Path, Path]:
    """The kernel and its initial file system."""
    recipe = hashlib.sha256(_INIT.read_bytes() + " ".join(_MODULES).encode()).hexdigest()[:8]
    folder = DOWNLOADS / f"cgroup2-vm-{recipe}"
    DOWNLOADS.mkdir(exist_ok=True)
    with open(DOWNLOADS / "cgroup2-vm.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=DOWNLOADS) as scratch:
                _build(Path(scratch)).rename(folder)
    return folder / "kernel", folder / "initrd"


def _build(scratch: Path) -> Path:
    packages = _unpack_packages(scratch)
    root, built = scratch / "root", scratch / "built"
    for folder in (root / "bin", root / "host", root / "modules", built):
        folder.mkdir(parents=True)
    shutil.copy(next(packages.glob("**/bin/busybox")), root / "bin")
    shutil.copy(_INIT, root / "init")
    (root / "init").chmod(0o755)
    for position, name in enumerate(_MODULES):
        for module in packages.rglob(f"{name}.ko*"):
            code = module.read_bytes()
            (root / "modules" / f"{position:02}-{name}.ko").write_bytes(
                lzma.decompress(code) if module.suffix == ".xz" else code
            )
    listing = "\n".join(sorted(str(path.relative_to(root)) for path in root.rglob("*"))) + "\n"
    _call(["cpio", "--create", "--format=newc", "-O", built / "initrd"], root, listing)
    shutil.copy(next(packages.glob("boot/vmlinuz-*")), built / "kernel")
    return built


def _unpack_packages(scratch: Path) -> Path:
    dependencies = _call(["apt-cache", "depends", "linux-image-amd64"], scratch)
    kernel = re.search(r"Depends: (linux-image-\S+)", dependencies)
    if kernel is None:
        raise Unavailable("apt knows no kernel for the VM: run apt-get update")
    _call(["apt-get", "download", kernel[1], "busybox-static"], scratch)
    for archive in scratch.glob("*.deb"):
        _call(["dpkg-deb", "--extract", archive, "packages"], scratch)
    return scratch / "packages"


def _call(command: list[str | Path], folder: Path, stdin: str = "") -> str:
    environment = {**os.environ, "LC_ALL": "C"}
    try:
        result = subprocess.run(command, cwd=folder, env=environment, input=stdin, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise Unavailable(f"building the VM needs {command[0]}") from error
    if result.returncode != 0:
        raise Unavailable(f"{command[0]} failed while building the VM.\n{result.stderr}")
    return result.stdout
