"""An option of a Celery task may be a property that reads the job's request."""

import sys

import pytest

from tests.apps import jobs
from tests.support.waiting import until

MODULE = "tests.apps.celery_properties"


def test_a_limit_may_come_from_the_jobs_arguments(celery_rig):
    rig = celery_rig
    worker = rig.start_worker_importing(MODULE)

    sent = {size: rig.app.send_task("sized", kwargs={"size": f"{size}MiB"}).id for size in (500, 600)}

    for size, job_id in sent.items():
        worker.logged(f"[{job_id}] ended as succeeded")
        assert rig.wait(job_id).attempts[0].evidence.memory_limit == size * jobs.MIB
    until(lambda: {end["id"] for end in rig.lines("on_end")} == set(sent.values()), "both calls of on_end")


@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_a_property_that_raises_fails_only_its_job(celery_rig, pool):
    rig = celery_rig
    worker = rig.start_worker(pool=pool, TEST_PRELOAD=MODULE)

    sent = {
        "max_memory raised KeyError": rig.app.send_task("sized").id,
        "max_memory raised AttributeError": rig.app.send_task("sized", kwargs={"size": 5}).id,
        "on_end raised RuntimeError": rig.app.send_task("unhookable").id,
    }

    for text, job_id in sent.items():
        worker.logged(f"[{job_id}] ended as failed")
        assert rig.wait(job_id).reason == "bad-options"
        assert text in rig.failure(job_id)
    assert rig.noted("on_end", 2)["reason"] == "bad-options"
    assert rig.result(rig.submit(jobs.echo, 1)) == 1


def test_a_property_has_the_hostname_at_the_claim_and_one_that_raises_only_there_costs_no_other_option(celery_rig):
    rig = celery_rig
    worker = rig.start_worker_importing(MODULE)

    job_ids = [rig.app.send_task(name).id for name in ("by-host", "only-in-the-pool")]

    worker.logged(f"[{job_ids[1]}] ended as")
    assert [rig.wait(job_id).state for job_id in job_ids] == ["succeeded", "succeeded"]


def test_the_apps_on_end_hears_of_a_job_with_bad_options(make_rig):
    rig = make_rig("celery", jobguard_on_end="tests.apps.jobs:on_end")
    rig.start_worker()

    rig.app.send_task("nothing", headers={"jobguard": {"max_memory": "lots"}})

    assert rig.noted("on_end")["reason"] == "bad-options"


def test_outside_a_job_a_property_that_needs_one_counts_as_unset(celery_rig):
    code = (
        f"from {MODULE} import sized; from jobguard._queues.celery.task_options import options_of;"
        "print(options_of(sized).max_memory)"
    )

    program = celery_rig.run([sys.executable, "-c", code])

    assert (program.wait(), program.log) == (0, "None\n")
