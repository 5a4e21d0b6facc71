"""Which records have text that is missing from what was read. It knows no client, and suits any file."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from msgspec import Struct

from backfold.providers.plain import Json

# A record as it was parsed, by which its line is found, and the part of it that should have been read.
Spoken = tuple[object, object]

_PROSE = re.compile(r"[ \n\x80-\U0010ffff]")  # ids, signatures and encoded media have none of these
# In a field with one of these names, even a single word is text.
_SPEECH = re.compile(
    r"(?:text|content|message|prompt|input|output|result|reply|answer|response|body|part|attachment)s?"
)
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


class Unread(Struct, frozen=True):
    share: float = 0  # of the characters
    field: str = ""  # the one that holds most of them, such as "data.content"
    records: tuple[object, ...] = ()
    texts: frozenset[str] = frozenset()


def unread(spoken: Iterable[Spoken], read: Iterable[str]) -> Unread:
    known, total = _Known(read), 0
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


def speech_in(record: Json, place: str) -> Json:
    """A known record without the notes that its client keeps beside the message, which is in `place`.

    If the message is not in its place it may be anywhere, so the record is given whole.
    """
    if record.get(place) in (None, "", [], {}):
        return record
    return {name: value for name, value in record.items() if name == place or _SPEECH.fullmatch(name)}


def without(record: Json, *names: str) -> Json:
    return {name: value for name, value in record.items() if name not in names}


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


def _is_speech(path: tuple[str, ...], text: str) -> bool:
    if not text or text.isspace():
        return False
    if _PROSE.search(text):
        return True
    return len(text) <= _LONGEST_WORD and bool(path and _SPEECH.fullmatch(path[-1]))


class _Known:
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
