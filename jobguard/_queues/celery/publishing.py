"""What happens as a guarded task is sent: it is stamped, and noted as `queued`."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from celery import current_task, signals
from celery.app.task import Context

from jobguard._engine import tagging
from jobguard._model import tags
from jobguard._model.errors import JobguardError
from jobguard._model.log_fields import mention
from jobguard._model.tags import Tags
from jobguard._queues.celery import envelope, lookup, realms, routes
from jobguard._queues.celery.internals import App
from jobguard._store.requests import Follows, Job
from jobguard._store.store import Store, new_token

log = logging.getLogger("jobguard")

_REST = 5.0  # after a failure, so that an outage doesn't cost every publish a timeout
_EXPIRY_MARGIN = 2.0

SUPERVISES = "_jobguard_supervises"
"""The attribute that marks the `__call__` of a guarded task."""

apps_by_task: dict[str, Any] = {}
"""The application of each guarded task that this process knows, by the task's name."""
_failed_at: dict[tuple[App, str], float] = {}
"""By the task's application, which decides the store, and its name."""
_executions: weakref.WeakKeyDictionary[Context, str] = weakref.WeakKeyDictionary()


@dataclass
class RunningHere:
    """The attempt that this process is. What it sends under its own id is its next attempt."""

    job_id: str
    store: Store
    attempt: Follows
    retries: int
    continued: str | None = None
    last_state: str | None = None


running: RunningHere | None = None
_after = threading.local()


def send_as_following(attempt: Follows | None, its_tags: Tags = ()) -> None:
    """What this thread sends from now on follows from that attempt's ending, as a chain's next step does.

    A settler sends it again if the worker dies meanwhile. Both copies get one key, so that only one runs.
    """
    _after.attempt, _after.tags = attempt, its_tags


def _tag(headers: dict[str, Any]) -> None:
    """A plain task gets them too, and passes them on to the step that follows it."""
    sending = current_task and (current_task.request.headers or vars(current_task.request))
    inherited = tagging.inherited(), getattr(_after, "tags", ()), sending and envelope.tags_in(sending)
    if all_tags := tags.merged([own := envelope.tags_in(headers), *inherited]):
        headers[envelope.TAGS] = list(all_tags)
    # Tags that are not valid stay, for the worker to fail the job on.
    if isinstance(overrides := headers.get(envelope.OVERRIDES), dict) and (own or not overrides.get("tags")):
        headers[envelope.OVERRIDES] = {name: value for name, value in overrides.items() if name != "tags"}


def _stamp(sender: str, headers: dict[str, Any], body: Any, **_: Any) -> None:
    _tag(headers)
    headers.pop(envelope.SENT, None)
    if (
        envelope.TAGS in headers
        and sender not in apps_by_task
        and (app := realms.sending_app())
        and sender not in app.tasks
    ):
        headers[envelope.SENT] = new_token()
    if sender not in apps_by_task and envelope.KEY not in headers:
        return
    # Celery copies a request's headers into its retry.
    for name in (*envelope.NOT_PASSED_ON, envelope.KEY, envelope.FOLLOWS, realms.HEADER):
        headers.pop(name, None)
    if sender in apps_by_task:
        job_id, after = envelope.fields_of(headers, body)["id"], getattr(_after, "attempt", None)
        headers[envelope.KEY] = envelope.key_from(f"{after.run}:{after.number}:{job_id}") if after else new_token()
        if broker := realms.being_sent_to(sender):
            headers[realms.HEADER] = broker
        if running and running.job_id == job_id:
            headers[envelope.FOLLOWS] = f"{running.attempt.run}:{running.attempt.number}"


def _note(
    sender: str, headers: dict[str, Any], body: Any, exchange: object = None, routing_key: str | None = None, **_: Any
) -> None:
    if envelope.SENT in headers:
        _note_by_name(sender, headers, body)
    if sender not in apps_by_task or lookup.runs_unguarded(apps_by_task[sender]):
        return
    fields = envelope.fields_of(headers, body)
    if running and envelope.FOLLOWS in headers:
        is_retry = (fields.get("retries") or 0) > running.retries
        running.continued = "retry" if is_retry else "replacement"
        _note_expiry(running, headers[envelope.KEY], fields)
        return
    app, broker = apps_by_task[sender], headers.get(realms.HEADER)
    if broker and broker not in (*realms.written_to(app), *realms.read_from(app)):
        return  # that deployment may keep its records elsewhere, and one here would say `queued` for ever
    if _is_resting(app, sender):
        return
    expires_in = _expires_in(fields)
    try:
        queue = routes.queue_for(app, exchange, routing_key)
        job = envelope.job_of(app, sender, fields, queue, headers)
        job, after = replace(job, group_id=job.group_id or _group_of_chain(body)), getattr(_after, "attempt", None)
        key, parent = headers[envelope.KEY], after.run if after else _execution()
        lookup.store_of(app).enqueued(job, key, expires_in=expires_in, sender=after and after.run, parent=parent)
    except JobguardError as error:
        _failed_at[app, sender] = time.monotonic()
        log.warning("Task %s was sent, but has no record until a worker takes it. %s", mention(fields["id"]), error)


def _is_resting(app: App, name: str) -> bool:
    return time.monotonic() - _failed_at.get((app, name), -_REST) < _REST


def _execution() -> str | None:
    """Names this run of the task that is sending, whose id may be used again."""
    return _executions.setdefault(current_task.request, new_token()) if current_task else None


def _expires_in(fields: Mapping[str, Any]) -> float | None:
    expires = fields.get("expires")
    return envelope.unix_time(expires) - time.time() + _EXPIRY_MARGIN if expires else None


def _note_expiry(here: RunningHere, key: str, fields: Mapping[str, Any]) -> None:
    """Celery gives a retry the `expires` of the first message, and RabbitMQ drops an expired one without a word."""
    try:
        if (seconds := _expires_in(fields)) is not None:
            here.store.retry_expires(here.attempt, key, seconds)
    except JobguardError as error:
        log.warning("The record of task %s won't show it if its retry expires. %s", mention(here.job_id), error)


def _group_of_chain(body: Any) -> str | None:
    """Of a chain that is a member of a group, only the last step names the group. The rest are listed last first."""
    rest = body[2].get("chain") if isinstance(body, tuple | list) else None
    group_id = rest and rest[0].get("options", {}).get("group_id")
    return str(group_id) if group_id else None


def _note_by_name(name: str, headers: dict[str, Any], body: Any) -> None:
    app, job_id = realms.sending_app(), envelope.fields_of(headers, body)["id"]
    if app is None or _is_resting(app, name):
        return
    try:
        lookup.store_of(app).sent_by_name(Job(str(job_id), tags=headers[envelope.TAGS], sent=headers[envelope.SENT]))
    except JobguardError as error:
        _failed_at[app, name] = time.monotonic()
        log.warning("Task %s was sent, but its tags find it only once a worker takes it. %s", mention(job_id), error)


def connect() -> None:
    signals.before_task_publish.connect(_stamp, weak=False, dispatch_uid="jobguard")
    signals.after_task_publish.connect(_note, weak=False, dispatch_uid="jobguard")
