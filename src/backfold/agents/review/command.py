"""One run of `backfold review`, from the arguments to the report."""

from __future__ import annotations

import asyncio
import signal

from backfold.agents.review import report
from backfold.agents.review.findings import SEVERITIES
from backfold.agents.review.plan import Plan, Scope
from backfold.agents.review.progress import Progress
from backfold.agents.review.reviewer import FileReview, review_all
from backfold.agents.review.spending import Spending
from backfold.agents.setup import Options, cancel_on_signals, connect
from backfold.phrases import phrase

_INCOMPLETE, _FOUND, _SIGNALLED = 3, 4, 128
_OUTPUT_SHARE = 0.1  # half the gap between the thresholds, which leaves a summary time to be written


def review(
    options: Options, scope: Scope, format: str, jobs: int, max_rounds: int, fail_on: str | None
) -> tuple[str, int]:
    """The report, and the exit code."""
    plan, spending = Plan(scope), Spending()
    progress = Progress(len(plan.changes), options.lang)
    reviews: list[FileReview] = []
    signals: list[int] = []

    async def run() -> None:
        cancel_on_signals(signals.append)
        async with connect(options, _OUTPUT_SHARE, plan.files) as setup:
            reviews.extend(FileReview(change, plan, setup, spending, progress) for change in plan.changes)
            with progress.shown():
                await review_all(reviews, jobs, max_rounds)

    result = report.Result(plan, reviews, spending, options.lang)
    try:
        asyncio.run(run())
        failing = SEVERITIES[: SEVERITIES.index(fail_on) + 1] if fail_on else ()
        found = any(finding.severity in failing for finding in result.findings)
        code = _FOUND if found else 0 if result.complete else _INCOMPLETE
    except (KeyboardInterrupt, asyncio.CancelledError):  # what was found so far is still reported
        code = _SIGNALLED + (signals[0] if signals else signal.SIGINT)
        if not reviews:
            raise SystemExit(code) from None
        for one in reviews:
            one.interrupt(phrase("reason.interrupted", options.lang))
    return {"text": report.as_text, "json": report.as_json, "sarif": report.as_sarif}[format](result), code
