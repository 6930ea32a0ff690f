"""What follows a task in its workflow: callbacks, the rest of its chain, its chord, and errbacks.

Celery sends the callbacks and the next step, stores the result, and only then tells the chord or calls the errbacks.
Whoever does that may die or fail at any point, and a settler then carries on. So how far it has got is noted in the
record, and little is done twice.
"""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable

from celery import states
from celery.app.task import Context
from celery.exceptions import BackendError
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

_SENT, _TOLD, _TRIES = "followers_sent", "followers_told", "errback_tries"
_MOST_TRIES = 2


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
    if state == states.SUCCESS:
        task.backend.mark_as_done(request.id, meta["result"], request, store_result=False)
        note_told(store, stored.run, stored.attempts, request, state)
        return
    fail = functools.partial(task.backend.mark_as_failure, request.id, meta["result"], meta.get("traceback"), request)
    tell_failure(store, stored, task, request, fail)


def tell_failure(store: Store, stored: Stored, task: Task, request: Context, fail: Callable[..., object]) -> None:
    """For a settler. `fail` takes `call_errbacks`, and an errback may raise or crash at every try of the step."""
    tries = stored.settler_notes.get(_TRIES, 0)

    def count(number: int) -> None:
        if request.errbacks:
            through_outage(lambda: store.remark(stored.run, stored.attempts, {_TRIES: number}))

    if tries >= _MOST_TRIES:
        store.warn(stored.run, f"The task's errbacks were given up after {tries} tries. The worker's log says why.")
    count(tries + 1)
    try:
        fail(call_errbacks=tries < _MOST_TRIES)
    except Exception as error:
        is_away = isinstance(error, OperationalError | BackendError) or task.backend.exception_safe_to_retry(error)
        if is_away or is_outage(error):
            count(tries)
        raise
    note_told(store, stored.run, stored.attempts, request, states.FAILURE)
