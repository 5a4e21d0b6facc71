"""Pins, as the memory text spells them.

A pin with a key starts with its opening tag, which no quoted text can. One that has only that tag stands for
a pin that was removed.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from hashlib import sha256

from backfold.text import quote

_KEYED = r'<pinned_note id="[0-9a-f]{12}">'


def made(text: str, key: str | None = None) -> str:
    id = key is not None and sha256(key.encode("utf-8", "surrogatepass")).hexdigest()[:12]
    return f'<pinned_note id="{id}">{quote(text)}' if id else quote(text)


def key_of(pin: str) -> str:
    """Empty for a pin that has none."""
    return found[0] if (found := re.match(_KEYED, pin)) else ""


def merged(*pins: Iterable[str]) -> list[str]:
    """A later pin takes the place of an earlier one with its key."""
    return list({key_of(pin) or pin: pin for some in pins for pin in some}.values())


def standing(*pins: Iterable[str]) -> tuple[str, ...]:
    return tuple(pin for pin in merged(*pins) if pin != key_of(pin))


def written(pin: str) -> str:
    key = key_of(pin)
    return f"{key or '<pinned_note>'}{quote(pin[len(key) :])}</pinned_note>"


def read(block: str) -> tuple[str, ...]:
    _, *found = re.split(f"({_KEYED})|<pinned_note>", block)
    texts = (text.partition("</pinned_note>")[0] for text in found[1::2])
    return tuple((key or "") + text for key, text in zip(found[::2], texts, strict=True))
