"""Amazon Bedrock's Converse, as boto3's parameters or as the body on the wire."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence
from itertools import groupby, pairwise
from typing import Any
from urllib.parse import quote

from backfold.errors import InvalidRequestError
from backfold.providers import media
from backfold.providers.anthropic import ClaudeProvider, binds_reasoning
from backfold.providers.base import REASONING_NOTE, Api, Provider, RequestFields, Route, without_refused
from backfold.providers.message import Envelope, Marker, Media, Message, Part, merged, thinking_part, unknown
from backfold.providers.plain import (
    Json,
    as_object,
    as_sent,
    as_text,
    dumps,
    expect,
    get,
    items,
    own,
    positive,
    without,
)
from backfold.providers.replies import Answer, Stream, UsageFields, stop_of, text_in

ROUTE = re.compile(r"/model/(.+)/converse(?:-stream)?$")  # An ARN has slashes in it.

_POINT = "cachePoint"  # a cache marker, which is a block of its own here
_MEDIA = ("image", "document", "video", "audio")
_BLOCKS = frozenset(
    {*_MEDIA, _POINT, "text", "toolUse", "toolResult", "reasoningContent", "guardContent", "citationsContent"}
)
_TEXT_FILES = ("txt", "md", "csv", "html")


class ConverseStream(Stream):
    """It keeps the text and the calls. Only the relay reads these streams, to recognise a reply later."""

    def __init__(self) -> None:
        super().__init__()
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


class ConverseProvider(ClaudeProvider):
    name = "converse"
    trace_name = "aws.bedrock"
    api = Api(
        "https://bedrock-runtime.{region}.amazonaws.com",
        "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
        ("AWS_BEARER_TOKEN_BEDROCK",),
        on_aws=True,
    )
    path = "/model/{model}/converse"
    usage_fields = UsageFields(
        prompt=("inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens"),
        output=("outputTokens",),
        cached=("cacheReadInputTokens",),
        written=("cacheWriteInputTokens",),
        wrapper="metadata",
    )
    request_fields = RequestFields(
        known=(
            *("modelId", "toolConfig", "inferenceConfig"),
            *("requestMetadata", "performanceConfig", "guardrailConfig"),
        ),
        not_inherited="modelid|promptvariables|toolconfig|inferenceconfig|additionalmodelresponsefieldpaths"
        "|streamprocessingmode|performanceconfig",
        mixed="additionalmodelrequests?fields|guardrailconfig",
        of_one_model=("inference_profile",),
    )
    overflow_words = ("Input is too long for requested model.",)
    call_fields = ("toolUse", "toolUseId")
    tool_groups = ("toolSpec",)
    reply_field = "output"
    stream = ConverseStream
    text_type = ""
    needs_messages = False  # With none, Bedrock runs a stored prompt.
    opening_events = ("messageStart",)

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
        for part in parts:  # A result in the model's own message is a server tool's.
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
                return _reasoning(inner)
            case "guardContent" if "text" in inner:
                return Part("text", expect(get(inner, "text", "text"), str, f"{place}.text.text"))
            case "guardContent" if "image" in inner:
                return self._media("image", own(inner["image"]), place)
            case "citationsContent":
                return Part("text", merged(self.read_content(inner.get("content"), place), "").text)
        if kind in _MEDIA:
            return media.named(self._media(kind, inner, place), inner.get("name"))
        return unknown(block)

    def _media(self, kind: str, inner: Json, place: str) -> Part:
        source, spelling = own(inner.get("source")), inner.get("format")
        if text := source.get("text") or source.get("content"):
            return Part("media", merged(self.read_content(text, f"{place}.source"), "").text)
        family = kind
        if kind == "document":
            family = "text" if spelling in _TEXT_FILES else "application"
        data = source.get("bytes")
        if isinstance(data, bytearray):
            data = bytes(data)
        return media.inline(f"{family}/{spelling}", data, get(source, "s3Location", "uri"))

    def media_tokens(self, item: Media, model: str) -> int:
        if item.mime.startswith(("audio", "video")):
            return round(media.seconds(item) * (32 if item.mime.startswith("audio") else 290))
        return super().media_tokens(item, model)

    def with_result(self, message: Any, slot: int, text: str) -> Json:
        result = own(get(message, "content", slot, "toolResult")) | {"content": [self.text_block(text)]}
        return self.with_block(message, slot, {"toolResult": result})

    def with_text(self, message: Any, text: str, marker: Marker | None = None) -> Json:
        blocks = [*items(get(message, "content")), self.text_block(text)]
        if marker:
            blocks.append(dict([marker]))
        return own(message) | {"content": blocks}

    def with_words(self, message: Any, slot: int, text: str) -> Any:
        if guarded := get(message, "content", slot, "guardContent", "text"):
            return self.with_block(message, slot, {"guardContent": {"text": own(guarded) | {"text": text}}})
        return self.with_block(message, slot, self.text_block(text))

    def without_tail(self, message: Any, slot: int, length: int) -> tuple[Json, Marker | None]:
        blocks = items(get(message, "content"))
        text = get(blocks[slot], "text")
        if not isinstance(text, str):
            text = get(blocks[slot], "guardContent", "text", "text") or ""
        if (rest := text[:-length].removesuffix("\n\n")).strip():
            return self.with_words(message, slot, rest), None
        marker = _point_in(blocks[slot + 1 : slot + 2])
        del blocks[slot : slot + (2 if marker else 1)]
        return own(message) | {"content": blocks}, marker

    def without_reasoning(self, message: Any) -> Json:
        blocks = [block for block in items(get(message, "content")) if not get(block, "reasoningContent")]
        if not _without_points(blocks):  # An empty message is rejected.
            blocks.insert(0, self.text_block(REASONING_NOTE))
        return own(message) | {"content": blocks}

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
        content = [self.text_block(text if text.strip() else "(no output)")]  # A blank text is rejected.
        return {"toolResult": {"toolUseId": self.read_call(call).id, "content": content}}

    def call_path(self, model: str) -> str:
        return self.path.format(model=quote(model, safe=""))

    def summary_request(self, model: str, instructions: str, text: str, limit: int) -> Json:
        return {
            "system": [self.text_block(instructions)],
            "messages": [self.user_message(text)],
            "inferenceConfig": {"maxTokens": limit},
        }

    def respell(self, body: Json, complaint: str) -> Json | None:
        if "system" in body and "support system messages" in complaint:
            first, *rest = body["messages"]
            opening = first | {"content": [*body["system"], *first["content"]]}
            return without(body, "system") | {"messages": [opening, *rest]}
        if "inferenceConfig" in body and "maximum tokens you requested exceeds" in complaint:
            return without(body, "inferenceConfig")  # The default is the model's maximum.
        return without_refused(body, complaint)

    def takes_follow_up(self, request: Json) -> bool:
        """Only Claude does. Few other models have a cache, and some refuse text beside tool results."""
        config = own(request.get("toolConfig"))
        return (
            "claude" in _model(request)
            and own(config.get("toolChoice")).keys() <= {"auto"}
            and not any(get(tool, "systemTool") for tool in items(config.get("tools")))
            and not (get(request, "outputConfig", "textFormat") or request.get("guardrailConfig"))
        )

    def cut_short(self, request: Json, length: int) -> Json:
        *kept, last = request["messages"][:length]
        marker = _point_in([block for later in request["messages"][length:] for block in later["content"]])
        if marker and not _point_in(last["content"][-1:]):
            last = last | {"content": [*last["content"], dict([marker])]}
        return request | {"messages": [*kept, last]}

    def follow_up(self, request: Json, text: str, limit: int) -> Json:
        *earlier, last = request["messages"]
        config = without(request.get("inferenceConfig"), "stopSequences")
        config["maxTokens"] = max(limit, positive(get(_thinking(request), "budget_tokens")) + 1)
        messages = [*earlier, self.with_text(last, text)]
        return as_sent(request, "model", "modelId") | {"messages": messages, "inferenceConfig": config}

    def answer(self, response: Json) -> Answer:
        blocks = items(get(response, "output", "message", "content"))
        calls = any(get(block, "toolUse") for block in blocks)
        return Answer(text_in(blocks), stop_of(response.get("stopReason")), calls)

    def turn_request(
        self, model: str, system: str, tools: list[Json], messages: list[Json], window: int
    ) -> Json:
        body = {"modelId": model, "system": [self.text_block(system)], "messages": list(messages)}
        return body | {"toolConfig": {"tools": tools}}

    def turn_call(self, request: Json) -> tuple[str, Json]:
        """The reply comes whole, since `ConverseStream` does not keep the signed reasoning."""
        return self.call_path(request["modelId"]), without(request, "modelId")

    def model_message(self, text: str, model: str = "") -> Json:
        return {"role": "assistant", "content": [self.text_block(text)]}

    def said(self, response: Json, model: str) -> tuple[list[Json], list[Json]]:
        given = map(own, items(get(response, "output", "message", "content")))
        blocks = [block for block in given if block.get("text", ".").strip()]  # A blank text is rejected.
        return [{"role": "assistant", "content": blocks}], [block for block in blocks if "toolUse" in block]

    def route(self, path: str, query: Container[str]) -> Route | None:
        if found := ROUTE.search(path):
            return ConverseRoute(self, found[1], cloud="bedrock", late_errors=path.endswith("-stream"))
        return None

    def error_body(self, status: int, message: str, code: str | None) -> Json:
        kind = "ValidationException"
        if status in (401, 403):
            kind = "AccessDeniedException"
        elif status >= 500:
            kind = "ServiceUnavailableException"
        return {"__type": kind, "message": message}


class ConverseRoute(Route):
    def summary_path(self, path: str, form: Provider, model: str, *, own: bool = False) -> str | None:
        return ROUTE.sub("", path) + form.call_path(model)


def _model(request: Json) -> str:
    model = request.get("modelId") or request.get("model")  # The relay adds `model` from the path.
    return model if isinstance(model, str) else ""


def _thinking(request: Json) -> Any:
    fields = request.get("additionalModelRequestFields")
    return get(fields, "thinking") or get(fields, "reasoning_config")


def _reasoning(inner: Json) -> Part:
    shown, sealed = inner.get("reasoningText"), inner.get("redactedContent")
    redacted = as_text(sealed) if isinstance(sealed, bytes) else sealed
    return thinking_part(get(shown, "text"), get(shown, "signature"), redacted)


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
