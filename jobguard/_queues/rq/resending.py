"""Putting a job back on its RQ queue: for a retry, a requeue or a resume.

A settler's step calls it, and so does whoever resumes a job, since a stock RQ worker has no settler while it is idle.
Both may do so at once, or twice, and the job is sent only once.
"""

from __future__ import annotations

from redis.client import Pipeline
from rq import Queue
from rq.job import Job, JobStatus

from jobguard._queues.rq import internals, jobs, meta, rate_limits
from jobguard._store import room
from jobguard._store.store import Step, Store
from jobguard._store.stored import Stored


def is_canceled(job: Job, stored: Stored) -> bool:
    """A cancel is what a resume may be undoing, and then it doesn't count."""
    return job.get_status(refresh=False) == "canceled" and not stored.is_resuming


def send(store: Store, step: Step, job: Job, queue: Queue) -> None:
    stored = step.stored
    rate_limits.release(job)  # whoever parked it may have died first, and it would then wait for its own place
    if stored.is_resuming:
        jobs.forget_executions(job, queue)  # no settler may have been there to write its ending
    # Workers look in the waiting room before they look at the queue.
    to_room = stored.goes_ahead and not rate_limits.is_limited(job) and room.has_waiters(store, stored)

    def enqueue(pipeline: Pipeline) -> None:
        # These conditions make a second try do nothing. A job that its limit holds back keeps its key.
        job.refresh()
        meta.protect(job)
        has_moved_on = is_canceled(job, stored) or job.get_status(refresh=False) == "rate_limited"
        if has_moved_on or jobs.delivery_key(job) != stored.delivery_key or _is_void(store, step):
            return
        jobs.note_ttl(store, stored.run, job)
        pipeline.multi()
        ended = queue.failed_job_registry, queue.canceled_job_registry, queue.finished_job_registry
        for registry in (queue.scheduled_job_registry, *ended):
            pipeline.zrem(registry.key, job.id)
        pipeline.persist(job.key)
        if to_room:
            job.set_status(JobStatus.QUEUED, pipeline=pipeline)
        else:
            rate_limits.enqueue(queue, job, pipeline, at_front=stored.goes_ahead)
        for key in internals.dependency_keys(job):
            pipeline.persist(key)

    replies = job.connection.transaction(enqueue, job.key)
    if replies and to_room:
        room.put_ahead(store, step, jobs.delivery_key(job), None, {}, has_backlog=True)


def _is_void(store: Store, step: Step) -> bool:
    """Whether the job has been cancelled since, or another settler has taken the step, where RQ's record can't tell.

    A new cancel looks like the one that a resume is undoing, and a job that goes to the room keeps its key.
    """
    now = store.read_run(step.stored.run) if step.stored.is_resuming or step.stored.goes_ahead else None
    return now is not None and now.ticket != step.ticket
