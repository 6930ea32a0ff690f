"""An outage longer than every default timeout of jobguard, Celery and RQ."""

from tests.apps import jobs
from tests.support.waiting import hold_for, is_alive

MINUTES = 3


def test_jobs_and_workers_outlast_an_outage_of_minutes(make_rig, server):
    rigs = [make_rig("celery"), make_rig("rq")]
    workers = [rig.start_worker() for rig in rigs for _ in range(2)]
    running = [rig.submit(jobs.call, "drills.test_long_outage:listen") for rig in rigs]
    pids = [rig.noted("started")["pid"] for rig in rigs]
    finishing = [rig.submit(jobs.hold) for rig in rigs]
    for rig in rigs:
        rig.noted("started", 2)

    server.stop()
    for rig in rigs:
        rig.release()
    hold_for(MINUTES * 60, lambda: all(map(is_alive, pids)) and all(worker.running for worker in workers))
    server.start()

    for rig, still_running, finished in zip(rigs, running, finishing, strict=True):
        assert rig.result(finished) == "released"
        assert rig.client.get(still_running).state == "running"
        rig.client.cancel(still_running)
        assert "stopped by itself" in rig.wait(still_running).message
        assert rig.result(rig.submit(jobs.echo, "next")) == "next"


def listen():
    jobs.LONGEST = 600
    return jobs.cooperate("never")
