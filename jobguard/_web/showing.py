"""The templates' filters: a record's values as people read them. All return plain text, which Jinja escapes."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from jobguard._model.records import Attempt, GpuRecord, Progress
from jobguard._model.text import one_line, printable, spaced_line
from jobguard._model.units import format_duration, format_size
from jobguard._present.explain import booked_share, gpu_use, gpus_text, holding
from jobguard._present.figures import NEAR_THE_LIMIT, age, memory_used, time_run, utc
from jobguard._store.overview import Host


@dataclass(frozen=True)
class Gauge:
    text: str
    share: float | None = None
    """None if there is nothing to measure against."""
    high: bool = False


def figure(value: object) -> str:
    """Anything that a job passed to `progress()`."""
    if isinstance(value, float) and abs(value) < 1000:
        return f"{value:.4g}"
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e15:
        return f"{value:,.0f}"
    return one_line(value, 60)


def in_full(value: object) -> str:
    """The same, with nothing cut off."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def progress(reported: Progress | None) -> Gauge | None:
    if reported is None:
        return None
    if reported.total is None:
        return Gauge(figure(reported.step))
    try:
        share = float(reported.step / reported.total)
    except (TypeError, ArithmeticError):
        share = math.nan
    text = f"{figure(reported.step)} of {figure(reported.total)}"
    return Gauge(text, None if math.isnan(share) else round(min(max(share, 0), 1), 3))


def memory(attempt: Attempt) -> Gauge | None:
    evidence, used = attempt.evidence, memory_used(attempt)
    if used is None:
        return None
    if not evidence.memory_limit:
        return Gauge(format_size(used))
    share = round(min(used / evidence.memory_limit, 1), 3)
    return Gauge(f"{format_size(used)} of {format_size(evidence.memory_limit)}", share, share >= NEAR_THE_LIMIT)


def booked(gpu: GpuRecord) -> Gauge:
    share = booked_share(gpu)
    return Gauge(f"{share:.0%}", share)


def gpu_memory(gpu: GpuRecord) -> Gauge | None:
    if not gpu.memory:
        return None
    if gpu.used is None:
        return Gauge(gpu_use(gpu))
    share = round(gpu.used / gpu.memory, 3)
    return Gauge(gpu_use(gpu), share, share >= NEAR_THE_LIMIT)


def reserved(host: Host) -> Gauge | None:
    if not host.memory:
        return None
    text = f"{format_size(host.memory_reserved)} of {format_size(host.memory)} RAM reserved"
    return Gauge(text, round(min(host.memory_reserved / host.memory, 1), 3))


def runtime(attempt: Attempt, now: datetime | None = None) -> str:
    seconds = time_run(attempt, now)
    return "" if seconds is None else format_duration(seconds)


def ago(moment: datetime) -> str:
    seconds = (datetime.now(timezone.utc) - moment).total_seconds()
    return "just now" if seconds < 60 else f"{age(seconds)} ago"


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        ago,
        booked,
        figure,
        format_size,
        gpu_memory,
        gpus_text,
        holding,
        in_full,
        memory,
        one_line,
        printable,
        progress,
        reserved,
        runtime,
        spaced_line,
        utc,
    )
}
