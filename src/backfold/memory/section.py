"""What every section of the working state is made of."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import Struct

from backfold.memory.voices import Piece
from backfold.transcript.transcript import Entry

_MOST_ITEMS = 400  # in a section; the oldest go first


class Item(Struct, frozen=True):
    """All that is known of an item is in its text, so that it can be read back from a stored view."""

    head: str  # one line
    body: str = ""
    ref: str = ""  # of the original
    place: tuple[int, int] | None = None  # of the output that it comes from, which clearing spares

    @classmethod
    def of(cls, head: str, body: str, source: Piece) -> Item:
        return cls(line(head), body.strip(), source.ref, source.place)


Items = dict[str, Item]  # by head, the newest last


class Given(Struct, frozen=True):
    """What sections may know besides the pieces that they read."""

    entries: Sequence[Entry]
    carries: Callable[[str], bool]  # whether a tool's results are carried
    frozen: Mapping[str, str]  # the injected blocks in the frozen zone, by what they are about


class Work(Struct, frozen=True):
    """The working state while it is being built."""

    given: Given
    sections: dict[str, Items]  # by heading

    def of(self, section: Section) -> Items:
        return self.sections.setdefault(section.heading, {})

    def put(self, section: Section, item: Item) -> None:
        items = self.of(section)
        items.pop(item.head, None)
        items[item.head] = item
        if len(items) > _MOST_ITEMS:
            del items[next(iter(items))]


class Section(Struct, frozen=True):
    heading: str  # stored views are read back by it, so it never changes
    update: Callable[[Work, Piece], None] | None  # None if another section's `update` fills it
    whole: bool = False  # a body is shown whole or not at all
    # The same items in ever fewer tokens.
    packings: Callable[[Sequence[Item]], Iterable[Sequence[Item]]] = lambda items: ()
    order: Callable[[Sequence[Item]], Sequence[Item]] = lambda items: items[::-1]  # of keeping, best first
    replaceable: bool = False  # an item is left out if the active zone has a newer one


def line(text: str, length: int = 600) -> str:
    """The text on one line, cut between words if it is too long."""
    cut, text = len(text) > length * 4, " ".join(text[: length * 4].split())
    if len(text) <= length and not cut:
        return text
    return f"{text[:length].rpartition(' ')[0] if ' ' in text[length // 2 : length] else text[:length]}…"
