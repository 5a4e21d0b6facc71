"""Gemini generateContent: REST bodies in either spelling, and the arguments of google-genai."""

from __future__ import annotations

import re
from typing import Any

from backfold.providers import media
from backfold.providers.base import Format, as_sent, own, unknown
from backfold.providers.message import Answer, Api, Envelope, Marker, Media, Message, Part
from backfold.providers.openai import model_of
from backfold.providers.plain import Json, dumps, expect, get, items, positive
from backfold.providers.stops import stop_of

_SNAKE = re.compile(r"[A-Z]")
_TOP_LEVEL = (
    "(?i)system_?instruction|tools|tool_?config|safety_?settings|cached_?content|labels|store|cache_?control"
    "|model_?armor_?config|service_?tier"
)
_CLIENT_SIDE = (
    "http_options httpOptions automatic_function_calling automaticFunctionCalling automatic_continuation"
    " automaticContinuation should_return_http_response shouldReturnHttpResponse"
)
# Computer use rejects a result without these.
_BROWSER_FIELDS = ("url", "current_url", "safety_acknowledgement")


class Gemini(Format):
    name = "gemini"
    api = Api(
        "https://generativelanguage.googleapis.com",
        "GOOGLE_GEMINI_BASE_URL",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),  # in the order of google-genai
    )
    list_field = "contents"
    collapses_results = True
    parts_field = "parts"
    roles = {"user": "user", "model": "model", "function": "user", "tool": "user"}  # noqa: RUF012
    framing = (0, 1, 4)
    output_shares_window = False

    def claims(self, message: Json) -> bool:
        return "parts" in message

    def envelope(self, request: Json) -> Envelope:
        config = request.get("config")
        system = _field(request, "systemInstruction") or _field(config, "systemInstruction")
        return Envelope(
            model=model_of(request),
            system=get(system, "parts") or system or None,
            tools=request.get("tools") or get(config, "tools") or None,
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
            data = get(blob, "data")
            mime, where = str(_field(blob, "mimeType") or "image"), str(_field(blob, "fileUri") or "")
            return media.as_part(Media(mime, data if isinstance(data, str | bytes) else "", where))
        return unknown({k: v for k, v in block.items() if k not in ("thoughtSignature", "thought_signature")})

    def media_tokens(self, item: Media, model: str) -> int:
        older = bool(re.search(r"gemini-[12]\b", model))
        if item.mime.startswith("image"):
            return 258 * min(media.patches(media.image_size(item), 768), 7) if older else 1_100
        if item.mime.startswith(("audio", "video")):
            return round(
                media.seconds(item) * (32 if item.mime.startswith("audio") else 290 if older else 100)
            )
        return media.pages(item) * (258 if older else 560)

    def prompt_tokens(self, response: Json) -> int | None:
        return positive(_field(_field(response, "usageMetadata") or response, "promptTokenCount")) or None

    def text_block(self, text: str) -> Json:
        return {"text": text}

    def with_text(self, message: Any, text: str, marker: Marker | None = None) -> Json:
        content = _as_content(message)
        return content | {"parts": [*content["parts"], self.text_block(text)]}

    def user_message(self, text: str, marker: Marker | None = None) -> Json:
        return {"role": "user", "parts": [self.text_block(text)]}

    def with_block(self, message: Any, slot: int, block: Json) -> Json:
        return super().with_block(_as_content(message), slot, block)

    def with_result(self, message: Any, slot: int, text: str) -> Json:
        part = own(_as_content(message)["parts"][slot])
        name = "functionResponse" if "functionResponse" in part else "function_response"
        result = {key: value for key, value in own(part[name]).items() if key != "parts"}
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

    def summary_call(self, model: str, instructions: str, text: str, limit: int) -> tuple[str, Json]:
        return f"/v1beta/models/{model.removeprefix('models/')}:generateContent", {
            "systemInstruction": {"parts": [{"text": instructions}]},
            "contents": [self.user_message(text)],
            "generationConfig": {"maxOutputTokens": limit},
        }

    def on_the_wire(self, request: Json) -> tuple[Json, Json, Json]:
        return _rest_body(request), own(_field(_http_options(request), "headers")), {}

    def takes_follow_up(self, request: Json) -> bool:
        body = _rest_body(request)
        config, mode = (
            _field(body, "generationConfig"),
            _field(_field(body, "toolConfig"), "functionCallingConfig"),
        )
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
            kept = as_sent(body[name], "stopSequences stop_sequences candidateCount candidate_count")
            body[name] = kept | dict.fromkeys(kept.keys() & {"maxOutputTokens", "max_output_tokens"}, limit)
        # Roles must alternate, and Vertex takes no text beside results.
        turn = {"role": "model", "parts": [self.text_block("Noted.")]}
        return body | {"contents": [*map(_as_content, request["contents"]), turn, self.user_message(text)]}

    def headers(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key} if key else {}

    def answer(self, response: Json) -> Answer:
        candidate = get(response, "candidates", 0)
        parts = items(get(candidate, "content", "parts"))
        text = "".join(get(part, "text") or "" for part in parts if not get(part, "thought"))
        finish = get(candidate, "finishReason")
        if get(response, "promptFeedback", "blockReason"):
            return Answer(text, "refused")
        # Gemini keeps adding reasons, and all of them but STOP mean an unfinished answer.
        stop = "done" if finish in (None, "STOP") else stop_of(finish, "incomplete")
        return Answer(text, stop, any(get(part, "functionCall") for part in parts))


def _field(value: Any, camel: str) -> Any:
    return get(value, camel) or get(value, _SNAKE.sub(lambda capital: "_" + capital[0].lower(), camel))


def _rest_body(request: Json) -> Json:
    """google-genai takes as one `config` what the API has in several fields."""
    body, config = as_sent(request, "model config"), as_sent(own(request.get("config")), _CLIENT_SIDE)
    for name in [name for name in config if re.fullmatch(_TOP_LEVEL, name)]:
        value = config.pop(name)
        body[name] = (
            {"parts": [{"text": value}]} if name.startswith("system") and isinstance(value, str) else value
        )
    extra = own(_field(_http_options(request), "extraBody"))
    return body | ({"generationConfig": config} if config else {}) | extra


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
