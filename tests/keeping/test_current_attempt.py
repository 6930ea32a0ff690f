"""`current_attempt().stop`, `.time_left` and `.scratch`, for real and as `jobguard.testing` fakes them."""

import signal
from pathlib import Path

import pytest

import jobguard
from jobguard.testing import FakeAttempt
from tests.keeping.driving import submit
from tests.support.waiting import until

pytestmark = pytest.mark.core


def test_stop_tells_a_cancel_a_timeout_and_a_shutdown_apart(rig):
    worker = rig.start_worker()
    cancelled = submit(rig, "train", "never", grace=100)
    rig.noted("seen")
    rig.client.cancel(cancelled, grace=50)
    timed = submit(rig, "train", "never", grace=200)
    rig.noted("seen", 2)
    rig.client.set_limits(timed, max_runtime=0.1)
    submit(rig, "train", "never", grace=300)
    rig.noted("seen", 3)
    worker.signal(signal.SIGTERM)
    rig.noted("stop", 3)

    expected = [("killed-by-user", "cancel", 50), ("timeout", "runtime", 200), ("aborted", "worker-shutdown", 300)]
    for (state, reason, left), (wanted, why, grace) in zip(rig.lines("stop"), expected, strict=True):
        assert (state, reason) == (wanted, why)
        assert grace - 45 < left <= grace


def test_the_scratch_folder_is_shared_by_the_jobs_processes_and_goes_on_every_ending(rig, tmp_path):
    rig.start_worker(TMPDIR=str(tmp_path))
    endings = {"echo": "succeeded", "fail": "failed", "segfault": "crashed", "hog": "oom", "hold": "killed-by-user"}

    for count, (act, state) in enumerate(endings.items(), 1):
        job_id = submit(rig, "fill_scratch", act, max_memory="200MiB", max_jobs_per_process=3)
        folder, names = rig.noted("scratch", count)
        if act == "hold":
            rig.client.cancel(job_id)
        assert rig.wait(job_id).state == state
        assert (Path(folder).parent, names) == (tmp_path, ["shard"])
        assert not Path(folder).exists()


def test_a_lost_jobs_folder_goes_when_a_worker_next_starts_and_a_live_ones_stays(full_rig, tmp_path):
    rig, workers = full_rig, []
    for count in (1, 2):
        workers.append(rig.start_worker(TMPDIR=str(tmp_path)))
        submit(rig, "fill_scratch", "hold")
        rig.noted("scratch", count)
    live, lost = (Path(folder) for folder, _ in rig.lines("scratch"))
    workers[1].kill_all()
    assert lost.exists()

    rig.start_worker(TMPDIR=str(tmp_path))

    until(lambda: not lost.exists(), "the folder to go")
    assert (live / "shard").exists()


def test_the_fake_has_all_three():
    with FakeAttempt(max_runtime="1h", stop_state="killed-by-user", grace=500) as fake:
        attempt = jobguard.current_attempt()
        (attempt.scratch / "shard").touch()
        folder = attempt.scratch
        assert attempt.stop is None
        assert 3000 < attempt.time_left <= 3600
        fake.stop()
        assert (attempt.stop.state, attempt.stop.reason) == ("killed-by-user", "cancel")
        assert 400 < attempt.stop.seconds_left <= 500

    assert not folder.exists()
    with FakeAttempt(stop_after=0):
        attempt = jobguard.current_attempt()
        assert (attempt.stop.reason, attempt.time_left) == ("worker-shutdown", None)
