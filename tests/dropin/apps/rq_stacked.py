"""RQ's `@job` with `@guard`, in either order, and a guard that RQ would never see."""

import os

from redis import Redis
from rq.decorators import job

import jobguard
from jobguard.rq import guard

connection = Redis.from_url(os.environ["TEST_REDIS_URL"])


@job("default", connection=connection, timeout=90)
def unguarded(value):
    return [value, jobguard.current_attempt() is not None]


@job("default", connection=connection, timeout=90)
@guard(max_memory="1GiB")
def job_outside(value):
    return [value, jobguard.current_attempt() is not None]


@guard(max_memory="1GiB")
@job("default", connection=connection, timeout=90)
def guard_outside(value):
    return [value, jobguard.current_attempt() is not None]
