"""Ollama's own chat API, as the body on the wire or as its Python client's arguments.

Its window is a setting of the request or the server, and not the model's.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from backfold.providers import media
from backfold.providers.base import MEDIA_NOTE, Api, Provider, RequestFields, model_of
from backfold.providers.message import Envelope, Marker, Media, Message, Part
from backfold.providers.models import Window
from backfold.providers.plain import Json, dumps, expect, get, items, own, plain, positive, without
from backfold.providers.replies import Answer, Stream, UsageFields, stop_of

# The server picks its default by the machine's video memory. It drops what does not fit, with no error.
_LEAST_DEFAULT = Window(4_096, 4_096, assumed_from="Ollama", notice="notice.no_num_ctx")
_OWN_FIELDS = ("options", "keep_alive", "think", "format", "truncate")
_FOREIGN_FIELDS = ("max_tokens", "max_completion_tokens", "response_format", "tool_choice", "stream_options")
_MOST_RESULTS = 200  # Only this many results of one turn are paired with their calls.
_PORT = 11434


class OllamaStream(Stream):
    def __init__(self) -> None:
        super().__init__()
        self._pieces: list[Json] = []

    def feed(self, event: Json) -> str:
        self._pieces.append(own(event.get("message")))
        self._last, self.ended = event, bool(event.get("done"))
        return str(get(event, "message", "content") or "")

    def response(self) -> Json:
        texts = {
            name: "".join(one.get(name) or "" for one in self._pieces) for name in ("content", "thinking")
        }
        calls = [call for one in self._pieces for call in items(one.get("tool_calls"))]
        return self._last | {"message": {"role": "assistant", **texts, "tool_calls": calls}}


class OllamaProvider(Provider):
    name = "ollama"
    api = Api(f"http://127.0.0.1:{_PORT}", "OLLAMA_HOST", ("OLLAMA_API_KEY",), needs_key=False)
    path = "/api/chat"
    usage_fields = UsageFields(
        prompt=("prompt_eval_count",), output=("eval_count",), cached=("prompt_eval_cached_count",), places=()
    )
    request_fields = RequestFields(
        known=("think", "options", "keep_alive"),
        not_inherited="truncate|shift|options|think|format|keepalive",
    )
    overflow_words = ("the input length exceeds the context length.",)
    window_field = "context_length"
    needs_messages = False  # With none, Ollama loads or unloads a model.
    loads_models = True
    reply_field = "message"
    stream = OllamaStream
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
            or any(map(self.claims_call, calls))
        )

    def is_shown_by(self, body: Json, messages: Sequence[Json]) -> bool:
        """Chat Completions is much like it, so nothing may be there that Ollama would refuse or ignore."""
        shown = any(name in body for name in _OWN_FIELDS) or any(map(self.claims, messages))
        return shown and not any(name in body for name in _FOREIGN_FIELDS) and all(map(_is_taken, messages))

    def claims_call(self, call: Any) -> bool:
        """A call of Chat Completions has a type, and its arguments are a string."""
        return isinstance(get(call, "function", "arguments"), Mapping) and not get(call, "type")

    def envelope(self, request: Json) -> Envelope:
        schema = request.get("format")
        return Envelope(
            model=model_of(request),
            system=schema if isinstance(schema, Mapping) else None,
            tools=request.get("tools") or None,
            output_limit=positive(get(request, "options", "num_predict")),
            window=_window(request),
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
        if text:
            parts.append(Part("text", text))
        if images:
            parts.append(Part("media", media=images, slot=1))
        for index, call in enumerate(expect(message.get("tool_calls") or [], list, f"{place}.tool_calls")):
            parts.append(self.read_call(expect(call, dict, f"{place}.tool_calls[{index}]")))
        return Message(role, parts)

    def pair(self, result: Part, earlier: Iterable[Message]) -> None:
        """Picks the likeliest unanswered call, by id, then by tool, then by order. Clients drop the ids."""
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

    def with_result(self, message: Any, slot: int, text: str) -> Json:
        return without(message, "images") | {"content": text}

    def with_text(self, message: Any, text: str, marker: Marker | None = None) -> Json:
        return super().with_text(message, text)

    def without_media(self, message: Any, slot: int) -> Json:
        return self.with_text(without(message, "images"), MEDIA_NOTE)

    def read_call(self, call: Any) -> Part:
        name, arguments = str(get(call, "function", "name") or ""), get(call, "function", "arguments")
        return Part("call", dumps(plain(arguments or {})), name=name, id=str(get(call, "id") or name))

    def tool_result(self, call: Any, text: str) -> Json:
        result = {"role": "tool", "tool_name": get(call, "function", "name"), "content": text}
        if get(call, "id"):
            result["tool_call_id"] = get(call, "id")
        return result

    def base_url(self, given: str) -> str:
        """OLLAMA_HOST often has no scheme or no port."""
        if "://" in given:
            return given
        host, slash, path = given.partition("/")
        host = f"127.0.0.1{host}" if host.startswith(":") else host
        port = "" if re.search(r":\d+$", host) else f":{_PORT}"
        return f"http://{host}{port}{slash}{path}"

    def summary_request(self, model: str, instructions: str, text: str, limit: int) -> Json:
        return _uncut(super().summary_request(model, instructions, text, limit), limit)

    def settings_for_summaries(self, request: Json, model: str) -> Json:
        """A call with other options would load the model again, and so would the agent's next call."""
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

    def drops_reasoning(self, request: Json) -> bool:
        return True

    def follow_up(self, request: Json, text: str, limit: int) -> Json:
        return _uncut(super().follow_up(request, text, limit), limit)

    def answer(self, response: Json) -> Answer:
        text, calls = get(response, "message", "content"), bool(get(response, "message", "tool_calls"))
        # The server ends a reply that repeats itself without marking it as done.
        stop = "cut_off" if response.get("done") is False else stop_of(response.get("done_reason"))
        return Answer(text if isinstance(text, str) else "", stop, calls)

    def turn_request(
        self, model: str, system: str, tools: list[Json], messages: list[Json], window: int
    ) -> Json:
        return super().turn_request(model, system, tools, messages, window) | {"options": {"num_ctx": window}}

    def turn_call(self, request: Json) -> tuple[str, Json]:
        return self.path, request | {"stream": False}

    def said(self, response: Json, model: str) -> tuple[list[Json], list[Json]]:
        given = {name: value for name, value in own(response.get("message")).items() if value}
        return [self.model_message("") | given], items(given.get("tool_calls"))

    def load_call(self, host: str, path: str, body: Json) -> tuple[Json, str] | None:
        if f".{host}".endswith(".ollama.com"):  # Ollama's own cloud gives each model its whole window.
            return None
        model = model_of(body)
        # A request with no messages loads the model. With a `keep_alive` of 0 it would unload it.
        settings = without(self.settings_for_summaries(body, model), "keep_alive")
        return settings | {"model": model, "messages": [], "stream": False}, path.removesuffix("chat") + "ps"

    def strictness(self, body: Json) -> Json:
        return {"truncate": False} if body.get("truncate") is None else {}

    def error_body(self, status: int, message: str, code: str | None) -> Json:
        return {"error": message}


def _window(request: Json) -> Window | None:
    if model_of(request).endswith((":cloud", "-cloud")):  # It runs in Ollama's cloud, with its whole window.
        return None
    size = positive(get(request, "options", "num_ctx"))
    return Window(size, size) if size else _LEAST_DEFAULT


def _is_taken(message: Json) -> bool:
    """Whether Ollama would accept the message."""
    calls = items(message.get("tool_calls"))
    return (
        message.get("role") not in ("developer", "function")
        and isinstance(message.get("content"), str | None)
        and not any(isinstance(get(call, "function", "arguments"), str) for call in calls)
    )


def _image(image: Any) -> Media:
    """An image is base64 on the wire. The Python client also takes bytes, a path, or either in an object."""
    value = get(image, "value") or image
    if isinstance(value, bytes) or (isinstance(value, str) and "." not in value[-6:]):
        return Media("image", value)
    path = str(value)
    return Media("image", source=path, name=path.replace("\\", "/").rpartition("/")[2])


def _without_limits(options: Any) -> Json:
    return without(options, "stop", "num_predict")


def _uncut(body: Json, limit: int) -> Json:
    """A summary must not be written from a prompt that the server has cut down in silence."""
    options = _without_limits(body.get("options")) | {"num_predict": limit}
    return body | {"stream": False, "truncate": False, "options": options}
