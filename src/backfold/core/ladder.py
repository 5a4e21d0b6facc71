"""The ladder: what one turn does, from nothing at all to an error.

`Ladder.step` either finishes a turn with a view or names a job to wait for. After the wait the driver
calls it again, and it starts from the top: another thread may have used the session in between.
The driver runs whatever `Ladder.job` holds, and stops a job that it no longer holds.
"""

from __future__ import annotations

from dataclasses import replace

from backfold import formats
from backfold.core import clearing, folding, rungs
from backfold.core.breaker import Breaker
from backfold.core.conversation import Conversation
from backfold.core.events import ContextOverflowError, View
from backfold.core.feedback import Feedback, Sent
from backfold.core.pace import Pace
from backfold.core.rewrite import Rewrite, stands
from backfold.core.turn import Failure, Job, Step, Ticket, Turn, Written
from backfold.core.zones import Limits

_LEAST_ROOM = 150  # for the smallest memory text and round
_JOBS_PER_TURN = 2


class Ladder:
    def __init__(self, conversation: Conversation, summarizer: str = "digest") -> None:
        self.conversation = conversation
        self.policy = conversation.policy
        self.summarizer = summarizer
        self.breaker = Breaker(self.policy)
        self.feedback = Feedback()
        self.job: Job | None = None
        self.active_at: float | None = None
        self.latency: float | None = None  # seconds that a job takes
        self._pace = Pace()

    def step(self, turn: Turn, now: float) -> View | Job:
        conversation = self.conversation
        if conversation.held_by_server(turn.request):
            self.feedback.sent(None)
            return View(request=formats.copied(*formats.unpack(turn.request)), tokens=0, events=[])
        scene = conversation.read(turn.request, turn.taken)
        if self.feedback.adopt(scene.gauge):
            scene = conversation.read(turn.request)
        step, limits = Step(conversation, turn, scene), scene.limits
        if limits.room < _LEAST_ROOM and step.size > limits.budget:
            raise ContextOverflowError(step.tell("failed", "frozen_zone"))
        rungs.apply_reference(step)
        if ready := self._resume(step):
            return ready
        told = len(turn.events)
        self._pace.note(step.layout.transcript, now, self.latency)
        rungs.apply_remedy(step, self.feedback)
        self._collect(step, now)
        rungs.apply_pins(step)
        if self.active_at is not None and not (turn.awaited or turn.manual):
            rungs.clear_after(step, now - self.active_at)
        self.active_at = now
        failure = None
        if step.size >= limits.hard or (turn.manual and not turn.satisfied):
            needed = self._summary_needed(step, now)
            if isinstance(needed, Job):
                if self.policy.never_wait and not turn.manual and rungs.bridge(step, needed.plan.cut):
                    # The outcome comes last, also where a job was started after it.
                    turn.events[told:] = sorted(turn.events[told:], key=lambda event: event.kind != "started")
                    return self._view(step)
                turn.awaited = needed
                return needed
            failure = needed
        rungs.make_fit(step, failure)
        # A turn that has an outcome ends with it; the next one can start a job.
        if not turn.events and step.size >= self._starts_at(limits) and not self._running(step):
            self._start(step, "soft", now)
        return self._view(step)

    def finish(self, job: Job, outcome: Written | Failure, now: float) -> None:
        if job is self.job and job.outcome is None:
            job.outcome = outcome
            self._count_failure(job, now)
            if isinstance(outcome, Written) and not job.resumed:
                took = max(now - job.ticket.started_at, 0)
                self.latency = took if self.latency is None else (self.latency + took) / 2

    def cancel(self) -> None:
        if self.job and self.job.owner is self and self.job.outcome is None:
            self.job.outcome = Failure("cancelled")
        self.job = None

    def copy_from(self, other: Ladder) -> None:
        self.breaker = replace(other.breaker, policy=self.policy)
        self.active_at, self.feedback.remedy = other.active_at, other.feedback.remedy
        self.latency, self._pace = other.latency, replace(other._pace)
        self.job = other.job if other.job and not isinstance(other.job.outcome, Failure) else None

    def _resume(self, step: Step) -> Job | None:
        """Take up another session's job. It is returned if its outcome only has to be fetched."""
        turn, layout = step.turn, step.layout
        ticket, turn.resumes = turn.resumes, None
        if ticket is None or ticket.cut <= layout.active(step.rewrite):
            return None
        if not stands(layout.transcript, layout.frozen, layout.frozen.end, ticket.cut, ticket.key):
            return None
        if self.job is None or self.job.ticket != ticket:
            archive = self.conversation.archive
            plan = folding.plan_at(layout, step.rewrite, step.limits, archive, ticket.cut, ticket.focus)
            if plan.name != ticket.name:
                return None
            self.cancel()
            self.job = Job(replace(plan, budget=ticket.budget), ticket, self, resumed=True)
        return self.job if turn.ready and self.job.outcome is None else None

    def _count_failure(self, job: Job, now: float) -> None:
        if isinstance(job.outcome, Failure) and job.outcome.counts:
            self.breaker.fail(now, job.ticket.failures)

    def _starts_at(self, limits: Limits) -> float:
        if not self.policy.never_wait:
            return limits.soft
        # Much earlier than this, a fold would free too little to pay for itself.
        earliest = (limits.target + limits.soft) / 2
        return min(max(limits.hard - self._pace.growth, earliest), limits.soft)

    def _running(self, step: Step) -> Job | None:
        job, limits = self.job, step.limits
        wanted = job and (
            job.ticket.reason == "manual" or limits.like(job.plan.budget) or step.size >= limits.soft
        )
        return job if job and wanted and job.plan.stands(step.layout) else None

    def _summary_needed(self, step: Step, now: float) -> Job | Failure | None:
        """The job to wait for, or why there will be no summary; None when there is nothing to summarize."""
        turn = step.turn
        if turn.awaited and isinstance(turn.awaited.outcome, Failure):
            return turn.awaited.outcome
        running = self._running(step)
        if running and (not turn.focus or turn.jobs):
            return Failure("timeout") if turn.expired else running
        if turn.jobs >= _JOBS_PER_TURN or turn.expired:
            return None
        return self._start(step, "manual" if turn.manual else "hard", now)

    def _start(self, step: Step, reason: str, now: float) -> Job | Failure | None:
        turn, conversation = step.turn, self.conversation
        paused = not turn.manual and self.breaker.is_open(now)
        if paused and reason == "soft":
            return None
        plan = folding.plan(
            step.layout,
            step.rewrite,
            step.limits,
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
        failures = self.breaker.failures
        ticket = Ticket(plan.name, plan.cut, plan.key, plan.budget, plan.focus, reason, failures, now)
        self.job = Job(plan, ticket, self)
        turn.jobs += 1
        step.tell("started", reason, summarizer=self.summarizer)
        return self.job

    def _collect(self, step: Step, now: float) -> None:
        """Land a finished job. One for another branch waits, in case the caller returns to it."""
        job = self._running(step)
        if job is None or job.outcome is None:
            return
        self.job = None
        if isinstance(job.outcome, Written) and not self._land(step, job, job.outcome):
            job.outcome = Failure("not_smaller")
        self._count_failure(job, now)
        if isinstance(job.outcome, Failure) and job is not step.turn.awaited:
            step.tell("failed", job.outcome.reason, detail=job.outcome.detail)

    def _land(self, step: Step, job: Job, written: Written) -> bool:
        conversation, layout, old, turn = self.conversation, step.layout, step.rewrite, step.turn
        draft = written.draft or job.plan.draft(written.summaries, conversation.count)
        fold = folding.make_fold(
            layout, old, job.plan, draft, written.tally, conversation.pins, conversation.references
        )
        outputs = [place for place, _ in clearing.parts(layout, fold.carried, "result")]
        new = layout.revised(old, fold, clearing.placeholders(layout, old.unbridged(), outputs, self.policy))

        def tokens(rewrite: Rewrite) -> int:
            return step.scene.gauge.tokens(layout.size(rewrite))

        if tokens(new.unbridged()) < tokens(old):
            new = new.unbridged()
        elif tokens(new) >= tokens(old):
            if blameless := tokens(new.unbridged()) < tokens(old.unbridged()):
                step.tell("skipped", "bridged")
            return blameless
        self.breaker.succeed()
        for entry in job.plan.zone:
            conversation.archive.add(entry)
            entry.names = None  # they are in the tally now
        step.change(new, "compressed", job.ticket.reason, summarizer=self.summarizer)
        turn.satisfied = job.ticket.reason == "manual" or (not turn.focus and step.size < step.limits.soft)
        return True

    def _view(self, step: Step) -> View:
        turn, scene, size = step.turn, step.scene, step.size
        turn.sent = Sent(step.layout, step.rewrite, size, scene.gauge, scene.envelope.output_limit)
        self.feedback.sent(turn.sent)
        return View(
            request=self.conversation.request(scene),
            tokens=scene.gauge.tokens(size),
            events=list(turn.events),
            estimated=self.conversation.estimated,
        )
