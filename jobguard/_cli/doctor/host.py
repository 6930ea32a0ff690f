"""Checks of the machine or container in which `doctor` runs."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator

import psutil

from jobguard._cli.doctor.deployment import Deployment
from jobguard._cli.doctor.findings import Finding, Level
from jobguard._model.settings import Settings
from jobguard._model.states import State
from jobguard._model.text import listed
from jobguard._model.units import format_size
from jobguard._process.plan import Limits, Plan, Terms, Work
from jobguard._process.starting.runtimes import ALWAYS_FORK
from jobguard._process.supervisor import supervise
from jobguard._process.watching import cgroup, container, gpu, gpu_probe

_WORKERS_SHARE = 0.1  # of the memory, for the worker itself and its guardians
_SMALL_SHM = 512 << 20  # Docker and Kubernetes give 64 MiB
_NVML_PATIENCE = 15.0
_HOST_PIDS = "Share the host's process ids: `docker run --pid=host`, or `hostPID: true` in Kubernetes."


def enforcement(deployment: Deployment) -> Iterator[Finding]:
    polling = "max_memory is held by polling, so a job can pass it briefly before it is killed"
    if not Settings.from_environment().cgroups:
        fix = "For a limit that the kernel holds, unset JOBGUARD_CGROUPS."
        yield Finding("enforcement", Level.NOTE, f"{polling}: JOBGUARD_CGROUPS is off.", fix)
        return
    try:
        # Making one is the only proof: a folder may be writable and still refuse.
        trial = cgroup.JobCgroup(container.locate(), os.getpid())
    except cgroup.Shared:  # and it may well be with the worker, beside us
        text = (
            "This cgroup is writable, and has other processes in it. If they are all one worker's, the kernel "
            f"holds max_memory. Otherwise {polling}."
        )
        fix = "To be sure, run `jobguard doctor` just before the worker starts, as in systemd's ExecStartPre."
        yield Finding("enforcement", Level.NOTE, text, fix)
    except cgroup.Unavailable as why:
        fix = (
            "Polling needs no change. For a limit that the kernel holds, give the worker a writable cgroup of its "
            "own: Delegate=yes in its systemd unit, or `systemd-run --user --scope -p Delegate=yes COMMAND`."
        )
        yield Finding("enforcement", Level.NOTE, f"{polling}. No cgroup can be had from here: {why}.", fix)
    else:
        trial.remove()
        yield Finding("enforcement", Level.OK, f"The kernel holds max_memory ({trial.name}).")


def memory(deployment: Deployment) -> Iterator[Finding]:
    ceiling, ram, slots = container.ceiling(container.locate()), psutil.virtual_memory().total, deployment.concurrency
    if ceiling and ceiling.limit < ram:
        room, place = ceiling.limit, f"the container's limit of {format_size(ceiling.limit)}"
    else:
        ceiling, room, place = None, ram, f"the machine's {format_size(ram)}"
    usable = room * (1 - _WORKERS_SHARE)
    share = f"{max(1, int(usable / slots) >> 20)}MiB"
    limits = {name: options.max_memory for name, options in deployment.options.items() if options.max_memory}
    if unlimited := [name for name in deployment.options if name not in limits]:
        whose = f" for {listed(unlimited)}" if deployment.jobs else " in the environment"
        text = f"No max_memory is set{whose}, so one job can use up {place}."
        level = Level.WARNING if ceiling and deployment.jobs else Level.NOTE
        yield Finding("memory", level, text, f"Set JOBGUARD_MAX_MEMORY={share}, or max_memory on each job.")
    if not limits:
        return
    name, largest = max(limits.items(), key=lambda item: item[1])
    need = largest * slots
    text = f"{slots} at once x {format_size(largest)} max_memory ({name}) is {format_size(need)}"
    if need <= usable:
        yield Finding("memory", Level.OK, f"{text}, within {place}.")
        return
    fixes = [f"Lower max_memory to {share}"]
    fixes += [f"run {int(usable // largest)} at once"] if largest <= usable else []
    fixes += [f"give the {'container' if ceiling else 'machine'} {format_size(need / (1 - _WORKERS_SHARE))}"]
    if need > room:
        text += f", more than {place}. Jobs can be killed while they are within their own limits."
    else:
        text += f", which leaves the worker itself little of {place}."
    yield Finding("memory", Level.PROBLEM if need > room else Level.WARNING, text, ", or ".join(fixes) + ".")


def shared_memory(deployment: Deployment) -> Iterator[Finding]:
    fix = "Use `docker run --shm-size=8g`, or in Kubernetes mount an emptyDir with `medium: Memory` at /dev/shm."
    try:
        size, _, free = shutil.disk_usage("/dev/shm")
    except OSError:
        yield Finding("shm", Level.WARNING, "There is no /dev/shm, which data loaders and pools need.", fix)
        return
    if 0 < size < _SMALL_SHM:  # a tmpfs with no limit gives 0
        text = (
            f"/dev/shm holds only {format_size(size)}. Data loaders pass their batches through it, and die when full."
        )
        yield Finding("shm", Level.WARNING, text, fix)
    elif free < size * 0.05:
        text = f"/dev/shm is nearly full: {format_size(free)} of {format_size(size)} is free."
        yield Finding("shm", Level.WARNING, text, "Remove what dead jobs have left there: see `ls -lS /dev/shm`.")
    else:
        yield Finding("shm", Level.OK, f"/dev/shm has {format_size(free)} free." if size else "/dev/shm has no limit.")


class _Survey(Work):
    def run(self) -> object:
        return gpu_probe.survey()


def gpus(deployment: Deployment) -> Iterator[Finding]:
    limited = [name for name, options in deployment.options.items() if options.max_gpu_memory]

    def fault(text: str, fix: str) -> Finding:
        if not limited:
            return Finding("gpu", Level.WARNING, f"{text} Records will lack GPU figures.", fix)
        return Finding("gpu", Level.PROBLEM, f"{text} max_gpu_memory of {listed(limited)} can't be fully held.", fix)

    driver = (
        "Make `nvidia-smi` work here. In a container that takes `docker run --gpus all`, and `utility` among "
        "NVIDIA_DRIVER_CAPABILITIES."
    )
    if not gpu.has_driver():
        absent = "There is no NVIDIA driver."
        yield fault(absent, driver) if limited else Finding("gpu", Level.OK, f"{absent} No job has a GPU limit.")
        return
    # In a process of its own, since a call into the driver can hang or crash.
    plan = Plan(_Survey(), Terms(Limits(max_runtime=_NVML_PATIENCE, grace=0), cgroups=False), ALWAYS_FORK)
    with supervise(plan, "doctor") as supervised:
        report = supervised.wait()
    survey = report.outcome.value
    if not isinstance(survey, dict):
        yield fault("NVML does not answer." if report.ending.state == State.TIMEOUT else "NVML crashes.", driver)
        return
    devices = survey["devices"]
    sizes = [size for processes in devices.values() for _, size in processes]
    if survey["faults"]:
        yield fault(f"{'; '.join(survey['faults'])}.", driver)
    elif not gpu.pids_are_ours(devices):
        yield fault("NVML lists process ids that aren't this container's.", _HOST_PIDS)
    elif None in sizes:
        fix = "Limit the framework itself, as with torch.cuda.set_per_process_memory_fraction()."
        yield fault("NVML gives no memory figure for processes here.", fix)
    elif not sizes and gpu.in_own_pid_namespace():
        text = (
            f"NVML sees {listed(list(devices))}. While nothing uses a GPU, it can't be told whether it sees our pids."
        )
        yield Finding("gpu", Level.NOTE, text, "Run `jobguard doctor` again while a job is on the GPU.")
    else:
        yield Finding("gpu", Level.OK, f"NVML sees {listed(list(devices))}, and its process ids are ours.")
