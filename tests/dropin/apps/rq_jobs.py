"""The RQ application. Its functions are guarded in a process that has TEST_DECORATE set, and plain elsewhere."""

import asyncio
import importlib
import os

import rq
from rq.timeouts import JobTimeoutException

from tests.apps.jobs import note
from tests.dropin.apps import acts

if os.environ.get("TEST_DECORATE"):
    from jobguard.rq import guard
else:

    def guard(function):
        return function


if default := os.environ.get("TEST_DEFAULT_TIMEOUT"):
    rq.Queue.DEFAULT_TIMEOUT = int(default)

if module := os.environ.get("TEST_PRELOAD"):
    importlib.import_module(module)


@guard
def act(path, *args):
    return acts.perform(rq.get_current_job().id, path, args)


def call_guarded_helper():
    return act("tests.dropin.apps.acts:echo", "helped")


@guard
def read_current_job(*args, **kwargs):
    job = rq.get_current_job()
    return {
        "id": job.id,
        "class": type(job).__name__,
        "call": [job.func_name, list(args), kwargs],
        "origin": job.origin,
        "status": job.get_status(),
        "timeout": job.timeout,
        "meta": job.meta,
        "started": job.started_at is not None,
        "worker": rq.Worker.all(connection=job.connection)[0].name == job.worker_name,
    }


@guard
def exchange_meta():
    job = rq.get_current_job()
    job.meta["from_job"] = job.meta["from_sender"] + 1
    job.save_meta()
    note(f"{job.id}-saved")
    acts.wait_for(job.id)
    return job.get_meta()["from_outside"]


@guard
def leave_meta_unsaved():
    rq.get_current_job().meta["unsaved"] = True


@guard
def read_dependencies():
    return sorted(job.return_value() for job in rq.get_current_job().fetch_dependencies())


@guard
def enqueue_another():
    job = rq.get_current_job()
    return rq.Queue(job.origin, connection=job.connection).enqueue(read_dependencies, depends_on=job).id


@guard
def return_retry(failures, most):
    try:
        return acts.fail_at_first(f"{rq.get_current_job().id}-runs", failures)
    except acts.DivergedError:
        return rq.Retry(max=most)


@guard
def give_up_retries():
    rq.get_current_job().retries_left = 0
    acts.diverge()


@guard
def catch_timeout():
    try:
        acts.perform(rq.get_current_job().id, f"{acts.__name__}:wait_for", ["never"])
    except JobTimeoutException:
        note(f"{rq.get_current_job().id}-caught")
    return "saved"


@guard
async def coroutine(fails):
    await asyncio.sleep(0)
    if fails:
        acts.diverge()
    return rq.get_current_job().id


class Model:
    def __init__(self, weight):
        self.weight = weight

    @guard
    def predict(self, value):
        return self.weight * value


class WrappingJob(rq.job.Job):
    def _execute(self):
        return ["wrapped", super()._execute()]


class ReversedSerializer:
    """Neither pickle nor JSON can read what this writes."""

    @staticmethod
    def dumps(value, *args, **kwargs):
        return rq.serializers.JSONSerializer.dumps(value)[::-1]

    @staticmethod
    def loads(data, *args, **kwargs):
        return rq.serializers.JSONSerializer.loads(data[::-1])


def _event(job, *event):
    note(f"{job.id}-events", event)
    note(f"{job.id}-callers", os.getpid())


def on_success(job, connection, result):
    _event(job, "success", result, job.meta.get("unsaved"))


def on_success_raising(job, connection, result):
    raise acts.DivergedError("in the callback")


def on_failure(job, connection, kind, error, traceback):
    _event(job, "failure", kind.__name__)
    note(f"{job.id}-error", {"text": str(error), "is_rq_timeout": isinstance(error, JobTimeoutException)})


def on_stopped(job, connection):
    _event(job, "stopped")


def first_handler(job, kind, error, traceback):
    _event(job, "first handler", kind.__name__)
    return kind is not ValueError


def second_handler(job, kind, error, traceback):
    _event(job, "second handler", kind.__name__)
