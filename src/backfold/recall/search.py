"""Ranking texts for a query: exact strings first, then BM25 over passages and their neighbours."""

from __future__ import annotations

import json
import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from msgspec import Struct

from backfold.recall.terms import PASSAGE, Term, is_edge, lowered, terms_of

_SATURATION, _LENGTH = 0.6, 0.3  # BM25's k1 and b
# The share of a term's score that passages at these distances get. An answer seldom repeats the words of
# its question, or an output those of its call, so more passes forward than back.
_NEIGHBOURS = ((-2, 0.3), (-1, 0.4), (0, 1.0), (1, 0.6), (2, 0.4))
# A question's words say more about the message that answers it than about its own.
_ASKED = ((-2, 0.3), (-1, 0.4), (0, 0.7), (1, 1.0), (2, 0.4))
_QUESTION = re.compile(r"[^.!?\n。！？]{0,200}(?:(?<!\s)\?(?!\S)|？)")
_SPEAKER = 1.5  # the factor for what was said by someone whom the query names
_PLACES = 50  # of an exact string in one text
_SPOTS = 4
_CLOSE = 60  # characters

Span = tuple[int, int]


class Hit(Struct, frozen=True):
    index: int  # of its text
    exact: int  # 0 if the text lacks the query as a string; a whole word and the same case each add one
    score: float


class _Tally(Struct):
    """One term's occurrences."""

    counts: dict[int, float] = {}  # by passage
    stated: set[int] = set()  # the passages that have it outside a question

    def add(self, passage: int, worth: float, *, asked: bool) -> None:
        self.counts[passage] = self.counts.get(passage, 0) + worth
        if not asked:
            self.stated.add(passage)


class Search:
    """One query over texts in the order of their conversation. Passages are numbered through all of them."""

    def __init__(self, texts: Sequence[str], speakers: Sequence[str], query: str) -> None:
        self._texts, self._speakers = texts, speakers
        self._needles = tuple(dict.fromkeys((query, json.dumps(query, ensure_ascii=False)[1:-1])))
        self._terms = terms_of(query)
        self._firsts = [0, *accumulate(len(text) // PASSAGE + 1 for text in texts)]
        self._exact: dict[int, list[tuple[int, Span]]] = {}  # by text
        self._rarities: list[float] = []  # by term
        self._scores: defaultdict[int, float] = defaultdict(float)  # by passage
        self._named = {name for name in set(speakers) if any(_has(name, term) for term in self._terms)}
        for tally in self._scan():
            self._score(tally)

    def hits(self) -> list[Hit]:
        """The best first, and the newest in a tie. A text that occurs twice counts once."""
        best = dict.fromkeys(self._exact, 0.0)
        for passage, score in self._scores.items():
            index = self._text_of(passage)
            best[index] = max(best.get(index, 0.0), score)
        hits = [
            Hit(
                index,
                self._exact[index][0][0] if index in self._exact else 0,
                score * (_SPEAKER if self._speakers[index] in self._named else 1),
            )
            for index, score in best.items()
        ]
        distinct: dict[tuple[str, str], Hit] = {}
        for hit in sorted(hits, key=lambda hit: (hit.exact, hit.score, hit.index), reverse=True):
            distinct.setdefault((self._speakers[hit.index], self._texts[hit.index]), hit)
        return list(distinct.values())

    def spots(self, index: int) -> list[Span]:
        """The few places in a text that answer the query best, the best first."""
        if index in self._exact:
            spans = [span for _, span in self._exact[index]]
        else:
            first = self._firsts[index]
            scores = [self._scores.get(passage, 0.0) for passage in range(first, self._firsts[index + 1])]
            ranked = sorted(range(len(scores)), key=lambda number: -scores[number])[: 2 * _SPOTS]
            good = (number for number in ranked if scores[number] >= 0.7 * scores[ranked[0]])
            spans = [span for number in good for span in self._densest(self._texts[index], number)]
        apart: list[Span] = []
        for span in spans:
            apart += [span] if all(abs(span[0] - other[0]) > PASSAGE // 2 for other in apart) else []
        return apart[:_SPOTS] or [(0, 0)]

    def _scan(self) -> list[_Tally]:
        """Notes the exact matches, and returns how often each term is in each passage."""
        tallies = [_Tally() for _ in self._terms]
        naming = {name: [_has(name, term) for term in self._terms] for name in self._named}
        for index, text in enumerate(self._texts):
            lower, first = lowered(text), self._firsts[index]
            if exact := [found for needle in self._needles for found in _exactly(needle, text, lower)]:
                self._exact[index] = sorted(exact, key=lambda found: -found[0])
            for term, tally in zip(self._terms, tallies, strict=True):
                for at, worth in term.places(text, lower):
                    asked = len(text) - at < PASSAGE and bool(_QUESTION.match(text, at))
                    tally.add(first + at // PASSAGE, worth, asked=asked)
            for tally, named in zip(tallies, naming.get(self._speakers[index], ()), strict=False):
                if named:
                    tally.add(first, 1, asked=False)
        return tallies

    def _score(self, tally: _Tally) -> None:
        total, counts = self._firsts[-1], tally.counts
        having = sum(min(count, 1) for count in counts.values())
        rarity = math.log(1 + (total - having + 0.5) / (having + 0.5))
        self._rarities.append(rarity)
        # Each term counts once for a passage, so neighbours add only what it lacks.
        best: dict[int, float] = {}
        for passage, count in counts.items():
            length = min(len(self._texts[self._text_of(passage)]) / PASSAGE, 1)
            own = rarity * count / (count + _SATURATION * (1 - _LENGTH + _LENGTH * length))
            for distance, share in _NEIGHBOURS if passage in tally.stated else _ASKED:
                if 0 <= (near := passage + distance) < total and own * share > best.get(near, 0):
                    best[near] = own * share
        for passage, score in best.items():
            self._scores[passage] += score

    def _densest(self, text: str, passage: int) -> list[Span]:
        """The place in a passage that has the rarest terms around it, if it has any."""
        start = max(passage * PASSAGE - _CLOSE, 0)
        piece = text[start : (passage + 1) * PASSAGE + _CLOSE]
        lower = lowered(piece)
        places = [list(term.places(piece, lower)) for term in self._terms]

        def around(middle: int) -> float:
            return sum(
                rarity * max((worth / (1 + abs(at - middle) / _CLOSE) for at, worth in found), default=0)
                for rarity, found in zip(self._rarities, places, strict=True)
            )

        spans = [
            (at, at + len(term.text))
            for term, found in zip(self._terms, places, strict=True)
            for at, _ in found
        ]
        best = max(spans, key=lambda span: around(span[0]), default=None)
        return [(start + best[0], start + best[1])] if best else []

    def _text_of(self, passage: int) -> int:
        return bisect_right(self._firsts, passage) - 1


def _has(name: str, term: Term) -> bool:
    return any(worth == 1 for _, worth in term.places(name, lowered(name)))


def _exactly(needle: str, text: str, lower: str) -> Iterator[tuple[int, Span]]:
    """Places of the needle, each with its `Hit.exact`."""
    small = lowered(needle)
    if small not in lower:
        return
    # Each is looked for by itself, since many in another case could hide the one in the same case.
    for wanted, within in ((needle, text), (small, lower)):
        end = 0
        for _ in range(_PLACES):
            if (at := within.find(wanted, end)) < 0:
                break
            end = at + len(wanted)
            yield 1 + text.startswith(needle, at) + (is_edge(text, at) and is_edge(text, end)), (at, end)
