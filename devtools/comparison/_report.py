"""Lays the cells out, for a terminal or as Markdown, and says what they were measured on."""

import importlib.metadata
import importlib.util
import os
import platform
import shutil
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from devtools.comparison._columns import COLUMNS, Column
from devtools.comparison._rows import Needs, Row
from devtools.comparison._stage import Stage
from devtools.comparison.apps import hog

Cells = Mapping[tuple[Row, type[Column]], str]


def as_text(rows: Sequence[Row], cells: Cells) -> Iterator[str]:
    margin = max(len(column.title) for column in COLUMNS) + 4
    width = max(shutil.get_terminal_size((120, 0)).columns, 2 * margin)
    for row in rows:
        yield f"{row.label}. {row.fault}"
        for column in COLUMNS:
            title = f"  {column.title}".ljust(margin)
            yield textwrap.fill(cells[row, column], width, initial_indent=title, subsequent_indent=" " * margin)
        yield ""


def as_markdown(rows: Sequence[Row], cells: Cells) -> Iterator[str]:
    def line(*texts: str) -> str:
        return "| " + " | ".join(text.replace("|", r"\|") for text in texts) + " |"

    yield line("#", "Fault", *(column.title for column in COLUMNS))
    yield "|---" * (len(COLUMNS) + 2) + "|"
    for row in rows:
        yield line(row.label, row.fault, *(cells[row, column] for column in COLUMNS))
    yield ""


def conditions(rows: Sequence[Row], stage: Stage) -> Iterator[str]:
    has_torch = importlib.util.find_spec("torch") is not None
    packages = ["jobguard", "celery", "kombu", "billiard", "rq", "redis", *(["torch"] if has_torch else [])]
    versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
    servers = [f"Redis {stage.redis_version}", *([f"RabbitMQ {stage.rabbit.version}"] if stage.rabbit else [])]
    yield f"Packages: {', '.join(versions)}."
    yield f"Servers: {', '.join(servers)}. Python {platform.python_version()}, {len(os.sched_getaffinity(0))} cores."
    if stage.has_cgroups:
        yield f"Memory faults are real kills by the kernel, in a cgroup of {hog.CONTAINER >> 20} MiB."
    elif any(row.needs is Needs.CONTAINER for row in rows):
        yield "No memory cgroup could be made, so memory faults are a plain SIGKILL, which jobguard doesn't call oom."
    if not has_torch and any("DataLoader" in row.fault for row in rows):
        yield "torch is not installed, so only `Pool` was tried."
