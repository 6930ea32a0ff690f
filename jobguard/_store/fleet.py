"""Workers and their hosts, as a whole: reporting one, draining a host, and reading them all.

A reading takes several commands and is no snapshot. It writes nothing, so it works on a replica.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from jobguard._model.placing import Ledger, Machine
from jobguard._store import ledgers
from jobguard._store.outages import reaching
from jobguard._store.requests import Job
from jobguard._store.store import PREFIX, Store
from jobguard._store.stored import Stored

UNRESPONSIVE_AFTER = 15.0  # as in lua/2_hosts.lua


@dataclass(frozen=True)
class Profile:
    """What a worker says of itself."""

    name: str
    host: str
    queues: Sequence[str]
    rooms: Sequence[str]
    machine: Machine
    version: str
    is_stopping: bool = False
    """It takes no more jobs, though its last may run for days."""


@dataclass(frozen=True)
class Member:
    profile: Profile
    ledger: Ledger
    state: str


def report(store: Store, worker_id: str, profile: Profile, *, has_reported: bool) -> Ledger:
    """With `has_reported`, a Redis that doesn't know the worker has lost data, and perhaps bookings with it."""
    blob, lost_after = (
        json.dumps(asdict(profile), ensure_ascii=False).encode(errors="replace"),
        store.settings.lost_after,
    )
    reply = store.call(
        "report_worker",
        blob,
        id=worker_id,
        host=profile.host,
        has_reported=has_reported,
        lost_after=lost_after,
        doubt=store.contact.doubt,
    )
    return ledgers.ledger_from(profile.host, json.loads(reply))


def forget(store: Store, worker_id: str) -> None:
    store.call("forget_worker", id=worker_id)


def drain(store: Store, host: str, text: str, *, at_once: bool) -> None:
    store.call("drain", host=host, text=text, at_once=at_once)


def undrain(store: Store, host: str) -> None:
    store.call("undrain", host=host)


def has_closed_hosts(store: Store) -> bool:
    with reaching(store.redis):
        return bool(store.redis.exists(f"{PREFIX}closed"))


def members(store: Store) -> list[Member]:
    """Every worker that has reported lately, by host and name."""
    client = store.redis
    with reaching(client):
        seconds, microseconds = client.execute_command("TIME")
        listed = client.execute_command("ZRANGE", f"{PREFIX}workers", 0, -1, "WITHSCORES", withscores=True)
        texts = (
            client.execute_command("MGET", *(f"{PREFIX}worker:{one.decode()}" for one, _ in listed)) if listed else []
        )
        found = [(_profile_from(json.loads(text)), at) for (_, at), text in zip(listed, texts, strict=True) if text]
        now = seconds + microseconds / 1e6
        hosts = _hosts(store, sorted({profile.host for profile, _ in found}), now)
    # A worker that was killed is listed for a while, but not beside the one that has taken its name.
    latest = {(profile.host, profile.name): at for profile, at in found}
    fleet = []
    for profile, at in sorted(found, key=lambda one: (one[0].host, one[0].name)):
        ledger, state = hosts[profile.host]
        if now - at <= UNRESPONSIVE_AFTER:
            fleet.append(Member(profile, ledger, state))
        elif at == latest[profile.host, profile.name]:
            fleet.append(Member(profile, ledger, "unresponsive"))
    return fleet


def _profile_from(data: ledgers.Json) -> Profile:
    machine = Machine(tuple(map(ledgers.gpu_from, data["machine"]["gpus"])), data["machine"]["memory"])
    where = data["name"], data["host"], data["queues"], data["rooms"]
    return Profile(*where, machine, data["version"], data.get("is_stopping", False))


def await_room(store: Store, job: Job, why: str | None) -> tuple[Stored | None, Ledger]:
    """For `jobguard run`. Its queued record ends if it stops asking."""
    host = store.settings.host
    snapshot, ledger = store.call(
        "await_room", job=job, why=why, host=host, doubt=store.contact.doubt, lost_after=store.settings.lost_after
    )
    return Stored.from_reply(snapshot) if snapshot else None, ledgers.ledger_from(host, json.loads(ledger))


def ledger_of(store: Store, host: str, now: float) -> Ledger:
    return _hosts(store, [host], now)[host][0]


def _hosts(store: Store, names: Sequence[str], now: float) -> dict[str, tuple[Ledger, str]]:
    pipeline = store.redis.pipeline(transaction=False)
    for name in names:
        pipeline.hmget(f"{PREFIX}host:{name}", "drain", "cordon", "reserved")
        pipeline.hvals(f"{PREFIX}ledger:{name}")
    answers, hosts = pipeline.execute(), {}
    for name, (drain_text, cordon, reserved), entries in zip(names, answers[::2], answers[1::2], strict=True):
        reservation = ledgers.reservation_from(json.loads(reserved)) if reserved else None
        if reservation:
            fields = store.redis.execute_command("HMGET", f"{PREFIX}run:{reservation.run}", "reserves", "state")
            reserves = json.loads(fields[0] or "{}")
            if fields[1] != b"queued" or reserves.get("host") != name or reserves["lapses"] < now:
                reservation = None
        bookings = sorted((ledgers.booking_from(json.loads(entry)) for entry in entries), key=lambda one: one.job_id)
        why = (drain_text or cordon or b"").decode(errors="replace") or None
        state = "draining" if drain_text else "cordoned" if cordon else "ready"
        hosts[name] = Ledger(name, now, bookings, reservation, why_closed=why, admits=not why), state
    return hosts


def held_jobs(store: Store) -> Mapping[tuple[str, str], list[str]]:
    """The ids of the jobs that workers hold, by host and worker's name. A stock RQ worker's name is empty."""
    jobs = defaultdict(list)
    with reaching(store.redis):
        pipeline = store.redis.pipeline(transaction=False)
        for run in store.redis.execute_command("ZRANGE", f"{PREFIX}leases", 0, -1):
            pipeline.hmget(f"{PREFIX}run:{run.decode()}", "id", "host", "worker")
        for row in pipeline.execute():
            job_id, host, worker = ((field or b"").decode(errors="replace") for field in row)
            if host:
                jobs[host, worker].append(job_id)
    return {key: sorted(job_ids) for key, job_ids in jobs.items()}


def closed_hosts(store: Store) -> Mapping[str, tuple[str, str | None]]:
    """The state of each host that is drained or cordoned, and why, whether or not it has a worker."""
    with reaching(store.redis):
        names = sorted(name.decode() for name in store.redis.execute_command("SMEMBERS", f"{PREFIX}closed"))
        hosts = _hosts(store, names, now=0)  # the time only decides whether a reservation has lapsed
    return {name: (state, ledger.why_closed) for name, (ledger, state) in hosts.items() if ledger.why_closed}


def booked_jobs(store: Store, host: str) -> list[str]:
    """The ids of the jobs whose bookings on the host still stand.

    Unlike the other readings it may write, since nobody else may be left to note that a frozen holder has died.
    """
    return sorted(job_id.decode(errors="replace") for job_id in store.call("booked_jobs", host=host))


def most_memory(store: Store, room: str) -> int | None:
    """The RAM of the largest host that serves the room. None if no worker does."""
    return max((one.profile.machine.memory for one in members(store) if room in one.profile.rooms), default=None)
