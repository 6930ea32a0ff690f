"""Job and queue classes with key prefixes of their own."""

import pytest
import rq

from jobguard._model.placing import Want
from jobguard._queues.rq.jobs import delivery_key
from jobguard._queues.rq.settling import RqSettling
from jobguard._store.lease import Lease
from jobguard._store.requests import Delivery, Job, Policy
from jobguard._store.room import Rooms, room_of
from jobguard._store.store import Step, store_for
from tests.apps import jobs, rq_prefixes
from tests.support.rigs import absent_owner
from tests.support.waiting import until

pytestmark = pytest.mark.core

OWN_QUEUES = ("--queue-class", f"{rq_prefixes.__name__}.Queue")
OWN_JOBS = ("--job-class", f"{rq_prefixes.__name__}.Job")


def test_a_retry_and_a_resume_go_to_the_list_that_the_worker_reads(rq_rig):
    rig = rq_rig
    rig.queue = rq_prefixes.Queue(connection=rig.connection)
    rq_prefixes.Queue("not-default", connection=rig.connection).enqueue(print)
    rig.start_worker(*OWN_QUEUES)

    job_id = rig.submit(jobs.fail_until_attempt, 3, retry_on={"failed": 1})

    assert len(rig.wait(job_id).attempts) == 2
    rig.client.resume(job_id)
    assert rig.result(job_id)["number"] == 3


@pytest.mark.parametrize("has_worker", [True, False])
def test_so_does_a_job_that_leaves_the_waiting_room(server, has_worker):
    store, queue = store_for(server.url), rq_prefixes.Queue(connection=server.client())
    queue.remove(job := queue.enqueue(print))
    rooms, described = Rooms(store), Job(job.id, "print", "default", "rq:default")
    rooms.attended = [room_of(None, "default")]
    rooms.park(Lease(absent_owner(server.url), described, Delivery(delivery_key(job)), Policy()), 0, {}, Want())
    stored = store.read(job.id)
    worker = rq.Worker([queue], connection=queue.connection, queue_class=rq_prefixes.Queue) if has_worker else None

    RqSettling(store, queue.connection, worker).publish(Step(stored.next_step, stored, "ticket", True, None, None))

    assert queue.job_ids == [job.id]


def test_a_reader_finds_a_job_during_its_back_off_and_can_cancel_it(make_rig):
    rig = make_rig("rq")
    rig.queue, store = rq.Queue(connection=rig.connection, job_class=rq_prefixes.Job), store_for(rig.server.url)
    rig.start_worker(*OWN_JOBS, JOBGUARD_RETRY_BACKOFF="1h")
    job_ids = [rig.submit(jobs.fail, retry_on={"failed": 1}) for _ in range(3)]
    rig.noted("started", 3)
    until(lambda: all((one := store.read(job_id)).retry_at and not one.is_held for job_id in job_ids), "the back-offs")

    assert [rig.client.get(job_id).state for job_id in job_ids] == ["queued"] * 3

    rig.queue.fetch_job(job_ids[0]).delete()
    assert rig.client.get(job_ids[0]).message == "The job was deleted from RQ."
    rig.client.cancel(job_ids[1])
    assert rig.client.cancel_all(queue="default") == 1
    assert rig.queue.scheduled_job_registry.get_job_ids() == []
    assert set(rig.queue.canceled_job_registry.get_job_ids()) == set(job_ids[1:])
