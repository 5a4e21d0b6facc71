"""Turns in Ollama's own chat API."""

from __future__ import annotations

from backfold.providers import OLLAMA
from backfold.providers.base import own
from backfold.providers.plain import Json, get, items
from backfold.providers.turns.base import Stream, Turns


class OllamaStream(Stream):
    def __init__(self) -> None:
        self._pieces: list[Json] = []
        self._last: Json = {}

    def feed(self, event: Json) -> str:
        self._pieces.append(own(event.get("message")))
        self._last, self.ended = event, bool(event.get("done"))
        return str(get(event, "message", "content") or "")

    def response(self) -> Json:
        texts = {
            name: "".join(one.get(name) or "" for one in self._pieces) for name in ("content", "thinking")
        }
        calls = [call for one in self._pieces for call in items(one.get("tool_calls"))]
        return self._last | {"message": {"role": "assistant", **texts, "tool_calls": calls}}


class OllamaTurns(Turns):
    form = OLLAMA
    stream = OllamaStream
    reply_field = "message"

    def request(self, system: str, tools: list[Json], messages: list[Json], window: int) -> Json:
        messages = [{"role": "system", "content": system}, *messages]
        return {"model": self.model, "messages": messages, "tools": tools, "options": {"num_ctx": window}}

    def http_request(self, request: Json) -> tuple[str, Json]:
        """The reply comes whole, since the shared client reads only server-sent events."""
        return "/api/chat", request | {"stream": False}

    def said(self, response: Json) -> tuple[list[Json], list[Json]]:
        given = {name: value for name, value in own(response.get("message")).items() if value}
        return [self.model_message("") | given], items(given.get("tool_calls"))
