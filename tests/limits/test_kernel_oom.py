"""Real OOM kills, in a container whose limit is reached before any of the job's."""

import os
import signal

import pytest

from tests.limits import jobs
from tests.limits.jobs import MIB
from tests.support.processes import Program

CONTAINER = 250 * MIB
KERNEL = ("oom", "kernel")


def certainty(worker):
    return "probable" if worker.enforcement == "polling" else "certain"


def test_the_kernel_picks_the_job_though_the_worker_is_larger(start_either):
    worker = start_either(CONTAINER, setup="jobs.take(150)")

    end = worker.submit(f"exec {jobs.HOG} 600 seen", max_memory=1000 * MIB).let_hog_go_once_seen().wait()

    assert (end.ending, end.evidence.certainty) == (KERNEL, certainty(worker))
    assert "hog.py" in end.message
    assert "limit 250 MiB" in end.message
    assert worker.run(jobs.take, 1).state == "succeeded"


def test_a_killed_loader_is_the_cause_and_not_the_error_that_follows(start_either):
    worker = start_either(170 * MIB)

    end = worker.run(jobs.lose_a_loader, 600, max_memory=1000 * MIB)

    assert (end.ending, end.evidence.certainty) == (KERNEL, certainty(worker))


def test_a_kill_that_a_shell_hides_is_still_told(start_either):
    worker = start_either(CONTAINER)

    # By then a job with no limit of its own is sampled seldom, unless its container is filling up.
    end = worker.run(jobs.shell, f"sleep 1; {jobs.HOG} 600 | tee out")

    if worker.enforcement == "polling":
        assert end.state == "succeeded"
        [text] = end.evidence.warnings
    else:
        assert (end.ending, end.evidence.certainty) == (KERNEL, "certain")
        text = end.message
    assert "hog.py (pid" in text


@pytest.mark.parametrize(
    ("fate", "ending"),
    [("returns", ("succeeded", None)), ("raises", ("failed", "exception")), ("is killed", ("aborted", "signal"))],
)
def test_a_job_is_not_blamed_for_the_kill_of_the_job_beside_it(start_either, fate, ending):
    worker = start_either(CONTAINER)
    bystander = worker.submit(jobs.fail_after_a_child if fate == "raises" else jobs.hold, max_memory=1000 * MIB)
    pid = worker.heard("held")["pid"]

    assert worker.run(jobs.hold, 600, "hog", max_memory=1000 * MIB).ending == KERNEL
    if fate == "is killed":
        os.kill(pid, signal.SIGKILL)
    else:
        worker.release()

    end = bystander.wait()
    assert (end.ending, end.evidence.warnings) == (ending, ())


def test_a_job_is_not_blamed_for_the_kill_of_a_stranger(start, make_container, tmp_path):
    container = make_container(CONTAINER)
    worker = start(container=container)
    job = worker.submit(jobs.fail_after_a_child)
    worker.heard("held")

    command = f"echo 1000 > /proc/self/oom_score_adj; exec {jobs.HOG} 600"
    assert Program([*container.prefix, "sh", "-c", command], tmp_path / "log").wait() == -signal.SIGKILL
    job.sampled_again()
    worker.release()

    end = job.wait()
    assert (end.ending, end.evidence.warnings) == (("failed", "exception"), ())
