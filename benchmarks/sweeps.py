"""What a sweep costs: its reads among 100,000 records, cancelling it, and Redis's memory for each job.

Run it alone with `python -m benchmarks.sweeps [RECORDS]`. The sweep is a tenth of the records.
"""

from __future__ import annotations

import random
import sys
import time
from functools import partial

import redis

import jobguard
from benchmarks.jobs import log_lines
from benchmarks.setting import rigs, show
from benchmarks.stocking import TAG, Action, command_times, report, stocked, watching
from jobguard._engine import paging
from jobguard._model.logs import HEAD, TAIL, Piece
from jobguard._model.states import Ending, State
from jobguard._model.units import format_size
from jobguard._queues.rq import lookup
from jobguard._store import histories, listing, logs, ranking
from jobguard._store.lease import Lease
from jobguard._store.listing import Place, Selection
from jobguard._store.requests import Delivery, Job, Policy
from jobguard._store.store import Store
from jobguard._web.browsing import ROWS
from tests.apps import jobs
from tests.support.rigs import absent_owner, finish

PAGE, WEEK = 100, 7 * 86400
JOBS_FOR_MEMORY = 20


def _store_full_log(url: str) -> None:
    lease, lines, size = Lease(absent_owner(url), Job("chatty", "chatty"), Delivery("key"), Policy()), [], 0
    lease.start()
    for line in log_lines(random.Random(0)):
        lines.append(line)
        if len(lines) == 2000:
            logs.append(lease, "chatty", block := Piece(size, "".join(lines).encode()))
            lines, size = [], block.end
        if size > HEAD + TAIL:
            break
    finish(lease, Ending(State.SUCCEEDED, None, "The job succeeded."), written=State.SUCCEEDED)


def _reads(url: str, records: int) -> dict[str, tuple[Action, Action]]:
    client, store, sweep = jobguard.Client(url), Store(url), Selection(tag=TAG)
    _store_full_log(url)
    middle = paging.place_of(client._store, client._reader.page(sweep, records // 20, None)[-1])
    one = client.list_jobs(tag=TAG, limit=1)[0].id

    def ls(selection: Selection, after: Place | None = None) -> tuple[Action, Action]:
        def read() -> None:
            store.sweep()
            listing.select(store, selection, PAGE, after)
            if selection.host is None:
                lookup.waiting(store, selection, PAGE, *([after.at] if after else []))

        return read, lambda: client._reader.page(selection, PAGE, after)

    def newest_curves() -> None:
        histories.read(store, [stored.id for stored in listing.select(store, sweep, ROWS)])

    return {
        "ls --tag": ls(sweep),
        "ls --host": ls(Selection(host="gpu-3")),
        "a page halfway down the tag": ls(sweep, middle),
        "ls --tag --sort": (
            lambda: ranking.best(store, sweep, "loss", 50, highest=False),
            lambda: client._reader.ranked(sweep, "loss", 50),
        ),
        "a full log": (lambda: list(logs.read(store, "chatty", 0)), lambda: list(client.logs("chatty"))),
        "a history": (lambda: histories.read(store, [one]), lambda: client.history(one)),
        f"curves of a page of {ROWS}": (newest_curves, newest_curves),
    }


def _usages(url: str) -> dict[str, tuple[Action, Action]]:
    def case(by: str) -> tuple[Action, Action]:
        return (whole := partial(jobguard.Client(url)._reader.usage, WEEK, by)), whole

    return {f"usage --by {by}": case(by) for by in ("name", "tag", "host")}


def _cancel(kind: str, count: int) -> None:
    with rigs() as make:
        rig = make(kind)
        with jobguard.tagged(TAG):
            for _ in range(count):
                rig.submit(jobs.echo)
        admin = watching(rig.server.url)
        admin.slowlog_reset()
        cpu_before, started = _cpu_time(admin), time.perf_counter()
        cancelled = rig.client.cancel_all(tag=TAG)
        took, cpu, times = time.perf_counter() - started, _cpu_time(admin) - cpu_before, command_times(admin)
        show(f"cancel_all of {cancelled:,} jobs that wait on {kind}", f"{took:.1f} s, {cpu:.1f} s of CPU")
        show("  its slowest command", f"{times[0]:.1f} ms; {sum(ms > 10 for ms in times)} took over 10 ms")


def _cpu_time(admin: redis.Redis) -> float:
    used = admin.info("cpu")
    return time.process_time() + used["used_cpu_user"] + used["used_cpu_sys"]


def _memory(kind: str) -> None:
    """Of real jobs, by what each of jobguard's keys takes. The queue's own keys are left out."""
    with rigs() as make:
        rig = make(kind)
        rig.start_worker()
        admin = redis.Redis.from_url(rig.server.url)

        def held_after(count: int, steps: int) -> int:
            for job_id in [rig.submit(jobs.call, "benchmarks.jobs:chatter", steps, tags=[TAG]) for _ in range(count)]:
                if (record := rig.wait(job_id)).state != State.SUCCEEDED:
                    raise RuntimeError(record.message)
            return sum(admin.memory_usage(key, samples=0) or 0 for key in set(admin.scan_iter("jobguard:*")))

        before = held_after(1, 1)
        for label, steps in (("a short job", 0), ("a job with 10,000 lines and a curve", 10_000)):
            after = held_after(JOBS_FOR_MEMORY, steps)
            show(f"Redis memory for {label}, on {kind}", format_size((after - before) / JOBS_FOR_MEMORY))
            before = after


def main(records: int = 100_000) -> None:
    with stocked(records) as url:
        print("The aims are 100 ms on the store, 2 s for usage, and 10 ms for any one command.")
        report(url, _reads(url, records))
        report(url, _usages(url), repeats=5)
    for kind in ("celery", "rq"):
        _cancel(kind, records // 10)
        _memory(kind)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
