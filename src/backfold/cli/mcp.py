"""`backfold mcp`"""

from __future__ import annotations

import os
import sys
from pathlib import Path

import click

from backfold.cli import shared
from backfold.errors import SettingError


@click.command()
@shared.store_option
@click.option(
    "--store-file", metavar="FILE", help="Read the store's URL from here, to keep its password private."
)
@click.option("--fold-tool", is_flag=True, help="Also offer a tool with which the agent asks for a fold.")
def mcp(store: str | None, store_file: str | None, fold_tool: bool) -> None:
    """Offer the recall tool to an MCP client, on standard input and output.

    An agent behind the proxy reads the originals of its own conversation with it.

    \b
        claude mcp add --scope user backfold -- backfold mcp
    """
    from backfold.cli.mcp_protocol import serve
    from backfold.cli.mcp_server import fold, recall_from
    from backfold.store.database import database_at, default_url

    with shared.blaming(store_file):
        url = (
            os.fsdecode(Path(store_file).read_bytes()).strip("\r\n") if store_file else store or default_url()
        )
        database = database_at(url)
        if not (database.lasting or fold_tool):
            raise SettingError("a store in memory cannot be read by another process: use a sqlite:/// URL")
    serve(
        [recall_from(database)] * database.lasting + [fold()] * fold_tool, sys.stdin.buffer, sys.stdout.buffer
    )
