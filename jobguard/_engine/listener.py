"""One caller's share of what the store announces: the records that it has yet to take, in order.

The hub's thread gives them, and the caller's thread or event loop takes them.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection

from jobguard._model.errors import JobguardError
from jobguard._model.records import JobRecord
from jobguard._store import feed
from jobguard._store.store import Store
from jobguard._store.stored import Stored

_REMEMBERED = 50_000  # runs, so that an ending which is heard of in two ways is told once


class Listener:
    def __init__(self, store: Store, job_id: str | None, tag: str | None, *, only_ending: bool = False) -> None:
        self.job_id, self._tag = job_id, tag
        self.channel = feed.channel(store, job_id, tag, only_ending=only_ending)
        self.made_at = time.monotonic()
        self.since: float | None = None
        """When it was made, on Redis's clock."""
        self.look_at = 0.0
        """When its job's record is to be read."""
        self.earlier_runs: set[str] = set()
        """Those of its job that were ending as it was made. Its caller may have sent the id again by then."""
        self.wake: Callable[[], object] = lambda: None
        self.is_listening = self.is_answered = self.is_closed = False
        self.outage: Exception | None = None
        """Set while Redis is away."""
        self._lock = threading.Lock()
        self._untaken: dict[tuple[str, str, int], JobRecord] = {}
        self._last: dict[str, tuple[float, int | None]] = {}
        """By run: the time of the latest snapshot, and a hash of what it showed. That is None once it has ended."""
        self._is_over = False
        self._error: BaseException | None = None

    def wants(self, job_id: str, tags: Collection[str]) -> bool:
        return self.job_id in (None, job_id) and (self._tag is None or self._tag in tags)

    def has_heard_end_of(self, run: str) -> bool:
        return run in self._last and self._last[run][1] is None

    def hear(self, record: JobRecord, stored: Stored | None) -> None:
        """`stored` is None for a record that only the job's queue has."""
        run, now = (stored.run, stored.now) if stored else ("", 0)
        standing = run, record.state.value, len(record.attempts) and record.attempts[-1].number
        shown = None if record.state.terminal else hash((standing, repr(record.progress)))
        at, before = self._last.get(run, (0, 0))
        is_older = now < at if stored else bool(self._last.keys() - self.earlier_runs - {""})
        if self._is_over or before in (None, shown) or (is_older and shown is not None):
            return
        self._last[run] = now, shown
        if len(self._last) > _REMEMBERED:
            del self._last[next(iter(self._last))]
        with self._lock:
            # A caller that has fallen behind gets every state, and only the latest progress in each.
            self._untaken[standing] = record
            self._is_over = self.job_id is not None and record.state.terminal
        self.wake()

    def fail(self, error: BaseException) -> None:
        self._error = error
        self.wake()

    def orphan(self) -> None:
        """In a forked child, which has no hub's thread, though that may have held a lock."""
        self._lock, self.wake = threading.Lock(), lambda: None
        self._error = JobguardError("This process was forked after events() had been called. Call it again here.")

    @property
    def needs_more(self) -> bool:
        return not (self.is_closed or self._is_over or self._error)

    def take(self) -> JobRecord | None:
        """None if there is nothing yet. Raises `EOFError` if there is nothing more."""
        with self._lock:
            if self._untaken and not self.is_closed:
                return self._untaken.pop(next(iter(self._untaken)))
            if self._error and not (self._is_over or self.is_closed):
                raise self._error
            if not self.needs_more:
                raise EOFError
        return None
