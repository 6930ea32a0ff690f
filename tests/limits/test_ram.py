"""What `max_memory` counts and what it doesn't, both by polling and in a cgroup."""

import mmap
import os
import shutil
import signal
import subprocess
import sys
from subprocess import PIPE

import pytest

from jobguard._process import inspection
from jobguard._process.watching import memory
from tests.limits import jobs
from tests.limits.bench import unshare, until
from tests.limits.jobs import MIB
from tests.support.waiting import is_alive

LIMIT = 100 * MIB
OVER_LIMIT, SUCCEEDED = ("oom", "limit"), ("succeeded", None)


def run_until_measured(worker, work, *args, at_least, **limits):
    """Let the job hold its memory until the guardian has reported on it twice, and then finish."""
    job = worker.submit(work, *args, max_memory=LIMIT, **limits)
    until(lambda: job.ended or (worker.folder / "held").exists(), "the job to take its memory")
    first = job.shows(lambda evidence: (evidence.memory or 0) >= at_least * MIB)
    job.shows(lambda evidence: evidence.memory_curve != first.memory_curve)
    worker.release()
    return job.wait()


def test_a_hog_is_killed_and_the_record_says_how(start_either):
    worker = start_either()

    end = worker.run(jobs.hold, 400, max_memory=LIMIT)

    assert (end.ending, end.evidence.certainty) == (OVER_LIMIT, "certain")
    assert "100 MiB max_memory" in end.message
    assert (end.evidence.enforcement, end.evidence.memory_limit) == (worker.enforcement, LIMIT)
    assert end.evidence.peak_memory >= LIMIT
    if worker.container:  # the peak is polled, and docs/performance.md has how far that is from the kernel's count
        assert end.evidence.peak_memory < LIMIT + 8 * MIB


def test_polling_overshoots_by_little(start):
    worker = start()

    peaks = sorted(worker.run(jobs.hold, 600, max_memory=LIMIT).evidence.peak_memory for _ in range(5))

    assert LIMIT < peaks[2] < LIMIT + 50_000_000


def test_forked_loaders_count_once(start_either):
    end = run_until_measured(start_either(), jobs.hold_with_loaders, 70, 4, at_least=65)

    assert end.ending == SUCCEEDED
    assert end.evidence.peak_memory < 95 * MIB


@pytest.mark.parametrize(
    "job", [(jobs.hold_with_loaders, 20, 4, 30), (jobs.hold_in_families, 40, 4)], ids=["loaders", "nested"]
)
def test_processes_that_each_fit_are_added_up(start_either, job):
    assert start_either().run(*job, max_memory=LIMIT).ending == OVER_LIMIT


def test_shared_memory_counts_once(start_either):
    end = run_until_measured(start_either(), jobs.hold_shared, 70, 3, at_least=65)

    assert end.ending == SUCCEEDED
    assert end.evidence.peak_memory < 95 * MIB


@pytest.mark.parametrize("access", [mmap.ACCESS_WRITE, mmap.ACCESS_COPY], ids=["shared", "private"])
def test_shared_memory_that_one_process_maps_twice_counts_once(start_either, access):
    assert run_until_measured(start_either(), jobs.map_twice, 70, access, at_least=65).ending == SUCCEEDED


MOUNTS = {"tmpfs": "mkdir tmpfs && mount -t tmpfs none tmpfs"}
MOUNTS["overlay"] = (
    f"{MOUNTS['tmpfs']} && mkdir overlay tmpfs/lower tmpfs/upper tmpfs/work"
    " && mount -t overlay none -o lowerdir=tmpfs/lower,upperdir=tmpfs/upper,workdir=tmpfs/work overlay"
)


@pytest.mark.parametrize("folder", [None, "/dev/shm", *MOUNTS])
def test_the_segments_of_processes_that_each_fit_are_added_up(start, tmp_path, folder):
    prefix = [*unshare("--mount"), "sh", "-c", f'{MOUNTS[folder]} && exec "$@"', "-"] if folder in MOUNTS else []
    if subprocess.run([*prefix, "true"], cwd=tmp_path).returncode:
        pytest.skip(f"needs to mount {folder}")
    worker = start(prefix=prefix)
    if folder == "/dev/shm" and shutil.disk_usage(folder).free < 200 * MIB:
        pytest.skip("needs a larger /dev/shm")

    assert worker.run(jobs.hold_a_segment_each, 40, 4, folder, max_memory=LIMIT).ending == OVER_LIMIT


@pytest.mark.parametrize("loaders", [0, 3])
def test_memory_that_was_freed_lazily_does_not_count(start_either, loaders):
    assert run_until_measured(start_either(), jobs.free_lazily, 40, 4, loaders, at_least=20).ending == SUCCEEDED


def test_nor_does_it_hide_what_the_forks_that_share_it_hold(start):
    assert start().run(jobs.free_lazily, 40, 4, 3, 40, max_memory=LIMIT).ending == OVER_LIMIT


def test_polling_does_not_count_what_it_takes_to_encode_a_result(start):
    worker = start()
    job = worker.submit(jobs.return_a_large_result, 150, max_memory=LIMIT)
    job.shows(lambda evidence: (evidence.memory or 0) >= LIMIT)
    worker.release()

    end = job.wait()

    assert (end.ending, end.evidence.peak_memory < LIMIT) == (SUCCEEDED, True)


def test_shared_memory_counts(start_either):
    assert start_either().run(jobs.hold_shared, 200, 1, max_memory=LIMIT).ending == OVER_LIMIT


def test_shared_memory_counts_in_full_though_an_outsider_maps_it_too(start):
    worker = start(setup="jobs.take(50); jobs.share_with_jobs(70)")

    assert worker.run(jobs.hold_the_workers_shared, 40, max_memory=LIMIT).ending == OVER_LIMIT


def test_page_cache_does_not_count(start_either, tmp_path):
    if subprocess.check_output(["stat", "-fc", "%T", tmp_path]).strip() == b"tmpfs":
        pytest.skip("the temporary folder is in memory")

    end = run_until_measured(start_either(), jobs.hold_mapped_file, 200, at_least=18)

    assert end.ending == SUCCEEDED
    assert end.evidence.peak_memory < 40 * MIB


def test_memory_inherited_from_the_worker_does_not_count(start_either):
    end = run_until_measured(start_either(setup="jobs.take(300)"), jobs.hold_with_loaders, 40, 2, at_least=35)

    assert end.ending == SUCCEEDED
    assert end.evidence.peak_memory < 65 * MIB


def test_inherited_memory_counts_once_the_job_has_written_to_it(start_either):
    worker = start_either(setup="jobs.kept.append(bytearray(b'x') * (200 << 20))")

    assert worker.run(jobs.overwrite_inherited, max_memory=LIMIT).ending == OVER_LIMIT


def test_a_storm_of_subprocesses_near_the_limit_is_left_alone(start_either):
    end = start_either().run(jobs.storm, 75, "vfork", 1, max_memory=LIMIT)

    assert end.ending == SUCCEEDED, end.message
    assert end.evidence.peak_memory < 95 * MIB


def test_a_storm_of_forks_from_a_large_worker_is_left_alone(start_either):
    end = start_either(setup="jobs.take(800)").run(jobs.storm, 80, "fork", 2, max_memory=LIMIT)

    assert end.ending == SUCCEEDED, end.message
    assert end.evidence.peak_memory < 95 * MIB


def test_a_storm_of_processes_leaves_no_false_peak(start):
    end = start().run(jobs.storm, 75, "vfork", 1)

    assert 70 * MIB < end.evidence.peak_memory < 95 * MIB


def test_the_soft_limit_gives_time_for_a_checkpoint(start_either):
    worker = start_either()

    end = worker.run(jobs.checkpoint_when_told, 60, soft_max_memory=40 * MIB, max_memory=LIMIT)

    assert (end.ending, end.evidence.forced) == (("oom", "soft-limit"), False)
    assert "soft_max_memory of 40 MiB" in end.message
    assert (worker.folder / "checkpoint").exists()


def test_the_hard_limit_holds_during_that_checkpoint(start_either):
    worker = start_either()

    end = worker.run(jobs.checkpoint_when_told, 60, 600, soft_max_memory=40 * MIB, max_memory=LIMIT)

    assert (end.ending, end.evidence.forced) == (("oom", "soft-limit"), True)
    assert any("max_memory, and was killed" in warning for warning in end.evidence.warnings)
    assert not (worker.folder / "checkpoint").exists()


@pytest.mark.parametrize("declared", [200 * MIB, None])
def test_a_limit_that_the_job_declares_replaces_the_workers(start_either, declared):
    end = start_either().run(jobs.take, 100, max_memory=50 * MIB, declares={"max_memory": declared})

    assert end.ending == SUCCEEDED, end.message


def test_a_grandchild_hidden_by_a_shell_is_named(start_either):
    # The shell lasts long enough to be named before it turns into the hog.
    job = start_either().submit(jobs.shell, f"(sleep 0.3; exec {jobs.HOG} 600 seen) | tee out", max_memory=LIMIT)

    end = job.let_hog_go_once_seen().wait()

    assert (end.ending, end.evidence.certainty) == (OVER_LIMIT, "certain")
    largest = end.evidence.processes[0]
    assert "hog.py" in largest.name
    assert f"{largest.name} (pid {largest.pid}, " in end.message


def test_a_job_is_not_blamed_for_the_limit_of_the_job_beside_it(start_either):
    worker = start_either()
    bystander = worker.submit(jobs.hold, 60, max_memory=LIMIT)
    worker.heard("held")

    assert worker.run(jobs.hold, 400, "hog", max_memory=LIMIT).ending == OVER_LIMIT
    worker.release()

    end = bystander.wait()
    assert (end.ending, end.evidence.warnings) == (SUCCEEDED, ())


@pytest.mark.parametrize("ending", ["success", "limit", "killed guardian"])
def test_a_job_in_cgroup_leaves_none_behind(start, make_container, ending):
    container = make_container()
    worker = start(cgroups=True, container=container)
    # With no session, environment or page of the job's, this process can be found by its cgroup alone.
    stray = "env -i setsid sleep 150 & echo $! > s; mv s stray"
    job = worker.submit(f"{stray}; while [ ! -e go ]; do sleep 0.02; done; {jobs.HOG} $(cat go)", max_memory=LIMIT)
    pid = worker.heard("stray")
    [name] = [name for name in container.children() if name.startswith("jobguard-job-")]

    if ending == "killed guardian":
        os.kill(int(name.split("-")[2]), signal.SIGKILL)
    else:
        jobs.publish(worker.folder / "go", 400 if ending == "limit" else 1)

    assert job.wait().reason == {"success": None, "limit": "limit", "killed guardian": "guardian-lost"}[ending]
    assert not is_alive(pid)
    assert container.children() == []
    assert worker.pid in container.members()


def test_the_setting_keeps_a_job_out_of_any_cgroup(start, make_container):
    container = make_container()
    worker = start(cgroups=False, container=container)

    worker.submit(jobs.hold, max_memory=LIMIT)

    assert worker.heard("held")["pid"] in container.members()
    assert container.children() == []


class TestWithPsutilAlone:
    """As under gVisor or an old kernel, whose /proc lacks the quick files."""

    @pytest.fixture
    def worker(self, start):
        abilities = "from jobguard._process.inspection import Abilities as A"
        return start(setup=f"{abilities}; A.children = A.status = A.rollup = False; jobs.take(150)")

    def test_a_grandchild_is_held_to_the_limit(self, worker):
        end = worker.run(jobs.shell, f"{jobs.HOG} 1000 | tee out", max_memory=LIMIT)

        assert end.ending == OVER_LIMIT
        assert "hog.py" in end.message

    def test_loaders_count_once_and_the_worker_not_at_all(self, worker):
        assert run_until_measured(worker, jobs.hold_with_loaders, 60, 3, at_least=55).ending == SUCCEEDED

    def test_shared_memory_counts(self, worker):
        assert worker.run(jobs.hold_shared, 200, 1, max_memory=LIMIT).ending == OVER_LIMIT


HOLDS_WITH_FORKS = """
import os, sys
data = bytearray(b"x") * (120 << 20)
reading, writing = os.pipe()
for _ in range(5):
    if os.fork() == 0:
        os.close(writing)
        os.read(reading, 1)
        os._exit(0)
print(flush=True)
input()
os.close(writing)
for _ in range(5):
    os.wait()
print(flush=True)
input()
"""


def test_what_forks_have_shared_still_counts_once_they_have_exited():
    with subprocess.Popen([sys.executable, "-c", HOLDS_WITH_FORKS], stdin=PIPE, stdout=PIPE, bufsize=0) as job:
        meter = memory.Meter(job.pid)
        meter._inherited = inspection.Resident(0, 0)  # it is no fork of this process
        job.stdout.readline()
        meter.read_exactly([job.pid, *inspection.children(job.pid)])
        meter._exact_cost = 1  # so that no exact reading follows for an hour
        job.stdin.write(b"\n")
        job.stdout.readline()

        total = meter.read([job.pid], None).total

        job.stdin.write(b"\n")
    assert 120 * MIB <= total < 140 * MIB
