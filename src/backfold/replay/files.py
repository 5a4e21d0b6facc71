"""From the bytes of a file to a request. A file is read whole, or the user is told what it seems to be.

A file is a log if a client's reader claims it, and otherwise it has to be a request. The tables of other
kinds of file only word an error, and refuse nothing themselves.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from backfold import providers
from backfold.clients import history
from backfold.clients.logs import UNKNOWN_SHAPE, LoggedCompaction, LoggedReply, LogReader, strings
from backfold.errors import ForeignFormatError, InvalidRequestError, ShapeError
from backfold.files import decode
from backfold.providers.base import Provider
from backfold.providers.plain import Json, get, items
from backfold.replay import file_text
from backfold.replay.unread import NotARequestError, Unread, unread, unread_in_request

MAX_FILE = 256 << 20
_MOST_UNREAD = 0.5  # of the text; a file with more is refused
_PLACES_IN_WARNING, _PLACES_IN_ERROR = 100, 5

_Places = Callable[[Iterable[object]], list[str]]  # where in the file these records are

_OPENINGS = (
    (b"SQLite format 3", "an SQLite database (for opencode's, run `opencode export`)"),
    (b"PK\x03\x04", "a ZIP archive"),
    (b"\x1f\x8b", "compressed with gzip"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"PAR1", "a Parquet table"),
    (b"%PDF", "a PDF document"),
    (b"version https://git-lfs", "a Git LFS pointer"),
)
_TEXTS = (
    (r"(?m)^# aider chat started at|^> Aider v\d", "an Aider chat history"),
    (r"(?m)^TO LLM \d{4}-", "an Aider LLM history"),
    (r"\A\s*(?:event|data): ", "a streamed response"),
    (r"(?i)\A\s*<(?:!doctype html|html)", "a web page"),
    (r"(?m)^interactions:\s*$", "a VCR cassette"),
    (r"(?im)^[#*_ ]*(?:user|human|assistant)\b[*_ ]*(?::|$)", "a transcript in Markdown or plain text"),
)
# One record must have all the fields of a row. "a.b" is a field of `a`, or of its first item.
# "a=x" gives a pattern for the value. A client's `LogReader.other_files` has more rows like these.
_RECORDS = (
    (["schema_version=ATIF.*"], "an ATIF trajectory"),
    (["steps.source=user|agent|system"], "an ATIF trajectory"),
    ([r"type=(session|user|assistant|tool)\.[\w.]+", "data"], "a Copilot CLI event log"),
    (["type=session_start"], "a Factory Droid session"),
    (["role", "message.content"], "a Cursor transcript"),
    (["mapping"], "a ChatGPT export"),
    (["chat_messages"], "a Claude export"),
    (["conversations.from"], "ShareGPT data"),
    (["from", "value"], "ShareGPT data"),
    (["instruction", "output"], "Alpaca data"),
    (["trajectory", "history"], "a SWE-agent trajectory"),
    (["source", "action"], "an OpenHands event log"),
    (["history.source", "history.action"], "an OpenHands event log"),
    (["kind=.*Event", "source"], "an OpenHands event log"),
    (["requests", "responderUsername"], "a VS Code chat export"),
    (["history.message", "sessionId"], "a Continue session"),
    (["chat.messages"], "an Open WebUI export"),
    (["lc", "kwargs"], "a list of LangChain messages"),
    (["type=human|ai"], "a list of LangChain messages"),
    (["kind=request|response", "parts"], "a list of Pydantic AI messages"),
    (["log.entries"], "a HAR capture"),
    (["resourceSpans"], "an OpenTelemetry trace"),
    (["custom_id"], "a batch file"),
    (["choices"], "a response body"),
    (["candidates"], "a response body"),
    (["object=response"], "a response body"),
    (["type=message", "stop_reason"], "a response body"),
    (["stopReason", "output.message"], "a response body"),
    (["done", "message"], "a response body"),
    (["error.message"], "an error response"),
)
_SAMPLE = 20  # records


class Compaction(Struct, frozen=True):
    """One of the client's own compactions. It went on with `messages`, and then those from `length` on.

    Both reach up to the model's next reply, so they include a prompt that was typed just after it.
    """

    length: int  # how many leading messages of the request had been said
    messages: list[Any]  # its summary, and whatever it kept or restored, in the request's format
    readable: bool = True  # If not, `messages` lacks the summary, and must not be scored.


class Loaded(Struct, frozen=True):
    """A file's conversation, and what the file says of where it comes from."""

    request: Any
    form: Provider | None  # the one that the user named
    client: str | None = None  # such as "Claude Code"; None for a plain request
    folder: str | None = None  # where the client worked
    time: datetime | None = None  # of the last record, with a time zone
    replies: tuple[LoggedReply, ...] = ()  # their times and usage, where the log has them
    incomplete: bool = False  # the log is cut off, or has text that the request lacks
    unseen: frozenset[str] = frozenset()  # texts that a plain request has in fields that no format reads
    client_texts: frozenset[str] = frozenset()  # texts in the user's role that a log shows no user typed
    compactions: tuple[Compaction, ...] = ()  # the client's own, oldest first


def read(
    data: bytes | bytearray,
    warn: Callable[[str], None],
    form: Provider | None = None,
    path: Path | None = None,
) -> Loaded:
    """Reads a request body, a list of messages, a message on each line, or a coding agent's log.

    `path` is where the data is from. A log may go on from another that lies near it.
    """
    if len(data) > MAX_FILE:
        raise InvalidRequestError(f"the file is larger than {MAX_FILE >> 20} MiB")
    if kind := next((name for opening, name in _OPENINGS if data.startswith(opening)), None):
        raise _refusal(kind)
    text = decode(data)
    values, error = file_text.values_in(text)
    if error and not values:
        values = file_text.whole_messages(text)
    lone_message = len(values) == 1 and isinstance(values[0], dict) and "role" in values[0]
    value = values[0] if len(values) == 1 and not lone_message else values
    listed = value if isinstance(value, list) else [value]
    records = [one for one in listed if isinstance(one, dict)]
    client = next((name for name, log in history.readers().items() if records and log.claims(records)), None)
    if error:
        place = f"line {error.lineno}, column {error.colno}"
        cause = f"{place}: not valid JSON ({error.msg.removesuffix(' at')})"
        if not client:
            otherwise = "damaged JSON" if text.startswith(("{", "["), file_text.start(text)) else "plain text"
            raise _refusal(_kind_of_records(records) or _kind_of_text(text) or otherwise, cause)
        if not file_text.is_cut_off(text, error):
            raise InvalidRequestError(cause)
        warn(f"{place}: the log is cut off; using what comes before")
    if not values:
        raise InvalidRequestError("the file is empty")
    places = partial(file_text.places, text, values)
    if client:
        strays = [one for one in listed if not isinstance(one, dict)]
        records, lacking = _with_earlier(client, records, path, MAX_FILE - len(data))
        if lacking:
            warn(f"it goes on from another log, which cannot be found or read ({lacking}); using the rest")
        loaded = _of_log(client, records, strays, places, warn, form)
        return replace(loaded, incomplete=True) if error or lacking else loaded
    try:
        left = unread_in_request(value, form)
        _judge(left, places, warn)
    except (InvalidRequestError, RecursionError) as problem:
        cause = "nested too deeply" if isinstance(problem, RecursionError) else str(problem)
        if kind := _kind_of_records(records):
            raise _refusal(kind) from None
        if isinstance(problem, NotARequestError):
            raise _refusal(_described(value, records), cause) from None
        if isinstance(problem, ForeignFormatError):  # The refusal has its own list of what is read.
            cause = problem.cause
        raise _refusal("a request that cannot be read", cause) from None
    if lone_message and (kind := _kind_of_records(records)):  # a reply has a message's fields too
        raise _refusal(kind)
    return Loaded(value, form, unseen=left.texts)


def _with_earlier(client: str, records: list[Json], path: Path | None, room: int) -> tuple[list[Json], str]:
    """A log's records after those that it goes on from, and the name of any file that is missing."""
    header_of, seen = history.readers()[client].header, set()
    while header_of and (header := header_of(records[0])).base:
        room -= header.base_bytes
        data = history.base_of(client, header, path) if room >= 0 and header.base not in seen else None
        values, error = file_text.values_in(decode(data or b"", "replace"))
        if error or not values or not all(isinstance(one, dict) for one in values):
            return records, header.base
        records = [*values, *records]
        seen.add(header.base)
    return records, ""


def _of_log(
    client: str,
    records: list[Json],
    strays: list[object],
    places: _Places,
    warn: Callable[[str], None],
    given: Provider | None,
) -> Loaded:
    """`strays` are the values among the records that are no JSON objects, which no client's reader takes."""
    log = history.readers()[client]
    try:
        request, form, roles, replies = _converted(log, records)
        spoken = [*log.spoken(records), *((stray, stray) for stray in strays)]
        client_texts = frozenset(log.client_texts(records))
        compactions = _placed(list(log.compactions(records)), request, form)
    except UNKNOWN_SHAPE as error:
        place = "".join(f"{place}: " for place in places([_first_unreadable(log, records)])[:1])
        cause = f"{place}a record has an unknown shape"
        # The error's own words may name a field that is not in the file, but an unknown role is in it.
        if isinstance(error, ShapeError) and error.place.endswith(".role") and isinstance(error.value, str):
            cause += f", found {error.value!r:.40}"
        raise _refusal(f"a log like {client}'s", cause) from None
    left = unread(spoken, (text for _, text in strings(request)))
    try:
        _judge(left, places, warn)
    except NotARequestError as problem:
        raise _refusal(f"a log like {client}'s", str(problem)) from None
    body, messages = providers.unpack(request)
    evident = providers.evident(body, messages)
    if given and given is not form and (evident or given.list_field != form.list_field):
        raise InvalidRequestError(f"this log of {client} is read as {form.name!r}, not {given.name!r}")
    while roles and roles[-1] == "model":  # the last reply was not part of any request
        roles.pop()
    if "user" not in roles:
        raise InvalidRequestError(f"this log of {client} holds no request to a model")
    request = body | {form.list_field: messages[: len(roles)]} if body else messages[: len(roles)]
    folder, time = history.working_folder(log, records), history.last_time(log, records)
    incomplete = bool(left.records)
    within = tuple(one for one in compactions if one.length <= len(roles))
    loaded = Loaded(request, given, client, folder, time, replies, incomplete)
    return replace(loaded, client_texts=client_texts, compactions=within)


def _placed(logged: list[LoggedCompaction], request: Any, form: Provider) -> list[Compaction]:
    """Finds each compaction's place by counting the model's parts, since a reader may join messages.

    One is left out if the log lacks what it stands for, or if another came before the next reply.
    """

    def said(some: Any) -> list[int]:
        """For each of the model's parts, the index of its message."""
        read = (form.read(message, "") for message in providers.unpack(some, form)[1])
        return [at for at, one in enumerate(read) if one.role == "model" for _ in one.parts]

    if not logged:
        return []
    places, messages = said(request), providers.unpack(request, form)[1]
    by_length, parts = {}, 0
    for one in logged:
        if parts := parts + len(said(one.since)):
            length = places[parts] if parts < len(places) else len(messages)
            by_length[length] = Compaction(length, providers.unpack(one.sent, form)[1], one.readable)
    return list(by_length.values())


def _converted(
    log: LogReader, records: list[Json]
) -> tuple[Any, Provider, list[str], tuple[LoggedReply, ...]]:
    """The request, its format, the role of each of its messages, and what the log says of the replies."""
    request = log.request(records)
    body, messages = providers.unpack(request)
    form = providers.evident(body, messages) or providers.likely(body, messages)
    roles: list[str] = [form.read(message, "").role for message in messages]
    return request, form, roles, history.replies(log, records)


def _first_unreadable(log: LogReader, records: list[Json]) -> object:
    """The record at which a log stops being readable, found by reading ever shorter starts of it."""
    messages = items(records[0].get("messages")) if len(records) == 1 else []

    def fails(last: int) -> bool:
        start = [records[0] | {"messages": messages[: last + 1]}] if messages else records[: last + 1]
        try:
            _converted(log, start)
            list(log.spoken(start))
        except UNKNOWN_SHAPE:
            return True
        return False

    candidates = messages or records
    return candidates[bisect_left(range(len(candidates) - 1), True, key=fails)]


def _judge(left: Unread, places: _Places, warn: Callable[[str], None]) -> None:
    if not left.records:
        return
    found = places(left.records)

    def where(most: int) -> str:
        field = f", mostly in {left.field[:80]!r}" if left.field else ""
        more = f"; and {len(found) - most:,} more" if len(found) > most else ""
        return f"{field} ({'; '.join(found[:most])}{more})" if found else field

    if left.share > _MOST_UNREAD:
        raise NotARequestError(f"{left.share:.0%} of its text would not be read{where(_PLACES_IN_ERROR)}")
    share = f"{left.share:.0%}" if left.share >= 0.01 else "under 1%"
    warn(f"{share} of its text is not read{where(_PLACES_IN_WARNING)}")


def _described(value: Any, records: list[Json]) -> str:
    names = list(dict.fromkeys(name for record in records[:20] for name in record))
    if not names:
        return "JSON without a conversation"
    shown = ", ".join(repr(name[:24]) for name in names[:6])
    if len(names) > 6:
        shown += ", ..."
    what = "a list of records" if isinstance(value, list) else "a JSON object"
    return f"{what} of an unknown kind, with {shown}"


def _refusal(kind: str, cause: str = "") -> InvalidRequestError:
    described = f"{kind}: {cause}" if cause else kind
    *clients, last = sorted(history.readers(), key=str.lower)
    read = f"a request body, a list of messages, or a log of {', '.join(clients)} or {last}"
    return InvalidRequestError(f"it seems to be {described}. backfold reads {read}")


def _kind_of_text(text: str) -> str | None:
    return next((name for pattern, name in _TEXTS if re.search(pattern, text[:20_000])), None)


def _kind_of_records(records: list[Json]) -> str | None:
    sample = [*records[:_SAMPLE], *items(get(records, 0, "messages"))[:_SAMPLE]]
    of_clients = (row for reader in history.readers().values() for row in reader.other_files)
    for fields, name in (*of_clients, *_RECORDS):
        if any(all(_has(record, field) for field in fields) for record in sample):
            return name
    if len(records) > 1 and all({"messages", "contents", "input"} & record.keys() for record in records):
        return f"a collection of {len(records):,} requests or conversations (give one of them)"
    return None


def _has(value: object, field: str) -> bool:
    path, _, pattern = field.partition("=")
    for name in path.split("."):
        value = get(get(value, 0) or value, name)
    if pattern:
        return isinstance(value, str) and bool(re.fullmatch(pattern, value))
    return value is not None
