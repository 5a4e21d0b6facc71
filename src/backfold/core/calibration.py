"""What a conversation has learned about one model: how it counts, and how much it takes.

The core works in *units*: the sum of our own counts. A scale turns units into the model's tokens and
back, by one rising line through the usage that was observed. So every count in a turn, before and after
any change, comes from the same counter, and usage of an older view is never mistaken for this one's.
"""

from __future__ import annotations

from bisect import bisect_left

from msgspec import Struct

from backfold.providers.rejections import Rejection

_SPAN = 1_000  # two observations must be this many units apart for their slope to be trusted


class Calibration(Struct):
    # (units, tokens) of the smallest and the latest observation. Two are needed to tell a denser
    # tokenizer from text that we never see, such as the tools beside a bare message list.
    smallest: tuple[int, int] | None = None
    latest: tuple[int, int] | None = None
    window: int | None = None  # as the provider's overflow error stated it
    input_limit: int | None = None
    ceiling: int | None = None  # units; a view above this was rejected
    binds_reasoning: bool = False

    def observe(self, units: int, tokens: int) -> None:
        # A server that truncates silently, or a mock, reports far too little. Believing it would overflow.
        if units <= 0 or tokens <= 0 or (units > _SPAN and tokens * 4 < units):
            return
        self.latest = units, tokens
        if self.smallest is None or units <= self.smallest[0] or tokens <= self.smallest[1]:
            self.smallest = self.latest

    def overflowed(self, rejection: Rejection, units: int, output_limit: int) -> None:
        if rejection.limit and rejection.input_only:
            self.input_limit = rejection.limit
        elif rejection.limit:
            self.window = rejection.limit
        self.observe(units, rejection.prompt or rejection.total - output_limit)


class Scale:
    """`density` is the model's tokens per unit before any observation."""

    def __init__(self, calibration: Calibration, density: float) -> None:
        self.density = density
        low_units, low_tokens = calibration.smallest or (0, 0)
        units, tokens = calibration.latest or (0, 0)
        if units - low_units >= _SPAN:
            slope = (tokens - low_tokens) / (units - low_units)
        else:
            slope = (tokens + density * _SPAN) / (units + _SPAN)
        onward = units + 1000, tokens + round(1000 * plausible(slope))
        self._line = sorted({(0, 0), (low_units, low_tokens), (units, tokens), onward})
        self._inverse = [(y, x) for x, y in self._line]

    def tokens(self, units: int) -> int:
        return _along(self._line, units)

    def units(self, tokens: float) -> int:
        """The most units that count as no more than `tokens`."""
        return _along(self._inverse, int(tokens))


def _along(line: list[tuple[int, int]], x: int) -> int:
    at = bisect_left(line, (x,), 1, len(line) - 1)
    (x0, y0), (x1, y1) = line[at - 1], line[at]
    return y0 + (x - x0) * (y1 - y0) // (x1 - x0)


def plausible(slope: float) -> float:
    """A measure of tokens for each unit, held to what a tokenizer can give."""
    return min(max(slope, 0.6), 2.5)
