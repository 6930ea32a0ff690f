import gc
import os
import resource

import pytest
from hypothesis import HealthCheck, settings

from devtools.servers import RedisServer, skip_if_unavailable
from tests.support import fork_server
from tests.support.rigs import RIGS
from tests.support.waiting import PATIENCE

pytest.register_assert_rewrite("tests.dropin.sides", "tests.process.rigs")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_configure():
    """The libraries keep a few connections to each test's servers, and those add up to more than the usual 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16384)), hard))


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that none is left running alone at the end."""
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)


def pytest_collection_finish():
    """What has been imported by now stays, and is large, so the collector need not search it again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in os.environ:
        if name.startswith(("JOBGUARD_", "PYTHONUNBUFFERED")):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True, scope="session")
def _forked_programs():
    fork_server.is_enabled = not os.environ.get("TEST_FRESH_INTERPRETERS")


@pytest.fixture
def patient_wait(monkeypatch):
    """`wait` gives a worker only a moment to write the queue's own record, and a busy one may need more."""
    monkeypatch.setattr("jobguard._engine.client.WRITING", PATIENCE)


@pytest.fixture
def server(tmp_path):
    """A Redis of this test's own, which keeps its data over a clean restart."""
    with skip_if_unavailable(), RedisServer(tmp_path, persistent=True) as running:
        yield running


@pytest.fixture
def make_rig(tmp_path, server):
    made = []

    def make(kind, on=None, **settings):
        folder = tmp_path / f"rig-{len(made)}"
        folder.mkdir()
        made.append(RIGS[kind](folder, on or server, **settings))
        return made[-1]

    yield make
    for one in made:
        one.close()


@pytest.fixture(params=["celery", "rq", "rq-stock"])
def rig(request, make_rig):
    """Each way to run a guarded job."""
    return make_rig(request.param)


@pytest.fixture(params=["celery", "rq"])
def full_rig(request, make_rig):
    """The workers that jobguard is part of, and that settle for others."""
    return make_rig(request.param)


@pytest.fixture
def celery_rig(make_rig):
    return make_rig("celery")


@pytest.fixture(params=["rq", "rq-stock"])
def rq_rig(request, make_rig):
    return make_rig(request.param)
