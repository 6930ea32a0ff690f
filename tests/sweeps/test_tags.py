"""Tags find the jobs of a sweep, wherever they are, and `cancel_all` ends them."""

import asyncio
import sys

import celery
import pytest

import jobguard
from jobguard._engine import bulk_cancel
from jobguard._model.options import parse_layer
from jobguard._queues.rq import lookup
from jobguard.rq import guard
from tests.apps import jobs
from tests.support.waiting import until
from tests.sweeps import acts
from tests.sweeps.driving import end, ids, started, submit

pytestmark = pytest.mark.core

ODD = '<b>"läuft"</b> 100% *'


def test_tags_come_from_blocks_and_overrides_and_stay_through_retries(rig):
    with jobguard.tagged("sweep"), jobguard.tagged(ODD, "sweep"):
        job_id = rig.submit(jobs.fail_until_attempt, 2, tags=["own"], retry_on={"failed": 1})
    other = rig.submit(jobs.echo)
    assert rig.client.get(job_id).tags == ("own", "sweep", ODD)
    assert ids(rig.client.list_jobs(tag=ODD)) == [job_id]

    rig.start_worker(JOBGUARD_HOST="node-1")

    assert (rig.wait(job_id).tags, rig.wait(other).tags) == (("own", "sweep", ODD), ())
    assert ids(rig.client.list_jobs(tag=ODD, state="succeeded", host="node-1")) == [job_id]
    assert sorted(ids(rig.client.list_jobs(host="node-1"))) == sorted([job_id, other])
    assert rig.client.list_jobs(tag="sweep", state="failed") == rig.client.list_jobs(host="node-2") == []


def test_a_job_that_a_tagged_job_sends_has_its_tags(rig):
    rig.start_worker()

    child = rig.result(submit(rig, "send_another", tags="sweep"))

    assert rig.wait(child).tags == ("sweep",)


def test_later_steps_of_a_canvas_have_them_even_behind_a_plain_task(celery_rig):
    rig = celery_rig
    rig.start_worker()
    first, last, body = (rig.signature(jobs.echo).set(task_id=name) for name in ("first", "last", "body"))
    with jobguard.tagged("sweep"):
        celery.chain(first, rig.signature(jobs.echo, task="plain"), last, app=rig.app).apply_async()
        celery.chord([rig.signature(jobs.echo), rig.signature(jobs.echo)], body, app=rig.app).apply_async()

    assert [rig.wait(name).tags for name in ("first", "last", "body")] == [("sweep",)] * 3
    assert rig.wait(rig.submit(jobs.echo)).tags == ()


def test_an_errback_that_a_settler_sends_has_them(celery_rig):
    rig = celery_rig
    job = rig.signature(jobs.echo, tags="sweep").on_error(
        rig.app.signature("nothing", immutable=True, task_id="errback")
    )
    rig.client.cancel(job.apply_async().id)

    rig.start_worker()

    assert (rig.wait("errback").tags, rig.wait("errback").state) == (("sweep",), "succeeded")


def test_a_resumed_job_keeps_them(full_rig):
    full_rig.start_worker()
    job_id = full_rig.wait(full_rig.submit(jobs.fail_until_attempt, 2, tags="sweep")).id

    full_rig.client.resume(job_id)

    full_rig.wait(job_id)
    assert [(one.id, one.state) for one in full_rig.client.list_jobs(tag="sweep")] == [(job_id, "succeeded")]


def test_a_block_tags_only_what_its_own_thread_or_task_sends(celery_rig):
    async def send(tag):
        with jobguard.tagged(tag):
            await asyncio.sleep(0)
            return celery_rig.submit(jobs.echo)

    async def both():
        return await asyncio.gather(send("a"), send("b"))

    assert [celery_rig.client.get(job_id).tags for job_id in asyncio.run(both())] == [("a",), ("b",)]


@pytest.mark.parametrize("tags", [[""], ["x" * 129], [7], [["nested"]], ["\ud800"], list("abcdefghijklmnopq")])
def test_bad_tags_are_refused(full_rig, tags):
    with pytest.raises(jobguard.ConfigError, match="tags="), jobguard.tagged(*tags):
        pass
    with pytest.raises(jobguard.ConfigError, match="tags="):
        full_rig.submit(jobs.echo, tags=tags)
    assert full_rig.client.list_jobs() == []


def test_the_limit_counts_the_tags_that_are_inherited(full_rig):
    with jobguard.tagged(*"abcdefghijklmnop"), pytest.raises(jobguard.ConfigError, match="up to 16 tags"):
        full_rig.submit(jobs.echo, tags="one more")


def test_tags_are_no_option_of_a_task():
    for declare in (lambda: guard(tags=["sweep"]), lambda: parse_layer({"tags": ["sweep"]})):
        with pytest.raises(jobguard.ConfigError, match="belong to one job"):
            declare()


def test_cancel_all_ends_the_running_the_waiting_and_the_scheduled_and_no_other(rig):
    rig.start_worker()
    with jobguard.tagged("sweep"):
        done = rig.wait(rig.submit(jobs.echo)).id
        running = rig.submit(jobs.cooperate, retry_on={"failed": 3})
        rig.noted("started", 2)
        waiting = [rig.submit(jobs.count, "cancelled", delay=delay) for delay in (None, None, 1000)]
    other = rig.submit(jobs.count, "other", tags="sweep-2")

    assert rig.client.cancel_all(tag="sweep", reason="bad split", by="user:42") == 4

    for job_id in (running, *waiting):
        record = rig.wait(job_id)
        assert (record.state, record.cancel.reason, record.cancel.by) == ("killed-by-user", "bad split", "user:42")
        assert rig.settled(job_id) == "stopped"
    assert (rig.wait(done).state, rig.wait(other).state, rig.lines("ran")) == ("succeeded", "succeeded", ["other"])
    assert rig.client.cancel_all(tag="sweep") == 0
    assert rig.wait(rig.submit(jobs.echo, tags="sweep")).state == "succeeded"


def test_the_other_filters(full_rig):
    rig = full_rig
    rig.start_worker(JOBGUARD_HOST="node-1")
    running = rig.submit(jobs.cooperate)
    rig.noted("started")
    waiting = rig.client.get(rig.submit(jobs.cooperate))

    assert rig.client.cancel_all(host="node-2") == rig.client.cancel_all(name="other") == 0
    assert rig.client.cancel_all(queue="other") == 0
    assert rig.client.cancel_all(state="queued", queue=waiting.queue, name=waiting.name) == 1
    assert (rig.client.get(running).state, rig.client.get(waiting.id).state) == ("running", "killed-by-user")
    assert rig.client.cancel_all(host="node-1") == 1
    assert rig.wait(running).state == "killed-by-user"


@pytest.mark.parametrize(
    ("filters", "text"),
    [
        ({}, "needs a filter"),
        ({"state": []}, "needs a filter"),
        ({"state": "failed"}, "has ended"),
        ({"tag": ""}, "tag="),
    ],
)
def test_cancel_all_refuses_a_filter_that_is_missing_or_wrong(server, filters, text):
    with pytest.raises(jobguard.ConfigError, match=text):
        jobguard.Client(server.url).cancel_all(**filters)


def test_none_escapes_while_workers_start_and_retry_them(rig):
    with jobguard.tagged("sweep"):
        sent = [rig.submit(jobs.fail, retry_on={"failed": 1000}) for _ in range(40)]
    for _ in range(2):
        rig.start_worker(wait=False)
    rig.noted("started", 15)

    assert rig.client.cancel_all(tag="sweep") == 40

    assert {rig.wait(job_id).cancel is not None for job_id in sent} == {True}


def test_a_cancel_that_comes_too_late_for_a_step_of_a_chain_ends_the_next(celery_rig):
    rig = celery_rig
    rig.start_worker(TEST_PRELOAD=acts.__name__, HOLD_BEFORE_SENDING=1)
    with jobguard.tagged("sweep"):
        steps = rig.signature(jobs.echo).set(task_id="first"), rig.signature(jobs.count, "next").set(task_id="next")
        celery.chain(*steps, app=rig.app).apply_async()
    rig.noted("sending")

    rig.client.cancel_all(tag="sweep")

    rig.release("send")
    assert (rig.wait("first").state, rig.wait("next").state) == ("succeeded", "killed-by-user")
    assert rig.lines("ran") == []


def send_by_name(rig):
    program = f"""
import celery, jobguard
app = celery.Celery(broker={rig.server.url!r})
with jobguard.tagged("sweep"):
    app.send_task("guarded", ["count", "cancelled"], task_id="by-name", queue={rig.queue!r})
"""
    assert rig.run([sys.executable, "-c", program]).wait() == 0


def test_a_task_that_was_sent_by_name_is_cancelled_too(celery_rig):
    rig = celery_rig
    send_by_name(rig)

    assert (rig.client.cancel_all(tag="sweep"), rig.client.cancel_all(tag="sweep")) == (1, 0)

    assert rig.client.list_jobs() == []  # it may have been a plain task
    rig.start_worker()
    until(lambda: rig.client.list_jobs(tag="sweep", state="killed-by-user"), "its message to be turned away")
    assert rig.lines("ran") == []


def test_that_cancel_is_for_the_one_send_and_not_for_its_id(celery_rig):
    rig = celery_rig
    end(started(rig.server.url, "by-name"))
    send_by_name(rig)
    assert rig.client.cancel_all(tag="sweep") == 1
    rig.server.client().delete(rig.queue)

    rig.submit(jobs.count, "later", job_id="by-name", tags="sweep")
    rig.start_worker()

    assert (rig.wait("by-name").state, rig.lines("ran")) == ("succeeded", ["later"])


def test_a_cancel_by_host_spares_the_job_that_starts_in_the_place_of_another(server, monkeypatch):
    monkeypatch.setenv("JOBGUARD_HOST", "node-1")
    client, cancel = jobguard.Client(server.url), bulk_cancel._cancel
    started(server.url, "first")

    def cancel_and_start_another(*args):
        started(server.url, "next")
        return cancel(*args)

    monkeypatch.setattr(bulk_cancel, "_cancel", cancel_and_start_another)

    assert (client.cancel_all(host="node-1"), client.get("next").state) == (1, "running")


def test_rq_has_jobs_that_were_cancelled_together_as_it_has_one_that_was_cancelled_alone(make_rig):
    rig = make_rig("rq")
    alone, together = (rig.submit(jobs.echo, tags=tag) for tag in ("alone", "together"))

    rig.client.cancel(alone)
    rig.client.cancel_all(tag="together")

    assert (rig.queue.count, sorted(rig.queue.canceled_job_registry.get_job_ids())) == (0, sorted([alone, together]))
    one, other = rig.job(alone), rig.job(together)
    assert (one.get_status(), one.meta["jobguard"]) == (other.get_status(), other.meta["jobguard"])
    assert rig.connection.hgetall(one.key).keys() == rig.connection.hgetall(other.key).keys()
    rig.client.resume(together)
    rig.start_worker()
    assert rig.wait(together).state == "succeeded"


def test_a_job_that_cancels_its_own_tag_is_stopped_last(full_rig):
    rig = full_rig
    with jobguard.tagged("sweep"):
        sender = submit(rig, "cancel_the_sweep", rig.server.url)
        others = [rig.submit(jobs.count, "cancelled", delay=1000) for _ in range(30)]

    rig.start_worker()

    assert rig.wait(sender).cancel
    assert {rig.client.get(job_id).state for job_id in others} == {"killed-by-user"}


def test_the_next_step_is_cancelled_even_if_a_worker_takes_it_before_its_sender_has_noted_it(server):
    client, first = jobguard.Client(server.url), started(server.url, "first", "sweep")
    client.cancel_all(tag="sweep", reason="bad split")
    end(first)
    quick = started(server.url, "next", "sweep")

    quick.heartbeat.store.enqueued(quick.job, quick.delivery.key, sender=first.run)

    record = client.get("next")
    assert (record.state, record.cancel and record.cancel.reason) == ("stopping", "bad split")


def test_the_id_of_a_group_of_chains_cancels_their_first_steps(celery_rig):
    rig = celery_rig
    chains = [rig.signature(jobs.cooperate).set(task_id=name) | rig.signature(jobs.count, name) for name in "ab"]
    rig.start_worker()
    group = celery.group(chains, app=rig.app).apply_async()
    rig.noted("started")

    rig.client.cancel(group.id)

    assert [rig.wait(name).state for name in "ab"] == ["killed-by-user"] * 2
    assert [rig.settled(last.id) for last in group.results] == ["stopped"] * 2
    assert rig.lines("ran") == []


def test_a_group_that_a_chain_has_yet_to_send_is_cancelled_that_once(celery_rig):
    rig = celery_rig

    def members(label):
        return celery.group([rig.signature(jobs.count, label) for _ in range(2)], app=rig.app).set(task_id="sweep")

    def prepare():
        return rig.signature(jobs.echo, task="plain").set(task_id="prepare")

    cancelled = (prepare() | members("cancelled")).apply_async()
    rig.client.cancel(cancelled.id)
    rig.start_worker()

    assert [rig.settled(member.id) for member in cancelled.results] == ["stopped"] * 2
    again = (prepare() | members("again")).apply_async()
    assert [rig.result(member.id) for member in again.results] == ["again"] * 2
    assert (cancelled.id, rig.lines("ran")) == ("sweep", ["again"] * 2)


def test_a_group_that_was_sent_by_name_is_cancelled_whole(celery_rig):
    rig = celery_rig
    program = f"""
import celery
app = celery.Celery(broker={rig.server.url!r})
members = [app.signature("guarded", ["cooperate"], task_id=f"member-{{n}}", queue={rig.queue!r}) for n in range(8)]
celery.group(members, app=app).apply_async(task_id="sweep")
"""
    assert rig.run([sys.executable, "-c", program]).wait() == 0
    rig.start_worker()
    rig.noted("started")

    rig.client.cancel("sweep")

    assert [rig.settled(f"member-{number}") for number in range(8)] == ["stopped"] * 8
    assert len(rig.lines("started")) == 1


def test_a_member_of_a_cancelled_group_that_is_resumed_has_its_chain_follow(celery_rig):
    rig = celery_rig
    chains = [rig.signature(jobs.echo).set(task_id=name) | rig.signature(jobs.count, name) for name in "ab"]
    group = celery.group(chains, app=rig.app).apply_async()
    rig.client.cancel(group.id)

    rig.client.resume("a")
    rig.start_worker()

    assert rig.noted("ran") == "a"


def test_so_has_one_whose_next_step_is_sent_by_name(celery_rig):
    rig = celery_rig
    celery.group([rig.signature(jobs.echo).set(task_id="a")], app=rig.app).apply_async(task_id="sweep")
    rig.client.cancel("sweep")
    rig.client.resume("a")
    rig.start_worker()
    rig.wait("a")

    step = f"'guarded', ['echo'], task_id='b', group_id='sweep', parent_id='a', queue={rig.queue!r}"
    program = f"import celery; celery.Celery(broker={rig.server.url!r}).send_task({step})"
    assert rig.run([sys.executable, "-c", program]).wait() == 0

    assert rig.settled("b") == "ok"


def test_a_group_keeps_a_member_that_is_resumed_and_loses_one_whose_id_is_used_again(celery_rig):
    rig, names = celery_rig, ("resumed", "reused")
    members = [rig.signature(jobs.cooperate).set(task_id=name) for name in names]
    group = celery.group(members, app=rig.app).apply_async()
    rig.start_worker()
    rig.client.cancel(group.id)
    assert [(rig.wait(name).state, rig.settled(name)) for name in names] == [("killed-by-user", "stopped")] * 2
    until(lambda: not any(rig.client._store.read(name).awaits_message for name in names), "the messages")
    rig.client.resume("resumed")
    rig.signature(jobs.hold).set(task_id="reused", queue="elsewhere").apply_async()
    rig.reached("reused", lambda record: record.state == "queued")

    rig.client.cancel(group.id)

    assert (rig.wait("resumed").state, rig.client.get("reused").state) == ("killed-by-user", "queued")


def test_a_bulk_cancel_spares_the_errbacks_of_the_jobs_that_it_cancels(celery_rig, monkeypatch):
    rig, matches = celery_rig, bulk_cancel.matches
    rig.start_worker()
    errback = rig.app.signature("nothing", immutable=True, task_id="errback", queue="elsewhere")
    job_id = rig.signature(jobs.cooperate, tags="sweep").on_error(errback).apply_async().id
    rig.noted("started")

    def once_the_errback_is_sent(*args):
        if rig.client.get(job_id).cancel:
            rig.wait(job_id)
        return matches(*args)

    monkeypatch.setattr(bulk_cancel, "matches", once_the_errback_is_sent)

    assert (rig.client.cancel_all(tag="sweep"), rig.client.get("errback").state) == (1, "queued")
    assert rig.client.cancel_all(tag="sweep") == 1


def test_an_rq_retry_that_is_sent_just_as_its_job_is_cancelled_is_no_new_run(make_rig, monkeypatch):
    rig, fetch = make_rig("rq"), lookup._fetch
    job_id = rig.submit(jobs.echo, delay=1000)

    def fetch_and_be_overtaken(glance):
        fetched = fetch(glance)
        rig.queue.scheduled_job_registry.requeue(job_id)
        return fetched

    monkeypatch.setattr(lookup, "_fetch", fetch_and_be_overtaken)

    rig.client.cancel(job_id, by="user:42")

    assert rig.client.get(job_id).cancel.by == "user:42"
