"""Making room with no model call: clearing old outputs, and removing old media."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby

from backfold.clients import kinds
from backfold.clients.calls import RECALL_TOOL, is_our_tool
from backfold.clients.markers import pattern
from backfold.clients.outputs import is_pointer
from backfold.core.carrying import report_tokens
from backfold.core.policy import may_clear
from backfold.core.rewrite import Edit, EditKind, Fold, Layout, Rewrite
from backfold.errors import RedactionError
from backfold.memory import working
from backfold.memory.section import read_sections
from backfold.memory.voices import Piece
from backfold.providers.base import MEDIA_NOTE
from backfold.providers.message import Part
from backfold.text import head_and_tail
from backfold.transcript.notes import CLEARED, SHORTENED
from backfold.transcript.open_calls import Place

_FRESH_ROUNDS = 4  # clearing a recall result this new would only make the agent fetch it again
_SPARED = 0.3  # of the room, for the outputs that the working state is made from
_NEWEST = "[The last report of this call that the summary above covers]"

Edits = dict[Place, Edit]


def clear(layout: Layout, rewrite: Rewrite) -> Edits:
    transcript = layout.transcript
    pieces = layout.voices.read(layout.active(rewrite), len(transcript))
    found = outputs(pieces)
    newest = transcript.newest_round()
    fresh = transcript.starts[-_FRESH_ROUNDS:][0] if transcript.starts else 0
    texts = [piece for piece in found if piece.part.kind != "media"]
    kept = texts[max(0, len(texts) - layout.policy.keep_tool_outputs) :]
    end, spared = kept[0].place if kept else (newest, 0), _spared(layout, rewrite, pieces)
    old = [
        piece
        for piece in found
        if piece.place < min(end, (newest, 0))
        and piece.place not in spared
        and not (is_our_tool(piece.call.name, RECALL_TOOL) and piece.place[0] >= fresh)
    ]
    old += _stale_notes(pieces, old)
    return placeholders(layout, rewrite, (piece for piece in old if is_unprotected(layout, piece)))


def of_carried(layout: Layout, rewrite: Rewrite, fold: Fold) -> Edits:
    """A round that a fold carries has been summarized, so even protected outputs are not needed."""
    runs = [
        [index for _, index in run]
        for _, run in groupby(enumerate(fold.carried), lambda pair: pair[1] - pair[0])
    ]
    pieces = (piece for run in runs for piece in layout.voices.read(run[0], run[-1] + 1))
    return placeholders(layout, rewrite, filter(is_editable, outputs(pieces))) | _progress(layout, fold)


def _progress(layout: Layout, fold: Fold) -> Edits:
    """An open call's carried result shows the newest that the call reported before the cut."""
    transcript, edits = layout.transcript, Edits()
    for call in transcript.open_calls.values():
        shown = [place for place in call.results if place[0] in fold.carried]
        if not shown or call.before(fold.cut).ended or layout.part(shown[-1]).fixed:
            continue
        place, newest = shown[-1], call.before(fold.cut).results[-1]
        most = report_tokens(layout, call, fold.cut)
        try:
            text = transcript.redacted[newest[0]].message.parts[newest[1]].text
        except RedactionError:
            continue
        if (place != newest and text.strip()) or layout.part(place).tokens > most:
            text = head_and_tail(text, most, transcript.count, lambda n: f"[{n} characters left out]")
            edits[place] = new_edit(layout, "restored", f"{_NEWEST}\n{text.removeprefix(_NEWEST).lstrip()}")
    return edits


def outputs(pieces: Iterable[Piece]) -> list[Piece]:
    return [piece for piece in pieces if piece.voice == "tool"]


def placeholders(layout: Layout, rewrite: Rewrite, found: Iterable[Piece]) -> Edits:
    edits, calls = {}, layout.transcript.open_calls.values()
    running = {place for call in calls if not call.ended for place in call.results[-1:]}
    for piece in found:
        tokens, part = layout.part_tokens(piece.place, rewrite), piece.part
        if tokens < layout.policy.min_clear_tokens or piece.place in running or _is_placeholder(piece):
            continue
        if part.kind == "media":
            edit = new_edit(layout, "media", MEDIA_NOTE)
        else:
            edit = new_edit(layout, "cleared", around(piece, f"{CLEARED} ref:{layout.ref(piece.place)}"))
        if edit.tokens < tokens:
            edits[piece.place] = edit
    return edits


def remove_media(layout: Layout, rewrite: Rewrite) -> Edits:
    entries, carried = layout.transcript.entries, rewrite.fold.carried if rewrite.fold else ()
    old = [*carried, *range(layout.active(rewrite), layout.transcript.newest_round())]
    return {
        (index, position): new_edit(layout, "media", with_media_note(part, part.text))
        for index in old
        if entries[index].message.role == "user"
        for position, part in enumerate(entries[index].message.parts)
        if part.kind in ("result", "media") and part.media and not part.fixed
        if (index, position) not in rewrite.edits
    }


def is_edited(part: Part) -> bool:
    """Whether a part already holds one of our notes, as it does when the caller has stored a view."""
    return part.kind in ("result", "text") and (
        f"{CLEARED} ref:" in part.text or f" {SHORTENED}: " in part.text
    )


def is_unprotected(layout: Layout, output: Piece) -> bool:
    return may_clear(layout.policy, output.call.name or output.part.name) and is_editable(output)


def is_editable(output: Piece) -> bool:
    """An output that is made of the user's words has no span."""
    part = output.part
    return not part.fixed and (output.span != (0, 0) or not part.text)


def around(output: Piece, text: str) -> str:
    """The part with this text in the output's place. Its wrapper and the user's words stay."""
    whole = output.part.text
    rest = whole[output.span[1] :]
    return whole[: output.span[0]] + text + "\n" * (rest[:1] not in ("", "\n")) + rest


def with_media_note(part: Part, text: str) -> str:
    return f"{text}\n{MEDIA_NOTE}".lstrip() if part.kind == "result" else MEDIA_NOTE


def new_edit(layout: Layout, kind: EditKind, text: str) -> Edit:
    return Edit(kind, text, layout.transcript.count(text))


def _spared(layout: Layout, rewrite: Rewrite, pieces: list[Piece]) -> set[Place]:
    known = read_sections(rewrite.fold.memory.working if rewrite.fold else "")
    spared, room = set(), layout.limits.room * _SPARED
    for place in working.places(working.updated(known, pieces, layout.given(redacted=False))):
        if place[0] >= layout.active(rewrite) and (tokens := layout.part_tokens(place, rewrite)) <= room:
            spared.add(place)
            room -= tokens
    return spared | {piece.place for piece in outputs(pieces) if is_pointer(piece.text)}


def _stale_notes(pieces: list[Piece], old: list[Piece]) -> list[Piece]:
    """Some text-only agents describe the whole environment beside each observation."""
    observed = {piece.place[0] for piece in old if piece.part.kind == "text"}
    notes = [
        Piece("tool", piece.text, piece.entry, piece.place, span=(0, len(piece.part.text)))
        for piece in pieces
        if piece.voice == "client" and pattern(kinds.SNAPSHOT).match(piece.text)
        if piece.text == piece.part.text.strip()
    ]
    return [note for note in notes[:-1] if note.place[0] in observed]


def _is_placeholder(output: Piece) -> bool:
    return output.text.startswith(CLEARED) and len(output.text) < len(CLEARED) + 40
