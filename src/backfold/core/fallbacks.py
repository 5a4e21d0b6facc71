"""The steps of the ladder that need no summary."""

from __future__ import annotations

import dataclasses
from contextlib import suppress

from msgspec.structs import replace

from backfold.core import clearing, folding, restoring, shortening
from backfold.core.events import CompressionError, ContextOverflowError
from backfold.core.folding import Failure
from backfold.core.rewrite import Rewrite
from backfold.core.turn import Step
from backfold.errors import RedactionError
from backfold.memory.text import standing_pins
from backfold.text import Count

PINS = 0.2  # pins are never dropped, so they may take only this share of the room


def apply_remedy(step: Step, rejected_units: int) -> None:
    """Do what the provider's last error called for."""
    remedy, step.state.learned.remedy = step.state.learned.remedy, None
    if remedy == "signature":
        new = replace(step.rewrite, stale=len(step.layout.transcript))
        step.change(new, "stripped", remedy, before=rejected_units)
    elif remedy == "bytes" and (edits := clearing.remove_media(step.layout, step.rewrite)):
        step.change(step.layout.revised(step.rewrite, edits=edits), "stripped", remedy)


def too_many(pins: list[str], room: int, count: Count) -> bool:
    return sum(map(count, standing_pins(pins))) > room * PINS


def apply_pins(step: Step) -> None:
    pins, fold = step.state.pins, step.rewrite.fold
    with suppress(RedactionError):  # the next turn tries again
        fold = fold or (folding.inherited(step.layout) if pins else None)
    if fold and (wanted := standing_pins(fold.memory.pins, pins)) != fold.memory.pins:
        fold = folding.with_memory(fold, replace(fold.memory, pins=wanted), step.layout.transcript.count)
        step.change(step.layout.revised(step.rewrite, fold), "pinned", None)


def restore_calls(step: Step) -> None:
    layout, old = step.layout, step.rewrite
    if old.fold and (fold := folding.with_needed(layout, old.fold)) is not old.fold:
        step.change(
            layout.revised(old, fold, clearing.of_carried(layout, old, fold)), "restored", "open_call"
        )


def restore(step: Step) -> None:
    layout, old = step.layout, step.rewrite
    if old and (
        edits := restoring.restored(layout, old, layout.transcript.newest_round(), step.limits.hard - 1)
    ):
        step.change(layout.revised(old, edits=edits), "restored", None)


def clear_after(step: Step, pause: float) -> None:
    """Once the provider's cache has gone cold, clearing costs nothing."""
    policy, warmth = step.policy, step.progress.warmth
    if warmth.in_use and warmth.lifetime.is_long and pause < warmth.lifetime.most:
        return
    due = policy.idle is not None and pause >= policy.idle
    if not due and policy.idle_when_full is not None and pause >= policy.idle_when_full:
        due = step.layout.scale.tokens(step.size) > policy.idle_full * step.limits.full_tokens
    if due and (edits := clearing.clear(step.layout, step.rewrite)):
        step.change(
            step.layout.revised(step.rewrite, edits=edits), "cleared", "idle", cleared_count=len(edits)
        )


def bridge(step: Step, cut: int) -> bool:
    """Clear no more than it takes to send the view while a summary runs. False if clearing is not enough."""
    layout, old, size = step.layout, step.rewrite, step.size
    offered = clearing.clear(layout, old)
    savings = {place: layout.part_tokens(place, old) - edit.tokens for place, edit in offered.items()}
    edits = {}
    for place in sorted(offered, key=lambda place: (place[0] >= cut, -savings[place])):
        # Outputs that the summary will replace are cleared first. Newer ones are cleared only if the view
        # would not fit otherwise.
        if size >= step.limits.hard if place[0] < cut else size > step.limits.safe:
            edits[place], size = replace(offered[place], kind="bridged"), size - savings[place]
    new = layout.revised(old, edits=edits)
    if layout.size(new) > step.limits.safe:
        return False
    if edits:
        step.change(new, "cleared", "bridge", cleared_count=len(edits))
    return True


def make_fit(step: Step, failure: Failure | None) -> None:
    """Clear if a summary failed, shorten if need be, and report. If this raises, the state is unchanged."""
    layout, events = step.layout, step.progress.events
    policy, new, before = step.policy, step.rewrite, step.size
    cleared = clearing.clear(layout, new) if failure and before >= step.limits.hard else {}
    if cleared:
        new = layout.revised(new, edits=cleared)
    unshortened = after = layout.size(new) if cleared else before
    if after > step.limits.safe:
        whole, new = new, _shortened(step, new)
        if layout.size(new) > step.limits.budget and whole.fold:
            lighter = folding.with_only_needed(layout, whole.fold)
            new = new if lighter is whole.fold else _shortened(step, layout.revised(whole, lighter))
        after = layout.size(new)
    if step.layout.scale.tokens(after) > step.limits.budget_tokens:
        pinned = too_many(step.state.pins, max(step.limits.room, 1), layout.transcript.count)
        failure = failure or Failure("pins" if pinned else "newest_round")
        raise ContextOverflowError(
            step.tell("failed", failure.reason, detail=failure.detail, spent=failure.spent, after=after)
        )
    if failure and not cleared and policy.stop_on_failure:
        raise CompressionError(
            step.tell("failed", failure.reason, detail=failure.detail, spent=failure.spent)
        )
    pasted = any(
        edit.kind == "paste" and edit is not step.rewrite.edits.get(at) for at, edit in new.edits.items()
    )
    if new is not step.rewrite:
        step.commit(new)
    if after < unshortened:
        landed = events.pop() if not failure and events and events[-1].kind == "compressed" else None
        reason = "oversized_paste" if pasted else "oversized_output"
        shortened = step.tell("shortened", reason, before=unshortened)
        if landed:  # the outcome comes last, with the size of what is sent
            events.append(dataclasses.replace(landed, tokens_after=shortened.tokens_after))
    if failure:
        kind = "degraded" if cleared else "failed"
        step.tell(
            kind,
            failure.reason,
            detail=failure.detail,
            spent=failure.spent,
            before=before,
            cleared_count=len(cleared),
        )
    elif step.order.manual and not any(event.success for event in events):
        step.tell("skipped", "nothing_to_compress")


def _shortened(step: Step, rewrite: Rewrite) -> Rewrite:
    layout, limits = step.layout, step.limits
    # Aim between the two thresholds, so that the next turn can fold in the background.
    goal = (limits.soft + limits.hard) // 2
    for pastes in (False, True):  # the user's own text is cut only if all else is not enough
        new = layout.revised(
            rewrite, edits=shortening.shorten(layout, rewrite, goal, limits.safe, pastes=pastes)
        )
        if layout.size(new) <= limits.safe:
            return new
        bare = _without_index(step, new)
        if layout.size(bare) <= limits.safe:
            break
    return bare if layout.size(new) > limits.budget else new


def _without_index(step: Step, rewrite: Rewrite) -> Rewrite:
    """The next fold builds it again."""
    if not (rewrite.fold and rewrite.fold.memory.names):
        return rewrite
    memory = replace(rewrite.fold.memory, names=())
    return step.layout.revised(
        rewrite, folding.with_memory(rewrite.fold, memory, step.layout.transcript.count)
    )
