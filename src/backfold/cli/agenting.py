"""What `review` and `chat` have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from backfold import BackfoldError, Policy
from backfold.cli import shared
from backfold.phrases import phrase

if TYPE_CHECKING:
    from backfold.agents.choice import Choice

Command = Callable[..., Any]


def choice_flags(command: Command) -> Command:
    for option in (
        click.option("--summarizer-url", metavar="URL", help="Default: the same base URL."),
        click.option("--summarizer", metavar="FORMAT:MODEL", help="Or digest. Default: the same model."),
        shared.window_option,
        click.option("--base-url", metavar="URL", help="The model's server. Default: its provider's."),
    ):
        command = option(command)
    return command


def flags(command: Command) -> Command:
    """The command passes what they give to `settled`."""
    for option in (
        shared.lang_option,
        click.option(
            "--summary-timeout",
            metavar="SECONDS",
            type=shared.Number(0, 86_400, min_open=True),
            default=Policy.timeout,
            help=f"For each summary. Default: {Policy.timeout}.",
        ),
        click.option(
            "--save-default",
            is_flag=True,
            help="Use this model and its options whenever --model is left out.",
        ),
        choice_flags,
        click.option(
            "--model", metavar="FORMAT:MODEL", help="Such as openai:gpt-5-mini. Default: the saved one."
        ),
    ):
        command = option(command)
    return command


def settled(given: dict[str, Any], complete: Callable[[Choice], Choice] | None = None) -> dict[str, Any]:
    """The flags, with what they leave out taken from `complete`, or else from the saved default."""
    from msgspec.structs import asdict

    from backfold.agents import choice
    from backfold.agents.display import inert_line
    from backfold.agents.setup import check

    chosen, lang = choice.Choice(*(given[name] for name in choice.Choice.__struct_fields__)), given["lang"]
    if complete:
        chosen = complete(chosen)
    elif chosen.model is None:  # a command that names its model means the same on every machine
        chosen = chosen.over(choice.default())
    if chosen.model is None:
        raise click.UsageError(phrase("default.none", lang))
    if given["save_default"]:
        check(chosen)
        choice.save_default(chosen)
        told = phrase("default.saved", lang, model=chosen.model, path=choice.default_file())
        click.echo(inert_line(told), err=True)
    return {name: value for name, value in given.items() if name != "save_default"} | asdict(chosen)


@contextmanager
def explaining(lang: str) -> Iterator[None]:
    """Turns a problem into one line, in the user's language."""
    from backfold.agents.display import inert_line
    from backfold.agents.errors import explain

    try:
        yield
    except BackfoldError as error:
        click.echo(phrase("command.error", lang, cause=inert_line(explain(error, lang))), err=True)
        raise SystemExit(1) from None
