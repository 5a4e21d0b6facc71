"""Anthropic Messages, at Anthropic itself and on Vertex and Bedrock, and what Converse shares with it."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from backfold.providers import media
from backfold.providers.base import REASONING_NOTE, Api, Provider, RequestFields, Route, model_of, user_of
from backfold.providers.message import (
    Envelope,
    Marker,
    Media,
    Message,
    Part,
    loaded_by,
    marker_of,
    markers,
    merged,
    thinking_part,
)
from backfold.providers.models import claude_version, keeps_reasoning
from backfold.providers.openai import keeps_its_shape
from backfold.providers.plain import (
    Json,
    as_object,
    as_sent,
    dumps,
    expect,
    get,
    items,
    own,
    positive,
    without,
)
from backfold.providers.replies import TRANSFORMATIONS, Answer, Stream, UsageFields, stop_of, text_in
from backfold.text import regex

_THINKING = ("thinking", "redacted_thinking")
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_OWN_BLOCKS = (*_THINKING, *_CALLS, "tool_result", "image", "document", "compaction", "tool_addition")
_CLIENT_TOOLS = "custom|bash_|text_editor_|computer_|memory_|browser_"
_PASSES = ("message", "fallback_message")
_STATE_USAGE = ("message_start", "message_delta")
_PAGE = 2_000  # tokens for a page's text and its image
_TOKEN = "ANTHROPIC_AUTH_TOKEN"
_MOST_OUTPUT = 8192  # Nearly every model allows this many tokens.
_BETAS = "anthropic-beta"
_LOGIN_BETAS = ("oauth-", "claude-code-")
_NEED_NO_BETA = frozenset({"metadata", "service_tier", "inference_geo"})
_VERTEX = regex(r"/publishers/anthropic/models/(?!count-tokens:)([^/:]+):(?:rawPredict|streamRawPredict)$")
_BEDROCK = regex(r"/model/(.+)/invoke(?:-with-response-stream)?$")  # An ARN has slashes in it.


class AnthropicStream(Stream):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[object, Json] = {}
        self._usage: Json = {}
        self._stop: str | None = None

    def feed(self, event: Json) -> str:
        delta = own(event.get("delta"))
        match event.get("type"):
            case "message_start" | "message_delta":
                self._usage = _with_usage(self._usage, event)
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


class ClaudeProvider(Provider):
    """An API that serves Claude, which counts and thinks alike in all of them."""

    framing = (4, 4, 24)
    groups_results = True

    def media_tokens(self, item: Media, model: str) -> int:
        if not item.mime.startswith("image"):
            return _PAGE * media.pages(item)
        return min(
            media.patches(media.image_size(item), 28), 4_784 if claude_version(model) >= (4, 7) else 1_568
        )

    def tools_framing(self, model: str) -> int:
        return 500 if (4, 5) <= claude_version(model) < (4, 7) else 320

    def density(self, model: str) -> float:
        version = claude_version(model)
        if not any(version):  # Other makers' models are served in this format too.
            return 1.0
        return 1.5 if version >= (4, 7) else 1.15

    def drops_reasoning(self, request: Json) -> bool:
        return not keeps_reasoning(self.envelope(request).model)


class AnthropicProvider(ClaudeProvider):
    name = "anthropic"
    api = Api("https://api.anthropic.com", "ANTHROPIC_BASE_URL", ("ANTHROPIC_API_KEY", _TOKEN), _TOKEN)
    path = "/v1/messages"
    models_path = "/v1/models"
    window_field = "max_input_tokens"
    usage_fields = UsageFields(
        prompt=("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"),
        output=("output_tokens",),
        cached=("cache_read_input_tokens",),
        written=("cache_creation_input_tokens",),
        wrapper="message",
    )
    request_fields = RequestFields(
        known=(
            *("system", "output_config", "thinking", "stop_sequences", "cache_control"),
            *("inference_geo", "speed"),
        ),
        not_inherited="anthropicversion|previousmessageid|thread|compaction|fallbackcredittoken|mcpservers"
        "|container|taskbudget|speed|diagnostics",
        of_one_model=("anthropic_beta", "betas", "fallbacks"),
        rules=("inference_geo",),
    )
    overflow_words = ("prompt is too long: {tokens} tokens > {limit} maximum.",)
    history_fields = ("thread",)
    call_fields = ("input",)
    reply_field = "content"
    stream = AnthropicStream
    shares_gateways = True
    list_headers = (_BETAS,)
    header_arguments = (
        ("betas", _BETAS),
        ("user_profile_id", "anthropic-user-profile-id"),
        ("workspace_id", "anthropic-workspace-id"),
    )

    def claims(self, message: Json) -> bool:
        return "output_config" in message or any(
            get(block, "type") in _OWN_BLOCKS for block in items(message.get("content"))
        )

    def is_held(self, request: Json) -> bool:
        return bool(get(request, "thread", "type") == "continue")

    def envelope(self, request: Json) -> Envelope:
        model = model_of(request)
        return Envelope(
            model=model,
            system=[request.get("system") or None, get(request, "output_config", "format")],
            tools=request.get("tools") or None,
            output_limit=positive(request.get("max_tokens")),
            user=user_of(request),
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
            str(message.get("name") or ""),  # Only the adapters' translations have a name.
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
        if kind in _THINKING:
            return thinking_part(block.get("thinking"), block.get("signature"), block.get("data"))
        if kind in _CALLS:
            name, id = str(block.get("name") or ""), str(block.get("id") or "")
            program = str(get(block.get("caller"), "tool_id") or "")
            return Part("call", dumps(block.get("input", {})), name=name, id=id, program=program)
        if kind == "tool_result":
            return self._result(block, place)
        if kind in ("image", "document"):
            return media.named(self._source(block, place), block.get("title"))
        if kind == "compaction":
            return Part("other", str(block.get("content") or ""))
        part = super().read_block(block, place)
        if "tool_use_id" in block and kind != "text":  # a server tool's result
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
        return media.inline(str(mime), source.get("data"), source.get("url") or source.get("file_id"))

    def prompt_tokens(self, usage: Json, response: Json) -> int | None:
        if "input_tokens" not in usage:
            return None
        # Server tools add up the prompts of several passes. The first pass is the one that we sent,
        # but what they fetched stays in the conversation, so the last is the better anchor.
        passes = [entry for entry in items(usage.get("iterations")) if get(entry, "type") in _PASSES]
        if not passes and any(map(positive, own(usage.get("server_tool_use")).values())):
            return 0
        return self.usage_fields.prompt_in(own(passes[-1]) if passes else usage)

    def with_result(self, message: Any, slot: int, text: str) -> Json:
        block = own(get(message, "content", slot))
        return self.with_block(message, slot, markers(block) | block | {"content": text})

    def with_last_result(self, message: Any, slot: int, text: str) -> Json:
        block = without(get(message, "content", slot), "status")
        return self.with_result(self.with_block(message, slot, block), slot, text)

    def with_text(self, message: Any, text: str, marker: Marker | None = None) -> Json:
        # It always writes blocks, since clients switch between a string and a lone block from turn to turn.
        blocks = self.as_blocks(get(message, "content"))
        return super().with_text(own(message) | {"content": blocks}, text, marker)

    def without_reasoning(self, message: Any) -> Json:
        blocks = [block for block in items(get(message, "content")) if get(block, "type") not in _THINKING]
        if all(get(block, "type") == "fallback" for block in blocks):
            blocks.append(self.text_block(REASONING_NOTE))  # An empty message is rejected.
        return own(message) | {"content": blocks}

    def tool(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "input_schema": schema}

    def read_call(self, call: Any) -> Part:
        return self.read_block(own(call), "call")

    def tool_result(self, call: Any, text: str) -> Json:
        return {"type": "tool_result", "tool_use_id": get(call, "id"), "content": text}

    def summary_request(self, model: str, instructions: str, text: str, limit: int) -> Json:
        messages = [{"role": "user", "content": text}]
        return {"model": model, "system": instructions, "messages": messages, "max_tokens": limit}

    def takes_follow_up(self, request: Json) -> bool:
        kinds = (str(get(tool, "type") or "custom") for tool in items(request.get("tools")))
        return (
            get(request, "tool_choice", "type") in (None, "auto", "none")
            and not (get(request, "output_config", "format") or request.get("output_format"))
            and not (request.get("mcp_servers") or request.get("container"))
            and all(re.match(_CLIENT_TOOLS, kind) for kind in kinds)
        )

    def follow_up(self, request: Json, text: str, limit: int) -> Json:
        *earlier, last = request["messages"]
        # No user message may follow a system message.
        ending = [self.with_text(last, text)] if last["role"] == "system" else [last, self.user_message(text)]
        body = as_sent(request, "stop_sequences", "thread", "fallback_credit_token", "diagnostics", "betas")
        thinking = positive(get(request, "thinking", "budget_tokens"))
        return body | {"messages": [*earlier, *ending], "max_tokens": max(limit, thinking + 1)}

    def headers(self, key: str) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})

    def headers_for_another_model(self, headers: dict[str, str], body: Json) -> dict[str, str]:
        """Another model may refuse the agent's betas, so it gets only those that the call may need.

        A login's token is accepted only with the login's betas, and an unknown field may depend on any beta.
        """
        betas = [beta.strip() for beta in headers.get(_BETAS, "").split(",")]
        if {name for name, value in body.items() if value is not None} <= _NEED_NO_BETA:
            needed = ",".join(beta for beta in betas if beta.startswith(_LOGIN_BETAS))
        else:  # Only the beta for a larger window is known to be of no use.
            needed = ",".join(beta for beta in betas if not re.match(r"context-\d", beta))
        return headers | {_BETAS: needed} if needed else without(headers, _BETAS)

    def answer(self, response: Json) -> Answer:
        blocks = items(response.get("content"))
        calls = any(get(block, "type") in _CALLS for block in blocks)
        return Answer(text_in(blocks), stop_of(response.get("stop_reason")), calls)

    def output_limit(self, window: int) -> int:
        return max(1, min(_MOST_OUTPUT, window // 8))

    def turn_request(
        self, model: str, system: str, tools: list[Json], messages: list[Json], window: int
    ) -> Json:
        body = {"model": model, "system": system, "messages": list(messages), "tools": tools}
        if messages and (blocks := items(messages[-1]["content"])):
            marked = blocks[-1] | {"cache_control": {"type": "ephemeral"}}  # Nothing is cached without it.
            body["messages"] = [*messages[:-1], self.with_block(messages[-1], -1, marked)]
        return body | {"max_tokens": self.output_limit(window)}

    def said(self, response: Json, model: str) -> tuple[list[Json], list[Json]]:
        blocks = [
            block
            for block in items(response.get("content"))
            if get(block, "type") != "text" or block["text"].strip()  # Blank text is rejected.
        ]
        calls = [block for block in blocks if get(block, "type") == "tool_use"]
        return [{"role": "assistant", "content": blocks}], calls

    def route(self, path: str, query: Container[str]) -> Route | None:
        if vertex := _VERTEX.search(path):
            return VertexRoute(self, vertex[1], cloud="vertex")
        if bedrock := _BEDROCK.search(path):
            return BedrockRoute(self, bedrock[1], cloud="bedrock", late_errors=path.endswith("-stream"))
        return super().route(path, query)

    def error_body(self, status: int, message: str, code: str | None) -> Json:
        kind = "api_error" if status >= 500 else "invalid_request_error"
        if status == 413:
            kind = "request_too_large"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def with_usage(self, earlier: Json, event: Json) -> Json:
        return _with_usage(earlier, event) if event.get("type") in _STATE_USAGE else event


class _CloudRoute(Route):
    """A cloud names the model in the path and the version in the body, and has no list of models."""

    def summary_body(self, original: Json, body: Json) -> Json:
        """The path decides whether the answer is a stream, and a summary's says that it is not."""
        return {"anthropic_version": original.get("anthropic_version")} | without(body, "model", "stream")

    def models_paths(self, path: str, model: str) -> list[str]:
        return []


class VertexRoute(_CloudRoute):
    def summary_path(self, path: str, form: Provider, model: str, *, own: bool = False) -> str | None:
        return f"{_VERTEX.sub('', path)}/publishers/anthropic/models/{quote(model, safe='@')}:rawPredict"


class BedrockRoute(_CloudRoute):
    def is_foreign(self, body: Json) -> bool:
        """Bedrock has one route for all makers' models, and each maker has its own body."""
        return "anthropic_version" not in body

    def summary_path(self, path: str, form: Provider, model: str, *, own: bool = False) -> str | None:
        return f"{_BEDROCK.sub('', path)}/model/{quote(model, safe=':')}/invoke"

    def error(self, status: int, message: str, code: str | None = None) -> Json:
        return super().error(status, message, code) | {"message": message}  # AWS's SDKs look for it here.


def _with_usage(earlier: Json, event: Json) -> Json:
    """A stream states its usage in `message_start`, and each `message_delta` overwrites part of it."""
    usage = own(get(event, "message", "usage") or event.get("usage"))
    fresh = {name: value for name, value in usage.items() if value is not None}
    changes = get(event, "message", TRANSFORMATIONS) or event.get(TRANSFORMATIONS)
    return (
        earlier
        | {"usage": own(earlier.get("usage")) | fresh}
        | ({TRANSFORMATIONS: changes} if changes else {})
    )


def _spend(request: Json, tokens: int) -> Json:
    """The request with these tokens taken off its task budget."""
    config = own(request["output_config"])
    budget = own(config["task_budget"])
    left = positive(budget.get("total") if budget.get("remaining") is None else budget["remaining"])
    if not left:
        return request
    budget["remaining"] = max(left - tokens, 1)
    return request | {"output_config": config | {"task_budget": budget}}


def binds_reasoning(model: str) -> bool:
    """Whether thinking is bound to its prefix. A model that this misses is learned from its first error."""
    return claude_version(model) >= ((5, 1) if re.search("fable|mythos", model) else (5, 5))
