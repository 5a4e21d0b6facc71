"""One conversation's exam: write the questions, make each view, answer from each, and mark the answers."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from backfold.core.policy import Policy
from backfold.errors import InvalidRequestError
from backfold.exam import questions, views
from backfold.exam.calls import Asker, ExamError
from backfold.exam.history import CutHistory, text_of
from backfold.exam.questions import Marked, Question, flat
from backfold.files import decode
from backfold.transcript.counting import estimate
from backfold.waiting import beside

OURS, DIGEST, PLAIN, CLIENT, CONTROL = "backfold", "digest", "plain_summary", "client", "whole_history"


class Paper(Struct, frozen=True):
    """One conversation's questions, as they are saved."""

    length: Annotated[int, Meta(ge=1)]  # the messages up to its cut
    key: Annotated[
        str, Meta(pattern="^[0-9a-f]{64}$")
    ]  # of that prefix, by which the conversation is recognised
    questions: Annotated[list[Question], Meta(min_length=1)]

    def is_for(self, history: CutHistory) -> bool:
        return history.transcript.has(self.length, bytes.fromhex(self.key))


class SavedPapers(Struct):
    """The file of `--questions`."""

    version: Literal[1]
    papers: list[Paper]

    @classmethod
    def read(cls, data: bytes) -> SavedPapers:
        """An empty file, as `mktemp` makes, holds no questions yet."""
        if not (text := decode(data)).strip():
            return cls(1, [])
        try:
            json.loads(text)  # Its errors name the line, which helps with a file that was edited by hand.
            return msgspec.json.decode(text, type=cls)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise InvalidRequestError(f"not a file of saved questions: {error}") from None

    def dump(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"

    def paper_for(self, history: CutHistory) -> Paper | None:
        return next((paper for paper in self.papers if paper.is_for(history)), None)


class Graded(Struct, frozen=True):
    question: Question
    answers: Mapping[str, Marked]  # by system
    folded: bool  # its evidence lies only in what was folded

    @property
    def counts(self) -> bool:
        return self.folded and self.answers[CONTROL].mark == "right"


class Sitting(Struct, frozen=True):
    file: str
    messages: int  # up to the cut
    view_tokens: Mapping[str, int]  # by system
    memory_tokens: Mapping[str, int]  # of those, the ones that stand for what was folded
    graded: Sequence[Graded]


def sit(
    history: CutHistory,
    window: int,
    policy: Policy,
    asker: Asker,
    saved: Paper | None,
    on_written: Callable[[Paper], None],
) -> Sitting:
    """`on_written` is given new questions as soon as there are any."""
    shown = {
        DIGEST: views.by_digest(history, window, policy)
    }  # It costs nothing, so it is the first to fail.

    def paper() -> Paper:
        if saved:  # The file may have been edited.
            if not (real := questions.checked(saved.questions, history, history.length)):
                raise ExamError("none of its saved questions has a quote that is in the conversation")
            return Paper(saved.length, saved.key, real)
        new = Paper(
            history.length, history.transcript.keys[history.length].hex(), questions.write(history, asker)
        )
        on_written(new)
        return new

    written = beside(paper)
    ours = beside(partial(views.by_model, history, window, policy, asker))
    plain = beside(partial(views.by_plain_summary, history, window, policy, asker))
    started: list[Future[Any]] = [written, ours, plain]
    wait(started)  # No call outlives its conversation, even if another has failed.
    asked = written.result().questions
    shown = {OURS: ours.result(), **shown, PLAIN: plain.result()}
    if history.client_view is not None:
        shown[CLIENT] = views.by_client(history)
    is_folded = _evidence_test(history, [view.folded for view in shown.values()])
    shown[CONTROL] = views.whole(history)

    read = {
        name: beside(partial(questions.answer, history, one.messages, asked, asker))
        for name, one in shown.items()
    }
    wait(read.values())
    marked = questions.mark(asked, {name: answers.result() for name, answers in read.items()}, asker)
    graded = [Graded(one, answers, is_folded(one)) for one, answers in zip(asked, marked, strict=True)]
    tokens = {name: history.view_tokens(view.messages) for name, view in shown.items()}
    sizes = [estimate(text_of(one)) for one in shown[CONTROL].messages]
    memory = {
        name: tokens[name] - tokens[CONTROL] + sum(sizes[at] for at in shown[name].folded) for name in shown
    }
    return Sitting(history.name, history.length, tokens, memory, graded)


def _evidence_test(history: CutHistory, folded: Sequence[Collection[int]]) -> Callable[[Question], bool]:
    """Tells whether every system folded a question's evidence, and kept no other message that repeats it."""
    by_all = set(range(history.length)).intersection(*folded)
    kept = [
        flat(text_of(one)) for at, one in enumerate(history.messages(0, history.length)) if at not in by_all
    ]

    def is_folded(question: Question) -> bool:
        return question.message - 1 in by_all and not any(flat(question.quote) in text for text in kept)

    return is_folded
