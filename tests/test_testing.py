"""`jobguard.testing`, used as a user's own unit tests would use it."""

import gc
import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import jobguard
from jobguard import testing
from jobguard.testing import FakeAttempt
from tests.apps import jobs
from tests.support.waiting import PATIENCE, until

pytestmark = pytest.mark.core


def count_to(total):
    previous = jobguard.current_attempt().previous
    done = []
    for step in range(previous.progress.step + 1 if previous else 1, total + 1):
        done.append(step)
        jobguard.progress(step, total=total, checkpoint=Path(f"{step}.pt"))
        if jobguard.should_stop():
            break
    return done


def test_it_has_one_public_name():
    assert testing.__all__ == ["FakeAttempt"]
    with FakeAttempt() as attempt:
        assert {name for name in dir(attempt) if not name.startswith("_")} == {"reports", "stop", "remembered"}


@pytest.mark.parametrize("reports", [1, 3])
def test_a_job_is_stopped_and_resumed(reports):
    with FakeAttempt(stop_after=reports) as first:
        before = count_to(5)
    with FakeAttempt(previous_progress=first.reports[-1]) as second:
        after = count_to(5)

    assert (len(before), before + after) == (reports, [1, 2, 3, 4, 5])
    assert [(report.step, report.total, report.info) for report in first.reports + second.reports] == [
        (step, 5, {"checkpoint": f"{step}.pt"}) for step in range(1, 6)
    ]


def test_the_first_attempt_has_no_previous():
    with FakeAttempt(job_id="abc", gpus=[2]):
        attempt = jobguard.current_attempt()

    assert (attempt.job_id, attempt.number, attempt.previous, attempt.gpus) == ("abc", 1, None, (2,))


def test_a_retry_sees_what_it_is_given():
    report = {"step": 7, "total": 9, "checkpoint": Path("7.pt")}
    with FakeAttempt(number=3, previous_state="oom", previous_reason="gpu", previous_progress=report):
        attempt = jobguard.current_attempt()

    previous = attempt.previous
    assert (attempt.number, previous.number, previous.reason) == (3, 2, "gpu")
    assert previous.state is jobguard.State.OOM
    assert (previous.progress.step, previous.progress.total, previous.progress.info) == (7, 9, {"checkpoint": "7.pt"})


def test_a_retry_may_follow_an_attempt_that_reported_nothing():
    with FakeAttempt(number=2):
        previous = jobguard.current_attempt().previous

    assert (previous.state, previous.progress) == ("aborted", None)


def test_a_job_returns_the_same_as_under_a_real_worker(make_rig, tmp_path, monkeypatch):
    rig = make_rig("rq")
    rig.start_worker()
    real = rig.result(rig.submit(jobs.fail_until_attempt, 2, retry_on={"failed": 1}))
    monkeypatch.chdir(tmp_path)

    with pytest.raises(ValueError, match="bad batch"), FakeAttempt() as first:
        jobs.fail_until_attempt(2)
    with FakeAttempt(previous_state="failed", previous_progress=first.reports[-1]):
        assert jobs.fail_until_attempt(2) == real


def test_it_can_begin_stopped():
    with FakeAttempt(stop_after=0):
        assert jobguard.should_stop()


def test_another_thread_can_stop_the_job():
    with FakeAttempt() as attempt:
        assert not jobguard.should_stop()
        threading.Thread(target=attempt.stop).start()
        until(jobguard.should_stop)


def test_a_job_that_never_asks_is_interrupted_once():
    with FakeAttempt(stop_after=2) as attempt:
        try:
            for step in range(1, 10):
                jobguard.progress(step)
        finally:
            jobguard.progress("cleaning")
            jobguard.progress("clean")

    assert [report.step for report in attempt.reports] == [1, 2, 3, "cleaning", "clean"]


def test_a_job_that_has_asked_is_left_alone():
    with FakeAttempt(stop_after=1) as attempt:
        jobguard.should_stop()
        for step in range(4):
            jobguard.progress(step, loss=float("nan"))

    assert [report.info for report in attempt.reports] == [{"loss": "NaN"}] * 4


def test_stop_requested_ends_at_the_block_only_after_a_stop():
    went_on = False
    with FakeAttempt(stop_after=0):
        jobguard.raise_if_stopped()
        went_on = True
    assert not went_on

    with pytest.raises(jobguard.StopRequested), FakeAttempt():
        raise jobguard.StopRequested


def test_a_child_program_hears_the_stop_and_its_report_is_kept():
    code = "import jobguard; jobguard.progress(jobguard.current_attempt().job_id, stopped=jobguard.should_stop())"
    with FakeAttempt(stop_after=0, job_id="abc") as attempt:
        subprocess.run([sys.executable, "-c", code], check=True, timeout=PATIENCE)

    assert [(report.step, report.info) for report in attempt.reports] == [("abc", {"stopped": True})]


def test_blocks_nest_and_leave_nothing_behind():
    def pages_open():
        gc.collect()
        folder = Path("/proc/self/fd")
        return sum("jobguard-" in os.path.realpath(link) for link in folder.iterdir()) if psutil.LINUX else 0

    before = pages_open()
    with FakeAttempt(job_id="outer", stop_after=0):
        address = os.environ["JOBGUARD_CONTROL"]
        with FakeAttempt(job_id="inner"):
            assert not jobguard.should_stop()
        assert (jobguard.current_attempt().job_id, os.environ["JOBGUARD_CONTROL"]) == ("outer", address)

    assert (jobguard.current_attempt(), jobguard.should_stop()) == (None, False)
    assert "JOBGUARD_CONTROL" not in os.environ
    assert pages_open() == before


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"stop_after": -1}, "stop_after=-1"),
        ({"number": 0}, "number=0"),
        ({"number": 1, "previous_state": "oom"}, "the first has no previous"),
        ({"previous_state": "killed-by-user"}, "never retried. Use one of failed, crashed"),
        ({"previous_progress": {"checkpoint": "3.pt"}}, "has no step"),
    ],
)
def test_an_attempt_that_could_not_happen_is_refused(arguments, complaint):
    with pytest.raises(jobguard.ConfigError, match=complaint):
        FakeAttempt(**arguments)


def test_misuse_is_explained():
    attempt = FakeAttempt()
    with pytest.raises(RuntimeError, match="stop_after=0"):
        attempt.stop()
    with attempt, pytest.raises(RuntimeError, match="in use already"):
        attempt.__enter__()


def test_a_forked_childs_reports_do_not_count_for_stop_after():
    with FakeAttempt(stop_after=2):
        if (child := os.fork()) == 0:
            for step in range(3):
                jobguard.progress(step)
            os._exit(0)
        os.waitpid(child, 0)

        assert not jobguard.should_stop()
