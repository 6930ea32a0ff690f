"""The time that one no-op job takes, against a stock RQ `Worker`."""

import signal
import statistics
import time
from typing import Any

from benchmarks import bare
from benchmarks.setting import median_ratio, rigs, show
from tests.support.waiting import until

JOBS, ROUNDS = 50, 7
LIMITED = {"JOBGUARD_MAX_MEMORY": "8GiB"}
CONTENDERS = {
    "stock RQ Worker": ("rq-stock", {}),
    "jobguard on RQ": ("rq", {}),
    "jobguard on Celery": ("celery", {}),
    "jobguard on RQ, max_memory by polling": ("rq", {**LIMITED, "JOBGUARD_CGROUPS": "off"}),
    "jobguard on RQ, max_memory by a cgroup if there is one": ("rq", LIMITED),
}


def drain(rig: Any, worker: Any, count: int, task: str = "nothing") -> float:
    """Fill the queue while the worker is frozen, and time the worker from its first result to its last."""
    worker.signal(signal.SIGSTOP)
    if rig.kind == "celery":
        job_ids = [rig.app.tasks[task].delay().id for _ in range(count + 1)]
    else:
        job_ids = [rig.queue.enqueue(bare.nothing).id for _ in range(count + 1)]
    worker.signal(signal.SIGCONT)
    while not rig.FINAL.get(rig.status(job_ids[-1])):
        time.sleep(0.2)
    until(lambda: all(rig.settled(job_id) == "ok" for job_id in job_ids))
    if rig.kind == "celery":
        ends = [rig.app.AsyncResult(job_id).date_done for job_id in (job_ids[0], job_ids[-1])]
    else:
        ends = [rig.job(job_id).ended_at for job_id in (job_ids[0], job_ids[-1])]
    return (ends[1] - ends[0]).total_seconds() / count


def _compare(title: str, preload: bool) -> None:
    with rigs() as make:
        contenders, workers = {}, {}
        for name, (kind, env) in CONTENDERS.items():
            if preload and env:
                continue
            rig = contenders[name] = make(kind)
            if kind == "celery":
                workers[name] = rig.start_worker(TEST_PRELOAD="torch" if preload else "", **env)
            else:
                workers[name] = rig.start_worker(*(["-c", "benchmarks.preloaded"] if preload else []), **env)
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(ROUNDS):
            for name, rig in contenders.items():
                times[name].append(drain(rig, workers[name], JOBS // 2 if preload else JOBS))
    for name, measured in times.items():
        ratio = median_ratio(measured, times["stock RQ Worker"])
        show(f"{title}: {name}", f"{statistics.median(measured) * 1000:.1f} ms, {ratio:.2f}x")


def main() -> None:
    _compare("No-op job", preload=False)
    _compare("No-op job, torch preloaded", preload=True)
