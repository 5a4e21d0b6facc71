"""The messages that a fold *carries*: it keeps them in view, since the memory text cannot stand for them.

These are system messages, the current request's pictures, calls that are still open, loaded tools, and
pictures that a later result points back to.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection

from backfold.clients.calls import Call
from backfold.clients.outputs import is_pointer, is_same_picture
from backfold.core.rewrite import Layout, Rewrite
from backfold.memory.voices import Piece
from backfold.memory.words import current_pictures
from backfold.transcript.transcript import OpenCall, Place, within

_CLEARED_TOKENS = 25
# Shares of the room:
_OPEN_CALLS = 0.5
_LOADED_TOOLS = 0.2
_REPORT = 0.03  # for what one open call has reported
_LEAST_REPORT = 60  # tokens
_POINTERS = 20  # the newest, whose pictures are looked for
_CAPTURE = r"(?i)screenshot|capture|snapshot"


def system_messages(layout: Layout, rewrite: Rewrite, cut: int, share: int) -> list[int]:
    """The system messages before `cut` that stay in view, since folding one would cancel its effect.

    Those with settings always stay. The others stay while they fit the share, the newest first, and each text
    only once. None stays that is older than one that does not fit, which may revoke it.
    """
    transcript = layout.transcript
    earlier = rewrite.fold.carried if rewrite.fold else ()
    kept, seen = [], set()
    for index in reversed([*earlier, *range(layout.active(rewrite), cut)]):
        message = transcript.entries[index].message
        if message.role != "system":
            continue
        text = tuple(part.text for part in message.parts)
        if message.settings:
            kept.append(index)
        elif not message.expired and text not in seen:
            seen.add(text)
            share -= transcript.tokens_at(index)
            if share >= 0:
                kept.append(index)
    return kept


def pictured(layout: Layout, rewrite: Rewrite, share: int) -> dict[int, int]:
    """The messages that keep the current request's pictures in view, each with its tokens once it is carried.

    A picture stays with its whole round, so that roles still alternate and calls keep their results. If the
    round is too large, its message stays alone.
    """
    entries, start = layout.transcript.entries, layout.active(rewrite)
    earlier = [i for i in (rewrite.fold.carried if rewrite.fold else ()) if _has_media(layout, i)]
    later = [i for i in within(layout.transcript.with_media, start, len(entries)) if _has_media(layout, i)]
    if not (earlier or later):
        return {}
    pieces = layout.voices.read(start if earlier else _round(layout, later[0])[0], len(entries))
    before = [piece for index in earlier for piece in layout.voices.read(_round(layout, index)[0], index + 1)]
    kept: dict[int, int] = {}
    for index in reversed(current_pictures([*before, *pieces])):
        choices = [_with_lead(layout, index)]
        if entries[index].message.starts_turn:
            choices.append([index])
        for indexes in choices:
            sizes = {i: _carried_tokens(layout, i) for i in indexes if i not in kept}
            if sizes and sum(sizes.values()) <= share:
                kept, share = kept | sizes, share - sum(sizes.values())
            if index in kept:
                break
    return kept


def meant_pictures(layout: Layout, start: int) -> list[Place]:
    """The pictures that the outputs from message `start` on only point back to, as in "screen unchanged".

    The newest output's comes first. The others follow while all fit the share for pictures.
    """
    entries = layout.transcript.entries
    parts = (part for one in entries[start:] if one.message.role == "user" for part in one.message.parts)
    points_back = (is_same_picture(part.text) or is_pointer(part.text) for part in parts)
    if not (layout.transcript.with_media and any(points_back)):
        return []
    pictures, pointers, call = list[tuple[Place, Call]](), list[Piece](), None
    for piece in layout.voices.read(layout.frozen.end, len(entries)):
        if piece.voice == "tool":
            call = piece.call
        elif piece.entry.message.role == "model":
            call = None
        # Some APIs take no picture in a result, so their agents send it as the user's next message.
        if call and piece.part.media:
            pictures.append((piece.place, call))
        elif piece.voice == "tool" and piece.place[0] >= start:
            pointers += [piece] if is_same_picture(piece.text) or is_pointer(piece.text) else []
    meant = (_meant_by(pointer, pictures) for pointer in reversed(pointers[-_POINTERS:]))
    found, share = list[Place](), layout.shares.pictures
    for place in dict.fromkeys(filter(None, meant)):
        share -= layout.part(place).tokens
        if share >= 0 or not found:
            found.append(place)
    return found


def _meant_by(pointer: Piece, pictures: list[tuple[Place, Call]]) -> Place | None:
    """A file's own latest picture, or else the screen's, whichever action brought that."""
    call = pointer.call
    earlier = [(place, by) for place, by in reversed(pictures) if place < pointer.place]
    same = next((place for place, by in earlier if by == call), None)
    is_capture = re.search(_CAPTURE, call.name + call.text[:200])
    if call.path and not is_capture:
        return next((place for place, by in earlier if by.path == call.path), None)
    if not (is_capture or is_same_picture(pointer.text)):
        return same
    for place, by in earlier:
        # The same capture with other arguments shows another window or tab.
        is_other = is_capture and same and by != call and by.fields.keys() == call.fields.keys()
        if not (is_other and by.name == call.name) and (by.name == call.name or not by.path):
            return place
    return earlier[0][0] if earlier else None


def picture_round(layout: Layout, index: int) -> set[int]:
    """The messages to carry for the picture in this one. There are none if the provider would refuse them."""
    return {*_exchange(layout, index), index} if _may_open(layout, index) else set()


def lasting(layout: Layout, cut: int) -> dict[int, int]:
    """The rounds before `cut` that still have an effect after it, each message with its tokens once carried.

    A call that is answered after the cut always stays. Other open calls stay while they fit their share, the
    newest first, and so do the rounds that loaded tools.
    """
    transcript, start, room = layout.transcript, layout.frozen.end, layout.limits.room
    calls = transcript.open_calls.values()
    reports = Counter[int]()
    for call in calls:
        if (then := call.before(cut)).results and not then.ended:
            tokens = min(layout.part(then.results[-1]).tokens, report_tokens(layout, call, cut))
            reports[call.results[0][0]] += tokens
    kept = {index: _carried_tokens(layout, index) + reports[index] for index in needed(layout, cut)}

    def keep(index: int, share: float) -> int | None:
        """The tokens that its round took, or None if they are over the share."""
        whole = _exchange(layout, index)
        sizes = {i: _carried_tokens(layout, i) + reports[i] for i in whole if i not in kept}
        if sum(sizes.values()) > share:
            return None
        kept.update(sizes)
        return sum(sizes.values())

    share = room * _OPEN_CALLS - sum(kept.values())
    for index in sorted({call.at for call in calls if start <= call.at < cut and not call.ended})[::-1]:
        share -= keep(index, share) or 0
    share, loaded = room * _LOADED_TOOLS, set[str]()
    for index in _loaders(layout, cut):
        names = transcript.entries[index].message.loads
        if not loaded.issuperset(names) and (taken := keep(index, share)) is not None:
            share, loaded = share - taken, loaded.union(names)
    return kept


def optional(layout: Layout, cut: int) -> dict[int, int]:
    """The lasting rounds that the view is valid without."""
    required = needed(layout, cut)
    return {index: tokens for index, tokens in lasting(layout, cut).items() if index not in required}


def report_tokens(layout: Layout, call: OpenCall, cut: int) -> int:
    """The most that a carried result may show of its call's progress: little, if a newer one is in view."""
    return max(0 if call.is_answered_from(cut) else round(layout.limits.room * _REPORT), _LEAST_REPORT)


def needed(layout: Layout, cut: int) -> set[int]:
    """The rounds before `cut` with a call that is answered after it. Without them the view is invalid."""
    return {
        index
        for call in layout.transcript.open_calls.values()
        if layout.frozen.end <= call.at < cut and call.is_answered_from(cut)
        for index in _exchange(layout, call.at)
    }


def answers(layout: Layout, cut: int, carried: Collection[int]) -> list[int]:
    """The folded results that end a carried call. Without them, that call would seem to be open still."""
    return [
        call.results[-1][0]
        for call in layout.transcript.open_calls.values()
        if call.at in carried and call.ended and not call.is_answered_from(cut)
        if not any(index in carried for index, _ in call.results)
    ]


def _loaders(layout: Layout, cut: int) -> list[int]:
    """The messages that load tools. Those whose tools were called last come first, then the newest."""
    transcript = layout.transcript
    indexes = [at for at in within(transcript.loading, layout.frozen.end, cut) if _may_open(layout, at)]
    called = transcript.last_calls() if indexes else {}

    def used(index: int) -> tuple[int, int]:
        names = transcript.entries[index].message.loads
        return max(called.get(name.rpartition(".")[2], 0) for name in names), index

    return sorted(indexes, key=used, reverse=True)


def _may_open(layout: Layout, index: int) -> bool:
    """Whether this round may be the first after the frozen zone.

    Some providers demand thinking there, which a round from before thinking was switched on lacks.
    """
    transcript = layout.transcript
    if not (layout.needs_lead and transcript.signed) or transcript.form.item_per_message:
        return True
    return transcript.entries[_exchange(layout, index)[0]].message.signed


def _exchange(layout: Layout, index: int) -> list[int]:
    """A round without what the user said after it, which would seem newer than the current request."""
    transcript, whole = layout.transcript, _with_lead(layout, index, carried=True)
    messages = {at: transcript.entries[at].message for at in whole}
    rest = [at for at, message in messages.items() if message.role != "system" and not message.starts_turn]
    # Where a turn is one message, two in a row would be taken for one.
    alternates = transcript.form.item_per_message or messages[rest[-1]].role == "user"
    return rest if alternates else whole


def _with_lead(layout: Layout, index: int, *, carried: bool = False) -> list[int]:
    whole = _round(layout, index)
    is_turn = layout.transcript.entries[whole[0]].message.role == "model"
    return [*(layout.lead(whole[0], carried=carried) if is_turn else ()), *whole]


def _has_media(layout: Layout, index: int) -> bool:
    message = layout.transcript.entries[index].message
    return message.role == "user" and any(part.kind == "media" for part in message.parts)


def _round(layout: Layout, index: int) -> list[int]:
    transcript, first = layout.transcript, layout.frozen.end
    start = next(filter(transcript.is_cut, reversed(within(transcript.starts, first, index + 1))), first)
    later = within(transcript.starts, index + 1, len(transcript))
    end = next(filter(transcript.is_cut, later), len(transcript))
    return list(range(start, end))


def _carried_tokens(layout: Layout, index: int) -> int:
    """A message's tokens once it is carried, when its outputs are cleared."""
    tokens, parts = layout.transcript.tokens_at(index), layout.transcript.entries[index].message.parts
    outputs = (part for part in parts if part.kind == "result" and not part.fixed)
    return tokens - sum(max(part.tokens - _CLEARED_TOKENS, 0) for part in outputs)
