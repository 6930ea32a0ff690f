"""Where a no-op job's time goes: the forks alone, and the page faults and CPU time of whole jobs."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.per_job import drain
from benchmarks.setting import rigs, show

FORKS, JOBS, ROUNDS = 300, 200, 5

# Runs in an interpreter of its own, which has loaded what a worker has and no more.
_FLOOR = """
import os, sys, time
import jobguard.rq, rq.cli

def fork(depth):
    if pid := os.fork():
        os.waitpid(pid, 0)
        return
    if depth > 1:
        fork(depth - 1)
    os._exit(0)

began = time.perf_counter()
for _ in range(int(sys.argv[2])):
    fork(int(sys.argv[1]))
print((time.perf_counter() - began) / int(sys.argv[2]))
"""


def _floor(depth: int) -> float:
    return float(subprocess.check_output([sys.executable, "-c", _FLOOR, str(depth), str(FORKS)]))


def _spent(pid: int) -> tuple[int, float, float]:
    """The page faults, user seconds and kernel seconds of a process and of all that it has waited for."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    faults, child_faults, _, _, user, kernel, child_user, child_kernel = map(int, fields[7:15])
    tick = os.sysconf("SC_CLK_TCK")
    return faults + child_faults, (user + child_user) / tick, (kernel + child_kernel) / tick


def main() -> None:
    floors = [(_floor(1), _floor(2)) for _ in range(ROUNDS)]
    one, two = (statistics.median(times) * 1000 for times in zip(*floors, strict=True))
    show("Forks and exits with nothing in between", f"one {one:.1f} ms, two {two:.1f} ms")
    with rigs() as make:
        contenders = {"stock RQ Worker": make("rq-stock"), "jobguard on RQ": make("rq")}
        workers = {name: rig.start_worker() for name, rig in contenders.items()}
        costs: dict[str, list[list[float]]] = {name: [] for name in contenders}
        for _ in range(ROUNDS):
            for name, rig in contenders.items():
                before = _spent(workers[name].pid)
                wall = drain(rig, workers[name], JOBS)
                time.sleep(0.2)  # for the last job's processes to be waited for
                after = _spent(workers[name].pid)
                costs[name].append(
                    [wall, *((end - start) / (JOBS + 1) for start, end in zip(before, after, strict=True))]
                )
    for name, rounds in costs.items():
        wall, faults, user, kernel = (statistics.median(values) for values in zip(*rounds, strict=True))
        cpu = f"{user * 1000:.1f} ms in user code, {kernel * 1000:.1f} ms in the kernel"
        show(f"No-op job: {name}", f"{wall * 1000:.1f} ms; {faults:.0f} page faults; {cpu}")
