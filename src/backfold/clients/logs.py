"""What the readers of logs share: `LogReader`, which each of them fills in, and the tools to do that with.

A reader gets a log's records, parsed, and opens no file. `RequestBuilder` and the functions for blocks serve
a client that logs in a shape of its own. Blocks are in Anthropic's shape.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, TypeVar

from msgspec import Struct

from backfold.providers import ANTHROPIC, OPENAI, RESPONSES
from backfold.providers.plain import Json, positive

NO_RESULT = "[The call was interrupted, and has no result]"
# In a field with one of these names, even a single word is text.
SPEECH_FIELD = (
    r"(?:text|content|message|prompt|input|output|result|reply|answer|response|body|part|attachment)s?"
)
# What a reader raises on a record of another shape than it knows.
UNKNOWN_SHAPE = (AttributeError, TypeError, LookupError, ValueError, RecursionError)

# A record as it was parsed, by which its line is found, and the part of it that should have been read.
Spoken = tuple[object, object]
_Entry = TypeVar("_Entry")


class LoggedReply(Struct):
    """What a log says of one reply of the model."""

    marks: list[str] = []  # its calls' ids and the starts of its texts
    model: str = ""
    prompt: int = 0  # tokens, cached or not; 0 if the log does not say
    cached: int | None = None
    output: int = 0
    hour_cache: bool = False  # it wrote to a cache that lasts an hour
    window: int = 0  # the one that the client believed in
    compacted: bool = False  # the client has compacted since the reply before
    by_hand: bool = False  # the user asked for that compaction
    at: float | None = None  # seconds since 1970; `history.replies` takes it from the reply's record


class LoggedCompaction(Struct, frozen=True):
    """One of the client's own compactions, as two requests in the format of the whole conversation."""

    since: Any  # what was said since the compaction before; it tells where this one stands
    sent: Any  # the first request after it
    readable: bool = True


class LogHeader(Struct, frozen=True):
    """What a log's first record says of its ties to other logs."""

    id: str = ""  # of the conversation
    by_subagent: bool = False
    # A fork or a rewind may log only what is new. It then goes on from the first bytes of another file.
    base: str = ""  # a glob pattern for that file's name
    base_bytes: int = 0


class LogReader(Struct, frozen=True):
    """How one client's log is read. The first six functions take all the records."""

    claims: Callable[[list[Json]], bool]  # whether this client wrote them
    # The whole conversation, last reply included, without the client's own compactions.
    request: Callable[[list[Json]], Any]
    # Each record, with the part of it that the request should hold. Omit only what was never sent to the
    # model. An unknown record is given whole, so that the user is told that its text was not read.
    spoken: Callable[[list[Json]], Iterable[Spoken]] = lambda records: zip(records, records, strict=True)
    # The texts in the user's role, as they stand in that request, of which the log shows that no user typed
    # them. Replay does not count these among the user's messages.
    client_texts: Callable[[list[Json]], Iterable[str]] = lambda records: ()
    replies: Callable[[list[Json]], Iterable[tuple[Json, LoggedReply]]] = lambda records: ()  # with records
    compactions: Callable[[list[Json]], Iterable[LoggedCompaction]] = lambda records: ()  # oldest first
    folder: Callable[[Json], object] = lambda record: record.get("cwd")  # in which the client worked
    time: Callable[[Json], object] = lambda record: record.get("timestamp")  # in ISO 8601, or as a number
    header: Callable[[Json], LogHeader] | None = None
    # The client's other files, which are not read. `replay.files` explains the rows.
    other_files: Sequence[tuple[Sequence[str], str]] = ()


class _Exchange(Struct):
    """One reply of the model, and what came back."""

    said: list[Json] = []  # by the model
    results: dict[str, Json] = {}  # by id, in the order of the calls
    heard: list[Json] = []  # from the user, after that


class RequestBuilder:
    """Builds a valid request from messages in a log's order. Every call gets its result, and a unique id."""

    def __init__(self) -> None:
        self.model: object = None
        self.system = ""
        self.tools: list[tuple[str, str, Json]] = []  # each one's name, description and schema
        self._turns = [_Exchange()]
        self._waiting: dict[str, list[Json]] = {}  # the results still to be filled in, by the log's id
        self._ids: set[str] = set()

    def user(self, blocks: list[Json]) -> None:
        self._turns[-1].heard += blocks

    def reply(self, blocks: list[Json]) -> None:
        last = self._turns[-1]
        if blocks and (last.results or last.heard or not last.said):
            self._turns.append(last := _Exchange())
        for block in blocks:
            if block["type"] == "tool_use":
                logged, id = block["id"], self._unique(block["id"])
                if not any(result["tool_use_id"] in last.results for result in self._waiting.get(logged, ())):
                    self._waiting[logged] = []  # an id that comes again does not answer an earlier turn
                last.results[id] = {"type": "tool_result", "tool_use_id": id}
                self._waiting[logged].append(last.results[id])
                block["id"] = id
            last.said.append(block)

    def result(self, id: object, blocks: list[Json], *, failed: object = False) -> None:
        """A result goes with its call, wherever the log has it. One without a call is kept as text."""
        if waiting := self._waiting.get(str(id)):
            result = waiting.pop(0)
            result["content"] = blocks
            if failed and blocks:
                result["is_error"] = True
        else:
            self.user(all_tagged("tool_result", blocks))

    def request(self, *, anthropic: bool = False) -> Json:
        """The format is the model's usual one: Messages for Claude, and otherwise Chat Completions."""
        last = self._turns[-1]
        if not last.heard and not any("content" in result for result in last.results.values()):
            last.results = {}  # nothing has answered the last reply yet
        for turn in self._turns:
            for result in turn.results.values():
                if "content" not in result:
                    result.update(content=text(NO_RESULT), is_error=True)
        anthropic = anthropic or "claude" in str(self.model).lower()
        body = self._messages() if anthropic else self._chat()
        return {k: v for k, v in ({"model": self.model} | body).items() if v or k == "messages"}

    def request_like(self, whole: RequestBuilder, *, anthropic: bool = False) -> Json:
        """A part of a conversation, in the format and with the system text of the whole."""
        self.model, self.system = whole.model, whole.system
        return self.request(anthropic=anthropic)

    def _unique(self, id: str) -> str:
        """Providers differ in the ids that they write and accept, and a user may switch between them."""
        numbers = count(len(self._ids))
        while id in self._ids or not re.fullmatch(r"[\w-]{1,64}", id, re.ASCII):
            id = f"call_{next(numbers)}"
        self._ids.add(id)
        return id

    def _messages(self) -> Json:
        messages = [
            {"role": role, "content": blocks}
            for turn in self._turns
            for role, blocks in (("assistant", turn.said), ("user", [*turn.results.values(), *turn.heard]))
            if blocks
        ]
        tools = [ANTHROPIC.tool(*tool) for tool in self.tools]
        return {"system": self.system, "tools": tools, "messages": messages}

    def _chat(self) -> Json:
        messages: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        for turn in self._turns:
            if turn.said:
                messages.append(_chat_reply(turn.said))
            attached = []  # a tool's message takes only text
            for id, result in turn.results.items():
                messages.append({"role": "tool", "tool_call_id": id, "content": _joined(result["content"])})
                attached += [block for block in result["content"] if block["type"] != "text"]
            if attached:
                attached = [*text("Attached media from tool result:"), *attached]
            if heard := [*attached, *turn.heard]:
                alone = len(heard) == 1 and heard[0].get("text")
                messages.append({"role": "user", "content": alone or list(map(_chat_block, heard))})
        return {"tools": [OPENAI.tool(*tool) for tool in self.tools], "messages": messages}


def text(value: object) -> list[Json]:
    """A list of one text block, or of none, since providers reject a blank text."""
    return [{"type": "text", "text": value}] if isinstance(value, str) and value.strip() else []


def tagged(tag: str, value: object) -> str:
    """Marks a text in the user's role as the client's. The tag must match a marker of `kinds.TAG`."""
    return f"<{tag}>\n{value}\n</{tag}>"


def all_tagged(tag: str, blocks: list[Json]) -> list[Json]:
    return [block | {"text": tagged(tag, block["text"])} if "text" in block else block for block in blocks]


def thinking(value: object, signature: object = None) -> list[Json]:
    block = {"type": "thinking", "thinking": value or "", "signature": signature or ""}
    return [block] if value or signature else []


def call(id: object, name: object, arguments: object) -> list[Json]:
    if arguments and not isinstance(arguments, dict):
        arguments = {"input": arguments}
    return [{"type": "tool_use", "id": str(id), "name": str(name), "input": arguments or {}}]


def media(mime: object, data: object) -> list[Json]:
    """`data` is base64 or a URL."""
    if not isinstance(data, str) or not data:
        return []
    data = data.partition(",")[2] if data.startswith("data:") else data
    linked = re.match(r"\w+://", data)
    source = {"type": "url", "url": data} if linked else {"type": "base64", "media_type": mime, "data": data}
    return [{"type": "image" if str(mime).startswith("image") else "document", "source": source}]


def _joined(blocks: list[Json], kind: str = "text") -> str:
    return "\n".join(block[kind] for block in blocks if block["type"] == kind)


def _chat_reply(blocks: list[Json]) -> Json:
    calls = [
        {
            "id": block["id"],
            "type": "function",
            "function": {"name": block["name"], "arguments": json.dumps(block["input"], ensure_ascii=False)},
        }
        for block in blocks
        if block["type"] == "tool_use"
    ]
    more: dict[str, Any] = {"reasoning_content": _joined(blocks, "thinking"), "tool_calls": calls}
    return {"role": "assistant", "content": _joined(blocks)} | {k: v for k, v in more.items() if v}


def _chat_block(block: Json) -> Json:
    if not (source := block.get("source")):
        return block
    url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
    if block["type"] == "image":
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"file_data": url} if "data" in source else {"file_url": url}}


def branch(records: list[Json], id: str, parent: str) -> list[Json]:
    """The live branch of a log whose records link to their parents, from the root to the last record.

    A record whose link is missing or broken follows the line before it.
    """
    places: dict[str, int] = {}
    before = []
    for at, record in enumerate(records):
        name, link = str(record.get(id, f"#{at}")), record.get(parent, "")
        parent_at = -1 if link is None else places.get(str(link), at - 1)
        before.append(places.get(name, parent_at))  # a record may be written in pieces, which share its id
        places[name] = at
    path, at = [], len(records) - 1
    while at >= 0:
        path.append(records[at])
        at = before[at]
    return path[::-1]


def rewound(records: list[Json], live: list[Json], id: str, parent: str) -> Callable[[Json], bool]:
    """Tells the records that a rewind left behind. One with no link, or a broken one, is on no branch."""
    names, live_names = ({str(record.get(id)) for record in some} for some in (records, live))

    def is_rewound(record: Json) -> bool:
        is_linked = parent in record and (record[parent] is None or str(record[parent]) in names)
        return is_linked and str(record.get(id)) not in live_names

    return is_rewound


def compactions_in(
    live: Sequence[_Entry],
    replacement: Callable[[int], list[_Entry] | None],
    is_reply: Callable[[_Entry], object],
    request: Callable[[list[_Entry]], Any],
) -> Iterator[LoggedCompaction]:
    """The compactions among a conversation's entries, of any run of which `request` makes a request.

    `replacement` takes the index of an entry. For a compaction it gives the summary with the entries that the
    client kept, and otherwise None.
    """
    found = {at: kept for at in range(len(live)) if (kept := replacement(at)) is not None}
    start = 0
    for at, kept in found.items():
        stops = (end for end in range(at + 1, len(live)) if end in found or is_reply(live[end]))
        added = live[at + 1 : next(stops, None)]
        yield LoggedCompaction(request(list(live[start:at])), request([*kept, *added]))
        start = at + 1


def paired(found: list[Json]) -> list[Json]:
    """Responses items, without the calls that have no output and the outputs that have no call."""
    outputs = {item.get("call_id") for item in found if str(item.get("type")).endswith("_output")}
    calls = {item.get("call_id") for item in found if not str(item.get("type")).endswith("_output")}
    answered = outputs & calls
    whole: list[Json] = []
    follows: str | None = None  # the role of the next item that is kept
    for item in reversed([item for item in found if "call_id" not in item or item["call_id"] in answered]):
        role = RESPONSES.read(item, "input").role
        if item.get("type") != "reasoning" or follows == "model":  # an interrupt may leave nothing after it
            whole.append(item)
            follows = role
    return whole[::-1]


def speech_in(record: Json, place: str) -> Json:
    """A known record without the notes that its client keeps beside the message, which is in `place`.

    If the message is not in its place it may be anywhere, so the record is given whole.
    """
    if record.get(place) in (None, "", [], {}):
        return record
    return {name: record[name] for name in record if name == place or re.fullmatch(SPEECH_FIELD, name)}


def strings(value: object, skipped: re.Pattern[str] | None = None) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each string in order, with the names of the last three fields that lead to it."""
    stack: list[tuple[tuple[str, ...], object]] = [((), value)]
    while stack:
        path, value = stack.pop()
        if isinstance(value, str):
            yield path, value
        elif isinstance(value, dict):
            stack += [
                ((*path[-2:], name), item)
                for name, item in reversed(value.items())
                if not (skipped and skipped.fullmatch(name))
            ]
        elif isinstance(value, list):
            stack += [(path, item) for item in reversed(value)]


def mark(value: object) -> str:
    """The text by which a reply is found again in the request that was made of the log."""
    return value[:200].strip()[:80] if isinstance(value, str) else ""


def stated(tokens: object) -> int | None:
    """A count of tokens, or None where the log has none."""
    return None if tokens is None else positive(tokens)
