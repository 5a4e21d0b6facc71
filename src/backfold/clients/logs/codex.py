"""Codex writes Responses items among records of its own."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from backfold.clients.logs.unread import Spoken
from backfold.providers import RESPONSES
from backfold.providers.plain import Json, get, items

CLIENT = "Codex"
_BOOKKEEPING = ("session_meta", "turn_context", "world_state", "token_usage_record")
_NOT_SENT = ("ghost_snapshot", "compaction")
# Events that tell the screen how the work goes. The model gets their text, if at all, in an item.
_PROGRESS = (
    r"\w+_(begin|end|delta|started|completed?|aborted|updated?|applied|request|review_mode)"
    r"|token_count|agent_reasoning\w*|(\w+_)?(error|warning|notice)|background_event|turn_diff"
    r"|session_configured|guardian_assessment|view_image_tool_call"
)


def claims(records: list[Json]) -> bool:
    return any(
        record.get("type") in ("session_meta", "response_item") or record.get("record_type") == "state"
        for record in records
    )


def request(records: list[Json]) -> Json:
    body: Json = {}
    for record in records:
        kind, payload = record.get("type"), record.get("payload")
        if kind == "session_meta" and (text := get(payload, "base_instructions", "text")):
            body["instructions"] = text
        elif kind == "turn_context" and get(payload, "model"):
            body["model"] = get(payload, "model")
    return body | {"input": paired(_items(records))}


def spoken(records: list[Json]) -> Iterator[Spoken]:
    bare, begun = _is_bare(records), False
    for number, record in enumerate(records):
        kind, payload = record.get("type"), record.get("payload")
        if kind == "response_item" and isinstance(payload, dict):
            begun = True
            yield record, _speech(payload)
        elif bare and (kind or number):  # the first record is then a header with no type
            yield record, _speech(record)
        elif kind == "event_msg":
            # The events for messages repeat items, and so show when an item is missing.
            if get(payload, "item", "type") in ("UserMessage", "AgentMessage"):
                yield record, {"text": [get(one, "text") for one in items(get(payload, "item", "content"))]}
            elif get(payload, "type") in ("user_message", "agent_message") and get(payload, "message"):
                yield record, {"message": get(payload, "message")}
            elif not re.fullmatch(_PROGRESS, str(get(payload, "type"))):
                yield record, record
        elif not (bare or kind in _BOOKKEEPING or (kind == "compacted" and begun)):
            yield record, record


def _speech(item: Json) -> Json:
    """A call with no output is dropped with the reasoning before it, since no request can hold them."""
    kind = str(item.get("type"))
    return {} if kind.endswith("_call") or kind in ("reasoning", *_NOT_SENT) else _as_sent(item)


def _is_bare(records: list[Json]) -> bool:
    """The first versions wrote the items with no record around them."""
    return any("record_type" in record for record in records)


def _items(records: list[Json]) -> list[Json]:
    wrapped = [record.get("payload") for record in records if record.get("type") == "response_item"]
    found: list[Any] = records if _is_bare(records) else wrapped
    return [_as_sent(item) for item in found if get(item, "type") not in (None, *_NOT_SENT)]


def _as_sent(item: Json) -> Json:
    return {k: v for k, v in item.items() if v is not None and not k.startswith("internal_")}


def paired(found: list[Json]) -> list[Json]:
    """Without the calls that have no output, and the outputs that have no call."""
    outputs = {item.get("call_id") for item in found if str(item.get("type")).endswith("_output")}
    calls = {item.get("call_id") for item in found if not str(item.get("type")).endswith("_output")}
    answered = outputs & calls
    whole: list[Json] = []
    follows: str | None = None  # the role of the next item that is kept
    for item in reversed([item for item in found if "call_id" not in item or item["call_id"] in answered]):
        role = RESPONSES.read(item, "input").role
        if item.get("type") != "reasoning" or follows == "model":  # an interrupt may leave nothing after it
            whole.append(item)
            follows = role
    return whole[::-1]
