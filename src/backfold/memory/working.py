"""The working state: the table of its sections, and `Gathered`, which builds them along with the record.

A new section is one `Section`, one row of `TABLE`, and its label for the live page in `phrases/`.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from backfold.memory import notices, record, steps, words
from backfold.memory.quoted import ENVIRONMENT, LOOKUPS, POINTERS, SKILLS, UNATTRIBUTED
from backfold.memory.section import Draft, Given, Items, Section, Sections, item_lines, read_sections
from backfold.memory.tasks import CHANGED, PLAN, READ, RUNNING, TASKS
from backfold.memory.text import Memory, Said
from backfold.memory.voices import Piece


class SectionRow(Struct, frozen=True):
    """A section, with its shares of the memory text."""

    name: str  # for the live page
    section: Section
    sure: float  # what it gets if it needs it
    most: float  # what it may grow to, from what others leave
    urgent: bool = False  # it grows before the user's words and the index do


# Earlier rows are written first, get their tokens first, and have the outputs behind them cleared last.
TABLE = (
    SectionRow("tasks", TASKS, 0.06, 0.3, urgent=True),
    SectionRow("running", RUNNING, 0.02, 0.06, urgent=True),
    SectionRow("notices", notices.NOTICES, 0.08, 0.3, urgent=True),
    SectionRow("environment", ENVIRONMENT, 0.03, 0.15, urgent=True),
    SectionRow("plan", PLAN, 0.06, 0.25, urgent=True),
    SectionRow("lookups", LOOKUPS, 0.3, 0.85, urgent=True),
    SectionRow("changed", CHANGED, 0.04, 0.1, urgent=True),
    SectionRow("skills", SKILLS, 0.03, 0.35),
    SectionRow("pointers", POINTERS, 0.01, 0.2),
    SectionRow("unattributed", UNATTRIBUTED, 0.04, 0.08),
    SectionRow("read", READ, 0.03, 0.04),
)


class Gathered(Struct, frozen=True):
    """All that code has read from the folded messages. A memory text shows as much of it as fits."""

    sections: Sections
    steps: Sequence[record.Step]
    words: Sequence[Said]
    left_out: int  # the user's messages that a stored view had already lost

    @classmethod
    def shown_in(cls, memory: Memory) -> Gathered:
        return cls(read_sections(memory.working), steps.shown_in(memory), memory.words, memory.left_out)

    def then(self, pieces: Sequence[Piece], given: Given) -> Gathered:
        draft = Draft(given, _copied(self.sections), list(self.steps))
        for piece in pieces:
            _update(draft, piece)
            steps.add(draft, piece)
        return Gathered(draft.sections, draft.steps, words.said_in(pieces, self.words), self.left_out)

    def before(self, later: Sequence[Piece], given: Given) -> Gathered:
        """What is needed of it while the `later` pieces are in view."""
        weighed = steps.weighed_for(self.steps, later)
        return replace(self, sections=_still_needed(self.sections, later, given), steps=weighed)

    def without_carried(self, carried: Sequence[int]) -> Gathered:
        return replace(self, sections=notices.without_carried(self.sections, carried))

    def without_refs(self) -> Gathered:
        sections = {
            heading: {head: replace(item, ref="") for head, item in items.items()}
            for heading, items in self.sections.items()
        }
        return replace(self, sections=sections, words=[replace(said, ref="") for said in self.words])


class Tracked(Struct):
    """What a fold has gathered. It is never stored, since the transcript gives it again."""

    gathered: Gathered | None = None


def updated(sections: Sections, pieces: Sequence[Piece], given: Given) -> Sections:
    draft = Draft(given, _copied(sections))
    for piece in pieces:
        _update(draft, piece)
    return draft.sections


def _copied(sections: Sections) -> dict[str, Items]:
    return {heading: dict(items) for heading, items in sections.items()}


def _update(draft: Draft, piece: Piece) -> None:
    for row in TABLE:
        if row.section.update and piece.voice in row.section.voices:
            row.section.update(draft, piece)


def _still_needed(sections: Sections, later: Sequence[Piece], given: Given) -> Sections:
    """The sections without what the active zone replaces."""
    replaceable = (row.section.heading for row in TABLE if row.section.replaceable)
    headings = [heading for heading in replaceable if sections.get(heading)]
    after = updated(sections, later, given) if headings else {}
    needed = dict(sections)
    for heading in headings:
        newest = after[heading]
        needed[heading] = {head: item for head, item in sections[heading].items() if newest.get(head) is item}
    return needed


def places(sections: Sections) -> list[tuple[int, int]]:
    """The outputs that the working state is made from, the most needed first."""
    items = (item for row in TABLE for item in reversed(sections.get(row.section.heading, {}).values()))
    return list(dict.fromkeys(item.place for item in items if item.place))


def by_section(text: str) -> list[tuple[str, str]]:
    """The name and the lines of each section of a written working state."""
    found = read_sections(text)
    return [
        (row.name, "\n".join(map(item_lines, found[row.section.heading].values())))
        for row in TABLE
        if row.section.heading in found
    ]
