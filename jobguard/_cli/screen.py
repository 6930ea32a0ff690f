"""The explanation of one job, laid out to fit a screen."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from rich.text import Text

from jobguard._cli.terminal import Terminal, style_of
from jobguard._model.records import Attempt, JobRecord
from jobguard._model.states import State
from jobguard._model.text import one_line
from jobguard._present import advice, excerpts, explain, figures
from jobguard._present import text_chart as chart
from jobguard._present.circumstances import Circumstances
from jobguard._present.comparison import comparison
from jobguard._present.remedies import Advice

_WIDEST_CHART = 80
_LONGEST_LINE = 400
_PAGE = 60  # lines, for a pipe or a log


@dataclass(frozen=True)
class Subject:
    """What is explained: a job as it stands, or one of its earlier attempts."""

    record: JobRecord
    known: Circumstances
    step: Advice | None
    part: str = ""
    """What follows the job's title, for an earlier attempt."""

    @classmethod
    def of_job(cls, record: JobRecord, known: Circumstances) -> Subject:
        return cls(record, known, advice.for_job(record, known))

    @classmethod
    def of_attempt(cls, attempt: Attempt, record: JobRecord, known: Circumstances) -> Subject:
        text, part = advice.for_attempt(attempt, record, known), f", attempt {attempt.number}"
        return cls(explain.seen_from(attempt, record), known, Advice(text) if text else None, part)


@dataclass(frozen=True)
class _Room:
    """Lines for each part that can shrink."""

    chart: int
    output: int
    stack: int
    attempts: int
    gaps: bool = True
    omitted: tuple[str, ...] = ()
    """Rows of the evidence that say the least."""


_ROOMS = (
    _Room(6, 12, 14, 8),
    _Room(5, 8, 10, 5),
    _Room(4, 5, 7, 4),
    _Room(3, 4, 5, 3),
    _Room(2, 3, 4, 3, gaps=False),
    _Room(2, 2, 3, 0, gaps=False, omitted=("Started", "Time", "Ended")),
    _Room(0, 2, 3, 0, gaps=False, omitted=("Started", "Time", "Ended")),
)
_ALL = _Room(8, sys.maxsize, sys.maxsize, sys.maxsize)


def show(subject: Subject, terminal: Terminal, *, full: bool = False) -> None:
    height = terminal.height - 2 if terminal.is_terminal else _PAGE  # two are the prompts before and after
    for room in (_ALL,) if full else _ROOMS:
        layout = _Layout(subject, terminal, room)
        lines = layout.lines()
        if full or len(lines) <= height:
            break
    else:  # the top scrolls away, and it is what was asked for
        lines = layout.lines(repeats_cause=True)
    terminal.show(lines)


class _Layout:
    def __init__(self, subject: Subject, terminal: Terminal, room: _Room) -> None:
        self.subject, self.record, self.terminal, self.room = subject, subject.record, terminal, room

    def lines(self, *, repeats_cause: bool = False) -> list[Text]:
        record = self.record
        blocks = [self.cause(), self._evidence(), *self._charts(), self._attempts()]
        for name, text in excerpts.last_output(record):
            blocks.append(self._quoted(f"Last {name}", text.splitlines()[-self.room.output :]))
        if record.stack:
            blocks.append(self._quoted("Stack", excerpts.stack_lines(record.stack, self.room.stack)))
        blocks += [self.cause() if repeats_cause else [], self._next_step()]
        gap = [Text()] if self.room.gaps else []
        return [line for block in blocks if block for line in (*gap, *block)][len(gap) :]

    def cause(self) -> list[Text]:
        record = self.record
        status = figures.status(record), f"bold {style_of(record.state)}"
        title = f"Job {explain.title(record)}{self.subject.part}:"
        heading = Text.assemble(f"{title} ", status)
        lines = [heading]
        if self.terminal.is_terminal and heading.cell_len > self.terminal.width:
            lines = [Text(title), Text(*status)]
        for text in filter(None, (explain.message(record), record.waiting)):
            lines += self.terminal.wrapped(Text(), one_line(text, 2000), "bold")
        return lines

    def _next_step(self) -> list[Text]:
        if not (step := self.subject.step):
            return []
        lines = self.terminal.wrapped(Text("Advice: " if self.subject.part else "Next step: ", "bold"), step.text)
        # The command is left for the terminal to wrap, so that it can be copied as one line.
        return [*lines, Text(f"  {step.command_line}", "bold")] if step.command else lines

    def _evidence(self) -> list[Text]:
        lines = []
        for label, text in explain.evidence(self.record, self.subject.known.now):
            style = "yellow" if label in ("Warning", "Worker", "on_end") else ""
            if label not in self.room.omitted:
                lines += self.terminal.wrapped(Text(f"{label:<11}", "dim"), text, style)
        return lines

    def _charts(self) -> list[list[Text]]:
        if not self.record.attempts or not self.room.chart:
            return []
        seen, terminal = self.record.attempts[-1].evidence, self.terminal
        # With no limit of its own, the container's is what a job killed for memory ran into.
        in_container = not seen.memory_limit and seen.container_limit and self.record.state == State.OOM
        curves = [
            (
                "RAM, against the container's limit" if in_container else "RAM",
                seen.memory_curve,
                seen.container_limit if in_container else seen.memory_limit,
            ),
            ("GPU memory", seen.gpu_memory_curve, seen.gpu_memory_limit),
        ]
        width = min(terminal.width, _WIDEST_CHART)
        return [
            [
                Text(name, "bold"),
                *chart.draw(curve, limit, width=width, rows=self.room.chart, ascii_only=terminal.ascii_only),
            ]
            for name, curve, limit in curves
            # A command that fails at once has a sample or two, which make no curve.
            if curve and (curve[-1][0] >= 0.25 or self.record.state == State.OOM or (limit and len(curve) > 2))
        ]

    def _attempts(self) -> list[Text]:
        attempts, terminal = self.record.attempts, self.terminal
        if len(attempts) < 2:
            return []
        if not self.room.attempts:
            remarks = " ".join(comparison(self.record)) or f"This is attempt {attempts[-1].number}."
            return terminal.wrapped(Text(), remarks, "yellow")
        lines = [Text("Attempts", "bold")]
        for attempt, advised in explain.attempts_with_advice(self.record, self.subject.known, self.room.attempts):
            lines += terminal.wrapped(Text(f"{attempt.number:>3}  ", "dim"), explain.attempt_line(attempt))
            lines += terminal.wrapped(Text(" " * 5), advised, "dim") if advised else []
        for remark in comparison(self.record):
            lines += terminal.wrapped(Text("  "), remark, "yellow")
        return lines

    def _quoted(self, heading: str, quoted: list[str]) -> list[Text]:
        """The job's own lines, behind a bar so that none can pass for ours."""
        terminal, lines = self.terminal, [Text(heading, "bold")]
        bar = Text("  | " if terminal.ascii_only else "  \u2502 ", "dim")
        for index, line in enumerate(quoted):
            if self.room is _ALL:
                lines.append(Text.assemble(bar, line))
            elif index == len(quoted) - 1 or line.startswith('  File "'):  # their ends are what matters
                lines += [Text.assemble(bar, part[len(bar) :]) for part in terminal.wrapped(bar, _shortened(line))]
            else:
                lines.append(terminal.cut(Text.assemble(bar, _shortened(line))))
        return lines


def _shortened(line: str) -> str:
    half = _LONGEST_LINE // 2
    return line if len(line) <= _LONGEST_LINE else f"{line[:half]} [...] {line[-half:]}"
