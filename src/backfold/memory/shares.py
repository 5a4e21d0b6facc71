"""Dividing the memory text's room. Each part is sure of a share, and may grow into what the others leave."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial

from msgspec import Struct

from backfold.memory import words, working
from backfold.memory.text import Said, said_lines, working_lines
from backfold.memory.working import TABLE, Row, Sections
from backfold.text import Count

# Shares of the room that the frozen zone leaves.
_SUMMARY = 0.025
_SUMMARIES = 0.10
_WORDS = 0.09
_SYSTEM = 0.10
_PICTURES = 0.25
_NAMES = 0.09  # a share of the budget, since a large frozen zone does not reduce the need for names
_LEAN = 20_000  # the least room that economy divides
_SURE = 0.6  # of their own shares, what the user's words and the index keep whatever the others need


class Shares(Struct, frozen=True):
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
    def section(row: Row, tokens: int) -> str:
        return working.written(row.section, [*sections[row.section.heading].values()], tokens, count)

    def size(row: Row, tokens: int) -> int:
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
    for urgent in (True, False):
        for row, claim in claims.items():
            if row.urgent == urgent:
                serve(claim, shares.total * row.most)
        if urgent:
            serve(quotes, shares.words)
            serve(index, for_index(shares.names))
    left += shares.more_words
    serve(quotes, words.needed(said, shares.total, count))
    text = "\n".join(filter(None, (section(row, claim.given) for row, claim in claims.items())))
    tokens = frame + sum(claim.taken for claim in (quotes, index, *claims.values()))
    return Division(chosen(quotes.given), text, index.taken, tokens)
