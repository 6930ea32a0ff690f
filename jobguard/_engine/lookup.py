"""How the client reaches a queue's adapter without importing the queue, and finds the app's Redis.

It runs in the reader's thread. It loads only an adapter's `lookup` module, which must import nothing that patches the
queue: reading a record is no reason to change how a process enqueues.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Protocol, cast

from jobguard._model.records import JobRecord
from jobguard._model.units import unquote
from jobguard._store import listing
from jobguard._store.outages import StoreRefused

if TYPE_CHECKING:
    import redis

    from jobguard._store.listing import Selection
    from jobguard._store.requests import Cancel
    from jobguard._store.store import Step, Store
    from jobguard._store.stored import Stored

# Each queue has a package of its name in `_queues`, whose `lookup` module finds its Redis. One that can be
# searched for a waiting job, as RQ can, implements the rest of `Lookup` too, and is named in `holders`.
_QUEUES = ("celery", "rq")
_DEFAULT_URL = "redis://localhost:6379/0"


@dataclass(frozen=True)
class Resumable:
    """An ended job that its queue still has."""

    delivery_key: str
    send: Callable[[Step], None]


class Lookup(Protocol):
    """What a queue knows that the store may not. A method answers None to leave the matter to the store."""

    def configured_redis(self) -> str | redis.Redis | None:
        """The Redis that the application has named for jobguard."""

    def own_redis(self) -> str | redis.Redis | None:
        """The Redis that the application uses anyway."""

    def every_redis(self) -> list[str | redis.Redis]:
        """Those of all the applications in this process."""

    def completed(self, source: str | redis.Redis) -> str | redis.Redis:
        """Celery's alone: the source, with what a sentinel:// URL leaves to the application's settings."""

    def is_out_of_reach(self, store: Store) -> bool: ...

    def get(self, store: Store, job_id: str, stored: Stored | None) -> JobRecord | None: ...

    def cancel(self, store: Store, job_id: str, stored: Stored | None, cancel: Cancel) -> Stored | None: ...

    def adopt(self, store: Store, job_id: str, stored: Stored | None) -> None:
        """Give a record to a job that only the queue knows, so that it can be changed."""

    def resumable(self, store: Store, stored: Stored) -> Resumable | None: ...

    def waiting(self, store: Store, selection: Selection, limit: int, before: float) -> list[JobRecord]:
        """The newest jobs that wait in the queue and that the store hasn't heard of."""

    def waiting_again(self, store: Store, selection: Selection, records: list[Stored]) -> set[str]:
        """The ids of those that have ended, and that `waiting` gives since they have been enqueued again."""

    def unrecorded(self, store: Store, selection: Selection) -> list[str]:
        """The ids of all the waiting jobs that have no record, including those that a worker has just taken."""

    def cancel_together(self, store: Store, job_ids: list[str], cancel: Cancel) -> dict[str, Stored]: ...


@cache
def _installed(queue: str) -> bool:
    return importlib.util.find_spec(queue) is not None


def _load(queue: str) -> Lookup:
    return cast(Lookup, importlib.import_module(f"jobguard._queues.{queue}.lookup"))


def holders(stored: Stored | None) -> Iterator[Lookup]:
    """The queues that may hold a job which the store shows as `stored`, or as missing."""
    # Celery's broker can't be searched, so its adapter tells the store of each job as it is sent.
    if (stored is None or stored.scope.partition(":")[0] in ("rq", "")) and _installed("rq"):
        yield _load("rq")


def why_blind(store: Store) -> str | None:
    """Why jobs that wait in their queue can't be seen from this process, if there may be any."""
    try:
        if _installed("rq"):
            remedy = "RQ's Redis: name it with --rq-url, or make an rq.Queue on it"
            is_blind = _load("rq").is_out_of_reach(store)
        else:
            remedy, is_blind = 'RQ: pip install "jobguard[rq]"', listing.has_rq_queues(store)
    except StoreRefused:  # its user may read only jobguard's keys, and so has no use for RQ
        return None
    return f"RQ jobs that no worker has taken yet can't be seen from here without {remedy}." if is_blind else None


_configured: str | redis.Redis | None = None


def configure(source: str | redis.Redis | None) -> None:
    global _configured
    _configured = source


def explicit_redis() -> str | redis.Redis | None:
    """The Redis that was named through `configure` or the environment."""
    if _configured is not None:
        return _configured
    return unquote(os.environ.get("JOBGUARD_REDIS_URL", "")) or None


def find_redis() -> str | redis.Redis:
    """The Redis for a caller that gave none, in the documented order."""
    if (explicit := explicit_redis()) is not None:
        return _load("celery").completed(explicit) if sys.modules.get("celery") else explicit
    in_use = [_load(queue) for queue in _QUEUES if sys.modules.get(queue)]
    for lookup in in_use:
        if (configured := lookup.configured_redis()) is not None:
            return configured
    for lookup in reversed(in_use):  # RQ's first, since a Celery app has a broker even if nobody has set one
        if (own := lookup.own_redis()) is not None:
            return own
    return _DEFAULT_URL


def other_redis() -> list[str | redis.Redis]:
    """Each that an application in this process uses, unless the caller has named one."""
    in_use = [_load(queue) for queue in _QUEUES if sys.modules.get(queue) and explicit_redis() is None]
    return [source for lookup in in_use for source in lookup.every_redis()]
