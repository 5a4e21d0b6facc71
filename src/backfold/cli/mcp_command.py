"""How a client starts `backfold mcp` on the proxy's store."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from backfold.clients.wiring.base import FOLD_FLAG, private_file

if TYPE_CHECKING:
    from backfold.store.database import Database


def server_command(url: str, database: Database, *, fold_tool: bool = False) -> list[str]:
    """The command that starts the MCP server, or an empty one where the server could not work."""
    if not (database.lasting or fold_tool):
        return []
    if url.startswith("sqlite:"):  # the client may start it in another folder
        url = f"sqlite:///{database.name}"
    # Anyone can read a command line, and the agent's shell can read the client's variables.
    file = private_file(os.fsencode(url), "store")
    # Without -P, a project's own json.py or click.py would be imported.
    return [sys.executable, "-P", "-m", "backfold", "mcp", "--store-file", file, *[FOLD_FLAG] * fold_tool]
