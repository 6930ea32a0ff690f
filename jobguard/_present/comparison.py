"""What a job's failed attempts have in common, which tells a fault of the job from one of a host."""

from __future__ import annotations

import math

from jobguard._model.records import Attempt, JobRecord
from jobguard._model.states import State
from jobguard._model.text import one_line
from jobguard._model.units import format_duration, format_size
from jobguard._present.figures import status, value_text
from jobguard._present.forecasts import runtime

_ALIKE = 0.1  # figures within this share of each other count as the same


def comparison(record: JobRecord) -> list[str]:
    """What the attempts that went wrong have in common. Empty unless there are at least two."""
    bad = [attempt for attempt in record.attempts if _went_wrong(attempt)]
    if len(bad) < 2:
        return []
    each = "Both attempts" if len(bad) == 2 else f"All {len(bad)} attempts"
    if len(bad) < len(record.attempts):
        each += " that went wrong"
    endings = list(dict.fromkeys(status(attempt) for attempt in bad))
    if len(endings) == 1:
        lines = [f"{each} ended the same way: {endings[0]}."]
    else:
        lines = [f"They ended in different ways: {', '.join(endings)}."]
    lines += _compare_steps(bad, each)
    if all(attempt.host for attempt in bad):
        hosts = list(dict.fromkeys(one_line(attempt.host, 60) for attempt in bad))
        if len(hosts) == 1:
            lines.append(f"{each} ran on the same host, {hosts[0]}.")
        else:
            lines.append(f"They ran on different hosts ({', '.join(hosts[:5])}), so no one host is to blame.")
    peaks = [attempt.evidence.peak_memory or 0 for attempt in bad]
    if _alike(peaks):
        lines.append(f"{each} had about the same peak memory, {format_size(max(peaks))}.")
    times = [runtime(attempt) or 0 for attempt in bad]
    if min(times) >= 10 and _alike(times):  # shorter ones are alike for no better reason than start-up
        lines.append(f"{each} lasted about the same time, {format_duration(max(times))}.")
    return lines


def _went_wrong(attempt: Attempt) -> bool:
    """A cancel or a worker's shutdown stops a healthy job, so where and when it came says nothing of a fault."""
    was_stopped = attempt.state == State.KILLED_BY_USER or attempt.reason == "worker-shutdown"
    return attempt.state.terminal and attempt.state != State.SUCCEEDED and not was_stopped


def _compare_steps(bad: list[Attempt], each: str) -> list[str]:
    steps = [attempt.progress.step for attempt in bad if attempt.progress]
    if len(steps) < len(bad):
        # A script that never calls progress() still shows how far it came.
        last = {one_line(attempt.evidence.stdout.rstrip().rpartition("\n")[2], 120) for attempt in bad}
        return [f"{each} ended on the same line of stdout: {line}" for line in last if line and len(last) == 1]
    if all(step == steps[0] for step in steps):
        return [f"{each} died at the same step, {value_text(steps[0])}."]
    if all(isinstance(step, int | float) for step in steps) and _alike(steps):
        return [f"{each} died at about the same step, {value_text(min(steps))} to {value_text(max(steps))}."]
    return [f"They died at different steps: {', '.join(value_text(step) for step in steps[-8:])}."]


def _alike(figures: list[float] | list[int]) -> bool:
    return min(figures) > 0 and math.isclose(min(figures), max(figures), rel_tol=_ALIKE)
