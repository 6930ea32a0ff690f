"""The CPU and the memory that supervising one running job takes."""

import time
from typing import Any

import psutil

from benchmarks.setting import rigs, show
from tests.apps import jobs

SETTLE, WINDOW = 20, 60


def _cpu(pid: int) -> float:
    """The process's CPU clock, which counts its ended threads too. The id is as clock_getcpuclockid makes it."""
    return time.clock_gettime((~pid << 3) | 2)


def _measure(make: Any, title: str, mebibytes: int, loaders: int, limit: str, cgroups: str) -> None:
    rig, idle_rig = make("rq"), make("rq")
    worker, idle = rig.start_worker(JOBGUARD_CGROUPS=cgroups), idle_rig.start_worker()
    job_id = rig.submit(jobs.call, "benchmarks.jobs:sit", mebibytes, loaders, max_memory=limit)
    guardian = rig.noted("started")["parent"]
    time.sleep(SETTLE)
    before = _cpu(guardian), _cpu(worker.pid), _cpu(idle.pid)
    time.sleep(WINDOW)
    after = _cpu(guardian), _cpu(worker.pid), _cpu(idle.pid)
    in_guardian, in_worker, when_idle = ((end - start) / WINDOW for start, end in zip(before, after, strict=True))
    record = rig.client.get(job_id)
    assert record.state == "running", record.message
    added = in_worker - when_idle
    path = record.attempts[0].evidence.enforcement
    show(f"CPU, {title} ({path})", f"{in_guardian + added:.2%} (guardian {in_guardian:.2%}, worker {added:.2%})")
    show("  the guardian's private memory", f"{psutil.Process(guardian).memory_full_info().uss / 1e6:.1f} MB")
    for program in (worker, idle):
        program.kill_all()


def main() -> None:
    with rigs() as make:
        _measure(make, "100 MiB under an 8 GiB limit", 100, 0, "8GiB", "off")
        _measure(make, "4 GB and four loaders under a 4.2 GB limit", 3815, 4, "4.2GB", "off")
