"""One job's write fails as if in an outage, while its server works. The slot must go on to the next job."""

import sqlite3

import pytest
import redis

from jobguard._store.outages import is_outage
from tests.apps import jobs

IMPATIENT = """
from jobguard._store import suspicion
suspicion._LONGEST = 1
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


def test_a_row_that_the_result_database_refuses_holds_up_no_other_job(make_rig, tmp_path):
    path = tmp_path / "results.db"
    rig = make_rig("celery", result_backend=f"db+sqlite:///{path}", result_backend_always_retry=False)
    assert rig.status("refused") == "PENDING"  # which has made the table
    sqlite3.connect(path).executescript(
        "CREATE TRIGGER t BEFORE INSERT ON celery_taskmeta WHEN new.task_id = 'refused' "
        "BEGIN SELECT RAISE(ABORT, 'value too long'); END"
    )
    start_impatient_worker(rig)

    rig.submit(jobs.echo, 7, job_id="refused")

    assert rig.result(rig.submit(jobs.echo, "next")) == "next"
    assert "value too long" in " ".join(rig.client.get("refused").warnings)

    sqlite3.connect(path).executescript("DROP TRIGGER t")
    assert rig.result("refused") == 7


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
