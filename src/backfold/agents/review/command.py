"""One run of `backfold review`, from its plan to the report and the exit code."""

from __future__ import annotations

import asyncio
import signal

from backfold.agents.model import AgentOptions, cancel_on_signals, connect
from backfold.agents.review import report
from backfold.agents.review.plan import ReviewPlan
from backfold.agents.review.reviewer import SEVERITIES, FileReview, Spending

_INCOMPLETE, _FOUND, _SIGNALLED = 3, 4, 128
_OUTPUT_SHARE = 0.1  # This is half the gap between the thresholds, which leaves a summary time to be written.


def review(
    options: AgentOptions, plan: ReviewPlan, format: str, jobs: int, max_rounds: int, fail_on: str | None
) -> tuple[str, int]:
    """The report, and the exit code."""
    spending = Spending()
    progress = report.ReviewProgress(len(plan.changes), options.lang)
    reviews: list[FileReview] = []
    signals: list[int] = []

    async def run() -> None:
        cancel_on_signals(signals.append)
        async with connect(options, _OUTPUT_SHARE, plan.files) as setup:
            reviews.extend(FileReview(change, plan, setup, spending, progress) for change in plan.changes)
            with progress.shown():
                await _run_all(reviews, jobs, max_rounds)

    result = report.ReviewResult(plan, reviews, spending, options.lang)
    try:
        asyncio.run(run())
        code = _exit_code(result, fail_on)
    except (KeyboardInterrupt, asyncio.CancelledError):  # What was found so far is still reported.
        code = _SIGNALLED + (signals[0] if signals else signal.SIGINT)
        if not reviews:
            raise SystemExit(code) from None
        for one in reviews:
            one.interrupt()
    return {"text": report.as_text, "json": report.as_json, "sarif": report.as_sarif}[format](result), code


async def _run_all(reviews: list[FileReview], jobs: int, max_rounds: int) -> None:
    waiting = iter(reviews)

    async def work() -> None:
        for review in waiting:
            await review.run(max_rounds)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in reviews[:jobs]:
                group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _exit_code(result: report.ReviewResult, fail_on: str | None) -> int:
    failing = SEVERITIES[: SEVERITIES.index(fail_on) + 1] if fail_on else ()
    if any(finding.severity in failing for finding in result.findings):
        return _FOUND
    return 0 if result.complete else _INCOMPLETE
