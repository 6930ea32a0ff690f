"""Many live jobs on one Redis, under the load of one worker for each: a heartbeat a second, and its settler's calls.

One Python process can't make that many calls. So each is made once by the real store, and its bytes are then sent again
at the real rate, over one connection.
"""

import itertools
import json
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jobguard
from benchmarks.setting import median_ratio, show
from devtools.servers import RedisServer
from jobguard import _rota
from jobguard._model.settings import Settings
from jobguard._store import listing
from jobguard._store.lease import Lease
from jobguard._store.requests import Delivery, Job, Policy
from jobguard._store.store import PREFIX, Store, store_for
from tests.support.rigs import absent_owner

SMALL, LARGE = 1000, 10_000
WINDOW, ROUNDS = 15, 3
AT_ONCE = 10  # calls in each write, at either size
AHEAD = 50  # calls that may be unanswered, so that Redis doesn't wait for us
PROGRESS = b'{"step":7,"total":100,"info":{}}'
EVIDENCE = json.dumps({"output": "epoch 7, loss 0.125\n" * 200, "memory_curve": [[1.5, 1 << 30]] * 200}).encode()


def _recorded(store: Store, line: Any, action: Callable[[], object]) -> bytes:
    with mock.patch.object(store.redis, "execute_command", wraps=store.redis.execute_command) as spy:
        action()
    return b"".join(line.pack_command(*spy.call_args.args))


def _start_jobs(server: RedisServer, line: Any, listener: Any, count: int) -> list[list[bytes]]:
    """Start the jobs, and return their calls for each of three seconds. Every third beat carries evidence."""
    store = store_for(server.url)
    store.settings = Settings(lost_after=5)  # so that a Redis which falls behind shows as a loss
    seconds: list[list[bytes]] = [[], [], []]
    for number in range(count):
        owner = absent_owner(server.url)
        listener.subscribe(f"{PREFIX}owner:{owner.owner}")
        lease = Lease(owner, Job(f"job-{number}", "train", "gpu", "rq:gpu"), Delivery("key"), Policy())
        assert lease.start() == "go"
        lease.note(progress=PROGRESS, evidence=EVIDENCE)
        long = _recorded(store, line, lease.beat)
        lease.note(progress=PROGRESS)
        short = _recorded(store, line, lease.beat)
        for second, calls in enumerate(seconds):
            calls.append(short if (number + second) % 3 else long)
    return seconds


def _settlers_second(store: Store, line: Any, workers: int) -> list[bytes]:
    """Those on duty, and those whose time to count their peers has come."""
    counting = int(workers / _rota.RECOUNT)
    count = _recorded(store, line, lambda: _rota.Rota(store).has_turn(["todo"]))
    sweep = _recorded(store, line, lambda: store.sweep(shared=True))
    borrow = _recorded(store, line, lambda: store.borrow(["rq:gpu"], 10))
    return [count] * counting + [sweep, borrow] * (_rota.ON_DUTY + counting)


def _send(line: Any, calls: list[bytes], over: float) -> None:
    began, unanswered = time.monotonic(), 0
    for start in range(0, len(calls), AT_ONCE):
        time.sleep(max(0, began + over * start / len(calls) - time.monotonic()))
        batch = calls[start : start + AT_ONCE]
        line.send_packed_command([b"".join(batch)])
        unanswered += len(batch)
        while unanswered > (AHEAD if start + AT_ONCE < len(calls) else 0):
            line.read_response()
            unanswered -= 1


def _measure(count: int) -> float:
    """Redis's share of a core for each job."""
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server, server.client().pubsub() as listener:
        raw, store = server.client(), store_for(server.url)
        empty, line = raw.info("memory")["used_memory"], raw.connection_pool.get_connection()
        settlers = _settlers_second(store, line, count)
        seconds = _start_jobs(server, line, listener, count)
        _send(line, seconds[0], 0)  # nothing has reviewed a lease yet
        unresponsive, before, began = 0, raw.info("cpu"), time.monotonic()
        for number, beats in enumerate(itertools.islice(itertools.cycle(seconds), WINDOW), 1):
            _send(line, beats + settlers, began + number - time.monotonic())
            unresponsive = max(unresponsive, listing.census(store).unresponsive)
        after, took = raw.info("cpu"), time.monotonic() - began
        cpu = sum(after[kind] - before[kind] for kind in ("used_cpu_user", "used_cpu_sys")) / WINDOW
        lost = count - len(jobguard.Client(server.url).list_jobs(state="running", limit=LARGE))
        memory = raw.info("memory")["used_memory"] - empty
    show(
        f"{count:,} live jobs",
        f"{lost} lost, {unresponsive} unresponsive, a heartbeat each {took / WINDOW:.2f} s; "
        f"Redis: {cpu:.0%} of a core, {memory / 1e6:.0f} MB",
    )
    return cpu / count


def main() -> None:
    small, large = zip(*((_measure(SMALL), _measure(LARGE)) for _ in range(ROUNDS)), strict=True)
    show(f"Redis's CPU for each job, at {LARGE:,} against {SMALL:,}", f"{median_ratio(large, small):.2f}x")
