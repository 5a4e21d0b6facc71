"""An exam of several conversations: choosing them, the estimate, and the run that a Ctrl-C can stop."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass, field
from functools import partial

from backfold.core.policy import Policy
from backfold.exam.calls import Asker, ExamError, Examiner, ExamModel, KeptAnswers, Rehearsal, StoppedError
from backfold.exam.history import CutHistory
from backfold.exam.sitting import Paper, SavedPapers, Sitting, sit
from backfold.replay.files import Loaded
from backfold.waiting import beside

# Of the model's window, what a history may take. The rest is for the tags around it, the task and the answer.
_HISTORY = 0.65


@dataclass
class Exam:
    model: ExamModel
    kept: KeptAnswers
    window: int
    policy: Policy
    saved: SavedPapers
    histories: list[CutHistory] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.estimate = Rehearsal(self.model, self.kept)

    def add(self, name: str, loaded: Loaded) -> None:
        """Adds a conversation to the exam and its estimate, or raises why it cannot be examined."""
        history = CutHistory(name, loaded)
        paper = self.saved.paper_for(history)
        history.cut(self.window, round(_HISTORY * self.model.window), paper.length if paper else None)
        if twin := next((one for one in self.histories if one.tag == history.tag), None):
            raise ExamError(f"it is the same conversation as {twin.name}")
        rehearsal = Rehearsal(self.model, self.kept)
        self._sit(history, rehearsal, lambda paper: None)
        self.estimate.add(rehearsal)
        self.histories.append(history)

    def run(
        self, examiner: Examiner, on_written: Callable[[Paper], None], on_interrupt: Callable[[], None]
    ) -> tuple[list[Sitting], list[str]]:
        """The sittings, and a line for each conversation that has none. It raises `StoppedError`."""
        running = [beside(partial(self._sit, one, examiner, on_written)) for one in self.histories]
        try:
            wait(running)
        except KeyboardInterrupt:
            examiner.stop(StoppedError("interrupted"))
            on_interrupt()
            wait(running)
        if examiner.stopped:
            raise examiner.stopped
        sittings: list[Sitting] = []
        problems = []
        for history, outcome in zip(self.histories, running, strict=True):
            try:
                sittings.append(_with_a_score(outcome.result()))
            except ExamError as error:
                problems.append(f"{history.name}: {error}")
        return sittings, problems

    def _sit(self, history: CutHistory, asker: Asker, on_written: Callable[[Paper], None]) -> Sitting:
        return sit(history, self.window, self.policy, asker, self.saved.paper_for(history), on_written)


def _with_a_score(sitting: Sitting) -> Sitting:
    """A model that fails most questions with the whole history in view is no measure of any view."""
    folded = [one for one in sitting.graded if one.folded]
    counted = [one for one in folded if one.counts]
    if not folded:
        raise ExamError("the evidence for every question was still in view after the fold")
    if 3 * len(counted) < len(folded):
        raise ExamError(
            f"even from the whole history, the model answered only {len(counted)} of {len(folded)} questions"
        )
    return sitting
