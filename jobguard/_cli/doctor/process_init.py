"""The check of Celery's `worker_process_init`: whether jobs inherit what it sets up, or each runs it again."""

from __future__ import annotations

import os
from collections.abc import Iterator

from celery import signals

from jobguard._cli.doctor.deployment import Deployment
from jobguard._cli.doctor.findings import Finding, Level
from jobguard._engine.faults import describe_fault
from jobguard._model.states import State
from jobguard._process.plan import Limits, Plan, Terms, Work
from jobguard._process.starting import holdings
from jobguard._process.starting.runtimes import ALWAYS_FORK
from jobguard._process.supervisor import supervise
from jobguard._queues.celery import internals, lookup, process_init
from jobguard._queues.celery.internals import App

_LONGEST = 300.0


class _Survey(Work):
    """In a process of its own, since the signal may load a model, hang or crash."""

    def __init__(self, app: App) -> None:
        self._app = app

    def run(self) -> process_init.Survey:
        os.dup2(2, 1)  # what it prints would spoil the JSON
        lookup.note_servers(self._app)
        try:
            _, survey = process_init.send_and_survey(self._send, holdings.Holdings.now(), lambda thread: False)
        finally:
            internals.send_process_shutdown(None)
        return survey

    def _send(self) -> process_init.Responses:
        if error := internals.send_process_init(None):
            raise error
        return []


def check(deployment: Deployment, *, may_run: bool) -> Iterator[Finding]:
    if not internals.has_receivers(signals.worker_process_init):
        return
    if "thread" in (deployment.pool or ""):
        yield Finding("init", Level.NOTE, process_init.ON_THREADS, process_init.REMEDY)
        return
    if not may_run:
        yield Finding("init", Level.NOTE, "worker_process_init was not run. The worker's log says how jobs get it.")
        return
    terms = Terms(Limits(max_runtime=_LONGEST, grace=0), cgroups=False)
    with supervise(Plan(_Survey(deployment.app), terms, ALWAYS_FORK), "worker_process_init") as supervised:
        report = supervised.wait()
    if report.ending.state != State.SUCCEEDED:
        fault = describe_fault("worker_process_init", report, _LONGEST)
        yield Finding("init", Level.WARNING, fault, "If it needs a real worker around it, add --no-init.")
        return
    survey = report.outcome.value
    assert isinstance(survey, process_init.Survey)
    level = Level.OK if not survey.hazard else Level.WARNING if survey.is_inherited else Level.NOTE
    yield Finding("init", level, str(survey), survey.remedy)
