"""The rungs of the ladder that need no summary."""

from __future__ import annotations

from dataclasses import replace

from backfold.core import clearing, folding
from backfold.core.events import CompressionError, ContextOverflowError
from backfold.core.feedback import Feedback
from backfold.core.rewrite import Rewrite
from backfold.core.turn import Failure, Step


def apply_remedy(step: Step, feedback: Feedback) -> None:
    """What the provider's last error called for."""
    remedy, feedback.remedy = feedback.remedy, None
    if remedy == "signature":
        new = replace(step.rewrite, stale=len(step.layout.transcript))
        step.change(new, "stripped", remedy, before=feedback.last_units)
    elif remedy == "bytes" and (edits := clearing.remove_media(step.layout, step.rewrite)):
        step.change(step.layout.revised(step.rewrite, edits=edits), "stripped", remedy)


def apply_reference(step: Step) -> None:
    """A fold that was taken over from another conversation must not open that one's originals."""
    fold, references = step.rewrite.fold, step.conversation.references
    if (
        fold
        and references
        and (old := fold.memory.reference)
        and old != (new := references.of(fold.key, old))
    ):
        fold = folding.with_memory(fold, replace(fold.memory, reference=new), step.conversation.count)
        step.conversation.commit(step.layout.revised(step.rewrite, fold))


def apply_pins(step: Step) -> None:
    pins = step.conversation.pins
    fold = step.rewrite.fold or (folding.inherited(step.layout) if pins else None)
    if fold and (missing := [pin for pin in pins if pin not in fold.memory.pins]):
        memory = replace(fold.memory, pins=(*fold.memory.pins, *missing))
        fold = folding.with_memory(fold, memory, step.conversation.count)
        step.change(step.layout.revised(step.rewrite, fold), "pinned", None)


def clear_after(step: Step, pause: float) -> None:
    """After a pause the provider's cache is cold anyway, so clearing costs nothing."""
    policy = step.conversation.policy
    due = policy.idle is not None and pause >= policy.idle
    if not due and policy.idle_when_full is not None and pause >= policy.idle_when_full:
        due = step.scene.gauge.tokens(step.size) > policy.idle_full * step.limits.budget_tokens
    if due and (edits := clearing.clear(step.layout, step.rewrite, policy)):
        step.change(
            step.layout.revised(step.rewrite, edits=edits), "cleared", "idle", cleared_count=len(edits)
        )


def bridge(step: Step, cut: int) -> bool:
    """Clear no more than it takes to send the view while a summary runs. False if clearing is not enough."""
    layout, old, size = step.layout, step.rewrite, step.size
    offered = clearing.clear(layout, old, step.conversation.policy)
    savings = {place: layout.part_tokens(place, old) - edit.tokens for place, edit in offered.items()}
    edits = {}
    for place in sorted(offered, key=lambda place: (place[0] >= cut, -savings[place])):
        # What the summary will replace goes first, and the rest only to spare a wait.
        if size >= step.limits.hard if place[0] < cut else size > step.limits.safe:
            edits[place], size = replace(offered[place], kind="bridged"), size - savings[place]
    new = layout.revised(old, edits=edits)
    if layout.size(new) > step.limits.safe:
        return False
    if edits:
        step.change(new, "cleared", "bridge", cleared_count=len(edits))
    return True


def make_fit(step: Step, failure: Failure | None) -> None:
    """Clear if a summary failed, shorten if need be, and tell the outcome. An error changes nothing."""
    conversation, layout, events = step.conversation, step.layout, step.turn.events
    policy, new, before = conversation.policy, step.rewrite, step.size
    cleared = clearing.clear(layout, new, policy) if failure and before >= step.limits.hard else {}
    if cleared:
        new = layout.revised(new, edits=cleared)
    unshortened = after = layout.size(new) if cleared else before
    if after > step.limits.safe:
        new = _shortened(step, new)
        after = layout.size(new)
    if step.scene.gauge.tokens(after) > step.limits.budget_tokens:
        failure = failure or Failure("pins" if conversation.too_many(conversation.pins) else "newest_round")
        raise ContextOverflowError(step.tell("failed", failure.reason, detail=failure.detail, after=after))
    if failure and not cleared and policy.stop_on_failure:
        raise CompressionError(step.tell("failed", failure.reason, detail=failure.detail))
    if new is not step.rewrite:
        conversation.commit(new)
    if after < unshortened:
        landed = events.pop() if not failure and events and events[-1].kind == "compressed" else None
        shortened = step.tell("shortened", "oversized_output", before=unshortened)
        if landed:  # the outcome comes last, with the size of what is sent
            events.append(replace(landed, tokens_after=shortened.tokens_after))
    if failure:
        kind = "degraded" if cleared else "failed"
        step.tell(kind, failure.reason, detail=failure.detail, before=before, cleared_count=len(cleared))
    elif step.turn.manual and not any(event.success for event in events):
        step.tell("skipped", "nothing_to_compress")


def _shortened(step: Step, rewrite: Rewrite) -> Rewrite:
    layout, limits = step.layout, step.limits
    # Between the thresholds, so that the next turn can fold it in the background.
    goal = (limits.soft + limits.hard) // 2
    edits = clearing.shorten(layout, rewrite, step.conversation.policy, goal, limits.safe)
    rewrite = layout.revised(rewrite, edits=edits)
    fold = rewrite.fold
    if fold and fold.memory.names and layout.size(rewrite) > limits.budget:  # the next fold builds it again
        bare = folding.with_memory(fold, replace(fold.memory, names=()), step.conversation.count)
        return layout.revised(rewrite, bare)
    return rewrite
