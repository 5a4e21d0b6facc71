"""From marks to scores, each with its uncertainty.

An interval holds the true score about 95 times in 100. Questions on one conversation tend to succeed or fail
together, so it is worked out both over questions and over conversations, and the wider one counts.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

from backfold.exam.questions import QuestionKind
from backfold.exam.sitting import OURS, Graded, Sitting

_POINTS = MappingProxyType({"right": 1.0, "half": 0.5, "none": 0.0, "wrong": 0.0})
_LEAST_CONVERSATIONS = 3  # Fewer say nothing of how conversations differ.


class Mean(NamedTuple):
    value: float
    margin: float  # on either side
    questions: int

    @property
    def verdict(self) -> Literal["ahead", "behind", "unclear"]:
        """For a difference between two systems."""
        if abs(self.value) <= self.margin:
            return "unclear"
        return "ahead" if self.value > 0 else "behind"


def score(sittings: Sequence[Sitting], system: str, kind: QuestionKind | None = None) -> Mean | None:
    """The share of the points that a system got. None if no question counts."""
    return _mean(_values(sittings, system, kind, lambda one: _points(one, system)), lowest=0)


def lead(sittings: Sequence[Sitting], other: str) -> Mean | None:
    """By how much backfold's score is above another's, on the questions that both took."""
    leads = _values(sittings, other, None, lambda one: _points(one, OURS) - _points(one, other))
    return _mean(leads, lowest=-1)


def _points(graded: Graded, system: str) -> float:
    return _POINTS[graded.answers[system].mark]


def _values(
    sittings: Sequence[Sitting], system: str, kind: QuestionKind | None, value: Callable[[Graded], float]
) -> list[list[float]]:
    """For each conversation that the system took, a value for each question that counts."""
    groups = (
        [value(one) for one in sitting.graded if one.counts and kind in (None, one.question.kind)]
        for sitting in sittings
        if system in sitting.view_tokens
    )
    return [group for group in groups if group]


def _mean(groups: list[list[float]], lowest: float) -> Mean | None:
    values = [value for group in groups for value in group]
    if not values:
        return None
    mean, count = statistics.fmean(values), len(values)
    # A few questions that all agree prove little, so a best and a worst one are added to the spread.
    margin = _students_t(count + 1) * statistics.stdev([*values, lowest, 1]) / math.sqrt(count)
    if (conversations := len(groups)) >= _LEAST_CONVERSATIONS:
        spread = sum((sum(group) - mean * len(group)) ** 2 for group in groups)
        error = math.sqrt(spread * conversations / (conversations - 1)) / count
        margin = max(margin, _students_t(conversations - 1) * error)
    return Mean(mean, min(margin, 1 - lowest), count)


def _students_t(freedom: int) -> float:
    """The 97.5th percentile of Student's t, to within 2%."""
    return 1.96 + 2.37 / freedom + 2.8 / freedom**2 + 2.6 / freedom**3 + 3 / freedom**4
