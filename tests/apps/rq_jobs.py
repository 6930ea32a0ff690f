import functools
import importlib
import os

import redis

from jobguard.rq import guard
from tests.apps import jobs

for module in filter(None, os.environ.get("TEST_PRELOAD", "").split(",")):
    importlib.import_module(module)


def plain(name, *args):
    return getattr(jobs, name)(*args)


@guard(on_end=jobs.on_end)
def guarded(name, *args):
    return plain(name, *args)


@guard(max_memory="100MiB", retry_on={"crashed": 1})
def declared(name, *args):
    return plain(name, *args)


@guard(on_end="tests.soak.jobs:on_end")
def soaked(name, *args):
    return plain(name, *args)


def _trying_twice(function):
    @functools.wraps(function)
    def trying(*args):
        try:
            return function(*args)
        except ValueError:
            return function(*args)

    return trying


@_trying_twice
@guard
def tried_twice(name, *args):
    return plain(name, *args)


def on_success(job, connection, result):
    jobs.note("callback", ["success", result])


def on_success_with_id(job, connection, result):
    jobs.note("callback", jobs.id_in_environment())


def on_failure(job, connection, kind, error, traceback):
    jobs.note("callback", ["failure", kind.__name__])


def on_failure_slowly(job, connection, *failure):
    jobs.note("callback", ["failure"])
    if len(jobs.lines("callback")) == 1:
        jobs._wait_for("callback-may-go")


def broken_handler(job, *failure):
    raise RuntimeError("the handler is broken")


def on_stopped(job, connection):
    jobs.note("callback", ["stopped"])


def take_retries_away(job, *failure):
    job.retries_left = 0


def lose_redis_once(job, *failure):
    """As RQ sets about scheduling the retry, by when it has counted that."""

    def fail(*args, **kwargs):
        del job.set_status
        raise redis.ConnectionError("Redis is away")

    job.set_status = fail


def grant_a_retry(job, *failure):
    job.retries_left = 1
