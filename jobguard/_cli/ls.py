"""`jobguard ls`."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import click
from rich.live import Live
from rich.text import Text

from jobguard._cli import filters, table
from jobguard._cli.common import client_for, json_option, note_full_redis, print_json, redis_option, rq_url_option
from jobguard._cli.terminal import Terminal
from jobguard._model.errors import StoreUnavailable
from jobguard._model.options import checked
from jobguard._model.records import JobRecord
from jobguard._model.states import State
from jobguard._model.text import one_line
from jobguard._model.units import parse_duration
from jobguard._present import explain
from jobguard._present.complaints import complain

_REFRESH = 1.0
_NO_JOBS = "No jobs match."

Fetch = Callable[[], list[JobRecord]]


@click.command()
@filters.options(f"One of {', '.join(State)}; or live, for the first three.")
@click.option("--since", metavar="DURATION", help="Only jobs created or ended within this long, such as 2h.")
@click.option("--show", metavar="VALUE", multiple=True, help="A column for a value of progress(). Repeat it for more.")
@click.option("--sort", metavar="VALUE", help="Show that value, and list the jobs with the lowest of all that match.")
@click.option("--desc", "descending", is_flag=True, help="With --sort, the highest first.")
@click.option("--limit", "-n", metavar="N", type=click.IntRange(1, 10_000), default=50, help="At most. Default: 50.")
@click.option("--watch", "-w", is_flag=True, help="Keep the list up to date, until Ctrl-C.")
@json_option
@rq_url_option
@redis_option
def ls(
    since: str | None,
    show: tuple[str, ...],
    sort: str | None,
    descending: bool,
    limit: int,
    watch: bool,
    as_json: bool,
    rq_url: str | None,
    redis_url: str | None,
    **given: Any,
) -> None:
    """List jobs, newest first.

    MEMORY is what a running job holds now, or an ended job's peak, with its share of max_memory.
    AGE counts from a live job's creation, and from an ended one's end.

    \b
    Example:
      jobguard ls --state oom,crashed --since 1d
      jobguard ls --state live --watch
      jobguard ls --tag sweep-7 --sort loss --show accuracy -n 10
    """
    if descending and sort is None:
        raise click.UsageError("--desc needs --sort.")
    seconds = None if since is None else checked("--since", since, parse_duration, "2h")
    selection = replace(filters.selection(**given), since=seconds)
    client, values = client_for(redis_url, rq_url), list(dict.fromkeys(show if sort is None else (sort, *show)))

    def fetch() -> list[JobRecord]:
        if sort is None:
            return client._reader.page(selection, limit, None)
        return client._reader.ranked(selection, sort, limit, highest=descending)

    records, terminal = fetch(), Terminal()
    filters.note_blindness(client, selection)
    if any(record.unresponsive for record in records):
        note_full_redis(client._store)
    if watch and terminal.is_terminal and not terminal.is_dumb_terminal and not as_json:
        _watch_live(_readings(records, fetch), terminal, values)
    elif watch:
        _watch_changes(_readings(records, fetch), terminal, values, as_json=as_json)
    elif as_json:
        print_json([record.to_dict() for record in records])
    elif records:
        terminal.show(table.rows(records, terminal, values))
        _note_unreported(records, values)
        if len(records) == limit and terminal.is_terminal:
            which = f"newest {limit}" if sort is None else f"first {limit} by {one_line(sort, 40)}"
            click.echo(f"These are the {which}. Use --limit for more.", err=True)
    else:
        click.echo(_NO_JOBS, err=True)


def _note_unreported(records: list[JobRecord], names: Sequence[str]) -> None:
    """A name may be mistyped, which a column of dashes would not make plain."""
    known = sorted({name for record in records if record.progress for name in record.progress.info})
    for name in names:
        if records and all(explain.reported_text(record, name) is None for record in records):
            others = f" They have: {explain.some_of(known)}." if known else ""
            complain(f"None of these jobs has {name!r} in its latest progress report.{others}")


def _readings(records: list[JobRecord], fetch: Fetch) -> Iterator[tuple[list[JobRecord], str | None]]:
    """The list for ever, with the error while Redis is away and the list is stale."""
    outage = None
    while True:
        yield records, outage
        time.sleep(_REFRESH)
        try:
            records, outage = fetch(), None
        except StoreUnavailable as error:
            outage = f"{one_line(error)} Trying again."


def _watch_live(
    readings: Iterator[tuple[list[JobRecord], str | None]], terminal: Terminal, values: Sequence[str]
) -> None:
    with Live(console=terminal, auto_refresh=False) as live:
        for records, outage in readings:
            room = max(1, terminal.height - 4)
            lines = table.rows(records[:room], terminal, values) if records else [Text(_NO_JOBS)]
            count = min(len(records), room)
            while count > 1 and len(lines) > room + 1:  # what jobs wait for takes lines too
                count -= 1
                lines = table.rows(records[:count], terminal, values)
            more = f"{len(records) - count} more don't fit. " if len(records) > count else ""
            footer = Text(outage, "red") if outage else Text(f"{more}Ctrl-C quits.", "dim")
            live.update(Text("\n").join([*lines, terminal.cut(footer)]), refresh=True)


def _watch_changes(
    readings: Iterator[tuple[list[JobRecord], str | None]], terminal: Terminal, values: Sequence[str], *, as_json: bool
) -> None:
    """Where nothing can be redrawn, the list is printed again when a state, a step or a wait has changed."""
    shown, was_away = None, False
    for records, outage in readings:
        if outage and not was_away:
            complain(outage)
        was_away = bool(outage)
        standing = [
            (record.id, record.state, record.unresponsive, record.progress, record.waiting) for record in records
        ]
        if standing == shown:
            continue
        shown = standing
        if as_json:
            click.echo(json.dumps([record.to_dict() for record in records]))
        else:
            terminal.show([*(table.rows(records, terminal, values) if records else [Text(_NO_JOBS)]), Text()])
