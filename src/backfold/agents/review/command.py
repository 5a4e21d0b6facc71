"""One run of `backfold review`, from the arguments to the report."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from backfold.agents.review import report
from backfold.agents.review.changes import find_changes, repository_prefix
from backfold.agents.review.progress import Progress
from backfold.agents.review.reviewer import FileReview, review_all
from backfold.agents.setup import Options, connect
from backfold.phrases import phrase

_INCOMPLETE, _INTERRUPTED = 3, 130
_OUTPUT_SHARE = 0.1  # half the gap between the thresholds, which leaves a summary time to be written


def review(
    options: Options, arguments: Sequence[str], format: str, jobs: int, max_rounds: int
) -> tuple[str, int]:
    """The report, and the exit code."""
    prefix = repository_prefix()
    changes = find_changes(arguments)
    progress = Progress(len(changes), options.lang)
    reviews: list[FileReview] = []

    async def run() -> None:
        async with connect(options, _OUTPUT_SHARE) as setup:
            reviews.extend(FileReview(change, setup, progress.update) for change in changes)
            with progress.shown():
                await review_all(reviews, jobs, max_rounds)

    try:
        asyncio.run(run())
        code = 0 if report.complete(reviews) else _INCOMPLETE
    except KeyboardInterrupt:  # what was found so far is still reported
        if not reviews:
            raise
        code = _INTERRUPTED
        for one in reviews:
            if one.status in ("queued", "running"):
                one.end("incomplete", phrase("reason.interrupted", options.lang))
    if format == "text":
        return report.as_text(reviews, options.lang), code
    return report.as_json(reviews) if format == "json" else report.as_sarif(reviews, prefix), code
