"""Taking jobs that ended as they waited out of RQ, in the thread of whoever cancels or settles them.

RQ's own `job.cancel()` takes a dozen round trips. `withdraw_queued` does the same for many at once, in the common case
of a job that is simply queued.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence

from redis import Redis
from rq.exceptions import InvalidJobOperation, NoSuchJobError
from rq.job import Job
from rq.registry import CanceledJobRegistry
from rq.serializers import resolve_serializer

from jobguard._model.log_fields import mention
from jobguard._queues.rq import internals, jobs, meta
from jobguard._queues.rq.glances import Glance
from jobguard._store.store import Call, Store
from jobguard._store.stored import Stored

log = logging.getLogger("jobguard")

_TAKE_OFF = """
local job, queue, canceled = unpack(KEYS)
local fields = redis.call('HMGET', job, 'status', 'enqueued_at', 'rate_limit_key', 'meta')
local status, enqueued_at, limit, meta = unpack(fields)
if status ~= 'queued' or enqueued_at ~= ARGV[2] or (limit or '') ~= '' then return false end
if redis.call('LREM', queue, 1, ARGV[1]) == 0 then return false end
redis.call('HSET', job, 'status', 'canceled')
redis.call('ZADD', canceled, ARGV[3], ARGV[1])
return {meta or '', string.sub(redis.call('HGET', job, 'data') or '', 1, 1024)}
"""
_SET_META = "if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HSET', KEYS[1], 'meta', ARGV[1]) end"

Cancelled = tuple[Glance, Stored]


def withdraw_queued(store: Store, client: Redis, cancelled: Sequence[Cancelled]) -> list[Cancelled]:
    """Returns those that are anywhere else than in their queue, or under a rate limit, for RQ's own way."""
    pipeline = client.pipeline(transaction=False)
    for glance, _ in cancelled:
        registry = internals.registry_key(CanceledJobRegistry, glance.origin)
        keys = internals.job_key(glance.id, glance.job_class), internals.queue_key(glance.origin), registry
        pipeline.eval(_TAKE_OFF, len(keys), *keys, glance.id, glance.enqueued_at, int(time.time()))
    others, calls = [], []
    for (glance, stored), taken_off in zip(cancelled, pipeline.execute(), strict=True):
        if not taken_off:
            others.append((glance, stored))
            continue
        if noted := _with_ending(stored, *taken_off):
            pipeline.eval(_SET_META, 1, internals.job_key(glance.id, glance.job_class), noted)
        left = int(glance.retries_left or 0)
        calls.append(Call("withdrawn", (), {"run": stored.run, "delivery": glance.key, "queue_retries": left}))
    pipeline.execute()
    store.call_together(calls)
    return others


def _with_ending(stored: Stored, its_meta: bytes, data: bytes) -> bytes | None:
    try:
        serializer = resolve_serializer(jobs.serializer_of(data, stored.id))
        return bytes(
            serializer.dumps({**(serializer.loads(its_meta) if its_meta else {}), **meta.note_of(stored.ending)})
        )
    except Exception as error:  # it may hold a class that this process can't import
        log.debug("The meta of job %s can't be read, so its ending is not noted there: %r", stored.mention, error)
        return None


def withdraw(store: Store, job: Job, stored: Stored, *, readable: bool = True) -> None:
    """Take a job that ended while it waited out of RQ's queue or registry."""
    try:
        # Once RQ has cancelled the job, any later status is that of a new one with its id.
        status = job.get_status(refresh=job.get_status(refresh=False) != "canceled")
        # RQ's scheduler may be moving a held job to its queue at this very moment, under a new key. If the job has
        # run before, so may a settler, whatever time RQ has it scheduled for.
        may_move = status in jobs.WAITING and status != "queued" and (stored.attempts or not jobs.is_far_from_due(job))
        held = internals.format_time(job.created_at) if may_move else None
        if status != "canceled" or any(one.status == "canceled" for one in Glance.at(job)):
            if readable:
                meta.note_ending(job, stored.ending)
            if status != "canceled":
                job.cancel()
            # A worker may have just taken it. Left in that list, it would be failed by RQ's clean-up later.
            job.connection.lrem(internals.intermediate_key(jobs.queue_of(job)), 1, job.id)
        # A settler may have sent its retry since it was fetched, and that key would pass for a deliberate new run.
        keys = (one.key for one in Glance.at(job) if one.status == "canceled")
        store.withdrawn(stored.run, next(keys, jobs.delivery_key(job)), held=held, queue_retries=job.retries_left or 0)
    except (NoSuchJobError, InvalidJobOperation) as error:
        log.debug(
            "Job %s was deleted or cancelled by someone else as it was being withdrawn: %r", mention(job.id), error
        )
