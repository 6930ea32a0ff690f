"""Steering Celery's tracer, so that what it stores is the disposition. It runs wherever the tracer does."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass

from celery import states
from celery.app.task import Context
from celery.backends.redis import RedisBackend
from celery.exceptions import Ignore, Reject, Retry

from jobguard._engine.closing import Closing
from jobguard._model.dispositions import Tell
from jobguard._model.errors import StoreUnavailable
from jobguard._model.states import State
from jobguard._process.ending.outcome import Result, as_exception
from jobguard._queues.celery import chords, followers, publishing, settling
from jobguard._queues.celery.internals import Backend, Task
from jobguard._store.outages import gist, is_outage
from jobguard._store.store import try_a_write

_FINAL = {"mark_as_done": states.SUCCESS, "mark_as_failure": states.FAILURE}


@dataclass(frozen=True)
class _Open:
    closing: Closing
    after: Callable[[str | None], None] | None


# Celery copies a request's attributes into nested calls, and a spawned job pickles them, so these are kept here, by
# the id of the request.
_open: dict[int, _Open] = {}


def hand_to_celery(
    task: Task, closing: Closing, result: Result, *, after: Callable[[str | None], None] | None = None
) -> object:
    """Return or raise in the place of the task's function. `after` is called with the tracer's last state."""
    then, grant = closing.disposition, closing.grant
    _open[id(task.request)] = _Open(closing, after)
    publishing.send_as_following(grant.follows)
    if then.tell == Tell.STOPPED:
        settling.revoke(task, task.request, then.ending, has_run=True)
        raise Ignore(str(then.ending))
    if then.tell == Tell.AS_IS and result.error is None:
        return result.value
    error = as_exception(result.error) if then.own and result.error is not None else then.ending.error()
    if then.tell in (Tell.SCHEDULED, Tell.FAILED_FOR_NOW):
        raise Retry(exc=error, when=then.delay and round(then.delay, 1))
    if isinstance(error, Ignore | Reject):  # the tracer stores nothing for these
        closing.note_written()
    raise error


def is_worth_logging(record: logging.LogRecord) -> bool:
    """Not Celery's line that a cancelled task was "ignored". We raise that only to keep REVOKED from being replaced."""
    data = getattr(record, "data", None)
    if not _open or not isinstance(data, dict) or data.get("description") != "ignored":
        return True
    closings = [found.closing for found in list(_open.values())]
    return not any(one.grant.job_id == data.get("id") and one.disposition.tell == Tell.STOPPED for one in closings)


def after_tracer(task: Task, state: str | None = None, **_: object) -> None:
    """A receiver of `task_postrun`."""
    if not _open or not (found := _open.pop(id(task.request), None)):
        return
    closing = found.closing
    publishing.send_as_following(None)
    if state == states.SUCCESS and not closing.written and isinstance(sys.exc_info()[1], followers.UNSENDABLE):
        # The tracer sends this signal as the error passes, and stores FAILURE next. A settler would fare no better.
        closing.note_written()
        state = states.FAILURE
    if closing.written and state == states.FAILURE and closing.disposition.ending.state == State.SUCCEEDED:
        closing.warn(followers.NOT_SENT)
    if found.after:
        found.after(state)


def backend_for(task: Task, backend: Backend) -> Backend:
    found = _open.get(id(task.request)) if _open else None
    return _LeasedBackend(backend, found.closing, task.request) if found else backend


class _LeasedBackend:
    """The result backend, as the tracer sees it after an attempt: its writes outlast an outage, but not the lease."""

    def __init__(self, backend: Backend, closing: Closing, request: Context) -> None:
        self._backend, self._closing, self._request = backend, closing, request

    def _probe(self) -> None:
        """It has to be a write, since a server that is full or read-only still answers."""
        if isinstance(self._backend, RedisBackend):
            try_a_write(self._backend.client)
        else:
            probe_id = f"jobguard-probe-{self._closing.grant.run}"
            self._backend.store_result(probe_id, None, states.PENDING)
            self._backend.forget(probe_id)

    def __getattr__(self, name: str) -> object:
        attribute = getattr(self._backend, name)
        return functools.partial(self._mark, name) if name.startswith("mark_as_") else attribute

    def _mark(self, name: str, /, *args: object, **kwargs: object) -> None:
        closing, backend, request = self._closing, self._backend, self._request
        state = str(kwargs.get("state", _FINAL[name])) if name in _FINAL else None
        # A hook may call these too, in its own way. Celery gives the task's id first, and then its result.
        is_celerys = len(args) > 1 and args[0] == request.id

        def once() -> None:
            try:
                with contextlib.ExitStack() as around:
                    around.enter_context(followers.logging_errback_errors(request))
                    if state and is_celerys:
                        around.enter_context(chords.seeing_through(backend, request, state, args[1]))
                    getattr(backend, name)(*args, **kwargs)
            except Exception as error:
                cause = error.__cause__ or error.__context__  # which may be the job's own, that is being stored
                if backend.exception_safe_to_retry(error) or (cause and is_outage(cause) and cause not in args):
                    raise StoreUnavailable(f"Celery's result backend failed: {gist(error)}") from error
                raise

        if closing.write(once, probe=self._probe):
            closing.note_written()
            if state:
                followers.note_told(closing.store, closing.grant.run, closing.grant.number, request, state)
