"""On RQ a job's needs may show only as it is imported, and the job is in none of RQ's lists while it waits."""

import signal

import pytest

from tests.placing import declaring
from tests.placing.driving import hold, holding, start_workers, submit, waiting
from tests.support.waiting import until


def enqueue_by_name(rig, name):
    job = rig.queue.create_job("tests.placing.declaring.train", [name], job_id=name)
    del job._jobguard_declared  # as from a process that has never imported it
    rig.queue.enqueue_job(job)


@pytest.mark.core
@pytest.mark.parametrize("start_method", ["auto", "fork"])
def test_a_job_that_was_enqueued_by_name_waits_once_it_has_been_imported(make_rig, start_method):
    rig = make_rig("rq")
    start_workers(rig, 2, JOBGUARD_GPUS="4", JOBGUARD_START_METHOD=start_method)
    holding(rig, "first", needs_gpus=1)
    enqueue_by_name(rig, "late")

    record = waiting(rig, "late", "first has GPU 4")

    assert (record.attempts, rig.status("late"), rig.queue.started_job_registry.count) == ((), "queued", 1)
    rig.release("first")
    rig.release("late")
    assert (rig.result("late"), rig.lines("has-late")[0]["visible"]) == ("late", "4")
    assert (len(rig.client.get("late").attempts), len(rig.lines("has-late"))) == (1, 1)


@pytest.mark.core
def test_a_stock_worker_fails_such_a_job_with_the_remedy(make_rig):
    rig = make_rig("rq-stock")
    rig.start_worker(JOBGUARD_GPUS="0")

    job_id = rig.queue.enqueue(declaring.train, "never").id

    assert "jobguard.rq.GuardedWorker" in rig.failure(job_id)
    assert (rig.wait(job_id).reason, rig.lines("has-never")) == ("bad-options", [])


def test_a_burst_runs_what_it_can_hold_and_sends_the_rest_back(make_rig):
    rig = make_rig("rq")
    job_ids = [submit(rig, "seen", needs_gpus=count) for count in (2, 1, 1, 3)]

    assert rig.start_worker("--burst", wait=False, JOBGUARD_GPUS="0").wait() == 0

    assert [rig.status(job_id) for job_id in job_ids] == ["queued", "finished", "finished", "queued"]
    assert rig.queue.job_ids == [job_ids[0], job_ids[3]]
    start_workers(rig, 1, JOBGUARD_GPUS="0,1")
    assert rig.result(job_ids[0])["gpus"] == [0, 1]


@pytest.mark.parametrize("how", ["cancel", "delete"])
def test_rqs_own_cancel_and_delete_reach_a_parked_job(make_rig, how):
    rig = make_rig("rq")
    (worker, _) = start_workers(rig, 2, JOBGUARD_GPUS="0")
    holding(rig, "first", needs_gpus=1)
    waiting(rig, hold(rig, "gone", needs_gpus=1), "first has")

    getattr(rig.job("gone"), how)()
    rig.release("first")

    assert rig.result(submit(rig, "seen", needs_gpus=1))
    assert (rig.client.get("gone").state, rig.lines("has-gone")) == ("killed-by-user", [])
    worker.signal(signal.SIGTERM)
    until(lambda: len(rig.client.list_workers()) == 1, "the worker to leave the list")


def test_a_worker_for_one_job_does_not_import_it_in_vain_for_ever(make_rig):
    rig = make_rig("rq")
    enqueue_by_name(rig, "late")
    rig.release("late")

    for _ in range(2):
        assert rig.start_worker("--max-jobs", 1, wait=False, JOBGUARD_GPUS="0").wait() == 0

    assert rig.status("late") == "finished"


def test_a_job_that_a_subclass_skips_or_fetches_again_keeps_no_gpu(make_rig):
    rig = make_rig("rq")
    rig.start_worker(worker_class="tests.placing.declaring.Refetching", JOBGUARD_GPUS="0")

    job_ids = [submit(rig, "seen", needs_gpus=1, job_id=name) for name in ("skipped", "fetched", "last")]

    assert [rig.wait(job_id).state for job_id in job_ids] == ["failed", "succeeded", "succeeded"]


def test_a_parked_job_whose_ttl_runs_out_has_expired_and_was_not_cancelled(make_rig):
    rig = make_rig("rq")
    start_workers(rig, 1, JOBGUARD_GPUS="none")

    record = rig.wait(hold(rig, "brief", needs_gpus=1, enqueue={"ttl": 8}))

    assert (record.state, record.reason) == ("timeout", "expired")


def test_a_job_that_is_scheduled_in_the_place_of_a_parked_one_waits_for_its_time(make_rig):
    rig = make_rig("rq")
    start_workers(rig, 2, JOBGUARD_GPUS="0")
    holding(rig, "first", needs_gpus=1)
    waiting(rig, hold(rig, "moved", needs_gpus=1), "first has")

    hold(rig, "moved", needs_gpus=1, delay=3600)
    rig.release("first")
    rig.release("moved")

    assert rig.result(submit(rig, "seen", needs_gpus=1))
    assert (rig.lines("has-moved"), rig.status("moved"), rig.client.get("moved").state) == ([], "scheduled", "queued")
