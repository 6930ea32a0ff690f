"""The guardian's watch on RAM: when to sample, and whether a limit or the kernel has struck."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import signal
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jobguard._model.records import ProcessUse
from jobguard._model.states import Ending, State
from jobguard._model.text import one_line
from jobguard._model.units import format_size
from jobguard._process import cgroup, container, inspection
from jobguard._process.memory import Curve, Meter, Reading
from jobguard._process.plan import Limits, Plan
from jobguard._process.tree import Tree
from jobguard._process.verdict import OomKill, victim_text

_FASTEST_GROWTH = 8e9  # bytes a second
_SHORTEST, _LONGEST = 0.005, 0.9
_FIRST_SAMPLE = 0.02  # a job that is over by then gives its own figure
_NEIGHBOURS_TURN = 1.2
_MOMENT = 0.1
_SHELL_SIZE = 2 << 20  # a shell that ends with its pipeline is not taken for the victim
_CGROUP_AGE = 0.1  # joining a cgroup can take 20 ms, which a job with no limit is spared until it lasts


@dataclass(frozen=True)
class Breach:
    cause: Ending
    kill: bool


@dataclass(frozen=True)
class _CountedKill:
    """An OOM kill somewhere in the container or on the host, just as the job's own process may have died."""

    number: int
    seen_at: float
    root: ProcessUse | None
    root_was_dying: bool


class MemoryWatch:
    def __init__(self, plan: Plan, tree: Tree, place: container.Place | None) -> None:
        self._plan, self._tree, self._place = plan, tree, place
        self._started = time.monotonic()
        self._meter = Meter(tree.root)
        self.inherited = inspection.resident(os.getpid())
        self.limits = Limits()
        self.next_sample = self._started + _FIRST_SAMPLE
        self.curve = Curve()
        self._reading = Reading(0, {})
        self._largest: list[ProcessUse] = []
        self._names: dict[int, tuple[str, float, int]] = {}
        self._cgroup: cgroup.JobCgroup | None = None
        self._cgroup_tried = not plan.cgroups
        self._kernel_enforces = False
        self._soft_passed = False
        self._container_use: int | None = None
        self._counter = container.OomCounter(place)
        self._kills = self._counter.read()
        self._mapped: dict[int, int] = {}
        self._vanished: tuple[float, range, ProcessUse | None] | None = None
        self._struck = False
        self._last_kill_at = -math.inf
        self._unexplained: list[_CountedKill] = []
        self._suspected: tuple[float, ProcessUse | None, bool] | None = None

    @cached_property
    def _ceiling(self) -> container.Ceiling | None:
        return container.ceiling(self._place)

    def set_limits(self, limits: Limits) -> None:
        self.limits = limits
        if threshold := min(filter(None, (limits.max_memory, limits.soft_max_memory)), default=None):
            self.next_sample = min(self.next_sample, time.monotonic() + max(_SHORTEST, threshold / _FASTEST_GROWTH))
        if limits.max_memory:
            self._join_cgroup()
        if self._cgroup and (limits.max_memory or self._kernel_enforces):
            with contextlib.suppress(OSError):  # polling holds the limit in any case
                self._kernel_enforces = False
                self._cgroup.limit(limits.max_memory)
                self._kernel_enforces = bool(limits.max_memory)

    def _join_cgroup(self) -> None:
        if self._cgroup_tried:
            return
        self._cgroup_tried = True
        with contextlib.suppress(cgroup.Unavailable):
            group = cgroup.JobCgroup(self._place, self._plan.worker_pid)
            try:
                for _ in range(2):  # the second pass catches what was forked during the first
                    group.admit(self._tree.pids())
                self._cgroup = group
            except OSError:
                group.remove()

    def check(self, now: float) -> Breach | None:
        """Called at every turn of the guardian. It samples when that is due."""
        if self._struck:  # the evidence stays as it was, and so does the size that other guardians see
            return None
        breach = self._kernel_kill(now)
        if not breach and now >= self.next_sample and self._tree.status is None:
            breach = self._sample(now)
        self._struck = bool(breach and breach.kill)
        return breach

    def _sample(self, now: float) -> Breach | None:
        age, limits = now - self._started, self.limits
        if age > _CGROUP_AGE:
            self._join_cgroup()
        soft = None if self._soft_passed else limits.soft_max_memory
        threshold = min(filter(None, (soft, limits.max_memory)), default=None)
        began = time.thread_time()
        pids = self._tree.pids()
        cost = (time.thread_time() - began) * 2  # the cheap counters cost about what the walk does
        before, reading = self._reading, self._meter.read(pids, threshold)
        if not reading.by_pid:
            self.next_sample = now + _SHORTEST
            return None
        # The victim of a kill that came during this reading is missing from it, and has to be named first.
        shrunk = reading.total < before.total or not before.by_pid.keys() <= reading.by_pid.keys()
        if shrunk and (breach := self._kernel_kill(time.monotonic())):
            return breach
        self._reading, self._mapped = reading, self._meter.mapped()
        self.curve.add(age, reading.total)
        self._name_largest(now)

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
        if ceiling.largest_guardian() != os.getpid() or (self._container_margin() or 0) > 0:
            return None
        message = (
            f"The container was using {format_size(self._container_use or 0)} of its {format_size(ceiling.limit)}"
            f" limit, at which the kernel kills everything in it. This job was the largest, at "
            f"{format_size(self._reading.total)}, and was killed first."
        )
        return Breach(Ending(State.OOM, "container", message), kill=True)

    def _kernel_kill(self, now: float) -> Breach | None:
        if self._cgroup:
            return self._certain_kill(now, self._cgroup) if self._cgroup.oom_kills() else None
        kills = self._counter.read()
        if kills is not None and self._kills is not None and kills > self._kills:
            self._last_kill_at = now
            self._look_for_victims(now, range(self._kills + 1, kills + 1)[-8:])
        self._kills = kills
        if self._unexplained and self._root_was_killed():
            for kill in self._unexplained:
                if (kill.root_was_dying or now - kill.seen_at < _MOMENT) and self._counter.claim(kill.number):
                    self._suspected = now, kill.root, True
                    break
            self._unexplained = []
        if self._vanished and (now - self._vanished[0] > _NEIGHBOURS_TURN or self._tree.status is not None):
            self._claim_for_vanished()
        return None

    def _look_for_victims(self, now: float, numbers: range) -> None:
        """The kernel counts a kill as it sends the signal, so a process that ends later was not the victim."""
        root = self._tree.root
        fates = {pid: inspection.was_killed(pid) for pid in {root, *self._mapped}}
        root_was_dying = fates.pop(root) is not False
        # Of one that has been reaped we know only its size, and the kernel goes for the largest.
        large = max(self._mapped.values(), default=0) // 2
        victims = [pid for pid, killed in fates.items() if killed or (killed is None and self._mapped[pid] >= large)]
        unexplained = [_CountedKill(number, now, self._victim([root]), root_was_dying) for number in numbers]
        self._unexplained = [*self._unexplained, *unexplained][-8:]
        # A killed root takes its children's pipes along, so it is the better explanation.
        if victims and not self._root_was_killed():
            self._vanished = now, numbers, self._victim(victims)
            if any(fates[pid] for pid in victims):
                self._claim_for_vanished()

    def _claim_for_vanished(self) -> None:
        """A process that is merely gone may have ended by itself, so the job beside us gets to claim first."""
        if self._vanished and any(map(self._counter.claim, self._vanished[1])):
            self._suspected = self._vanished[0], self._vanished[2], False
        self._vanished = None

    def _root_was_killed(self) -> bool:
        status = self._tree.status
        if status is None:
            return bool(inspection.was_killed(self._tree.root))
        return os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGKILL

    def _victim(self, pids: list[int]) -> ProcessUse | None:
        return next((process for process in self._largest if process.pid in pids), None)

    def _is_victim(self, process: ProcessUse) -> bool:
        """A victim that grew between two samples was not the largest in the last, or not in it at all."""
        if process.pid == self._tree.root:
            return self._root_was_killed()
        killed = inspection.was_killed(process.pid)
        return process.memory > _SHELL_SIZE if killed is None else killed

    def _certain_kill(self, now: float, group: cgroup.JobCgroup) -> Breach:
        victim = next(filter(self._is_victim, self._largest), None)
        if self._kernel_enforces and self.limits.max_memory and group.hit_own_limit():
            self.curve.add(now - self._started, self.limits.max_memory)
            return Breach(self._over_limit("Reached", victim), kill=True)
        limit = f" (limit {format_size(self._ceiling.limit)})" if self._ceiling else ""
        message = f"The kernel killed {victim_text(victim)} because the machine or container{limit} ran out of memory."
        return Breach(Ending(State.OOM, "kernel", message), kill=True)

    def note_final(self, anonymous: int | None) -> None:
        """Take the job's own last figure, which is the only one for a job too short to be sampled."""
        if anonymous is not None and self.inherited:
            own = max(mmap.PAGESIZE, anonymous - self.inherited.anonymous)  # the pages it has copied don't show
            if own >= (self.curve.peak or 0):
                self.curve.add(time.monotonic() - self._started, own)

    def facts(self, ended: float) -> dict[str, Any]:
        kill = None
        if self._suspected and self._counter.scope:
            when, victim, of_root = self._suspected
            kill = OomKill(self._counter.scope, victim, of_root, ended - when)
        return {
            "oom_kill": kill,
            "oom_ruled_out": bool(self._cgroup or (self._counter.scope and ended - self._last_kill_at > _MOMENT * 10)),
            "container_limit": self._ceiling and self._ceiling.limit,
        }

    def evidence(self) -> dict[str, Any]:
        enforcement = self._cgroup.name if self._cgroup and self._kernel_enforces else "polling"
        return {
            "memory": self._reading.total if self._reading.by_pid else self.curve.peak,
            "peak_memory": self.curve.peak,
            "memory_limit": self.limits.max_memory,
            "enforcement": enforcement if self.limits.max_memory else None,
            "memory_curve": self.curve.points,
            "processes": tuple(self._largest),
            "container_memory": self._container_use,
            "container_limit": self._ceiling and self._ceiling.limit,
        }

    def epitaph(self) -> str | None:
        """What to add to the record if the whole container vanishes now."""
        if not self._ceiling or self._container_use is None:
            return None
        use, limit = self._container_use, self._ceiling.limit
        return (
            f"When last heard from, its container was using {format_size(use)} of its {format_size(limit)} "
            f"memory limit ({use / limit:.0%})."
        )

    def close(self) -> None:
        container.hide_size()
        if self._cgroup:
            self._cgroup.remove()


def _reserve(limit: int) -> int:
    return max(min(96 << 20, limit // 8), min(limit // 50, 512 << 20))
