"""The guarded jobs that a worker's main process has taken from the broker, each of which fills a slot.

A claim is a lease on a job that has not started. It covers the time from acknowledging the message until a pool process
starts the attempt: if the worker dies in between, a settler sends the stored message again. The gate makes claims in
the worker's loop, and Celery's callbacks free them, from whichever thread the pool uses.
"""

from __future__ import annotations

import enum
import functools
import logging
import math
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Mapping
from signal import SIGKILL, SIGTERM

from jobguard._engine.disposition import policy_for
from jobguard._engine.placer import Placed, Placer
from jobguard._model import threads
from jobguard._model.errors import StoreUnavailable
from jobguard._model.options import Options, changed
from jobguard._model.placing import Lodging, Needs, Want
from jobguard._model.states import Ending, State
from jobguard._model.text import one_line
from jobguard._queues.celery import envelope, internals, routes, settling, task_options
from jobguard._queues.celery.attempt import SHUTDOWN, rejected_ending
from jobguard._queues.celery.envelope import Envelope
from jobguard._queues.celery.internals import Consumer, Headers, Message, Task
from jobguard._store.heartbeat import heartbeat_for
from jobguard._store.lease import Admission, Lease
from jobguard._store.outages import StoreRejected, through_outage
from jobguard._store.requests import Admitting, Cancel, Job, Overrides, Policy
from jobguard._store.room import room_of
from jobguard._store.store import Store
from jobguard._store.stored import Stored

log = logging.getLogger("jobguard")

_USUAL = (SIGTERM, SIGKILL)
_SOON = 0.02
_AFTER_REJECTION = 10.0  # seconds until the waiting room is tried again


def revoke_request(*, terminate: bool, signal: str | int | None = None) -> Cancel:
    command = "revoke(terminate=True)" if terminate else "revoke"
    text = f"Stopped through Celery's {command}, which doesn't say who sent it."
    signum = internals.signal_number(signal) if terminate and signal else SIGTERM
    # SIGTERM is what Celery sends unless it is told otherwise, so that is an ordinary stop.
    return Cancel("revoke", text, grace=0 if signum == SIGKILL else None, signal=None if signum in _USUAL else signum)


class NotClaimed(enum.Enum):
    """What is to become of a message whose job could not be claimed."""

    TRY_LATER = enum.auto()
    """Redis is away, or another attempt holds the job. The message has to be kept."""
    DROP = enum.auto()
    """The job has ended, or this is a second copy. The message is to be acknowledged."""
    ELSEWHERE = enum.auto()
    """The job would rather run on another host, or has come to need something. It is to be parked."""
    OVERTAKEN = enum.auto()
    """Another worker has just booked its place, so the room is to be looked at again."""


_NOT_CLAIMED = {
    Admission.BUSY: NotClaimed.TRY_LATER,
    Admission.CLOSED: NotClaimed.TRY_LATER,
    Admission.ELSEWHERE: NotClaimed.ELSEWHERE,
    Admission.CHANGED: NotClaimed.ELSEWHERE,
    Admission.FULL: NotClaimed.OVERTAKEN,
}


class Claim:
    """One job's place in this worker. The pool process that starts the job takes its lease over."""

    def __init__(self, claims: Claims, lease: Lease) -> None:
        self._claims, self.lease = claims, lease
        self.accepted = False
        """A pool process has the job."""
        self._watched = False

    def header(self) -> Headers:
        """What the pool process needs. It gets the message too, to restore it if Redis loses it."""
        lease = self.lease
        return {
            "run": lease.run,
            "token": lease.token,
            "queue": lease.job.queue,
            "delivery": lease.delivery,
            "worker_pid": os.getpid(),
            "worker": lease.worker,
            "lodging": lease.lodging,
            "overrides": lease.overrides.options,
            "shutdown": SHUTDOWN.address,
        }

    def cancel(self, cancel: Cancel) -> None:
        self._claims.cancel(self.lease.job.id, cancel)

    def hand_back(self) -> None:
        """Have the job sent to the broker again, unless it has started."""
        self._claims.in_background(lambda: self.lease.release(only_unstarted=True))

    def abandon(self, ending: Ending | None, *, written: bool) -> None:
        """Record this ending, if the job has not started. If it has, its attempt records its own."""
        lease, store = self.lease, self._claims.store
        self._claims.in_background(lambda: store.abandon(lease.job.id, ending, token=lease.token, written=written))

    def free(self) -> None:
        """Give up the slot. The lease is renewed until the writes queued before this one have been made."""
        self._claims.in_background(lambda: self.lease.heartbeat.drop(self.lease))
        self._claims.held.pop(self.lease.token, None)
        self._claims.on_change()

    def free_when_ended(self, then: Callable[[Stored], None] = lambda stored: None) -> None:
        """For a job whose end the pool may never report, and which may hold its memory for a long while yet."""
        if self._watched:
            return
        self._watched = True
        lease, store = self.lease, self._claims.store

        def watch() -> None:
            stored = None
            try:
                while (stored := through_outage(lambda: store.read_run(lease.run))) and stored.token == lease.token:
                    time.sleep(0.25)
            except StoreRejected as error:
                log.warning("Job %s is taken to have ended, and its slot is free. %s", lease.mention, error)
            self.free()
            if stored:
                then(stored)

        # Started behind the queued writes, so that it sees an `abandon` that came just before.
        self._claims.in_background(lambda: threads.start(watch, "jobguard-orphan"))


class Claims:
    """Only `take`, `park`, `first_parked` and `note_arrival` wait on Redis, for one try.

    Other writes are made in order by a thread, so that an outage never blocks the worker's loop.
    """

    def __init__(self, store: Store, worker_name: str) -> None:
        self.store = store
        self.held: dict[str, Claim] = {}
        """By the token of their leases."""
        self.on_change: Callable[[], None] = lambda: None
        """Called from any thread when a slot has come free, Redis is back, or a job has been parked."""
        self.placer = Placer(store, worker_name, lambda: self.on_change(), lambda: bool(SHUTDOWN.level))
        self.rooms = self.placer.rooms
        self._redis_is_away = False
        self._worker_name = worker_name
        self._last_options: tuple[object, Options] | None = None
        self._writes: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._make_writes, name="jobguard-claims", daemon=True)

    def in_background(self, write: Callable[[], object]) -> None:
        """Queue a write. It is repeated through any outage, so it has to be safe to repeat."""
        self._writes.put(write)

    def start(self) -> None:
        self._thread.start()

    def _make_writes(self) -> None:
        while True:
            try:
                through_outage(self._writes.get())
            except Exception:
                log.exception("Could not update a job's record.")

    def flush(self, patience: float) -> None:
        """Wait up to `patience` seconds for the writes queued so far."""
        done = threading.Event()
        self.in_background(done.set)
        done.wait(patience if self._thread.is_alive() else 0)

    def cancel(self, job_id: str, cancel: Cancel, *, only_waiting: bool = False) -> None:
        self.in_background(lambda: self.store.cancel(Job(job_id), cancel, only_known=True, only_waiting=only_waiting))

    def rate_limit_wait(self, consumer: Consumer, task_name: str) -> float:
        """For how long the task's rate limit holds back its next job. Claimed, it would fill a slot as it waited."""
        wait = internals.rate_limit_wait(consumer, task_name)
        # For a job with an ETA, Celery counts the last one only in a timer, on its way to the pool.
        names = (claim.lease.job.name for claim in list(self.held.values()) if not claim.accepted)
        return _SOON if wait == 0 and task_name in names else wait or 0

    def note_unknown(self, message: Message) -> None:
        """Celery has just failed a task that this worker doesn't know, but whose sender had it guarded."""
        headers = message.headers or {}
        if envelope.KEY in headers and "id" in headers:
            name = one_line(headers["task"])
            text = f"The worker on {socket.gethostname()} took the job, and has no task called {name}."
            ending = Ending(State.FAILED, "not-started", text)
            queue_name = routes.without_delay(message.delivery_info.get("routing_key"))
            job = Job(str(headers["id"]), name, queue_name, envelope.scope_of(name))
            # Its sender notes the job only after publishing it, and may not have got there yet.
            self.in_background(lambda: self.store.enqueued(job, headers[envelope.KEY]))
            self.in_background(
                lambda: self.store.abandon(str(headers["id"]), ending, key=headers[envelope.KEY], written=True)
            )

    def note_arrival(self, task: Task, message: Message, queue_name: str | None) -> None:
        """Do for a message from a sender without jobguard what `publishing` does for the others: note it as queued."""
        if envelope.KEY in message.headers or self._redis_is_away:
            return
        key = Envelope.of(message).delivery().key
        try:
            self.store.enqueued(_job(task, message, queue_name), key, fresh=True)
        except StoreRejected as error:
            log.debug("Task %s has no record, as its claim is about to find: %s", task.name, error)
        except StoreUnavailable as error:
            log.debug("Could not note that a message of task %s has come: %s", task.name, error)
            self._await_redis(lambda: None)

    def take(
        self,
        task: Task,
        message: Message,
        queue_name: str | None,
        parked: str | None,
        lodging: Lodging | None,
        rank: int,
    ) -> Claim | NotClaimed:
        """Store the message under a lease, after which the broker's copy can be acknowledged."""

        def claim_it(lease: Lease) -> Admission:
            lease.admitting, lease.lodging = Admitting(room_of(lease.job.realm, lease.job.queue)), lodging
            want = Want.of(self.options_for(task, message), rank)
            if parked and want.needs and want.needs != (lodging and lodging.needs):
                self.rooms.change_want(parked, want)
                return Admission.FULL
            if not parked and want.needs:  # it has no room to wait in
                lease.lodging = self.placer.lodging_for(want)
                if lease.lodging is None:
                    return Admission.BUSY
            answer = lease.claim(parked=parked, lone=settling.is_lone(task, message))
            if answer == Admission.CHANGED:
                self._heed_overrides(task, message, lease)
                return claim_it(lease) if parked or not Needs.of(self.options_for(task, message)) else answer
            return answer

        lease = self._store_message(task, message, queue_name, claim_it, parked=parked)
        if isinstance(lease, NotClaimed):
            return lease
        if lease.stored.is_resumed:  # whatever had ended its earlier run is not to end this one
            internals.forget_revoked(lease.job.id)
            message.headers["expires"] = None
        self.rooms.note_taken(lease.run)
        lease.heartbeat.hold(lease)
        claim = self.held[lease.token] = Claim(self, lease)
        log.debug("Task %s[%s] is claimed, as run %s.", task.name, lease.mention, lease.run)
        return claim

    def park(
        self, task: Task, message: Message, queue_name: str, wait: float, route: Mapping[str, object], rank: int
    ) -> float | NotClaimed:
        """Store the message in the waiting room, and return its place there."""

        def park_it(lease: Lease) -> Admission:
            want = Want.of(self.options_for(task, message), rank)
            answer = self.rooms.park(lease, wait, route, want, eta=envelope.eta_of(message))
            if answer == Admission.CHANGED:
                self._heed_overrides(task, message, lease)
                return park_it(lease)
            return answer

        lease = self._store_message(task, message, queue_name, park_it)
        if isinstance(lease, NotClaimed):
            return lease
        log.debug("Task %s[%s] is in the waiting room, and due in %.1f s.", task.name, lease.mention, wait)
        assert lease.stored.parking
        return lease.stored.parking.place

    @property
    def next_look(self) -> float:
        """The moment of `time.monotonic` from which `first_parked` may find a job."""
        return math.inf if self._redis_is_away else self.rooms.next_look

    def first_parked(self, waits: Mapping[str, float]) -> Placed | None:
        try:
            return self.placer.next(waits)
        except StoreRejected as error:
            log.error("Could not look into the waiting room. %s", error)
            self.rooms.put_off_look(_AFTER_REJECTION)
        except StoreUnavailable as error:
            log.debug("Could not look into the waiting room: %s", error)
            self.rooms.put_off_look(1)  # or a refusal of this one script would have the loop spin
            self._await_redis(lambda: None)
        return None

    def _store_message(
        self,
        task: Task,
        message: Message,
        queue_name: str | None,
        how: Callable[[Lease], Admission],
        *,
        parked: str | None = None,
    ) -> Lease | NotClaimed:
        if self._redis_is_away:
            return NotClaimed.TRY_LATER
        policy, kept = self._policy(task, message), Envelope.of(message, queue_name)
        lease = Lease(heartbeat_for(self.store), _job(task, message, queue_name), kept.delivery(), policy)
        lease.worker, lease.overrides = self.placer.name, _overrides_of(message)
        try:
            answer = how(lease)
        except StoreRejected as error:
            log.error("Task %s[%s] is not started. %s", task.name, lease.mention, error)
            if parked:  # it is still there, and would be found again at once
                self.rooms.put_off_look(_AFTER_REJECTION)
                return NotClaimed.DROP
            self.in_background(functools.partial(settling.fail_unrecorded, task, kept, rejected_ending(error)))
            return NotClaimed.DROP
        except StoreUnavailable as error:
            log.debug("Task %s[%s] waits, since it could not be claimed: %s", task.name, lease.mention, error)
            # The claim may have got through and only its answer been lost. Nobody would renew that lease.
            self._await_redis(lease.release)
            return NotClaimed.TRY_LATER
        if answer == Admission.GO:
            return lease
        if answer in (Admission.ENDED, Admission.DISMISSED):
            log.info("Task %s[%s] is not started. %s", task.name, lease.mention, lease.stored.ending)
        if answer == Admission.DISMISSED and settling.has_listeners(task):
            settling.announce_revoked(task, kept.request(task.app), lease.stored.ending, has_run=False)
        elif answer == Admission.ENDED:
            # Otherwise it is left to a settler to tell Celery.
            self.in_background(lease.written if settling.revoke_at_once(task, kept, lease.stored) else lease.release)
        elif answer == Admission.DUPLICATE and not parked:
            log.info("Task %s[%s] is %s, so this copy is dropped.", task.name, lease.mention, lease.stored.state)
        elif answer == Admission.CLOSED:
            self.placer.note_refusal()
        return _NOT_CLAIMED.get(answer, NotClaimed.DROP)

    def _heed_overrides(self, task: Task, message: Message, lease: Lease) -> None:
        message.jobguard_overrides = lease.overrides
        lease.policy = self._policy(task, message)

    def _policy(self, task: Task, message: Message) -> Policy:
        return policy_for(self.options_for(task, message), self.store.settings, is_placed=True)

    def options_for(self, task: Task, message: Message) -> Options:
        return changed(self._options_as_sent(task, message), _overrides_of(message).options)

    def _options_as_sent(self, task: Task, message: Message) -> Options:
        """Reading the app's settings costs as much as a claim, so a burst of one task's messages shares a reading.

        Options that are bad need nothing, and the attempt reports them. A property that raises here may still work in
        the pool, so only that one is passed over.
        """
        if task_options.may_depend_on_request(task):
            try:
                request = Envelope.of(message).request(task.app)
                request.hostname = self._worker_name
                with internals.as_current_request(task, request):
                    return task_options.options_or_fault(task, message.headers, strict=False)[0]
            except Exception as error:
                log.debug("A message of task %s can't be read, as Celery is about to find: %r", task.name, error)
                return Options()
        key = task.name, message.headers.get(envelope.OVERRIDES), int(time.monotonic())
        if self._last_options is None or self._last_options[0] != key:
            self._last_options = key, task_options.options_or_fault(task, message.headers)[0]
        return self._last_options[1]

    def _await_redis(self, first: Callable[[], object]) -> None:
        """Claim nothing until Redis takes writes again and `first` has run, so that the loop pays one timeout only."""

        def resume() -> None:
            self._redis_is_away = False
            self.on_change()

        self._redis_is_away = True
        for write in (self.store.check_writable, first, resume):  # apart, so that a rejection stops only its own
            self.in_background(write)


def _overrides_of(message: Message) -> Overrides:
    """Those that the store has been found to have for its job."""
    return getattr(message, "jobguard_overrides", None) or Overrides()


def _job(task: Task, message: Message, queue_name: str | None) -> Job:
    queue_name = queue_name or message.delivery_info.get("routing_key")
    return envelope.job_of(task.app, task.name, envelope.task_fields(message), queue_name, message.headers)
