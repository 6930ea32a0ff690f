"""A lack of GPU memory in a process that the job started. The errors are raised by hand, under real launchers."""

import importlib.util
import json
import shlex
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobguard._process.ending.ranks import gpu_error_in, gpu_error_quoted_by
from tests.limits import rank

NCCL = (
    "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, unhandled cuda error\n"
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
)
FULL = f"torch.OutOfMemoryError: {rank.FULL}"
FROM = "\nThe above exception was the direct cause of the following exception:\n\n"
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"


def printed(error, prefix="", outermost="<module>"):
    text = f'Traceback (most recent call last):\n  File "train.py", line 9, in {outermost}\n    step()\n{error}\n'
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def interleaved(*texts):
    return "".join(line for lines in zip(*(text.splitlines(True) for text in texts), strict=True) for line in lines)


@pytest.mark.parametrize(
    ("launch", "needs", "certainty"),
    [
        (rank.torchrun, "torch", "probable"),
        (rank.accelerate, "accelerate", "probable"),
        (rank.spawn, "torch", "certain"),
        (rank.captured, "subprocess", "certain"),
        (rank.exits_alike, "subprocess", "probable"),
    ],
)
def test_a_rank_that_runs_out_ends_the_job_as_oom_and_one_with_a_bug_does_not(start, launch, needs, certainty):
    if not importlib.util.find_spec(needs):
        pytest.skip(f"needs {needs}")
    worker = start()

    end = worker.run(launch, "full")
    assert (end.ending, end.evidence.certainty) == (("oom", "gpu"), certainty)
    assert rank.FULL in end.message

    assert worker.run(launch, "bug").state == "failed"


@pytest.mark.parametrize(
    ("fault", "rest", "ending"),
    [
        ("full", "", ("oom", "gpu")),
        ("full", "2>&1", ("oom", "gpu")),
        ("full", "|| { seq 20000; false; }", ("oom", "gpu")),
        ("full", "|| true", ("succeeded", None)),
        ("exit", "", ("failed", "exit-code")),
    ],
)
def test_a_command_is_judged_by_the_error_that_it_died_of(start, fault, rest, ending):
    assert start().run(f"{shlex.join([sys.executable, rank.__file__, fault])} {rest}").ending == ending


@pytest.mark.parametrize(("then", "state"), [("returns", "succeeded"), ("raises", "failed")])
def test_a_job_that_outlives_such_a_process_has_its_own_ending(start, then, state):
    assert start().run(rank.carries_on, then).state == state


@pytest.mark.parametrize(
    "output",
    [
        printed(FULL, "[default1]:[rank1]: "),
        printed(FULL).partition("\n")[2],
        printed(NCCL + "Cuda failure 2 'out of memory'", "[rank3]: "),
        printed("ValueError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes."),
        printed(FULL, outermost="train") + FROM + printed("RuntimeError: the step failed"),
        printed(FULL, "[rank1]: ") + printed(NCCL + "socketProgress: closed", "[rank0]: "),
        interleaved(printed(FULL, "[rank1]: "), printed("RuntimeError: Connection closed by peer", "[rank0]: ")),
    ],
)
def test_the_error_is_found_among_what_ranks_print(output):
    assert gpu_error_in(output)


@pytest.mark.parametrize(
    "output",
    [
        f"WARNING: {FULL}\n{FULL}\n",
        printed(FULL, outermost="find_batch_size"),
        (printed(FULL, outermost="step") * 2).partition("\n")[2],
        printed(FULL) + DURING + printed("KeyError: 'label'"),
        printed(FULL, "[rank1]: ") + printed("KeyError: 'after a restart'", "[rank0]: "),
        printed(f"AssertionError: expected {rank.FULL}"),
        printed("RuntimeError: bad shape") + f"hint: {rank.FULL}\n",
        printed(NCCL + "Cuda failure 1 'invalid argument'"),
    ],
)
def test_a_mention_of_the_error_is_not_a_death_of_it(output):
    assert gpu_error_in(output) is None


@given(st.lists(st.sampled_from((printed(NCCL) + FROM + printed("type: x", "[a]:")).splitlines()) | st.text()))
def test_any_output_can_be_read(lines):
    assert gpu_error_in("\n".join(lines)) is None


def test_a_launcher_in_the_jobs_own_process_quotes_what_a_rank_recorded(tmp_path):
    errors = pytest.importorskip("torch.distributed.elastic.multiprocessing.errors")
    extra = {"py_callstack": printed(FULL, outermost="wrapper"), "timestamp": "1"}
    (file := tmp_path / "error.json").write_text(json.dumps({"message": {"message": FULL, "extraInfo": extra}}))

    error = errors.ChildFailedError("train", {1: errors.ProcessFailure(1, 1234, 1, str(file))})

    assert gpu_error_quoted_by(error) == FULL
