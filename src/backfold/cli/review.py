"""`backfold review`"""

from __future__ import annotations

from typing import Any

import click

from backfold.cli import agenting


@click.command()
@click.argument("arguments", nargs=-1, metavar="[REVISION-RANGE] [PATH]...")
@agenting.options
@click.option("--format", type=click.Choice(["text", "json", "sarif"]), default="text", help="Default: text.")
@click.option("--jobs", metavar="N", type=click.IntRange(1), default=5, help="Files at once. Default: 5.")
@click.option(
    "--max-rounds", metavar="N", type=click.IntRange(1), default=100, help="For each file. Default: 100."
)
def review(arguments: tuple[str, ...], format: str, jobs: int, max_rounds: int, **options: Any) -> None:
    """Review changed files with a model. Default: the uncommitted changes.

    The exit code is 3 if some changed text was not reviewed. Findings do not change it.

    \b
        backfold review main...HEAD src --model openai:gpt-5-mini
    """
    from backfold.agents.review import command
    from backfold.agents.setup import Options

    with agenting.explaining(options["lang"]):
        report, code = command.review(Options(**options), arguments, format, jobs, max_rounds)
    click.echo(report)
    raise SystemExit(code)
