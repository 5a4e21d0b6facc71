"""Anthropic Messages."""

from __future__ import annotations

import re
from typing import Any

from msgspec.structs import replace

from backfold.providers import media
from backfold.providers.base import Format, as_sent, marker_of, markers, merged, own, sealed_tokens, unknown
from backfold.providers.loading import loaded_by
from backfold.providers.message import Answer, Api, Envelope, Marker, Media, Message, Part
from backfold.providers.openai import keeps_its_shape, model_of, user_of
from backfold.providers.plain import Json, dumps, expect, get, items, positive
from backfold.providers.stops import stop_of

_THINKING = ("thinking", "redacted_thinking")
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_OWN_BLOCKS = (*_THINKING, *_CALLS, "tool_result", "image", "document", "compaction", "tool_addition")
_CLIENT_TOOLS = "custom|bash_|text_editor_|computer_|memory_|browser_"
_PASSES = ("message", "fallback_message")
_PAGE = 2_000  # its text and its image
_TOKEN = "ANTHROPIC_AUTH_TOKEN"


class Anthropic(Format):
    name = "anthropic"
    api = Api("https://api.anthropic.com", "ANTHROPIC_BASE_URL", ("ANTHROPIC_API_KEY", _TOKEN), _TOKEN)
    list_field = "messages"
    roles = {"system": "system", "user": "user", "assistant": "model"}  # noqa: RUF012
    framing = (4, 4, 24)
    header_arguments = (
        ("betas", "anthropic-beta"),
        ("user_profile_id", "anthropic-user-profile-id"),
        ("workspace_id", "anthropic-workspace-id"),
    )

    def claims(self, message: Json) -> bool:
        return "output_config" in message or any(
            get(block, "type") in _OWN_BLOCKS for block in items(message.get("content"))
        )

    def envelope(self, request: Json) -> Envelope:
        model = model_of(request)
        return Envelope(
            model=model,
            system=[request.get("system") or None, get(request, "output_config", "format")],
            tools=request.get("tools") or None,
            output_limit=positive(request.get("max_tokens")),
            user=user_of(request),
            server_held=get(request, "thread", "type") == "continue",
            binds_reasoning=binds_reasoning(model),
            # A bare list does not say how its model thinks.
            needs_lead=not request or get(request, "thinking", "type") == "enabled",
            spend=_spend if get(request, "output_config", "task_budget") else None,
        )

    def read(self, message: Any, place: str) -> Message:
        role = self.role(expect(message, dict, place), place)
        content = message.get("content")
        parts = self.read_content(content, f"{place}.content")
        kinds = [block.get("type") for block in items(content)]
        settings = bool(message.get("output_config")) or any(kind != "text" for kind in kinds)
        # The adapters' translations name the tools that a framework's own search found.
        if found := tuple(map(str, items(message.get("backfold_loads")))):
            parts = [replace(part, fixed=True) if part.kind == "result" else part for part in parts]
        return Message(
            role,
            parts,
            marker_of(message),
            str(message.get("name") or ""),  # the adapters' translations have one
            signed=any(kind in _THINKING for kind in kinds),
            follower=role == "model",
            settings=role == "system" and settings,
            expired=message.get("clear_at") == "next_user_message",
            # A compaction block with no content is one that failed, and the server skips it.
            compaction=any(b.get("type") == "compaction" and b.get("content") for b in items(content)),
            loads=found or loaded_by(content),
        )

    def read_block(self, block: Json, place: str) -> Part:
        kind = block.get("type")
        if kind == "text":
            return Part("text", expect(block.get("text"), str, f"{place}.text"))
        if kind in _THINKING:
            hidden = sealed_tokens(block.get("data")) or _signed_tokens(block.get("signature"))
            return Part("reasoning", str(block.get("thinking") or ""), hidden=hidden)
        if kind in _CALLS:
            name, id = str(block.get("name") or ""), str(block.get("id") or "")
            program = str(get(block.get("caller"), "tool_id") or "")
            return Part("call", dumps(block.get("input", {})), name=name, id=id, program=program)
        if kind == "tool_result":
            return self._result(block, place)
        if kind in ("image", "document"):
            return self._source(block, place)
        if kind == "compaction":
            return Part("other", str(block.get("content") or ""))
        part = unknown(block)
        if "tool_use_id" in block:  # a server tool's result
            part.kind, part.id, part.fixed = "result", str(block["tool_use_id"]), True
        return part

    def _result(self, block: Json, place: str) -> Part:
        content, status = block.get("content"), block.get("status")
        part = self.read_result(content, block.get("tool_use_id"), f"{place}.content")
        part.failed, part.fixed = bool(block.get("is_error")), keeps_its_shape(content)
        part.stays_open = status == "running"
        return replace(part, failed=True, keyed=part) if status == "failed" else part

    def _source(self, block: Json, place: str) -> Part:
        source = own(block.get("source"))
        if source.get("type") == "text":
            return Part("media", str(source.get("data") or ""))
        if source.get("type") == "content":
            inner = merged(self.read_content(source.get("content"), f"{place}.source.content"), "")
            return Part("media", inner.text, media=inner.media)
        mime = source.get("media_type") or ("image" if block["type"] == "image" else "application/pdf")
        data = source.get("data")
        where = str(source.get("url") or source.get("file_id") or "")
        return media.as_part(Media(str(mime), data if isinstance(data, str | bytes) else "", where))

    def media_tokens(self, item: Media, model: str) -> int:
        if not item.mime.startswith("image"):
            return _PAGE * media.pages(item)
        return min(media.patches(media.image_size(item), 28), 4_784 if _version(model) >= (4, 7) else 1_568)

    def tools_framing(self, model: str) -> int:
        return 500 if (4, 5) <= _version(model) < (4, 7) else 320

    def density(self, model: str) -> float:
        version = _version(model)  # other makers' models are served in this format too
        return 1.5 if version >= (4, 7) else 1.15 if any(version) else 1.0

    def prompt_tokens(self, response: Json) -> int | None:
        response = own(response.get("message")) or response  # a `message_start` event
        usage = own(response.get("usage")) or response
        if "input_tokens" not in usage:
            return None
        # Server tools add up the prompts of several passes. The first pass is the one that we sent,
        # but what they fetched stays in the conversation, so the last is the better anchor.
        passes = [entry for entry in items(usage.get("iterations")) if get(entry, "type") in _PASSES]
        if not passes and any(map(positive, own(usage.get("server_tool_use")).values())):
            return 0
        usage = own(passes[-1]) if passes else usage
        names = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
        return sum(positive(usage.get(name)) for name in names)

    def with_result(self, message: Any, slot: int, text: str) -> Json:
        block = own(get(message, "content", slot))
        return self.with_block(message, slot, markers(block) | block | {"content": text})

    def with_last_result(self, message: Any, slot: int, text: str) -> Json:
        block = own(get(message, "content", slot))
        block.pop("status", None)
        return self.with_result(self.with_block(message, slot, block), slot, text)

    def with_text(self, message: Any, text: str, marker: Marker | None = None) -> Json:
        # Always blocks, since clients switch between a string and a lone block from turn to turn.
        content = get(message, "content")
        blocks = [self.text_block(content)] if content and isinstance(content, str) else items(content)
        return super().with_text(own(message) | {"content": blocks}, text, marker)

    def without_reasoning(self, message: Any) -> Json:
        blocks = [block for block in items(get(message, "content")) if get(block, "type") not in _THINKING]
        if all(get(block, "type") == "fallback" for block in blocks):
            blocks.append(self.text_block("[Reasoning omitted]"))  # an empty message is rejected
        return own(message) | {"content": blocks}

    def tool(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "input_schema": schema}

    def read_call(self, call: Any) -> Part:
        return self.read_block(own(call), "call")

    def tool_result(self, call: Any, text: str) -> Json:
        return {"type": "tool_result", "tool_use_id": get(call, "id"), "content": text}

    def summary_call(self, model: str, instructions: str, text: str, limit: int) -> tuple[str, Json]:
        messages = [{"role": "user", "content": text}]
        return "/v1/messages", {
            "model": model,
            "system": instructions,
            "messages": messages,
            "max_tokens": limit,
        }

    def takes_follow_up(self, request: Json) -> bool:
        kinds = (str(get(tool, "type") or "custom") for tool in items(request.get("tools")))
        return (
            get(request, "tool_choice", "type") in (None, "auto", "none")
            and not (get(request, "output_config", "format") or request.get("output_format"))
            and not (request.get("mcp_servers") or request.get("container"))
            and all(re.match(_CLIENT_TOOLS, kind) for kind in kinds)
        )

    def drops_reasoning(self, model: str) -> bool:
        return _version(model) < ((4, 5) if "opus" in model else (4, 6))

    def follow_up(self, request: Json, text: str, limit: int) -> Json:
        *earlier, last = request["messages"]
        # No user message may follow a system message.
        ending = [self.with_text(last, text)] if last["role"] == "system" else [last, self.user_message(text)]
        body = as_sent(request, "stop_sequences thread fallback_credit_token diagnostics betas")
        thinking = positive(get(request, "thinking", "budget_tokens"))
        return body | {"messages": [*earlier, *ending], "max_tokens": max(limit, thinking + 1)}

    def headers(self, key: str) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})

    def answer(self, response: Json) -> Answer:
        text = "".join(get(block, "text") or "" for block in items(response.get("content")))
        calls = any(get(block, "type") in _CALLS for block in items(response.get("content")))
        return Answer(text, stop_of(response.get("stop_reason")), calls)


def _spend(request: Json, tokens: int) -> Json:
    config = own(request["output_config"])
    budget = own(config["task_budget"])
    left = positive(budget.get("total") if budget.get("remaining") is None else budget["remaining"])
    if not left:
        return request
    return request | {
        "output_config": config | {"task_budget": budget | {"remaining": max(left - tokens, 1)}}
    }


def _signed_tokens(signature: Any) -> int:
    """A signature is base64 of the whole thinking, however little of it is shown, and a small envelope."""
    return max(0, (len(signature) * 3 // 4 - 175) * 2 // 9) if isinstance(signature, str) else 0


def _version(model: str) -> tuple[int, int]:
    """(4, 5) for claude-sonnet-4-5-20250929, and (0, 0) for a model that is not Claude."""
    found = re.search(r"claude-(?:[a-z]+-)?(\d+)(?:[-.](\d{1,2})(?!\d))?", model)
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def binds_reasoning(model: str) -> bool:
    """Whether thinking is bound to its prefix. A model that this misses is learned from its first error."""
    return _version(model) >= ((5, 1) if re.search("fable|mythos", model) else (5, 5))
