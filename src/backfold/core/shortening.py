"""Cutting the largest texts of a view that does not fit down to their head and tail."""

from __future__ import annotations

from msgspec.structs import replace

from backfold.core import clearing
from backfold.core.clearing import Edits
from backfold.core.rewrite import Edit, EditKind, Layout, Rewrite
from backfold.memory.voices import Piece
from backfold.text import head_and_tail
from backfold.transcript.notes import SHORTENED

_LEAST = 60  # tokens that a shortened output keeps
_PASTE = 0.2  # of the room; a smaller message is never cut


def shorten(layout: Layout, rewrite: Rewrite, least: int, most: int, *, pastes: bool) -> Edits:
    """Cuts the largest outputs, and with `pastes` the largest messages too, down to one size.

    The view aims at `least` units, but those texts always get half of the room that is left under `most`.
    """
    transcript = layout.transcript
    newest, pieces = transcript.newest_round(), layout.voices.read(layout.active(rewrite), len(transcript))
    found = {
        piece.place: piece
        for piece in clearing.outputs(pieces)
        if piece.part.kind != "media" and clearing.is_editable(piece)
        if piece.place[0] >= newest or clearing.is_unprotected(layout, piece)
    }
    large = layout.limits.room * _PASTE
    for piece in pieces if pastes else ():
        part = layout.part(piece.place)
        pasted = piece.voice == "user" or (piece.voice in ("client", "unsure") and piece.place not in found)
        typed = part.kind != "other" and piece.entry.message.role == "user"
        if pasted and typed and part.text and not part.fixed and part.tokens > large:
            found[piece.place] = replace(piece, voice="user", span=(0, len(part.text)))
    sizes = {place: layout.part_tokens(place, rewrite) for place in found}
    rest = layout.size(rewrite) - sum(sizes.values())
    room = max(least - rest, (most - rest) // 2)
    cap = 0
    for done, size in enumerate(sorted(sizes.values())):
        cap = max(room // (len(sizes) - done), _LEAST)
        if size > cap:
            break
        room -= size
    edits = {place: _shortened(layout, found[place], cap) for place, size in sizes.items() if size > cap}
    return {place: edit for place, edit in edits.items() if edit.tokens < sizes[place]}


def _shortened(layout: Layout, piece: Piece, tokens: int) -> Edit:
    part, count, ref = piece.part, layout.transcript.count, layout.ref(piece.place)
    text = part.text[piece.span[0] : piece.span[1]]
    text = clearing.with_media_note(part, text) if part.media and part.kind == "result" else text
    what = "Tool output" if piece.voice == "tool" else "This text"

    def note(characters: int) -> str:
        return f"[{what} {SHORTENED}: {characters} characters left out] ref:{ref}"

    tokens = max(tokens - count(clearing.around(piece, "")), _LEAST)
    kind: EditKind = "shortened" if piece.voice == "tool" else "paste"
    return clearing.new_edit(layout, kind, clearing.around(piece, head_and_tail(text, tokens, count, note)))
