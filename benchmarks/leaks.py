"""A worker's memory, descriptors and threads over 10,000 jobs."""

from typing import Any

import psutil

from benchmarks.per_job import drain
from benchmarks.setting import rigs, show

WARM_UP, JOBS = 1000, 10_000


def _held(worker: Any) -> str:
    main = psutil.Process(worker.pid)
    processes = [main, *(child for child in main.children() if child.name() == main.name())]
    memory = sum(process.memory_info().rss for process in processes) / 1e6
    descriptors, threads = sum(p.num_fds() for p in processes), sum(p.num_threads() for p in processes)
    return f"{memory:.1f} MB, {descriptors} descriptors, {threads} threads"


def main() -> None:
    for kind in ("rq", "celery"):
        with rigs() as make:
            rig = make(kind)
            worker = rig.start_worker()
            drain(rig, worker, WARM_UP)
            show(f"{kind}: after {WARM_UP:,} jobs", _held(worker))
            for _ in range(JOBS // 1000):
                drain(rig, worker, 1000)
            show(f"{kind}: after {JOBS:,} more", _held(worker))
