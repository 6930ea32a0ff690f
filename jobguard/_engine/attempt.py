"""One attempt at a job: it joins the lease in the store to a supervised process, whatever the queue.

It runs in the worker's thread that was given the job. If the worker dies, `succession` carries on with it.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import replace

from jobguard._engine import disposition
from jobguard._engine.adapter import Adapter, Assignment
from jobguard._engine.closing import Closing, Grant
from jobguard._engine.holding_back import HoldingBack
from jobguard._engine.recording import Conclusion, Recording
from jobguard._engine.relay import Relay
from jobguard._engine.stops import GIVEN_UP, Stops
from jobguard._engine.tenancy import Tenancy
from jobguard._model import options
from jobguard._model.dispositions import Disposition
from jobguard._model.errors import ConfigError
from jobguard._model.log_fields import mention
from jobguard._model.options import Layer, Options
from jobguard._model.placing import Needs, Want
from jobguard._model.records import plain
from jobguard._model.states import Ending, State
from jobguard._model.text import one_line
from jobguard._present.attempts import clearing_memory, limits_text
from jobguard._process import inventory
from jobguard._process.ending.outcome import describe, not_started
from jobguard._process.messages import Ended, News, Report
from jobguard._process.plan import Terms, needs_answer
from jobguard._process.slots import Kept
from jobguard._process.starting import runtimes
from jobguard._process.supervisor import Link, Supervised
from jobguard._store.heartbeat import heartbeat_for
from jobguard._store.lease import Admission, Lease
from jobguard._store.outages import through_outage
from jobguard._store.requests import Cancel, Policy
from jobguard._store.stored import Stored

log = logging.getLogger("jobguard")

_NO_PROCESS, _NO_DEVICES = "its host could start no process", "another process still had its GPUs or RAM"


class Withdrawn(Exception):
    """The options that the job has declared call for another kind of process. The attempt goes on in that."""


class _NoProcess(Exception):
    def __init__(self, error: OSError) -> None:
        self.error = error


class Attempt:
    """Call `begin`. If that says GO, `in_slot.run` or `split.run` runs it."""

    def __init__(self, adapter: Adapter, assignment: Assignment, *, token: str | None = None) -> None:
        self.adapter, self._given, self.store = adapter, assignment, adapter.store
        job = self.job = assignment.job
        self.lease = Lease(heartbeat_for(self.store), job, assignment.delivery, Policy(), token=token)
        self.lease.policy = self._stored_policy()
        self.lease.worker, self.lease.host_memory = assignment.worker, inventory.host_memory(self.store.settings)
        self.tenancy = Tenancy(self.lease, assignment.lodging) if assignment.lodging else None
        self.is_process_kept = False
        self.label = mention(f"{one_line(job.name, 100)}[{one_line(job.id, 100)}]", self.lease.log_fields)
        self.declared: Layer | None = None
        self.suits_process: Callable[[Options], bool] = lambda options: True
        """Whether the job may go on in the process that it has, now that it has declared its options."""
        self.stops = Stops(self.lease, self.label)
        self.relay = Relay(adapter, self.lease, self.label)
        self.death: Cancel | None = None
        """The user's request, if that is what killed the worker."""
        self._withdrawn = False
        self.is_seen_to = False
        """A guardian may have the job, or its ending is being recorded."""

    @property
    def assignment(self) -> Assignment:
        """As it stands now. The heartbeat's thread may change its limits at any moment."""
        changes, given = self.lease.overrides.options, self._given.options
        if given.grow_memory_to and not (given.needs_memory or self.adapter.places):
            # Growing under a worker that can place it has given it this need, which is no reason to refuse it here.
            changes = {name: value for name, value in changes.items() if name != "needs_memory"}
        return self._given.changed(changes)

    @property
    def stored(self) -> Stored:
        return self.lease.stored

    @property
    def grant(self) -> Grant:
        return Grant(self.job.id, self.lease.run, self.stored.attempts, self.lease.token)

    def _policy(self) -> Policy:
        given = self.assignment
        policy = disposition.policy_for(
            given.options,
            self.store.settings,
            queue_retries=given.queue_retries,
            lineage=given.lineage,
            is_placed=self.adapter.places,
        )
        return replace(policy, hook=None) if given.declares else policy

    def _stored_policy(self) -> Policy:
        """No settler could start a job of no queue again, so after a lost worker it would wait for ever."""
        return self._policy() if self.assignment.job.scope else Policy()

    def begin(self, *, claimed: str | None = None, give_up: Callable[[], bool] | None = None) -> Admission:
        """Take the lease, waiting while Redis is away or an earlier attempt holds it.

        CHANGED means that the job has come to need something that was not booked for it.
        """
        adapter, began = self.adapter, time.monotonic()

        def start() -> Admission:
            while (answer := self.lease.start(claimed=claimed)) == Admission.CHANGED and not self.is_misplaced:
                pass
            return answer

        while (
            answer := through_outage(start, give_up) if give_up else adapter.through_outage(start)
        ) == Admission.BUSY:
            if adapter.is_shut_down_cold():
                raise SystemExit(1)
            if not adapter.keeps_waiting(waited := time.monotonic() - began):
                return answer
            time.sleep(min(1, 0.05 + waited / 20))
        log.debug("Job %s: asked for its lease, and the store says %s.", self.label, answer.value)
        if answer in (Admission.GO, Admission.ENDED):
            self._hold()
        return answer

    def _hold(self, *, at_once: bool = False) -> None:
        self.lease.on_cancel = self.stops.on_cancel
        self.lease.on_taken = self.stops.on_taken
        self.lease.on_drain = self._on_drain
        self.lease.on_restored = self.adapter.on_restored
        self.lease.on_overrides = self._on_overrides
        if self.lease.overrides.options:
            self.lease.change_policy(self._stored_policy())
        self.lease.heartbeat.hold(self.lease, at_once=at_once)

    def _on_overrides(self) -> None:
        self.lease.change_policy(self._stored_policy())
        if link := self.stops.link:
            self._send_overrides(link)

    def _send_overrides(self, link: Link) -> None:
        overrides = self.lease.overrides
        limits = vars(self._given.changed(overrides.options).limits)
        if changed := {name: limits[name] for name in options.LIMITS if name in overrides.options}:
            link.change_limits(float(overrides.at), changed)

    def _on_drain(self, text: str) -> None:
        if not self.stops.cause and self.assignment.options.on_shutdown != "finish":
            self.stops.ask(Ending(State.ABORTED, "worker-shutdown", text))

    @property
    def is_misplaced(self) -> bool:
        """Whether the job needs something, and that is not what has been booked for it."""
        needs, lodging = Needs.of(self.assignment.options), self.assignment.lodging
        return bool(needs) and needs != (lodging and lodging.needs)

    def move_in(self, kept: Kept | None = None, vacate: Callable[[], None] = lambda: None) -> None:
        """Take the devices that were booked. See `Tenancy.move_in`."""
        if self.tenancy is None or self.assignment.fault:
            vacate()
        elif not self.tenancy.is_in:
            self.tenancy.move_in(Want.of(self.assignment.options).longest, self._may_hold_back, kept, vacate)
            self._given = replace(self._given, lodging=self.tenancy.lodging)

    def move_out(self) -> None:
        if self.tenancy:
            self.tenancy.end()

    def terms(self, given: Terms) -> Terms:
        """The adapter's terms, completed with what is the same on every queue."""
        number, mine = self.stored.attempts, self.assignment
        current = {"job_id": self.job.id, "number": number, "previous": plain(self.stored.previous)}
        current.update(tags=self.stored.tags)
        return replace(
            given,
            limits=mine.limits,
            attempt={**current, "gpus": mine.lodging.spot.numbers} if mine.lodging else current,
            remembered=self.stored.remembered,
            cgroups=self.store.settings.cgroups,
            gpus=mine.visible_gpus,
            is_booked=mine.lodging is not None,
            warnings=[*given.warnings, *mine.warnings],
        )

    def watch(self, terms: Terms, start: Callable[[], Supervised]) -> Conclusion | None:
        """Start the job's process, wait for its end, and record that."""
        if self.assignment.fault:
            return self.refuse(self.assignment.fault)
        if self.is_misplaced and not self.assignment.declares:
            return self.refuse(ConfigError(self.adapter.cannot_place))
        if self.tenancy and not self.tenancy.is_in:
            return self._end_unstarted(self.stops.cause or GIVEN_UP, _NO_DEVICES)
        if not self.assignment.declares and self.declared is None:
            self._log_start()
        for warning in terms.warnings:
            log.warning("Job %s: %s", self.label, warning)
        holding_back = HoldingBack(self.label, self._may_hold_back)
        while True:
            try:
                return self._watch(start)
            except _NoProcess as refusal:
                self.is_seen_to = False
                if not (self.job.scope and holding_back.wait_after(refusal.error)):  # a command's user is waiting
                    cause = self.stops.cause
                    return self._end_unstarted(cause, _NO_PROCESS) if cause else self.refuse(refusal.error)

    def _end_unstarted(self, cause: Ending, why: str) -> Conclusion | None:
        # A shutdown leaves alone the jobs that wait, and this one has done no more than they have.
        requeues = cause.reason == "worker-shutdown" and bool(self.job.scope)
        ending = replace(cause, message=f"{cause.message} The job had not started, since {why}.")
        return self.finish(Report(ending), requeues=requeues)

    def _may_hold_back(self) -> bool:
        self.adapter.on_tick()
        if self.adapter.shutdown and self.adapter.shutdown.level:
            self.stops.ask(Ending(State.ABORTED, "worker-shutdown", "The worker was shut down."))
        return not self.stops.cause

    def _watch(self, start: Callable[[], Supervised]) -> Conclusion | None:
        try:
            supervised = start()
        except ConfigError as error:
            return self.refuse(error)
        except OSError as error:
            raise _NoProcess(error) from error
        log.debug("Job %s: its guardian is process %d.", self.label, supervised.guardian.pid)
        try:
            self.is_seen_to = True
            with supervised:
                self._withdrawn = False
                self._connect(supervised)
                report = supervised.wait(self.hear, lambda: self.on_tick(supervised), self.adapter.tick)
                conclusion = None if self._withdrawn or report.no_process else self.finish(report)
        except BaseException:
            self.lease.heartbeat.drop(self.lease)  # the guardian carries on with it
            if self.tenancy:
                self.tenancy.withhold()
            raise
        finally:
            self.stops.link = None
        if report.no_process:
            raise _NoProcess(report.no_process)
        if self._withdrawn:
            raise Withdrawn
        return conclusion

    def refuse(self, error: BaseException) -> Conclusion | None:
        """Record that the job could not be started."""
        is_config = isinstance(error, ConfigError)
        why = one_line(error if is_config else describe(error))
        return self.finish(Report(not_started(why, bad_options=is_config)))

    def _log_start(self) -> None:
        limits = limits_text(self.assignment.options, self.assignment.lodging)
        log.info("Job %s started, attempt %d%s.", self.label, self.stored.attempts, limits)
        if (given := self.assignment.options).grow_memory_to and not (given.max_memory or given.needs_memory):
            log.warning("Job %s: grow_memory_to has nothing to double. Set max_memory or needs_memory.", self.label)

    def _connect(self, link: Link) -> None:
        self.stops.connect(link)
        self._send_overrides(link)
        if not self.adapter.is_successor:
            self.adapter.on_link(link)

    def on_tick(self, link: Link) -> None:
        if self.relay.is_in_outage:
            link.excuse_outage()
        self.relay.save_journal()
        self.adapter.on_tick()

    def hear(self, news: News | Ended) -> None:
        link = self.stops.link
        assert link
        if isinstance(news, Ended):
            link.proceed(self._decide(news.report))
            return
        self.relay.add(news)
        if news.cause:
            log.debug("Job %s has been told to stop. %s", self.label, news.cause.message)
            self.lease.note(cause=self._explained(news.cause, ""))
        if news.declared is not None:
            self._on_declared(link, news.declared)
        if not self.adapter.is_successor:
            self.adapter.on_news(news)

    def declare(self, declared: Layer) -> None:
        """Take up the options that the job's code has."""
        is_news, self.declared = self.declared is None and not self.adapter.is_successor, declared
        resolved = options.resolve(options.environment_layer(), declared, self.assignment.overrides)
        self._given = replace(self._given, options=resolved, declares=False)
        if is_news and not self.is_misplaced:
            self._log_start()
        self.lease.change_policy(self._stored_policy())
        if self.lease.policy.retry_on or self.lease.policy.requeues:  # the job may take the worker down at once
            self.relay.store_now("its policy", self.lease.beat)

    def _on_declared(self, link: Link, declared: Layer) -> None:
        visible = self.assignment.visible_gpus
        self.declare(declared)
        resolved = self.assignment.options
        if not needs_answer(declared):
            return
        try:
            spawn = runtimes.must_spawn(resolved.start_method)
        except ConfigError as error:
            link.stop(Ending(State.FAILED, "bad-options", str(error)), 0)
            return
        has_wrong_gpus = self.is_misplaced or visible != self.assignment.visible_gpus
        self._withdrawn = has_wrong_gpus or (not self.adapter.is_successor and not self.suits_process(resolved))
        link.set_limits(self.assignment.limits, spawn=spawn, withdrawn=self._withdrawn)

    def _explained(self, ending: Ending, aftermath: str) -> Ending:
        """A worker's death that was a user's doing is recorded as that."""
        if self.death and ending.reason == "worker-lost":
            return replace(self.death.cause, message=self.death.text + aftermath)
        return ending

    def _corrected(self, report: Report) -> Report:
        """With what only the worker knows of the ending."""
        meant = report.outcome.interpretation
        if report.own and meant.ending:
            report = replace(report, ending=meant.ending)
        report = self.adapter.review(report)
        ending, meant = self._explained(report.ending, report.aftermath), report.outcome.interpretation
        if ending.state == State.KILLED_BY_USER and ending.reason != "cancel":
            ending = clearing_memory(ending, report.evidence)
        if meant.queue_retries is not None and meant.queue_retries != self.assignment.queue_retries:
            self._given = replace(self._given, queue_retries=meant.queue_retries)
            self.lease.change_policy(self._stored_policy())
        return replace(report, ending=ending)

    def _recording(self, report: Report, *, requeues: bool = False) -> Recording:
        if not self.adapter.is_successor:
            self.adapter.on_ending()
        report = self._corrected(report)  # before the policy is read, since it may change that
        policy = replace(self._policy(), requeues=True) if requeues else self._policy()
        recording = Recording(report, self.adapter, self.lease, policy, self.label)
        self.adapter.through_outage(self.stops.record)
        return recording

    def _decide(self, report: Report) -> Disposition | None:
        self._withdrawn = False  # a stop has overtaken that answer, and the job has ended instead
        return self._recording(report).decide()

    def finish(self, report: Report, *, requeues: bool = False) -> Conclusion | None:
        """Record the ending, once no process of the job is left to change it. None if it has been given up."""
        self.is_seen_to = True
        recording = self._recording(report, requeues=requeues)
        self.is_process_kept = report.kept
        if self.tenancy:
            self.tenancy.withhold()
        self.relay.finish(report)
        return recording.finish()

    def closing(self, conclusion: Conclusion) -> Closing:
        """For telling the queue from this process."""
        return Closing(self.store, self.grant, conclusion.decision, self.adapter.is_shut_down_cold)

    def let_go(self, *, written: bool) -> bool:
        """Give up the lease. True if anything is left for a settler: a write, a retry or a hook."""
        log.debug("Job %s: letting go of its lease, with the queue %s.", self.label, "told" if written else "not told")
        try:
            if self.stored.token != self.lease.token:  # the job's process had told the queue, so `finish` has let go
                return self.stored.next_step is not None
            return self.adapter.through_outage(self.lease.written if written else self.lease.release)
        finally:
            self.lease.heartbeat.drop(self.lease)
            self.move_out()

    def inherit(self, link: Link) -> None:
        """For a successor: hold the dead worker's lease and booking, under this process's heartbeat."""
        inherited, self.adapter.is_successor = self.lease, True
        self.lease = Lease(
            heartbeat_for(self.store), self.job, inherited.delivery, inherited.policy, token=inherited.token
        )
        self.lease.run, self.lease.number, self.lease.stored = inherited.run, inherited.number, inherited.stored
        self.lease.worker, self.lease.host_memory = inherited.worker, inherited.host_memory
        self.lease.overrides, self.stops.lease = inherited.stored.overrides, self.lease
        self.label.fields = self.lease.log_fields
        self.relay = Relay(self.adapter, self.lease, self.label)
        self.tenancy = Tenancy(self.lease, self.assignment.lodging) if self.assignment.lodging else None
        if self.tenancy:
            self.tenancy.hold()
        self._connect(link)
        self._hold(at_once=True)
