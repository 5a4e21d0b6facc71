"""Folding when it pays: once old tokens have cost as much in rent as a fold would cost."""

from __future__ import annotations

from backfold.core import follow_up
from backfold.core.turn import Step

_REREADS = 2_000  # tokens that an agent is taken to read again after a fold


def freed(step: Step) -> int:
    """About the units that a fold would take out of the view now."""
    layout = step.layout
    newest = layout.tokens_from(layout.transcript.newest_round(), step.rewrite)
    return step.size - layout.frozen.tokens - layout.shares.total - max(step.limits.recent, newest)


def is_due(step: Step) -> bool:
    """Adds this request's rent, and says whether a fold has been paid for."""
    layout, use, warmth = step.layout, step.state.learned.cache, step.progress.warmth
    prices, tokens, shares = (
        step.order.prices_of(layout.transcript.model),
        layout.scale.tokens,
        layout.shares,
    )
    kept = step.size - freed(step)
    now, then, frozen = tokens(step.size), tokens(kept), tokens(layout.frozen.tokens)
    if now <= then:
        return False

    def rate(prompt: int, hits: float) -> float:
        rates = prices.at(prompt, warmth.lifetime)
        missed = rates.cache_write if warmth.in_use else rates.input
        return (hits * rates.cache_read + (1 - hits) * missed) / 1e6

    hits = use.hits * warmth.in_use
    paid = hits * bool(warmth.length)
    use.rent += now * rate(now, paid) - then * rate(then, paid)
    price = (then - frozen) * (rate(then, 0) - rate(then, hits)) + _REREADS * rate(then, 0)
    if step.order.summarizer or step.order.own_model:
        cached = follow_up.is_possible(step)
        named = step.order.prices_of((step.order.summarizer or "").partition(":")[2])
        writer = named if named.listed else prices
        prompt, output = now if cached else now - then, tokens(shares.summary_of(step.size - kept))
        price += writer.summary(prompt + follow_up.INSTRUCTION, output, cached=round(now * hits * cached))
    return use.rent >= price
