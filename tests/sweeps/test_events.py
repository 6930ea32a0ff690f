"""Changes are pushed to whoever listens, and no ending is missed."""

import asyncio
import os
import signal
import threading
from dataclasses import replace
from itertools import islice

import pytest
from redis import Redis
from redis.backoff import NoBackoff
from redis.retry import Retry

import jobguard
from jobguard import aio
from jobguard._engine import hub
from jobguard._engine.listener import Listener
from jobguard._queues.rq import connections
from jobguard._store.store import PREFIX, store_for
from tests.apps import jobs
from tests.support.rigs import absent_owner
from tests.support.waiting import PATIENCE, until
from tests.sweeps.driving import end, ids, started, submit

pytestmark = pytest.mark.core


@pytest.fixture(autouse=True)
def configured(server, monkeypatch):
    monkeypatch.setattr(connections, "_known", {})  # which has the servers of earlier tests
    jobguard.configure(server.url)
    yield
    jobguard.configure(None)


@pytest.fixture
def no_polling(monkeypatch):
    monkeypatch.setattr(hub, "_CATCH_UP", 10_000)
    monkeypatch.setattr(hub, "WRITING", PATIENCE)  # as in `patient_wait`


def shown(record):
    return record.state, record.progress and record.progress.step


def test_each_change_of_a_job_is_pushed_and_the_loop_ends_with_it(rig, no_polling):
    job_id = submit(rig, "report_when_told")
    events, seen = jobguard.events(job_id=job_id), []
    rig.start_worker()

    for record, name in zip(events, ["none", "step-1", "step-2", "go", "none"], strict=True):
        seen.append(shown(record))
        rig.release(name)

    assert seen == [("queued", None), ("running", None), ("running", 1), ("running", 2), ("succeeded", 2)]
    assert rig.status(job_id) in rig.FINAL
    assert [record.state for record in jobguard.events(job_id=job_id)] == ["succeeded"]


def test_a_tags_listener_hears_each_state_of_quick_jobs_and_of_no_other(server, no_polling):
    of_tag, of_all = jobguard.events(tag="sweep"), jobguard.events()

    for job_id, tag in (("a", "sweep"), ("b", "other"), ("c", "sweep")):
        end(started(server.url, job_id, tag))

    assert [(one.id, one.state) for one in islice(of_tag, 4)] == [
        (job_id, state) for job_id in "ac" for state in ("running", "succeeded")
    ]
    assert ids(islice(of_all, 6)) == list("aabbcc")


@pytest.mark.parametrize("stream_overflows", [False, True])
def test_no_ending_is_missed_or_repeated_across_a_reconnect(server, stream_overflows):
    redis = server.client()
    redis.execute_command("ACL", "SETUSER", "reader", "on", ">secret", "~*", "&*", "+@all")
    client = jobguard.Client(f"redis://reader:secret@127.0.0.1:{server.port}/0")
    leases = [started(server.url, f"job-{number}", "sweep") for number in range(6)]
    of_tag, of_job = client.events(tag="sweep"), client.events(job_id="job-3")
    end(leases[0])
    assert next(of_tag).id == "job-0"

    redis.execute_command("ACL", "SETUSER", "reader", "off")
    redis.client_kill_filter(user="reader")
    until(lambda: of_tag._listener.outage, "the listener to be cut off")
    for lease in leases[1:5]:
        end(lease)
    if stream_overflows:
        flood = "for _ = 1, 10200 do redis.call('XADD', KEYS[1], 'MAXLEN', 10000, '*', 'run', 'other') end"
        redis.eval(flood, 1, f"{PREFIX}endings")
    redis.execute_command("ACL", "SETUSER", "reader", "on")

    assert sorted(ids(islice(of_tag, 4))) == ["job-1", "job-2", "job-3", "job-4"]
    assert [record.state for record in of_job] == ["running", "succeeded"]
    end(leases[5])
    assert next(of_tag).id == "job-5"


def test_a_user_who_may_not_subscribe_still_hears_of_endings(server):
    server.client().execute_command("ACL", "SETUSER", "reader", "on", ">secret", "~*", "resetchannels", "+@all")
    events = jobguard.Client(f"redis://reader:secret@127.0.0.1:{server.port}/0").events(tag="sweep")

    end(started(server.url, "job", "sweep"))

    assert next(events).state == "succeeded"


def test_a_listener_finds_a_lost_worker_with_nobody_else_there(server):
    events = jobguard.events(tag="sweep")

    started(server.url, "job", "sweep", owner=absent_owner)

    assert [record.reason for record in islice(events, 2)] == [None, "worker-lost"]


def test_a_thousand_waiters_share_one_subscription_and_one_thread(server, no_polling):
    redis = server.client()

    async def main():
        threads, clients = threading.active_count(), len(redis.client_list())
        waits = [asyncio.create_task(aio.wait(f"job-{number}", PATIENCE)) for number in range(1000)]
        while len(redis.pubsub_channels()) < 1000:
            await asyncio.sleep(0.02)
        assert len(redis.client_list(_type="pubsub")) == 1
        assert (threading.active_count() - threads, len(redis.client_list()) - clients) <= (1, 2)
        for number in range(1000):
            end(started(server.url, f"job-{number}"))
        return await asyncio.gather(*waits)

    assert ids(asyncio.run(main())) == [f"job-{number}" for number in range(1000)]
    until(lambda: len(redis.client_list(_type="pubsub")) == 1, "only the subscription of the jobs' owner to be left")


def test_aio_follows_a_real_job_through_a_restart_of_redis(full_rig):
    rig = full_rig
    rig.start_worker()
    job_id = submit(rig, "report_when_told", tags="sweep")

    async def main():
        waiting, steps = asyncio.create_task(aio.wait(job_id)), []
        rig.release("step-1")
        async for record in aio.events(job_id=job_id):
            if shown(record) == ("running", 1):
                await asyncio.to_thread(lambda: (rig.server.stop(), rig.server.start()))
                rig.release("step-2")
            elif shown(record) == ("running", 2):
                rig.release()
            steps.append(shown(record))
        return steps[-3:], (await waiting).state

    assert asyncio.run(main()) == ([("running", 1), ("running", 2), ("succeeded", 2)], "succeeded")


def test_aio_wait_times_out_and_hears_of_a_job_that_rq_has_cancelled(make_rig):
    rig = make_rig("rq")
    job_id = rig.submit(jobs.echo)

    async def main():
        with pytest.raises(TimeoutError, match="is still queued after 0 s"):
            await aio.wait(job_id, timeout=0)
        with pytest.raises(TimeoutError, match="is still unknown"):
            await aio.wait("unknown", timeout="0.1s")
        events = aio.events(job_id=job_id)
        assert (await anext(events)).state == "queued"
        rig.job(job_id).cancel()
        return [record.state async for record in events]

    assert asyncio.run(main()) == ["killed-by-user"]


def test_closing_ends_a_loop_in_another_thread_and_dropping_frees_the_connection(server):
    events, redis = jobguard.events(tag="sweep"), server.client()
    loop = threading.Thread(target=list, args=(events,))
    loop.start()

    events.close()
    jobguard.events(tag="dropped")

    loop.join()
    until(lambda: not redis.client_list(_type="pubsub"), "the subscription to be closed")


def test_errors(server):
    with pytest.raises(jobguard.ConfigError, match="not both"):
        jobguard.events(job_id="job", tag="sweep")
    with pytest.raises(jobguard.ConfigError, match="job id"):
        asyncio.run(aio.wait(None))
    server.stop()
    with pytest.raises(jobguard.StoreUnavailable):
        next(jobguard.events(tag="sweep"))
    with pytest.raises(jobguard.StoreUnavailable):
        asyncio.run(aio.wait("job"))


def test_jobs_in_another_database_of_the_same_server_are_not_heard_of(server, no_polling):
    elsewhere = f"redis://127.0.0.1:{server.port}/1"
    of_all, of_tag, of_job = jobguard.events(), jobguard.events(tag="sweep"), jobguard.events(job_id="job")

    end(started(elsewhere, "job", "sweep", name="theirs"))
    end(started(server.url, "job", "sweep", name="ours"))

    assert [next(events).name for events in (of_all, of_tag, of_job)] == ["ours"] * 3


def test_another_redis_of_rqs_that_is_away_holds_up_no_ending(server, tmp_path, monkeypatch):
    lease = started(server.url, "job", "sweep")
    monkeypatch.setattr(connections, "holding_jobs", lambda store: [])
    of_tag, of_job = jobguard.events(tag="sweep"), jobguard.events(job_id="unknown")
    away = Redis(unix_socket_path=str(tmp_path / "none"), retry=Retry(NoBackoff(), 0))
    asked = []
    monkeypatch.setattr(connections, "holding_jobs", lambda store: asked.append(store) or [away])
    until(lambda: asked, "the other Redis to be asked")

    monkeypatch.setattr(hub.Feed, "_drain", lambda feed: [])  # so that only catching up can tell of it
    end(lease)

    until(lambda: of_tag._listener.has_heard_end_of(lease.run), "the ending")
    assert (next(of_tag).state, of_job._listener.needs_more) == ("succeeded", True)


def test_a_look_from_before_a_job_had_a_record_does_not_follow_its_start(server):
    stored = started(server.url, "a").stored
    listener = Listener(store_for(server.url), "a", None)

    listener.hear(stored.record, stored)
    listener.hear(replace(stored.record, state=jobguard.State.QUEUED, attempts=()), None)

    assert (listener.take().state, listener.take()) == ("running", None)


def test_events_from_before_a_fork_say_so_in_the_child_and_go_on_in_the_parent(server):
    events = jobguard.events()

    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(int(PATIENCE))
            next(events)
        except jobguard.JobguardError:
            os._exit(0)
        finally:
            os._exit(1)

    assert os.waitpid(child, 0)[1] == 0
    started(server.url, "a")
    assert next(events).id == "a"
