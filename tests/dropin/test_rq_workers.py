"""RQ's ways to set a queue and its worker up."""

import os

import pytest
import rq

from jobguard.rq import guard
from tests.dropin.apps import acts, rq_jobs, rq_workers
from tests.dropin.rq_side import UnderGuardedWorker, rq_trio
from tests.dropin.sides import alike, deployed, new_id, start_workers

pytestmark = [pytest.mark.core, pytest.mark.xdist_group("dropin-rq-workers")]


@pytest.fixture
def sides(tmp_path_factory):
    with rq_trio(tmp_path_factory) as trio:
        yield trio


def name_of(thing):
    return f"{thing.__module__}.{thing.__name__}"


def burst(sides, *flags, **options):
    # Not their exit: RQ's own teardown now and then stalls as it unsubscribes, with or without jobguard.
    for worker in [side.start_worker("--burst", *flags, **options) for side in sides]:
        worker.logged("done, quitting")


def test_a_burst_worker_runs_what_waits_and_quits(sides):
    good, bad, dependent = new_id(), new_id(), new_id()
    for side in sides:
        side.start(acts.echo, 1, job_id=good)
        side.start(acts.diverge, job_id=bad)
        side.start(acts.echo, 2, job_id=dependent, depends_on=good)

    burst(sides)

    def scenario(side):
        statuses = [side.status(job_id) for job_id in (good, bad, dependent)]
        side.check_record(dependent, "succeeded")
        side.check_record(bad, "failed", "exception")
        return statuses

    assert alike(sides, scenario) == ["finished", "failed", "finished"]


@pytest.mark.parametrize("serializer", [rq.serializers.JSONSerializer, rq_jobs.ReversedSerializer])
def test_a_serializer_and_a_job_class_of_the_applications_own_are_used(sides, serializer):
    good, bad = new_id(), new_id()
    for side in sides:
        side.queue = rq.Queue(connection=side.connection, serializer=serializer, job_class=rq_jobs.WrappingJob)
        side.send(rq_jobs.read_current_job, (1, 2), job_id=good, meta={"tenant": "a"})
        side.start(acts.diverge, job_id=bad)

    burst(sides, "--serializer", name_of(serializer), "--job-class", name_of(rq_jobs.WrappingJob))

    def scenario(side):
        side.check_record(good, "succeeded")
        side.check_record(bad, "failed", "exception")
        return side.outcome(good), side.outcome(bad), side.job(good).meta["tenant"]

    (_, (wrapping, seen)), _, _ = alike(sides, scenario)

    assert (wrapping, seen["class"], seen["call"][1]) == ("wrapped", "WrappingJob", [[1, 2]])


def test_a_worker_pool_runs_jobs_side_by_side(sides):
    def scenario(side):
        pids = {side.started(job_id)["pid"] for job_id in sent}
        side.release("together")
        outcomes = [side.outcome(job_id) for job_id in sent]
        for job_id in sent:
            side.check_record(job_id, "succeeded")
        return len(pids), outcomes

    sent = new_id(), new_id()
    for side in sides:
        for job_id in sent:
            side.start(acts.wait_for, "together", job_id=job_id)
    start_workers(sides, "-n", 2, command="worker-pool")

    assert alike(sides, scenario) == (2, [("finished", "released")] * 2)


def test_the_mixin_guards_a_worker_class_whose_own_methods_still_run(sides):
    stock, guarded, _ = sides
    stock.worker_class, guarded.worker_class = name_of(rq_workers.Own), name_of(rq_workers.OwnGuarded)
    good, bad = new_id(), new_id()
    for side in (stock, guarded):
        side.start(acts.echo, job_id=good)
        side.start(acts.diverge, job_id=bad)

    burst([stock, guarded])

    def scenario(side):
        side.check_record(good, "succeeded")
        side.check_record(bad, "failed", "exception")
        return side.lines(f"{good}-worker"), side.lines(f"{bad}-worker")

    assert alike([stock, guarded], scenario) == (["perform", "prepare", True], ["perform", "prepare", False])


def test_a_simple_worker_supervises_a_decorated_job(sides):
    stock, _, decorated = sides
    job_id = new_id()
    for side in (stock, decorated):
        side.start(acts.echo, 1, job_id=job_id)

    burst([stock, decorated], worker_class="rq.SimpleWorker")

    decorated.check_record(job_id, "succeeded")
    assert alike([stock, decorated], lambda side: side.outcome(job_id)) == ("finished", 1)


def test_a_synchronous_queue_runs_in_the_caller_and_leaves_no_record(sides, monkeypatch):
    def scenario(side):
        monkeypatch.chdir(side.folder)
        if side.guarded:
            monkeypatch.setattr(rq_jobs, "act", guard(max_memory="1GiB")(rq_jobs.act))
        side.queue = rq.Queue(connection=side.connection, is_async=False)
        sent = side.start(acts.echo, 1), side.start(acts.diverge)
        for job_id in sent:
            assert side.started(job_id) == {"pid": os.getpid(), "attempt": None}
            assert side.is_unknown(job_id)
        return [side.outcome(job_id) for job_id in sent]

    assert [status for status, _ in alike([sides[0], sides[2]], scenario)] == ["finished", "failed"]


def test_a_worker_names_a_missing_private_hook_at_start_up(tmp_path_factory):
    with deployed(tmp_path_factory, UnderGuardedWorker) as (side,):
        job_id = side.start(acts.echo)

        worker = side.start_worker(worker_class=name_of(rq_workers.OnAnotherRq))

        assert worker.wait() != 0
        assert f"RQ {rq.VERSION} lacks _stopped_job_id, which jobguard relies on" in worker.log
        assert side.status(job_id) == "queued"


@pytest.fixture
def short_default(monkeypatch):
    """RQ's default timeout, lowered here and in the workers that are given this environment."""
    monkeypatch.setattr(rq.Queue, "DEFAULT_TIMEOUT", 1)
    return {"TEST_DEFAULT_TIMEOUT": 1}


def test_rqs_default_timeout_cuts_a_job_only_under_a_stock_worker(short_default, sides):
    stock, guarded, decorated = start_workers(sides, "-c", rq_jobs.__name__, **short_default)
    # A timeout that the user sets to the default's value can't be told from it.
    lifted = [guarded.start(acts.wait_for, "first"), guarded.start(acts.wait_for, "second", job_timeout=1)]

    for job_id, name, control in zip(lifted, ("first", "second"), (stock, decorated), strict=True):
        guarded.started(job_id)
        assert guarded.job(job_id).timeout == 1
        cut = control.start(acts.wait_for, "never")
        assert control.settled(cut) == "failed"
        guarded.release(name)
        assert guarded.outcome(job_id) == ("finished", "released")
        assert guarded.check_record(job_id, "succeeded").warnings == ()

    remedy = "Enqueue it with job_timeout=-1, or start the worker with `-w jobguard.rq.GuardedWorker`."
    record = decorated.check_record(cut, "timeout", "runtime")
    assert "RQ's default timeout" in record.message
    assert remedy in record.message
    assert [remedy in warning for warning in record.warnings] == [True]
    decorated.worker.logged(record.warnings[0])
    assert decorated.check_record(decorated.start(acts.echo, job_timeout=-1), "succeeded").warnings == ()
