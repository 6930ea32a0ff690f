"""A record's single values, as the terminal, the pages and the notifications all give them."""

from __future__ import annotations

from datetime import datetime, timezone

from jobguard._model.records import Attempt, JobRecord, Progress
from jobguard._model.text import one_line

NEAR_THE_LIMIT = 0.9
"""The share of a memory limit from which a job counts as close to it."""


def status(subject: JobRecord | Attempt) -> str:
    """Such as "oom (limit)"."""
    return f"{subject.state} ({one_line(subject.reason, 40)})" if subject.reason else str(subject.state)


def step_text(progress: Progress, between: str = " of ") -> str:
    step = value_text(progress.step)
    return step if progress.total is None else f"{step}{between}{value_text(progress.total)}"


def value_text(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else one_line(value, 60)


def utc(moment: datetime) -> str:
    return f"{moment.astimezone(timezone.utc):%Y-%m-%d %H:%M:%S} UTC"


def age(seconds: float) -> str:
    """In its largest whole unit, such as "3 h"."""
    for size, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(0, seconds):.0f} s"


def time_run(attempt: Attempt, now: datetime | None = None) -> float | None:
    """Seconds from its start to its end, or until now. None if it has not started."""
    if attempt.started_at is None:
        return None
    return max(0, ((attempt.ended_at or now or datetime.now(timezone.utc)) - attempt.started_at).total_seconds())


def memory_used(attempt: Attempt) -> int | None:
    """What a running attempt holds now, or an ended one's peak."""
    return attempt.evidence.peak_memory if attempt.state.terminal else attempt.evidence.memory
