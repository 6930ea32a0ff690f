"""Job and queue classes with key prefixes of their own, for a process that wasn't given those classes.

A worker has the classes. Readers and `jobguard watch` call this, and would otherwise take such a job for deleted, or
send it to a list that nobody reads.
"""

from __future__ import annotations

from collections.abc import Iterator

from redis import Redis
from rq import Queue
from rq.job import Job

from jobguard._queues.rq import internals, jobs
from jobguard._store.store import Store

_USUAL = "rq:job:"


def note(store: Store, job: Job) -> None:
    """In a worker, before the job has a record. Nothing in RQ's own keys lists the prefixes of jobs."""
    if (prefix := internals.job_prefix(job)) != _USUAL:
        store.note_job_prefix(prefix)


def job_classes(store: Store) -> Iterator[type[Job]]:
    """RQ's own and then, at the cost of a round trip, one for each prefix that a worker has noted."""
    yield Job
    yield from map(internals.job_class_with, store.job_prefixes())


def queue_of(job: Job) -> Queue:
    return jobs.queue_of(job, queue_class(job.connection, job.origin))


def queue_class(client: Redis, name: str) -> type[Queue]:
    """RQ lists the key of every queue. Under one prefix, the shortest that ends with the name is this queue's."""
    if internals.has_queue(client, name):
        return Queue
    usual = internals.queue_key("")
    keys = [key for key in internals.queue_keys(client) if key.endswith(name) and not key.startswith(usual)]
    return internals.queue_class_with(min(keys, key=len).removesuffix(name)) if keys else Queue
