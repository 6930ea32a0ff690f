"""RQ and its users cancel, delete, expire and enqueue a job again without telling jobguard."""

import json
import pickle
import threading
import time
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import rq
from rq.executions import Execution

from jobguard._model.states import Ending, State
from jobguard._queues.rq import lookup
from jobguard._queues.rq.glances import Glance
from jobguard._queues.rq.settling import RqSettling
from jobguard._store.lease import Admission, Lease
from jobguard._store.requests import Delivery, Job, Policy
from jobguard._store.store import store_for
from tests.apps import jobs, rq_jobs
from tests.support.rigs import finish, present_owner
from tests.support.waiting import until

pytestmark = pytest.mark.core

SCOPE = "rq:default"
FAILED = Ending(State.FAILED, "exception", "It raised.")


@pytest.fixture
def rig(make_rig):
    return make_rig("rq")


@pytest.fixture
def store(server):
    return store_for(server.url)


def lease_on(rig, job_id, **policy):
    """That which a worker would ask for, if it took the job now."""
    (glance,) = Glance.many(rig.connection, [job_id])
    job = Job(job_id, "train", "default", SCOPE)
    return Lease(present_owner(rig.server.url), job, Delivery(glance.key), Policy(**policy))


def after_next_call(monkeypatch, owner, name, action):
    stock = getattr(owner, name)

    def call(*args, **kwargs):
        answer = stock(*args, **kwargs)
        monkeypatch.undo()
        action()
        return answer

    monkeypatch.setattr(owner, name, call)


def take_step(rig, store):
    step = store.borrow([SCOPE], 600)
    getattr(RqSettling(store, rig.connection), step.kind.value)(step)
    store.report(step)


@pytest.mark.parametrize("is_taken", [False, True], ids=["waiting", "taken"])
@pytest.mark.parametrize("finder", ["settler", "get", "adopt"])
def test_a_cancel_through_rq_spares_the_next_job_with_that_id(rig, store, monkeypatch, finder, is_taken):
    rig.submit(jobs.echo, job_id="same")
    if finder == "get":
        rig.client.set_limits("same", max_runtime="1h")  # which gives it a record
    rig.job("same").cancel()

    def enqueue_again():
        rig.submit(jobs.echo, job_id="same")
        assert not is_taken or lease_on(rig, "same").start() == Admission.GO

    after_next_call(monkeypatch, Glance, "many", enqueue_again)
    if finder == "settler":
        lookup.note_rqs_own_cancels(store, rig.connection, ["default"], set())
    else:
        getattr(lookup, finder)(store, "same", store.read("same"))

    if not is_taken:
        assert store.read("same").state == "killed-by-user"
        take_step(rig, store)
        assert (rig.queue.job_ids, rig.client.get("same").state) == (["same"], "queued")
        assert lease_on(rig, "same").start() == Admission.GO
    assert rig.client.get("same").state == "running"


def test_so_does_the_settler_that_has_just_fetched_the_cancelled_one(rig, store, monkeypatch):
    rig.client.cancel(rig.submit(jobs.echo, job_id="same"))
    after_next_call(monkeypatch, rq.job.Job, "fetch", lambda: rig.submit(jobs.echo, job_id="same"))

    take_step(rig, store)

    assert (rig.queue.job_ids, rig.status("same")) == (["same"], "queued")
    assert "jobguard" not in rig.job("same").meta


def test_so_does_a_late_settler_if_the_job_has_been_deferred_again(rig, store):
    job_id = rig.submit(jobs.echo, enqueue={"depends_on": rig.submit(jobs.echo)})
    rig.client.cancel(job_id)
    rig.queue.enqueue_job(rig.job(job_id))

    take_step(rig, store)

    assert (rig.status(job_id), rig.client.get(job_id).state) == ("deferred", "queued")


def test_so_does_a_settler_that_took_its_step_before_the_cancel_had_reached_rq(rig, store, monkeypatch):
    steps = []
    after_next_call(monkeypatch, lookup, "_fetch", lambda: steps.append(store.borrow([SCOPE], 600)))
    rig.client.cancel(rig.submit(jobs.echo, job_id="same"))
    rig.submit(jobs.echo, job_id="same")

    RqSettling(store, rig.connection).write(*steps)

    assert (rig.queue.job_ids, rig.status("same")) == (["same"], "queued")


@pytest.mark.parametrize("was_cancelled", [True, False], ids=["enqueued again", "new"])
def test_a_job_that_runs_between_a_readers_two_looks_is_shown_as_it_ended(rig, store, was_cancelled):
    if was_cancelled:
        rig.client.cancel(rig.submit(jobs.echo, job_id="same"))
    rig.submit(jobs.echo, job_id="same")
    read_before = store.read("same")
    rig.start_worker("--burst", wait=False).wait()

    assert lookup.get(store, "same", read_before).state == "succeeded"


def scheduled(rig):
    return rig.queue.scheduled_job_registry.get_job_ids()


def left_to_back_off(rig, store, job_id):
    """The job's first attempt has failed, and a settler has parked it for its retry, which is due."""
    (lease := lease_on(rig, job_id, retry_on={"failed": 1}, delays=[0])).start()
    rig.queue.remove(job_id)
    finish(lease, FAILED)
    lease.release()
    take_step(rig, store)
    assert scheduled(rig) == [job_id]


@pytest.mark.parametrize("move", ["deleted", "replaced"])
def test_a_job_that_was_deleted_or_replaced_as_it_ran_is_not_parked_for_its_retry(rig, store, move):
    rig.start_worker("--max-jobs", "1", JOBGUARD_RETRY_BACKOFF="1h")
    job_id = rig.submit(jobs.hold, retry_on={"timeout": 1})
    rig.noted("started")
    if move == "deleted":
        rig.job(job_id).delete()
    else:
        rig.submit(jobs.echo, job_id=job_id)

    rig.client.set_limits(job_id, max_runtime=0.01)

    until(lambda: (stored := store.read(job_id)).retry_at and not stored.is_held, "the attempt's end")
    assert (scheduled(rig), rig.status(job_id)) == ([], "" if move == "deleted" else "queued")


def test_an_id_that_is_enqueued_again_during_a_back_off_leaves_nothing_for_rqs_scheduler(rq_rig):
    rig = rq_rig
    rig.start_worker(JOBGUARD_RETRY_BACKOFF="1h")
    job_id = rig.submit(jobs.fail, retry_on={"failed": 1})
    until(lambda: scheduled(rig), "the back-off")

    rig.submit(jobs.echo, "second", job_id=job_id)

    assert (rig.result(job_id), scheduled(rig)) == ("second", [])


@pytest.mark.parametrize("move", ["stub", "replaced", "replaced-and-cancelled", "deferred", "scheduled"])
def test_a_settler_takes_back_the_fallback_of_a_retry_that_it_does_not_send(rig, store, move):
    left_to_back_off(rig, store, job_id := rig.submit(jobs.echo))
    if move == "stub":  # as release 1 leaves a job that was deleted as it ran
        key = rig.job(job_id).key
        rig.connection.pipeline().delete(key).hset(key, "status", "scheduled").execute()
    elif move == "deferred":
        rig.submit(jobs.echo, job_id=job_id, enqueue={"depends_on": rig.submit(jobs.echo)})
    else:
        rig.submit(jobs.echo, job_id=job_id, delay=600 if move == "scheduled" else None)
    if move == "replaced-and-cancelled":
        rig.client.cancel(job_id)

    take_step(rig, store)

    assert scheduled(rig) == ([job_id] if move == "scheduled" else [])


def test_a_cancelled_job_that_was_held_back_can_be_enqueued_again_unless_rq_itself_may_have_done_that(rq_rig):
    rig, canceled = rq_rig, rq_rig.queue.canceled_job_registry.key
    for job_id in ("not-due", "long-ago", "raced"):
        rig.submit(jobs.count, job_id, job_id=job_id, delay=600)
        if job_id != "not-due":
            rig.queue.scheduled_job_registry.schedule(rig.job(job_id), datetime.now(timezone.utc))
        rig.client.cancel(job_id)
    rig.connection.zadd(canceled, {"long-ago": time.time() - 60, "raced": time.time() + 600})

    for job_id in ("raced", "long-ago", "not-due"):
        rig.queue.enqueue_job(rig.job(job_id))

    assert [rig.client.get(job_id).state for job_id in rig.queue.job_ids] == ["killed-by-user", "queued", "queued"]
    rig.start_worker()
    assert rig.wait("not-due").state == "succeeded"
    assert (rig.lines("ran"), rig.status("raced")) == (["long-ago", "not-due"], "canceled")


def test_a_job_ends_as_its_attempt_did_if_a_handler_takes_its_retries_away(rq_rig):
    rig = rq_rig
    rig.start_worker("--exception-handler", "tests.apps.rq_jobs.take_retries_away")

    job_id = rig.submit(jobs.fail, enqueue={"retry": rq.Retry(2)})

    assert rig.noted("on_end")["reason"] == "exception"
    record = rig.wait(job_id)
    assert (record.state, len(record.attempts), record.warnings, rig.status(job_id)) == ("failed", 1, (), "failed")
    rig.job(job_id).requeue()
    rig.noted("started", 2)


def test_so_it_does_if_a_settler_has_run_that_callback(rig, store):
    job_id = rig.submit(jobs.echo, enqueue={"retry": rq.Retry(2), "on_failure": rq.Callback(rq_jobs.take_retries_away)})
    (lease := lease_on(rig, job_id, queue_retries=2)).start()
    finish(lease, FAILED)
    lease.release()

    take_step(rig, store)

    record = store.read(job_id).record
    assert (record.state, record.reason, rig.status(job_id)) == ("failed", "exception", "failed")


def test_the_record_says_so_if_a_callback_grants_a_retry_too_late(rig):
    rig.start_worker()

    record = rig.wait(rig.submit(jobs.fail, enqueue={"on_failure": rq.Callback(rq_jobs.grant_a_retry)}))

    assert (record.state, rig.settled(record.id)) == ("failed", "failed")
    assert "A hook set retries_left" in " ".join(record.warnings)


def test_a_retry_that_passes_its_ttl_in_the_queue_has_expired(rig):
    job_id = rig.submit(jobs.fail, enqueue={"retry": rq.Retry(3)})
    rig.connection.hset(rig.job(job_id).key, "ttl", 1)  # so that only the retry is short of time

    rig.start_worker("--max-jobs", "1")

    record = rig.wait(job_id)
    assert (record.state, record.reason, len(record.attempts)) == ("timeout", "expired", 1)


@pytest.mark.parametrize(("ttl", "reason"), [(1, "expired"), (600, "cancel")])
def test_a_retry_that_a_settler_has_sent_and_that_is_gone_has_expired_only_after_its_ttl(rig, store, ttl, reason):
    left_to_back_off(rig, store, job_id := rig.submit(jobs.echo))
    rig.connection.hset(key := rig.job(job_id).key, "ttl", ttl)

    take_step(rig, store)

    if reason == "cancel":
        rig.connection.delete(key)
    assert rig.wait(job_id).reason == reason


def left_to_end(rig, store, job_id, ending, **more):
    """The job's attempt has ended, and a settler has told RQ."""
    (lease := lease_on(rig, job_id)).start()
    rig.queue.remove(job_id)
    finish(lease, ending, **more)
    lease.release()
    take_step(rig, store)


@pytest.mark.parametrize("ttl", [None, 60])
def test_a_resumed_job_keeps_its_dependents_however_long_it_runs(rig, store, ttl):
    job = rig.job(rig.submit(jobs.echo, enqueue={"failure_ttl": 600, "ttl": ttl}))
    rig.submit(jobs.echo, enqueue={"depends_on": job})
    left_to_end(rig, store, job.id, FAILED)
    assert rig.connection.ttl(job.dependents_key) > 0

    rig.client.resume(job.id)

    assert (rig.connection.ttl(job.key) > 0, rig.connection.ttl(job.dependents_key)) == (bool(ttl), -1)


@pytest.mark.skipif(not hasattr(rq, "Webhook"), reason="this RQ has no webhooks")
def test_a_settler_sends_the_webhook_of_a_job_that_has_finished(rig, store, monkeypatch):
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.handle_request, daemon=True).start()
        webhook = rq.Webhook(f"http://127.0.0.1:{listener.server_port}", "finished", method="POST")
        job_id = rig.submit(jobs.echo, enqueue={"webhooks": [webhook]})

        left_to_end(rig, store, job_id, Ending(State.SUCCEEDED, None, "Finished."), result=pickle.dumps(7))

    assert [(payload["job_id"], payload["status"]) for payload in heard] == [(job_id, "finished")]


def test_a_lost_run_leaves_rqs_clean_up_nothing_to_fail_the_ids_next_run_for(rq_rig):
    rig = rq_rig
    job = rig.job(rig.submit(jobs.hold))
    with rig.connection.pipeline() as pipeline:
        lost = Execution.create(job, 86400, pipeline)
        pipeline.execute()

    rig.start_worker()

    rig.noted("started")
    (own,) = rig.connection.zrange(rig.queue.started_job_registry.key, 0, -1)
    assert lost.id not in own.decode()


def test_rqs_own_retry_does_not_overwrite_a_job_that_has_been_given_its_id(rq_rig):
    rig = rq_rig
    rig.start_worker()
    job_id = rig.submit(jobs.fail_when_released, enqueue={"retry": rq.Retry(1)})
    rig.noted("started")

    rig.submit(jobs.echo, "the new one", job_id=job_id)
    rig.release()

    assert (rig.wait(job_id).state, rig.result(job_id)) == ("succeeded", "the new one")


def test_an_outage_as_rq_schedules_its_retry_does_not_spend_it_twice(rq_rig, store):
    rig = rq_rig
    rig.start_worker()
    how = {"retry": rq.Retry(1, interval=600), "on_failure": rq.Callback(rq_jobs.lose_redis_once)}

    job_id = rig.submit(jobs.fail, enqueue=how)

    until(lambda: (stored := store.read(job_id)) and stored.attempts and not stored.is_held, "the attempt's end")
    assert (scheduled(rig), rig.job(job_id).retries_left) == ([job_id], 0)


@pytest.mark.parametrize("reaches_queue", [False, True])
def test_new_limits_leave_it_to_rq_when_a_scheduled_jobs_ttl_has_passed(rig, store, monkeypatch, reaches_queue):
    job = rig.job(rig.submit(jobs.echo, delay=600, enqueue={"ttl": 600}))
    monkeypatch.setattr("jobguard._queues.rq.jobs.expires_in", lambda client, key: 0)
    lookup.adopt(store, job.id, None)

    rig.queue.enqueue_job(job) if reaches_queue else rig.connection.delete(job.key)

    assert rig.client.get(job.id).state == ("queued" if reaches_queue else "timeout")
