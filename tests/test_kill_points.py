"""The whole container is killed at each step between taking a message and settling it."""

import pytest

from tests.apps import jobs, kill_points
from tests.support.rigs import restore_overdue
from tests.support.waiting import until

# Between these the attempt has begun and its end isn't recorded. Anywhere else the job must succeed.
ABORTING = {"after-start", "before-prepare", "after-prepare", "before-fork", "after-fork", "before-finish"}


@pytest.mark.timeout(400)
@pytest.mark.parametrize("kind", ["celery", "rq"])
def test_no_step_loses_a_job_repeats_it_or_leaves_the_records_apart(make_rig, kind):
    if kind == "celery":
        rig = make_rig(kind, broker_transport_options={"visibility_timeout": 2})
        striking = {"TEST_PRELOAD": "tests.apps.kill_points"}
    else:
        rig = make_rig(kind)
        striking = {"worker_class": "tests.apps.kill_points.Worker"}
    points = kill_points.points(kind)

    for point in points:
        rig.submit(jobs.count, point, job_id=point)
        rig.start_worker(wait=False, TEST_KILL_POINTS=kind, **striking).wait()
        assert (rig.folder / f"{point}.struck").exists()
        rig.programs[-1].kill_all()
        until(lambda: not rig.server.client().info("clients")["blocked_clients"], "Redis to see the death")
    rig.start_worker()
    until(lambda: (kind == "rq" or restore_overdue(rig)) and {end["id"] for end in rig.lines("on_end")} == set(points))

    for point in points:
        record, runs = rig.wait(point), rig.lines("ran").count(point)
        if point in ABORTING:
            assert (point, record.state, rig.settled(point)) == (point, "aborted", "failed")
            assert record.reason == "worker-lost"
            assert runs == (point == "before-finish") or (point, runs) == ("after-fork", 1)
        else:
            assert (point, record.state, rig.result(point), runs) == (point, "succeeded", point, 1)
        assert len(record.attempts) == 1
