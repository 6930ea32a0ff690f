"""The geometry of a chart of reported values, with a line for each job. Positions are percentages."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jobguard._model.history import Point
from jobguard._model.records import JobRecord
from jobguard._present.explain import last_reported
from jobguard._present.svg_chart import Tick

_MOST_TICKS = 6
_MARGIN = 0.05
_VAST = 1e300  # a diverging loss may be so large that the span between two values is no longer a float


@dataclass(frozen=True)
class Line:
    job_id: str
    points: str
    end: tuple[float, float]
    last: float
    """That of the latest report. If that has none, the value at the highest step."""
    lowest: float
    highest: float


@dataclass(frozen=True)
class CurveChart:
    name: str
    lines: list[Line]
    values: list[Tick]
    steps: list[Tick]


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float

    @classmethod
    def around(cls, values: Sequence[float], margin: float) -> _Axis:
        low, high = min(values), max(values)
        if high - low <= max(abs(high), 1e-290) * 1e-9:  # a constant, or a single point
            room = max(abs(high) / 10, 1e-290) if high else 1
        else:
            room = (high - low) * margin
        return cls(low - room, high + room)

    def share(self, value: float) -> float:
        return 100 * (value - self.low) / (self.high - self.low)

    def round_values(self, least_gap: float = 0) -> list[float]:
        rough = max((self.high - self.low) / _MOST_TICKS, least_gap)
        unit = 10.0 ** math.floor(math.log10(rough))
        gap = next((unit * factor for factor in (1, 2, 5) if unit * factor >= rough), unit * 10)
        return [gap * count for count in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


def curve_chart(
    name: str, curves: Mapping[str, Sequence[Point]], records: Sequence[JobRecord] = (), *, logarithmic: bool = False
) -> CurveChart | None:
    """`curves` are by job id. None if no point can be drawn. A logarithmic scale leaves out values of 0 and below."""

    def placed(curve: Sequence[Point]) -> list[Point]:
        finite = [(step, value) for step, value in curve if math.isfinite(step) and math.isfinite(value)]
        if logarithmic:
            finite = [(step, math.log10(value)) for step, value in finite if value > 0]
        return [(_bounded(step), _bounded(value)) for step, value in finite]

    drawn = {job_id: points for job_id, curve in curves.items() if (points := placed(curve))}
    if not drawn:
        return None
    across = _Axis.around([step for points in drawn.values() for step, _ in points], 0)
    up = _Axis.around([value for points in drawn.values() for _, value in points], _MARGIN)

    def y(value: float) -> float:
        return round(100 - up.share(value), 1)

    # A curve is in the order of its steps, which a job may report several times, or go back in as it resumes.
    lines, reported = [], {record.id: last_reported(record).get(name) for record in records}
    for job_id, points in drawn.items():
        spots = [(round(across.share(step), 1), y(value)) for step, value in points]
        values = [value for _, value in curves[job_id]]
        path = " ".join(f"{left:g},{top:g}" for left, top in spots)
        last = latest if isinstance(latest := reported.get(job_id), int | float) else values[-1]
        lines.append(Line(job_id, path, spots[-1], last, min(values), max(values)))
    if logarithmic:
        powers = up.round_values(least_gap=1 if up.high - up.low > 2 else 0)
        ticks = [Tick(y(power), _label(10**power, 3)) for power in powers if power < 308]
    else:
        ticks = [Tick(y(value), _label(value)) for value in up.round_values()]
    steps = [Tick(round(across.share(step), 1), _label(step)) for step in across.round_values()]
    return CurveChart(name, lines, ticks, steps)


def _bounded(value: float) -> float:
    return min(max(value, -_VAST), _VAST)


def _label(value: float, digits: int = 6) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < size * 1000:
            return f"{value / size:.{digits}g}{suffix}"
    return f"{value:.{digits}g}"
