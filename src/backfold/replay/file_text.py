"""Finds the JSON values in a file's text, of which the last may be cut off, and says where each stands."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

LISTS = ("messages", "input", "contents")  # the fields that may hold a conversation
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined may each have a byte order mark
_TOKEN = 40  # characters of a number, a keyword or an escape
_BANNER = re.compile(r"(?:Exporting session: \w*)?")  # some versions of opencode print it with the export
_value_at = json.JSONDecoder().raw_decode  # gives the value at an offset, and where it ends


def values_in(text: str) -> tuple[list[Any], json.JSONDecodeError | None]:
    """The values up to the first error, and that error."""
    values, at = [], start(text)
    try:
        while at < len(text):
            value, at = _value_at(text, at)
            values.append(value)
            at = _skip(text, at)
    except json.JSONDecodeError as error:
        return values, error
    except (RecursionError, ValueError):
        return values, json.JSONDecodeError("nested too deeply, or a number is too long", text, at)
    return values, None


def whole_messages(text: str) -> list[Any]:
    """The values of a document that is cut off inside its list of messages, with those that are whole."""
    found: list[Any] = []
    messages: list[Any] = []
    with suppress(ValueError, RecursionError):
        if opening := re.match(r"\s*\[", text):
            found.append(messages)
        elif opening := re.search(r'"messages"\s*:\s*\[', text):
            found.append(json.loads(text[start(text) : opening.end()] + "]}"))
            messages = found[0].setdefault("messages", [])
        else:
            return []
        at = opening.end()
        while True:  # until the message that is cut off raises an error
            message, at = _value_at(text, _skip(text, at))
            messages.append(message)
            at = _skip(text, at) + 1
    return found


def places(text: str, values: list[Any], wanted: Iterable[object]) -> list[str]:
    """Where records start, such as "line 3", in the file's order. `values` is what was parsed from `text`."""
    ids, found = set(map(id, wanted)), []
    line, counted, line_start = 1, 0, 0
    with suppress(ValueError, RecursionError, LookupError):  # a file that is cut off ends the search
        for value, at in _starts(text, values):
            if id(value) not in ids:
                continue
            line += text.count("\n", counted, at)
            line_start, counted = text.rfind("\n", counted, at) + 1 or line_start, at
            first_on_line = _skip(text, line_start) == at
            found.append(f"line {line}" if first_on_line else f"line {line}, column {at - line_start + 1}")
    return found


def _starts(text: str, values: list[Any]) -> Iterator[tuple[object, int]]:
    """Each value of the file with its offset, and after any that is a document, each of its messages."""
    for value, at in _row(text, start(text), values):
        yield value, at
        if isinstance(value, list):
            yield from _row(text, _skip(text, at + 1), value)
        elif isinstance(value, dict) and any(isinstance(value.get(name), list) for name in LISTS):
            field = _skip(text, at + 1)
            while text[field] == '"':
                name, end = _value_at(text, field)
                inside = _skip(text, _skip(text, end) + 1)
                if name in LISTS and isinstance(value.get(name), list):
                    yield from _row(text, _skip(text, inside + 1), value[name])
                field = _after(text, inside)


def _row(text: str, at: int, values: list[Any]) -> Iterator[tuple[object, int]]:
    for value in values:
        yield value, at
        at = _after(text, at)


def _after(text: str, at: int) -> int:
    """Where the next value starts."""
    end = _skip(text, _value_at(text, at)[1])
    return _skip(text, end + 1) if text.startswith(",", end) else end


def is_cut_off(text: str, error: json.JSONDecodeError) -> bool:
    """Only the end of a log can be missing for an ordinary reason: its writer is still at work."""
    rest = text[error.pos :].strip()
    return error.msg.startswith("Unterminated") or (len(rest) < _TOKEN and "\n" not in rest)


def start(text: str) -> int:
    banner = _BANNER.match(text)
    return _skip(text, banner.end() if banner else 0)


def _skip(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at
