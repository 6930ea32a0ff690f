"""Many live jobs on one Redis, in workers of 8 slots: a heartbeat a second for each job, and each settler's calls.

One Python process can't make that many calls. So each is made once by the real store, and its bytes are then sent again
at the real rate, with each job's own ids. A process of a worker has a connection for its calls, on which it waits for
each answer, and one for its subscription. On the threads pool it beats for all 8 jobs at once, and on prefork for one.

BENCH_JOBS is the number of jobs. With more than Redis can serve, a reader's call times out.
"""

import contextlib
import itertools
import json
import os
import resource
import socket
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import redis

from benchmarks.setting import show
from devtools.servers import RedisServer
from jobguard._engine import duty
from jobguard._model.settings import Settings
from jobguard._model.states import State
from jobguard._store import overview
from jobguard._store.lease import Lease
from jobguard._store.requests import Delivery, Job, Policy
from jobguard._store.store import PREFIX, Store, new_token, store_for
from tests.support.rigs import absent_owner

SLOTS, WINDOW = 8, 15
JOBS = int(os.environ.get("BENCH_JOBS", 6000))
JOBS_IN_A_PROCESS = {"threads": SLOTS, "prefork": 1}
OPEN_FILES = 2 * JOBS + 1000
PROGRESS = b'{"step":7,"total":100,"info":{}}'
EVIDENCE = json.dumps({"output": "epoch 7, loss 0.125\n" * 200, "memory_curve": [[1.5, 1 << 30]] * 200}).encode()

_packer = redis.Connection()


def _packed(*command: Any) -> bytes:
    return b"".join(_packer.pack_command(*command))


def _recorded(store: Store, action: Callable[[], object]) -> bytes:
    action()  # so that Redis has its script
    with mock.patch.object(store.redis, "execute_command", wraps=store.redis.execute_command) as spy:
        action()
    return _packed(*spy.call_args.args)


class _Model:
    """The calls of one real job: its start, a beat with evidence, and a beat with progress alone."""

    def __init__(self, url: str) -> None:
        owner = absent_owner(url)
        owner.server = owner.store.redis.info("server")["run_id"]
        lease = Lease(owner, Job(new_token(), "train", "gpu", "rq:gpu"), Delivery("key"), Policy())
        self._calls = [
            _recorded(owner.store, lease.start),
            _recorded(owner.store, lambda: (lease.note(progress=PROGRESS, evidence=EVIDENCE), lease.beat())),
            _recorded(owner.store, lambda: (lease.note(progress=PROGRESS), lease.beat())),
        ]
        self._ids = owner.owner, lease.job.id, lease.run, lease.token

    def calls_for_another(self, owner: str) -> list[bytes]:
        calls = self._calls
        for old, new in zip(self._ids, (owner, new_token(), new_token(), new_token()), strict=True):
            calls = [call.replace(old.encode(), new.encode()) for call in calls]
        return calls


class _Process:
    def __init__(self, model: _Model, connect: Callable[[], socket.socket], jobs: int, number: int) -> None:
        owner, self._line = new_token(), connect()
        connect().sendall(_packed("SUBSCRIBE", f"{PREFIX}owner:{owner}"))
        starts, *kinds = zip(*(model.calls_for_another(owner) for _ in range(jobs)), strict=True)
        with_evidence, plain = map(b"".join, kinds)
        self._beats = itertools.islice(itertools.cycle([with_evidence, plain, plain]), number % 3, None)
        self._line.sendall(b"".join(starts) + with_evidence)

    def beat(self, settling: bytes) -> None:
        answers = self._line.recv(1 << 16)
        assert not any(fault in answers for fault in (b"-ERR", b"-NOSCRIPT", b"taken", b"forgotten")), answers
        self._line.sendall(next(self._beats) + settling)


@contextlib.contextmanager
def _connection(server: RedisServer) -> Iterator[socket.socket]:
    with socket.create_connection(("127.0.0.1", server.port)) as line:
        line.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # frees its port at once
        yield line


def _settlers_turn(store: Store) -> bytes:
    """On RQ, which has the longer one."""
    actions = (
        lambda: duty.Duty(store).has_turn(["todo"]),
        lambda: store.sweep(shared=True),
        lambda: store.redis.lrange("rq:queue:gpu:intermediate", 0, -1),
        lambda: store.redis.zrevrangebyscore("rq:canceled:gpu", "+inf", 0, start=0, num=200),
        lambda: store.borrow(["rq:gpu"], 10),
    )
    return b"".join(_recorded(store, action) for action in actions)


def _one_second(processes: list[_Process], in_a_worker: int, settling: bytes, second: int) -> None:
    began = time.monotonic()
    for number, process in enumerate(processes):
        if (early := began + number / len(processes) - time.monotonic()) > 0:
            time.sleep(early)
        worker, place = divmod(number, in_a_worker)
        settles = place == 0 and (worker < duty.ON_DUTY or (worker + second) % duty.RECOUNT == 0)
        process.beat(settling if settles else b"")


def _look(store: Store) -> int:
    """As a reader does, on a connection of its own."""
    store.sweep()
    return overview.census(store).unresponsive


def _measure(pool: str, in_a_process: int, count: int) -> None:
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server, contextlib.ExitStack() as stack:
        raw, store = server.client(), store_for(server.url)
        store.settings = Settings(lost_after=5)  # so that heartbeats which fall behind show as losses
        raw.config_set("maxclients", OPEN_FILES - 100)
        model, settling = _Model(server.url), _settlers_turn(store)
        raw.flushall()
        empty, in_a_worker = raw.info("memory")["used_memory"], SLOTS // in_a_process
        processes = [
            _Process(model, lambda: stack.enter_context(_connection(server)), in_a_process, number)
            for number in range(count // in_a_process)
        ]
        for second in range(3):  # the first have waited for the last to start
            _one_second(processes, in_a_worker, b"", second)
        reader, looks = stack.enter_context(ThreadPoolExecutor(1)), []
        before, began = raw.info("cpu"), time.monotonic()
        for second in range(WINDOW):
            looks.append(reader.submit(_look, store))
            _one_second(processes, in_a_worker, settling, second)
        after, took = raw.info("cpu"), time.monotonic() - began
        cpu = sum(after[kind] - before[kind] for kind in ("used_cpu_user", "used_cpu_sys"))
        memory, unresponsive = raw.info("memory"), max(look.result() for look in looks)
        lost = count - overview.census(store).live[State.RUNNING]
    each, buffers = (memory["used_memory"] - empty) / count / 1000, memory["mem_clients_normal"] / count / 1000
    show(
        f"{count:,} live jobs on the {pool} pool",
        f"{lost} lost, {unresponsive} unresponsive, a heartbeat each {took / WINDOW:.2f} s; Redis: {cpu / took:.0%} of "
        f"a core, {cpu / WINDOW / count * 1e6:.0f} µs a beat, {each:.1f} KB a job ({buffers:.1f} in buffers)",
    )


def main() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if most < OPEN_FILES:
        raise SystemExit(f"This needs {OPEN_FILES} open files, and the hard limit (ulimit -Hn) is {most}.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for pool, in_a_process in JOBS_IN_A_PROCESS.items():
        _measure(pool, in_a_process, JOBS)
