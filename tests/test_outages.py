"""Redis goes away, and no job is the worse for it."""

import os
import signal
import socket
import sys
import time

import pytest
import redis

import jobguard
from devtools.servers import Proxy, RedisServer, SentinelGroup, skip_if_unavailable
from jobguard._store.lease import Lease
from jobguard._store.requests import Delivery, Job, Policy
from tests.apps import jobs
from tests.support.rigs import absent_owner
from tests.support.waiting import has_returned, hold_for, is_alive, until

LONGER_THAN_A_LOSS = 9
COLLECTS_AT_A_SIGNAL = """
import gc, signal
from tests.apps.jobs import note
gc.disable()
signal.signal(signal.SIGUSR2, lambda *args: note("collected", gc.collect()))
"""
SUBSCRIBES_SLOWLY = """
import sys, time
from jobguard._store import heartbeat as heartbeat
from jobguard._store import store

heartbeat._FIRST_TRY, subscribe = 60, heartbeat.Heartbeat._subscribe
heartbeat.Heartbeat._subscribe = lambda self: (time.sleep(0.5), subscribe(self))
ours = heartbeat.heartbeat_for(store.store_for(sys.argv[1]))
assert ours.store.redis.pubsub_numsub(f"jobguard:v1:owner:{ours.owner}")[0][1] == 1
"""


@pytest.mark.core
def test_a_result_produced_during_an_outage_is_stored_afterwards(rig):
    worker = rig.start_worker()
    job_id = rig.submit(jobs.hold)
    pid = rig.noted("started")["pid"]

    rig.server.stop()
    rig.release()
    until(lambda: has_returned(pid))
    worker.logged("Waiting for Redis")
    rig.server.start()

    assert rig.wait(job_id).state == "succeeded"
    assert rig.result(job_id) == "released"
    assert rig.result(rig.submit(jobs.echo, "next")) == "next"
    assert len(rig.lines("started")) == 2


def test_a_job_that_a_stock_rq_worker_calls_during_an_outage_runs_afterwards(make_rig):
    rig = make_rig("rq-stock")
    worker = rig.start_worker_importing("tests.apps.held_calls")
    job_id = rig.submit(jobs.echo, 7)
    rig.noted("taken")

    rig.server.stop()
    rig.release("call")
    worker.logged("Waiting for Redis")
    rig.server.start()

    assert rig.result(job_id) == 7


def test_limits_hold_during_an_outage(full_rig):
    rig = full_rig
    rig.start_worker(JOBGUARD_CGROUPS="off")
    job_id = rig.submit(jobs.hog, 1024, "grow", max_memory="100MiB")
    pid = rig.noted("started")["pid"]

    rig.server.stop()
    rig.release("grow")
    until(lambda: not is_alive(pid))
    rig.server.start()

    assert rig.wait(job_id).state == "oom"
    assert rig.settled(job_id) == "failed"


def restart(server):
    server.stop()
    yield
    server.start()


def freeze(server):
    os.kill(server.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(server.pid, signal.SIGCONT)


def fill(server):
    server.client().config_set("maxmemory", 1)
    yield
    server.client().config_set("maxmemory", 0)


def demote(server):
    with socket.socket() as nowhere:
        nowhere.bind(("127.0.0.1", 0))
        server.client().execute_command("REPLICAOF", *nowhere.getsockname())
        yield
    server.client().execute_command("REPLICAOF", "NO", "ONE")


@pytest.mark.parametrize("outage", [restart, freeze, fill, demote])
def test_nobody_is_lost_to_an_outage_and_a_cancel_sent_afterwards_arrives(make_rig, outage, server):
    rigs = [make_rig("celery"), make_rig("rq")]
    workers = [rig.start_worker(JOBGUARD_LOST_AFTER="5s") for rig in rigs]
    job_ids = [rig.submit(jobs.cooperate) for rig in rigs]
    pids = [rig.noted("started")["pid"] for rig in rigs]

    for _ in outage(server):
        hold_for(LONGER_THAN_A_LOSS, lambda: all(map(is_alive, pids)))
        if outage in (fill, demote):
            assert rigs[0].client.get(job_ids[0]).state == "running"
            with pytest.raises(jobguard.StoreUnavailable):
                rigs[0].client.cancel(job_ids[0])

    for rig, job_id, worker in zip(rigs, job_ids, workers, strict=True):
        assert rig.client.get(job_id).state == "running"
        rig.client.cancel(job_id)
        assert "stopped by itself" in rig.wait(job_id).message
        assert rig.settled(job_id) == "stopped"
        assert worker.running


def test_nobody_is_lost_when_all_connections_drop_and_the_reader_is_first_back(full_rig):
    rig = full_rig
    with Proxy(rig.server.port) as proxy:
        rig.start_worker(JOBGUARD_REDIS_URL=f"redis://127.0.0.1:{proxy.port}/0", wait=True)
        job_id = rig.submit(jobs.hold)
        pid = rig.noted("started")["pid"]

        proxy.drop()
        hold_for(LONGER_THAN_A_LOSS, lambda: is_alive(pid))
        proxy.resume()

        assert rig.client.get(job_id).state == "running"
        rig.release()
        assert rig.result(job_id) == "released"


@pytest.mark.core
def test_a_job_writes_its_record_again_into_a_redis_that_comes_back_empty(full_rig):
    rig = full_rig
    rig.start_worker()
    job_id = rig.submit(jobs.hold)
    before = rig.reached(job_id, lambda record: record.progress)

    rig.server.kill()
    rig.server.wipe()
    rig.server.start()

    again = until(lambda: [record for record in rig.client.list_jobs() if record.progress])[0]
    assert (again.id, again.state, again.progress) == (job_id, "running", before.progress)
    assert abs(again.attempts[0].started_at - before.attempts[0].started_at).total_seconds() < 0.01
    rig.release()
    assert rig.wait(job_id).state == "succeeded"
    assert rig.result(job_id) == "released"
    assert len(rig.lines("started")) == 1


def test_a_cancel_sent_to_an_emptied_redis_still_reaches_the_job(full_rig):
    rig = full_rig
    worker = rig.start_worker()
    job_id = rig.submit(jobs.cooperate)
    rig.noted("started")

    worker.freeze()
    rig.server.client().flushall()
    assert "unknown" in rig.client.cancel(job_id, by="me").message
    worker.thaw()

    record = rig.reached(job_id, lambda record: "stopped by itself" in record.message)
    assert (record.state, record.cancel.by) == ("killed-by-user", "me")
    assert rig.settled(job_id) == "stopped"


def test_a_job_outlives_a_stock_rq_worker_that_an_outage_brings_down(make_rig):
    rig = make_rig("rq-stock")
    worker = rig.start_worker("--job-monitoring-interval", "1")
    job_id = rig.submit(jobs.cooperate)
    pid = rig.noted("started")["pid"]

    rig.server.stop()
    worker.wait()
    hold_for(2, lambda: is_alive(pid))
    rig.server.start()
    registry = rig.queue.started_job_registry  # whose clean-up fails a job once its score has passed
    until(lambda: rig.connection.zcount(registry.key, time.time() + 3600, "+inf"), "the horse's own heartbeat")
    rig.release()

    assert rig.wait(job_id).state == "succeeded"
    assert rig.result(job_id) == "returned"


def test_the_record_ends_true_with_acks_late_through_an_outage(make_rig):
    rig = make_rig("celery", task_acks_late=True)
    worker = rig.start_worker(concurrency=2)
    job_id = rig.submit(jobs.hold_and_count, "long")
    rig.submit(jobs.hold, "plain-go", task="plain")  # its unacknowledged message is what upsets the transport
    rig.noted("started", 2)

    rig.server.stop()
    worker.logged("Running jobs carry on")
    rig.server.start()
    rig.release()

    assert rig.wait(job_id).state == "succeeded"
    assert rig.result(job_id) == "released"


def test_a_job_goes_on_through_a_sentinel_failover(full_rig, tmp_path):
    rig = full_rig
    with skip_if_unavailable(), SentinelGroup(tmp_path) as group:
        url = f"redis+sentinel://127.0.0.1:{group.sentinel_port}/{group.master_name}/0"
        sentinel = redis.Sentinel([("127.0.0.1", group.sentinel_port)])
        rig.client = jobguard.Client(sentinel.master_for(group.master_name))
        rig.start_worker(JOBGUARD_REDIS_URL=url)
        job_id = rig.submit(jobs.cooperate)
        rig.noted("started")

        group.failover()

        until(lambda: [record for record in rig.client.list_jobs(state="running") if not record.unresponsive])
        rig.client.cancel(job_id)
        assert "stopped by itself" in rig.wait(job_id).message
        assert rig.settled(job_id) == "stopped"


@pytest.mark.core
@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
def test_an_rq_worker_follows_its_address_to_a_new_master(make_rig, tmp_path, busy):
    rig = make_rig("rq")
    with Proxy(rig.server.port) as proxy, RedisServer(tmp_path, replica_of=rig.server) as heir:
        heir.wait_until_synced()
        rig.start_worker(url=f"redis://127.0.0.1:{proxy.port}/0")
        job_id = rig.submit(jobs.hold if busy else jobs.echo)
        rig.noted("started" if busy else "on_end")
        after = make_rig("rq", on=heir)

        rig.connection.execute_command("FAILOVER")  # which loses no write
        until(lambda: heir.client().info("replication")["role"] == "master", "the failover")
        proxy.redirect(heir.port)
        rig.release()

        assert after.wait(job_id).state == "succeeded"
        assert after.result(after.submit(jobs.echo, 1)) == 1


@pytest.mark.core
def test_a_celery_worker_goes_on_taking_jobs_after_a_failover_of_its_broker(make_rig, tmp_path):
    with skip_if_unavailable(), SentinelGroup(tmp_path) as group:
        options = {"master_name": group.master_name}
        rig = make_rig(
            "celery", broker_url=f"sentinel://127.0.0.1:{group.sentinel_port}/0", broker_transport_options=options
        )
        (rig.folder / "collector.py").write_text(COLLECTS_AT_A_SIGNAL)
        worker = rig.start_worker(TEST_PRELOAD="collector", JOBGUARD_REDIS_URL=rig.server.url)
        until(lambda: group.master.client().info("clients")["blocked_clients"], "the worker to wait")

        group.failover()

        assert rig.result(rig.submit(jobs.echo, "first")) == "first"
        worker.signal(signal.SIGUSR2)
        rig.noted("collected")
        assert [rig.result(rig.submit(jobs.echo, number)) for number in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("kind", ["celery", "rq"])
@pytest.mark.parametrize(
    "how",
    [{"tls": True, "password": "p@ss/word"}, {"unix": True, "password": "secret"}, {"flavour": "valkey"}],
    ids=str,
)
def test_the_apps_own_redis_is_used_over_tls_a_socket_and_valkey(make_rig, tmp_path, kind, how):
    with skip_if_unavailable(), RedisServer(tmp_path, **how) as server:
        url = server.url.replace("unix://", "redis+socket://").replace("?db=", "?virtual_host=")
        settings = {"broker_url": url, "result_backend": url} if kind == "celery" else {}
        rig = make_rig(kind, on=server, **settings)
        rig.start_worker()
        job_id = rig.submit(jobs.cooperate)
        rig.noted("started")

        rig.client.cancel(job_id)

        assert "stopped by itself" in rig.wait(job_id).message
        assert rig.settled(job_id) == "stopped"
        rig.noted("on_end")


def test_an_rq_job_whose_start_reaches_its_own_redis_late_still_runs(make_rig, tmp_path):
    rig = make_rig("rq")
    stall = """
import os, signal
from jobguard._store.lease import Lease
start = Lease.start
def stalled(*args, **kwargs):
    if not os.path.exists("stalled"):
        open("stalled", "w").close()
        os.kill(int(os.environ["TEST_REDIS_PID"]), signal.SIGSTOP)
    return start(*args, **kwargs)
Lease.start = stalled
"""
    (rig.folder / "stalling.py").write_text(stall)
    with RedisServer(tmp_path) as records:
        worker = rig.start_worker("-c", "stalling", JOBGUARD_REDIS_URL=records.url, TEST_REDIS_PID=records.pid)
        job_id = rig.submit(jobs.count, "once")
        try:
            worker.logged("Waiting for Redis")
        finally:
            os.kill(records.pid, signal.SIGCONT)

        assert (rig.result(job_id), rig.lines("ran")) == ("once", ["once"])


def test_with_records_in_a_redis_of_their_own_rq_jobs_stay_queued_while_it_is_away(make_rig, tmp_path):
    rig = make_rig("rq")
    with RedisServer(tmp_path, persistent=True) as records:
        worker = rig.start_worker("default", "other", JOBGUARD_REDIS_URL=records.url)
        records.stop()

        job_id = rig.submit(jobs.echo, 1)
        worker.logged("Waiting for Redis")
        worker.signal(signal.SIGTERM)
        worker.wait()

        assert rig.queue.job_ids == [job_id]
        records.start()
        rig.start_worker(JOBGUARD_REDIS_URL=records.url)
        assert rig.result(job_id) == 1
        assert jobguard.Client(records.url).wait(job_id).state == "succeeded"


@pytest.mark.core
def test_a_task_that_is_sent_while_its_store_is_away_runs_and_costs_no_other_app_a_record(make_rig, tmp_path, caplog):
    with RedisServer(tmp_path) as records:
        cut_off = make_rig("celery", jobguard_redis_url=records.url)
        records.stop()
        unnoted = cut_off.submit(jobs.echo, 7)
        other = make_rig("celery")

        assert other.client.get(other.submit(jobs.echo)).state == "queued"

        assert f"Task {unnoted} was sent, but has no record until a worker takes it." in caplog.text
        records.start()
        cut_off.start_worker()
        assert cut_off.result(unnoted) == 7
        assert jobguard.Client(records.url).wait(unnoted).state == "succeeded"


@pytest.mark.core
def test_a_worker_that_has_not_yet_sent_a_heartbeat_gets_time_to_renew_after_a_restart(server):
    owner = absent_owner(server.url)
    Lease(owner, Job("first", "train"), Delivery("key"), Policy()).start()

    server.stop()
    server.start()

    until(lambda: {"spared_until", "ended"} & owner.store.read("first").fields.keys(), "the silence to be judged")
    assert owner.store.read("first").state == "running"


def test_a_worker_has_its_sign_of_life_before_it_can_take_a_lease(make_rig):
    rig = make_rig("rq")

    assert rig.run([sys.executable, "-c", SUBSCRIBES_SLOWLY, rig.server.url]).wait() == 0
