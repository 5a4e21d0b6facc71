"""Plays a recording on a simulated clock, with backfold and without.

`simulate_all` takes each request through the real driver, whose clock and summary thread are replaced here.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from msgspec.structs import astuple

from backfold.core.events import CompressionError, Event
from backfold.core.folding import Failure, Plan, Written
from backfold.core.policy import Policy
from backfold.core.state import Job
from backfold.core.turn import Turn
from backfold.memory.names import Finder, MessageUses
from backfold.providers.plain import Json
from backfold.providers.prices import needs_markers
from backfold.providers.replies import Usage
from backfold.replay.recording import Moment, Recording
from backfold.replay.score import Loss, Score, Scorer
from backfold.session.config import Config, Runtime
from backfold.session.driver import Driver
from backfold.session.jobs import Finish, JobThread
from backfold.summarizers.request import FollowUpRequest, Summary, SummaryError, SummaryRequest
from backfold.summarizers.writer import Writer
from backfold.transcript.counting import estimate
from backfold.transcript.request import Request
from backfold.waiting import Clock, drive

OURS = ("backfold", "economy")
UNCOMPRESSED = "no compression"
STRATEGIES = (*OURS, "blocking-only", "clearing-only", UNCOMPRESSED)
_FAR_OVER = 1.1  # of the budget
_FILLER = "the agent went on with its work and looked at some more of what was there before it made a change"


@dataclass(frozen=True, slots=True)
class ReplaySetup:
    turn_seconds: float = 10
    summary_seconds: float = 40
    blank: bool = False  # summaries that name nothing, in place of the digest
    policy: Policy = field(default_factory=Policy)
    as_logged: bool = True  # a log's own times and cache hits, where it has them

    def gap(self, moment: Moment) -> float:
        """The seconds between this request and the one before."""
        return moment.logged.gap if self.as_logged and moment.logged.gap is not None else self.turn_seconds


@dataclass(frozen=True, slots=True)
class ReplayedTurn:
    """One request of a run."""

    seconds: float
    tokens: int
    waited: float
    events: tuple[Event, ...] = ()
    memory: str = ""  # of a fold that landed for this request
    replaced: range = range(0)  # the messages that this fold took, and no earlier one had


@dataclass(frozen=True, slots=True)
class Run:
    score: Score
    turns: list[ReplayedTurn]
    losses: Sequence[Loss] = ()
    scored: bool = True  # If not, its views are unknown, and the score holds only the bill and the waiting.


def blank(request: SummaryRequest) -> str:
    """A summary that takes all its room and names nothing, to show what survives by code alone."""
    words = random.Random(request.transcript[-200:]).choices(_FILLER.split(), k=request.max_tokens)
    return " ".join(words[: len(words) * request.max_tokens // estimate(" ".join(words))])


def simulate_all(recording: Recording, strategies: Sequence[str], setup: ReplaySetup) -> dict[str, Run]:
    """Runs the strategies side by side, so that each request is read once."""
    names: dict[int, MessageUses] = {}
    simulations = {strategy: _Simulation(recording, strategy, setup, names) for strategy in strategies}
    request, known = recording.blank(recording.form), 0
    for moment in recording.moments:
        request = request.read(_cached(recording.request(moment), recording), [*range(known, moment.length)])
        completed, known = recording.completed(request), moment.length
        for simulation in simulations.values():
            simulation.take(moment, completed)
    return {
        name: Run(one.scorer.finish(), one.turns, one.scorer.losses()) for name, one in simulations.items()
    }


def _cached(request: Any, recording: Recording) -> Json:
    """Costs assume a prompt cache, and logs leave out the markers that ask for one."""
    body = request if isinstance(request, dict) else {recording.form.list_field: request}
    return body | {"cache_control": recording.cache_marker} if needs_markers(body, recording.model) else body


class _Simulation:
    def __init__(
        self, recording: Recording, strategy: str, setup: ReplaySetup, names: dict[int, MessageUses]
    ) -> None:
        """`names` are those found in each message so far. All strategies share them."""
        self.recording, self.strategy, self.setup, self.names = recording, strategy, setup, names
        self.scorer, self.clock = Scorer(recording, as_logged=setup.as_logged), _SimulatedClock()
        self.turns: list[ReplayedTurn] = []
        self._has_outgrown_clearing = False
        policy = replace(setup.policy, economy=strategy == "economy")
        if strategy not in OURS:  # The others act only once the view is full.
            policy = replace(policy, soft=policy.hard, never_wait=False)
        runtime = Runtime(Config(), clock=self.clock, job_thread=partial(_SimulatedJobThread, self))
        self._driver = Driver("replay", runtime)
        self._turn = partial(
            Turn, policy=policy, window=recording.model_window, summarizer=blank, own_model=strategy in OURS
        )

    def take(self, moment: Moment, request: Request) -> None:
        driver, scorer, clock, acts = self._driver, self.scorer, self.clock, self.strategy != UNCOMPRESSED
        clock.advance(self.setup.gap(moment) if self.turns else 0)
        fold, taken = driver.state.rewrite.fold, self._turn(request)
        view = self._prepared(taken) if acts else request.body
        scorer.score.waiting_seconds += taken.waited
        scorer.score.outputs_cleared += sum(event.cleared_count for event in taken.events)
        tokens = scorer.view(moment, view, clock.now(), lambda query: drive(driver.recall(query)))
        if acts and self.recording.has_usage:  # The proxy would learn from each reply in the same way.
            driver.answered(scorer.usage)
        turn = ReplayedTurn(clock.now(), tokens, taken.waited, tuple(taken.events))
        if (landed := driver.state.rewrite.fold) and not (fold and landed.texts == fold.texts):
            replaced = range(fold.cut if fold else landed.start, landed.cut)
            turn = replace(turn, memory=landed.texts[0], replaced=replaced)
            scorer.score.folds += 1
        self.turns.append(turn)

    def _prepared(self, turn: Turn) -> Any:
        """The view's request. One that cannot be made to fit is counted as sent, and oversized."""
        if not self._has_outgrown_clearing:
            try:
                return drive(self._driver.take(turn))[0].request
            except CompressionError as error:
                # What clearing leaves only grows, unless the server compacts. To try again on each later
                # request would take most of a long replay's time.
                only_grows = self.strategy == "clearing-only" and not self.recording.frozen.live
                self._has_outgrown_clearing = (
                    only_grows and error.event.tokens_after > _FAR_OVER * error.event.budget
                )
        return self.recording.layout(turn.request).view(turn.request, self._driver.state.rewrite)


class _SimulatedClock(Clock):
    def __init__(self) -> None:
        self.running: _SimulatedJobThread | None = None
        self._now = 0.0

    def now(self) -> float:
        return self._now

    elapsed = now

    def advance(self, seconds: float) -> None:
        end, running = self._now + seconds, self.running
        if running and running.due <= end:
            self._now, self.running = running.due, None
            running.hand_over()
        self._now = end


class _RecordWriter(Writer):
    """Its calls are billed and waited for as a model's, and the record takes the room of their answers."""

    def finished(self, plan: Plan, summaries: Sequence[str]) -> Written:
        return Written.by_record(plan, self.count)


class _SimulatedJobThread(JobThread):
    """Writes its summary at once, and hands it over when the clock reaches the time that is `due`."""

    def __init__(
        self, simulation: _Simulation, job: Job, writer: Writer, loop: None, finish: Finish, *_: None
    ) -> None:
        super().__init__(job, writer, loop, finish)
        self._simulation, self._clock, self.due = simulation, simulation.clock, simulation.clock.now()
        self._clock.running = self
        self._outcome: Written | Failure = Failure("error")
        if simulation.strategy != "clearing-only":
            # Finding names is most of a fold's work, and the engine forgets them once its fold has landed.
            finder = Finder()
            for at, entry in enumerate(job.plan.zone, job.plan.cut - len(job.plan.zone)):
                entry.names = simulation.names[at] = simulation.names.get(at) or finder.uses_in(entry)
            writer = writer if simulation.setup.blank else _RecordWriter(*astuple(writer))
            self._outcome = writer.write(job.plan, self._ask, self._beside)

    def start(self) -> None:
        """It needs no thread."""

    def hand_over(self) -> None:
        self._finish(self._outcome, None)
        self.release()

    def wait(self, seconds: float | None) -> bool:
        self._clock.advance(max(min(self.due - self._clock.now(), seconds or 0), 0))
        return self.done.is_set()

    def grace(self, most: float) -> float:
        return 0

    def _beside(self, work: Callable[[], str]) -> Callable[[], str]:
        """Does work that would run beside the summary, so that only the longer of the two takes time."""
        began = self.due
        result, ended, self.due = work(), self.due, began

        def join() -> str:
            self.due = max(self.due, ended)
            return result

        return join

    def _ask(self, request: SummaryRequest) -> object:
        seconds, timeout = self._simulation.setup.summary_seconds, self._writer.policy.timeout
        self.due += min(seconds, timeout)
        answer = Summary(blank(replace(request, transcript=self.job.plan.key.hex())))
        if isinstance(request, FollowUpRequest):
            answer.usage = Usage(request.view.tokens, request.view.tokens)
        prompt = estimate(request.instructions + request.transcript)
        self._simulation.scorer.summary(prompt, estimate(answer), cached=answer.usage.prompt)
        if seconds > timeout:
            raise SummaryError("timeout")
        return answer
