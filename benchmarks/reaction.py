"""How quickly jobguard reacts: to a cancel, to a job that outgrows its limit, and to a killed container."""

import statistics
import time
from typing import Any

from benchmarks.setting import rigs, show
from tests.apps import jobs

CANCELS, OVERSHOOTS, KILLS = 200, 15, 5
LIMIT = 500 * jobs.MIB


def _calls(rig: Any) -> None:
    costs = rig.result(rig.submit(jobs.call, "benchmarks.jobs:time_calls"))
    show("One should_stop()", f"{costs['should_stop'] * 1e9:.0f} ns")
    show("One progress()", f"{costs['progress'] * 1e6:.1f} us")


def _cancels(rig: Any) -> None:
    delays = []
    for number in range(1, CANCELS + 1):
        job_id = rig.submit(jobs.call, "benchmarks.jobs:await_stop", task="declared", max_memory=None)
        rig.noted("started", number)
        asked = time.monotonic()
        rig.client.cancel(job_id)
        time.sleep(0.02)  # so that our polling doesn't compete with what we are timing
        delays.append((rig.noted("told", number) - asked) * 1000)
        rig.wait(job_id)
    p99 = statistics.quantiles(delays, n=100)[98]
    show(f"cancel() until should_stop(), {rig.kind}", f"median {statistics.median(delays):.1f} ms, p99 {p99:.1f} ms")


def _overshoot(rig: Any, cgroups: str, loaders: int) -> None:
    worker = rig.start_worker(JOBGUARD_CGROUPS=cgroups)
    over: dict[str, list[float]] = {"allocated": [], "recorded peak": []}
    for _ in range(OVERSHOOTS):
        job_id = rig.submit(jobs.call, "benchmarks.jobs:allocate", 2000, loaders, max_memory=LIMIT)
        record = rig.wait(job_id)
        assert record.state == "oom", record.message
        allocated = int.from_bytes((rig.folder / "allocated").read_bytes(), "little")
        for sizes, size in zip(over.values(), (allocated, record.peak_memory), strict=True):
            sizes.append(max(0, size - LIMIT) / 1e6)
    path = record.attempts[0].evidence.enforcement
    for what, sizes in over.items():
        figures = f"median {statistics.median(sizes):.0f} MB, worst {max(sizes):.0f} MB"
        show(f"Overshoot of 500 MiB ({path}, {loaders} forked loaders): {what}", figures)
    worker.kill_all()


def _kills(rig: Any) -> None:
    delays = []
    for number in range(1, KILLS + 1):
        worker, job_id = rig.start_worker(), rig.submit(jobs.hold)
        rig.noted("started", number)
        time.sleep(1 + number / KILLS)  # to fall at different points between two heartbeats
        killed = time.monotonic()
        worker.kill_all()
        assert rig.wait(job_id).state == "aborted"
        delays.append(time.monotonic() - killed)
    show("Container killed until `aborted`", f"median {statistics.median(delays):.1f} s, worst {max(delays):.1f} s")


def _orphans(rig: Any) -> None:
    delays = []
    for number in range(1, KILLS + 1):
        worker = rig.start_worker()
        job_id = rig.submit(jobs.call, "benchmarks.jobs:await_stop")
        rig.noted("started", number)
        killed = time.monotonic()
        worker.process.kill()
        delays.append((rig.noted("told", number) - killed) * 1000)
        rig.wait(job_id)
        worker.kill_all()
    show(f"Worker killed until should_stop(), {rig.kind}", f"worst {max(delays):.0f} ms")


def main() -> None:
    with rigs() as make:
        for kind in ("rq", "celery"):
            rig = make(kind)
            worker = rig.start_worker()
            _cancels(rig)
            if kind == "rq":
                _calls(rig)
            worker.kill_all()
        for cgroups in ("off", "on"):
            for loaders in (0, 4):
                _overshoot(make("rq"), cgroups, loaders)
        _kills(make("rq"))
        for kind in ("rq", "rq-stock", "celery"):
            _orphans(make(kind))
