"""Cline, and its fork Roo Code: their markers, and the reader of their logs.

A log has Anthropic's messages with fields of its own. It is a list in the editor, and a document in the CLI.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from backfold.clients import kinds
from backfold.clients.client import Client, Marker
from backfold.clients.logs import (
    LoggedCompaction,
    LogReader,
    RequestBuilder,
    Spoken,
    call,
    compactions_in,
    media,
    text,
    thinking,
)
from backfold.providers.plain import Json, get, items, without

_HEADER = r"\[([\w.-]{1,80})(?: (?s:.{0,2000}?))?\] Result:"
_RESULT = rf"{_HEADER}\n?"
_FOLDER = r"# Current (?:Working|Workspace) Directory \((.+)\) Files|Working Directory: (.+)"
_TYPED = r"(?s)\s*<user_input\b[^<>]*>(.*)</user_input>\s*"

_MENTIONED = "<(?:file|folder|url)_content (?:path|url)="  # what the user names with an @
_MARKERS = (
    Marker(kinds.OPENING, "[SYSTEM] This run is not complete"),
    Marker(kinds.OPENING, "[ERROR] You did not use a tool"),
    Marker(kinds.OPENING, "[TASK RESUMPTION]"),
    Marker(kinds.OPENING, "# task_progress RECOMMENDED"),
    Marker(kinds.OPENING, "# TODO LIST UPDATE REQUIRED"),
    Marker(
        kinds.OPENING, "Tool [read_file] was not executed because", r"Tool \[\w+\] was not executed because"
    ),
    Marker(
        kinds.PREFACE,
        "[TASK RESUMPTION] This task was interrupted.\nNew instructions for task continuation:\nShip it.",
        r"\[TASK RESUMPTION\](?s:.*?)(?=\nNew instructions for task cont)",
    ),
    Marker(
        kinds.REQUEST, "<task>Fix it.</task>", "<(?P<task>task|user_message|feedback|answer)>(.*)</(?P=task)>"
    ),
    Marker(kinds.SNAPSHOT, "<environment_details>"),
    Marker(kinds.TAG, '<file_content path="a.md">', "(?:file|folder|url)_content(?= (?:path|url)=)"),
    Marker(kinds.QUOTED_FILE, "<file_content path=", _MENTIONED),
    Marker(kinds.NOISE, "<file_content path=", _MENTIONED),
    Marker(kinds.AFTERWORD, "\n<file_content path=", rf"\n{_MENTIONED}"),
    Marker(kinds.NOISE, "<environment_details>"),
    Marker(kinds.NOISE, "[SYSTEM] This run is not complete"),
    Marker(kinds.NOISE, "[ERROR] You did not use a tool in your previous response"),
    Marker(
        kinds.NOISE,
        "# task_progress RECOMMENDED",
        "# (?:task_progress RECOMMENDED|TODO LIST UPDATE REQUIRED)",
    ),
    Marker(
        kinds.NOISE, "Tool [read_file] was not executed because", r"Tool \[\w+\] was not executed because"
    ),
    Marker(kinds.FOLDER, "# Current Working Directory (/shop) Files", r"^# Current Work\w+ Directory \("),
    Marker(kinds.REFUSAL, "The user denied this operation"),
    Marker(kinds.REFUSAL, '{"status":"denied"', r'\{"status": ?"denied"'),
    Marker(
        kinds.MID_TURN,
        "New instructions for task continuation: Go.",
        "New instructions for task continuation",
    ),
    Marker(
        kinds.MID_TURN,
        "New message to respond to with a tool:",
        r"New message to respond to with [^\n]{0,120}",
    ),
    Marker(
        kinds.MID_TURN,
        "The user provided the following feedback:\n<feedback>Use tabs.</feedback>",
        r"(?:You seem to be having trouble proceeding\. )?"
        r"The user (?:has provided|provided|approved this operation and provided) "
        r"(?:the following (?:feedback|context)[\w ]{0,30}|feedback on the results[^<]{0,200}(?=<feedback>))",
    ),
    Marker(kinds.MID_TURN_JSON, '{"status":"approved"', r'\{"status"\s*:\s*"(?:approved|guidance)"'),
    Marker(
        kinds.CLOSING_NOTE,
        "The user provided the following feedback:\n<feedback>Use tabs.</feedback>",
        r"(?=The user (?:provided the following|approved this)(?s:.*)</(?:feedback|user_message)>\s*$)",
    ),
    Marker(kinds.AFTERWORD, "\n\n<environment_details>"),
    Marker(kinds.USER_ELEMENT, "<answer>Yes.</answer>", "feedback|answer|user_message|user_input"),
    Marker(kinds.OUTPUT_HEADER, "[read_file for 'cart.py'] Result:", _HEADER),
    Marker(kinds.FAILURE, "The tool execution failed"),
    Marker(kinds.ERROR, "The tool execution failed"),
    Marker(kinds.TASK_FIELD, "taskprogress"),
    Marker(kinds.PLAN_ACCEPTED, "ACT MODE"),
)


def claims(records: list[Json]) -> bool:
    if len(records) == 1 and "messages" in records[0]:
        has_content = bool(get(records, 0, "messages", 0, "content"))
        return has_content and {"version", "updated_at"} <= records[0].keys()
    if any(one.get("role") not in ("user", "assistant", None) or "tool_calls" in one for one in records):
        return False
    opening = (str(get(block, "text")) for block in items(get(records, 0, "content")))
    stamped = any("modelInfo" in record and "content" in record for record in records)
    return stamped or any(one.lstrip().startswith("<environment_details>") for one in opening)


def request(records: list[Json]) -> Json:
    built = _built(_messages(records))
    built.system = records[0].get("system_prompt") or ""
    return built.request(anthropic=True)


def _built(messages: list[Json]) -> RequestBuilder:
    built = RequestBuilder()
    calls: list[Json] = []  # of the last reply, still without a result
    for message in messages:
        built.model = get(message, "modelInfo", "modelId") or get(message, "modelInfo", "id") or built.model
        content = _content(message.get("content"))
        if message.get("role") == "assistant":
            calls = [block for block in content if block.get("type") == "tool_use"]
            built.reply(_blocks(content))
        elif message.get("role") == "user":
            _answer(built, content, calls)
    return built


def _compactions(records: list[Json]) -> Iterator[LoggedCompaction]:
    """Roo Code's summary stands before the messages that stay. In the model's role, it follows the task."""
    live = _history(records)

    def replacement(at: int) -> list[Json] | None:
        task = live[:1] if live[at].get("role") == "assistant" else []
        return [*task, live[at]] if live[at].get("isSummary") else None

    return compactions_in(
        live,
        replacement,
        lambda message: message.get("role") == "assistant",
        lambda some: _built(some).request(anthropic=True),
    )


def spoken(records: list[Json]) -> Iterator[Spoken]:
    for message in _messages(records):
        content = list(map(_headless, _content(message.get("content")))) or message.get("content")
        yield message, without(message, "metadata") | {"content": content}
    if records[0].get("messages"):
        yield from ((record, record) for record in records[1:])


def _messages(records: list[Json]) -> list[Json]:
    return [message for message in _history(records) if not message.get("isSummary")]


def _history(records: list[Json]) -> list[Json]:
    """The messages, with Roo Code's summaries. Its note of a truncation does not tell when that was."""
    return [
        message
        for message in items(records[0].get("messages")) or records
        if not (get(message, "metadata", "displayOnly") or message.get("isTruncationMarker"))
    ]


def _content(content: object) -> list[Json]:
    """The CLI stores a prompt in a wrapper, and sends it without."""
    return [
        block | {"text": typed[1]} if (typed := re.fullmatch(_TYPED, str(block.get("text")))) else block
        for block in text(content) or items(content)
    ]


def _answer(built: RequestBuilder, content: list[Json], calls: list[Json]) -> None:
    """Cline often answers a call with a text that starts `[tool] Result:`, and not with a result block."""
    for block in content:
        if block.get("type") == "tool_result":
            id = block.get("tool_use_id")
            made = next((made for made in calls if id in (made.get("id"), made.get("call_id"))), {"id": id})
            calls[:] = [other for other in calls if other is not made]
            blocks = _output(_headless(block).get("content"))
            built.result(made.get("id"), blocks, failed=block.get("is_error"))
    rest = (block for block in content if block.get("type") != "tool_result")
    for block in rest:
        if header := calls and re.match(_RESULT, str(block.get("text"))):
            named = next((at for at, made in enumerate(calls) if made.get("name") == header[1]), 0)
            output = next(rest, {}) if header.end() == len(block["text"]) else _headless(block)
            built.result(calls.pop(named).get("id"), _blocks([output]))
        else:
            built.user(_blocks([block]))


def _headless(block: Json) -> Json:
    """The heading only repeats the call, and would hide that a result is the user's answer."""
    texts = {name: block[name] for name in ("text", "content") if isinstance(block.get(name), str)}
    return block | {name: re.sub(f"^{_RESULT}", "", value) for name, value in texts.items()}


def _output(content: Any) -> list[Json]:
    """The CLI's tools return any JSON."""
    if isinstance(content, list) and all(get(block, "type") for block in content):
        return _blocks(content)
    if content is None or isinstance(content, str):
        return text(content)
    pictures = [block for block in items(content) if get(block, "type") == "image"]
    rest = [block for block in content if block not in pictures] if pictures else content
    return text(json.dumps(rest, ensure_ascii=False, separators=(",", ":"))) + _blocks(pictures)


def _blocks(content: list[Json]) -> list[Json]:
    blocks = []
    for block in content:
        match block.get("type"):
            case "text":
                blocks += text(block.get("text"))
            case "thinking" | "reasoning":
                blocks += thinking(block.get("thinking") or block.get("text"), block.get("signature"))
            case "redacted_thinking":
                blocks.append({"type": "redacted_thinking", "data": block.get("data")})
            case "tool_use":
                blocks += call(block.get("id"), block.get("name"), block.get("input"))
            case "image" | "document" if "source" in block:
                blocks.append({"type": block["type"], "source": block["source"]})
            case "image":
                blocks += media(block.get("mediaType"), block.get("data"))
            case "file":
                opening = f'<file_content path="{block.get("path")}">'
                blocks += text(f"{opening}\n{block.get('content')}\n</file_content>")
    return blocks


def _folder(record: Json) -> object:
    texts = [record.get("system_prompt"), *(get(block, "text") for block in items(record.get("content")))]
    told = re.search(_FOLDER, "\n".join(map(str, texts)))
    return record.get("cwd") or (told and (told[1] or told[2]))


LOG = LogReader(
    claims,
    request,
    spoken,
    compactions=_compactions,
    folder=_folder,
    time=lambda record: record.get("timestamp") or record.get("ts") or record.get("updated_at"),
    other_files=(
        (
            ["type=say|ask", "ts"],
            "Cline's ui_messages.json (give api_conversation_history.json, which is beside it)",
        ),
        (["session_id", "messages_path"], "a Cline session's manifest (give the .messages.json beside it)"),
    ),
)
CLIENT = Client("Cline", _MARKERS, log=f"{__name__}:LOG")
