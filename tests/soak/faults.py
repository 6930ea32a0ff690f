"""The faults. Each is a generator: it strikes, yields how long it is to last, and repairs. A miss yields nothing."""

import contextlib
import signal

import psutil


def _victim(soak, slot, of):
    """A process of a job that this worker is running, by pid as the job itself reported it. None if it runs none."""
    family = {process.pid: process for process in slot.worker.family()}
    for event in reversed(soak.ledger.events()[-200:]):
        if event["event"] == "start" and event["process"][0] in family:
            with contextlib.suppress(psutil.Error, KeyError):
                guardian = family[event["guardian"]]
                victim = {"job": family[event["process"][0]], "guardian": guardian, "runner": guardian.parent()}[of]
                return victim if victim in family.values() else None
    return None


def _signal(process, signum):
    """False if the process has gone."""
    with contextlib.suppress(psutil.Error):
        process.send_signal(signum)
        return True
    return False


def _killing(of):
    def fault(soak, slot):
        victim = _victim(soak, slot, of)
        if victim and _signal(victim, signal.SIGKILL):
            slot.killed = [victim.pid]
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


OF_ONE_WORKER = [
    *(make(of) for make in (_killing, _freezing) for of in ("job", "guardian", "runner")),
    kill_worker_alone,
    kill_container,
    freeze_container,
    cut_off,
]
