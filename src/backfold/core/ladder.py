"""The ladder: what one turn does, from nothing at all to an error.

`step` either settles the rewrite to send, or names a job to wait for. After the wait the driver calls it
again, and it starts from the top, since another thread may have used the conversation in between. The driver
runs whatever job the state holds, and stops one that it no longer holds.
"""

from __future__ import annotations

from msgspec.structs import replace

from backfold.core import cost, fallbacks, fold_tool, folding, handover
from backfold.core.edits import of_carried, repeats
from backfold.core.events import ContextOverflowError
from backfold.core.folding import DIGEST, Failure, Plan, Written
from backfold.core.learned import Breaker, warmth_of
from backfold.core.policy import Policy
from backfold.core.restoring import with_meant
from backfold.core.rewrite import stands
from backfold.core.state import Job, State, Ticket
from backfold.core.turn import Turn
from backfold.errors import RedactionError
from backfold.transcript.succession import Fingerprint, Recent
from backfold.transcript.transcript import Transcript

_LEAST_ROOM = 150  # units that the smallest memory text and round need
_JOBS_PER_TURN = 2
_PLAINLY_WORTHWHILE = 0.25  # of the room; it takes no plan to tell that a fold which frees this is wanted
# A fold that the agent asks for must free this share of the rounds, and this many units unless room is short.
_ASKED_SHARE, _ASKED_LEAST = 0.25, 4_000


def step(turn: Turn, rejected_units: int) -> Job | None:
    """Returns the job to wait for, or None once `turn.rewrite` is the one to send.

    `rejected_units` is the size of the last view, in case the provider has refused that.
    """
    _arrive(turn)
    if turn.hands_over:
        handover.fold_all(turn)
        return None
    ticket, turn.peer_job = turn.peer_job, None
    followed = _follow(turn, ticket) if ticket else None
    if followed and followed.outcome is None and turn.peer_job_finished:
        return followed  # fetching its summary takes only a moment
    fallbacks.apply_remedy(turn, rejected_units)
    return climb(turn)


def climb(turn: Turn) -> Job | None:
    limits, learned = turn.limits, turn.state.learned
    if turn.prepares:
        _prepare(turn)
        return None
    if limits.room < _LEAST_ROOM and turn.size > limits.budget:
        raise ContextOverflowError(turn.tell("failed", "frozen_zone"))
    fallbacks.restore_calls(turn)
    fallbacks.restore(turn)
    _land(turn)
    fallbacks.apply_pins(turn)
    if learned.active_at is not None and not (turn.awaited or turn.manual):
        fallbacks.clear_after(turn, turn.now - learned.active_at)
    learned.active_at = turn.now

    failure = None
    if turn.size >= limits.hard or (turn.manual and not (turn.satisfied or _is_already_folded(turn))):
        if turn.policy.never_wait and not turn.manual:
            failure = _fold_at_once(turn)
        elif isinstance(needed := _summary_needed(turn), Job):
            turn.awaited = needed
            return needed
        else:
            failure = needed
    fallbacks.make_fit(turn, failure)

    paid_for = turn.policy.economy and cost.is_paid_for(turn)
    if not turn.background:
        turn.fold_due = paid_for or turn.size >= limits.soft or _asked(turn) is not None
        if turn.fold_due:
            learned.due_after = turn.layout.active(turn.rewrite)
    # A turn that has events starts no job, so that its outcome stays last. The next turn starts one.
    elif not turn.events and not _running(turn):
        _start_in_background(turn, paid_for=paid_for)
    return None


def finish(state: State, job: Job, outcome: Written | Failure, policy: Policy, now: float) -> None:
    """Notes how a job ended. Its fold lands in the next step that can use it."""
    if job is not state.job or job.outcome is not None:
        return
    job.outcome, learned = outcome, state.learned
    _count_failure(state, job, policy, now)
    if isinstance(outcome, Failure):
        return
    if outcome.cached is not None:
        learned.cache.misses = 0 if outcome.cached else learned.cache.misses + 1


# Arriving


def _arrive(turn: Turn) -> None:
    """Finds the rewrite that holds for the request, and notes how the request follows the last one."""
    state, learned, transcript = turn.state, turn.state.learned, turn.layout.transcript
    last, this = learned.last, Fingerprint.of(transcript)
    succession = last.followed_by(Recent(transcript)) if last else None
    state.history.follow(turn.layout, state.rewrite, state.archive)
    state.rewrite, state.fold_from_peer = state.rewrite_for(turn.layout, succession), None
    state.file(this.length, this.key, state.rewrite)
    known = last.length if last and succession and succession.whole else 0
    if turn.arrived is None:  # this is the turn's first step
        turn.arrived = state.rewrite
        turn.warmth = warmth_of(turn.request, learned.cache, succession, turn.now)
        learned.unseen = min(learned.unseen, known) if known else transcript.newest_round()
    learned.last = this
    _note_growth(turn, known)
    if last and succession and succession.turns:
        _note_waste(turn, last.edit_in(this), edited=succession.edited)


def _note_growth(turn: Turn, known: int) -> None:
    """`known` is the length of the last request if this one starts with it, and otherwise 0."""
    learned, transcript = turn.state.learned, turn.layout.transcript
    added = transcript.tokens(known)
    if not known:
        learned.last_units, added = added, 0
    elif transcript.changed[:1] != [known] and (recounted := transcript.counted()):
        learned.last_units = recounted
    else:  # after a restart the folded messages are not counted again, so the total builds on the last one
        learned.last_units += added


def _note_waste(turn: Turn, reason: str, *, edited: bool) -> None:
    """Stops buying summaries for a client whose edits keep voiding them. `reason` says what it does."""
    learned, transcript, frozen = turn.state.learned, turn.layout.transcript, turn.layout.frozen
    # A caller that stores its views also changes its history, but it uses our summary: that is no waste.
    edited = edited and not frozen.inherited
    if _has_lost_access(turn):
        learned.cache.unsteady = True
        # A client that drops old reasoning voids only its newest folds, and those made anew will last.
        edited = edited or turn.rewrite.fold is None
    chunked = learned.last_units > turn.limits.budget
    learned.waste = waste = learned.waste.after(transcript, frozen.preamble, edited=edited, chunked=chunked)
    if waste.stops_summaries and not waste.told:
        learned.waste = replace(waste, told=True)
        turn.tell("unused", reason)
    if waste.stops_summaries and edited:
        turn.state.drop_all_but(transcript)


def _has_lost_access(turn: Turn) -> bool:
    """Whether the latest summary is denied only because the client has changed text that keys leave out."""
    state, transcript, fold = turn.state, turn.layout.transcript, turn.rewrite.fold
    return any(
        seal.starts(transcript) and not seal.admits(transcript, turn.layout.frozen.preamble)
        for seal in {state.learned.waste.latest, *state.seals()[:1]}
        if seal and not (fold and seal == fold.seal)
    )


def _follow(turn: Turn, ticket: Ticket) -> Job | None:
    """Adopts the job that another process started, if it is of use to this request."""
    state, layout = turn.state, turn.layout
    if ticket.cut <= layout.active(turn.rewrite):
        return None
    if not stands(layout.transcript, layout.frozen, layout.frozen.end, ticket.cut, ticket.seal):
        return None
    if state.job is None or state.job.ticket != ticket:
        try:
            plan = folding.plan_at(layout, turn.rewrite, state.archive, ticket.cut, ticket.focus)
        except RedactionError:
            return None
        # If that process dies, we write the summary under its seal, so that must cover what we would read.
        if not ticket.seal.covers(plan.seal, layout.transcript):
            return None
        plan = replace(plan, budget=ticket.budget, seal=ticket.seal, spare=ticket.spare)
        state.job = Job(plan, ticket, from_peer=True)
    return state.job


# Starting a job


def _is_already_folded(turn: Turn) -> bool:
    """Several requests may tell a worker that one fold is due. Only its first `compress` need make one."""
    limits, fold = turn.limits, turn.rewrite.fold
    landed = fold is not None and fold.cut > turn.state.learned.due_after >= 0
    return landed and not turn.focus and turn.size < (limits.target + limits.soft) / 2


def _asked(turn: Turn) -> str | None:
    """The focus, which may be empty, if the agent has called the fold tool since we last looked."""
    layout, learned = turn.layout, turn.state.learned
    asked = fold_tool.asked(layout, max(learned.unseen, layout.active(turn.rewrite)))
    learned.unseen = len(layout.transcript)
    return asked


def _start_in_background(turn: Turn, *, paid_for: bool) -> None:
    full, started = turn.size >= turn.limits.soft, None
    if (focus := _asked(turn)) is not None:
        rounds = turn.size - turn.layout.frozen.tokens
        least = max(_ASKED_SHARE * rounds, min(_ASKED_LEAST, turn.limits.room / 10))
        started = _start(turn, "agent", focus or None, least)
        if not isinstance(started, Job) and not full:
            turn.tell("skipped", started.reason if started else "nothing_to_compress")
    if full and not _running(turn):
        started = _start(turn, "soft")
    elif paid_for and not turn.events:
        started = _start(turn, "economy", least=cost.freed(turn) / 2)
    if isinstance(started, Failure) and started.reason == "redaction":
        turn.tell_failure(started)


def _prepare(turn: Turn) -> None:
    """Keeps a fold ready. Past the hard threshold it is made once more, or too many rounds would stay."""
    job, limits = _running(turn), turn.limits
    if job is None:
        is_due = turn.size >= limits.soft
    elif isinstance(job.outcome, Failure):
        return _land(turn)
    else:
        growth = turn.layout.transcript.tokens(job.plan.cut + len(job.plan.active))
        is_worthwhile = job.outcome is not None and 2 * growth > limits.hard - limits.soft
        is_due = is_worthwhile and turn.size - growth < limits.hard <= turn.size
    if is_due:
        before, turn.warmth = turn.warmth, replace(turn.warmth, length=len(turn.layout.transcript))
        started, turn.warmth = _start(turn, "soft"), before  # by now all of the request is cached
        if isinstance(started, Failure):
            turn.tell_failure(started)


def _running(turn: Turn) -> Job | None:
    """The job, if this request can use it. Any other is kept, in case the caller returns to its prefix."""
    job, limits = turn.state.job, turn.limits
    if job is None:
        return None
    wanted = job.ticket.reason == "manual" or limits.suits(job.plan.budget) or turn.size >= limits.soft
    return job if wanted and job.plan.stands(turn.layout) else None


def _summary_needed(turn: Turn) -> Job | Failure | None:
    """The job to wait for, or why there will be no summary; None when there is nothing to summarize."""
    if turn.awaited and isinstance(turn.awaited.outcome, Failure):
        return turn.awaited.outcome
    running = _running(turn)
    if running and (not turn.focus or turn.jobs):
        return Failure("timeout") if turn.expired else running
    # A request that has waited for one summary waits for another only if it would not fit otherwise.
    waited = turn.awaited and not turn.manual and turn.size <= turn.limits.safe
    if waited or turn.jobs >= _JOBS_PER_TURN or turn.expired:
        return None
    return _start(turn, "manual" if turn.manual else "hard", turn.focus)


def _start(
    turn: Turn, reason: str, focus: str | None = None, least: float | None = None
) -> Job | Failure | None:
    """Plans a fold and makes it the conversation's job. None if it would free too little."""
    state, learned, layout = turn.state, turn.state.learned, turn.layout
    by_digest = not turn.manual and learned.waste.stops_summaries
    paused = not (turn.manual or by_digest) and learned.breaker.is_open(turn.now)
    if (paused or by_digest) and reason in ("soft", "economy"):
        return None
    refusal = Failure(f"circuit_breaker:{turn.policy.max_failures}")
    if paused and cost.freed(turn) > _PLAINLY_WORTHWHILE * turn.limits.room:
        return refusal
    target = turn.policy.target if reason in ("manual", "agent") else None
    if turn.prepares:  # many rounds will follow before it lands, so it leaves as few as it can
        target, least = 0, turn.limits.room / 8
    try:
        focus = focus and layout.transcript.cleaned(focus)
        plan = folding.plan(
            layout, turn.rewrite, state.archive, state.pins, manual_target=target, least=least, focus=focus
        )
    except RedactionError as error:
        return Failure("redaction", str(error))
    if plan is None:
        return None
    if paused:
        return refusal

    if turn.prepares:  # those rounds will need the room
        plan = replace(plan, spare=min(plan.spare, 0))
    follow_up = None if by_digest else cost.follow_up(turn, plan.cut, plan.max_tokens)
    seal, transcript, preamble = plan.seal, layout.transcript, layout.frozen.preamble
    if follow_up:
        seal = seal.widened(transcript, preamble, follow_up.length, view=True)
    if focus and reason == "agent":  # the focus comes from a call in the active zone
        seal = seal.widened(transcript, preamble, _end_of_model_turns(transcript), view=False)
    plan = replace(
        plan, follow_up=follow_up, seal=seal, awaited=reason == "hard" and not turn.policy.never_wait
    )
    failures = learned.breaker.failures
    ticket = Ticket(
        plan.name, plan.key, plan.cut, plan.budget, plan.focus, reason, failures, turn.now, seal, plan.spare
    )
    state.job = Job(plan, ticket, by_digest=by_digest)
    summarizer = None if by_digest else turn.summarizer_name
    if summarizer:
        learned.waste = replace(learned.waste, latest=seal)
    turn.jobs += 1
    turn.tell("started", reason, summarizer=summarizer or DIGEST, cached=bool(follow_up))
    return state.job


def _end_of_model_turns(transcript: Transcript) -> int:
    ends = range(len(transcript), 0, -1)
    return next(end for end in ends if transcript.entries[end - 1].message.role == "model")


# Landing


def _fold_at_once(turn: Turn) -> Failure | None:
    """Folds with the record alone. A summary of those rounds is begun, or goes on, and is added later."""
    state, layout = turn.state, turn.layout
    has_model = bool(turn.summarizer_name)
    # A caller that stores its views will not send these rounds again, so their summary could never land.
    if has_model and not (_running(turn) or state.learned.waste.stops_summaries or layout.frozen.inherited):
        _start(turn, "hard")
    try:
        if plan := folding.plan(layout, turn.rewrite, state.archive, state.pins):
            written = Written.by_record(plan, layout.transcript.count)
            _apply(turn, plan, written, "hard", owed=plan.first_unread if has_model else 0)
    except RedactionError as error:
        return Failure("redaction", str(error))
    return None


def _land(turn: Turn) -> None:
    """Uses the outcome of a job that has finished."""
    job, fold = _running(turn), turn.rewrite.fold
    if job is None or job.outcome is None:
        return
    turn.state.job = None
    spent, too_long = job.outcome.spent, False
    is_late = fold and (fold.cut > job.plan.cut or (fold.cut == job.plan.cut and fold.owed))
    if isinstance(job.outcome, Written) and is_late:
        _keep_for_later(turn, job.plan, job.outcome)
    elif isinstance(job.outcome, Written):
        try:
            too_long = not _apply(turn, job.plan, job.outcome, job.ticket.reason)
        except RedactionError as error:
            job.outcome = Failure("redaction", str(error), spent)
    if too_long and any(event.kind == "compressed" for event in turn.events):
        turn.jobs = _JOBS_PER_TURN  # this turn's first fold left too little to summarize
        turn.tell("skipped", "nothing_to_compress", spent=spent)
    elif too_long:
        job.outcome = Failure("not_smaller", spent=spent)
    elif isinstance(job.outcome, Written):
        turn.state.learned.breaker = Breaker()
    _count_failure(turn.state, job, turn.policy, turn.now)
    if isinstance(job.outcome, Failure) and job is not turn.awaited:
        turn.tell_failure(job.outcome)


def _keep_for_later(turn: Turn, plan: Plan, written: Written) -> None:
    """The rounds that this summary covers have been folded without it."""
    fold = turn.rewrite.fold
    if fold and 0 < fold.owed < plan.cut:
        turn.commit(replace(turn.rewrite, fold=folding.with_late_summary(turn.layout, fold, plan, written)))
        turn.tell("skipped", "late", summarizer=written.summarizer, spent=written.spent)


def _apply(turn: Turn, plan: Plan, written: Written, reason: str, *, owed: int = 0) -> bool:
    """Applies the fold, unless it does not shrink the view."""
    state, layout, old = turn.state, turn.layout, turn.rewrite
    zone = layout.transcript.redacted[plan.cut - len(plan.zone) : plan.cut]
    fold = replace(folding.make_fold(layout, old, plan, written, state.pins, turn.reference_of), owed=owed)
    new = layout.revised(old, fold, of_carried(layout, old, fold) | repeats(layout, old, fold.cut))
    if layout.size(new) >= layout.size(old) and folding.carries_more_than_needed(layout, fold):
        new = layout.revised(new, folding.with_only_needed(layout, fold))
    if layout.size(new) >= layout.size(old) and any(index < fold.cut for index, _ in old.edits):
        # The summary came after clearing, which may have left less than the memory text would take.
        new = folding.with_less_memory(layout, new, layout.size(old))
    if layout.scale.tokens(layout.size(new)) >= layout.scale.tokens(layout.size(old)):
        return False
    ceiling = min(layout.size(old), turn.limits.soft) - _LEAST_ROOM
    new = with_meant(layout, new, fold.cut, ceiling)
    state.learned.cache.rent = 0
    for entry in zone:
        state.archive.add(entry)
    for entry in layout.transcript.entries[plan.cut - len(zone) : plan.cut]:
        entry.release()
    summarizer, cached = written.summarizer or turn.summarizer_name or DIGEST, bool(written.cached)
    turn.change(new, "compressed", reason, summarizer=summarizer, cached=cached, spent=written.spent)
    turn.satisfied = reason == "manual" or (not turn.focus and turn.size < turn.limits.soft)
    return True


def _count_failure(state: State, job: Job, policy: Policy, now: float) -> None:
    learned = state.learned
    if isinstance(job.outcome, Failure):
        learned.waste = replace(learned.waste, latest=None)
        if job.outcome.counts:
            learned.breaker = learned.breaker.failed(now, job.ticket.failures, policy)
