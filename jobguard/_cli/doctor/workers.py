"""Checks of the workers: their pool, and what their imports start."""

from __future__ import annotations

import time
from collections.abc import Iterator

import psutil

from jobguard._cli.doctor.deployment import Deployment
from jobguard._cli.doctor.findings import Finding, Level
from jobguard._model.errors import ConfigError
from jobguard._model.text import listed
from jobguard._process.starting import runtimes

_INTO_THE_JOB = "from import time into the job."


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
    yield from findings or [Finding("fork", Level.OK, "Importing the code starts nothing that a fork breaks.")]


def _started_at_import(deployment: Deployment) -> Iterator[Finding]:
    spawned = "so each job has to start a fresh interpreter and import everything again."
    has_openmp_threads = _openmp_has_threads()  # asked first, since the check of the imports may fork and so end them
    if runtimes.cuda_is_initialised():
        fix = f"Move CUDA calls, torch.cuda.is_available() among them, {_INTO_THE_JOB}"
        if forked := [name for name, options in deployment.options.items() if options.start_method == "fork"]:
            text = f'Importing the code initialises CUDA, so start_method="fork" fails every job of {listed(forked)}.'
            yield Finding("fork", Level.PROBLEM, text, f'{fix} Or use start_method="auto".')
        else:
            yield Finding("fork", Level.WARNING, f"Importing the code initialises CUDA, {spawned}", fix)
    elif runtimes.must_spawn("auto"):
        text = f"Importing the code starts the runtime of JAX or TensorFlow, {spawned}"
        yield Finding("fork", Level.WARNING, text, f"Move their first operation {_INTO_THE_JOB}")
    elif deployment.app and deployment.pool and (found := _left_by_imports(deployment, deployment.pool)):
        text = f"Importing the code leaves {found}, {spawned}"
        yield Finding("fork", Level.WARNING, text, f"Move its first use {_INTO_THE_JOB}")
    if has_openmp_threads:
        text = "Importing the code starts OpenMP's threads, which don't survive a fork. jobguard ends them first."
        fix = f"Move the computation, such as a model's warm-up, {_INTO_THE_JOB}"
        if deployment.app is None:
            text += f" A stock RQ worker that preloads it without jobguard forks unseen, {spawned}"
        yield Finding("fork", Level.NOTE if deployment.app else Level.WARNING, text, fix)


def _left_by_imports(deployment: Deployment, pool: str) -> str | None:
    from jobguard._queues.celery import lookup, process_init

    try:
        brokers = lookup.note_servers(deployment.app)
    except ConfigError:  # the check of Redis says so
        return None
    return process_init.left_by_imports(
        lambda _: False, brokers, is_prefork="fork" in pool, concurrency=deployment.concurrency
    )


def _openmp_has_threads() -> bool:
    """OpenMP can't be asked. But pausing it ends its threads, and that shows."""
    if not runtimes.openmp_is_loaded():
        return False
    before = {thread.id for thread in psutil.Process().threads()}
    runtimes.pause_openmp()
    time.sleep(0.05)  # a thread is still listed for a moment after it has been joined
    return bool(before - {thread.id for thread in psutil.Process().threads()})
