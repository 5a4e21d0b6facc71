"""Asking for a summary as a follow-up to the view that was last sent, so that it is read from the cache."""

from __future__ import annotations

from backfold.core.clearing import is_edited
from backfold.core.folding import FollowUp
from backfold.core.rewrite import Layout, Rewrite
from backfold.core.turn import Step
from backfold.providers.plain import items, plain
from backfold.providers.prices import CACHE_LEAST
from backfold.transcript.transcript import within

INSTRUCTION = 600  # tokens, with room for a policy's own instructions


def is_possible(step: Step) -> bool:
    """Whether the last view should be cached, and may be sent again with one more message."""
    request, length = step.order.request, step.progress.warmth.length
    return (
        step.order.own_model
        and not request.transcript.redact
        and length > step.layout.active(step.rewrite)
        and step.rewrite is step.progress.arrived
        and step.state.learned.cache.serves_summaries
        # A client that edits its history would void this fold sooner than another.
        and not step.state.learned.waste.count
        # With no owner, so would one that changes its system text, since a follow-up is shown that too.
        and not (request.transcript.whose == "anyone" and step.state.learned.cache.unsteady)
        and request.body is not None
        and not _loses_reasoning(step.layout, length)
        and request.transcript.form.takes_follow_up(request.body)
    )


def planned(step: Step, cut: int, max_tokens: int) -> FollowUp | None:
    """None if a summary of the zone before `cut` has to be asked for with a transcript."""
    layout, rewrite, request = step.layout, step.rewrite, step.order.request
    transcript, length = layout.transcript, step.progress.warmth.length
    if not is_possible(step) or cut > length or _hides_originals(layout, rewrite, cut):
        return None
    tokens = layout.scale.tokens(step.size - layout.tokens_from(length, rewrite))
    room = step.limits.budget_tokens - tokens
    if transcript.form.output_shares_window:
        room += min(request.envelope.output_limit, step.limits.budget_tokens)
    if (
        tokens < CACHE_LEAST
        or room < INSTRUCTION + 2 * max_tokens
        or tokens + INSTRUCTION > step.limits.budget_tokens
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
    first, entries = layout.active(rewrite), layout.transcript.entries
    return any(
        first <= index < cut and edit.kind != "restored" for (index, _), edit in rewrite.edits.items()
    ) or any(is_edited(part) for entry in entries[first:cut] for part in entry.message.parts)


def _loses_reasoning(layout: Layout, length: int) -> bool:
    """Some models drop a turn's reasoning once the user speaks, and with it the cache from there on."""
    transcript = layout.transcript
    signed = within(transcript.signed, 0, length) if transcript.form.drops_reasoning(transcript.model) else []
    return bool(signed) and not any(
        entry.message.starts_turn for entry in transcript.entries[signed[-1] : length]
    )
