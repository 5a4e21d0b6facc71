"""Context use over time: the geometry that `chart.svg` draws."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from backfold.core.events import Event
from backfold.phrases import phrase

WIDTH, HEIGHT = 880, 320
LEFT, RIGHT, TOP, BOTTOM = 52, 790, 36, 292
_MARKED = ("compressed", "cleared", "shortened", "degraded", "failed")  # the gravest last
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


@dataclass(frozen=True, slots=True)
class Chart:
    points: Sequence[Point]
    budget: int
    soft: int
    hard: int
    lang: str = "en"

    width, height, left, right, top, bottom = WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM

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
        return round(LEFT + (RIGHT - LEFT) * (seconds - self.start) / self.span, 1)

    def y(self, tokens: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * min(tokens / self.ceiling, 1), 1)

    def sent(self) -> str:
        return " ".join(f"{self.x(point.seconds)},{self.y(point.tokens)}" for point in self.points)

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
        outcomes = ((point, point.events[-1]) for point in self.points if point.events)
        return [
            (
                point,
                event.kind if event.kind in ("compressed", "failed") else "degraded",
                event.message(self.lang),
            )
            for point, event in outcomes
            if event.kind in _MARKED
        ]

    def token_ticks(self) -> list[tuple[float, str]]:
        return [(self.y(tokens), f"{tokens / 1000:g}k" if tokens else "0") for tokens in _ticks(self.ceiling)]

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
    kind = point.events[-1].kind if point.events else ""
    return _MARKED.index(kind) if kind in _MARKED else -1


def _ticks(most: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(most / 6))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if most / (power * factor) <= 7)
    return [round(step * index, 6) for index in range(int(most / step) + 1)]
