"""Context use over time: the geometry that `chart.svg` draws."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from backfold.core.events import Event
from backfold.phrases import phrase

# Across, positions are percentages, so that the chart fits any width while its text keeps its size.
HEIGHT, TOP, BOTTOM, LEFT, RIGHT = 330, 54, 304, 8, 97
_MARKED = ("compressed", "cleared", "shortened", "degraded", "failed")  # the gravest last
_LINE = 13  # pixels that a label needs
_STRIPS = 120  # a few pixels each


@dataclass(frozen=True, slots=True)
class Point:
    """One request."""

    seconds: float
    tokens: int
    original: int  # what it would have been
    waited: float = 0
    events: tuple[Event, ...] = ()
    link: str = ""  # to where its fold is shown
    sent: bool = True  # and taken by the provider
    error: str = ""  # the provider's


@dataclass(frozen=True, slots=True)
class Chart:
    points: Sequence[Point]
    budget: int
    soft: int
    hard: int
    lang: str = "en"

    height, top, bottom = HEIGHT, TOP, BOTTOM

    def label(self, name: str) -> str:
        return phrase(f"chart.{name}", self.lang)

    @property
    def ceiling(self) -> float:
        return self.budget * 1.15

    @property
    def start(self) -> float:
        return self.points[0].seconds - self.points[0].waited if self.points else 0

    @property
    def span(self) -> float:
        return max(self.points[-1].seconds - self.start, 1) if self.points else 1

    def x(self, seconds: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (seconds - self.start) / self.span, 2)

    def y(self, tokens: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * min(tokens / self.ceiling, 1), 1)

    def sent(self) -> str:
        return " ".join(
            f"{self.x(point.seconds)},{self.y(point.tokens)}" for point in self.points if point.sent
        )

    def original(self) -> str:
        """The line of the uncompressed size, up to where it leaves the chart."""
        end = next(
            (i for i, point in enumerate(self.points) if point.original >= self.ceiling), len(self.points)
        )
        return " ".join(
            f"{self.x(point.seconds)},{self.y(point.original)}" for point in self.points[: end + 1]
        )

    def marks(self) -> list[tuple[Point, str, str]]:
        """Each turn's outcome: its point, its class and its message."""
        marks = []
        for point in self.points:
            event = point.events[-1] if point.events else None
            if point.error:
                marks.append((point, "failed", point.error))
            elif event and event.kind in _MARKED:
                kind = event.kind if event.kind in ("compressed", "failed") else "degraded"
                marks.append((point, kind, event.message(self.lang)))
        return marks

    def thresholds(self) -> list[tuple[str, float, str]]:
        """Each line's class, height and label. A frozen zone over the budget leaves only the budget."""
        shares = [
            (name, at) for name, at in (("soft", self.soft), ("hard", self.hard)) if 0 < at < self.budget
        ]
        lines = [(name, self.y(at), f"{self.label(name)} {at / self.budget:.0%}") for name, at in shares]
        lines.append(("budget", self.y(self.budget), self.label("budget")))
        above = [y for _, y, _ in lines[1:]] + [-_LINE]
        return [
            (name, y, label * (y - next_y >= _LINE))
            for (name, y, label), next_y in zip(lines, above, strict=True)
        ]

    def token_ticks(self) -> list[tuple[float, str]]:
        return [(self.y(tokens), _short(tokens)) for tokens in _ticks(self.ceiling)]

    def time_ticks(self) -> list[tuple[float, str]]:
        unit, name = (3600, "h") if self.span > 4 * 3600 else (60, "min") if self.span > 240 else (1, "s")
        return [(self.x(self.start + tick * unit), f"{tick:g} {name}") for tick in _ticks(self.span / unit)]


def thinned(points: Sequence[Point]) -> Sequence[Point]:
    """Keeps a few points in each narrow strip: its ends, extremes, longest wait and gravest outcome."""
    if len(points) <= 4 * _STRIPS:
        return points
    start, span = points[0].seconds, max(points[-1].seconds - points[0].seconds, 1)
    kept = []
    for _, group in groupby(points, lambda point: int((point.seconds - start) / span * _STRIPS)):
        strip = list(group)
        chosen = (
            strip[0],
            strip[-1],
            min(strip, key=lambda point: point.tokens),
            max(strip, key=lambda point: point.tokens),
            max(strip, key=lambda point: point.waited),
            max(strip, key=_gravity),
        )
        ids = set(map(id, chosen))
        kept += [point for point in strip if id(point) in ids]
    return kept


def _gravity(point: Point) -> int:
    kind = "failed" if point.error else point.events[-1].kind if point.events else ""
    return _MARKED.index(kind) if kind in _MARKED else -1


def _short(tokens: float) -> str:
    return f"{tokens / 1e6:g}M" if tokens >= 1e6 else f"{tokens / 1000:g}k" if tokens else "0"


def _ticks(most: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(most / 6))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if most / (power * factor) <= 7)
    return [round(step * index, 6) for index in range(int(most / step) + 1)]
