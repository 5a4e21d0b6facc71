"""Turns in OpenAI Chat Completions."""

from __future__ import annotations

import os
import re

from backfold.providers import OPENAI
from backfold.providers.base import own
from backfold.providers.plain import Json, get, items
from backfold.providers.turns.base import Stream, Turns, sendable

_PIECEWISE = ("content", "refusal", "reasoning_content", "reasoning", "arguments", "text", "summary")


class OpenAIStream(Stream):
    def __init__(self) -> None:
        self._message: Json = {}
        self._finish: str | None = None
        self._usage: Json | None = None

    def feed(self, event: Json) -> str:
        self._usage = event.get("usage") or self._usage
        choice = get(event, "choices", 0)
        self._finish = get(choice, "finish_reason") or self._finish
        self.ended = bool(self._finish)
        _extend(self._message, own(get(choice, "delta")))
        return str(get(choice, "delta", "content") or "")

    def response(self) -> Json:
        choice = {"message": self._message, "finish_reason": self._finish}
        return {"choices": [choice], "usage": self._usage}


class OpenAITurns(Turns):
    form = OPENAI
    stream = OpenAIStream
    reply_field = "choices"

    def request(self, system: str, tools: list[Json], messages: list[Json], window: int) -> Json:
        opening = {"role": "system", "content": system}
        body: Json = {"model": self.model, "messages": [opening, *messages], "tools": tools}
        # These take no tools here while they reason.
        if re.match(r"gpt-(5\.[4-9]|[6-9])", self.model) and not always_reasons(self.model):
            body["reasoning_effort"] = "none"
        return body

    def http_request(self, request: Json) -> tuple[str, Json]:
        return "/chat/completions", request | {"stream": True, "stream_options": {"include_usage": True}}

    def model_message(self, text: str) -> Json:
        demanded = re.search("(?i)deepseek|kimi", self.model)  # on every message, even if it is empty
        return super().model_message(text) | ({"reasoning_content": ""} if demanded else {})

    def said(self, response: Json) -> tuple[list[Json], list[Json]]:
        given = own(get(response, "choices", 0, "message"))
        calls = [_whole(own(call)) for call in items(given.pop("tool_calls", None))]
        message = self.model_message("") | {name: value for name, value in given.items() if value}
        return [message | ({"tool_calls": calls} if calls else {})], calls


def always_reasons(model: str) -> bool:
    """Such a model takes tools only in the Responses format."""
    return bool(re.match(r"gpt-[6-9](\.\d+)?-astra|gpt-(6\.[1-9]\d*|[7-9][.\d]*)-sol", model))


def _whole(call: Json) -> Json:
    call.pop("index", None)
    function = own(call.get("function"))
    function["arguments"] = sendable(function.get("arguments"))
    identity = call.get("id") or f"call_{os.urandom(8).hex()}"  # some compatible servers give none
    return call | {"id": identity, "type": "function", "function": function}


def _extend(whole: Json, delta: Json) -> None:
    """Fields that we do not know are kept, since gateways carry signatures in their own."""
    for name, value in delta.items():
        if isinstance(value, dict):
            _extend(whole.setdefault(name, {}), value)
        elif isinstance(value, list):
            for piece in map(own, value):
                _extend(_entry(whole.setdefault(name, []), piece), piece)
        elif isinstance(value, str) and name in _PIECEWISE:
            whole[name] = whole.get(name, "") + value
        elif value not in (None, ""):
            whole[name] = value


def _entry(entries: list[Json], piece: Json) -> Json:
    """The entry that a piece continues. Some servers give parallel calls one index, or none."""
    for entry in reversed(entries):
        if all(piece.get(key) in (None, "", entry.get(key)) for key in ("index", "id", "type")):
            return entry
    entries.append({})
    return entries[-1]
