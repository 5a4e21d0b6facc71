"""What a stored conversation cost, and what it would have cost: estimates of its prompts and summaries."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from backfold.formats.models import window_of
from backfold.formats.prices import prices_of
from backfold.stores.records import StoredTurn

_CACHE_SECONDS = 300
_CACHE_LEAST = 1024


@dataclass(slots=True)
class Savings:
    """In dollars. The answers are left out, since they cost the same either way."""

    without: float = 0
    prompts: float = 0
    summaries: float = 0
    listed_prices: bool = True

    @property
    def saved(self) -> float:
        return self.without - self.prompts - self.summaries


def savings_of(turns: Sequence[StoredTurn]) -> Savings:
    prices, windows, total = cache(prices_of), cache(window_of), Savings()
    before: StoredTurn | None = None
    folded = 0  # tokens that the last fold took out
    for turn in turns:
        for event in turn.events:
            if event.kind == "started" and event.summarizer != "digest":  # billed even if it fails
                writer = prices((event.summarizer or "").partition(":")[2] or turn.model)
                # It reads the originals, also of what was cleared.
                read = max(event.tokens_before, turn.original - folded) - event.frozen_tokens
                total.summaries += writer.summary(read, _summary_tokens(read, turn.budget))
                total.listed_prices &= writer.listed
            elif event.kind == "compressed":
                folded = turn.original - turn.tokens
        if turn.tokens > turn.budget:  # it was never sent
            continue
        warm = before if before and before.model == turn.model and _is_soon(before, turn) else None
        # No credit for tokens that the model could not have taken at all.
        window = windows(turn.model)
        whole = min(turn.original, max(turn.budget, window.input_limit if window else 0))
        grown = max(turn.original - warm.original, 0) if warm else whole
        for_whole = _usable(whole - grown)
        for_view = _usable(_unchanged(warm, turn)) if warm else 0
        price = prices(turn.model)
        total.without += price.turn(for_whole, whole - for_whole, 0)
        total.prompts += price.turn(for_view, turn.tokens - for_view, 0)
        total.listed_prices &= price.listed
        before = turn
    return total


def _summary_tokens(read: int, budget: int) -> int:
    """About what a summarizer is allowed. What it really used is not stored."""
    return min(read // 5, max(budget // 40, 256), 3000)


def _is_soon(before: StoredTurn, turn: StoredTurn) -> bool:
    return turn.at - before.at <= _CACHE_SECONDS


def _unchanged(before: StoredTurn, turn: StoredTurn) -> int:
    """After a change to the view, only the frozen zone is taken to be in the cache."""
    changes = [event.frozen_tokens for event in turn.events if event.success or event.kind == "pinned"]
    return min(before.tokens, turn.tokens, *changes) if changes or before.fold == turn.fold else 0


def _usable(cached: int) -> int:
    return cached if cached >= _CACHE_LEAST else 0
