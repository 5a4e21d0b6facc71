"""What every section of the working state is made of, and how one is written and read back.

A `Section` has a function that updates its items from the conversation's pieces. It is written as a
heading and a list, cut to the tokens that it is given.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import chain

from msgspec import Struct, field
from msgspec.structs import replace

from backfold.memory.excerpts import words_in
from backfold.memory.record import Step
from backfold.memory.voices import Piece, Voice
from backfold.text import Count, head_and_tail, quote
from backfold.text import head as start_of
from backfold.transcript.transcript import Entry

_MOST_ITEMS = 400  # in a section; the oldest go first
_MORE = "(more, left out for lack of room)"
_SPARSEST = 12  # characters in a token; a text that is too long by this measure is not even counted
_LEAST_BODY = 25  # tokens; less says nothing
_ITEM = r"(?m)^- (.*?)(?: ref:([0-9a-f]{10}))?$(?:\n<state_text>\n((?s:.*?))\n</state_text>)?|^(\S.*)"


class StateItem(Struct, frozen=True):
    """All that is known of an item is in its text, so that it can be read back from a stored view."""

    head: str  # one line
    body: str = ""
    ref: str = ""  # of the original
    place: tuple[int, int] | None = None  # of the output that it comes from, which clearing spares

    @classmethod
    def of(cls, head: str, body: str, source: Piece) -> StateItem:
        return cls(line(head), body.strip(), source.ref, source.place)


Items = dict[str, StateItem]  # by head, the newest last
Sections = Mapping[str, Items]  # by heading


class Given(Struct, frozen=True):
    """What sections may know besides the pieces that they read."""

    entries: Sequence[Entry]
    carries: Callable[[str], bool]  # whether a tool's results are carried
    frozen: Mapping[str, str]  # the injected blocks in the frozen zone, by what they are about


class Draft(Struct, frozen=True):
    """The working state and the record's steps while they are being built."""

    given: Given
    sections: dict[str, Items]  # by heading
    steps: list[Step] = []
    # Each remark is compared with the last few, so their words are needed again and again.
    words_in: Callable[[str], set[str]] = field(default_factory=lambda: cache(words_in))

    def of(self, section: Section) -> Items:
        return self.sections.setdefault(section.heading, {})

    def put(self, section: Section, item: StateItem) -> None:
        items = self.of(section)
        items.pop(item.head, None)
        items[item.head] = item
        if len(items) > _MOST_ITEMS:
            del items[next(iter(items))]


class Section(Struct, frozen=True):
    heading: str  # stored views are read back by it, so it never changes
    update: Callable[[Draft, Piece], None] | None  # None if another section's `update` fills it
    voices: tuple[Voice, ...] = ("tool",)  # of the pieces that `update` gets
    whole: bool = False  # a body is shown whole or not at all
    # This gives the same items again and again, in ever fewer tokens.
    packings: Callable[[Sequence[StateItem]], Iterable[Sequence[StateItem]]] = lambda items: ()
    order: Callable[[Sequence[StateItem]], Sequence[StateItem]] = lambda items: items[::-1]  # the best first
    replaceable: bool = False  # an item is left out if the active zone has a newer one


def line(text: str, length: int = 600) -> str:
    """The text on one line, cut between words if it is too long."""
    cut, text = len(text) > length * 4, " ".join(text[: length * 4].split())
    if len(text) <= length and not cut:
        return text
    if " " in text[length // 2 : length]:
        return f"{text[:length].rpartition(' ')[0]}…"
    return f"{text[:length]}…"


def written(section: Section, items: Sequence[StateItem], tokens: int, count: Count) -> str:
    """The section within `tokens`."""
    for packed in chain([items], section.packings(items)):
        if sum(len(item.body) for item in packed) <= tokens * _SPARSEST:
            text = "\n".join([section.heading, *map(item_lines, packed)])
            if count(text) < tokens:
                return text
    return _cut(section, packed, tokens, count)


def _cut(section: Section, items: Sequence[StateItem], tokens: int, count: Count) -> str:
    """The heads get their room first, and the bodies share the rest."""
    more = any(item.head == _MORE for item in items)
    ranked = section.order([item for item in items if item.head != _MORE])
    room, shown = tokens - count(section.heading) - 1, dict[str, StateItem]()
    if more or sum(count(item_lines(replace(item, body=""))) + 1 for item in ranked) > room:
        more, room = True, room - count(_MORE) - 2
    for item in ranked:
        if (needed := count(item_lines(bare := replace(item, body=""))) + 1) <= room:
            shown[item.head], room = bare, room - needed
    bodies = _bodies(section, [item for item in ranked if item.body and item.head in shown], room, count)
    lines = [
        item_lines(replace(shown[item.head], body=bodies.get(item.head, "")))
        for item in items
        if item.head in shown
    ]
    if lines and more:
        lines.append(f"- {_MORE}")
    return "\n".join([section.heading, *lines]) if lines else ""


def _bodies(section: Section, items: Sequence[StateItem], room: int, count: Count) -> dict[str, str]:
    frame = count("\n<state_text>\n\n</state_text>")

    def cost(body: str) -> int:
        return count(body[: max(room, 0) * _SPARSEST + _SPARSEST]) + frame

    bodies = {item.head: item.body for item in items}
    if sum(map(cost, bodies.values())) <= room:
        return bodies
    kept = {}
    if section.whole:
        for head, body in bodies.items():
            if (needed := cost(body)) <= room:
                kept[head], room = body, room - needed
        return kept
    # The best are cut to one size, and short ones leave their rest to the others.
    if room < frame + _LEAST_BODY:
        return {}
    best = list(bodies)[: max(room // (frame + 2 * _LEAST_BODY), 1)]
    for done, head in enumerate(sorted(best, key=lambda head: len(bodies[head]))):
        kept[head] = _within(bodies[head], room // (len(best) - done) - frame, count)
        room -= count(kept[head]) + frame
    return kept


def _within(body: str, tokens: int, count: Count) -> str:
    """A body that has lost its end already keeps only its start."""
    if body.endswith("…"):
        return f"{start_of(body[:-1], tokens - 1, count)}…"
    return head_and_tail(body, tokens, count, lambda _: "[…]")


def item_lines(item: StateItem) -> str:
    head = f"- {quote(item.head)} ref:{item.ref}" if item.ref else f"- {quote(item.head)}"
    return f"{head}\n<state_text>\n{quote(item.body)}\n</state_text>" if item.body else head


def read_sections(text: str) -> Sections:
    """The inverse of `written`, for all sections."""
    sections: dict[str, Items] = {}
    items: Items = {}
    for head, ref, body, heading in re.findall(_ITEM, text):
        if heading:
            items = sections.setdefault(heading, {})
        else:
            items[head] = StateItem(head, body, ref)
    return sections
