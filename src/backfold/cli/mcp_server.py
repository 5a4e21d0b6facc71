"""The MCP server's tools: one reads a conversation's originals from a store, and one asks for a fold."""

from __future__ import annotations

from functools import partial

from backfold.cli.mcp_protocol import Tool, ToolError
from backfold.clients.calls import FOLD_TOOL, RECALL_TOOL
from backfold.core import fold_tool
from backfold.errors import SettingError, StoreDownError
from backfold.providers.plain import Json
from backfold.recall.archive import QUERY_DESCRIPTION, TOOL_DESCRIPTION
from backfold.store import originals, records
from backfold.store.database import Database
from backfold.store.store import Store
from backfold.text import MEMORY_TAG

_REFERENCE_DESCRIPTION = (
    f"This conversation's reference, from its latest {MEMORY_TAG} block. If a note after that block says "
    "that an output was cleared or shortened, give the last such note's ref instead, which searches those "
    "too. Not needed to open such a note's ref."
)
_UNKNOWN = (
    f"No conversation has that reference. Copy it exactly from the {MEMORY_TAG} block, or else give the "
    "whole ref from the last note that says an output was cleared or shortened. If there is neither, "
    "nothing has been left out."
)


def recall_from(database: Database) -> Tool:
    properties = {
        "conversation": {"type": "string", "description": _REFERENCE_DESCRIPTION},
        "query": {"type": "string", "description": QUERY_DESCRIPTION},
    }
    definition = _definition(RECALL_TOOL, TOOL_DESCRIPTION, properties, "query")
    return Tool(definition, partial(_recall, database))


def fold() -> Tool:
    """It only answers: the proxy finds the call in the next request."""
    properties = {"focus": {"type": "string", "description": fold_tool.FOCUS_DESCRIPTION}}
    definition = _definition(FOLD_TOOL, fold_tool.DESCRIPTION, properties, "focus")
    return Tool(definition, lambda arguments: fold_tool.RESULT)


def _definition(name: str, description: str, properties: Json, required: str) -> Json:
    return {
        "name": name,
        "description": description,
        "inputSchema": {"type": "object", "properties": properties, "required": [required]},
        "annotations": {"readOnlyHint": True, "destructiveHint": False, "openWorldHint": False},
        # A tool that Claude Code loads on demand is lost again when that round is folded.
        "_meta": {"anthropic/alwaysLoad": True},
    }


def _recall(database: Database, arguments: Json) -> str:
    reference, query = arguments.get("conversation") or "", arguments.get("query")
    if not (isinstance(reference, str) and isinstance(query, str)):
        raise ToolError("Give both conversation and query, as strings.")
    try:
        # Opened for each call, since the store may be made, or come back, at any time.
        with Store(database, create=False) as store:
            text = originals.recall(store, reference.strip(), query)
    except (SettingError, StoreDownError) as error:
        raise ToolError(f"The store cannot be read, so nothing can be recalled now: {error}") from None
    except records.DAMAGE:
        raise ToolError("A stored record of this conversation is damaged.") from None
    if text is None:
        raise ToolError(_UNKNOWN)
    return text
