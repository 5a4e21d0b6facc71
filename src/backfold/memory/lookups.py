"""The newest result of each distinct call of the tools that the policy carries."""

from __future__ import annotations

from collections.abc import Sequence

from backfold.clients.calls import spelled
from backfold.memory.packing import packings
from backfold.memory.section import Item, Section, Work
from backfold.memory.voices import Piece


def _update(work: Work, piece: Piece) -> None:
    if piece.voice != "tool" or not piece.text.strip() or not work.given.carries(piece.call.name):
        return
    item = Item.of(spelled(piece.call), piece.text, piece)
    if not (item.head in work.of(LOOKUPS) and piece.failed):  # an error does not outdate a result
        work.put(LOOKUPS, item)


def _forms_first(items: Sequence[Item]) -> list[Item]:
    return sorted(reversed(items), key=lambda item: bool(item.ref))


LOOKUPS = Section(
    "The newest result of each of these calls:",
    _update,
    whole=True,
    packings=packings,
    order=_forms_first,
    replaceable=True,
)
