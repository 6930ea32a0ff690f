"""Adding up what the runs of a span did, from their digests, in the reader's thread."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timezone

from jobguard._model.states import NOT_RAM
from jobguard._model.usage import Loss, Peak, Usage, UsageRow
from jobguard._store import digests, indexes, listing, walking
from jobguard._store.outages import reaching
from jobguard._store.store import Store

_MARGIN = 1.25  # over a need that has been measured
_AFTER_RUNNING_OUT = 2

# These are JSON arrays from lua/0_digest.lua, in which what is unknown is false. There may be 100,000 of them, so they
# are unpacked where they are used.
_Attempt = tuple[str, str, float, float, float, float, int, int, int, int, str]
"""State, reason, start, end, when it was last known alive, GPUs, peak and limit of RAM, those of a GPU, and host."""
_Run = tuple[str, list[str], float, float, int, list[float] | None, list[tuple[int, float, _Attempt]]]
"""Name, tags, creation, end, count of attempts, times of resumes, and the kept attempts by number and last save."""


@dataclass(slots=True)
class _PeakTally:
    size: int = 0
    ran_out: int = 0
    succeeded: bool = False
    at: float = 0
    limit: int | None = None

    def note(self, state: str, started: float, size: int, limit: int, *, ran_out: bool) -> None:
        if not size:
            return
        if size > self.size:
            self.size = size
        if ran_out and size > self.ran_out:
            self.ran_out = size
        if state == "succeeded":
            self.succeeded = True
        if started > self.at:
            self.at, self.limit = started, int(limit) or None  # cjson writes one of over 14 digits as a float

    def add(self, other: _PeakTally) -> None:
        self.size, self.ran_out = max(self.size, other.size), max(self.ran_out, other.ran_out)
        self.succeeded = self.succeeded or other.succeeded
        if other.at > self.at:
            self.at, self.limit = other.at, other.limit

    def peak(self, *, suggests: bool) -> Peak | None:
        if not self.size:
            return None
        is_cut_off = self.ran_out == self.size
        # With neither a success nor an OOM, no attempt has shown what a whole run takes.
        factor = _AFTER_RUNNING_OUT if is_cut_off else _MARGIN if self.succeeded or self.ran_out else None
        return Peak(self.size, is_cut_off, self.limit, _rounded_up(factor * self.size) if factor and suggests else None)


@dataclass(slots=True)
class _Tally:
    jobs: int = 0
    attempts: int = 0
    ran: float = 0
    gpu: float = 0
    waited: float = 0
    losses: dict[tuple[str, str], tuple[int, float, float]] = field(default_factory=dict)
    """Attempts, run time and GPU time, by state and reason."""
    ram: _PeakTally = field(default_factory=_PeakTally)
    vram: _PeakTally = field(default_factory=_PeakTally)

    def lose(self, cause: tuple[str, str], attempts: int, ran: float, gpu: float) -> None:
        before = self.losses.get(cause, (0, 0, 0))
        self.losses[cause] = before[0] + attempts, before[1] + ran, before[2] + gpu

    def add(self, other: _Tally) -> None:
        self.jobs += other.jobs
        self.attempts += other.attempts
        self.ran += other.ran
        self.gpu += other.gpu
        self.waited += other.waited
        for cause, sums in other.losses.items():
            self.lose(cause, *sums)
        self.ram.add(other.ram)
        self.vram.add(other.vram)

    def row(self, key: str | None, *, suggests: bool) -> UsageRow:
        losses = [
            Loss(state, reason or None, attempts, round(ran, 3), round(gpu, 3))
            for (state, reason), (attempts, ran, gpu) in self.losses.items()
        ]
        return UsageRow(
            key=key,
            jobs=self.jobs,
            attempts=self.attempts,
            run_time=round(self.ran, 3),
            gpu_time=round(self.gpu, 3),
            lost_time=round(sum(loss.run_time for loss in losses), 3),
            lost_gpu_time=round(sum(loss.gpu_time for loss in losses), 3),
            waiting_time=round(self.waited, 3),
            losses=tuple(sorted(losses, key=lambda loss: (-loss.gpu_time, -loss.run_time, loss.state))),
            memory=self.ram.peak(suggests=suggests),
            gpu_memory=self.vram.peak(suggests=suggests),
        )


def _rounded_up(size: float) -> int:
    """To a size that people would type: whole MiB, tens of them, half a GiB, or whole GiB."""
    mebibytes = size / 2**20
    step = 1 if mebibytes < 100 else 10 if mebibytes < 1000 else 512 if mebibytes < 10 * 1024 else 1024
    return int(-(-mebibytes // step)) * step * 2**20


class _Sums:
    """The tallies of a span, by name, by host, or by all of a run's tags together."""

    def __init__(self, by: str, since: float, until: float) -> None:
        self._by, self._since, self._until = by, since, until
        self.tallies = defaultdict[str | tuple[str, ...], _Tally](_Tally)
        self.jobs = 0

    def _within(self, start: float, end: float) -> float:
        start, end = start if start > self._since else self._since, end if end < self._until else self._until
        return end - start if end > start else 0

    def add(self, run: _Run) -> None:
        name, tags, created, ended, count, resumes, attempts = run
        group = name if self._by == "name" else tuple(tags) if self._by == "tag" else ""
        if count == 1 and attempts and resumes is None and self._since < created < ended <= self._until:
            state, _, started, _, until, gpus, peak, limit, gpu_peak, gpu_limit, host = attempts[0][2]
            # Most runs are one success within the span. With nothing to clip or to lose, they take a third of the time.
            if state == "succeeded" and created <= started <= until:
                tally = self.tallies[host if self._by == "host" else group]
                self.jobs, tally.jobs, tally.attempts = self.jobs + 1, tally.jobs + 1, tally.attempts + 1
                tally.ran += until - started
                tally.gpu += (until - started) * gpus
                tally.waited += started - created
                tally.ram.note(state, started, peak, limit, ran_out=False)
                if gpu_peak:
                    tally.vram.note(state, started, gpu_peak, gpu_limit, ran_out=False)
                return
        met: set[str | tuple[str, ...]] = set()
        # When the wait for the next attempt began, or 0 if that is not known.
        free_at, last = created if resumes is None else 0, 0
        for number, saved, attempt in attempts:
            if number > last + 1:  # the one before is no longer kept
                free_at = 0
            started, alive_until = attempt[2], attempt[4] or self._until
            if alive_until > self._since and started <= self._until:
                met.add(key := attempt[-1] if self._by == "host" else group)
                if resumes:  # a job that lay ended until someone resumed it was not waiting
                    free_at = max([free_at, *(at for at in resumes if at <= started)])
                self._add_attempt(self.tallies[key], attempt, free_at or started, saved)
            free_at, last = attempt[3], number
        # It waits now, or it ended as it waited.
        waited = self._within(max(free_at, created), ended or self._until) if free_at or not count else 0
        if waited > 0.001 or (not count and created <= self._until):
            met.add(group)
            self.tallies[group].waited += waited
        for key in met:
            self.tallies[key].jobs += 1
        self.jobs += bool(met)

    def _add_attempt(self, tally: _Tally, attempt: _Attempt, free_at: float, saved: float) -> None:
        state, reason, started, ended, alive_until, gpus, peak, limit, gpu_peak, gpu_limit, _ = attempt
        ran, is_oom = self._within(started, alive_until or self._until), state == "oom"
        tally.attempts += 1
        tally.ran += ran
        tally.gpu += ran * gpus
        tally.waited += self._within(free_at, started)
        if is_oom and reason == "limit":  # the last sample may be from some time before the kill
            peak = max(peak, limit)
        tally.ram.note(state, started, peak, limit, ran_out=is_oom and reason not in NOT_RAM)
        if gpu_peak:
            tally.vram.note(state, started, gpu_peak, gpu_limit, ran_out=is_oom and reason == "gpu")
        if ended and state != "succeeded":
            lost = self._within(max(started, saved), alive_until)
            tally.lose((state, reason or ""), 1, lost, lost * gpus)


def read(store: Store, seconds: float, by: str) -> Usage:
    until = listing.clock(store)
    since = max(0, until - seconds)
    sums = _Sums(by, since, until)
    with reaching(store.redis):
        # The live ones are read first, so that one which ends meanwhile is met again rather than missed.
        runs = [
            run for state in indexes.LIVE_IN_TURN for run in walking.runs(store, indexes.every_group(store, [state]))
        ]
        runs += walking.runs(store, indexes.every_group(store, indexes.ENDED, since), since)
        for run in filter(None, digests.read(store, list(dict.fromkeys(runs)), "usage")):
            sums.add(run)
    tallies, total = defaultdict[str, _Tally](_Tally), _Tally()
    for group, tally in sums.tallies.items():
        total.add(tally)
        for key in [group] if isinstance(group, str) else group or [""]:
            tallies[key].add(tally)
    total.jobs = sums.jobs
    # A host's jobs have nothing in common, and neither have those with no tag, so no one limit suits them.
    rows = [tally.row(key or None, suggests=bool(key) and by != "host") for key, tally in tallies.items()]
    rows.sort(key=lambda row: (-row.gpu_time, -row.run_time, row.key or ""))
    start, end = (datetime.fromtimestamp(moment, timezone.utc) for moment in (since, until))
    return Usage(by, start, end, tuple(rows), total.row(None, suggests=False))
