"""The old text that a recorded call edits, for the scorer."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from backfold.providers.message import Part
from backfold.replay.text import fields, flat

_OLD = re.compile(r"old_?(?:str|string|text)", re.IGNORECASE)
_SEARCH = re.compile(r"^(?:<{7}|-{7}) SEARCH.*\n(?::\w+:.*\n)*(?:-{7}\n)?", re.MULTILINE)
_HUNK = re.compile(r"^(?:@@|\*\*\* Update File:).*\n((?:(?!--- )(?:[ +-].*)?(?:\n|\Z))*)", re.MULTILINE)
_LINES = 40  # the longest of an edit; they stand for the rest
_SHORT = 8  # characters; a shorter line is in any view by chance


def old_texts(call: Part) -> list[tuple[str, ...]]:
    """The lines of each edit or hunk. They are compared one by one, since reads number their lines."""
    found = []
    for text in _old(fields(call.text) or {"input": call.text}):
        lines = dict.fromkeys(line for line in map(flat, text.splitlines()) if len(line) >= _SHORT)
        if lines:
            found.append(tuple(sorted(lines, key=len, reverse=True)[:_LINES]))
    return found


def _old(arguments: dict[str, Any]) -> Iterator[str]:
    waiting = list(arguments.items())
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, dict):
            waiting += value.items()
        elif isinstance(value, list):
            waiting += [(name, item) for item in value]
        elif isinstance(value, str) and _OLD.fullmatch(name):
            yield value
        elif isinstance(value, str) and (name in ("diff", "patch") or "*** Begin Patch" in value):
            yield from (block.partition("\n=======")[0] for block in _SEARCH.split(value)[1:])
            for hunk in _HUNK.findall(value):
                yield "\n".join(line[1:] for line in hunk.splitlines() if not line.startswith("+"))
