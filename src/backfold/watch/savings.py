"""What a stored conversation cost, and what it would have cost without backfold.

A request is billed by the usage that its provider reported, and one that failed is not billed. Where no usage
was reported, the cost is estimated from the same prices that `replay` uses. Each turn has its `Baseline`.
What is not compared costs the same on both sides.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from backfold.core.folding import Spent
from backfold.providers.price_list import prices_of
from backfold.providers.prices import CACHE_LEAST, Lifetime, Prices
from backfold.providers.replies import Usage
from backfold.watch.baseline import CLIENT_SUMMARY
from backfold.watch.journal import Answered, StoredTurn, Summarized


@dataclass(slots=True)
class Savings:
    """The amounts are in dollars."""

    without: float = 0  # what the prompts and the client's own compactions would have cost without backfold
    compactions: int = 0  # the number of those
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
        """Whether the amount paid is an estimate. The amount `without` always is."""
        return self.reported < self.billed or self.summaries_estimated or not self.listed_prices


@dataclass(slots=True)
class _PromptCache:
    """One model's prompt cache, as its last request left it."""

    turn: StoredTurn
    prompt: int  # the tokens of that request's view
    whole: int  # the tokens of its baseline
    hit_rate: float  # the share of the repeated tokens that were read from the cache, when last seen
    changed: bool = False  # the view has changed since


def was_taken(turn: StoredTurn, answer: Answered | None) -> bool:
    """Whether the provider took the request. If no answer is recorded, any that was sent and fits counts."""
    if answer:
        return answer.error is None
    return not turn.refused and turn.tokens <= turn.budget


def savings_of(
    turns: Sequence[StoredTurn], answers: Mapping[int, Answered], summaries: Sequence[Summarized]
) -> Savings:
    """The turns are in order of time, and the answers are keyed by their turns' tags."""
    total = Savings()
    caches: dict[str, _PromptCache] = {}  # by model
    for turn in turns:
        if any(event.success or event.kind == "pinned" for event in turn.events):
            for one in caches.values():
                one.changed = True
        if turn.baseline and turn.baseline.compacted:
            _add_compaction(total, turn, turn.baseline.compacted, caches.get(turn.model))
        if was_taken(turn, answer := answers.get(turn.tag)):
            usage = answer.usage if answer else Usage()
            caches[turn.model] = _add_turn(total, turn, usage, caches.get(turn.model))
    model = turns[-1].model if turns else ""
    for summary in [*_unrecorded(turns), *summaries]:
        if (spent := summary.spent).input_tokens:
            prices = prices_of(summary.summarizer.partition(":")[2] or model)
            cost = prices.billed(
                spent.input_tokens, spent.output_tokens, cached=spent.cached_tokens, written=spent.written
            )
            total.summaries += cost
            total.without += 0 if summary.compared else cost
            total.listed_prices &= prices.listed
            total.summaries_estimated |= spent.estimated
    return total


def _add_compaction(total: Savings, turn: StoredTurn, prompt: int, before: _PromptCache | None) -> None:
    """The client asks for its summary after its last prompt, and then has only the frozen zone cached."""
    cached = 0
    if before:
        is_warm = turn.at - before.turn.at <= (turn.lifetime or Lifetime()).least
        cached, before.whole = round(is_warm * before.hit_rate * prompt), _frozen(turn)
    total.without += prices_of(turn.model).summary(prompt, CLIENT_SUMMARY, cached=cached)
    total.compactions += 1


def _add_turn(total: Savings, turn: StoredTurn, usage: Usage, before: _PromptCache | None) -> _PromptCache:
    """Bills one request twice: its view as `prompt` tokens, and its baseline as `whole` tokens."""
    prices, lifetime, prompt = prices_of(turn.model), turn.lifetime or Lifetime(), usage.prompt or turn.tokens
    only_grew = bool(before and not before.changed and before.turn.fold == turn.fold)
    baseline = turn.baseline
    whole = baseline.prompt if baseline and baseline.fits and baseline.prompt != turn.tokens else prompt
    cached = usage.cached or 0
    hit_rate = before.hit_rate if before else 1.0
    view_repeats = whole_repeats = 0  # the tokens that also opened the request before
    if before and (cached or turn.at - before.turn.at <= lifetime.least):
        view_repeats = min(before.prompt, prompt) if only_grew else _frozen(turn)
        whole_repeats = min(before.whole, whole) if whole != prompt else view_repeats
        if usage.prompt and only_grew and view_repeats >= CACHE_LEAST:
            hit_rate = min(cached / view_repeats, 1)
    if usage.prompt:
        total.reported += 1
        total.prompts += _prompt_cost(prices, usage, prompt, cached, lifetime)
        total.answers += usage.output * prices.at(prompt).output / 1e6
        if whole != prompt:  # The cache would have worked as well or as badly on the other prompt.
            cached = max(round(hit_rate * whole_repeats), min(cached, whole_repeats or _frozen(turn), whole))
        total.without += _prompt_cost(prices, usage, whole, cached, lifetime)
    else:
        total.prompts += prices.turn(prompt, repeated=view_repeats, lifetime=lifetime)
        total.without += prices.turn(whole, repeated=whole_repeats, lifetime=lifetime)
    total.billed += 1
    total.listed_prices &= prices.listed
    return _PromptCache(turn, prompt, whole, hit_rate)


def _prompt_cost(prices: Prices, usage: Usage, tokens: int, cached: float, lifetime: Lifetime) -> float:
    """The uncached tokens are written to the cache in the same proportion as in the real request."""
    share = usage.written / max(usage.prompt - (usage.cached or 0), 1)
    return prices.billed(tokens, 0, cached=cached, written=share * (tokens - cached), lifetime=lifetime)


def _frozen(turn: StoredTurn) -> int:
    """After a change to the view, only the frozen zone is taken to be in the cache."""
    return turn.frozen or max((event.frozen_tokens for event in turn.events), default=0)


def _unrecorded(turns: Sequence[StoredTurn]) -> list[Summarized]:
    """Version 1 of the store kept no usage for summaries, so each is taken to be as long as was allowed."""
    found, folded = [], 0  # tokens that the last fold took out
    for turn, event in ((one, event) for one in turns if not one.tag for event in one.events):
        if event.kind == "started" and event.summarizer != "digest":
            # A summarizer reads the originals, even of outputs that were cleared.
            read = max(event.tokens_before, turn.original - folded) - event.frozen_tokens
            written = min(read // 5, max(turn.budget // 40, 256), 3000)
            found.append(Summarized(turn.at, event.summarizer or "", Spent(0, read, written, estimated=True)))
        elif event.kind == "compressed":
            folded = turn.original - turn.tokens
    return found
