"""Steering what an RQ worker writes after a guarded job, so that it agrees with the record.

RQ's worker knows only success and failure. Its methods for those are wrapped on the instance, which
serves `GuardedWorker` and a stock worker's horse alike. Jobs that aren't guarded pass straight through.
"""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

from rq.job import Job, JobStatus

from jobguard._model.errors import JobTerminated
from jobguard._model.states import State
from jobguard._process import forking
from jobguard._settler import Settler
from jobguard.rq import _jobs
from jobguard.rq._attempt import JobRunner
from jobguard.rq._settling import run_stopped_callback

log = logging.getLogger("jobguard")

_RUNNER = "_jobguard_runner"


def complete_through(runner: JobRunner) -> None:
    """Have the worker's handling of this job go through the functions below."""
    worker, job = runner.worker, runner.rq_job
    setattr(job, _RUNNER, runner)
    if not vars(worker).get("_jobguard_completes"):
        worker._jobguard_completes = True
        for name, handler in _HANDLERS.items():
            if hasattr(worker, name):
                setattr(worker, name, functools.partial(_route, handler, getattr(worker, name)))


def perform(runner: JobRunner, call: Callable[[], object] | None) -> object:
    job = runner.rq_job
    try:
        return runner.run(call)
    finally:
        if _is_silent(runner):
            job._failure_callback = None  # type: ignore[assignment]  # the cache only, never the stored name
        heartbeat = job.heartbeat

        def patient_heartbeat(*args: Any, **kwargs: Any) -> None:
            if runner.report:
                runner.patiently(lambda: heartbeat(*args, **kwargs))

        job.heartbeat = patient_heartbeat  # type: ignore[method-assign]


def _is_silent(runner: JobRunner) -> bool:
    """RQ calls neither the failure callback nor the exception handlers for a job that was stopped."""
    return runner.executed and (runner.report is None or runner.stored.state == State.KILLED_BY_USER)


def _route(handler: Callable[..., None], stock: Callable[..., Any], job: Job, *args: Any, **kwargs: Any) -> Any:
    runner = getattr(job, _RUNNER, None)
    if runner is None:
        return stock(job, *args, **kwargs)
    return handler(runner, lambda **changes: stock(job, *args, **{**kwargs, **changes}), kwargs)


def _on_exception(runner: JobRunner, stock: Callable[..., Any], kwargs: dict[str, Any]) -> None:
    if not _is_silent(runner):
        stock()


def _on_success(runner: JobRunner, stock: Callable[..., Any], kwargs: dict[str, Any]) -> None:
    if runner.report is None or not runner.report.own or runner.report.outcome.error:
        # A decorator outside ours has swallowed the exception.
        if runner.report is None:
            return
        runner.patiently(
            lambda: runner.store.warn(runner.lease.run, "A decorator hid this ending, so RQ has the job as finished.")
        )
    runner.patiently(stock)
    _let_go(runner, written=True)


def _on_failure(runner: JobRunner, stock: Callable[..., Any], kwargs: dict[str, Any]) -> None:
    job, worker = runner.rq_job, runner.worker
    if not runner.executed and runner.answer == "go":  # RQ failed before it called the job
        cause = (kwargs.get("exc_string") or "").strip().rpartition("\n")[2]
        runner.report = runner.refuse(JobTerminated(cause))
    if runner.report is None:
        runner.patiently(lambda: _clean_up(runner, kwargs))
        if runner.answer != "go":  # otherwise it was given up, and RQ's record isn't its to write
            runner.patiently(lambda: turn_away(runner))
        return
    stored = runner.stored
    if stored.retry_at is not None:
        runner.patiently(lambda: _clean_up(runner, kwargs))
        runner.patiently(lambda: _jobs.park_for_retry(job, stored))
        _let_go(runner, written=True)
        return
    changes = {}
    stopped = stored.state == State.KILLED_BY_USER
    if stopped:
        run_stopped_callback(worker, job)
    if stored.state == State.SUCCEEDED:
        text = "The job succeeded, but its success callback or a decorator then raised, so RQ has it as failed."
        runner.patiently(lambda: runner.store.warn(runner.lease.run, text))
    elif stored.state.terminal:
        job.retries_left = job.retries_left and 0
    if stopped or not runner.report.own:
        changes["exc_string"] = "\n".join(filter(None, [str(stored.ending), runner.report.evidence.get("stack")]))

    def fail() -> None:
        worker._stopped_job_id = job.id if stopped else None
        stock(**changes)

    runner.patiently(fail)
    # RQ only logs a failure to store this, and then a settler has to.
    glances = runner.patiently(lambda: _jobs.Glance.many(job.connection, [job.id]))
    unwritten = any((glance.status, glance.key) == ("started", runner.lease.delivery.key) for glance in glances)
    _let_go(runner, written=not unwritten)


def turn_away(runner: JobRunner) -> None:
    """The job is not to start: it ended while it waited, or this is a second delivery of it."""
    stored, job = runner.stored, runner.rq_job
    log.info("Job %s is not started, since it is %s. %s", runner.label, stored.state, stored.record.message)
    if stored.state == State.KILLED_BY_USER and job.get_status() != "stopped":
        _jobs.withdraw(runner.store, job, stored)
    elif runner.stock and stored.state.terminal:  # the horse has already marked it as started
        job.set_status(JobStatus.FINISHED if stored.state == State.SUCCEEDED else JobStatus.FAILED)
    if runner.answer == "ended":
        _let_go(runner, written=True)


def _clean_up(runner: JobRunner, kwargs: dict[str, Any]) -> None:
    worker = runner.worker
    with worker.connection.pipeline() as pipeline:
        execution = _jobs.execution_argument("cleanup_execution", kwargs.get("execution"))
        worker.cleanup_execution(runner.rq_job, pipeline=pipeline, **execution)
        pipeline.execute()


def _let_go(runner: JobRunner, *, written: bool) -> None:
    if runner.let_go(written=written) and runner.stock:
        _settle_in_background(runner)


def _settle_in_background(runner: JobRunner) -> None:
    """A stock worker has no settler, and must not wait for a hook or a back-off, so a process is left to it."""
    forking.before_fork()
    if middle := os.fork():
        os.waitpid(middle, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            Settler(runner.store, runner.settling()).see_through(runner.lease.run)
    finally:
        os._exit(0)


_HANDLERS = {
    "handle_exception": _on_exception,
    "handle_job_success": _on_success,
    "handle_job_retry": _on_success,
    "handle_job_failure": _on_failure,
}
