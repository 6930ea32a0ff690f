"""Counts over the whole store, and what each host has. The dashboard and the commands call it, in their own thread."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from jobguard._model.placing import Gpu
from jobguard._model.records import GpuRecord, WorkerRecord
from jobguard._model.states import LIVE, State
from jobguard._store import fleet, indexes
from jobguard._store.indexes import Selection
from jobguard._store.listing import clock
from jobguard._store.outages import reaching
from jobguard._store.store import PREFIX, Store
from jobguard._store.stored import UNRESPONSIVE_AFTER

# The bounds that the Lua scripts count under. They write no counter for a bucket that is still empty.
BUCKETS = {
    "duration": (1, 10, 60, 600, 3600, 14400, 86400, 345600),
    "memory": (0.25, 0.5, 0.75, 0.9, 1),
    "waiting": (0.1, 1, 10, 60, 600, 3600, 14400, 86400),
}


@dataclass(frozen=True)
class Histogram:
    counts: dict[float, float]
    """How many values fell in each bucket, by its upper bound, rising to infinity. They are not cumulative."""
    sum: float

    @classmethod
    def of(cls, name: str, counters: dict[str, float]) -> Histogram:
        counts = {float(bound): counters.get(f"{name}:{bound}", 0) for bound in (*BUCKETS[name], "+Inf")}
        return cls(counts, counters.get(f"{name}:sum", 0))


@dataclass(frozen=True)
class Census:
    """Counts over the whole store."""

    live: dict[State, int]
    unresponsive: int
    unsettled: dict[str, int]
    """Steps that are due and that no settler has taken, by scope."""
    longest_unsettled: dict[str, float]
    ended: dict[tuple[str, str], float] = field(repr=False)
    """How many jobs have ever ended, by state and reason. The reason may be empty, and the state a later version's."""
    durations: Histogram = field(repr=False)
    """Seconds that ended attempts ran for."""
    memory_shares: Histogram = field(repr=False)
    """Peak RAM of ended attempts, as a share of `max_memory`."""
    waits: Histogram = field(repr=False)
    """Seconds that attempts waited for their GPUs or RAM."""


@dataclass(frozen=True)
class Host:
    """What its workers say of it, with each GPU once."""

    name: str
    state: str | None
    """`draining` or `cordoned`, and None while it takes jobs."""
    reason: str | None
    workers: Sequence[WorkerRecord]
    other_jobs: Sequence[str]
    """Those of no listed worker, as under `jobguard run` or a stock RQ worker."""
    gpus: Sequence[GpuRecord]
    memory: int | None
    """None with no worker. If the workers disagree, the most that one of them hands out."""
    memory_reserved: int


def census(store: Store) -> Census:
    scopes = store.scopes()
    with reaching(store.redis):
        now = clock(store)
        groups = indexes.groups(store, Selection(states=LIVE))
        pipeline = store.redis.pipeline(transaction=False)
        pipeline.hgetall(f"{PREFIX}stats")
        pipeline.zcount(f"{PREFIX}leases", "-inf", now - UNRESPONSIVE_AFTER)
        for scope in scopes:
            pipeline.zcount(f"{PREFIX}todo:{scope}", "-inf", now)
            pipeline.zrange(f"{PREFIX}todo:{scope}", 0, 0, withscores=True)
        stats, unresponsive, *todos = pipeline.execute()
    counters = {name.decode(): float(value) for name, value in stats.items()}
    live = dict.fromkeys(LIVE, 0)
    for group in groups:
        live[State(json.loads(group.name)[0])] += group.size
    due = [
        (scope, count, first)
        for scope, count, first in zip(scopes, todos[::2], todos[1::2], strict=True)
        if count and first
    ]
    return Census(
        live=live,
        unresponsive=unresponsive,
        unsettled={scope: count for scope, count, _ in due},
        longest_unsettled={scope: now - first[0][1] for scope, _, first in due},
        ended=_ended(counters),
        durations=Histogram.of("duration", counters),
        memory_shares=Histogram.of("memory", counters),
        waits=Histogram.of("waiting", counters),
    )


def _ended(counters: dict[str, float]) -> dict[tuple[str, str], float]:
    counted = ((name.split(":", 2), count) for name, count in counters.items() if name.startswith("ended:"))
    return {(state, reason): count for (_, state, reason), count in counted}


def hosts(store: Store, workers: Sequence[WorkerRecord]) -> list[Host]:
    """The hosts of these workers, and any other that holds a job or is closed, by name."""
    closed, held = fleet.closed_hosts(store), fleet.held_jobs(store)
    by_host: dict[str, list[WorkerRecord]] = {name: [] for name in (*closed, *(host for host, _ in held))}
    for worker in workers:
        by_host.setdefault(worker.host, []).append(worker)
    listed = {(worker.host, worker.name) for worker in workers}
    unlisted = [(key[0], job_id) for key, job_ids in held.items() if key not in listed for job_id in job_ids]
    found = []
    for name, own in sorted(by_host.items()):
        state, reason = closed.get(name, (None, None))
        # A silent worker's figures are old, so they count only where there are no others.
        current = [worker for worker in own if worker.state != "unresponsive"] or own
        found.append(
            Host(
                name=name,
                state=state,
                reason=reason,
                workers=own,
                other_jobs=[job_id for host, job_id in unlisted if host == name],
                gpus=_distinct_gpus(own),
                memory=max((worker.memory for worker in current), default=None),
                memory_reserved=own[0].memory_reserved if own else 0,
            )
        )
    return found


def _distinct_gpus(workers: Sequence[WorkerRecord]) -> list[GpuRecord]:
    """Of the readings of one device, that of a worker which has NVML and still reports is the one to keep."""
    readings = [(gpu, worker.state == "unresponsive") for worker in workers for gpu in worker.gpus]
    kept: dict[Gpu, GpuRecord] = {}
    for gpu, _ in sorted(readings, key=lambda one: (one[0].uuid is None, one[1], one[0].used is None)):
        device = Gpu(gpu.number, gpu.uuid)
        if not any(map(device.is_same, kept)):
            kept[device] = gpu
    return sorted(kept.values(), key=lambda gpu: (gpu.number, gpu.uuid or ""))
