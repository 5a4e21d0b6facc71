"""One relay's counts, and their text for Prometheus. No label comes from a request."""

from __future__ import annotations

from collections.abc import Iterable

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
    values,
)

from backfold.core.events import Event
from backfold.phrases import REASONS

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_OUTCOMES = ("passed", "unchanged", "rewritten", "refused", "hung_up")
_KNOWN_REASONS = frozenset({""}.union(*REASONS.values()))
_SECONDS = (0, 0.1, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 120, 300)


class Metrics:
    def __init__(self) -> None:
        # These two settings affect the whole process, which the proxy owns. Without the second, the
        # library would write into a PROMETHEUS_MULTIPROC_DIR that was set for another program.
        disable_created_metrics()  # type: ignore[no-untyped-call]
        values.ValueClass = values.MutexValue

        own = self._registry = CollectorRegistry()
        self._requests = Counter(
            "backfold_requests", "Conversations' requests, by what became of them.", ["outcome"], registry=own
        )
        self._events = Counter("backfold_events", "Events.", ["kind", "reason"], registry=own)
        self._waits = Histogram(
            "backfold_wait_seconds", "A request's wait for a summary.", buckets=_SECONDS, registry=own
        )
        self._summaries = Histogram(
            "backfold_summary_seconds",
            "Time taken to write a summary.",
            ["outcome"],
            buckets=_SECONDS,
            registry=own,
        )
        self._before = Counter("backfold_tokens_before", "Estimated tokens of requests.", registry=own)
        self._after = Counter(
            "backfold_tokens_after", "Estimated tokens of the views that were sent.", registry=own
        )
        self._conversations = Gauge("backfold_conversations", "Conversations in memory.", registry=own)
        self._open_breakers = Gauge(
            "backfold_open_breakers", "Conversations whose breaker is open.", registry=own
        )
        self._store_up = Gauge("backfold_store_up", "0 while the store cannot be used.", registry=own)

        # Series start at zero, or a rate would miss the first failure of each kind.
        for outcome in _OUTCOMES:
            self._requests.labels(outcome)
        for outcome in ("written", "failed"):
            self._summaries.labels(outcome)
        for kind, reasons in REASONS.items():
            for reason in reasons:
                self._events.labels(kind, reason)

    def request(
        self, outcome: str, events: Iterable[Event], tokens: tuple[int, int] | None, waited: float
    ) -> None:
        """`tokens` are those of the request and of its view."""
        self._requests.labels(outcome).inc()
        self._waits.observe(waited)
        for event in events:
            reason = (event.reason or "").partition(":")[0]
            self._events.labels(event.kind, reason if reason in _KNOWN_REASONS else "other").inc()
        if tokens:
            self._before.inc(tokens[0])
            self._after.inc(tokens[1])

    def summary(self, seconds: float, *, written: bool) -> None:
        self._summaries.labels("written" if written else "failed").observe(seconds)

    def text(self, *, conversations: int, open_breakers: int, store_up: bool) -> bytes:
        self._conversations.set(conversations)
        self._open_breakers.set(open_breakers)
        self._store_up.set(store_up)
        return generate_latest(self._registry)
