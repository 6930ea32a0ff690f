"""Checks of the queues' own time limits, which may come before a job's max_runtime."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator
from typing import Any

from redis import Redis

from jobguard._cli.doctor.deployment import Deployment
from jobguard._cli.doctor.findings import Finding, Level
from jobguard._model.errors import ConfigError
from jobguard._model.text import listed
from jobguard._model.units import format_duration
from jobguard._store.outages import reaching

_SAMPLE = 200  # jobs at the head of each RQ queue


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


def rq_timeouts(deployment: Deployment, client: Redis, *, guarded_workers: bool) -> Iterator[Finding]:
    """RQ stamps the timeout on each job as it is enqueued, so the waiting and running jobs are the evidence."""
    from rq import Queue

    with reaching(client):
        queues = Queue.all(connection=client)
        stamped = {job for queue in queues for job in _stamped_timeouts(queue)}
    if not queues:
        if deployment.has_code and deployment.app is None:
            text = "This Redis has no RQ queue, so the timeouts of RQ's jobs could not be checked."
            yield Finding("timeouts", Level.NOTE, text, "If RQ uses another Redis, name it with --rq-url.")
        return
    cut_short, by_default, unmatched = [], [], []
    for name, timeout in sorted(stamped):
        runtime = deployment.jobs.get(name, deployment.defaults).max_runtime
        is_default = timeout == Queue.DEFAULT_TIMEOUT
        if timeout < 0 or (is_default and guarded_workers) or (runtime and runtime <= timeout):
            continue
        if runtime:
            cut_short.append(f"{name} ({format_duration(timeout)}, max_runtime {format_duration(runtime)})")
        elif is_default:
            by_default.append(name)
        elif name not in deployment.jobs:
            unmatched.append(f"{name} ({format_duration(timeout)})")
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
    if unmatched:
        text = (
            f"These jobs have an RQ timeout, and their max_runtime is not known here: {listed(unmatched)}. They are "
            "matched by their description to the guarded functions that --import loads."
        )
        yield Finding("timeouts", Level.NOTE, text, "See that it is longer than their max_runtime, or make it -1.")
    if not stamped:
        text = "No RQ job is waiting or running, so their timeouts could not be checked."
        yield Finding("timeouts", Level.NOTE, text, fix)
    elif not (cut_short or by_default or unmatched):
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
