"""The ladder: what one turn does, from nothing at all to an error.

`climb` either settles the rewrite to send, or names a job to wait for. After the wait the driver calls
it again, and it starts from the top, since another thread may have used the conversation in between.
The driver runs whatever job the state holds, and stops one that it no longer holds.
"""

from __future__ import annotations

import math

from msgspec.structs import replace

from backfold.core import cost, fallbacks, fold_tool, folding
from backfold.core import learned as caching
from backfold.core.edits import of_carried, restored
from backfold.core.events import ContextOverflowError
from backfold.core.folding import Failure, Written
from backfold.core.learned import Breaker
from backfold.core.policy import Policy
from backfold.core.rewrite import Rewrite, stands
from backfold.core.state import Job, State, Ticket
from backfold.core.turn import Step
from backfold.errors import RedactionError
from backfold.transcript.succession import Fingerprint, Recent
from backfold.transcript.transcript import Transcript

DIGEST = "digest"
_LEAST_ROOM = 150  # units that the smallest memory text and round need
_JOBS_PER_TURN = 2
# A fold that the agent asks for must free this share of the rounds, and this many units unless room is short.
_ASKED_SHARE, _ASKED_LEAST = 0.25, 4_000


def arrive(step: Step) -> None:
    """Find the rewrite that holds for the request, and note how it follows the last one."""
    state, learned, transcript = step.state, step.state.learned, step.layout.transcript
    last, this = learned.last, Fingerprint.of(transcript)
    succession = last.followed_by(Recent(transcript)) if last else None
    state.history.follow(step.layout, state.rewrite, state.archive)
    state.rewrite, state.news = state.rewrite_for(step.layout, succession), None
    state.file(this.length, this.key, state.rewrite)
    known = last.length if last and succession and succession.whole else 0
    if step.progress.arrived is None:  # a turn arrives again after each wait
        step.progress.arrived = state.rewrite
        step.progress.warmth = caching.warmth_of(step.order.request, learned.cache, succession, step.now)
        learned.unseen = min(learned.unseen, known) if known else transcript.newest_round()
    added = transcript.tokens(known)
    # After a restart the folded messages are not counted again, so the total builds on the last one.
    appended = known and transcript.changed[:1] == [known]
    recounted = 0 if appended else transcript.counted()
    learned.last, learned.last_units = this, recounted or added + learned.last_units * bool(known)
    # Each turn's growth fades over the time that a summary takes, so the sum estimates how much the
    # conversation grows while one is written.
    fade = math.exp(min(state.grown_at - step.now, 0) / learned.latency) if learned.latency else None
    state.growth, state.grown_at = 0 if fade is None else state.growth * fade + added * bool(known), step.now
    if last and succession and succession.turns:
        # A caller that stores its views also changes its history, but it uses our summary: that is no waste.
        edited = succession.edited and not step.layout.frozen.inherited
        if _has_lost_access(step):
            learned.cache.unsteady = True
            # A client that drops old reasoning voids only its newest folds, and those made anew will last.
            edited = edited or state.rewrite.fold is None
        waste = learned.waste.after(
            transcript,
            step.layout.frozen.preamble,
            edited=edited,
            chunked=learned.last_units > step.limits.budget,
        )
        learned.waste = replace(waste, told=True) if waste.stops_summaries else waste
        if waste.stops_summaries and not waste.told:
            step.tell("unused", last.edit_in(this))
        if edited and waste.stops_summaries:
            state.drop_all_but(transcript)


def _has_lost_access(step: Step) -> bool:
    """Whether the latest summary is denied only because the client has changed text that keys leave out."""
    state, transcript, fold = step.state, step.layout.transcript, step.rewrite.fold
    return any(
        seal.starts(transcript) and not seal.admits(transcript, step.layout.frozen.preamble)
        for seal in {state.learned.waste.latest, *state.seals()[:1]}
        if seal and not (fold and seal == fold.seal)
    )


def climb(step: Step) -> Job | None:
    order, progress, limits, learned = step.order, step.progress, step.limits, step.state.learned
    if limits.room < _LEAST_ROOM and step.size > limits.budget:
        raise ContextOverflowError(step.tell("failed", "frozen_zone"))
    fallbacks.restore_calls(step)
    fallbacks.restore(step)
    told = len(progress.events)
    _land(step)
    fallbacks.apply_pins(step)
    if learned.active_at is not None and not (progress.awaited or order.manual):
        fallbacks.clear_after(step, step.now - learned.active_at)
    learned.active_at = step.now
    failure = None
    if step.size >= limits.hard or (order.manual and not (progress.satisfied or _is_done(step))):
        needed = _summary_needed(step)
        if not isinstance(needed, Job):
            failure = needed
        elif step.policy.never_wait and not order.manual and fallbacks.bridge(step, needed.plan.cut):
            # The turn's outcome must be its last event, so "started" is moved before it.
            progress.events[told:] = sorted(progress.events[told:], key=lambda event: event.kind != "started")
            return None
        else:
            progress.awaited = needed
            return needed
    fallbacks.make_fit(step, failure)
    paid_for = step.policy.economy and cost.is_paid_for(step)
    # A turn that has events starts no job, so that its outcome stays last. The next turn starts one.
    if not order.background:
        progress.fold_due = paid_for or step.size >= limits.soft or _asked(step) is not None
        if progress.fold_due:
            learned.due_after = step.layout.active(step.rewrite)
    elif not progress.events and not _running(step):
        _start_in_background(step, paid_for=paid_for)
    return None


def resume(step: Step, ticket: Ticket) -> Job | None:
    """Follow the job that another process started, if it is of use to this request."""
    state, layout = step.state, step.layout
    if ticket.cut <= layout.active(step.rewrite):
        return None
    if not stands(layout.transcript, layout.frozen, layout.frozen.end, ticket.cut, ticket.seal):
        return None
    if state.job is None or state.job.ticket != ticket:
        try:
            plan = folding.plan_at(layout, step.rewrite, state.archive, ticket.cut, ticket.focus)
        except RedactionError:
            return None
        # We may come to write it, for all who wait for that ticket.
        if not ticket.seal.covers(plan.seal, layout.transcript):
            return None
        state.job = Job(replace(plan, budget=ticket.budget, seal=ticket.seal), ticket, resumed=True)
    return state.job


def finish(state: State, job: Job, outcome: Written | Failure, policy: Policy, now: float) -> None:
    if job is state.job and job.outcome is None:
        job.outcome, learned = outcome, state.learned
        _count_failure(state, job, policy, now)
        if isinstance(outcome, Written) and outcome.cached is not None:
            learned.cache.misses = 0 if outcome.cached else learned.cache.misses + 1
        if isinstance(outcome, Written) and not (job.resumed or job.free):
            took = max(now - job.ticket.started_at, 0)
            learned.latency = took if learned.latency is None else (learned.latency + took) / 2


def _count_failure(state: State, job: Job, policy: Policy, now: float) -> None:
    learned = state.learned
    if isinstance(job.outcome, Failure):
        learned.waste = replace(learned.waste, latest=None)
        if job.outcome.counts:
            learned.breaker = learned.breaker.failed(now, job.ticket.failures, policy)


def _is_done(step: Step) -> bool:
    """Each request may tell a worker that a fold is due, until one lands. Only the first need be obeyed."""
    order, limits, fold = step.order, step.limits, step.rewrite.fold
    answered = fold is not None and fold.cut > step.state.learned.due_after >= 0
    return answered and not order.focus and step.size < (limits.target + limits.soft) / 2


def _asked(step: Step) -> str | None:
    layout, learned = step.layout, step.state.learned
    asked = fold_tool.asked(layout, max(learned.unseen, layout.active(step.rewrite)))
    learned.unseen = len(layout.transcript)
    return asked


def _start_in_background(step: Step, *, paid_for: bool) -> None:
    layout, full, started = step.layout, step.size >= _starts_at(step), None
    if (asked := _asked(step)) is not None:
        least = max(
            _ASKED_SHARE * (step.size - layout.frozen.tokens), min(_ASKED_LEAST, step.limits.room / 10)
        )
        if not isinstance(started := _start(step, "agent", asked or None, least), Job) and not full:
            step.tell("skipped", started.reason if started else "nothing_to_compress")
    if full and not _running(step):
        started = _start(step, "soft")
    elif paid_for and not step.progress.events:
        started = _start(step, "economy", least=cost.freed(step) / 2)
    if isinstance(started, Failure) and started.reason == "redaction":
        step.tell("failed", started.reason, detail=started.detail)


def _starts_at(step: Step) -> float:
    limits = step.limits
    if not step.policy.never_wait:
        return limits.soft
    # Much earlier than this, a fold would free too little to pay for itself.
    earliest = (limits.target + limits.soft) / 2
    return min(max(limits.hard - step.state.growth, earliest), limits.soft)


def _running(step: Step) -> Job | None:
    """The job, if this request can use it. Any other is kept, in case the caller returns to its prefix."""
    job, limits = step.state.job, step.limits
    wanted = job and (
        job.ticket.reason == "manual" or limits.like(job.plan.budget) or step.size >= limits.soft
    )
    return job if job and wanted and job.plan.stands(step.layout) else None


def _summary_needed(step: Step) -> Job | Failure | None:
    """The job to wait for, or why there will be no summary; None when there is nothing to summarize."""
    progress = step.progress
    if progress.awaited and isinstance(progress.awaited.outcome, Failure):
        return progress.awaited.outcome
    running = _running(step)
    if running and (not step.order.focus or progress.jobs):
        return Failure("timeout") if progress.expired else running
    # A request that has waited for one summary waits for another only if it would not fit otherwise.
    waited = progress.awaited and not step.order.manual and step.size <= step.limits.safe
    if waited or progress.jobs >= _JOBS_PER_TURN or progress.expired:
        return None
    return _start(step, "manual" if step.order.manual else "hard", step.order.focus)


def _start(
    step: Step, reason: str, focus: str | None = None, least: float | None = None
) -> Job | Failure | None:
    state, order, learned = step.state, step.order, step.state.learned
    free = not order.manual and learned.waste.stops_summaries
    paused = not (order.manual or free) and learned.breaker.is_open(step.now)
    if (paused or free) and reason in ("soft", "economy"):
        return None
    target = step.policy.target if reason in ("manual", "agent") else None
    try:
        focus = focus and step.layout.transcript.cleaned(focus)
        plan = folding.plan(
            step.layout,
            step.rewrite,
            state.archive,
            state.pins,
            manual_target=target,
            least=least,
            focus=focus,
        )
    except RedactionError as error:
        return Failure("redaction", str(error))
    if plan is None:
        return None
    if paused:
        return Failure(f"circuit_breaker:{step.policy.max_failures}")
    cached = None if free else cost.follow_up(step, plan.cut, plan.max_tokens)
    seal, transcript, preamble = plan.seal, step.layout.transcript, step.layout.frozen.preamble
    if cached:
        seal = seal.widened(transcript, preamble, cached.length, view=True)
    if focus and reason == "agent":  # the focus comes from a call in the active zone
        seal = seal.widened(transcript, preamble, _end_of_model_turns(transcript), view=False)
    plan = replace(plan, follow_up=cached, seal=seal, awaited=reason == "hard")
    failures = learned.breaker.failures
    ticket = Ticket(plan.name, plan.key, plan.cut, plan.budget, plan.focus, reason, failures, step.now, seal)
    state.job, summarizer = Job(plan, ticket, free=free), None if free else order.summarizer
    if summarizer:
        learned.waste = replace(learned.waste, latest=seal)
    step.progress.jobs += 1
    step.tell("started", reason, summarizer=summarizer or DIGEST, cached=bool(cached))
    return state.job


def _end_of_model_turns(transcript: Transcript) -> int:
    ends = range(len(transcript), 0, -1)
    return next(end for end in ends if transcript.entries[end - 1].message.role == "model")


def _land(step: Step) -> None:
    """Use the outcome of a job that has finished."""
    job = _running(step)
    if job is None or job.outcome is None:
        return
    step.state.job = None
    spent = job.outcome.spent
    try:
        applied = not isinstance(job.outcome, Written) or _apply(step, job, job.outcome)
    except RedactionError as error:
        applied, job.outcome = True, Failure("redaction", str(error), spent)
    if not applied and any(event.kind == "compressed" for event in step.progress.events):
        step.progress.jobs = _JOBS_PER_TURN  # this turn's first fold left too little to summarize
        step.tell("skipped", "nothing_to_compress", spent=spent)
    elif not applied:
        job.outcome = Failure("not_smaller", spent=spent)
    _count_failure(step.state, job, step.policy, step.now)
    if isinstance(job.outcome, Failure) and job is not step.progress.awaited:
        step.tell("failed", job.outcome.reason, detail=job.outcome.detail, spent=spent)


def _apply(step: Step, job: Job, written: Written) -> bool:
    """Applies the fold if it shrinks the view. Returns False if it does not, and the summary is to blame."""
    state, order, layout, old = step.state, step.order, step.layout, step.rewrite
    zone = layout.transcript.redacted[job.plan.cut - len(job.plan.zone) : job.plan.cut]
    fold = folding.make_fold(layout, old, job.plan, written, state.pins, order.reference_of)
    new = layout.revised(old, fold, of_carried(layout, old.unbridged(), fold))
    if layout.size(new) >= layout.size(old) and folding.carries_more_than_needed(layout, fold):
        new = layout.revised(new, folding.with_only_needed(layout, fold))

    def tokens(rewrite: Rewrite) -> int:
        return layout.scale.tokens(layout.size(rewrite))

    if tokens(new.unbridged()) < tokens(old):
        new = new.unbridged()
    elif tokens(new) >= tokens(old):
        if blameless := tokens(new.unbridged()) < tokens(old.unbridged()):
            step.tell("skipped", "bridged", spent=written.spent)
        return blameless
    ceiling = min(layout.size(old), step.limits.soft) - _LEAST_ROOM
    if edits := restored(layout, new, fold.cut, ceiling):
        new = layout.revised(new, edits=edits)
    state.learned.breaker, state.learned.cache.rent = Breaker(), 0
    for entry in zone:
        state.archive.add(entry)
        entry.names = None  # they are in the tally now
    summarizer = written.summarizer or order.summarizer or DIGEST
    step.change(
        new,
        "compressed",
        job.ticket.reason,
        summarizer=summarizer,
        cached=bool(written.cached),
        spent=written.spent,
    )
    step.progress.satisfied = job.ticket.reason == "manual" or (
        not order.focus and step.size < step.limits.soft
    )
    return True
