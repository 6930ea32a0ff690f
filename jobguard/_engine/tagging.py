"""Which tags the jobs that are sent from here get. Each adapter asks as its queue sends one."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar

from jobguard._job import calls
from jobguard._model.options import checked_tags
from jobguard._model.tags import Tags

_in_block: ContextVar[Tags] = ContextVar("jobguard_tags", default=())


def inherited() -> Tags:
    """Those of the `tagged` blocks around the caller, and those of the job that it is part of."""
    return tuple(dict.fromkeys((*calls.tags(), *_in_block.get())))


@contextlib.contextmanager
def tagged(*tags: str) -> Iterator[None]:
    """Give these tags to every job that this thread or asyncio task sends inside the block, on either queue.

    Jobs that those jobs send, and later steps of their canvas, carry the tags too. Blocks may be nested.
    """
    own = checked_tags(tags)
    checked_tags((*inherited(), *own))
    for queue in ("celery", "rq"):  # a program that sends jobs by name has had no reason to import the adapter
        if sys.modules.get(queue):
            importlib.import_module(f"jobguard.{queue}")
    with carrying(own):
        yield


@contextlib.contextmanager
def carrying(tags: Tags) -> Iterator[None]:
    """The same for an adapter, with tags that have been checked."""
    before = _in_block.set((*_in_block.get(), *tags))
    try:
        yield
    finally:
        _in_block.reset(before)
