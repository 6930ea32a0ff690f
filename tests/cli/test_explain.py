from dataclasses import replace

import pytest

from jobguard import JobRecord, State
from jobguard._cli import table
from jobguard._cli.terminal import Terminal
from jobguard._model.placing import Ledger, Machine, Needs
from jobguard._model.records import Attempt, Evidence, Progress
from jobguard._model.states import Ending
from jobguard._present import excerpts, explain, waiting
from jobguard._present import text_chart as chart
from jobguard._present.attempts import clearing_memory
from jobguard._present.comparison import comparison

MIB = 1 << 20


def attempt(state="oom", reason="limit", *, host="gpu-1", step=None, **evidence):
    progress = None if step is None else Progress(step, 100)
    return Attempt(1, State(state), reason, "It ended.", host, progress=progress, evidence=Evidence(**evidence))


def record(*attempts):
    last = attempts[-1]
    return JobRecord("7", "train", "gpu", last.state, last.reason, last.message, attempts=attempts)


def test_attempts_are_called_alike_only_when_they_are():
    first = attempt(step=40, peak_memory=100 * MIB)

    assert comparison(record(first, attempt("succeeded", None))) == []
    assert comparison(record(first, attempt(step=42, peak_memory=104 * MIB))) == [
        "Both attempts ended the same way: oom (limit).",
        "Both attempts died at about the same step, 40 to 42.",
        "Both attempts ran on the same host, gpu-1.",
        "Both attempts had about the same peak memory, 104 MiB.",
    ]
    unlike = comparison(record(first, attempt("crashed", "segfault", host="gpu-2", step=9, peak_memory=MIB)))
    assert len(unlike) == 3
    assert all("different" in line for line in unlike)


@pytest.mark.parametrize("ending", [("killed-by-user", "cancel"), ("aborted", "worker-shutdown")])
def test_an_attempt_that_was_only_stopped_is_not_compared(ending):
    failed, stopped = attempt(step=40), attempt(*ending, host="gpu-2", step=41)

    assert comparison(record(failed, stopped)) == []
    assert "Both attempts that went wrong ran on the same host, gpu-1." in comparison(record(failed, stopped, failed))


def test_the_plain_text_has_every_part_and_no_control_characters():
    ended = attempt(host="gpu\x1b[2J-1", peak_memory=MIB, memory_limit=2 * MIB, stdout="out\x07\n", stderr="err\n")

    text = explain.as_text(replace(record(ended, ended), stack="Traceback\nValueError: no"))

    assert text.startswith("Job train[7]: oom (limit)\nIt ended.\n")
    for part in ("peak 1 MiB of its 2 MiB limit (50%)", "same host", "  out", "  err", "ValueError"):
        assert part in text
    assert text.replace("\n", "").isprintable()


def test_a_shortened_stack_keeps_the_innermost_frame_of_the_thread_that_crashed():
    frames = "".join(f'  File "outer.py", line {n} in caller\n' for n in range(30))
    dump = f"Thread 0x1 (most recent call first):\n{frames}\nCurrent thread 0x2 (most recent call first):\n  culprit\n"

    assert "  culprit" in excerpts.stack_lines(dump + frames, 4)
    assert excerpts.stack_lines(f"Traceback (most recent call last):\n{frames}ValueError", 4)[-1] == "ValueError"


def test_a_shortened_traceback_keeps_an_exception_that_has_a_cpp_stack():
    python = "".join(f'  File "train.py", line {n}, in step\n' for n in range(30))
    cpp = "".join(f"frame #{n}: c10::Error::Error() + 0x57 (0x7f2a in libc10.so)\n" for n in range(30))
    heading = "Exception raised from check at CUDAException.cpp:43 (most recent call first):"
    stack = f"Traceback (most recent call last):\n{python}RuntimeError: CUDA error\n{heading}\n{cpp}"

    assert excerpts.stack_lines(stack, 3) == ["...", '  File "train.py", line 29, in step', "RuntimeError: CUDA error"]
    assert excerpts.stack_lines(stack, 200) == stack.splitlines()


def test_the_chart_loses_no_spike():
    curve = [(second, 100 if second == 501 else 10) for second in range(1000)]

    limit, *rows, _ = (line.plain for line in chart.draw(curve, 100, width=60, rows=4, ascii_only=True))

    assert limit.count("#") == rows[0].count("#") == 1
    assert len(limit) <= 60


def row(job):
    return table.rows([job], Terminal())[1].plain


def test_a_row_has_the_step_as_the_job_worded_it():
    assert "end of epoch 3/100" in row(replace(record(attempt()), progress=Progress("end of epoch 3", 100)))


def test_the_row_of_a_job_that_waits_for_its_retry_has_no_memory():
    ended = record(attempt(peak_memory=100 * MIB))

    assert "100 MiB" in row(ended)
    assert "MiB" not in row(replace(ended, state=State.QUEUED))


def test_an_id_keeps_its_spaces_and_stays_on_one_line():
    for job_id in ("a  b", "a \nb"):
        job = replace(record(attempt()), id=job_id)

        assert (explain.title(job), row(job)[:4]) == ("train[a  b]", "a  b")


def test_memory_is_cleared_of_blame_only_well_below_its_limit():
    def said(peak):
        ending = Ending(State.KILLED_BY_USER, "revoke", "Revoked.")
        return clearing_memory(ending, {"peak_memory": peak * MIB, "memory_limit": 100 * MIB}).message

    assert said(50) == "Revoked. Memory was not the cause: it peaked at 50 MiB of its 100 MiB limit."
    assert said(99) == "Revoked. Memory peaked at 99 MiB of its 100 MiB limit."


@pytest.mark.parametrize(("count", "words"), [(4, "1 more host could"), (5, "2 more hosts could")])
def test_the_hosts_that_a_wait_does_not_name_are_counted(count, words):
    hosts = [waiting.Candidate(Machine((), MIB), Ledger(f"gpu-{n}", 0)) for n in range(count)]

    assert words in waiting.explain("run", Needs(memory=MIB), hosts)
