"""Celery's ways to set an application and its worker up."""

import functools
import os

import celery
import pytest

import jobguard
from tests.apps import jobs
from tests.dropin.apps import acts
from tests.dropin.celery_side import CelerySide, celery_pair
from tests.dropin.sides import alike, deployed, new_id, start_workers

pytestmark = [pytest.mark.core, pytest.mark.xdist_group("dropin-celery-workers")]


@pytest.fixture
def guarded(tmp_path_factory):
    with deployed(tmp_path_factory, functools.partial(CelerySide, guarded=True)) as (side,):
        yield side


def test_waiting_tasks_run_in_order_of_priority(tmp_path_factory):
    def scenario(side):
        sent = [side.start(jobs.note, "order", priority, priority=priority) for priority in (6, 0, 9, 3)]
        start_workers([side], "-c", 1)
        for job_id in sent:
            side.outcome(job_id)
            side.check_record(job_id, "succeeded")
        return side.lines("order")

    with celery_pair(tmp_path_factory, worker_prefetch_multiplier=1) as sides:
        assert alike(sides, scenario) == [0, 3, 6, 9]


def test_tasks_chains_and_errbacks_work_with_no_result_backend(tmp_path_factory):
    def scenario(side):
        failing = side.act(jobs.fail).set(task_id=new_id()).on_error(side.task("errback").s("errback"))
        first, unpicklable = side.act(acts.echo).set(task_id=new_id()), side.start(jobs.return_lock)
        (first | failing).delay()
        side.check_record(first.id, "succeeded")
        side.check_record(unpicklable, "succeeded")
        side.check_record(failing.id, "failed", "exception")
        return side.noted("errback")[1], side.events(first.id), side.events(failing.id)

    with celery_pair(tmp_path_factory, result_backend=None) as sides:
        assert alike(start_workers(sides, "-c", 1), scenario)[0] == "ValueError"


def test_autoscale_grows_the_pool_for_tasks_that_wait(tmp_path_factory):
    def scenario(side):
        sent = [side.start(acts.wait_for, "together") for _ in range(3)]
        pids = {side.started(job_id)["pid"] for job_id in sent}
        side.release("together")
        for job_id in sent:
            side.check_record(job_id, "succeeded")
        return len(pids), [side.outcome(job_id) for job_id in sent]

    with celery_pair(tmp_path_factory) as sides:
        assert alike(start_workers(sides, "--autoscale", "3,1"), scenario) == (3, [("SUCCESS", "released")] * 3)


def test_eager_mode_runs_in_the_caller_and_leaves_no_record(tmp_path_factory, monkeypatch):
    def scenario(side):
        monkeypatch.chdir(side.folder)
        results = [side.act(acts.echo, 1).delay(), side.act(acts.diverge).delay()]
        for result in results:
            assert side.lines(f"{result.id}-started") == [{"pid": os.getpid(), "attempt": None}], side.kind
            with pytest.raises(jobguard.JobNotFound):
                side.client.get(result.id)
        results += [side.task("retry_until").delay(2), (side.task("add").s(1, 2) | side.task("add").s(3)).delay()]
        return [(result.state, repr(result.result)) for result in results]

    with celery_pair(tmp_path_factory, task_always_eager=True) as sides:
        assert [state for state, _ in alike(sides, scenario)] == ["SUCCESS", "FAILURE", "SUCCESS", "SUCCESS"]


@pytest.mark.parametrize("pool", ["solo", "threads"])
def test_a_pool_without_processes_runs_tasks_alike_but_only_guarded_ones_have_time_limits(tmp_path_factory, pool):
    def scenario(side):
        sent = [side.send("read_current"), side.send("retry_until", 1), side.start(acts.diverge)]
        side.check_record(sent[0], "succeeded")
        return [side.outcome(job_id) for job_id in sent]

    with celery_pair(tmp_path_factory) as sides:
        stock, guarded = start_workers(sides, "-P", pool, "-c", 1, "--include", "tests.apps.late_clock")
        assert [status for status, *_ in alike(sides, scenario)] == ["SUCCESS", "SUCCESS", "FAILURE"]

        unlimited = stock.start(acts.wait_for, "later", time_limit=0.2, soft_time_limit=0.1)
        stock.started(unlimited)
        for limit, error in (("time_limit", "JobTimedOut"), ("soft_time_limit", "SoftTimeLimitExceeded")):
            job_id = guarded.start(acts.wait_for, "never", **{limit: 0.3})
            guarded.check_record(job_id, "timeout", "runtime")
            assert guarded.outcome(job_id)[:2] == ("FAILURE", error)
        stock.release("later")
        assert stock.outcome(unlimited) == ("SUCCESS", "released")


def test_gevent_is_refused_at_start_up_with_the_reason(tmp_path_factory):
    pytest.importorskip("gevent")
    with celery_pair(tmp_path_factory) as (stock, guarded):
        worker = guarded.start_worker("-P", "gevent")
        start_workers([stock], "-P", "gevent")

        assert stock.outcome(stock.send("add", 1, 2)) == ("SUCCESS", 3)
        assert worker.wait() != 0
        assert "can't run on the gevent or eventlet pool: the other tasks' greenlets would run on" in worker.log
        assert "Use --pool prefork, threads or solo." in worker.log


def test_a_pool_that_is_green_as_eventlets_is_refused_too(guarded):
    pytest.importorskip("greenlet")
    from celery.concurrency.eventlet import TaskPool

    assert TaskPool.is_green  # eventlet isn't installed, so a pool with the same mark stands in

    worker = guarded.start_worker("-P", "custom", CELERY_CUSTOM_WORKER_POOL="tests.dropin.apps.green_pool:TaskPool")

    assert worker.wait() != 0
    assert "can't run on the gevent or eventlet pool" in worker.log


def test_a_worker_names_a_missing_private_hook_at_start_up(guarded):
    job_id = guarded.start(acts.echo)

    worker = guarded.start_worker("-c", 1, TEST_MISSING_HOOK="_announce_revoked")

    assert worker.wait() != 0
    assert f"Celery {celery.__version__} lacks _announce_revoked, which jobguard relies on" in worker.log
    assert guarded.client.get(job_id).state == "queued"
