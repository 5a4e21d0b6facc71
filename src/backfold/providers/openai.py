"""OpenAI Chat Completions, the servers that are compatible with it, and Azure's routes.

What Responses shares with it is here too.
"""

from __future__ import annotations

import re
from collections.abc import Container
from secrets import token_hex
from typing import Any
from urllib.parse import quote

from backfold.providers import media
from backfold.providers.base import (
    NOTED,
    REASONING_NOTE,
    Api,
    Provider,
    RequestFields,
    Route,
    function_call,
    model_of,
    user_of,
)
from backfold.providers.message import Envelope, Media, Message, Part, loaded_by, marker_of, thinking_part
from backfold.providers.models import keeps_reasoning
from backfold.providers.plain import Json, as_sent, dumps, expect, get, items, own, positive, without
from backfold.providers.replies import Answer, Stream, UsageFields, sendable, stop_of, text_in
from backfold.text import regex

_NOT_PLAIN = ("audio", "web_search_options", "plugins")
_SIGNED = ("reasoning_details", "thinking_blocks")  # where gateways keep signed reasoning
# The settings with which a request has OpenAI, Qwen, GLM or Kimi keep the reasoning of earlier turns.
_KEEP_REASONING = (
    ("context", "all_turns"),
    ("preserve_thinking", True),
    ("clear_thinking", False),
    ("keep", "all"),
)
_PAGE = 800  # tokens for a page's text and its image
_PATCH_RATES = (("4.1-nano", 2.46), ("4.1-mini", 1.62))  # tokens for a patch of an image
_OWN_MODEL = r"gpt-(?!oss)|o\d"
_AZURE = regex(r"/openai(?:/deployments/([^/]+)|/v1)?/(?:chat/completions|responses)$")
# A stream sends these fields in pieces, and any other field whole.
_PIECEWISE = ("content", "refusal", "reasoning_content", "reasoning", "arguments", "text", "summary")


class OpenAIStream(Stream):
    def __init__(self) -> None:
        super().__init__()
        self._message: Json = {}
        self._finish: str | None = None
        self._usage: Json | None = None

    def feed(self, event: Json) -> str:
        choice = get(event, "choices", 0)
        self._usage = event.get("usage") or get(choice, "usage") or self._usage
        self._finish = get(choice, "finish_reason") or self._finish
        self.ended = bool(self._finish)
        delta = own(get(choice, "delta"))
        # Mistral sends reasoning as a list of chunks, and goes on with the answer in strings.
        if any(isinstance(one.get("content"), list) for one in (self._message, delta)):
            for one in (self._message, delta):
                one["content"] = _as_chunks(one.get("content"))
        _extend(self._message, delta)
        return _text_of(delta.get("content"))

    def response(self) -> Json:
        choice = {"message": self._message, "finish_reason": self._finish}
        return {"choices": [choice], "usage": self._usage}


class OpenAIFamily(Provider):
    """OpenAI's two APIs have one address, the same routes on Azure, and one way of counting."""

    api = Api("https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",))
    models_path = "/models"
    shares_gateways = True
    opens_with_user = False

    def media_tokens(self, item: Media, model: str) -> int:
        if item.mime.startswith(("audio", "video")):
            return round(10 * media.seconds(item))
        if not item.mime.startswith("image"):
            return _PAGE * media.pages(item)
        if item.detail == "low":
            return 85
        width, height = media.image_size(item)
        if re.search(r"gpt-4o|gpt-4\.1(?!-mini|-nano)|gpt-4-", model):
            scale = min(1, 2048 / max(width, height), 768 / min(width, height))
            return 85 + 170 * media.patches((width * scale, height * scale), 512)
        is_newer = re.search(r"gpt-(5\.[6-9]|6)", model)
        unresized = item.detail == "original" or (is_newer and item.detail != "high")
        rate = next((rate for name, rate in _PATCH_RATES if name in model), 1.2)
        return round(rate * min(media.patches((width, height), 32), 10_000 if unresized else 2_500))

    def tools_text(self, tools: Any) -> str:
        """OpenAI shows schemas as type declarations, which have the names and texts but few of the keys."""
        keys = "type|function|name|description|parameters|properties|required|additionalProperties|strict"
        return re.sub(rf'"(?:{keys})": |["{{}}]', "", dumps(tools))

    def drops_reasoning(self, request: Json) -> bool:
        body = as_sent(request)
        holders = (body, *(own(body.get(name)) for name in ("reasoning", "thinking", "chat_template_kwargs")))
        chosen = (
            holder[name] != keeping
            for holder in holders
            for name, keeping in _KEEP_REASONING
            if holder.get(name) not in (None, "auto")
        )
        return next(chosen, not keeps_reasoning(model_of(request)))

    def route(self, path: str, query: Container[str]) -> Route | None:
        if not path.endswith(self.path):
            return None
        azure = _AZURE.search(path)
        if azure is None:
            return Route(self)
        # Gateways have paths that start with /openai too, but they take no version.
        if azure[1] or ("api-version" in query and "/v1/" not in azure[0]):
            return DatedAzureRoute(self, cloud="azure", deployment=azure[1] or "")
        return Route(self, cloud="azure")


class OpenAIProvider(OpenAIFamily):
    name = "openai"
    path = "/chat/completions"
    usage_fields = UsageFields(
        prompt=("prompt_tokens",),
        output=("completion_tokens",),
        cached=("prompt_tokens_details.cached_tokens", "prompt_cache_hit_tokens", "cached_tokens"),
        written=("prompt_tokens_details.cache_write_tokens",),
        wrapper="choices",  # Kimi's streams have it there.
    )
    request_fields = RequestFields(
        known=(
            *("model", "tools", "functions", "tool_choice", "function_call", "response_format", "prediction"),
            *("reasoning_effort", "verbosity", "stop", "service_tier", "stream_options"),
            *("user", "safety_identifier", "metadata"),
            *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
            *("provider", "models", "route", "transforms"),  # OpenRouter's
        ),
        not_inherited="functions|functioncall|paralleltoolcalls|websearchoptions|logitbias|n|prediction"
        "|modalities|audio|promptcachebreakpoint",
        mixed="promptcacheoptions",
        rules=("provider", "store", "service_tier", "prompt_cache_retention"),
    )
    call_fields = ("function",)
    reply_field = "choices"
    stream = OpenAIStream
    merges_neighbours = False
    roles = {  # noqa: RUF012
        "system": "system",
        "developer": "system",
        "user": "user",
        "assistant": "model",
        "tool": "user",
        "function": "user",
    }

    def claims(self, message: Json) -> bool:
        return (
            message.get("role") in ("tool", "function")
            or any(message.get(field) for field in ("tool_calls", "function_call", "reasoning_content"))
            or any(get(block, "type") in ("image_url", "file") for block in items(message.get("content")))
        )

    def envelope(self, request: Json) -> Envelope:
        return Envelope(
            model=model_of(request),
            system=get(request, "response_format", "json_schema"),
            tools=request.get("tools") or request.get("functions") or None,
            user=user_of(request),
            output_limit=positive(request.get("max_completion_tokens"))
            or positive(request.get("max_tokens")),
        )

    def read(self, message: Any, place: str) -> Message:
        role = self.role(expect(message, dict, place), place)
        content = message.get("content")
        if message["role"] in ("tool", "function"):
            call_id = message.get("tool_call_id") or message.get("name")
            result = self.read_result(content, call_id, f"{place}.content")
            result.fixed = keeps_its_shape(content)
            return Message(role, [result], marker_of(message), loads=loaded_by(content))
        parts = _reasoning_in(message)
        parts += self.read_content(content, f"{place}.content")
        if isinstance(message.get("refusal"), str):
            parts.append(Part("text", message["refusal"]))
        for index, call in enumerate(expect(message.get("tool_calls") or [], list, f"{place}.tool_calls")):
            expect(call, dict, f"{place}.tool_calls[{index}]")
            parts.append(function_call(call.get("function") or call.get("custom"), call.get("id")))
        if legacy := message.get("function_call"):
            parts.append(function_call(legacy, get(legacy, "name")))
        signed = role == "model" and any(map(message.get, _SIGNED))
        return Message(role, parts, marker_of(message), str(message.get("name") or ""), signed=signed)

    def read_block(self, block: Json, place: str) -> Part:
        match block.get("type"):
            case "image_url":
                image = block.get("image_url")
                url = get(image, "url") or image
                return media.as_part(media.from_url(url, "image", get(image, "detail")))
            case "file":
                return file_part(block.get("file"))
            case "input_audio":
                return media.as_part(Media("audio", str(get(block, "input_audio", "data") or "")))
        return super().read_block(block, place)

    def tools_framing(self, model: str) -> int:
        return 80 if model.startswith("gpt-5") else 15

    def without_reasoning(self, message: Any) -> Json:
        kept = without(message, *_SIGNED, "reasoning", "reasoning_content")
        if kept.get("content") or kept.get("tool_calls"):
            return kept
        return kept | {"content": REASONING_NOTE}

    def summary_request(self, model: str, instructions: str, text: str, limit: int) -> Json:
        # OpenAI's reasoning models reject the older name, and some compatible servers know no other.
        field = "max_completion_tokens" if re.match(_OWN_MODEL, model) else "max_tokens"
        return super().summary_request(model, instructions, text, limit) | {field: limit}

    def respell(self, body: Json, complaint: str) -> Json | None:
        names = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
        unwanted = re.search(r"(?i)unsupported|not supported|unknown|unrecognized|not permitted", complaint)
        if unwanted and any(name in body and name in complaint for name in names):
            return {names.get(name, name): value for name, value in body.items()}
        ending = [get(message, "role") for message in items(body.get("messages"))[-2:]]
        if ending == ["tool", "user"] and "role 'user' after role 'tool'" in complaint:  # Mistral
            *earlier, asked = body["messages"]
            return body | {"messages": [*earlier, self.model_message(NOTED), asked]}
        return super().respell(body, complaint)

    def streamed(self, body: Json) -> Json:
        return body | {"stream": True, "stream_options": {"include_usage": True}}

    def takes_follow_up(self, request: Json) -> bool:
        return (
            is_free_to_answer(request, get(request, "response_format", "type"))
            and all(get(tool, "type") in ("function", "custom") for tool in items(request.get("tools")))
            and not isinstance(request.get("function_call"), dict)
            and not any(isinstance(request.get(name), dict | list) for name in _NOT_PLAIN)
        )

    def follow_up(self, request: Json, text: str, limit: int) -> Json:
        body = without_calls(as_sent(request, "stop", "n", "stream", "stream_options", "prediction"))
        body |= {name: limit for name in ("max_tokens", "max_completion_tokens") if name in body}
        return body | {"messages": [*request["messages"], self.user_message(text)]}

    def answer(self, response: Json) -> Answer:
        choice = get(response, "choices", 0)
        text = _text_of(get(choice, "message", "content"))
        refused = get(choice, "message", "refusal")
        calls = bool(get(choice, "message", "tool_calls") or get(choice, "message", "function_call"))
        return Answer(text, "refused" if refused else stop_of(get(choice, "finish_reason")), calls)

    def refuses_tools(self, model: str) -> bool:
        """These models always reason, and take tools only in the Responses format."""
        return bool(re.match(r"gpt-[6-9](\.\d+)?-astra|gpt-(6\.[1-9]\d*|[7-9][.\d]*)-sol", model))

    def turn_request(
        self, model: str, system: str, tools: list[Json], messages: list[Json], window: int
    ) -> Json:
        body = super().turn_request(model, system, tools, messages, window)
        if re.match(r"gpt-(5\.[4-9]|[6-9])", model) and not self.refuses_tools(model):
            body["reasoning_effort"] = "none"  # These models take no tools in this API while they reason.
        return body

    def model_message(self, text: str, model: str = "") -> Json:
        message = super().model_message(text)
        if re.search("(?i)deepseek|kimi", model):  # They demand this field on every message, even empty.
            message["reasoning_content"] = ""
        return message

    def said(self, response: Json, model: str) -> tuple[list[Json], list[Json]]:
        given = own(get(response, "choices", 0, "message"))
        calls = [_sendable_call(call) for call in items(given.pop("tool_calls", None))]
        message = self.model_message("", model) | {name: value for name, value in given.items() if value}
        if calls:
            message["tool_calls"] = calls
        return [message], calls


class DatedAzureRoute(Route):
    """One of Azure's routes that need an api-version."""

    def summary_path(self, path: str, form: Provider, model: str, *, own: bool = False) -> str | None:
        base = f"{_AZURE.sub('', path)}/openai"
        if form.path == "/responses":  # On this route the body picks the deployment.
            return base + form.path
        deployment = self.deployment if own and self.deployment else model
        return f"{base}/deployments/{quote(deployment, safe='')}{form.path}"


def keeps_its_shape(content: Any) -> bool:
    """Whether Claude needs a result's blocks as they are. Gateways pass them on from this format too.

    A tool reference loads a tool, and a browser's tab tools must be answered with its state alone.
    """
    kinds = [get(block, "type") for block in items(content)]
    return "tool_reference" in kinds or kinds == ["browser_state"]


def is_free_to_answer(request: Json, form_of_answer: object) -> bool:
    choice = request.get("tool_choice")
    must_call = isinstance(choice, dict) or choice in ("required", "any")
    return form_of_answer in (None, "text") and not must_call


def without_calls(body: Json) -> Json:
    """Forbids tool calls, but only for OpenAI's own models, whose cache allows it.

    Some compatible servers would take the tools out of the prompt, and so miss their cache.
    """
    has_tools = body.get("tools") or "tool_choice" in body
    if has_tools and re.match(_OWN_MODEL, model_of(body)):
        return body | {"tool_choice": "none"}
    return body


def file_part(file: Any) -> Part:
    data = get(file, "file_data")
    if isinstance(data, str) and not data.startswith("data:"):
        found = Media("application/pdf", data)
    else:
        found = media.from_url(data or get(file, "file_url") or get(file, "file_id"), "application/pdf")
    return media.named(media.as_part(found), get(file, "filename"))


def _text_of(content: Any) -> str:
    return content if isinstance(content, str) else text_in(items(content))


def _as_chunks(content: Any) -> list[Any]:
    return [{"type": "text", "text": content}] if content and isinstance(content, str) else items(content)


def _reasoning_in(message: Json) -> list[Part]:
    """Gateways repeat it in several fields, of which only one counts."""
    thought = message.get("reasoning_content") or message.get("reasoning")
    if not (blocks := items(message.get("reasoning_details") or message.get("thinking_blocks"))):
        return [Part("reasoning", thought)] if isinstance(thought, str) else []
    signed = [
        thinking_part(
            one.get("text") or one.get("thinking") or one.get("summary"),
            one.get("signature"),
            one.get("data"),
        )
        for one in map(own, blocks)
    ]
    text = thought if thought and isinstance(thought, str) else "".join(part.text for part in signed)
    return [Part("reasoning", text, hidden=sum(part.hidden for part in signed))]


def _sendable_call(given: Any) -> Json:
    call, function = without(given, "index"), own(get(given, "function"))
    function["arguments"] = sendable(function.get("arguments"))
    identity = call.get("id") or f"call_{token_hex(8)}"  # Some compatible servers give no id.
    return call | {"id": identity, "type": "function", "function": function}


def _extend(whole: Json, delta: Json) -> None:
    """Adds a stream's delta to a message. Unknown fields stay, since gateways carry signatures in them."""
    for name, value in delta.items():
        if isinstance(value, dict):
            _extend(whole.setdefault(name, {}), value)
        elif isinstance(value, list):
            for piece in map(own, value):
                _extend(_entry(whole.setdefault(name, []), piece), piece)
        elif isinstance(value, str) and name in _PIECEWISE:
            whole[name] = whole.get(name, "") + value
        elif value not in (None, ""):
            whole[name] = value


def _entry(entries: list[Json], piece: Json) -> Json:
    """The entry that a piece continues. Some servers give parallel calls one index, or none."""
    for entry in reversed(entries):
        if all(piece.get(key) in (None, "", entry.get(key)) for key in ("index", "id", "type")):
            return entry
    entries.append({})
    return entries[-1]
