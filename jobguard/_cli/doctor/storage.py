"""Checks of the Redis that holds the records."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from redis import ResponseError

from jobguard._cli.doctor.findings import Finding, Level
from jobguard._model.errors import StoreUnavailable
from jobguard._model.text import listed
from jobguard._model.units import format_duration, format_size
from jobguard._store import aliases, fitness, overview
from jobguard._store.outages import StoreRefused, reaching
from jobguard._store.store import Store

_OVERDUE = 3.0  # a settler looks every second
_KEEP = "Put the same line in redis.conf, or in a managed server's settings, so that it lasts."


def _info(store: Store, section: str) -> dict[str, Any]:
    """Empty where an ACL or a managed service forbids INFO."""
    with reaching(store.redis), contextlib.suppress(ResponseError):
        return dict(store.redis.execute_command("INFO", section))
    return {}


def lacks_of(store: Store) -> list[fitness.Lack] | None:
    """None for a Redis that is away or refuses, which `reachable` reports."""
    try:
        return fitness.lacks(store)
    except StoreUnavailable:
        return None


def fit(store: Store, lacks: list[fitness.Lack]) -> Iterator[Finding]:
    yield from (Finding("server", Level.PROBLEM, lack.text, lack.fix) for lack in lacks)
    if lacks:
        return
    version = _info(store, "server").get("redis_version")
    if version:
        yield Finding("server", Level.OK, f"It answers as Redis {version}, and allows jobguard's scripts and channels.")
    else:
        fix = "Make sure that it is {}.{} or later.".format(*fitness.OLDEST)
        yield Finding("server", Level.NOTE, "Redis doesn't let this user ask for its version.", fix)


def reachable(store: Store) -> Finding:
    try:
        store.check_writable()
        store.read("jobguard-doctor", review=False)  # every transition is a script
    except StoreRefused as error:
        fix = (
            "Use the primary and not a replica, raise maxmemory if it is full, and let this user run scripts "
            "and pub/sub on keys and channels that match jobguard:*."
        )
        return Finding("redis", Level.PROBLEM, f"{error} No job can start.", fix)
    except StoreUnavailable as error:
        fix = "Start Redis, or give its address and password in JOBGUARD_REDIS_URL: redis://:PASSWORD@HOST:6379/0."
        return Finding("redis", Level.PROBLEM, str(error), fix)
    return Finding("redis", Level.OK, f"Redis at {store.address} answers, and takes writes.")


def persistence(store: Store) -> Iterator[Finding]:
    fix = f"Run `redis-cli CONFIG SET appendonly yes`. {_KEEP} In a container, keep /data on a volume."
    info, snapshots = _info(store, "persistence"), None
    with reaching(store.redis), contextlib.suppress(ResponseError):
        settings: Any = store.redis.config_get("save")
        snapshots = settings.get("save")
    if info.get("aof_enabled"):
        yield Finding("persistence", Level.OK, "The append-only file is on.")
    elif "aof_enabled" not in info:
        yield Finding("persistence", Level.NOTE, "Redis doesn't let this user ask whether it persists its data.", fix)
    elif snapshots == "":
        text = "Redis keeps nothing on disk. A restart loses every record, cancel request and pending retry."
        yield Finding("persistence", Level.PROBLEM, text, fix)
    else:
        text = "The append-only file is off. A crash of Redis loses all that has happened since its last snapshot."
        yield Finding("persistence", Level.WARNING, text, fix)


def eviction(store: Store) -> Iterator[Finding]:
    fix = f"Run `redis-cli CONFIG SET maxmemory-policy noeviction`. {_KEEP} Give any cache a Redis of its own."
    info = _info(store, "memory")
    policy, most, used = info.get("maxmemory_policy"), info.get("maxmemory"), info.get("used_memory", 0)
    if policy is None:
        yield Finding("eviction", Level.NOTE, "Redis doesn't let this user ask whether it evicts keys.", fix)
    elif policy != "noeviction" and most:
        # Records expire, so the volatile policies take them too.
        text = f"At {format_size(most)} Redis evicts keys ({policy}), the records of running jobs among them."
        yield Finding("eviction", Level.PROBLEM, text, fix)
    elif policy != "noeviction":
        text = f"The policy is {policy}, so Redis will evict records as soon as it is given a maxmemory."
        yield Finding("eviction", Level.WARNING, text, fix)
    elif most and used > most * 0.9:
        text = f"Redis is using {format_size(used)} of its {format_size(most)} maxmemory. Once full, no job starts."
        yield Finding("eviction", Level.WARNING, text, "Raise maxmemory, or shorten JOBGUARD_RECORD_TTL.")
    else:
        yield Finding("eviction", Level.OK, "Redis evicts nothing.")


def settling(store: Store) -> Iterator[Finding]:
    store.find_lost()  # a loss that nobody has noticed yet is an ending too
    census = overview.census(store)
    # One that has only just fallen due gets the time that a live settler would need.
    deadline = time.monotonic() + _OVERDUE
    while 0 < max(census.longest_unsettled.values(), default=0) < _OVERDUE and time.monotonic() < deadline:
        time.sleep(0.2)
        census = overview.census(store)
    overdue = [scope for scope, waited in census.longest_unsettled.items() if waited >= _OVERDUE]
    for queue, what, fix in (
        ("celery", "the task", "Start a worker of that app, or keep `jobguard watch -A APP` running."),
        ("rq", "the RQ queue", "Keep `jobguard watch` running, or use `rq worker -w jobguard.rq.GuardedWorker`."),
    ):
        if scopes := [scope for scope in overdue if scope.startswith(f"{queue}:")]:
            count = sum(census.unsettled[scope] for scope in scopes)
            oldest = format_duration(max(census.longest_unsettled[scope] for scope in scopes))
            text = (
                f"Nobody is settling {count} ending{'s' * (count > 1)} of {what} "
                f"{listed([scope.partition(':')[2] for scope in scopes])}, the oldest for {oldest}. "
                "The queue's own record, retries and on_end all wait for that."
            )
            if realms := aliases.waiting_realms(store, scopes):
                text += f" Only a worker of their own app and broker may settle them: {listed(realms)}."
                fix += " If the app or its broker now has another name, add `--adopt` with the name above."
            yield Finding("settling", Level.PROBLEM, text, fix)
    if census.unresponsive:
        text = f"Jobs whose worker has fallen silent: {census.unresponsive}."
        yield Finding("settling", Level.WARNING, text, "Find them with `jobguard ls -s live`, and check their hosts.")
    elif not overdue:
        yield Finding("settling", Level.OK, "No ending is waiting to be settled.")
