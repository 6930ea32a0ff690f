"""A Celery job that can't start yet waits cheaply, in order, and never behind a long task while a worker is idle."""

import json
import re
import signal
import time
from datetime import datetime, timedelta, timezone

import celery
import pytest

from jobguard._queues.celery.held import Countdowns, Held, hold_for
from jobguard._store.store import PREFIX, store_for
from tests.apps import jobs
from tests.support.waiting import until


def parked(rig):
    raw = rig.server.client()
    return sum(raw.zcard(key) for key in raw.keys(f"{PREFIX}lane:*"))


def in_broker(rig):
    raw = rig.server.client()
    return raw.llen(rig.queue) + raw.hlen("unacked")


def make_overdue(rig, eta="2000-01-01T00:00:00+00:00"):
    """As if their countdowns had run out by Redis's clock. Their messages then have this `eta`."""
    raw = rig.server.client()
    for lane in raw.keys(f"{PREFIX}lane:*"):
        for place, run in enumerate(raw.zrange(lane, 0, -1)):
            key = f"{PREFIX}message:{run.decode()}"
            raw.set(key, re.sub(rb'"eta": ?"[^"]+"', f'"eta": "{eta}"'.encode(), raw.get(key)))
            raw.zadd(lane, {run: place})


def await_parking(rig, count=1):
    until(lambda: parked(rig) == count and not in_broker(rig), "the jobs to be parked")


@pytest.mark.core
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_job_behind_a_long_plain_task_goes_to_an_idle_worker(celery_rig, pool):
    rig = celery_rig
    long_task, behind = rig.submit(jobs.hold, task="plain"), rig.submit(jobs.count, "behind")
    rig.start_worker(pool=pool)
    rig.noted("started")
    until(lambda: rig.server.client().llen(rig.queue) == 1, "the job to be given back")

    rig.start_worker()

    assert rig.result(behind) == "behind"
    assert rig.status(long_task) == "PENDING"


def test_a_job_keeps_its_place_among_plain_tasks(celery_rig):
    rig = celery_rig
    tasks = ["plain", "plain", "plain", "guarded"] * 5
    job_ids = [rig.submit(jobs.count, number, task=task) for number, task in enumerate(tasks)]

    rig.start_worker()

    assert [rig.result(job_id) for job_id in job_ids] == rig.lines("ran") == list(range(20))


@pytest.mark.core
@pytest.mark.parametrize("protocol", [1, 2])
def test_a_countdown_runs_when_due_on_whichever_worker_lives(make_rig, protocol):
    rig = make_rig("celery", task_protocol=protocol)
    first = rig.start_worker()
    due = time.time() + 5
    job_id = rig.submit(jobs.request_seen, delay=5, priority=3)
    await_parking(rig)

    first.kill_all()
    rig.start_worker()

    seen = rig.result(job_id)
    assert seen["at"] >= due
    assert seen["route"] == {"exchange": "", "routing_key": rig.queue, "priority": 3}
    assert (parked(rig), len(rig.client.get(job_id).attempts)) == (0, 1)
    assert rig.server.client().ttl(f"{PREFIX}id:{job_id}") > 0


def test_a_busy_worker_leaves_a_countdown_that_falls_due_to_an_idle_one(celery_rig):
    rig = celery_rig
    rig.start_worker(pool="solo")
    later = rig.submit(jobs.count, "later", delay=4)
    await_parking(rig)
    rig.submit(jobs.hold, task="plain")
    rig.noted("started")

    rig.start_worker()

    assert rig.result(later) == "later"


def test_nothing_is_written_for_a_countdown_while_it_waits(celery_rig):
    rig, raw = celery_rig, celery_rig.server.client()
    for _ in range(20):
        rig.submit(jobs.echo, delay=3600)
    rig.start_worker()
    await_parking(rig, 20)
    before = {key: raw.dump(key) for key in raw.keys(f"{PREFIX}run:*") + raw.keys(f"{PREFIX}lane:*")}

    rig.outlast_a_lost_worker()

    assert {key: raw.dump(key) for key in before} == before
    assert {raw.ttl(key) for key in before} == {-1}  # so a countdown may be longer than a record is kept
    assert not in_broker(rig)


def test_a_parked_job_can_be_cancelled_or_expire_and_its_chain_ends(celery_rig):
    rig = celery_rig
    rig.start_worker()
    step = rig.signature(jobs.count, "first").set(countdown=3600)
    last = (step | rig.signature(jobs.count, "second", task="plain")).delay()
    expiring = rig.signature(jobs.count, "late").apply_async(countdown=3600, expires=3).id
    until(lambda: parked(rig) and not in_broker(rig))

    assert rig.client.cancel(last.parent.id).state == "killed-by-user"

    assert [rig.settled(job_id) for job_id in (last.parent.id, last.id, expiring)] == ["stopped"] * 3
    assert rig.client.get(expiring).reason == "expired"
    assert (parked(rig), rig.lines("ran")) == (0, [])
    rig.submit(jobs.count, "again", job_id=expiring)
    assert rig.noted("ran") == "again"


@pytest.mark.core
def test_the_last_worker_to_stop_sends_parked_jobs_back_to_the_broker(celery_rig):
    rig = celery_rig
    workers = [rig.start_worker(wait=False) for _ in range(2)]
    job_ids = [rig.submit(jobs.count, number, delay=3600 + 60 * number) for number in range(5)]
    await_parking(rig, 5)
    for worker in workers:
        worker.logged(" ready.")
    (room,) = rig.server.client().keys(f"{PREFIX}room:*")
    until(lambda: rig.server.client().pubsub_numsub(room)[0][1] == 2, "both workers to attend the room")

    for worker, left in zip(workers, [(5, 0), (0, 5)], strict=True):
        worker.signal(signal.SIGTERM)
        worker.wait()
        assert (parked(rig), in_broker(rig)) == left

    sent_back = [json.loads(raw)["headers"]["id"] for raw in rig.server.client().lrange(rig.queue, 0, -1)]
    assert sent_back[::-1] == job_ids
    rig.client.cancel(job_ids[0])
    rig.start_worker()
    await_parking(rig, 4)
    assert [rig.client.get(job_id).state for job_id in job_ids] == ["killed-by-user"] + ["queued"] * 4


@pytest.mark.parametrize("second_delay", [None, 3])
def test_an_id_that_is_sent_again_while_it_is_parked_runs_twice_as_in_celery(celery_rig, second_delay):
    rig = celery_rig
    rig.start_worker()
    rig.submit(jobs.count, "first", job_id="nightly", delay=8)
    await_parking(rig)

    rig.submit(jobs.count, "second", job_id="nightly", delay=second_delay)

    rig.noted("ran", 2)
    assert sorted(rig.lines("ran")) == ["first", "second"]


TOKEN_AT_ANY_MOMENT = """
import itertools
from jobguard._queues.celery import internals
from jobguard._queues.celery.claims import Claims

internals.rate_limit_wait = lambda *_: 1  # so that a message which is held for long keeps its turn
waits = itertools.cycle([0.01] * 4 + [0])
Claims.rate_limit_wait = lambda *_: next(waits)
"""


def test_a_rate_limit_that_lifts_while_the_line_is_gone_through_lets_no_later_job_go_first(celery_rig):
    rig = celery_rig
    (rig.folder / "tokens.py").write_text(TOKEN_AT_ANY_MOMENT)
    job_ids = [rig.submit(jobs.count, number) for number in range(6)]

    rig.start_worker_importing("tokens")

    assert [rig.result(job_id) for job_id in job_ids] == rig.lines("ran") == list(range(6))


def test_jobs_with_a_rate_limit_start_in_order(make_rig):
    rig = make_rig("celery", task_annotations={"nothing": {"rate_limit": "1/s"}})
    job_ids = [rig.app.tasks["nothing"].delay().id for _ in range(6)]

    worker = rig.start_worker(concurrency=2)

    assert {rig.wait(job_id).state for job_id in job_ids} == {"succeeded"}
    # This is logged as the gate lets a job go to the pool, whose two processes may then overtake each other.
    assert re.findall(r"Task nothing\[(.+?)\] received", worker.log) == job_ids


@pytest.mark.core
@pytest.mark.parametrize("where", ["in the broker", "parked"])
def test_many_cancelled_jobs_are_settled_with_few_processes(make_rig, where):
    rig = make_rig("celery")
    (rig.folder / "counting.py").write_text(COUNTS_FORKS)
    job_ids = [rig.app.tasks["nothing"].apply_async(countdown=where == "parked" and 3600).id for _ in range(200)]
    if where == "parked":
        worker = rig.start_worker()
        await_parking(rig, 200)
        worker.kill_all()
    for job_id in job_ids:
        rig.client.cancel(job_id)
    live = rig.submit(jobs.count, "live")

    rig.start_worker(TEST_PRELOAD="counting")

    assert rig.result(live) == "live"
    assert {rig.settled(job_id) for job_id in job_ids} == {"stopped"}
    until(lambda: not rig.server.client().exists(f"{PREFIX}todo:celery:nothing"), "every step to be taken")
    assert sorted(rig.lines("revoked")) == sorted(job_ids)
    assert len(rig.lines("fork")) < len(job_ids) / 2


COUNTS_FORKS = """
import os
from celery import signals
from tests.apps.jobs import note

os.register_at_fork(after_in_child=lambda: note("fork"))
signals.task_revoked.connect(lambda request, **_: note("revoked", request.id), weak=False)
"""


def test_a_worker_that_drains_sends_parked_jobs_back_before_its_own_job_ends(celery_rig):
    rig = celery_rig
    worker = rig.start_worker()
    rig.submit(jobs.count, "later", delay=3600)
    await_parking(rig)
    running = rig.submit(jobs.hold)
    rig.noted("started")

    worker.signal(signal.SIGTERM)

    until(lambda: (parked(rig), in_broker(rig)) == (0, 1), "the job to be sent back")
    rig.release()
    assert rig.wait(running).state == "succeeded"


def test_a_job_that_is_cancelled_after_it_was_sent_back_calls_its_errback_once(celery_rig):
    rig = celery_rig
    worker = rig.start_worker()
    job_id = rig.signature(jobs.count, "never").apply_async(countdown=3600, link_error=rig.app.tasks["errback"].s()).id
    await_parking(rig)
    worker.signal(signal.SIGTERM)
    worker.wait()
    rig.start_worker("-Q", "other")
    rig.client.cancel(job_id)
    rig.noted("on_end")

    rig.start_worker()

    rig.noted("errback")
    until(lambda: not in_broker(rig) and store_for(rig.server.url).read(job_id).next_step is None)
    assert len(rig.lines("errback")) == 1


def test_overdue_jobs_fill_no_slot_while_they_wait_for_their_rate_limit(make_rig):
    rig = make_rig("celery", task_annotations={"guarded": {"rate_limit": "1/h"}})
    first = rig.start_worker()
    job_ids = [rig.submit(jobs.hold, delay=delay) for delay in (3600, 7200)]
    await_parking(rig, 2)
    first.kill_all()
    make_overdue(rig)

    rig.start_worker(concurrency=2)
    rig.noted("started")

    assert rig.result(rig.submit(jobs.count, "other", task="plain")) == "other"
    assert [rig.client.get(job_id).state for job_id in job_ids] == ["running", "queued"]


def test_a_countdown_starts_no_sooner_than_its_workers_clock_says(celery_rig):
    rig = celery_rig
    rig.start_worker()
    job_id = rig.submit(jobs.count, "late enough", delay=3600)
    await_parking(rig)
    raw = rig.server.client()
    (room,) = until(lambda: raw.pubsub_channels(f"{PREFIX}room:*"), "the worker to attend its room")
    eta = datetime.now(timezone.utc) + timedelta(seconds=1)

    make_overdue(rig, eta.isoformat())
    raw.publish(room, "")

    assert rig.result(job_id) == "late enough"
    (attempt,) = rig.wait(job_id).attempts
    assert attempt.started_at > eta - timedelta(milliseconds=100)  # Celery's timer is not exact


def test_a_group_completes(make_rig):
    """The drills run one of 1,000."""
    complete_group(make_rig("celery"), 60)


def complete_group(rig, size):
    rig.start_worker(concurrency=2)
    members = celery.group(rig.app.tasks["nothing"].si() for _ in range(size))

    result = celery.chord(members, rig.signature(jobs.count, "all"), app=rig.app).delay()

    assert result.get(timeout=10 * size) == "all"
    assert {rig.wait(member.id).state for member in result.parent.results} == {"succeeded"}


def test_thousands_of_plain_countdowns_are_renewed_less_often_in_all_than_a_few():
    assert 2000 / hold_for(2000, 240) < 20 / hold_for(20, 240)


def test_countdowns_fall_due_in_order_and_those_removed_do_not():
    countdowns, held = Countdowns(), [Held(None, False, print, None, (), 0, due) for due in (3, 1, 2, 9)]
    for one in held:
        countdowns.add(one)
    countdowns.remove(held[2])

    assert countdowns.take_due(5) == [held[1], held[0]]
    assert (countdowns.next_due, list(countdowns)) == (9, [held[3]])
