"""The processes of a job: finding them, signalling them, and reaping them."""

from __future__ import annotations

import contextlib
import os
import signal

import psutil

from jobguard._process import inspection, linux

TRACKERS_TIME = 3.0
"""How long a resource tracker may outlive the rest of a tree that was killed."""


def send(pid: int, signum: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signum)


def is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def is_tracker(pid: int) -> bool:
    """Whether it is the process that frees the shared memory of multiprocessing or joblib once its clients are gone."""
    try:
        return "resource_tracker import main" in linux.read(f"/proc/{pid}/cmdline")
    except OSError:
        return False


class Tree:
    """Every descendant of the calling guardian, but for its own helpers."""

    def __init__(self, root: int, *, adopts_orphans: bool) -> None:
        self.root = root
        self.status: int | None = None
        """The wait status of the job's own process, once it has ended."""
        self.cpu_time = 0.0
        """Of the processes that have been reaped."""
        self.helpers: set[int] = set()
        self._childless = False
        self._remembered: set[psutil.Process] | None = None if adopts_orphans else set()

    def pids(self) -> list[int]:
        if self._childless and self._remembered is None:
            return []
        pids = inspection.descendants(os.getpid(), without=self.helpers)
        if self._remembered is None:
            return pids
        # With no subreaper, a process whose parent has ended is known only from having been seen.
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                self._remembered.add(psutil.Process(pid))
        self._remembered = set(filter(is_running, self._remembered))
        return [process.pid for process in self._remembered]

    def signal(self, signum: int) -> None:
        for pid in self.pids():
            send(pid, signum)

    def kill(self, *, spare_trackers: bool = False) -> None:
        for pid in self.pids():
            if pid == self.root or not (spare_trackers and is_tracker(pid)):
                send(pid, signal.SIGKILL)

    def reap(self) -> None:
        try:
            while True:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
                if pid == 0:
                    return
                if pid in self.helpers:
                    self.helpers.remove(pid)
                    continue
                self.cpu_time += usage.ru_utime + usage.ru_stime
                if pid == self.root:
                    self.status = status
        except ChildProcessError:
            self._childless = True

    @property
    def empty(self) -> bool:
        # A walk can miss a process that is being adopted, so an empty one is repeated.
        return self.status is not None and not self.pids() and not self.pids()

    def live_cpu_time(self, pids: list[int]) -> float:
        return self.cpu_time + sum(map(inspection.cpu_time, pids))


def is_running(process: psutil.Process) -> bool:
    """As `is_alive`, but another process that has got the same id doesn't count."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
