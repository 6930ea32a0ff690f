"""`jobguard workers`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import click
from rich.text import Text

from jobguard._cli.common import json_option, note_full_redis, print_json, redis_option
from jobguard._cli.terminal import Terminal
from jobguard._engine.client import Client
from jobguard._model.records import GpuRecord
from jobguard._model.text import one_line, spaced_line
from jobguard._model.units import format_size
from jobguard._present import explain
from jobguard._store import overview

_STYLES = {"ready": "green", "draining": "yellow", "cordoned": "red", "unresponsive": "bold yellow"}
_GAP = "  "


@click.command()
@json_option
@redis_option
def workers(as_json: bool, redis_url: str | None) -> None:
    """List the workers by host, with their jobs, the host's RAM, and who holds each GPU.

    BOOKED is the share of a GPU that jobs have been given. MEMORY is what any process uses on it.

    \b
    Example:
      jobguard workers
      jobguard workers --json | jq '.[] | select(.state != "ready")'
    """
    client = Client(redis_url)
    records = client.list_workers()
    if any(record.state == "unresponsive" for record in records):
        note_full_redis(client._store)
    if as_json:
        print_json([record.to_dict() for record in records])
        return
    terminal = Terminal()
    if hosts := overview.hosts(client._store, records):
        terminal.show([line for host in hosts for line in (Text(), *_host_lines(host, terminal))][1:])
    else:
        click.echo("No guarded worker is running. Stock RQ workers are not listed.", err=True)


def _host_lines(host: overview.Host, terminal: Terminal) -> Iterator[Text]:
    heading = Text.assemble((one_line(host.name, 512), "bold"))
    if host.state:
        heading.append(_GAP).append(host.state, _STYLES[host.state])
    if host.memory is None:
        heading.append(f"{_GAP}no listed worker")
    else:
        heading.append(f"{_GAP}RAM: {format_size(host.memory_reserved)} of {format_size(host.memory)} reserved")
    yield heading
    if host.reason:
        yield from terminal.wrapped(Text(_GAP), one_line(host.reason, 2000))
    rows = [
        [
            Text(one_line(worker.name, 200)),
            Text(worker.state, _STYLES.get(worker.state, "")),
            Text(one_line(",".join(worker.queues), 200) or "-"),
            Text(_ids(worker.jobs)),
        ]
        for worker in host.workers
    ]
    yield from _table(("WORKER", "STATE", "QUEUES", "JOBS"), rows, terminal)
    if host.other_jobs:
        yield from terminal.wrapped(Text(f"{_GAP}Jobs of no listed worker: "), _ids(host.other_jobs))
    yield from _table(("GPU", "BOOKED", "MEMORY", "HELD BY"), [_gpu_row(gpu) for gpu in host.gpus], terminal)


def _ids(job_ids: Sequence[str]) -> str:
    return ", ".join(spaced_line(job_id) for job_id in job_ids) or "-"


def _gpu_row(gpu: GpuRecord) -> list[Text]:
    booked = explain.booked_share(gpu)
    holders = ", ".join(f"{spaced_line(one.job_id)} {explain.holding(one)}".rstrip() for one in gpu.holders)
    return [Text(text or "-") for text in (str(gpu.number), f"{booked:.0%}", explain.gpu_use(gpu), holders)]


def _table(headings: Sequence[str], rows: list[list[Text]], terminal: Terminal) -> Iterator[Text]:
    """The last column holds job ids, which are there to be copied. They move to lines of their own, and aren't cut."""
    if not rows:
        return
    cells = [[Text(heading, "dim") for heading in headings], *rows]
    widths = [max(row[index].cell_len for row in cells) for index in range(len(headings) - 1)]
    for *first, last in cells:
        for cell, width in zip(first, widths, strict=True):
            cell.pad_right(width - cell.cell_len)
        lead = Text(_GAP).join([Text(), *first, Text()])
        if not terminal.is_terminal or lead.cell_len + last.cell_len <= terminal.width or last.plain == "-":
            yield Text.assemble(lead, last)
        else:
            lead.rstrip()
            yield lead
            yield from terminal.wrapped(Text(_GAP * 2), last.plain)
