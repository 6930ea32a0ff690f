"""One job's write fails as if in an outage, while its server works. The slot must go on to the next job."""

import sqlite3

import pytest
import redis
from rq import Callback

from jobguard._store.outages import is_outage
from tests.apps import jobs
from tests.support.waiting import hold_for

IMPATIENT = """
from jobguard._store import suspicion
from celery import signals
from tests.apps.jobs import note
suspicion._LONGEST = 1
signals.task_success.connect(lambda sender, **_: note("success", sender.request.id), weak=False)
def called(job, *_):
    note("callback", job.id)
"""
COUNTS_IN_ITS_OWN_REDIS = """
import redis
from jobguard.rq import GuardedWorker
from tests.apps.jobs import note
class Worker(GuardedWorker):
    def handle_job_success(self, job, *args, **kwargs):
        super().handle_job_success(job, *args, **kwargs)
        note("counting", job.id)
        if job.id == "first":
            redis.Redis.from_url("unix://gone.sock").incr("jobs")
"""


def start_impatient_worker(rig):
    (rig.folder / "impatient.py").write_text(IMPATIENT)
    return rig.start_worker_importing("impatient")


def leave_room_for(rig, mebibytes):
    raw = rig.server.client()
    raw.config_set("maxmemory", raw.info("memory")["used_memory"] + (mebibytes << 20))


@pytest.mark.core
def test_a_result_that_redis_never_has_room_for_is_given_up_with_a_warning(full_rig):
    rig = full_rig
    worker = start_impatient_worker(rig)
    leave_room_for(rig, 4)

    large, following = rig.submit(jobs.return_large, 8), rig.submit(jobs.echo, "next")

    assert (rig.result(following), rig.settled(large)) == ("next", "failed")
    assert "its result is lost" in " ".join(rig.wait(large).warnings)
    assert "maxmemory" in rig.failure(large)
    assert len(worker.log) < 1 << 20


def test_until_then_it_waits_for_room(full_rig):
    rig = full_rig
    worker = rig.start_worker()
    leave_room_for(rig, 4)
    large = rig.submit(jobs.return_large, 8)
    worker.logged("Waiting for Redis")

    rig.server.client().config_set("maxmemory", 0)

    assert len(rig.result(large)) == 8 << 20
    assert not rig.wait(large).warnings


def rig_whose_database_refuses(make_rig, path, rows):
    rig = make_rig("celery", result_backend=f"db+sqlite:///{path}", result_backend_always_retry=False)
    assert rig.status("refused") == "PENDING"  # which has made the table
    sqlite3.connect(path).executescript(
        f"CREATE TRIGGER t BEFORE INSERT ON celery_taskmeta WHEN new.task_id LIKE '{rows}' "
        "BEGIN SELECT RAISE(ABORT, 'value too long'); END"
    )
    return rig


@pytest.mark.parametrize("start_method", ["auto", "spawn"])
def test_a_row_that_the_result_database_refuses_holds_up_no_other_job(make_rig, tmp_path, start_method):
    rig = rig_whose_database_refuses(make_rig, path := tmp_path / "results.db", "refused")
    start_impatient_worker(rig)

    sent = rig.signature(jobs.echo, 7, start_method=start_method)
    sent.apply_async(task_id="refused", link=rig.app.signature("callback"))

    assert rig.result(rig.submit(jobs.echo, "next")) == "next"
    assert "value too long" in " ".join(rig.client.get("refused").warnings)

    sqlite3.connect(path).executescript("DROP TRIGGER t")
    assert rig.result("refused") == 7
    rig.noted("on_end", 2)
    rig.result(rig.submit(jobs.echo))
    assert (rig.lines("callback"), rig.lines("success").count("refused")) == (["7"], 1)


def test_a_database_that_refuses_every_row_is_waited_for(make_rig, tmp_path):
    rig = rig_whose_database_refuses(make_rig, path := tmp_path / "results.db", "%")
    worker = start_impatient_worker(rig)
    large = rig.submit(jobs.return_large, 5)
    worker.logged("Waiting for Redis")

    hold_for(4, lambda: not rig.client.get(large).warnings)

    sqlite3.connect(path).executescript("DROP TRIGGER t")
    assert len(rig.result(large)) == 5 << 20


def test_a_job_whose_result_is_given_up_has_only_the_callback_that_has_run(rq_rig):
    rig = rq_rig
    start_impatient_worker(rig)
    leave_room_for(rig, 4)
    callbacks = {name: Callback("impatient.called") for name in ("on_success", "on_failure")}

    large = rig.submit(jobs.return_large, 8, enqueue=callbacks)

    assert (rig.settled(large), rig.lines("callback")) == ("failed", [large])


@pytest.mark.core
def test_an_rq_worker_whose_own_redis_has_gone_fails_the_job_once_as_a_stock_one_does(make_rig):
    rig = make_rig("rq")
    (rig.folder / "counting.py").write_text(COUNTS_IN_ITS_OWN_REDIS)
    rig.start_worker(worker_class="counting.Worker")

    rig.submit(jobs.echo, job_id="first")

    assert rig.result(rig.submit(jobs.echo, "next")) == "next"
    assert (rig.lines("counting").count("first"), rig.status("first")) == (1, "failed")
    assert "gone.sock" in rig.failure("first")
    assert "RQ failed it" in " ".join(rig.wait("first").warnings)


@pytest.mark.core
def test_a_word_in_a_jobs_id_makes_no_outage_of_an_error(server):
    raw = server.client()
    raw.set("retry-OOM-7", "text")

    with pytest.raises(redis.ResponseError, match="WRONGTYPE") as raised:
        raw.pipeline().rpush("retry-OOM-7", "item").execute()

    assert not is_outage(raised.value)
