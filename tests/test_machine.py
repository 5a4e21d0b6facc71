"""The model test. `benchmarks/machine.py` runs the same for much longer."""

import os

import pytest
from support.crowd import Crowd
from support.machine import Machine

SEEDS = range(int(os.environ.get("BACKFOLD_SEEDS", 24)))
FOUND_FAULTS = (
    (90, "anthropic", False, "91d405cc"),
    (1386, "anthropic", False, "e0a827f1"),
    (1394, "anthropic", False, "6740c90d"),
    (201, "ollama", True, "c2be3875"),
    (2171, "gemini", False, "4d5794a0"),
    (3511, "anthropic", False, "274120e5"),
)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.broad
def test_the_promises_hold_after_every_step(seed, sqlite):
    assert Machine(seed, sqlite).run(200)["started"]


@pytest.mark.parametrize("seed, format, pooled, fingerprint", FOUND_FAULTS)
def test_a_run_that_once_found_a_fault(seed, format, pooled, fingerprint, sqlite):
    same = Machine(seed, sqlite, format, pooled).fingerprint(200) == fingerprint
    assert same, "the generator has changed, so this seed no longer meets its fault: find one that does"
    assert Machine(seed, sqlite, format, pooled).run(200)["started"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.broad
def test_users_with_shared_openings_stay_apart_after_every_step(seed, sqlite):
    assert Crowd(seed, sqlite).run(80)["summaries"]
