"""What a reader makes of the fleet: its workers' records, and why a job waits. It reads the fleet once at most."""

from __future__ import annotations

from dataclasses import replace

from jobguard._model.caching import cached_property
from jobguard._model.placing import WHOLE
from jobguard._model.records import GpuRecord, Holder, JobRecord, WorkerRecord
from jobguard._model.states import State
from jobguard._present import waiting
from jobguard._store import fleet, health, ledgers
from jobguard._store.room import room_of
from jobguard._store.store import Store
from jobguard._store.stored import Stored


class Survey:
    def __init__(self, store: Store) -> None:
        self._store = store

    @cached_property
    def _members(self) -> list[fleet.Member]:
        return fleet.members(self._store)

    @cached_property
    def _has_closed_hosts(self) -> bool:
        return fleet.has_closed_hosts(self._store)

    @cached_property
    def _is_redis_full(self) -> bool:
        return bool(health.why_full(self._store))

    def workers(self) -> list[WorkerRecord]:
        jobs = fleet.held_jobs(self._store)
        return [_record_of(one, jobs.get((one.profile.host, one.profile.name), [])) for one in self._members]

    def explained(self, record: JobRecord, stored: Stored | None) -> JobRecord:
        """With its `waiting`. `stored` is None for a job that only its queue knows."""
        if record.state != State.QUEUED or (stored and stored.is_held):
            return record
        stored = stored if stored and stored.state == State.QUEUED else None
        if stored and not stored.scope:  # `jobguard run` says it itself, since no worker knows its devices
            return replace(record, waiting=stored.waiting)
        parking = stored and stored.parking
        if stored and parking and parking.place > stored.now:
            return record
        needs = ledgers.want_from(parking.want if parking else None).needs
        if not needs and not self._has_closed_hosts:
            return record
        room = parking.room if parking else room_of(stored.realm if stored else None, record.queue)
        candidates = [
            waiting.Candidate(one.profile.machine, one.ledger)
            for one in self._members
            if room in one.profile.rooms and one.state != "unresponsive" and not one.profile.is_stopping
        ]
        if needs and not candidates and self._is_redis_full:
            return replace(record, waiting=waiting.while_redis_is_full(needs))
        return replace(record, waiting=waiting.explain(stored.run if stored else "", needs, candidates))


def _record_of(member: fleet.Member, jobs: list[str]) -> WorkerRecord:
    profile, bookings = member.profile, member.ledger.bookings
    gpus = []
    for gpu in profile.machine.gpus:
        holders = (Holder(one.job_id, one.spot.share / WHOLE, one.kept) for one in bookings if one.spot.share_of(gpu))
        gpus.append(GpuRecord(gpu.number, gpu.uuid, gpu.memory, gpu.used, tuple(holders)))
    return WorkerRecord(
        name=profile.name,
        host=profile.host,
        queues=tuple(profile.queues),
        state=member.state,
        jobs=tuple(jobs),
        gpus=tuple(gpus),
        memory=profile.machine.memory,
        version=profile.version,
        memory_reserved=sum(one.spot.memory for one in bookings),
        reason=member.ledger.why_closed,
    )
