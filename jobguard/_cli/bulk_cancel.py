"""`jobguard cancel` with filters: show what they match, ask, cancel, and wait."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import click

from jobguard._cli import filters
from jobguard._cli.common import Exit, print_json
from jobguard._engine import bulk_cancel
from jobguard._engine.arguments import cancel_request
from jobguard._engine.client import Client
from jobguard._model.records import JobRecord
from jobguard._model.states import LIVE, State
from jobguard._present import explain
from jobguard._present.complaints import complain
from jobguard._store import listing
from jobguard._store.listing import Selection

_SHOWN = 10


@dataclass(frozen=True)
class Order:
    selection: Selection
    reason: str | None
    by: str | None
    grace: float | None
    asks: bool
    waits: bool
    patience: float | None


def carry_out(order: Order, client: Client, *, as_json: bool) -> Exit:
    selection, request = order.selection, cancel_request(order.reason, order.by, order.grace)
    bulk_cancel.check_states(selection)
    if blind := filters.note_blindness(client, selection):  # each search would log it again
        logging.getLogger("jobguard").addFilter(lambda entry: entry.getMessage() != blind)
    shown = bulk_cancel.matches(client._store, selection)
    matched = len(shown)
    _show(client, selection, matched)
    if matched and order.asks and sys.stdin and sys.stdin.isatty():
        question = "Cancel it?" if matched == 1 else f"Cancel these {matched:,} jobs?"
        if not click.confirm(question, err=True):
            complain("Nothing was cancelled.")
            return Exit.PROBLEM
    only = shown if bulk_cancel.is_joined_by_starting(selection) else None
    cancelled = bulk_cancel.cancel_all(client._store, selection, request, only=only) if matched else 0
    stopping = [one.id for one in listing.live(client._store, replace(selection, states=[State.STOPPING]))]
    # A cancel of queued jobs alone leaves none stopping. Any that are were stopped by someone else, so don't wait.
    if selection.states and not selection.among([State.RUNNING, State.STOPPING]):
        stopping = []
    if matched and not as_json:
        still = f" {len(stopping):,} {'is' if len(stopping) == 1 else 'are'} still stopping." if stopping else ""
        click.echo(f"Cancelled {_jobs(cancelled)}.{still}")
    if order.waits and stopping:
        ended = {job_id for job_id, _ in wait_for_each(client, stopping, order.patience)}
        stopping = [job_id for job_id in stopping if job_id not in ended]
        if not stopping and not as_json:
            click.echo("All have ended.")
    if as_json:
        print_json({"matched": matched, "cancelled": cancelled, "stopping": stopping})
    if order.waits and stopping:
        complain(f"Still stopping: {explain.some_of(stopping)}. Cancel with --grace 0 to kill at once.")
        return Exit.STILL_RUNNING
    return Exit.OK


def _jobs(count: int) -> str:
    return f"{count:,} job{'s' * (count != 1)}"


def _show(client: Client, selection: Selection, matched: int) -> None:
    """On stderr, where the question is, so that it is seen even when the answer goes to a file."""
    if not matched:
        click.echo("No live job matches.", err=True)
        return
    # Only now, so that a cancel by id doesn't wait for rich to load.
    from jobguard._cli import table
    from jobguard._cli.terminal import Terminal

    # Running jobs have the most to lose, so they are shown first.
    begun, records = selection.among([State.RUNNING, State.STOPPING]), []
    running = len(listing.live(client._store, replace(selection, states=begun))) if begun else 0
    for states in (begun, selection.among([State.QUEUED])):
        records += client._reader.page(replace(selection, states=states), _SHOWN, None) if states else []
    records = [record for record in {record.id: record for record in records}.values() if record.state in LIVE][:_SHOWN]
    if records:
        terminal = Terminal(stderr=True)
        terminal.show(table.rows(records, terminal))
    if matched > len(records) > 0:
        click.echo(f"... and {matched - len(records):,} more", err=True)
    running = min(running, matched)
    click.echo(f"Matched {_jobs(matched)}: {running:,} running, {matched - running:,} waiting.", err=True)


def wait_for_each(client: Client, job_ids: Iterable[str], patience: float | None) -> Iterator[tuple[str, JobRecord]]:
    """The id and the record of each job that ends in time. They all share the one deadline."""
    deadline = patience and time.monotonic() + patience
    for job_id in job_ids:
        try:
            record = client.wait(job_id, deadline and max(0, deadline - time.monotonic()))
        except TimeoutError:
            continue
        yield job_id, record
