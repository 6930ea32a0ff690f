"""Cancelling every live job that matches a filter, or is in a Celery group. It runs in the caller's thread.

Each job gets the cancel that `cancel(job_id)` would give it, so one that is starting, or is about to be retried, is
caught in the same way. The cancels go in batches of small commands.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace
from enum import Enum, auto

from jobguard._engine import lookup
from jobguard._job import calls
from jobguard._model.errors import ConfigError
from jobguard._model.states import State
from jobguard._store import listing
from jobguard._store.listing import Selection
from jobguard._store.requests import Cancel, Cancelling, Job
from jobguard._store.store import Store, new_token
from jobguard._store.stored import Stored

log = logging.getLogger("jobguard")

_BATCH = 200
_MOST_PASSES = 5  # a cap, since a sender that keeps adding matches would keep a bulk cancel going


class Known(Enum):
    """Who knows of a job, and so has to hear of its cancel."""

    TO_STORE = auto()
    TO_QUEUE = auto()
    BY_NAME = auto()
    """Its sender can't tell whether the task is guarded, and has noted only the send. That stands for its id."""


def matches(store: Store, selection: Selection) -> dict[str, Known]:
    """The live jobs by their ids. Those that are nearest to running come first.

    The store is read last, since that is where a job turns up as it leaves its queue.
    """
    unrecorded: dict[str, Known] = {}
    if selection.among([State.QUEUED]) and selection.host is None:
        if blind := lookup.why_blind(store):
            log.warning("%s", blind)
        for queue in lookup.holders(None):
            unrecorded.update(dict.fromkeys(queue.unrecorded(store, selection), Known.TO_QUEUE))
        if selection.tag and selection.queue is None and selection.name is None:
            unrecorded.update(dict.fromkeys(listing.sent_by_name(store, selection.tag), Known.BY_NAME))
    live = listing.live(store, selection)
    return {one.id: Known.TO_QUEUE if one.scope.startswith("rq:") else Known.TO_STORE for one in live} | unrecorded


def check_states(selection: Selection) -> None:
    if ended := [state for state in selection.states if state.terminal]:
        raise ConfigError(f"A job that is {ended[0]} has ended. The states to cancel are queued, running and stopping.")


def is_joined_by_starting(selection: Selection) -> bool:
    """Whether any job comes to match just by starting, perhaps in the very place of one that has been stopped."""
    return selection.host is not None or not selection.among([State.QUEUED])


def cancel_all(store: Store, selection: Selection, request: Cancel, *, only: Container[str] | None = None) -> int:
    """With `only`, a job that matches is spared unless it has one of those ids."""
    if only is None and is_joined_by_starting(selection):
        only = matches(store, selection)

    def find() -> dict[str, Known]:
        return {one: known for one, known in matches(store, selection).items() if only is None or one in only}

    batch, is_whole_tag, count = new_token(), selection == Selection([], tag=selection.tag), 0
    request = replace(request, batch=batch, tag=selection.tag if is_whole_tag else None)
    for jobs in _in_batches(find):
        if by_name := [sent for sent, known in jobs.items() if known is Known.BY_NAME]:
            count += store.cancel_by_name(by_name, selection.tag or "", request)
            jobs = {job_id: known for job_id, known in jobs.items() if known is not Known.BY_NAME}
        for one in _cancel(store, jobs, request):
            to_be = one.as_decided().state  # perhaps only its hooks are still running
            is_too_late = to_be.terminal and to_be != State.KILLED_BY_USER
            count += one.was_cancelled_in(batch) if one.state.terminal else one.cancel_requested and not is_too_late
    return count


def cancel_group(store: Store, group_id: str, request: Cancel) -> list[Stored]:
    request = replace(request, batch=new_token(), group_id=group_id)
    store.keep_group_cancel(group_id, request)
    batches = _in_batches(lambda: dict.fromkeys(store.members_of(group_id), Known.TO_STORE))
    return [stored for jobs in batches for stored in _cancel(store, jobs, request)]


def _in_batches(find: Callable[[], Mapping[str, Known]]) -> Iterator[dict[str, Known]]:
    """A later pass finds what the jobs of an earlier one have sent before they were told, and any that was moving."""
    seen, own = set[str](), dict[str, Known]()
    for number in range(_MOST_PASSES):
        found = [one for one in find().items() if one[0] not in seen]
        if number and not found:
            break
        seen.update(job_id for job_id, _ in found)
        if caller := calls.current_attempt():
            own.update(one for one in found if one[0] == caller.job_id)
            found = [one for one in found if one[0] not in own]
        yield from (dict(found[start : start + _BATCH]) for start in range(0, len(found), _BATCH))
    if own:  # the caller's own job comes last, since its stop interrupts this call
        yield own


def _cancel(store: Store, jobs: Mapping[str, Known], request: Cancel) -> list[Stored]:
    cancelled: dict[str, Stored] = {}
    if in_queue := [job_id for job_id, known in jobs.items() if known is Known.TO_QUEUE]:
        for queue in lookup.holders(None):
            cancelled.update(queue.cancel_together(store, in_queue, request))
    others = [Cancelling(Job(job_id)) for job_id in jobs if job_id not in cancelled]
    return [*cancelled.values(), *store.cancel_together(others, request)]
