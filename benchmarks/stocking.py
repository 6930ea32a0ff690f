"""A private Redis with many records in it, which grows to about 1.4 GiB, and the timing of reads from it."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import random
import statistics
import tempfile
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from importlib import resources
from multiprocessing.synchronize import Event

import redis
import rq

from devtools.servers import RedisServer
from jobguard import State
from jobguard._job import reports
from jobguard._model.history import History
from jobguard._model.states import Ending
from jobguard._model.units import format_size
from jobguard._store.heartbeat import heartbeat_for
from jobguard._store.lease import Lease
from jobguard._store.requests import Delivery, Job, Policy
from jobguard._store.store import Store, new_token
from tests.support.rigs import finish

Action = Callable[[], object]

NAMES, QUEUES, HOSTS = 300, 12, 10
RUNNING, QUEUED, WAITING_IN_RQ = 100, 2000, 1200
TAG = "sweep-7"
"""A tenth of the records have it."""
REPEATS = 21
GIB = 1 << 30
ENDINGS = {
    Ending(State.SUCCEEDED, None, "The job succeeded."): 85,
    Ending(State.FAILED, "exception", "The job raised ValueError: bad batch."): 7,
    Ending(State.OOM, "limit", "Used 8.1 GiB of its 8 GiB max_memory."): 3,
    Ending(State.KILLED_BY_USER, "cancel", "Cancelled by user:42 from web-1 (wrong dataset)."): 2,
    Ending(State.TIMEOUT, "runtime", "Ran past its max_runtime of 6 h."): 1,
    Ending(State.CRASHED, "segfault", "The job died of a segmentation fault."): 1,
    Ending(State.ABORTED, "worker-shutdown", "The worker was shut down."): 1,
}

# Taking each job through its transitions would take many minutes. So ended ones are copies of some that were, and the
# store's own code indexes them.
_COPY = """
for _, copy in ipairs(args) do
  call('COPY', run_key(copy.original), run_key(copy.run))
  local job, attempt = load(copy.run), cjson.decode(call('HGET', run_key(copy.run), 'attempt:1'))
  clock = call('TIME')
  now = clock[1] + clock[2] / 1000000
  attempt.host, attempt.started_at, attempt.ended_at = copy.fields.host, now - 600, now
  clear(job, 'group', 'filed', 'todo')
  set(job, copy.fields)
  set(job, {created = exact(now - 660), ended = exact(now), ['attempt:1'] = cjson.encode(attempt)})
  set(job, {['summary:1'] = summary_of(attempt, call('HGET', run_key(job.run), 'evidence:1'))})
  call('SET', id_key(job.id), job.run)
  if job.history then call('SET', PREFIX .. 'history:' .. job.history, blob(1)) end
  index(job)
  keep(job)
  save_digest(job)
end
"""


def _evidence(*, long: bool) -> bytes:
    """A long job fills every bounded field: both curves and all three tails of output."""
    output = "epoch 17/100  step 1234/5000  loss 0.4321  lr 0.0003  412 samples/s\n" * (240 if long else 8)
    curve = [(step * 12.345, 4 * GIB + step * 9_876_543) for step in range(240 if long else 30)]
    evidence = {
        "memory": curve[-1][1],
        "peak_memory": curve[-1][1],
        "memory_limit": 8 * GIB,
        "memory_curve": curve,
        "gpu_memory_curve": curve if long else [],
        "processes": [{"pid": 4000 + rank, "name": "python", "memory": GIB} for rank in range(5)],
        "output": output,
        "stdout": output[-8192:],
        "stderr": output[-8192:] if long else "",
        "gpu_memory": {"0": 20 * GIB} if long else {},
        "peak_gpu_memory": 20 * GIB if long else None,
        "gpu_memory_limit": None,
    }
    return json.dumps(evidence, separators=(",", ":")).encode()


def _history(chance: random.Random) -> bytes:
    """Two curves that have been thinned, as a long job's are."""
    history = History()
    history.add((name, step, chance.random()) for step in range(5000) for name in ("loss", "accuracy"))
    return zlib.compress(history.after(History()).encode())


def _fill(url: str, records: int, filled: Event) -> None:
    """Store the records, then stay, as the worker whose heartbeat keeps the running ones alive."""
    store, chance = Store(url), random.Random(0)
    heartbeat, history = heartbeat_for(store), _history(chance)
    evidence = {long: _evidence(long=long) for long in (False, True)}

    def any_job() -> Job:
        name, queue = f"tasks.train_{chance.randrange(NAMES)}", f"queue-{chance.randrange(QUEUES)}"
        return Job(str(uuid.uuid4()), name, queue, f"celery:{name}")

    def any_progress() -> str:
        return reports.encode(17, 100, {"loss": chance.random(), "accuracy": chance.random()}).decode()

    def start(job: Job, *, long: bool) -> Lease:
        store.enqueued(job, job.id)
        lease = Lease(heartbeat, job, Delivery(job.id), Policy())
        lease.start()
        lease.note(progress=any_progress().encode(), evidence=evidence[long])
        return lease

    def ended(ending: Ending, *, long: bool) -> str:
        lease = start(any_job(), long=long)
        finish(lease, ending, memory_share=chance.random())
        lease.written()
        return lease.run

    def copy_of(ending: Ending, *, tagged: bool) -> dict[str, object]:
        job, run = any_job(), new_token()
        fields = {"id": job.id, "name": job.name, "queue": job.queue, "scope": job.scope, "progress:1": any_progress()}
        fields.update(host=f"gpu-{chance.randrange(HOSTS)}")
        if tagged:
            fields.update(tags=json.dumps([TAG]), history=run)
        return {"original": originals[ending, chance.random() < 0.2], "run": run, "fields": fields}

    # The running jobs are the oldest, as long ones are, so no listing finds them by luck.
    for _ in range(RUNNING):
        heartbeat.hold(start(any_job(), long=True))
    originals = {(ending, long): ended(ending, long=long) for ending in ENDINGS for long in (False, True)}
    endings = chance.choices(list(ENDINGS), list(ENDINGS.values()), k=records - RUNNING - QUEUED - len(originals))
    tagged = set(chance.sample(range(len(endings)), records // 10))
    copies = [copy_of(ending, tagged=number in tagged) for number, ending in enumerate(endings)]
    names = "0_digest.lua", "1_records.lua", "2_endings.lua"
    sources = (resources.files("jobguard._store") / "lua" / name for name in names)
    copy = store.redis.register_script("".join(source.read_text() for source in sources) + _COPY)
    for first in range(0, len(copies), 100):
        copy(args=["", json.dumps(copies[first : first + 100]), history])
    for _ in range(QUEUED):
        job = any_job()
        store.enqueued(job, job.id)
    for number in range(WAITING_IN_RQ):  # these have no record, and are read from RQ's own keys
        rq.Queue(f"queue-{number % QUEUES}", connection=store.redis).enqueue(f"tasks.train_{number % NAMES}")
    filled.set()
    if parent := multiprocessing.parent_process():
        parent.join()


def watching(url: str) -> redis.Redis:
    """A connection on which `command_times` works."""
    admin = redis.Redis.from_url(url)
    admin.config_set("slowlog-log-slower-than", 200)
    admin.config_set("slowlog-max-len", 100_000)
    return admin


def command_times(admin: redis.Redis) -> list[float]:
    """In ms, since the slow log was last reset, the slowest first. Redis counts wall time."""
    logged = [entry for entry in admin.slowlog_get(-1) if not entry["command"].upper().startswith(b"SLOWLOG")]
    return sorted((entry["duration"] / 1000 for entry in logged), reverse=True) or [0]


def _measure(action: Action, admin: redis.Redis, repeats: int) -> tuple[list[float], ...]:
    """For each repeat, in ms: wall time, the CPU time of the caller and Redis, and Redis's slowest command."""

    def cpu_time() -> float:
        used = admin.info("cpu")
        return time.process_time() + used["used_cpu_user"] + used["used_cpu_sys"]

    action()
    walls, cpus, slowest = [], [], []
    for _ in range(repeats):
        admin.slowlog_reset()
        cpu_before, started = cpu_time(), time.perf_counter()
        action()
        walls.append((time.perf_counter() - started) * 1000)
        cpus.append((cpu_time() - cpu_before) * 1000)
        slowest.append(command_times(admin)[0])
    return walls, cpus, slowest


def report(url: str, cases: Mapping[str, tuple[Action, Action]], repeats: int = REPEATS) -> None:
    """Each case is its reads of the store alone, and the whole call, which also parses and renders."""
    admin = watching(url)
    titles = ("on the store", "its CPU time", "whole call", "slowest command")
    print(f"{f'In ms, over {repeats} repeats':28}" + "".join(f"{title:>17}" for title in titles))
    print(" " * 28 + f"{'median':>9}{'worst':>8}" * len(titles))
    for label, (on_store, whole) in cases.items():
        store_walls, store_cpus, _ = measured = _measure(on_store, admin, repeats)
        walls, _, slowest = measured if whole is on_store else _measure(whole, admin, repeats)
        series = (store_walls, store_cpus, walls, slowest)
        print(f"{label:28}" + "".join(f"{statistics.median(ms):9.1f}{max(ms):8.1f}" for ms in series), flush=True)


@contextlib.contextmanager
def stocked(records: int) -> Iterator[str]:
    """Yields the URL."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        filled = context.Event()
        worker = context.Process(target=_fill, args=(server.url, records, filled), daemon=True)
        worker.start()
        try:
            while not filled.wait(1):
                if not worker.is_alive():
                    raise RuntimeError("the records could not be stored")
            info = redis.Redis.from_url(server.url).info()
            print(f"{records:,} records of {NAMES} names, each on all of {QUEUES} queues and {HOSTS} hosts.")
            print(f"{RUNNING} run, {QUEUED:,} wait in Celery, and {WAITING_IN_RQ:,} more in RQ.")
            print(f"Redis {info['redis_version']} holds {format_size(info['used_memory'])}.", flush=True)
            yield server.url
        finally:
            worker.kill()
            worker.join()
