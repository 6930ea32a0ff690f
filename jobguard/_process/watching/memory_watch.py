"""The guardian's watch on RAM: when to sample, and whether a limit or the kernel has struck."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Set
from dataclasses import dataclass, replace
from typing import Any

import psutil

from jobguard._job import shared_page
from jobguard._job.shared_page import Page
from jobguard._model.caching import cached_property
from jobguard._model.records import ProcessUse
from jobguard._model.states import Ending, State
from jobguard._model.text import one_line
from jobguard._model.units import format_size
from jobguard._process import inspection
from jobguard._process.ending.outcome import Summary
from jobguard._process.ending.verdict import kernel_kill_text, victim_text
from jobguard._process.plan import Limits, Terms
from jobguard._process.tree import Tree
from jobguard._process.watching import cgroup, container
from jobguard._process.watching.footprint import Footprint
from jobguard._process.watching.memory import Curve, Reading
from jobguard._process.watching.oom_kills import OomKills

log = logging.getLogger("jobguard")

_FASTEST_GROWTH = 8e9  # bytes a second
_SHORTEST, _LONGEST = 0.005, 0.9
_FIRST_SAMPLE = 0.02  # a job that is over by then gives its own figure
_FEW_SAMPLES = 10  # about 0.1 s
_REST_FROM_COUNTING = 4  # times as long as the count took
_CGROUP_AGE = 0.1  # joining a cgroup can take 20 ms, which a job with no limit is spared until it lasts


@dataclass(frozen=True)
class Breach:
    cause: Ending
    kill: bool


class MemoryWatch:
    """One for each job. Until `begin` it has no limits, and looks out only for the kernel and the container."""

    def __init__(
        self, terms: Terms, tree: Tree, footprint: Footprint, page: Page, place: container.Place | None
    ) -> None:
        self._page = page
        self._terms, self._tree, self._footprint, self._place = terms, tree, footprint, place
        self._started = self._looked_at = time.monotonic()
        self.limits = Limits()
        self.next_sample = self._started + _FIRST_SAMPLE
        self.curve = Curve()
        self._reading = Reading(0, {})
        self._largest: list[ProcessUse] = []
        self._names: dict[int, tuple[str, float, int]] = {}
        self._has_begun = False
        self._samples = 0
        self._already_held: int | None = None
        self._kernel_enforces = False
        self._soft_passed = False
        self._container_use: int | None = None
        self._lazily_freed, self._recount_at = 0, 0.0
        self._oom_kills = OomKills(tree, place)
        self._struck = False

    @cached_property
    def _ceiling(self) -> container.Ceiling | None:
        return container.ceiling(self._place)

    @property
    def sampled_pids(self) -> Set[int]:
        return self._reading.by_pid.keys()

    @property
    def _cgroup(self) -> cgroup.JobCgroup | None:
        return self._footprint.cgroup

    def begin(self, already_held: int | None) -> None:
        """The job's function starts. `already_held` is what earlier jobs have left in a process that was kept."""
        self._started, self._has_begun, self._already_held = time.monotonic(), True, already_held
        self.next_sample, self.curve = self._started + _FIRST_SAMPLE, Curve()
        self._reading, self._largest, self._samples = Reading(0, {}), [], 0
        self._footprint.note_high_water()

    def set_limits(self, limits: Limits, *, is_answered: bool = False) -> None:
        """`is_answered` says that the job's process waits for an `Answer`."""
        self.limits = limits
        if threshold := limits.lower_memory_limit:
            room = threshold - (self._already_held or 0)
            self.next_sample = min(self.next_sample, time.monotonic() + max(_SHORTEST, room / _FASTEST_GROWTH))
        if limits.max_memory:
            self._join_cgroup(may_enter_itself=is_answered)
        self._hold_in_kernel()

    def _hold_in_kernel(self) -> None:
        self._kernel_enforces = False
        if self._cgroup:
            try:
                self._cgroup.limit(self.limits.max_memory and self.limits.max_memory + self._footprint.set_up)
                self._kernel_enforces = bool(self.limits.max_memory)
            except OSError as error:
                log.debug("The cgroup refuses its limit, which polling holds in any case: %r", error)

    def _join_cgroup(self, *, may_enter_itself: bool = False) -> None:
        if self._terms.cgroups and self._has_begun and not self._cgroup:
            self._footprint.join_cgroup(self._terms.worker_pid, may_enter_itself=may_enter_itself)
            self._hold_in_kernel()  # it may have the limit of the last job in this slot

    def check(self, now: float, *, is_ending: bool) -> Breach | None:
        """Called at every turn of the guardian. It samples when that is due. With `is_ending` a verdict follows."""
        if self._struck:  # the evidence stays as it was, and so does the size that other guardians see
            return None
        if now < min(self._looked_at + _SHORTEST, self.next_sample) and not is_ending and self._tree.status is None:
            return None
        self._looked_at = now
        breach = self._kernel_kill(now)
        if not breach and now >= self.next_sample and self._tree.status is None:
            breach = self._sample(now)
        self._struck = bool(breach and breach.kill)
        return breach

    def _sample(self, now: float) -> Breach | None:
        age, limits = now - self._started, self.limits
        self._footprint.confirm_cgroup()
        if age > _CGROUP_AGE:
            self._join_cgroup()
        soft = None if self._soft_passed else limits.soft_max_memory
        threshold = limits.lower_memory_limit if soft else limits.max_memory
        began = time.thread_time()
        pids = self._tree.pids()
        cost = (time.thread_time() - began) * 2  # the cheap counters cost about what the walk does
        before, reading = self._reading, self._footprint.read(pids, threshold)
        if not reading.by_pid:
            self.next_sample = now + _SHORTEST
            return None
        # The victim of a kill that came during this reading is missing from it, and has to be named first.
        shrunk = reading.total < before.total or not before.by_pid.keys() <= reading.by_pid.keys()
        if shrunk and (breach := self._kernel_kill(time.monotonic())):
            return breach
        if not self._page[shared_page.DONE]:
            self.curve.add(age, reading.total)
        elif reading.total - reading.by_pid.get(self._tree.root, 0) <= (threshold or 0):
            # Its own process is encoding the result, or running hooks, which must not cost the finished work.
            reading = replace(reading, over=False)
        self._reading = reading
        self._name_largest(now)
        self._samples += 1
        mapped = self._footprint.meter.mapped()
        self._oom_kills.note_sizes(mapped, self._largest)
        self._footprint.oom_priority.update(mapped, self._terms.worker_pid)

        headroom = [threshold - reading.total] if threshold else []
        margin = self._container_margin()
        if self._ceiling and self._container_use is not None:  # to act in time, or to know the kernel's victim
            headroom.append(self._ceiling.limit - self._container_use if margin is None else margin)
        interval = min(_LONGEST, max(0.01, age / 8))
        if headroom:
            # As often as the job could reach a limit. One that stands still there gets a share of a core.
            growing = (reading.ceiling - before.ceiling) * 20 > min(headroom)
            floor = _SHORTEST if growing else min(0.1, max(_SHORTEST, cost / 0.007))
            interval = min(interval, max(floor, min(headroom) / _FASTEST_GROWTH))
        self.next_sample = time.monotonic() + interval

        if reading.over and threshold == limits.max_memory:
            largest = next(iter(self._largest), None)
            return Breach(self._over_limit(f"Used {format_size(reading.total)} of", largest), kill=True)
        if reading.over and soft:
            self._soft_passed, self.next_sample = True, now
            message = f"Used {format_size(reading.total)}, past its soft_max_memory of {format_size(soft)}."
            return Breach(Ending(State.OOM, "soft-limit", message), kill=False)
        return self._container_breach() if margin is not None and margin <= 0 else None

    def _over_limit(self, verb: str, largest: ProcessUse | None) -> Ending:
        message = f"{verb} its {format_size(self.limits.max_memory or 0)} max_memory, and was killed."
        if largest and len(self._reading.by_pid) > 1:
            message += f" Its largest process was {victim_text(largest)}."
        return Ending(State.OOM, "limit", message)

    def _name_largest(self, now: float) -> None:
        largest = sorted(self._reading.by_pid.items(), key=lambda item: -item[1])[:5]
        names = {}
        for pid, size in largest:
            name, renew_at, named_size = self._names.get(pid, ("?", 0.0, 0))
            # Soon at first, and again once it has grown, since a fork may have become another program.
            if now >= renew_at or size > 2 * named_size + (1 << 20):
                fresh = one_line(inspection.describe(pid), 80)
                renew_at, named_size = now + (10 if name == fresh != "?" else 0.02), size
                name = name if fresh == "?" else fresh
            names[pid] = name, renew_at, named_size
        self._names = names
        self._largest = [ProcessUse(pid, names[pid][0], size) for pid, size in largest]

    def _container_margin(self) -> int | None:
        """Bytes until we must act, if the container's limit would kill the worker and every job at once."""
        ceiling = self._ceiling
        if ceiling is None:
            return None
        self._container_use = ceiling.use()
        if not ceiling.kills_everything or self._container_use is None:
            return None
        container.show_size(self._reading.total)
        return ceiling.limit - _reserve(ceiling.limit) - self._container_use

    def _container_breach(self) -> Breach | None:
        ceiling = self._ceiling
        # A job too small to make room is spared. The use is read again last, since the largest job may
        # have gone, and its memory with it, while we looked for it.
        if not ceiling or self._reading.total < _reserve(ceiling.limit) or ceiling.can_swap():
            return None
        if ceiling.largest_guardian() != os.getpid() or self._container_has_room(ceiling):
            return None
        message = (
            f"The container was using {format_size(self._container_use or 0)} of its {format_size(ceiling.limit)}"
            f" limit, at which the kernel kills everything in it. This job was the largest, at "
            f"{format_size(self._reading.total)}, and was killed first."
        )
        return Breach(Ending(State.OOM, "container", message), kill=True)

    def _container_has_room(self, ceiling: container.Ceiling) -> bool:
        """With what the kernel would drop. Counting that takes long, so it is done only where it could decide."""
        lacking = -(self._container_margin() or 0)
        if not 0 <= lacking < ceiling.perhaps_freed():
            return lacking < 0
        if time.monotonic() >= self._recount_at or self._lazily_freed <= lacking:
            began = time.monotonic()
            self._lazily_freed = ceiling.lazily_freed(enough=_reserve(ceiling.limit))
            self._recount_at = time.monotonic() + _REST_FROM_COUNTING * (time.monotonic() - began)
        return self._lazily_freed > -(self._container_margin() or 0)

    def _kernel_kill(self, now: float) -> Breach | None:
        if self._cgroup:
            return self._certain_kill(now, self._cgroup) if self._cgroup.oom_kills() else None
        self._oom_kills.look(now)
        return None

    def _certain_kill(self, now: float, group: cgroup.JobCgroup) -> Breach:
        victim = self._oom_kills.certain_victim()
        if self._kernel_enforces and self.limits.max_memory and group.hit_own_limit():
            self.curve.add(now - self._started, self.limits.max_memory)
            return Breach(self._over_limit("Reached", victim), kill=True)
        message = f"{kernel_kill_text(victim, self._ceiling.limit if self._ceiling else None)}."
        return Breach(Ending(State.OOM, "kernel", message), kill=True)

    def note_final(self, summary: Summary | None) -> None:
        """Take the job's own last figure, which is the only one for a job too short to be sampled."""
        # The high-water mark shows what it has freed again. It counts mapped files too, so samples are preferred.
        is_short = self._samples < _FEW_SAMPLES
        own = self._footprint.added_by_root(summary, at_its_highest=is_short) if summary else None
        if own is not None and own >= (self.curve.peak or 0):
            self.curve.add(time.monotonic() - self._started, own)

    def facts(self, ended: float) -> dict[str, Any]:
        return {
            "oom_kill": self._oom_kills.suspected(ended),
            "oom_ruled_out": bool(self._cgroup) or self._oom_kills.ruled_out(ended),
            "container_limit": self._ceiling and self._ceiling.limit,
        }

    def evidence(self) -> dict[str, Any]:
        enforcement = self._cgroup.name if self._cgroup and self._kernel_enforces else "polling"
        return {
            "memory": self._reading.total if self._reading.by_pid else self.curve.peak,
            "peak_memory": self.curve.peak,
            "memory_limit": self.limits.max_memory,
            "soft_memory_limit": self.limits.soft_max_memory,
            "enforcement": enforcement if self.limits.max_memory else None,
            "memory_curve": self.curve.points,
            "processes": tuple(self._largest),
            "container_memory": self._container_use,
            "container_limit": self._ceiling and self._ceiling.limit,
        }

    def free(self) -> int:
        """What the host, or the container, could still give."""
        ceiling, available = self._ceiling, int(psutil.virtual_memory().available)
        return min(available, max(0, ceiling.limit - (self._container_use or 0))) if ceiling else available

    def epitaph(self) -> str | None:
        """What to add to the record if the whole container vanishes now."""
        if not self._ceiling or self._container_use is None:
            return None
        use, limit = self._container_use, self._ceiling.limit
        return (
            f"When last heard from, its container was using {format_size(use)} of its {format_size(limit)} "
            f"memory limit ({use / limit:.0%})."
        )

    def with_history(self, ending: Ending) -> Ending:
        """An `oom` of any kind in a process that was kept may be the doing of the jobs before."""
        if ending.state != State.OOM or self._already_held is None:
            return ending
        held = f"Its process already held {format_size(self._already_held)} of RAM from earlier jobs."
        return replace(ending, message=f"{ending.message} {held}")


def _reserve(limit: int) -> int:
    return max(min(96 << 20, limit // 8), min(limit // 50, 512 << 20))
