"""`backfold replay`: finds the files, has each replayed, and prints the report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import click

from backfold import Policy
from backfold.cli import shared
from backfold.clients import history
from backfold.phrases import phrase
from backfold.text import one_line

if TYPE_CHECKING:
    from backfold.replay.comparison import FileResult
    from backfold.replay.simulation import ReplaySetup

_SECONDS = shared.Number(0, 86_400)
_FEW = 3  # skipped logs that are named


@click.command()
@click.argument("files", metavar="[FILE]...", nargs=-1)
@click.option(
    "--last",
    type=click.IntRange(1),
    metavar="N",
    default=100,
    help="With no FILE, how many logs. Default: 100.",
)
@click.option("--full", is_flag=True, help="Also list every file, loss and fold, and what is assumed.")
@shared.window_option
@click.option(
    "--turn-seconds",
    type=_SECONDS,
    metavar="S",
    help="The time of one agent turn. Default: as logged, or 10.",
)
@click.option(
    "--summary-seconds", type=_SECONDS, metavar="S", default=40, help="The time of one summary. Default: 40."
)
@click.option(
    "--summarizer",
    type=click.Choice(["digest", "blank"]),
    default="digest",
    help="What stands in for a summary. blank shows what code alone keeps. Default: digest.",
)
@click.option("--never-wait", is_flag=True, help="Fold at once rather than wait, and add the summary later.")
@click.option(
    "--keep-recent",
    type=click.IntRange(0),
    metavar="N",
    default=6_000,
    help="Tokens of the newest rounds that economy keeps. Default: 6000.",
)
@click.option("--html", metavar="FILE", help="Also write a page with charts, every loss and each fold.")
@shared.format_option
@shared.json_option
@shared.lang_option
def replay(
    files: tuple[str, ...],
    last: int,
    full: bool,
    window: int | None,
    turn_seconds: float | None,
    summary_seconds: float,
    summarizer: str,
    never_wait: bool,
    keep_recent: int,
    html: str | None,
    format: str | None,
    as_json: bool,
    lang: str,
) -> None:
    """Show what backfold would have saved and lost in your logs. Nothing is sent anywhere.

    With no FILE, it reads your newest logs of {others} and {last}. A FILE is a coding agent's log, a
    request body or a list of messages.

    \b
        backfold replay
        backfold replay session.jsonl --window 64000 --html replay.html
    """
    from rich.console import Console
    from rich.progress import track

    from backfold.replay import export, workers
    from backfold.replay.report import Report
    from backfold.replay.simulation import OURS, STRATEGIES, UNCOMPRESSED, ReplaySetup

    chosen = files or recent_logs(last, lang)
    shared.refuse_overwriting(html, *chosen)
    policy = Policy(never_wait=never_wait, keep_recent=keep_recent)
    setup = ReplaySetup(summary_seconds=summary_seconds, blank=summarizer == "blank", policy=policy)
    if turn_seconds is not None:
        setup = replace(setup, turn_seconds=turn_seconds, as_logged=False)
    strategies = STRATEGIES if files else (*OURS, UNCOMPRESSED)
    each = workers.each(partial(_replayed, format, window, strategies, setup), chosen)
    console, label = Console(stderr=True), phrase("replay.working", lang)
    hidden = not console.is_terminal
    outcomes = list(track(each, label, len(chosen), console=console, transient=True, disable=hidden))
    results = [outcome for outcome in outcomes if not isinstance(outcome, str)]
    problems = [outcome for outcome in outcomes if isinstance(outcome, str)]
    if results:
        report = Report(results, setup, lang, window)
        if html is not None:
            shared.write(html, export.as_html(report))
        if as_json:
            shared.write_json(export.as_json(report, problems))
        elif html != "-":
            export.draw(report, brief=not full)
    if files:
        for problem in problems:
            click.ClickException(problem).show()
    elif problems:
        abridged = len(problems) > _FEW and results and not full
        named = [*problems[:_FEW], "…"] if abridged else problems
        heading = phrase("replay.skipped", lang, count=len(problems))
        click.echo("\n  ".join([f"\n{heading}", *named]), err=True)
    if (problems and files) or not results:
        raise SystemExit(1)
    if files and any(result.incomplete for result in results):
        raise SystemExit(shared.INCOMPLETE)


def _replayed(
    format: str | None, window: int | None, strategies: Sequence[str], setup: ReplaySetup, file: str
) -> FileResult | str:
    """The file's result, or why it has none."""
    from backfold.replay.comparison import compare

    try:
        with shared.blaming(file):
            return compare(shared.shown(file), shared.loaded(file, format), window, strategies, setup)
    except click.ClickException as problem:
        return problem.message
    except Exception as error:  # A fault of ours must not cost the user the other logs.
        return f"{shared.shown(file)}: could not be replayed ({one_line(repr(error))})"


def recent_logs(most: int, lang: str) -> list[str]:
    if not (files := history.recent(most)):
        places = ", ".join(shared.shown(str(folder)) for folder, _ in history.places())
        names = _clients(phrase("replay.comma", lang))
        raise click.ClickException(phrase("replay.no_logs", lang, places=places, **names))
    return files


def _clients(comma: str) -> dict[str, str]:
    """The names of those whose logs are looked for, as the fields of a sentence."""
    *others, last = (client.name for client in history.keepers())
    return {"others": comma.join(others), "last": last}


replay.help = str(replay.help).format(**_clients(", "))
