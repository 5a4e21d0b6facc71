"""The working state: the table of its sections, and how they share the memory text's room with the rest.

A new section is one `Section`, one row of `TABLE`, and its label for the live page in `phrases/`. `updated`
builds the sections from a conversation's pieces. `divide` then fits them, the user's words and the index into
the `Shares`. Each part is sure of a share, and may grow into what the others leave.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

from msgspec import Struct

from backfold.memory import words
from backfold.memory.quoted import ENVIRONMENT, LOOKUPS, POINTERS, SKILLS, UNATTRIBUTED
from backfold.memory.section import Draft, Given, Section, Sections, item_lines, read_sections, written
from backfold.memory.tasks import CHANGED, PLAN, READ, REPORTS, RUNNING, TASKS
from backfold.memory.text import Said, said_lines, working_lines
from backfold.memory.voices import Piece
from backfold.text import Count


class SectionRow(Struct, frozen=True):
    """A section, with its shares of the memory text."""

    name: str  # for the live page
    section: Section
    sure: float  # what it gets if it needs it
    most: float  # what it may grow to, from what others leave
    urgent: bool = False  # it grows before the user's words and the index do
    names: bool = False  # it lists names, so the index gives up as much


# Earlier rows are written first, get their tokens first, and have the outputs behind them cleared last.
TABLE = (
    SectionRow("tasks", TASKS, 0.06, 0.3, urgent=True),
    SectionRow("running", RUNNING, 0.02, 0.06, urgent=True),
    SectionRow("environment", ENVIRONMENT, 0.03, 0.15, urgent=True),
    SectionRow("plan", PLAN, 0.06, 0.25, urgent=True),
    SectionRow("lookups", LOOKUPS, 0.3, 0.85, urgent=True, names=True),
    SectionRow("changed", CHANGED, 0.04, 0.1, urgent=True, names=True),
    SectionRow("skills", SKILLS, 0.03, 0.35),
    SectionRow("pointers", POINTERS, 0.01, 0.2),
    SectionRow("reports", REPORTS, 0.03, 0.1),
    SectionRow("unattributed", UNATTRIBUTED, 0.02, 0.05),
    SectionRow("read", READ, 0.03, 0.04, names=True),
)


# Shares of the room that the frozen zone leaves.
_SUMMARY = 0.025
_SUMMARIES = 0.10
_WORDS = 0.09
_SYSTEM = 0.10
_PICTURES = 0.25
_NAMES = 0.09  # a share of the budget, since a large frozen zone does not reduce the need for names
_LEAN = 20_000  # the least room that economy divides
_SURE = 0.6  # of their own shares, what the user's words and the index keep whatever the others need


class Tracked(Struct):
    """A fold's whole working state. It is never stored, since the transcript gives it again."""

    sections: Sections | None = None


def updated(sections: Sections, pieces: Iterable[Piece], given: Given) -> Sections:
    draft = Draft(given, {heading: dict(items) for heading, items in sections.items()})
    for piece in pieces:
        for row in TABLE:
            if row.section.update and piece.voice in row.section.voices:
                row.section.update(draft, piece)
    return draft.sections


def still_needed(sections: Sections, later: Sequence[Piece], given: Given) -> Sections:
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


class Shares(Struct, frozen=True):
    """The tokens that each part of a fold may take."""

    summary: int
    summaries: int
    words: int
    names: int
    system: int
    pictures: int
    more_words: int  # what economy takes from the user's words. They get it back if some would be lost

    @classmethod
    def of(cls, whole_room: int, budget: int, recent: int) -> Shares:
        """`recent` is what a fold in economy leaves of the newest rounds, and otherwise 0."""
        room = whole_room
        if recent:  # every turn pays for the memory text, so in economy it suits the rounds that stay
            room, budget = (min(size, max(_LEAN, 2 * recent)) for size in (room, budget))
        summary = max(min(round(room * _SUMMARY), 3000), min(256, room // 12), 20)
        return cls(
            summary,
            max(round(room * _SUMMARIES), 2 * summary),
            round(room * _WORDS),
            min(round(budget * _NAMES), room // 4, 12_000),
            round(whole_room * _SYSTEM),
            round(whole_room * _PICTURES),
            round((whole_room - room) * _WORDS),
        )

    @property
    def total(self) -> int:
        """The working state has no share of its own: it lives on what these three do not need."""
        return self.summaries + self.words + self.names

    def summary_of(self, zone: int) -> int:
        """The tokens for one zone's summary: fewer for a small zone, more for a huge one."""
        usual = min(self.summary, max(zone // 5, 40))
        return max(usual, min(zone // 24, self.summaries - self.summary, 3 * self.summary))


class Division(Struct, frozen=True):
    words: tuple[Said, ...]
    working: str
    names: int  # the tokens that the index may take
    tokens: int  # of all three


class _Claim(Struct):
    """One part's claim on the room."""

    fit: Callable[[int], int]  # fits the part into so many tokens, and returns how many it takes
    given: int = 0
    taken: int = 0


def divide(
    shares: Shares, summaries: int, said: Sequence[Said], sections: Sections, names: int, count: Count
) -> Division:
    """`summaries` is the tokens that they take, and `names` the tokens that the index could fill."""
    count = cache(count)
    frame = count(working_lines("-")) if any(sections.values()) else 0
    left = shares.total - min(summaries, shares.summaries + shares.summary) - frame

    @cache
    def chosen(tokens: int) -> tuple[Said, ...]:
        return words.choose(said, tokens, count)

    @cache
    def section(row: SectionRow, tokens: int) -> str:
        return written(row.section, [*sections[row.section.heading].values()], tokens, count)

    def size(row: SectionRow, tokens: int) -> int:
        return count(text) + 1 if (text := section(row, tokens)) else 0

    def serve(claim: _Claim, most: float) -> None:
        nonlocal left
        if (given := min(round(most), claim.taken + left)) > claim.given:
            before, claim.given, claim.taken = claim.taken, given, claim.fit(given)
            left -= claim.taken - before

    quotes = _Claim(lambda tokens: sum(count(said_lines(one)) + 1 for one in chosen(tokens)))
    index = _Claim(lambda tokens: tokens)
    claims = {row: _Claim(partial(size, row)) for row in TABLE if sections.get(row.section.heading)}

    def for_index(share: float) -> float:
        return min(names, share - sum(claim.taken for row, claim in claims.items() if row.names))

    serve(quotes, shares.words * _SURE)
    for row, claim in claims.items():
        serve(claim, shares.total * row.sure)
    serve(index, for_index(shares.names * _SURE))
    for row, claim in claims.items():
        if row.urgent:
            serve(claim, shares.total * row.most)
    serve(quotes, shares.words)
    serve(index, for_index(shares.names))
    for row, claim in claims.items():
        if not row.urgent:
            serve(claim, shares.total * row.most)
    left += shares.more_words
    serve(quotes, words.needed(said, shares.total, count))
    text = "\n".join(filter(None, (section(row, claim.given) for row, claim in claims.items())))
    tokens = frame + sum(claim.taken for claim in (quotes, index, *claims.values()))
    return Division(chosen(quotes.given), text, index.taken, tokens)
