"""A worker's part in placing jobs: its entry in the fleet, its waiting rooms, and its choice of the next job from them.

The thread that takes jobs calls `next`. The worker's settler calls `patrol` and `hear`, in its own thread.
"""

from __future__ import annotations

import importlib.metadata
import logging
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from jobguard._engine import placement
from jobguard._model.placing import Ledger, Lodging, Machine, Waiter, Want
from jobguard._process.inventory import Inventory
from jobguard._store import fleet, ledgers
from jobguard._store.room import Parked, Rooms
from jobguard._store.store import PREFIX, Store, new_token

log = logging.getLogger("jobguard")

_REPORT_EVERY = 5.0
_EVICT_EVERY = 300.0
_WHILE_WAITING = 2.0  # seconds between looks while a job doesn't fit: nothing announces that a stranger has left


@dataclass(frozen=True)
class Placed:
    parked: Parked
    lodging: Lodging | None
    """None for a job that needs nothing."""


class Chooser:
    """Chooses for this process's host. `jobguard run` has one too."""

    def __init__(self, store: Store) -> None:
        self._store, self.inventory = store, Inventory(store.settings)
        self._machine: Machine | None = None
        self._evicted_at: dict[str, float] = {}

    def machine(self, ledger: Ledger | None = None) -> Machine:
        fresh = self.inventory.machine()
        machine = self._machine = placement.with_strangers(fresh, ledger, self._machine) if ledger else fresh
        return machine

    def choose(self, waiters: Sequence[Waiter], ledger: Ledger) -> tuple[placement.Choice, Lodging | None]:
        machine = self.machine(ledger)
        choice = placement.choose(waiters, machine, ledger)
        if choice.reservation:
            ledgers.reserve(self._store, choice.reservation)
        self._evict_for({waiter.run for waiter in waiters if placement.is_kept_out(waiter, machine)}, machine, ledger)
        lodging = (
            Lodging(choice.waiter.want.needs, choice.spot, machine.memory) if choice.waiter and choice.spot else None
        )
        return choice, lodging

    def _evict_for(self, kept_out: set[str], machine: Machine, ledger: Ledger) -> None:
        """One eviction shows whether the stranger is real. Beside a real one, more would only cost jobs their model."""
        self._evicted_at = {run: at for run, at in self._evicted_at.items() if ledger.now - at < _EVICT_EVERY}
        for booking in placement.kept_among_strangers(machine, ledger) if kept_out - self._evicted_at.keys() else ():
            ledgers.evict_kept(self._store, booking.job_id)
            self._evicted_at |= dict.fromkeys(kept_out, ledger.now)


class Placer:
    """Each method that asks Redis makes one try, and raises `StoreUnavailable` if it is away."""

    def __init__(
        self, store: Store, name: str, on_news: Callable[[], None], is_stopping: Callable[[], bool] = bool
    ) -> None:
        self.name, self._store, self._on_news, self._is_stopping = name, store, on_news, is_stopping
        self.rooms, self._chooser = Rooms(store), Chooser(store)
        self.queues: Sequence[str] = ()
        self.is_closed = False
        """Its host is drained or cordoned, so it is to take no job."""
        self.has_work = False
        """At the last look, a job waited that this worker can run once there is room."""
        self.leaving: Collection[str] | None = None
        """Set to have the settler's thread leave the rooms, with this as `keeping_due`."""
        self._id, self._version = new_token(), ""
        self._ledger: Ledger | None = None
        self._size = "<>"
        self._has_reported = False
        self._reported_at = -math.inf

    def start(self) -> None:
        self._version = importlib.metadata.version("jobguard")
        self._chooser.inventory.start()

    def next(self, waits: Mapping[str, float], ranks: Mapping[str, int] | None = None) -> Placed | None:
        """The parked job to claim now. `waits` is as in `Rooms.look`, and `ranks` puts some scopes before others."""
        while True:
            look = self.rooms.look(waits, self._size)
            if look.ledger is None:
                self.has_work = False
                return None
            self._note(look.ledger)
            waiters = [_ranked(waiter, ranks[scope]) if ranks else waiter for scope, waiter in look.waiters]
            choice, lodging = self._chooser.choose(waiters, look.ledger)
            machine = self._chooser.machine(look.ledger)
            self.has_work = any(machine.could_hold(waiter.want.needs) for waiter in waiters)
            self._clear_lanes(waiters, machine)  # at every look, since other lanes may never run dry
            if choice.waiter is None:
                self.rooms.look_within(min(choice.look_in, _WHILE_WAITING))
                return None
            self.rooms.look_within(0)
            if parked := self.rooms.fetch(choice.waiter.run):  # or another worker has been quicker
                return Placed(parked, lodging)

    def _clear_lanes(self, waiters: Sequence[Waiter], machine: Machine) -> None:
        self._size = machine.size
        for waiter in waiters:
            mark = placement.aside_mark(waiter.want.needs, machine)
            if placement.blocks_lane(waiter, machine) and self.rooms.set_aside(waiter.run, mark):
                self.rooms.look_within(0)
                self.has_work = True  # for all that is known of the jobs behind it
                self._on_news()

    def lodging_for(self, want: Want) -> Lodging | None:
        """For a job that can't be parked, and so is placed at once or not at all."""
        ledger = self._report()
        return self._chooser.choose([Waiter("", ledger.now, want)], ledger)[1]

    def note_refusal(self) -> None:
        """The store has said that the host is closed. The next report learns more."""
        self.is_closed, self._reported_at = True, -math.inf

    def _note(self, ledger: Ledger) -> None:
        before, self._ledger = self._ledger, ledger
        if ledger.why_closed != (before and before.why_closed):
            if ledger.why_closed:
                log.warning("This worker takes no more jobs. %s", ledger.why_closed)
            else:
                log.warning("This worker takes jobs again.")
        if self.is_closed == ledger.admits:
            self.is_closed = not ledger.admits
            self.rooms.hear()
            self._on_news()

    def _report(self) -> Ledger:
        machine = self._chooser.machine(self._ledger)
        where = self.name, self._store.settings.host, self.queues, self.rooms.attended
        profile = fleet.Profile(*where, machine, self._version, self._is_stopping())
        began = time.monotonic()
        ledger = fleet.report(self._store, self._id, profile, has_reported=self._has_reported)
        self._reported_at, self._has_reported = began, True
        self._note(ledger)
        return ledger

    def patrol(self) -> None:
        if time.monotonic() - self._reported_at >= _REPORT_EVERY:
            self._report()
        self.rooms.patrol()

    def channels(self) -> list[str]:
        """A worker that is stopping may take days to, and attends no room meanwhile."""
        return [] if self._is_stopping() else [*self.rooms.channels(), f"{PREFIX}host:{self._store.settings.host}"]

    def hear(self, channel: str, data: object) -> None:
        """An announcement, or the answer to subscribing, before which one may have been missed."""
        if channel.startswith(f"{PREFIX}host:") and data != b"":
            self._reported_at = -math.inf
        if channel.startswith(f"{PREFIX}room:") or (channel.startswith(f"{PREFIX}host:") and self.rooms.has_waiters):
            self.rooms.hear()
            self._on_news()

    def stop(self, *, keeping_due: Collection[str] = ()) -> None:
        self._chooser.inventory.stop()
        fleet.forget(self._store, self._id)
        self.rooms.leave(keeping_due=keeping_due)


def _ranked(waiter: Waiter, rank: int) -> Waiter:
    return replace(waiter, want=replace(waiter.want, rank=rank))
