"""The jobs that wait in RQ and that the store hasn't heard of. It runs in the reader's thread.

RQ has no index of names, tags or times, so its lists are read and sifted, in commands that stay small.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timezone
from itertools import islice

from redis import Redis
from rq.registry import StartedJobRegistry

from jobguard._model.states import State
from jobguard._queues.rq import connections, enqueued, internals, rate_limits
from jobguard._queues.rq.glances import OWN_DESCRIPTION, Glance
from jobguard._queues.rq.jobs import WAITING
from jobguard._store import outages
from jobguard._store.listing import Selection
from jobguard._store.store import Store

_ENDS = 1000  # how far into each end of a list the first page of a listing looks, unless it is for a tag
_AT_ONCE = 500
_SIFT = f"""
local prefix, name, queue, tag, upto = unpack(ARGV, 1, 5)
local found = {{}}
for i = 6, #ARGV do
  local key = prefix .. ARGV[i]
  local fields = redis.pcall('HMGET', key, 'description', 'created_at', 'status', 'origin', '{enqueued.TAGS}')
  local description, created, status, origin, tags = unpack(fields)
  -- A job that was given a description has its name only in its call, which is compressed.
  local may_have_name = string.find(string.lower(description or ''), name, 1, true)
      or not string.find(description or '', '{OWN_DESCRIPTION}')
  if created and status and created <= upto and (queue == '' or origin == queue)
      and string.find(tags or '', tag, 1, true) and may_have_name then
    found[#found + 1] = {{created, ARGV[i], status}}
  end
end
return cjson.encode(found)
"""


def newest(store: Store, selection: Selection, limit: int, before: float) -> list[Glance]:
    """Up to `limit` from each Redis, of those that were made before that moment."""
    depth = None if selection.tag or math.isfinite(before) else max(limit, _ENDS)
    found: list[Glance] = []
    for client in connections.holding_jobs(store):
        with outages.reaching(client):
            job_ids = _sifted(client, _waiting_ids(client, selection.queue, depth), selection, before, WAITING)
            matches = _matches(store, client, job_ids, selection, min(limit, _AT_ONCE))
            earlier = (glance for glance in matches if glance.status in WAITING and glance.created.timestamp() < before)
            found += islice(earlier, limit)
    return found


def among(store: Store, selection: Selection, job_ids: list[str]) -> set[str]:
    """Those of the ids that `newest` has on one page or another."""
    found: set[str] = set()
    for client in connections.holding_jobs(store):
        with outages.reaching(client):
            waiting = _sifted(client, job_ids, selection, math.inf, WAITING)
            found.update(one.id for one in _matches(store, client, waiting, selection, _AT_ONCE))
    return found


def every(store: Store, selection: Selection) -> list[str]:
    """The ids of them all, oldest first. Those that a worker has taken are running, though they have no record."""
    found: list[str] = []
    for client in connections.holding_jobs(store):
        with outages.reaching(client):
            job_ids = _waiting_ids(client, selection.queue, None)
            job_ids += _started_ids(client, selection.queue) if selection.among([State.RUNNING]) else []
            job_ids = _sifted(client, list(dict.fromkeys(job_ids)), selection, math.inf, (*WAITING, "started"))
            found += (glance.id for glance in _matches(store, client, job_ids[::-1], selection, _AT_ONCE))
    return found


def _matches(store: Store, client: Redis, job_ids: list[str], selection: Selection, page: int) -> Iterator[Glance]:
    oldest = datetime.now(timezone.utc).timestamp() - (selection.since or math.inf)
    for start in range(0, len(job_ids), page):
        glances = Glance.many(client, job_ids[start : start + page])
        glances = [one for one in glances if one.created.timestamp() >= oldest and _admits(selection, one)]
        known = store.read_together(list(store.knows([glance.id for glance in glances])))
        yield from (one for one in glances if one.id not in known or one.is_rerun_of(known[one.id]))


def _admits(selection: Selection, glance: Glance) -> bool:
    job = glance.job
    return selection.admits(State.QUEUED, job.queue, job.name, job.tags or ())


def _sifted(
    client: Redis, job_ids: list[str], selection: Selection, before: float, statuses: Collection[str]
) -> list[str]:
    """Those that may match, newest first. Redis is quick at this."""
    name = (selection.name or selection.name_part or "").rstrip(".").rpartition(".")[2]
    plain = re.sub(r"(?as)[^\w:-].*", "", name).lower()  # a name is escaped, and cut
    upto = internals.format_time(datetime.fromtimestamp(before, timezone.utc)) if math.isfinite(before) else "9"
    wanted = (
        internals.job_key(""),
        plain,
        selection.queue or "",
        json.dumps(selection.tag) if selection.tag else "",
        upto,
    )
    found = []
    for start in range(0, len(job_ids), _AT_ONCE):
        found += json.loads(client.eval(_SIFT, 0, *wanted, *job_ids[start : start + _AT_ONCE]))
    return [job_id for _, job_id, status in sorted(found, reverse=True) if status in statuses]


def _names(client: Redis, queue: str | None) -> Sequence[str]:
    return internals.queue_names(client) if queue is None else [queue]


def _waiting_ids(client: Redis, queue: str | None, depth: int | None) -> list[str]:
    """The lists are read in the order in which a job passes through them, so one that moves on is still met."""
    names, job_ids = _names(client, queue), []
    queues = [internals.queue_key(name) for name in names]
    for registry in internals.WAITING_REGISTRIES:
        job_ids += _read(client, "ZRANGE", [internals.registry_key(registry, name) for name in names], depth)
    job_ids += rate_limits.held_back(client, depth or 0)
    # A job that a worker has popped stays in this list until the store has it, or goes back to its queue.
    popped = list(map(internals.intermediate_key_for, queues))
    job_ids += _read(client, "LRANGE", popped, None)
    job_ids += _read(client, "LRANGE", queues, depth)
    job_ids += _read(client, "LRANGE", popped, None)
    return list(dict.fromkeys(job_ids))  # a job may have moved between two reads


def _started_ids(client: Redis, queue: str | None) -> list[str]:
    keys = [internals.registry_key(StartedJobRegistry, name) for name in _names(client, queue)]
    return [execution.partition(":")[0] for execution in _read(client, "ZRANGE", keys, None)]


def _read(client: Redis, command: str, keys: list[str], depth: int | None) -> list[str]:
    """Both ends of each, or with no `depth` the whole. That goes from the back, since workers take from the front."""
    page, skipped, found = depth or 10 * _AT_ONCE, 0, list[str]()
    while keys:
        pipeline = client.pipeline(transaction=False)
        for key in keys:
            # Pages overlap, in case some that were read have been removed since.
            span = (0, page - 1) if depth and skipped else (-skipped - page, min(-1, -skipped + _AT_ONCE))
            pipeline.execute_command(command, key, *span)
        pages = pipeline.execute()
        found += (job_id.decode() for job_ids in pages for job_id in job_ids)
        is_done = bool(depth and skipped)
        keys = [key for key, job_ids in zip(keys, pages, strict=True) if len(job_ids) >= page and not is_done]
        skipped += page
    return found
