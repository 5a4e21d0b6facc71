"""The model test. `benchmarks/machine.py` runs the same for much longer."""

import os

import pytest
from support.machine import Machine

FOUND_FAULTS = (90, 1386, 1394)


@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("BACKFOLD_SEEDS", 24))), *FOUND_FAULTS}))
def test_the_promises_hold_after_every_step(seed, sqlite):
    assert Machine(seed, sqlite).run(200)["started"]
