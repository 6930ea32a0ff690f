"""Booting the guest for one script."""

import platform
import shlex
import shutil
import tempfile
from pathlib import Path

from devtools.cgroup2_vm._guest import guest_files
from devtools.servers import Unavailable
from devtools.servers._daemon import Daemon


def run_in_vm(script_text: str, *, timeout: float = 600, memory_mib: int = 1536) -> tuple[int, str]:
    """Run the script with /bin/sh in the current folder. Returns its exit status and all that it printed."""
    qemu = shutil.which("qemu-system-x86_64")
    if qemu is None or platform.machine() != "x86_64":
        raise Unavailable("the VM needs an x86-64 host with Debian's packages qemu-system-x86 and cpio")
    kernel, initrd = guest_files()
    with tempfile.TemporaryDirectory(prefix="cgroup2-vm-") as name:
        job = Path(name).resolve()
        (job / "script").write_text(f"cd {shlex.quote(str(Path.cwd()))}; {script_text}\n")
        machine = Daemon(
            [
                qemu,
                *("-nodefaults", "-no-reboot", "-display", "none", "-nic", "none"),
                *("-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", str(memory_mib)),
                *("-serial", "file:console", "-serial", "file:output", "-serial", "file:status"),
                *("-kernel", kernel, "-initrd", initrd),
                *("-append", f'console=ttyS0 quiet panic=-1 mitigations=off JOB="{job}"'),
                *("-virtfs", "local,path=/,mount_tag=host,readonly=on,security_model=none,multidevs=remap"),
            ],
            log=job / "qemu",
        )
        try:
            ended = machine.wait(timeout)
        finally:
            machine.kill()
        status, output = _read(job / "status").strip(), _read(job / "output")
        if not ended:
            raise TimeoutError(f"the VM was still running after {timeout:g} s. It had printed:\n{output}")
        if not status:
            evidence = _read(job / "qemu") + _read(job / "console") + output
            raise RuntimeError(f"the VM ended before the script did.\n{evidence}")
        return int(status), output


def _read(file: Path) -> str:
    return file.read_text(errors="replace") if file.exists() else ""
