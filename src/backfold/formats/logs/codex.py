"""Codex writes Responses items among records of its own."""

from __future__ import annotations

from backfold.formats import RESPONSES
from backfold.formats.plain import Json, get, items


def claims(records: list[Json]) -> bool:
    return any(record.get("type") in ("session_meta", "response_item") for record in records)


def request(records: list[Json]) -> Json:
    """Its own compactions are left out, so that the conversation is whole."""
    body: Json = {}
    found: list[Json] = []
    for record in records:
        kind, payload = record.get("type"), record.get("payload")
        if kind == "session_meta" and (text := get(payload, "base_instructions", "text")):
            body["instructions"] = text
        elif kind == "turn_context" and get(payload, "model"):
            body["model"] = get(payload, "model")
        elif kind == "response_item" and get(payload, "type") not in (None, "ghost_snapshot", "compaction"):
            kept = {
                k: v
                for k, v in dict(payload or {}).items()
                if v is not None and not k.startswith("internal_")
            }
            found.append(kept)
    outputs = {item.get("call_id") for item in found if str(item["type"]).endswith("_output")}
    calls = {item.get("call_id") for item in found if not str(item["type"]).endswith("_output")}
    paired = [item for item in found if "call_id" not in item or item["call_id"] in outputs & calls]
    whole: list[Json] = []
    for item in reversed(paired):
        follows = RESPONSES.read(whole[-1], "input").role if whole else None
        is_model = RESPONSES.read(item, "input").role == "model"
        # Neither the last reply, nor reasoning that an interrupt left with nothing after it.
        if not (is_model and (follows is None or (item["type"] == "reasoning" and follows != "model"))):
            whole.append(item)
    return body | {"input": items(whole[::-1])}
