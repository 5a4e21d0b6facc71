"""The result of a review, as text, JSON or SARIF."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from urllib.parse import quote

from backfold import __version__
from backfold.agents.display import inert, inert_line
from backfold.agents.review.comparison import INDEX, WORKING_TREE, Revision
from backfold.agents.review.findings import Finding
from backfold.agents.review.plan import Plan
from backfold.agents.review.reviewer import FileReview
from backfold.agents.review.skipping import KINDS
from backfold.agents.review.spending import Spending
from backfold.phrases import phrase
from backfold.providers.plain import Json

_SHORT_ID = 10


@dataclass(frozen=True)
class Result:
    plan: Plan
    reviews: Sequence[FileReview]
    spending: Spending
    lang: str

    @property
    def complete(self) -> bool:
        return not any(review.missed for review in self.reviews)

    @property
    def findings(self) -> list[Finding]:
        return sorted({finding for review in self.reviews for finding in review.findings.found})


def as_text(result: Result) -> str:
    reviews, lang = result.reviews, result.lang
    compared = "\n".join(map(inert_line, _compared(result)))
    if not reviews:
        return f"{compared}\n\n{phrase('review.nothing', lang)}"
    found = [
        f"{inert_line(one.file)}:{one.line}: {phrase(f'severity.{one.severity}', lang)}: {_hung(one.message)}"
        for one in result.findings
    ]
    # A model that never calls the tool may still name a problem here.
    concluded = [f"{_name(review)}: {_hung(text)}" for review in reviews for text in review.conclusions]
    warned = [f"{_name(review)}: {_hung(text)}" for review in reviews for text in review.warnings]
    missed = [
        f"{_name(review)}: {phrase(f'status.{review.status}', lang)}: {_hung(reason)}"
        for review in reviews
        for reason in review.reasons
    ]
    if any(review.change.obstacle in KINDS[1:] for review in reviews):
        missed.append(phrase("review.how_to_include", lang))
    sections = {"conclusions": concluded, "findings": found, "warnings": warned, "missed": missed}
    blocks = [
        "\n".join([phrase(f"review.{name}", lang), *lines]) for name, lines in sections.items() if lines
    ]
    done = sum(review.status == "reviewed" for review in reviews)
    total = phrase("review.total", lang, done=done, total=len(reviews), findings=len(result.findings))
    return "\n\n".join([compared, *blocks, "\n".join([total, *_spent(result.spending, lang)])])


def as_json(result: Result) -> str:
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
    findings = list(map(asdict, result.findings))
    return json.dumps(
        {"complete": result.complete, **_facts(result), "findings": findings, "files": files}, indent=2
    )


def as_sarif(result: Result) -> str:
    def note(level: str, text: str, file: str, line: int = 0) -> Json:
        # Code scanning services look for paths relative to the repository.
        place: Json = {"artifactLocation": {"uri": quote(os.fsencode(result.plan.prefix + file))}}
        place |= {"region": {"startLine": line}} if line else {}
        return {"level": level, "message": {"text": text}, "locations": [{"physicalLocation": place}]}

    results = [
        {"ruleId": "review"} | note(one.severity, one.message, one.file, one.line) for one in result.findings
    ]
    notes = [
        note(level, text, review.change.path)
        for review in result.reviews
        for level, texts in (
            ("error" if review.missed else "note", review.reasons),
            ("warning", review.warnings),
        )
        for text in texts
    ]
    run = {
        "tool": {"driver": {"name": "backfold", "version": __version__, "rules": [{"id": "review"}]}},
        "invocations": [{"executionSuccessful": result.complete, "toolExecutionNotifications": notes}],
        "results": results,
        "properties": _facts(result),
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2)


def _facts(result: Result) -> Json:
    plan, comparison, cost = result.plan, result.plan.comparison, result.spending.cost
    compared = {
        "base": comparison.base and comparison.base.id,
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
        "usage": asdict(result.spending) | {"cost": cost and round(cost, 6)},
    }


def _compared(result: Result) -> Iterator[str]:
    plan, comparison, lang = result.plan, result.plan.comparison, result.lang
    base, head = _revision(comparison.base, lang), _revision(comparison.head, lang)
    head = phrase("compared.untracked", lang) if comparison.untracked else head
    yield phrase(
        "compared.with_commits" if plan.commits else "compared.sides",
        lang,
        base=base,
        head=head,
        count=plan.commits,
    )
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
    if revision is None or revision.id in (INDEX, WORKING_TREE):
        return phrase(f"compared.{revision.id if revision else 'empty'}", lang)
    short = revision.id[:_SHORT_ID]
    return short if revision.id.startswith(revision.name) else f"{revision.name} ({short})"


def _spent(spending: Spending, lang: str) -> Iterator[str]:
    if spending.calls:
        counts = {name: f"{value:,}" for name, value in asdict(spending).items() if name.endswith("_tokens")}
        yield phrase("review.estimated_tokens" if spending.estimated else "review.tokens", lang, **counts)
        cost = spending.cost
        yield (
            phrase("review.no_cost", lang)
            if cost is None
            else phrase("review.cost", lang, cost=f"{cost:,.4f}")
        )


def _name(review: FileReview) -> str:
    return inert_line(review.change.path)


def _hung(text: str) -> str:
    """Later lines are indented, so that none can pass for a finding."""
    return inert(text).replace("\n", "\n    ")
