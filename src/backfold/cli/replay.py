"""`backfold replay`. The work is in `replay_work.py`, which is too slow to import for every command."""

from __future__ import annotations

from dataclasses import replace

import click

from backfold.cli import shared
from backfold.phrases import phrase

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
@click.option("--full", is_flag=True, help="With no FILE, list every log, loss and fold too.")
@shared.window_option
@click.option("--turn-seconds", type=_SECONDS, metavar="S", help="One agent turn. Default: as logged, or 10.")
@click.option("--summary-seconds", type=_SECONDS, metavar="S", default=40, help="One summary. Default: 40.")
@click.option(
    "--summarizer",
    type=click.Choice(["digest", "blank"]),
    default="digest",
    help="blank names nothing, to show what survives by code alone. Default: digest.",
)
@click.option("--never-wait", is_flag=True, help="Start summaries early, and clear rather than wait for one.")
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
    """Show what backfold would have saved and lost in recorded conversations. Nothing is sent anywhere.

    With no FILE, it reads the newest logs of your coding agents. A FILE is a coding agent's log, a
    request body or a list of messages.

    \b
        backfold replay
        backfold replay session.jsonl --window 64000 --html replay.html
    """
    from backfold.cli.replay_work import Replayer
    from backfold.core.policy import Policy
    from backfold.replay import export
    from backfold.replay.report import Report
    from backfold.replay.simulation import OURS, STRATEGIES, UNCOMPRESSED, ReplaySetup

    chosen = files or _found(last, lang)
    shared.refuse_overwriting(html, *chosen)
    policy = Policy(never_wait=never_wait, keep_recent=keep_recent)
    setup = ReplaySetup(summary_seconds=summary_seconds, blank=summarizer == "blank", policy=policy)
    if turn_seconds is not None:
        setup = replace(setup, turn_seconds=turn_seconds, as_logged=False)
    strategies = STRATEGIES if files else (*OURS, UNCOMPRESSED)
    outcomes = Replayer(window, format, strategies, setup).run(chosen, lang)
    results = [outcome for outcome in outcomes if not isinstance(outcome, str)]
    problems = [outcome for outcome in outcomes if isinstance(outcome, str)]
    if results:
        report = Report(results, setup, lang)
        if html is not None:
            shared.write(html, export.as_html(report))
        if as_json:
            shared.write("-", shared.encoded(export.as_json(report, problems)))
        elif html != "-":
            export.draw(report, brief=not (files or full))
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


def _found(most: int, lang: str) -> list[str]:
    from backfold.clients import history

    if not (files := history.recent(most)):
        places = ", ".join(shared.shown(str(folder)) for folder, _ in history.places())
        *others, last = (client.name for client in history.keepers())
        names = phrase("replay.comma", lang).join(others)
        raise click.ClickException(phrase("replay.no_logs", lang, others=names, last=last, places=places))
    return files
