"""Cline keeps Anthropic's messages with fields of its own: a list in the editor, a document in the CLI."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from backfold.clients.logs.conversation import Conversation, call, media, text, thinking
from backfold.clients.logs.unread import Spoken, without
from backfold.providers.plain import Json, get, items

CLIENT = "Cline"
_RESULT = r"\[([\w.-]{1,80})(?: (?s:.{0,2000}?))?\] Result:\n?"
_TYPED = r"(?s)\s*<user_input\b[^<>]*>(.*)</user_input>\s*"


def claims(records: list[Json]) -> bool:
    if len(records) == 1 and "messages" in records[0]:
        return {"version", "updated_at"} <= records[0].keys() and bool(
            get(records, 0, "messages", 0, "content")
        )
    if any(
        record.get("role") not in ("user", "assistant", None) or "tool_calls" in record for record in records
    ):
        return False
    opening = (str(get(block, "text")) for block in items(get(records, 0, "content")))
    stamped = any("modelInfo" in record and "content" in record for record in records)
    return stamped or any(text.lstrip().startswith("<environment_details>") for text in opening)


def request(records: list[Json]) -> Json:
    talk = Conversation()
    talk.system = records[0].get("system_prompt") or ""
    calls: list[Json] = []  # of the last reply, still without a result
    for message in _messages(records):
        talk.model = get(message, "modelInfo", "modelId") or get(message, "modelInfo", "id") or talk.model
        content = _content(message.get("content"))
        if message.get("role") == "assistant":
            calls = [block for block in content if block.get("type") == "tool_use"]
            talk.reply(_blocks(content))
        elif message.get("role") == "user":
            _answer(talk, content, calls)
    return talk.request(anthropic=True)


def spoken(records: list[Json]) -> Iterator[Spoken]:
    for message in _messages(records):
        content = list(map(_headless, _content(message.get("content")))) or message.get("content")
        yield message, without(message, "metadata") | {"content": content}
    if records[0].get("messages"):
        yield from ((record, record) for record in records[1:])


def _messages(records: list[Json]) -> list[Json]:
    return [
        message
        for message in items(records[0].get("messages")) or records
        # The last two are the compactions of Roo Code, which is a fork.
        if not (
            get(message, "metadata", "displayOnly")
            or message.get("isSummary")
            or message.get("isTruncationMarker")
        )
    ]


def _content(content: object) -> list[Json]:
    """The CLI stores a prompt in a wrapper, and sends it without."""
    return [
        block | {"text": typed[1]} if (typed := re.fullmatch(_TYPED, str(block.get("text")))) else block
        for block in text(content) or items(content)
    ]


def _answer(talk: Conversation, content: list[Json], calls: list[Json]) -> None:
    """Cline often answers a call with a text that starts `[tool] Result:`, and not with a result block."""
    for block in content:
        if block.get("type") == "tool_result":
            id = block.get("tool_use_id")
            made = next((made for made in calls if id in (made.get("id"), made.get("call_id"))), {"id": id})
            calls[:] = [other for other in calls if other is not made]
            talk.result(
                made.get("id"), _output(_headless(block).get("content")), failed=block.get("is_error")
            )
    rest = (block for block in content if block.get("type") != "tool_result")
    for block in rest:
        if header := calls and re.match(_RESULT, str(block.get("text"))):
            named = next((at for at, made in enumerate(calls) if made.get("name") == header[1]), 0)
            output = next(rest, {}) if header.end() == len(block["text"]) else _headless(block)
            talk.result(calls.pop(named).get("id"), _blocks([output]))
        else:
            talk.user(_blocks([block]))


def _headless(block: Json) -> Json:
    """The heading only repeats the call, and would hide that a result is the user's answer."""
    return {
        name: re.sub(f"^{_RESULT}", "", value)
        if name in ("text", "content") and isinstance(value, str)
        else value
        for name, value in block.items()
    }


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
                blocks += text(
                    f'<file_content path="{block.get("path")}">\n{block.get("content")}\n</file_content>'
                )
    return blocks
