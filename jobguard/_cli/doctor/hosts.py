"""Checks of all hosts together, from what their workers have reported to Redis."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from jobguard._cli.doctor.deployment import Deployment
from jobguard._cli.doctor.findings import Finding, Level
from jobguard._engine.survey import Survey
from jobguard._model.records import WorkerRecord
from jobguard._model.text import listed
from jobguard._model.units import format_size
from jobguard._store import fleet
from jobguard._store.store import Store


def check(store: Store, deployment: Deployment) -> Iterator[Finding]:
    # A container that was replaced is listed for a while under its old name, with the same GPUs as the new one.
    workers = [worker for worker in Survey(store).workers() if worker.state != "unresponsive"]
    findings = [*_shared_gpus(workers, deployment), *_memory(workers), *_closed(store)]
    if workers and not findings:
        names = listed(sorted({worker.host for worker in workers}))
        yield Finding("hosts", Level.OK, f"Every host takes jobs, and none lists another's GPU: {names}.")
    yield from findings


def _shared_gpus(workers: Sequence[WorkerRecord], deployment: Deployment) -> Iterator[Finding]:
    hosts_of: dict[str, set[str]] = defaultdict(set)
    booked = set()
    for worker in workers:
        for gpu in worker.gpus:
            if gpu.uuid:
                hosts_of[gpu.uuid].add(worker.host)
                booked.update([gpu.uuid] if gpu.holders else [])
    shared: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for uuid, hosts in sorted(hosts_of.items()):
        if len(hosts) > 1:
            shared[tuple(sorted(hosts))].append(uuid)
    for names, uuids in shared.items():
        text = (
            f"The hosts {listed(list(names))} list the same GPU ({listed(uuids)}), as containers on one machine do. "
            "Each has a ledger of its own, so two jobs can be given it at once."
        )
        fix = "Set JOBGUARD_HOST to the machine's name in all of them, or give each its own devices."
        # It does no harm until some job asks for a GPU.
        is_in_use = deployment.needs_gpus or booked.intersection(uuids)
        yield Finding("hosts", Level.PROBLEM if is_in_use else Level.WARNING, text, fix)


def _memory(workers: Sequence[WorkerRecord]) -> Iterator[Finding]:
    sizes: dict[str, dict[str, str]] = defaultdict(dict)
    for worker in workers:
        sizes[worker.host].setdefault(format_size(worker.memory), worker.name)
    for host, said in sizes.items():
        if len(said) > 1:
            claims = listed([f"{size} ({name})" for size, name in said.items()])
            text = (
                f"The workers of {host} disagree on its RAM: {claims}. Each weighs all of the host's needs_memory "
                "against its own figure."
            )
            yield Finding("hosts", Level.WARNING, text, "Give them all the same JOBGUARD_HOST_MEMORY.")


def _closed(store: Store) -> Iterator[Finding]:
    for host, (state, reason) in fleet.closed_hosts(store).items():
        undrain = f"`jobguard undrain {shlex.quote(host)}`"
        if state == "cordoned":
            fix = f"Run `jobguard doctor` there, and `jobguard why` on those jobs. Once it is mended, run {undrain}."
            yield Finding("hosts", Level.WARNING, f"{host} is cordoned: {reason}", fix)
        else:
            yield Finding("hosts", Level.NOTE, f"{host} takes no jobs: {reason}", f"When it is ready, run {undrain}.")
