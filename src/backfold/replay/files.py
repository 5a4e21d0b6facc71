"""From the bytes of a file to a request. A file is read whole, or the user is told."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import partial
from types import ModuleType
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from backfold import providers
from backfold.clients.logs import (
    claude_code,
    cline,
    codex,
    gemini_cli,
    mini_swe_agent,
    opencode,
    origin,
    others,
    pi,
    qwen_code,
    timeline,
)
from backfold.clients.logs.unread import Unread, strings, unread
from backfold.errors import InvalidRequestError
from backfold.providers.base import Provider
from backfold.providers.plain import Json, items
from backfold.replay import file_text, plain_files
from backfold.replay.plain_files import NotARequestError

MAX_FILE = 256 << 20
# Where two would claim a file, the first is right: Qwen Code's records look like Claude Code's.
_LOGS = (qwen_code, gemini_cli, codex, pi, claude_code, opencode, mini_swe_agent, cline)
_MOST_UNREAD = 0.5  # of the text; a file with more is refused
_PLACES_IN_WARNING, _PLACES_IN_ERROR = 100, 5
_UNKNOWN_SHAPE = (InvalidRequestError, AttributeError, TypeError, LookupError, ValueError, RecursionError)

_Places = Callable[[Iterable[object]], list[str]]  # where in the file these records are


class Loaded(Struct, frozen=True):
    """A file's conversation, and what the file says of where it comes from."""

    request: Any
    client: str | None = None  # such as "Claude Code"; None for a plain request
    folder: str | None = None  # where the client worked
    time: datetime | None = None  # of the last record, with a time zone
    replies: tuple[timeline.Reply, ...] = ()  # their times and usage, where the log has them
    incomplete: bool = False  # the log is cut off, or has text that the request lacks
    unseen: frozenset[str] = frozenset()  # texts that a plain request has in fields that no format reads


def load(data: bytes | bytearray, warn: Callable[[str], None]) -> Any:
    return read(data, warn).request


def read(data: bytes | bytearray, warn: Callable[[str], None], form: Provider | None = None) -> Loaded:
    """Reads a request body, a list of messages, a message on each line, or a coding agent's log."""
    if len(data) > MAX_FILE:
        raise InvalidRequestError(f"the file is larger than {MAX_FILE >> 20} MiB")
    if kind := others.of_bytes(data):
        raise _refusal(kind)
    text = file_text.decode(data)
    values, error = file_text.values_in(text)
    if error and not values:
        values = file_text.whole_messages(text)
    lone_message = len(values) == 1 and isinstance(values[0], dict) and "role" in values[0]
    value = values[0] if len(values) == 1 and not lone_message else values
    records = [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, dict)]
    log = next((log for log in _LOGS if records and log.claims(records)), None)
    if error:
        place = f"line {error.lineno}, column {error.colno}"
        cause = f"{place}: not valid JSON ({error.msg.removesuffix(' at')})"
        if not log:
            otherwise = "damaged JSON" if text.startswith(("{", "["), file_text.start(text)) else "plain text"
            raise _refusal(others.of_records(records) or others.of_text(text) or otherwise, cause)
        if not file_text.is_cut_off(text, error):
            raise InvalidRequestError(cause)
        warn(f"{place}: the log is cut off; using what comes before")
    if not values:
        raise InvalidRequestError("the file is empty")
    places = partial(file_text.places, text, values)
    if log:
        strays = [one for one in value if not isinstance(one, dict)] if isinstance(value, list) else []
        loaded = _of_log(log, records, strays, places, warn, form)
        return replace(loaded, incomplete=True) if error else loaded
    try:
        left = plain_files.check(value, form)
        _judge(left, places, warn)
    except (InvalidRequestError, RecursionError) as problem:
        cause = "nested too deeply" if isinstance(problem, RecursionError) else str(problem)
        if kind := others.of_records(records):
            raise _refusal(kind) from None
        if isinstance(problem, NotARequestError):
            raise _refusal(_described(value, records), cause) from None
        raise _refusal("a request that cannot be read", cause.partition("; backfold reads")[0]) from None
    if lone_message and (kind := others.of_records(records)):  # a reply has a message's fields too
        raise _refusal(kind)
    return Loaded(value, unseen=left.texts)


def _of_log(
    log: ModuleType,
    records: list[Json],
    strays: list[object],
    places: _Places,
    warn: Callable[[str], None],
    given: Provider | None,
) -> Loaded:
    """`strays` are the values among the records that are no JSON objects, which no client's reader takes."""
    try:
        request, form, roles, replies = _converted(log, records)
        spoken = [*log.spoken(records), *((stray, stray) for stray in strays)]
    except _UNKNOWN_SHAPE as error:
        # The rest of the error's words may name a field that is not in the file.
        found = re.search(r", found '.*", str(error))
        place = "".join(f"{place}: " for place in places([_first_unreadable(log, records)])[:1])
        cause = f"{place}a record has an unknown shape{found[0] if found else ''}"
        raise _refusal(f"a log like {log.CLIENT}'s", cause) from None
    left = unread(spoken, (text for _, text in strings(request)))
    try:
        _judge(left, places, warn)
    except NotARequestError as problem:
        raise _refusal(f"a log like {log.CLIENT}'s", str(problem)) from None
    body, messages = providers.unpack(request)
    evident = providers.evident(body, messages)
    if given and given is not form and (evident or given.list_field != form.list_field):
        raise InvalidRequestError(f"this log of {log.CLIENT} is read as {form.name!r}, not {given.name!r}")
    while roles and roles[-1] == "model":  # the last reply was not part of any request
        roles.pop()
    if "user" not in roles:
        raise InvalidRequestError(f"this log of {log.CLIENT} holds no request to a model")
    request = body | {form.list_field: messages[: len(roles)]} if body else messages[: len(roles)]
    folder, time = origin.folder(records), origin.time(records)
    return Loaded(request, log.CLIENT, folder, time, replies, incomplete=bool(left.records))


def _converted(
    log: ModuleType, records: list[Json]
) -> tuple[Any, Provider, list[str], tuple[timeline.Reply, ...]]:
    """The request, its format, the role of each of its messages, and what the log says of the replies."""
    request = log.request(records)
    body, messages = providers.unpack(request)
    form = providers.evident(body, messages) or providers.likely(body, messages)
    roles: list[str] = [form.read(message, "").role for message in messages]
    return request, form, roles, timeline.replies(log.CLIENT, records)


def _first_unreadable(log: ModuleType, records: list[Json]) -> object:
    """The record at which a log stops being readable, found by reading ever shorter starts of it."""
    messages = items(records[0].get("messages")) if len(records) == 1 else []

    def fails(last: int) -> bool:
        start = [records[0] | {"messages": messages[: last + 1]}] if messages else records[: last + 1]
        try:
            _converted(log, start)
            list(log.spoken(start))
        except _UNKNOWN_SHAPE:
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
    shown = ", ".join(repr(name[:24]) for name in names[:6]) + ", ..." * (len(names) > 6)
    what = "a list of records" if isinstance(value, list) else "a JSON object"
    return f"{what} of an unknown kind, with {shown}"


def _refusal(kind: str, cause: str = "") -> InvalidRequestError:
    return InvalidRequestError(f"it seems to be {kind}{f': {cause}' if cause else ''}. {_kinds()}")


def _kinds() -> str:
    *clients, last = sorted((log.CLIENT for log in _LOGS), key=str.lower)
    return f"backfold reads a request body, a list of messages, or a log of {', '.join(clients)} or {last}"
