"""A store that fails, or a shutdown, between a Celery job's claim and its start costs neither job nor worker."""

import os
import signal

import pytest

from jobguard._store.store import PREFIX, store_for
from tests.apps import jobs
from tests.support.waiting import until

FAULTY = "tests.apps.store_faults"
ARRANGEMENTS = pytest.mark.parametrize("start_method", ["auto", "fork"])


@ARRANGEMENTS
def test_a_job_that_an_outage_and_a_cold_shutdown_keep_from_starting_is_sent_again(celery_rig, start_method):
    rig = celery_rig
    worker = rig.start_worker(pool="threads", TEST_PRELOAD=FAULTY, TEST_STORE_FAULTS="start=away")
    job_id = rig.submit(jobs.echo, 7, start_method=start_method)
    rig.noted("start")
    # Celery's handler would deadlock if it ran inside the pool's `submit`.
    until(lambda: rig.app.control.inspect([worker.name], timeout=2).ping(), "the worker's loop")

    worker.signal(signal.SIGQUIT)
    worker.wait()

    assert rig.client.get(job_id).state == "queued"
    rig.start_worker()
    assert rig.result(job_id) == 7


def test_so_is_one_whose_pool_process_a_service_manager_ends_before_its_start(celery_rig):
    rig = celery_rig
    worker = rig.start_worker(TEST_PRELOAD=FAULTY, TEST_STORE_FAULTS="start=away")
    job_id = rig.submit(jobs.echo, 7)
    rig.noted("start")
    until(lambda: (rig.app.control.inspect([worker.name], timeout=2).active() or {}).get(worker.name), "its acceptance")

    worker.signal_all(signal.SIGTERM)
    worker.wait()

    rig.start_worker()
    assert rig.result(job_id) == 7


HOLDS_AFTER = """
import os
from tests.apps import jobs
from {module} import {owner}

stock, main = {owner}.{method}, os.getpid()

def hold_after(self, *args, **kwargs):
    result = stock(self, *args, **kwargs)
    if {condition}:
        jobs.hold("never")
    return result

{owner}.{method} = hold_after
"""
MOMENTS = {
    "before the store's answer": ("jobguard._store.lease", "Lease", "_take", "args[0] == 'start'"),
    "before the guardian's order": ("jobguard._process.supervisor", "Supervised", "__init__", "os.getpid() != main"),
}


@ARRANGEMENTS
@pytest.mark.parametrize(("module", "owner", "method", "condition"), MOMENTS.values(), ids=MOMENTS)
def test_or_just_after_its_start(celery_rig, start_method, module, owner, method, condition):
    rig, source = celery_rig, HOLDS_AFTER.format(module=module, owner=owner, method=method, condition=condition)
    (rig.folder / "holding.py").write_text(f"import tests.apps.wide_signal_spread\n{source}")
    worker = rig.start_worker_importing("holding")
    job_id = rig.submit(jobs.count, "once", start_method=start_method)

    os.kill(rig.noted("started")["pid"], signal.SIGTERM)
    worker.logged("It is requeued if its worker shuts down now")
    worker.signal(signal.SIGTERM)
    worker.wait()

    rig.start_worker()
    assert [rig.result(job_id)] == rig.lines("ran") == ["once"]


@ARRANGEMENTS
def test_a_job_whose_start_the_store_rejects_fails_in_both_records(celery_rig, start_method):
    rig, store = celery_rig, store_for(celery_rig.server.url)
    pool = rig.frozen_pool(rig.start_worker())
    signature = rig.signature(jobs.echo, start_method=start_method)
    job_id = signature.apply_async(link_error=rig.app.signature("errback")).id
    until(lambda: store.read(job_id).is_held, "the claim")

    store.redis.hset(f"{PREFIX}run:{store.read(job_id).run}", "deliveries", "not JSON")
    pool.resume()

    assert rig.noted("on_end")["reason"] == "not-started"
    assert "can't take this job's record" in rig.wait(job_id).message
    assert "can't take this job's record" in rig.failure(job_id)
    assert len(rig.lines("errback")) == 1
    assert rig.result(rig.submit(jobs.echo, 1)) == 1


def test_celery_is_told_even_if_the_store_rejects_the_ending_too(celery_rig):
    rig, store = celery_rig, store_for(celery_rig.server.url)
    pool = rig.frozen_pool(rig.start_worker())
    job_id = rig.submit(jobs.echo)
    until(lambda: store.read(job_id).is_held, "the claim")

    key = f"{PREFIX}id:{job_id}"
    store.redis.pipeline().delete(key).rpush(key, "not a string").execute()
    pool.resume()

    assert "can't take this job's record" in rig.failure(job_id)
    assert rig.result(rig.submit(jobs.echo, 1)) == 1


def test_a_worker_claims_again_after_an_outage_even_if_its_release_is_rejected(celery_rig):
    rig = celery_rig
    rig.start_worker(TEST_PRELOAD=FAULTY, TEST_STORE_FAULTS="claim=away-once,release=rejected")

    job_id = rig.submit(jobs.echo, 7)

    rig.noted("release")
    assert rig.result(job_id) == 7


def test_a_cancelled_job_whose_claim_gets_no_answer_is_settled_without_waiting_for_that_lease(celery_rig):
    rig = celery_rig
    job_id = rig.submit(jobs.echo)
    rig.client.cancel(job_id)
    store = store_for(rig.server.url)
    store.borrow([store.read(job_id).scope], 600)  # so that the claim comes before any settler

    rig.start_worker(TEST_PRELOAD=FAULTY, TEST_STORE_FAULTS="claim=unanswered-once", JOBGUARD_LOST_AFTER="1h")

    assert (rig.noted("on_end")["state"], rig.settled(job_id)) == ("killed-by-user", "stopped")


def test_a_slot_comes_free_even_if_the_record_of_its_lost_job_cannot_be_read(celery_rig):
    rig, store = celery_rig, store_for(celery_rig.server.url)
    pool = rig.frozen_pool(rig.start_worker())
    pool.resume()
    job_id = rig.submit(jobs.hold)
    rig.noted("started")

    store.redis.set(f"{PREFIX}run:{store.read(job_id).run}", "not a hash")
    pool.kill()

    assert rig.result(rig.submit(jobs.echo, 1)) == 1
