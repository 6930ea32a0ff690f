"""The waiting rooms that one worker attends, where jobs wait that have left the broker and can't start yet.

There is one room for each queue. The worker's loop parks jobs and looks for the next one. The worker's settler hears
the rooms' announcements, in its own thread, and that subscription is what shows a room to be attended.
"""

from __future__ import annotations

import json
import logging
import math
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from jobguard._model.placing import Ledger, Waiter, Want
from jobguard._store import ledgers
from jobguard._store.lease import Admission, Lease
from jobguard._store.outages import reaching
from jobguard._store.store import PREFIX, Step, Store, new_token
from jobguard._store.stored import Stored

log = logging.getLogger("jobguard")

_UNASKED_LOOK = 30.0  # seconds between looks when nothing has been announced
_AFTER_PASSING_OVER = 5.0
_CHECK = 5.0  # seconds between checks that Redis still has what was parked
_RESTORING = 2.0  # seconds in which a job that runs elsewhere writes its lost record again


def room_of(realm: str | None, queue: str | None) -> str:
    return json.dumps([realm, queue], separators=(",", ":"))


def has_waiters(store: Store, stored: Stored) -> bool:
    """Whether any job is in this one's room."""
    with reaching(store.redis):
        return bool(store.redis.exists(f"{PREFIX}room:{room_of(stored.realm, stored.queue)}"))


def put_ahead(
    store: Store, step: Step, key: str, message: bytes | None, route: Mapping[str, object], *, has_backlog: bool
) -> bool:
    """Put a requeued job first in its room, instead of sending it. False if nothing is there for it to go ahead of."""
    stored = step.stored
    where = {"run": stored.run, "room": room_of(stored.realm, stored.queue), "route": route}
    return bool(store.call("put_ahead", message, ticket=step.ticket, delivery=key, has_backlog=has_backlog, **where))


@dataclass(frozen=True)
class Parked:
    stored: Stored
    message: bytes | None


@dataclass(frozen=True)
class Look:
    waiters: Sequence[tuple[str, Waiter]]
    """The first of each lane, with its scope."""
    ledger: Ledger | None
    """That of the caller's host, if any job waits."""


@dataclass(frozen=True)
class _Spare:
    """A copy of what was parked. The broker no longer has the message, and Redis may lose its data."""

    lease: Lease
    due: float
    eta: float | None
    route: Mapping[str, object]
    want: Want
    mark: int
    """Counts this worker's parkings. Redis keeps the latest count, which tells how many of them it remembers."""


class Rooms:
    """Each method that asks Redis makes one try, and raises `StoreUnavailable` if it is away."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.has_waiters = False
        """As of the last look."""
        self.attended: Sequence[str] = ()
        self._has_news = True
        self._next_look = math.inf
        self._parker, self._mark = new_token(), 0
        self._spares: dict[str, _Spare] = {}
        self._lock = threading.Lock()  # keeps the marks in order
        self._checked_at = time.monotonic()
        self._lost: list[_Spare] = []
        self._heard: list[str] = []

    @property
    def next_look(self) -> float:
        """The moment of `time.monotonic` from which a job may be due."""
        return -math.inf if self._has_news else self._next_look

    def park(
        self,
        lease: Lease,
        wait: float,
        route: Mapping[str, object],
        want: Want,
        *,
        eta: float | None = None,
        again: bool = False,
        expires_in: float | None = None,
    ) -> Admission:
        """Store a job's message, to be due in `wait` seconds. BUSY also means that the room can't take it.

        `eta` is the same moment as the message has it, in Unix time.
        """
        room = room_of(lease.job.realm, lease.job.queue)
        with self._lock:
            mark = self._mark + 1
            answer = lease.park(
                room=room,
                wait=wait,
                eta=eta,
                route=route,
                want=ledgers.for_lua(want),
                parker=self._parker,
                mark=mark,
                again=again,
                expires_in=expires_in,
            )
            self._mark = mark
            if answer == Admission.GO or (again and answer == Admission.DUPLICATE and lease.stored.parking):
                due = time.monotonic() + wait
                self._spares[lease.run] = _Spare(lease, due, eta, route, want, mark)
                self._next_look = min(self._next_look, due)
        return answer

    def look(self, waits: Mapping[str, float], size: str = "<>") -> Look:
        """`waits` has each scope of the caller's, and in how long it may start one. `size` is as in `Machine`."""
        scopes, host = {scope: not wait for scope, wait in waits.items()}, self._store.settings.host
        # In this order, so that no announcement is lost.
        self._has_news, self.has_waiters, self._next_look = False, True, -math.inf
        found = json.loads(
            self._store.call(
                "look", rooms=self.attended, scopes=scopes, host=host, size=size, doubt=self._store.contact.doubt
            )
        )
        pauses = [_UNASKED_LOOK, found.get("due_in", math.inf)]
        if "passed_over" in found:
            pauses += [_AFTER_PASSING_OVER, *filter(None, waits.values())]
        self._next_look, self.has_waiters = time.monotonic() + min(pauses), bool(found["waiters"])
        waiters = [(one["scope"], ledgers.waiter_from(one)) for one in found["waiters"]]
        return Look(waiters, ledgers.ledger_from(host, found["ledger"]) if waiters else None)

    def set_aside(self, run: str, mark: str) -> bool:
        """False if the job's lane has that mark already."""
        return bool(self._store.call("set_aside", run=run, mark=mark))

    def change_want(self, run: str, want: Want) -> None:
        """The job keeps its place."""
        self._store.call("change_want", run=run, want=ledgers.for_lua(want))

    def fetch(self, run: str) -> Parked | None:
        """None if it has left the room."""
        found = self._store.call("fetch_parked", run=run)
        return Parked(Stored.from_reply(found[0]), found[1]) if found else None

    def look_within(self, seconds: float) -> None:
        self._next_look = min(self._next_look, time.monotonic() + seconds)

    def put_off_look(self, seconds: float) -> None:
        self._next_look = time.monotonic() + seconds

    def note_taken(self, run: str) -> None:
        self._spares.pop(run, None)

    def channels(self) -> list[str]:
        return [f"{PREFIX}room:{room}" for room in self.attended]

    def occupied_realms(self) -> set[str]:
        """The realms of the attended rooms that have jobs in them."""
        rooms = self.attended
        with reaching(self._store.redis), self._store.redis.pipeline(transaction=False) as pipeline:
            for room in rooms:
                pipeline.exists(f"{PREFIX}room:{room}")
            return {json.loads(room)[0] for room, exists in zip(rooms, pipeline.execute(), strict=True) if exists}

    def hear(self) -> None:
        self._has_news = True

    def patrol(self) -> None:
        """Drop the copies of jobs that have left, and park again those that Redis has lost."""
        if (self._spares or self._lost or self._heard) and time.monotonic() - self._checked_at >= _CHECK:
            self._checked_at = time.monotonic()
            # These were found lost at the last check. One that another worker runs has written its record since.
            self._park_lost()
            self._check()

    def _park_lost(self) -> None:
        for spare in list(self._lost):
            wait = max(0, spare.due - time.monotonic())
            answer = self.park(spare.lease, wait, spare.route, spare.want, eta=spare.eta, again=True)
            if answer == Admission.ENDED:
                spare.lease.release()  # it was cancelled meanwhile, and a settler is to tell the queue
            if answer not in (Admission.BUSY, Admission.CHANGED):
                self._lost.remove(spare)

    def _check(self) -> None:
        while True:
            with self._lock:
                remembered, left = self._store.call("check_parked", parker=self._parker, heard=self._heard)
                self._heard = [entry.decode() for entry in left]
                for run, token in map(str.split, self._heard):
                    if (spare := self._spares.get(run)) and spare.lease.token == token:
                        self.note_taken(run)
                if not left:
                    if remembered < self._mark:
                        self._note_loss(remembered)
                    return

    def _note_loss(self, remembered: int) -> None:
        lost = [spare for spare in list(self._spares.values()) if spare.mark > remembered]
        self._lost, self._mark = [*self._lost, *lost], remembered
        for spare in lost:
            self.note_taken(spare.lease.run)
        if lost:
            log.warning("Redis has lost %d of the jobs that this worker had parked. It stores them again.", len(lost))

    def leave(self, *, keeping_due: Collection[str] = ()) -> None:
        """Have the jobs of each room that no other worker attends sent back to the broker, where any tool sees them.

        In the rooms of `keeping_due`, those that are due stay, since they would go behind the broker's backlog.
        """
        if self._spares:  # this is the last chance for them
            self._check()
        if self._lost:
            time.sleep(_RESTORING)
            self._park_lost()
        for room in self.attended:
            while self._store.call("clear_room", room=room, keeps_due=room in keeping_due):
                pass
