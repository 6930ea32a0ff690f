"""Many live jobs on one Redis. The runners are simulated, and the keeper, the leases and the scripts are real.

The load is that of one worker for each job, with its settler's calls. The connections are shared, though.
"""

import json
import tempfile
import time

import jobguard
from benchmarks.setting import show
from devtools.servers import RedisServer
from jobguard import _rota
from jobguard._model.settings import Settings
from jobguard._store import listing
from jobguard._store.keeper import Keeper
from jobguard._store.lease import Lease
from jobguard._store.requests import Delivery, Job, Policy
from jobguard._store.store import Store

WINDOW = 20
JOBS_A_PROCESS = 2500
PROGRESS = b'{"step":7,"total":100,"info":{}}'
EVIDENCE = json.dumps({"output": "epoch 7, loss 0.125\n" * 200, "memory_curve": [[1.5, 1 << 30]] * 200}).encode()


def _settle(store: Store, workers: int) -> None:
    """One second of that many settlers: those on duty, and those whose time to count their peers has come."""
    counting = int(workers / _rota.RECOUNT)
    for number in range(_rota.ON_DUTY + counting):
        if number < counting:
            _rota.Rota(store).has_turn(["todo"])
        store.sweep(shared=True)
        store.borrow(["rq:gpu"], 10)


def _measure(count: int) -> float:
    """Redis's CPU for each script, in seconds."""
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        raw, store = server.client(), Store(server.url)
        store.settings = Settings(lost_after=5)  # so that a keeper which falls behind shows as a loss
        empty = raw.info("memory")["used_memory"]
        leases = []
        for number in range(count):
            if number % JOBS_A_PROCESS == 0:
                keeper = Keeper(store)
            lease = Lease(keeper, Job(f"job-{number}", "train", "gpu", "rq:gpu"), Delivery("key"), Policy())
            assert lease.start() == "go"
            lease.note(evidence=EVIDENCE, progress=PROGRESS)
            keeper.hold(lease)
            leases.append(lease)
        time.sleep(12)  # a young lease beats more often
        turn = 0
        unresponsive, before, began = 0, raw.info("all"), time.monotonic()
        while time.monotonic() - began < WINDOW:
            for number, lease in enumerate(leases):
                lease.note(progress=PROGRESS, **({"evidence": EVIDENCE} if (number + turn) % 3 == 0 else {}))
            turn += 1
            _settle(store, count)
            unresponsive = max(unresponsive, listing.census(store).unresponsive)
            time.sleep(max(0, began + turn - time.monotonic()))
        after, seconds = raw.info("all"), time.monotonic() - began
        cpu = sum(after[kind] - before[kind] for kind in ("used_cpu_user", "used_cpu_sys")) / seconds
        lost = len(jobguard.Client(server.url).list_jobs(state="aborted", limit=10_000))
        memory = raw.info("memory")["used_memory"] - empty
        ages = [store.read(lease.job.id) for lease in leases[:: count // 200]]
        age = sum(stored.now - float(stored.fields["beat"]) for stored in ages) / len(ages)
        for lease in leases:
            lease.keeper.drop(lease)
        scripts = after["cmdstat_evalsha"]["calls"] - before["cmdstat_evalsha"]["calls"]
        show(
            f"{count:,} live jobs",
            f"{lost} lost, {unresponsive} unresponsive, mean heartbeat age {age:.1f} s; "
            f"Redis: {cpu:.0%} of a core, {memory / 1e6:.0f} MB, {scripts / seconds:,.0f} scripts a second",
        )
    return cpu * seconds / scripts


def main() -> None:
    small, large = _measure(1000), _measure(10_000)
    show("Redis's CPU for each script, at 10,000 against 1,000", f"{large / small:.2f}x")
