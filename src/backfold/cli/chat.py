"""`backfold chat`"""

from __future__ import annotations

from typing import Any

import click

from backfold.cli import agenting


@click.command()
@agenting.options
def chat(**options: Any) -> None:
    """Talk with a model that can read the working folder.

    Conversations are saved after each turn. Type /help for the commands.

    \b
        backfold chat --model openai:gpt-5-mini
        backfold chat --model openai:local --base-url http://127.0.0.1:8080/v1
    """
    import asyncio

    from backfold.agents.chat import command
    from backfold.agents.setup import Options

    with agenting.explaining(options["lang"]):
        raise SystemExit(asyncio.run(command.chat(Options(**options))))
