"""The thread that serves every listener of a process, over one subscription to one Redis.

Changes are pushed. But a subscription misses what is announced while it is down, and release 1 announces nothing, so
the hub also reads the stream of endings every two seconds. It is there only while it has listeners.
"""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable

from jobguard._engine.listener import Listener
from jobguard._model import threads
from jobguard._model.errors import StoreUnavailable
from jobguard._model.records import JobRecord
from jobguard._store import feed, listing
from jobguard._store.feed import Feed
from jobguard._store.outages import LONGEST_FOR_READERS, StoreRefused
from jobguard._store.store import Store
from jobguard._store.stored import WRITING, Stored

log = logging.getLogger("jobguard")

Look = Callable[[str], tuple[Stored | None, JobRecord | None]]
"""Reads a job by its id, and asks its queue too."""

_CATCH_UP = 2.0
_LOOKS_A_SECOND = 100  # over all listeners, since only a look finds a job that its queue has dropped
_LOOKS_AT_ONCE = 50

_lock = threading.Lock()
_hubs: dict[Store, Hub] = {}


def join(store: Store, look: Look, listener: Listener) -> Callable[[], None]:
    """Returns the way to leave."""
    with _lock:
        hub = _hubs.get(store) or Hub(store, look)
        _hubs[store] = hub
        hub.joining.append(listener)
    hub.feed.wake()

    def leave() -> None:  # it takes no lock, since the garbage collector may call it anywhere
        listener.is_closed = True
        listener.wake()
        hub.feed.wake()

    return leave


class Hub:
    def __init__(self, store: Store, look: Look) -> None:
        self._store, self._look, self.feed = store, look, Feed(store)
        self.joining: list[Listener] = []
        self.listeners: list[Listener] = []
        self._by_channel: dict[str, list[Listener]] = {}
        self._read_upto = math.inf
        """The moment, on Redis's clock, up to which the stream of endings has been read."""
        self._caught_up_at = self._answered_at = time.monotonic()
        threads.start(self._run, "jobguard-events")

    def _run(self) -> None:
        while self._gather():
            try:
                self._turn()
            except StoreUnavailable as error:
                self._on_outage(error)
            except Exception as error:
                for listener in self.listeners:
                    listener.fail(error)
        self.feed.close()

    def _gather(self) -> bool:
        with _lock:
            self.listeners = [one for one in (*self.listeners, *self.joining) if one.needs_more]
            self.joining = []
            if not self.listeners:
                del _hubs[self._store]
        self._by_channel = defaultdict(list)
        for listener in self.listeners:
            self._by_channel[listener.channel].append(listener)
        return bool(self.listeners)

    def _on_outage(self, error: StoreUnavailable) -> None:
        log.debug("Still listening, through an outage: %s", error)
        for listener in self.listeners:
            listener.outage, listener.is_listening = error, False
            if not listener.is_answered or time.monotonic() - self._answered_at > LONGEST_FOR_READERS:
                listener.fail(error)
        time.sleep(0.25)

    def _turn(self) -> None:
        if new := [one for one in self.listeners if one.since is None]:
            now = listing.clock(self._store)
            for listener in new:
                listener.since = now - (time.monotonic() - listener.made_at)
                self._read_upto = min(self._read_upto, listener.since)
        due = min((one.look_at for one in self.listeners if one.job_id), default=math.inf)
        self._receive(0 if new else max(0, min(due, self._caught_up_at + _CATCH_UP) - time.monotonic()))
        self._look_at_due()
        if time.monotonic() - self._caught_up_at >= _CATCH_UP:
            self._catch_up()
        self._answered_at = time.monotonic()

    def _receive(self, timeout: float) -> None:
        for channel, stored in self.feed.receive(set(self._by_channel), timeout):
            for listener in self._by_channel.get(channel, ()):
                if stored:
                    self._pass_on(listener, stored)
                else:
                    listener.look_at = 0  # its job may have changed since the last look
        for listener in self.listeners:
            if not listener.is_listening and self.feed.has(listener.channel):
                listener.is_listening, listener.outage = True, None
                listener.is_answered |= listener.job_id is None
                listener.wake()

    def _pass_on(self, listener: Listener, stored: Stored) -> None:
        """What has been announced, as opposed to what a look has found."""
        if listener.job_id and stored.state.terminal and not listener.is_answered:
            listener.earlier_runs.add(stored.run)
        if stored.state.terminal and stored.run in listener.earlier_runs:
            listener.look_at = 0
        else:
            self._tell(listener, stored.record, stored)

    def _tell(self, listener: Listener, record: JobRecord, stored: Stored | None) -> None:
        if listener.job_id and stored and stored.being_written and stored.now - (stored.ended_at or 0) < WRITING:
            listener.look_at = time.monotonic() + 0.01
        else:
            listener.hear(record, stored)

    def _look_at_due(self) -> None:
        now, due = time.monotonic(), defaultdict[str, list[Listener]](list)
        for listener in self.listeners:
            if listener.job_id and listener.look_at <= now and (listener.job_id in due or len(due) < _LOOKS_AT_ONCE):
                due[listener.job_id].append(listener)
        if not due:
            return
        found = {job_id: seen for job_id in due if (seen := self._try_look(job_id, due[job_id]))}
        for listeners in due.values():
            for listener in listeners:
                listener.look_at = now + max(_CATCH_UP, len(self.listeners) / _LOOKS_A_SECOND)
        self._receive(0)  # first, since what has been announced meanwhile is older than the looks
        for job_id, (stored, record) in found.items():
            for listener in due[job_id]:
                if stored and not listener.is_answered:
                    listener.since = stored.now  # any earlier ending is in this look, or is that of an earlier run
                    listener.earlier_runs.update([stored.run] if stored.is_ending else [])
                if record:
                    self._tell(listener, record, stored if stored and stored.state == record.state else None)
                listener.is_answered = True
                listener.wake()

    def _try_look(self, job_id: str, listeners: list[Listener]) -> tuple[Stored | None, JobRecord | None] | None:
        """None if only the Redis of some queue is away, which is no reason to stop hearing from our own."""
        try:
            return self._look(job_id)
        except StoreUnavailable as error:
            listing.clock(self._store)
            for listener in listeners:
                if not listener.is_answered:
                    listener.fail(error)
            return None

    def _catch_up(self) -> None:
        try:
            self._store.sweep(shared=True)  # with no worker alive, nobody else finds one that is lost
        except StoreRefused as error:
            log.debug("Listening on without looking for lost workers: %s", error)
        by_job = defaultdict(list)
        for listener in self.listeners:
            by_job[listener.job_id].append(listener)
        began, endings = listing.clock(self._store), list(feed.endings(self._store, self._read_upto))
        self._receive(0)
        for ended in endings:
            missed = [
                one
                for one in (*by_job.get(ended.id, ()), *by_job.get(None, ()))
                if ended.at + 0.001 > (one.since or 0) and one.wants(ended.id, ended.tags)
                if not one.has_heard_end_of(ended.run)
            ]
            if missed and (stored := self._store.read_run(ended.run)):
                for listener in missed:
                    self._pass_on(listener, stored)
        self._read_upto, self._caught_up_at = began, time.monotonic()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()  # another thread may have held it at the fork
    for hub in _hubs.values():
        _inherited.append(hub)
        for listener in (*hub.listeners, *hub.joining):
            listener.orphan()
    _hubs.clear()


_inherited: list[Hub] = []  # kept from the collector, whose finalizers would use the parent's sockets

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
