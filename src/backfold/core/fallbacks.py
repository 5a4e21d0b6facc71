"""The steps of the ladder that need no summary."""

from __future__ import annotations

import dataclasses
from contextlib import suppress

from msgspec.structs import replace

from backfold.core import folding
from backfold.core.edits import clear, of_carried, remove_media, shorten
from backfold.core.events import CompressionError, ContextOverflowError
from backfold.core.folding import Failure
from backfold.core.restoring import with_meant
from backfold.core.rewrite import Rewrite
from backfold.core.turn import Turn
from backfold.errors import RedactionError
from backfold.memory.text import standing_pins
from backfold.text import Count

PINS = 0.2  # pins are never dropped, so they may take only this share of the room


def apply_remedy(turn: Turn, rejected_units: int) -> None:
    """Do what the provider's last error called for."""
    remedy, turn.state.learned.remedy = turn.state.learned.remedy, None
    if remedy == "signature":
        new = replace(turn.rewrite, stale=len(turn.layout.transcript))
        turn.change(new, "stripped", remedy, before=rejected_units)
    elif remedy == "bytes" and (edits := remove_media(turn.layout, turn.rewrite)):
        turn.change(turn.layout.revised(turn.rewrite, edits=edits), "stripped", remedy)


def too_many(pins: list[str], room: int, count: Count) -> bool:
    return sum(map(count, standing_pins(pins))) > room * PINS


def apply_pins(turn: Turn) -> None:
    """Rewrites the memory text if the pins have changed."""
    pins, fold = turn.state.pins, turn.rewrite.fold
    with suppress(RedactionError):  # the next turn tries again
        fold = fold or (folding.inherited(turn.layout) if pins else None)
    if fold and (wanted := standing_pins(fold.memory.pins, pins)) != fold.memory.pins:
        fold = folding.with_memory(fold, replace(fold.memory, pins=wanted), turn.layout.transcript.count)
        turn.change(turn.layout.revised(turn.rewrite, fold), "pinned", None)


def restore_calls(turn: Turn) -> None:
    """Brings a folded call back into view once its result has come, or the view would be invalid."""
    layout, old = turn.layout, turn.rewrite
    if old.fold and (fold := folding.with_needed(layout, old.fold)) is not old.fold:
        turn.change(layout.revised(old, fold, of_carried(layout, old, fold)), "restored", "open_call")


def restore(turn: Turn) -> None:
    """Brings back what a result of the newest round only points to."""
    layout, old = turn.layout, turn.rewrite
    if (new := with_meant(layout, old, layout.transcript.newest_round(), turn.limits.hard - 1)) is not old:
        turn.change(new, "restored", None)


def clear_after(turn: Turn, pause: float) -> None:
    """Clears after a long pause. The provider's cache has gone cold by then, so that costs nothing."""
    policy, warmth = turn.policy, turn.warmth
    if warmth.in_use and warmth.lifetime.is_long and pause < warmth.lifetime.most:
        return
    due = policy.idle is not None and pause >= policy.idle
    if not due and policy.idle_when_full is not None and pause >= policy.idle_when_full:
        due = turn.layout.scale.tokens(turn.size) > policy.idle_full * turn.limits.full_tokens
    if due and (edits := clear(turn.layout, turn.rewrite)):
        turn.change(
            turn.layout.revised(turn.rewrite, edits=edits), "cleared", "idle", cleared_count=len(edits)
        )


def make_fit(turn: Turn, failure: Failure | None) -> None:
    """Clear if a summary failed, shorten if need be, and report. If this raises, the state is unchanged."""
    layout, events = turn.layout, turn.events
    policy, new, before = turn.policy, turn.rewrite, turn.size
    cleared = clear(layout, new) if failure and before >= turn.limits.hard else {}
    if cleared:
        new = layout.revised(new, edits=cleared)
    unshortened = after = layout.size(new) if cleared else before
    if after > turn.limits.safe:
        whole, new = new, _shortened(turn, new)
        if layout.size(new) > turn.limits.budget and whole.fold:
            lighter = folding.with_only_needed(layout, whole.fold)
            new = new if lighter is whole.fold else _shortened(turn, layout.revised(whole, lighter))
        after = layout.size(new)
    if turn.layout.scale.tokens(after) > turn.limits.budget_tokens:
        pinned = too_many(turn.state.pins, max(turn.limits.room, 1), layout.transcript.count)
        failure = failure or Failure("pins" if pinned else "newest_round")
        raise ContextOverflowError(turn.tell_failure(failure, after=after))
    if failure and not cleared and policy.stop_on_failure:
        raise CompressionError(turn.tell_failure(failure))
    pasted = any(
        edit.kind == "paste" and edit is not turn.rewrite.edits.get(at) for at, edit in new.edits.items()
    )
    if new is not turn.rewrite:
        turn.commit(new)
    if after < unshortened:
        landed = events.pop() if not failure and events and events[-1].kind == "compressed" else None
        reason = "oversized_paste" if pasted else "oversized_output"
        shortened = turn.tell("shortened", reason, before=unshortened)
        if landed:  # the outcome comes last, with the size of what is sent
            events.append(dataclasses.replace(landed, tokens_after=shortened.tokens_after))
    if failure:
        kind = "degraded" if cleared else "failed"
        turn.tell_failure(failure, kind, before=before, cleared_count=len(cleared))
    elif turn.manual and not any(event.success for event in events):
        turn.tell("skipped", "nothing_to_compress")


def _shortened(turn: Turn, rewrite: Rewrite) -> Rewrite:
    layout, limits = turn.layout, turn.limits
    # Aim between the two thresholds, so that the next turn can fold in the background.
    goal = (limits.soft + limits.hard) // 2
    for pastes in (False, True):  # the user's own text is cut only if all else is not enough
        new = layout.revised(rewrite, edits=shorten(layout, rewrite, goal, limits.safe, pastes=pastes))
        if layout.size(new) <= limits.safe:
            return new
        bare = folding.with_less_memory(layout, new, limits.budget)
        if layout.size(bare) <= limits.safe:
            break
    return bare if layout.size(new) > limits.budget else new
