"""Signals from outside, and file systems that fill up."""

import importlib.util
import os
import signal

import pytest

from tests.limits import jobs
from tests.limits.bench import unshare
from tests.limits.jobs import MIB

SIGNALLED = ("aborted", "signal")


def test_a_sigkill_from_outside_is_not_oom(start_either):
    worker = start_either(500 * MIB)
    job = worker.submit(jobs.hold, 80, max_memory=100 * MIB)

    os.kill(worker.heard("held")["pid"], signal.SIGKILL)

    end = job.wait()
    assert (end.ending, end.evidence.signal, end.evidence.certainty) == (SIGNALLED, "SIGKILL", "certain")
    assert "not the kernel's OOM killer" in end.message


@pytest.mark.parametrize("receiver", ["pid", "guardian"])
def test_the_sender_of_a_sigterm_is_named_if_the_guardian_got_it(start, receiver):
    worker = start()
    job = worker.submit(jobs.hold)

    os.kill(worker.heard("held")[receiver], signal.SIGTERM)

    end = job.wait()
    assert end.ending == SIGNALLED
    if receiver == "guardian":
        assert f"(pid {os.getpid()}, uid {os.getuid()})" in end.evidence.sender
        assert f"SIGTERM from {end.evidence.sender}" in end.message
    else:
        assert end.evidence.sender is None
        assert "sender is unknown" in end.message


@pytest.fixture
def cramped(start):
    """A worker with a /dev/shm of 8 MiB, whose folder `disk` is a file system of the same size."""
    mounts = "mkdir disk && mount -t tmpfs -o size=8m none disk && mount -t tmpfs -o size=8m none /dev/shm"
    return start(prefix=[*unshare("--mount"), "sh", "-c", f'{mounts} && exec "$@"', "-"])


@pytest.mark.parametrize(("work", "signal_name"), [(jobs.fill, None), (jobs.fill_mapped, "SIGBUS")])
def test_a_full_dev_shm_is_oom(cramped, work, signal_name):
    end = cramped.run(work, "/dev/shm/batch")

    assert (end.ending, end.evidence.certainty) == (("oom", "shared-memory"), "probable")
    assert (end.evidence.free_shm, end.evidence.signal) == (0, signal_name)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_a_tensor_too_large_for_dev_shm_is_oom(cramped):
    assert cramped.run(jobs.share_a_tensor).ending == ("oom", "shared-memory")


def test_a_full_disk_is_a_failure_that_says_so(cramped):
    end = cramped.run(jobs.fill, "disk/checkpoint")

    assert end.ending == ("failed", "disk-full")
    assert "No space left on device" in end.message


def test_a_bus_error_with_room_in_dev_shm_is_a_crash(cramped):
    end = cramped.run(jobs.fill_mapped, "disk/checkpoint")

    assert end.ending == ("crashed", "bus-error")
    assert "in fill_mapped" in end.evidence.stack


def test_a_sigterm_that_a_job_sends_its_own_child_is_not_from_outside(start):
    assert start().run(jobs.end_a_child_whose_handler_calls_the_one_before).ending == ("succeeded", None)
