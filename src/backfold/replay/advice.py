"""Which setting to use. One rule decides, and it reads only three rows of the report's table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from backfold.core.policy import Policy
from backfold.replay.score import Score

HALF_CENT = 0.005  # dollars; less is shown as nothing
_NOISE = 0.05  # Figures that differ by a smaller share are within the error of the estimate.


class Advice(NamedTuple):
    strategy: str | None  # None: no setting does better than the baseline
    reason: Literal["fit", "cost", "waiting"]  # the row that decided


def advise(base: Score, ours: Mapping[str, Score]) -> Advice:
    """Requests must fit, then the bill counts, and then the waiting.

    `ours` starts with the setting that keeps the most in view, since the first of equals wins.
    """
    fewest = min(score.oversized for score in (base, *ours.values()))
    fitting = {name: score for name, score in ours.items() if score.oversized == fewest}
    if not fitting or 0 < fewest == base.oversized:
        return Advice(None, "fit")
    costs = [score.cost for score in (base, *fitting.values()) if score.oversized == fewest]
    most = max(min(costs) * (1 + _NOISE), min(costs) + HALF_CENT)
    cheap = [name for name, score in fitting.items() if score.cost <= most]
    if base.oversized > fewest:
        return Advice(cheap[0], "fit")
    if base.cost > most or not cheap:
        return Advice(next(iter(cheap), None), "cost")
    quickest = min(cheap, key=lambda name: round(ours[name].waiting_seconds))
    helps = round(ours[quickest].waiting_seconds) * (1 + _NOISE) < round(base.waiting_seconds)
    return Advice(quickest if helps else None, "waiting")


def flags(strategy: str, policy: Policy, window: int | None) -> list[str]:
    """The flags with which `backfold run` does what was replayed."""
    found = [f"--window={window}"] if window else []
    if strategy == "economy":
        found.append("--economy")
        if policy.keep_recent != Policy().keep_recent:  # Only economy reads it.
            found.append(f"--keep-recent={policy.keep_recent}")
    return [*found, "--never-wait"] if policy.never_wait else found
