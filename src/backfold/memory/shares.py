"""How the parts of the memory text share its room.

The summaries come first. The user's words, the working state's sections, the index and the record are each
sure of a share, and may grow into what the others leave. The record takes all the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

from msgspec import Struct

from backfold.memory import record, words
from backfold.memory.section import written
from backfold.memory.text import Said, said_lines, working_lines
from backfold.memory.working import TABLE, Gathered, SectionRow
from backfold.text import Count

# Shares of the memory text:
_RECORD = 0.07
_SURE_WORDS, _WORDS = 0.25, 0.4
_NAMES, _SMALL_NAMES = 0.15, 0.4  # the second is for a small memory text, whose record shows few names
# Shares of what the index leaves of it:
_SUMMARIES = 0.45
_YIELDED = 0.2
_MERGED = 0.35  # of the summaries' share, the most for one of them
_SUMMARY = 0.06  # of what it stands for
# Shares of the room that the frozen zone leaves:
_SYSTEM = 0.10
_PICTURES = 0.25
_LEAN = 0.28  # in economy
_LEAN_ROOM = 20_000  # the least room that economy divides
_USEFUL_INDEX = 1150  # tokens
_ONE_ITEM = 40  # tokens, in which a section can at least name something
_LONGEST_SUMMARY = 3000  # tokens; a model would take too long over more
_LARGEST = 60_000  # tokens


class Shares(Struct, frozen=True):
    """The tokens that each part of a fold may take."""

    total: int  # of the memory text
    system: int
    pictures: int
    more_words: int  # what economy takes from the user's words. They get it back if some would be lost

    @classmethod
    def of(cls, room: int, landing: int, recent: int) -> Shares:
        """`landing` is what the target leaves of the `room`. `recent` is `Limits.recent`."""
        # A small window needs most of that for the memory text. A large one can afford more rounds.
        usual = total = round(max(min(0.78 * landing, 4300 + 0.4 * landing, _LARGEST), 0.15 * room))
        if recent:  # every turn pays for the memory text, so in economy it suits the rounds that stay
            total = min(usual, round(_LEAN * max(_LEAN_ROOM, 2 * recent)))
        return cls(total, round(room * _SYSTEM), round(room * _PICTURES), round((usual - total) * _WORDS))

    @property
    def summaries(self) -> int:
        return round((self.total - self.names) * _SUMMARIES)

    @property
    def names(self) -> int:
        return round(max(self.total * _NAMES, min(self.total * _SMALL_NAMES, _USEFUL_INDEX)))

    @property
    def yielded(self) -> int:
        """The tokens that the record gives up if the newest few rounds need them."""
        return round((self.total - self.names) * _YIELDED)

    @property
    def merged(self) -> int:
        """The tokens for the summary that old ones are merged into."""
        return max(min(round(self.summaries * _MERGED), _LONGEST_SUMMARY), 20)

    def summary_of(self, zone: int) -> int:
        """The tokens for the summary of a zone of this size."""
        least = min(256, zone // 5)
        return max(min(max(int(zone * _SUMMARY), least), self.merged), 20)


class Division(Struct, frozen=True):
    words: tuple[Said, ...]
    working: str
    names: int  # the tokens that the index may take
    record: int  # the tokens that the record may take
    tokens: int  # of all four


class Wants(Struct, frozen=True):
    """The tokens that the summaries take, and the most that the index and the record may."""

    summaries: int
    names: int
    record: int


class _Claim(Struct):
    """One part's claim on the room."""

    fit: Callable[[int], int]  # fits the part into so many tokens, and returns how many it takes
    given: int = 0
    taken: int = 0


def divide(shares: Shares, gathered: Gathered, wants: Wants, count: Count, spare: int = 0) -> Division:
    """`spare` is room beyond the shares that the newest rounds have left, or have taken from the record."""
    count, sections, total = cache(count), gathered.sections, shares.total
    frame = count(working_lines("-")) if any(sections.values()) else 0
    # A summary that runs long is kept, but not at the cost of what the others are sure of.
    left = total - min(wants.summaries, round(shares.summaries * 1.1)) - frame

    @cache
    def chosen(tokens: int) -> tuple[Said, ...]:
        return words.choose(gathered.words, tokens, count)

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
    index, steps = _Claim(lambda tokens: tokens), _Claim(lambda tokens: tokens)
    claims = {row: _Claim(partial(size, row)) for row in TABLE if sections.get(row.section.heading)}
    for_steps = min(wants.record, record.wanted(gathered.steps))
    for_index = min(wants.names, shares.names)

    serve(quotes, total * _SURE_WORDS)
    for row, claim in claims.items():
        serve(claim, max(total * row.sure, _ONE_ITEM))
    serve(steps, min(for_steps, total * _RECORD))
    left += max(spare, 0)
    for row, claim in claims.items():
        if row.urgent:
            serve(claim, total * row.most)
    left += shares.more_words
    serve(quotes, words.needed(gathered.words, total, count))
    left -= shares.more_words
    serve(quotes, total * _WORDS)
    for row, claim in claims.items():
        if not row.urgent:
            serve(claim, total * row.most)
    serve(index, for_index)
    left += min(spare, 0)
    serve(steps, for_steps)
    text = "\n".join(filter(None, (section(row, claim.given) for row, claim in claims.items())))
    tokens = frame + sum(claim.taken for claim in (quotes, index, steps, *claims.values()))
    return Division(chosen(quotes.given), text, index.taken, steps.taken, tokens)
