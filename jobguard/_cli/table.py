"""Jobs as rows, with as many columns as the terminal has room for."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from datetime import datetime, timezone

from rich.text import Text

from jobguard._cli.terminal import Terminal, style_of
from jobguard._model.records import JobRecord, Progress
from jobguard._model.states import State
from jobguard._model.text import one_line, spaced_line
from jobguard._model.units import format_duration, format_size
from jobguard._present import explain, figures

_HEADINGS = ("ID", "NAME", "QUEUE", "STATE", "REASON", "PROGRESS", "MEMORY", "RAN", "AGE", "GPUS", "TAGS", "WAITING")
_FIRST_TO_GO = ("QUEUE", "RAN", "TAGS", "REASON", "GPUS", "AGE", "MEMORY")
_SHORTEST_NAME = 12
_WIDEST_TAGS = 24
_BAR = 10
_GAP = "  "


def rows(records: Sequence[JobRecord], terminal: Terminal, values: Sequence[str] = ()) -> list[Text]:
    """`values` names reported values, each of which gets a column."""
    now = datetime.now(timezone.utc)
    cells = [[Text(heading, "bold") for heading in _HEADINGS], *(_cells(record, now, terminal) for record in records)]
    columns = dict(zip(_HEADINGS, zip(*cells, strict=True), strict=True))
    for name in values:
        texts = (Text(explain.reported_text(record, name) or "-") for record in records)
        columns[f"={name}"] = (Text(one_line(name, 40), "bold"), *texts)  # the key can't be taken for one of ours
    # The sentence stays last, so that a pipe's reader finds every other column by its position.
    columns["WAITING"] = columns.pop("WAITING")
    widths = {heading: max(cell.cell_len for cell in column) for heading, column in columns.items()}
    if not any(_gpus(record) for record in records):
        del widths["GPUS"]
    if not any(record.tags for record in records):
        del widths["TAGS"]
    elif terminal.is_terminal:
        widths["TAGS"] = min(widths["TAGS"], _WIDEST_TAGS)
    # A terminal has no room for a sentence in a column, and a pipe's reader expects one line for each job.
    if terminal.is_terminal or not any(record.waiting for record in records):
        del widths["WAITING"]
    if terminal.is_terminal:
        empty = [heading for heading, column in columns.items() if all(cell.plain == "-" for cell in column[1:])]
        _narrow(widths, terminal.width, empty, has_values=bool(values))
    lines = []
    for index in range(len(cells)):
        shown = [terminal.cut(columns[heading][index], width) for heading, width in widths.items()]
        for cell, width in zip(shown[:-1], widths.values(), strict=False):
            cell.pad_right(width - cell.cell_len)
        lines.append(terminal.cut(Text(_GAP).join(shown)))
    return _with_waiting(lines, records, terminal) if terminal.is_terminal else lines


def _with_waiting(lines: list[Text], records: Sequence[JobRecord], terminal: Terminal) -> list[Text]:
    """Say what jobs wait for below their rows, and only once for neighbours that wait for the same."""
    noted = lines[:1]
    for waiting, group in itertools.groupby(zip(records, lines[1:], strict=True), lambda pair: pair[0].waiting):
        noted += (alike := [line for _, line in group])
        if waiting:
            whose = f"These {len(alike)}: " if len(alike) > 1 else ""
            noted += terminal.wrapped(Text(_GAP), whose + one_line(waiting, 2000), "dim")
    return noted


def _narrow(widths: dict[str, int], room: int, empty: list[str], *, has_values: bool) -> None:
    """Give up columns until the rest fit. An id is never cut, since it is there to be copied."""

    def excess() -> int:
        return sum(widths.values()) + len(_GAP) * (len(widths) - 1) - room

    spare = max(0, widths["NAME"] - _SHORTEST_NAME)
    for heading in (*empty, *_FIRST_TO_GO, *(["PROGRESS"] if has_values else [])):
        if excess() > spare and heading not in ("ID", "NAME"):
            widths.pop(heading, None)
    widths["NAME"] = max(len("NAME"), widths["NAME"] - max(0, excess()))


def _cells(record: JobRecord, now: datetime, terminal: Terminal) -> list[Text]:
    last = record.attempts[-1] if record.attempts else None
    ran = figures.time_run(last, now) if last else None
    since = record.ended_at or record.created_at
    state = Text("unresponsive", "bold yellow") if record.unresponsive else Text(record.state, style_of(record.state))
    return [
        Text(spaced_line(record.id)),
        Text(one_line(record.name or "-", 200)),
        Text(one_line(record.queue or "-", 40)),
        state,
        Text(one_line(record.reason or "-", 40)),
        _progress(record.progress, terminal, live=not record.state.terminal),
        Text(_memory(record)),
        Text("-" if ran is None else format_duration(ran)),
        Text(figures.age((now - since).total_seconds()) if since else "-"),
        Text(_gpus(record) or "-"),
        Text(",".join(one_line(tag, 128) for tag in record.tags) or "-"),
        Text(one_line(record.waiting or "-", 2000)),
    ]


def _gpus(record: JobRecord) -> str:
    """A job that waits for its retry no longer has those of its last attempt."""
    return ",".join(map(str, record.attempts[-1].gpus)) if record.attempts and record.state != State.QUEUED else ""


def _progress(progress: Progress | None, terminal: Terminal, *, live: bool) -> Text:
    if progress is None:
        return Text("-")
    step, total = progress.step, progress.total
    text = one_line(figures.step_text(progress, "/"), 24)
    measurable = isinstance(step, int | float) and isinstance(total, int | float) and 0 <= step <= total and total
    if not (live and terminal.is_terminal and measurable):
        return Text(text)
    done = int(step / total * _BAR)
    full, empty = "#." if terminal.ascii_only else "\u2588\u2591"
    return Text.assemble((full * done, "cyan"), (empty * (_BAR - done), "dim"), f" {text}")


def _memory(record: JobRecord) -> str:
    """A job that waits for its retry holds no memory, whatever its last attempt did."""
    if not record.attempts or record.state == State.QUEUED:
        return "-"
    seen = record.attempts[-1].evidence
    size = figures.memory_used(record.attempts[-1])
    if size is None:
        return "-"
    return format_size(size) + (f" ({size / seen.memory_limit:.0%})" if seen.memory_limit else "")
