"""Measuring the RAM of a job's tree, with no privilege and little CPU.

The figure is what the job adds: its anonymous and shared memory, each page once, less what it still
shares with the worker that forked it. An exact reading is costly, so between two of them the figure
follows the cheap per-process counters. No limit is ever found passed on that estimate alone.
"""

from __future__ import annotations

import os
import time
from dataclasses import dataclass

from jobguard._process import inspection
from jobguard._process.inspection import Resident

# The share of a core that exact readings may take, while the tree can't be over its limit and while it may.
_BUDGET_FAR, _BUDGET_NEAR = 0.001, 0.012


@dataclass(frozen=True)
class Reading:
    total: int
    by_pid: dict[int, int]
    over: bool = False
    """The tree is certainly past the threshold."""
    ceiling: int = 0
    """What the total can't be above."""


class Meter:
    def __init__(self, root: int) -> None:
        """Call it in the guardian, just after forking `root`."""
        self._inherited = inspection.resident(os.getpid()) or Resident(0, 0)
        self._last = {root: self._inherited}
        self._anonymous = {root: 0}
        self._shared = 0
        self._exact_at = time.monotonic()
        self._exact_cost = 0.0

    def read(self, pids: list[int], threshold: int | None) -> Reading:
        residents = {pid: resident for pid in pids if (resident := inspection.resident(pid))}
        newcomers = residents.keys() - self._last.keys()
        self._follow(residents)
        ceiling = sum(map(sum, residents.values()))
        estimate = self._estimate(residents, ceiling)
        near = threshold is not None and ceiling > threshold
        if threshold is not None and near and max(map(sum, residents.values())) - sum(self._inherited) > threshold:
            return Reading(max(estimate.total, threshold + 1), estimate.by_pid, True, ceiling)

        since = time.monotonic() - self._exact_at
        if threshold is not None and estimate.total > threshold:
            due = since >= self._exact_cost
        elif near:
            due = since >= max(0.05, self._exact_cost / _BUDGET_NEAR)
        else:
            due = since >= max(0.5 if newcomers else 2, self._exact_cost / _BUDGET_FAR)
        if not due:
            capped = estimate.total if threshold is None else min(estimate.total, threshold)
            return Reading(capped, estimate.by_pid, False, ceiling)

        exact = self._exact(residents)
        if threshold is not None and exact.total > threshold and len(residents) > 1:
            # Pages pass between processes while we read one after another, so a kill needs two readings.
            exact = min(exact, self._exact(residents), key=lambda reading: reading.total)
        return Reading(exact.total, exact.by_pid, threshold is not None and exact.total > threshold, ceiling)

    def _follow(self, residents: dict[int, Resident]) -> None:
        followed = {}
        for pid, resident in residents.items():
            if pid in self._last:
                grown = resident.anonymous - self._last[pid].anonymous
                followed[pid] = max(0, self._anonymous.get(pid, 0) + grown)
            else:  # a fresh fork holds nothing of its own yet
                identity = inspection.identity(pid)
                followed[pid] = resident.anonymous if identity and not identity.forked else 0
        self._last, self._anonymous = residents, followed

    def _estimate(self, residents: dict[int, Resident], ceiling: int) -> Reading:
        mapped = [resident.shared for resident in residents.values()]
        shared = max([min(self._shared, sum(mapped)), *mapped])
        by_pid = {pid: self._anonymous[pid] + resident.shared for pid, resident in residents.items()}
        return Reading(sum(self._anonymous.values()) + shared, by_pid, False, ceiling)

    def _exact(self, residents: dict[int, Resident]) -> Reading:
        started = time.thread_time()
        # The guardian maps the worker's pages just as the job's forks do, so its share is theirs too.
        own, own_share = inspection.identity(os.getpid()), inspection.share(os.getpid())
        inherited = own_share.copy_on_write if own_share else 0
        identities = {pid: inspection.identity(pid) for pid in residents}
        borrowers = {pid for pid, known in identities.items() if known and inspection.borrows_memory(pid, known)}
        shares = {pid: inspection.share(pid) for pid in residents.keys() - borrowers}
        anonymous, shared = {}, {}
        for pid, share in shares.items():
            # One that has ended or called exec meanwhile has left its pages to those read after it.
            before, after, resident = identities[pid], inspection.identity(pid), inspection.resident(pid)
            if resident is None or (before and (not after or after.image != before.image)):
                continue
            self._last[pid] = resident
            if share is None:  # a setuid program, say
                anonymous[pid], shared[pid] = self._anonymous.get(pid, 0), 0
                continue
            is_fork = not before or not own or before.image == own.image
            anonymous[pid] = share.anonymous - (min(inherited, share.copy_on_write) if is_fork else 0)
            shared[pid] = share.shared
        self._anonymous, self._shared = anonymous, sum(shared.values())
        self._exact_at, self._exact_cost = time.monotonic(), time.thread_time() - started
        by_pid = {pid: anonymous[pid] + shared[pid] for pid in anonymous}
        return Reading(sum(by_pid.values()), by_pid)


class Curve:
    """A series over a run of any length in a bounded number of points, each the peak of its span."""

    _POINTS = 240

    def __init__(self) -> None:
        self._span = 0.01
        self._points: list[tuple[float, int]] = []
        self.peak: int | None = None

    def add(self, age: float, value: int) -> None:
        self.peak = max(value, self.peak or 0)
        self._merge(self._points, round(age, 3), value)
        while len(self._points) > self._POINTS:
            self._span *= 2
            finer, self._points = self._points, []
            for point in finer:
                self._merge(self._points, *point)

    def _merge(self, points: list[tuple[float, int]], age: float, value: int) -> None:
        if points and age // self._span == points[-1][0] // self._span:
            points[-1] = (age, max(value, points[-1][1]))
        else:
            points.append((age, value))

    @property
    def points(self) -> tuple[tuple[float, int], ...]:
        return tuple(self._points)
