"""The tokens and the money that a review takes."""

from __future__ import annotations

from dataclasses import dataclass

from backfold import Event
from backfold.providers.price_list import prices_of
from backfold.providers.replies import Usage


@dataclass
class Spending:
    """The fields are those of the JSON report."""

    calls: int = 0  # for turns
    summaries: int = 0
    input_tokens: int = 0  # with the cached ones
    cached_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0  # dollars at list prices; None if a model has none
    estimated: bool = False  # some call's usage was not reported

    def add_turn(self, model: str, usage: Usage, estimated: bool) -> None:
        self.calls += 1
        self._add(model, usage, estimated)

    def add_summary(self, model: str, event: Event) -> None:
        self.summaries += 1
        usage = Usage(event.input_tokens, event.cached_tokens, event.output_tokens)
        self._add(model, usage, event.usage_estimated)

    def _add(self, model: str, usage: Usage, estimated: bool) -> None:
        self.input_tokens += usage.prompt
        self.cached_tokens += usage.cached or 0
        self.output_tokens += usage.output
        self.estimated |= estimated
        prices = prices_of(model.partition(":")[2])
        cost = prices.billed(usage.prompt, usage.output, cached=usage.cached or 0, written=usage.written)
        self.cost = self.cost + cost if prices.listed and self.cost is not None else None
