"""Release 1, installed from git, leaves a job in every state. This version reads, settles and resumes them all."""

import json
import shutil
import subprocess
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import pytest

import jobguard
from drills import left_by_release_1
from drills.environments import RELEASE_1, Environment, export_release_1
from jobguard._store.store import PREFIX, store_for
from tests.apps import jobs
from tests.support.processes import ROOT, clean_environment
from tests.support.stored import assert_holds

# Each job's state as release 1 leaves it, and once it is settled its state, its reason and its attempts' states.
JOBS = {
    "succeeded": ("succeeded", "succeeded", None, ["succeeded"]),
    "failed": ("failed", "failed", "exception", ["failed"]),
    "crashed": ("crashed", "crashed", "segfault", ["crashed"]),
    "oom": ("oom", "oom", "limit", ["oom"]),
    "timeout": ("timeout", "timeout", "runtime", ["timeout"]),
    "killed-by-user": ("killed-by-user", "killed-by-user", "cancel", ["killed-by-user"]),
    "aborted": ("aborted", "aborted", "signal", ["aborted"]),
    "queued": ("queued", "succeeded", None, ["succeeded"]),
    "cancelled-in-queue": ("killed-by-user", "killed-by-user", "cancel", []),
    "retry-pending": ("queued", "succeeded", None, ["crashed", "succeeded"]),
    "running": ("running", "aborted", "worker-lost", ["aborted"]),
    "running-with-retry": ("running", "succeeded", None, ["aborted", "succeeded"]),
    "stopping": ("stopping", "killed-by-user", "cancel", ["killed-by-user"]),
    "found-lost": ("aborted", "aborted", "worker-lost", ["aborted"]),
    "result_before-store": ("succeeded", "succeeded", None, ["succeeded"]),
    "failure_before-fail": ("failed", "failed", "exception", ["failed"]),
}
UNSETTLED = ("found-lost", "result_before-store", "failure_before-fail")
# Release 1 drops a Celery message once it has written the ending.
MESSAGE_GONE = {"celery": {"failed", "crashed", "oom", "timeout", "killed-by-user", "aborted"}, "rq": set()}
VERDICTS = {"succeeded": "ok", "killed-by-user": "stopped"}


@pytest.fixture(scope="module")
def release_1(tmp_path_factory):
    """Its folder has that release's `tests`, but jobguard comes from the installation."""
    folder = tmp_path_factory.mktemp("release-1")
    export_release_1(folder, "tests")
    (folder / "drills").mkdir()
    shutil.copy(left_by_release_1.__file__, folder / "drills")
    queues = [f"{name}=={version(name)}" for name in ("celery", "rq")]
    return Environment(folder, f"jobguard[celery,rq] @ git+{ROOT.as_uri()}@{RELEASE_1}", *queues)


def leave_jobs(release_1, rig, settings):
    """The records as release 1 read them last."""
    words = "-m", left_by_release_1.__name__, rig.kind, rig.server.url, json.dumps(settings)
    environment = clean_environment(PYTHONPATH=release_1.folder)
    subprocess.run(release_1.command("python", *words), cwd=rig.folder, env=environment, check=True)
    for log in rig.folder.glob("program-*.log"):  # or this version's worker would seem ready at once
        log.unlink()
    left = json.loads((rig.folder / "left.json").read_text())
    assert Path(left["by"]).is_relative_to(release_1.venv)
    return left["records"]


def check_reading(rig, records):
    assert {job_id: record["state"] for job_id, record in records.items()} == {k: v[0] for k, v in JOBS.items()}
    assert {record["state"] for record in records.values()} == set(jobguard.State)
    assert [job_id for job_id in UNSETTLED if rig.status(job_id) in rig.FINAL] == []
    for job_id, expected in records.items():
        stored = store_for(rig.server.url).read(job_id, review=False)
        found = stored.record if stored else rig.client.get(job_id)  # only RQ knows of a job that waits there
        assert_holds(found.to_dict(), expected, (job_id,))
    assert "output of failed" in "\n".join(rig.client.logs("failed"))


def check_settling(rig):
    for job_id, (_, state, reason, attempts) in JOBS.items():
        record = rig.wait(job_id)
        assert (record.state, record.reason, [one.state for one in record.attempts]) == (state, reason, attempts), (
            job_id
        )
        assert rig.settled(job_id) == VERDICTS.get(state, "failed"), job_id
        if state == "succeeded":
            assert rig.result(job_id) == job_id
        if attempts:
            rig.reached(job_id, lambda record: record.hook and record.hook.status == "done")
            assert [call["state"] for call in rig.lines("on_end") if call["id"] == job_id] == [state], job_id
    assert "bad batch" in rig.failure("failure_before-fail")
    assert {record.id: record.state for record in rig.client.list_jobs()} == {k: v[1] for k, v in JOBS.items()}
    total = rig.client._reader.usage("1d", "name").total
    assert (total.jobs, total.attempts) == (len(JOBS), sum(len(job[3]) for job in JOBS.values()))


def check_resuming(rig):
    for job_id, (_, state, _, attempts) in JOBS.items():
        if state == "succeeded" or job_id in MESSAGE_GONE[rig.kind]:
            why = "has succeeded" if state == "succeeded" else "its message is gone.* Send the job again"
            with pytest.raises(jobguard.ConfigError, match=f"Job {job_id} .*{why}"):
                rig.client.resume(job_id)
            assert rig.client.get(job_id).state == state
        else:
            rig.client.resume(job_id, max_runtime="1h")
            assert [one.state for one in rig.wait(job_id).attempts] == [*attempts, "succeeded"], job_id
            assert rig.result(job_id) == job_id


@pytest.mark.parametrize("kind", ["celery", "rq"])
def test_jobs_in_every_state_are_read_settled_and_resumed(release_1, make_rig, kind):
    settings = {"task_default_queue": "shared"} if kind == "celery" else {}
    rig = make_rig(kind, **settings)
    check_reading(rig, leave_jobs(release_1, rig, settings))

    rig.release("mended")
    waiting = store_for(rig.server.url).read("retry-pending")
    rig.server.client().zadd(f"{PREFIX}todo:{waiting.scope}", {waiting.run: 0}, xx=True)  # its hour of back-off is over
    rig.start_worker()
    check_settling(rig)
    check_resuming(rig)

    rig.result(rig.submit(jobs.echo))  # which is behind any job that was sent twice
    attempts = [(job_id, one.number) for job_id in JOBS for one in rig.client.get(job_id).attempts]
    assert Counter(map(tuple, rig.lines("ran"))) == Counter(attempts)
