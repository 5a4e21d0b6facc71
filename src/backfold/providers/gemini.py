"""Gemini generateContent, at Google and on Vertex.

It reads REST bodies in either spelling, and the arguments of google-genai.
"""

from __future__ import annotations

import re
from collections.abc import Container
from typing import Any
from urllib.parse import quote

from backfold.providers import media
from backfold.providers.base import NOTED, Api, Provider, RequestFields, Route, model_of
from backfold.providers.message import Envelope, Marker, Media, Message, Part, unknown
from backfold.providers.plain import Json, as_sent, dumps, expect, fields, get, items, own, positive, without
from backfold.providers.replies import Answer, Stream, UsageFields, stop_of, text_in
from backfold.text import regex

_SNAKE = regex(r"[A-Z]")
# google-genai takes these in its `config`, but the API has them at the top of the body.
_TOP_LEVEL = (
    "(?i)system_?instruction|tools|tool_?config|safety_?settings|cached_?content|labels|store|cache_?control"
    "|model_?armor_?config|service_?tier"
)
_CLIENT_SIDE = (
    *("http_options", "automatic_function_calling", "automatic_continuation", "should_return_http_response"),
    *("httpOptions", "automaticFunctionCalling", "automaticContinuation", "shouldReturnHttpResponse"),
)
# Computer use rejects a result without these.
_BROWSER_FIELDS = ("url", "current_url", "safety_acknowledgement")
# Tuned models are named by their own kind of resource. Gemini CLI's login has no model in its path.
_PATH = regex(
    r"(?:/models/([^/:]+)|/((?:tunedModels|endpoints)/[^/:]+)|/v1internal)"
    r":(?:generateContent|streamGenerateContent)$"
)


class GeminiStream(Stream):
    def __init__(self) -> None:
        super().__init__()
        self._parts: list[Json] = []
        self._finish: str | None = None
        self._rest: dict[str, Json] = {"usageMetadata": {}, "promptFeedback": {}}

    def feed(self, event: Json) -> str:
        for name, known in self._rest.items():  # Later chunks may omit fields.
            known.update(own(event.get(name)))
        self._finish = get(event, "candidates", 0, "finishReason") or self._finish
        self.ended = bool(self._finish or self._rest["promptFeedback"].get("blockReason"))
        parts = [own(part) for part in items(get(event, "candidates", 0, "content", "parts"))]
        for part in parts:
            last = self._parts[-1] if self._parts else {}
            is_alike = part.get("thought") == last.get("thought")
            if is_alike and _is_unsigned_text(part) and _is_unsigned_text(last):
                self._parts[-1] = last | {"text": last["text"] + part["text"]}
            else:
                self._parts.append(part)
        return text_in(part for part in parts if not part.get("thought"))

    def response(self) -> Json:
        candidate = {"content": {"parts": self._parts}, "finishReason": self._finish}
        return {"candidates": [candidate], **self._rest}


class GeminiProvider(Provider):
    name = "gemini"
    trace_name = "gcp.gemini"
    trace_operation = "generate_content"
    api = Api(
        "https://generativelanguage.googleapis.com",
        "GOOGLE_GEMINI_BASE_URL",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),  # in the order of google-genai
    )
    path = "/v1beta/models/{model}:generateContent"
    window_field = "inputTokenLimit"
    usage_fields = UsageFields(
        prompt=("promptTokenCount", "prompt_token_count"),
        output=("candidatesTokenCount", "candidates_token_count"),
        reasoning=("thoughtsTokenCount", "thoughts_token_count"),
        cached=("cachedContentTokenCount", "cached_content_token_count"),
        places=("usageMetadata", "usage_metadata"),
        wrapper="response",
    )
    request_fields = RequestFields(
        known=(
            *("systemInstruction", "toolConfig", "generationConfig", "safetySettings", "labels"),
            *("system_instruction", "tool_config", "generation_config", "config"),
        ),
        not_inherited="systeminstruction|cachedcontent|mediaresolution|toolconfig|candidatecount"
        "|includeserversidetoolinvocations|response(mimetype|schema|jsonschema|modalities)|audiotimestamp"
        "|(speech|image|translation)config",
        mixed="generationconfig|google",
    )
    overflow_words = (
        "The input token count ({tokens}) exceeds the maximum number of tokens allowed ({limit}).",
    )
    tool_groups = ("functionDeclarations", "function_declarations")
    reply_field = "candidates"
    stream = GeminiStream
    groups_results = True
    list_field = "contents"
    collapses_results = True
    parts_field = "parts"
    text_type = ""
    roles = {"user": "user", "model": "model", "function": "user", "tool": "user"}  # noqa: RUF012
    framing = (0, 1, 4)
    output_shares_window = False

    def claims(self, message: Json) -> bool:
        return "parts" in message

    def is_lone_message(self, value: Any) -> bool:
        return isinstance(value, str) or bool(fields(value))

    def envelope(self, request: Json) -> Envelope:
        config = request.get("config")
        system = _field(request, "systemInstruction") or _field(config, "systemInstruction")
        return Envelope(
            model=model_of(request),
            system=get(system, "parts") or system or None,
            tools=request.get("tools") or get(config, "tools") or None,
            output_limit=positive(_field(_field(request, "generationConfig") or config, "maxOutputTokens")),
        )

    def read(self, message: Any, place: str) -> Message:
        content = _as_content(message if isinstance(message, str) else expect(message, dict, place))
        role = self.role({"role": content.get("role") or "user"}, place)
        parts = self.read_content(expect(content["parts"], list, f"{place}.parts"), f"{place}.parts")
        return Message(role, parts)

    def read_block(self, block: Json, place: str) -> Part:
        if block.get("text") is not None:
            text = expect(block["text"], str, f"{place}.text")
            return Part("reasoning" if block.get("thought") else "text", text)
        if _field(block, "functionCall"):
            return self.read_call(block)
        if result := _field(block, "functionResponse"):
            response = get(result, "response")
            values = list(response.values()) if isinstance(response, dict) else [response]
            attached = [self.read_block(own(part), place) for part in items(get(result, "parts"))]
            text = values[0] if len(values) == 1 and isinstance(values[0], str) else dumps(response)
            return Part(
                "result",
                "\n".join([text, *(part.text for part in attached if part.text)]),
                media=tuple(item for part in attached for item in part.media),
                failed=bool(get(response, "error")),
                fixed=bool(_field(block, "thoughtSignature")),
                **_identity(result),
            )
        if blob := _field(block, "inlineData") or _field(block, "fileData"):
            mime = str(_field(blob, "mimeType") or "image")
            part = media.inline(mime, get(blob, "data"), _field(blob, "fileUri"))
            return media.named(part, _field(blob, "displayName"))
        return unknown(without(block, "thoughtSignature", "thought_signature"))

    def media_tokens(self, item: Media, model: str) -> int:
        older = bool(re.search(r"gemini-[12]\b", model))
        if item.mime.startswith("image"):
            return 258 * min(media.patches(media.image_size(item), 768), 7) if older else 1_100
        if item.mime.startswith("audio"):
            return round(media.seconds(item) * 32)
        if item.mime.startswith("video"):
            return round(media.seconds(item) * (290 if older else 100))
        return media.pages(item) * (258 if older else 560)

    def prompt_tokens(self, usage: Json, response: Json) -> int | None:
        # The two fields are two spellings of one count, so they must not be added up.
        return positive(usage.get("promptTokenCount") or usage.get("prompt_token_count")) or None

    def with_text(self, message: Any, text: str, marker: Marker | None = None) -> Json:
        content = _as_content(message)
        return content | {"parts": [*content["parts"], self.text_block(text)]}

    def with_block(self, message: Any, slot: int, block: Json) -> Json:
        return super().with_block(_as_content(message), slot, block)

    def with_result(self, message: Any, slot: int, text: str) -> Json:
        part = own(_as_content(message)["parts"][slot])
        name = "functionResponse" if "functionResponse" in part else "function_response"
        result = without(part[name], "parts")
        field = "error" if get(result, "response", "error") else "output"
        response = own(result.get("response"))
        of_browser = get(part[name], "parts") or "safety_acknowledgement" in response
        kept = {key: response[key] for key in _BROWSER_FIELDS if of_browser and key in response}
        return self.with_block(message, slot, part | {name: result | {"response": kept | {field: text}}})

    def tool(self, name: str, description: str, schema: Json) -> Json:
        return {"functionDeclarations": [{"name": name, "description": description, "parameters": schema}]}

    def read_call(self, call: Any) -> Part:
        call = _field(call, "functionCall") or call
        return Part("call", dumps(get(call, "args") or {}), **_identity(call))

    def tool_result(self, call: Any, text: str) -> Json:
        call = own(_field(call, "functionCall") or call)
        identity = {name: call[name] for name in ("id", "name") if call.get(name)}
        return {"functionResponse": identity | {"response": {"output": text}}}

    def call_path(self, model: str) -> str:
        return self.path.format(model=model.removeprefix("models/"))

    def summary_request(self, model: str, instructions: str, text: str, limit: int) -> Json:
        return {
            "systemInstruction": {"parts": [{"text": instructions}]},
            "contents": [self.user_message(text)],
            "generationConfig": {"maxOutputTokens": limit},
        }

    def on_the_wire(self, request: Json) -> tuple[Json, Json, Json]:
        return _rest_body(request), own(_field(_http_options(request), "headers")), {}

    def takes_follow_up(self, request: Json) -> bool:
        body = _rest_body(request)
        config = _field(body, "generationConfig")
        mode = _field(_field(body, "toolConfig"), "functionCallingConfig")
        declared = (
            _field(tool, "functionDeclarations") and len(own(tool)) == 1 for tool in items(body.get("tools"))
        )
        return (
            all(declared)
            and str(get(mode, "mode")).upper() != "ANY"
            and _field(config, "responseMimeType") in (None, "text/plain")
        )

    def follow_up(self, request: Json, text: str, limit: int) -> Json:
        body = _rest_body(request)
        for name in body.keys() & {"generationConfig", "generation_config"}:
            kept = as_sent(body[name], "stopSequences", "stop_sequences", "candidateCount", "candidate_count")
            body[name] = kept | dict.fromkeys(kept.keys() & {"maxOutputTokens", "max_output_tokens"}, limit)
        # Roles must alternate, and Vertex takes no text beside results.
        turn = self.model_message(NOTED)
        return body | {"contents": [*map(_as_content, request["contents"]), turn, self.user_message(text)]}

    def headers(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key} if key else {}

    def answer(self, response: Json) -> Answer:
        candidate = get(response, "candidates", 0)
        parts = items(get(candidate, "content", "parts"))
        text = text_in(part for part in parts if not get(part, "thought"))
        finish = get(candidate, "finishReason")
        if get(response, "promptFeedback", "blockReason"):
            return Answer(text, "refused")
        # Gemini keeps adding reasons, and all of them but STOP mean an unfinished answer.
        stop = "done" if finish in (None, "STOP") else stop_of(finish, "incomplete")
        return Answer(text, stop, any(get(part, "functionCall") for part in parts))

    def turn_request(
        self, model: str, system: str, tools: list[Json], messages: list[Json], window: int
    ) -> Json:
        declarations = [declaration for tool in tools for declaration in tool["functionDeclarations"]]
        return {
            "model": model,
            "systemInstruction": {"parts": [{"text": system}]},
            "contents": list(messages),
            "tools": [{"functionDeclarations": declarations}],
        }

    def turn_call(self, request: Json) -> tuple[str, Json]:
        resource = self.call_path(request["model"]).removesuffix(":generateContent")
        return f"{resource}:streamGenerateContent?alt=sse", without(request, "model")

    def model_message(self, text: str, model: str = "") -> Json:
        return {"role": "model", "parts": [self.text_block(text)]}

    def said(self, response: Json, model: str) -> tuple[list[Json], list[Json]]:
        given = map(own, items(get(response, "candidates", 0, "content", "parts")))
        # An empty part is rejected.
        parts = [part for part in given if not _is_unsigned_text(part) or part["text"]]
        return [{"role": "model", "parts": parts}], [part for part in parts if "functionCall" in part]

    def route(self, path: str, query: Container[str]) -> Route | None:
        found = _PATH.search(path)
        if found is None:
            return None
        model = found[1] or found[2]
        return GeminiRoute(self, model) if model else GoogleLoginRoute(self, wrapped=True)

    def error_body(self, status: int, message: str, code: str | None) -> Json:
        name = "INVALID_ARGUMENT" if status < 500 else "UNAVAILABLE"
        return {"error": {"code": status, "message": message, "status": name}}

    def unwrapped(self, event: Json) -> Json:
        """Behind Gemini CLI's login, each response comes in an envelope."""
        inner = event.get("response")
        return inner if isinstance(inner, dict) and inner.keys() & {"usageMetadata", "candidates"} else event

    def served_model(self, event: Json) -> object:
        return event.get("model") or event.get("modelVersion")


class GeminiRoute(Route):
    """The path names the model, or the resource of a tuned one."""

    def body(self, original: Json, view: Json) -> Json:
        return original | {"contents": view["contents"]}

    def summary_path(self, path: str, form: Provider, model: str, *, own: bool = False) -> str | None:
        base = _PATH.sub("", path).removesuffix("/publishers/google")
        if model.startswith(("tunedModels/", "endpoints/")):
            return f"{base}/{model}:generateContent"
        if re.search("/publishers/google/|/endpoints/[^/]+$", path):  # This is Vertex.
            base += "/publishers/google"
        return f"{base}/models/{model.removeprefix('models/')}:generateContent"

    def models_paths(self, path: str, model: str) -> list[str]:
        if "/" in self.model:  # A tuned model has no page among the models.
            return []
        return [f"{_PATH.sub('', path)}/models/{quote(model, safe='')}"]


class GoogleLoginRoute(Route):
    """Gemini CLI's login wraps the request in an envelope, and takes no calls of ours."""

    def request(self, body: Json) -> Any:
        inner = body.get("request")
        return inner | {"model": body.get("model")} if isinstance(inner, dict) else None

    def body(self, original: Json, view: Json) -> Json:
        return original | {"request": original["request"] | {"contents": view["contents"]}}

    def summary_path(self, path: str, form: Provider, model: str, *, own: bool = False) -> str | None:
        return None


def _is_unsigned_text(part: Json) -> bool:
    """Only such a part may be merged with another, or dropped."""
    return part.keys() - {"thought"} == {"text"}


def _field(value: Any, camel: str) -> Any:
    """A field under either of its spellings."""
    return get(value, camel) or get(value, _SNAKE.sub(lambda capital: "_" + capital[0].lower(), camel))


def _rest_body(request: Json) -> Json:
    """google-genai takes as one `config` what the API has in several fields."""
    body, config = as_sent(request, "model", "config"), as_sent(own(request.get("config")), *_CLIENT_SIDE)
    for name in [name for name in config if re.fullmatch(_TOP_LEVEL, name)]:
        value = config.pop(name)
        body[name] = _as_instruction(value) if name.startswith("system") else value
    if config:
        body["generationConfig"] = config
    return body | own(_field(_http_options(request), "extraBody"))


def _as_instruction(value: Any) -> Any:
    """google-genai also takes a string, a part, or a list of those."""
    if get(value, "parts") is not None:
        return value
    parts = value if isinstance(value, list | tuple) else [value]
    return {"parts": [{"text": part} if isinstance(part, str) else part for part in parts]}


def _http_options(request: Json) -> Any:
    return _field(request.get("config"), "httpOptions")


def _identity(call: Any) -> dict[str, Any]:
    name = str(get(call, "name") or "")
    return {"name": name, "id": str(get(call, "id") or name)}


def _as_content(message: Any) -> Json:
    """google-genai also takes a bare string or part where a content is due."""
    if isinstance(message, str):
        return {"role": "user", "parts": [{"text": message}]}
    content = own(message)
    if "parts" in content or "role" in content:
        return {**content, "parts": content.get("parts", [])}
    return {"role": "model" if _field(content, "functionCall") else "user", "parts": [message]}
