"""The pictures that are attached to the current request. Text cannot carry them, so their messages stay."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby

from backfold.memory.voices import Piece
from backfold.memory.words import stands_alone


def of_current_request(pieces: Iterable[Piece]) -> list[int]:
    """The indexes of the messages that hold them."""
    found: list[int] = []
    for by_model, group in groupby(pieces, lambda piece: piece.entry.message.role == "model"):
        reply = [] if by_model else list(group)
        said = [piece for piece in reply if piece.voice == "user" and piece.text]
        attached = [
            piece.place[0]
            for piece in reply
            if piece.voice == "user" and piece.part.kind == "media" and piece.part.media
        ]
        # Some agents send a tool's screenshot as a user message, right after the tool's result.
        if said or not any(piece.voice == "tool" for piece in reply):
            replaces = any(map(stands_alone, said)) if said else bool(attached)
            found = [*(() if replaces else found), *attached]
    return list(dict.fromkeys(found))
