"""Checks of the workers: their pool, what their imports start, and their queue's own time limits."""

from __future__ import annotations

import pkgutil
import time
from collections.abc import Iterator
from typing import Any

import psutil

from jobguard._cli.doctor.deployment import Deployment
from jobguard._cli.doctor.findings import Finding, Level, listed
from jobguard._model.errors import ConfigError
from jobguard._model.units import format_duration
from jobguard._process import forking
from jobguard._store.connection import reaching
from jobguard._store.store import Store

_INTO_THE_JOB = "from import time into the job."
_SAMPLE = 200  # jobs at the head of each RQ queue


def pool(deployment: Deployment) -> Iterator[Finding]:
    name = deployment.pool
    if name is None:
        return
    if deployment.app and not deployment.jobs:
        yield Finding("tasks", Level.PROBLEM, "The app has no guarded task.", "Declare one with base=GuardedTask.")
    if "gevent" in name or "eventlet" in name:
        text = f"Guarded tasks can't run on the {name} pool, so the worker will refuse to start."
        fix = "Give them a queue of their own, and start its worker with `--pool prefork`."
        yield Finding("pool", Level.PROBLEM, text, fix)
    elif "solo" in name:
        text = "On the solo pool the worker answers no ping while a job runs, so a health check may replace it."
        yield Finding("pool", Level.WARNING, text, "Use `--pool threads --concurrency 1`, or prefork.")
    else:
        yield Finding("pool", Level.OK, f"The {name} pool, with {deployment.concurrency} at once.")


def before_fork(deployment: Deployment) -> Iterator[Finding]:
    if not deployment.has_code:
        text = "No job code was loaded, so its limits and what it starts at import were not checked."
        yield Finding("fork", Level.NOTE, text, "Add `-A APP` for Celery, or `--import MODULE` for RQ.")
        return
    findings = list(_started_at_import(deployment))
    yield from findings or [Finding("fork", Level.OK, "Importing the code starts neither CUDA nor OpenMP.")]


def _started_at_import(deployment: Deployment) -> Iterator[Finding]:
    spawned = "so each job has to start a fresh interpreter and import everything again."
    if forking.cuda_is_initialised():
        fix = f"Move CUDA calls, torch.cuda.is_available() among them, {_INTO_THE_JOB}"
        if forked := [name for name, options in deployment.options.items() if options.start_method == "fork"]:
            text = f'Importing the code initialises CUDA, so start_method="fork" fails every job of {listed(forked)}.'
            yield Finding("fork", Level.PROBLEM, text, f'{fix} Or use start_method="auto".')
        else:
            yield Finding("fork", Level.WARNING, f"Importing the code initialises CUDA, {spawned}", fix)
    elif forking.must_spawn("auto"):
        text = f"Importing the code starts the runtime of JAX or TensorFlow, {spawned}"
        yield Finding("fork", Level.WARNING, text, f"Move their first operation {_INTO_THE_JOB}")
    if _openmp_has_threads():
        text = "Importing the code starts OpenMP's threads, which don't survive a fork. jobguard ends them first."
        fix = f"Move the computation, such as a model's warm-up, {_INTO_THE_JOB}"
        if deployment.app is None:
            text += f" A stock RQ worker that preloads it without jobguard forks unseen, {spawned}"
        yield Finding("fork", Level.NOTE if deployment.app else Level.WARNING, text, fix)


def _openmp_has_threads() -> bool:
    """OpenMP can't be asked. But pausing it ends its threads, and that shows."""
    if not forking.openmp_is_loaded():
        return False
    before = {thread.id for thread in psutil.Process().threads()}
    forking._pause_openmp()
    time.sleep(0.05)  # a thread is still listed for a moment after it has been joined
    return bool(before - {thread.id for thread in psutil.Process().threads()})


def celery_timeouts(deployment: Deployment) -> Iterator[Finding]:
    app, findings = deployment.app, []
    if app is None:
        return
    for name, options in deployment.jobs.items():
        for kind in ("soft_time_limit", "time_limit"):
            shared = app.conf.get(f"task_{kind}")
            limit = name in app.tasks and (getattr(app.tasks[name], kind) or shared)
            if not limit:
                continue
            setting = f"task_{kind}" if limit == shared else kind
            stops = f"Celery's {setting} of {format_duration(limit)} stops {name}"
            if options.max_runtime and limit < options.max_runtime + options.grace:
                runtime, grace = format_duration(options.max_runtime), format_duration(options.grace)
                text = f"{stops} before its max_runtime of {runtime} and its grace of {grace} are over."
                fix = f"Set {kind}={options.max_runtime + options.grace + 60:.0f} on the task, or drop {setting}."
                level = Level.PROBLEM if limit < options.max_runtime else Level.WARNING
                findings.append(Finding("timeouts", level, text, fix))
            elif not options.max_runtime and limit == shared:
                fix = f"If the task may take longer, set max_runtime and a longer {kind} on it."
                findings.append(Finding("timeouts", Level.WARNING, f"{stops}, as it does every task.", fix))
    yield from findings or [Finding("timeouts", Level.OK, "No time limit of Celery's comes before a max_runtime.")]


def is_guarded_worker(path: str | None) -> bool:
    if path is None:
        return False
    from jobguard.rq import GuardedWorkerMixin

    try:
        return issubclass(pkgutil.resolve_name(path), GuardedWorkerMixin)
    except Exception:
        raise ConfigError(f"{path!r} is not a worker class. A valid example is jobguard.rq.GuardedWorker.") from None


def rq_timeouts(deployment: Deployment, store: Store, *, guarded_workers: bool) -> Iterator[Finding]:
    """RQ stamps the timeout on each job as it is enqueued, so the waiting and running jobs are the evidence."""
    from rq import Queue

    with reaching(store.redis):
        queues = Queue.all(connection=store.redis)
        stamped = {job for queue in queues for job in _stamped_timeouts(queue)}
    if not queues:
        return
    cut_short, by_default = [], []
    for name, timeout in sorted(stamped):
        runtime = deployment.jobs.get(name, deployment.defaults).max_runtime
        is_default = timeout == Queue.DEFAULT_TIMEOUT
        if timeout < 0 or (is_default and guarded_workers) or (runtime and runtime <= timeout):
            continue
        if runtime:
            cut_short.append(f"{name} ({format_duration(timeout)}, max_runtime {format_duration(runtime)})")
        elif is_default:
            by_default.append(name)
    fix = "Enqueue with job_timeout=-1, or use Queue(default_timeout=-1)."
    if not guarded_workers:
        fix += " GuardedWorker ignores RQ's default: if your workers are of that class, say so here with -w."
    if cut_short:
        text = f"RQ's timeout stops these jobs before their max_runtime: {listed(cut_short)}."
        yield Finding("timeouts", Level.PROBLEM, text, fix)
    if by_default:
        limit = format_duration(Queue.DEFAULT_TIMEOUT)
        text = f"Jobs of {listed(by_default)} have RQ's default timeout, so a stock worker stops them after {limit}."
        yield Finding("timeouts", Level.WARNING, text, fix)
    if not stamped:
        text = "No RQ job is waiting or running, so their timeouts could not be checked."
        yield Finding("timeouts", Level.NOTE, text, fix)
    elif not cut_short and not by_default:
        yield Finding("timeouts", Level.OK, "No RQ job that waits or runs has a timeout before its max_runtime.")


def _stamped_timeouts(queue: Any) -> set[tuple[str, float]]:
    """Read from the plain fields, so that nothing is unpickled."""
    from rq.job import Job

    pipeline = queue.connection.pipeline(transaction=False)
    pipeline.lrange(queue.key, 0, _SAMPLE)
    for registry in (queue.started_job_registry, queue.scheduled_job_registry):
        pipeline.zrange(registry.key, 0, _SAMPLE)
    waiting, started, scheduled = pipeline.execute()
    # The started registry holds "job:execution".
    for job_id in (*waiting, *scheduled, *(member.rpartition(b":")[0] or member for member in started)):
        pipeline.hmget(Job.redis_job_namespace_prefix.encode() + job_id, "description", "timeout")
    return {
        (call.decode(errors="replace").partition("(")[0], float(timeout or queue.DEFAULT_TIMEOUT))
        for call, timeout in pipeline.execute()
        if call
    }
