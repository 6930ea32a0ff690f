"""No fault loses a job in the moment at which a worker takes it from a Redis list, and none waits for a poll."""

import json
import runpy
import signal
import time
from types import SimpleNamespace

import psutil
import pytest
import rq

from devtools.servers import RedisServer, SentinelGroup, skip_if_unavailable
from jobguard._queues import waking
from tests.apps import jobs
from tests.support.rigs import restore_overdue
from tests.support.waiting import hold_for, until

VISIBILITY = 2
SHORT_VISIBILITY = {"visibility_timeout": VISIBILITY}
DIES_ON_ARRIVAL = """
import os, kombu.transport.virtual
kombu.transport.virtual.Message.__init__ = lambda *args, **kwargs: os.kill(os.getpid(), 9)
"""
NEVER_RESTORES = """
import kombu.transport.redis
kombu.transport.redis.QoS.restore_visible = lambda *args, **kwargs: None
"""
NEVER_POLLS = """
from jobguard._queues import waking
from jobguard._queues.celery.taking import _Taking
waking.LONG_WAIT = waking.SHORT_WAIT = waking._CHECK_EVERY = waking._LINGER = 300
instead = _Taking._instead
_Taking._instead = lambda self, lists, timeout: instead(self, lists, 0)
"""
PAUSES_WHEN_LET = """
import os
from jobguard._queues.celery.broker import Broker
from tests.apps import jobs
pause = Broker.pause
Broker.pause = lambda self, **how: os.path.exists("pause") and (pause(self, **how), jobs.note("paused", None))
"""
OWN_QUEUE_CLASS = """
import rq
class Queue(rq.Queue):
    redis_queue_namespace_prefix = "app:queue:"
"""


def send_to_a_frozen_worker(rig, worker, is_queued, **options):
    """Send jobs until Redis hands one to the frozen worker, which it does only if that was waiting just then."""
    for number in range(50):
        until(lambda: rig.server.client().info("clients")["blocked_clients"], "the worker to wait")
        worker.signal(signal.SIGSTOP)
        job_id = rig.submit(jobs.count, number, **options)
        if not is_queued():
            return job_id, number
        worker.signal(signal.SIGCONT)
        rig.result(job_id)
        until(lambda: not rig.server.client().exists("unacked"), "Celery's acknowledgement")
    raise AssertionError("the worker was never caught waiting")


def start_and_restore_once(rig, prefix=""):
    """The worker's own timeout is an hour, since a second restore could strike while it is starting the job."""
    worker = rig.start_worker(settings={"broker_transport_options": {"global_keyprefix": prefix}})
    raw = rig.server.client()
    until(lambda: raw.zcount(f"{prefix}unacked_index", 0, time.time() - VISIBILITY), "the message to be overdue")
    restore_overdue(rig)
    return worker


@pytest.mark.core
@pytest.mark.parametrize("task", ["guarded", "plain"])
def test_a_celery_message_outlives_the_waiting_worker_that_redis_handed_it_to(make_rig, task):
    rig = make_rig("celery", broker_transport_options=SHORT_VISIBILITY)
    worker = rig.start_worker()
    job_id, number = send_to_a_frozen_worker(rig, worker, lambda: rig.server.client().llen(rig.queue), task=task)

    worker.kill_all()
    start_and_restore_once(rig)

    assert rig.result(job_id) == number
    assert rig.lines("ran") == list(range(number + 1))


@pytest.mark.core
def test_a_worker_that_thaws_leaves_a_message_that_has_gone_to_another(make_rig):
    rig = make_rig("celery", broker_transport_options=SHORT_VISIBILITY)
    frozen = rig.start_worker()
    job_id, number = send_to_a_frozen_worker(rig, frozen, lambda: rig.server.client().llen(rig.queue), task="plain")
    other = start_and_restore_once(rig)
    rig.result(job_id)
    other.kill_all()

    frozen.signal(signal.SIGCONT)

    rig.result(rig.submit(jobs.count, "next", task="plain"))
    assert rig.lines("ran") == [*range(number + 1), "next"]


def test_a_worker_that_thaws_runs_a_message_that_no_other_has_seen(make_rig):
    rig = make_rig("celery", broker_transport_options=SHORT_VISIBILITY)
    (rig.folder / "forgetful.py").write_text(NEVER_RESTORES)
    frozen = rig.start_worker(TEST_PRELOAD="forgetful")
    raw = rig.server.client()
    while not raw.exists("unacked:jobguard"):  # a script, which notes the message, may have been on its way instead
        frozen.signal(signal.SIGCONT)
        job_id, number = send_to_a_frozen_worker(rig, frozen, lambda: raw.llen(rig.queue), task="plain")
    hold_for(VISIBILITY, lambda: raw.exists("unacked:jobguard"))

    frozen.signal(signal.SIGCONT)

    assert rig.result(job_id) == number


@pytest.mark.core
@pytest.mark.parametrize("prefix", ["", "app:"])
def test_a_celery_message_outlives_a_worker_that_dies_as_it_arrives(make_rig, prefix):
    rig = make_rig("celery", broker_transport_options={**SHORT_VISIBILITY, "global_keyprefix": prefix})
    (rig.folder / "dying.py").write_text(DIES_ON_ARRIVAL)
    label = 'naïve "\\ \U0001f600'
    job_id = rig.submit(jobs.count, label)

    assert rig.start_worker(TEST_PRELOAD="dying", wait=False).wait() == -signal.SIGKILL
    assert rig.server.client().llen(prefix + rig.queue) == 0
    start_and_restore_once(rig, prefix)

    assert rig.result(job_id) == label
    assert rig.lines("ran") == [label]


@pytest.mark.core
def test_celery_s_queues_and_priorities_are_served_in_order_and_leave_nothing_behind(make_rig):
    rig = make_rig("celery", broker_transport_options={"queue_order_strategy": "priority"})
    places = [(queue, priority) for priority in (0, 3, 9) for queue in ("first", "second")]

    def send(queue, priority):
        return rig.signature(jobs.count, [queue, priority], task="plain").apply_async(queue=queue, priority=priority).id

    for place in reversed(places):
        send(*place)
    rig.start_worker("-Q", "first,second")
    rig.noted("ran", len(places))
    for place in places:  # and each reaches a worker that is idle
        rig.result(send(*place))

    ran = [tuple(place) for place in rig.lines("ran")]
    assert [priority for _, priority in ran[:6]] == [0, 0, 3, 3, 9, 9]
    assert ran[6:] == places
    until(lambda: not rig.server.client().exists("unacked", "unacked_index", "unacked:jobguard"))


def send_altered(rig, alter):
    raw, job_id = rig.server.client(), rig.submit(jobs.count, "odd", task="plain")
    message = json.loads(raw.rpop(rig.queue))
    alter(message)
    raw.lpush(rig.queue, json.dumps(message))
    return job_id


@pytest.mark.parametrize("header", ["plain", "\ud800"], ids=["noted", "unreadable to the script"])
def test_a_message_that_is_read_after_a_pause_keeps_its_place(celery_rig, header):
    rig = celery_rig
    (rig.folder / "pausing.py").write_text(NEVER_POLLS + PAUSES_WHEN_LET)
    worker = rig.start_worker_importing("pausing")
    rig.submit(jobs.hold)
    rig.noted("started")
    until(lambda: rig.server.client().info("clients")["blocked_clients"], "the worker to wait")
    rig.release("pause")
    rig.noted("paused")
    worker.signal(signal.SIGSTOP)
    sent = [rig.signature(jobs.count, number).apply_async(headers={"odd": header}).id for number in range(3)]
    worker.signal(signal.SIGCONT)
    until(lambda: rig.server.client().llen(rig.queue) == len(sent), "the first to be given back")

    rig.release()

    assert [rig.result(job_id) for job_id in sent] == rig.lines("ran") == [0, 1, 2]


def test_a_message_that_the_script_cannot_read_is_delivered_once_all_the_same(celery_rig):
    rig = celery_rig
    job_ids = [
        send_altered(rig, lambda message: message["headers"].update(half_of_a_surrogate_pair="\ud800")),
        send_altered(rig, lambda message: message["properties"].update(delivery_tag=1766674287123456)),
    ]

    rig.start_worker()

    assert [rig.result(job_id) for job_id in job_ids] == ["odd", "odd"]
    until(lambda: not rig.server.client().exists("unacked", "unacked_index"))


@pytest.mark.parametrize(
    "spoil", [lambda message: message.update(body="x"), lambda message: message["properties"]["delivery_info"].clear()]
)
def test_a_message_that_kombu_cannot_read_does_not_come_back_to_upset_the_next_worker(celery_rig, spoil):
    rig = celery_rig
    send_altered(rig, spoil)

    worker = rig.start_worker(wait=False)

    until(lambda: not worker.running or "Connection to broker lost" in worker.log, "the worker to fail, as stock does")
    assert not rig.server.client().exists(rig.queue, "unacked", "unacked_index")


def test_a_failover_is_not_taken_for_a_refusal(celery_rig):
    rig, raw = celery_rig, celery_rig.server.client()
    worker = rig.start_worker()

    until(lambda: any(raw.client_unblock(client["id"], error=True) for client in raw.client_list()), "a waiting client")

    worker.logged("Connection to broker lost")
    assert rig.result(rig.submit(jobs.echo, 1)) == 1
    assert "The broker refuses" not in worker.log


@pytest.mark.core
@pytest.mark.parametrize("queues", [["default"], ["other", "default"]], ids=len)
def test_an_idle_rq_worker_outlasts_a_failover(make_rig, queues):
    rig = make_rig("rq")
    raw, worker = rig.server.client(), rig.start_worker(*queues)

    until(lambda: any(raw.client_unblock(client["id"], error=True) for client in raw.client_list()), "a waiting client")

    until(lambda: not worker.running or "Waiting for Redis" in worker.log, "the worker to notice")
    assert worker.running
    assert rig.result(rig.submit(jobs.echo, 1)) == 1


@pytest.mark.parametrize("command", ["eval", "brpoplpush"])
def test_a_broker_that_refuses_the_commands_is_used_as_stock_celery_does(make_rig, command):
    rig = make_rig("celery")
    rig.server.client().execute_command("ACL", "SETUSER", "broker", "on", ">secret", "~*", "&*", "+@all", f"-{command}")
    worker = rig.start_worker(settings={"broker_url": rig.server.url.replace("//", "//broker:secret@")})

    worker.logged("The broker refuses the commands")

    assert rig.result(rig.submit(jobs.echo, 1)) == 1
    assert worker.log.count("The broker refuses the commands") == 1


def test_a_full_broker_keeps_its_messages_and_its_idle_worker_s_connection(celery_rig):
    rig, raw = celery_rig, celery_rig.server.client()
    job_id = rig.submit(jobs.count, "kept", task="plain")
    raw.rename(rig.queue, "aside")
    worker = rig.start_worker()

    def rests():
        return raw.info("commandstats").get("cmdstat_brpop", {}).get("calls", 0)

    # Celery says that it is ready before kombu's first poll, which begins with a write.
    until(lambda: "cmdstat_brpoplpush" in raw.info("commandstats"), "the worker to wait for a message")
    raw.config_set("maxmemory", 1)
    until(rests, "a rest with nothing to take")
    raw.rename("aside", rig.queue)
    seen = rests()
    until(lambda: rests() >= seen + 2, "rests with a message to take")

    assert raw.llen(rig.queue) == 1
    raw.config_set("maxmemory", 0)
    assert rig.result(job_id) == "kept"
    assert "Connection to broker lost" not in worker.log


@pytest.mark.core
def test_an_rq_job_outlives_a_worker_of_several_queues_that_redis_handed_it_to(make_rig):
    rig = make_rig("rq")
    (rig.folder / "hasty.py").write_text("from jobguard._queues.rq import stranded; stranded._LOOKS = 3")
    worker = rig.start_worker("default", "other")
    job_id, number = send_to_a_frozen_worker(rig, worker, lambda: rig.queue.count)

    worker.kill_all()
    rig.start_worker("-c", "hasty", "other", "default")

    assert rig.result(job_id) == number
    assert rig.lines("ran") == list(range(number + 1))


@pytest.mark.core
def test_rq_s_queues_are_served_in_order_and_leave_nothing_behind(make_rig):
    rig = make_rig("rq")
    queues = [rq.Queue(name, connection=rig.connection) for name in ("high", "default", "low")]

    def send(queue):
        rig.queue = queue
        return rig.submit(jobs.count, queue.name)

    for queue in reversed(queues):
        send(queue)
    rig.start_worker("high", "default", "low")
    rig.noted("on_end", 3)
    for queue in reversed(queues):  # and each reaches a worker that is idle
        rig.result(send(queue))

    assert rig.lines("ran") == ["high", "default", "low", "low", "default", "high"]
    assert not any(queue.intermediate_queue.get_job_ids() for queue in queues)


@pytest.mark.core
@pytest.mark.parametrize("flag", ["--burst", "--max-idle-time=1"])
def test_an_idle_rq_worker_of_several_queues_quits_when_it_is_told_to(make_rig, flag):
    assert make_rig("rq").start_worker(flag, "high", "low").wait() == 0


@pytest.mark.core
def test_an_rq_job_does_not_stay_in_the_intermediate_list_of_a_queue_with_its_own_prefix(make_rig):
    rig = make_rig("rq")
    (rig.folder / "own.py").write_text(OWN_QUEUE_CLASS)
    rig.queue = runpy.run_path(str(rig.folder / "own.py"))["Queue"](connection=rig.connection)
    rig.start_worker("--queue-class", "own.Queue", "other", "default")

    assert rig.result(rig.submit(jobs.echo, 1)) == 1

    assert rig.queue.intermediate_queue.get_job_ids() == []


def test_an_rq_worker_whose_queues_refuse_scripts_takes_jobs_as_stock_rq_does(make_rig):
    rig = make_rig("rq")
    rig.server.client().execute_command("ACL", "SETUSER", "queues", "on", ">secret", "~*", "&*", "+@all", "-eval")
    url = rig.server.url.replace("//", "//queues:secret@")

    worker = rig.start_worker("other", "default", url=url, JOBGUARD_REDIS_URL=rig.server.url)

    assert rig.result(rig.submit(jobs.echo, 1)) == 1
    assert "RQ's Redis refuses scripts" in worker.log


def start_without_polls(rig, *, celery_flags=(), **options):
    """A worker whose usual queue is not its first, and whose wait outlasts the test unless it is woken."""
    (rig.folder / "sleepy.py").write_text(NEVER_POLLS)
    if rig.kind == "rq":
        return rig.start_worker("-c", "sleepy", "other", "default", **options)
    return rig.start_worker("-Q", f"other,{rig.queue}", *celery_flags, TEST_PRELOAD="sleepy", **options)


def waiting_clients(raw):
    return [client for client in raw.client_list() if "b" in client["flags"]]


def tracking_clients(raw):
    return [client for client in raw.client_list() if "t" in client["flags"]]


def run_once_idle(rig, raw, label, **options):
    until(lambda: waiting_clients(raw), "the worker to wait")
    late = {"priority": 6, "task": "plain"} if rig.kind == "celery" else {}
    assert rig.result(rig.submit(jobs.echo, label, **{**late, **options})) == label


@pytest.mark.core
@pytest.mark.parametrize(("pool", "prefix"), [("prefork", ""), ("solo", "app:")])
def test_a_celery_task_with_a_priority_or_on_a_second_queue_waits_for_no_poll(make_rig, pool, prefix):
    rig = make_rig("celery", broker_transport_options={"global_keyprefix": prefix})
    start_without_polls(rig, pool=pool)

    for number, (queue, priority) in enumerate([(rig.queue, 9), ("other", 3), ("other", 0), (rig.queue, 0)]):
        until(lambda: waiting_clients(rig.server.client()), "the worker to wait")
        sent = rig.signature(jobs.echo, number, task="plain").apply_async(queue=queue, priority=priority)
        assert rig.result(sent.id) == number


@pytest.mark.core
def test_a_worker_is_woken_again_once_it_has_lost_either_of_the_waker_s_connections(full_rig):
    rig, raw = full_rig, full_rig.server.client()
    start_without_polls(rig)
    run_once_idle(rig, raw, "first")

    for field in ("id", "redir"):
        (tracking,) = until(lambda: tracking_clients(raw), "the lists to be tracked")
        raw.client_kill_filter(_id=tracking[field])
        run_once_idle(rig, raw, field)


@pytest.mark.core
def test_a_worker_is_woken_over_tls(full_rig, make_rig, tmp_path):
    with skip_if_unavailable(), RedisServer(tmp_path, tls=True, password="secret") as server:
        rig = make_rig(full_rig.kind, on=server)
        start_without_polls(rig)

        for number in range(2):
            run_once_idle(rig, server.client(), number)


@pytest.mark.core
def test_a_celery_worker_is_woken_behind_sentinel(make_rig, tmp_path):
    with skip_if_unavailable(), SentinelGroup(tmp_path) as group:
        url, options = f"sentinel://127.0.0.1:{group.sentinel_port}", {"master_name": group.master_name}
        rig = make_rig("celery", broker_url=url, broker_transport_options=options)
        start_without_polls(rig)

        run_once_idle(rig, group.master.client(), "woken")


@pytest.mark.parametrize(
    ("kind", "rule"), [("celery", "-client|unblock"), ("rq", "-client|info"), ("rq", "resetchannels &rq:* &jobguard:*")]
)
def test_a_worker_that_redis_will_not_wake_polls_and_says_so_once(make_rig, kind, rule):
    rig = make_rig(kind)
    raw = rig.server.client()
    raw.execute_command("ACL", "SETUSER", "default", *rule.split())
    worker = rig.start_worker(*(["other", "default"] if kind == "rq" else []))

    worker.logged("Redis won't tell this worker")

    run_once_idle(rig, raw, "polled")
    assert worker.log.count("Redis won't tell this worker") == 1
    assert not tracking_clients(raw)


def test_no_forked_process_has_the_waker_s_connections(make_rig):
    rig = make_rig("celery")
    raw = rig.server.client()
    worker = start_without_polls(rig, celery_flags=["--max-tasks-per-child=1"])
    for number in range(2):  # the second runs in a process that was forked beside the waker
        run_once_idle(rig, raw, number)
    (tracking,) = tracking_clients(raw)
    ours = {client["addr"] for client in raw.client_list() if client["id"] in (tracking["id"], tracking["redir"])}

    def holders():
        try:
            sockets = [(one.pid, held.laddr) for one in worker.family() for held in one.net_connections("tcp")]
        except psutil.NoSuchProcess:
            return None
        return [pid for pid, address in sockets if f"{address.ip}:{address.port}" in ours]

    until(lambda: len(worker.family()) > 1 and holders() == [worker.pid] * 2, "only the worker to hold them")


@pytest.fixture
def waker(server):
    waker = waking.Waker(server.client())
    yield waker
    waker.stop()


def calls_of(raw, command):
    return raw.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)


@pytest.mark.core
def test_a_wait_is_ended_though_it_reaches_redis_after_the_job_and_the_first_wake_up(server, waker, monkeypatch):
    monkeypatch.setattr(waking, "_UNBLOCK_PAUSES", [0.01] * 10_000)
    raw, waiting = server.client(), server.client(single_connection_client=True)
    raw.rpush("second", "job")

    waker.watch(waiting, ["second"])
    until(lambda: calls_of(raw, "client|unblock") >= 2, "a wake-up that came too early")

    waiting.connection.send_command("BLPOP", "first", 0)
    until(lambda: waiting.connection.can_read(0), "the wait to end")


def test_the_waker_of_an_idle_worker_sends_nothing_and_leaves_when_it_is_stopped(server, waker):
    raw, waiting = server.client(), server.client(single_connection_client=True)
    until(lambda: waker.watch(waiting, ["second"]) == waking.LONG_WAIT and calls_of(raw, "exists"), "it to be ready")

    hold_for(0.5, lambda: waker.watch(waiting, ["second"]) and calls_of(raw, "exists") == 1)

    waker.stop()
    until(lambda: not tracking_clients(raw), "its connections to close")


def test_a_worker_that_is_woken_in_vain_again_and_again_rests_until_it_gets_a_job(server, waker, monkeypatch):
    rests = []
    monkeypatch.setattr(waking, "_PACE", 1000)
    monkeypatch.setattr(waking, "time", SimpleNamespace(monotonic=time.monotonic, sleep=rests.append))
    raw, waiting = server.client(), server.client(single_connection_client=True)
    waker.watch(waiting, ["second"])
    until(lambda: calls_of(raw, "exists"), "the first look")

    def lose_a_job():
        looks = calls_of(raw, "exists")
        raw.pipeline().rpush("second", "job").lpop("second").execute()
        until(lambda: calls_of(raw, "exists") > looks, "the next look")

    until(lambda: lose_a_job() or rests, "a rest")
    rests.clear()
    waker.note_job()
    lose_a_job()

    assert not rests


def test_a_waker_leaves_alone_a_client_of_another_server_that_has_its_worker_s_id(server, tmp_path):
    with RedisServer(tmp_path) as other:
        raw = other.client()
        waiting, stranger = (one.client(single_connection_client=True) for one in (server, other))
        while (ahead := waiting.client_id() - stranger.client_id()) != 0:
            (stranger if ahead > 0 else waiting).connection.disconnect()
        raw.rpush("second", "job")
        stranger.connection.send_command("BLPOP", "first", 0)
        until(lambda: waiting_clients(raw), "the stranger to wait")
        waker = waking.Waker(raw)

        waker.watch(waiting, ["second"])

        until(lambda: calls_of(raw, "client|tracking") >= 2 or stranger.connection.can_read(0), "it to try again")
        waker.stop()
        assert not stranger.connection.can_read(0)
