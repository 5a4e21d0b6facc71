"""The command line."""

from __future__ import annotations

import logging
from typing import Any

import click

from backfold import __version__
from backfold.cli.chat import chat
from backfold.cli.compress import compress
from backfold.cli.inspect import inspect
from backfold.cli.mcp import mcp
from backfold.cli.output import check_standard_output
from backfold.cli.replay import replay
from backfold.cli.review import review
from backfold.cli.run import run
from backfold.cli.serve import serve
from backfold.cli.sessions import sessions


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        """Before any parsing, since help and usage errors are printed too."""
        check_standard_output()
        return super().main(*args, **kwargs)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="backfold")
def main() -> None:
    """Keep long LLM agent conversations inside the context window."""
    logging.getLogger("backfold").addHandler(logging.NullHandler())  # each command prints its own events


for command in (chat, compress, inspect, mcp, replay, review, run, serve, sessions):
    main.add_command(command)
