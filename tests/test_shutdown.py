"""What a job is told when its worker shuts down."""

import signal

import pytest

from tests.apps import jobs
from tests.support.waiting import hold_for, is_alive

pytestmark = pytest.mark.core


def assert_gone(rig, worker):
    if rig.kind == "rq-stock":  # it may then wait a minute for its listening thread
        worker.logged("nsubscribing from channel")
    else:
        worker.wait()


def assert_shut_down(rig, job_id, worker):
    record = rig.wait(job_id)
    assert (record.state, record.reason) == ("aborted", "worker-shutdown")
    assert "aborted: The worker was shut down" in rig.failure(job_id)
    assert_gone(rig, worker)
    assert rig.noted("on_end")["state"] == "aborted"
    return record


def test_a_warm_shutdown_asks_a_job_that_listens_and_leaves_the_next_in_the_queue(rig):
    worker = rig.start_worker()
    job_id, waiting = rig.submit(jobs.cooperate), rig.submit(jobs.count, "next")
    rig.noted("started")

    worker.signal(signal.SIGTERM)

    assert not assert_shut_down(rig, job_id, worker).forced
    assert rig.lines("checkpoint")
    assert rig.client.get(waiting).state == "queued"
    rig.start_worker()
    assert rig.result(waiting) == "next"


@pytest.mark.parametrize(("job", "on_shutdown"), [(jobs.hold, "auto"), (jobs.cooperate, "finish")])
def test_a_warm_shutdown_lets_other_jobs_finish(rig, job, on_shutdown):
    worker = rig.start_worker()
    job_id = rig.submit(job, on_shutdown=on_shutdown)
    rig.noted("started")

    worker.signal(signal.SIGTERM)
    worker.logged("arm shut")
    hold_for(1.5, lambda: rig.client.get(job_id).state == "running")
    rig.release()

    assert rig.wait(job_id).state == "succeeded"
    assert rig.settled(job_id) == "ok"
    assert_gone(rig, worker)


def test_on_shutdown_stop_interrupts_a_job_that_does_not_listen(rig):
    worker = rig.start_worker()
    job_id = rig.submit(jobs.hold, on_shutdown="stop")
    rig.noted("started")

    worker.signal(signal.SIGTERM)

    assert_shut_down(rig, job_id, worker)
    assert rig.lines("finally")


@pytest.mark.parametrize("pool", ["prefork", "solo", "threads"])
def test_celerys_cold_shutdown_stops_any_job(celery_rig, pool):
    rig = celery_rig
    worker = rig.start_worker(pool=pool)
    job_id = rig.submit(jobs.ignore_sigterm, on_shutdown="finish", grace="1h")
    pid = rig.noted("started")["pid"]

    worker.signal(signal.SIGQUIT)

    assert assert_shut_down(rig, job_id, worker).forced
    assert not is_alive(pid)


def test_celerys_soft_shutdown_gives_a_job_its_time_to_checkpoint(celery_rig):
    pytest.importorskip("celery", minversion="5.5")
    rig = celery_rig
    worker = rig.start_worker(settings={"worker_soft_shutdown_timeout": 8})
    job_id = rig.submit(jobs.cooperate, "go", "saved")
    rig.noted("started")

    worker.signal(signal.SIGQUIT)
    rig.noted("told")
    hold_for(4, lambda: rig.client.get(job_id).state in ("running", "stopping"))  # past a cold shutdown's grace
    rig.release("saved")

    assert not assert_shut_down(rig, job_id, worker).forced


def test_celerys_shutdown_command_is_a_warm_shutdown(celery_rig):
    rig = celery_rig
    worker = rig.start_worker()
    job_id = rig.submit(jobs.cooperate)
    rig.noted("started")

    rig.app.control.shutdown(destination=[worker.name])

    assert_shut_down(rig, job_id, worker)


def test_rqs_cold_shutdown_stops_any_job(rq_rig):
    rig = rq_rig
    worker = rig.start_worker()
    job_id = rig.submit(jobs.hold)
    rig.noted("started")

    worker.signal(signal.SIGTERM)
    worker.logged("warm shut down")
    hold_for(1.2, lambda: worker.running)  # RQ ignores a second signal within a second
    worker.signal(signal.SIGTERM)

    assert_shut_down(rig, job_id, worker)
    assert rig.lines("finally")


def test_docker_stop_tells_the_job_and_the_record_keeps_the_cause_after_the_kill(rig):
    worker = rig.start_worker()
    job_id = rig.submit(jobs.cooperate, "go", "never")
    rig.noted("started")

    worker.signal(signal.SIGTERM)
    rig.noted("told")
    rig.reached(job_id, lambda record: record.state == "stopping")
    worker.kill_all()

    record = rig.wait(job_id)
    assert (record.state, record.reason) == ("aborted", "worker-shutdown")
    assert "Before the job had ended" in record.message


def test_a_sigterm_to_every_process_as_systemd_sends_still_leaves_time_to_checkpoint(rig):
    worker = rig.start_worker()
    job_id = rig.submit(jobs.cooperate)
    rig.noted("started")

    worker.signal_all(signal.SIGTERM)

    assert rig.wait(job_id).state == "aborted"
    assert rig.lines("checkpoint")
    assert_gone(rig, worker)
