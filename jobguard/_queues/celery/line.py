"""The messages that wait at a worker's gate, in the order of their queue, and their ways out other than starting.

Only the gate calls it, in the loop of the worker's main process.
"""

from __future__ import annotations

import bisect
import math
import time
from collections.abc import Collection

from jobguard._queues.celery import envelope, internals
from jobguard._queues.celery.broker import Broker
from jobguard._queues.celery.held import Countdowns, Held, hold_for
from jobguard._queues.celery.internals import Consumer
from jobguard._queues.celery.occupancy import SHORT
from jobguard._queues.celery.parking import Parking


class Line:
    def __init__(self, consumer: Consumer, broker: Broker, parking: Parking) -> None:
        self._consumer, self._broker, self._parking = consumer, broker, parking
        self.ready: list[Held] = []
        self.countdowns = Countdowns()
        self._places: dict[str, float] = {}
        """By task id: the place of each message that was given back to the broker from ahead of a parked job."""
        self._awaited_until: float | None = None

    @property
    def returning(self) -> bool:
        """Whether a message that was given back is to be waited for."""
        return bool(self._places)

    def add(self, held: Held) -> None:
        if held.due > held.since:
            held.widens_prefetch = True  # as Celery does, so that it doesn't block what is due
            internals.widen_prefetch(self._consumer)
            self.countdowns.add(held)
            return
        if self._places and not held.parked:
            held.place = self._places.pop(_id_of(held), math.inf)
        bisect.insort(self.ready, held, key=lambda one: one.rank)

    def add_first_parked(self) -> None:
        if not any(held.parked for held in self.ready) and (first := self._parking.first()):
            self.add(first)

    def note_due(self) -> None:
        self.ready += self.countdowns.take_due(time.monotonic())

    def first(self, passed_over: Collection[Held]) -> Held | None:
        """None also while one that was given back comes first. Another worker may have that, so the wait is short."""
        first = next((held for held in self.ready if held not in passed_over), None)
        if self._places and (first is None or (min(self._places.values()), False) < first.rank):
            self._awaited_until = self._awaited_until or time.monotonic() + SHORT
            if time.monotonic() < self._awaited_until:
                return None
            self._places.clear()
        self._awaited_until = None
        return first

    def remove(self, held: Held) -> None:
        (self.ready if held in self.ready else self.countdowns).remove(held)
        if held.widens_prefetch:
            internals.narrow_prefetch(self._consumer)

    def release(self, *, keeping_plain: bool = False, countdowns_too: bool = False) -> None:
        """Let other workers have what waits here, in a way that keeps its order."""
        unplaced: list[Held] = []
        for held in list(self.ready):
            # The broker couldn't keep its place among plain tasks that stay here either.
            needs_room = keeping_plain or not self._broker.keeps_order(held.message)
            if held.parked or (needs_room and self._parking.park(held)):
                self.remove(held)
                for earlier in unplaced:
                    earlier.place = min(earlier.place, held.place)
            else:
                unplaced.append(held)
        leaving = [*self.ready, *(self.countdowns if countdowns_too else ())]
        # On Redis each goes to the very front. A quorum queue sends them again in the order of their return.
        for held in reversed(leaving) if self._broker.kind == "redis" else leaving:
            if (held.guarded or not keeping_plain) and self._broker.can_give_back(held.message):
                self._give_back(held, to_front=True)

    def _give_back(self, held: Held, *, to_front: bool) -> None:
        self.remove(held)
        self._broker.give_back(held.message, to_front=to_front)
        if to_front and held.place < math.inf:
            self._places[_id_of(held)] = held.place

    def renew_overdue(self) -> None:
        """Renew or give up each message that has been held for long, before the broker takes it for lost."""
        if not (self.ready or self.countdowns):
            return
        now, broker = time.monotonic(), self._broker
        moment = now - hold_for(len(self.ready) + len(self.countdowns), broker.longest_hold)
        for held in self.countdowns.held_since(moment):
            if self._parking.park(held):
                self.remove(held)
            elif not broker.can_give_back(held.message) or broker.renew(held.message):
                self.countdowns.note_renewed(held, now)
            else:
                self._give_back(held, to_front=False)
        for held in [held for held in self.ready if held.since <= moment and not held.parked]:
            if held not in self.ready:
                continue
            # While the broker is paused, what is here waits only for a slot or for its return in order.
            keeps_turn = not held.guarded or broker.paused or internals.rate_limit_wait(self._consumer, held.task.name)
            if keeps_turn and broker.renew(held.message):
                held.since = now
            elif keeps_turn:
                self.release()
            elif broker.can_give_back(held.message):  # it waits for Redis or for another attempt, and others need not
                self._give_back(held, to_front=False)


def _id_of(held: Held) -> str:
    return str(envelope.task_fields(held.message).get("id"))
