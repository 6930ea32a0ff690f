"""One attempt at a job: it joins the lease in the store to a supervised process, whatever the queue.

It runs in the worker's thread that was given the job. If the worker dies, a thread of the guardian carries on with it.
"""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from jobguard._engine import disposition
from jobguard._engine.adapter import Adapter, Assignment
from jobguard._engine.closing import Closing, Grant
from jobguard._engine.holding_back import HoldingBack
from jobguard._engine.journal import Journal
from jobguard._engine.recording import Conclusion, Recording, encoded_evidence
from jobguard._engine.settler import Settler
from jobguard._engine.stops import GIVEN_UP, Stops
from jobguard._engine.tenancy import Tenancy
from jobguard._model import options
from jobguard._model.dispositions import Disposition
from jobguard._model.errors import ConfigError, StoreUnavailable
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
from jobguard._process.plan import Plan, Terms, needs_answer
from jobguard._process.slots import Kept
from jobguard._process.starting import runtimes
from jobguard._process.supervisor import Link, Supervised, supervise
from jobguard._store.heartbeat import heartbeat_for
from jobguard._store.lease import Admission, Lease
from jobguard._store.outages import through_outage
from jobguard._store.requests import Cancel, Policy
from jobguard._store.stored import Phase, Stored

log = logging.getLogger("jobguard")

_JUST_NOW = 5.0
_BETWEEN_MISSES = 0.5
_NO_PROCESS, _NO_DEVICES = "its host could start no process", "another process still had its GPUs or RAM"
_LEFT_UNSTARTED = Ending(State.ABORTED, "worker-lost", "The worker's process ended before the job had started.")


class Withdrawn(Exception):
    """The options that the job has declared call for another kind of process. The attempt goes on in that."""


class _NoProcess(Exception):
    def __init__(self, error: OSError) -> None:
        self.error = error


class Attempt:
    """Call `begin`, then `run` if that says GO, then tell the queue and call `let_go`."""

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
        self._journal = Journal(self.lease)
        self._death: Cancel | None = None
        self._withdrawn = False
        self._is_seen_to = False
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

    def run(self, plan: Plan) -> Conclusion | None:
        """Run the job's function alone, in a copy of this process. None if the attempt has been given up."""
        self.move_in()
        plan = replace(plan, terms=self.terms(plan.terms), start_method=self.assignment.options.start_method)
        shutdown = self.adapter.shutdown
        start = functools.partial(supervise, plan, self.label, shutdown=shutdown, successor=self.take_over)
        if (conclusion := self.watch(plan.terms, start)) is None:
            self.move_out()
        return conclusion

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
                self._is_seen_to = False
                if not (self.job.scope and holding_back.wait_after(refusal.error)):  # a command's user is waiting
                    cause = self.stops.cause
                    return self._end_unstarted(cause, _NO_PROCESS) if cause else self.refuse(refusal.error)

    def _end_unstarted(self, cause: Ending, why: str) -> Conclusion | None:
        # A shutdown leaves alone the jobs that wait, and this one has done no more than they have.
        requeues = cause.reason == "worker-shutdown" and bool(self.job.scope)
        ending = replace(cause, message=f"{cause.message} The job had not started, since {why}.")
        return self._finish(Report(ending), requeues=requeues)

    def leave_unstarted(self) -> None:
        """For a process that a signal is ending. A job that no guardian has yet would have no successor either."""
        try:
            if not self._is_seen_to and self._has_begun() and self._finish(Report(_LEFT_UNSTARTED), requeues=True):
                self.let_go(written=False)
        except StoreUnavailable as error:
            log.debug("Job %s is left to its lease. %s", self.label, error)

    def _has_begun(self) -> bool:
        """The store may have begun the attempt, and the signal have come before its answer."""
        lease = self.lease
        stored = None if lease.number else self.store.read_run(lease.run)
        if stored and stored.token == lease.token and stored.phase == Phase.RUNNING:
            lease.stored, lease.number = stored, stored.attempts
        return bool(lease.number)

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
            self._is_seen_to = True
            with supervised:
                self._withdrawn = False
                self._connect(supervised)
                report = supervised.wait(self._hear, lambda: self.on_tick(supervised), self.adapter.tick)
                conclusion = None if self._withdrawn or report.no_process else self._finish(report)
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
        return self._finish(Report(not_started(why, bad_options=is_config)))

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
        if time.monotonic() - self.lease.heartbeat.last_missed_beat < _JUST_NOW:
            link.excuse_outage()
        self._save_journal()
        self.adapter.on_tick()

    def _hear(self, news: News | Ended) -> None:
        link = self.stops.link
        assert link
        if isinstance(news, Ended):
            link.proceed(self._decide(news.report))
            return
        if news.progress:
            self.lease.note(progress=news.progress.encode())
        if news.evidence:
            self.lease.note(evidence=encoded_evidence(news.evidence), epitaph=news.epitaph)
        if news.memory:
            self.lease.note(memory=str(news.memory))
        if news.remembered:
            self.lease.note(remembered=news.remembered)
            self._store_now("what it remembers", self.lease.beat)
        if news.cause:
            log.debug("Job %s has been told to stop. %s", self.label, news.cause.message)
            self.lease.note(cause=self._explained(news.cause, ""))
        if news.declared is not None:
            self._on_declared(link, news.declared)
        if not self.adapter.is_successor:
            self.adapter.on_news(news)
        self._journal.add(news)

    def _save_journal(self) -> None:
        """Between two looks at the guardian's news, and never amid them: what the job remembers may be next."""
        if self._journal.has_news and time.monotonic() - self.lease.heartbeat.last_missed_beat >= _JUST_NOW:
            self._store_now("its log", self._journal.save)

    def declare(self, declared: Layer) -> None:
        """Take up the options that the job's code has."""
        is_news, self.declared = self.declared is None and not self.adapter.is_successor, declared
        resolved = options.resolve(options.environment_layer(), declared, self.assignment.overrides)
        self._given = replace(self._given, options=resolved, declares=False)
        if is_news and not self.is_misplaced:
            self._log_start()
        self.lease.change_policy(self._stored_policy())
        if self.lease.policy.retry_on or self.lease.policy.requeues:  # the job may take the worker down at once
            self._store_now("its policy", self.lease.beat)

    def _store_now(self, what: str, save: Callable[[], object]) -> None:
        """Unless Redis is away, and this would only wait for a timeout."""
        try:
            if time.monotonic() - self.lease.heartbeat.last_missed_beat > _BETWEEN_MISSES:
                save()
        except StoreUnavailable as error:
            log.debug("Job %s: %s is stored later. %s", self.label, what, error)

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
        if self._death and ending.reason == "worker-lost":
            return replace(self._death.cause, message=self._death.text + aftermath)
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
        report = self._corrected(report)  # first, since it may change the policy
        policy = replace(self._policy(), requeues=True) if requeues else self._policy()
        recording = Recording(report, self.adapter, self.lease, policy, self.label)
        self.adapter.through_outage(self.stops.record)
        return recording

    def _decide(self, report: Report) -> Disposition | None:
        self._withdrawn = False  # a stop has overtaken that answer, and the job has ended instead
        return self._recording(report).decide()

    def _finish(self, report: Report, *, requeues: bool = False) -> Conclusion | None:
        self._is_seen_to = True
        recording = self._recording(report, requeues=requeues)
        self.is_process_kept = report.kept
        if self.tenancy:
            self.tenancy.withhold()
        self._journal.add(report)
        try:  # before the ending, so that whoever follows the log has all of it by then
            self._finish_journal()
        except StoreUnavailable as error:
            log.debug("Job %s: the end of its log is lost. %s", self.label, error)
        return recording.finish()

    def _finish_journal(self) -> None:
        """It waits out an outage, but tries only once more: the link may be too slow for it, and not for the ending."""
        try:
            self._journal.save(is_last=True)
        except StoreUnavailable:
            self.adapter.through_outage(self.lease.beat)
            self._journal.save(is_last=True)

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

    def take_over(self, link: Link) -> None:
        """Carry on inside the guardian, once the worker has died: keep the lease until the tree is gone."""
        inherited, self.adapter.is_successor = self.lease, True
        self.lease = Lease(
            heartbeat_for(self.store), self.job, inherited.delivery, inherited.policy, token=inherited.token
        )
        self.lease.run, self.lease.number, self.lease.stored = inherited.run, inherited.number, inherited.stored
        self.lease.worker, self.lease.host_memory = inherited.worker, inherited.host_memory
        self.lease.overrides, self.stops.lease = inherited.stored.overrides, self.lease
        self.label.fields = self.lease.log_fields
        self._journal = Journal(self.lease, took_over=True)
        self.tenancy = Tenancy(self.lease, self.assignment.lodging) if self.assignment.lodging else None
        if self.tenancy:
            self.tenancy.hold()
        self._connect(link)
        self._hold(at_once=True)
        self._death = self.stops.unrecorded = self.adapter.explain_death()
        self.stops.try_to_record()
        while (report := link.listen(self._hear)) is None:
            self._save_journal()
        is_unstarted = bool(report.no_process and self.job.scope)  # the worker would have waited, and tried again
        if self._finish(Report(_LEFT_UNSTARTED) if is_unstarted else report, requeues=is_unstarted):
            self.let_go(written=report.written)
            if settling := self.adapter.settling():
                Settler(self.store, settling, notifies=False).see_through(self.lease.run)
