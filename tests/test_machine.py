"""The model test. `benchmarks/machine.py` runs the same for much longer."""

import os

import pytest
from support.crowd import Crowd
from support.machine import Machine

SEEDS = range(int(os.environ.get("BACKFOLD_SEEDS", 24)))
FOUND_FAULTS = (
    (90, "anthropic", False),
    (1386, "anthropic", False),
    (1394, "anthropic", False),
    (201, "ollama", True),
    (2171, "gemini", False),
    (3511, "anthropic", False),
)


@pytest.mark.parametrize("seed, format, pooled", [*((seed, None, None) for seed in SEEDS), *FOUND_FAULTS])
def test_the_promises_hold_after_every_step(seed, format, pooled, sqlite):
    assert Machine(seed, sqlite, format, pooled).run(200)["started"]


@pytest.mark.parametrize("seed", SEEDS)
def test_users_with_shared_openings_stay_apart_after_every_step(seed, sqlite):
    assert Crowd(seed, sqlite).run(80)["summaries"]
