"""The thread that keeps a process's leases alive and hears cancels and new limits for them.

A process has one for each Redis, started by its first call of `heartbeat_for`. Other threads call `hold` and `drop`.
A lease's callbacks run in this thread, so they must not block. A forked child starts with no heartbeat.
"""

from __future__ import annotations

import logging
import math
import os
import threading
import time

import redis

from jobguard._model import threads
from jobguard._model.errors import StoreUnavailable
from jobguard._store import internals
from jobguard._store.bookings import Bookings
from jobguard._store.lease import Lease, beat_together
from jobguard._store.outages import reaching
from jobguard._store.store import PREFIX, Store, new_token

log = logging.getLogger("jobguard")

_BEAT = 1.0  # seconds between renewals of a lease
_NEWS = 0.25  # the same, for a young job that has progress or evidence to save
_SLACK = 0.05  # a beat that is nearly due goes now, which saves a wake-up
_FIRST_TRY = 2.0  # the longest wait for the first subscription
_YOUNG = 10.0  # seconds for which a job's news gets beats of its own
_RUN_LENGTH = len(new_token())


class Heartbeat:
    """Its subscription is the process's sign of life: Redis drops it the moment that the process dies."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.owner = new_token()
        self.bookings = Bookings(store, self.owner)
        self.server: str | None = None
        """Redis's `run_id`, by which a reader tells that Redis has restarted since our last beat."""
        self.last_outage = self.last_missed_beat = -math.inf
        """Both count failed renewals. `last_outage` also counts a failed subscription, which an ACL may refuse."""
        self._last_beats: dict[Lease, float] = {}
        self._early_cancels: dict[str, bytes] = {}
        self._lock = threading.Lock()
        self._subscription: internals.Subscription = None
        self._subscribed = False
        self._away = False
        self._has_tried = threading.Event()
        threads.start(self._run, "jobguard-heartbeat")
        # A process that took a lease and was paused before it had subscribed would pass for dead.
        self._has_tried.wait(_FIRST_TRY)

    def hold(self, lease: Lease, *, at_once: bool = False) -> None:
        """Renew the lease from now on, and pass it the cancels that come for it."""
        with self._lock:
            self._last_beats[lease] = -math.inf if at_once else time.monotonic()
            early = self._early_cancels.pop(lease.run, None)
        if early:
            lease.hear(early)

    def drop(self, lease: Lease) -> None:
        with self._lock:
            self._last_beats.pop(lease, None)

    def _run(self) -> None:
        while True:
            try:
                self._turn()
            except StoreUnavailable as error:
                self.last_outage = time.monotonic()
                if not self._away and self._last_beats:
                    self._away = True
                    log.warning("%s Running jobs carry on, with their limits enforced.", error)
                time.sleep(_NEWS)
            except Exception:  # if this thread ended, every job of the process would be declared lost
                log.exception("Could not renew a lease. Trying again.")
                self._subscribed = False
                time.sleep(_NEWS)

    def _turn(self) -> None:
        # Beats come first and don't depend on the subscription, which an ACL or a proxy may forbid.
        now = time.monotonic()
        if due := self._due(now):
            try:
                self._subscribed &= beat_together(self.store, due)
            except StoreUnavailable:
                self.last_missed_beat = time.monotonic()
                raise
            with self._lock:  # another thread may have dropped some during the beat
                self._last_beats.update({lease: now for lease in due if lease in self._last_beats})
        self.bookings.vouch()
        if due and self._away:
            self._away = False
            log.warning("Redis at %s is back.", self.store.address)
        with reaching(self.store.redis):
            if not self._subscribed:
                try:
                    self._subscribe()
                finally:
                    self._has_tried.set()
            self._listen()

    def _due(self, now: float) -> list[Lease]:
        """Once one lease needs renewing they all go, so that a process makes one round trip however many it holds."""
        with self._lock:
            ages = {lease: now - last + _SLACK for lease, last in self._last_beats.items()}
        if any(age >= _BEAT for age in ages.values()):
            return list(ages)
        return [lease for lease, age in ages.items() if age >= _pause(lease, now)]

    def _subscribe(self) -> None:
        # The old subscription is closed last: while Redis is only slow, it still shows that we live.
        fresh = self.store.redis.pubsub()
        try:
            fresh.subscribe(f"{PREFIX}owner:{self.owner}")
            fresh.get_message(timeout=1)
        except BaseException:
            fresh.close()
            raise
        stale, self._subscription, self._subscribed = self._subscription, fresh, True
        if stale is not None:
            stale.close()
        self._on_subscribed()
        with self._lock:  # a cancel may have come while we weren't listening
            self._last_beats = dict.fromkeys(self._last_beats, -math.inf)

    def _on_subscribed(self) -> None:
        """It may be to another server than before."""
        self.bookings.end_recent_again()
        try:
            run_id = self.store.redis.execute_command("INFO", "server").get("run_id")
        except redis.ResponseError as error:
            log.debug("Redis at %s refuses INFO, so a restart of it may go unnoticed: %s", self.store.address, error)
        else:
            self.server = None if run_id is None else str(run_id)

    def _until_next_beat(self) -> float:
        now = time.monotonic()
        with self._lock:
            if not self._last_beats or any(now - lease.made_at < _YOUNG for lease in self._last_beats):
                return _NEWS
            return max(_SLACK, min(self._last_beats.values()) + _BEAT - now)

    def _listen(self) -> None:
        try:
            message = self._subscription.get_message(timeout=self._until_next_beat())
        except BaseException:
            self._subscribed = False
            raise
        if message and message["type"] == "subscribe":  # redis-py has reconnected by itself
            self._on_subscribed()
        elif message and message["type"] == "message" and len(message["data"]) == _RUN_LENGTH:
            self.bookings.vouch(at_once=True)  # a process that was kept is in a job's way
        elif message and message["type"] == "message":
            run, request = message["data"][:_RUN_LENGTH].decode(), message["data"][_RUN_LENGTH:]
            with self._lock:
                leases = [lease for lease in self._last_beats if lease.run == run and lease.number]
                if not leases:
                    # The cancel may have come between Lease.start() and hold(), so it is kept for hold() to find.
                    # Only the latest is kept: each beat's answer carries the job's cancel too.
                    self._early_cancels = {run: request}
            for lease in leases:
                lease.hear(request)

    def _disown(self) -> None:
        """In a forked child, close our copy of the subscription, which would hide the parent's death."""
        if (sock := internals.socket_of(self._subscription)) is not None:
            try:
                os.close(sock.detach())
            except OSError as error:
                log.debug("Could not close the inherited subscription: %s", error)


def _pause(lease: Lease, now: float) -> float:
    return _NEWS if lease.has_news and now - lease.made_at < _YOUNG else _BEAT


_heartbeats: dict[str, Heartbeat] = {}
_inherited: list[Heartbeat] = []  # kept from the collector, whose finalizers would use the parent's sockets
_creating = threading.Lock()


def heartbeat_for(store: Store) -> Heartbeat:
    """This process's heartbeat for the store."""
    with _creating:
        if store.address not in _heartbeats:
            _heartbeats[store.address] = Heartbeat(store)
        return _heartbeats[store.address]


def _after_fork() -> None:
    global _creating
    _creating = threading.Lock()  # another thread may have held it at the fork
    for heartbeat in _heartbeats.values():
        heartbeat._disown()
        _inherited.append(heartbeat)
    _heartbeats.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
