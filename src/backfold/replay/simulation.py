"""The real ladder, turn by turn, on a simulated clock."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from backfold.core.conversation import Conversation
from backfold.core.counting import estimate
from backfold.core.events import CompressionError, Event, View
from backfold.core.ladder import Ladder
from backfold.core.policy import Policy
from backfold.core.recall import recall
from backfold.core.turn import Failure, Job, Turn, Written
from backfold.formats.models import window_of
from backfold.replay.recording import Recording
from backfold.replay.score import Score, Scorer
from backfold.summarizers.digest import Digest
from backfold.summarizers.job import Writer
from backfold.summarizers.request import SummaryError, SummaryRequest

STRATEGIES = ("backfold", "blocking-only", "clearing-only", "no compression")
_FILLER = "the agent went on with its work and looked at some more of what was there before it made a change"


@dataclass(frozen=True, slots=True)
class Setup:
    turn_seconds: float = 10
    summary_seconds: float = 40
    blank: bool = False  # summaries that name nothing, in place of the digest
    policy: Policy = field(default_factory=Policy)


@dataclass(frozen=True, slots=True)
class Step:
    """One request of a run."""

    seconds: float
    tokens: int
    waited: float
    events: tuple[Event, ...] = ()
    memory: str = ""  # of a fold that landed for this request
    folded: int = 0  # messages


@dataclass(frozen=True, slots=True)
class Run:
    score: Score
    steps: list[Step]


def blank(request: SummaryRequest) -> str:
    """A summary that takes all its room and names nothing, to show what survives by code alone."""
    import random

    words = random.Random(len(request.transcript)).choices(_FILLER.split(), k=request.max_tokens)
    return " ".join(words[: len(words) * request.max_tokens // estimate(" ".join(words))])


def simulate(
    recording: Recording, strategy: str, setup: Setup, tick: Callable[[], None] = lambda: None
) -> Run:
    scorer = Scorer(recording)
    engine = _Engine(recording, strategy, setup, scorer)
    steps = []
    for moment in recording.moments:
        request, asked_at, fold = recording.request(moment), engine.now, engine.conversation.rewrite.fold
        turn = Turn(request)
        view = request if strategy == "no compression" else engine.prepare(turn)
        scorer.score.waiting_seconds += engine.now - asked_at
        tokens = scorer.view(moment, view, engine.now, engine.recall)
        step = Step(engine.now, tokens, engine.now - asked_at, tuple(turn.events))
        if (landed := engine.conversation.rewrite.fold) and landed is not fold:
            step = replace(step, memory=landed.texts[0], folded=landed.cut - landed.start)
        steps.append(step)
        engine.now += setup.turn_seconds
        tick()
    return Run(scorer.finish(), steps)


class _Engine:
    """Stands in for `Session`: a job is written at once, and handed over when its time has come."""

    def __init__(self, recording: Recording, strategy: str, setup: Setup, scorer: Scorer) -> None:
        policy = setup.policy
        if strategy != "backfold":
            policy = replace(policy, soft=policy.hard, never_wait=False)
        self.now = 0.0
        self.conversation = Conversation(policy, recording.window, window_of, recording.form)
        self._ladder = Ladder(self.conversation, "blank" if setup.blank else "digest")
        self._writer = Writer(blank if setup.blank else Digest(estimate), policy, estimate)
        self._summarizes = strategy != "clearing-only"
        self._setup = setup
        self._scorer = scorer
        self._running: tuple[Job, Written | Failure] | None = None
        self._due = math.inf

    def prepare(self, turn: Turn) -> Any:
        """The view's request; one that cannot be made to fit is counted as sent, and oversized."""
        deadline = self.now + self._ladder.policy.timeout
        while True:
            if self._running and self._due <= self.now:
                self._ladder.finish(*self._running, self._due)
            try:
                step = self._ladder.step(turn, self.now)
            except CompressionError:
                return self.conversation.request(self.conversation.read(turn.request))
            if (job := self._ladder.job) and not (self._running and self._running[0] is job):
                self._start(job)
            if isinstance(step, View):
                return step.request
            turn.expired = self._due > deadline
            self.now = max(self.now, min(self._due, deadline))

    def recall(self, query: str) -> str:
        return recall(self.conversation.archive.originals(), query, self.conversation.recall_tokens, estimate)

    def _start(self, job: Job) -> None:
        self._due = self.now
        timeout = self._ladder.policy.timeout

        def ask(request: SummaryRequest) -> object:
            self._due += min(self._setup.summary_seconds, timeout)
            answer = self._writer.summarizer(request)
            self._scorer.summary(estimate(request.instructions + request.transcript), estimate(str(answer)))
            if self._setup.summary_seconds > timeout:
                raise SummaryError("timeout")
            return answer

        self._running = job, self._writer.write(job.plan, ask) if self._summarizes else Failure("error")
