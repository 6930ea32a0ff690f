"""What only cgroup v2 has. On another machine most of it skips, and `make drills` runs it in a VM."""

import pytest

from tests.limits import jobs
from tests.limits.jobs import MIB
from tests.support.processes import Program
from tests.support.waiting import until


@pytest.fixture
def make_v2(make_container):
    def make(limit=None):
        container = make_container(limit)
        if container.version != 2:
            pytest.skip("needs cgroup v2")
        return container

    return make


def test_a_cgroup_that_holds_a_stranger_is_left_alone(start, make_v2, tmp_path):
    container = make_v2()
    stranger = Program([*container.prefix, "sleep", jobs.LONGEST], tmp_path / "log")
    try:
        until(container.members, "the stranger to enter")
        worker = start(cgroups=True, container=container)
        worker.submit(jobs.hold, max_memory=100 * MIB)

        assert {worker.heard("held")["pid"], worker.pid, stranger.pid} <= set(container.members())
        assert container.children() == []
        end = worker.run(jobs.hold, 400, "hog", max_memory=100 * MIB)
        assert (end.ending, end.evidence.enforcement) == (("oom", "limit"), "polling")
    finally:
        stranger.kill_all()


def test_the_workers_cgroup_is_restored_after_its_last_job(start, make_v2):
    container = make_v2()
    worker = start(cgroups=True, container=container)
    last = worker.submit(jobs.hold, max_memory=100 * MIB)
    worker.heard("held")

    assert worker.run(jobs.take, 1, max_memory=100 * MIB).evidence.enforcement == "cgroup-v2"
    assert container.get("cgroup.subtree_control").split() == ["memory"]
    worker.release()

    assert last.wait().evidence.enforcement == "cgroup-v2"
    assert container.get("cgroup.subtree_control").split() == []
    assert container.children() == []
    assert worker.pid in container.members()


def start_where_all_die_together(start, container, *, cgroups=False):
    setup = ""
    if container.version == 2:
        container.set("memory.oom.group", 1)
    else:  # v1 has no such setting, but the guardians can be made to believe in it
        setup = "from jobguard._process.watching.container import Ceiling as C; C.can_swap = lambda self: False; "
        setup += "C.kills_everything = property(lambda self: True, lambda self, value: None)"
    return start(cgroups=cgroups, container=container, setup=setup)


def test_what_was_freed_lazily_does_not_fill_a_container(start, make_container):
    worker = start_where_all_die_together(start, make_container(600 * MIB))
    job = worker.submit(jobs.free_lazily, 100, 8)
    until(lambda: (worker.folder / "held").exists() or job.ended, "the job to fill its container")

    job.sampled_again()
    worker.release()

    assert job.wait().state == "succeeded"


@pytest.mark.parametrize(("growing", "cgroups"), [("largest", True), ("smaller", False)])
def test_the_largest_job_goes_before_the_container_kills_everything(start, make_container, cgroups, growing):
    worker = start_where_all_die_together(start, make_container(240 * MIB), cgroups=cgroups)
    standing, grown = (40, 300) if growing == "largest" else (120, 110)
    first = worker.submit(jobs.hold, standing)
    worker.heard("held")

    second = worker.submit(jobs.grow, grown)
    largest, other = (second, first) if growing == "largest" else (first, second)

    end = largest.wait()
    assert (end.ending, end.evidence.container_limit) == (("oom", "container"), 240 * MIB)
    assert "of its 240 MiB limit" in end.message
    worker.release()
    assert other.wait().state == "succeeded"
