"""What an RQ job does with RQ's API, and what its sender sees of that."""

from datetime import datetime, timedelta, timezone

import pytest
import rq
from rq import Callback, Retry
from rq.job import Dependency

from tests.apps import jobs
from tests.dropin.apps import acts, rq_jobs
from tests.dropin.rq_side import CALLBACKS, HANDLERS, PRELOAD, rq_trio
from tests.dropin.sides import alike, new_id, path_of, start_workers

pytestmark = [pytest.mark.core, pytest.mark.xdist_group("dropin-rq-jobs")]

DIVERGED = f"{acts.__name__}.DivergedError: ('diverged', 3)"


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    with rq_trio(tmp_path_factory) as trio:
        yield start_workers(trio, "--with-scheduler", *PRELOAD, *HANDLERS)


def test_a_result_comes_back_with_its_types(sides):
    value = {"when": datetime(2020, 1, 2), "shape": (3, 4), "raw": b"\xff", "tags": {"a"}}

    def scenario(side):
        job_id = side.start(acts.echo, value)
        side.check_record(job_id, "succeeded")
        assert side.started(job_id)["attempt"] == (1 if side.guarded else None)
        return side.outcome(job_id), side.registries(job_id)

    assert alike(sides, scenario) == (("finished", value), ["finished"])


def test_an_exception_is_stored_with_the_jobs_traceback(sides):
    def scenario(side):
        job_id = side.start(acts.diverge)
        side.check_record(job_id, "failed", "exception")
        outcome, text = side.outcome(job_id), side.job(job_id).latest_result().exc_string
        assert 'raise DivergedError("diverged", 3) from error' in text
        assert "KeyError: 'loss'" in text
        return outcome, side.registries(job_id)

    assert alike(sides, scenario) == (("failed", DIVERGED), ["failed"])


def test_get_current_job_is_the_running_job(sides):
    job_id = new_id()

    def scenario(side):
        side.send(rq_jobs.read_current_job, 1, lr=0.1, job_id=job_id, job_timeout=90, meta={"tenant": "a"})
        side.check_record(job_id, "succeeded")
        return side.outcome(job_id)

    _, seen = alike(sides, scenario)

    assert (seen["id"], seen["status"], seen["timeout"], seen["meta"]) == (job_id, "started", 90, {"tenant": "a"})


def test_meta_is_shared_between_the_job_and_its_sender(sides):
    def scenario(side):
        job_id = side.send(rq_jobs.exchange_meta, meta={"from_sender": 1})
        side.noted(f"{job_id}-saved")
        job = side.job(job_id)
        while_running = dict(job.meta), side.registries(job_id)
        job.meta["from_outside"] = 3
        job.save_meta()
        side.release(job_id)
        side.check_record(job_id, "succeeded")
        outcome, meta = side.outcome(job_id), job.get_meta()
        assert ("jobguard" in meta) is side.guarded
        meta.pop("jobguard", None)
        return while_running, outcome, meta

    saved = {"from_sender": 1, "from_job": 2}
    assert alike(sides, scenario) == ((saved, ["started"]), ("finished", 3), {**saved, "from_outside": 3})


def test_the_success_callback_gets_the_result_and_the_jobs_unsaved_meta(sides):
    def scenario(side):
        sent = side.start(acts.echo, 5, **CALLBACKS), side.send(rq_jobs.leave_meta_unsaved, **CALLBACKS)
        for job_id in sent:
            side.check_record(job_id, "succeeded")
        return [side.events(job_id) for job_id in sent]

    assert alike(sides, scenario) == [[["success", 5, None]], [["success", None, True]]]


def test_a_success_callback_that_raises_has_rqs_usual_effect(sides):
    def scenario(side):
        job_id = side.start(acts.echo, **{**CALLBACKS, "on_success": Callback(rq_jobs.on_success_raising)})
        events = side.events(job_id)
        if record := side.check_record(job_id, "succeeded"):
            assert any("success callback" in text for text in record.warnings) is (side.status(job_id) == "failed")
        return side.outcome(job_id), events

    alike(sides, scenario)


@pytest.mark.parametrize(
    ("act", "error", "called"),
    [
        (acts.diverge, "DivergedError", ["failure", "first handler", "second handler"]),
        (jobs.fail, "ValueError", ["failure", "first handler"]),
    ],
    ids=["falls-through", "handled"],
)
def test_the_failure_callback_and_exception_handlers_get_the_jobs_exception(sides, act, error, called):
    def scenario(side):
        job_id = side.start(act, **CALLBACKS)
        side.check_record(job_id, "failed", "exception")
        return side.events(job_id)

    assert sorted(alike(sides, scenario)) == [[name, error] for name in called]


@pytest.mark.parametrize(
    ("failures", "interval", "outcome", "ending"),
    [
        (2, 0, ("finished", 3), ["succeeded"]),
        (2, [1, 0], ("finished", 3), ["succeeded"]),
        (9, 0, ("failed", DIVERGED), ["failed", "exception"]),
    ],
    ids=["recovers", "with-interval", "gives-up"],
)
def test_retry_runs_a_failed_job_again_as_a_further_attempt(sides, failures, interval, outcome, ending):
    job_id = new_id()
    for side in sides:
        side.start(acts.fail_at_first, job_id, failures, job_id=job_id, retry=Retry(2, interval), **CALLBACKS)

    def scenario(side):
        side.started(job_id, 3)
        side.check_record(job_id, *ending, attempts=["failed", "failed", ending[0]])
        return side.outcome(job_id), side.events(job_id), side.job(job_id).retries_left, side.registries(job_id)

    assert alike(sides, scenario)[0] == outcome


def test_a_job_can_give_up_its_retries(sides):
    def scenario(side):
        job_id = side.send(rq_jobs.give_up_retries, retry=Retry(2), **CALLBACKS)
        side.check_record(job_id, "failed", "exception")
        return side.outcome(job_id), [event[0] for event in side.events(job_id)].count("failure")

    assert alike(sides, scenario) == (("failed", DIVERGED), 1)


@pytest.mark.skipif(not hasattr(rq.Worker, "handle_job_retry"), reason="this RQ can't return Retry from a job")
@pytest.mark.parametrize(
    ("failures", "status", "ending"), [(2, "finished", ["succeeded"]), (9, "failed", ["failed", "retry"])]
)
def test_a_job_can_return_retry(sides, failures, status, ending):
    def scenario(side):
        job_id = side.send(rq_jobs.return_retry, failures, 2, **CALLBACKS)
        side.check_record(job_id, *ending, attempts=["failed", "failed", ending[0]])
        return side.settled(job_id), len(side.lines(f"{job_id}-runs")), side.events(job_id)

    assert alike(sides, scenario)[:2] == (status, 3)


@pytest.mark.skipif(not hasattr(rq, "Repeat"), reason="this RQ has no Repeat")
@pytest.mark.parametrize("interval", [0, [1, 0]], ids=["at-once", "with-interval"])
def test_repeat_runs_the_job_again_with_a_fresh_record(sides, interval):
    job_id = new_id()
    for side in sides:
        side.start(acts.fail_at_first, job_id, 0, job_id=job_id, repeat=rq.Repeat(2, interval))

    def scenario(side):
        side.started(job_id, 3)
        side.drain()
        side.check_record(job_id, "succeeded")
        return side.outcome(job_id), side.runs(job_id), [result.return_value for result in side.job(job_id).results()]

    assert alike(sides, scenario) == (("finished", 3), 3, [3, 2, 1])


def test_a_dependent_waits_for_its_dependencies_and_reads_their_results(sides):
    def scenario(side):
        key = new_id()
        first = [side.start(acts.wait_for, key), side.start(acts.echo, "echoed")]
        job_id = side.send(rq_jobs.read_dependencies, depends_on=first)
        waiting = side.status(job_id)
        assert not side.guarded or side.client.get(job_id).state == "queued"
        side.release(key)
        side.check_record(job_id, "succeeded")
        return waiting, side.outcome(job_id)

    assert alike(sides, scenario) == ("deferred", ("finished", ["echoed", "released"]))


def test_after_a_failure_only_the_dependents_that_allow_it_run(sides):
    def scenario(side):
        side.start(acts.wait_for, key := new_id())
        failing = side.start(acts.diverge)
        strict = side.start(acts.echo, depends_on=failing)
        lenient = side.start(acts.echo, depends_on=Dependency([failing], allow_failure=True))
        side.release(key)
        side.check_record(lenient, "succeeded")
        return side.settled(lenient), side.status(strict)

    assert alike(sides, scenario) == ("finished", "deferred")


def test_a_job_enqueues_another(sides):
    def scenario(side):
        _, job_id = side.outcome(parent := side.send(rq_jobs.enqueue_another))
        side.check_record(parent, "succeeded")
        side.check_record(job_id, "succeeded")
        return side.outcome(job_id) == ("finished", [job_id])

    assert alike(sides, scenario)


def test_the_scheduler_runs_a_job_when_it_is_due_and_not_before(sides):
    soon, late = new_id(), new_id()
    for side in sides:
        side.queue.enqueue_in(timedelta(hours=1), rq_jobs.act, path_of(acts.echo), job_id=late)
        side.queue.enqueue_at(datetime.now(timezone.utc), rq_jobs.act, path_of(acts.echo), 1, job_id=soon)

    def scenario(side):
        side.check_record(soon, "succeeded")
        assert not side.guarded or side.client.get(late).state == "queued"
        return side.outcome(soon), side.status(late)

    assert alike(sides, scenario) == (("finished", 1), "scheduled")


def test_a_requeued_job_runs_again_with_a_fresh_record(sides):
    def scenario(side):
        job_id = side.start(acts.fail_at_first, new_id(), 1)
        first = side.settled(job_id)
        side.check_record(job_id, "failed", "exception")
        side.queue.failed_job_registry.requeue(job_id)
        side.check_record(job_id, "succeeded")
        return first, side.outcome(job_id), side.registries(job_id)

    assert alike(sides, scenario) == ("failed", ("finished", 2), ["finished"])


def test_an_async_def_job_is_awaited(sides):
    job_id = new_id()

    def scenario(side):
        side.send(rq_jobs.coroutine, False, job_id=job_id)
        failing = side.send(rq_jobs.coroutine, True)
        side.check_record(job_id, "succeeded")
        side.check_record(failing, "failed", "exception")
        return side.outcome(job_id), side.outcome(failing)

    assert alike(sides, scenario) == (("finished", job_id), ("failed", DIVERGED))


def test_a_method_of_an_instance_is_a_job(sides):
    def scenario(side):
        job_id = side.send(rq_jobs.Model(3).predict, 4)
        outcome = side.outcome(job_id)
        side.check_record(job_id, "succeeded")
        return outcome

    assert alike(sides, scenario) == ("finished", 12)


def test_a_job_with_result_ttl_0_is_deleted_and_its_record_stays(sides):
    def scenario(side):
        job_id = side.start(jobs.return_lock, result_ttl=0)
        side.started(job_id)
        side.drain()
        assert not side.guarded or side.wait(job_id).state == "succeeded"
        return side.job(job_id)

    assert alike(sides, scenario) is None


def test_a_function_that_cannot_be_imported_fails_its_job(sides):
    def scenario(side):
        job_id = side.send("tests.dropin.apps.rq_jobs.missing", **CALLBACKS)
        outcome = side.outcome(job_id)
        if side.kind == "GuardedWorker":
            side.check_record(job_id, "failed", "exception")
        return outcome, side.events(job_id)

    assert alike(sides, scenario)[0][0] == "failed"
