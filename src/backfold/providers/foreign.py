"""Formats that backfold does not read, and that look enough like one of its own to be mistaken for it."""

from __future__ import annotations

from collections.abc import Sequence

from backfold.providers.plain import Json, get, items

_INTERACTIONS_FIELDS = ("previous_interaction_id", "system_instruction", "generation_config", "agent_config")
_INTERACTIONS_STEPS = ("user_input", "model_output", "function_result")


def name_of(body: Json | None, messages: Sequence[Json]) -> str | None:
    """The name of the format, if it is one of those."""
    if body is not None and "contents" in body:
        return None
    if body is None or "messages" not in body:
        fields = any(name in (body or ()) for name in _INTERACTIONS_FIELDS)
        if fields or any(message.get("type") in _INTERACTIONS_STEPS for message in messages):
            return "Gemini's Interactions API"
    for message in messages:
        if any(get(block, "type") in ("tool-call", "tool-result") for block in items(message.get("content"))):
            return "the Vercel AI SDK"
        parts = [] if "content" in message else items(message.get("parts"))
        if any(get(part, "type") or get(part, "part_kind") for part in parts):
            return "a framework's own messages"
        if parts and body is not None:
            return "Gemini, under another field than 'contents'"
    return None
