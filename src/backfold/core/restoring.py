"""Puts content back where a result says "unchanged since the last read", and that read is out of view.

The client does not know about folds, so it believes that the model still sees the earlier result.
"""

from __future__ import annotations

from backfold.clients.outputs import is_pointer
from backfold.core import clearing
from backfold.core.clearing import Edits
from backfold.core.rewrite import Layout, Rewrite, in_view
from backfold.errors import RedactionError
from backfold.memory.quoted import pointer_target
from backfold.text import head_and_tail, quote

_SHARE = 0.15  # of the room
_LEAST = 100  # tokens
_NOTE = "[That earlier result is no longer in view, so here it is again]"


def restored(layout: Layout, rewrite: Rewrite, start: int, ceiling: int) -> Edits:
    """For the pointers from `start` on, the newest first, while the view stays under `ceiling` units."""
    transcript, edits = layout.transcript, Edits()
    parts = (part for entry in transcript.entries[start:] for part in entry.message.parts)
    if not (rewrite and any(part.kind == "result" and is_pointer(part.text) for part in parts)):
        return edits
    room = min(round(layout.limits.room * _SHARE), ceiling - layout.size(rewrite))
    found = [
        one for one in clearing.outputs(layout.voices.read(start, len(transcript))) if is_pointer(one.text)
    ]
    targets = {piece.place: pointer_target(transcript.entries, piece) for piece in found}
    shown = {place for at, place in targets.items() if at in rewrite.edits}
    for piece in reversed(found):
        place = targets[piece.place]
        if place is None or place in shown or place[0] < layout.frozen.end or piece.part.fixed:
            continue
        try:
            original = transcript.redacted[place[0]].message.parts[place[1]].text
        except RedactionError:
            continue
        ref = layout.ref(place, noted_at=piece.place)
        in_memory = rewrite.fold and quote(original.strip()) in rewrite.fold.memory.working
        if room < _LEAST or in_memory or (in_view(place, rewrite.fold) and place not in rewrite.edits):
            continue
        lead = f"{piece.part.text}\n{_NOTE} ref:{ref}\n"
        content = head_and_tail(
            original, room - transcript.count(lead), transcript.count, lambda n: f"[{n} characters left out]"
        )
        edits[piece.place] = edit = clearing.new_edit(layout, "restored", lead + content)
        room -= edit.tokens
        shown.add(place)
    return edits
