"""Finds the text of a file that is missing from what was read, so that nothing is dropped in silence.

`unread` compares any records with what was read of them, and knows no client. `unread_in_request` applies it
to a file that is no client's log, since formats let unknown fields pass.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from msgspec import Struct

from backfold import providers
from backfold.clients.logs import SPEECH_FIELD, Spoken, strings
from backfold.errors import InvalidRequestError, ShapeError
from backfold.providers.base import Provider
from backfold.providers.message import Part
from backfold.providers.plain import Json, get, without
from backfold.replay.file_text import LISTS

_PROSE = re.compile(r"[ \n\x80-\U0010ffff]")  # ids, signatures and encoded media have none of these
_LONGEST_WORD = 200  # characters; a longer one is encoded media
_NO_SPEECH = re.compile(
    # These only quote, repeat or seal other text. Some clients keep JSON in a signature.
    r"citations|annotations|reasoning_(details|items)|thinking_blocks|provider_specific_fields"
    r"|\w*[sS]ignature|partial(Json|Args)"
    # These say where or when something happened.
    r"|\w*(cwd|Cwd|[pP]aths?|Branch)|filename|timestamp"
)
_TELLING = 20  # characters; a shorter text may be part of another by chance
_SEARCHES = 200  # through the whole conversation, so that the time grows no faster than the file
# Fields of a request that may hold much text, and none of it conversation.
_SETTINGS = (
    "(?i)system(_?instruction)?|instructions|tools|functions|tool_?(config|choice)|prediction|metadata"
    "|(generation_?|output_)?config|(response_|output_)?format|text|stop(_sequences)?|context_management"
    "|user|safety_identifier|prompt_cache_key|model"
)
# Blocks and items that providers define, and that a format counts as their JSON.
_OPAQUE = (
    r'"type": "(\w+_(call|result|reference|tools|trigger)|refusal|compaction|container_upload|fallback'
    r"|mcp_\w+|tool_(addition|removal)|configuration_update|current_time_reminder|reasoning_deadline"
    r'|(video|audio)_url)"'
    r'|^\{"(executable_?[cC]ode|code_?[eE]xecution_?[rR]esult|tool(Call|Response)'
    r'|guardContent|cachePoint|citationsContent|searchResult)"'
)


class NotARequestError(InvalidRequestError):
    """The file is something else, and no format's own words would describe it."""


class Unread(Struct, frozen=True):
    share: float = 0  # of the characters
    field: str = ""  # the one that holds most of them, such as "data.content"
    records: tuple[object, ...] = ()
    texts: frozenset[str] = frozenset()


def unread(spoken: Iterable[Spoken], read: Iterable[str]) -> Unread:
    known, total = _ReadTexts(read), 0
    records: dict[int, object] = {}
    fields = Counter[tuple[str, ...]]()
    texts = set()
    for record, part in spoken:
        for path, text in strings(part, _NO_SPEECH):
            if not _is_speech(path, text):
                continue
            total += len(text)
            if not known.holds(text):
                records[id(record)] = record
                fields[path] += len(text)
                texts.add(text)
    if not records:
        return Unread()
    field = ".".join(fields.most_common(1)[0][0])
    return Unread(fields.total() / total, field, tuple(records.values()), frozenset(texts))


def _is_speech(path: tuple[str, ...], text: str) -> bool:
    if not text or text.isspace():
        return False
    if _PROSE.search(text):
        return True
    return len(text) <= _LONGEST_WORD and bool(path and re.fullmatch(SPEECH_FIELD, path[-1]))


class _ReadTexts:
    """The texts that were read. A reader may have joined some, or written them as JSON."""

    def __init__(self, read: Iterable[str]) -> None:
        self._texts = dict.fromkeys(read)
        self._searches = 0

    def holds(self, text: str) -> bool:
        return text in self._texts or all(map(self._holds_line, _lines_of(text)))

    def _holds_line(self, line: str) -> bool:
        if line in self._lines:
            return True
        if len(line) < _TELLING or self._searches == _SEARCHES:
            return False
        self._searches += 1
        return line in self._joined

    @cached_property
    def _lines(self) -> set[str]:
        texts = list(self._texts)
        for text in self._texts:
            for candidate in {text, *text.split("\n")}:
                if candidate.startswith(("{", "[")):
                    with suppress(ValueError, RecursionError):
                        texts += [inner for _, inner in strings(json.loads(candidate))]
        return {line for text in texts for line in _lines_of(text)}

    @cached_property
    def _joined(self) -> str:
        return "\n".join(self._lines)


def _lines_of(text: str) -> Iterator[str]:
    return filter(None, map(str.strip, text.split("\n")))


def unread_in_request(value: Any, given: Provider | None) -> Unread:
    """Reads the request as its format will, and says what that leaves out."""
    field = next((name for name in LISTS if get(value, name) is not None), "")
    if not field and not isinstance(value, list):
        if isinstance(get(value, "previous_response_id") or get(value, "conversation"), str):
            return unread([(value, _beside_settings(value))], ())
        raise NotARequestError
    if given and field and get(value, given.list_field) is None:
        raise InvalidRequestError(f"a request with {field!r} is not in the format {given.name!r}")
    body, messages = providers.unpack(value, given)
    form = given or providers.evident(body, messages) or providers.likely(body, messages)
    read: list[str] = []
    for at, message in enumerate(messages):
        place = f"{field}[{at}]"
        parts = _parts(form, message, place, at)
        known = [part.text for part in parts if part.kind != "other" or _is_opaque(part)]
        if not known and unread([(message, message)], ()).records:
            raise NotARequestError(f"message {at + 1} has text that would not be read")
        read += known
    blank = all(message == "" or get(message, "content") in ("", []) for message in messages)
    if not read and not blank and not providers.held_by_server(value, given):
        raise NotARequestError("none of its messages can be read")
    rest = without(_beside_settings(body or {}), field)
    spoken = [(message, {field: message} if field else message) for message in messages]
    return unread([(value, rest), *spoken], read)


def _beside_settings(body: Json) -> Json:
    return {name: value for name, value in body.items() if not re.fullmatch(_SETTINGS, name)}


def _parts(form: Provider, message: Any, place: str, at: int) -> list[Part]:
    try:
        return form.read(message, place).parts
    except ShapeError as error:
        # Such an error would speak of a message or a field that this file does not have.
        if error.place == place or error.value is None:
            raise NotARequestError(f"message {at + 1} has an unknown shape") from None
        raise


def _is_opaque(part: Part) -> bool:
    return not part.text.startswith("{") or bool(re.search(_OPAQUE, part.text))
