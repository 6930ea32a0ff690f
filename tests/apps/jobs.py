"""What the test jobs do, on any queue. They talk to the test through files in the worker's folder.

Every hog and loop here is bounded, so that a broken limit fails a test and harms nothing else.
"""

import ctypes
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import jobguard

MIB = 1 << 20
LONGEST = 150


def note(name, value=None):
    with open(f"{name}.notes", "a") as file:
        file.write(json.dumps(value) + "\n")


def lines(name):
    return Path(f"{name}.notes").read_text().splitlines()


def on_end(record):
    note("on_end", {"id": record.id, "state": record.state, "reason": record.reason, "pid": os.getpid()})
    if os.path.exists("hook-raises"):
        raise RuntimeError("the hook is broken")
    if os.path.exists("hook-hangs"):
        _wait_for("hook-may-go")


def _wait_for(name, or_until=lambda: False):
    deadline = time.monotonic() + LONGEST
    while not os.path.exists(name) and not or_until() and time.monotonic() < deadline:
        time.sleep(0.01)


def started():
    attempt = jobguard.current_attempt()
    note("started", {"pid": os.getpid(), "parent": os.getppid(), "attempt": attempt and attempt.number})


def echo(value=None):
    started()
    return value


def say(text):
    print(f"out: {text}")
    print(f"err: {text}", file=sys.stderr)
    subprocess.run(["echo", f"child: {text}"], check=True)


def hold(name="go"):
    """Runs until it is released, and never asks whether to stop."""
    print("holding")
    jobguard.progress(7, total=10, loss=0.5)
    try:
        started()
        _wait_for(name)
    finally:
        note("finally")
    return "released"


def count_and_hold(label):
    count(label)
    _wait_for(f"go-{label}")


def request_seen():
    route = sys.modules["celery"].current_task.request.delivery_info
    return {"at": time.time(), "route": {name: route[name] for name in ("exchange", "routing_key", "priority")}}


def cooperate(name="go", checkpoint_waits_for=None):
    jobguard.should_stop()
    jobguard.progress(3, total=10)
    started()
    _wait_for(name, jobguard.should_stop)
    if jobguard.should_stop():
        note("told", time.time())
        if checkpoint_waits_for:
            _wait_for(checkpoint_waits_for)
        note("checkpoint")
    return "returned"


def ignore_sigterm():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    started()
    _wait_for("go")


def stick_in_c():
    started()
    libc = ctypes.PyDLL(None)  # which keeps the GIL
    mutex = ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_timedlock(mutex, (ctypes.c_long * 2)(int(time.time()) + LONGEST, 0))


def start_subprocesses(more=0):
    sleep = ["sleep", str(LONGEST)]
    crowd = [subprocess.Popen(sleep).pid for _ in range(more)]
    stubborn = subprocess.Popen(["sh", "-c", f"trap '' TERM; echo; exec sleep {LONGEST}"], stdout=subprocess.PIPE)
    stubborn.stdout.readline()
    daemon = subprocess.run(["sh", "-c", f"setsid sleep {LONGEST} >/dev/null 2>&1 & echo $!"], capture_output=True)
    pids = [subprocess.Popen(sleep).pid, subprocess.Popen(sleep, start_new_session=True).pid, stubborn.pid]
    note("subprocesses", [*pids, int(daemon.stdout), *crowd])


def hold_with_subprocesses(more=0):
    start_subprocesses(more)
    return hold()


def cooperate_with_subprocesses():
    start_subprocesses()
    return cooperate()


def hog(mebibytes=1024, after=None):
    started()
    if after:
        _wait_for(after)
    kept = []
    for _ in range(mebibytes // 4):
        kept.append(b"x" * (4 * MIB))
    _wait_for("go")


def hog_in_a_crowd(count):
    start_subprocesses(count)
    time.sleep(1)  # for the guardian to see them all before the memory grows
    hog(300)


def segfault():
    started()
    ctypes.string_at(0)


def exit_silently():
    started()
    os._exit(0)


def call_exit(code):
    sys.exit(code)


class PickyError(Exception):
    def __init__(self, epoch, loss):
        super().__init__(f"diverged at epoch {epoch}")
        self.loss, self.lock = loss, threading.Lock()


def fail(text="bad batch"):
    started()
    raise ValueError(text)


class FaultsError(Exception):
    def __len__(self):
        return 0


def fail_falsely():
    raise FaultsError("none listed")


def fail_pickily():
    raise PickyError(3, 1e9)


def fail_with_local_class():
    class LocalError(Exception):
        pass

    raise LocalError("only the job knows me")


def return_lock():
    return threading.Lock()


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def return_unloadable():
    return Unloadable()


def return_large(mebibytes):
    return "x" * (mebibytes * MIB)


def fail_until_attempt(number, how="fail"):
    attempt = jobguard.current_attempt()
    if attempt.number < number:
        jobguard.progress(attempt.number * 10)
        globals()[how]()
    started()
    return {"number": attempt.number, "previous": [attempt.previous.state, attempt.previous.progress.step]}


def kill_worker():
    """Takes down every process above it, as a job that exhausts its container does."""
    import psutil

    started()
    mark = os.environ["TEST_PROGRAM_MARK"]
    parents = psutil.Process().parents()
    ours = list(itertools.takewhile(lambda process: process.environ().get("TEST_PROGRAM_MARK") == mark, parents))
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for process in reversed(ours):
            process.send_signal(signum)
    _wait_for("never")


def call(path, *args):
    """Run a function of another test application."""
    import pkgutil

    return pkgutil.resolve_name(path)(*args)


def id_in_environment():
    return [os.environ["RQ_JOB_ID"], subprocess.check_output(["printenv", "RQ_JOB_ID"], text=True).strip()]


def count(label):
    note("ran", label)
    return label


def act_out(story):
    """A story of `kill_points`."""
    attempt = jobguard.current_attempt()
    count([attempt.job_id, attempt.number])
    if story == "vanishes":
        kill_worker()
    if story == "crashes":
        segfault()
    if story == "raises" or (story == "retries" and attempt.number == 1):
        fail()
    return attempt.job_id


def hold_and_count(label):
    count(label)
    return hold()


def keep_writing_state():
    """Writes to the queue's own record for as long as it is let, whatever it is told."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if jobguard.current_attempt().number > 1:
        return hold()
    started()

    def write():
        if job := sys.modules["rq"].get_current_job() if "rq" in sys.modules else None:
            job.meta["zombie"] = os.path.exists("thawed")
            job.save_meta()
        else:
            sys.modules["celery"].current_task.update_state(state="ZOMBIE" if os.path.exists("thawed") else "PROGRESS")
        jobguard.progress(-1 if os.path.exists("thawed") else 1)

    _wait_for("never", lambda: os.path.exists("thawed"))
    write()
    note("wrote")
    _wait_for("go", jobguard.should_stop)
    return "zombie's result"


def fail_with_undecodable_name():
    raise ValueError(os.fsdecode(b"caf\xe9.csv"))


def checkpoint_and_retry(interval=0):
    if jobguard.current_attempt().number > 1:
        return "resumed"
    cooperate()
    if "rq" in sys.modules and sys.modules["rq"].get_current_job():
        return sys.modules["rq"].Retry(max=1, interval=interval)
    raise sys.modules["celery"].current_task.retry(countdown=interval)


def ask_for_retry():
    return sys.modules["rq"].Retry(max=1) if jobguard.current_attempt().number == 1 else "again"


def cut_chain_short():
    sys.modules["celery"].current_task.request.chain = None
    return "enough"


def signal_own_group():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(0, signal.SIGTERM)
    started()
    _wait_for("go")


def reject_for_memory():
    from celery.exceptions import Reject

    if jobguard.current_attempt().number == 1:
        raise Reject("no room here", requeue=True) from MemoryError()


def reject_once():
    from celery.exceptions import Reject

    if jobguard.current_attempt().number == 1:
        raise Reject("not now", requeue=False)


def retry_into_nowhere():
    """No worker takes that queue, so it is as if the broker had dropped the message."""
    from celery import current_task

    raise current_task.retry(countdown=0, queue="nowhere", expires=1)


def fail_when_released():
    hold()
    fail()


def return_set():
    return {1, 2}


def report_odd_progress():
    cycle = []
    cycle.append(cycle)
    jobguard.progress(1, loss=float("nan"), path=Path("model.pt"), cycle=cycle, log="x" * 100_000)
