"""`backfold chat` and `backfold review`, and the options with which both choose their model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from backfold import BackfoldError, Policy
from backfold.cli import shared
from backfold.phrases import phrase

if TYPE_CHECKING:
    from backfold.agents.chat.saved import SavedChat
    from backfold.agents.choice import Choice
    from backfold.agents.model import AgentOptions

# The chat's /model command takes these too.
_choice_options = shared.together(
    click.option(
        "--base-url", metavar="URL", help="Base URL of the model's server. Default: its provider's."
    ),
    shared.window_option,
    click.option(
        "--summarizer",
        metavar="FORMAT:MODEL",
        help="The model that writes summaries, or digest for none. Default: --model.",
    ),
    click.option(
        "--summarizer-url", metavar="URL", help="Base URL of the summarizer's server. Default: --base-url."
    ),
)
_agent_options = shared.together(
    click.option(
        "--model", metavar="FORMAT:MODEL", help="Such as openai:gpt-5-mini. Default: the saved one."
    ),
    _choice_options,
    click.option(
        "--save-default", is_flag=True, help="Use this model and its options whenever --model is left out."
    ),
    click.option(
        "--summary-timeout",
        metavar="SECONDS",
        type=shared.Number(0, 86_400, min_open=True),
        default=Policy.timeout,
        help=f"Time limit for each summary. Default: {Policy.timeout}.",
    ),
    shared.lang_option,
)


@click.command()
@click.option("-c", "--continue", "latest", is_flag=True, help="Go on with this folder's last conversation.")
@click.option(
    "-r",
    "--resume",
    metavar="[ID]",
    is_flag=False,
    flag_value="",
    help="Go on with a saved conversation. With no ID, list them to choose from.",
)
@_agent_options
def chat(latest: bool, resume: str | None, **flags: Any) -> None:
    """Talk with a model that can read the working folder.

    Conversations are saved after each turn. Type /help for the commands.

    \b
        backfold chat --model openai:gpt-5-mini --save-default
        backfold chat --continue
        backfold chat --model openai:local --base-url http://127.0.0.1:8080/v1
    """
    import asyncio

    from backfold.agents.chat import command
    from backfold.agents.chat.saved import SavedChats
    from backfold.agents.chat.terminal import Screen

    if latest and resume is not None:
        raise click.UsageError("give --continue or --resume, but not both")
    with _explaining(flags["lang"]):
        chats, screen, resumed = SavedChats(), Screen(flags["lang"]), None
        if latest:
            resumed = command.latest_here(chats, screen)
        elif resume is not None:
            resumed = command.picked(chats, screen, resume)
        options = _options(resumed[1] if resumed else None, **flags)
        raise SystemExit(asyncio.run(command.chat(options, chats, screen, resumed, _read_choice)))


@click.command()
@click.argument("arguments", nargs=-1, metavar="[REVISION [REVISION] | RANGE] [PATH]...")
@click.option(
    "--commit", metavar="REVISION", help="Review this one commit. A merge is compared with its first parent."
)
@click.option("--staged", is_flag=True, help="Review what is staged.")
@click.option(
    "--exclude", metavar="GLOB", multiple=True, help="Skip these files, and keep them from the model."
)
@click.option(
    "--include", metavar="GLOB", multiple=True, help="Review these files even if they are skipped by default."
)
@click.option("--instructions", metavar="FILE|TEXT", multiple=True, help="Rules, besides those in AGENTS.md.")
@click.option(
    "--fail-on",
    type=click.Choice(["error", "warning", "note"], case_sensitive=False),
    help="Exit with 4 if a finding is this severe, or more.",
)
@_agent_options
@click.option(
    "--format",
    type=click.Choice(["text", "json", "sarif"]),
    default="text",
    help="The report's format. Default: text.",
)
@click.option("--jobs", metavar="N", type=click.IntRange(1), default=5, help="Files at once. Default: 5.")
@click.option(
    "--max-rounds",
    metavar="N",
    type=click.IntRange(1),
    default=100,
    help="The most rounds for each file. Default: 100.",
)
def review(
    arguments: tuple[str, ...],
    commit: str | None,
    staged: bool,
    exclude: tuple[str, ...],
    include: tuple[str, ...],
    instructions: tuple[str, ...],
    fail_on: str | None,
    format: str,
    jobs: int,
    max_rounds: int,
    **flags: Any,
) -> None:
    """Review changed files with a model. Default: the uncommitted changes.

    One REVISION means everything since it. Secrets are kept from the model, and a new one is a finding.
    Existing lock, minified and generated files are skipped. The exit code is 3 if the review is incomplete.

    \b
        backfold review main...HEAD src --model openai:gpt-5-mini
        backfold review --commit HEAD --fail-on error
    """
    from backfold.agents.review import command
    from backfold.agents.review.plan import ReviewPlan

    if staged and commit is not None:
        raise click.UsageError("give --commit or --staged, but not both")
    with _explaining(flags["lang"]):
        options = _options(None, **flags)
        plan = ReviewPlan(arguments, commit, staged, exclude, include, instructions)
        report, code = command.review(options, plan, format, jobs, max_rounds, fail_on)
    click.echo(report)
    raise SystemExit(code)


def _options(
    resumed: SavedChat | None, save_default: bool, summary_timeout: float, lang: str, **given: Any
) -> AgentOptions:
    """What the flags leave out comes from the chat that is resumed, or else from the saved default."""
    from backfold.agents import choice
    from backfold.agents.display import inert_line
    from backfold.agents.model import AgentOptions, check

    chosen = choice.Choice(**given)
    if resumed:
        chosen = resumed.choice_to_resume(chosen)
    elif chosen.model is None:  # A command that names its model means the same on every machine.
        chosen = chosen.over(choice.default())
    if chosen.model is None:
        raise click.UsageError(phrase("default.none", lang))
    if save_default:
        check(chosen)
        choice.save_default(chosen)
        told = phrase("default.saved", lang, model=chosen.model, path=choice.default_file())
        click.echo(inert_line(told), err=True)
    return AgentOptions(chosen, summary_timeout, lang)


@click.command(add_help_option=False)
@click.argument("model")
@_choice_options
def _model_command() -> None:
    """This command never runs. It only parses the words after /model."""


def _read_choice(text: str) -> Choice:
    from backfold.agents.choice import Choice
    from backfold.agents.display import AgentError

    try:
        return Choice(**_model_command.make_context("/model", text.split()).params)
    except click.UsageError as error:
        raise AgentError("chat.model_usage", problem=error.format_message().rstrip(".")) from None


@contextmanager
def _explaining(lang: str) -> Iterator[None]:
    """Turns a problem into one line, in the user's language."""
    from backfold.agents.display import explain, inert_line

    try:
        yield
    except BackfoldError as error:
        click.echo(phrase("command.error", lang, cause=inert_line(explain(error, lang))), err=True)
        raise SystemExit(1) from None
