"""The attempts at a command, with a record in Redis or without.

There is no queue to tell, and no settler could start the command again, so all that follows an ending happens here.
"""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from jobguard._engine import disposition
from jobguard._engine.adapter import Adapter, Assignment
from jobguard._engine.attempt import Attempt
from jobguard._engine.client import Client
from jobguard._job import scratch
from jobguard._model import records
from jobguard._model.dispositions import Asked, Interpretation, Rerun
from jobguard._model.errors import ConfigError, JobNotFound, StoreUnavailable
from jobguard._model.options import Options, changed
from jobguard._model.placing import Needs, Want
from jobguard._model.records import JobRecord, as_previous, attempt_from, plain
from jobguard._model.settings import Settings
from jobguard._model.states import Ending
from jobguard._present.complaints import complain
from jobguard._process.messages import Ended, News, Outcome, Report
from jobguard._process.plan import Limits, Plan, Terms
from jobguard._process.supervisor import TICK, Link, supervise
from jobguard._queues.command.queueing import Queueing
from jobguard._queues.command.relay import Relay
from jobguard._store.lease import Admission
from jobguard._store.outages import through_outage
from jobguard._store.requests import Admitting, Delivery, Job
from jobguard._store.store import Store, new_token, store_for

T = TypeVar("T")

WORKER = "jobguard run"
_NO_RETRY = Outcome(Interpretation(asked=Asked.NO_RETRY))


def _reviewed(report: Report, relay: Relay) -> Report:
    """Whoever signalled us, or closed our output, wants the whole run over."""
    report = relay.conclude(report)
    return replace(report, outcome=_NO_RETRY) if relay.signum or report.ending.reason == "closed-pipe" else report


def _announce_retry(number: int, ending: Ending) -> None:
    complain(f"Attempt {number} ended as {ending} Running it again.")


def _attempt(number: int, started: float, report: Report) -> records.Attempt:
    progress = report.progress and json.loads(report.progress, parse_constant=str)
    times = {"started_at": started, "ended_at": time.time()}
    seen = {"host": Settings.from_environment().host, "progress": progress, "evidence": plain(report.evidence)}
    return attempt_from({"number": number, **vars(report.ending), **times, **seen})


def _record_of(job: Job, attempts: Sequence[records.Attempt], remembered: bytes | None) -> JobRecord:
    last, seen = attempts[-1], attempts[-1].evidence
    return JobRecord(
        id=job.id,
        name=job.name,
        queue=None,
        state=last.state,
        reason=last.reason,
        message=last.message,
        forced=seen.forced,
        peak_memory=seen.peak_memory,
        output=seen.output,
        stack=seen.stack,
        progress=last.progress,
        attempts=tuple(attempts),
        warnings=seen.warnings,
        created_at=attempts[0].started_at,
        tags=tuple(job.tags or ()),
        ended_at=last.ended_at,
        remembered=json.loads(remembered or "{}"),
    )


def unrecorded(command: Sequence[str], job: Job, options: Options, relay: Relay) -> JobRecord:
    def on_news(news: News | Ended) -> None:
        if isinstance(news, News):
            relay.on_news(news)

    if Needs.of(options):
        raise ConfigError("GPUs and RAM are handed out through Redis. Give -u URL, or set JOBGUARD_REDIS_URL.")
    attempts: list[records.Attempt] = []
    settings, remembered = Settings.from_environment(), None
    retried: Counter[str] = Counter()
    scratch.sweep()
    while True:
        number, started = len(attempts) + 1, time.time()
        current = {"job_id": job.id, "number": number, "previous": plain(as_previous(attempts))}
        gpus = "" if options.needs_gpus == 0 else None
        terms = Terms(Limits.of(options), attempt=current, remembered=remembered, cgroups=settings.cgroups, gpus=gpus)
        with supervise(Plan(command, terms), job.name or job.id) as supervised:
            relay.attach(supervised)
            report = _reviewed(supervised.wait(on_news, relay.on_tick), relay)
        policy, remembered = disposition.policy_for(options, settings), report.remembered or remembered
        attempts.append(_attempt(number, started, report))
        then = disposition.dispose(report.ending, policy, retried, asked=report.outcome.interpretation.asked)
        if then.rerun == Rerun.NONE:
            return _record_of(job, attempts, remembered)
        retried[report.ending.state] += 1
        options = changed(options, then.grown or {})
        _announce_retry(number, report.ending)


class CommandAdapter(Adapter):
    tick, places = TICK, False

    def __init__(self, store: Store, relay: Relay) -> None:
        self.store, self._relay, self._pid = store, relay, os.getpid()
        self.report: Report | None = None

    def through_outage(self, action: Callable[[], T]) -> T:
        """Someone waits for this process to exit, so an outage is ridden out only for so long."""
        if os.getpid() != self._pid:  # this process was killed, and its guardian has taken over
            return through_outage(action)
        deadline = time.monotonic() + self.store.settings.lost_after
        return through_outage(action, lambda: bool(self._relay.signum) or time.monotonic() > deadline)

    def keeps_waiting(self, waited: float) -> bool:
        """Each of its own attempts has let go before the next, so the lease is another run's."""
        return False

    def on_link(self, link: Link) -> None:
        self._relay.attach(link)

    def on_news(self, news: News) -> None:
        self._relay.on_news(news)

    def on_tick(self) -> None:
        self._relay.on_tick()

    def review(self, report: Report, *, orphaned: bool) -> Report:
        self.report = replace(report, outcome=_NO_RETRY) if orphaned else _reviewed(report, self._relay)
        return self.report


def recorded(
    command: Sequence[str], job: Job, options: Options, relay: Relay, redis_url: str, *, announce: bool
) -> JobRecord:
    store, follows = store_for(redis_url), None
    _check_free(Client(redis_url), job.id)
    store.check_writable()
    scratch.sweep()
    if announce:
        complain(f"This is job {job.id}.")
    while True:
        adapter = CommandAdapter(store, relay)
        attempt, answer = _admitted(
            adapter, Assignment(job, Delivery(new_token(), follows), options, worker=WORKER), relay
        )
        if answer != Admission.GO:  # it was cancelled before it could start, or another run has taken the id
            _refuse_if_live(attempt.stored.record)
            if answer == Admission.ENDED:
                attempt.let_go(written=True)
            return attempt.stored.record
        grant, started = attempt.grant, time.time()
        try:
            if held := attempt.run(Plan(command)):
                attempt.let_go(written=True)
        except StoreUnavailable as error:
            complain(f"{error} The record will be brought up to date when it is back.")
            held = None
        if not held and adapter.report:
            remembered = adapter.report.remembered or attempt.stored.remembered
            return _record_of(job, [_attempt(grant.number, started, adapter.report)], remembered)
        if not held or attempt.stored.state.terminal:
            return attempt.stored.record
        _announce_retry(grant.number, attempt.stored.ending)
        follows, options = grant.follows, changed(options, attempt.stored.overrides.options)


def _admitted(adapter: CommandAdapter, assignment: Assignment, relay: Relay) -> tuple[Attempt, Admission]:
    """Begin an attempt once the host takes it, and has room for it."""
    store, job, want = adapter.store, assignment.job, Want.of(assignment.options)
    queueing, admitting, must_wait = Queueing(store, job, want, relay), Admitting(""), bool(want.needs)
    while True:
        lodging, has_ended = None, False
        if must_wait:
            if not assignment.delivery.follows:  # a retry has its record, and this would open another after a cancel
                store.enqueued(job, assignment.delivery.key)
            has_ended = (turn := queueing.wait()) is None
            admitting, lodging = turn or (admitting, None)
        attempt = Attempt(adapter, replace(assignment, lodging=lodging))
        if has_ended and (stored := store.read(job.id)) and not stored.awaits_message:
            attempt.lease.stored = stored
            return attempt, Admission.DUPLICATE
        attempt.lease.admitting, attempt.lease.lodging = admitting, lodging
        if (answer := attempt.begin()) not in (Admission.CLOSED, Admission.FULL):
            return attempt, answer
        must_wait = True


def _check_free(client: Client, job_id: str) -> None:
    try:
        record = client.get(job_id)
    except JobNotFound:
        return
    _refuse_if_live(record)


def _refuse_if_live(record: JobRecord) -> None:
    if not record.state.terminal:
        raise ConfigError(f"Job {record.id} is still {record.state}. Give another --id, or cancel that job first.")
