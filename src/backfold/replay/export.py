"""A report in its three forms: `as_json` for scripts, `as_html` for a browser, and `draw` in a terminal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from itertools import accumulate, pairwise
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from backfold.replay.comparison import FileResult, Replaced
from backfold.replay.report import Report
from backfold.replay.score import KINDS
from backfold.replay.simulation import OURS
from backfold.text import one_line
from backfold.watch.drawing import Chart, Point, Templates, thinned

_LONGEST_PAUSE = 300  # seconds on a chart; a whole night would leave no room for the work
_OF_BILL = ("requests", "oversized", "cost", "waiting_seconds", "folds", "tokens_sent")
_OF_VIEWS = ("user_messages", "older_names", "open_tasks", "answers", "edits", "rereads")  # starts of names


def as_json(report: Report, skipped: Sequence[str]) -> dict[str, Any]:
    setup, recommended = report.setup, report.recommended
    advised = {"strategy": recommended, "flags": report.flags(), "command": report.command()}
    return {
        "answer": report.answer(),
        "saved": {name: report.base.cost - report.scores[name].cost for name in OURS},
        "recommended": advised if recommended else None,
        "turn_seconds": setup.turn_seconds,
        "summary_seconds": setup.summary_seconds,
        "summarizer": "blank" if setup.blank else "digest",
        "never_wait": setup.policy.never_wait,
        "keep_recent": setup.policy.keep_recent,
        "estimated": True,
        "baseline": _baseline_json(report),
        "total": {name: asdict(score) for name, score in report.scores.items()},
        "files": [_file_json(result, report.of(result)) for result in report.results],
        "skipped": list(skipped),
    }


def _baseline_json(report: Report) -> dict[str, Any]:
    figures = asdict(report.base)
    kept = {name: value for name, value in figures.items() if name.startswith(_OF_VIEWS)}
    return {name: figures[name] for name in _OF_BILL} | {
        "name": report.baseline,
        "kept": kept if report.unscored < len(report.results) else None,
        "unscored_files": report.unscored,
    }


def _file_json(result: FileResult, own: Report) -> dict[str, Any]:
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
        "baseline": _baseline_json(own),
        "strategies": {name: asdict(run.score) for name, run in result.runs.items()},
        "losses": {
            name: [asdict(loss) | {"at": result.times[loss.request - 1]} for loss in result.runs[name].losses]
            for name in OURS
        },
        "folds": {name: list(map(_fold_json, folds)) for name, folds in result.folds.items()},
    }


def _fold_json(fold: Replaced) -> dict[str, Any]:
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
    return Templates().render(
        "replay.html", lang=report.lang, report=report, say=report.say, ours=OURS, chart_of=_chart
    )


def _chart(result: FileResult, strategy: str, lang: str) -> Chart:
    turns = result.runs[strategy].turns
    steps = (min(b.seconds - a.seconds - b.waited, _LONGEST_PAUSE) + b.waited for a, b in pairwise(turns))
    times = accumulate(steps, initial=turns[0].seconds)
    points = [
        Point(at, turn.tokens, base.tokens, turn.waited, turn.events, str(request) if turn.memory else "")
        for request, (at, turn, base) in enumerate(zip(times, turns, result.baseline.turns, strict=True), 1)
    ]
    budget, soft, hard = result.thresholds
    if hard < result.compacts_at < budget:  # The client's own limit is the one that its user knows.
        budget = result.compacts_at
    return Chart(thinned(points), budget, soft, hard, lang)


def draw(report: Report, *, brief: bool) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    # Rich breaks lines at spaces. Chinese has none, and a file needs no breaks.
    console.soft_wrap = report.lang == "zh" or not console.is_terminal
    console.print(report.answer(), style="bold")
    console.print(f"\n{report.lost(report.cited)}\n")
    _figures(console, report, brief)
    if brief:
        console.print(f"\n{report.joined([*report.gaps(), report.say('note_brief')])}", style="dim")
        return
    _files(console, report)
    for strategy in OURS:
        console.print(f"\n{report.say(f'heading_{strategy}')}", style="bold")
        console.print(report.lost(strategy))
        _losses(console, report, strategy)
        _folds(console, report, strategy)
    console.print(f"\n{report.say('heading_meanings')}", style="bold")
    meanings = Table.grid(padding=(0, 2))
    for name, meaning in [*report.columns(), *((row.label, row.meaning) for row in report.rows())]:
        meanings.add_row(name, Text(meaning, "dim", overflow="fold"))
    console.print(meanings, soft_wrap=False)
    console.print(f"\n{report.say('heading_notes')}", style="bold")
    console.print(report.joined(report.notes()), style="dim")
    if console.is_terminal:  # The answer at the top has scrolled away.
        console.print(f"\n{report.answer()}", style="bold")


def _table(first: str, names: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0))
    table.add_column(first, overflow="fold")
    for name in names:
        table.add_column(name.replace("-", "-\n").replace(" ", "\n"), justify="right", overflow="fold")
    return table


def _figures(console: Console, report: Report, brief: bool) -> None:
    table = _table("", [name for name, _ in report.columns(brief=brief)])
    table.columns[0].no_wrap, table.columns[1 + OURS.index(report.cited)].style = True, "bold"
    for row in report.rows(brief=brief):
        table.add_row(row.label, *row.cells)
    console.print(table, soft_wrap=False)


def _files(console: Console, report: Report) -> None:
    if len(report.results) == 1:
        console.print(f"\n{report.results[0].name}\n{report.about(report.results[0])}", style="dim")
        return
    console.print(f"\n{report.say('heading_files')}", style="bold")
    console.print(report.say("files_are"), style="dim")
    first, *names = report.file_columns()
    table = _table(first, names)
    for number, result in enumerate(report.results, 1):
        name = result.name.replace("\\", "/").rpartition("/")[2]
        label = Text(f"{number}. {name}")
        label.truncate(max(console.width - 52, 20), overflow="ellipsis")
        table.add_row(label, *report.file_cells(result))
    console.print(table, soft_wrap=False)


def _losses(console: Console, report: Report, strategy: str) -> None:
    losses = [
        (number, result, loss)
        for number, result in enumerate(report.results, 1)
        for loss in result.runs[strategy].losses
    ]
    losses.sort(key=lambda one: (one[2].recalled, KINDS.index(one[2].kind)))
    for number, result, loss in losses:
        when = _in_file(report, number) + report.when(result, loss.request, loss.last_request)
        recalled = report.recalled(loss), "green" if loss.recalled else "bold red"
        console.print(Text.assemble(f"  {report.what(loss)} · {when} · ", recalled))
        _quote(console, loss.text)


def _folds(console: Console, report: Report, strategy: str) -> None:
    for file, result in enumerate(report.results, 1):
        for number, fold in enumerate(result.folds[strategy], 1):
            console.print(f"  {_in_file(report, file)}{report.fold(result, number, fold)}")
            for text in filter(None, [*fold.said[:1], report.tools(fold)]):
                _quote(console, text)


def _in_file(report: Report, number: int) -> str:
    return f"{report.say('file', number=number)} · " if len(report.results) > 1 else ""


def _quote(console: Console, text: str) -> None:
    console.print(f"    {one_line(text)}", style="dim", no_wrap=True, overflow="ellipsis", soft_wrap=False)
