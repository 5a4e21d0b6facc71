"""Turns in Bedrock's Converse."""

from __future__ import annotations

from collections.abc import Sequence

from backfold.providers import CONVERSE
from backfold.providers.base import own
from backfold.providers.plain import Json, get, items
from backfold.providers.turns.base import Stream, ToolCall, Turns, as_object


class ConverseStream(Stream):
    """It keeps the text and the calls. Only the relay reads these streams, to recognise a reply later."""

    def __init__(self) -> None:
        self._text: list[str] = []
        self._calls: dict[object, Json] = {}
        self._rest: Json = {}

    def feed(self, event: Json) -> str:
        start, delta = event.get("contentBlockStart"), event.get("contentBlockDelta")
        if use := get(start, "start", "toolUse"):
            self._calls[get(start, "contentBlockIndex")] = own(use) | {"input": ""}
        if piece := get(delta, "delta", "toolUse", "input"):
            self._calls[get(delta, "contentBlockIndex")]["input"] += piece
        self._rest |= own(event.get("messageStop") or event.get("metadata"))
        self.ended = "stopReason" in self._rest
        self._text.append(str(get(delta, "delta", "text") or ""))
        return self._text[-1]

    def response(self) -> Json:
        calls = [{"toolUse": use | {"input": as_object(use["input"])}} for use in self._calls.values()]
        content = [{"text": "".join(self._text)}, *calls]
        return self._rest | {"output": {"message": {"role": "assistant", "content": content}}}


class ConverseTurns(Turns):
    form = CONVERSE
    stream = ConverseStream
    reply_field = "output"

    def request(self, system: str, tools: list[Json], messages: list[Json], window: int) -> Json:
        body = {"modelId": self.model, "system": [{"text": system}], "messages": list(messages)}
        return body | {"toolConfig": {"tools": tools}}

    def http_request(self, request: Json) -> tuple[str, Json]:
        """The reply comes whole, since the shared client reads no binary stream."""
        path, _ = self.form.summary_call(self.model, "", "", 1)
        return path, {name: value for name, value in request.items() if name != "modelId"}

    def model_message(self, text: str) -> Json:
        return {"role": "assistant", "content": [{"text": text}]}

    def results(self, calls: Sequence[ToolCall], outputs: Sequence[str]) -> list[Json]:
        return [{"role": "user", "content": super().results(calls, outputs)}]

    def said(self, response: Json) -> tuple[list[Json], list[Json]]:
        given = map(own, items(get(response, "output", "message", "content")))
        blocks = [block for block in given if block.get("text", ".").strip()]  # a blank text is rejected
        return [{"role": "assistant", "content": blocks}], [block for block in blocks if "toolUse" in block]
