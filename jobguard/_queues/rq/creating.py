"""What happens as an RQ job is made, in the process that enqueues it: its options are checked, and it is tagged."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from rq import get_current_job
from rq.job import Job
from rq.utils import import_attribute

from jobguard._engine import tagging
from jobguard._model.errors import ConfigError
from jobguard._model.options import Layer, checked_tags, parse_overrides
from jobguard._model.tags import Tags
from jobguard._queues.rq import connections, enqueued, meta, work


def _checking_at_enqueue(create: Callable[..., Job]) -> Callable[..., Job]:
    @functools.wraps(create)
    def checked(job_class: type[Job], func: Any, *args: Any, **kwargs: Any) -> Job:
        job = create(job_class, func, *args, **kwargs)
        connections.remember(job.connection)
        own: Tags = ()
        if isinstance(job.meta, dict) and meta.OVERRIDES in job.meta:
            overrides = dict(parse_overrides(meta.overrides(job)))
            job.meta, own = {**job.meta, meta.OVERRIDES: overrides}, overrides.pop("tags", ())
        _tag(job, own)
        if inspect.isfunction(func) and hasattr(func, work.MARK):
            _refuse_if_unguarded(func, job.func_name or "")
        enqueued.attach(job, _declared_by(func))
        return job

    return checked


def _tag(job: Job, own: Tags) -> None:
    sender = get_current_job()  # which may be a plain one, under a stock worker
    tags = checked_tags((*own, *meta.tags_of(job), *tagging.inherited(), *(meta.tags_of(sender) if sender else ())))
    if tags and isinstance(job.meta, dict):
        job.meta = {**job.meta, meta.TAGS: list(tags)}
    enqueued.attach_tags(job, tags)


def _declared_by(func: object) -> Layer:
    """What this process knows of the job's `@guard`. A name is not imported to find out."""
    if isinstance(func, str):
        return work.guarded_by_name.get(func, {})
    return getattr(func if inspect.isroutine(func) else type(func).__call__, work.MARK, {})


def _refuse_if_unguarded(function: Callable[..., Any], name: str) -> None:
    """RQ enqueues a name, and after `g = guard(f)` that is the name of the bare `f`."""
    try:
        found = import_attribute(name)
    except (ValueError, AttributeError):  # the worker reports that
        return
    if found is inspect.unwrap(function):
        raise ConfigError(
            f"RQ would enqueue this job as {name}, which is the function without its guard. "
            "Write @guard above its definition, or assign the guarded function to the same name."
        )


def install() -> None:
    """Wrap RQ's `Job`. Importing `jobguard.rq` does this, once."""
    Job.create = classmethod(_checking_at_enqueue(Job.create.__func__))  # type: ignore[attr-defined,method-assign,assignment]
    Job.to_dict = enqueued.with_field(Job.to_dict)  # type: ignore[method-assign]
