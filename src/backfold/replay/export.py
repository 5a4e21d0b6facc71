"""A report as JSON, and as a page."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from itertools import accumulate, pairwise
from typing import Any

from backfold.replay.comparison import ALONE, OURS, Replaced, Result
from backfold.replay.report import Report
from backfold.watch import Pages
from backfold.watch.chart import Chart, Point, thinned

_PAUSE = 300  # seconds; a chart shows no more of one, or a night would leave no room for the work


def as_json(report: Report, skipped: Sequence[str]) -> dict[str, Any]:
    setup, verdict = report.setup, report.verdict
    return {
        "answer": report.answer(),
        "saved": {name: verdict.base.cost - report.scores[name].cost for name in OURS},
        "recommended": verdict.strategy and {"strategy": verdict.strategy, "flags": verdict.flags},
        "turn_seconds": setup.turn_seconds,
        "summary_seconds": setup.summary_seconds,
        "summarizer": "blank" if setup.blank else "digest",
        "never_wait": setup.policy.never_wait,
        "keep_recent": setup.policy.keep_recent,
        "estimated": True,
        "baseline": _baseline(report),
        "total": {name: asdict(score) for name, score in report.scores.items() if name != ALONE},
        "files": [_file(report.of(result), result) for result in report.results],
        "skipped": list(skipped),
    }


def _baseline(report: Report) -> dict[str, float]:
    names = ("requests", "oversized", "cost", "waiting_seconds", "folds", "tokens_sent")
    return {name: getattr(report.verdict.base, name) for name in names}


def _file(report: Report, result: Result) -> dict[str, Any]:
    return {
        "file": result.name,
        "format": result.format,
        "model": result.model or None,
        "client": result.client,
        "folder": result.folder,
        "time": result.time and result.time.isoformat(),
        "title": result.title,
        "budget": result.thresholds.budget,
        "compacts_at": result.compacts_at or None,
        "listed_prices": result.listed_prices,
        "logged_cost": result.logged_cost,
        "baseline": _baseline(report),
        "strategies": {name: asdict(run.score) for name, run in result.runs.items()},
        "losses": {
            name: [asdict(loss) | {"at": result.times[loss.request - 1]} for loss in result.runs[name].losses]
            for name in OURS
        },
        "folds": {name: list(map(_fold, result.folds(name))) for name in OURS},
    }


def _fold(fold: Replaced) -> dict[str, Any]:
    return {
        "request": fold.request,
        "first_message": fold.turn.replaced.start + 1,
        "last_message": fold.turn.replaced.stop,
        "tokens_replaced": fold.tokens,
        "tokens_after": fold.turn.tokens,
        "user_messages": fold.said,
        "calls": dict(fold.tools),
    }


def as_html(report: Report) -> bytes:
    def chart(number: int, strategy: str) -> Chart:
        return _chart(report.results[number], strategy, anchor(number, strategy), report.lang)

    return Pages().render(
        "replay.html",
        lang=report.lang,
        report=report,
        say=report.say,
        ours=OURS,
        chart_of=chart,
        anchor=anchor,
    )


def anchor(number: int, strategy: str) -> str:
    return f"{'fold' if strategy == 'backfold' else strategy}-{number}"


def _chart(result: Result, strategy: str, start: str, lang: str) -> Chart:
    turns = result.runs[strategy].turns
    steps = (min(b.seconds - a.seconds - b.waited, _PAUSE) + b.waited for a, b in pairwise(turns))
    times = accumulate(steps, initial=turns[0].seconds)
    points = [
        Point(at, turn.tokens, base.tokens, turn.waited, turn.events, turn.memory and f"#{start}-{request}")
        for request, (at, turn, base) in enumerate(zip(times, turns, result.baseline.turns, strict=True), 1)
    ]
    budget, soft, hard = result.thresholds
    return Chart(
        thinned(points), result.compacts_at if hard < result.compacts_at else budget, soft, hard, lang
    )
