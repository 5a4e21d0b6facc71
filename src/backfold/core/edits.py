"""Choosing edits: new content for single outputs and texts, made with no model call.

`clear`, `repeats` and `remove_media` make room, `shorten` cuts down what is too large by itself, and
`restored` puts back what a fold has hidden too early. Each returns the edits, and the ladder decides whether
to use them.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from itertools import groupby

from msgspec.structs import replace

from backfold.clients import kinds
from backfold.clients.calls import RECALL_TOOL, is_our_tool
from backfold.clients.markers import pattern
from backfold.clients.outputs import is_pointer, unwrapped
from backfold.core.carrying import meant_pictures, report_tokens
from backfold.core.rewrite import Edit, EditKind, Fold, Layout, Repeat, Rewrite, in_view
from backfold.core.shortening import cut_down
from backfold.errors import RedactionError
from backfold.memory import working
from backfold.memory.quoted import pointer_target
from backfold.memory.section import read_sections
from backfold.memory.voices import Piece
from backfold.providers.base import MEDIA_NOTE
from backfold.providers.message import Part
from backfold.text import quote
from backfold.transcript.notes import CLEARED, REPEATED, SHORTENED, is_edited
from backfold.transcript.transcript import Place

_FRESH_ROUNDS = 4  # clearing a recall result this new would only make the agent fetch it again
_SPARED = 0.3  # of the room, for the outputs that the working state is made from
_NEWEST = "[The last report of this call that the summary above covers]"
_LEAST_KEPT = 60  # tokens that a shortened output keeps
_PASTE = 0.2  # of the room; a smaller message is never cut
_RESTORED = 0.15  # of the room, for content that is put back
_LEAST_RESTORED = 100  # tokens
_AGAIN = "[That earlier result is no longer in view, so here it is again]"
_COMPARED = 8  # later reads of one file, among which a repeat is looked for

Edits = dict[Place, Edit]


def clear(layout: Layout, rewrite: Rewrite) -> Edits:
    """Clears old outputs, but for the newest few, protected ones, and those that the working state needs."""
    transcript = layout.transcript
    pieces = layout.voices.read(layout.active(rewrite), len(transcript))
    found = _outputs(pieces)
    newest = transcript.newest_round()
    fresh = transcript.starts[-_FRESH_ROUNDS:][0] if transcript.starts else 0
    texts = [piece for piece in found if piece.part.kind != "media"]
    kept = texts[max(0, len(texts) - layout.policy.keep_tool_outputs) :]
    end = min(kept[0].place, (newest, 0)) if kept else (newest, 0)
    spared = _spared(layout, rewrite, pieces)
    old = [
        piece
        for piece in found
        if piece.place < end
        and piece.place not in spared
        and not (piece.place[0] >= fresh and is_our_tool(piece.call.name, RECALL_TOOL))
    ]
    old += _stale_notes(pieces, old)
    return _placeholders(layout, rewrite, (piece for piece in old if _is_unprotected(layout, piece)))


def repeats(layout: Layout, rewrite: Rewrite, start: int) -> Edits:
    """Drops the outputs from message `start` on whose lines a later read of the same thing has too.

    That breaks the prompt cache, so it is done only at a fold.
    """
    transcript, edits = layout.transcript, Edits()
    newest, later = transcript.newest_round(), dict[str, list[tuple[Piece, str]]]()
    running = {place for call in transcript.open_calls.values() for place in call.results}
    for piece in reversed(_outputs(layout.voices.read(start, len(transcript)))):
        place, call = piece.place, piece.call
        old = rewrite.edits.get(place)  # an earlier fold's repeat may be dropped now, so it is sought anew
        if (old and not old.repeat) or place in running or not call.name or piece.part.media:
            continue
        if layout.part(place).tokens < layout.policy.min_clear_tokens or is_edited(piece.part):
            continue
        if piece.failed or (touched := piece.touched).changed:
            continue
        subjects = [*touched.read] or [f"{call.name} {call.text}"]
        lines = "\n" + unwrapped(piece.text).strip("\n") + "\n"
        repeat = next((one for one, held in later.get(subjects[0], [])[-_COMPARED:] if lines in held), None)
        if repeat and place[0] < newest and _is_unprotected(layout, piece):
            # What the client has appended to the output is not repeated, so it stays.
            bare = replace(piece, span=(piece.span[0], min(piece.span[1], piece.span[0] + len(piece.text))))
            text = _around(bare, f"{CLEARED}{layout.noted_ref(place)}{REPEATED}")
            if (edit := _new_edit(layout, place, "repeated", text)).tokens < layout.part(place).tokens:
                edits[place] = replace(edit, repeat=Repeat(repeat.place, repeat.entry.key))
                continue
        for subject in () if old else subjects:
            later.setdefault(subject, []).append((piece, lines))
    return edits


def of_carried(layout: Layout, rewrite: Rewrite, fold: Fold) -> Edits:
    """Clears the rounds that a fold carries. They are summarized, so even protected outputs may go."""
    runs = [
        [index for _, index in run]
        for _, run in groupby(enumerate(fold.carried), lambda pair: pair[1] - pair[0])
    ]
    pieces = (piece for run in runs for piece in layout.voices.read(run[0], run[-1] + 1))
    return _placeholders(layout, rewrite, filter(_is_editable, _outputs(pieces))) | _progress(layout, fold)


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
            text = cut_down(text, most, transcript.count)
            edits[place] = _new_edit(
                layout, place, "restored", f"{_NEWEST}\n{text.removeprefix(_NEWEST).lstrip()}"
            )
    return edits


def _outputs(pieces: Iterable[Piece]) -> list[Piece]:
    return [piece for piece in pieces if piece.voice == "tool"]


def _placeholders(layout: Layout, rewrite: Rewrite, found: Iterable[Piece]) -> Edits:
    edits, calls = {}, layout.transcript.open_calls.values()
    running = {place for call in calls if not call.ended for place in call.results[-1:]}
    for piece in found:
        place, part = piece.place, piece.part
        tokens = layout.part_tokens(place, rewrite)
        if piece.text.startswith(CLEARED) and piece.text.endswith(REPEATED):
            text = part.text.replace(REPEATED, "")  # in a stored view, where the repeat may be cleared next
        elif tokens < layout.policy.min_clear_tokens or place in running or _is_placeholder(piece):
            continue
        elif part.kind == "media":
            text = MEDIA_NOTE
        else:
            text = _around(piece, CLEARED + layout.noted_ref(place))
        edit = _new_edit(layout, place, "cleared", text)
        if edit.tokens < tokens:
            edits[place] = edit
    return edits


def remove_media(layout: Layout, rewrite: Rewrite) -> Edits:
    """For a request that has too many bytes. The newest round keeps its media."""
    entries, carried = layout.transcript.entries, rewrite.fold.carried if rewrite.fold else ()
    old = [*carried, *range(layout.active(rewrite), layout.transcript.newest_round())]
    return {
        (index, position): _new_edit(layout, (index, position), "media", _with_media_note(part, part.text))
        for index in old
        if entries[index].message.role == "user"
        for position, part in enumerate(entries[index].message.parts)
        if part.kind in ("result", "media") and part.media and not part.fixed
        if (index, position) not in rewrite.edits
    }


def _is_unprotected(layout: Layout, output: Piece) -> bool:
    policy, tool = layout.policy, output.call.name or output.part.name
    is_listed = policy.clear_tools is None or tool in policy.clear_tools
    return is_listed and tool not in policy.protect_tools and _is_editable(output)


def _is_editable(output: Piece) -> bool:
    """An output that holds only the user's words has an empty span, and is left alone."""
    part = output.part
    return not part.fixed and (output.span != (0, 0) or not part.text)


def _around(output: Piece, text: str) -> str:
    """The part with this text in the output's place. Its wrapper and the user's words stay."""
    whole = output.part.text
    rest = whole[output.span[1] :]
    if rest and not rest.startswith("\n"):
        rest = f"\n{rest}"
    return whole[: output.span[0]] + text + rest


def _with_media_note(part: Part, text: str) -> str:
    return f"{text}\n{MEDIA_NOTE}".lstrip() if part.kind == "result" else MEDIA_NOTE


def _new_edit(layout: Layout, place: Place, kind: EditKind, text: str) -> Edit:
    ref = layout.transcript.entries[place[0]].ref(place[1])
    return Edit(kind, text, layout.transcript.count(text), "" if ref in text else ref)


def _spared(layout: Layout, rewrite: Rewrite, pieces: list[Piece]) -> set[Place]:
    """The outputs that the working state is made from, as far as they fit.

    Also those that only point back, and the pictures that they mean.
    """
    known = read_sections(rewrite.fold.memory.working if rewrite.fold else "")
    spared, room = set(), layout.limits.room * _SPARED
    for place in working.places(working.updated(known, pieces, layout.given(redacted=False))):
        if place[0] >= layout.active(rewrite) and (tokens := layout.part_tokens(place, rewrite)) <= room:
            spared.add(place)
            room -= tokens
    spared.update(meant_pictures(layout, layout.active(rewrite)))
    return spared | {piece.place for piece in _outputs(pieces) if is_pointer(piece.text)}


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


def shorten(layout: Layout, rewrite: Rewrite, least: int, most: int, *, pastes: bool) -> Edits:
    """Cuts the largest outputs, and with `pastes` the largest messages too, down to one size.

    The view aims at `least` units, but those texts always get half of the room that is left under `most`.
    """
    transcript = layout.transcript
    newest, pieces = transcript.newest_round(), layout.voices.read(layout.active(rewrite), len(transcript))
    found = {
        piece.place: piece
        for piece in _outputs(pieces)
        if piece.part.kind != "media" and _is_editable(piece)
        if piece.place[0] >= newest or _is_unprotected(layout, piece)
    }
    if pastes:
        found |= _pastes(layout, pieces, outputs=found)
    sizes = {place: layout.part_tokens(place, rewrite) for place in found}
    rest = layout.size(rewrite) - sum(sizes.values())
    room = max(least - rest, (most - rest) // 2)
    cap = 0  # the largest size to which all can be cut; a smaller text leaves its share to the others
    for done, size in enumerate(sorted(sizes.values())):
        cap = max(room // (len(sizes) - done), _LEAST_KEPT)
        if size > cap:
            break
        room -= size
    edits = {place: _shortened(layout, found[place], cap) for place, size in sizes.items() if size > cap}
    return {place: edit for place, edit in edits.items() if edit.tokens < sizes[place]}


def _pastes(layout: Layout, pieces: list[Piece], outputs: Container[Place]) -> dict[Place, Piece]:
    """The large texts in the user's role that are no outputs, each as one piece."""
    found: dict[Place, Piece] = {}
    for piece in pieces:
        part, is_taken = layout.part(piece.place), piece.place in outputs or piece.place in found
        pasted = piece.voice == "user" or (piece.voice in ("client", "unsure") and not is_taken)
        typed = part.kind != "other" and piece.entry.message.role == "user"
        if pasted and typed and part.text and not part.fixed and part.tokens > layout.limits.room * _PASTE:
            found[piece.place] = replace(piece, voice="user", span=(0, len(part.text)))
    return found


def _shortened(layout: Layout, piece: Piece, tokens: int) -> Edit:
    part, count, ref = piece.part, layout.transcript.count, layout.noted_ref(piece.place)
    text = part.text[piece.span[0] : piece.span[1]]
    text = _with_media_note(part, text) if part.media and part.kind == "result" else text
    what = "Tool output" if piece.voice == "tool" else "This text"

    def note(characters: int) -> str:
        return f"[{what} {SHORTENED}: {characters} characters left out]{ref}"

    tokens = max(tokens - count(_around(piece, "")), _LEAST_KEPT)
    kind: EditKind = "shortened" if piece.voice == "tool" else "paste"
    return _new_edit(layout, piece.place, kind, _around(piece, cut_down(text, tokens, count, note)))


def restored(layout: Layout, rewrite: Rewrite, start: int, ceiling: int) -> Edits:
    """Puts content back where a result says "unchanged since the last read", and that read is out of view.

    The results from message `start` on are served, the newest first, while the view stays under `ceiling`.
    """
    transcript, edits = layout.transcript, Edits()
    parts = (part for entry in transcript.entries[start:] for part in entry.message.parts)
    if not (rewrite and any(part.kind == "result" and is_pointer(part.text) for part in parts)):
        return edits
    room = min(round(layout.limits.room * _RESTORED), ceiling - layout.size(rewrite))
    found = [one for one in _outputs(layout.voices.read(start, len(transcript))) if is_pointer(one.text)]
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
        ref = layout.noted_ref(place, noted_at=piece.place)
        in_memory = rewrite.fold and quote(original.strip()) in rewrite.fold.memory.working
        is_repeated = place in rewrite.edits and rewrite.edits[place].repeat
        is_whole = is_repeated or (in_view(place, rewrite.fold) and place not in rewrite.edits)
        if room < _LEAST_RESTORED or in_memory or is_whole:
            continue
        lead = f"{piece.part.text}\n{_AGAIN}{ref}\n"
        content = cut_down(original, room - transcript.count(lead), transcript.count)
        edits[piece.place] = edit = _new_edit(layout, piece.place, "restored", lead + content)
        room -= edit.tokens
        shown.add(place)
    return edits
