"""Messages that are in a wire format already, which a session reads and edits as they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from backfold.integrations._translator import Json, Translated, Translator
from backfold.providers.plain import fields


class Native(Translator):
    def entry(self, source: Any, index: int) -> Translated:
        message = fields(source) or {}
        generated = message.get("role") in ("assistant", "model") or message.get("type") == "function_call"
        mark = [message.get(name) for name in ("content", "parts", "tool_calls", "call_id")]
        return Translated(source, None, source, "model" if generated else "other", mark)

    def restored(self, entries: Sequence[Translated], message: Json) -> Json:
        return message


class Chat(Native):
    format, list_field = "openai", "messages"


class Responses(Native):
    format, list_field = "responses", "input"


class Anthropic(Native):
    format, list_field = "anthropic", "messages"


class Gemini(Native):
    format, list_field = "gemini", "contents"


class Converse(Native):
    format, list_field = "converse", "messages"
