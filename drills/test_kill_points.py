"""The runner alone is killed at each step between taking a message and settling it. Its guardian lives on."""

import functools

import pytest

from tests.apps import jobs, kill_points
from tests.support.rigs import restore_overdue
from tests.support.waiting import until
from tests.test_kill_points import ABORTING


@pytest.mark.parametrize("kind", ["celery", "rq"])
def test_no_step_loses_a_job_repeats_it_or_leaves_the_records_apart(make_rig, kind):
    if kind == "celery":
        rig = make_rig(kind, broker_transport_options={"visibility_timeout": 2})
        striking = {"TEST_PRELOAD": "tests.apps.kill_points"}
    else:
        rig = make_rig(kind)
        striking = {"worker_class": "tests.apps.kill_points.Worker"}

    def ended(point):
        if not rig.programs or not rig.programs[-1].running:
            rig.start_worker(wait=False, TEST_KILL_POINTS=kind, TEST_KILL_ALONE=1, **striking)
        return (kind == "rq" or restore_overdue(rig)) and point in {end["id"] for end in rig.lines("on_end")}

    for point in kill_points.points(kind):
        rig.submit(jobs.count, point, job_id=point)
        until(functools.partial(ended, point), point)
        until((rig.folder / f"{point}.struck").exists, point)

        record, runs = rig.wait(point), rig.lines("ran").count(point)
        # A pool process that dies at every start must not loop, so that death ends the job too.
        if point in ABORTING or (kind, point) == ("celery", "before-start"):
            assert (point, record.state, rig.settled(point)) == (point, "aborted", "failed")
            assert runs <= 1
        else:
            assert (point, record.state, rig.result(point), runs) == (point, "succeeded", point, 1)
