"""Reading from the store what advice has to know about a job. It changes nothing, and loads none of the job's data.

The notifier calls it, and so does the client for `jobguard why` and the page. It is here because this is the lowest
layer that may know both the store and the wording.
"""

from __future__ import annotations

from jobguard._model.records import JobRecord, moment
from jobguard._model.states import State
from jobguard._present.circumstances import SUCCESSES, Circumstances, calls_for_successes
from jobguard._store import fleet, listing
from jobguard._store.outages import reaching
from jobguard._store.requests import Policy
from jobguard._store.room import room_of
from jobguard._store.store import PREFIX, Store
from jobguard._store.stored import Stored


def circumstances_of(store: Store, stored: Stored) -> Circumstances:
    record, policy, overrides = stored.record, stored.policy or Policy(), stored.overrides.options
    # Commands are often all named "python", so one's successes say nothing of another's needs.
    is_measured = bool(stored.scope) and calls_for_successes(record)
    # The policy has no growth left once the ceiling is reached, but the growth so far is on record.
    has_grown = any(change.kind == "grow" for change in record.changes)
    largest_host = fleet.most_memory(store, room_of(stored.realm, stored.queue)) if is_measured else None
    return Circumstances(
        is_command=bool(stored.name) and not stored.scope,
        can_resume=_can_resume(store, stored),
        # A worker that gives no figure for its host is too old to change a running job's limits.
        can_limit=stored.state == State.QUEUED or (not stored.state.terminal and stored.host_memory is not None),
        retry_on=overrides.get("retry_on", policy.retry_on) or {},
        requeues=overrides["on_shutdown"] == "requeue" if "on_shutdown" in overrides else policy.requeues,
        grows=bool(overrides.get("grow_memory_to", policy.grown or has_grown)),
        overrides=overrides,
        successes=_successes(store, stored) if is_measured else (),
        host_memory=stored.host_memory,
        gpu_share=stored.gpu_share,
        most_memory=largest_host or stored.host_memory,
        now=moment(stored.now),
    )


def _can_resume(store: Store, stored: Stored) -> bool:
    """Whether it has ended badly, and its message is still there to be sent."""
    if not (stored.state.terminal and stored.state != State.SUCCEEDED and stored.name and stored.scope):
        return False
    if stored.scope.startswith("rq:"):
        keys = [f"rq:job:{stored.id}"]
    elif stored.is_with_broker:
        return True
    else:
        keys = [f"{PREFIX}message:{stored.run}", f"{PREFIX}resumable:{stored.run}"]
    with reaching(store.redis):
        return bool(store.redis.execute_command("EXISTS", *keys))


def _successes(store: Store, stored: Stored) -> list[JobRecord]:
    found = listing.select(store, listing.Selection([State.SUCCEEDED], name=stored.name), SUCCESSES)
    return [one.record for one in found if one.scope and one.realm == stored.realm]
