"""A worker's memory, descriptors and threads over 10,000 jobs."""

from typing import Any

import psutil

from benchmarks.per_job import drain
from benchmarks.setting import rigs, show
from tests.apps import jobs

BATCH, JOBS = 1000, 10_000


def _held(worker: Any) -> str:
    main = psutil.Process(worker.pid)
    processes = [main, *(child for child in main.children() if child.name() == main.name())]
    memory = sum(process.memory_info().rss for process in processes) / 1e6
    descriptors, threads = sum(p.num_fds() for p in processes), sum(p.num_threads() for p in processes)
    return f"{memory:.1f} MB, {descriptors} descriptors, {threads} threads"


def _work(rig: Any, worker: Any) -> None:
    """One batch: 20 jobs each that raise, crash and are retried, and are cancelled as they run, all with a hook."""
    hooks = len(rig.lines("on_end"))
    for _ in range(20):
        rig.submit(jobs.fail)
        rig.submit(jobs.segfault, retry_on={"crashed": 1})
        job_id = rig.submit(jobs.cooperate)
        rig.reached(job_id, lambda record: record.state == "running")
        rig.client.cancel(job_id)
    rig.noted("on_end", hooks + 60)
    drain(rig, worker, BATCH - 61)


def main(kinds: tuple[str, ...] = ("rq", "celery")) -> None:
    for kind in kinds:
        with rigs() as make:
            rig = make(kind)
            worker = rig.start_worker()
            for done in range(BATCH, BATCH + JOBS + 1, BATCH):  # the first batch warms up
                _work(rig, worker)
                show(f"{kind}: after {done:,} jobs", _held(worker))
