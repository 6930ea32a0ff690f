"""What Celery and a job's followers are told of its ending, also by a settler if its process has died by then."""

import pytest
from celery import chord, group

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


@pytest.mark.core
@pytest.mark.parametrize(("point", "victim"), [("before-errbacks", "process"), ("before-hooks", "")])
def test_a_failure_that_the_job_has_stored_itself_is_left_alone_and_its_errback_called(celery_rig, point, victim):
    rig, job_id = celery_rig, f"own_{point}"
    worker = start_striking_worker(rig, TEST_KILL_ALONE=victim)

    send_failing(rig, job_id, "its own")

    if not victim:
        worker.wait()
        rig.start_worker()
    rig.noted("on_end")
    assert has_struck(rig, job_id)
    assert rig.failure(job_id).startswith("ValueError: its own")
    assert rig.lines("errback") == ["ValueError"]


@pytest.mark.parametrize("job", [jobs.exit_silently, jobs.segfault])
def test_an_errback_is_called_though_whoever_stored_the_failure_for_a_dead_job_died_too(celery_rig, job):
    rig, job_id = celery_rig, "dead_before-errbacks"
    start_striking_worker(rig, TEST_KILL_ALONE="1")

    rig.signature(job).apply_async(task_id=job_id, link_error=rig.app.signature("errback"))

    rig.noted("on_end")
    assert has_struck(rig, job_id)
    assert len(rig.lines("errback")) == 1


@pytest.mark.core
@pytest.mark.parametrize(
    ("point", "is_ignored"),
    [("before-chord", False), ("before-body", False), ("before-body", True), ("after-chord", False)],
)
def test_a_chord_ends_once_though_its_last_member_died_after_storing_its_result(make_rig, point, is_ignored):
    # Without retries, the dead member's claim on the chord lapses sooner.
    rig, job_id = make_rig("celery", task_publish_retry=False, task_ignore_result=is_ignored), f"last_{point}"
    start_striking_worker(rig, TEST_KILL_ALONE="1")
    members = [rig.signature(jobs.echo, 1), rig.signature(jobs.echo, 2).set(task_id=job_id)]

    chord(members, app=rig.app)(rig.app.signature("callback"))

    rig.noted("on_end", 2)
    drain(rig)
    assert has_struck(rig, job_id)
    assert rig.lines("callback") == ["[1, 2]"]


def drain(rig):
    """Wait until the one slot has run all that has been sent so far."""
    rig.submit(jobs.count, "drained", task="plain")
    until(lambda: "drained" in rig.lines("ran"), "the last task")  # its result may be ignored


@pytest.mark.core
@pytest.mark.parametrize("job_id", ["unharmed", "settled_after-decide"])
def test_a_next_step_that_cannot_be_sent_fails_the_task_once_and_with_a_warning(celery_rig, job_id):
    rig = celery_rig
    worker = start_striking_worker(rig)
    first = rig.signature(jobs.echo, 7).set(task_id=job_id, link=[rig.app.signature("callback")])

    (first | rig.app.signature("plain nothing")).delay()  # which takes no argument

    if job_id != "unharmed":
        worker.wait()
        rig.start_worker()
    assert rig.noted("on_end")["state"] == "succeeded"
    drain(rig)
    assert "takes 0 positional arguments" in rig.failure(job_id)
    assert rig.lines("callback") == ["7"]
    assert "failed to send its callbacks" in " ".join(rig.client.get(job_id).warnings)


@pytest.mark.parametrize(("job", "state"), [(jobs.fail, "failed"), (jobs.segfault, "crashed")])
def test_an_errback_that_always_crashes_is_given_up_and_holds_up_no_on_end(celery_rig, job, state):
    rig = celery_rig
    rig.start_worker()

    sent = rig.signature(job).apply_async(link_error=rig.app.signature("crashing errback"))

    assert rig.noted("on_end")["state"] == state
    assert len(rig.lines("errback")) == 3  # by the job's process or its stand-in, and twice by a settler
    assert "errbacks were given up" in " ".join(rig.client.get(sent.id).warnings)


@pytest.mark.core
@pytest.mark.parametrize(
    ("job", "job_id", "state"),
    [(jobs.fail, "own", "failed"), (jobs.segfault, "dead", "crashed"), (jobs.fail, "settled_before-fail", "failed")],
)
def test_an_errback_whose_own_server_has_gone_is_called_once_and_holds_up_nothing(celery_rig, job, job_id, state):
    rig = celery_rig
    worker = start_striking_worker(rig, TEST_KILL_ALONE="1")

    rig.signature(job).apply_async(task_id=job_id, link_error=rig.app.signature("cut-off errback"))

    assert rig.noted("on_end")["state"] == state
    drain(rig)
    assert (rig.settled(job_id), rig.lines("errback")) == ("failed", ["is cut off"])
    assert "The errback's own Redis has gone." in worker.log


def test_nor_does_a_chords_errback_that_always_crashes(make_rig):
    rig = make_rig("celery", task_publish_retry=False)
    rig.start_worker()

    chord([rig.signature(jobs.fail)], app=rig.app)(
        rig.app.signature("callback").on_error(rig.app.signature("crashing errback"))
    )

    assert rig.noted("on_end")["state"] == "failed"
    assert 1 <= len(rig.lines("errback")) <= 4


def test_a_result_that_no_member_of_the_next_group_takes_may_be_anything(make_rig):
    rig = make_rig("celery", task_ignore_result=True)
    rig.start_worker()

    (rig.signature(jobs.return_set) | group([rig.signature(jobs.count, n, task="plain") for n in "ab"])).delay()

    assert (rig.noted("on_end")["state"], rig.noted("ran", 2)) == ("succeeded", "b")


def test_a_settler_sends_a_next_step_that_takes_no_result_whatever_that_was(make_rig):
    rig = make_rig("celery", task_ignore_result=True)
    worker = start_striking_worker(rig)
    first = rig.signature(jobs.return_set).set(task_id="set_after-decide")

    (first | rig.signature(jobs.count, "next", task="plain")).delay()
    worker.wait()
    rig.start_worker()

    assert rig.noted("ran") == "next"


@pytest.mark.parametrize("serializer", ["pickle", "json"])
def test_a_result_that_is_only_passed_on_has_to_suit_the_next_steps_serializer(make_rig, serializer):
    rig = make_rig("celery", task_ignore_result=True, task_serializer=serializer, accept_content=["pickle", "json"])
    rig.start_worker()

    (rig.signature(jobs.return_set) | rig.app.signature("callback")).delay()

    if serializer == "pickle":
        assert (rig.noted("on_end")["state"], rig.noted("callback")) == ("succeeded", "{1, 2}")
    else:
        assert rig.noted("on_end")["reason"] == "bad-result"


def test_a_rejection_that_is_retried_calls_no_errback(celery_rig):
    rig = celery_rig
    rig.start_worker()

    sent = rig.signature(jobs.reject_once, retry_on={"failed": 1}).apply_async(link_error=rig.app.signature("errback"))

    assert [attempt.reason for attempt in rig.wait(sent.id).attempts] == ["rejected", None]
    assert (rig.settled(sent.id), rig.lines("errback")) == ("ok", [])


def test_a_retry_of_the_tasks_own_ends_the_job_if_it_expires_in_the_broker(celery_rig):
    rig = celery_rig
    rig.start_worker()

    record = rig.wait(rig.submit(jobs.retry_into_nowhere))

    assert (record.state, record.reason, len(record.attempts)) == ("timeout", "expired", 1)
    assert record.message == "The job expired as it waited to run again."
    assert rig.settled(record.id) == "stopped"
