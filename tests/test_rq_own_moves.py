"""RQ and its users cancel, delete, expire and enqueue a job again without telling jobguard."""

import pytest
import rq

from jobguard._queues.rq import lookup
from jobguard._queues.rq.glances import Glance
from jobguard._queues.rq.settling import RqSettling
from jobguard._store.lease import Admission, Lease
from jobguard._store.requests import Delivery, Job, Policy
from jobguard._store.store import store_for
from tests.apps import jobs
from tests.support.rigs import present_owner

pytestmark = pytest.mark.core

SCOPE = "rq:default"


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


def test_so_does_a_settler_that_took_its_step_before_the_cancel_had_reached_rq(rig, store, monkeypatch):
    steps = []
    after_next_call(monkeypatch, lookup, "_fetch", lambda: steps.append(store.borrow([SCOPE], 600)))
    rig.client.cancel(rig.submit(jobs.echo, job_id="same"))
    rig.submit(jobs.echo, job_id="same")

    RqSettling(store, rig.connection).write(*steps)

    assert (rig.queue.job_ids, rig.status("same")) == (["same"], "queued")
