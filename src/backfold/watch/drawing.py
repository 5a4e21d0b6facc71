"""HTML and SVG, for the live page and for replay's report: the templates, and the geometry of the chart."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any

from backfold.core.events import Event
from backfold.phrases import phrase

if TYPE_CHECKING:
    from jinja2 import Environment

_MARKED = ("compressed", "cleared", "shortened", "degraded", "failed")  # the gravest last
_LABEL_HEIGHT = 13  # pixels
_STRIPS = 120  # each is a few pixels wide


class Templates:
    """The templates escape every value, so a transcript's text stays text."""

    def render(self, template: str, **values: Any) -> bytes:
        return self._environment.get_template(template).render(values).encode("utf-8", "replace")

    @cached_property
    def _environment(self) -> Environment:
        from jinja2 import Environment, PackageLoader, StrictUndefined  # This import is slow.

        loader = PackageLoader("backfold.watch")
        environment = Environment(
            loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        environment.filters.update(number="{:,.0f}".format, dollars=_dollars)
        return environment


def _dollars(amount: float) -> str:
    places = 3 if 0.0005 <= abs(amount) < 0.1 else 2
    sign = "-" if round(amount, places) < 0 else ""
    return f"{sign}${abs(amount):,.{places}f}"


@dataclass(frozen=True, slots=True)
class Point:
    """One request."""

    at: float  # seconds
    tokens: int
    original: int  # the tokens that it would have had without backfold
    waited: float
    events: tuple[Event, ...]
    fold: str  # names the fold that landed for it, for the template's `fold_link`
    sent: bool = True  # and taken by the provider
    error: str = ""  # the provider's

    @property
    def outcome(self) -> str:
        if self.error:
            return "failed"
        return self.events[-1].kind if self.events else ""


class Chart:
    """Context use over time, as `chart.svg` draws it.

    Heights are in pixels. Widths are percentages, so that the chart fits any screen without scaling text.
    """

    height, top, bottom, left, right = 330, 54, 304, 8, 97

    def __init__(self, points: Sequence[Point], budget: int, soft: int, hard: int, lang: str = "en") -> None:
        self.points = points
        self._budget, self._soft, self._hard, self._lang = budget, soft, hard, lang
        self._ceiling = budget * 1.15
        self._start = points[0].at - points[0].waited if points else 0
        self.span = max(points[-1].at - self._start, 1) if points else 1

    def label(self, name: str) -> str:
        return phrase(f"chart.{name}", self._lang)

    def x(self, seconds: float) -> float:
        return round(self.left + (self.right - self.left) * (seconds - self._start) / self.span, 2)

    def y(self, tokens: float) -> float:
        return round(self.bottom - (self.bottom - self.top) * min(tokens / self._ceiling, 1), 1)

    def sent(self) -> Iterator[str]:
        return (f"{self.x(point.at)},{self.y(point.tokens)}" for point in self.points if point.sent)

    def original(self) -> Iterator[str]:
        """The line of the size without backfold, up to where it leaves the chart."""
        for point in self.points:
            yield f"{self.x(point.at)},{self.y(point.original)}"
            if point.original >= self._ceiling:
                break

    def marks(self) -> Iterator[tuple[Point, str, str]]:
        """Each point whose outcome is marked, with its CSS class and its message."""
        for point in self.points:
            if point.outcome in _MARKED:
                kind = point.outcome if point.outcome in ("compressed", "failed") else "degraded"
                yield point, kind, point.error or point.events[-1].message(self._lang)

    def thresholds(self) -> list[tuple[str, float, str]]:
        """Each line's CSS class, height and label. A line too close under the next has no label."""
        lines = [("budget", self.y(self._budget), self.label("budget"))]
        for name, tokens in (("hard", self._hard), ("soft", self._soft)):
            if 0 < tokens < self._budget:
                y, label = self.y(tokens), f"{self.label(name)} {tokens / self._budget:.0%}"
                has_room = y - lines[-1][1] >= _LABEL_HEIGHT
                lines.append((name, y, label if has_room else ""))
        return lines[::-1]

    def token_ticks(self) -> list[tuple[float, str]]:
        return [(self.y(tokens), _short(tokens)) for tokens in _ticks(self._ceiling)]

    def time_ticks(self) -> list[tuple[float, str]]:
        unit, name = 1, "s"
        if self.span > 4 * 3600:
            unit, name = 3600, "h"
        elif self.span > 4 * 60:
            unit, name = 60, "min"
        return [(self.x(self._start + tick * unit), f"{tick:g} {name}") for tick in _ticks(self.span / unit)]


def thinned(points: Sequence[Point]) -> Sequence[Point]:
    """Keeps a few points in each narrow strip: its ends, extremes, longest wait and gravest outcome."""
    if len(points) <= 4 * _STRIPS:
        return points
    start, span = points[0].at, max(points[-1].at - points[0].at, 1)
    kept = []
    for _, group in groupby(points, lambda point: int((point.at - start) / span * _STRIPS)):
        strip = list(group)
        chosen = (
            strip[0],
            strip[-1],
            min(strip, key=lambda point: point.tokens),
            max(strip, key=lambda point: point.tokens),
            max(strip, key=lambda point: point.waited),
            max(strip, key=lambda point: _MARKED.index(point.outcome) if point.outcome in _MARKED else -1),
        )
        kept += [point for point in strip if any(point is one for one in chosen)]
    return kept


def _short(tokens: float) -> str:
    if tokens >= 1e6:
        return f"{tokens / 1e6:g}M"
    return f"{tokens / 1000:g}k" if tokens else "0"


def _ticks(most: float) -> list[float]:
    """Round numbers from 0 up to `most`, at most eight of them."""
    power = 10.0 ** math.floor(math.log10(most / 6))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if most / (power * factor) <= 7)
    return [round(step * index, 6) for index in range(int(most / step) + 1)]
