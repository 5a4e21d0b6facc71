"""OpenAI Chat Completions, and the servers that are compatible with it."""

from __future__ import annotations

import re
from typing import Any

from backfold.providers import media
from backfold.providers.base import Format, as_sent, marker_of, own, text_keeping_marker, unknown
from backfold.providers.loading import loaded_by
from backfold.providers.message import Answer, Api, Envelope, Media, Message, Part
from backfold.providers.plain import Json, dumps, expect, get, items, positive
from backfold.providers.stops import stop_of

_NOT_PLAIN = ("audio", "web_search_options", "plugins")
_SIGNED = ("reasoning_details", "thinking_blocks")  # where gateways keep signed reasoning
_PAGE = 800  # its text and its image


class OpenAI(Format):
    name = "openai"
    api = Api("https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",))
    list_field = "messages"
    opens_with_user = False
    merges_neighbours = False
    borrows_blocks = True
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
        thought = message.get("reasoning_content") or message.get("reasoning")
        parts = [Part("reasoning", thought)] if isinstance(thought, str) else []
        parts += self.read_content(content, f"{place}.content")
        if isinstance(message.get("refusal"), str):
            parts.append(Part("text", message["refusal"]))
        for index, call in enumerate(expect(message.get("tool_calls") or [], list, f"{place}.tool_calls")):
            expect(call, dict, f"{place}.tool_calls[{index}]")
            parts.append(_call(call.get("function") or call.get("custom"), call.get("id")))
        if legacy := message.get("function_call"):
            parts.append(_call(legacy, get(legacy, "name")))
        signed = role == "model" and any(map(message.get, _SIGNED))
        return Message(role, parts, marker_of(message), str(message.get("name") or ""), signed=signed)

    def read_block(self, block: Json, place: str) -> Part:
        match block.get("type"):
            case "text":
                return Part("text", expect(block.get("text"), str, f"{place}.text"))
            case "image_url":
                image = block.get("image_url")
                return media.as_part(
                    media.from_url(get(image, "url") or image, "image", get(image, "detail"))
                )
            case "file":
                return file_part(block.get("file"))
            case "input_audio":
                return media.as_part(Media("audio", str(get(block, "input_audio", "data") or "")))
        return unknown(block)

    def media_tokens(self, media: Media, model: str) -> int:
        return media_tokens(media, model)

    def tools_framing(self, model: str) -> int:
        return 80 if model.startswith("gpt-5") else 15

    def tools_text(self, tools: Any) -> str:
        return tools_text(tools)

    def prompt_tokens(self, response: Json) -> int | None:
        return positive(get(response.get("usage") or response, "prompt_tokens")) or None

    def with_result(self, message: Any, slot: int, text: str) -> Json:
        return own(message) | {"content": text_keeping_marker(self, get(message, "content"), text)}

    def without_reasoning(self, message: Any) -> Json:
        kept = {
            k: v for k, v in own(message).items() if k not in (*_SIGNED, "reasoning", "reasoning_content")
        }
        return (
            kept
            if kept.get("content") or kept.get("tool_calls")
            else kept | {"content": "[Reasoning omitted]"}
        )

    def tool(self, name: str, description: str, schema: Json) -> Json:
        return {
            "type": "function",
            "function": {"name": name, "description": description, "parameters": schema},
        }

    def read_call(self, call: Any) -> Part:
        return _call(get(call, "function"), get(call, "id"))

    def tool_result(self, call: Any, text: str) -> Json:
        return {"role": "tool", "tool_call_id": get(call, "id"), "content": text}

    def summary_call(self, model: str, instructions: str, text: str, limit: int) -> tuple[str, Json]:
        # OpenAI's reasoning models reject the older name, and some compatible servers know no other.
        field = "max_completion_tokens" if re.match(r"gpt-(?!oss)|o\d", model) else "max_tokens"
        messages = [{"role": "system", "content": instructions}, {"role": "user", "content": text}]
        return "/chat/completions", {"model": model, "messages": messages, field: limit}

    def respell(self, body: Json, complaint: str) -> Json | None:
        names = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
        unwanted = re.search(r"(?i)unsupported|not supported|unknown|unrecognized|not permitted", complaint)
        if unwanted and any(name in body and name in complaint for name in names):
            return {names.get(name, name): value for name, value in body.items()}
        return super().respell(body, complaint)

    def takes_follow_up(self, request: Json) -> bool:
        return (
            is_free_to_answer(request, get(request, "response_format", "type"))
            and all(get(tool, "type") in ("function", "custom") for tool in items(request.get("tools")))
            and not isinstance(request.get("function_call"), dict)
            and not any(isinstance(request.get(name), dict | list) for name in _NOT_PLAIN)
        )

    def follow_up(self, request: Json, text: str, limit: int) -> Json:
        body = without_calls(as_sent(request, "stop n stream stream_options prediction"))
        body |= {name: limit for name in ("max_tokens", "max_completion_tokens") if name in body}
        return body | {"messages": [*request["messages"], self.user_message(text)]}

    def answer(self, response: Json) -> Answer:
        choice = get(response, "choices", 0)
        content = get(choice, "message", "content")
        text = content if isinstance(content, str) else "".join(get(b, "text") or "" for b in items(content))
        refused = get(choice, "message", "refusal")
        calls = bool(get(choice, "message", "tool_calls") or get(choice, "message", "function_call"))
        return Answer(text, "refused" if refused else stop_of(get(choice, "finish_reason")), calls)


def model_of(request: Json) -> str:
    model = request.get("model")
    return model if isinstance(model, str) else ""


def user_of(request: Json) -> str:
    """Gateways take any of these fields in any format."""
    fields = request.get("user"), request.get("safety_identifier"), get(request, "metadata", "user_id")
    return "\n".join(str(field) for field in fields if field)


def keeps_its_shape(content: Any) -> bool:
    """Whether Claude needs a result's blocks as they are. Gateways pass them on from this format too.

    A tool reference loads a tool, and a browser's tab tools must be answered with its state alone.
    """
    kinds = [get(block, "type") for block in items(content)]
    return "tool_reference" in kinds or kinds == ["browser_state"]


def is_free_to_answer(request: Json, form_of_answer: object) -> bool:
    choice = request.get("tool_choice")
    return form_of_answer in (None, "text") and not (
        isinstance(choice, dict) or choice in ("required", "any")
    )


def without_calls(body: Json) -> Json:
    """OpenAI's cache allows this. Some compatible servers would take the tools out of the prompt."""
    offers = body.get("tools") or "tool_choice" in body
    return body | {"tool_choice": "none"} if offers and re.match(r"gpt-(?!oss)|o\d", model_of(body)) else body


def tools_text(tools: Any) -> str:
    """OpenAI shows schemas as type declarations, which have the names and texts but few of the keys."""
    keys = "type|function|name|description|parameters|properties|required|additionalProperties|strict"
    return re.sub(rf'"(?:{keys})": |["{{}}]', "", dumps(tools))


def file_part(file: Any) -> Part:
    data = get(file, "file_data")
    if isinstance(data, str) and not data.startswith("data:"):
        return media.as_part(Media("application/pdf", data))
    source = data or get(file, "file_url") or get(file, "file_id")
    return media.as_part(media.from_url(source, "application/pdf"))


def media_tokens(item: Media, model: str) -> int:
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
    unresized = item.detail == "original" or (item.detail != "high" and re.search(r"gpt-(5\.[6-9]|6)", model))
    rate = 2.46 if "4.1-nano" in model else 1.62 if "4.1-mini" in model else 1.2
    return round(rate * min(media.patches((width, height), 32), 10_000 if unresized else 2_500))


def _call(function: Any, call_id: Any) -> Part:
    arguments = get(function, "arguments") or get(function, "input") or ""
    return Part("call", dumps(arguments), name=str(get(function, "name") or ""), id=str(call_id or ""))
