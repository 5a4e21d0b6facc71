"""Choosing edits: new content for single outputs and texts, made with no model call.

`clear` and `remove_media` make room, `shorten` cuts down what is too large by itself, and `restored` puts
back what a fold has hidden too early. Each returns the edits, and the ladder decides whether to use them.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby

from msgspec.structs import replace

from backfold.clients.our_tools import RECALL_TOOL, is_our_tool
from backfold.core.carrying import report_tokens
from backfold.core.policy import may_clear
from backfold.core.rewrite import Edit, EditKind, Fold, Layout, Rewrite, in_view
from backfold.errors import RedactionError
from backfold.memory import pointers, working
from backfold.memory.voices import Piece
from backfold.providers.base import MEDIA_NOTE
from backfold.providers.message import Part
from backfold.text import head_and_tail, quote
from backfold.transcript.notes import CLEARED, SHORTENED
from backfold.transcript.transcript import Place

_FRESH_ROUNDS = 4  # clearing a recall result this new would only make the agent fetch it again
_SPARED = 0.3  # of the room, for the outputs that the working state is made from
_NEWEST = "[The last report of this call that the summary above covers]"

Edits = dict[Place, Edit]
_LEAST_KEPT = 60  # tokens that a shortened output keeps
_PASTE = 0.2  # of the room; a smaller message is never cut
_RESTORED = 0.15  # of the room, for content that is put back
_LEAST_RESTORED = 100  # tokens
_AGAIN = "[That earlier result is no longer in view, so here it is again]"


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
    known = working.read(rewrite.fold.memory.working if rewrite.fold else "")
    spared, room = set(), layout.limits.room * _SPARED
    for place in working.places(working.updated(known, pieces, layout.given(redacted=False))):
        if place[0] >= layout.active(rewrite) and (tokens := layout.part_tokens(place, rewrite)) <= room:
            spared.add(place)
            room -= tokens
    return spared | {piece.place for piece in outputs(pieces) if pointers.is_pointer(piece.text)}


def _stale_notes(pieces: list[Piece], old: list[Piece]) -> list[Piece]:
    """Some text-only agents describe the whole environment beside each observation."""
    observed = {piece.place[0] for piece in old if piece.part.kind == "text"}
    notes = [
        Piece("tool", piece.text, piece.entry, piece.place, span=(0, len(piece.part.text)))
        for piece in pieces
        if piece.voice == "client" and piece.text.startswith("<environment_details>")
        if piece.text == piece.part.text.strip()
    ]
    return [note for note in notes[:-1] if note.place[0] in observed]


def _is_placeholder(output: Piece) -> bool:
    return output.text.startswith(CLEARED) and len(output.text) < len(CLEARED) + 40


def shorten(layout: Layout, rewrite: Rewrite, least: int, most: int, *, pastes: bool) -> Edits:
    """Cuts the largest outputs, and with `pastes` the largest messages too, down to one size.

    The view aims at `least` units, but those texts always get half of the room that is left under `most`.
    """
    transcript = layout.transcript
    newest, pieces = transcript.newest_round(), layout.voices.read(layout.active(rewrite), len(transcript))
    found = {
        piece.place: piece
        for piece in outputs(pieces)
        if piece.part.kind != "media" and is_editable(piece)
        if piece.place[0] >= newest or is_unprotected(layout, piece)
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
        cap = max(room // (len(sizes) - done), _LEAST_KEPT)
        if size > cap:
            break
        room -= size
    edits = {place: _shortened(layout, found[place], cap) for place, size in sizes.items() if size > cap}
    return {place: edit for place, edit in edits.items() if edit.tokens < sizes[place]}


def _shortened(layout: Layout, piece: Piece, tokens: int) -> Edit:
    part, count, ref = piece.part, layout.transcript.count, layout.ref(piece.place)
    text = part.text[piece.span[0] : piece.span[1]]
    text = with_media_note(part, text) if part.media and part.kind == "result" else text
    what = "Tool output" if piece.voice == "tool" else "This text"

    def note(characters: int) -> str:
        return f"[{what} {SHORTENED}: {characters} characters left out] ref:{ref}"

    tokens = max(tokens - count(around(piece, "")), _LEAST_KEPT)
    kind: EditKind = "shortened" if piece.voice == "tool" else "paste"
    return new_edit(layout, kind, around(piece, head_and_tail(text, tokens, count, note)))


def restored(layout: Layout, rewrite: Rewrite, start: int, ceiling: int) -> Edits:
    """Puts content back where a result says "unchanged since the last read", and that read is out of view.

    The client does not know about folds, so it believes that the model still sees the earlier result. The
    results from message `start` on are served, the newest first, while the view stays under `ceiling` units.
    """
    transcript, edits = layout.transcript, Edits()
    parts = (part for entry in transcript.entries[start:] for part in entry.message.parts)
    if not (rewrite and any(part.kind == "result" and pointers.is_pointer(part.text) for part in parts)):
        return edits
    room = min(round(layout.limits.room * _RESTORED), ceiling - layout.size(rewrite))
    found = [
        one for one in outputs(layout.voices.read(start, len(transcript))) if pointers.is_pointer(one.text)
    ]
    targets = {piece.place: pointers.target(transcript.entries, piece) for piece in found}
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
        if (
            room < _LEAST_RESTORED
            or in_memory
            or (in_view(place, rewrite.fold) and place not in rewrite.edits)
        ):
            continue
        lead = f"{piece.part.text}\n{_AGAIN} ref:{ref}\n"
        content = head_and_tail(
            original, room - transcript.count(lead), transcript.count, lambda n: f"[{n} characters left out]"
        )
        edits[piece.place] = edit = new_edit(layout, "restored", lead + content)
        room -= edit.tokens
        shown.add(place)
    return edits
