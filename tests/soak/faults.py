"""The faults. Each is a generator: it strikes, yields how long it is to last, and repairs. A miss yields nothing.

One whose repair has to wait yields again.
"""

import contextlib
import signal
import time
from pathlib import Path

import psutil

import jobguard
from tests.support.waiting import until

_SHUTDOWN_LIMIT = 120  # seconds, in which a worker can finish its longest job and outlast an outage


def _victim(soak, slot, of):
    """A process of this worker, by the pids that its jobs have reported. None if it has no such process now.

    A guardian outlasts its jobs, and so may a job's process, so the victim may be idle. A "spare" is a guardian's child
    that has started no job: the process that is forked ahead.
    """
    family = {process.pid: process for process in slot.worker.family()}
    starts = [event for event in soak.ledger.events()[-200:] if event["event"] == "start"]
    used = {start["process"][0] for start in starts}
    for start in reversed(starts):
        if guardian := family.get(start["guardian"]):
            with contextlib.suppress(psutil.Error):
                victim = {
                    "job": family.get(start["process"][0]),
                    "spare": next((child for child in guardian.children() if child.pid not in used), None),
                    "guardian": guardian,
                    "runner": guardian.parent(),
                }[of]
                if victim and victim.pid in family:
                    return victim
    return None


def _descendants(process):
    with contextlib.suppress(psutil.Error):
        return [child.pid for child in process.children(recursive=True)]
    return []


def _signal(process, signum):
    """False if the process has gone."""
    with contextlib.suppress(psutil.Error):
        process.send_signal(signum)
        return True
    return False


def _killing(of):
    def fault(soak, slot):
        victim = _victim(soak, slot, of)
        # A process that was forked ahead may start its job as an orphan, and can't then name the victim as its parent.
        below = _descendants(victim) if victim else []
        if victim and _signal(victim, signal.SIGKILL):
            slot.killed = [victim.pid, *below]
            yield 1

    fault.__name__ = f"kill_{of}"
    return fault


def _freezing(of):
    def fault(soak, slot):
        victim = _victim(soak, slot, of)
        if victim and _signal(victim, signal.SIGSTOP):
            yield soak.random.uniform(1, 8)
            _signal(victim, signal.SIGCONT)

    fault.__name__ = f"freeze_{of}"
    return fault


def kill_worker_alone(soak, slot):
    slot.killed = [process.pid for process in slot.worker.family()]  # each loses its worker
    slot.worker.signal(signal.SIGKILL)
    slot.killed += [process.pid for process in slot.worker.family()]  # it may have forked meanwhile
    yield 1


def kill_container(soak, slot):
    slot.killed = [process.pid for process in slot.worker.family()]
    slot.worker.kill_all()
    yield 1


def freeze_container(soak, slot):
    slot.worker.freeze()
    yield soak.random.uniform(1, 8)
    slot.worker.thaw()


def cut_off(soak, slot):
    slot.proxy.freeze()
    yield soak.random.uniform(1, 8)
    slot.proxy.thaw()


def restart_redis(soak, slot):
    soak.rig.server.stop()
    yield soak.random.uniform(0, 8)
    soak.rig.server.start()


def restart_rabbitmq(soak, slot):
    soak.rabbit.stop()
    yield 0
    soak.rabbit.start()


def fail_over(soak, slot):
    """The master dies with its replica up to date. What a replica that lagged brings back, no promise covers."""
    group = soak.sentinel
    with group.master.client() as master, group.replica.client() as replica:
        group.replica.wait_until_synced()
        master.client_pause(600_000, all=False)
        written = master.info("replication")["master_repl_offset"]
        until(lambda: replica.info("replication")["slave_repl_offset"] >= written, "the replica to catch up")
    group.failover()
    group.replica.start()
    with group.replica.client() as fallen:
        fallen.replicaof("127.0.0.1", group.master.port)
    yield 0


def shut_down(soak, slot):
    began, worker = time.time(), slot.worker
    worker.signal(signal.SIGTERM)
    yield 0
    while worker.running and time.time() - began < _SHUTDOWN_LIMIT:
        yield 0.1
    span = {"from": began, "until": time.time()}
    soak.log("shutdown", host=slot.host, worker=worker.pid, exited=not worker.running, **span)
    if worker.running:
        for process in worker.family():
            with contextlib.suppress(OSError, psutil.Error):
                waits_in = Path(f"/proc/{process.pid}/wchan").read_text()
                print(f"Left after a shutdown: {process.pid}, child of {process.ppid()}, in {waits_in}")
        if soak.rig.kind == "celery":
            worker.signal(signal.SIGUSR1)  # which has it log the stacks of its threads
            yield 2
        worker.kill_all()


def _insisting(call):
    while True:
        with contextlib.suppress(jobguard.StoreUnavailable):
            return call()
        yield 0.5


def drain(soak, slot):
    """The host is surely drained from `shut` until `open`, and may be for the whole span."""
    began, now = time.time(), soak.random.random() < 0.5
    yield from _insisting(lambda: soak.rig.client.drain(slot.host, now=now))
    shut = time.time()
    yield soak.random.uniform(1, 8)
    span = {"from": began, "shut": shut, "open": time.time()}
    yield from _insisting(lambda: soak.rig.client.undrain(slot.host))
    soak.log(
        "drain", host=slot.host, now=now, is_heeded=slot.flavour in ("guarded", "threads"), until=time.time(), **span
    )


def chosen(soak):
    """The faults of one worker, and those of more than one."""
    # A Sentinel gives out the master's own address, so there no proxy stands in the way.
    own = [fault for fault in _OF_ONE_WORKER if not (soak.sentinel and fault is cut_off)]
    shared = [fail_over if soak.sentinel else restart_redis, *([restart_rabbitmq] if soak.rabbit else [])]
    return ([*own, shut_down, shut_down], [*shared, drain]) if soak.plan.wide else (own, shared)


_OF_ONE_WORKER = [
    *(make(of) for make in (_killing, _freezing) for of in ("job", "spare", "guardian", "runner")),
    kill_worker_alone,
    kill_container,
    freeze_container,
    cut_off,
]
