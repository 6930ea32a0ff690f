"""Passing a stop on to the command that a job is waiting for, so that it gets the grace to save its work.

Left alone, `subprocess.run` answers any exception by killing its command. The other processes of a job, such as data
loaders, get no signal until the job's own has ended.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Iterator, Set
from types import FrameType
from typing import Any

import psutil

from jobguard._process import inspection, linux, tree

SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")
_LOGGING = ("logging", "celery.utils.log", "jobguard._queues.celery.streams")  # on Celery, `print` goes to a logger
_DRAINING = 1.0  # the least time that a command such as `tee` gets, to end by itself once its input has

awaited_by_asyncio: weakref.WeakSet[subprocess.Popen[Any]] = weakref.WeakSet()
"""No frame shows these, so they are noted as they start."""


def stop_awaited(frame: FrameType | None) -> None:
    """In the job's SIGTERM handler, which has interrupted `frame`. Returns once the commands have ended."""
    awaited = *_awaited(frame), *_awaited(_outside_logging(frame)), *awaited_by_asyncio
    commands = {command for command in awaited if command.returncode is None}
    elsewhere = [top for top in sys._current_frames().values() if _is_library(top)]  # threads, which go on reading
    of_threads = {command for top in elsewhere for command in _awaited(top) if command.returncode is None}
    told = _Told()
    for command in commands | of_threads:
        told.tell(command.pid)
    # The job has stopped reading, and a command whose pipe was full could not save.
    streams = [(stream, target) for one in commands for stream, target in ((one.stdout, 1), (one.stderr, 2))]
    targets = {stream.fileno(): target for stream, target in streams if stream and not stream.closed}
    poller = select.poll()
    for pipe in targets:
        poller.register(pipe, select.POLLIN)
    while not told.are_gone():
        for pipe, _ in poller.poll(20):
            if chunk := os.read(pipe, 1 << 16):
                os.write(targets[pipe], chunk)
            else:
                poller.unregister(pipe)


def _outside_logging(frame: FrameType | None) -> FrameType | None:
    """The code that is printing or logging, if any is. A job that passes on a command's lines is often there."""
    caller = frame
    while frame:
        if frame.f_globals.get("__name__") in _LOGGING:
            caller = frame.f_back
        frame = frame.f_back
    return caller


def _awaited(frame: FrameType | None) -> Iterator[subprocess.Popen[Any]]:
    """A command that the interrupted code was in a call of, or whose output or status it was looking at."""
    innermost = True
    while frame and (innermost or _is_library(frame)):
        for value in frame.f_locals.values():
            # By its type, since isinstance would run the code of a lazy proxy. One that is being made has no pid yet.
            if issubclass(type(value), subprocess.Popen) and getattr(value, "pid", None):
                reads = value.stdout or value.stderr or "poll" in frame.f_code.co_names
                if reads or _is_library(frame):
                    yield value
        frame, innermost = frame.f_back, False


def _is_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in ("subprocess", "selectors")


class _Told:
    """Commands that are being stopped.

    One further down a pipeline gets no signal at first, since the one before it would die of writing to it. It gets
    SIGTERM if it outlasts its input, as the trainer in `yes | python train.py` does.
    """

    def __init__(self) -> None:
        self._awaited: list[int] = []
        self._fed: dict[int, str] = {}
        """Those that have had no signal, with the pipes that they read."""
        self._dry: set[int] = set()
        """Those of them whose pipes had no writer left at the last look."""
        self._below: list[int] = []
        """A launcher may exit at once, and leave the writing to what it has started."""
        self._looked_at = time.monotonic()

    def tell(self, pid: int) -> None:
        below, source = _below_shell(pid), _stdin(pid)
        self._below += inspection.descendants(pid)
        tree.send(pid, signal.SIGTERM)
        self._awaited.append(pid)
        self.tell_each(below, source)

    def tell_each(self, commands: list[int], shells_stdin: str, fed_by_shell: Set[str] = frozenset()) -> None:
        """A command that reads from one of the pipes `fed_by_shell` is neither told nor waited for."""
        written_to = (_pipes_among(commands) | fed_by_shell) - {shells_stdin}
        for pid, source in [(pid, _stdin(pid)) for pid in commands]:
            if source not in written_to:
                self.tell(pid)
            elif source not in fed_by_shell:
                self._fed[pid] = source
                self._awaited.append(pid)

    def are_gone(self) -> bool:
        """Call it until it is true."""
        self._awaited = list(filter(tree.is_alive, self._awaited))
        if self._fed and time.monotonic() - self._looked_at >= _DRAINING:
            self._looked_at = time.monotonic()
            for pid in self._dry.intersection(self._awaited):
                del self._fed[pid]
                self.tell(pid)
            written_to = _pipes_among([*self._awaited, *self._below])
            self._dry = {pid for pid, source in self._fed.items() if source not in written_to}
        return not self._awaited


def _below_shell(pid: int) -> list[int]:
    """A shell passes no signal on, so its commands have to get one too."""
    with contextlib.suppress(psutil.Error):  # it has just ended
        if os.path.basename(psutil.Process(pid).exe()) in SHELLS:
            return inspection.children(pid)
    return []


def _pipes_among(commands: list[int]) -> set[str]:
    return {pipe for pid in commands for pipe in _pipes_written_by(pid, if_hidden={*map(_stdin, commands)})}


class PausedShell:
    """In the guardian: a shell whose commands have been told to stop, and whose end would be the job's.

    It is that of `os.system`, or a script under `jobguard run`. So the shell is stopped, and gets its signal only once
    the commands are gone. Sent any sooner, that could overtake the SIGSTOP.
    """

    def __init__(self, pid: int, signum: int = signal.SIGTERM) -> None:
        self._pid, self._signum = pid, signum
        tree.send(pid, signal.SIGSTOP)
        # One that reads from the shell itself, as after `exec > >(tee log)`, ends only once that has.
        self._told = _Told()
        self._told.tell_each(_below_shell(pid), _stdin(pid), fed_by_shell=_pipes_written_by(pid))
        self.resume_if_done()

    def resume_if_done(self) -> bool:
        is_done = self._told.are_gone()
        if is_done:
            tree.send(self._pid, self._signum)
            tree.send(self._pid, signal.SIGCONT)
        return is_done


def is_shell_that_dies_of(pid: int, signum: int) -> bool:
    """A script with a trap is left to pass the signal on in its own way."""
    try:
        status = _status(pid)
        is_handled = (int(status["SigCgt"], 16) | int(status["SigIgn"], 16)) >> signum - 1 & 1
    except (OSError, KeyError):
        return False
    return not is_handled and bool(_below_shell(pid))


def _status(pid: int) -> dict[str, str]:
    return dict(line.partition(":")[::2] for line in linux.read(f"/proc/{pid}/status").splitlines())


def _pipes_written_by(pid: int, *, if_hidden: Set[str] = frozenset()) -> Set[str]:
    """Any that it has open but its stdin is taken for one."""
    files = set()
    try:
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(FileNotFoundError):  # it has just been closed
                files.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    except PermissionError:  # it runs under sudo, say
        files = set(if_hidden)
    except OSError:  # it has ended
        pass
    return {file for file in files - {_stdin(pid)} if file.startswith("pipe:")}


def _stdin(pid: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/0")
    except OSError:
        return ""


def run_by_system(pid: int) -> int | None:
    """In the guardian: the shell that this process waits for in `os.system`, where no Python handler can run.

    That call shows by what it does to signals for its duration: it blocks SIGCHLD, and ignores SIGINT and SIGQUIT.
    """
    try:
        status = _status(pid)
        blocked, ignored = int(status["SigBlk"], 16), int(status["SigIgn"], 16)
        newest = linux.read(f"/proc/{pid}/task/{pid}/children").split()[-1:]
    except (OSError, KeyError):
        return None
    marks = blocked >> signal.SIGCHLD - 1, ignored >> signal.SIGINT - 1, ignored >> signal.SIGQUIT - 1
    return int(newest[0]) if newest and all(mark & 1 for mark in marks) else None
