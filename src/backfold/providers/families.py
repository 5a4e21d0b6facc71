"""A window for a model that the table lacks, from the member of its family that is most like it."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from backfold.providers.models import Window, window_of

_NOT_FOR_CHAT = frozenset(
    ("audio", "embedding", "guard", "image", "live", "ocr", "realtime", "transcribe", "translate", "tts")
)
_FILLERS = frozenset(("latest", "preview", "exp", "v"))


class _Name(NamedTuple):
    family: str
    words: frozenset[str]
    version: tuple[int, ...]

    @classmethod
    def of(cls, model: str) -> _Name:
        # A gateway or a cloud puts its own names first: anthropic/claude-…, us.anthropic.claude-….
        name = re.sub(r"^([a-z]+\.)+(?=[a-z])", "", model[-200:].lower().rpartition("/")[2])
        family, *words = re.findall(r"\d*[a-z]+", name) or [""]
        # Dates and sizes, such as 20260101 and 70b, are no part of a version.
        version = re.search(r"(?<!\d)\d\d?(?![\da-z])([.-]\d\d?(?![\da-z]))?", name)
        numbers = tuple(map(int, re.findall(r"\d+", version[0]))) if version else ()
        return cls(family, frozenset(words) - _FILLERS, numbers)


def nearest(model: str) -> Window | None:
    """The window of the listed member that shares most words, and is the newest that is not newer."""
    from genai_prices.data_snapshot import get_snapshot

    wanted = _Name.of(model)

    def likeness(name: _Name) -> tuple[int, bool, tuple[int, ...], int]:
        older = not wanted.version or name.version <= wanted.version
        version = name.version if older else tuple(-number for number in name.version)
        return len(name.words & wanted.words), older, version, -len(name.words)

    ids = {info.id for provider in get_snapshot().providers for info in provider.models}
    ids = {id for id in ids if wanted.family in id.lower()}
    names = {id: _Name.of(id) for id in sorted(ids, key=lambda id: (len(id), id))}
    members = [
        id
        for id, name in names.items()
        if name.family == wanted.family
        # A first word alone, as in "default" or "mock", shows no family.
        and ((name.version and wanted.version) or name.words & wanted.words)
        and not (name.words - wanted.words) & _NOT_FOR_CHAT
    ]
    for id in sorted(members, key=lambda id: likeness(names[id]), reverse=True):
        if window := window_of(id):
            return replace(window, assumed_from=id)
    return None
