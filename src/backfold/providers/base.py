"""`Provider`, which holds all that backfold knows of one API, and `Route`, one of its paths at a server.

A new API must give a name, an address, a path, its usage fields and `answer`. Everything else has a default,
which is that of a plain chat API: a list of messages, each with a role and a content. Providers hold no state
and do no I/O, so the core can import them.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Literal
from urllib.parse import quote

from msgspec import Struct

from backfold.errors import InvalidRequestError, ShapeError
from backfold.providers.message import (
    MARKERS,
    Envelope,
    Marker,
    Media,
    Message,
    Part,
    Role,
    marker_of,
    markers,
    merged,
    unknown,
    unmarked,
)
from backfold.providers.plain import Json, as_object, as_sent, dumps, expect, get, items, own, without
from backfold.providers.replies import Answer, Reply, Stream, ToolCall, UsageFields

MEDIA_NOTE = "[Media was removed to keep the request small enough to send]"
REASONING_NOTE = "[Reasoning omitted]"
NOTED = "Noted."  # a model turn of our own, where the order of roles demands one

# A server that refuses a call which is no stream, and speaks of streams, wants one.
_WANTS_STREAM = r"(?i)\bstream(?:s|ed|ing)?\b"
# A summary call inherits these fields, and can do without one that the server refuses in these words.
_DISPENSABLE = (
    ("service_tier", r"(?i)service.?tier"),
    ("serviceTier", r"(?i)service.?tier"),
    ("stream_options", "stream_options"),
    ("metadata", r"'metadata' parameter is only allowed when 'store'"),
)


class Api(Struct, frozen=True):
    """Where an API's own server is, and the environment variables that its SDK reads."""

    url: str
    url_variable: str
    key_variables: tuple[str, ...]
    token_variable: str = ""  # the one of those whose value is sent as a bearer token
    needs_key: bool = True
    on_aws: bool = False  # The URL has a {region}, and a call with no key is signed.


class RequestFields(Struct, frozen=True):
    """What the fields of an API's requests are for. Gateways mix fields, so each list holds in every API.

    The patterns are matched against a name in lower case and without underscores. See `inheritance`.
    """

    known: tuple[str, ...] = ()  # `envelope` reads these, or no model is shown them
    not_inherited: str = ""  # a pattern for those that shape the prompt, the answer or its delivery
    mixed: str = ""  # a pattern for objects that hold both inherited fields and others
    of_one_model: tuple[str, ...] = ()  # These name other models, or features that another model may lack.
    rules: tuple[str, ...] = ()  # These say where text may go, and frameworks send them on as they are.


class Provider(ABC):
    """Readers take plain data. Editors take the caller's own message and return a new one."""

    name: ClassVar[str]  # as in `format=` and "FORMAT:MODEL"
    api: ClassVar[Api]
    path: ClassVar[str]  # of a call, after `api.url`
    usage_fields: ClassVar[UsageFields]
    request_fields: ClassVar[RequestFields] = RequestFields()
    trace_name: ClassVar[str] = ""  # OpenTelemetry's `gen_ai.provider.name`, if that is not `name`
    trace_operation: ClassVar[str] = "chat"

    # Detection. It looks only at the providers whose `list_field` the request has.

    history_fields: ClassVar[tuple[str, ...]] = ()  # Only these can say that the server holds the history.
    call_fields: ClassVar[tuple[str, ...]] = ()  # Any of these shows that a tool call is of this API.

    def claims(self, message: Json) -> bool:
        """Whether only this API has a message of this shape."""
        return False

    def is_shown_by(self, body: Json, messages: Sequence[Json]) -> bool:
        return any(map(self.claims, messages))

    def claims_call(self, call: Any) -> bool:
        return any(get(call, field) is not None for field in self.call_fields)

    def is_lone_message(self, value: Any) -> bool:
        """Whether the API takes this value in place of a list of one message."""
        return False

    def is_held(self, request: Json) -> bool:
        """Whether the server holds the history, so that the request carries only the newest messages."""
        return any(map(request.get, self.history_fields))

    # Reading

    list_field: ClassVar[str] = "messages"  # where a request keeps its messages
    parts_field: ClassVar[str] = "content"  # where a message keeps its text or its blocks
    text_type: ClassVar[str] = "text"  # empty if its blocks have no type
    roles: ClassVar[Mapping[str, Role]] = {"system": "system", "user": "user", "assistant": "model"}
    opens_with_user: ClassVar[bool] = True
    merges_neighbours: ClassVar[bool] = True  # Model messages in a row are one turn.
    item_per_message: ClassVar[bool] = False  # One model turn spans several messages.
    collapses_results: ClassVar[bool] = False  # One of its clients cuts old results down.
    pairs_loosely: ClassVar[bool] = False  # A result need not have its call's id, so `pair` finds that.

    def envelope(self, request: Json) -> Envelope:
        return Envelope(model_of(request), request.get("system"), request.get("tools") or None)

    def read(self, message: Any, place: str) -> Message:
        """`place` says where the message is, for an error."""
        role = self.role(expect(message, dict, place), place)
        return Message(role, self.read_content(message.get(self.parts_field), f"{place}.{self.parts_field}"))

    def role(self, message: Json, place: str) -> Role:
        role = message.get("role")
        if not isinstance(role, str) or role not in self.roles:
            known = ", ".join(self.roles)
            raise ShapeError(
                f"{place}.role: expected one of {known}, found {role!r:.40}", f"{place}.role", role
            )
        return self.roles[role]

    def role_name(self, role: Role) -> str:
        """What a message that we write calls this role: the first name that `roles` has for it."""
        return next((name for name, meant in self.roles.items() if meant == role), role)

    def read_content(self, content: Any, place: str) -> list[Part]:
        if content is None or isinstance(content, str):
            return [Part("text", content)] if content else []
        parts = []
        for slot, block in enumerate(expect(content, list, place)):
            here = f"{place}[{slot}]"
            part = self.read_block(expect(block, dict, here), here)
            part.slot = slot
            parts.append(part)
        return parts

    def read_block(self, block: Json, place: str) -> Part:
        if block.get("type") == self.text_type:
            return Part("text", expect(block.get("text"), str, f"{place}.text"))
        return unknown(block)

    def read_result(self, content: Any, call_id: Any, place: str) -> Part:
        if not isinstance(content, list):
            return Part("result", "" if content is None else dumps(content), id=str(call_id or ""))
        return merged(self.read_content(content, place), str(call_id or ""))

    def pair(self, result: Part, earlier: Iterable[Message]) -> None:  # noqa: B027
        """Gives a result the id of the call that it answers. `earlier` has the newest message first."""

    def system_texts(self, system: Any) -> list[str]:
        """The texts in `Envelope.system`. A schema for the answer counts as its JSON."""
        if isinstance(system, list):
            return [text for item in system for text in self.system_texts(item)]
        return [dumps(get(system, "text") or system)] if system else []

    # Counting

    # The tokens around a request, around a message, and around a call or a result
    framing: ClassVar[tuple[int, int, int]] = (3, 4, 4)
    output_shares_window: ClassVar[bool] = True

    def media_tokens(self, item: Media, model: str) -> int:
        return 768  # a middling picture

    def tools_text(self, tools: Any) -> str:
        """Tool definitions, about as the model reads them."""
        return dumps(tools)

    def tools_framing(self, model: str) -> int:
        """Tokens that the provider adds when a request has tools."""
        return 0

    def density(self, model: str) -> float:
        """The model's tokens per o200k token, until a reply's usage shows the real rate."""
        return 1.0

    def prompt_tokens(self, usage: Json, response: Json) -> int | None:
        """The prompt's size. It is None if the usage is not this API's, and 0 if it is of no use to us."""
        return self.usage_fields.prompt_in(usage) or None

    # Editing

    def with_result(self, message: Any, slot: int, text: str) -> Json:
        """The message with one result's whole content replaced."""
        return own(message) | {self.parts_field: self.result_content(get(message, self.parts_field), text)}

    def result_content(self, old: Any, text: str) -> str | list[Json]:
        """New content for a result. A cache marker in the old content stays."""
        marker = markers({"content": old})
        return [self.text_block(text) | marker] if marker else text

    def with_last_result(self, message: Any, slot: int, text: str) -> Json:
        """The same, for a result that kept its call open, and must now end it."""
        return self.with_result(message, slot, text)

    def without_result(self, message: Any, slot: int) -> Json:
        """The message without one result, for formats in which one message holds several."""
        blocks = [block for at, block in enumerate(get(message, self.parts_field)) if at != slot]
        return own(message) | {self.parts_field: blocks}

    def text_block(self, text: str) -> Json:
        return {"type": self.text_type, "text": text} if self.text_type else {"text": text}

    def as_blocks(self, content: Any) -> list[Any]:
        return [self.text_block(content)] if content and isinstance(content, str) else items(content)

    def user_message(self, text: str, marker: Marker | None = None) -> Json:
        return self.with_text({"role": self.role_name("user")}, text, marker)

    def with_text(self, message: Any, text: str, marker: Marker | None = None) -> Json:
        """The message with text after its own content."""
        content = get(message, self.parts_field)
        if not isinstance(content, list | tuple):
            if marker is None:  # Some compatible servers take nothing but strings.
                return own(message) | {self.parts_field: f"{content}\n\n{text}" if content else text}
            content = [self.text_block(content)] if content else []
        block = self.text_block(text)
        if marker:
            block |= dict([marker])
        return own(message) | {self.parts_field: [*content, block]}

    def without_tail(self, message: Any, slot: int, length: int) -> tuple[Json, Marker | None]:
        """The message less the last `length` characters of one text, and any marker that went with them."""
        content = get(message, self.parts_field)
        if isinstance(content, str):
            return own(message) | {self.parts_field: content[:-length].removesuffix("\n\n")}, None
        blocks = list(content)
        rest = get(blocks[slot], "text")[:-length].removesuffix("\n\n")
        if rest.strip():
            return self.with_block(message, slot, own(blocks[slot]) | {"text": rest}), None
        removed = blocks.pop(slot)
        return own(message) | {self.parts_field: blocks}, marker_of(removed)

    def with_words(self, message: Any, slot: int, text: str) -> Any:
        """The message with one text, or one document of plain text, replaced."""
        if isinstance(message, str):
            return text
        if isinstance(get(message, self.parts_field), str):
            return own(message) | {self.parts_field: text}
        block = get(message, self.parts_field, slot)
        rest = own(block) if get(block, "text") else self.text_block(text) | markers(block)
        return self.with_block(message, slot, rest | {"text": text})

    def without_media(self, message: Any, slot: int) -> Json:
        note = self.text_block(MEDIA_NOTE)
        return self.with_block(message, slot, note | markers(get(message, self.parts_field, slot)))

    def without_reasoning(self, message: Any) -> Any:
        """The message without its reasoning. Only APIs that bind reasoning to its prefix need this."""
        return message

    def without_markers(self, message: Any) -> Any:
        return unmarked(message)

    def with_block(self, message: Any, slot: int, block: Json) -> Json:
        blocks = list(get(message, self.parts_field))
        blocks[slot] = block
        return own(message) | {self.parts_field: blocks}

    def finish(self, request: Json, messages: Sequence[Any]) -> Json:
        """The request with other messages in it."""
        return request | {self.list_field: messages}

    def without_thinking(self, request: Json) -> Json | None:
        """The request without its signed reasoning, or None if it has none. Unreadable messages stay."""

        def stripped(message: Any) -> Any:
            with suppress(InvalidRequestError):
                if self.read(message, "message").signed:
                    return self.without_reasoning(message)
            return message

        before = items(get(request, self.list_field))
        after = list(map(stripped, before))
        return None if after == before else self.finish(request, after)

    # Offering a tool

    tool_groups: ClassVar[tuple[str, ...]] = ("function",)  # the fields in which a tool's definition nests

    def tool(self, name: str, description: str, schema: Json) -> Json:
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", "function": function}

    def read_call(self, call: Any) -> Part:
        """One tool call, as it stands in a response."""
        return function_call(get(call, "function"), get(call, "id"))

    def tool_result(self, call: Any, text: str) -> Json:
        return {"role": "tool", "tool_call_id": get(call, "id"), self.parts_field: text}

    # Calling it

    header_arguments: ClassVar[tuple[tuple[str, str], ...]] = ()  # what its SDK sends as which header
    list_headers: ClassVar[tuple[str, ...]] = ()  # Two values for one of these headers add up.
    shares_gateways: ClassVar[bool] = False  # A gateway takes the same rules in every API that has this.
    stream: ClassVar[type[Stream]] = Stream

    def base_url(self, given: str) -> str:
        """The URL that a value of `api.url_variable` stands for."""
        return given

    def call_path(self, model: str) -> str:
        return self.path

    def headers(self, key: str) -> dict[str, str]:
        return bearer(key)

    def headers_for_another_model(self, headers: dict[str, str], body: Json) -> dict[str, str]:
        """The agent's headers, without those of this API that another model may refuse."""
        return headers

    def summary_request(self, model: str, instructions: str, text: str, limit: int) -> Json:
        """The body of a summary call. It offers no tools and sets no sampling or reasoning parameter.

        Each API has its own name for the output limit, so this default leaves `limit` to the subclass.
        """
        messages = [
            {"role": self.role_name("system"), self.parts_field: instructions},
            self.user_message(text),
        ]
        return {"model": model, self.list_field: messages}

    def settings_for_summaries(self, request: Json, model: str) -> Json:
        """The fields of an agent's request that shape the answer, but that a call to `model` needs too."""
        return {}

    def on_the_wire(self, request: Json) -> tuple[Json, Json, Json]:
        """The body, the headers and the query that an SDK makes of its arguments."""
        headers = own(request.get("extra_headers"))
        for argument, header in self.header_arguments:
            value = request.get(argument)
            if value and isinstance(value, str | list | tuple):
                headers[header] = value if isinstance(value, str) else ",".join(map(str, value))
        moved = dict.fromkeys(argument for argument, _ in self.header_arguments)
        return as_sent(request | moved), headers, own(request.get("extra_query"))

    def respell(self, body: Json, complaint: str) -> Json | None:
        """The summary call again, in the form that a server's complaint asks for."""
        if re.search(_WANTS_STREAM, complaint) and not body.get("stream"):
            return self.streamed(body)
        return without_refused(body, complaint)

    def streamed(self, body: Json) -> Json:
        """The call as one that asks for a stream, with its usage."""
        return body | {"stream": True}

    @abstractmethod
    def answer(self, response: Json) -> Answer:
        """The text of a whole response, and why the model stopped."""

    # Follow-ups are summary calls that repeat a view, so that the provider reads it from its cache.

    def takes_follow_up(self, request: Json) -> bool:
        """Whether it lets the model answer in plain text, and has no tool that the server would run."""
        return False

    def drops_reasoning(self, request: Json) -> bool:
        """Whether a user's message makes the model drop the reasoning before it."""
        return False

    def cut_short(self, request: Json, length: int) -> Json:
        """The request as it was when it had `length` messages, with the newest cache marker at its end."""
        kept, later = request[self.list_field][:length], request[self.list_field][length:]
        moving = {name: request[name] for name in MARKERS if request.get(name)}
        marker = next(filter(None, [moving, *map(markers, later)]), dict[str, Any]())
        field = "output" if get(kept[-1], "output") else self.parts_field
        blocks = self.as_blocks(get(kept[-1], field))
        if marker and blocks and not markers(blocks[-1]):
            kept[-1] = kept[-1] | {field: [*blocks[:-1], blocks[-1] | marker]}
        return without(request, *moving) | {self.list_field: kept}

    def follow_up(self, request: Json, text: str, limit: int) -> Json:
        """The body that asks `text` after a request. All that the cache depends on stays as it is."""
        return as_sent(request) | {self.list_field: [*request[self.list_field], self.user_message(text)]}

    # The turns of our own agents

    reply_field: ClassVar[str] = ""  # A response that lacks this field is some other server's.
    groups_results: ClassVar[bool] = False  # All the results of a turn go in one user message.

    def refuses_tools(self, model: str) -> bool:
        """Whether the API's own server takes no tools for this model."""
        return False

    def output_limit(self, window: int) -> int:
        """What each turn sets aside for the answer. Most APIs need no limit, so none is set."""
        return 0

    def turn_request(
        self, model: str, system: str, tools: list[Json], messages: list[Json], window: int
    ) -> Json:
        """An agent's request, as a session reads it."""
        opening = {"role": self.role_name("system"), self.parts_field: system}
        return {"model": model, self.list_field: [opening, *messages], "tools": tools}

    def turn_call(self, request: Json) -> tuple[str, Json]:
        """The path and the body that ask for the reply to a view, as a stream if the API has one."""
        return self.path, self.streamed(request)

    def model_message(self, text: str, model: str = "") -> Json:
        return {"role": self.role_name("model"), self.parts_field: text}

    def said(self, response: Json, model: str) -> tuple[list[Json], list[Json]]:
        """A response's messages, fit to be sent back, and the tool calls among them."""
        return [self.model_message(self.answer(response).text, model)], []

    def reply(self, response: Json, model: str = "") -> Reply:
        answer = self.answer(response)
        if answer.stop != "done":  # Its calls and signatures may be unfinished.
            return Reply(answer.text, answer.stop, [], [], response)
        messages, found = self.said(response, model)
        if not found and not answer.text.strip():
            return Reply("", "empty", [], [], response)
        parts = [(self.read_call(raw), raw) for raw in found]
        calls = [ToolCall(part.name, as_object(part.text), raw) for part, raw in parts]
        return Reply(answer.text, "done", messages, calls, response)

    def results(self, calls: Sequence[ToolCall], outputs: Sequence[str]) -> list[Json]:
        """The messages that answer a reply's calls."""
        results = [self.tool_result(call.raw, text) for call, text in zip(calls, outputs, strict=True)]
        return (
            [{"role": self.role_name("user"), self.parts_field: results}] if self.groups_results else results
        )

    # Relaying it

    # The relay refuses a request in the first of these wordings, and recognises all of them as an overflow.
    overflow_words: ClassVar[tuple[str, ...]] = (
        "This model's maximum context length is {limit} tokens. "
        "However, your messages resulted in {tokens} tokens.",
    )
    models_path: ClassVar[str] = ""  # where a server lists its models, after `api.url`
    window_field: ClassVar[str] = ""  # the name under which that list states a window
    loads_models: ClassVar[bool] = False  # The request or the server sets the window, and not the model.
    needs_messages: ClassVar[bool] = True  # If not, a request with none is of another kind, and is passed on.
    opening_events: ClassVar[tuple[str, ...]] = ()  # These are empty, and an error may still follow them.

    def route(self, path: str, query: Container[str]) -> Route | None:
        """The route, if a POST to this path carries a conversation in this format."""
        return Route(self) if path.endswith(self.path) else None

    def load_call(self, host: str, path: str, body: Json) -> tuple[Json, str] | None:
        """A body that makes the server load this request's model, and the page that then has its window."""
        return None

    def strictness(self, body: Json) -> Json:
        """The fields that make a server report an overflow, where it would drop old messages in silence."""
        return {}

    def error_body(self, status: int, message: str, code: str | None) -> Json:
        kind = "api_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def fails_late(self, body: Json) -> bool:
        """Whether the API reports this request's overflow as an event, after a status of 200."""
        return False

    def error_events(self, error: Json, model: str) -> list[Json]:
        """An error body as the events of a stream, for a request that `fails_late`."""
        return [error]

    def unwrapped(self, event: Json) -> Json:
        """An event or a response, out of any envelope that a host puts it in."""
        return event

    def with_usage(self, earlier: Json, event: Json) -> Json:
        """What to read usage from, given this event and the last result that had any."""
        return event

    def served_model(self, event: Json) -> object:
        """The model that a response, or one of its events, says that it came from."""
        return event.get("model") or get(event, self.usage_fields.wrapper, "model")


@dataclass(frozen=True)
class Route:
    """A path that carries a conversation. A provider has a subclass for each host that reshapes its calls."""

    form: Provider
    model: str = ""  # if the path names it
    cloud: Literal["", "azure", "bedrock", "vertex"] = ""
    deployment: str = ""  # the customer's own name for a model, if the path has one
    wrapped: bool = False  # A login's service wraps the request in an envelope.
    late_errors: bool = False  # A stream's first event may be an error that another view can cure.

    def is_foreign(self, body: Json) -> bool:
        """Whether a body is in another API's format, on a route that several share."""
        return False

    def request(self, body: Json) -> Any:
        """The request as a session reads it."""
        return body | {"model": self.model} if self.model else body

    def body(self, original: Json, view: Json) -> Json:
        """The body that sends a view. It undoes what `request` did."""
        return without(view, "model") if self.model and "model" not in original else view

    def summary_path(self, path: str, form: Provider, model: str, *, own: bool = False) -> str | None:
        """Where this server takes a summary call in `form`, which has the same `api` as this route.

        `own` says that `model` is the name that the request gives its own model.
        """
        return path.removesuffix(self.form.path) + form.call_path(model)

    def summary_body(self, original: Json, body: Json) -> Json:
        """A summary call as this host takes it. `original` is the agent's request."""
        return body

    def models_paths(self, path: str, model: str) -> list[str]:
        """Where this server may describe a model: on a page of its own, or in the list of all."""
        if not self.form.models_path:
            return []
        listing = path.removesuffix(self.form.path) + self.form.models_path
        return [f"{listing}/{quote(model, safe='')}", listing]

    def error(self, status: int, message: str, code: str | None = None) -> Json:
        return self.form.error_body(status, message, code)

    def overflow(self, tokens: int, limit: int, reason: str) -> Json:
        """An overflow error. The provider's own words come first, since clients recover by matching them."""
        words = self.form.overflow_words[0].format(tokens=tokens, limit=limit)
        return self.error(400, f"{words} backfold: {reason}", "context_length_exceeded")


def model_of(request: Json) -> str:
    model = request.get("model")
    return model if isinstance(model, str) else ""


def user_of(request: Json) -> str:
    """The end user that a request names. Gateways take any of these fields in any format."""
    fields = request.get("user"), request.get("safety_identifier"), get(request, "metadata", "user_id")
    return "\n".join(str(field) for field in fields if field)


def function_call(function: Any, call_id: Any) -> Part:
    arguments = get(function, "arguments") or get(function, "input") or ""
    return Part("call", dumps(arguments), name=str(get(function, "name") or ""), id=str(call_id or ""))


def bearer(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def without_refused(body: Json, complaint: str) -> Json | None:
    """The body without a dispensable field that was refused. A rule on where text may go is never dropped."""
    for refused, words in _DISPENSABLE:
        if refused in body and re.search(words, complaint):
            return without(body, refused)
    return None
