"""`on_end`."""

import os
import subprocess
import sys

import pytest

from tests.apps import jobs
from tests.support.processes import ROOT, clean_environment

pytestmark = pytest.mark.core


def test_it_runs_once_for_every_ending_outside_the_job(rig):
    queued = rig.submit(jobs.echo)
    rig.client.cancel(queued)
    rig.start_worker()
    if rig.kind == "rq-stock":  # a stock worker never meets a job that has left its queue
        rig.start_watcher()
    expected = {
        queued: "killed-by-user",
        rig.submit(jobs.echo): "succeeded",
        rig.submit(jobs.fail): "failed",
        rig.submit(jobs.segfault): "crashed",
        rig.submit(jobs.hog, max_memory="50MiB"): "oom",
        rig.submit(jobs.hold, max_runtime=0.3): "timeout",
    }

    for job_id in expected:
        rig.reached(job_id, lambda record: record.hook and record.hook.status == "done")

    ends = rig.lines("on_end")
    assert sorted((end["id"], end["state"]) for end in ends) == sorted(expected.items())
    assert not {end["pid"] for end in ends} & {started["pid"] for started in rig.lines("started")}


def test_it_runs_for_a_job_cancelled_through_rq_itself(make_rig):
    rig = make_rig("rq")
    rig.start_worker()

    rig.job(rig.submit(jobs.echo, delay=3600)).cancel()

    assert rig.noted("on_end")["state"] == "killed-by-user"


def test_it_may_be_a_method_of_the_task(celery_rig):
    celery_rig.start_worker()

    celery_rig.submit(jobs.echo, task="declared")

    assert celery_rig.noted("method") == ["declared", "succeeded"]


def test_one_that_raises_is_tried_a_few_times_and_shown_on_the_record(rig):
    rig.release("hook-raises")
    worker = rig.start_worker()

    record = rig.reached(rig.submit(jobs.echo), lambda record: record.hook and record.hook.status == "failed")

    assert (record.state, record.hook.tries) == ("succeeded", 4)
    assert record.hook.error == "The hook raised RuntimeError: the hook is broken."
    assert len(rig.lines("on_end")) == 4
    assert 'raise RuntimeError("the hook is broken")' in worker.log


def test_ones_that_hang_hold_up_no_job_and_no_settling(rig):
    rig.release("hook-hangs")
    rig.start_worker()

    job_ids = [rig.submit(jobs.echo, number) for number in range(10)]

    assert [rig.result(job_id) for job_id in job_ids] == list(range(10))
    assert rig.client.get(job_ids[0]).hook.status == "pending"
    cancelled = rig.submit(jobs.echo, delay=3600)
    rig.client.cancel(cancelled)
    assert rig.settled(cancelled) == "stopped"
    rig.release("hook-may-go")
    rig.noted("on_end", 10)


def test_one_that_hangs_is_stopped_at_its_timeout(full_rig):
    full_rig.release("hook-hangs")
    full_rig.start_worker(JOBGUARD_HOOK_TIMEOUT="0.5s")

    record = full_rig.reached(full_rig.submit(jobs.echo), lambda record: record.hook and record.hook.error)

    assert record.hook.error == "The hook did not end within 500 ms."


def test_a_burst_worker_runs_a_retry_that_has_fallen_due_since_the_last(make_rig):
    rig = make_rig("rq")
    job_id = rig.submit(jobs.fail_until_attempt, 2, retry_on={"failed": 1})
    assert rig.start_worker("--burst", wait=False, JOBGUARD_RETRY_BACKOFF="1h").wait() == 0
    stored = rig.client._store.read(job_id)
    rig.server.client().zadd(f"jobguard:v1:todo:{stored.scope}", {stored.run: 0})  # the hour is over

    assert rig.start_worker("--burst", wait=False).wait() == 0

    assert rig.client.get(job_id).state == "succeeded"


def test_a_burst_worker_runs_its_hooks_before_it_exits(make_rig):
    rig = make_rig("rq")
    rig.submit(jobs.echo)

    assert rig.start_worker("--burst", wait=False).wait() == 0

    assert [end["state"] for end in rig.lines("on_end")] == ["succeeded"]


def test_a_settlers_step_is_not_hung_by_a_date_that_another_thread_is_reading():
    program = """
import _strptime, time
from jobguard._process.plan import Limits, Plan, Terms, Work
from jobguard._process.supervisor import supervise

class Step(Work):
    def run(self):
        time.strptime("2026", "%Y")

with _strptime._cache_lock, supervise(Plan(Step(), Terms(Limits(max_runtime=30), cgroups=False)), "step") as step:
    print(step.wait().ending.state.value)
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert ran.stdout.strip() == "succeeded", ran.stderr


def test_a_settlers_step_is_not_hung_by_a_module_that_another_thread_is_importing(tmp_path):
    (tmp_path / "slow.py").write_text("import __main__\n__main__.pause()\nWHOLE = True\n")
    program = """
import os, threading
from jobguard._process.plan import Limits, Plan, Terms, Work
from jobguard._process.supervisor import supervise

worker, importing = os.getpid(), threading.Event()

def pause():
    if os.getpid() == worker:
        importing.set()
        threading.Event().wait()

class Step(Work):
    def run(self):
        from slow import WHOLE

threading.Thread(target=__import__, args=["slow"], daemon=True).start()
importing.wait()
with supervise(Plan(Step(), Terms(Limits(max_runtime=30), cgroups=False), "always-fork"), "step") as step:
    print(step.wait().ending.state.value)
"""
    path = os.pathsep.join([str(tmp_path), str(ROOT)])
    ran = subprocess.run(
        [sys.executable, "-c", program], env=clean_environment(PYTHONPATH=path), capture_output=True, text=True
    )

    assert ran.stdout.strip() == "succeeded", ran.stderr


HOLDS_REDIS_LOCKS_AT_EACH_FORK = """
import gc, os, threading

worker, fork = os.getpid(), os.fork

def fork_while_another_thread_holds_them():
    if os.getpid() != worker:
        return fork()
    holding, forked = threading.Event(), threading.Event()
    owners = [one for one in gc.get_objects() if type(one).__name__ in ("ConnectionPool", "EventDispatcher")]

    def hold():
        held = [one._lock for one in owners if hasattr(one, "_lock") and one._lock.acquire(timeout=1)]
        holding.set()
        forked.wait()
        for lock in held:
            lock.release()

    threading.Thread(target=hold, name="jobguard-test").start()
    holding.wait()
    if pid := fork():
        forked.set()
    return pid

os.fork = fork_while_another_thread_holds_them
"""


def test_neither_a_step_nor_a_job_is_hung_by_a_thread_that_is_using_rqs_client(make_rig):
    rig = make_rig("rq")
    (rig.folder / "holding.py").write_text(HOLDS_REDIS_LOCKS_AT_EACH_FORK)
    rig.start_worker_importing("holding")

    assert rig.result(rig.submit(jobs.fail_until_attempt, 2, retry_on={"failed": 1}))["number"] == 2


def test_a_crash_is_told_to_the_queue_with_no_warning(full_rig):
    rig = full_rig
    rig.start_worker()
    job_id = rig.submit(jobs.segfault)

    assert (rig.noted("on_end")["state"], rig.client.get(job_id).warnings) == ("crashed", ())
