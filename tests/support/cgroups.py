"""A memory cgroup that plays a container, made beneath the one that the tests run in."""

import contextlib
import os
import uuid
from pathlib import Path

import pytest

from jobguard._process.watching import container
from tests.support.waiting import until


class Container:
    """Skips the test where no cgroup can be made. Only processes that the test has started may enter."""

    def __init__(self, limit=None):
        own = container.locate()
        if own is None or not os.access(own.path, os.W_OK):
            pytest.skip("needs a writable memory cgroup")
        if own.version == 2 and "memory" not in Path(own.path, "cgroup.subtree_control").read_text().split():
            pytest.skip("needs a cgroup whose children have the memory controller")
        self.version = own.version
        self.path = Path(own.path, f"test-container-{uuid.uuid4().hex[:12]}")
        self.path.mkdir()
        if self.version == 2 and os.geteuid() == 0:
            with contextlib.suppress(OSError):
                os.setxattr(self.path, "user.delegate", b"1")  # as systemd marks what it has delegated
        if limit:
            self.set("memory.limit_in_bytes" if self.version == 1 else "memory.max", limit)
            with contextlib.suppress(OSError):  # a kernel with no swap accounting
                self.set(*(("memory.swappiness", 0) if self.version == 1 else ("memory.swap.max", 0)))

    def get(self, file):
        return (self.path / file).read_text()

    def set(self, file, value):
        with open(self.path / file, "r+") as stream:
            stream.write(str(value))

    @property
    def prefix(self):
        """Put before a command, to start it inside."""
        return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', self.path / "cgroup.procs"]

    def admit(self, program):
        for _ in range(2):  # one may fork after the listing, and before it is moved
            for process in program.family():
                with contextlib.suppress(ProcessLookupError):
                    self.set("cgroup.procs", process.pid)

    def members(self):
        return [int(pid) for pid in self.get("cgroup.procs").split()]

    def children(self):
        return sorted(entry.name for entry in self.path.iterdir() if entry.is_dir())

    def remove(self):
        def removed():
            with contextlib.suppress(OSError):  # a killed process takes a moment to leave
                for folder, _, _ in os.walk(self.path, topdown=False):
                    os.rmdir(folder)
            return not self.path.exists()

        until(removed, f"{self.path} to empty")
