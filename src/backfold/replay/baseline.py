"""What a coding agent did with no backfold: it compacted by itself, and its user waited."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from backfold.providers.models import window_for
from backfold.replay.files import Compaction
from backfold.replay.recording import Recording
from backfold.replay.score import Score, Scorer
from backfold.replay.simulation import ReplayedTurn, ReplaySetup, Run
from backfold.watch.baseline import CLIENT_SUMMARY

_BILLED = ("cost", "tokens_sent", "summary_calls", "summary_tokens", "summary_tokens_cached")


def client_alone(recording: Recording, compactions: Sequence[Compaction], setup: ReplaySetup) -> Run:
    """The client compacts where its log shows that it did. If the log cannot tell, it does so at its limit.

    What it kept is scored only if the log holds all that it went on with. A window that the user gave to
    backfold changes nothing here.

    Two things favour the client: outputs that it pruned without a summary count as still in view, and the
    agent made its later calls from the client's view, so they seldom use what that view lacked.
    """
    bill, kept = (Scorer(recording, as_logged=setup.as_logged) for _ in range(2))
    lengths = [moment.length for moment in recording.moments]
    by_request = {bisect_left(lengths, one.length): one for one in compactions}
    limit = 0 if recording.has_usage or compactions else _limit(recording)
    frozen = recording.scale.tokens(recording.frozen.tokens)
    turns: list[ReplayedTurn] = []
    latest, scored = None, True
    now, before, removed = 0.0, 0, 0  # the tokens of the last request, and those compacted away so far
    for number, moment in enumerate(recording.moments):
        logged, whole = moment.logged, recording.scale.tokens(moment.units + recording.unseen)
        now += setup.gap(moment) if turns else 0
        here = by_request.get(number)
        latest = here or latest
        at_limit = 0 < limit <= whole - removed and before > frozen + CLIENT_SUMMARY
        compacts = bool(turns) and bool(here if compactions else logged.compacted or at_limit)
        if turns and (compacts or logged.shrunk):
            scored = scored and bool(here and here.readable)
        in_view = kept.view(moment, recording.request(moment, latest), now) if scored or here else 0
        repeated, waited = before, 0.0
        if compacts:
            bill.summary(0, round(CLIENT_SUMMARY / recording.density), cached=before)
            waited = 0 if logged.by_hand else setup.summary_seconds
        if compacts or logged.shrunk:
            known = in_view if here else frozen + whole - removed - before  # The newest round stays.
            guess = known if here and here.readable else known + CLIENT_SUMMARY
            removed = max(whole - (logged.prompt or guess), 0)
            repeated = logged.cached if logged.prompt else frozen
        before = whole - removed
        bill.bill(moment, before, min(repeated, before), now)
        turns.append(ReplayedTurn(now, before, waited))
    # The client's own re-reads are requests of the log, so they are not billed a second time.
    billed = {name: getattr(bill.score, name) for name in _BILLED}
    score = replace(kept.finish() if scored else Score(), **billed)
    score.requests, score.folds, score.oversized = len(turns), score.summary_calls, 0
    score.waiting_seconds = sum(turn.waited for turn in turns)
    return Run(score, turns, scored=scored)


def _limit(recording: Recording) -> int:
    """A client whose own limit is unknown cannot have gone beyond its model's."""
    if recording.client_window:
        return recording.client_window.compacts_at
    window = window_for(recording.model, tell=lambda notice: None)
    return window.input_limit if window else 0
