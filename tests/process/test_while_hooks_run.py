"""Between a job's function and its record's end, the queue knows the ending and the job's processes still live."""

import signal
from datetime import timedelta

import psutil
import pytest
import rq

from tests.apps import jobs
from tests.dropin.sides import path_of
from tests.process.apps import acts
from tests.process.rigs import QUEUES
from tests.support.waiting import is_alive, until

pytestmark = pytest.mark.xdist_group("process-while-hooks-run")

WAITS = [acts.wait_to_be_let_go]


def cancel_during_the_hook(rig, job_id):
    rig.noted(f"{job_id}-hook")
    rig.client.cancel(job_id)
    rig.release(f"{job_id}-hook")


@pytest.mark.parametrize("where", QUEUES)
def test_a_cancel_rules_out_a_retry_that_the_queue_has_been_told_of(rig):
    hook = "on_failure" if rig.kind == "rq" else "on_retry"
    job_id = rig.start(jobs.fail, hooks={hook: WAITS}, retry_on={"failed": 2})

    cancel_during_the_hook(rig, job_id)

    assert rig.settled(job_id) == "stopped"
    rig.drain()
    assert (rig.client.get(job_id).state, rig.called(job_id).count("body")) == ("killed-by-user", 1)


@pytest.mark.skipif(not hasattr(rq.Worker, "handle_job_retry"), reason="needs RQ 2.1")
@pytest.mark.parametrize("where", ["rq"])
def test_a_cancel_rules_out_a_retry_that_rq_has_already_enqueued(rig):
    job_id = rig.start(acts.ask_rq_for_a_retry, hooks={"atexit": WAITS})

    cancel_during_the_hook(rig, job_id)

    assert rig.settled(job_id) == "stopped"
    rig.drain()
    assert (rig.client.get(job_id).state, rig.called(job_id).count("body")) == ("killed-by-user", 1)


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_an_id_that_is_sent_again_meanwhile_gets_a_record_of_its_own(rig, is_cancelled):
    job_id = rig.start(jobs.fail, hooks={"after_return": WAITS})
    rig.noted(f"{job_id}-hook")

    rig.send(job_id, "guarded", [path_of(jobs.echo), 2], {})
    if is_cancelled:
        rig.client.cancel(job_id)
    rig.release(f"{job_id}-hook")

    assert rig.wait(job_id).state == ("killed-by-user" if is_cancelled else "succeeded")
    rig.drain()
    assert rig.called(job_id).count("body") == (1 if is_cancelled else 2)


def test_a_process_that_a_stopped_job_has_left_gets_no_more_than_the_grace(rig):
    job_id = rig.start_ready(acts.leave_a_child, True, hooks={"task_postrun": WAITS}, grace=3)
    rig.client.cancel(job_id)
    rig.noted(f"{job_id}-hook")

    until(lambda: not is_alive(rig.noted(f"{job_id}-ready")), "the child to be killed")

    assert is_alive(rig.pid(job_id)), "the hook was cut short"
    rig.release(f"{job_id}-hook")
    assert rig.wait(job_id).state == "killed-by-user"


def test_a_process_that_a_job_has_left_is_still_held_to_max_memory(rig):
    job_id = rig.start(acts.leave_a_child, False, 300, hooks={"task_postrun": WAITS}, max_memory="200MiB")
    rig.noted(f"{job_id}-hook")

    rig.release(job_id)

    record = rig.wait(job_id)
    assert record.state == "succeeded"
    assert "max_memory" in " ".join(record.warnings)


@pytest.mark.parametrize("is_lost", [False, True])
def test_an_rq_failure_callback_that_crashes_is_not_called_again(own_worker, is_lost):
    rig = own_worker("rq")
    job_id = rig.start(acts.hold if is_lost else jobs.segfault, hooks={"on_failure": [jobs.segfault]})
    if is_lost:
        rig.noted(f"{job_id}-ready")
        rig.worker.kill_all()
        rig.start_worker()

    assert rig.settled(job_id) == "failed"
    assert rig.called(job_id).count("on_failure") == 1
    assert "hooks" in " ".join(rig.wait(job_id).warnings)


def test_the_on_end_of_a_job_whose_worker_dies_meanwhile_is_not_disturbed(own_worker):
    rig = own_worker("rq", JOBGUARD_ON_END=path_of(acts.outlast_a_second))
    job_id = rig.start(acts.nothing, hooks={"on_success": WAITS})
    rig.noted(f"{job_id}-hook")
    guardian = psutil.Process(rig.event(job_id, "body")["parent"])
    until(lambda: len(guardian.children()) > 1, "the next process to be forked")

    rig.worker.signal(signal.SIGKILL)
    rig.worker.wait()
    rig.release(f"{job_id}-hook")

    hook = rig.reached(job_id, lambda record: record.hook and record.hook.tries).hook
    assert (hook.status, hook.tries) == ("done", 1)


def test_a_hook_is_cut_off_though_redis_refuses_our_subscription(own_worker, server):
    server.client().execute_command("ACL SETUSER default resetchannels &rq:* &jobguard:v1:todo:*")
    rig = own_worker("rq", JOBGUARD_HOOK_TIMEOUT="1s")

    assert "had not returned" in " ".join(rig.succeed(hooks={"on_success": [acts.hang]}).warnings)


def sent_again_during_its_hooks(rig):
    job_id = rig.start(jobs.fail, hooks={"on_failure": [acts.hold_in_hook]})
    rig.noted(f"{job_id}-in-hook")
    rig.send(job_id, "guarded", [path_of(jobs.count), job_id], {})
    return job_id


@pytest.mark.parametrize("where", QUEUES)
def test_a_wait_that_begins_then_is_for_the_run_that_has_been_sent_since(rig):
    job_id = sent_again_during_its_hooks(rig)
    events = rig.client.events(job_id=job_id)

    rig.release(f"{job_id}-hook")

    assert [record.state for record in events][-1] == "succeeded"


@pytest.mark.parametrize("where", QUEUES)
def test_so_is_a_cancel(rig):
    job_id = sent_again_during_its_hooks(rig)

    rig.client.cancel(job_id)

    rig.release(f"{job_id}-hook")
    rig.drain()
    assert (rig.wait(job_id).state, job_id in rig.lines("ran")) == ("killed-by-user", False)


@pytest.mark.parametrize("where", ["rq"])
def test_a_cancel_then_spares_a_later_enqueue_of_the_id(rig):
    job_id = sent_again_during_its_hooks(rig)
    rig.client.cancel(job_id)

    rig.send(job_id, "guarded", [path_of(jobs.count), "later"], {})

    rig.release(f"{job_id}-hook")
    rig.drain()
    assert (rig.lines("ran").count("later"), job_id in rig.lines("ran")) == (1, False)


@pytest.mark.parametrize("where", ["rq"])
def test_a_cancel_then_holds_for_a_scheduled_job_that_goes_on_to_its_queue(rig):
    job_id = rig.start(jobs.fail, hooks={"on_failure": [acts.hold_in_hook]})
    rig.noted(f"{job_id}-in-hook")
    later = rig.queue.enqueue_in(timedelta(hours=1), jobs.count, job_id, job_id=job_id)

    rig.client.cancel(job_id)

    rig.queue.scheduled_job_registry.remove(later)
    rig.queue.enqueue_job(later)  # as RQ's scheduler does
    rig.release(f"{job_id}-hook")
    rig.drain()
    assert (rig.wait(job_id).state, job_id in rig.lines("ran")) == ("killed-by-user", False)
