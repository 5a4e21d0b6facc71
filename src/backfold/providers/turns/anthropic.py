"""Turns in Anthropic Messages."""

from __future__ import annotations

from collections.abc import Sequence

from backfold.providers import ANTHROPIC
from backfold.providers.base import own
from backfold.providers.plain import Json, get, items
from backfold.providers.routes import with_usage
from backfold.providers.turns.base import Stream, ToolCall, Turns, as_object

_MOST_OUTPUT = 8192  # nearly every model allows this much


class AnthropicStream(Stream):
    def __init__(self) -> None:
        self._blocks: dict[object, Json] = {}
        self._usage: Json = {}
        self._stop: str | None = None

    def feed(self, event: Json) -> str:
        delta = own(event.get("delta"))
        match event.get("type"):
            case "message_start" | "message_delta":
                self._usage = with_usage(self._usage, event)
                self._stop = delta.get("stop_reason") or self._stop
                self.ended = bool(self._stop)
            case "message_stop":
                self.ended = True
            case "content_block_start":
                self._blocks[event.get("index")] = own(event.get("content_block"))
                return str(get(event, "content_block", "text") or "")
            case "content_block_delta":
                block = self._blocks[event.get("index")]
                for name in delta.keys() & {"text", "thinking", "signature", "partial_json"}:
                    block[name] = block.get(name, "") + delta[name]
                return str(delta.get("text") or "")
        return ""

    def response(self) -> Json:
        blocks = [own(block) for block in self._blocks.values()]
        for block in blocks:
            if block.get("type") == "tool_use":
                block["input"] = as_object(block.pop("partial_json", None)) or own(block.get("input"))
        return {"content": blocks, "stop_reason": self._stop} | self._usage


class AnthropicTurns(Turns):
    form = ANTHROPIC
    stream = AnthropicStream
    reply_field = "content"

    def output_limit(self, window: int) -> int:
        return max(1, min(_MOST_OUTPUT, window // 8))

    def request(self, system: str, tools: list[Json], messages: list[Json], window: int) -> Json:
        body = {"model": self.model, "system": system, "messages": list(messages), "tools": tools}
        if messages and (blocks := items(messages[-1]["content"])):
            marked = blocks[-1] | {"cache_control": {"type": "ephemeral"}}  # or nothing is cached
            body["messages"] = [*messages[:-1], self.form.with_block(messages[-1], -1, marked)]
        return body | {"max_tokens": self.output_limit(window)}

    def http_request(self, request: Json) -> tuple[str, Json]:
        return "/v1/messages", request | {"stream": True}

    def results(self, calls: Sequence[ToolCall], outputs: Sequence[str]) -> list[Json]:
        return [{"role": "user", "content": super().results(calls, outputs)}]

    def said(self, response: Json) -> tuple[list[Json], list[Json]]:
        blocks = [
            block
            for block in items(response.get("content"))
            if get(block, "type") != "text" or block["text"].strip()  # blank text is rejected
        ]
        calls = [block for block in blocks if get(block, "type") == "tool_use"]
        return [{"role": "assistant", "content": blocks}], calls
