"""Reviews each changed file in a conversation of its own."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence
from typing import Protocol

from backfold import Event, Policy, View
from backfold.agents.errors import AgentError, explain
from backfold.agents.loop import Agent
from backfold.agents.review.changes import Change
from backfold.agents.review.findings import Findings
from backfold.agents.review.parts import split
from backfold.agents.review.plan import Plan
from backfold.agents.review.spending import Spending
from backfold.agents.secrets.masking import masked
from backfold.agents.setup import Setup
from backfold.phrases import phrase
from backfold.providers import usage_of
from backfold.providers.replies import Reply, ToolCall, Usage
from backfold.transcript.counting import estimate

_HOPELESS = ("model.unreachable", "model.unauthorized", "model.not_found")


class Watcher(Protocol):
    def update(self, review: FileReview) -> None: ...

    def warn(self, review: FileReview, text: str) -> None: ...


class FileReview:
    """One file's progress and result."""

    def __init__(
        self, change: Change, plan: Plan, setup: Setup, spending: Spending, watcher: Watcher
    ) -> None:
        self.change = change
        self.status = "queued"  # then "running", and at last "reviewed", "skipped" or "incomplete"
        self.skipped = change.obstacle
        self.reasons: list[str] = []
        self.findings = Findings(change, plan.files, setup.options.lang)
        self.conclusions: list[str] = []
        self.part = self.parts = self.rounds = self.folds = self.waits = self.failed_summaries = 0
        self.tokens, self.budget = 0, setup.budget
        self.compression = "none"
        self.degraded = False
        self._plan, self._setup, self._spending, self._watcher = plan, setup, spending, watcher
        self._lang = setup.options.lang
        self._warnings: dict[str, str] = {}  # by what each is about, so that it is given once

    @property
    def warnings(self) -> list[str]:
        return [*self._warnings.values(), *self.findings.refused.values()]

    @property
    def missed(self) -> bool:
        """Whether there was text to review that was not reviewed."""
        return self.status != "reviewed" and not self.change.is_exempt

    async def run(self, max_rounds: int) -> None:
        try:
            if self.change.obstacle:
                raise AgentError(f"reason.{self.change.obstacle}")
            parts = await asyncio.to_thread(split, self.change, self._setup.budget)
        except AgentError as error:
            self.skipped = error.key.removeprefix("reason.")
            self.end("skipped", explain(error, self._lang))
            return
        self.status, self.parts = "running", len(parts)
        for self.part, diff in enumerate(parts, 1):
            if reason := await self._review(diff, max_rounds):
                place = {"part": self.part, "parts": self.parts, "reason": reason}
                self.reasons.append(phrase("reason.part", self._lang, **place) if self.parts > 1 else reason)
        self.end("incomplete" if self.reasons else "reviewed")

    def end(self, status: str, *reasons: str) -> None:
        self.status = status
        self.reasons += reasons
        self._watcher.update(self)

    def interrupt(self, reason: str) -> None:
        if self.status not in ("queued", "running"):
            return
        if self.change.obstacle:
            self.end("skipped", phrase(f"reason.{self.change.obstacle}", self._lang))
        else:
            self.end("incomplete", reason)

    def _warn(self, subject: str, text: str) -> None:
        if subject not in self._warnings:
            self._warnings[subject] = text
            self._watcher.warn(self, text)

    async def _review(self, diff: str, max_rounds: int) -> str | None:
        """Why this part was not properly reviewed, if it was not."""
        briefing, budget = self._plan.briefing, self._setup.budget
        rules = briefing.rules(
            self.change,
            budget,
            lambda source: self._warn(source, phrase("warning.rules", self._lang, source=source)),
        )
        policy = Policy(profile="review", timeout=self._setup.options.summary_timeout)
        agent = Agent(self._setup, briefing.system(rules, self._lang), policy, self, [self.findings.tool()])
        agent.say("\n".join([self._task(), *briefing.background(self.change, rules, budget), "", diff]))
        self.compression = "none"
        try:
            async with agent.session:
                reply = await agent.run(max_rounds)
        except Exception as error:  # of any kind: the other files' work must not be lost
            if (
                isinstance(error, AgentError)
                and error.key in _HOPELESS
                and not self._setup.model.has_answered
            ):
                raise  # every other file would fail the same way
            return explain(error, self._lang)
        finally:
            self.degraded = self.degraded or agent.degraded
        if reply is None:
            return phrase("stop.max_rounds", self._lang, rounds=max_rounds)
        if reply.stop != "done":
            return phrase(f"stop.{reply.stop}", self._lang)
        self.conclusions.append(reply.text.strip())
        return phrase("reason.degraded", self._lang) if agent.degraded else None

    def _task(self) -> str:
        change = self.change
        origin = f" from {json.dumps(masked(change.old_path), ensure_ascii=False)}" if change.old_path else ""
        name = json.dumps(masked(change.path), ensure_ascii=False)
        part = f" This is part {self.part} of {self.parts} of its diff." if self.parts > 1 else ""
        return (
            f"Review {name}, which was {change.kind}{origin}.{part} "
            f"Lines start with their number in the {'old' if change.kind == 'deleted' else 'new'} file."
        )

    def event(self, event: Event) -> None:
        self.tokens, self.budget = event.tokens_after, event.budget or self.budget
        self.folds += event.kind == "compressed"
        if event.input_tokens:
            self._spending.add_summary(self._setup.options.summarizer or self._setup.options.model, event)
        if event.kind in ("degraded", "failed"):
            self.failed_summaries += event.duration is not None
            self._warn(f"{event.reason}".partition(":")[0], event.message(self._lang))
        if event.kind in ("started", "compressed", "degraded", "failed"):
            self.compression = event.kind
            self._watcher.update(self)

    def waiting(self) -> None:
        self.waits += 1
        self.compression = "waiting"
        self._watcher.update(self)

    def sending(self, view: View) -> None:
        self.rounds += 1
        self.tokens = view.tokens
        self._watcher.update(self)

    def text(self, piece: str) -> None:
        """Only the final answer is kept."""

    def answered(self, view: View, reply: Reply) -> None:
        usage = usage_of(reply.response)
        if estimated := not usage.prompt:
            usage = Usage(view.tokens, output=estimate(json.dumps(reply.messages)))
        self._spending.add_turn(self._setup.options.model, usage, estimated)

    def calling(self, call: ToolCall) -> None:
        """Progress is shown by round."""


async def review_all(reviews: Sequence[FileReview], jobs: int, max_rounds: int) -> None:
    slots = asyncio.Semaphore(jobs)

    async def one(review: FileReview) -> None:
        async with slots:
            await review.run(max_rounds)

    try:
        async with asyncio.TaskGroup() as group:
            for review in reviews:
                group.create_task(one(review))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
