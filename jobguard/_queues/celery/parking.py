"""Celery's side of the waiting room: putting a guarded message there, and making one of what is found there.

Only the gate calls it, in the loop of the worker's main process.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping

from jobguard._model.placing import Needs
from jobguard._queues.celery import envelope, internals, realms
from jobguard._queues.celery.broker import Broker
from jobguard._queues.celery.claims import Claims, NotClaimed
from jobguard._queues.celery.envelope import Envelope
from jobguard._queues.celery.held import Held
from jobguard._queues.celery.internals import Consumer, Strategy
from jobguard._store.room import room_of

_ROUTE = ("exchange", "routing_key", "priority")


@functools.lru_cache(maxsize=1)
def _rooms_of(own_realms: tuple[str, ...], queues: tuple[str, ...]) -> Mapping[str, str]:
    """The queue of each room, by the room's name."""
    return {room_of(realm, queue): queue for realm in sorted(own_realms) for queue in sorted(queues)}


class Parking:
    def __init__(self, consumer: Consumer, broker: Broker, claims: Claims, strategies: Mapping[str, Strategy]) -> None:
        """`strategies` has Celery's own handler of each guarded task, by its name."""
        self._consumer, self._broker, self._claims, self._strategies = consumer, broker, claims, strategies
        self.attend()

    def attend(self) -> None:
        """Follow the worker's queues, which a remote command can change."""
        self._claims.rooms.attended = list(self._rooms())
        self._claims.placer.queues = self._broker.queue_names

    def _rooms(self) -> Mapping[str, str]:
        return _rooms_of(realms.realms_of(self._consumer.app), tuple(self._broker.queue_names))

    def rooms_with_backlog(self) -> set[str]:
        return {room for room, queue in self._rooms().items() if self._broker.has_backlog(queue)}

    def is_placed_from_room(self, held: Held) -> bool:
        """A job that needs something is always parked, so that the room alone says whose turn it is."""
        is_fresh = held.guarded and not held.parked
        return is_fresh and bool(
            Needs.of(self._claims.options_for(held.task, held.message)) and self._broker.home_of(held.message)
        )

    def park(self, held: Held) -> bool:
        """True if the message has been dealt with, and acknowledged. A job that was parked has its `place` set."""
        message = held.message
        if not (held.guarded and (queue := self._broker.home_of(message))):
            return False
        route = {name: message.delivery_info.get(name) for name in _ROUTE}
        wait, rank = max(0, held.due - time.monotonic()), self._broker.rank_of(message)
        place = self._claims.park(held.task, message, queue, wait, route, rank)
        if place is NotClaimed.TRY_LATER:
            return False
        if isinstance(place, float):
            held.place = place
        message.ack()
        return True

    def first(self) -> Held | None:
        """The job to start next, of those that fit and whose rate limits let them start."""
        names, claims = {envelope.scope_of(name): name for name in self._strategies}, self._claims
        placed = claims.first_parked(
            {scope: claims.rate_limit_wait(self._consumer, name) for scope, name in names.items()}
        )
        if placed is None:
            return None
        parked = placed.parked
        stored, app, now = parked.stored, self._consumer.app, time.monotonic()
        assert stored.parking
        assert parked.message
        name = names[stored.scope]
        message = Envelope.decode(parked.message).as_received(app, stored.parking.route)
        message.jobguard_queue, message.jobguard_overrides = stored.queue, stored.overrides
        body = None if "task" in message.headers else message.decode()
        arguments = body, None, None, internals.message_callbacks(self._consumer)
        task, strategy = app.tasks[name], self._strategies[name]
        return Held(
            task, True, strategy, message, arguments, now, now, stored.parking.place, stored.run, placed.lodging
        )
