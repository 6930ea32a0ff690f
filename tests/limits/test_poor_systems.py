"""The guardian on a system that refuses it things, or misinforms it."""

import mmap
import os

from jobguard._process import inspection, linux
from tests.limits import jobs
from tests.limits.jobs import MIB
from tests.support.waiting import is_alive

NO_THREADS_IN_GUARDIANS = """
import os, threading
start, worker = threading.Thread.start, os.getpid()
def refusing(thread):
    if os.getpid() != worker and not os.path.exists("threads-again"):
        jobs.publish("refused", True)
        raise RuntimeError("can't start new thread")
    start(thread)
threading.Thread.start = refusing
"""


def test_running_out_of_threads_costs_neither_the_job_nor_its_output(start):
    worker = start(setup=NO_THREADS_IN_GUARDIANS)
    job = worker.submit("echo before; while [ ! -e go ]; do sleep 0.05; done; echo after")
    worker.heard("refused")
    worker.heard("0.news")

    worker.release("threads-again")
    worker.release()

    end = job.wait()
    assert (end.ending, end.evidence.stdout) == (("succeeded", None), "before\nafter\n")


def test_with_no_subreaper_a_process_that_was_seen_is_still_cleared(start):
    setup = "from jobguard._process import linux, inspection; linux.become_subreaper = lambda: False"
    worker = start(setup=f"{setup}; inspection.Abilities.children = False")
    job = worker.submit(f"setsid sleep {jobs.LONGEST} & echo $! >p; mv p pid; until [ -e go ]; do sleep 0.05; done")
    pid = worker.heard("pid")
    job.shows(lambda evidence: pid in [process.pid for process in evidence.processes])

    worker.release()

    assert job.wait().ending == ("succeeded", None)
    assert not is_alive(pid)


def test_a_sum_that_has_missed_a_mapping_is_read_again(monkeypatch):
    """As Linux 6.1 can give one. The kernel here is made to, by answering first with a sum from before the mapping."""
    path, read = f"/proc/{os.getpid()}/smaps_rollup", linux.read
    stale = [read(path)]
    with mmap.mmap(-1, 200 * MIB, flags=mmap.MAP_PRIVATE) as mapping:
        mapping[:: mmap.PAGESIZE] = bytes(len(mapping) // mmap.PAGESIZE)
        mapping.madvise(mmap.MADV_FREE)
        monkeypatch.setattr(linux, "read", lambda asked: stale.pop() if asked == path and stale else read(asked))

        assert inspection.share(os.getpid()).lazily_freed > 100 * MIB
