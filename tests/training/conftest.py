import pytest

from devtools.servers import RedisServer, skip_if_unavailable
from tests.support.rigs import RIGS


@pytest.fixture(scope="module")
def shared_rig(request, tmp_path_factory):
    """A rig for a whole module, whose workers take seconds to import torch. The parameter is its kind."""
    folder = tmp_path_factory.mktemp(request.param)
    with skip_if_unavailable(), RedisServer(folder) as server:
        rig = RIGS[request.param](folder, server)
        yield rig
        rig.close()
