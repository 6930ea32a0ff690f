"""Running a command as a job with a lease and a record in Redis."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from jobguard._engine import split
from jobguard._engine.adapter import Adapter, Assignment
from jobguard._engine.attempt import Attempt
from jobguard._engine.client import Client
from jobguard._job import scratch
from jobguard._model.errors import ConfigError, JobNotFound, StoreUnavailable
from jobguard._model.options import Options, changed
from jobguard._model.placing import Want
from jobguard._model.records import JobRecord
from jobguard._present.complaints import complain
from jobguard._process.messages import News, Report
from jobguard._process.plan import Plan
from jobguard._process.supervisor import TICK, Link
from jobguard._queues.command.attempts import NO_RETRY, announce_retry, attempt_of, record_of, reviewed
from jobguard._queues.command.queueing import Queueing
from jobguard._queues.command.relay import Relay
from jobguard._store.lease import Admission
from jobguard._store.outages import through_outage
from jobguard._store.requests import Admitting, Delivery, Job
from jobguard._store.store import Store, new_token, store_for

T = TypeVar("T")

WORKER = "jobguard run"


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

    def review(self, report: Report) -> Report:
        self.report = replace(report, outcome=NO_RETRY) if self.is_successor else reviewed(report, self._relay)
        return self.report


def run(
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
            if held := split.run(attempt, Plan(command)):
                attempt.let_go(written=True)
        except StoreUnavailable as error:
            complain(f"{error} The record will be brought up to date when it is back.")
            held = None
        if not held and adapter.report:
            remembered = adapter.report.remembered or attempt.stored.remembered
            return record_of(job, [attempt_of(grant.number, started, adapter.report)], remembered)
        if not held or attempt.stored.state.terminal:
            return attempt.stored.record
        announce_retry(grant.number, attempt.stored.ending)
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
