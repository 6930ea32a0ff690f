"""RabbitMQ's acknowledgement timeout never strikes. Each test has a stock control that it does strike."""

import itertools
import sys
import time

import celery
import kombu
import pytest

from devtools.servers import Proxy, RabbitServer, skip_if_unavailable
from jobguard._store.store import PREFIX
from tests.apps import jobs
from tests.support.broker_timeouts import TIMEOUT, outlast_rabbitmq
from tests.support.waiting import hold_for, until

current = pytest.mark.xdist_group("rabbitmq-4")
old = pytest.mark.xdist_group("rabbitmq-3.10")


def serving(tmp_path_factory, version):
    folder = tmp_path_factory.mktemp("rabbit")
    with skip_if_unavailable(), RabbitServer(folder, consumer_timeout=TIMEOUT, version=version) as server:
        assert server.version.startswith(version)
        yield server


@pytest.fixture(scope="module")
def rabbit(tmp_path_factory):
    yield from serving(tmp_path_factory, "4")


@pytest.fixture(scope="module")
def old_rabbit(tmp_path_factory):
    yield from serving(tmp_path_factory, "3.10")


# Every pair of settings is met here. The drills run every combination.
@current
@pytest.mark.parametrize(
    ("pool", "queue_type", "acks_late"),
    [("prefork", "quorum", False), ("solo", "quorum", True), ("threads", "classic", True)],
)
def test_a_job_and_those_behind_it_outlast_the_timeout(make_rig, rabbit, pool, queue_type, acks_late):
    outlast_rabbitmq(make_rig, rabbit, pool, queue_type, acks_late)


@old
@pytest.mark.parametrize(
    ("pool", "queue_type", "acks_late"),
    [
        pytest.param("prefork", "classic", True, marks=pytest.mark.core),
        ("solo", "classic", False),
        ("threads", "quorum", False),
    ],
)
def test_they_outlast_it_on_rabbitmq_3_10(make_rig, old_rabbit, pool, queue_type, acks_late):
    outlast_rabbitmq(make_rig, old_rabbit, pool, queue_type, acks_late)


@current
def test_long_countdowns_outlast_the_timeout(make_rig, rabbit):
    rigs = [make_rig("celery", broker_url=rabbit.url, queue_type=kind) for kind in ("classic", "quorum")]
    control = make_rig("celery", broker_url=rabbit.url, only_plain_tasks=True)
    workers = [one.start_worker(wait=False) for one in (*rigs, control)]
    for worker in workers:
        worker.logged(" ready.")
    control.submit(jobs.echo, task="plain", delay=4 * TIMEOUT)
    due = time.time() + 4 * TIMEOUT
    sent = [
        [rig.submit(jobs.count, task, task=task, delay=4 * TIMEOUT) for task in ("guarded", "plain")] for rig in rigs
    ]

    hold_for(3 * TIMEOUT, lambda: not any(rig.lines("ran") for rig in rigs) or time.time() >= due)

    for rig, worker, job_ids in zip(rigs, workers, sent, strict=False):
        assert [rig.result(job_id) for job_id in job_ids] == ["guarded", "plain"]
        assert sorted(rig.lines("ran")) == ["guarded", "plain"]
        assert "PRECONDITION_FAILED" not in worker.log
    workers[-1].logged("PRECONDITION_FAILED")


@current
def test_a_quorum_queue_loses_nothing_that_is_given_back_past_its_delivery_limit(make_rig, rabbit):
    rig = make_rig("celery", broker_url=rabbit.url, queue_type="quorum")
    rig.start_worker(pool="solo", settings={"worker_prefetch_multiplier": 30})  # gives back before each job

    job_ids = [rig.submit(jobs.count, number) for number in range(30)]

    assert [rig.result(job_id) for job_id in job_ids] == list(range(30))
    assert sorted(rig.lines("ran")) == list(range(30))


def keeps_the_order(rig, pool, tasks):
    """Each guarded job lasts until its worker has stopped consuming, to leave what it holds to others."""
    for number, task in enumerate(tasks):
        rig.submit(jobs.count if task == "plain" else jobs.count_and_hold, number, task=task)
    rig.start_worker(pool=pool)
    for number, task in enumerate(tasks):
        assert rig.noted("ran", number + 1) == number
        if task == "guarded":
            until(lambda: consumers(rig) == 0, "the worker to pause")
            rig.release(f"go-{number}")


def consumers(rig):
    with rig.app.connection_for_read() as connection:
        return connection.default_channel.queue_declare(rig.queue, passive=True).consumer_count


@current
@pytest.mark.parametrize(("pool", "queue_type"), [("prefork", "quorum"), ("solo", "quorum"), ("prefork", "classic")])
def test_one_worker_starts_jobs_and_plain_tasks_in_order(make_rig, rabbit, pool, queue_type):
    tasks = ["guarded"] * 3 + ["plain", "guarded", "plain", "plain", "guarded", "plain", "guarded"]
    keeps_the_order(make_rig("celery", broker_url=rabbit.url, queue_type=queue_type), pool, tasks)


@current
@pytest.mark.parametrize("pool", ["solo", "threads"])
def test_a_chain_of_jobs_that_need_a_gpu_waits_for_it_outside_the_broker(make_rig, rabbit, pool):
    rig = make_rig("celery", broker_url=rabbit.url, queue_type="quorum")
    rig.start_worker(pool=pool, concurrency=2, JOBGUARD_GPUS="0")
    steps = [rig.signature(jobs.count, number, needs_gpus=1) for number in range(4)]

    ends = [(steps[0] | steps[1]).delay(), (steps[2] | steps[3]).delay()]

    assert [rig.result(end.id) for end in ends] == [1, 3]
    attempts = sorted(
        (rig.wait(job_id).attempts[0] for end in ends for job_id in (end.parent.id, end.id)),
        key=lambda one: one.started_at,
    )
    assert all(one.ended_at <= after.started_at for one, after in itertools.pairwise(attempts))


@old
def test_one_worker_starts_jobs_in_order_where_a_returned_message_goes_to_the_back(make_rig, old_rabbit):
    keeps_the_order(make_rig("celery", broker_url=old_rabbit.url, queue_type="quorum"), "prefork", ["guarded"] * 8)


@current
@pytest.mark.parametrize(("pool", "queue_type"), [("solo", "classic"), ("prefork", "quorum")])
def test_a_job_behind_a_long_plain_task_goes_to_an_idle_worker(make_rig, rabbit, pool, queue_type):
    rig = make_rig("celery", broker_url=rabbit.url, queue_type=queue_type)
    long_task, behind = rig.submit(jobs.hold, task="plain"), rig.submit(jobs.count, "behind")
    rig.start_worker(pool=pool, wait=False)
    rig.noted("started")

    rig.start_worker(wait=False)

    assert rig.result(behind) == "behind"
    assert rig.status(long_task) == "PENDING"


@current
def test_a_countdown_outlives_a_redis_that_loses_its_data(make_rig, rabbit):
    rig = make_rig("celery", broker_url=rabbit.url)
    worker, raw = rig.start_worker(), rig.server.client()
    job_id = rig.submit(jobs.count, "later", delay=8)
    until(lambda: raw.keys("jobguard:v1:lane:*"), "the job to be parked")

    raw.flushall()

    assert rig.result(job_id) == "later"
    assert rig.lines("ran") == ["later"]
    assert "Redis has lost 1 of the jobs" in worker.log


@old
def test_a_full_worker_leaves_waiting_jobs_to_an_idle_one(make_rig, old_rabbit):
    rig = make_rig("celery", broker_url=old_rabbit.url)
    rig.start_worker()
    first = rig.submit(jobs.hold)
    waiting = [rig.submit(jobs.count, task, task=task) for task in ("guarded", "plain")]
    rig.noted("started")

    rig.start_worker()

    assert [rig.result(job_id) for job_id in waiting] == ["guarded", "plain"]
    assert rig.client.get(first).state == "running"


@old
def test_processing_for_ever_no_more(make_rig, old_rabbit):
    """A cancel frees the slot for the next job, and when the container dies the application is told."""
    rig = make_rig("celery", broker_url=old_rabbit.url)
    worker = rig.start_worker()
    first, second = rig.submit(jobs.cooperate), rig.submit(jobs.hold)
    rig.noted("started")

    rig.client.cancel(first)
    rig.noted("started", 2)
    rig.reached(first, lambda record: record.hook and record.hook.status == "done")  # or it would run again
    worker.kill_all()
    rig.start_worker()

    assert rig.noted("on_end", 2)["state"] == "aborted"
    assert [rig.settled(first), rig.settled(second)] == ["stopped", "failed"]
    assert len(rig.lines("started")) == 2


@old
def test_a_broker_restart_neither_stops_nor_repeats_a_job(make_rig, old_rabbit):
    settings = {"task_acks_late": True, "worker_cancel_long_running_tasks_on_connection_loss": True}
    rig = make_rig("celery", broker_url=old_rabbit.url, **settings)
    worker = rig.start_worker()
    long_job, behind = rig.submit(jobs.hold_and_count, "long"), rig.submit(jobs.count, "behind")
    rig.noted("started")

    old_rabbit.stop()
    old_rabbit.start()
    until(lambda: worker.log.count("Connected to amqp") > 1, "the worker to reconnect")
    rig.release()

    assert [rig.result(long_job), rig.result(behind)] == ["released", "behind"]
    assert rig.lines("ran") == ["long", "behind"]


@old
def test_while_redis_is_away_publishing_works_and_no_job_starts(make_rig, old_rabbit, server):
    rig = make_rig("celery", broker_url=old_rabbit.url, result_backend=None, jobguard_redis_url=server.url)
    worker = rig.start_worker()
    server.stop()

    job_id = rig.submit(jobs.count, "guarded")
    rig.submit(jobs.count, "plain", task="plain")
    rig.noted("ran")
    hold_for(1.5 * TIMEOUT, lambda: rig.lines("ran") == ["plain"])
    server.start()

    assert rig.wait(job_id).state == "succeeded"
    assert rig.lines("ran") == ["plain", "guarded"]
    assert "PRECONDITION_FAILED" not in worker.log


@current
def test_a_second_copy_of_a_message_is_not_a_second_run(make_rig, rabbit):
    rig = make_rig("celery", broker_url=rabbit.url)
    job_id = rig.submit(jobs.count, "once")
    with kombu.Connection(rabbit.url, transport_options={"confirm_publish": True}) as connection:
        queue = kombu.Queue(rig.queue, no_declare=True)(connection.default_channel)
        message = until(queue.get)
        for _ in range(2):
            copy = {"headers": message.headers, "content_type": message.content_type, "content_encoding": "utf-8"}
            connection.Producer().publish(message.body, routing_key=rig.queue, **copy)
        message.ack()

    worker = rig.start_worker()

    assert rig.result(job_id) == "once"
    worker.logged("so this copy is dropped")
    assert rig.lines("ran") == ["once"]


@current
@pytest.mark.skipif(celery.VERSION < (5, 5), reason="needs Celery 5.5")
def test_a_countdown_that_the_broker_keeps_leaves_the_queue_its_name(make_rig, rabbit):
    rig = make_rig("celery", broker_url=rabbit.url, topic_key="jobs.gpu")
    rig.start_worker(pool="solo")

    waiting = rig.submit(jobs.echo, delay=3600)
    retried = rig.submit(jobs.exit_silently, delay=1, retry_on={"crashed": 1})

    assert len(rig.wait(retried).attempts) == 2
    assert {record.id for record in rig.client.list_jobs(queue=rig.queue)} == {waiting, retried}


@current
def test_the_broker_keeps_a_list_of_its_names(make_rig, rabbit, server):
    with Proxy(rabbit.port) as proxy:
        rig = make_rig("celery", broker_url=rabbit.url)
        job_id = rig.submit(jobs.echo)
        first = rig.start_watcher()
        rig.configure(broker_url=rabbit.url.replace(str(rabbit.port), str(proxy.port)))
        rig.start_watcher()
        until(lambda: server.client().exists(f"{PREFIX}aliases"), "the two to find each other's name")
        first.kill_all()

        rig.client.cancel(job_id)

        assert rig.noted("on_end")["id"] == job_id


def send_without_jobguard(rig, rabbit, *args):
    send = (
        f"celery.Celery(broker={rabbit.url!r}).send_task('guarded', {args!r}, task_id='nightly', queue={rig.queue!r})"
    )
    assert rig.run([sys.executable, "-c", f"import celery; {send}"]).wait() == 0


@current
def test_a_paused_worker_drops_its_copy_of_a_message_that_a_sender_without_jobguard_sent(make_rig, rabbit):
    rig = make_rig("celery", broker_url=rabbit.url, broker_heartbeat=3)
    paused = rig.start_worker()
    rig.result(rig.submit(jobs.echo, task="plain"))
    paused.freeze()
    frozen_at = time.monotonic()
    send_without_jobguard(rig, rabbit, "count", "sent")
    rig.start_worker()
    first = rig.client.get(rig.noted("on_end")["id"])
    hold_for(frozen_at + 6.5 - time.monotonic(), lambda: rig.lines("ran") == ["sent"])  # for two heartbeats in all

    paused.thaw()

    until(lambda: paused.log.count("Connected to amqp") > 1 or "PRECONDITION_FAILED" in paused.log, "its last read")
    assert rig.client.get(first.id).created_at == first.created_at
    assert rig.lines("ran") == ["sent"]


@current
def test_a_long_job_on_the_solo_pool_is_no_such_pause(make_rig, rabbit):
    rig = make_rig("celery", broker_url=rabbit.url, broker_heartbeat=3)
    rig.start_worker(pool="solo")
    send_without_jobguard(rig, rabbit, "hold_and_count", "sent")
    rig.noted("started")
    hold_for(6.1, lambda: rig.lines("ran") == ["sent"])
    rig.release()
    rig.noted("on_end")

    send_without_jobguard(rig, rabbit, "hold_and_count", "sent")

    rig.noted("ran", 2)
