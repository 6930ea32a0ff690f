"""Results, exceptions and output come back as they do on the stock queue."""

import json

import pytest

import jobguard
from jobguard.celery import GuardedTask
from tests.apps import jobs
from tests.support.waiting import is_alive

pytestmark = pytest.mark.core


@pytest.mark.usefixtures("patient_wait")
def test_a_job_runs_in_a_process_of_its_own_and_returns_its_result(rig):
    worker = rig.start_worker()
    job_id = rig.submit(jobs.echo, {"accuracy": 0.9})

    record = rig.wait(job_id)

    assert (record.id, record.state, record.reason) == (job_id, "succeeded", None)
    assert rig.FINAL[rig.status(job_id)] == "ok"
    assert rig.result(job_id) == {"accuracy": 0.9}
    assert record.name.endswith("guarded")
    assert [(attempt.number, attempt.state) for attempt in record.attempts] == [(1, "succeeded")]
    assert record.attempts[0].started_at <= record.attempts[0].ended_at
    assert record.peak_memory > 0
    started = rig.noted("started")
    assert started["attempt"] == 1
    assert worker.pid not in (started["pid"], started["parent"])
    assert not is_alive(started["pid"])
    assert json.loads(json.dumps(record.to_dict()))["state"] == "succeeded"
    worker.logged(f"[{job_id}] ended as succeeded")
    assert worker.log.count(f"[{job_id}] started, attempt 1.") == 1


def test_an_exception_that_is_false_is_an_exception_all_the_same(rig):
    rig.start_worker()

    job_id = rig.submit(jobs.fail_falsely)

    assert rig.wait(job_id).reason == "exception"
    assert "FaultsError" in rig.failure(job_id)
    assert "JobTerminated" not in rig.failure(job_id)


def test_exceptions_keep_their_type_and_the_jobs_traceback(rig):
    rig.start_worker()
    plain, picky = rig.submit(jobs.fail, "bad batch"), rig.submit(jobs.fail_pickily)

    record = rig.wait(plain)

    assert (record.state, record.reason) == ("failed", "exception")
    assert record.message == "The job raised ValueError: bad batch."
    assert "raise ValueError(text)" in record.stack
    assert "ValueError: bad batch" in rig.failure(plain)
    assert "raise ValueError(text)" in rig.failure(plain)
    assert rig.wait(picky).reason == "exception"
    assert "diverged at epoch 3" in rig.failure(picky)


def test_a_result_that_the_queue_cannot_store_fails_clearly_and_the_worker_goes_on(rig):
    rig.start_worker()

    record = rig.wait(rig.submit(jobs.return_lock))

    assert (record.state, record.reason, rig.settled(record.id)) == ("failed", "bad-result", "failed")
    assert "lock" in record.message
    assert "lock" in rig.failure(record.id)
    assert len(rig.result(rig.submit(jobs.return_large, 20))) == 20 * jobs.MIB


def test_an_exception_that_cannot_be_pickled_is_still_the_jobs_own(full_rig):
    rig = full_rig
    rig.start_worker()

    record = rig.wait(rig.submit(jobs.fail_with_local_class))

    assert (record.state, record.reason) == ("failed", "exception")
    assert "only the job knows me" in rig.failure(record.id)


def test_what_cannot_cross_to_hooks_in_the_worker_fails_clearly(rig):
    rig.start_worker(JOBGUARD_START_METHOD="fork")
    expected = {
        rig.submit(jobs.return_lock): "returned a lock that can't be s",  # sent or stored, whichever is tried first
        rig.submit(jobs.return_unloadable): "can't be read in the worker",
        rig.submit(jobs.fail_with_local_class): "LocalError: only the job knows me",
    }

    for job_id, text in expected.items():
        record = rig.wait(job_id)
        assert (record.state, record.reason) == ("failed", "bad-result")
        assert text in record.message
        assert text in rig.failure(job_id)
    assert len(rig.result(rig.submit(jobs.return_large, 20))) == 20 * jobs.MIB


def test_the_debug_log_tells_an_attempts_life(full_rig):
    rig = full_rig
    worker = rig.start_worker(*(["-l", "debug"] if rig.kind == "celery" else ["--verbose"]))
    job_id = rig.submit(jobs.cooperate)
    rig.noted("started")

    rig.client.cancel(job_id)

    worker.logged("letting go of its lease")
    steps = ["the store says go", "started, attempt 1", "its guardian is process", "asking it to stop"]
    steps += ["decided as killed-by-user", "ended as killed-by-user", "letting go of its lease, with the queue told"]
    told = [step for line in worker.log.splitlines() if job_id in line for step in steps if step in line]
    assert sorted(told) == sorted(steps)
    assert told[-4:] == steps[-4:]


def test_sys_exit_fails_the_job_and_not_the_worker(rig):
    worker = rig.start_worker()

    record = rig.wait(rig.submit(jobs.call_exit, 3))

    assert (record.state, record.reason) == ("failed", "exit-code")
    assert "sys.exit(3)" in rig.failure(record.id)
    assert rig.result(rig.submit(jobs.echo, 1)) == 1
    assert worker.running


def test_output_reaches_both_the_workers_log_and_the_record(rig):
    worker = rig.start_worker()

    record = rig.wait(rig.submit(jobs.say, "hello"))

    for line in ("out: hello", "err: hello", "child: hello"):
        assert record.output.count(line) == 1
        assert worker.log.count(line) == 1


def test_a_job_is_queued_then_running_with_its_progress(rig):
    job_id = rig.submit(jobs.hold)
    assert rig.client.get(job_id).state == "queued"
    assert [record.id for record in rig.client.list_jobs(state="queued")] == [job_id]
    with pytest.raises(TimeoutError, match="still queued"):
        rig.client.wait(job_id, timeout=0.1)

    rig.start_worker()
    record = rig.reached(job_id, lambda record: record.progress and "holding" in record.output)

    assert record.state is jobguard.State.RUNNING
    assert (record.progress.step, record.progress.total, record.progress.info) == (7, 10, {"loss": 0.5})
    assert not record.unresponsive
    assert [record.id for record in rig.client.list_jobs(state="running")] == [job_id]
    assert rig.client.list_jobs(state="queued") == []
    rig.release()
    assert rig.wait(job_id).progress.step == 7


def test_an_ended_id_can_be_run_again_with_a_fresh_record(rig):
    rig.start_worker()
    assert rig.wait(rig.submit(jobs.fail, job_id="nightly")).state == "failed"

    record = rig.wait(rig.submit(jobs.echo, 2, job_id="nightly"))

    assert (record.state, len(record.attempts)) == ("succeeded", 1)
    assert [listed.state for listed in rig.client.list_jobs()] == ["succeeded"]


def test_options_declared_on_the_job_apply_and_one_job_can_lift_them(rig):
    rig.start_worker(JOBGUARD_MAX_MEMORY="2GiB")

    limited = rig.wait(rig.submit(jobs.hog, 800, task="declared"))
    rig.release()
    lifted = rig.wait(rig.submit(jobs.hog, 200, task="declared", max_memory=None))
    from_environment = rig.wait(rig.submit(jobs.echo))

    assert (limited.state, limited.attempts[0].evidence.memory_limit) == ("oom", 100 * jobs.MIB)
    assert (lifted.state, lifted.attempts[0].evidence.memory_limit) == ("succeeded", None)
    assert from_environment.attempts[0].evidence.memory_limit == 2 << 30


def test_a_fault_in_rqs_handling_of_a_failure_does_not_end_the_worker(rq_rig):
    rig = rq_rig
    rig.start_worker("--exception-handler", "tests.apps.rq_jobs.broken_handler")

    job_id = rig.submit(jobs.fail_with_undecodable_name)

    assert rig.wait(job_id).state == "failed"
    assert "ValueError: caf" in rig.failure(job_id)
    assert rig.result(rig.submit(jobs.echo, 1)) == 1


def test_a_task_that_the_worker_does_not_know_fails(celery_rig):
    rig = celery_rig
    rig.start_worker()
    newer = rig.app.task(jobs.echo, name="newer", base=GuardedTask, shared=False)

    record = rig.wait(newer.delay().id)

    assert (record.state, rig.settled(record.id)) == ("failed", "failed")
    assert "has no task called newer" in record.message
