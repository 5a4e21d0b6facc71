"""What the user sees of a review.

`ReviewProgress` shows each running file's round, context use and state of folding on standard error. At the
end, `as_text`, `as_json` or `as_sarif` writes out the `ReviewResult`.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from urllib.parse import quote

from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from backfold import __version__
from backfold.agents.display import gauge, inert, inert_line
from backfold.agents.review.git import INDEX, WORKING_TREE, Revision
from backfold.agents.review.plan import ReviewPlan
from backfold.agents.review.reviewer import FileReview, Finding, Spending
from backfold.agents.review.selection import SKIPPED_BY_DEFAULT
from backfold.phrases import phrase
from backfold.providers.plain import Json

_SHORT_ID = 10  # characters of a commit's id


class ReviewProgress:
    """A terminal gets a live table. A log gets a line whenever a file's state changes."""

    def __init__(self, total: int, lang: str) -> None:
        self._total, self._lang = total, lang
        self._console = Console(stderr=True)
        self._live = sys.stderr.isatty() and self._console.is_interactive
        self._states: dict[FileReview, str] = {}

    def shown(self) -> AbstractContextManager[object]:
        if self._live:
            return Live(console=self._console, get_renderable=self._table, transient=True)
        return nullcontext()

    def update(self, review: FileReview) -> None:
        state, before = self._state(review), self._states.get(review)
        self._states[review] = state
        # Nothing is printed before a file's first answer, so that a server's failure stands alone.
        if not self._live and state != before and (review.rounds > 1 or review.status != "running"):
            print("  ".join(filter(None, self._cells(review))), file=sys.stderr)

    def warn(self, review: FileReview, text: str) -> None:
        self._console.print(Text(inert_line(f"{review.change.path}: {text}"), style="yellow"), soft_wrap=True)

    def _state(self, review: FileReview) -> str:
        running = review.status == "running"
        return phrase(f"state.{review.compression}" if running else f"status.{review.status}", self._lang)

    def _cells(self, review: FileReview) -> tuple[str, str, str, str]:
        part = f" ({review.part}/{review.parts})" if review.parts > 1 else ""
        rounds = phrase("review.round", self._lang, number=review.rounds) if review.rounds else ""
        used = gauge(review.tokens, review.budget) if review.rounds else ""
        return inert_line(review.change.path) + part, rounds, used, self._state(review)

    def _table(self) -> Table:
        reviews = list(self._states)  # This is a copy, since the table is drawn on another thread.
        running = [review for review in reviews if review.status == "running"]
        columns = (Column(overflow="fold"), *(Column(no_wrap=True) for _ in range(3)))
        done = phrase("review.progress", self._lang, done=len(reviews) - len(running), total=self._total)
        table = Table.grid(*columns, padding=(0, 2))
        for review in running:
            table.add_row(*map(Text, self._cells(review)))
        table.add_row(Text(done, style="dim"))
        return table


@dataclass(frozen=True)
class ReviewResult:
    plan: ReviewPlan
    reviews: Sequence[FileReview]
    spending: Spending
    lang: str

    @property
    def complete(self) -> bool:
        return not any(review.missed for review in self.reviews)

    @property
    def findings(self) -> list[Finding]:
        return sorted({finding for review in self.reviews for finding in review.findings.found})


def as_text(result: ReviewResult) -> str:
    reviews, lang = result.reviews, result.lang
    compared = "\n".join(map(inert_line, _compared(result)))
    if not reviews:
        return f"{compared}\n\n{phrase('review.nothing', lang)}"
    found = [
        f"{inert_line(one.file)}:{one.line}: {phrase(f'severity.{one.severity}', lang)}: "
        + _indented(one.message)
        for one in result.findings
    ]
    # A model that never calls the tool may still name a problem here.
    concluded = [f"{_name(review)}: {_indented(text)}" for review in reviews for text in review.conclusions]
    warned = [f"{_name(review)}: {_indented(text)}" for review in reviews for text in review.warnings]
    missed = [
        f"{_name(review)}: {phrase(f'status.{review.status}', lang)}: {_indented(reason)}"
        for review in reviews
        for reason in review.reasons
    ]
    if any(review.change.obstacle in SKIPPED_BY_DEFAULT for review in reviews):
        missed.append(phrase("review.how_to_include", lang))
    sections = {"conclusions": concluded, "findings": found, "warnings": warned, "missed": missed}
    blocks = ["\n".join([phrase(f"review.{key}", lang), *lines]) for key, lines in sections.items() if lines]
    done = [review.status for review in reviews].count("reviewed")
    total = phrase("review.total", lang, done=done, total=len(reviews), findings=len(result.findings))
    return "\n\n".join([compared, *blocks, "\n".join([total, *_spent(result.spending, lang)])])


def as_json(result: ReviewResult) -> str:
    files = [
        {
            "file": review.change.path,
            "change": review.change.kind,
            "old_file": review.change.old_path,
            "status": review.status,
            "skipped": review.skipped,
            "reasons": review.reasons,
            "warnings": review.warnings,
            "conclusions": review.conclusions,
            "rounds": review.rounds,
            "folds": review.folds,
            "waits": review.waits,
            "failed_summaries": review.failed_summaries,
        }
        for review in result.reviews
    ]
    found = {"findings": list(map(asdict, result.findings)), "files": files}
    return json.dumps({"complete": result.complete, **_run_facts(result), **found}, indent=2)


def as_sarif(result: ReviewResult) -> str:
    def note(level: str, text: str, file: str, line: int = 0) -> Json:
        # Code scanning services look for paths relative to the repository.
        place: Json = {"artifactLocation": {"uri": quote(os.fsencode(result.plan.prefix + file))}}
        if line:
            place["region"] = {"startLine": line}
        return {"level": level, "message": {"text": text}, "locations": [{"physicalLocation": place}]}

    results = [
        {"ruleId": "review"} | note(one.severity, one.message, one.file, one.line) for one in result.findings
    ]
    notes = []
    for review in result.reviews:
        level = "error" if review.missed else "note"
        notes += [note(level, text, review.change.path) for text in review.reasons]
        notes += [note("warning", text, review.change.path) for text in review.warnings]
    run = {
        "tool": {"driver": {"name": "backfold", "version": __version__, "rules": [{"id": "review"}]}},
        "invocations": [{"executionSuccessful": result.complete, "toolExecutionNotifications": notes}],
        "results": results,
        "properties": _run_facts(result),
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2)


def _run_facts(result: ReviewResult) -> Json:
    plan, comparison, cost = result.plan, result.plan.comparison, result.spending.cost
    compared = {
        "base": comparison.base.id if comparison.base else None,
        "head": comparison.head.id,
        "commits": plan.commits,
        "untracked": comparison.untracked,
        "paths": list(comparison.paths),
        "outside": plan.outside,
        "rules": plan.briefing.sources,
        "description": " ".join(_compared(result)),
    }
    return {
        "degraded": any(review.degraded for review in result.reviews),
        "compared": compared,
        "usage": asdict(result.spending) | {"cost": None if cost is None else round(cost, 6)},
    }


def _compared(result: ReviewResult) -> Iterator[str]:
    plan, comparison, lang = result.plan, result.plan.comparison, result.lang
    base, head = _revision(comparison.base, lang), _revision(comparison.head, lang)
    if comparison.untracked:
        head = phrase("compared.untracked", lang)
    if plan.commits:
        yield phrase("compared.with_commits", lang, base=base, head=head, count=plan.commits)
    else:
        yield phrase("compared.sides", lang, base=base, head=head)
    if comparison.base and comparison.head.id == WORKING_TREE and not comparison.untracked:
        yield phrase("compared.since", lang, name=comparison.base.name)
    if plan.undone:
        yield phrase("compared.undone", lang, count=plan.undone, base=base)
    if comparison.paths:
        yield phrase("compared.paths", lang, paths=", ".join(comparison.paths))
    if plan.outside:
        yield phrase("compared.outside", lang, count=plan.outside)
    if plan.briefing.sources:
        yield phrase("compared.rules", lang, sources=", ".join(plan.briefing.sources))


def _revision(revision: Revision | None, lang: str) -> str:
    if revision is None:
        return phrase("compared.empty", lang)
    if revision.id in (INDEX, WORKING_TREE):
        return phrase(f"compared.{revision.id}", lang)
    short = revision.id[:_SHORT_ID]
    return short if revision.id.startswith(revision.name) else f"{revision.name} ({short})"


def _spent(spending: Spending, lang: str) -> Iterator[str]:
    if not spending.calls:
        return
    counts = {name: f"{value:,}" for name, value in asdict(spending).items() if name.endswith("_tokens")}
    yield phrase("review.estimated_tokens" if spending.estimated else "review.tokens", lang, **counts)
    if spending.cost is None:
        yield phrase("review.no_cost", lang)
    else:
        yield phrase("review.cost", lang, cost=f"{spending.cost:,.4f}")


def _name(review: FileReview) -> str:
    return inert_line(review.change.path)


def _indented(text: str) -> str:
    """Later lines are indented, so that none can pass for a finding."""
    return inert(text).replace("\n", "\n    ")
