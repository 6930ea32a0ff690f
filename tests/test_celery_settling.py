"""What a settler tells Celery of a job whose process died after its ending had been decided."""

from tests.apps import jobs
from tests.support.striking import has_struck, start_striking_worker
from tests.support.waiting import until


def run_once_unharmed(rig, job_id, job, *args):
    struck = rig.folder / f"{job_id}.struck"
    struck.touch()
    rig.submit(job, *args, job_id=job_id)
    rig.noted("on_end")
    struck.unlink()


def send_failing(rig, job_id, text):
    rig.signature(jobs.fail, text).apply_async(task_id=job_id, link_error=rig.app.signature("errback"))


def test_a_result_that_only_the_call_asked_for_is_stored(make_rig):
    rig, job_id = make_rig("celery", task_ignore_result=True), "wanted_before-store"
    start_striking_worker(rig, TEST_KILL_ALONE="1")

    rig.signature(jobs.echo, 7).apply_async(task_id=job_id, ignore_result=False)

    rig.noted("on_end")
    assert has_struck(rig, job_id)
    assert rig.status(job_id) == "SUCCESS"
    assert rig.result(job_id) == 7


def test_an_earlier_runs_failure_does_not_pass_for_this_ones(celery_rig):
    rig, job_id = celery_rig, "again_before-fail"
    start_striking_worker(rig, TEST_KILL_ALONE="1")
    run_once_unharmed(rig, job_id, jobs.fail, "the first")

    send_failing(rig, job_id, "the second")

    rig.noted("on_end", 2)
    assert has_struck(rig, job_id)
    assert "the second" in rig.failure(job_id)
    assert len(rig.lines("errback")) == 1


def test_an_earlier_runs_success_does_not_cost_this_one_its_chain(celery_rig):
    rig, job_id = celery_rig, "again_after-decide"
    worker = start_striking_worker(rig)
    run_once_unharmed(rig, job_id, jobs.echo)

    (rig.signature(jobs.echo).set(task_id=job_id) | rig.signature(jobs.count, "next", task="plain")).delay()
    worker.wait()
    rig.start_worker()

    until(lambda: len(rig.lines("on_end")) > 1, "the second run to be settled")
    assert rig.noted("ran") == "next"


def test_a_failure_that_the_job_has_stored_itself_is_left_alone(celery_rig):
    rig, job_id = celery_rig, "own_after-fail"
    start_striking_worker(rig, TEST_KILL_ALONE="1")

    send_failing(rig, job_id, "its own")

    rig.noted("on_end")
    assert has_struck(rig, job_id)
    assert rig.failure(job_id).startswith("ValueError: its own")
    assert rig.lines("errback") == ["ValueError"]
