"""Passing text through the caller's `redact` function, before anything is derived from it or stored."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from backfold.errors import RedactionError
from backfold.providers.message import Message, Part
from backfold.providers.plain import dumps

Redact = Callable[[str], str]

_REF = r"((?<=\] )ref:[0-9a-f]{10}(?:[0-9a-f]{20})?\b)"
# In a message as it was sent: the fields that give it its shape, those with bytes that no function of text
# can read, and those with a call's or a result's own JSON, whose keys are text too.
_SHAPE = r"role|type|status|detail|format|name|(?:\w+_)?id|m\w{3,4}_?[tT]ype"
_OPAQUE = r"data|file_data|bytes|(?:thought_?)?[sS]ignature|encrypted_\w+"
_PAYLOAD = r"input|args|arguments|response|json"


def cleaned(text: str, redact: Redact) -> str:
    """JSON's values are redacted first, since an escape would hide a name from a pattern."""
    if "\\" in text and text.lstrip()[:1] in ("{", "[", '"'):
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
            if (clean := _values(value, redact)) != value:
                text = json.dumps(clean, ensure_ascii=False)
    # Our own refs may look like numbers that are to be hidden.
    pieces = re.split(_REF, text) if "] ref:" in text else [text]
    return "".join(piece if at % 2 else _called(piece, redact) for at, piece in enumerate(pieces))


def cleaned_message(message: Message, redact: Redact) -> Message:
    parts = [_cleaned_part(part, redact) for part in message.parts]
    return replace(message, parts=parts, author=cleaned(message.author, redact))


def _cleaned_part(part: Part, redact: Redact) -> Part:
    name = cleaned(part.name, redact) if part.kind == "media" else part.name
    media = tuple(
        replace(one, name=cleaned(one.name, redact), source=cleaned(one.source, redact)) for one in part.media
    )
    return replace(part, text=cleaned(part.text, redact), name=name, media=media, keyed=None)


def cleaned_original(message: Any, redact: Redact) -> Any:
    """A message in its own format, for a store. Media and encrypted reasoning are emptied."""

    def walk(value: Any, name: str, holder: Any) -> Any:
        if isinstance(value, dict | list) and re.fullmatch(_PAYLOAD, name):
            text = cleaned(dumps(value), redact)
            with suppress(ValueError):
                return json.loads(text)
            return {"redacted": text}
        if isinstance(value, dict):
            return {key: walk(item, str(key), value) for key, item in value.items()}
        if isinstance(value, list):
            return [walk(item, name, holder) for item in value]
        if not isinstance(value, str):
            return "" if isinstance(value, bytes) else value
        if re.fullmatch(_OPAQUE, name) and holder.get("type") != "text":
            return ""
        if name.endswith("url") and value.startswith("data:"):
            return f"{value[:100].partition(',')[0]},"
        speaker = name == "name" and holder.get("role") in ("user", "assistant")
        return value if re.fullmatch(_SHAPE, name) and not speaker else cleaned(value, redact)

    return walk(message, "", {})


def _values(value: Any, redact: Redact) -> Any:
    if isinstance(value, dict):
        return {_called(key, redact): _values(item, redact) for key, item in value.items()}
    if isinstance(value, list):
        return [_values(item, redact) for item in value]
    return cleaned(value, redact) if isinstance(value, str) else value


def _called(text: str, redact: Redact) -> str:
    """Only an error's type is passed on, since its message may quote the text."""
    try:
        clean: object = redact(text) if text else text
    except Exception as error:
        problem = f"redact raised {type(error).__name__}"
    else:
        if isinstance(clean, str):
            return text if clean == text else clean
        problem = f"redact returned {type(clean).__name__}, not a string"
    raise RedactionError(problem)
