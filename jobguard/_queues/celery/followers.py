"""What follows a task in its workflow: callbacks, the rest of its chain, its chord, and errbacks.

Celery sends the callbacks and the next step, stores the result, and only then tells the chord or calls the errbacks.
Whoever does that may die or fail at any point, and a settler then carries on. So how far it has got is noted in the
record, and little is done twice.
"""

from __future__ import annotations

import functools
import logging
import time

from celery import states
from celery.app.task import Context
from kombu.exceptions import EncodeError, OperationalError

from jobguard._model.errors import StoreUnavailable
from jobguard._queues.celery import internals, work
from jobguard._queues.celery.internals import Keywords, Task
from jobguard._store.outages import is_outage, through_outage
from jobguard._store.store import Store
from jobguard._store.stored import Stored

log = logging.getLogger("jobguard")

UNSENDABLE = (TypeError, KeyError, EncodeError)
"""What no second try can cure: arguments that don't fit, an unknown task or queue, or a value with no encoding."""
NOT_SENT = "The job succeeded, but Celery then failed to send its callbacks, and recorded FAILURE."

_SENT, _TOLD = "followers_sent", "followers_told"


def any_in(request: Context) -> bool:
    return any(getattr(request, name) for name in work.FOLLOWERS)


def _wait_on_ending(request: Context, state: str) -> bool:
    """Whether any are dealt with after the task's own state has been stored."""
    return bool(request.chord or (state != states.SUCCESS and (request.chain or request.errbacks)))


def send(store: Store, stored: Stored, task: Task, request: Context, result: object) -> None:
    """Send the callbacks and the chain's next step, but for those that an earlier try at this step has sent."""
    sends: list[tuple[object, Keywords]] = [(callback, {}) for callback in request.callbacks or ()]
    sends += [(request.chain[-1], {"chain": request.chain[:-1]})] if request.chain else []
    lineage = {"parent_id": request.id, "root_id": request.root_id or request.id}
    done = stored.settler_notes.get(_SENT, 0)
    for count, (signature, options) in enumerate(sends[done:], done + 1):
        task.app.signature(signature).apply_async((result,), **options, **lineage)
        through_outage(functools.partial(store.remark, stored.run, stored.attempts, {_SENT: count}))


def note_told(store: Store, run: str, attempt: int, request: Context, state: str) -> None:
    """Call it once the backend has been given the task's ending, and has returned."""
    try:
        if _wait_on_ending(request, state):
            store.remark(run, attempt, {_TOLD: True})
    except StoreUnavailable as error:  # at worst they are told twice, which is no reason to hold up the hooks
        log.debug("Could not note that the followers of task %s have been told: %s", request.id, error)


def tell_rest(store: Store, stored: Stored, task: Task, request: Context, meta: Keywords) -> None:
    """The attempt has stored `meta`, and may have died before it had told the chord or called the errbacks."""
    notes, state = stored.settler_notes, meta["status"]
    # Release 1 notes neither, so with it there is no telling.
    if notes.get(_TOLD) or work.RETURNED_AT not in notes or not _wait_on_ending(request, state):
        return
    if request.chord:
        time.sleep(internals.chord_claim_left(task.backend, request.group))
    # Noted first, or an errback that always raises or crashes would be called at each try of this step.
    through_outage(lambda: store.remark(stored.run, stored.attempts, {_TOLD: True}))
    try:
        if state == states.SUCCESS:
            task.backend.mark_as_done(request.id, meta["result"], request, store_result=False)
        else:
            task.backend.mark_as_failure(request.id, meta["result"], meta.get("traceback"), request=request)
    except Exception as error:
        if is_outage(error) or isinstance(error, OperationalError):
            through_outage(lambda: store.remark(stored.run, stored.attempts, {_TOLD: False}))
        raise
