"""Amazon Bedrock's Converse, as boto3's parameters or as the body on the wire."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any
from urllib.parse import quote

from backfold.errors import InvalidRequestError
from backfold.providers import media
from backfold.providers.anthropic import Anthropic, binds_reasoning
from backfold.providers.base import Format, as_sent, merged, own, unknown, without_refused
from backfold.providers.message import Answer, Api, Envelope, Marker, Media, Message, Part
from backfold.providers.plain import Json, dumps, expect, get, items, positive
from backfold.providers.stops import stop_of

_CLAUDE = Anthropic()  # a model counts and thinks alike in either format
_POINT = "cachePoint"  # a cache marker, which is a block of its own here
_MEDIA = ("image", "document", "video", "audio")
_BLOCKS = frozenset(
    {*_MEDIA, _POINT, "text", "toolUse", "toolResult", "reasoningContent", "guardContent", "citationsContent"}
)
_TEXT_FILES = ("txt", "md", "csv", "html")
_PROMPT = ("inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens")


class Converse(Format):
    name = "converse"
    api = Api(
        "https://bedrock-runtime.{region}.amazonaws.com",
        "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
        ("AWS_BEARER_TOKEN_BEDROCK",),
    )
    list_field = "messages"
    roles = {"system": "system", "user": "user", "assistant": "model"}  # noqa: RUF012
    framing = Anthropic.framing

    def claims(self, message: Json) -> bool:
        blocks = map(own, items(message.get("content")))
        return any("toolUse" in block or "toolResult" in block for block in blocks)

    def is_shown_by(self, body: Json, messages: Sequence[Json]) -> bool:
        """Frameworks put its texts and cache points into other formats, so one of those proves nothing."""
        if "modelId" in body or any(map(self.claims, messages)):
            return True
        blocks = (own(block) for message in messages for block in message["content"])
        return all(map(_has_no_types, messages)) and any(not _BLOCKS.isdisjoint(block) for block in blocks)

    def envelope(self, request: Json) -> Envelope:
        model = _model(request)
        return Envelope(
            model=model,
            system=[_without_points(request.get("system")), get(request, "outputConfig", "textFormat")],
            tools=_without_points(get(request, "toolConfig", "tools")) or None,
            output_limit=positive(get(request, "inferenceConfig", "maxTokens")),
            binds_reasoning=binds_reasoning(model),
            # A bare list does not say how its model thinks.
            needs_lead=not request or get(_thinking(request), "type") == "enabled",
        )

    def read(self, message: Any, place: str) -> Message:
        role = self.role(expect(message, dict, place), place)
        blocks = expect(message.get("content"), list, f"{place}.content")
        parts = [p for p in self.read_content(blocks, f"{place}.content") if _POINT not in blocks[p.slot]]
        for part in parts:  # a result in the model's own message is a server tool's
            part.fixed = part.kind == "result" and role == "model"
        return Message(
            role,
            parts,
            _point_in(blocks),
            signed=any(part.kind == "reasoning" for part in parts),
            follower=role == "model",
            settings=role == "system" and any(part.kind != "text" for part in parts),
        )

    def read_block(self, block: Json, place: str) -> Part:
        if "type" in block:
            raise InvalidRequestError(f"{place}: a Converse block has no 'type', so this is another format")
        if "text" in block:
            return Part("text", expect(block["text"], str, f"{place}.text"))
        kind = next((name for name in block if name in _BLOCKS), None)
        if kind is None:
            return Part("text", dumps(block["json"])) if "json" in block else unknown(block)
        inner = expect(block[kind], dict, place := f"{place}.{kind}")
        match kind:
            case "toolUse":
                return self.read_call(inner)
            case "toolResult":
                content = expect(inner.get("content"), list, f"{place}.content")
                part = self.read_result(content, inner.get("toolUseId"), f"{place}.content")
                part.failed = inner.get("status") == "error"
                return part
            case "reasoningContent":
                return _reasoning(inner, place)
            case "guardContent" if "text" in inner:
                return Part("text", expect(get(inner, "text", "text"), str, f"{place}.text.text"))
            case "guardContent" if "image" in inner:
                return self._media("image", own(inner["image"]), place)
            case "citationsContent":
                return Part("text", merged(self.read_content(inner.get("content"), place), "").text)
        return self._media(kind, inner, place) if kind in _MEDIA else unknown(block)

    def _media(self, kind: str, inner: Json, place: str) -> Part:
        source, spelling = own(inner.get("source")), inner.get("format")
        if text := source.get("text") or source.get("content"):
            return Part("media", merged(self.read_content(text, f"{place}.source"), "").text)
        family = kind if kind != "document" else "text" if spelling in _TEXT_FILES else "application"
        data = bytes(data) if isinstance(data := source.get("bytes"), bytearray) else data
        where = str(get(source, "s3Location", "uri") or "")
        return media.as_part(
            Media(f"{family}/{spelling}", data if isinstance(data, str | bytes) else "", where)
        )

    def media_tokens(self, item: Media, model: str) -> int:
        if item.mime.startswith(("audio", "video")):
            return round(media.seconds(item) * (32 if item.mime.startswith("audio") else 290))
        return _CLAUDE.media_tokens(item, model)

    def tools_framing(self, model: str) -> int:
        return _CLAUDE.tools_framing(model)

    def density(self, model: str) -> float:
        return _CLAUDE.density(model)

    def prompt_tokens(self, response: Json) -> int | None:
        usage = own(get(response, "metadata", "usage") or response.get("usage")) or response
        return sum(positive(usage.get(name)) for name in _PROMPT) if "inputTokens" in usage else None

    def text_block(self, text: str) -> Json:
        return {"text": text}

    def with_result(self, message: Any, slot: int, text: str) -> Json:
        result = own(get(message, "content", slot, "toolResult")) | {"content": [self.text_block(text)]}
        return self.with_block(message, slot, {"toolResult": result})

    def with_text(self, message: Any, text: str, marker: Marker | None = None) -> Json:
        added = [self.text_block(text), *([dict([marker])] if marker else [])]
        return own(message) | {"content": [*items(get(message, "content")), *added]}

    def with_words(self, message: Any, slot: int, text: str) -> Any:
        if guarded := get(message, "content", slot, "guardContent", "text"):
            return self.with_block(message, slot, {"guardContent": {"text": own(guarded) | {"text": text}}})
        return self.with_block(message, slot, self.text_block(text))

    def without_tail(self, message: Any, slot: int, length: int) -> tuple[Json, Marker | None]:
        blocks = items(get(message, "content"))
        text = get(blocks[slot], "text")
        text = text if isinstance(text, str) else get(blocks[slot], "guardContent", "text", "text") or ""
        if (rest := text[:-length].removesuffix("\n\n")).strip():
            return self.with_words(message, slot, rest), None
        marker = _point_in(blocks[slot + 1 : slot + 2])
        del blocks[slot : slot + (2 if marker else 1)]
        return own(message) | {"content": blocks}, marker

    def without_reasoning(self, message: Any) -> Json:
        blocks = [block for block in items(get(message, "content")) if not get(block, "reasoningContent")]
        filler = [] if _without_points(blocks) else [self.text_block("[Reasoning omitted]")]
        return own(message) | {"content": [*filler, *blocks]}

    def without_markers(self, message: Any) -> Any:
        blocks = get(message, "content")
        return own(message) | {"content": _without_points(blocks)} if _point_in(blocks) else message

    def finish(self, request: Json, messages: Sequence[Any]) -> Json:
        """Some models insist that the roles alternate, and a carried message can break that."""
        if _repeats_a_role(messages) and not _repeats_a_role(items(request.get("messages"))):
            messages = [_joined(list(run)) for _, run in groupby(messages, lambda one: get(one, "role"))]
        return request | {"messages": messages}

    def tool(self, name: str, description: str, schema: Json) -> Json:
        return {"toolSpec": {"name": name, "description": description, "inputSchema": {"json": schema}}}

    def read_call(self, call: Any) -> Part:
        use = own(get(call, "toolUse") or call)
        name, id = str(use.get("name") or ""), str(use.get("toolUseId") or "")
        return Part("call", dumps(use.get("input", {})), name=name, id=id)

    def tool_result(self, call: Any, text: str) -> Json:
        content = [self.text_block(text if text.strip() else "(no output)")]  # a blank text is rejected
        return {"toolResult": {"toolUseId": self.read_call(call).id, "content": content}}

    def summary_call(self, model: str, instructions: str, text: str, limit: int) -> tuple[str, Json]:
        return f"/model/{quote(model, safe='')}/converse", {
            "system": [self.text_block(instructions)],
            "messages": [self.user_message(text)],
            "inferenceConfig": {"maxTokens": limit},
        }

    def respell(self, body: Json, complaint: str) -> Json | None:
        if "system" in body and "support system messages" in complaint:
            first, *rest = body["messages"]
            opening = first | {"content": [*body["system"], *first["content"]]}
            return {k: v for k, v in body.items() if k != "system"} | {"messages": [opening, *rest]}
        if "inferenceConfig" in body and "maximum tokens you requested exceeds" in complaint:
            return {k: v for k, v in body.items() if k != "inferenceConfig"}  # the default is the maximum
        return without_refused(body, complaint)

    def takes_follow_up(self, request: Json) -> bool:
        """Few of the other models have a cache, and some refuse text beside tool results."""
        config = own(request.get("toolConfig"))
        return (
            "claude" in _model(request)
            and own(config.get("toolChoice")).keys() <= {"auto"}
            and not any(get(tool, "systemTool") for tool in items(config.get("tools")))
            and not (get(request, "outputConfig", "textFormat") or request.get("guardrailConfig"))
        )

    def drops_reasoning(self, model: str) -> bool:
        return _CLAUDE.drops_reasoning(model)

    def cut_short(self, request: Json, length: int) -> Json:
        *kept, last = request["messages"][:length]
        marker = _point_in([block for later in request["messages"][length:] for block in later["content"]])
        if marker and not _point_in(last["content"][-1:]):
            last = last | {"content": [*last["content"], dict([marker])]}
        return request | {"messages": [*kept, last]}

    def follow_up(self, request: Json, text: str, limit: int) -> Json:
        *earlier, last = request["messages"]
        config = {k: v for k, v in own(request.get("inferenceConfig")).items() if k != "stopSequences"}
        config["maxTokens"] = max(limit, positive(get(_thinking(request), "budget_tokens")) + 1)
        messages = [*earlier, self.with_text(last, text)]
        return as_sent(request, "model modelId") | {"messages": messages, "inferenceConfig": config}

    def answer(self, response: Json) -> Answer:
        blocks = items(get(response, "output", "message", "content"))
        text = "".join(get(block, "text") or "" for block in blocks)
        return Answer(text, stop_of(response.get("stopReason")), any(get(b, "toolUse") for b in blocks))


def _model(request: Json) -> str:
    model = request.get("modelId") or request.get("model")  # the relay adds the one that a path names
    return model if isinstance(model, str) else ""


def _thinking(request: Json) -> Any:
    fields = request.get("additionalModelRequestFields")
    return get(fields, "thinking") or get(fields, "reasoning_config")


def _reasoning(inner: Json, place: str) -> Part:
    sealed = inner.get("redactedContent")
    block = {
        "type": "thinking",
        "thinking": get(inner, "reasoningText", "text"),
        "signature": get(inner, "reasoningText", "signature"),
        "data": b64encode(sealed).decode() if isinstance(sealed, bytes) else sealed,
    }
    return _CLAUDE.read_block(block, place)


def _has_no_types(message: Json) -> bool:
    content = message.get("content")
    return isinstance(content, list | tuple) and not any("type" in own(block) for block in content)


def _point_in(blocks: Any) -> Marker | None:
    return next(((_POINT, point) for block in items(blocks) if (point := get(block, _POINT))), None)


def _without_points(blocks: Any) -> list[Any]:
    return [block for block in items(blocks) if not get(block, _POINT)]


def _repeats_a_role(messages: Sequence[Any]) -> bool:
    return any(get(one, "role") == get(other, "role") for one, other in pairwise(messages))


def _joined(run: list[Any]) -> Any:
    blocks = [block for message in run for block in items(get(message, "content"))]
    return own(run[0]) | {"content": blocks} if run[1:] else run[0]
