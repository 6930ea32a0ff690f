"""`max_gpu_memory`, through the real pynvml and a stand-in for NVIDIA's library."""

import os
import shutil

import pytest

from jobguard._process.watching.gpu import has_driver, in_own_pid_namespace
from tests.apps import jobs as app_jobs
from tests.limits import gpu_jobs, jobs
from tests.limits.bench import unshare
from tests.limits.gpu_jobs import GIB
from tests.limits.jobs import MIB
from tests.support.nvml import UNKNOWN, StandIn
from tests.support.waiting import is_alive, until

LIMIT = 4 * GIB
OVER_LIMIT = ("oom", "gpu")
TUNE = "from jobguard._process.watching import gpu, gpu_probe; gpu_probe._SHORTEST = gpu_probe._LONGEST = 0.05"
NOTES_ITS_PACE = """from jobguard._process import channel
from jobguard._process.watching import watch
watch._YOUNG, gpu_probe._LONGEST, gpu_probe._BUDGET = 0, 0.06, 1e9
def receive(self, wait=0, stock=channel.Channel.receive):
    if pace := {0.05: "often", 0.06: "at leisure"}.get(wait):
        open(pace, "w").close()
    return stock(self, wait)
channel.Channel.receive = receive
"""


@pytest.fixture
def gpus(tmp_path):
    return StandIn(tmp_path, gpus=2)


@pytest.fixture
def start_on(start):
    """A worker whose guardian believes NVML's pids even if the tests themselves run in a container."""

    def start_on(gpus, setup=""):
        return start(env=gpus.env, setup=f"{TUNE}; gpu.in_own_pid_namespace = lambda: False; {setup}")

    return start_on


def warned(job, text):
    return job.shows(lambda evidence: any(text in warning for warning in evidence.warnings))


def test_the_limit_holds_under_a_real_worker(full_rig, gpus):
    if in_own_pid_namespace():
        pytest.skip("in a container only the pids of CUDA processes are believed")
    full_rig.start_worker(**gpus.env)
    job_id = full_rig.submit(app_jobs.hold, max_gpu_memory="4GiB")

    gpus.use(full_rig.noted("started")["pid"], 5 * GIB, gpu=1)
    record = full_rig.wait(job_id)

    assert (record.state, record.reason) == OVER_LIMIT
    assert "5 GiB of its 4 GiB max_gpu_memory on GPU 1" in record.message
    evidence = record.attempts[0].evidence
    assert (evidence.gpu_memory, evidence.peak_gpu_memory) == ({"GPU 1": 5 * GIB}, 5 * GIB)
    assert (evidence.gpu_memory_limit, evidence.warnings) == (LIMIT, ())


@pytest.mark.parametrize("listed_as", ["compute", "mps", "graphics"])
def test_the_trees_use_of_a_device_is_added_up(start_on, gpus, listed_as):
    holding = {"size": 3 * GIB, "listed_as": listed_as}

    end = start_on(gpus).run(gpu_jobs.use, holding, holding, max_gpu_memory=LIMIT)

    assert (end.ending, end.evidence.gpu_memory) == (OVER_LIMIT, {"GPU 0": 6 * GIB})


def test_other_devices_other_processes_and_second_listings_are_not_added(start_on, gpus):
    worker = start_on(gpus)
    gpus.use(os.getpid(), 20 * GIB)
    job = worker.submit(gpu_jobs.use, {"size": 3 * GIB}, {"size": 3 * GIB, "gpu": 1}, max_gpu_memory=LIMIT)
    gpus.use(worker.heard("held")["pid"], 3 * GIB, listed_as="graphics")

    job.shows(lambda evidence: len(evidence.gpu_memory) == 2)
    gpus.surveyed()
    worker.release()

    end = job.wait()
    assert (end.state, end.evidence.gpu_memory) == ("succeeded", {"GPU 0": 3 * GIB, "GPU 1": 3 * GIB})
    assert (end.evidence.gpu_memory_curve[-1][1], end.evidence.warnings) == (3 * GIB, ())


def test_each_mig_instance_is_a_device(start_on, gpus):
    gpus.partition(0, 3)
    worker = start_on(gpus)
    holdings = [{"size": 3 * GIB, "instance": instance} for instance in (2, 0)]
    job = worker.submit(gpu_jobs.use, *holdings, max_gpu_memory=LIMIT)
    job.shows(lambda evidence: len(evidence.gpu_memory) == 2)

    gpus.use(worker.heard("held")["pid"], 5 * GIB, instance=2)

    end = job.wait()
    assert (end.ending, end.evidence.warnings) == (OVER_LIMIT, ())
    assert "on GPU 0 MIG 2" in end.message


def test_use_is_recorded_with_no_limit(start_on, gpus):
    job = start_on(gpus).submit(gpu_jobs.use, {"size": 9 * GIB})

    assert job.shows(lambda evidence: evidence.gpu_memory).peak_gpu_memory == 9 * GIB


def test_an_unknown_figure_is_said_loudly_and_is_not_zero(start_on, gpus):
    worker = start_on(gpus)
    job = worker.submit(gpu_jobs.use, {"size": UNKNOWN}, max_gpu_memory=LIMIT)

    worker.logged("WARNING Job 0: max_gpu_memory=4 GiB can't be fully enforced: NVML gives no memory figure")
    worker.release()

    end = job.wait()
    assert (end.state, end.evidence.gpu_memory, end.evidence.peak_gpu_memory) == ("succeeded", {}, None)
    assert len(end.evidence.warnings) == worker.log.count("WARNING") == 1


def test_the_limit_holds_beside_a_lost_device(start_on, gpus):
    worker = start_on(gpus)
    job = worker.submit(gpu_jobs.use, {"size": GIB, "gpu": 1}, max_gpu_memory=LIMIT)
    job.shows(lambda evidence: evidence.gpu_memory)

    gpus.lose(0)
    warned(job, "GPU 0 can't be read (GPU is lost)")
    gpus.use(worker.heard("held")["pid"], 5 * GIB, gpu=1)

    assert job.wait().ending == OVER_LIMIT


@pytest.mark.parametrize("symbol", ["nvmlInitWithFlags", "nvmlDeviceGetComputeRunningProcesses_v3"])
def test_a_missing_symbol_is_a_warning(start_on, tmp_path, symbol):
    worker = start_on(StandIn(tmp_path, without=[symbol]))
    job = worker.submit(gpu_jobs.use, {"size": 5 * GIB}, max_gpu_memory=LIMIT)

    warned(job, "can't be fully enforced")
    worker.release()

    assert job.wait().state == "succeeded"


def test_a_driver_with_neither_mig_nor_mps_is_enough(start_on, tmp_path):
    gpus = StandIn(tmp_path, without=["nvmlDeviceGetMigMode", "nvmlDeviceGetMPSComputeRunningProcesses_v3"])

    end = start_on(gpus).run(gpu_jobs.use, {"size": 5 * GIB}, max_gpu_memory=LIMIT)

    assert (end.ending, end.evidence.warnings) == (OVER_LIMIT, ())


@pytest.mark.parametrize(
    ("fault", "text"), [("hang", "does not answer"), ("crash", "has crashed"), ("unloaded", "is not usable")]
)
def test_a_fault_in_nvml_harms_no_job_and_suspends_no_other_limit(start_on, gpus, fault, text):
    gpus.fail(fault)
    worker = start_on(gpus, "gpu._SILENCE = 1")
    healthy = worker.submit(jobs.hold, max_gpu_memory=LIMIT)
    hog = worker.submit(jobs.take_when_told, 400, max_gpu_memory=LIMIT, max_memory=100 * MIB)
    warned(healthy, text)
    warned(hog, text)

    worker.release("take")
    assert hog.wait().ending == ("oom", "limit")
    gpus.fail(None)
    gpus.use(worker.heard("held")["pid"], GIB)
    healthy.shows(lambda evidence: evidence.gpu_memory)
    worker.release()

    assert healthy.wait().state == "succeeded"
    until(lambda: len(worker.family()) == 1, "the NVML readers to go")


def test_a_costly_start_of_nvml_does_not_put_off_the_next_reading(start, gpus):
    slow_init = "import pynvml; init = pynvml.nvmlInit; pynvml.nvmlInit = lambda: (jobs.burn(0.3), init())"
    worker = start(env=gpus.env, setup=f"{TUNE}; gpu_probe._LONGEST = 600; {slow_init}")

    worker.submit(jobs.hold, max_gpu_memory=LIMIT)

    gpus.surveyed(2)


@pytest.mark.skipif(has_driver(), reason="this machine has a driver")
def test_with_no_driver_only_a_job_with_a_limit_is_warned(start):
    worker = start()

    job = worker.submit(jobs.hold, max_gpu_memory=LIMIT)
    warned(job, "there is no NVIDIA driver")
    worker.release()

    [warning] = job.wait().evidence.warnings
    assert warning in worker.log
    assert worker.run("sleep 0.1").evidence.warnings == ()


def test_a_job_ends_only_when_its_memory_is_released(start_on, gpus):
    worker = start_on(gpus, "gpu._RELEASE_WAIT = 120")
    job = worker.submit(gpu_jobs.use, {"size": GIB, "lingers": True})
    pid = worker.heard("held")["pid"]
    job.shows(lambda evidence: evidence.gpu_memory)

    worker.release()
    until(lambda: not is_alive(pid))
    gpus.surveyed(5)
    assert not job.ended
    gpus.use(pid, 0)

    end = job.wait()
    assert (end.state, end.evidence.warnings) == ("succeeded", ())


def test_the_wait_for_release_is_bounded(start_on, gpus):
    worker = start_on(gpus, "gpu._RELEASE_WAIT = 4")

    end = worker.run(gpu_jobs.use, {"size": 5 * GIB, "lingers": True}, max_gpu_memory=LIMIT)

    assert "had not freed" in end.evidence.warnings[0]


class TestInAPidNamespace:
    @pytest.fixture
    def worker(self, start, gpus):
        return start(env=gpus.env, setup=TUNE, prefix=unshare("--pid", "--fork", "--mount-proc"))

    def test_a_host_pid_that_equals_the_jobs_kills_nothing(self, worker, gpus):
        job = worker.submit(jobs.hold, max_gpu_memory=LIMIT)

        gpus.use(worker.heard("held")["pid"], 20 * GIB)
        evidence = warned(job, "the host's process ids")
        worker.release()

        assert (job.wait().state, evidence.peak_gpu_memory) == ("succeeded", None)

    def test_pids_that_the_driver_translates_are_used(self, worker, cuda):
        end = worker.run(gpu_jobs.use_through_cuda, cuda, 5 * GIB, max_gpu_memory=LIMIT)

        assert (end.ending, end.evidence.warnings) == (OVER_LIMIT, ())

    @pytest.fixture
    def cuda(self, gpus):
        return str(shutil.copy(gpus.folder / "libnvidia-ml.so.1", gpus.folder / "libcuda.so.1"))

    def test_a_threads_id_stands_for_its_process_also_once_the_thread_has_ended(self, worker, gpus, cuda):
        gpus.quirks(thread_ids=True)
        job = worker.submit(gpu_jobs.start_cuda_in_a_thread, cuda, GIB, max_gpu_memory=LIMIT)
        job.shows(lambda evidence: evidence.gpu_memory == {"GPU 0": GIB})
        worker.release("end")

        gpus.use(worker.heard("held")["pid"], 5 * GIB)

        end = job.wait()
        assert (end.ending, end.evidence.warnings) == (OVER_LIMIT, ())

    def test_a_thread_that_ended_unseen_is_a_warning(self, worker, gpus, cuda):
        gpus.quirks(thread_ids=True)
        worker.release("end")
        job = worker.submit(gpu_jobs.start_cuda_in_a_thread, cuda, 0, max_gpu_memory=LIMIT)

        gpus.use(worker.heard("held")["pid"], 5 * GIB)

        warned(job, "threads that have ended")

    @pytest.mark.parametrize("thread_ids", [False, True])
    def test_no_bytes_are_no_measurement(self, worker, gpus, cuda, thread_ids):
        gpus.quirks(no_memory=True, thread_ids=thread_ids)

        job = worker.submit(gpu_jobs.start_cuda_in_a_thread, cuda, 5 * GIB, max_gpu_memory=LIMIT)

        assert warned(job, "no memory figure").peak_gpu_memory is None

    def test_where_nvml_finds_no_bytes_torchs_figure_holds_the_limit(self, worker, gpus, cuda):
        gpus.quirks(no_memory=True)
        jobs.publish(worker.folder / "reserved", 5)

        end = worker.run(gpu_jobs.reserve_beside_cuda, cuda, max_gpu_memory=LIMIT)

        assert (end.ending, end.evidence.gpu_memory) == (OVER_LIMIT, {"cuda:1": 5 * GIB})

    @pytest.mark.parametrize(("listed", "text"), [(True, "the host's process ids"), (False, "lists no process")])
    def test_torchs_own_figure_is_held_to_the_limit(self, worker, gpus, listed, text):
        if listed:
            gpus.use(4_000_000, 20 * GIB, lingers=True)
        jobs.publish(worker.folder / "reserved", 3)
        job = worker.submit(gpu_jobs.reserve_in_torch, max_gpu_memory=LIMIT)
        job.shows(lambda evidence: evidence.gpu_memory == {"cuda:1": 3 * GIB})
        warned(job, text)

        jobs.publish(worker.folder / "reserved", 5)

        end = job.wait()
        assert end.ending == OVER_LIMIT
        assert "5 GiB of its 4 GiB max_gpu_memory on cuda:1" in end.message


def test_nvml_is_read_at_leisure_far_from_the_limit_and_often_near_it(start_on, gpus):
    worker = start_on(gpus, NOTES_ITS_PACE)
    job = worker.submit(gpu_jobs.use, {"size": GIB}, max_gpu_memory=LIMIT)
    until((worker.folder / "at leisure").exists)
    (worker.folder / "often").unlink(missing_ok=True)

    gpus.use(worker.heard("held")["pid"], 3 * GIB)

    until((worker.folder / "often").exists)
    gpus.use(worker.heard("held")["pid"], 5 * GIB)
    assert job.wait().ending == OVER_LIMIT
