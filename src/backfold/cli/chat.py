"""`backfold chat`"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from backfold.cli import agenting

if TYPE_CHECKING:
    from backfold.agents.choice import Choice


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
@agenting.flags
def chat(latest: bool, resume: str | None, **flags: Any) -> None:
    """Talk with a model that can read the working folder.

    Conversations are saved after each turn. Type /help for the commands.

    \b
        backfold chat --model openai:gpt-5-mini --save-default
        backfold chat --continue
        backfold chat --model openai:local --base-url http://127.0.0.1:8080/v1
    """
    import asyncio

    from backfold.agents.chat import command, resuming
    from backfold.agents.chat.saved import SavedChats
    from backfold.agents.chat.screen import Screen
    from backfold.agents.setup import Options

    if latest and resume is not None:
        raise click.UsageError("give --continue or --resume, but not both")
    with agenting.explaining(flags["lang"]):
        chats, screen, resumed = SavedChats(), Screen(flags["lang"]), None
        if latest:
            resumed = resuming.latest_here(chats, screen)
        elif resume is not None:
            resumed = resuming.named(chats, resume or resuming.ask(chats, screen))
        options = Options(**agenting.settled(flags, resumed.choice if resumed else None))
        raise SystemExit(asyncio.run(command.chat(options, chats, screen, resumed, _read_choice)))


@click.command(add_help_option=False)
@click.argument("model")
@agenting.choice_flags
def _model_command() -> None:
    """The words after /model, which are the same flags."""


def _read_choice(text: str) -> Choice:
    from backfold.agents.choice import Choice
    from backfold.agents.errors import AgentError

    try:
        return Choice(**_model_command.make_context("/model", text.split()).params)
    except click.UsageError as error:
        raise AgentError("chat.model_usage", problem=error.format_message().rstrip(".")) from None
