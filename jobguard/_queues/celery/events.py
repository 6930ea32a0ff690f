"""The task events that monitors such as Flower go by, for the endings of which Celery's worker sends none."""

from __future__ import annotations

import logging
import mmap

from jobguard._model.states import State
from jobguard._queues.celery import internals
from jobguard._queues.celery.internals import Consumer, Task
from jobguard._store.stored import StepKind, Stored

log = logging.getLogger("jobguard")

_are_enabled = mmap.mmap(-1, 1)  # shared with every process that is forked from the worker


def follow(consumer: Consumer) -> None:
    """In the worker's main process, now and then. Flower turns the events on by remote control."""
    _are_enabled[0] = internals.sends_task_events(consumer)


def are_on(task: Task) -> bool:
    return bool((_are_enabled[0] or task.app.conf.worker_send_task_events) and task.send_events)


def send(task: Task, hostname: str | None, task_id: str, kind: str, **fields: object) -> None:
    if are_on(task):
        try:
            with task.app.events.default_dispatcher(hostname) as dispatcher:
                dispatcher.send(kind, uuid=task_id, **fields)
        except Exception as error:  # events are for monitors, and Celery drops them too when the broker is away
            log.debug("Could not send the event %s of task %s: %r", kind, task_id, error)


def send_for_orphan(task: Task, hostname: str, stored: Stored) -> None:
    """The job has outlived its pool's process. A revocation, or what a settler has to write, brings its own event."""
    if not (stored.attempts and stored.state.terminal) or stored.next_step is StepKind.WRITE:
        return
    if stored.state == State.SUCCEEDED:
        send(task, hostname, stored.id, "task-succeeded", result=None, runtime=None)
    elif stored.state != State.KILLED_BY_USER:
        send(task, hostname, stored.id, "task-failed", exception=repr(stored.ending.error()), traceback=None)
