"""`backfold replay` in a terminal."""

from __future__ import annotations

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from backfold.replay.comparison import OURS
from backfold.replay.losses import KINDS
from backfold.replay.report import Report
from backfold.text import one_line

_FEW = 10  # files, and losses of a strategy, in a brief report


def draw(report: Report, *, brief: bool) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    # Lines are broken at spaces, which Chinese lacks and a file does not need.
    console.soft_wrap = report.lang == "zh" or not console.is_terminal
    console.print(report.answer(), style="bold")
    console.print(f"\n{report.lost(report.verdict.strategy or 'backfold')}\n")
    _figures(console, report)
    _files(console, report, _FEW if brief else None)
    for strategy in OURS:
        console.print(f"\n{report.say(f'heading_{strategy}')}", style="bold")
        console.print(report.lost(strategy))
        _losses(console, report, strategy, _FEW if brief else None)
        if not brief:
            _folds(console, report, strategy)
    console.print(f"\n{report.say('heading_meanings')}", style="bold")
    meanings = Table.grid(padding=(0, 2))
    for name, meaning in [*report.columns(), *((row.label, row.meaning) for row in report.rows())]:
        meanings.add_row(name, Text(meaning, "dim", overflow="fold"))
    console.print(meanings, soft_wrap=False)
    console.print(f"\n{report.say('heading_notes')}", style="bold")
    console.print(report.joined(report.notes()), style="dim")
    if console.is_terminal:  # the start has scrolled away
        console.print(f"\n{report.answer()}", style="bold")


def _table(first: str, names: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0))
    table.add_column(first, overflow="fold")
    for name in names:
        table.add_column(name.replace("-", "-\n").replace(" ", "\n"), justify="right", overflow="fold")
    return table


def _figures(console: Console, report: Report) -> None:
    table = _table("", [name for name, _ in report.columns()])
    table.columns[0].no_wrap, table.columns[1].style = True, "bold"
    for row in report.rows():
        table.add_row(row.label, *row.cells)
    console.print(table, soft_wrap=False)


def _files(console: Console, report: Report, most: int | None) -> None:
    if len(report.results) == 1:
        console.print(f"\n{report.results[0].name}\n{report.about(report.results[0])}", style="dim")
        return
    console.print(f"\n{report.say('heading_files')}", style="bold")
    console.print(report.say("files_are"), style="dim")
    first, *names = report.file_columns()
    table, numbered = _table(first, names), list(enumerate(report.results, 1))
    if most:
        numbered.sort(key=lambda pair: -pair[1].baseline.score.cost)
    for number, result in numbered[:most]:
        name = result.title if most and result.title else result.name.replace("\\", "/").rpartition("/")[2]
        label = Text(f"{number}. {name}")
        label.truncate(max(console.width - 52, 20), overflow="ellipsis")
        table.add_row(label, *report.file_cells(result))
    console.print(table, soft_wrap=False)
    if most and len(numbered) > most:
        console.print(report.say("more_files", count=len(numbered) - most), style="dim")


def _losses(console: Console, report: Report, strategy: str, most: int | None) -> None:
    losses = [
        (number, result, loss)
        for number, result in enumerate(report.results, 1)
        for loss in result.runs[strategy].losses
    ]
    losses.sort(key=lambda one: (one[2].recalled, KINDS.index(one[2].kind)))
    for number, result, loss in losses[:most]:
        when = _in_file(report, number) + report.when(result, loss.request, loss.last_request)
        recalled = report.recalled(loss), "green" if loss.recalled else "bold red"
        console.print(Text.assemble(f"  {report.what(loss)} · {when} · ", recalled))
        _quote(console, loss.text)
    if most and len(losses) > most:
        console.print(report.say("more_losses", count=len(losses) - most), style="dim")


def _folds(console: Console, report: Report, strategy: str) -> None:
    for file, result in enumerate(report.results, 1):
        for number, fold in enumerate(result.folds(strategy), 1):
            console.print(f"  {_in_file(report, file)}{report.fold(result, number, fold)}")
            for text in filter(None, [*fold.said[:1], report.tools(fold)]):
                _quote(console, text)


def _in_file(report: Report, number: int) -> str:
    return f"{report.say('file', number=number)} · " if len(report.results) > 1 else ""


def _quote(console: Console, text: str) -> None:
    console.print(f"    {one_line(text)}", style="dim", no_wrap=True, overflow="ellipsis", soft_wrap=False)
