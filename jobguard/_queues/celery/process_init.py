"""Learning whether jobs can inherit what the imports and `worker_process_init` set up. A worker asks, and `doctor`."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass

from celery import signals

from jobguard._process.starting import holdings, runtimes
from jobguard._process.starting.holdings import Holdings
from jobguard._queues.celery import internals

REMEDY = "With max_jobs_per_process, a process does that once for many jobs."
ON_THREADS = "The threads pool never sends worker_process_init, so each job's process does."

Responses = Sequence[tuple[object, object]]
"""What sending a signal returns: each receiver, with its result or its exception."""


def left_by_imports(
    is_celerys: Callable[[threading.Thread], bool], brokers: Set[int], *, is_prefork: bool, concurrency: int
) -> str | None:
    """In the main process: something that no fork of it can use, in words."""
    if is_prefork:
        # Stock Celery's processes would share a connection too, so such an application replaces it in each.
        is_replaced = concurrency > 1 and internals.has_receivers(signals.worker_process_init)
        return holdings.thread_pool(is_celerys) or (None if is_replaced else holdings.connection(brokers))
    # On these pools tasks count on every thread, such as one that renews a token. A server is the exception: a new
    # interpreter would try to start it again.
    serves = holdings.serves_from_memory(is_celerys)
    thread = None if serves else holdings.any_thread(is_celerys) or holdings.native_thread()
    return holdings.thread_pool(is_celerys) or thread or holdings.connection(brokers)


@dataclass(frozen=True)
class Survey:
    """What `worker_process_init` has left, in words."""

    hazard: str | None
    exclusive: str | None
    uses_gpu: bool

    @property
    def is_inherited(self) -> bool:
        """A job's process that ran it again would wait for ever for a lock that the pool's process holds."""
        return not self.hazard or bool(self.exclusive and not self.uses_gpu)

    def __str__(self) -> str:
        if not self.hazard:
            return "Jobs inherit what worker_process_init has set up, since it left nothing that a fork breaks."
        if not self.is_inherited:
            return f"Each job's process runs worker_process_init itself, since it left {self.hazard}."
        return (
            f"worker_process_init took {self.exclusive}, so it can't be run again, and jobs inherit what it has set "
            f"up. But it also left {self.hazard}, which jobs can't use or share."
        )

    @property
    def remedy(self) -> str | None:
        return self.hazard and ("Set that up on first use instead." if self.is_inherited else REMEDY)


def send_and_survey(
    send: Callable[[], Responses], before: Holdings, is_celerys: Callable[[threading.Thread], bool]
) -> tuple[Responses, Survey]:
    with _outside_effects() as effects:
        responses = send()
    # A path that is gone again was only on the way to another.
    lasting = (name or "something on a server" for name in effects if not name or os.path.exists(name))
    undone = (f"{what}, which a job's worker_process_shutdown might undo for the others" for what in lasting)
    exclusive = holdings.exclusive(before)
    hazard = holdings.hazard(before, is_celerys) or (None if exclusive else next(undone, None))
    return responses, Survey(hazard, exclusive, runtimes.cuda_is_initialised())


@contextlib.contextmanager
def _outside_effects() -> Iterator[list[str | None]]:
    """The paths that the block makes, and None for each connection. They matter only if there is a shutdown handler."""
    effects: list[str | None] = []
    watching = internals.has_receivers(signals.worker_process_shutdown)

    def note(event: str, arguments: tuple[object, ...]) -> None:
        if not watching:
            return
        if event == "socket.connect":
            effects.append(None)
        flags = arguments[2] if event == "open" else 0
        creates = event == "os.mkdir" or (isinstance(flags, int) and flags & os.O_CREAT)
        path = os.fsdecode(arguments[0]) if creates and isinstance(arguments[0], str | bytes | os.PathLike) else None
        if path and "__pycache__" not in path and not os.path.exists(path):
            effects.append(os.path.abspath(path))

    if watching:  # an audit hook can't be removed, so it is added only where it matters
        sys.addaudithook(note)
    try:
        yield effects
    finally:
        watching = False
