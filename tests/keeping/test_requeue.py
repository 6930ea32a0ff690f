"""With `on_shutdown="requeue"` a shutdown costs no retry, and the job goes first."""

import os
import signal

import celery
import psutil
import pytest
import rq

from tests.apps import jobs
from tests.keeping import acts
from tests.keeping.driving import endings, submit
from tests.placing.driving import start_workers, waiting
from tests.support.setups import set_up
from tests.support.waiting import until

pytestmark = pytest.mark.core

SHUTDOWN = ("aborted", "worker-shutdown")


def shut_down(rig, worker, job_id, attempts):
    rig.noted("seen", attempts)
    worker.signal(signal.SIGTERM)
    rig.reached(job_id, lambda record: record.state == "queued")
    if rig.kind == "rq-stock":
        worker.logged("nsubscribing from channel")
        # A stock worker doesn't wait for the process that sends the job again.
        until(lambda: rig.job(job_id).get_status() == "queued", "the job to be back on its queue")
    else:
        worker.wait()


def test_shutdowns_spend_no_retry_and_the_job_goes_before_a_backlog(rig):
    own_retry = {"enqueue": {"retry": rq.Retry(1)}} if rig.kind != "celery" else {}
    job_id = submit(rig, "train", "long", on_shutdown="requeue", **own_retry)
    backlog = [rig.submit(jobs.count, f"new-{number}") for number in range(3)]

    for attempt in (1, 2):
        shut_down(rig, rig.start_worker(), job_id, attempt)
    rig.release("long")
    rig.start_worker()

    assert rig.result(job_id) == 2
    rig.result(backlog[-1])
    assert rig.lines("ran") == ["long", "long", "long", "new-0", "new-1", "new-2"]
    assert endings(rig.wait(job_id)) == [SHUTDOWN, SHUTDOWN, ("succeeded", None)]
    assert rig.client._store.read(job_id).retried == {}
    assert rig.kind == "celery" or rig.job(job_id).retries_left == 1
    assert [one["state"] for one in rig.lines("on_end") if one["id"] == job_id] in ([], ["succeeded"])


def test_it_goes_before_a_backlog_under_a_key_prefix(make_rig):
    rig = make_rig("celery", broker_transport_options={"global_keyprefix": "prod:"})
    job_id = submit(rig, "train", "long", on_shutdown="requeue")
    last = [rig.submit(jobs.count, f"new-{number}") for number in range(3)][-1]
    shut_down(rig, rig.start_worker(), job_id, 1)
    rig.release("long")
    rig.start_worker()

    rig.result(last)
    assert rig.lines("ran")[:2] == ["long", "long"]


def test_with_no_backlog_it_goes_back_to_the_broker_where_an_autoscaler_sees_it(celery_rig):
    rig = celery_rig
    job_id = submit(rig, "train", "long", on_shutdown="requeue")

    shut_down(rig, rig.start_worker(), job_id, 1)

    assert rig.client._store.redis.llen(rig.queue) == 1


@pytest.mark.skipif(celery.VERSION < (5, 5), reason="quorum queues came with Celery 5.5")
def test_it_goes_before_a_backlog_in_rabbitmq(make_rig, tmp_path):
    with set_up("celery-rabbitmq", make_rig, tmp_path) as (rig, _):
        worker = rig.start_worker()
        job_id = submit(rig, "train", "long", on_shutdown="requeue")
        last = [rig.submit(jobs.count, f"new-{number}") for number in range(3)][-1]
        shut_down(rig, worker, job_id, 1)
        rig.release("long")
        rig.start_worker()

        rig.result(last)
        assert rig.lines("ran")[:2] == ["long", "long"]


def test_a_drain_at_once_requeues_it_ahead_of_jobs_that_wait_for_a_gpu(full_rig):
    rig = full_rig
    start_workers(rig, 2, JOBGUARD_HOST="spot", JOBGUARD_GPUS="0")
    job_id = submit(rig, "train", "long", on_shutdown="requeue", needs_gpus=1)
    rig.noted("seen")
    others = [rig.submit(jobs.count, f"new-{number}", needs_gpus=1) for number in range(2)]
    waiting(rig, others[-1], "GPU")

    rig.client.drain("spot", now=True)
    waiting(rig, job_id, "drained")
    rig.release("long")
    start_workers(rig, 1, JOBGUARD_HOST="spare", JOBGUARD_GPUS="0")

    assert rig.result(job_id) == 1
    rig.result(others[-1])
    assert rig.lines("ran") == ["long", "long", "new-0", "new-1"]
    record = rig.wait(job_id)
    assert [(attempt.host, attempt.gpus) for attempt in record.attempts] == [("spot", (0,)), ("spare", (0,))]


def test_a_host_that_goes_before_the_job_has_stopped_costs_no_retry_either(full_rig):
    rig = full_rig
    worker = rig.start_worker()
    job_id = rig.submit(jobs.ignore_sigterm, on_shutdown="requeue", grace=600)
    rig.noted("started")
    worker.signal(signal.SIGTERM)
    rig.reached(job_id, lambda record: record.state == "stopping")

    worker.kill_all()
    rig.release()
    rig.start_worker()

    assert endings(rig.wait(job_id)) == [SHUTDOWN, ("succeeded", None)]


def test_a_service_manager_that_signals_every_process_requeues_it_too(rig):
    worker = rig.start_worker()
    job_id = submit(rig, "train", "long", on_shutdown="requeue")
    rig.noted("seen")

    worker.signal_all(signal.SIGTERM)
    rig.reached(job_id, lambda record: record.attempts[0].ended_at)
    if rig.kind != "rq-stock":
        worker.wait()
    rig.release("long")
    rig.start_worker()

    assert rig.wait(job_id).state == "succeeded"
    assert rig.result(job_id) == 1


@pytest.mark.parametrize("way_out", ["return", "sys.exit", "os._exit"])
def test_a_job_that_leaves_by_its_own_handler_before_its_guardian_has_looked_is_requeued(celery_rig, way_out):
    rig = celery_rig
    worker = rig.start_worker()
    job_id = submit(rig, "train_with_own_handler", way_out, on_shutdown="requeue")
    job = rig.noted("started")
    guardian = psutil.Process(job["parent"])
    guardian.suspend()
    until(lambda: guardian.status() == psutil.STATUS_STOPPED, "the guardian to stop")

    guardian.terminate()
    os.kill(job["pid"], signal.SIGTERM)
    rig.noted("leaving")
    worker.signal(signal.SIGTERM)
    worker.logged("Warm shutdown")
    guardian.resume()
    rig.start_worker()

    assert rig.result(job_id) == "whole"


def pool_process(job):
    return psutil.Process(job["parent"]).ppid()


@pytest.mark.parametrize("first", [lambda job: job["pid"], pool_process], ids=["the job", "its pool process"])
def test_a_job_that_had_its_signal_first_and_is_killed_as_it_saves_is_requeued(celery_rig, first):
    rig = celery_rig
    worker = rig.start_worker()
    job_id = rig.submit(jobs.cooperate, "go", "saved", on_shutdown="requeue", grace=600)
    os.kill(first(rig.noted("started")), signal.SIGTERM)
    rig.reached(job_id, lambda record: record.state == "stopping")
    worker.signal(signal.SIGTERM)
    rig.reached(job_id, lambda record: record.reason == "worker-shutdown")

    worker.kill_all()
    rig.release()
    rig.start_worker()

    assert endings(rig.wait(job_id)) == [SHUTDOWN, ("succeeded", None)]


def test_it_is_requeued_if_the_job_has_its_signal_and_stops_before_the_worker_has_its_own(rig):
    worker = rig.start_worker_importing("tests.apps.wide_signal_spread")
    job_id = rig.submit(jobs.cooperate, on_shutdown="requeue")

    os.kill(rig.noted("started")["pid"], signal.SIGTERM)
    worker.logged("It is requeued if its worker shuts down now")
    worker.signal(signal.SIGTERM)

    record = rig.reached(job_id, lambda record: record.attempts[-1].ended_at)
    assert (record.state, record.attempts[-1].state) == ("queued", "aborted")


def test_or_if_its_pool_process_dies_of_the_signal_before_the_worker_has_its_own(celery_rig):
    rig = celery_rig
    worker = rig.start_worker_importing("tests.apps.wide_signal_spread")
    job_id = rig.submit(jobs.cooperate, on_shutdown="requeue")

    os.kill(pool_process(rig.noted("started")), signal.SIGTERM)
    worker.logged("It is requeued if its worker shuts down now")
    worker.signal(signal.SIGTERM)

    record = rig.reached(job_id, lambda record: record.attempts[-1].ended_at)
    assert (record.state, record.attempts[-1].state) == ("queued", "aborted")


def test_or_if_a_stock_work_horse_has_its_signal_only_once_the_job_has_stopped(make_rig):
    rig, callback = make_rig("rq-stock"), rq.Callback(acts.hold_after_failure, timeout=600)
    worker = rig.start_worker()
    job_id = submit(rig, "train", "long", on_shutdown="requeue", enqueue={"on_failure": callback})
    rig.noted("seen")
    worker.signal(signal.SIGTERM)

    os.kill(rig.noted("failing"), signal.SIGTERM)

    rig.release("failed")
    rig.release("long")
    rig.start_worker()
    assert rig.wait(job_id).state == "succeeded"


def test_a_pool_process_that_dies_alone_is_no_shutdown(celery_rig):
    celery_rig.start_worker()
    job_id = celery_rig.submit(jobs.cooperate, on_shutdown="requeue")

    os.kill(pool_process(celery_rig.noted("started")), signal.SIGTERM)

    assert endings(celery_rig.wait(job_id)) == [("aborted", "worker-lost")]


def test_a_signal_to_the_job_alone_is_no_shutdown(celery_rig):
    celery_rig.start_worker()
    job_id = celery_rig.submit(jobs.cooperate, on_shutdown="requeue")

    os.kill(celery_rig.noted("started")["pid"], signal.SIGTERM)

    assert endings(celery_rig.wait(job_id)) == [("aborted", "signal")]


def test_a_host_that_goes_without_notice_is_no_shutdown(full_rig):
    worker = full_rig.start_worker()
    job_id = submit(full_rig, "train", "long", on_shutdown="requeue")
    full_rig.noted("seen")

    worker.kill_all()

    assert endings(full_rig.wait(job_id)) == [("aborted", "worker-lost")]


def test_a_cancel_during_the_shutdown_rules_out_the_requeue(full_rig):
    rig = full_rig
    worker = rig.start_worker()
    job_id = rig.submit(jobs.cooperate, "go", "saved", on_shutdown="requeue")
    rig.noted("started")
    worker.signal(signal.SIGTERM)
    rig.reached(job_id, lambda record: record.state == "stopping")

    rig.client.cancel(job_id)
    rig.release("saved")

    assert endings(rig.wait(job_id)) == [SHUTDOWN]
    assert rig.settled(job_id) == "failed"


def test_a_celery_task_that_has_started_in_time_does_not_expire(celery_rig):
    rig = celery_rig
    worker = rig.start_worker()
    train = rig.signature(jobs.call, "tests.keeping.acts:train", "long", on_shutdown="requeue")
    job_id, clock = train.apply_async(expires=8).id, rig.signature(jobs.count, "late").apply_async(expires=8).id
    shut_down(rig, worker, job_id, 1)
    assert rig.wait(clock).reason == "expired"

    rig.release("long")
    rig.start_worker()

    assert rig.result(job_id) == 1
