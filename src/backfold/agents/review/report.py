"""The result of a review, as text, JSON or SARIF."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from urllib.parse import quote

from backfold import __version__
from backfold.agents.display import inert, inert_line
from backfold.agents.review.reviewer import FileReview, Finding
from backfold.formats.plain import Json
from backfold.phrases import phrase


def as_text(reviews: Sequence[FileReview], lang: str) -> str:
    if not reviews:
        return phrase("review.nothing", lang)
    findings = _findings(reviews)
    found = [
        f"{inert_line(one.file)}:{one.line}: {phrase(f'severity.{one.severity}', lang)}: {_hung(one.message)}"
        for one in findings
    ]
    # A model that never calls the tool may still name a problem here.
    concluded = [f"{_name(review)}: {_hung(text)}" for review in reviews for text in review.conclusions]
    missed = [
        f"{_name(review)}: {phrase(f'status.{review.status}', lang)}: {_hung(reason)}"
        for review in reviews
        for reason in review.reasons
    ]
    sections = (("review.conclusions", concluded), ("review.findings", found), ("review.missed", missed))
    blocks = ["\n".join([phrase(title, lang), *lines]) for title, lines in sections if lines]
    done = sum(review.status == "reviewed" for review in reviews)
    total = phrase("review.total", lang, done=done, total=len(reviews), findings=len(findings))
    return "\n\n".join([*blocks, total])


def as_json(reviews: Sequence[FileReview]) -> str:
    files = [
        {
            "file": review.change.path,
            "change": review.change.kind,
            "old_file": review.change.old_path,
            "status": review.status,
            "reasons": review.reasons,
            "conclusions": review.conclusions,
            "rounds": review.rounds,
            "folds": review.folds,
            "waits": review.waits,
        }
        for review in reviews
    ]
    findings = [asdict(finding) for finding in _findings(reviews)]
    return json.dumps({"complete": complete(reviews), "findings": findings, "files": files}, indent=2)


def as_sarif(reviews: Sequence[FileReview], prefix: str) -> str:
    """`prefix` makes paths relative to the repository, where code scanning services look for them."""

    def note(level: str, text: str, file: str, line: int = 0) -> Json:
        place: Json = {"artifactLocation": {"uri": quote(os.fsencode(prefix + file))}}
        place |= {"region": {"startLine": line}} if line else {}
        return {"level": level, "message": {"text": text}, "locations": [{"physicalLocation": place}]}

    results = [
        {"ruleId": "review"} | note(one.severity, one.message, one.file, one.line)
        for one in _findings(reviews)
    ]
    missed = [
        note("error" if review.missed else "note", reason, review.change.path)
        for review in reviews
        for reason in review.reasons
    ]
    run = {
        "tool": {"driver": {"name": "backfold", "version": __version__, "rules": [{"id": "review"}]}},
        "invocations": [{"executionSuccessful": complete(reviews), "toolExecutionNotifications": missed}],
        "results": results,
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2)


def complete(reviews: Sequence[FileReview]) -> bool:
    return not any(review.missed for review in reviews)


def _findings(reviews: Sequence[FileReview]) -> list[Finding]:
    return sorted({finding for review in reviews for finding in review.findings})


def _name(review: FileReview) -> str:
    return inert_line(review.change.path)


def _hung(text: str) -> str:
    """Later lines are indented, so that none can pass for a finding."""
    return inert(text).replace("\n", "\n    ")
