"""mini-swe-agent, whose log has the messages that it sent, in either of OpenAI's formats, with notes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from backfold.clients import kinds
from backfold.clients.client import Client, Marker
from backfold.clients.logs import NO_RESULT, LogReader, Spoken, paired
from backfold.providers.plain import Json, get, items

_MARKERS = (
    Marker(kinds.OPENING, "Please always provide EXACTLY ONE action"),
    Marker(kinds.OPENING, "Format error:\n\n<error>", r"(?:Format|Tool call) error:\n\n<error>"),
    Marker(kinds.NOISE, "Please always provide EXACTLY ONE action"),
    Marker(kinds.NOISE, "Format error:\n\n<error>", r"(?:Format|Tool call) error:\n\n<error>"),
    Marker(kinds.REFUSAL, "Command not executed. ", r"Commands? not executed\. "),
    Marker(kinds.MID_TURN, "Interrupted by user: Use tabs.", "Interrupted by user"),
    Marker(kinds.MID_TURN, "The user added a new task: Ship it.", "The user added a new task"),
    Marker(kinds.OUTPUT_HEADER, "The last command <command>", "(?=The last command <command>)"),
    Marker(
        kinds.OUTPUT_WHOLE,
        "<returncode>0</returncode>\n<output>\ncart.py\n</output>",
        r"(?:<exception>|<returncode>-?\d+</returncode>)(?:.*</output(?:_tail)?>|.*)",
    ),
    Marker(kinds.COMMAND_HEADER, "<returncode>0</returncode>\n<output>\n", r"<returncode>.*\n<output>\n?"),
    Marker(kinds.COMMAND_FOOTER, "</output>"),
    Marker(kinds.EXIT_CODE, "<returncode>1</returncode>", "<returncode>"),
)
_SENT = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "reasoning")


def claims(records: list[Json]) -> bool:
    if "messages" in (get(records, 0) or ()):
        named = str(records[0].get("trajectory_format")).startswith("mini-swe-agent")
        return len(records) == 1 and (named or bool(get(records, 0, "info", "model_stats")))
    return get(records, 0, "role") == "system" and any(
        record.get("role") == "exit" or str(record.get("content"))[:12] == "<returncode>"
        for record in records
    )


def request(records: list[Json]) -> Any:
    messages = [item for _, item in _items(records)]
    model = get(records, 0, "info", "config", "model", "model_name")
    body = {"model": model} if model else {}
    if any(message.get("type") for message in messages):
        return body | {"input": paired(messages)}
    chat = _answered([{name: message[name] for name in _SENT if name in message} for message in messages])
    return body | {"messages": chat} if "messages" in records[0] else chat


def spoken(records: list[Json]) -> Iterator[Spoken]:
    """A call with no output is dropped with the reasoning before it, since no request can hold them."""
    for message, item in _items(records):
        if item.get("type") not in ("function_call", "reasoning"):
            yield message, item


def _items(records: list[Json]) -> Iterator[tuple[Json, Json]]:
    """What was sent, each with its logged message. The last has the role "exit", and goes to no model."""
    messages = items(records[0]["messages"]) if "messages" in records[0] else records
    for message in messages:
        sent = items(message.get("output")) if message.get("object") == "response" else [message]
        for item in sent:
            if item.get("role") != "exit":
                yield message, {k: v for k, v in item.items() if k != "extra" and v not in (None, [])}


def _answered(messages: list[Json]) -> list[Json]:
    """A call that the user interrupted gets a result that says so."""
    found: list[Json] = []
    waiting: list[object] = []
    for message in messages:
        if message.get("role") == "tool":
            waiting = [id for id in waiting if id != message.get("tool_call_id")]
        else:
            found += [{"role": "tool", "tool_call_id": id, "content": NO_RESULT} for id in waiting]
            waiting = [get(call, "id") for call in items(message.get("tool_calls"))]
        needs_content = "tool_calls" not in message and "content" not in message
        found.append(message | {"content": ""} if needs_content else message)
    return found


LOG = LogReader(
    claims,
    request,
    spoken,
    folder=lambda record: get(record, "info", "config", "environment", "cwd"),
    time=lambda record: record.get("timestamp") or get(record, "extra", "timestamp"),
)
CLIENT = Client("mini-swe-agent", _MARKERS, log=f"{__name__}:LOG")
