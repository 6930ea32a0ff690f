"""Making the job's process fit to start helper processes. It runs there once, before any job."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from collections.abc import Sized
from multiprocessing import resource_tracker
from typing import Any

from jobguard._model.errors import ConfigError
from jobguard._process.ending import commands

_REMEDY = (
    "The job tried to run its worker's own command line, which would start a second worker. Lightning's default "
    'strategy for several devices does that. Use strategy="ddp_spawn", or run the training script under torchrun.'
)


def prepare_for_helpers(*, spawned: bool) -> None:
    if not spawned:
        _leave_workers_tracker()
    _track_only_own_segments()
    _watch_commands()


def _leave_workers_tracker() -> None:
    """A resource tracker frees shared memory once all its clients are gone, so the job needs one of its own."""
    for name in ("multiprocessing.resource_tracker", "joblib.externals.loky.backend.resource_tracker"):
        tracker = getattr(sys.modules.get(name), "_resource_tracker", None)
        if tracker and tracker._fd is not None:
            os.close(tracker._fd)
            tracker._fd = tracker._pid = None


def _track_only_own_segments() -> None:
    """`SharedMemory` registers a segment that it merely opens, and the tracker would remove that from its owner."""
    register, unregister = resource_tracker.register, resource_tracker.unregister
    borrowed: set[Sized] = set()

    def register_unless_borrowed(name: Sized, rtype: str) -> None:
        if rtype == "shared_memory" and not sys._getframe(1).f_locals.get("create", True):
            borrowed.add(name)
        else:
            register(name, rtype)

    def unregister_quietly(name: Sized, rtype: str) -> None:
        if name in borrowed:  # the tracker prints a traceback for a name that it doesn't know
            register(name, rtype)
        unregister(name, rtype)

    vars(resource_tracker).update(register=register_unless_borrowed, unregister=unregister_quietly)


def _watch_commands() -> None:
    """Refuse one that would start a second worker, and note those that a stop has to reach."""
    start, argv = subprocess.Popen.__init__, list(sys.argv)

    @functools.wraps(start)
    def checked(self: subprocess.Popen[Any], args: Any, *others: Any, **keywords: Any) -> None:
        self._child_created = False  # type: ignore[attr-defined]  # which its finalizer reads
        if isinstance(args, list | tuple) and _is_command_line(argv, [str(word) for word in args]):
            raise ConfigError(_REMEDY)
        start(self, args, *others, **keywords)
        if sys._getframe(1).f_globals.get("__name__") == "asyncio.unix_events":
            commands.awaited_by_asyncio.add(self)

    subprocess.Popen.__init__ = checked  # type: ignore[method-assign]


def _is_command_line(argv: list[str], command: list[str]) -> bool:
    """Whether the command runs this process's program again with its arguments, as a script or with `-m`."""
    head = command[: len(command) - len(argv) + 1]
    if not argv or len(command) < len(argv) or command[len(head) :] != argv[1:]:
        return False
    # Any other program may only be reading the script.
    if head[:-1] and not any(word == sys.executable or "python" in os.path.basename(word) for word in head[:-1]):
        return False
    module = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", None)
    return head[-2:] == ["-m", module] or os.path.abspath(head[-1]) == os.path.abspath(argv[0])
