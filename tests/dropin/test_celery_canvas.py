"""Chains, groups, chords and errbacks work as on stock Celery, and settle however a guarded task ends."""

import contextlib
import os
import signal
from dataclasses import dataclass, field

import psutil
import pytest
from celery import chain, chord, group

from tests.apps import jobs
from tests.dropin.apps import acts
from tests.dropin.celery_side import celery_pair
from tests.dropin.sides import alike, new_id, start_workers
from tests.support.waiting import PATIENCE

pytestmark = [pytest.mark.core, pytest.mark.xdist_group("dropin-celery-canvas")]


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    with celery_pair(tmp_path_factory) as pair:
        yield start_workers(pair, "-c", 1)


WORKFLOWS = {
    "chain": (lambda add, total: chain(add.s(1, 2), add.s(10), add.s(100)), 113),
    "group": (lambda add, total: group(add.s(number, 1) for number in range(3)), [1, 2, 3]),
    "chord": (lambda add, total: chord([add.s(1, 2), add.s(3, 4)], total.s()), 10),
    "nested": (lambda add, total: add.s(1, 1) | group(add.s(1), add.s(2) | add.s(3)) | total.s() | add.s(1), 11),
}


@pytest.mark.parametrize("kind", WORKFLOWS)
def test_a_workflow_passes_its_results_on(sides, kind):
    build, expected = WORKFLOWS[kind]

    def scenario(side):
        result = build(side.task("add"), side.task("total")).delay()
        value = result.get(timeout=PATIENCE)
        for part in result.results if kind == "group" else [result]:
            side.check_record(part.id, "succeeded")
        return value

    assert alike(sides, scenario) == expected


def test_a_linked_callback_gets_the_result(sides):
    def scenario(side):
        callback = side.task("add").s(10).set(task_id=new_id())
        side.check_record(side.send("add", 1, 2, link=callback), "succeeded")
        side.check_record(callback.id, "succeeded")
        return side.outcome(callback.id)

    assert alike(sides, scenario) == ("SUCCESS", 13)


def test_a_task_can_cut_its_chain_short(sides):
    def scenario(side):
        result = chain(side.task("cut_chain").s(), side.act(acts.echo)).delay()
        side.check_record(result.parent.id, "succeeded")
        side.outcome(result.parent.id)
        side.outcome(side.send("add", 1, 1))  # which would wait behind the rest of the chain
        return side.status(result.id), side.runs(result.id)

    assert alike(sides, scenario) == ("PENDING", 0)


def cancel(side, job_id):
    side.client.cancel(job_id)


def revoke(side, job_id):
    side.app.control.revoke(job_id, terminate=True)


def kill_job(side, job_id):
    os.kill(side.started(job_id)["pid"], signal.SIGKILL)


def kill_pool_process(side, job_id):
    ancestors = psutil.Process(side.started(job_id)["pid"]).parents()
    next(process for process in ancestors if process.ppid() == side.worker.pid).kill()


def lose_worker(side, job_id):
    side.worker.kill_all()
    start_workers([side], "-c", 1)


@dataclass(frozen=True)
class Ending:
    state: str
    reason: str
    error: str
    act: tuple = (acts.wait_for, "never")
    options: dict = field(default_factory=dict)
    while_running: object = None
    while_queued: object = None

    @property
    def status(self):
        return "REVOKED" if self.error == "TaskRevokedError" else "FAILURE"


ENDINGS = {
    "failed": Ending("failed", "exception", "ValueError", (jobs.fail,)),
    "crashed": Ending("crashed", "segfault", "JobCrashed", (jobs.segfault,)),
    "oom": Ending("oom", "limit", "JobOutOfMemory", (jobs.hog, 400), {"max_memory": "100MiB"}),
    "timeout": Ending("timeout", "runtime", "JobTimedOut", options={"max_runtime": 0.2}),
    "cancelled-running": Ending("killed-by-user", "cancel", "TaskRevokedError", while_running=cancel),
    "cancelled-queued": Ending("killed-by-user", "cancel", "TaskRevokedError", while_queued=cancel),
    "revoked-running": Ending("killed-by-user", "revoke", "TaskRevokedError", while_running=revoke),
    "aborted-signal": Ending("aborted", "signal", "JobAborted", while_running=kill_job),
}
# These cost seconds each, so one workflow has all the shapes at once.
LOSSES = {
    "pool-process": Ending("aborted", "worker-lost", "JobAborted", while_running=kill_pool_process),
    "whole-worker": Ending("aborted", "worker-lost", "JobAborted", while_running=lose_worker),
}


@contextlib.contextmanager
def doomed(side, ending):
    """Yields a signature. Once the body has sent it, its task is brought to this ending."""
    victim = side.act(*ending.act).set(task_id=new_id(), headers={"jobguard": ending.options})
    if ending.while_queued:
        side.started(side.start(acts.wait_for, victim.id))
    yield victim
    if ending.while_queued:
        assert side.client.get(victim.id).state == "queued"
        ending.while_queued(side, victim.id)
        side.release(victim.id)
    elif ending.while_running:
        side.started(victim.id)
        ending.while_running(side, victim.id)
    side.check_record(victim.id, ending.state, ending.reason, attempts=[] if ending.while_queued else None)
    assert side.outcome(victim.id)[:2] == (ending.status, ending.error)


@pytest.fixture(params=["stock-failed", *ENDINGS])
def case(request, sides):
    """Every ending must settle a workflow as a plain exception does on stock Celery."""
    stock, guarded = sides
    return (stock, ENDINGS["failed"]) if request.param == "stock-failed" else (guarded, ENDINGS[request.param])


def test_the_rest_of_a_chain_ends_and_the_errbacks_are_called_once(case):
    side, ending = case
    key = new_id()
    rest = [side.act(acts.echo).set(task_id=new_id()) for _ in range(2)]

    with doomed(side, ending) as victim:
        victim.link_error(side.task("errback").s(f"{key}-called"))
        victim.link_error(side.task("queued_errback").s(key=f"{key}-queued"))
        chain(victim, *rest).delay()

    assert [side.outcome(step.id)[:2] for step in rest] == [(ending.status, ending.error)] * 2
    side.noted(f"{key}-called")
    side.noted(f"{key}-queued")
    side.outcome(side.send("add", 1, 1))
    assert side.lines(f"{key}-called") == [[victim.id, ending.error]]
    assert side.lines(f"{key}-queued") == [victim.id]
    assert [side.runs(step.id) for step in rest] == [0, 0]


def test_a_group_becomes_ready_with_its_other_results(case):
    side, ending = case

    with doomed(side, ending) as victim:
        result = group(victim, side.task("add").s(1, 2)).delay()

    error, other = result.get(timeout=PATIENCE, propagate=False)
    assert (type(error).__name__, other) == (ending.error, 3)
    assert result.ready()
    assert not result.successful()


def test_a_chord_fails_its_body_and_calls_its_errback(case):
    side, ending = case
    key = new_id()
    body = side.act(acts.echo).set(task_id=new_id()).on_error(side.task("errback").s(key))

    with doomed(side, ending) as victim:
        chord([victim, side.task("add").s(1, 2)], body).delay()

    assert side.outcome(body.id)[0] == "FAILURE"
    assert side.noted(key)[0] == body.id
    assert (len(side.lines(key)), side.runs(body.id)) == (1, 0)


@pytest.mark.parametrize("ending", [*ENDINGS.values(), *LOSSES.values()], ids=[*ENDINGS, *LOSSES])
def test_nothing_is_left_pending_of_a_chain_inside_a_chord(sides, ending):
    _, side = sides
    key = new_id()
    following, body = (side.act(acts.echo).set(task_id=new_id()) for _ in range(2))
    # A worker that is still full would give the members back, and they could change places.
    side.outcome(side.start(acts.echo, task="plain"))

    with doomed(side, ending) as victim:
        victim.link_error(side.task("errback").s(key))
        # The other member goes first: a message that a lost worker had prefetched is the broker's to restore.
        chord([side.task("add").s(1, 2), chain(victim, following)], body).delay()

    assert side.outcome(following.id)[:2] == (ending.status, ending.error)
    assert side.outcome(body.id)[0] == "FAILURE"
    assert side.noted(key) == [victim.id, ending.error]
