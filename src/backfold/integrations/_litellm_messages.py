"""LiteLLM's chat messages for Claude. They carry signed thinking, for which Chat Completions has no rules."""

from __future__ import annotations

from typing import Any

from backfold.integrations import _translator as build
from backfold.integrations._translator import BlockTranslator, Json
from backfold.providers.plain import fields, get, items


class ClaudeChat(BlockTranslator):
    def read(self, source: Any) -> tuple[str, list[Json]]:
        message = fields(source) or {}
        role, blocks = message.get("role"), [_block(piece) for piece in _pieces(message)]
        if role == "tool":
            return "user", [build.result(message.get("tool_call_id"), blocks)]
        if role != "assistant":
            return "system" if role in ("system", "developer") else "user", blocks
        calls = [
            build.call(get(call, "id"), get(call, "function", "name"), get(call, "function", "arguments"))
            for call in items(message.get("tool_calls"))
        ]
        return "assistant", [*map(_block, items(message.get("thinking_blocks"))), *blocks, *calls]

    def edited(self, source: Any, before: list[Json], after: list[Json]) -> Json:
        message = dict(fields(source) or {})
        if message["role"] == "tool":
            return message | {"content": after[0]["content"]}
        thoughts = items(message.get("thinking_blocks"))
        pieces = build.merged([*thoughts, *_pieces(message)], before, after)
        content = [piece for piece in pieces if not any(piece is thought for thought in thoughts)]
        if len(pieces) - len(content) < len(thoughts):
            # LiteLLM would send the thinking from any of these copies.
            copies = ("thinking_blocks", "reasoning_content", "provider_specific_fields")
            message = {name: value for name, value in message.items() if name not in copies}
        blocks = [build.text(piece) if isinstance(piece, str) else piece for piece in content]
        return message | {"content": blocks or None}

    def user_message(self, text: str) -> Json:
        return {"role": "user", "content": text}


def _pieces(message: Json) -> list[Any]:
    content = message.get("content")
    return [content] if content and isinstance(content, str) else items(content)


def _block(piece: Any) -> Json:
    if isinstance(piece, str):
        return build.text(piece)
    block = fields(piece) or {}
    match block.get("type"):
        case "text":
            return build.text(block.get("text") or "")
        case "thinking" | "redacted_thinking":
            return build.thinking(block.get("thinking"), block.get("data"))
        case "image_url":
            return build.media("image", url=str(get(block, "image_url", "url") or block.get("image_url")))
        case "file":
            return build.media(
                "file", url=str(get(block, "file", "file_data") or get(block, "file", "file_id"))
            )
    # Cache markers move from turn to turn, and stay on the caller's own blocks.
    return {"type": "other"} | {key: value for key, value in block.items() if key != "cache_control"}
