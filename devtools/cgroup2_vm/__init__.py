"""Run a shell script as root in a throw-away VM with cgroup v2, for hosts that can't give a test one.

The guest has no network. It sees this machine's files read-only, so an existing virtual environment runs
unchanged; only /run (its TMPDIR) and /dev/shm are writable. It is emulated: test behaviour in it, not speed.
The host must be Debian on x86-64, with the packages qemu-system-x86 and cpio.
"""

from devtools.cgroup2_vm._run import run_in_vm

__all__ = ["run_in_vm"]
