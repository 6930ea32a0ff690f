"""How `GuardedWorker` runs a job that it has taken, in its main thread."""

from __future__ import annotations

import functools
import logging
import threading
import time
from collections.abc import Mapping
from dataclasses import replace

from rq import Queue
from rq.job import Job

from jobguard._engine import in_slot
from jobguard._engine.attempt import Withdrawn
from jobguard._engine.closing import Decision
from jobguard._engine.garbage import collect_now_and_then
from jobguard._engine.in_slot import Arrangement, Kind
from jobguard._engine.placer import Placer
from jobguard._model import options
from jobguard._model.errors import StoreUnavailable
from jobguard._model.log_fields import mention
from jobguard._model.options import Layer, Options
from jobguard._model.placing import Lodging, Needs, Want
from jobguard._model.states import State
from jobguard._process.plan import ShutdownFlag
from jobguard._process.starting import holdings, runtimes
from jobguard._queues.rq import connections, in_worker, internals, jobs, meta, naming, subclasses
from jobguard._queues.rq.attempt import RqAdapter
from jobguard._queues.rq.horse import Horse, HorseWork, Parcel
from jobguard._queues.rq.internals import AnyWorker
from jobguard._queues.rq.settling import RqSettling
from jobguard._store.lease import Admission
from jobguard._store.outages import StoreRejected, through_outage
from jobguard._store.requests import Admitting
from jobguard._store.room import room_of

log = logging.getLogger("jobguard")

_WHILE_BUSY = 0.05


class JobRunner:
    def __init__(self, worker: AnyWorker, shutdown: ShutdownFlag, placer: Placer) -> None:
        self._worker, self._shutdown, self._placer = worker, shutdown, placer
        store = connections.store_of(worker.connection)
        self.slots = in_slot.make_slots(
            1,
            store,
            role=self._role,
            settling=lambda: RqSettling(store, worker.connection, worker),
            shutdown=shutdown,
        )
        self._runs_own_code = subclasses.runs_own_code_before_each_job(type(worker))
        self._declared: dict[str, Layer] = {}
        """What each function that has run has declared. It says which process the next job of it needs."""
        self._busy_pause = _WHILE_BUSY
        self._has_said_it_serves = self._was_cut_among_threads = self._has_seen_needs = False

    def _role(self) -> Horse:
        return Horse(self._worker, spawn=runtimes.must_spawn("auto"))

    def cut(self) -> None:
        """Make the worker, as it is now, what the next work horses are copies of."""
        self._was_cut_among_threads = self._has_threads()
        try:
            self.slots.cut(self._role())
        except OSError as error:  # it is tried again when a job comes, and reported then
            log.debug("Could not start a guardian ahead of the job: %r", error)

    def _is_rqs(self, thread: threading.Thread) -> bool:
        return thread is self._worker.pubsub_thread

    def _has_threads(self) -> bool:
        return holdings.any_thread(self._is_rqs) is not None

    def _may_have_changed(self) -> bool:
        """Since the last cut. If so the job gets a copy of the worker as it is now, as on stock RQ."""
        return self._runs_own_code or self._was_cut_among_threads or self._has_threads()

    def _serves_from_memory(self) -> bool:
        serves = holdings.serves_from_memory(self._is_rqs)
        if serves and not self._has_said_it_serves:
            self._has_said_it_serves = True
            log.warning(in_slot.SERVES_FROM_MEMORY)
        return serves

    def adapter_for(self, job: Job, lodging: Lodging | None = None) -> RqAdapter:
        adapter = RqAdapter(self._worker, job, self._shutdown, lodging=lodging)
        adapter.attempt.lease.admitting, adapter.attempt.lease.lodging = Admitting(room_of(None, job.origin)), lodging
        return adapter

    def _expected(self, adapter: RqAdapter) -> Options:
        """The job's options, with those that its code is likely to declare."""
        job, given = adapter.job, adapter.attempt.assignment
        declared = adapter.attempt.declared
        if declared is None:
            declared = self._declared.get(naming.code_name(job), jobs.on_arrival(job)[1])
        layers = options.environment_layer(), declared, given.overrides, adapter.attempt.lease.overrides.options
        return Options() if given.fault else options.resolve(*layers)

    def want_of(self, adapter: RqAdapter) -> Want:
        return Want.of(self._expected(adapter))

    def parks(self, job: Job, queue: Queue) -> bool:
        """Put a job that RQ has given us in the waiting room, if it needs something. It is placed from there."""
        layers = [options.environment_layer(), through_outage(lambda: jobs.on_arrival(job))[1], meta.overrides(job)]
        layers += [self._declared.get(naming.code_name(job))] if self._has_seen_needs else []
        if not any(isinstance(layer, Mapping) and layer.get(name) for layer in layers for name in options.NEEDS):
            return False
        adapter = self.adapter_for(job)
        try:
            if has_needs := bool(Needs.of(self._expected(adapter))):
                self._park(adapter, queue)
        except StoreRejected as error:
            log.debug("Job %s can't be parked, as its start is about to find: %s", mention(job.id), error)
            return False
        return has_needs

    def _park(self, adapter: RqAdapter, queue: Queue) -> None:
        job, attempt, client = adapter.job, adapter.attempt, self._worker.connection
        expires_in = adapter.through_outage(lambda: jobs.expires_in(client, job.key)) if job.ttl else None
        park = functools.partial(self._placer.rooms.park, attempt.lease, 0, {}, expires_in=expires_in)
        while (answer := adapter.through_outage(lambda: park(self.want_of(adapter)))) == Admission.CHANGED:
            pass
        attempt.move_out()
        if answer == Admission.BUSY:  # an earlier attempt has the id, and the jobs behind it need not wait for that
            adapter.through_outage(lambda: jobs.put_back(client, queue, job.id, to_front=False))
            self._busy_pause = min(1, 2 * self._busy_pause)
            time.sleep(self._busy_pause if queue.count <= 1 else _WHILE_BUSY)
            return
        self._busy_pause = _WHILE_BUSY
        adapter.through_outage(lambda: client.lrem(internals.intermediate_key(queue), 1, job.id))
        if answer != Admission.GO:
            adapter.through_outage(lambda: in_worker.turn_away(adapter, answer))

    def run(self, adapter: RqAdapter, queue: Queue, *, has_own_store: bool) -> None:
        worker, job, attempt = self._worker, adapter.job, adapter.attempt
        try:
            # A subclass may have changed the job since, or have taken it from RQ by a way of its own.
            if self._runs_own_code and not adapter.claimed and self.want_of(adapter).needs:
                self._park(adapter, queue)
                return
            # A start whose answer is lost may have taken effect, so `begin` repeats it until Redis answers, and holds
            # the job meanwhile. Asking first lets the job go back to its queue if only jobguard's Redis is away.
            if has_own_store:
                adapter.store.check_writable()
            answer = attempt.begin(claimed=adapter.claimed, give_up=lambda: bool(self._shutdown.level))
            if answer in (Admission.ELSEWHERE, Admission.CHANGED):
                self._park(adapter, queue)
                return
        except StoreRejected as error:
            log.error("Job %s is not started. %s", attempt.label, error)
            text = f"failed: The job could not be started. {error}"
            adapter.through_outage(lambda: self._fail_unrecorded(job, queue, text))
            return
        except StoreUnavailable as error:
            log.debug("Job %s goes back to its queue: %s", mention(job.id), error)
            answer = Admission.BUSY
        if answer == Admission.CLOSED:
            self._placer.note_refusal()
        if answer in (Admission.BUSY, Admission.CLOSED):
            if not adapter.claimed:  # or the claim's lease runs out, and a settler sends it back
                adapter.through_outage(lambda: jobs.put_back(worker.connection, queue, job.id))
            return
        # RQ looks for a starting job only in the list of the plain queue that the job names.
        if answer != Admission.GO or queue.key != jobs.queue_of(job).key:
            adapter.through_outage(lambda: worker.connection.lrem(internals.intermediate_key(queue), 1, job.id))
        if answer != Admission.GO:
            adapter.through_outage(lambda: in_worker.turn_away(adapter, answer))
            return
        adapter.clear_leftovers()
        execution = adapter.through_outage(lambda: worker.prepare_execution(job)) or worker.execution
        try:
            self._perform(adapter, queue, execution)
        except Withdrawn:
            if attempt.is_misplaced:
                log.debug("Job %s goes to the waiting room, now that it has declared what it needs.", attempt.label)
                adapter.through_outage(lambda: internals.clean_up_execution(worker, job, execution))
                adapter.through_outage(lambda: jobs.mark_queued(job, attempt.declared or {}))
                self._park(adapter, queue)
            else:
                log.debug("Job %s starts again, in the kind of process that it has declared.", attempt.label)
                self._perform(adapter, queue, execution)
        finally:
            internals.end_execution(worker)

    def _fail_unrecorded(self, job: Job, queue: Queue, text: str) -> None:
        worker = self._worker
        execution = internals.execution_argument(
            "handle_job_failure", worker.prepare_execution(job) or worker.execution
        )
        worker.handle_job_failure(job, queue=queue, exc_string=text, **execution)
        worker.connection.lrem(internals.intermediate_key(queue), 1, job.id)
        internals.end_execution(worker)

    def _perform(self, adapter: RqAdapter, queue: Queue, execution: object) -> None:
        attempt, name = adapter.attempt, naming.code_name(adapter.job)
        given, is_second_try = attempt.assignment, attempt.declared is not None
        arrangement_for = functools.partial(in_slot.arrangement_for, serves_from_memory=self._serves_from_memory)
        expected = self._expected(adapter)
        arrangement = arrangement_for(expected)
        kind = in_slot.kind_of(name, expected)
        is_reused = self.slots.has_kept(kind)

        def suits_process(declared: Options) -> bool:
            if arrangement == Arrangement.SPLIT or is_second_try:
                return True
            return in_slot.kind_of(name, declared) == kind if is_reused else arrangement_for(declared) == arrangement

        attempt.suits_process = suits_process
        if is_reused and name == attempt.job.name and not given.fault:  # it has imported that code already
            attempt.declare(self._declared[name])
        try:
            if arrangement == Arrangement.SPLIT:
                self._perform_here(adapter, queue, execution)
            else:
                self._perform_in_slot(adapter, queue, execution, kind, arrangement)
        finally:
            if attempt.declared is not None:
                self._declared[name] = attempt.declared
                self._has_seen_needs |= any(map(attempt.declared.get, options.NEEDS))

    def _perform_in_slot(
        self, adapter: RqAdapter, queue: Queue, execution: object, kind: Kind, arrangement: Arrangement
    ) -> None:
        job, attempt = adapter.job, adapter.attempt
        job.started_at = internals.now()  # the horse sets its own, and RQ's heartbeat needs one here
        parcel, declares = Parcel.of(job, queue, execution), attempt.assignment.declares

        def work(decided: Decision | None) -> HorseWork:
            return HorseWork(parcel, attempt.grant, decided, adapter.death, declares=declares)

        if not self.slots.has_kept(kind) and self._may_have_changed():
            self.cut()
        terms = replace(adapter.terms(), spawn=arrangement == Arrangement.WHOLE_SPAWNED)
        in_slot.run(attempt, self.slots, kind, terms, work)

    def _perform_here(self, adapter: RqAdapter, queue: Queue, execution: object) -> None:
        worker, job = self._worker, adapter.job
        completion = in_worker.InWorker(adapter, Admission.GO, None)
        vars(job)["perform"] = completion.perform
        try:
            worker.perform_job(job, queue, **internals.execution_argument("perform_job", execution))
        except Exception:  # this would only have cost a stock worker its horse
            worker.log.exception("Worker %s: could not write the ending of job %s", worker.name, job.id)
            adapter.attempt.let_go(written=False)
        if completion.is_withdrawn:
            raise Withdrawn
        if completion.closing and completion.closing.disposition.ending.state != State.SUCCEEDED:
            collect_now_and_then()
