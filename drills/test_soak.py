"""The long chaos soak. SOAK_SEED and SOAK_JOBS (for each set-up) choose another run."""

import os

import pytest

from tests.soak.checker import check
from tests.soak.driver import soak, summary
from tests.support.setups import SETUPS


@pytest.mark.timeout(7200)
@pytest.mark.parametrize("setup", SETUPS)
def test_the_promises_hold_under_chaos(make_rig, tmp_path, setup):
    seed, count = int(os.environ.get("SOAK_SEED", 1)), int(os.environ.get("SOAK_JOBS", 5000))

    evidence = soak(make_rig, tmp_path, setup, seed=seed, count=count)

    print(f"{setup}, seed {seed}: {summary(evidence)}")
    assert check(evidence) == []
