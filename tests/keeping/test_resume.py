"""A job that has ended badly runs again, with its arguments and what it remembered."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import jobguard
from jobguard._store.store import PREFIX
from tests.apps import jobs, rq_jobs
from tests.keeping.driving import changes, endings, submit
from tests.placing.driving import start_workers, waiting
from tests.support.processes import clean_environment, script
from tests.support.waiting import until

pytestmark = pytest.mark.core

FAILED, SUCCEEDED = ("failed", "exception"), ("succeeded", None)


def failed_job(rig, **options):
    job_id = submit(rig, "fail_until_mended", "s3cret", **options)
    assert rig.wait(job_id).state == "failed"
    assert rig.settled(job_id) == "failed"
    return job_id


def test_it_goes_on_with_its_arguments_its_values_and_its_history(rig):
    rig.start_worker()
    job_id = failed_job(rig)
    rig.release("mended")

    resumed = rig.client.resume(job_id, max_runtime="1h")

    assert (resumed.state, endings(resumed), resumed.remembered) == ("queued", [FAILED], {"step": 1})
    assert resumed.message.startswith("Resumed by ")
    rig.noted("seen", 2)
    assert rig.status(job_id) not in rig.FINAL
    rig.release()
    assert rig.result(job_id) == ["s3cret", 2, "failed"]
    record = rig.wait(job_id)
    assert endings(record) == [FAILED, SUCCEEDED]
    assert "not mended yet" in record.attempts[0].evidence.stack
    assert changes(record) == [("resume", {"max_runtime": 3600})]
    assert [one["step"] for one in rig.lines("seen")] == [None, 1]
    assert "s3cret" not in json.dumps(record.to_dict())
    assert [one.state for one in rig.client.list_jobs()] == ["succeeded"]
    rig.noted("on_end", 2)
    assert sorted(one["state"] for one in rig.lines("on_end")) == ["failed", "succeeded"]
    assert not rig.server.client().keys(f"{PREFIX}resumable:*")


def test_its_retries_count_from_zero_and_it_can_be_resumed_again(full_rig):
    full_rig.start_worker()
    job_id = failed_job(full_rig, retry_on={"failed": 1})

    for attempts in (4, 6):
        full_rig.client.resume(job_id)
        assert endings(full_rig.wait(job_id)) == [FAILED] * attempts


def test_many_at_once_start_one_run(rig):
    rig.start_worker()
    job_id, gate = failed_job(rig), threading.Barrier(6)
    rig.release("mended")

    def resume(_):
        gate.wait()
        try:
            return rig.client.resume(job_id).state
        except jobguard.ConfigError:
            return "refused"

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(resume, range(6))) == ["queued", *["refused"] * 5]
    rig.release()
    rig.result(job_id)
    rig.result(rig.submit(jobs.count, "behind"))
    assert rig.lines("ran") == ["s3cret", "s3cret", "behind"]


def test_a_job_that_was_cancelled_as_it_ran(rig):
    rig.start_worker()
    job_id = submit(rig, "train", "long")
    rig.noted("seen")
    rig.client.cancel(job_id)
    rig.wait(job_id)
    rig.release("long")

    assert rig.client.resume(job_id).cancel is None

    assert endings(rig.wait(job_id)) == [("killed-by-user", "cancel"), SUCCEEDED]
    assert rig.result(job_id) == 1


@pytest.mark.parametrize("is_turned_away", [False, True])
def test_a_job_that_was_cancelled_before_it_started(rig, is_turned_away):
    job_id = rig.submit(jobs.count, "once")
    rig.client.cancel(job_id)
    if is_turned_away:
        rig.start_worker()
        rig.result(rig.submit(jobs.echo))

    rig.client.resume(job_id)
    if not is_turned_away:
        rig.client.cancel(job_id)
        assert rig.client.resume(job_id).state == rig.client.get(job_id).state == "queued"
        rig.start_worker()

    assert endings(rig.wait(job_id)) == [SUCCEEDED]
    assert rig.result(job_id) == "once"
    rig.result(rig.submit(jobs.echo))
    assert rig.lines("ran") == ["once"]


def test_a_job_whose_worker_was_lost_with_no_other_there_to_settle_it(rig):
    worker = rig.start_worker()
    job_id = submit(rig, "count_on", "hold")
    rig.reached(job_id, lambda record: record.remembered)
    worker.kill_all()
    rig.wait(job_id)

    rig.client.resume(job_id)
    rig.start_worker()

    assert rig.result(job_id) == 2
    assert endings(rig.wait(job_id)) == [("aborted", "worker-lost"), SUCCEEDED]


def test_its_needs_can_be_changed(full_rig):
    rig = full_rig
    start_workers(rig, 1, JOBGUARD_GPUS="0,1")
    job_id = submit(rig, "fail_until_mended", "secret", needs_gpus=8)
    waiting(rig, job_id, "8 GPUs")
    rig.client.cancel(job_id)

    for needs in (2, None, 1):
        rig.client.resume(job_id, needs_gpus=needs)
        assert len(rig.wait(job_id).attempts[-1].gpus) == (needs or 0)


def test_a_job_that_needed_nothing_can_be_given_a_gpu(full_rig):
    start_workers(full_rig, 1, JOBGUARD_GPUS="3")
    job_id = failed_job(full_rig)

    full_rig.client.resume(job_id, needs_gpus=1)

    assert [attempt.gpus for attempt in full_rig.wait(job_id).attempts] == [(), (3,)]


def test_what_cannot_be_resumed_gets_a_clear_error(full_rig):
    rig = full_rig
    rig.start_worker()
    done, failed, live = rig.submit(jobs.echo), failed_job(rig), rig.submit(jobs.hold)
    rig.reached(live, lambda record: record.state == "running")
    rig.client.cancel("never-sent")
    command = [script("jobguard"), "run", "-u", rig.server.url, "--id", "command", "--", "false"]
    subprocess.run(command, env=clean_environment(), capture_output=True, check=False)

    refusals = {live: "still running", done: "has succeeded", "never-sent": "from a cancel", "command": "no queue"}
    for job_id, words in refusals.items():
        with pytest.raises(jobguard.ConfigError, match=words):
            rig.client.resume(job_id)
    with pytest.raises(jobguard.JobNotFound):
        rig.client.resume("unknown")
    for options in ({"max_memory": "lots"}, {"max_memroy": "1GiB"}, {"on_end": "os.system"}):
        with pytest.raises(jobguard.ConfigError):
            rig.client.resume(failed, **options)
    assert rig.client.get(failed).state == "failed"


@pytest.mark.parametrize(("size", "within"), [(1 << 20 | 1 << 14, "1d"), (10, "0"), (10, "1s")])
def test_a_celery_message_is_kept_only_if_small_and_for_so_long(celery_rig, size, within):
    rig = celery_rig
    rig.start_worker(JOBGUARD_RESUME_WITHIN=within)
    job_id = submit(rig, "count_on", "fail", "x" * size)
    rig.wait(job_id)
    raw = rig.server.client()
    until(lambda: not raw.keys(f"{PREFIX}resumable:*") + raw.keys(f"{PREFIX}message:*"), "the message to go")

    with pytest.raises(jobguard.ConfigError, match=r"message is gone.*JOBGUARD_RESUME_WITHIN"):
        rig.client.resume(job_id)
    assert rig.client.get(job_id).state == "failed"


def test_a_celery_task_that_was_revoked_or_had_expired(celery_rig):
    rig = celery_rig
    rig.start_worker()
    revoked = submit(rig, "train", "long")
    rig.noted("seen")
    expired = rig.signature(jobs.count, "late").apply_async(expires=0.1).id
    assert rig.wait(expired).reason == "expired"
    rig.app.control.revoke(revoked, terminate=True)
    assert rig.wait(revoked).reason == "revoke"
    rig.release("long")

    for job_id in (revoked, expired):
        rig.client.resume(job_id)
        assert rig.wait(job_id).state == "succeeded"
        assert rig.settled(job_id) == "ok"


def test_the_rest_of_a_celery_chain_follows(celery_rig):
    rig = celery_rig
    rig.start_worker()
    first = rig.signature(jobs.call, "tests.keeping.acts:count_on", "fail").set(task_id="first")
    last = (first | rig.signature(jobs.count, "next")).apply_async()
    rig.wait("first")

    rig.client.resume("first")

    assert rig.wait(last.id).state == "succeeded"
    assert rig.result("first") == 2


def test_the_result_of_a_celery_chain_is_pending_while_its_resumed_step_runs(celery_rig):
    rig = celery_rig
    rig.start_worker()
    first = rig.signature(jobs.call, "tests.keeping.acts:count_on", "fail", "hold").set(task_id="first")
    last = (first | rig.signature(jobs.count, "next")).apply_async()
    assert rig.settled(last.id) == "failed"
    rig.noted("on_end")

    rig.client.resume("first")

    rig.reached("first", lambda record: record.state == "running")
    assert rig.status(last.id) == "PENDING"
    rig.release()
    assert rig.result(last.id) == "next"


def test_rqs_registries_and_dependents_follow(rq_rig):
    rig = rq_rig
    rig.start_worker()
    job_id = submit(rig, "count_on", "fail")
    dependent, dropped = (rig.queue.enqueue(rq_jobs.guarded, "echo", 1, depends_on=job_id) for _ in range(2))
    assert rig.settled(job_id) == "failed"
    dropped.cancel()
    with pytest.raises(jobguard.ConfigError, match="depends on jobs"):
        rig.client.resume(dropped.id)

    rig.client.resume(job_id)

    assert rig.result(dependent.id) == 1
    rig.client.resume(dropped.id)
    assert rig.result(dropped.id) == 1
    assert rig.queue.failed_job_registry.count == rig.queue.canceled_job_registry.count == 0


def test_an_rq_job_that_was_deleted_gets_a_clear_error(make_rig):
    rig = make_rig("rq")
    rig.start_worker()
    job_id = failed_job(rig)
    rig.job(job_id).delete()

    with pytest.raises(jobguard.ConfigError, match="message is gone"):
        rig.client.resume(job_id)
