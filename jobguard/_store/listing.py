"""Reading many records at once, in commands that stay small however many are stored."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from jobguard._model.states import LIVE, State
from jobguard._store.connection import reaching
from jobguard._store.store import PREFIX, Store
from jobguard._store.stored import UNRESPONSIVE_AFTER, Stored

_GROUPS = f"{PREFIX}groups"
_GROUPS_AT_ONCE = 16


@dataclass(frozen=True)
class Selection:
    states: Collection[State] = ()
    queue: str | None = None
    name: str | None = None
    since: float | None = None
    """Only jobs created within this many seconds."""

    def admits(self, state: str, queue: str | None, name: str | None) -> bool:
        return (not self.states or state in self.states) and self.queue in (None, queue) and self.name in (None, name)


@dataclass(frozen=True)
class Census:
    """Counts over the whole store."""

    live: dict[State, int]
    unresponsive: int
    unsettled: dict[str, int]
    """Steps that are due and that no settler has taken, by scope."""
    longest_unsettled: dict[str, float]
    counters: dict[str, float] = field(repr=False)
    """"ended:STATE:REASON", and the buckets and sums of "duration" and "memory"."""


def _now(store: Store) -> float:
    seconds, microseconds = store.redis.execute_command("TIME")
    return float(seconds + microseconds / 1e6)


def _groups(store: Store, selection: Selection) -> list[tuple[str, float]]:
    """The keys of the groups that match, each with the time of its newest job, newest first."""
    groups: Any = store.redis.zrevrange(_GROUPS, 0, -1, withscores=True)
    return [
        (f"{PREFIX}group:{group.decode()}", newest) for group, newest in groups if selection.admits(*json.loads(group))
    ]


def select(store: Store, selection: Selection, limit: int) -> list[Stored]:
    """The newest `limit` records that match."""
    with reaching(store.redis):
        now = _now(store)
        oldest = 0 if selection.since is None else now - selection.since
        groups = _groups(store, selection)
        while True:
            found = _newest(store, groups, oldest, limit)
            pipeline = store.redis.pipeline(transaction=False)
            for _, run, _ in found:
                pipeline.hgetall(f"{PREFIX}run:{run}")
            hashes = pipeline.execute()
            expired = [(key, run) for (_, run, key), fields in zip(found, hashes, strict=True) if not fields]
            if not expired:
                break
            for key, run in expired:
                pipeline.zrem(key, run)
            pipeline.execute()
    records = [
        Stored(run, {name.decode(): value.decode(errors="replace") for name, value in fields.items()}, now)
        for (_, run, _), fields in zip(found, hashes, strict=True)
    ]
    return [stored for stored in records if not selection.states or stored.state in selection.states]


def _newest(store: Store, groups: list[tuple[str, float]], oldest: float, limit: int) -> list[tuple[float, str, str]]:
    best: dict[str, tuple[float, str, str]] = {}  # by run, since one may move between groups as we read
    found: list[tuple[float, str, str]] = []
    for start in range(0, len(groups), _GROUPS_AT_ONCE):
        keys = [key for key, newest in groups[start : start + _GROUPS_AT_ONCE] if newest >= oldest]
        if not keys:
            break
        pipeline = store.redis.pipeline(transaction=False)
        for key in keys:
            pipeline.zrevrangebyscore(key, "+inf", oldest, start=0, num=limit, withscores=True)
        for key, members in zip(keys, pipeline.execute(), strict=True):
            best.update({run.decode(): (created, run.decode(), key) for run, created in members})
        found = sorted(best.values(), reverse=True)[:limit]
        if len(found) == limit:
            oldest = found[-1][0]
    return found


def census(store: Store) -> Census:
    scopes = store.scopes()
    with reaching(store.redis):
        now = _now(store)
        groups = [key for key, _ in _groups(store, Selection(states=LIVE))]
        pipeline = store.redis.pipeline(transaction=False)
        pipeline.hgetall(f"{PREFIX}stats")
        pipeline.zcount(f"{PREFIX}leases", "-inf", now - UNRESPONSIVE_AFTER)
        for key in groups:
            pipeline.zcard(key)
        for scope in scopes:
            pipeline.zcount(f"{PREFIX}todo:{scope}", "-inf", now)
            pipeline.zrange(f"{PREFIX}todo:{scope}", 0, 0, withscores=True)
        counters, unresponsive, *rest = pipeline.execute()
    live = dict.fromkeys(LIVE, 0)
    for key, count in zip(groups, rest, strict=False):
        live[State(json.loads(key.removeprefix(f"{PREFIX}group:"))[0])] += count
    todos = rest[len(groups) :]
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
        counters={name.decode(): float(value) for name, value in counters.items()},
    )
