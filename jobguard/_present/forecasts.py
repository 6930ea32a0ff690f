"""What an attempt that was cut short would have gone on to need, going by its memory curve and its progress."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

from jobguard._model.records import Attempt, JobRecord

Curve = Sequence[tuple[float, int]]

_LASTING, _MANY_STEPS = 10.0, 20  # with less of both, a run may still have been loading
_SETTLED = 1.0  # seconds that a run must last to have a level at all
_SLOWER = 3
_FURTHEST = 365 * 86400  # a total that lies further off stands for "no end", and no option takes ten years


class Shape(Enum):
    LEAK = "leak"
    """It grew all through a run that lasted."""
    SPIKE = "spike"
    """It was steady, well below its peak, until the very end."""
    CLIMB = "climb"
    """It was still rising fast, as when a model or a data set is loaded."""
    LEVEL = "level"
    """It stood near its peak for much of the run."""


def runtime(attempt: Attempt) -> float | None:
    if attempt.started_at and attempt.ended_at:
        return max(0, (attempt.ended_at - attempt.started_at).total_seconds())
    return None


def high_by(curve: Curve, share: float) -> int:
    """The highest point in the first `share` of the run."""
    return max((size for at, size in curve if at <= curve[-1][0] * share), default=0)


def shape_of(attempt: Attempt) -> Shape:
    curve = attempt.evidence.memory_curve
    if not curve:
        return Shape.CLIMB
    end, peak, half, late = curve[-1][0], high_by(curve, 1), high_by(curve, 0.5), high_by(curve, 0.9)
    # The last tenth is left out, so that a slow rise which ends in a jump is not taken for the cause.
    if end >= _SETTLED and late <= 0.75 * peak and peak - late > 2 * (late - half):
        return Shape.SPIKE
    highs = [high_by(curve, quarter / 4) for quarter in (1, 2, 3, 4)]
    # A leak may be small beside the model that was loaded first, so what tells is that the growth never pauses.
    keeps_growing = all(highs[n + 1] - highs[n] > 0.01 * peak for n in range(3))
    if keeps_growing and (end >= _LASTING or (_step(attempt) or 0) >= _MANY_STEPS):
        return Shape.LEAK
    return Shape.LEVEL if end >= _SETTLED and high_by(curve, 0.75) >= 0.9 * peak else Shape.CLIMB


def growth(curve: Curve) -> float:
    """Bytes a second in the second half of the run, since the first has the start-up."""
    return (high_by(curve, 1) - high_by(curve, 0.5)) / (0.5 * curve[-1][0] or 1)


def _step(attempt: Attempt) -> float | None:
    step = attempt.progress.step if attempt.progress else None
    return step if isinstance(step, int | float) and 0 < step < 1e18 else None


def share_done(attempt: Attempt) -> float | None:
    step, total = _step(attempt), attempt.progress.total if attempt.progress else None
    return step / total if step and isinstance(total, int | float) and step < total < 1e18 else None


def time_to_go(attempt: Attempt, record: JobRecord, took: float) -> float | None:
    """Seconds that the rest of its steps would have taken, at its pace."""
    step, share = _step(attempt), share_done(attempt)
    if not step or not share:
        return None
    # A job that remembers has most likely gone on from where an earlier attempt stopped.
    earlier = [one for one in record.attempts if one.number < attempt.number and record.remembered and _step(one)]
    first = max((reached for one in earlier if (reached := _step(one) or 0) < step), default=0)
    pace = took / (step - first)
    # If that makes it far slower than the attempt that began at 0, it has more likely done steps again.
    if first and pace > _SLOWER * (usual := (runtime(earlier[0]) or 0) / (_step(earlier[0]) or 1)) > 0:
        pace = max(usual, took / step)
    rest = pace * (step / share - step)
    return rest if rest < _FURTHEST else None


def highest_peak(successes: Sequence[JobRecord]) -> int | None:
    return max((record.peak_memory for record in successes if record.peak_memory), default=None)


def longest_run(successes: Sequence[JobRecord]) -> float | None:
    """A success after a retry may have done only the end of the work, so it doesn't count."""
    return max((runtime(one.attempts[0]) or 0 for one in successes if len(one.attempts) == 1), default=0) or None
