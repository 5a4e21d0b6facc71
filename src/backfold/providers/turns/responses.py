"""Turns in OpenAI Responses."""

from __future__ import annotations

import re

from backfold.providers import RESPONSES
from backfold.providers.base import own
from backfold.providers.plain import Json, items
from backfold.providers.turns.base import Stream, Turns, sendable


class ResponsesStream(Stream):
    def __init__(self) -> None:
        self._output: list[Json] = []
        self._last: Json = {}

    def feed(self, event: Json) -> str:
        match event.get("type"):
            case "response.output_text.delta":
                return str(event.get("delta") or "")
            case "response.output_item.done":
                self._output.append(own(event.get("item")))
            case "response.completed" | "response.incomplete":
                self._last, self.ended = own(event.get("response")), True
        return ""

    def response(self) -> Json:
        return self._last | {"output": self._last.get("output") or self._output}


class ResponsesTurns(Turns):
    form = RESPONSES
    stream = ResponsesStream
    reply_field = "output"

    def request(self, system: str, tools: list[Json], messages: list[Json], window: int) -> Json:
        body = {"model": self.model, "instructions": system, "input": list(messages), "tools": tools}
        reasons = not re.match(r"gpt-[34]|gpt-.*-chat", self.model)  # the others reject the field
        return body | {"store": False} | ({"include": ["reasoning.encrypted_content"]} if reasons else {})

    def http_request(self, request: Json) -> tuple[str, Json]:
        return "/responses", request | {"stream": True}

    def model_message(self, text: str) -> Json:
        block = {"type": "output_text", "text": text, "annotations": []}
        return {"type": "message", "role": "assistant", "content": [block]}

    def said(self, response: Json) -> tuple[list[Json], list[Json]]:
        output = [own(item) for item in items(response.get("output"))]
        while output and output[-1].get("type") == "reasoning":  # rejected without what follows it
            output.pop()
        calls = [item for item in output if item.get("type") == "function_call"]
        for call in calls:
            call["arguments"] = sendable(call.get("arguments"))
        return output, calls
