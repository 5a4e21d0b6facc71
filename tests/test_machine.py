"""The model test. `benchmarks/machine.py` runs the same for much longer."""

import os

import pytest
from support.machine import Machine


@pytest.mark.parametrize("seed", range(int(os.environ.get("BACKFOLD_SEEDS", 24))))
def test_the_promises_hold_after_every_step(seed, sqlite):
    assert Machine(seed, sqlite).run(200)["started"]
