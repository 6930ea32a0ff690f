"""`jobguard doctor`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

import click
from rich.text import Text

from jobguard._cli.apps import is_installed
from jobguard._cli.common import Exit, json_option, print_json, redis_option, rq_url_option
from jobguard._cli.doctor import devices, host, hosts, storage, timeouts, workers
from jobguard._cli.doctor.deployment import Deployment, load
from jobguard._cli.doctor.findings import Finding, Level
from jobguard._cli.terminal import Terminal
from jobguard._engine import lookup
from jobguard._engine.functions import configure
from jobguard._model import options
from jobguard._model.errors import ConfigError, StoreUnavailable
from jobguard._model.records import plain
from jobguard._model.text import one_line
from jobguard._store.store import Store, store_for

_STYLES = {Level.OK: "green", Level.NOTE: "cyan", Level.WARNING: "yellow", Level.PROBLEM: "bold red"}


@click.command()
@click.option("--app", "-A", "app_name", metavar="APP", help="The Celery app.")
@click.option("--import", "modules", metavar="MODULE", multiple=True, help="A module of RQ jobs. Repeatable.")
@click.option("--concurrency", "-c", metavar="N", type=click.IntRange(1), help="Jobs at once in this container.")
@click.option("--pool", "-P", metavar="POOL", help="As given to `celery worker`.")
@click.option("--worker-class", "-w", metavar="CLASS", help="As given to `rq worker`.")
@rq_url_option
@click.option("--no-init", is_flag=True, help="Don't run Celery's worker_process_init, which may load a model.")
@click.option("--strict", is_flag=True, help="Exit with 1 for a warning too.")
@json_option
@redis_option
def doctor(
    app_name: str | None,
    modules: tuple[str, ...],
    concurrency: int | None,
    pool: str | None,
    worker_class: str | None,
    rq_url: str | None,
    no_init: bool,
    strict: bool,
    as_json: bool,
    redis_url: str | None,
) -> Exit:
    """Check a deployment, and say how to fix what is wrong.

    Run it where the worker runs: in its container, as its user, with its environment and its flags.
    The exit code is 1 if there is a problem.

    \b
    Example:
      jobguard doctor -A myproject --concurrency 4
      jobguard doctor --import myproject.jobs -w jobguard.rq.GuardedWorker
    """
    if (worker_class or rq_url) and not is_installed("rq"):
        raise ConfigError("-w and --rq-url are for RQ, which is not installed. Install jobguard's `rq` extra.")
    configure(redis_url)
    with contextlib.redirect_stdout(sys.stderr):  # what the user's imports print would spoil the JSON
        deployment = load(app_name, modules, pool, concurrency)
        guarded_workers = timeouts.is_guarded_worker(worker_class)
    # First, since the check of the GPUs forks, and that stops OpenMP's threads.
    findings = list(workers.before_fork(deployment))
    if deployment.app:
        from jobguard._cli.doctor import process_init  # only now, since it imports Celery

        findings += process_init.check(deployment, may_run=not no_init)
    findings = [*_check_store(deployment, rq_url, guarded_workers), *_check_host(deployment), *findings]

    failing = (Level.PROBLEM, Level.WARNING) if strict else (Level.PROBLEM,)
    healthy = not any(finding.level in failing for finding in findings)
    if as_json:
        print_json({"ok": healthy, "findings": plain(findings)})
    else:
        _show(findings, Terminal())
    return Exit.OK if healthy else Exit.PROBLEM


def _store_of(deployment: Deployment) -> Store:
    if deployment.app is None:
        return store_for(lookup.find_redis())
    from jobguard._queues.celery.lookup import store_of

    return store_of(deployment.app)


def _check_store(deployment: Deployment, rq_url: str | None, guarded_workers: bool) -> Iterator[Finding]:
    try:
        store = _store_of(deployment)
        lacks = storage.lacks_of(store)
    except ConfigError as error:
        yield Finding("redis", Level.PROBLEM, "There is no Redis for the records.", str(error))
        return
    if lacks and lacks[0].fatal:  # the other checks would only fail of the same cause, and give the wrong fix
        yield from storage.fit(store, lacks)
        return
    yield (reached := storage.reachable(store))
    try:
        if lacks is not None:
            yield from storage.fit(store, lacks)
        yield from storage.persistence(store)
        yield from storage.eviction(store)
        yield from storage.settling(store)
        yield from hosts.check(store, deployment)
        if is_installed("rq"):
            client = store_for(rq_url).redis if rq_url else store.redis
            yield from timeouts.rq_timeouts(deployment, client, guarded_workers=guarded_workers)
    except StoreUnavailable as error:
        if reached.level == Level.OK:
            yield Finding("redis", Level.PROBLEM, f"{error} Its checks were cut short.", "Run them again.")


def _check_host(deployment: Deployment) -> Iterator[Finding]:
    for name, chosen in deployment.options.items():
        if text := options.contradiction(chosen.soft_max_memory, chosen.max_memory):
            fix = "Lower soft_max_memory, or set it in the same place as max_memory."
            yield Finding("options", Level.WARNING, f"For {name}, {text}", fix)
    of_the_host = (host.enforcement, host.memory, host.shared_memory, host.gpus, devices.check)
    for check in (timeouts.celery_timeouts, *of_the_host, workers.pool):
        yield from check(deployment)


def _show(findings: list[Finding], terminal: Terminal) -> None:
    lines = []
    for finding in findings:
        lead = Text.assemble((f"{finding.level.value:<8}", _STYLES[finding.level]), f"{finding.check:<12}")
        lines += terminal.wrapped(lead, one_line(finding.text, 1000))
        if finding.fix:
            lines += terminal.wrapped(Text(" " * lead.cell_len + "Fix: ", "bold"), one_line(finding.fix, 1000))
    counts = {level: sum(finding.level == level for finding in findings) for level in (Level.PROBLEM, Level.WARNING)}
    summary = ", ".join(f"{count} {level.value}{'s' * (count != 1)}" for level, count in counts.items())
    terminal.show([*lines, Text(), Text(f"{summary}.", "bold")])
