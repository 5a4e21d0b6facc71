"""How likely the agent is to use a name again.

The weights were fitted on public agent sessions, of which some were held out: see docs/benchmarks.md.
"""

from __future__ import annotations

from math import exp, log, log1p

from backfold.memory.names.uses import Use
from backfold.memory.names.writing import FILES, IDS, URLS, kind_of


def odds_of(name: str, use: Use, clock: int) -> float:
    """Only the ratio between two names' odds means anything."""
    kind = kind_of(name)
    is_path = kind == FILES and ("/" in name or "\\" in name)
    return exp(
        (-0.3 if is_path else _by_shape(name, kind))
        + 1.0 * (use.calls > 0)
        + (0.9 if is_path else 0.45) * log1p(use.aimed)
        + 0.4 * log1p(use.mentions)
        + 0.4 * log1p(use.repeats)
        + 0.2 * use.salience
        - 0.8 * log(10 + clock - use.last)
    )


def _by_shape(name: str, kind: int) -> float:
    if kind == FILES:
        return -0.7
    if kind in (IDS, URLS):
        return -1.0 if kind == IDS else -1.4
    if "." in name:
        return -0.3 - 0.3 * name.count(".")
    return 0 if name.isidentifier() else -1.3
