"""Jobs and workers for the less usual features of RQ. With TEST_HOLD_IMPORT, importing it waits for the test."""

import inspect
import os
import pickle

import redis
import rq
from rq.timeouts import BaseDeathPenalty, TimerDeathPenalty

from jobguard.rq import GuardedWorkerMixin, guard
from tests.apps import jobs

if os.environ.get("TEST_HOLD_IMPORT"):
    jobs.note("importing")
    jobs._wait_for("import-may-go")


@guard(retry_on={"aborted": 1})
def resumable():
    return "ran"


def plain():
    return "ran"


def outlast_the_timeout():
    """A timer that is still armed has struck by the time that this tidies up, since it was started first."""
    try:
        jobs.hold()
    finally:
        jobs.note("tidying")
        jobs._wait_for("tidied")


def return_older_retry():
    jobs.started()
    retry = rq.Retry(max=1)
    vars(retry).pop("enqueue_at_front", None)
    return retry


def retry_and_lose_the_answer():
    """The retry is stored, and another worker has taken it, by the time that RQ's call fails."""
    execute = redis.client.Pipeline.execute

    def execute_and_time_out(pipeline, *args, **kwargs):
        is_the_retry = any(command[0] == "RPUSH" for command, _ in pipeline.command_stack)
        answer = execute(pipeline, *args, **kwargs)
        if not is_the_retry:
            return answer
        redis.client.Pipeline.execute = execute
        jobs.note("retried")
        jobs._wait_for("taken")
        raise redis.TimeoutError

    redis.client.Pipeline.execute = execute_and_time_out
    return rq.Retry(max=1)


def _load(reader):
    if os.getpid() != reader:
        raise pickle.UnpicklingError("only the sender has this class")
    return "readable"


class OnlyForTheSender:
    def __reduce__(self):
        return _load, (os.getpid(),)


def on_failure(job, connection, kind, error, traceback):
    jobs.note("events", ["failure", str(error)])


def on_killed(job, pid, status, usage):
    jobs.note("events", ["killed", job.id, pid, os.waitstatus_to_exitcode(status), usage.ru_maxrss > 0])
    raise RuntimeError("which must not keep the job from failing")


class NotingPenalty(BaseDeathPenalty):
    def setup_death_penalty(self):
        self.note("armed")

    def cancel_death_penalty(self):
        self.note("cancelled")

    def note(self, what):
        if self._timeout == 1234:
            jobs.note("penalty", what)


class Timed(rq.Worker):
    death_penalty_class = TimerDeathPenalty


class Noting(rq.Worker):
    death_penalty_class = NotingPenalty


class Handling(rq.Worker):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **{**kwargs, "work_horse_killed_handler": on_killed})


class Older(rq.Worker):
    """Treats a returned `Retry` as RQ 2.1 to 2.7 do: it has no `enqueue_at_front`, and a spent one is a failure."""

    def handle_job_retry(self, job, queue, retry, **kwargs):
        if (job.number_of_retries or 0) < retry.max:
            return super().handle_job_retry(job=job, queue=queue, retry=rq.Retry(retry.max), **kwargs)
        known = inspect.signature(rq.Worker.handle_job_failure).parameters
        passed_on = {name: value for name, value in kwargs.items() if name in known}
        return self.handle_job_failure(job, queue=queue, exc_string="out of retries", **passed_on)


for base in (Timed, Noting, Handling, Older):
    globals()[f"Guarded{base.__name__}"] = type(f"Guarded{base.__name__}", (GuardedWorkerMixin, base), {})
