"""Ollama's own chat API, as the body on the wire or as its Python client's arguments."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from backfold.providers import media
from backfold.providers.base import MEDIA_NOTE, Format, as_sent, own, unknown
from backfold.providers.message import Answer, Api, Envelope, Marker, Media, Message, Part
from backfold.providers.models import Window
from backfold.providers.openai import OpenAI, model_of
from backfold.providers.plain import Json, dumps, expect, get, items, plain, positive
from backfold.providers.stops import stop_of

# The server picks its default by the machine's video memory. It drops what does not fit, with no error.
LEAST_DEFAULT = Window(4_096, 4_096, assumed_from="Ollama")

_CHAT = OpenAI()  # tools are declared as they are there
_OWN_FIELDS = ("options", "keep_alive", "think", "format", "truncate")
_FOREIGN_FIELDS = ("max_tokens", "max_completion_tokens", "response_format", "tool_choice", "stream_options")
_MOST_RESULTS = 200  # of one turn, that are paired with their calls
_PORT = 11434


class Ollama(Format):
    name = "ollama"
    api = Api(f"http://127.0.0.1:{_PORT}", "OLLAMA_HOST", ("OLLAMA_API_KEY",), needs_key=False)
    list_field = "messages"
    roles = {"system": "system", "user": "user", "assistant": "model", "tool": "user"}  # noqa: RUF012
    framing = (4, 5, 12)
    opens_with_user = False
    merges_neighbours = False
    pairs_loosely = True

    def claims(self, message: Json) -> bool:
        calls = items(message.get("tool_calls"))
        return (
            isinstance(message.get("thinking"), str)
            or ("tool_name" in message and "tool_call_id" not in message)
            or any(not get(image, "type") for image in items(message.get("images")))
            or any(map(is_call, calls))
        )

    def is_shown_by(self, body: Json, messages: Sequence[Json]) -> bool:
        """Chat Completions is much like it, so nothing may be there that Ollama would refuse or ignore."""
        shown = any(name in body for name in _OWN_FIELDS) or any(map(self.claims, messages))
        return shown and not any(name in body for name in _FOREIGN_FIELDS) and all(map(_is_taken, messages))

    def envelope(self, request: Json) -> Envelope:
        model, size = model_of(request), positive(get(request, "options", "num_ctx"))
        schema = request.get("format")
        return Envelope(
            model=model,
            system=schema if isinstance(schema, Mapping) else None,
            tools=request.get("tools") or None,
            output_limit=positive(get(request, "options", "num_predict")),
            window=None if is_hosted(model) else Window(size, size) if size else LEAST_DEFAULT,
        )

    def read(self, message: Any, place: str) -> Message:
        role = self.role(expect(message, dict, place), place)
        text = "" if message.get("content") is None else expect(message["content"], str, f"{place}.content")
        images = tuple(map(_image, expect(message.get("images") or [], list, f"{place}.images")))
        if message["role"] == "tool":
            name = str(message.get("tool_name") or message.get("name") or "")
            id = str(message.get("tool_call_id") or name)
            return Message(role, [Part("result", text, name=name, id=id, media=images)])
        thought = message.get("thinking")
        parts = [Part("reasoning", thought)] if thought and isinstance(thought, str) else []
        parts += [Part("text", text)] if text else []
        parts += [Part("media", media=images, slot=1)] if images else []
        for index, call in enumerate(expect(message.get("tool_calls") or [], list, f"{place}.tool_calls")):
            parts.append(self.read_call(expect(call, dict, f"{place}.tool_calls[{index}]")))
        return Message(role, parts)

    def read_block(self, block: Json, place: str) -> Part:
        return unknown(block)  # content is always a string

    def pair(self, result: Part, earlier: Iterable[Message]) -> None:
        """A result names its call's id, its tool or nothing, and clients drop the ids on either side."""
        answered: list[Part] = []
        for message in islice(earlier, _MOST_RESULTS):
            if message.role == "model":
                waiting = [part for part in message.parts if part.kind == "call"]
                for other in answered:
                    taken = next((at for at, call in enumerate(waiting) if call.id == other.id), len(waiting))
                    del waiting[taken : taken + 1]
                likeliest = max(
                    waiting, key=lambda call: (call.id == result.id, call.name == result.name), default=result
                )
                result.id = likeliest.id
                return
            answered += [part for part in message.parts if part.kind == "result"]

    def media_tokens(self, item: Media, model: str) -> int:
        if "gemma" in model:
            return 280
        return min(media.patches(media.image_size(item), 28), 1_600) if "qwen" in model else 768

    def tools_framing(self, model: str) -> int:
        return 80

    def prompt_tokens(self, response: Json) -> int | None:
        return positive(response.get("prompt_eval_count")) or None

    def with_result(self, message: Any, slot: int, text: str) -> Json:
        return _without_images(message) | {"content": text}

    def with_text(self, message: Any, text: str, marker: Marker | None = None) -> Json:
        return super().with_text(message, text)

    def without_media(self, message: Any, slot: int) -> Json:
        return self.with_text(_without_images(message), MEDIA_NOTE)

    def tool(self, name: str, description: str, schema: Json) -> Json:
        return _CHAT.tool(name, description, schema)

    def read_call(self, call: Any) -> Part:
        name, arguments = str(get(call, "function", "name") or ""), get(call, "function", "arguments")
        return Part("call", dumps(plain(arguments or {})), name=name, id=str(get(call, "id") or name))

    def tool_result(self, call: Any, text: str) -> Json:
        link = {"tool_call_id": get(call, "id")} if get(call, "id") else {}
        return {"role": "tool", "tool_name": get(call, "function", "name"), "content": text} | link

    def base_url(self, given: str) -> str:
        """OLLAMA_HOST often has no scheme or no port."""
        if "://" in given:
            return given
        host, slash, path = given.partition("/")
        host = f"127.0.0.1{host}" if host.startswith(":") else host
        port = "" if re.search(r":\d+$", host) else f":{_PORT}"
        return f"http://{host}{port}{slash}{path}"

    def summary_call(self, model: str, instructions: str, text: str, limit: int) -> tuple[str, Json]:
        messages = [{"role": "system", "content": instructions}, {"role": "user", "content": text}]
        return "/api/chat", _whole({"model": model, "messages": messages}, limit)

    def settings_for_summaries(self, request: Json, model: str) -> Json:
        """A call with other options loads the model again, and so does the agent's next one."""
        options, names = plain(own(request.get("options"))), ["keep_alive"]
        if model.removesuffix(":latest") == model_of(request).removesuffix(":latest"):
            options, names = _without_limits(options), [*names, "think", "shift"]
        else:
            options = {name: value for name, value in options.items() if name == "num_ctx"}
        return {name: request[name] for name in names if request.get(name) is not None} | {"options": options}

    def takes_follow_up(self, request: Json) -> bool:
        """The Python client also takes functions as tools and paths as images, which only it can send."""
        return not (
            request.get("format")
            or any(map(callable, items(request.get("tools"))))
            or any(get(message, "images") for message in items(request.get("messages")))
        )

    def follow_up(self, request: Json, text: str, limit: int) -> Json:
        return _whole(
            as_sent(request, "") | {"messages": [*request["messages"], self.user_message(text)]}, limit
        )

    def answer(self, response: Json) -> Answer:
        text, calls = get(response, "message", "content"), bool(get(response, "message", "tool_calls"))
        # The server ends a reply that repeats itself without marking it as done.
        stop = "cut_off" if response.get("done") is False else stop_of(response.get("done_reason"))
        return Answer(text if isinstance(text, str) else "", stop, calls)


def is_call(call: Any) -> bool:
    """Whether a tool call is Ollama's. Chat Completions has a type, and arguments in a string."""
    return isinstance(get(call, "function", "arguments"), Mapping) and not get(call, "type")


def is_hosted(model: str) -> bool:
    """Such a model runs in Ollama's cloud, with its whole window."""
    return model.endswith((":cloud", "-cloud"))


def _is_taken(message: Json) -> bool:
    calls = items(message.get("tool_calls"))
    return (
        message.get("role") not in ("developer", "function")
        and isinstance(message.get("content"), str | None)
        and not any(isinstance(get(call, "function", "arguments"), str) for call in calls)
    )


def _image(image: Any) -> Media:
    """Base64 on the wire. The Python client also takes bytes, a path, or either in an object."""
    value = get(image, "value") or image
    if isinstance(value, bytes) or (isinstance(value, str) and "." not in value[-6:]):
        return Media("image", value)
    return Media("image", source=str(value))


def _without_images(message: Any) -> Json:
    return {name: value for name, value in own(message).items() if name != "images"}


def _without_limits(options: Any) -> Json:
    return {name: value for name, value in own(options).items() if name not in ("stop", "num_predict")}


def _whole(body: Json, limit: int) -> Json:
    """A summary must not be written from a prompt that the server has cut down in silence."""
    options = _without_limits(body.get("options")) | {"num_predict": limit}
    return body | {"stream": False, "truncate": False, "options": options}
