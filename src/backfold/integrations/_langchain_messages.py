"""LangChain's messages, in the standard blocks or in any provider's own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from backfold.integrations import _translator as build
from backfold.integrations._translator import BlockTranslator, Json
from backfold.providers.message import loaded_by, names_of
from backfold.providers.plain import get

_REASONING = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_CALLS = ("tool_use", "tool_call", "function_call", "custom_tool_call", "invalid_tool_call")
_MEDIA = ("image", "image_url", "input_image", "audio", "input_audio", "video", "file", "input_file", "media")


class Messages(BlockTranslator):
    def read(self, source: BaseMessage) -> tuple[str, list[Json]]:
        blocks = [_block(piece) for piece in _pieces(source)]
        if isinstance(source, ToolMessage):
            return "user", [build.result(source.tool_call_id, blocks, failed=source.status == "error")]
        if isinstance(source, AIMessage):
            if thought := source.additional_kwargs.get("reasoning_content"):
                blocks.append(build.thinking(thought))
            calls: list[Any] = [*source.tool_calls, *source.invalid_tool_calls]
            return "assistant", blocks + [build.call(c.get("id"), c["name"], c["args"]) for c in calls]
        role = "system" if isinstance(source, SystemMessage) else getattr(source, "role", "user")
        return {"system": "system", "developer": "system", "assistant": "assistant"}.get(role, "user"), blocks

    def loads(self, source: BaseMessage) -> Sequence[str]:
        if isinstance(source, ToolMessage):
            # `ToolSearchMiddleware` either binds what it found, or has the schemas only in this result.
            searched = source.name == "tool_search" or source.text.startswith("Found tools")
            bound = source.text.startswith("Found tools, now available")
            found = source.artifact if searched and not bound and isinstance(source.artifact, list) else ()
            return [name for name in found if isinstance(name, str)]
        # The standard block around a provider's own search.
        results = (piece for piece in _pieces(source) if get(piece, "type") == "server_tool_result")
        outputs = [get(result, "output") for result in results]
        return [*loaded_by(outputs), *(name for output in outputs for name in names_of(get(output, "tools")))]

    def edited(self, source: BaseMessage, before: list[Json], after: list[Json]) -> BaseMessage:
        content: str | list[Any]
        if isinstance(source, ToolMessage):
            content = after[0]["content"]
        elif isinstance(source, HumanMessage) and isinstance(source.content, str):
            content = build.joined(after)
        else:
            pieces = build.merged(_pieces(source), before, after)
            content = [build.text(piece) if isinstance(piece, str) else piece for piece in pieces]
        # The only edit to a model's message is to remove its reasoning, which a gateway keeps here.
        others = {k: v for k, v in source.additional_kwargs.items() if not k.startswith("reasoning_")}
        return source.model_copy(update={"content": content or "", "additional_kwargs": others})

    def user_message(self, text: str) -> HumanMessage:
        return HumanMessage(text)


def _pieces(message: BaseMessage) -> list[Any]:
    return message.content if isinstance(message.content, list) else [message.content] * bool(message.content)


def _block(piece: str | Json) -> Json:
    if isinstance(piece, str):
        return build.text(piece)
    kind = piece.get("type")
    if kind == "non_standard":
        return _block(piece["value"])
    if kind in ("text", "input_text", "text-plain") and isinstance(piece.get("text"), str):
        return build.text(piece["text"])
    if kind in _CALLS:  # `tool_calls` holds the whole call; a streamed block has only fragments
        return build.text("")
    if kind in _REASONING:
        return _reasoning(piece)
    if kind in _MEDIA and "source" not in piece:
        return _media(piece)
    # Cache markers move from turn to turn, and stay on the framework's own blocks.
    return {"type": "other"} | {key: value for key, value in piece.items() if key != "cache_control"}


def _reasoning(piece: Json) -> Json:
    found = _flat(piece, "extras") | _flat(piece, "reasoning_content")
    summary = "\n".join(part.get("text", "") for part in found.get("summary") or ())
    words = found.get("thinking") or found.get("reasoning") or found.get("text") or summary
    return build.thinking(words, found.get("encrypted_content") or found.get("data"))


def _flat(piece: Json, field: str) -> Json:
    return piece | piece[field] if isinstance(piece.get(field), dict) else piece


def _media(piece: Json) -> Json:
    kind = piece["type"]
    found = _flat(piece, kind)  # OpenAI nests the fields under the type's name
    mime = found.get("mime_type") or ("image" if "image" in kind else kind)
    places = (found.get(key) for key in ("url", "image_url", "file_data", "file_url", "file_uri", "file_id"))
    url = next((place for place in places if isinstance(place, str)), "")
    return build.media(mime, found.get("base64") or found.get("data") or "", url)
