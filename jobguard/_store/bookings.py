"""The bookings that one process answers for: those of its running jobs, and of the processes that it has kept.

Its heartbeat thread vouches for them each second, which puts them back if Redis has lost them. Other threads change
the set. A change waits for a call that is under way, which could otherwise bring back a booking that has just ended.
"""

from __future__ import annotations

import collections
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from jobguard._model.placing import Spot
from jobguard._store.store import Store

_VOUCH_EVERY = 1.0
_RECENT = 1000


@dataclass(frozen=True)
class HeldBooking:
    token: str
    run: str
    job_id: str
    spot: Spot
    kept: bool = False


class Bookings:
    def __init__(self, store: Store, owner: str) -> None:
        self._store, self._owner = store, owner
        self._held: dict[str, tuple[HeldBooking, Callable[[], None]]] = {}
        self._ended: set[str] = set()
        self._gone: collections.deque[str] = collections.deque(maxlen=_RECENT)
        self._lock = threading.Lock()
        self._vouched_at = -math.inf

    def hold(self, booking: HeldBooking, on_wanted: Callable[[], None] = lambda: None) -> None:
        """`on_wanted` is called, perhaps often, while a kept process is in another job's way. It must not block."""
        with self._lock:
            self._held[booking.token] = booking, on_wanted

    def withhold(self, token: str) -> None:
        """Stop vouching for a booking that a script is about to end or to pass on."""
        with self._lock:
            self._held.pop(token, None)

    def end(self, token: str) -> None:
        """Its processes are gone. The heartbeat tells Redis, through any outage."""
        with self._lock:
            self._held.pop(token, None)
            self._ended.add(token)
            self._gone.append(token)

    def note_passed_on(self, token: str) -> None:
        """A script has ended the booking, and given its devices to another."""
        with self._lock:
            self._gone.append(token)

    def end_recent_again(self) -> None:
        """Redis may have started from an older copy. A booking that it has brought back would last as long as we do."""
        with self._lock:
            self._ended.update(self._gone)

    def vouch(self, *, at_once: bool = False) -> None:
        if not (self._ended or (self._held and (at_once or time.monotonic() - self._vouched_at >= _VOUCH_EVERY))):
            return
        with self._lock:
            self._vouched_at, held = time.monotonic(), [booking for booking, _ in self._held.values()]
            host = self._store.settings.host
            wanted = self._store.call("keep_bookings", host=host, owner=self._owner, held=held, ended=list(self._ended))
            self._ended.clear()
            callbacks = [self._held[token.decode()][1] for token in wanted]
        for callback in callbacks:
            callback()
