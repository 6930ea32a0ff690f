"""An RQ job's function as it runs in the job's process, and what its result means to RQ."""

from __future__ import annotations

import asyncio
import logging
import pickle
import signal
from collections.abc import Callable, Mapping
from dataclasses import replace

from rq.job import Job, Retry
from rq.logutils import setup_loghandlers
from rq.timeouts import JobTimeoutException

from jobguard._engine.closing import Grant
from jobguard._model.dispositions import Asked, Interpretation
from jobguard._model.errors import StopRequested
from jobguard._model.options import Layer
from jobguard._model.states import Ending, State
from jobguard._process.ending.outcome import describe
from jobguard._process.messages import Outcome
from jobguard._process.plan import Work
from jobguard._process.starting import django_apps
from jobguard._queues.rq import internals, jobs
from jobguard._queues.rq.internals import AnyWorker, Keywords
from jobguard._queues.rq.meta import protect
from jobguard._store import connection, outages
from jobguard._store.store import Store

log = logging.getLogger("jobguard")

MARK = "_jobguard_options"
"""The attribute that holds a guarded function's options. `functools.wraps` carries it outwards."""

guarded_by_name: dict[str, Layer] = {}

_CHANGEABLE = ("retries_left", "retry_intervals", "result_ttl", "failure_ttl", "repeats_left", "description")


class _QueueTimeout(StopRequested, JobTimeoutException):
    """A job that catches RQ's own exception to save its work still can."""

    def __init__(self, *args: object) -> None:
        BaseException.__init__(self, *args)  # see `jobs.JobTimedOut`


def declared_options(job: Job) -> Layer:
    """The options of the job's `@guard`, if it has one. This imports the job's module."""
    layer: Layer | None = getattr(job.func, MARK, None)
    return guarded_by_name.get(job.func_name or "", {}) if layer is None else layer


class JobWork(Work):
    worker: AnyWorker
    """The worker, or in a spawned process its class."""
    job: Job
    store: Store
    grant: Grant
    call: Callable[[], object] | None = None
    """The decorated function's body. Without it the whole job is run, import and all."""

    def prepare(self, *, spawned: bool) -> Layer | None:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        vars(self.job).pop("perform", None)
        vars(self.job)["save_meta"] = self._save_meta
        if not self.declares:
            return None
        layer = declared_options(self.job)
        return {**layer, "on_end": layer["on_end"] and "declared"} if "on_end" in layer else layer

    def _save_meta(self) -> None:
        """As in RQ, but neither an outage kills the job, nor does an attempt that was given up write."""
        if self.store.has_given_up(self.grant.run, self.grant.number):
            return
        try:
            type(self.job).save_meta(self.job)
        except Exception as error:
            if not outages.is_outage(error):
                raise
            log.warning("The job's meta was not saved, since Redis is away: %s", error)

    def run(self) -> object:
        result = self.call() if self.call else self.job.perform()
        return asyncio.run(result) if asyncio.iscoroutine(result) else result

    def interpret(self, value: object, error: BaseException | None) -> Interpretation:
        if not hasattr(self, "job"):  # a spawned job that ended while it loaded
            return Interpretation()
        if error is not None:
            meaning = Interpretation()
        elif isinstance(value, Retry) and hasattr(self.worker, "handle_job_retry"):
            meaning = self._as_retry(value)
        else:
            meaning = self._as_result(value)
        # RQ counts a returned Retry apart, so the other count must not make a settler run the job again.
        return replace(meaning, queue_retries=0 if meaning.settler_notes else self.job.retries_left or 0)

    def _as_retry(self, retry: Retry) -> Interpretation:
        spent = (self.job.number_of_retries or 0) >= retry.max
        message = "The job returned Retry" + (", and has no retries left." if spent else ".")
        asked = jobs.retry_fields(retry)
        ending = Ending(State.FAILED, "retry", message)
        return Interpretation(ending, Asked.SPENT_RETRY if spent else Asked.RETRY, settler_notes={"retry": asked})

    def _as_result(self, value: object) -> Interpretation:
        try:
            encoded = self.job.serializer.dumps(value)
        except Exception as error:
            return self._as_refused(value, error)
        return Interpretation(result=encoded.encode() if isinstance(encoded, str) else encoded)

    def _as_refused(self, value: object, refusal: Exception) -> Interpretation:
        """RQ stores a placeholder for such a result, and calls the job finished.

        That stands if the result isn't to be kept, or if it is data that only this serializer refuses.
        """
        try:
            if self.job.result_ttl != 0:
                pickle.dumps(value)
        except Exception:
            message = f"The job returned a {type(value).__name__} that can't be stored by RQ ({describe(refusal)})."
            return Interpretation(Ending(State.FAILED, "bad-result", message))
        return Interpretation()

    def queue_timeout_error(self) -> BaseException:
        return _QueueTimeout(f"Task exceeded maximum timeout value ({self.job.timeout} seconds)")


class FunctionWork(JobWork):
    """The job's function alone. `perform_job` is in the process that forked, which is sent what the job has changed."""

    def __init__(
        self, worker: AnyWorker, job: Job, store: Store, grant: Grant, call: Callable[[], object] | None
    ) -> None:
        self.worker, self.job, self.store, self.grant, self.call = worker, job, store, grant, call
        self.keeps_process_state, self.declares = bool(worker.is_horse), call is None
        self._before = {name: getattr(job, name, None) for name in _CHANGEABLE}

    def __getstate__(self) -> Keywords:
        job, state = self.job, {name: value for name, value in vars(self).items() if name not in ("job", "call")}
        origin = type(job), job.id, connection.recipe(job.connection), job.serializer, jobs.stored_fields(job)
        return {
            **state,
            "worker": internals.stock_class_of(self.worker),
            "origin": pickle.dumps(origin),  # its classes may import Django's models
            "has_django": django_apps.are_loaded(),
        }

    def prepare(self, *, spawned: bool) -> Layer | None:
        if spawned:
            if vars(self)["has_django"]:
                django_apps.load()
            job_class, job_id, connect, serializer, fields = pickle.loads(vars(self)["origin"])
            job = job_class(job_id, connection=connect(), serializer=serializer)
            job.restore(fields)
            protect(job)
            self.job = job
            setup_loghandlers("INFO", name="rq.job")
        return super().prepare(spawned=spawned)

    def stand_in(self, result: object, error: Exception) -> object:
        if self.job.result_ttl == 0 and not internals.has_success_callback(self.job):
            return None
        return self.job.serializer.loads(self.job.serializer.dumps(result))

    def reply(self) -> Mapping[str, object]:
        if not hasattr(self, "job"):
            return {}
        now = {name: getattr(self.job, name, None) for name in _CHANGEABLE}
        changes = {name: value for name, value in now.items() if value != self._before[name]}
        try:  # pickled apart, so that a class which the worker can't import costs only this
            meta = pickle.dumps(self.job.meta) if internals.unread_meta(self.job) is None else None
        except Exception as error:
            log.debug("The callbacks won't see what the job has left unsaved in its meta: %r", error)
            meta = None
        return {"changes": changes, "meta": meta}

    def restore(self, outcome: Outcome) -> object:
        """In the process that forked: make the job as its own process has left it. Returns the value to go by."""
        vars(self.job).update(outcome.reply.get("changes") or {})
        try:
            if meta := outcome.reply.get("meta"):
                self.job.meta = pickle.loads(meta)
        except Exception as error:
            log.debug("The callbacks won't see what the job has left unsaved in its meta: %r", error)
        # A job that was told to stop has no value here, but may still have asked for a retry.
        asked = outcome.interpretation.settler_notes.get("retry")
        return jobs.retry_from(asked) if asked and outcome.value is None else outcome.value
