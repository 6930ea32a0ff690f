"""Reading jobs as they truly stand: the store's record, brought up to date with lost workers and with the job's queue.

A `Client` has one, which the front ends also use for the reads that are not public. It runs in the caller's thread.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from jobguard._engine import limiting, log_reading, lookup, paging
from jobguard._engine.arguments import (
    Duration,
    checked_id,
    checked_limit,
)
from jobguard._engine.survey import Survey
from jobguard._job import calls
from jobguard._model.errors import JobNotFound, StoreUnavailable
from jobguard._model.log_fields import mention
from jobguard._model.options import checked, one_of
from jobguard._model.records import JobRecord
from jobguard._model.states import State
from jobguard._model.units import parse_duration
from jobguard._model.usage import GROUPINGS, Usage
from jobguard._present.circumstances import Circumstances
from jobguard._store import fleet, ranking, usage
from jobguard._store.listing import Place, Selection
from jobguard._store.outages import StoreRefused
from jobguard._store.store import CONFIRMING, Store
from jobguard._store.stored import Stored

log = logging.getLogger("jobguard")


class Reader:
    def __init__(self, store: Store) -> None:
        self._store = store

    def get(self, job_id: str) -> JobRecord:
        """See `Client.get`."""
        job_id = checked_id(job_id)
        deadline = time.monotonic() + CONFIRMING
        stored = self._read(job_id)
        while stored and (stored.ends_shortly or (stored.confirming and time.monotonic() < deadline)):
            time.sleep(0.2 if stored.confirming else 0.005)
            stored = self._read(job_id)
        record = self._record(job_id, stored)
        if record is None:
            raise JobNotFound(f"No job with the id {job_id!r} is known at {self._store.address}.")
        return Survey(self._store).explained(record, stored)

    def look(self, job_id: str) -> tuple[Stored | None, JobRecord | None]:
        stored = self._read(job_id)
        return stored, self._record(job_id, stored)

    def _read(self, job_id: str) -> Stored | None:
        try:
            stored = self._store.read(job_id)
        except StoreRefused as error:  # a Redis that is full or read-only can still be read
            log.debug("Reading job %s without looking whether its worker is lost: %s", mention(job_id), error)
            stored = self._store.read(job_id, review=False)
        return stored.as_decided() if stored and stored.decided and calls.is_inside(job_id) else stored

    def _record(self, job_id: str, stored: Stored | None) -> JobRecord | None:
        """While no worker holds the job its queue may know better: it may have dropped it, or have it anew."""
        if stored is None or not stored.is_held:
            for queue in lookup.holders(stored):
                try:
                    if record := queue.get(self._store, job_id, stored):
                        return record
                except StoreRefused as error:
                    log.debug(
                        "Job %s is shown as stored, since its record can't be corrected: %s", mention(job_id), error
                    )
        return stored.record if stored else None

    def page(self, selection: Selection, limit: int, after: Place | None) -> list[JobRecord]:
        limit = checked_limit(limit)
        self._store.find_lost()
        return paging.page(self._store, selection, limit, after, self._record)

    def ranked(self, selection: Selection, name: str, limit: int, *, highest: bool = False) -> list[JobRecord]:
        """Of all that match, those that last reported the lowest value of `name`. The newest with none follow."""
        limit, survey = checked_limit(limit), Survey(self._store)
        self._store.find_lost()
        best = ranking.best(self._store, selection, name, limit, highest=highest)
        found = {stored.id: survey.explained(stored.record, stored) for stored in best}
        for record in self.page(selection, limit, None) if len(found) < limit else ():
            found.setdefault(record.id, record)
        return list(found.values())[:limit]

    def passages(
        self,
        job_id: str,
        number: int | None,
        *,
        follow: bool = False,
        stream: str | None = None,
        on_outage: Callable[[StoreUnavailable], object] = lambda error: None,
    ) -> Iterator[log_reading.Passage]:
        record = self.get(job_id)
        log_reading.check_attempt(record, number)
        first = number or (record.attempts[-1].number if record.attempts else 1)
        stored = self._read(record.id)
        # RQ may have the id anew, and the store then still has the run before, which is not the one that was asked for.
        is_earlier = stored and stored.state.terminal and not (self._record(record.id, stored) or record).state.terminal
        earlier = stored.run if stored and is_earlier else None

        def look() -> tuple[Stored | None, JobRecord | None]:
            now, its_record = self.look(record.id)
            return None if now and now.run == earlier else now, its_record

        if follow:
            return log_reading.follow(self._store, look, first, number or math.inf, stream, on_outage)
        return log_reading.read(self._store, stored, first, stream) if stored and not earlier else iter(())

    def usage(self, since: Duration, by: str) -> Usage:
        """Where the time went within `since`, by `name`, `tag` or `host`."""
        seconds, by = checked("since", since, parse_duration, '"7d"'), checked("by", by, one_of(*GROUPINGS), '"name"')
        self._store.find_lost()
        return usage.read(self._store, seconds, by)

    def circumstances(self, record: JobRecord) -> Circumstances:
        """What the front ends need to know beside the record, to give advice that would work. It only reads."""
        from jobguard._notify.briefing import circumstances_of  # only now, so that it costs workers nothing

        stored = self._store.read(record.id, review=False)
        if stored is None or stored.state.terminal != record.state.terminal:  # only RQ knows this run of the id
            return Circumstances(can_resume=record.state == State.KILLED_BY_USER)
        known = circumstances_of(self._store, stored)
        if stored.scope.startswith("rq:") and not any(lookup.holders(stored)):  # RQ is not installed here
            return replace(known, can_resume=False)
        if stored.state == State.RUNNING and known.can_limit:
            attempt = stored.record.attempts[-1]
            ledger = fleet.ledger_of(self._store, attempt.host or "", stored.now)
            return replace(known, most_memory=limiting.room_in_ram(stored, attempt, ledger))
        return known
