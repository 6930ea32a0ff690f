"""The `guard` decorator."""

from __future__ import annotations

import functools
import inspect
import logging
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

from rq import get_current_job
from rq.worker import BaseWorker

from jobguard._job import calls
from jobguard._model.errors import ConfigError
from jobguard._model.options import Layer, parse_layer
from jobguard._process.plan import ShutdownFlag
from jobguard._queues.rq import completion, creating, internals, work
from jobguard._queues.rq.attempt import StockWorkerAdapter
from jobguard._queues.rq.in_worker import InWorker

log = logging.getLogger("jobguard")

F = TypeVar("F", bound=Callable[..., Any])


@overload
def guard(function: F, /, **options: Any) -> F: ...
@overload
def guard(**options: Any) -> Callable[[F], F]: ...
def guard(function: Any = None, /, **options: Any) -> Any:
    """Run an RQ job as a supervised child process, with limits, cancel and a true ending.

        @guard(max_memory="8GiB", max_runtime="6h")
        def train(config): ...

    A direct call, and a queue with `is_async=False`, run in the caller's process as usual.
    """
    layer = parse_layer(options)
    if function is None:
        return functools.partial(_guarded, layer=layer)
    return _guarded(function, layer)


def _guarded(function: F, layer: Layer) -> F:
    if not inspect.isfunction(function):
        raise ConfigError(
            f"@guard decorates a function, and takes its options by name, but got {function!r}. "
            'A valid example is @guard(max_memory="8GiB").'
        )
    name = f"{function.__module__}.{function.__qualname__}"
    layer = work.guarded_by_name[name] = {**getattr(function, work.MARK, {}), **layer}

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        job = get_current_job()
        worker = _worker_above() if job and calls.current_page() is None else None
        if job is None or worker is None:
            return function(*args, **kwargs)
        if job.func_name != name and not _wraps(job.func, function):
            log.warning(
                "%s runs unguarded, because it was called by the job %s. Put @guard on that, or start "
                "the worker with `-w jobguard.rq.GuardedWorker`.",
                *(name, job.func_name),
            )
            return function(*args, **kwargs)
        if earlier := completion.completion_of(job):
            log.warning("%s was called again by a decorator, and does not run again. Put @guard outermost.", name)
            return earlier.hand_to_rq()
        internals.disarm_timeout(worker)  # already here, since making the adapter may wait for Redis
        adapter = StockWorkerAdapter(worker, job, ShutdownFlag(), layer)
        return InWorker(adapter, None, lambda: function(*args, **kwargs)).perform()

    setattr(guarded, work.MARK, layer)
    return cast(F, guarded)


def _wraps(outer: Any, function: Callable[..., Any]) -> bool:
    outer = outer if inspect.isroutine(outer) else type(outer).__call__
    return inspect.unwrap(getattr(outer, "__func__", outer)) is inspect.unwrap(function)


def _worker_above() -> BaseWorker | None:
    """The worker that is performing the current job. RQ offers no other way to it."""
    frame: Any = sys._getframe()
    while frame:
        if frame.f_code.co_name == "run_sync":
            return None
        if frame.f_code.co_name == "perform_job" and isinstance(frame.f_locals.get("self"), BaseWorker):
            return cast(BaseWorker, frame.f_locals["self"])
        frame = frame.f_back
    return None


creating.install()
