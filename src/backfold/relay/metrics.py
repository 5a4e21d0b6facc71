"""One relay's counts, and their text for Prometheus. No label comes from a request."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from backfold.core.catalogue import CATALOGUE
from backfold.core.events import Event

if TYPE_CHECKING:
    from prometheus_client import Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_OUTCOMES = ("passed", "unchanged", "rewritten", "refused", "hung_up")
_CAUSES = tuple(key.removeprefix("cause.") for key in CATALOGUE if key.startswith("cause."))
_REASONS = ("", "soft", "hard", "idle", "oversized_output", "frozen_zone", "signature", "bytes", *_CAUSES)
_SECONDS = (0, 0.1, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 120, 300)


class _Histogram:
    def __init__(self) -> None:
        self._counts = [0] * (len(_SECONDS) + 1)
        self.sum = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(_SECONDS, seconds)] += 1
        self.sum += seconds

    def buckets(self) -> list[tuple[str, float]]:
        bounds = (*(str(float(seconds)) for seconds in _SECONDS), "+Inf")
        return list(zip(bounds, accumulate(self._counts), strict=True))


class Metrics:
    """Plain numbers until somebody asks, since prometheus_client is slow to import."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Series start at zero, or a rate would miss the first failure of each kind.
        self._requests = dict.fromkeys(_OUTCOMES, 0)
        self._events = Counter(
            {(kind, reason): 0 for kind in ("started", "compressed") for reason in ("soft", "hard")}
            | {(kind, cause): 0 for kind in ("degraded", "failed") for cause in _CAUSES}
        )
        self._before = self._after = 0
        self._waits = _Histogram()
        self._summaries = {"written": _Histogram(), "failed": _Histogram()}

    def request(
        self, outcome: str, events: Iterable[Event], tokens: tuple[int, int] | None, waited: float
    ) -> None:
        with self._lock:
            self._requests[outcome] += 1
            self._waits.add(waited)
            for event in events:
                reason = (event.reason or "").partition(":")[0]
                self._events[event.kind, reason if reason in _REASONS else "other"] += 1
            if tokens:
                self._before += tokens[0]
                self._after += tokens[1]

    def summary(self, seconds: float, *, written: bool) -> None:
        with self._lock:
            self._summaries["written" if written else "failed"].add(seconds)

    def text(self, *, conversations: int, open_breakers: int, store_up: bool) -> bytes:
        from prometheus_client import core, generate_latest

        requests = core.CounterMetricFamily(
            "backfold_requests", "Conversations' requests, by what became of them.", labels=["outcome"]
        )
        events = core.CounterMetricFamily("backfold_events", "Events.", labels=["kind", "reason"])
        waits = core.HistogramMetricFamily("backfold_wait_seconds", "A request's wait for a summary.")
        summaries = core.HistogramMetricFamily(
            "backfold_summary_seconds", "Time taken to write a summary.", labels=["outcome"]
        )
        with self._lock:
            for outcome, count in self._requests.items():
                requests.add_metric([outcome], count)
            for labels, count in sorted(self._events.items()):
                events.add_metric(labels, count)
            waits.add_metric([], self._waits.buckets(), self._waits.sum)
            for outcome, histogram in self._summaries.items():
                summaries.add_metric([outcome], histogram.buckets(), histogram.sum)
            before, after = self._before, self._after
        scrape = _Scrape(
            *(requests, events, waits, summaries),
            core.CounterMetricFamily("backfold_tokens_before", "Estimated tokens of requests.", before),
            core.CounterMetricFamily("backfold_tokens_after", "Estimated tokens of their views.", after),
            core.GaugeMetricFamily("backfold_conversations", "Conversations in memory.", conversations),
            core.GaugeMetricFamily("backfold_open_breakers", "Those whose breaker is open.", open_breakers),
            core.GaugeMetricFamily("backfold_store_up", "0 while the store cannot be used.", store_up),
        )
        return generate_latest(scrape)


class _Scrape:
    def __init__(self, *families: Metric) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        return iter(self._families)
