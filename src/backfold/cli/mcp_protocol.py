"""As much of MCP as a server of tools needs: JSON-RPC, one message a line.

The SDK would bring a web framework and a cryptography library into every install.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, NamedTuple

from backfold import __version__
from backfold.providers.plain import Json, get

_WITH_HANDSHAKE = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
_STATELESS = ("2026-07-28",)  # each request names its version
_META = "io.modelcontextprotocol/"
_NOT_JSON, _BAD_REQUEST, _NO_METHOD, _BAD_PARAMS, _FAULT = -32700, -32600, -32601, -32602, -32603
_BAD_VERSION = -32022


class ToolError(Exception):
    """The call failed, and the model is told why."""


class Tool(NamedTuple):
    definition: Json  # as `tools/list` gives it
    call: Callable[[Json], str]  # from the arguments to the result


class _RequestError(Exception):
    def __init__(self, code: int, message: str, **more: object) -> None:
        self.error = {"code": code, "message": message, **more}


def serve(tools: Sequence[Tool], incoming: Iterable[bytes], outgoing: IO[bytes]) -> None:
    """Until the input ends."""
    by_name = {tool.definition["name"]: tool for tool in tools}
    for line in filter(bytes.strip, incoming):
        if answer := _answer_line(by_name, line):
            outgoing.write(json.dumps(answer).encode() + b"\n")
            outgoing.flush()


def _answer_line(tools: Mapping[str, Tool], line: bytes) -> object:
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        return _response(None, error={"code": _NOT_JSON, "message": "That is not JSON."})
    if isinstance(message, list) and message:  # one version of the protocol has batches
        return [answer for one in message if (answer := _answer(tools, one))]
    return _answer(tools, message)


def _answer(tools: Mapping[str, Tool], message: object) -> Json | None:
    if not isinstance(message, dict):
        return _response(None, error={"code": _BAD_REQUEST, "message": "A request must be an object."})
    if "id" not in message or "method" not in message:  # a notification, or a response
        return None
    params = given if isinstance(given := message.get("params"), dict) else {}
    try:
        return _response(message["id"], result=_result(tools, message["method"], params))
    except _RequestError as refusal:
        return _response(message["id"], error=refusal.error)
    except Exception as error:  # The client would not start the server again.
        fault = {"code": _FAULT, "message": f"A fault in backfold: {type(error).__name__}"}
        return _response(message["id"], error=fault)


def _result(tools: Mapping[str, Tool], method: object, params: Json) -> Json:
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


def _call(tools: Mapping[str, Tool], params: Json) -> Json:
    tool, arguments = tools.get(str(params.get("name"))), params.get("arguments") or {}
    if tool is None:
        raise _RequestError(_BAD_PARAMS, f"There is no such tool. Use {' or '.join(tools)}.")
    if not isinstance(arguments, dict):
        raise _RequestError(_BAD_PARAMS, "The arguments must be an object.")
    try:
        text, failed = tool.call(arguments), False
    except ToolError as error:
        text, failed = str(error), True
    # An original can hold a lone surrogate, which clients' JSON readers refuse.
    content = {"type": "text", "text": text.encode("utf-8", "backslashreplace").decode()}
    return {"content": [content], "isError": failed}


def _response(id: object, **outcome: Json) -> Json:
    return {"jsonrpc": "2.0", "id": id, **outcome}
