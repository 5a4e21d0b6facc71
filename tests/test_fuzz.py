"""The smallest case of each fault that `fuzz/run.py` has found."""

import json
from pathlib import Path

import pytest
from support.parsers import TARGETS

CASES = list(map(json.loads, (Path(__file__).parent / "fuzz" / "cases.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("case", CASES, ids=[case["was"] for case in CASES])
def test_it_stays_fixed(case):
    TARGETS[case["target"]](case["input"])  # which asserts what must hold
