"""The CPU and the memory that supervision takes in one slot: while a job runs, and while it waits for one."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from benchmarks.setting import guardians, queue_processes, rigs, show, start_worker
from jobguard._process.watching import gpu_census
from tests.apps import jobs
from tests.support.nvml import StandIn

SETTLE, WINDOW = 20, 30
QUEUES = {"RQ": "rq", "Celery": "celery"}


@dataclass(frozen=True)
class Case:
    kind: str = "rq"
    mebibytes: int = 100
    loaders: int = 0
    max_memory: str = "8GiB"
    cgroups: str = "off"
    torch: bool = False
    gpu: Mapping[str, str] | None = None
    """The job's GPU options, if there is to be an NVML."""


CASES = {
    "far from the limit, RQ": Case(),
    "far from the limit, Celery": Case("celery"),
    "far from the limit, RQ, cgroups allowed": Case(cgroups="on"),
    "far from the limit, RQ, torch preloaded": Case(torch=True),
    "far from the limit, Celery, torch preloaded": Case("celery", torch=True),
    "far from the limit, RQ, NVML's stand-in": Case(gpu={}),
    "the same with max_gpu_memory": Case(gpu={"max_gpu_memory": "8GiB"}),
    "4 GB and four loaders under 4.2 GB, RQ": Case(mebibytes=3815, loaders=4, max_memory="4.2GB"),
}


def _cpu(processes: list[psutil.Process]) -> float:
    """By their CPU clocks, which count ended threads too. The id is as clock_getcpuclockid makes it."""
    return sum(time.clock_gettime((~process.pid << 3) | 2) for process in processes)


def _shares_of_a_core(*groups: list[psutil.Process]) -> list[float]:
    before = [_cpu(group) for group in groups]
    time.sleep(WINDOW)
    return [(_cpu(group) - start) / WINDOW for group, start in zip(groups, before, strict=True)]


def _memory(processes: list[psutil.Process]) -> str:
    """A page that a guardian shares only with its child is private to neither, so PSS is shown too."""
    sizes = [process.memory_full_info() for process in processes]
    private, proportional = sum(size.uss for size in sizes) / 1e6, sum(size.pss for size in sizes) / 1e6
    return f"{private:.1f} MB private (PSS {proportional:.1f}) in {len(processes)} process(es)"


def _busy(title: str, case: Case) -> None:
    """Supervision is every process of the worker that is neither the queue's own nor the job's."""
    with rigs() as make:
        rig, idle_rig = make(case.kind), make(case.kind)
        env = StandIn(rig.folder).env if case.gpu is not None else {}
        worker = start_worker(rig, torch=case.torch, JOBGUARD_CGROUPS=case.cgroups, **env)
        idle = start_worker(idle_rig, torch=case.torch)
        options = {"max_memory": case.max_memory, **(case.gpu or {})}
        job_id = rig.submit(jobs.call, "benchmarks.jobs:sit", case.mebibytes, case.loaders, **options)
        root = psutil.Process(rig.noted("started")["pid"])
        time.sleep(SETTLE)
        own = queue_processes(rig, worker)
        others = {*own, root, *root.children(recursive=True)}
        supervision = [process for process in own[0].children(recursive=True) if process not in others]
        supervising, in_worker, when_idle = _shares_of_a_core(supervision, own, queue_processes(idle_rig, idle))
        record = rig.client.get(job_id)
        assert record.state == "running", record.message
        added = in_worker - when_idle
        census = [process for process in supervision if gpu_census.__file__ in " ".join(process.cmdline())]
        memory = _memory([process for process in supervision if process not in census])
        memory += f"; for the whole worker, {_memory(census)}" if census else ""
        show(
            f"{title} ({record.attempts[0].evidence.enforcement})",
            f"{supervising + added:.2%} of a core (worker {added:.2%}), {memory}",
        )


def _idle(title: str, *, torch: bool) -> None:
    """Slots that have run a job and wait for the next, beside workers in which jobguard has no part."""
    with rigs() as make:
        running = {}
        for name, kind in QUEUES.items():
            rig = make(kind)
            stock_rig = make("rq-stock") if kind == "rq" else make("celery", only_plain_tasks=True)
            worker = start_worker(rig, torch=torch, JOBGUARD_MAX_MEMORY="8GiB")
            rig.result(rig.submit(jobs.echo))
            running[name] = rig, worker, start_worker(stock_rig, torch=torch)
        time.sleep(SETTLE)
        groups = {}
        for name, (rig, worker, stock) in running.items():
            guardian = guardians(rig, worker)
            groups[f"{name}, the worker without jobguard"] = stock.family()
            groups[f"{name}, the worker"] = queue_processes(rig, worker)
            groups[f"{name}, the guardian"] = guardian
            # On a host with GPUs this includes the NVML reader, if the guardian keeps one.
            groups[f"{name}, forked ahead"] = [child for one in guardian for child in one.children(recursive=True)]
        for (name, group), share in zip(groups.items(), _shares_of_a_core(*groups.values()), strict=True):
            show(f"{title}: {name}", f"{share:.2%} of a core, {_memory(group)}")


def main() -> None:
    for title, case in CASES.items():
        _busy(title, case)
    _idle("idle", torch=False)
    _idle("idle, torch preloaded", torch=True)
