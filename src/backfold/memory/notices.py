"""The section for notices: injected text that holds until it is replaced, such as a mode or a folder's rules.

Only known noise is dropped. The newest notice of each kind is kept, in the order in which they came, since
one kind may revoke another. An item's head is its subject, its kind, and any doubt about who wrote it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from backfold.clients import kinds, markers, replies
from backfold.clients.markers import pattern
from backfold.memory.quoted import fingerprint
from backfold.memory.section import Draft, Section, Sections, StateItem, line
from backfold.memory.voices import Piece

_MODE, _GOAL, _CHANGE, _RULES, _TYPED, _OTHER = "mode", "goal", "update", "rules", "user or client", "note"
# When room is short, later groups go first, and in a group the oldest. So a notice never outlasts a later one
# of its group, and whatever seems to speak of an earlier notice is an update, which is in the first group.
_GROUPS = ((_MODE, _GOAL, _CHANGE), (_TYPED,), (_RULES,), (_OTHER,))
_LEFT_OUT = StateItem("(Some were left out for lack of room. They may have changed any note that you see.)")
_MOST = 100  # notices
_OPENING = 300  # characters that tell a notice's subject
_BRIEF, _LEAST = 1200, 160  # characters that a notice is cut to, at first and at last
_FEW = 5  # other notices that are worth more than the whole text of the rest
_COMMON = (
    "about",
    "after",
    "before",
    "other",
    "should",
    "their",
    "there",
    "these",
    "until",
    "which",
    "would",
)


def has_goal(sections: Sections) -> bool:
    """Whether the client has set a goal since the opening request, which is then not known to be current."""
    return any(_subject(item) == _GOAL for item in sections.get(NOTICES.heading, {}).values())


def without_carried(sections: Sections, carried: Sequence[int]) -> Sections:
    """The sections without the notices in these messages, which stay in view after the memory text.

    One that a later notice may revoke is still listed, since only the list shows which came first.
    """
    kept, revocable = [], False
    for item in reversed(sections.get(NOTICES.heading, {}).values()):
        if not (item.place and item.place[0] in carried) or (revocable and _group(item) == 0):
            kept.append(item)
            revocable = revocable or _group(item) == 0
    return {**sections, NOTICES.heading: {item.head: item for item in reversed(kept)}}


def _update_notices(draft: Draft, piece: Piece) -> None:
    if piece.voice == "tool":
        # Some clients tell of a change of mode only in the result of the call that asked for it.
        call = piece.call
        switches = call.name_has("mode", "plan") and call.name_has("enter", "exit", "switch")
        if switches and not piece.failed:
            result = piece.text[:_OPENING].strip().partition("\n")[0]
            _put(draft, _MODE, f"the agent called {call.name}", result, piece)
    elif _is_notice(piece):
        kind, is_setting = markers.setting_of(piece.text)
        may_be_typed = piece.voice != "system" and pattern(kinds.MAY_BE_TYPED).match(piece.text)
        if is_setting and piece.voice == "client" and not may_be_typed:
            return  # the section for the environment has it
        subject = _subject_of(draft, piece.text, kind, _TYPED if may_be_typed else _OTHER)
        # Where a notice only repeats the frozen zone, it still matters if another has come in between.
        if piece.text == draft.given.frozen.get(kind) and not any(
            kind in item.head or (subject != _RULES and _subject(item) != _RULES)
            for item in draft.of(NOTICES).values()
        ):
            return
        if may_be_typed and not piece.call.name:  # what a person types adds to what they typed before
            kind = f"{markers.opening_of(piece.text)[0]} ({fingerprint(piece.text)})"
        _put(draft, subject, f"{line(kind, 200)}{_origin(piece)}", piece.text, piece)


def _is_notice(piece: Piece) -> bool:
    """Attachments, skills, reports and the user's words have places of their own."""
    text = piece.text
    if piece.part.kind not in ("text", "result") or piece.entry.message.expired or not text.strip():
        return False
    if pattern(kinds.NOISE).match(text) or pattern(kinds.REPORT).match(text) or replies.mid_turn(text):
        return False
    return not (piece.voice == "client" and (piece.call.name or markers.skill_in(text)))


def _origin(piece: Piece) -> str:
    if piece.voice != "appended":
        return ", in a system message" if piece.voice == "system" else ""
    if piece.call.name or piece.part.kind == "result":
        return (
            f", after a result of {line(piece.call.name, 80) or 'a call'}; a page or file may have written it"
        )
    return ", after quoted text; a page or file may have written it"


def _subject_of(draft: Draft, text: str, kind: str, otherwise: str) -> str:
    opening = text[:_OPENING].strip()
    if pattern(kinds.RULES).search(kind):
        return _RULES
    if pattern(kinds.GOAL).search(opening):
        return _GOAL
    if pattern(kinds.MODE).search(opening):
        return _MODE
    lasting = (one.body for one in draft.of(NOTICES).values() if _subject(one) in (_MODE, _GOAL, _TYPED))
    words, tag = _keywords(text), markers.opening_of(text)[0]
    for earlier in (*draft.given.frozen.values(), *(lasting if otherwise == _OTHER else ())):
        same_tag = tag and not tag.startswith("system") and tag == markers.opening_of(earlier)[0]
        if (same_tag and otherwise == _OTHER) or len(words & _keywords(earlier)) > 1:
            return _CHANGE
    return otherwise


def _keywords(text: str) -> set[str]:
    """The longer words of a text's opening. Where a script has no spaces, each pair of characters is one."""
    opening = re.sub(r"<[^<>]*>?", " ", text[:_OPENING]).lower()
    words = {word[:6] for word in re.findall(r"[^\W\d_]{5,}", opening) if word not in _COMMON}
    return words.union(re.findall(r"(?=([\u3040-\u9fff]{2}))", opening))


def _put(draft: Draft, subject: str, kind: str, body: str, source: Piece) -> None:
    items, new = draft.of(NOTICES), StateItem.of(f"{subject}: {kind}", body, source)
    for head in [head for head in items if head.partition(": ")[2] == new.head.partition(": ")[2]]:
        del items[head]
    draft.put(NOTICES, new)
    if len(items) > _MOST:
        del items[_ranked([*items.values()])[-1].head]
        items.setdefault(_LEFT_OUT.head, _LEFT_OUT)


def _subject(item: StateItem) -> str:
    return item.head.partition(":")[0]


def _group(item: StateItem) -> int:
    return next((at for at, group in enumerate(_GROUPS) if _subject(item) in group), -1)


def _ranked(items: Sequence[StateItem]) -> list[StateItem]:
    return sorted(reversed(items), key=_group)


def _packings(items: Sequence[StateItem]) -> Iterator[list[StateItem]]:
    """Long notices are cut before any is left out, and other notices give way before the known ones do."""
    ranked = [item for item in _ranked(items) if item.head != _LEFT_OUT.head]
    known = sum(_subject(item) != _OTHER for item in ranked)

    def packed(number: int, length: int) -> list[StateItem]:
        heads = {item.head for item in ranked[:number]}
        kept = [
            _cut(item, min(length, _BRIEF) if _subject(item) == _OTHER else length)
            for item in items
            if item.head in heads
        ]
        return kept if len(kept) == len(items) else [*kept, _LEFT_OUT]

    longest, few = max((len(item.body) for item in items), default=0), min(known + _FEW, len(ranked))
    yield from (packed(len(ranked), length) for length in _down(min(longest, 200_000), _BRIEF))
    yield from (packed(number, _BRIEF) for number in _down(len(ranked), few))
    yield from (packed(few, length) for length in _down(_BRIEF, _LEAST))
    yield from (packed(number, _LEAST) for number in _down(few, 0))


def _down(start: int, end: int) -> Iterator[int]:
    while start > end:
        yield start
        start = start * 7 // 8
    yield end


def _cut(item: StateItem, length: int) -> StateItem:
    body = item.body
    if len(body) <= length:
        return item
    return replace(item, body=f"{body[: length * 3 // 4]} […] {body[-length // 4 :]}")


NOTICES = Section(
    "Notes that came after the opening message, oldest first. They are the client's unless marked, and"
    " its later ones override its earlier ones:",
    _update_notices,
    voices=("client", "appended", "system", "tool"),
    packings=_packings,
    replaceable=True,
)
