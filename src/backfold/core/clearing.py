"""Making room with no model call: clearing old outputs, shortening large ones, removing old media."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from backfold.core.policy import Policy
from backfold.core.recall import is_recall
from backfold.core.rewrite import Edit, EditKind, Layout, Place, Rewrite
from backfold.core.text import head_and_tail
from backfold.formats.base import MEDIA_NOTE
from backfold.formats.message import Part

CLEARED = "[Tool output was cleared to save context]"
_SHORTENED = "[Tool output was shortened to save context"
_FRESH_ROUNDS = 4  # clearing a recall result this new would only make the agent fetch it again
_LEAST = 60  # tokens that a shortened output keeps

Edits = dict[Place, Edit]


def clear(layout: Layout, rewrite: Rewrite, policy: Policy) -> Edits:
    transcript = layout.transcript
    results = list(parts(layout, range(layout.active(rewrite), len(transcript)), "result"))
    newest = transcript.newest_round()
    fresh = transcript.starts[-_FRESH_ROUNDS:][0] if transcript.starts else 0
    old = [
        place
        for place, part in results[: max(0, len(results) - policy.keep_tool_outputs)]
        if place[0] < newest and not (is_recall(part) and place[0] >= fresh)
    ]
    return placeholders(layout, rewrite, old, policy)


def placeholders(layout: Layout, rewrite: Rewrite, places: Iterable[Place], policy: Policy) -> Edits:
    edits = {}
    for place in places:
        tokens = layout.part_tokens(place, rewrite)
        part = layout.part(place)
        if tokens >= policy.min_clear_tokens and _unprotected(part, policy) and not _is_placeholder(part):
            edit = _edit(layout, "cleared", f"{CLEARED} ref:{_ref(layout, place)}")
            if edit.tokens < tokens:
                edits[place] = edit
    return edits


def shorten(layout: Layout, rewrite: Rewrite, policy: Policy, least: int, most: int) -> Edits:
    """Cuts the largest outputs down to one size.

    The view aims at `least` units, but the outputs always get half of the room that is left under `most`.
    """
    transcript = layout.transcript
    newest = transcript.newest_round()
    sizes = {
        place: layout.part_tokens(place, rewrite)
        for place, part in parts(layout, range(layout.active(rewrite), len(transcript)), "result")
        if not part.fixed and (place[0] >= newest or _unprotected(part, policy))
    }
    rest = layout.size(rewrite) - sum(sizes.values())
    room = max(least - rest, (most - rest) // 2)
    cap = 0
    for done, size in enumerate(sorted(sizes.values())):
        cap = max(room // (len(sizes) - done), _LEAST)
        if size > cap:
            break
        room -= size
    edits = {place: _shortened(layout, place, cap) for place, size in sizes.items() if size > cap}
    return {place: edit for place, edit in edits.items() if edit.tokens < sizes[place]}


def remove_media(layout: Layout, rewrite: Rewrite) -> Edits:
    entries = layout.transcript.entries
    old = [
        i
        for i in range(layout.active(rewrite), layout.transcript.newest_round())
        if entries[i].message.role == "user"
    ]
    return {
        place: _edit(layout, "media", _with_media_note(part))
        for kind in ("result", "media")
        for place, part in parts(layout, old, kind)
        if part.media and not part.fixed and place not in rewrite.edits
    }


def parts(layout: Layout, indexes: Iterable[int], kind: str) -> Iterator[tuple[Place, Part]]:
    for index in indexes:
        for position, part in enumerate(layout.transcript.entries[index].message.parts):
            if part.kind == kind:
                yield (index, position), part


def is_edited(part: Part) -> bool:
    """Whether an output already holds one of our notes, as it does when the caller has stored a view."""
    return part.kind == "result" and (CLEARED in part.text or _SHORTENED in part.text)


def _is_placeholder(part: Part) -> bool:
    return part.text.startswith(CLEARED) and len(part.text) < len(CLEARED) + 20


def _shortened(layout: Layout, place: Place, tokens: int) -> Edit:
    part, ref = layout.part(place), _ref(layout, place)
    text = _with_media_note(part) if part.media else part.text

    def note(characters: int) -> str:
        return f"{_SHORTENED}: {characters} characters left out] ref:{ref}"

    return _edit(layout, "shortened", head_and_tail(text, tokens, layout.transcript.count, note))


def _with_media_note(part: Part) -> str:
    return f"{part.text}\n{MEDIA_NOTE}".lstrip() if part.kind == "result" else MEDIA_NOTE


def _unprotected(part: Part, policy: Policy) -> bool:
    listed = policy.clear_tools is None or part.name in policy.clear_tools
    return listed and part.name not in policy.protect_tools and not part.fixed


def _ref(layout: Layout, place: Place) -> str:
    return layout.transcript.entries[place[0]].ref(place[1])


def _edit(layout: Layout, kind: EditKind, text: str) -> Edit:
    return Edit(kind, text, layout.transcript.count(text))
