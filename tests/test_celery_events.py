"""Monitors such as Flower hear of each ending, however the worker's events were turned on."""

import contextlib
import socket

import psutil
import pytest

from tests.apps import jobs
from tests.support.waiting import until

pytestmark = pytest.mark.core


@contextlib.contextmanager
def listening(rig, *flags):
    """Starts a worker. Gives a function that waits for an event of that type, and returns it."""
    heard = {}
    with rig.app.connection_for_read() as connection:
        receiver = rig.app.events.Receiver(connection, {"*": lambda event: heard.setdefault(event["type"], event)})

        def hear(kind):
            with contextlib.suppress(socket.timeout):
                connection.drain_events(timeout=0.1)
            return heard.get(kind)

        with receiver.consumer_context(wakeup=False) as (connection, _, _):
            rig.start_worker(*flags)
            until(lambda: hear("worker-heartbeat"), "the subscription, which kombu makes only as it first reads")
            yield lambda kind: until(lambda: hear(kind), kind)


@pytest.mark.parametrize("by_flag", [True, False])
def test_a_job_that_is_stopped_is_announced_as_revoked(celery_rig, by_flag):
    rig = celery_rig
    with listening(rig, *(["-E"] if by_flag else [])) as heard:
        if not by_flag:
            until(lambda: rig.app.control.enable_events(reply=True, limit=1), "the worker to answer")
        job_id = rig.submit(jobs.cooperate)
        heard("task-started")

        rig.client.cancel(job_id)

        assert heard("task-revoked")["uuid"] == job_id


def test_a_job_whose_pools_process_is_killed_is_announced_as_failed(celery_rig):
    rig = celery_rig
    with listening(rig, "-E") as heard:
        job_id = rig.submit(jobs.cooperate)
        rig.noted("started")

        (pool,) = psutil.Process(rig.programs[0].pid).children()
        pool.kill()

        assert (heard("task-failed")["uuid"], rig.wait(job_id).state) == (job_id, "aborted")
