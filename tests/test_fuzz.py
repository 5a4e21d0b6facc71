"""The fuzzer's samples, and the smallest case of each fault that `fuzz/run.py` has found."""

import json
from pathlib import Path

import pytest
from fuzz import samples
from support.parsers import TARGETS

CASES = list(map(json.loads, (Path(__file__).parent / "fuzz" / "cases.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("case", CASES, ids=[case["was"] for case in CASES])
def test_it_stays_fixed(case):
    TARGETS[case["target"]](case["input"])  # which asserts what must hold


@pytest.mark.parametrize("target", TARGETS)
def test_a_target_takes_its_valid_samples(target):
    """The fuzzer is run by hand, so a target that no longer fits the code would go unnoticed."""
    for sample in getattr(samples, target)():
        TARGETS[target](sample)
