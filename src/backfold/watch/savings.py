"""What a stored conversation cost, and what it would have cost without backfold.

A request is billed by the usage that its provider reported, and one that failed not at all. The rest is
estimated as `replay` does.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from backfold.core.folding import Spent
from backfold.providers.models import window_of
from backfold.providers.price_list import prices_of
from backfold.providers.prices import CACHE_LEAST, Lifetime, Prices
from backfold.providers.replies import Usage
from backfold.store.journal import Answered, Summarized
from backfold.store.records import StoredTurn


@dataclass(slots=True)
class Savings:
    """In dollars."""

    without: float = 0  # the prompts
    prompts: float = 0
    summaries: float = 0
    answers: float = 0  # where they were reported; they cost about the same either way
    listed_prices: bool = True
    billed: int = 0  # requests
    reported: int = 0  # those with usage
    summaries_estimated: bool = False

    @property
    def saved(self) -> float:
        return self.without - self.prompts - self.summaries

    @property
    def estimated(self) -> bool:
        """Whether what was paid is. What would have been paid is always an estimate."""
        return self.reported < self.billed or self.summaries_estimated or not self.listed_prices


@dataclass(slots=True)
class _Cache:
    """One model's prompt cache, as its last request left it."""

    turn: StoredTurn
    prompt: int
    removed: int  # tokens that its view had fewer than its request
    hits: float  # of what it should have held lately, the share that it did
    changed: bool = False  # the view has changed since


def was_taken(turn: StoredTurn, answer: Answered | None) -> bool:
    """With no word of the answer, a request that was sent counts as taken."""
    return answer.error is None if answer else not turn.refused and turn.tokens <= turn.budget


def savings_of(
    turns: Sequence[StoredTurn],
    answers: Mapping[int, Answered] | None = None,
    summaries: Sequence[Summarized] = (),
) -> Savings:
    total, windows, caches = Savings(), cache(window_of), dict[str, _Cache]()
    for turn in turns:
        if any(event.success or event.kind == "pinned" for event in turn.events):
            for one in caches.values():
                one.changed = True
        if was_taken(turn, answer := (answers or {}).get(turn.tag)):
            # Tokens that the model could not have taken at all do not count as saved.
            window = windows(turn.model)
            most = max(turn.budget, window.input_limit if window else 0)
            caches[turn.model] = _add_turn(
                total, turn, answer.usage if answer else Usage(), most, caches.get(turn.model)
            )
    model = turns[-1].model if turns else ""
    for summarizer, spent in [*_unrecorded(turns), *((one.summarizer, one.spent) for one in summaries)]:
        if spent.input_tokens:
            prices = prices_of(summarizer.partition(":")[2] or model)
            total.summaries += prices.billed(
                spent.input_tokens, spent.output_tokens, cached=spent.cached_tokens, written=spent.written
            )
            total.listed_prices &= prices.listed
            total.summaries_estimated |= spent.estimated
    return total


def _add_turn(total: Savings, turn: StoredTurn, usage: Usage, most: int, before: _Cache | None) -> _Cache:
    prices, lifetime, prompt = prices_of(turn.model), turn.lifetime or Lifetime(), usage.prompt or turn.tokens
    steady = bool(before and not before.changed and before.turn.fold == turn.fold)
    original = _original(turn, prompt, before if usage.prompt else None, steady=steady)
    whole, hits = max(min(original, most), prompt), before.hits if before else 1.0
    in_view = in_whole = 0  # the tokens that repeat the last request
    if before and (usage.cached or turn.at - before.turn.at <= lifetime.least):
        in_view = min(before.prompt, prompt) if steady else _frozen(turn)
        added = max(original - before.prompt - before.removed, 0)
        in_whole = max(whole - added, 0)
        if usage.prompt and steady and in_view >= CACHE_LEAST:
            hits = min((usage.cached or 0) / in_view, 1)
    if usage.prompt:
        cached = usage.cached or 0
        paid = _prompt(prices, usage, prompt, cached, lifetime)
        total.answers += usage.output * prices.at(prompt).output / 1e6
        # Without backfold the cache would have worked as well or as badly, over the longer prompt.
        cached = max(cached, round(hits * in_whole)) if whole > prompt else cached
        total.without += _prompt(prices, usage, whole, cached, lifetime)
    else:
        paid = prices.turn(prompt, repeated=in_view, lifetime=lifetime)
        total.without += prices.turn(whole, repeated=in_whole, lifetime=lifetime)
    total.prompts += paid
    total.billed += 1
    total.reported += bool(usage.prompt)
    total.listed_prices &= prices.listed
    return _Cache(turn, prompt, original - prompt, hits)


def _original(turn: StoredTurn, prompt: int, before: _Cache | None, *, steady: bool) -> int:
    """The request's own tokens. Reported prompts show how it grew, which beats an estimate of the whole."""
    shrunk = [event.tokens_before for event in turn.events if event.success]
    if (
        before
        and turn.original > turn.tokens
        and turn.messages >= before.turn.messages
        and (steady or shrunk)
    ):
        return before.removed + max(shrunk, default=prompt)
    return round(turn.original * prompt / max(turn.tokens, 1))


def _prompt(prices: Prices, usage: Usage, tokens: int, cached: float, lifetime: Lifetime) -> float:
    """Of what is not read from the cache, as large a share is written to it as in the real request."""
    share = usage.written / max(usage.prompt - (usage.cached or 0), 1)
    return prices.billed(tokens, 0, cached=cached, written=share * (tokens - cached), lifetime=lifetime)


def _frozen(turn: StoredTurn) -> int:
    """After a change to the view, only the frozen zone is taken to be in the cache."""
    return turn.frozen or max((event.frozen_tokens for event in turn.events), default=0)


def _unrecorded(turns: Sequence[StoredTurn]) -> list[tuple[str, Spent]]:
    """Version 1 kept no summary's usage. Each that started is taken to be about as long as it may be."""
    found, folded = [], 0  # tokens that the last fold took out
    for turn, event in ((one, event) for one in turns if not one.tag for event in one.events):
        if event.kind == "started" and event.summarizer != "digest":
            # A summarizer reads the originals, even of outputs that were cleared.
            read = max(event.tokens_before, turn.original - folded) - event.frozen_tokens
            written = min(read // 5, max(turn.budget // 40, 256), 3000)
            found.append((event.summarizer or "", Spent(0, read, written, estimated=True)))
        elif event.kind == "compressed":
            folded = turn.original - turn.tokens
    return found
