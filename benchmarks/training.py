"""A PyTorch training loop with two loaders, guarded against unguarded.

A shared machine's speed drifts by far more than 1% within seconds, so the two sides take turns of a tenth of a second.
Cores differ too, so all is held to one. That is the worst case: supervision has no core to spare. There
are two comparisons, each with a control whose sides are alike:

- Two loops, each frozen with its worker during the other's turn. Processes differ by a few percent by chance.
- One guarded loop, which in every other turn has its worker and guardian frozen, and makes no calls to jobguard.
  Leaving out only the calls shows their part.
"""

import contextlib
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psutil

from benchmarks.setting import rigs, show
from tests.apps import jobs

TURN, TURNS = 0.1, 50
THAWING = 0.01  # left out of each turn, since a thaw wakes every thread
ROUNDS_OF_TWO, ROUNDS_OF_ONE = 5, 12
# Otherwise the chance layout of its heap decides how often a process returns its tensors' pages to the kernel.
STEADY = {"MALLOC_MMAP_THRESHOLD_": 32 << 20, "MALLOC_TRIM_THRESHOLD_": 1 << 30, "PYTHONHASHSEED": 0}

Turn = Callable[[], tuple[float, int]]


def _signal(processes: Sequence[psutil.Process], signum: int) -> None:
    for process in processes:
        process.send_signal(signum)


class _Loop:
    def __init__(self, make: Any, *, guarded: bool) -> None:
        self.rig = make("rq" if guarded else "rq-stock")
        self.worker = self.rig.start_worker(wait=False, **STEADY)
        os.sched_setaffinity(self.worker.pid, {max(os.sched_getaffinity(0))})
        task = "guarded" if guarded else "plain"
        self.job_id = self.rig.submit(jobs.call, "benchmarks.jobs:train", task=task, max_memory="8GiB")
        root = psutil.Process(self.rig.noted("started"))
        self.everything = self.worker.family()
        self.supervision = list(set(self.everything) - {root, *root.children()})
        self._call_jobguard(guarded)

    def _steps(self) -> int:
        return int.from_bytes((self.rig.folder / "steps").read_bytes(), "little")

    def _call_jobguard(self, wanted: bool) -> None:
        with open(self.rig.folder / "calls", "r+b") as switch:
            switch.write(bytes([wanted]))

    def turn(self) -> tuple[float, int]:
        time.sleep(THAWING)
        began, steps = time.perf_counter(), self._steps()
        time.sleep(TURN)
        return time.perf_counter() - began, self._steps() - steps

    def thawed_turn(self) -> tuple[float, int]:
        _signal(self.everything, signal.SIGCONT)
        try:
            return self.turn()
        finally:
            _signal(self.everything, signal.SIGSTOP)

    def silent_turn(self) -> tuple[float, int]:
        self._call_jobguard(False)
        try:
            return self.turn()
        finally:
            self._call_jobguard(True)

    def unsupervised_turn(self) -> tuple[float, int]:
        _signal(self.supervision, signal.SIGSTOP)
        try:
            return self.silent_turn()
        finally:
            _signal(self.supervision, signal.SIGCONT)


def _ratio(ours: Turn, peer: Turn) -> float:
    """Of the time that a step takes."""
    sides = zip(*((ours(), peer()) for _ in range(TURNS)), strict=True)
    one, other = (sum(took for took, _ in turns) / sum(steps for _, steps in turns) for turns in sides)
    return one / other


@contextlib.contextmanager
def _loop(*, guarded: bool) -> Iterator[_Loop]:
    with rigs() as make:
        yield (loop := _Loop(make, guarded=guarded))
        assert loop.rig.status(loop.job_id) == "started"


def _against_another(*, guarded: bool) -> float:
    with _loop(guarded=guarded) as ours:
        _signal(ours.everything, signal.SIGSTOP)
        with _loop(guarded=False) as peer:
            _signal(peer.everything, signal.SIGSTOP)
            return _ratio(ours.thawed_turn, peer.thawed_turn)


def _report(title: str, rounds: list[dict[str, float]]) -> None:
    for name in rounds[0]:
        low, median, high = statistics.quantiles(ratios[name] for ratios in rounds)
        show(f"{title}: {name}", f"{median:.3f}x (middle half {low:.3f} to {high:.3f})")


def main() -> None:
    with _loop(guarded=True) as loop:
        pairs = {
            "guarded": (loop.turn, loop.unsupervised_turn),
            "the calls' part in that": (loop.turn, loop.silent_turn),
            "control": (loop.turn, loop.turn),
        }
        _report("One loop", [{name: _ratio(*pair) for name, pair in pairs.items()} for _ in range(ROUNDS_OF_ONE)])
    sides = {"guarded": True, "control": False}
    rounds = [
        {name: _against_another(guarded=guarded) for name, guarded in sides.items()} for _ in range(ROUNDS_OF_TWO)
    ]
    _report("Two loops", rounds)
