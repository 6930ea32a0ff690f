"""The CPU and the memory that supervising one running job takes."""

import time
from typing import Any

import psutil

from benchmarks.setting import rigs, show
from tests.apps import jobs
from tests.support.nvml import StandIn

SETTLE, WINDOW = 20, 30
FAR, NEAR = (100, 0, "8GiB"), (3815, 4, "4.2GB")
# The queue, the job's MiB, loaders and limit, the cgroups setting, and the GPU options if there is an NVML.
CASES = {
    "far from the limit, RQ": ("rq", FAR, "off", None),
    "far from the limit, Celery": ("celery", FAR, "off", None),
    "far from the limit, RQ, cgroups allowed": ("rq", FAR, "on", None),
    "far from the limit, RQ, NVML's stand-in": ("rq", FAR, "off", {}),
    "the same with max_gpu_memory": ("rq", FAR, "off", {"max_gpu_memory": "8GiB"}),
    "4 GB and four loaders under 4.2 GB, RQ": ("rq", NEAR, "off", None),
}


def _cpu(processes: list[psutil.Process]) -> float:
    """By their CPU clocks, which count ended threads too. The id is as clock_getcpuclockid makes it."""
    return sum(time.clock_gettime((~process.pid << 3) | 2) for process in processes)


def _measure(make: Any, title: str, kind: str, job: tuple[int, int, str], cgroups: str, gpu: Any) -> None:
    rig, idle_rig = make(kind), make(kind)
    env = StandIn(rig.folder).env if gpu is not None else {}
    worker, idle = rig.start_worker(JOBGUARD_CGROUPS=cgroups, **env), idle_rig.start_worker()
    workers = worker.family()
    job_id = rig.submit(jobs.call, "benchmarks.jobs:sit", *job[:2], max_memory=job[2], **(gpu or {}))
    root = psutil.Process(rig.noted("started")["pid"])
    time.sleep(SETTLE)
    others = {*workers, root, *root.children()}
    helpers = [process for process in psutil.Process(worker.pid).children(recursive=True) if process not in others]
    groups = helpers, workers, idle.family()
    before = [_cpu(group) for group in groups]
    time.sleep(WINDOW)
    after = [_cpu(group) for group in groups]
    in_helpers, in_worker, when_idle = ((end - start) / WINDOW for start, end in zip(before, after, strict=True))
    record = rig.client.get(job_id)
    assert record.state == "running", record.message
    added = in_worker - when_idle
    private = sum(process.memory_full_info().uss for process in helpers) / 1e6
    show(
        f"{title} ({record.attempts[0].evidence.enforcement})",
        f"{in_helpers + added:.2%} of a core (worker {added:.2%}), {private:.1f} MB in {len(helpers)} process(es)",
    )
    for program in (worker, idle):
        program.kill_all()


def _idle(make: Any) -> None:
    """What the figures above leave out, since it doesn't depend on the jobs."""
    pairs = {"RQ": (make("rq"), make("rq-stock")), "Celery": (make("celery"), make("celery", only_plain_tasks=True))}
    workers = [rig.start_worker() for pair in pairs.values() for rig in pair]
    time.sleep(SETTLE)
    families = [worker.family() for worker in workers]
    before = [_cpu(family) for family in families]
    time.sleep(WINDOW)
    shares = [(_cpu(family) - start) / WINDOW for family, start in zip(families, before, strict=True)]
    for name, ours, stock in zip(pairs, shares[::2], shares[1::2], strict=True):
        show(f"an idle worker, {name}", f"{ours:.2%} of a core, and {stock:.2%} without jobguard")


def main() -> None:
    with rigs() as make:
        for title, case in CASES.items():
            _measure(make, title, *case)
        _idle(make)
