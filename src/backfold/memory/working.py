"""The working state: the table of its sections, and how they are built, fitted, written and read back."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from backfold.memory.environment import ENVIRONMENT
from backfold.memory.files import CHANGED, READ
from backfold.memory.lookups import LOOKUPS
from backfold.memory.plan import PLAN
from backfold.memory.pointers import POINTERS
from backfold.memory.running import REPORTS, RUNNING
from backfold.memory.section import Given, Item, Items, Section, Work
from backfold.memory.skills import SKILLS
from backfold.memory.tasks import TASKS
from backfold.memory.unattributed import UNATTRIBUTED
from backfold.memory.voices import Piece
from backfold.text import Count, head_and_tail, quote
from backfold.text import head as start_of

Sections = Mapping[str, Items]


class Row(Struct, frozen=True):
    """Shares are of the memory text."""

    name: str  # for the live page
    section: Section
    sure: float  # what it gets if it needs it
    most: float  # what it may grow to, from what others leave
    urgent: bool = False  # it grows before the user's words and the index do
    names: bool = False  # it lists names, so the index gives up as much


# Sections are written, served and spared by clearing in this order.
TABLE = (
    Row("tasks", TASKS, 0.06, 0.3, urgent=True),
    Row("running", RUNNING, 0.02, 0.06, urgent=True),
    Row("environment", ENVIRONMENT, 0.03, 0.15, urgent=True),
    Row("plan", PLAN, 0.06, 0.25, urgent=True),
    Row("lookups", LOOKUPS, 0.3, 0.85, urgent=True, names=True),
    Row("changed", CHANGED, 0.04, 0.1, urgent=True, names=True),
    Row("skills", SKILLS, 0.03, 0.35),
    Row("pointers", POINTERS, 0.01, 0.2),
    Row("reports", REPORTS, 0.03, 0.1),
    Row("unattributed", UNATTRIBUTED, 0.02, 0.05),
    Row("read", READ, 0.03, 0.04, names=True),
)

_MORE = "(more, left out for lack of room)"
_SPARSEST = 12  # characters in a token; a text that is too long by this measure is not even counted
_LEAST_BODY = 25  # tokens; less says nothing
_ITEM = r"(?m)^- (.*?)(?: ref:([0-9a-f]{10}))?$(?:\n<state_text>\n((?s:.*?))\n</state_text>)?|^(\S.*)"


class Tracked(Struct):
    """A fold's whole working state. It is never stored, since the transcript gives it again."""

    sections: Sections | None = None


def updated(sections: Sections, pieces: Iterable[Piece], given: Given) -> Sections:
    work = Work(given, {heading: dict(items) for heading, items in sections.items()})
    updates = [row.section.update for row in TABLE if row.section.update]
    for piece in pieces:
        if piece.voice not in ("model", "call", "reasoning"):  # a call counts once it is answered
            for update in updates:
                update(work, piece)
    return work.sections


def still_needed(sections: Sections, later: Sequence[Piece], given: Given) -> Sections:
    """The sections without what the active zone replaces."""
    headings = [
        row.section.heading for row in TABLE if row.section.replaceable and sections.get(row.section.heading)
    ]
    after = updated(sections, later, given) if headings else {}
    return {
        **sections,
        **{
            h: {key: item for key, item in sections[h].items() if after[h].get(key) is item} for h in headings
        },
    }


def places(sections: Sections) -> list[tuple[int, int]]:
    """The outputs that the working state is made from, the most needed first."""
    items = (item for row in TABLE for item in reversed(sections.get(row.section.heading, {}).values()))
    return list(dict.fromkeys(item.place for item in items if item.place))


def written(section: Section, items: Sequence[Item], tokens: int, count: Count) -> str:
    """The section within `tokens`."""
    for packed in chain([items], section.packings(items)):
        if sum(len(item.body) for item in packed) <= tokens * _SPARSEST:
            text = "\n".join([section.heading, *map(_lines, packed)])
            if count(text) < tokens:
                return text
    return _cut(section, packed, tokens, count)


def _cut(section: Section, items: Sequence[Item], tokens: int, count: Count) -> str:
    """Heads come first, and bodies share the rest."""
    more = any(item.head == _MORE for item in items)
    ranked = section.order([item for item in items if item.head != _MORE])
    room, shown = tokens - count(section.heading) - 1, dict[str, Item]()
    if more or sum(count(_lines(replace(item, body=""))) + 1 for item in ranked) > room:
        more, room = True, room - count(_MORE) - 2
    for item in ranked:
        if (needed := count(_lines(bare := replace(item, body=""))) + 1) <= room:
            shown[item.head], room = bare, room - needed
    bodies = _bodies(section, [item for item in ranked if item.body and item.head in shown], room, count)
    lines = [
        _lines(replace(shown[item.head], body=bodies.get(item.head, "")))
        for item in items
        if item.head in shown
    ]
    return "\n".join([section.heading, *lines, *[f"- {_MORE}"] * more]) if lines else ""


def _bodies(section: Section, items: Sequence[Item], room: int, count: Count) -> dict[str, str]:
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
    best = list(bodies)[: max(room, 0) // (frame + 2 * _LEAST_BODY) or int(room >= frame + _LEAST_BODY)]
    for done, head in enumerate(sorted(best, key=lambda head: len(bodies[head]))):
        kept[head] = _within(bodies[head], room // (len(best) - done) - frame, count)
        room -= count(kept[head]) + frame
    return kept


def _within(body: str, tokens: int, count: Count) -> str:
    """A body that has lost its end already keeps only its start."""
    if body.endswith("…"):
        return f"{start_of(body[:-1], tokens - 1, count)}…"
    return head_and_tail(body, tokens, count, lambda _: "[…]")


def _lines(item: Item) -> str:
    head = f"- {quote(item.head)}{f' ref:{item.ref}' if item.ref else ''}"
    return f"{head}\n<state_text>\n{quote(item.body)}\n</state_text>" if item.body else head


def read(text: str) -> Sections:
    """The inverse of `written`, for all sections."""
    sections: dict[str, Items] = {}
    items: Items = {}
    for head, ref, body, heading in re.findall(_ITEM, text):
        if heading:
            items = sections.setdefault(heading, {})
        else:
            items[head] = Item(head, body, ref)
    return sections


def by_section(text: str) -> list[tuple[str, str]]:
    """The name and the lines of each section of a written working state."""
    found = read(text)
    return [
        (row.name, "\n".join(map(_lines, found[row.section.heading].values())))
        for row in TABLE
        if row.section.heading in found
    ]
