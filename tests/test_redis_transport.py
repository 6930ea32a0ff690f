"""The Redis transport's visibility timeout never runs a job twice, and other transports are supervised too."""

import sys
from types import SimpleNamespace

import pytest

from jobguard._queues.celery.broker import Broker
from tests.apps import jobs
from tests.support.rigs import restore_overdue
from tests.support.waiting import hold_for, until

VISIBILITY = 2
COUNTS_TIMERS = """
from celery import signals
from jobguard._queues.celery.bootstep import GuardStep
from tests.apps.jobs import note

@signals.worker_ready.connect
def count_each_second(sender, **_):
    def count():
        owners = [getattr(entry.fun, "__self__", None) for _, _, entry in sender.timer.queue]
        note("timers", sum(isinstance(owner, GuardStep) for owner in owners))

    sender.timer.call_repeatedly(1, count)
"""


@pytest.mark.parametrize(
    ("pool", "acks_late"),
    [pytest.param("prefork", True, marks=pytest.mark.core), ("solo", True), ("threads", False)],
)
def test_a_job_and_those_behind_it_outlast_the_visibility_timeout(make_rig, pool, acks_late):
    settings = {"broker_transport_options": {"visibility_timeout": VISIBILITY}, "task_acks_late": acks_late}
    rig, control = make_rig("celery", **settings), make_rig("celery", only_plain_tasks=True, **settings)
    control.start_worker(pool=pool, wait=False)
    rig.start_worker(pool=pool)
    for label, job in (("long", jobs.hold_and_count), ("behind", jobs.count)):
        control.submit(job, label, task="plain")
    long_job = rig.submit(jobs.hold_and_count, "long")
    waiting = [rig.submit(jobs.count, task, task=task) for task in ("plain", "guarded")]
    waiting += [rig.submit(jobs.count, f"later {task}", task=task, delay=7) for task in ("plain", "guarded")]
    rig.noted("started")
    control.noted("started")

    hold_for(4 * VISIBILITY, lambda: restore_overdue(rig))
    rig.release()
    control.release()

    labels = [rig.result(job_id) for job_id in waiting]
    assert rig.result(long_job) == "released"
    assert rig.result(rig.submit(jobs.count, "last")) == "last"
    assert sorted(rig.lines("ran")) == sorted(["long", "last", *labels])
    until(lambda: len(control.lines("ran")) > 2, "the control's duplicate")


def test_a_countdown_outlasts_the_visibility_timeout_on_an_idle_worker(make_rig):
    settings = {"broker_transport_options": {"visibility_timeout": 2 * VISIBILITY}}  # it is renewed only each second
    rig, control = make_rig("celery", **settings), make_rig("celery", only_plain_tasks=True, **settings)
    stock = control.start_worker(wait=False)
    rig.start_worker()
    stock.logged(" ready.")
    control.submit(jobs.count, "plain", task="plain", delay=4 * VISIBILITY)
    job_ids = [rig.submit(jobs.count, task, task=task, delay=4 * VISIBILITY) for task in ("guarded", "plain")]

    until(lambda: restore_overdue(rig) and len(rig.lines("ran")) >= 2, "both to run")

    assert [rig.result(job_id) for job_id in job_ids] == ["guarded", "plain"]
    assert rig.result(rig.submit(jobs.count, "last")) == "last"
    assert sorted(rig.lines("ran")) == ["guarded", "last", "plain"]
    control.noted("ran", 2)


def test_a_plain_countdown_is_not_delivered_again_and_again(celery_rig):
    """Each delivery is a write of the whole message, and puts it behind what has come since."""
    rig, raw = celery_rig, celery_rig.server.client()
    rig.start_worker()
    rig.submit(jobs.echo, task="plain", delay=3600)
    (tag,) = until(lambda: raw.hkeys("unacked"))
    seen = set()

    until(lambda: seen.add(raw.zscore("unacked_index", tag)) or len(seen - {None}) > 2, "two renewals")

    assert b'"redelivered"' not in raw.hget("unacked", tag)


@pytest.mark.core
def test_a_full_worker_leaves_waiting_jobs_to_an_idle_one_and_keeps_their_order(celery_rig):
    rig = celery_rig
    first = rig.submit(jobs.hold)
    waiting = [rig.submit(jobs.count, number, task=("guarded", "plain")[number % 2]) for number in range(8)]
    rig.start_worker()
    rig.noted("started")
    until(lambda: rig.server.client().llen(rig.queue) == 8, "the prefetched messages to be given back")

    rig.start_worker()

    assert [rig.result(job_id) for job_id in waiting] == list(range(8))
    assert rig.lines("ran") == list(range(8))
    assert rig.client.get(first).state == "running"


@pytest.mark.core
def test_a_message_that_one_worker_gives_back_and_the_next_takes_at_once_is_not_lost(celery_rig):
    rig = celery_rig
    rig.submit(jobs.echo)
    with rig.app.connection_for_read() as first, rig.app.connection_for_read() as second:
        message, qos = first.default_channel.basic_get(rig.queue), first.default_channel.qos
        taken, restore = [], qos.restore_by_tag

        def restore_and_take(tag):
            restore(tag)
            taken.append(second.default_channel.basic_get(rig.queue))

        qos.restore_by_tag = restore_and_take
        Broker(SimpleNamespace(task_consumer=None, connection=first)).give_back(message, to_front=True)
        taken[0].requeue()

        assert rig.server.client().llen(rig.queue) == 1


def test_a_worker_with_a_free_slot_runs_plain_tasks_beside_a_guarded_job(celery_rig):
    rig = celery_rig
    rig.start_worker(concurrency=2)
    rig.submit(jobs.hold)
    rig.noted("started")

    job_ids = [rig.submit(jobs.count, number, task="plain") for number in range(20)]

    assert [rig.result(job_id) for job_id in job_ids] == list(range(20))


def test_a_job_sent_by_name_from_an_app_without_jobguard_is_supervised_each_time(make_rig):
    rig = make_rig("celery")
    rig.start_worker()
    send = "from celery import Celery; Celery(broker=sys.argv[1]).send_task('guarded', ['count', 'sent'], "
    send += "task_id='by-name', queue=sys.argv[2], headers={'jobguard': {'max_memory': sys.argv[3]}})"

    def sent(limit):
        assert rig.run([sys.executable, "-c", f"import sys; {send}", rig.server.url, rig.queue, limit]).wait() == 0

    for number in (1, 2):
        sent("1GiB")
        rig.noted("on_end", number)
    sent("1,5GB")

    assert rig.noted("on_end", 3)["reason"] == "bad-options"
    assert "max_memory='1,5GB' is not valid" in rig.client.get("by-name").message
    assert rig.lines("ran") == ["sent", "sent"]


def test_jobs_are_supervised_on_a_transport_that_jobguard_knows_nothing_of(make_rig, tmp_path):
    folders = {name: str(tmp_path / "broker") for name in ("data_folder_in", "data_folder_out")}
    (tmp_path / "broker").mkdir()
    options = {**folders, "control_folder": str(tmp_path / "control"), "polling_interval": 0.1}
    rig = make_rig("celery", broker_url="filesystem://", broker_transport_options=options)
    # Before any worker is up, since this transport lets one take a file that is still being written.
    crashed, fine = rig.submit(jobs.segfault), rig.submit(jobs.echo, 1)

    rig.start_worker()

    assert rig.wait(crashed).state == "crashed"
    assert rig.result(fine) == 1


def test_a_held_countdown_does_not_fill_the_worker_s_timer(celery_rig):
    rig, raw = celery_rig, celery_rig.server.client()
    (rig.folder / "timers.py").write_text(COUNTS_TIMERS)
    rig.start_worker(TEST_PRELOAD="timers")
    rig.submit(jobs.echo, task="plain", delay=3600)
    until(lambda: raw.hkeys("unacked"))

    rig.noted("timers", len(rig.lines("timers")) + 3)

    assert max(rig.lines("timers")) <= 1
