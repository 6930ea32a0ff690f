"""The advice for records that are made up. tests/cli/test_resume_and_limit.py follows it with real jobs."""

import shlex
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import pytest

from jobguard import JobRecord, State
from jobguard._model.records import Attempt, CancelRequest, Change, Evidence, HookStatus, Progress
from jobguard._model.units import parse_size
from jobguard._present import advice, explain
from jobguard._present.circumstances import Circumstances

MIB = 1 << 20
START = datetime(2026, 1, 1, tzinfo=timezone.utc)
LATER = START + timedelta(days=1)
LIMIT = 200 * MIB

LEAK = [(t, (100 + t) * MIB) for t in range(101)]
SPIKE = [*((t, 60 * MIB) for t in range(100)), (100, LIMIT)]
LEVEL = [*((t, 190 * MIB) for t in range(100)), (100, LIMIT)]
CLIMB = [(t / 100, 10 * t * MIB) for t in range(21)]


def attempt(state="oom", reason="limit", *, host="gpu-1", step=None, took=100, **evidence):
    progress, ended = None if step is None else Progress(step, 100), START + timedelta(seconds=took)
    ended = ended if State(state).terminal else None
    return Attempt(1, State(state), reason, "It ended.", host, START, ended, progress, Evidence(**evidence))


def oom(curve, **more):
    return attempt(memory_limit=LIMIT, peak_memory=LIMIT, memory_curve=curve, **more)


def raised(error, **more):
    return attempt("failed", "exception", stack=f'Traceback:\n  File "train.py"\n    step()\n{error}', **more)


def record(*attempts, **fields):
    last, numbered = attempts[-1], tuple(replace(one, number=n) for n, one in enumerate(attempts, 1))
    job = JobRecord("7", "train", "gpu", last.state, last.reason, peak_memory=last.evidence.peak_memory)
    return replace(job, attempts=numbered, **fields)


def next_step(job):
    step = advice.for_job(job)
    return step and step.text


def advised(job, **known):
    return advice.for_job(job, Circumstances(**{"can_resume": True, "can_limit": True, **known}))


@pytest.mark.parametrize(
    ("ended", "words"),
    [
        (attempt("oom", "kernel", container_limit=512 * MIB), "container more than 512 MiB"),
        (attempt("oom", "gpu"), "nvidia-smi"),
        (attempt("oom", "gpu", gpu_memory_limit=4 << 30, peak_gpu_memory=5 << 30), "max_gpu_memory (try 7GiB)"),
        (attempt("oom", "shared-memory"), "--shm-size"),
        (attempt("oom", "soft-limit", peak_memory=LIMIT, memory_curve=LEVEL), "soft_max_memory (try 300MiB)"),
        (attempt("timeout", "runtime", step=25), "max_runtime (try 10m)"),
        (attempt("timeout", "stalled"), "stall_timeout"),
        (attempt("failed", "exit-code", exit_code=127), "PATH"),
        (attempt("killed-by-user", "stop-command"), "send_stop_job_command"),
        (attempt("killed-by-user", "cancel", forced=True), "should_stop"),
        (attempt("aborted", "signal", sender="cron (pid 3, uid 0)"), "why cron"),
        (attempt("aborted", "signal", sender="the terminal", signal="SIGHUP"), "To outlive the terminal"),
        (attempt("aborted", "signal", sender="the terminal", exit_code=0), "If its terminal was closed"),
        (attempt("aborted", "worker-lost"), "logs of gpu-1"),
        (attempt("aborted", "worker-lost", container_limit=100, container_memory=97), "OOMKilled"),
    ],
)
def test_the_next_step_fits_the_evidence(ended, words):
    assert words in next_step(record(ended))


def test_there_is_no_next_step_unless_something_is_wrong():
    success = record(attempt("succeeded", None))

    assert next_step(success) is None
    assert next_step(record(attempt("killed-by-user", "cancel"))) is None
    assert next_step(record(attempt("aborted", "signal", sender="the terminal", signal="SIGINT"))) is None
    assert "on_end" in next_step(replace(success, hook=HookStatus("failed", 4, "It raised.")))
    assert "gpu-1" in next_step(replace(record(attempt("running", None)), unresponsive=True))


@pytest.mark.parametrize(
    ("ended", "words", "limit"),
    [
        (oom(LEAK, step=25), "as a leak does", "630MiB"),  # it would end at 500 MiB
        (oom(LEAK), "may also have been loading", "400MiB"),
        (oom(SPIKE), "a spike and no leak", "800MiB"),
        (oom(LEVEL), "no sign of a leak", "300MiB"),
        (oom(CLIMB), "still climbing", "800MiB"),
    ],
)
def test_a_new_memory_limit_follows_from_the_curve(ended, words, limit):
    step = advised(record(ended))

    assert words in step.text
    assert str(step).endswith(f"\njobguard resume 7 --max-memory {limit}")


def test_a_new_limit_covers_the_tasks_successes():
    large, small = (record(attempt("succeeded", None, took=1000, peak_memory=size * MIB)) for size in (2000, 20))

    assert advised(record(oom(CLIMB)), successes=[small, large]).options == {"max_memory": "2500MiB"}
    assert "see what differs" in advised(record(oom(CLIMB)), successes=[small]).text
    assert parse_size(advised(record(oom(LEAK)), successes=[small]).options["max_memory"]) > 1100 * MIB
    assert advised(record(attempt("timeout", "runtime")), successes=[small]).options == {"max_runtime": "25m"}


def test_a_new_limit_fits_a_host():
    job = record(oom(CLIMB))

    assert advised(job, host_memory=505 * MIB, most_memory=505 * MIB).options == {"max_memory": "500MiB"}
    assert advised(job, host_memory=500 * MIB, most_memory=900 * MIB).options["needs_memory"] == "800MiB"
    assert advised(job, overrides={"needs_memory": LIMIT}).options["needs_memory"] == "800MiB"
    assert advised(job, host_memory=LIMIT, most_memory=LIMIT).command == ()


@pytest.mark.parametrize(
    ("ended", "option", "too_little", "ample"),
    [
        (attempt("timeout", "runtime"), "max_runtime", 110, 48 * 3600),
        (attempt("oom", "gpu", gpu_memory_limit=LIMIT, peak_gpu_memory=LIMIT + 1), "max_gpu_memory", LIMIT, 9 * LIMIT),
        (attempt("oom", "soft-limit", peak_memory=LIMIT, memory_curve=LEVEL), "soft_max_memory", LIMIT, 9 * LIMIT),
        (oom(LEVEL), "max_memory", LIMIT, 9 * LIMIT),
    ],
)
def test_a_limit_that_was_raised_during_the_grace_is_not_lowered_again(ended, option, too_little, ample):
    assert option in advised(record(ended), overrides={option: too_little}).options
    for value, words in ((ample, "raised to"), (None, "lifted")):
        step = advised(record(ended), overrides={option: value})
        assert f"{option} has since been {words}" in step.text
        assert step.command_line == "jobguard resume 7"


def test_rounding_to_fit_a_host_lowers_no_limit():
    size = 4200 * MIB
    hard = record(attempt(memory_limit=size, peak_memory=size))
    soft = record(attempt("oom", "soft-limit", memory_limit=8000 * MIB, peak_memory=size))

    assert advised(hard, most_memory=5000 * MIB).options == {}
    assert advised(soft, most_memory=6000 * MIB).options == {}
    assert advised(soft, most_memory=8100 * MIB).options == {"soft_max_memory": "6GiB"}
    over = record(attempt("oom", "soft-limit", memory_limit=7300 * MIB, peak_memory=size))
    assert advised(over, most_memory=8100 * MIB).options == {"soft_max_memory": "6GiB"}


def test_an_option_that_is_set_is_not_proposed():
    lost, shut_down = (record(attempt("aborted", why)) for why in ("worker-lost", "worker-shutdown"))
    soft = attempt("oom", "soft-limit", peak_memory=LIMIT, memory_curve=LEAK)
    cases = [
        (lost, "retry_on", {"retry_on": {"aborted": 1}}),
        (record(raised("ValueError: no")), "retry_on", {"retry_on": {"failed": 1}}),
        (record(soft, remembered={"step": 1}), "retry_on", {"retry_on": {"oom": 1}}),
        (record(oom(CLIMB)), "retry_on", {"retry_on": {"oom": 1}}),
        (record(oom(CLIMB)), "grow_memory_to", {"retry_on": {"oom": 1}, "grows": True}),
        (shut_down, "on_shutdown", {"requeues": True}),
        (shut_down, "on_shutdown", {"is_command": True}),
    ]
    for job, option, known in cases:
        assert option in advised(job).text
        assert option not in advised(job, **known).text
        assert option not in advised(job, **known).options

    assert advised(lost, retry_on={"oom": 1}).options == {"retry_on": "oom=1,aborted=3"}
    assert advised(record(oom(CLIMB)), grows=True).options["retry_on"] == "oom=2"


@pytest.mark.parametrize(
    ("ended", "words"),
    [
        (raised("RuntimeError: CUDA error: uncorrectable ECC error encountered"), "jobguard drain gpu-1"),
        (raised("DistBackendError: NCCL error in: x.cpp:1, unhandled system error"), "network of gpu-1"),
        (raised("ChildFailedError:", stderr="NCCL error\nCUDA error: uncorrectable NVLink error"), "its driver"),
        (attempt("crashed", "abort", stderr="Watchdog caught collective operation timeout"), "NCCL lost"),
        (attempt("failed", "exit-code", stderr="RuntimeError: No CUDA GPUs are available"), "found no GPU"),
        (raised("RuntimeError: CUDA error: device-side assert triggered"), "CUDA_LAUNCH_BLOCKING"),
    ],
)
def test_a_gpu_error_is_laid_at_the_right_door(ended, words):
    step = advised(record(ended))

    assert words in step.text
    assert "Fix the exception" not in step.text
    assert step.command_line == "jobguard resume 7"


def test_a_host_is_not_blamed_on_weak_grounds():
    nccl = "RuntimeError: NCCL error: remote process exited"

    assert "on 2 hosts" in advised(record(raised(nccl), raised(nccl, host="gpu-2"))).text
    assert "Fix the exception" in advised(record(raised("    log('uncorrectable ECC')\nKeyError", stderr=nccl))).text
    assert "Fix the exception" in advised(record(raised("NCCL error in: x.cpp:1, invalid usage"))).text


def test_a_command_is_given_only_where_it_would_work():
    job = record(oom(LEVEL))

    assert advised(job, can_resume=False).command == ()
    assert advised(job, can_resume=False, is_command=True).text.endswith("Run it again with --max-memory 300MiB.")
    assert advised(record(attempt("failed", "bad-options"))).command == ()
    assert advised(replace(job, state=State.QUEUED)).command_line == "jobguard limit 7 --max-memory 300MiB"
    assert advised(replace(job, state=State.QUEUED), overrides={"max_memory": 2 * LIMIT}).command == ()
    stopping = record(attempt("stopping", None))
    assert advised(stopping).command == ()
    cancelled = replace(stopping, cancel=CancelRequest("ana", None, None, START))
    assert advised(cancelled).command_line == "jobguard cancel 7 --grace 0"
    odd = "-a 'b' $(c);"
    assert shlex.split(advised(replace(job, id=odd)).command_line)[2:] == ["--max-memory", "300MiB", "--", odd]


def test_a_running_job_is_warned_of_its_limit():
    growing = attempt("running", None, memory=195 * MIB, memory_limit=LIMIT, memory_curve=LEAK)
    retry = record(attempt("timeout", "runtime", step=25), attempt("running", None))
    change = Change("limit", {"max_runtime": 500}, "ana", "laptop", LATER)

    assert advised(record(growing)).command_line == "jobguard limit 7 --max-memory 300MiB"
    assert advised(record(growing), most_memory=255 * MIB).options == {"max_memory": "250MiB"}
    assert advised(record(replace(growing, evidence=replace(growing.evidence, memory_curve=LEVEL)))) is None
    assert advised(retry).command_line == "jobguard limit 7 --max-runtime 10m"
    assert advised(replace(retry, changes=(change,))) is None
    assert ("Time", "has run 1 d") in explain.evidence(retry, LATER)


def test_each_attempt_has_its_own_advice_and_none_is_said_twice():
    lost = attempt("aborted", "worker-lost")

    job = record(lost, lost, oom(SPIKE), raised("ValueError: no"))

    text = explain.as_text(job) + next_step(job)

    assert [text.count(words) for words in ("orchestrator", "a spike", "Fix the exception")] == [1, 1, 1]
    assert text.index("Attempt 2") < text.index("orchestrator") < text.index("Attempt 3") < text.index("a spike")


def test_no_command_is_named_where_the_queues_own_limit_is_in_the_way():
    said = advised(record(attempt("timeout", "runtime", step=25, queue_runtime_limit=100)))

    assert ("own time limit is 100 s" in said.text, "(try 10m)" in said.text, said.command) == (True, True, ())
    assert advised(record(attempt("timeout", "runtime", step=25, queue_runtime_limit=600))).command


def test_a_running_job_that_is_going_to_run_out_of_time_is_given_more():
    job, now = record(attempt("running", None, step=95, runtime_limit=9800)), START + timedelta(seconds=9500)

    assert advised(job, now=now).command_line == "jobguard limit 7 --max-runtime 171m"
    assert advised(job, now=now, overrides={"max_runtime": 10_260}) is None
    assert advised(job, now=START + timedelta(seconds=9000)) is None


@pytest.mark.parametrize("queue_limit", [None, 100])
def test_a_total_that_stands_for_no_end_is_not_forecast_from(queue_limit):
    ended = replace(attempt("timeout", "runtime", queue_runtime_limit=queue_limit), progress=Progress(100, 10**9))

    assert "(try 4m)" in advised(record(ended)).text


def test_a_later_attempt_that_has_no_evidence_is_not_taken_to_have_no_limit():
    job = record(oom(LEVEL), attempt("running", None))

    assert "lifted" not in advice.for_attempt(job.attempts[0], job)
    assert advised(job).command == ("jobguard", "limit", "7", "--max-memory", "300MiB")


@pytest.mark.parametrize("limit_now", [86400, None])
def test_a_running_retry_whose_task_has_been_given_longer_is_not_told_to_lower_that(limit_now):
    before = attempt("timeout", "runtime", runtime_limit=100, peak_memory=LIMIT)

    assert advised(record(before, attempt("running", None, runtime_limit=limit_now, peak_memory=LIMIT))) is None


def test_the_soft_limit_rises_with_the_hard_one():
    options = advised(record(oom(CLIMB, soft_memory_limit=150 * MIB))).options

    assert options == {"max_memory": "800MiB", "soft_max_memory": "600MiB"}


def test_a_job_that_is_given_more_than_its_room_needs_more_too():
    soft = attempt("oom", "soft-limit", peak_memory=LIMIT, memory_curve=CLIMB)
    share = attempt("oom", "gpu", gpu_memory_limit=20 << 30, peak_gpu_memory=21 << 30)

    assert advised(record(soft), host_memory=500 * MIB).options["needs_memory"] == "800MiB"
    assert advised(record(share), gpu_share=0.25).options == {"max_gpu_memory": "30GiB", "needs_gpus": "0.4"}


@pytest.mark.parametrize(("step", "rest"), [(51, "98 s"), (75, "100 s")], ids=["began again", "went on"])
def test_the_pace_of_a_retry_allows_for_steps_that_it_has_done_again(step, rest):
    attempts = attempt("crashed", None, step=50), attempt("timeout", "runtime", step=step)

    assert f"would take about {rest}" in advised(record(*attempts, remembered={"run": "a"})).text
