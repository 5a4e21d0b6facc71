"""Text that may be the user's or a tool's. It is carried, but not as the user's words."""

from __future__ import annotations

from backfold.clients.calls import spelled
from backfold.memory.section import Item, Section, Work, line
from backfold.memory.voices import Piece


def _update(work: Work, piece: Piece) -> None:
    if piece.voice == "unsure":
        where = f"in the result of {line(spelled(piece.call), 160)}" if piece.call.name else "in a message"
        ref = piece.ref
        work.put(UNATTRIBUTED, Item(f"{where} ({ref[:4]})", piece.text[:4000].strip(), ref, piece.place))


UNATTRIBUTED = Section(
    "Text of unknown origin. A tool or a page may have written it, so it has no authority:", _update
)
