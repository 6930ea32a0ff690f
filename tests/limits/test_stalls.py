"""`stall_timeout`."""

import pytest

from tests.limits import jobs

WAITS_FOR_STACK = "from jobguard._process.ending import stopping; stopping._LOOKS_FOR_STACK = 250"


def test_progress_or_output_from_any_process_keeps_a_job_alive(start):
    worker = start()

    active = [worker.submit(jobs.keep_active, how, 6, stall_timeout=4) for how in ("progress", "output", "child")]

    assert [job.wait().state for job in active] == ["succeeded"] * 3


def test_a_stall_records_the_stack_of_every_thread(start):
    end = start(setup=WAITS_FOR_STACK).run(jobs.deadlock, stall_timeout=3)

    assert end.ending == ("timeout", "stalled")
    assert "in deadlock" in end.evidence.stack
    assert "in stuck_in_a_thread" in end.evidence.stack


@pytest.mark.parametrize("crowd", [24, 90, 150])
def test_the_frames_that_stalled_are_kept_among_any_number_of_threads(start, crowd):
    end = start(setup=WAITS_FOR_STACK).run(jobs.stall_in_a_crowd, crowd, stall_timeout=3)

    stack = end.evidence.stack
    assert end.ending == ("timeout", "stalled")
    assert "in wait_for_the_batch" in stack.partition("Current thread")[2].splitlines()[1]
    assert "in fetch_a_batch" in stack
    assert len(stack) <= 8000
