"""A job that maps, unmaps and forks while it is being measured is not found over a limit that it keeps to."""

import mmap
import os
import subprocess
import sys
from subprocess import PIPE

import psutil
import pytest

from jobguard._process import inspection, linux
from jobguard._process.watching import container, memory
from tests.limits.bench import until
from tests.limits.jobs import MIB

pytestmark = pytest.mark.skipif(not inspection.Abilities.rollup, reason="needs smaps_rollup")


def is_over(pids, limit):
    """With an exact reading, which a guardian takes only now and then."""
    meter = memory.Meter(pids[0])
    meter._inherited, meter._exact_at = inspection.Resident(0, 0), -1e9  # they are no forks of this process
    return meter.read(pids, limit).over


class Puppet(subprocess.Popen):
    """A Python that runs each line that it is given. `file` is a segment of shared memory."""

    def __init__(self, file=0):
        code = f"import mmap, os, sys\nfile = {file}\nfor line in sys.stdin: exec(line); print(flush=True)"
        super().__init__([sys.executable, "-c", code], stdin=PIPE, stdout=PIPE, bufsize=0, pass_fds=[file])

    def do(self, line):
        self.stdin.write(f"{line}\n".encode())
        assert self.stdout.readline()


ATTACH, DETACH = "view = mmap.mmap(file, 0); view[:: mmap.PAGESIZE]", "view = None"


@pytest.fixture
def segment():
    with open(os.memfd_create("data set"), "wb") as file:
        file.truncate(70 * MIB)
        yield file.fileno()


def around_each(monkeypatch, path, before, after):
    read = linux.read

    def reading(asked):
        if asked != path:
            return read(asked)
        before()
        text = read(asked)
        after()
        return text

    monkeypatch.setattr(linux, "read", reading)


def test_a_second_view_of_a_segment_that_is_closed_in_mid_reading_does_not_count(monkeypatch, segment):
    with Puppet(segment) as job:
        job.do(f"{ATTACH}; first = view; {ATTACH}")
        around_each(monkeypatch, f"/proc/{job.pid}/smaps", lambda: job.do(DETACH), lambda: job.do(ATTACH))

        assert (is_over([job.pid], 100 * MIB), is_over([job.pid], 60 * MIB)) == (False, True)


def test_a_segment_that_processes_attach_to_in_turn_counts_once(monkeypatch, segment):
    def hand_over(giver, taker):
        giver.do(DETACH)
        taker.do(ATTACH)

    with Puppet(segment) as one, Puppet(segment) as other:
        hand_over(other, one)
        around_each(monkeypatch, f"/proc/{one.pid}/smaps_rollup", lambda: hand_over(other, one), lambda: None)
        around_each(monkeypatch, f"/proc/{other.pid}/smaps_rollup", lambda: hand_over(one, other), lambda: None)

        assert [is_over([one.pid, other.pid], limit * MIB) for limit in (110, 60)] == [False, True]


@pytest.mark.parametrize("does_fork_stay", [True, False])
def test_lazily_freed_memory_does_not_count_when_the_job_forks_in_mid_reading(monkeypatch, does_fork_stay):
    fork = "reader, writer = os.pipe(); child = os.fork() or (os.close(writer), os.read(reader, 1), os._exit(0))"
    then = "pass" if does_fork_stay else "os.close(writer); os.waitpid(child, 0)"
    with Puppet() as job:
        job.do("freed = mmap.mmap(-1, 160 << 20, flags=mmap.MAP_PRIVATE); freed.write(bytes(len(freed)))")
        job.do("freed.madvise(mmap.MADV_FREE)")
        around_each(monkeypatch, f"/proc/{job.pid}/smaps", lambda: job.do(fork), lambda: job.do(then))

        share = inspection.share(job.pid)

        job.do("assert child")
    assert share.anonymous - share.lazily_freed < 20 * MIB


def test_nor_does_it_count_when_fewer_forks_share_it_than_share_the_heap_beside_it():
    # A fork that touches too few pages would pass for a vfork.
    fork = "os.fork() or (os.urandom(1 << 20), os.close(writer), os.read(reader, 1), os._exit(0))"
    with Puppet() as job:
        job.do("reader, writer = os.pipe(); heap = mmap.mmap(-1, 300 << 20, flags=mmap.MAP_PRIVATE)")
        job.do(f"heap[: 100 << 20 : mmap.PAGESIZE] = bytes((100 << 20) // mmap.PAGESIZE); [{fork} for _ in range(4)]")
        job.do("heap[100 << 20 :: mmap.PAGESIZE] = bytes((200 << 20) // mmap.PAGESIZE)")
        job.do(f"heap.madvise(mmap.MADV_FREE, 100 << 20); {fork}")
        pids = [job.pid, *inspection.descendants(job.pid)]
        until(lambda: all(inspection.identity(pid).faults > 256 for pid in pids), "the forks to touch their pages")

        assert [is_over(pids, limit * MIB) for limit in (130, 90)] == [False, True]


def test_a_fork_that_is_taken_for_a_vfork_does_not_let_freed_pages_hide_others(monkeypatch):
    with Puppet() as job, Puppet() as one, Puppet() as other:
        job.do("freed = mmap.mmap(-1, 200 << 20, flags=mmap.MAP_PRIVATE); freed.write(os.urandom(1 << 20) * 200)")
        job.do("freed.madvise(mmap.MADV_FREE); reader, writer = os.pipe()")
        job.do("os.fork() or (os.close(writer), os.read(reader, 1), os._exit(0))")
        for loader in (one, other):
            loader.do("held = b'x' * (70 << 20)")
        [fork] = inspection.descendants(job.pid)
        monkeypatch.setattr(inspection, "borrows_memory", lambda pid, _: pid == fork)

        assert is_over([job.pid, fork, one.pid, other.pid], 120 * MIB)


def test_a_sum_that_has_a_moving_mapping_twice_is_read_again(monkeypatch):
    """The kernel here is made to give one, by answering first with a sum from when there was another mapping."""
    path, read = f"/proc/{os.getpid()}/smaps_rollup", linux.read
    with mmap.mmap(-1, 200 * MIB, flags=mmap.MAP_PRIVATE) as mapping:
        mapping[:: mmap.PAGESIZE] = bytes(len(mapping) // mmap.PAGESIZE)
        stale, with_it = [read(path)], inspection.resident(os.getpid()).anonymous
    monkeypatch.setattr(linux, "read", lambda asked: stale.pop() if asked == path and stale else read(asked))

    assert inspection.share(os.getpid()).anonymous_in_full < with_it - 100 * MIB


# It prints as it starts to give the pages back, and has at most 16 MiB in use at any time.
GIVES_BACK_WHEN_TOLD = """
import mmap, os, sys
for how in sys.stdin:
    mapping = mmap.mmap(-1, 256 << 20, flags=mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_NOHUGEPAGE)
    for start in range(0, len(mapping), 16 << 20):
        mapping[start : start + (16 << 20) : mmap.PAGESIZE] = bytes((16 << 20) // mmap.PAGESIZE)
        mapping.madvise(mmap.MADV_FREE, start, 16 << 20)
    print(flush=True)
    mapping.close() if how == "unmap\\n" else os._exit(0)
"""


def looks_as_pages_are_given_back(how, look):
    """Pages that the kernel is taking back are in its counters, and in no mapping."""
    for _ in range(5):
        with subprocess.Popen([sys.executable, "-c", GIVES_BACK_WHEN_TOLD], stdin=PIPE, stdout=PIPE, bufsize=0) as job:
            job.stdin.write(f"{how}\n".encode())
            job.stdin.close()
            job.stdout.readline()
            yield look(job.pid)
            while job.poll() is None:
                yield look(job.pid)


@pytest.mark.parametrize("how", ["unmap", "exit"])
def test_lazily_freed_memory_does_not_count_while_it_is_being_given_back(how):
    assert not any(looks_as_pages_are_given_back(how, lambda pid: is_over([pid], 64 * MIB)))


def container_of(pid, folder):
    (folder / "cgroup.procs").write_text(f"{pid}\n")
    return container.Ceiling(str(folder), 2, 300 * MIB, kills_everything=True)


def test_nor_does_it_seem_to_fill_a_container_while_it_is_being_unmapped(tmp_path):
    def in_use(pid):
        freed = container_of(pid, tmp_path).lazily_freed(enough=300 * MIB)
        return (inspection.resident(pid) or inspection.Resident(0, 0)).anonymous - freed

    assert max(looks_as_pages_are_given_back("unmap", in_use)) < 64 * MIB


def test_nor_is_a_container_full_while_one_of_its_processes_is_exiting(tmp_path):
    def has_room(pid):
        return container_of(pid, tmp_path).lazily_freed(enough=1024 * MIB) > 1024 * MIB

    until(lambda: any(list(looks_as_pages_are_given_back("exit", has_room))), "a look during an exit")


ENDS_ITS_MAIN_THREAD = """
import ctypes, os, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0))).start()
ctypes.CDLL(None).pthread_exit(None)
"""


@pytest.mark.parametrize("code", ["", ENDS_ITS_MAIN_THREAD], ids=["zombie", "threads"])
def test_a_process_that_is_done_exiting_or_has_other_threads_makes_no_room(tmp_path, code):
    with subprocess.Popen([sys.executable, "-c", code], stdin=PIPE) as process:
        until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE, "its main thread to end")

        assert container_of(process.pid, tmp_path).lazily_freed(enough=MIB) == 0
