"""PyTorch under workers that imported it, and ran a parallel operation, before their first job."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests.apps import jobs
from tests.support.processes import clean_environment
from tests.support.waiting import PATIENCE, is_alive
from tests.training.driving import needs, result, start_preloaded, submit

pytestmark = needs("torch", "numpy")
SUM = 2 << 20
ON_EACH_WORKER = pytest.mark.parametrize("shared_rig", ["celery", "rq", "rq-stock"], indirect=True)
ON_EACH_QUEUE = pytest.mark.parametrize("shared_rig", ["celery", "rq"], indirect=True)  # for the slow ones


@pytest.fixture(scope="module")
def rig(shared_rig):
    # torch imports its compiler for an optimiser's first step, which would cost each attempt seconds.
    start_preloaded(shared_rig, "tests.apps.training_warm,tests.apps.training_torch,torch._dynamo")
    return shared_rig


@ON_EACH_WORKER
def test_a_parallel_operation_does_not_hang(rig):
    assert [result(rig, "training_warm:add_in_parallel") for _ in range(2)] == [SUM, SUM]
    assert not result(rig, "training_state:was_spawned")


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@ON_EACH_QUEUE
def test_a_data_loader_has_its_workers(rig, method):
    loaded = result(rig, "training_torch:load_in_parallel", method)

    assert loaded["squares"] == [index**2 for index in range(8)]
    assert len(loaded["loaders"]) == 2
    assert not any(map(is_alive, loaded["loaders"]))


@ON_EACH_WORKER
def test_jobs_draw_different_random_numbers(rig):
    draws = [result(rig, "training_torch:draw") for _ in range(3)]

    assert [len(set(of_one_library)) for of_one_library in zip(*draws, strict=True)] == [3, 3, 3]


@ON_EACH_WORKER
def test_a_seed_set_in_the_job_holds_for_that_job_alone(rig):
    seeded = result(rig, "training_torch:draw", 7)
    after_first = result(rig, "training_torch:draw")

    assert result(rig, "training_torch:draw", 7) == seeded
    assert not set(result(rig, "training_torch:draw")) & {*seeded, *after_first}


@ON_EACH_WORKER
def test_a_training_interrupted_twice_ends_with_the_same_weights(rig):
    record = rig.wait(submit(rig, "training_torch:train", [5, 12], retry_on={"aborted": 2}))

    assert [(one.state, one.progress.step) for one in record.attempts] == [
        ("aborted", 5),
        ("aborted", 12),
        ("succeeded", 20),
    ]
    assert rig.lines(record.id) == list(range(1, 21))
    assert rig.result(record.id) == result(rig, "training_torch:train", [])


@ON_EACH_QUEUE
def test_torchrun_is_counted_whole_and_each_rank_hears_the_stop(rig):
    job_id = submit(rig, "training_torch:launch_ranks", 500, grace=PATIENCE)
    ranks = [psutil.Process(rig.noted(f"{job_id}-ready", count)) for count in (1, 2)]
    launcher = ranks[0].parent()
    family = [*ranks, launcher, launcher.parent()]
    listening = [one.laddr.ip for each in family for one in each.net_connections() if one.status == "LISTEN"]
    private = sum(rank.memory_info().rss - rank.memory_info().shared for rank in ranks)
    assert private > 2 * 500 * jobs.MIB
    rig.reached(job_id, lambda record: (record.peak_memory or 0) >= private)

    rig.client.cancel(job_id)
    record = rig.wait(job_id)

    assert (record.state, record.forced) == ("killed-by-user", False)
    assert "stopped by itself" in record.message
    assert sorted(rig.lines(f"{job_id}-told")) == [0, 1]
    assert not any(is_alive(process.pid) for process in family)
    assert set(listening) == {"127.0.0.1"}


def test_without_jobguard_a_fork_after_a_parallel_operation_hangs():
    code = (
        "import os, signal; from tests.apps.training_warm import add_in_parallel\n"
        "if not os.fork(): signal.alarm(3); add_in_parallel(); os._exit(0)\n"
        "print(os.waitstatus_to_exitcode(os.wait()[1]))"
    )
    control = subprocess.run([sys.executable, "-c", code], env=clean_environment(), capture_output=True, text=True)

    assert control.stdout.split() == [str(-signal.SIGALRM)], control.stderr


@pytest.mark.parametrize(("preloaded", "spawned"), [("tests.apps.training_warm", True), ("torch", False)])
def test_a_stock_rq_worker_that_loaded_torch_but_not_jobguard_spawns_if_it_must(make_rig, preloaded, spawned):
    rig = make_rig("rq-stock")
    rig.start_worker("--config", preloaded)

    assert result(rig, "training_state:was_spawned") == spawned
    assert result(rig, "training_warm:add_in_parallel") == SUM


def test_a_seed_set_as_a_stock_work_horse_imports_the_job_holds(make_rig):
    rig = make_rig("rq-stock")
    rig.start_worker("--config", "torch", TEST_PRELOAD="tests.apps.training_seeded")

    assert result(rig, "training_torch:draw") == result(rig, "training_torch:draw", 7)
