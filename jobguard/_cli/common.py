"""What the commands share: the exit codes, the options, and the way that they report."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from enum import IntEnum
from typing import Any, TypeVar

import click

from jobguard._cli.apps import import_from_current_folder, is_installed
from jobguard._engine import lookup
from jobguard._engine.client import Client
from jobguard._model.errors import ConfigError, JobguardError, JobNotFound, StoreUnavailable
from jobguard._model.records import Attempt, JobRecord
from jobguard._model.units import unquote
from jobguard._present.complaints import complain
from jobguard._store import health
from jobguard._store.store import Store, store_for

F = TypeVar("F", bound=Callable[..., Any])


class Exit(IntEnum):
    OK = 0
    PROBLEM = 1
    USAGE = 2
    NOT_FOUND = 3
    NO_REDIS = 4
    STILL_RUNNING = 5
    INTERRUPTED = 130
    CLOSED_PIPE = 141


def exit_for(error: JobguardError) -> Exit:
    codes = {ConfigError: Exit.USAGE, JobNotFound: Exit.NOT_FOUND, StoreUnavailable: Exit.NO_REDIS}
    return next((code for kind, code in codes.items() if isinstance(error, kind)), Exit.PROBLEM)


def print_json(value: object) -> None:
    """It is all ASCII, so that nothing in a job's text can act on a terminal."""
    click.echo(json.dumps(value, indent=2))


def attempt_numbered(record: JobRecord, number: int) -> Attempt:
    for attempt in record.attempts:
        if attempt.number == number:
            return attempt
    kept = ", ".join(str(attempt.number) for attempt in record.attempts) or "none"
    raise ConfigError(f"Job {record.id} has no attempt {number} on record. It has: {kept}.")


def note_full_redis(store: Store) -> None:
    """For a listing with something unresponsive in it: a full Redis refuses the heartbeats of healthy workers too."""
    if text := health.why_full(store):
        complain(text)


def redis_url_from_environment() -> str | None:
    return unquote(os.environ.get("JOBGUARD_REDIS_URL", "")) or None


def _redis_url(ctx: click.Context, parameter: click.Parameter, given: str | None) -> str | None:
    # The flag may also stand before the command's name.
    before = ctx.parent and ctx.parent.params.get("redis_url")
    url = given or before or redis_url_from_environment()
    if url and "credential_provider=" in url:
        import_from_current_folder()
    return url


def redis_option(command: F) -> F:
    """Pass `redis_url`: the flag, else JOBGUARD_REDIS_URL, else None."""
    text = "The Redis that holds the records. Default: JOBGUARD_REDIS_URL."
    return click.option("--redis-url", "-u", metavar="URL", callback=_redis_url, help=text)(command)


def rq_url_option(command: F) -> F:
    text = "RQ's Redis, if that is not the one that holds the records."
    return click.option("--rq-url", metavar="URL", help=text)(command)


def client_for(redis_url: str | None, rq_url: str | None) -> Client:
    """One that also finds the jobs which wait in RQ, where that has a Redis of its own."""
    client = Client(redis_url)
    if rq_url:
        if not is_installed("rq"):
            raise ConfigError("--rq-url was given, and RQ is not installed. Install jobguard's `rq` extra.")
        from jobguard._queues.rq import connections

        lookup.configure(client._store.redis)
        connections.remember(store_for(rq_url).redis)
    return client


def by_option(command: F) -> F:
    return click.option("--by", metavar="WHO", help="Who asks, for the record. Default: your user name.")(command)


def json_option(command: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")(command)
