"""One page of `list_jobs`: the store's records and the jobs that only their queue knows, in one order."""

from __future__ import annotations

import math
from collections.abc import Callable

from jobguard._engine import lookup
from jobguard._engine.survey import Survey
from jobguard._model.errors import ConfigError
from jobguard._model.records import JobRecord
from jobguard._model.states import State
from jobguard._store import listing
from jobguard._store.listing import Place, Selection
from jobguard._store.store import Store
from jobguard._store.stored import Stored

_PLACE = "_place"  # not a field, so that it is in no comparison and no `to_dict()`


def page(
    store: Store,
    selection: Selection,
    limit: int,
    after: Place | None,
    reconciled: Callable[[str, Stored], JobRecord | None],
) -> list[JobRecord]:
    """`reconciled` gives a record once its queue has been asked, which may have dropped the job."""
    survey, found = Survey(store), dict[str, tuple[Place, JobRecord]]()
    start = after = after or Place(math.inf, "", listing.clock(store))
    # The queue is read first, since a job leaves it for the store.
    queues = list(lookup.holders(None)) if selection.among([State.QUEUED]) and selection.host is None else []
    for queue in queues:
        for record in queue.waiting(store, selection, limit, start.at):
            found[record.id] = _place_by_times(record, start.as_of), survey.explained(record, None)
    unrecorded, wanted = set(found), limit
    while wanted:
        batch = listing.select(store, selection, wanted, after)
        wanted, is_last = wanted - len(batch), len(batch) < wanted
        # A job that its queue has again is listed where it waits, which may be on another page.
        again = unrecorded.union(*(queue.waiting_again(store, selection, batch) for queue in queues))
        for stored in batch:
            record, after = stored.record, listing.place_of(stored, start.as_of)
            if stored.state in (State.QUEUED, State.STOPPING):
                record = reconciled(stored.id, stored) or record
            if not selection.among([record.state]) or (stored.state.terminal and stored.id in again):
                wanted += 1
            else:
                found[record.id] = after, survey.explained(record, stored)
        if is_last:
            break
    newest = sorted(found.values(), key=lambda one: one[0], reverse=True)[:limit]
    for place, record in newest:
        vars(record)[_PLACE] = place
    return [record for _, record in newest]


def place_of(store: Store, record: object) -> Place:
    if not isinstance(record, JobRecord):
        raise ConfigError(f"after is the last record of the page before, not a {type(record).__name__}.")
    return vars(record).get(_PLACE) or _place_by_times(record, listing.clock(store))


def _place_by_times(record: JobRecord, as_of: float) -> Place:
    moment = record.ended_at or record.created_at
    return Place(round(moment.timestamp(), 6) if moment else 0, "", as_of)
