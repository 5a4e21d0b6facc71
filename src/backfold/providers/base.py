"""What every wire format provides, and what several of them share."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from backfold.errors import ShapeError
from backfold.providers.message import Answer, Api, Envelope, Marker, Media, Message, Part, Role
from backfold.providers.plain import Json, dumps, expect, fields, get, items

MARKERS = ("cache_control", "prompt_cache_breakpoint")
_MARKED = (*MARKERS, "output")
_WANTS_STREAM = (
    r"(?i)stream\w*\W+(?:must|is required|should be)|(?:only supports?|requires?|must)\W+(?:\w+ )?stream"
)
# A summary call inherits these fields, and can do without one that the server refuses in these words.
_DISPENSABLE = (
    ("service_tier", r"(?i)service.?tier"),
    ("serviceTier", r"(?i)service.?tier"),
    ("metadata", r"'metadata' parameter is only allowed when 'store'"),
)
MEDIA_NOTE = "[Media was removed to keep the request small enough to send]"

FormatName = Literal["openai", "responses", "anthropic", "gemini", "converse", "ollama"]


class Format(ABC):
    """Readers take plain data. Editors take the caller's own message and return a new one."""

    name: ClassVar[FormatName]
    api: ClassVar[Api]
    list_field: ClassVar[str]  # where a request keeps its messages
    parts_field: ClassVar[str] = "content"
    text_type: ClassVar[str] = "text"
    roles: ClassVar[Mapping[str, Role]]
    # Tokens of framing around a request, a message, and a call or a result.
    framing: ClassVar[tuple[int, int, int]] = (3, 4, 4)
    output_shares_window: ClassVar[bool] = True
    opens_with_user: ClassVar[bool] = True
    merges_neighbours: ClassVar[bool] = True  # model messages in a row are one turn
    item_per_message: ClassVar[bool] = False  # one model turn spans several messages
    borrows_blocks: ClassVar[bool] = False  # servers that are compatible with it take other formats' blocks
    collapses_results: ClassVar[bool] = False  # a client of it cuts old results down
    pairs_loosely: ClassVar[bool] = False  # a result need not have its call's id, so `pair` finds that
    header_arguments: ClassVar[tuple[tuple[str, str], ...]] = ()  # what its SDK sends as which header

    # Reading

    @abstractmethod
    def claims(self, message: Json) -> bool:
        """Whether only this format has a message of this shape."""

    @abstractmethod
    def envelope(self, request: Json) -> Envelope: ...

    @abstractmethod
    def read(self, message: Any, place: str) -> Message: ...

    @abstractmethod
    def media_tokens(self, media: Media, model: str) -> int: ...

    @abstractmethod
    def prompt_tokens(self, response: Json) -> int | None:
        """The prompt's size, from a response or its usage: 0 if unusable, None if not of this format."""

    def tools_text(self, tools: Any) -> str:
        """Tool definitions, about as the model reads them."""
        return dumps(tools)

    def tools_framing(self, model: str) -> int:
        """Tokens that the provider adds when a request has tools."""
        return 0

    def density(self, model: str) -> float:
        """The model's tokens per o200k token, until usage says better."""
        return 1.0

    def system_texts(self, system: Any) -> list[str]:
        """The texts in `Envelope.system`. A schema for the answer counts as its JSON."""
        if isinstance(system, list):
            return [text for item in system for text in self.system_texts(item)]
        return [dumps(get(system, "text") or system)] if system else []

    def role(self, message: Json, place: str) -> Role:
        role = message.get("role")
        if not isinstance(role, str) or role not in self.roles:
            known = ", ".join(self.roles)
            raise ShapeError(
                f"{place}.role: expected one of {known}, found {role!r:.40}", f"{place}.role", role
            )
        return self.roles[role]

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

    @abstractmethod
    def read_block(self, block: Json, place: str) -> Part: ...

    def read_result(self, content: Any, call_id: Any, place: str) -> Part:
        if not isinstance(content, list):
            return Part("result", "" if content is None else dumps(content), id=str(call_id or ""))
        return merged(self.read_content(content, place), str(call_id or ""))

    def pair(self, result: Part, earlier: Iterable[Message]) -> None:  # noqa: B027
        """Gives a result the id of the call that it answers. `earlier` has the newest message first."""

    # Editing

    @abstractmethod
    def with_result(self, message: Any, slot: int, text: str) -> Json:
        """The message with one result's whole content replaced."""

    def with_last_result(self, message: Any, slot: int, text: str) -> Json:
        """The same, for a result that kept its call open, and must now end it."""
        return self.with_result(message, slot, text)

    def without_result(self, message: Any, slot: int) -> Json:
        """Only for formats in which one message holds several results."""
        blocks = [block for at, block in enumerate(get(message, self.parts_field)) if at != slot]
        return own(message) | {self.parts_field: blocks}

    def text_block(self, text: str) -> Json:
        return {"type": self.text_type, "text": text}

    def user_message(self, text: str, marker: Marker | None = None) -> Json:
        return self.with_text({"role": "user"}, text, marker)

    def with_text(self, message: Any, text: str, marker: Marker | None = None) -> Json:
        """The message with text after its own content."""
        content = get(message, self.parts_field)
        if not isinstance(content, list | tuple):
            if marker is None:  # some compatible servers take nothing but strings
                return own(message) | {self.parts_field: f"{content}\n\n{text}" if content else text}
            content = [self.text_block(content)] if content else []
        block = self.text_block(text) | dict([marker] if marker else [])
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
        """Only formats whose reasoning is bound to its prefix need this."""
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

    # Offering a tool

    @abstractmethod
    def tool(self, name: str, description: str, schema: Json) -> Json: ...

    @abstractmethod
    def read_call(self, call: Any) -> Part:
        """One tool call, as it stands in a response."""

    @abstractmethod
    def tool_result(self, call: Any, text: str) -> Json: ...

    # Summary calls

    @abstractmethod
    def summary_call(self, model: str, instructions: str, text: str, limit: int) -> tuple[str, Json]:
        """A path and a body. It offers no tools and sets no sampling or reasoning parameter."""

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
        return as_sent(request | moved, ""), headers, own(request.get("extra_query"))

    def base_url(self, given: str) -> str:
        """From the value of the provider's variable."""
        return given

    @abstractmethod
    def answer(self, response: Json) -> Answer: ...

    def headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def respell(self, body: Json, complaint: str) -> Json | None:
        """The summary call again, in the form that a server's complaint asks for."""
        wants_stream = re.search(_WANTS_STREAM, complaint) and not body.get("stream")
        return body | {"stream": True} if wants_stream else without_refused(body, complaint)

    # Follow-ups: summary calls that repeat a view, and so are read from the cache

    @abstractmethod
    def takes_follow_up(self, request: Json) -> bool:
        """Whether it lets the model answer in plain text, and has no tool that the server would run."""

    def drops_reasoning(self, model: str) -> bool:
        """Whether a user's message makes the model drop the reasoning before it."""
        return False

    def cut_short(self, request: Json, length: int) -> Json:
        """The request as it was when it had `length` messages, with the newest cache marker at its end."""
        kept, later = request[self.list_field][:length], request[self.list_field][length:]
        moving = {name: request[name] for name in MARKERS if request.get(name)}
        marker = next(filter(None, [moving, *map(markers, later)]), dict[str, Any]())
        field = "output" if get(kept[-1], "output") else self.parts_field
        content = get(kept[-1], field)
        blocks = [self.text_block(content)] if content and isinstance(content, str) else items(content)
        if marker and blocks and not markers(blocks[-1]):
            kept[-1] = kept[-1] | {field: [*blocks[:-1], blocks[-1] | marker]}
        return {name: value for name, value in request.items() if name not in moving} | {
            self.list_field: kept
        }

    @abstractmethod
    def follow_up(self, request: Json, text: str, limit: int) -> Json:
        """The body that asks `text` after a request. All that the cache depends on stays as it is."""


def without_refused(body: Json, complaint: str) -> Json | None:
    """A field that may govern where the text goes is never dropped: that call has to fail."""
    for refused, words in _DISPENSABLE:
        if refused in body and re.search(words, complaint):
            return {name: value for name, value in body.items() if name != refused}
    return None


def offers(tools: Any, name: str) -> bool:
    """Whether a request's tools, in any format, hold one of this name."""
    if isinstance(tools, list | tuple):
        return any(offers(tool, name) for tool in tools)
    groups = ("function", "tools", "functionDeclarations", "function_declarations", "toolSpec")
    found = get(tools, "name") or getattr(tools, "__name__", None)
    return found == name or any(offers(inner, name) for group in groups if (inner := get(tools, group)))


def as_sent(request: Json, dropped: str) -> Json:
    """A request's body, from what may be the arguments of an SDK, without the fields named in `dropped`."""
    unsent = f"{dropped} extra_body extra_headers extra_query timeout".split()
    whole = request | own(request.get("extra_body"))
    return {name: value for name, value in whole.items() if name not in unsent and _is_given(value)}


def _is_given(value: Any) -> bool:
    """Any other type is an SDK's mark for "not given"."""
    return isinstance(value, str | int | float | list | tuple) or fields(value) is not None


def own(value: Any) -> Json:
    """A shallow copy that is safe to change."""
    return dict(fields(value) or {})


def merged(parts: list[Part], call_id: str) -> Part:
    text = "\n".join(part.text for part in parts if part.text)
    return Part("result", text, id=call_id, media=tuple(media for part in parts for media in part.media))


def unknown(block: Json) -> Part:
    """A block that passes through. It counts as its JSON, less anything encoded."""
    hidden = 0

    def readable(value: Any, key: str = "") -> Any:
        nonlocal hidden
        if isinstance(value, dict):
            return {name: readable(item, str(name)) for name, item in value.items() if name not in MARKERS}
        if isinstance(value, list):
            return [readable(item, key) for item in value]
        if isinstance(value, str) and len(value) > 200 and key.startswith("encrypted"):
            hidden += sealed_tokens(value)
            return ""
        if isinstance(value, str) and len(value) > 2000 and " " not in value[:2000]:
            hidden += min(len(value) // 4, 1500)  # most likely encoded media
            return value[:64]
        return value

    text = dumps(readable(block))
    return Part("other", text, hidden=hidden)


def sealed_tokens(encrypted: Any) -> int:
    """Encrypted text is base64 of the text plus an envelope of roughly constant size."""
    return max(0, (len(encrypted) * 3 // 4 - 650) // 5) if isinstance(encrypted, str) else 0


def markers(value: Any) -> Json:
    """The first cache marker on a message or block, or within its content."""
    found = fields(value) or {}
    for inner in (*items(found.get("content")), *items(found.get("output"))):
        if nested := markers(inner):
            return nested
    return {name: found[name] for name in MARKERS if found.get(name)}


def marker_of(message: Json) -> Marker | None:
    if (
        type(message) is dict
        and message.keys().isdisjoint(_MARKED)
        and type(message.get("content")) is not list
    ):
        return None  # the usual case, told quickly
    return next(iter(markers(message).items()), None)


def unmarked(value: Any) -> Any:
    if not markers(value):
        return value
    return {
        name: [unmarked(inner) for inner in item]
        if name in ("content", "output") and isinstance(item, list)
        else item
        for name, item in own(value).items()
        if name not in MARKERS
    }


def text_keeping_marker(form: Format, content: Any, text: str) -> str | list[Json]:
    """New content for a result. A cache marker in the old content stays."""
    marker = markers({"content": content})
    return [form.text_block(text) | marker] if marker else text
