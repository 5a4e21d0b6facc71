"""The model test. `benchmarks/machine.py` runs the same for much longer."""

import os

import pytest
from support.crowd import Crowd
from support.machine import Machine

FOUND_FAULTS = (90, 1386, 1394)


@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("BACKFOLD_SEEDS", 24))), *FOUND_FAULTS}))
def test_the_promises_hold_after_every_step(seed, sqlite):
    assert Machine(seed, sqlite).run(200)["started"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("BACKFOLD_SEEDS", 24))))
def test_users_with_shared_openings_stay_apart_after_every_step(seed, sqlite):
    assert Crowd(seed, sqlite).run(80)["summaries"]
