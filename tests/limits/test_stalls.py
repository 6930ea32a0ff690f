"""`stall_timeout`."""

import pytest

from tests.limits import jobs

WAITS_FOR_STACK = "from jobguard._process.ending import stopping; stopping._LOOKS_FOR_STACK = 250"


def test_progress_or_output_from_any_process_keeps_a_job_alive(start):
    worker = start()

    active = [worker.submit(jobs.keep_active, how, 6, stall_timeout=4) for how in ("progress", "output", "child")]

    assert [job.wait().state for job in active] == ["succeeded"] * 3


# To the guardian, a sleep is the same as a pause of its container. It lets the job go on two samples later.
PAUSES_IN_A_SAMPLE = """
import itertools, pathlib, time
from jobguard._process.watching.memory_watch import MemoryWatch
sample, count = MemoryWatch._sample, itertools.count()
def pausing(self, now):
    number = next(count) if self.limits.stall_timeout else None
    if number == 0:
        time.sleep(4.5)
    if number == 2:
        pathlib.Path("go").touch()
    return sample(self, now)
MemoryWatch._sample = pausing
"""


def test_a_pause_that_begins_while_memory_is_sampled_is_no_stall(start):
    assert start(setup=PAUSES_IN_A_SAMPLE).run(jobs.hold, stall_timeout=4).ending == ("succeeded", None)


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


# By both of the guardian's clocks, each reading of the job's memory takes a minute.
SLOW_READINGS = """
import time, types
from jobguard._process.watching import footprint, time_limits, watch
spent, read = [0], footprint.Footprint.read

def read_slowly(*args):
    spent[0] += 60
    return read(*args)

footprint.Footprint.read = read_slowly
clocks = {name: lambda name=name: getattr(time, name)() + spent[0] for name in ("monotonic", "thread_time")}
watch.time = time_limits.time = types.SimpleNamespace(**clocks)
"""


def test_the_time_that_the_guardian_takes_to_measure_a_job_does_not_pass_for_a_pause(start):
    end = start(setup=SLOW_READINGS).run(jobs.deadlock, stall_timeout=600, max_runtime=6000)

    assert end.ending == ("timeout", "stalled")
