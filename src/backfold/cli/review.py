"""`backfold review`"""

from __future__ import annotations

from typing import Any

import click

from backfold.cli import agenting


@click.command()
@click.argument("arguments", nargs=-1, metavar="[REVISION [REVISION] | RANGE] [PATH]...")
@click.option(
    "--commit", metavar="REVISION", help="Review this one commit; a merge against its first parent."
)
@click.option("--staged", is_flag=True, help="Review what is staged.")
@click.option("--exclude", metavar="GLOB", multiple=True, help="Keep these files from the model too.")
@click.option("--include", metavar="GLOB", multiple=True, help="Review these although they would be skipped.")
@click.option("--instructions", metavar="FILE|TEXT", multiple=True, help="Rules, besides those in AGENTS.md.")
@click.option(
    "--fail-on",
    type=click.Choice(["error", "warning", "note"], case_sensitive=False),
    help="Exit with 4 if a finding is this severe, or more.",
)
@agenting.flags
@click.option("--format", type=click.Choice(["text", "json", "sarif"]), default="text", help="Default: text.")
@click.option("--jobs", metavar="N", type=click.IntRange(1), default=5, help="Files at once. Default: 5.")
@click.option(
    "--max-rounds", metavar="N", type=click.IntRange(1), default=100, help="For each file. Default: 100."
)
def review(format: str, jobs: int, max_rounds: int, fail_on: str | None, **options: Any) -> None:
    """Review changed files with a model. Default: the uncommitted changes.

    One REVISION means everything since it. Secrets are kept from the model, and a new one is a finding.
    Existing lock, minified and generated files are skipped. The exit code is 3 if the review is incomplete.

    \b
        backfold review main...HEAD src --model openai:gpt-5-mini
        backfold review --commit HEAD --fail-on error
    """
    from dataclasses import fields

    from backfold.agents.review import command
    from backfold.agents.review.plan import Scope
    from backfold.agents.setup import Options

    scope = Scope(**{field.name: options.pop(field.name) for field in fields(Scope)})
    if scope.staged and scope.commit is not None:
        raise click.UsageError("give --commit or --staged, but not both")
    with agenting.explaining(options["lang"]):
        settled = Options(**agenting.settled(options))
        report, code = command.review(settled, scope, format, jobs, max_rounds, fail_on)
    click.echo(report)
    raise SystemExit(code)
