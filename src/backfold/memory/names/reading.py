"""Reading how one message uses names."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from backfold.memory.names.finding import counts_in
from backfold.memory.names.uses import Use, salience_among
from backfold.memory.voices import without_injected
from backfold.providers.message import Part
from backfold.transcript.transcript import Entry

_SHORT = 400  # characters in an argument that says what a call is aimed at


class Found(NamedTuple):
    uses: list[tuple[str, Use]]
    shown: frozenset[str]  # the names outside reasoning, since a view may lose its reasoning


def found_in(entry: Entry) -> Found:
    found: Found = entry.names or read_entry(entry)
    entry.names = found
    return found


def read_entry(entry: Entry) -> Found:
    uses: list[tuple[str, Use]] = []
    shown: set[str] = set()
    for part in entry.message.parts:
        call = part.kind == "call"
        counts: Counter[str] = Counter()
        aimed: set[str] = set()
        for text in _texts(part, entry.message.role):
            short = call and len(text) <= _SHORT and "\n" not in text
            found = counts_in(text, command=short and not text[:1].isupper())  # a capital starts a sentence
            counts.update(found)
            aimed.update(found if short else ())
        salience = salience_among(len(counts))
        uses += [
            (name, Use(call, name in aimed, not call, times - 1, salience)) for name, times in counts.items()
        ]
        shown.update(with_pieces(counts) if part.kind != "reasoning" else ())
    return Found(uses, frozenset(shown))


def _texts(part: Part, role: str) -> list[str]:
    """All that is read of a part. A result's keys count, since records are often listed under their ids."""
    text = without_injected(part, role)
    if part.kind in ("call", "result", "other"):
        return list(strings(text, keys=part.kind == "result"))
    return [text]


def with_pieces(names: Iterable[str]) -> Iterator[str]:
    """The names, and what else they show: each path's folders, and its shorter spellings."""
    for name in names:
        yield name
        separator = "/" if "/" in name else "\\" if "\\" in name else "."
        at = name.find(separator)
        while at >= 0:
            yield from (name[:at], name[at + 1 :])
            at = name.find(separator, at + 1)


def strings(text: str, *, keys: bool = False) -> Iterator[str]:
    """The values in JSON text, unescaped; any other text as it is."""

    def walk(value: Any) -> Iterator[str]:
        if isinstance(value, dict | list):
            yield from value if keys and isinstance(value, dict) else ()
            for item in value.values() if isinstance(value, dict) else value:
                yield from walk(item)
        elif isinstance(value, str | int) and not isinstance(value, bool):
            yield str(value)

    try:
        yield from list(walk(json.loads(text))) if text[:1] in ("{", "[") and len(text) < 1e6 else [text]
    except (ValueError, RecursionError):
        yield text
