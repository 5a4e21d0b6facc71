"""Keeping folds cheap, by what is known of the provider's prompt cache.

A summary costs least as a *follow-up*: one more message after the view that was last sent, so that the
provider reads the rest from its cache. In *economy*, old tokens are charged *rent* for each request that
carries them, and a fold starts once that rent has reached the price of the fold.
"""

from __future__ import annotations

from backfold.core.folding import FollowUp
from backfold.core.rewrite import Layout, Rewrite
from backfold.core.turn import Turn
from backfold.providers.message import Part
from backfold.providers.plain import items, plain
from backfold.providers.prices import CACHE_LEAST
from backfold.transcript.notes import hides_text
from backfold.transcript.transcript import within

INSTRUCTION = 600  # tokens, with room for a policy's own instructions
_REREADS = 2_000  # tokens that an agent is taken to read again after a fold


def _can_follow_up(turn: Turn) -> bool:
    """Whether the last view should be cached, and may be sent again with one more message."""
    request, length, form = turn.request, turn.warmth.length, turn.request.transcript.form
    return (
        turn.own_model
        and not request.transcript.redact
        and not (turn.rewrite.fold and turn.rewrite.fold.owed)  # the view lacks those rounds
        and length > turn.layout.active(turn.rewrite)
        and turn.rewrite is turn.arrived
        and turn.state.learned.cache.serves_summaries
        # A follow-up is made from more messages, so a client that edits its history would void it sooner.
        and not turn.state.learned.waste.count
        # It is made from the system text too. If the user is unidentified, a change there voids the fold.
        and not (request.transcript.whose == "anyone" and turn.state.learned.cache.unsteady)
        and request.body is not None
        and not (form.drops_reasoning(request.body) and _has_reasoned_since_the_user(turn.layout, length))
        and form.takes_follow_up(request.body)
    )


def follow_up(turn: Turn, cut: int, max_tokens: int) -> FollowUp | None:
    """None if a summary of the zone before `cut` has to be asked for with a transcript."""
    layout, rewrite, request = turn.layout, turn.rewrite, turn.request
    transcript, length = layout.transcript, turn.warmth.length
    if not _can_follow_up(turn) or cut > length or _hides_originals(layout, rewrite, cut):
        return None
    tokens = layout.scale.tokens(turn.size - layout.tokens_from(length, rewrite))
    room = turn.limits.budget_tokens - tokens
    if transcript.form.output_shares_window:
        room += min(request.envelope.output_limit, turn.limits.budget_tokens)
    if (
        tokens < CACHE_LEAST
        or room < INSTRUCTION + 2 * max_tokens
        or tokens + INSTRUCTION > turn.limits.budget_tokens
    ):
        return None
    form, view = transcript.form, plain(layout.view(request, rewrite))
    messages = items(view[form.list_field])
    view = form.cut_short(view, len(messages) - (len(transcript) - length))
    later = (
        piece for piece in layout.voices.read(cut, length) if piece.voice in ("model", "call") and piece.text
    )
    turns = len(within(transcript.starts, cut, length))
    return FollowUp(form, view, tokens, room, length, turns, next(later, None))


def _hides_originals(layout: Layout, rewrite: Rewrite, cut: int) -> bool:
    """Whether the view has cleared or shortened some of the zone. A summarizer must read the originals.

    It can read a repeated output where that is repeated.
    """
    first, entries = layout.active(rewrite), layout.transcript.entries
    return any(
        first <= index < cut and edit.kind not in ("restored", "repeated")
        for (index, _), edit in rewrite.edits.items()
    ) or any(hides_text(part) for entry in entries[first:cut] for part in entry.message.parts)


def _has_reasoned_since_the_user(layout: Layout, length: int) -> bool:
    """A model that drops this reasoning once the user speaks loses the cache from there on."""
    for entry in reversed(layout.transcript.entries[:length]):
        message = entry.message
        if message.starts_turn:
            break
        if message.signed or (message.role == "model" and any(map(_is_reasoning, message.parts))):
            return True
    return False


def _is_reasoning(part: Part) -> bool:
    return bool(part.text or part.hidden) if part.kind == "reasoning" else part.text.startswith("<think>")


def freed(turn: Turn) -> int:
    """About the units that a fold would take out of the view now."""
    layout = turn.layout
    newest = layout.tokens_from(layout.transcript.newest_round(), turn.rewrite)
    return turn.size - layout.frozen.tokens - layout.shares.total - max(turn.limits.recent, newest)


def is_paid_for(turn: Turn) -> bool:
    """Adds this request's rent, and says whether a fold has been paid for."""
    layout, use, warmth = turn.layout, turn.state.learned.cache, turn.warmth
    prices, tokens, shares = turn.prices_of(layout.transcript.model), layout.scale.tokens, layout.shares
    kept = turn.size - freed(turn)
    now, then, frozen = tokens(turn.size), tokens(kept), tokens(layout.frozen.tokens)
    if now <= then:
        return False

    def rate(prompt: int, hits: float) -> float:
        """Dollars for each token of a prompt of this size, if that share of it is cached."""
        rates = prices.at(prompt, warmth.lifetime)
        missed = rates.cache_write if warmth.in_use else rates.input
        return (hits * rates.cache_read + (1 - hits) * missed) / 1e6

    hits = use.hits if warmth.in_use else 0
    hits_now = hits if warmth.length else 0  # after a pause, this request finds nothing cached
    use.rent += now * rate(now, hits_now) - then * rate(then, hits_now)
    # A fold costs one cold prompt, what the agent then reads again, and its summary.
    price = (then - frozen) * (rate(then, 0) - rate(then, hits)) + _REREADS * rate(then, 0)
    if turn.summarizer_name or turn.own_model:
        cached = _can_follow_up(turn)
        named = turn.prices_of((turn.summarizer_name or "").partition(":")[2])
        writer = named if named.listed else prices
        prompt, output = now if cached else now - then, tokens(shares.summary_of(turn.size - kept))
        price += writer.summary(prompt + INSTRUCTION, output, cached=round(now * hits) if cached else 0)
    return use.rent >= price
