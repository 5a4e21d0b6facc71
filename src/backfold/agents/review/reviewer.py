"""Reviews each changed file in a conversation of its own.

A `FileReview` runs the agent on each part of a file's diff, and keeps what the report needs. The model
reports problems to its `Findings`, and the tokens of all files add up in one `Spending`.
"""

from __future__ import annotations

import asyncio
import json
import posixpath
from dataclasses import dataclass
from types import MappingProxyType
from typing import Protocol

from backfold import Event, Policy, View
from backfold.agents.display import AgentError, explain
from backfold.agents.loop import Agent, Listener
from backfold.agents.model import AgentSetup
from backfold.agents.review.changes import Change, last_line, split
from backfold.agents.review.plan import ReviewPlan
from backfold.agents.review.selection import Snapshot
from backfold.agents.secrets.files import HEAD_BYTES
from backfold.agents.tools import Parameter, Tool, ToolError
from backfold.phrases import phrase
from backfold.providers import usage_of
from backfold.providers.price_list import prices_of
from backfold.providers.replies import Reply, Usage
from backfold.transcript.counting import estimate

# Models use other words for each severity too, in spite of the schema.
_SEVERITIES = MappingProxyType(
    {
        "error": ("error", "critical", "high", "major"),
        "warning": ("warning", "medium"),
        "note": ("note", "info", "low", "minor"),
    }
)
SEVERITIES = tuple(_SEVERITIES)  # the gravest first
_HOPELESS = ("model.unreachable", "model.unauthorized", "model.not_found")


@dataclass(frozen=True, order=True)
class Finding:
    file: str
    line: int
    severity: str
    message: str


class Findings:
    """One file's findings, and the tool that records them. No fold loses one, since they are kept here."""

    def __init__(self, change: Change, files: Snapshot, lang: str) -> None:
        self._change, self._files, self._lang = change, files, lang
        message = phrase("finding.secret_file" if change.obstacle == "secret" else "finding.secret", lang)
        self.found = [Finding(change.path, line, "error", message) for line in change.secret_lines]
        self.refused: dict[str, str] = {}  # a warning for each message that was never recorded

    def tool(self) -> Tool:
        parameters = {
            "line": Parameter("Where the problem is.", int),
            "severity": Parameter("How much it matters.", choices=tuple(_SEVERITIES)),
            "message": Parameter("What is wrong, and why."),
            "file": Parameter("Default: the file under review.", required=False),
        }
        return Tool("record_finding", "Report one problem.", parameters, self._record)

    async def _record(self, line: int, severity: str, message: str, file: str = "") -> str:
        if not (message := message.strip()):
            raise ToolError("a finding needs a message")
        try:
            finding = await asyncio.to_thread(self._checked, line, severity, message, file)
        except ToolError as error:  # The model may not try again, and the problem may still be real.
            facts = {"file": file or self._change.path, "line": line, "message": message, "problem": error}
            self.refused[message] = phrase("warning.finding", self._lang, **facts)
            raise
        self.refused.pop(message, None)
        if finding in self.found:
            return "Already recorded."
        self.found.append(finding)
        return "Recorded."

    def _checked(self, line: int, severity: str, message: str, file: str) -> Finding:
        level = next((level for level, words in _SEVERITIES.items() if severity.lower() in words), None)
        if level is None:
            raise ToolError(f"severity must be one of {', '.join(_SEVERITIES)}")
        files, own = self._files, self._change.path
        name = own if posixpath.normpath(file or own) == own else files.name_of(file)
        if name != own:
            with files.open(name) as opened:  # This refuses a folder.
                if reason := files.why_withheld(name, opened.read(HEAD_BYTES)):
                    raise ToolError(reason)
        data = files.read(name)
        lines = data.removesuffix(b"\n").count(b"\n") + 1
        if name == own:  # A deleted file's lines are in its diff only.
            lines = max(lines, last_line(self._change))
        if not 1 <= line <= lines:
            raise ToolError(f"line must be from 1 to {lines}, where that file ends")
        return Finding(name, line, level, message)


@dataclass
class Spending:
    """The tokens and the money that a review takes. The fields are those of the JSON report."""

    calls: int = 0  # for turns
    summaries: int = 0
    input_tokens: int = 0  # with the cached ones
    cached_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0  # dollars at list prices; None if a model has none
    estimated: bool = False  # some call's usage was not reported

    def add(self, model: str, usage: Usage, estimated: bool) -> None:
        self.input_tokens += usage.prompt
        self.cached_tokens += usage.cached or 0
        self.output_tokens += usage.output
        self.estimated |= estimated
        prices = prices_of(model.partition(":")[2])
        cost = prices.billed(usage.prompt, usage.output, cached=usage.cached or 0, written=usage.written)
        if prices.listed and self.cost is not None:
            self.cost += cost
        else:
            self.cost = None


class ReviewWatcher(Protocol):
    def update(self, review: FileReview) -> None: ...

    def warn(self, review: FileReview, text: str) -> None: ...


class FileReview(Listener):
    """One file's progress and result."""

    def __init__(
        self, change: Change, plan: ReviewPlan, setup: AgentSetup, spending: Spending, watcher: ReviewWatcher
    ) -> None:
        self.change = change
        self.status = "queued"  # then "running", and at last "reviewed", "skipped" or "incomplete"
        self.skipped = change.obstacle  # why the file does not go to the model
        self.reasons: list[str] = []
        self.findings = Findings(change, plan.files, setup.options.lang)
        self.conclusions: list[str] = []
        self.part = self.parts = self.rounds = self.folds = self.waits = self.failed_summaries = 0
        self.tokens, self.budget = 0, setup.budget
        self.compression = "none"  # or "waiting", or the kind of the last event about a summary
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
            self._end("skipped", explain(error, self._lang))
            return
        self.status, self.parts = "running", len(parts)
        for self.part, diff in enumerate(parts, 1):
            if reason := await self._review(diff, max_rounds):
                in_part = phrase("reason.part", self._lang, part=self.part, parts=self.parts, reason=reason)
                self.reasons.append(in_part if self.parts > 1 else reason)
        self._end("incomplete" if self.reasons else "reviewed")

    def _end(self, status: str, *reasons: str) -> None:
        self.status = status
        self.reasons += reasons
        self._watcher.update(self)

    def interrupt(self) -> None:
        if self.status not in ("queued", "running"):
            return
        if self.change.obstacle:
            self._end("skipped", phrase(f"reason.{self.change.obstacle}", self._lang))
        else:
            self._end("incomplete", phrase("reason.interrupted", self._lang))

    def _warn(self, subject: str, text: str) -> None:
        if subject not in self._warnings:
            self._warnings[subject] = text
            self._watcher.warn(self, text)

    async def _review(self, diff: str, max_rounds: int) -> str | None:
        """Reviews one part. If that falls short, it gives the reason."""
        briefing, budget = self._plan.briefing, self._setup.budget
        rules, cut = briefing.rules(self.change, budget)
        for source in cut:
            self._warn(source, phrase("warning.rules", self._lang, source=source))
        policy = Policy(profile="review", timeout=self._setup.options.summary_timeout)
        agent = Agent(self._setup, briefing.system(rules, self._lang), policy, self, [self.findings.tool()])
        opening = briefing.opening(self.change, rules, budget, self.part, self.parts)
        agent.say(f"{opening}\n\n{diff}")
        self.compression = "none"
        try:
            async with agent.session:
                reply = await agent.run(max_rounds)
        except Exception as error:  # No error in one file may lose the work on the others.
            is_hopeless = isinstance(error, AgentError) and error.key in _HOPELESS
            if is_hopeless and not self._setup.model.has_answered:
                raise  # Every other file would fail the same way.
            return explain(error, self._lang)
        finally:
            self.degraded = self.degraded or agent.degraded
        if reply is None:
            return phrase("stop.max_rounds", self._lang, rounds=max_rounds)
        if reply.stop != "done":
            return phrase(f"stop.{reply.stop}", self._lang)
        self.conclusions.append(reply.text.strip())
        return phrase("reason.degraded", self._lang) if agent.degraded else None

    def event(self, event: Event) -> None:
        self.tokens, self.budget = event.tokens_after, event.budget or self.budget
        if event.kind == "compressed":
            self.folds += 1
        if event.input_tokens:
            options = self._setup.options
            usage = Usage(event.input_tokens, event.cached_tokens, event.output_tokens)
            self._spending.summaries += 1
            self._spending.add(options.choice.summarizer or options.model, usage, event.usage_estimated)
        if event.kind in ("degraded", "failed"):
            if event.duration is not None:  # Otherwise no summary was tried.
                self.failed_summaries += 1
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

    def answered(self, view: View, reply: Reply) -> None:
        usage = usage_of(reply.response)
        if estimated := not usage.prompt:
            usage = Usage(view.tokens, output=estimate(json.dumps(reply.messages)))
        self._spending.calls += 1
        self._spending.add(self._setup.options.model, usage, estimated)
