"""`backfold mcp`: the command, its two tools, and as much of MCP as a server of tools needs.

One tool reads a conversation's originals from a store, and the other asks for a fold. `serve` speaks the
protocol, which is JSON-RPC with one message a line. It is written here because the SDK would bring a web
framework and a cryptography library into every install.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import click

from backfold import __version__
from backfold.cli import shared
from backfold.errors import SettingError, StoreDownError
from backfold.providers.plain import Json, get
from backfold.store.database import Database, database_at, default_url
from backfold.text import MEMORY_TAG

if TYPE_CHECKING:
    from backfold.store.store import Store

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
_FURTHER = (
    "A reference reaches only as far as its own place in the conversation. If a later note says that an "
    "output was cleared or shortened, give the last such note's ref as the conversation."
)
_WITH_HANDSHAKE = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
_STATELESS = ("2026-07-28",)  # In these versions, each request names its own.
_META = "io.modelcontextprotocol/"
_NOT_JSON, _BAD_REQUEST, _NO_METHOD, _BAD_PARAMS, _FAULT = -32700, -32600, -32601, -32602, -32603
_BAD_VERSION = -32022


class _CallError(Exception):
    """The call failed, and the model is told why."""


class McpTool(NamedTuple):
    definition: Json  # as `tools/list` gives it
    call: Callable[[Json], str]  # from the arguments to the result


class _RequestError(Exception):
    def __init__(self, code: int, message: str, **more: object) -> None:
        self.error = {"code": code, "message": message, **more}


@click.command()
@shared.store_option
@click.option(
    "--store-file", metavar="FILE", help="Read the store's URL from here, to keep its password private."
)
@click.option("--fold-tool", is_flag=True, help="Also offer a tool with which the agent asks for a fold.")
def mcp(store: str | None, store_file: str | None, fold_tool: bool) -> None:
    """Offer the recall tool over MCP. It speaks on standard input and output.

    With it, an agent behind the proxy can read what was folded in its own conversation.

    \b
        claude mcp add --scope user backfold -- backfold mcp
    """
    with shared.blaming(store_file):
        if store_file:
            url = os.fsdecode(Path(store_file).read_bytes()).strip("\r\n")
        else:
            url = store or default_url()
        database = database_at(url)
        tools = []
        if database.lasting:
            tools.append(_recall_tool(database))
        if fold_tool:
            tools.append(fold())
        if not tools:
            raise SettingError("a store in memory cannot be read by another process: use a sqlite:/// URL")
    serve(tools, sys.stdin.buffer, sys.stdout.buffer)


def _recall_tool(database: Database) -> McpTool:
    from backfold.clients.calls import RECALL_TOOL
    from backfold.recall.answering import QUERY_DESCRIPTION, TOOL_DESCRIPTION

    properties = {
        "conversation": {"type": "string", "description": _REFERENCE_DESCRIPTION},
        "query": {"type": "string", "description": QUERY_DESCRIPTION},
    }
    definition = _definition(RECALL_TOOL, TOOL_DESCRIPTION, properties, "query")
    return McpTool(definition, partial(_recall, database))


def fold() -> McpTool:
    """This tool only answers. The proxy finds the call in the next request, and folds."""
    from backfold.clients.calls import FOLD_TOOL
    from backfold.core import fold_tool

    properties = {"focus": {"type": "string", "description": fold_tool.FOCUS_DESCRIPTION}}
    definition = _definition(FOLD_TOOL, fold_tool.DESCRIPTION, properties, "focus")
    return McpTool(definition, lambda arguments: fold_tool.RESULT)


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
    from backfold.store import records
    from backfold.store.store import Store

    reference, query = arguments.get("conversation") or "", arguments.get("query")
    if not (isinstance(reference, str) and isinstance(query, str)):
        raise _CallError("Give both conversation and query, as strings.")
    try:
        # The store is opened for each call, since it may be made, or come back, at any time.
        with Store(database, create=False) as store:
            text = recall_in(store, reference.strip(), query)
    except (SettingError, StoreDownError) as error:
        raise _CallError(f"The store cannot be read, so nothing can be recalled now: {error}") from None
    except records.DAMAGE:
        raise _CallError("A stored record of this conversation is damaged.") from None
    if text is None:
        raise _CallError(_UNKNOWN)
    return text


def recall_in(store: Store, reference: str, query: str) -> str | None:
    """Searches what the reference opens. None if the store does not know whose text is meant."""
    from backfold.recall import answering
    from backfold.store import originals
    from backfold.transcript.counting import estimate
    from backfold.watch import reading

    if not (opened := originals.opened_by(store, reference, query)):
        return None
    conversation, found = opened
    # A result gets the size that the session would allow it. Only events record the frozen zone's size.
    turns = reading.turns(store, conversation)
    frozen = [event.frozen_tokens for turn in turns for event in turn.events if event.frozen_tokens]
    room = (turns[-1].budget if turns else 0) - (frozen[-1] if frozen else 0)
    text = answering.recall(found, query, answering.result_tokens(room), estimate)
    return f"{text} {_FURTHER}" if text.startswith("No ") else text


def serve(tools: Sequence[McpTool], incoming: Iterable[bytes], outgoing: IO[bytes]) -> None:
    """Answers requests until the input ends."""
    by_name = {tool.definition["name"]: tool for tool in tools}
    for line in filter(bytes.strip, incoming):
        if answer := _answer_line(by_name, line):
            outgoing.write(json.dumps(answer).encode() + b"\n")
            outgoing.flush()


def _answer_line(tools: Mapping[str, McpTool], line: bytes) -> object:
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        return _response(None, error={"code": _NOT_JSON, "message": "That is not JSON."})
    if isinstance(message, list) and message:  # One version of the protocol has batches.
        return [answer for one in message if (answer := _answer(tools, one))]
    return _answer(tools, message)


def _answer(tools: Mapping[str, McpTool], message: object) -> Json | None:
    if not isinstance(message, dict):
        return _response(None, error={"code": _BAD_REQUEST, "message": "A request must be an object."})
    if "id" not in message or "method" not in message:  # It is a notification or a response.
        return None
    params = message.get("params")
    if not isinstance(params, dict):
        params = {}
    try:
        return _response(message["id"], result=_result(tools, message["method"], params))
    except _RequestError as refusal:
        return _response(message["id"], error=refusal.error)
    except Exception as error:  # The server must not end, since the client would not start it again.
        fault = {"code": _FAULT, "message": f"A fault in backfold: {type(error).__name__}"}
        return _response(message["id"], error=fault)


def _result(tools: Mapping[str, McpTool], method: object, params: Json) -> Json:
    server: Json = {"name": "backfold", "version": __version__}
    capabilities = {"tools": {"listChanged": False}}
    if method == "initialize":
        wanted = params.get("protocolVersion")
        agreed = wanted if wanted in _WITH_HANDSHAKE else _WITH_HANDSHAKE[-1]
        return {"protocolVersion": agreed, "capabilities": capabilities, "serverInfo": server}
    version = get(params, "_meta", f"{_META}protocolVersion")
    if version not in (None, *_WITH_HANDSHAKE, *_STATELESS):
        data = {"supported": _STATELESS, "requested": version}
        raise _RequestError(_BAD_VERSION, "Unsupported protocol version", data=data)
    stateless = version in _STATELESS
    stamp: Json = {"resultType": "complete", "_meta": {f"{_META}serverInfo": server}} if stateless else {}
    uncached = {"cacheScope": "private", "ttlMs": 0} if stateless else {}
    if method == "server/discover" and stateless:
        return {"supportedVersions": _STATELESS, "capabilities": capabilities} | stamp | uncached
    if method == "tools/list":
        return {"tools": [tool.definition for tool in tools.values()]} | stamp | uncached
    if method == "tools/call":
        return _call(tools, params) | stamp
    if method == "ping":
        return stamp
    raise _RequestError(_NO_METHOD, "Method not found")


def _call(tools: Mapping[str, McpTool], params: Json) -> Json:
    tool, arguments = tools.get(str(params.get("name"))), params.get("arguments") or {}
    if tool is None:
        raise _RequestError(_BAD_PARAMS, f"There is no such tool. Use {' or '.join(tools)}.")
    if not isinstance(arguments, dict):
        raise _RequestError(_BAD_PARAMS, "The arguments must be an object.")
    try:
        text, failed = tool.call(arguments), False
    except _CallError as error:
        text, failed = str(error), True
    # An original can hold a lone surrogate, which clients' JSON readers refuse.
    content = {"type": "text", "text": text.encode("utf-8", "backslashreplace").decode()}
    return {"content": [content], "isError": failed}


def _response(id: object, **outcome: Json) -> Json:
    return {"jsonrpc": "2.0", "id": id, **outcome}
