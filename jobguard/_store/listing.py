"""Reading many records at once, such as a page of a listing. It runs in the reader's thread."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from jobguard._store import indexes
from jobguard._store.indexes import RUN, Entry, Search
from jobguard._store.indexes import Selection as Selection
from jobguard._store.outages import reaching
from jobguard._store.store import PREFIX, Store
from jobguard._store.stored import Stored

_PAGE = 300
_FEWEST_READ = 10

# Records expire roughly in order, so where one has gone, the older ones of its group mostly have too.
_DROP_EXPIRED = """
for _, run in ipairs(redis.call('ZRANGE', KEYS[1], 0, ARGV[2])) do
  if redis.call('EXISTS', ARGV[1] .. run) == 0 then redis.call('ZREM', KEYS[1], run) end
end
"""


class Place(NamedTuple):
    """Where a record stands in a listing. The pages after it keep the order that the first page had."""

    at: float
    run: str
    """Empty for a job that only its queue knows."""
    as_of: float
    """When the first page was read. A job that has ended since is still placed by its creation."""


def clock(store: Store) -> float:
    with reaching(store.redis):
        seconds, microseconds = store.redis.execute_command("TIME")
    return round(float(seconds + microseconds / 1e6), 6)


def place_of(stored: Stored, as_of: float) -> Place:
    ended = stored.ended_at
    return Place(ended if ended is not None and ended <= as_of else stored.created_at, stored.run, as_of)


def select(store: Store, selection: Selection, limit: int, after: Place | None = None) -> list[Stored]:
    """The newest `limit` records that match, or those that follow `after`."""
    now = clock(store)
    upto, _, as_of = after = after or Place(math.inf, "", now)
    oldest = 0 if selection.since is None else as_of - selection.since
    wanted, read = limit + math.isfinite(upto), dict[str, Stored | None]()
    with reaching(store.redis):
        while True:
            entries = Search(store, selection, wanted, oldest=oldest, upto=upto, as_of=as_of).run()
            following, found = (entry for entry in entries if entry[:2] < after[:2]), list[Stored]()
            # Records are slow to read, so few are read beyond those that fill the page.
            while len(found) < limit and (some := list(islice(following, max(limit - len(found), _FEWEST_READ)))):
                unread = [entry for entry in some if entry.run not in read]
                runs = [entry.run for entry in unread]
                read.update(zip(runs, records(store, runs, now), strict=True))
                _forget(store, [entry for entry in unread if read[entry.run] is None])
                found += (stored for entry in some if (stored := read[entry.run]) and _admits(selection, stored))
            if len(found) >= limit or len(entries) < wanted:
                return found[:limit]
            wanted *= 2  # some have expired or moved on, or share their time with the end of the page before


def live(store: Store, selection: Selection) -> list[indexes.Found]:
    """Every live run that matches, oldest first."""
    with reaching(store.redis):
        return indexes.live(store, selection)


def sent_by_name(store: Store, tag: str) -> list[str]:
    """The sends of the tag's tasks that have no record yet, each by its `Job.sent`."""
    with reaching(store.redis):
        return [sent.decode() for sent, _ in store.redis.zscan_iter(f"{PREFIX}by-name:{tag}", count=_PAGE)]


def has_rq_queues(store: Store) -> bool:
    with reaching(store.redis):
        return bool(store.redis.exists("rq:queues"))


def _admits(selection: Selection, stored: Stored) -> bool:
    return selection.admits(stored.state, stored.queue or "", stored.name or "", stored.tags, stored.host)


def records(store: Store, runs: Sequence[str], now: float) -> list[Stored | None]:
    """None for one that has expired."""
    with reaching(store.redis):
        pipeline = store.redis.pipeline(transaction=False)
        for run in runs:
            pipeline.hgetall(RUN + run)
        hashes = zip(runs, pipeline.execute(), strict=True)
    return [
        Stored(run, {name.decode(): value.decode(errors="replace") for name, value in fields.items()}, now)
        if fields
        else None
        for run, fields in hashes
    ]


def _forget(store: Store, expired: list[Entry]) -> None:
    """Take runs out of their groups. A replica refuses, and they stay until a reader of the master meets them."""
    pipeline = store.redis.pipeline(transaction=False)
    for entry in expired:
        pipeline.zrem(entry.key, entry.run)
    for key in {entry.key for entry in expired}:
        pipeline.execute_command("EVAL", _DROP_EXPIRED, 1, key, RUN, _PAGE)
    pipeline.execute(raise_on_error=False)
