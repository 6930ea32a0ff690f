"""`jobguard usage`."""

from __future__ import annotations

from collections.abc import Sequence

import click
from rich.text import Text

from jobguard._cli.common import json_option, print_json, redis_option
from jobguard._cli.terminal import Terminal
from jobguard._engine.client import Client
from jobguard._model.options import checked
from jobguard._model.units import parse_duration
from jobguard._model.usage import GROUPINGS, Usage
from jobguard._present import usage as words

_GAP = "  "
_SHORTEST_LABEL = 12


@click.command()
@click.option("--since", metavar="DURATION", default="7d", help="How far back to look. Default: 7d.")
@click.option("--by", type=click.Choice(GROUPINGS), default="name", help="What a row stands for. Default: name.")
@click.option("--limit", "-n", metavar="N", type=click.IntRange(1), default=20, help="Rows in a table. Default: 20.")
@json_option
@redis_option
def usage(since: str, by: str, limit: int, as_json: bool, redis_url: str | None) -> None:
    """Show where run time and GPU time went, and what was lost.

    It also shows how long jobs waited, and their peak memory against their limit, with a limit to
    suggest. It covers the jobs whose records are still kept: see JOBGUARD_RECORD_TTL.

    \b
    Example:
      jobguard usage --since 7d --by tag
    """
    report = Client(redis_url)._reader.usage(checked("--since", since, parse_duration, "7d"), by)
    if as_json:
        print_json(report.to_dict())
    elif report.rows:
        terminal = Terminal()
        lines = [Text(words.title(report), "bold"), *_times(report, limit, terminal), *_losses(report, terminal)]
        terminal.show([*lines, *_peaks(report, limit, terminal), *_notes(report, limit, terminal)])
    else:
        click.echo(words.NOTHING, err=True)


def _times(report: Usage, limit: int, terminal: Terminal) -> list[Text]:
    rows = [(words.label(row, report.by), *words.cells(row)) for row in report.rows[:limit]]
    if len(report.rows) > 1:
        rows.append(("(all)", *words.cells(report.total)))
    headings = (report.by, *words.HEADINGS)
    # Peaks get tables of their own.
    left_out = {"Peak RAM", "Limit", "Suggested"} | (set() if report.total.gpu_time else {"GPU time", "GPU lost"})
    if terminal.is_terminal and terminal.width < 120:
        left_out.add("Mostly to")
    kept = [index for index, heading in enumerate(headings) if heading not in left_out]
    return _table([[row[index] for index in kept] for row in (headings, *rows)], terminal)


def _losses(report: Usage, terminal: Terminal) -> list[Text]:
    total, rows = report.total, [["Lost to", "Attempts", "Run time", "GPU time"]]
    for loss in total.losses:
        parts = words.part_text(loss.run_time, total.run_time), words.part_text(loss.gpu_time, total.gpu_time)
        rows.append([words.cause(loss), f"{loss.attempts:,}", *parts])
    return _table([row if total.gpu_time else row[:-1] for row in rows], terminal)


def _peaks(report: Usage, limit: int, terminal: Terminal) -> list[Text]:
    lines = []
    for heading, field in (("Peak RAM", "memory"), ("Peak on a GPU", "gpu_memory")):
        peaks = [(words.label(row, report.by), getattr(row, field)) for row in report.rows[:limit]]
        rows = [(report.by, heading, "Limit", "Suggested")]
        rows += [(label, *words.peak_cells(peak)) for label, peak in peaks if peak]
        lines += _table([row[:2] if report.by == "host" else row for row in rows], terminal)
    return lines


def _notes(report: Usage, limit: int, terminal: Terminal) -> list[Text]:
    peaks = [peak for row in report.rows[:limit] for peak in (row.memory, row.gpu_memory) if peak]
    notes = {
        f"These are the top {limit} of {len(report.rows):,}. Use --limit for more.": len(report.rows) > limit,
        "A job with several tags is in the row of each, and once in (all).": (
            report.by == "tag" and sum(row.jobs for row in report.rows) > report.total.jobs
        ),
        words.LOST_MEANS: bool(report.total.losses),
        words.LOWER_BOUND_MEANS: any(peak.is_lower_bound for peak in peaks),
    }
    lines = [line for note, applies in notes.items() if applies for line in terminal.wrapped(Text(), note, "dim")]
    return [Text(), *lines] if lines else []


def _table(rows: Sequence[Sequence[str]], terminal: Terminal) -> list[Text]:
    """After a blank line, or nothing if there are only headings. Only the first column is ever cut."""
    if len(rows) < 2:
        return []
    cells = [[Text(cell.upper(), "bold") for cell in rows[0]], *([Text(cell) for cell in row] for row in rows[1:])]
    widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
    if terminal.is_terminal:
        room = terminal.width - sum(widths[1:]) - len(_GAP) * (len(widths) - 1)
        widths[0] = min(widths[0], max(_SHORTEST_LABEL, room))
    for row in cells:
        terminal.cut(row[0], widths[0])
        for cell, width in zip(row[:-1], widths, strict=False):
            cell.pad_right(width - cell.cell_len)
    return [Text(), *(Text(_GAP).join(row) for row in cells)]
