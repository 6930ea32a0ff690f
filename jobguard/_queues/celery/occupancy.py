"""How busy a worker's pool is, as the gate sees it from the loop of the main process."""

from __future__ import annotations

import collections
import time

from jobguard._queues.celery import internals
from jobguard._queues.celery.claims import Claims
from jobguard._queues.celery.internals import Consumer

SHORT = 0.5
"""Seconds for which a message waits for a slot. Short tasks flow on, and long ones leave work to other workers."""


class Occupancy:
    def __init__(self, consumer: Consumer, claims: Claims) -> None:
        self._consumer, self._claims = consumer, claims
        self._plain_starts: collections.deque[float] = collections.deque(maxlen=internals.slots(consumer) + 1)
        self._is_short: dict[str, bool] = {}

    @property
    def is_full(self) -> bool:
        """Whether guarded jobs fill every slot. Plain tasks don't count: among themselves they queue as in Celery.

        A worker whose host is drained or cordoned is full too.
        """
        if self._claims.placer.is_closed:
            return True
        return bool(self._claims.held) and len(self._claims.held) >= internals.slots(self._consumer)

    @property
    def free(self) -> int:
        """The slots that no task of either kind fills. It is negative while plain tasks queue in the pool."""
        # A claim can outlast Celery's own count, as when the pool's process has died and its job hasn't yet.
        return internals.slots(self._consumer) - max(len(internals.reserved()), len(self._claims.held))

    def note_plain_task(self, now: float) -> None:
        self._plain_starts.append(now)

    @property
    def has_recent_plain_task(self) -> bool:
        return bool(self._plain_starts) and time.monotonic() - self._plain_starts[-1] < SHORT

    @property
    def has_short_plain_tasks(self) -> bool:
        """Whether more plain tasks have just gone to the pool than it has slots."""
        starts = self._plain_starts
        return len(starts) == starts.maxlen and time.monotonic() - starts[0] < SHORT

    def note_run_time(self, task_name: str, seconds: float) -> None:
        self._is_short[task_name] = self._is_short.get(task_name, True) and seconds < SHORT

    def is_likely_short(self, task_name: str) -> bool:
        """In a stream of plain tasks, for one that has only ever been short."""
        return self.has_short_plain_tasks and self._is_short.get(task_name, False)
