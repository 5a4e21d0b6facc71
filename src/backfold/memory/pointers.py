"""Content that a newer result only points back to, as in "unchanged since the last read"."""

from __future__ import annotations

import re
from collections.abc import Sequence

from backfold.clients.calls import Call, spelled
from backfold.memory.files import touched
from backfold.memory.section import Item, Section, Work, line
from backfold.memory.voices import Piece
from backfold.transcript.transcript import Entry

_POINTER = (
    r"(?i)(?:unchanged|not (?:been )?(?:changed|modified)|n't changed"
    r"|no changes?) since (?:\w+ ){0,3}(?:read|view|fetch|call)"
    r"|(?:same as|identical to|refer to|see) (?:\w+ )?(?:earlier|previous"
    r"|last) (?:\w+ )?(?:tool_)?(?:read|result|output)"
    r"|already (?:been )?read (?:\w+ ){0,3}(?:earlier|above|in this)"
    r"|^\W{0,3}(?:(?:status|file|content)\W{1,4})?(?:unchanged|(?:304 )?not[ _]modified)"
    r"(?:\W{1,4}true)?\W{0,3}$"
)
_LONGEST = 400  # characters


def is_pointer(output: str) -> bool:
    return len(output) <= _LONGEST and bool(re.search(_POINTER, output))


def target(entries: Sequence[Entry], pointer: Piece) -> tuple[int, int] | None:
    """The place of the latest whole result of the same call, or else of the same tool on the same file."""
    call, similar = pointer.call, None
    results: dict[str, list[tuple[int, int]]] = {}
    for index in range(pointer.place[0] - 1, -1, -1):
        for position, part in reversed(list(enumerate(entries[index].message.parts))):
            if part.kind == "result" and part.name == call.name:
                results.setdefault(part.id, []).append((index, position))
            elif part.kind == "call" and part.name == call.name and results.get(part.id):
                place = results[part.id].pop(0)
                result = entries[place[0]].message.parts[place[1]]
                if result.failed or not result.text or is_pointer(result.text):
                    continue
                if part.text == call.text:
                    return place
                if not similar and call.path and Call(part.name, part.text).path == call.path:
                    similar = place
    return similar


def _update(work: Work, piece: Piece) -> None:
    items, entries = work.of(POINTERS), work.given.entries
    if piece.voice != "tool":
        return
    if is_pointer(piece.text):
        if place := target(entries, piece):
            entry, head = entries[place[0]], line(piece.call.path or spelled(piece.call), 500)
            work.put(
                POINTERS, Item(head, entry.message.parts[place[1]].text.strip(), entry.ref(place[1]), place)
            )
    elif items:
        for path in touched(piece)[0]:
            items.pop(path.removesuffix(" (deleted)"), None)


POINTERS = Section('Content that a tool later called "unchanged":', _update)
