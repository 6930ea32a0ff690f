"""What happens as a guarded task is sent: it is stamped, and noted as `queued`."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from celery import signals
from celery.utils.time import maybe_iso8601, maybe_make_aware

from jobguard._model.errors import JobguardError
from jobguard._store.requests import Follows, Job
from jobguard._store.store import Store, new_token
from jobguard.celery import _envelope, _lookup

log = logging.getLogger("jobguard")

_REST = 5.0  # after a failure, so that an outage doesn't cost every publish a timeout
_EXPIRY_MARGIN = 2.0

apps_by_task: dict[str, Any] = {}
"""The application of each guarded task that this process knows, by the task's name."""
_failed_at: dict[str, float] = {}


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


def seconds_until(moment: Any) -> float:
    """For the times in a message, which are ISO 8601."""
    return float((maybe_make_aware(maybe_iso8601(moment)) - datetime.now(timezone.utc)).total_seconds())


def _fields(headers: dict[str, Any], body: Any) -> dict[str, Any]:
    return headers if "id" in headers else body


def _stamp(sender: str, headers: dict[str, Any], body: Any, **_: Any) -> None:
    if sender not in apps_by_task and _envelope.KEY not in headers:
        return
    # Celery copies a request's headers into its retry.
    for name in (*_envelope.NOT_PASSED_ON, _envelope.KEY, _envelope.FOLLOWS):
        headers.pop(name, None)
    if sender in apps_by_task:
        headers[_envelope.KEY] = new_token()
        if running and running.job_id == _fields(headers, body)["id"]:
            headers[_envelope.FOLLOWS] = f"{running.attempt.run}:{running.attempt.number}"


def _note(sender: str, headers: dict[str, Any], body: Any, routing_key: str | None = None, **_: Any) -> None:
    if sender not in apps_by_task:
        return
    if running and _envelope.FOLLOWS in headers:
        is_retry = (_fields(headers, body).get("retries") or 0) > running.retries
        running.continued = "retry" if is_retry else "replacement"
        return
    if time.monotonic() - _failed_at.get(sender, -_REST) < _REST:
        return
    fields = _fields(headers, body)
    expires_in = seconds_until(fields["expires"]) + _EXPIRY_MARGIN if fields.get("expires") else None
    try:
        job = Job(str(fields["id"]), sender, routing_key, _envelope.scope_of(sender))
        _lookup.store_of(apps_by_task[sender]).enqueued(job, headers[_envelope.KEY], expires_in=expires_in)
    except JobguardError as error:
        _failed_at[sender] = time.monotonic()
        log.warning("Task %s was sent, but has no record until a worker takes it. %s", fields["id"], error)


def connect() -> None:
    signals.before_task_publish.connect(_stamp, weak=False, dispatch_uid="jobguard")
    signals.after_task_publish.connect(_note, weak=False, dispatch_uid="jobguard")
