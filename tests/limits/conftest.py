import pytest

from tests.limits.bench import Worker
from tests.support.cgroups import Container


@pytest.fixture
def make_container():
    """Ask for it before any fixture whose processes enter a container, so that they are gone first."""
    made = []

    def make(limit=None):
        made.append(Container(limit))
        return made[-1]

    yield make
    for container in made:
        container.remove()


@pytest.fixture
def start(tmp_path, make_container):
    """Starts a worker that has no queue."""
    started = []

    def start(*, cgroups=False, env=None, **how):
        folder = tmp_path / f"worker-{len(started)}"
        folder.mkdir()
        started.append(Worker(folder, env={"JOBGUARD_CGROUPS": "on" if cgroups else "off", **(env or {})}, **how))
        return started[-1]

    yield start
    for worker in started:
        worker.kill_all()
        print(worker.log[-4000:])


@pytest.fixture(params=["polled", "in_cgroup"])
def start_either(request, start, make_container):
    """Starts a worker on each of the two ways to hold a limit, in a container if that has a `limit`."""

    def start_either(limit=None, **how):
        cgroups = request.param == "in_cgroup"
        container = make_container(limit) if cgroups or limit else None
        worker = start(cgroups=cgroups, container=container, **how)
        worker.enforcement = f"cgroup-v{container.version}" if cgroups else "polling"
        return worker

    return start_either
