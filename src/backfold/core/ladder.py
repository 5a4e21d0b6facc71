"""The ladder: what one turn does, from nothing at all to an error.

`Ladder.step` either finishes a turn with a view or names a job to wait for. After the wait the driver
calls it again, and it starts from the top: another thread may have used the session in between.
The driver runs whatever `Ladder.job` holds, and stops a job that it no longer holds.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from backfold import formats
from backfold.core import clearing, folding
from backfold.core.breaker import Breaker
from backfold.core.conversation import Conversation, Scene
from backfold.core.events import Event, View
from backfold.core.feedback import Feedback, Sent
from backfold.core.names import Tally
from backfold.core.rewrite import Rewrite
from backfold.errors import CompressionError, ContextOverflowError

_LEAST_ROOM = 150  # for the smallest memory text and round
_JOBS_PER_TURN = 2


@dataclass(frozen=True, slots=True)
class Failure:
    reason: str
    detail: str | None = None


@dataclass(frozen=True, slots=True)
class Written:
    summaries: Sequence[str]
    tally: Tally


@dataclass(slots=True, eq=False)
class Job:
    plan: folding.Plan
    reason: str
    owner: object  # the ladder that started it; its copies may use the outcome, but not cancel it
    outcome: Written | Failure | None = None


@dataclass(slots=True)
class Turn:
    request: Any
    manual: bool = False
    focus: str | None = None
    events: list[Event] = field(default_factory=list)
    awaited: Job | None = None
    expired: bool = False  # set by the driver when the caller has waited long enough
    jobs: int = 0
    sent: Sent | None = None  # what the provider's answer will be about
    satisfied: bool = False  # a manual turn got its fold


class Ladder:
    def __init__(self, conversation: Conversation, summarizer: str = "digest") -> None:
        self.conversation = conversation
        self.policy = conversation.policy
        self.summarizer = summarizer
        self.breaker = Breaker(self.policy)
        self.feedback = Feedback()
        self.job: Job | None = None
        self.active_at: float | None = None

    def step(self, turn: Turn, now: float) -> View | Job:
        conversation = self.conversation
        if conversation.held_by_server(turn.request):
            self.feedback.sent(None)
            return View(request=formats.copied(*formats.unpack(turn.request)), tokens=0, events=[])
        scene = conversation.read(turn.request)
        if self.feedback.adopt(scene.gauge):
            scene = conversation.read(turn.request)
        limits = scene.limits
        if limits.room < _LEAST_ROOM and self._size(scene) > limits.budget:
            raise ContextOverflowError(self._tell(turn, scene, "failed", Failure("frozen_zone")))
        self._apply_remedy(turn, scene)
        self._collect(turn, scene, now)
        self._apply_pins(turn, scene)
        self._clear_if_idle(turn, scene, now)
        failure = None
        if self._size(scene) >= limits.hard or (turn.manual and not turn.satisfied):
            needed = self._summary_needed(turn, scene, now)
            if isinstance(needed, Job):
                turn.awaited = needed
                return needed
            failure = needed
        self._make_fit(turn, scene, failure)
        # A turn that has an outcome ends with it; the next one can start a job.
        if not turn.events and self._size(scene) >= limits.soft and not self._running(scene):
            self._start(turn, scene, "soft", now)
        return self._view(turn, scene)

    def finish(self, job: Job, outcome: Written | Failure, now: float) -> None:
        if job is self.job and job.outcome is None:
            job.outcome = outcome
            if isinstance(outcome, Failure):
                self.breaker.fail(now)

    def cancel(self) -> None:
        if self.job and self.job.owner is self and self.job.outcome is None:
            self.job.outcome = Failure("cancelled")
        self.job = None

    def copy_from(self, other: Ladder) -> None:
        self.breaker = replace(other.breaker, policy=self.policy)
        self.active_at, self.feedback.remedy = other.active_at, other.feedback.remedy
        self.job = other.job if other.job and not isinstance(other.job.outcome, Failure) else None

    # Summaries

    def _running(self, scene: Scene) -> Job | None:
        return self.job if self.job and self.job.plan.stands(scene.layout) else None

    def _summary_needed(self, turn: Turn, scene: Scene, now: float) -> Job | Failure | None:
        """The job to wait for, or why there will be no summary; None when there is nothing to summarize."""
        if turn.awaited and isinstance(turn.awaited.outcome, Failure):
            return turn.awaited.outcome
        running = self._running(scene)
        if running and (not turn.focus or turn.jobs):
            return Failure("timeout") if turn.expired else running
        if turn.jobs >= _JOBS_PER_TURN or turn.expired:
            return None
        return self._start(turn, scene, "manual" if turn.manual else "hard", now)

    def _start(self, turn: Turn, scene: Scene, reason: str, now: float) -> Job | Failure | None:
        paused = not turn.manual and self.breaker.is_open(now)
        if paused and reason == "soft":
            return None
        conversation = self.conversation
        plan = folding.plan(
            scene.layout,
            conversation.rewrite,
            scene.limits,
            conversation.archive,
            conversation.pins,
            manual_target=self.policy.target if turn.manual else None,
            focus=turn.focus,
        )
        if plan is None:
            return None
        if paused:
            return Failure(self.breaker.reason)
        self.cancel()
        self.job = Job(plan, reason, self)
        turn.jobs += 1
        self._tell(turn, scene, "started", Failure(reason))
        return self.job

    def _collect(self, turn: Turn, scene: Scene, now: float) -> None:
        """Land a finished job. One for another branch waits, in case the caller returns to it."""
        job = self._running(scene)
        if job is None or job.outcome is None:
            return
        self.job = None
        if isinstance(job.outcome, Written) and not self._land(turn, scene, job, job.outcome):
            job.outcome = Failure("not_smaller")
            self.breaker.fail(now)
        elif job.owner is not self and isinstance(job.outcome, Failure) and job.outcome.reason != "cancelled":
            self.breaker.fail(now)
        if isinstance(job.outcome, Failure) and job is not turn.awaited:
            self._tell(turn, scene, "failed", job.outcome)

    def _land(self, turn: Turn, scene: Scene, job: Job, written: Written) -> bool:
        conversation, layout, old = self.conversation, scene.layout, self.conversation.rewrite
        fold = folding.make_fold(layout, old, job.plan, written.summaries, written.tally, conversation.pins)
        outputs = [place for place, _ in clearing.parts(layout, fold.carried, "result")]
        new = conversation.revised(
            layout, old, fold, clearing.placeholders(layout, old, outputs, self.policy)
        )
        if scene.gauge.tokens(layout.size(new)) >= scene.gauge.tokens(layout.size(old)):
            return False
        self.breaker.succeed()
        for entry in job.plan.zone:
            conversation.archive.add(entry)
        self._change(turn, scene, "compressed", job.reason, new)
        turn.satisfied = job.reason == "manual" or (not turn.focus and self._size(scene) < scene.limits.soft)
        return True

    # Changes with no summary

    def _apply_remedy(self, turn: Turn, scene: Scene) -> None:
        remedy, self.feedback.remedy = self.feedback.remedy, None
        old, layout = self.conversation.rewrite, scene.layout
        if remedy == "signature":
            new = replace(old, stale=len(layout.transcript))
            self._change(turn, scene, "stripped", remedy, new, before=self.feedback.last_units)
        elif remedy == "bytes" and (edits := clearing.remove_media(layout, old)):
            self._change(
                turn, scene, "stripped", remedy, self.conversation.revised(layout, old, old.fold, edits)
            )

    def _apply_pins(self, turn: Turn, scene: Scene) -> None:
        conversation, old = self.conversation, self.conversation.rewrite
        fold = old.fold or (folding.inherited(scene.layout) if conversation.pins else None)
        if fold and (missing := [pin for pin in conversation.pins if pin not in fold.memory.pins]):
            memory = replace(fold.memory, pins=(*fold.memory.pins, *missing))
            fold = folding.with_memory(fold, memory, conversation.count)
            self._change(turn, scene, "pinned", None, conversation.revised(scene.layout, old, fold, {}))

    def _clear_if_idle(self, turn: Turn, scene: Scene, now: float) -> None:
        """After a pause the provider's cache is cold anyway, so clearing costs nothing."""
        policy, old = self.policy, self.conversation.rewrite
        pause = 0 if self.active_at is None or turn.awaited or turn.manual else now - self.active_at
        self.active_at = now
        long = policy.idle is not None and pause >= policy.idle
        shorter = policy.idle_when_full is not None and pause >= policy.idle_when_full
        if not pause or not (long or shorter):
            return
        full = scene.gauge.tokens(self._size(scene)) > policy.idle_full * scene.limits.budget_tokens
        if (long or full) and (edits := clearing.clear(scene.layout, old, policy)):
            new = self.conversation.revised(scene.layout, old, old.fold, edits)
            self._change(turn, scene, "cleared", "idle", new, cleared=len(edits))

    def _make_fit(self, turn: Turn, scene: Scene, failure: Failure | None) -> None:
        """The lower rungs. Nothing is committed unless the view will be sent."""
        conversation, layout, limits = self.conversation, scene.layout, scene.limits
        old = new = conversation.rewrite
        before = layout.size(old)
        cleared = clearing.clear(layout, old, self.policy) if failure and before >= limits.hard else {}
        if cleared:
            new = conversation.revised(layout, old, old.fold, cleared)
        unshortened = after = layout.size(new)
        if after > limits.safe:
            # Between the thresholds, so that the next turn can fold it in the background.
            edits = clearing.shorten(layout, new, self.policy, (limits.soft + limits.hard) // 2, limits.safe)
            new = conversation.revised(layout, new, new.fold, edits)
            after = layout.size(new)
        if after > limits.budget and new.fold and new.fold.memory.names:  # the next fold builds it again
            fold = folding.with_memory(new.fold, replace(new.fold.memory, names=()), conversation.count)
            new = conversation.revised(layout, new, fold, {})
            after = layout.size(new)
        if after > limits.budget:
            failure = failure or Failure(
                "pins" if conversation.too_many(conversation.pins) else "newest_round"
            )
            raise ContextOverflowError(self._tell(turn, scene, "failed", failure, before, after))
        if failure and not cleared and self.policy.stop_on_failure:
            raise CompressionError(self._tell(turn, scene, "failed", failure))
        if new is not old:
            conversation.commit(new)
        if after < unshortened:
            self._tell(turn, scene, "shortened", Failure("oversized_output"), unshortened, after)
        if failure:
            self._tell(turn, scene, "degraded" if cleared else "failed", failure, before, after, len(cleared))
        elif after < unshortened and len(turn.events) > 1 and turn.events[-2].kind == "compressed":
            turn.events.append(replace(turn.events.pop(-2), tokens_after=scene.gauge.tokens(after)))
        elif turn.manual and not any(event.success for event in turn.events):
            self._tell(turn, scene, "skipped", Failure("nothing_to_compress"))

    # Reporting

    def _size(self, scene: Scene) -> int:
        return scene.layout.size(self.conversation.rewrite)

    def _change(
        self,
        turn: Turn,
        scene: Scene,
        kind: str,
        reason: str | None,
        new: Rewrite,
        *,
        before: int | None = None,
        cleared: int = 0,
    ) -> None:
        before = before or self._size(scene)
        self.conversation.commit(new)
        self._tell(turn, scene, kind, Failure(reason) if reason else None, before, None, cleared)

    def _tell(
        self,
        turn: Turn,
        scene: Scene,
        kind: str,
        cause: Failure | None,
        before: int | None = None,
        after: int | None = None,
        cleared: int = 0,
    ) -> Event:
        size, tokens = self._size(scene), scene.gauge.tokens
        event = Event(
            kind=kind,
            reason=cause.reason if cause else None,
            detail=cause.detail if cause else None,
            tokens_before=tokens(before or size),
            tokens_after=tokens(after or size),
            cleared_count=cleared,
            estimated=self.conversation.estimated,
            budget=scene.limits.budget_tokens,
            frozen_tokens=tokens(scene.layout.frozen.tokens),
            summarizer=self.summarizer if kind in ("started", "compressed") else None,
        )
        turn.events.append(event)
        return event

    def _view(self, turn: Turn, scene: Scene) -> View:
        layout, rewrite, size = scene.layout, self.conversation.rewrite, self._size(scene)
        request = self.conversation.request(scene)
        turn.sent = Sent(layout, rewrite, size, scene.gauge, scene.envelope.output_limit)
        self.feedback.sent(turn.sent)
        estimated = self.conversation.estimated
        return View(
            request=request, tokens=scene.gauge.tokens(size), events=list(turn.events), estimated=estimated
        )
