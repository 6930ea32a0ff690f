"""Every combination of RabbitMQ version, pool, queue type and `acks_late`. The tests run a sample."""

import pytest

from devtools.servers import RabbitServer, skip_if_unavailable
from tests.support.broker_timeouts import TIMEOUT, outlast_rabbitmq


@pytest.fixture(scope="module", params=["3.10", "4"])
def rabbit(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rabbit")
    with skip_if_unavailable(), RabbitServer(folder, consumer_timeout=TIMEOUT, version=request.param) as server:
        yield server


@pytest.mark.parametrize("acks_late", [False, True])
@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
@pytest.mark.parametrize("pool", ["prefork", "solo", "threads"])
def test_a_job_and_those_behind_it_outlast_the_timeout(make_rig, rabbit, pool, queue_type, acks_late):
    outlast_rabbitmq(make_rig, rabbit, pool, queue_type, acks_late)
