"""A job's tags, and those options of its `@guard` that a worker needs early, stored with the job as it is enqueued.

A worker learns the decorator's options only when the job's process has imported it, which can take minutes, and the
worker may be lost meanwhile. And it has to know what a job needs, and for how long, before it gives it a process. So
`retry_on`, the needs, `max_runtime`, `grace` and `on_shutdown` also travel as JSON, in a field of their own in RQ's
hash, and the tags in another. RQ ignores those fields, and keeps them when it saves the job again. What the imported
code declares always replaces the stored options.
"""

from __future__ import annotations

import functools
import json
import logging
from collections.abc import Callable

from rq.job import Job

from jobguard._model import tags
from jobguard._model.errors import ConfigError
from jobguard._model.log_fields import mention
from jobguard._model.options import NEEDS, Layer, parse_layer
from jobguard._model.tags import Tags
from jobguard._queues.rq import internals
from jobguard._queues.rq.internals import Keywords

log = logging.getLogger("jobguard")

FIELD = "jobguard_declared"
TAGS = "jobguard_tags"
"""For readers, who don't unpickle a job's `meta`."""
_ATTRIBUTE, _TAGS_ATTRIBUTE = "_jobguard_declared", "_jobguard_tags"


def attach(job: Job, declared: Layer) -> None:
    """In the process that enqueues, before RQ saves the job."""
    if early := _early(declared):
        setattr(job, _ATTRIBUTE, early)


def attach_tags(job: Job, its_tags: Tags) -> None:
    if its_tags:
        setattr(job, _TAGS_ATTRIBUTE, its_tags)


def read_tags(field: str | bytes | None, created_at: str) -> Tags:
    """As with the options, the field names its job."""
    try:
        made, *its_tags = json.loads(field) if field else [None]
    except (ValueError, TypeError) as error:
        log.debug("The tags of a job can't be read: %r", error)
        return ()
    return tags.merged([its_tags]) if made == created_at else ()


def _early(layer: Layer) -> Layer:
    return {name: layer[name] for name in ("retry_on", *NEEDS, "max_runtime", "grace", "on_shutdown") if name in layer}


def with_field(to_dict: Callable[..., Keywords]) -> Callable[..., Keywords]:
    """Wraps `Job.to_dict`, so that the field is written by the same command as the job."""

    @functools.wraps(to_dict)
    def extended(job: Job, *args: object, **kwargs: object) -> Keywords:
        fields = to_dict(job, *args, **kwargs)
        if layer := getattr(job, _ATTRIBUTE, None):
            fields[FIELD] = encode(job, layer)
        if its_tags := getattr(job, _TAGS_ATTRIBUTE, None):
            fields[TAGS] = json.dumps([internals.format_time(job.created_at), *its_tags])
        return fields

    return extended


def encode(job: Job, declared: Layer) -> str:
    return json.dumps({"created_at": internals.format_time(job.created_at), "options": _early(declared)})


def read(job: Job, field: bytes | None) -> Layer:
    """In the worker. A new job under an old id inherits the old one's field, which is why that names its job."""
    try:
        if field and (stored := json.loads(field))["created_at"] == internals.format_time(job.created_at):
            return parse_layer(_early(stored["options"]))
    except (ValueError, LookupError, TypeError, ConfigError) as error:
        log.debug("The options that job %s was enqueued with can't be read: %r", mention(job.id), error)
    return {}
