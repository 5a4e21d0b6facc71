"""Builds a valid request for a client that logs in a shape of its own. Blocks are in Anthropic's shape."""

from __future__ import annotations

import json
import re
from itertools import count
from typing import Any

from msgspec import Struct

from backfold.providers.plain import Json

NO_RESULT = "[The call was interrupted, and has no result]"


class _Turn(Struct):
    said: list[Json] = []  # by the model
    results: dict[str, Json] = {}  # by id, in the order of the calls
    heard: list[Json] = []  # from the user, after that


class Conversation:
    def __init__(self) -> None:
        self.model: object = None
        self.system = ""
        self.tools: list[Json] = []
        self._turns = [_Turn()]
        self._waiting: dict[str, list[Json]] = {}  # the results still to be filled in, by the log's id
        self._ids: set[str] = set()

    @property
    def empty(self) -> bool:
        return len(self._turns) == 1 and not self._turns[0].heard

    def user(self, blocks: list[Json]) -> None:
        self._turns[-1].heard += blocks

    def reply(self, blocks: list[Json]) -> None:
        last = self._turns[-1]
        if blocks and (last.results or last.heard or not last.said):
            self._turns.append(last := _Turn())
        for block in blocks:
            if block["type"] == "tool_use":
                logged, id = block["id"], self._unique(block["id"])
                if not any(result["tool_use_id"] in last.results for result in self._waiting.get(logged, ())):
                    self._waiting[logged] = []  # an id that comes again does not answer an earlier turn
                last.results[id] = {"type": "tool_result", "tool_use_id": id}
                self._waiting[logged].append(last.results[id])
                block["id"] = id
            last.said.append(block)

    def result(self, id: object, blocks: list[Json], *, failed: object = False) -> None:
        """It goes with its call, wherever the log has it. One without a call is kept as text."""
        if waiting := self._waiting.get(str(id)):
            waiting.pop(0).update({"content": blocks}, **({"is_error": True} if failed and blocks else {}))
        else:
            self.user(all_tagged("tool_result", blocks))

    def request(self, *, anthropic: bool = False) -> Json:
        """In the format in which the model is usually called: Messages for Claude, else Chat Completions."""
        last = self._turns[-1]
        if not last.heard and not any("content" in result for result in last.results.values()):
            last.results = {}  # nothing has answered the last reply yet
        for turn in self._turns:
            for result in turn.results.values():
                if "content" not in result:
                    result.update(content=text(NO_RESULT), is_error=True)
        anthropic = anthropic or "claude" in str(self.model).lower()
        body = self._messages() if anthropic else self._chat()
        return {k: v for k, v in ({"model": self.model} | body).items() if v or k == "messages"}

    def _unique(self, id: str) -> str:
        """Providers differ in the ids that they write and accept, and a user may switch between them."""
        numbers = count(len(self._ids))
        while id in self._ids or not re.fullmatch(r"[\w-]{1,64}", id, re.ASCII):
            id = f"call_{next(numbers)}"
        self._ids.add(id)
        return id

    def _messages(self) -> Json:
        messages = [
            {"role": role, "content": blocks}
            for turn in self._turns
            for role, blocks in (("assistant", turn.said), ("user", [*turn.results.values(), *turn.heard]))
            if blocks
        ]
        tools = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in self.tools
        ]
        return {"system": self.system, "tools": tools, "messages": messages}

    def _chat(self) -> Json:
        messages: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        for turn in self._turns:
            messages += [_chat_reply(turn.said)] if turn.said else []
            attached = []  # a tool's message takes only text
            for id, result in turn.results.items():
                messages.append({"role": "tool", "tool_call_id": id, "content": _joined(result["content"])})
                attached += [block for block in result["content"] if block["type"] != "text"]
            if heard := [*(attached and [*text("Attached media from tool result:"), *attached]), *turn.heard]:
                alone = len(heard) == 1 and heard[0].get("text")
                messages.append({"role": "user", "content": alone or list(map(_chat_block, heard))})
        return {
            "tools": [{"type": "function", "function": tool} for tool in self.tools],
            "messages": messages,
        }


def text(value: object) -> list[Json]:
    """Providers reject a blank text."""
    return [{"type": "text", "text": value}] if isinstance(value, str) and value.strip() else []


def tagged(tag: str, value: object) -> str:
    """Marks a text in the user's role as the client's. The tags are among those in `clients.py`."""
    return f"<{tag}>\n{value}\n</{tag}>"


def all_tagged(tag: str, blocks: list[Json]) -> list[Json]:
    return [block | {"text": tagged(tag, block["text"])} if "text" in block else block for block in blocks]


def thinking(value: object, signature: object = None) -> list[Json]:
    block = {"type": "thinking", "thinking": value or "", "signature": signature or ""}
    return [block] if value or signature else []


def call(id: object, name: object, arguments: object) -> list[Json]:
    given = arguments if isinstance(arguments, dict) else {"input": arguments} if arguments else {}
    return [{"type": "tool_use", "id": str(id), "name": str(name), "input": given}]


def media(mime: object, data: object) -> list[Json]:
    """`data` is base64 or a URL."""
    if not isinstance(data, str) or not data:
        return []
    data = data.partition(",")[2] if data.startswith("data:") else data
    linked = re.match(r"\w+://", data)
    source = {"type": "url", "url": data} if linked else {"type": "base64", "media_type": mime, "data": data}
    return [{"type": "image" if str(mime).startswith("image") else "document", "source": source}]


def _joined(blocks: list[Json], kind: str = "text") -> str:
    return "\n".join(block[kind] for block in blocks if block["type"] == kind)


def _chat_reply(blocks: list[Json]) -> Json:
    calls = [
        {
            "id": block["id"],
            "type": "function",
            "function": {"name": block["name"], "arguments": json.dumps(block["input"], ensure_ascii=False)},
        }
        for block in blocks
        if block["type"] == "tool_use"
    ]
    more: dict[str, Any] = {"reasoning_content": _joined(blocks, "thinking"), "tool_calls": calls}
    return {"role": "assistant", "content": _joined(blocks)} | {k: v for k, v in more.items() if v}


def _chat_block(block: Json) -> Json:
    if not (source := block.get("source")):
        return block
    url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
    if block["type"] == "image":
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"file_data": url} if "data" in source else {"file_url": url}}
