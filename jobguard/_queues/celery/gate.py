"""The gate between the broker and the pool. It starts jobs in order, and lets no message outstay the broker's timeout.

A guarded job's message is stored under a lease and acknowledged before the job starts, and only when a slot is free.
What can't start within a moment makes way for other workers: it goes back to the broker, or a guarded job goes to the
waiting room, where the broker would lose its place or it isn't due for a while.

The worker's bootstep calls it, always in the loop of the worker's main process. It needs no lock, but it can be entered
again from within: pausing the broker may deliver a message, and on the solo pool a whole job runs inside `_dispatch`.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Mapping

from celery.exceptions import InvalidTaskError
from kombu.exceptions import ContentDisallowed, DecodeError

from jobguard._model.states import Ending, State
from jobguard._queues.celery import envelope, internals
from jobguard._queues.celery.attempt import SHUTDOWN
from jobguard._queues.celery.broker import Broker
from jobguard._queues.celery.claims import Claim, Claims, NotClaimed
from jobguard._queues.celery.held import SHORTEST_HOLD, Held
from jobguard._queues.celery.internals import Consumer, Message, Request, Strategy, Task
from jobguard._queues.celery.line import Line
from jobguard._queues.celery.occupancy import SHORT, Occupancy
from jobguard._queues.celery.parking import Parking
from jobguard._queues.celery.request import GuardedRequest
from jobguard._queues.celery.sqs import Throttle

log = logging.getLogger("jobguard")

# Nothing announces the end of a plain task, so the gate looks for it: often while that may be a short one.
_SOON, _TURN = 0.005, 0.1


def _nothing(*args: object) -> None:
    """The acknowledgement that Celery makes for a message which the gate has already acknowledged."""


class Gate:
    """One for each connection to the broker. Everything here runs in the worker's loop."""

    def __init__(self, consumer: Consumer, claims: Claims, guarded: Mapping[str, Strategy]) -> None:
        self._consumer, self._claims = consumer, claims
        self._broker, self._pool = Broker(consumer), Occupancy(consumer, claims)
        self.parking = Parking(consumer, self._broker, claims, guarded)
        self._line = Line(consumer, self._broker, self.parking)
        is_sqs = self._broker.kind == "sqs"
        self._throttle = Throttle(internals.task_consumer(consumer), self._wanted) if is_sqs else None
        self._solo = internals.is_solo(consumer)
        # RabbitMQ sends messages ahead, and they would lie unread for as long as a plain task blocks the loop.
        self._plain_tasks_trap = self._solo and self._broker.kind == "amqp"
        self._blocked_since: float | None = None
        self._has_made_way = False
        """No slot came free in time. Until one does, the worker takes nothing."""
        self._busy = False
        """The line is being worked through, so a message that comes meanwhile only joins it."""
        self._mid_delivery = False
        self._closed = False

    def receive(self, task: Task, guarded: bool, strategy: Strategy, message: Message, *arguments: object) -> None:
        """Take a message in the place of its task's strategy."""
        eta, now = envelope.eta_of(message), time.monotonic()
        if self._solo:  # a deferred acknowledgement would wait out the next job
            arguments = (arguments[0], message.ack_log_error, message.reject_log_error, *arguments[3:])
        if not (guarded or eta or self._plain_tasks_line_up(now)):
            self._pool.note_plain_task(now)
            strategy(message, *arguments)
            return
        held = Held(task, guarded, strategy, message, arguments, now, now + (eta - time.time() if eta else 0))
        if guarded and not self._broker.may_be_a_copy(message):
            self._claims.note_arrival(task, message, self._broker.queue_of(message))
        is_for_room = held.due - now > SHORTEST_HOLD or self.parking.is_placed_from_room(held)
        if not (is_for_room and self.parking.park(held)):
            self._line.add(held)
        self._mid_delivery = True
        try:
            self._admit()
        finally:
            self._mid_delivery = False

    def _plain_tasks_line_up(self, now: float) -> bool:
        """Otherwise they queue in the pool, as in Celery."""
        may_be_behind = bool(self._line.ready or self._line.returning) or self._claims.next_look <= now
        is_held_up = self._pool.is_full or self._busy or self._has_made_way or self._closed
        return may_be_behind or is_held_up or self._plain_tasks_trap

    def hand_on(self, request: Request, to_pool: Callable[[Request], None]) -> None:
        """A plain task that Celery had put aside, for its rate limit say, must not wait behind long jobs."""
        is_plain = not isinstance(request, GuardedRequest)
        if self._pool.is_full and is_plain and self._broker.can_give_back(request.message):
            internals.unreserve(request)
            self._broker.give_back(request.message, to_front=True)
        else:
            to_pool(request)

    def _wanted(self) -> int | None:
        if self._pool.has_short_plain_tasks and not self._claims.held and not self._pool.is_full:
            return None
        return 0 if self._pool.is_full else max(0, self._pool.free - len(self._line.ready))

    def next_turn(self) -> float:
        """The moment of `time.monotonic` at which `turn` may have something to do that nothing is going to announce."""
        now, line, pool = time.monotonic(), self._line, self._pool
        is_stopped = self._has_made_way or self._broker.paused or bool(self._throttle and self._throttle.stopped)
        if self._closed or SHUTDOWN.level:
            return math.inf
        if pool.is_full:  # a guarded job's end is announced
            return now + _TURN if line.ready or not self._has_made_way else line.countdowns.next_due
        if pool.free <= 0 and (line.ready or is_stopped):
            return now + (_TURN if self._has_made_way or not pool.has_recent_plain_task else _SOON)
        if line.ready or line.returning:
            return min(now + _TURN, line.countdowns.next_due)
        return now if is_stopped else min(line.countdowns.next_due, self._claims.next_look)

    def turn(self) -> None:
        """Called each second, at `next_turn`, and whenever a job's slot comes free or the waiting room has news."""
        self._broker.note_turn()
        if self._closed or self._busy:
            return
        self.parking.attend()
        self._line.note_due()
        self._admit()
        now, ready = time.monotonic(), self._line.ready
        if self._pool.is_full or (self._pool.free <= 0 and (self._has_made_way or any(one.guarded for one in ready))):
            self._blocked_since = self._blocked_since or now
            if now - min([self._blocked_since, *(held.since for held in ready)]) >= SHORT:
                self._has_made_way = True
                self._make_way(after_read=True)
        else:
            self._blocked_since = None
            if not SHUTDOWN.level and not self._closed:
                self._broker.resume()
                if self._throttle:
                    self._throttle.resume()
        self._working(self._line.renew_overdue)

    def _working(self, action: Callable[[], None]) -> None:
        was_busy, self._busy = self._busy, True
        try:
            action()
        finally:
            self._busy = was_busy

    def _admit(self) -> None:
        if not self._busy:
            self._working(self._admit_in_order)

    def _admit_in_order(self) -> None:
        passed_over: set[Held] = set()
        limited: set[str] = set()  # asked again, a rate limit could let a later job go before one that it has held back
        while not (self._pool.is_full or SHUTDOWN.level or self._closed):
            is_free = self._pool.free > 0
            self._has_made_way &= not is_free
            if self._has_made_way:
                return
            if self._claims.next_look <= time.monotonic():
                self._line.add_first_parked()
            held = self._line.first(passed_over)
            if held is None or (held.guarded and not is_free):
                return
            if not held.guarded:
                self._start_plain(held)
                continue
            if self._claims.rate_limit_wait(self._consumer, held.task.name):
                limited.add(held.task.name)
            if not self._admit_guarded(held, is_limited=held.task.name in limited):
                passed_over.add(held)

    def _start_plain(self, held: Held) -> None:
        self._line.remove(held)
        self._pool.note_plain_task(began := time.monotonic())
        if self._plain_tasks_trap and not self._pool.is_likely_short(held.task.name):
            self._broker.pause(loop_will_block=True, mid_delivery=self._mid_delivery)
            self._line.release(keeping_plain=True)
        self._dispatch(held, *held.arguments)
        if self._plain_tasks_trap:
            self._pool.note_run_time(held.task.name, time.monotonic() - began)

    def _admit_guarded(self, held: Held, *, is_limited: bool) -> bool:
        """False if it has to wait for more than a slot."""
        claim: Claim | NotClaimed = NotClaimed.TRY_LATER
        if self.parking.is_placed_from_room(held):  # the store couldn't take it as it came
            claim = NotClaimed.ELSEWHERE
        elif not is_limited:
            queue, rank = self._broker.queue_of(held.message), self._broker.rank_of(held.message)
            claim = self._claims.take(held.task, held.message, queue, held.parked, held.lodging, rank)
        if claim is NotClaimed.ELSEWHERE and self.parking.park(held):
            self._line.remove(held)
            return True
        if claim in (NotClaimed.TRY_LATER, NotClaimed.ELSEWHERE) or (claim is NotClaimed.OVERTAKEN and not held.parked):
            if held.parked:
                self._line.remove(held)
                self._claims.rooms.put_off_look(_TURN)
            return False
        self._line.remove(held)
        if isinstance(claim, Claim):
            self._start(held, claim)
        else:
            held.message.ack()
        return True

    def _start(self, held: Held, claim: Claim) -> None:
        message = held.message
        message.jobguard_claim = claim
        message.jobguard_pool_limits = internals.pool_time_limits(self._consumer)
        self._blocked_since = None
        if self._solo:  # the loop stops until the job ends, and could renew or give back nothing meanwhile
            self._make_way(countdowns_too=True)
        # The claim came first, so a death before this line leaves two copies and never none. The store drops one.
        # Before a pause, this would have RabbitMQ send another message, which would go back out of turn.
        try:
            message.ack()
        except Exception:  # in a timer, Celery only logs some of these, and doesn't reconnect
            claim.hand_back()
            claim.free()
            raise
        body, _, _, callbacks = held.arguments
        if not self._dispatch(held, body, _nothing, _nothing, callbacks):
            claim.abandon(Ending(State.FAILED, "not-started", "Celery could not read the job's message."), written=True)
            claim.free()

    def _dispatch(self, held: Held, *arguments: object) -> bool:
        """Pass a message to its strategy. False if it is malformed.

        Celery's own handler of such a message is no longer on the stack, so its part is played here.
        """
        try:
            held.strategy(held.message, *arguments)
        except (InvalidTaskError, ContentDisallowed, DecodeError) as error:
            if held.message.acknowledged:
                log.error("Task %s has a message that can't be read: %r", held.task.name, error)
            elif isinstance(error, DecodeError):
                internals.reject_undecodable(self._consumer, held.message, error)
            else:
                internals.reject_invalid(self._consumer, arguments[0], held.message, error)
            return False
        return True

    def _make_way(self, *, after_read: bool = False, countdowns_too: bool = False) -> None:
        def make_way() -> None:
            self._broker.pause(loop_will_block=self._solo, mid_delivery=self._mid_delivery)
            # A read that is waiting would take back the first message that is returned, which is the newest.
            if not (after_read and self._broker.paused and self._broker.is_reading):
                self._line.release(countdowns_too=countdowns_too)

        self._working(make_way)

    def close(self) -> None:
        """The worker is shutting down, or has lost the broker. Either way it drops what hasn't started."""
        self._closed = True
        for claim in list(self._claims.held.values()):
            if not claim.accepted:
                claim.hand_back()
                claim.free_when_ended()  # it may have started all the same, and then it keeps its slot
        try:
            # A read that is still waiting would take the first parked job that is sent back, and nobody would see it.
            if self._consumer.connection is not None and SHUTDOWN.level == SHUTDOWN.WARM and self._broker.is_reading:
                self._broker.pause(loop_will_block=True, mid_delivery=False)
            if self._consumer.connection is not None and not self._solo:
                self._broker.pause(loop_will_block=False, mid_delivery=False)
            self._line.release(countdowns_too=True)
        finally:
            self._broker.close()
