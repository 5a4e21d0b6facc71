"""The real driver, turn by turn, on a simulated clock."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from backfold.core.events import CompressionError, Event
from backfold.core.folding import Failure
from backfold.core.policy import Policy
from backfold.core.state import Job
from backfold.core.turn import Progress
from backfold.memory.names.reading import Found, found_in
from backfold.providers.plain import Json
from backfold.providers.prices import needs_markers
from backfold.providers.replies import Usage
from backfold.replay.losses import Loss
from backfold.replay.recording import Moment, Recording
from backfold.replay.score import Score, Scorer
from backfold.session.driver import Driver
from backfold.session.inputs import Arrival, Options, Services
from backfold.session.job_thread import Finish, JobThread
from backfold.summarizers.digest import DigestRequest
from backfold.summarizers.request import FollowUpRequest, Summary, SummaryError, SummaryRequest
from backfold.summarizers.writer import Writer
from backfold.transcript.counting import estimate
from backfold.waiting import Clock, drive

STRATEGIES = ("backfold", "economy", "blocking-only", "clearing-only", "no compression")
_Names = dict[int, Found]  # by message
_FILLER = "the agent went on with its work and looked at some more of what was there before it made a change"


@dataclass(frozen=True, slots=True)
class Setup:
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
    folded: int = 0  # messages
    replaced: range = range(0)  # those of them that no earlier fold had taken


@dataclass(frozen=True, slots=True)
class Run:
    score: Score
    turns: list[ReplayedTurn]
    losses: Sequence[Loss] = ()


def blank(request: SummaryRequest) -> str:
    """A summary that takes all its room and names nothing, to show what survives by code alone."""
    import random

    words = random.Random(request.transcript[-200:]).choices(_FILLER.split(), k=request.max_tokens)
    return " ".join(words[: len(words) * request.max_tokens // estimate(" ".join(words))])


def simulate(recording: Recording, strategy: str, setup: Setup) -> Run:
    return simulate_all(recording, [(strategy, setup)])[0]


def simulate_all(recording: Recording, wanted: Sequence[tuple[str, Setup]]) -> list[Run]:
    """Runs several strategies side by side, so that each request is read once."""
    found: _Names = {}
    simulations = [_Simulation(recording, strategy, setup, found) for strategy, setup in wanted]
    request, known = recording.blank(), 0
    for moment in recording.moments:
        request = request.read(_cached(recording.request(moment), recording), [*range(known, moment.length)])
        arrival, known = Arrival(recording.completed(request)), moment.length
        for simulation in simulations:
            simulation.take(moment, arrival)
    return [Run(one.scorer.finish(), one.turns, one.scorer.losses.listed()) for one in simulations]


def _cached(request: Any, recording: Recording) -> Json:
    """Costs assume a prompt cache, and logs leave out the markers that ask for one."""
    body = request if isinstance(request, dict) else {recording.form.list_field: request}
    return body | {"cache_control": recording.marker} if needs_markers(body, recording.model) else body


class _Simulation:
    def __init__(self, recording: Recording, strategy: str, setup: Setup, found: _Names) -> None:
        self.scorer = Scorer(recording, as_logged=setup.as_logged)
        self.turns: list[ReplayedTurn] = []
        self._recording, self._setup, self._acts = recording, setup, strategy != "no compression"
        ours = strategy in ("backfold", "economy")
        policy = replace(setup.policy, economy=strategy == "economy")
        if not ours:
            policy = replace(policy, soft=policy.hard, never_wait=False)
        self._clock = clock = _SimulatedClock(
            setup, self.scorer, found, summarizes=strategy != "clearing-only"
        )
        self._driver = Driver("replay", recording.blank(), Services(clock=clock, job_thread=clock.job_thread))
        self._options = Options(policy, recording.listed, blank if setup.blank else None, own_model=ours)

    def take(self, moment: Moment, arrival: Arrival) -> None:
        driver, scorer, clock = self._driver, self.scorer, self._clock
        clock.advance(self._setup.gap(moment) if self.turns else 0)
        view, fold, progress = arrival.request.body, driver.state.rewrite.fold, Progress()
        if self._acts:
            view = self._prepared(arrival, progress)
        scorer.score.waiting_seconds += progress.waited
        scorer.score.outputs_cleared += sum(event.cleared_count for event in progress.events)
        tokens = scorer.view(moment, view, clock.now(), lambda query: drive(driver.recall(query)))
        if self._acts and self._recording.counted:  # as the proxy would learn from each reply
            driver.answered(scorer.usage)
        turn = ReplayedTurn(clock.now(), tokens, progress.waited, tuple(progress.events))
        if (landed := driver.state.rewrite.fold) and landed is not fold:
            new = range(fold.cut if fold else landed.start, landed.cut)
            turn = replace(turn, memory=landed.texts[0], folded=landed.cut - landed.start, replaced=new)
            scorer.score.folds += 1
        self.turns.append(turn)

    def _prepared(self, arrival: Arrival, progress: Progress) -> Any:
        """The view's request. One that cannot be made to fit is counted as sent, and oversized."""
        try:
            return drive(self._driver.turn(arrival, self._options, progress))[0].request
        except CompressionError:
            return self._recording.layout(arrival.request).view(arrival.request, self._driver.state.rewrite)


class _SimulatedClock(Clock):
    def __init__(self, setup: Setup, scorer: Scorer, found: _Names, *, summarizes: bool) -> None:
        self.found = found
        self.setup, self.scorer, self.summarizes = setup, scorer, summarizes
        self._now = 0.0
        self._running: _SimulatedJobThread | None = None

    def now(self) -> float:
        return self._now

    elapsed = now

    def job_thread(self, *arguments: Any) -> JobThread:
        self._running = _SimulatedJobThread(self, *arguments)
        return self._running

    def advance(self, seconds: float) -> None:
        end, running = self._now + seconds, self._running
        if running and running.due <= end:
            self._now, self._running = running.due, None
            running.hand_over()
        self._now = end


class _SimulatedJobThread(JobThread):
    """Writes its job at once, and hands the outcome over when the time for that has passed."""

    def __init__(
        self, clock: _SimulatedClock, job: Job, writer: Writer, loop: None, finish: Finish, *_: None
    ) -> None:
        super().__init__(job, writer, loop, finish)
        self.due, self._clock = clock.now(), clock
        # Finding names is most of a fold's work, and the engine forgets them once its own fold has landed.
        for at, entry in enumerate(
            job.plan.zone if clock.summarizes else (), job.plan.cut - len(job.plan.zone)
        ):
            entry.names = clock.found[at] = clock.found.get(at) or found_in(entry)
        self._outcome = (
            writer.write(job.plan, self._ask, self._beside) if clock.summarizes else Failure("error")
        )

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
        began = self.due
        result, ended, self.due = work(), self.due, began

        def join() -> str:
            self.due = max(self.due, ended)
            return result

        return join

    def _ask(self, request: SummaryRequest) -> object:
        seconds, timeout = self._clock.setup.summary_seconds, self._writer.policy.timeout
        self.due += min(seconds, timeout)
        view, writer = request.view if isinstance(request, FollowUpRequest) else None, self._writer.summarizer
        prompt = estimate(request.instructions + request.transcript)
        if view:  # neither the digest nor a blank summary reads a view
            plan = self.job.plan
            request = DigestRequest(
                "", plan.key.hex(), request.max_tokens, plan.pieces, (), plan.given.carries
            )
        answer = Summary(
            f"<summary>{writer(request) or 'Nothing of note.'}</summary>" if view else writer(request)
        )
        answer.usage = Usage(view.tokens, view.tokens) if view else Usage()
        self._clock.scorer.summary(prompt, estimate(answer), cached=view.tokens if view else 0)
        if seconds > timeout:
            raise SummaryError("timeout")
        return answer
