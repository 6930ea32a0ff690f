import pytest

import jobguard
from tests.cli.support import Cli


@pytest.fixture
def cli(tmp_path, server):
    """The command, with a Redis."""
    made = Cli(tmp_path, server.url)
    yield made
    made.close()


@pytest.fixture
def alone(tmp_path):
    """The command with no Redis, which only `run` and the help can do without."""
    made = Cli(tmp_path)
    yield made
    made.close()


@pytest.fixture
def client(server):
    return jobguard.Client(server.url)
