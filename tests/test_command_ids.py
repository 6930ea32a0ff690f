"""Two `jobguard run`s that are given one id at the same moment."""

import sys

import pytest

from tests.cli.support import HOLD, JOBGUARD


@pytest.mark.parametrize("flags", [(), ("--needs-memory", "1MiB")], ids=["at once", "waiting for room"])
def test_the_slower_of_two_runs_of_an_id_is_refused(make_rig, flags):
    rig = make_rig("rq")
    run = ["run", "-u", rig.server.url, "--id", "nightly", *flags]
    slower = rig.run([sys.executable, "-m", "tests.apps.slow_run", *run, "touch", "ran"])
    slower.logged("the id is free")
    quicker = rig.run([JOBGUARD, *run, "sh", "-c", HOLD])
    quicker.logged("ready")

    rig.release("begin")

    assert slower.wait() != 0
    assert "Job nightly is still running. Give another --id" in slower.log
    rig.release()
    assert quicker.wait() == 0
    assert rig.wait("nightly").state == "succeeded"
    assert not (rig.folder / "ran").exists()
