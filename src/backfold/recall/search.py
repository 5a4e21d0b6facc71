"""Ranks texts for a query: those with the exact string first, then by BM25.

`terms_of` splits a query into terms, and each `Term` finds its places in a text. `Search` cuts the texts
into passages, and scores each passage by the terms in it and in its neighbours. A text ranks by its best
passage. Every query scans the texts anew, because a scan is quick and an index would be larger than they are.
"""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate

from msgspec import Struct

from backfold.recall.archive import Original, lowered
from backfold.text import regex

_PASSAGE = 600  # characters

# A query's terms

_MOST_TERMS = 32
_MOST_TRIES = 8  # A term is checked this often in one passage, so that a repetitive text is not slow.
_PARTIAL_WORTH = 0.3  # the worth of a term inside a longer word, as "limit" is in "ratelimit"
_SHORTEST_PARTIAL = 4  # characters
_CJK = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_TOKEN = regex(rf"[{_CJK}]+|[^\W_{_CJK}]+")
_WORD = regex(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")  # a word, or one hump of a name in camel case
_QUOTED = regex(r'"([^"\n]+)"|`([^`\n]+)`|“([^”\n]+)”')
_NAME = regex(r"\w+(?:(?:[./\\-]|::)\w+)*", re.ASCII)
# fmt: off
_STOP_WORDS = frozenset({
    "a", "about", "after", "again", "all", "also", "am", "an", "and", "any", "are", "as", "at", "be",
    "because", "been", "before", "being", "both", "but", "by", "can", "could", "did", "didn", "do", "does",
    "doesn", "doing", "don", "during", "each", "for", "from", "had", "hadn", "has", "hasn", "have", "having",
    "he", "her", "here", "hers", "herself", "him", "himself", "his", "how", "i", "if", "in", "into", "is",
    "isn", "it", "its", "itself", "just", "ll", "many", "me", "might", "more", "most", "much", "must", "my",
    "no", "nor", "not", "of", "off", "on", "only", "or", "other", "our", "ours", "out", "over", "own", "re",
    "same", "shall", "she", "should", "so", "some", "such", "than", "that", "the", "their", "theirs", "them",
    "then", "there", "these", "they", "this", "those", "through", "to", "too", "under", "until", "up", "us",
    "ve", "very", "was", "wasn", "we", "were", "what", "when", "where", "which", "while", "who", "whom",
    "whose", "why", "will", "with", "would", "you", "your", "yours",
})
# fmt: on


class Term(Struct, frozen=True):
    """A literal string or, if it has `stem_of`, an English word in any of its forms."""

    text: str  # the string or the word's stem, in lower case
    stem_of: Callable[[str], str] | None = None

    @property
    def root(self) -> str:
        """What is looked for. A stem's last "i" is not, because the stem "happi" also stands for "happy"."""
        return self.text[:-1] if self.stem_of and self.text[2:].endswith("i") else self.text

    def places(self, text: str, lower: str, start: int = 0) -> Iterator[tuple[int, float]]:
        """Yields each place where the text has this term, with its worth. `lower` is the lowered text."""
        root = self.root
        at, passage, tries = lower.find(root, start), 0, 0
        while at >= 0:
            tries = tries + 1 if at // _PASSAGE == passage else 1
            passage = at // _PASSAGE
            if self._is_whole(text, at):
                yield at, 1.0
            elif len(self.text) >= _SHORTEST_PARTIAL and lower.startswith(self.text, at):
                yield at, _PARTIAL_WORTH
            resume = at + len(root) if tries < _MOST_TRIES else (passage + 1) * _PASSAGE
            at = lower.find(root, resume)

    def _is_whole(self, text: str, at: int) -> bool:
        if not _is_edge(text, at):
            return False
        if not self.stem_of:
            return _is_edge(text, at + len(self.text))
        word = _WORD.match(text, at, at + 40)
        return bool(word and self.stem_of(word[0].lower()) == self.text)


def terms_of(query: str) -> list[Term]:
    """Returns the quoted phrases and the names as literal terms, and then the words."""
    import Stemmer

    # Each query makes its own stemmer, because a stemmer is not thread-safe.
    stem_of = cache(Stemmer.Stemmer("english", 0).stemWord)
    phrases = ["".join(groups) for groups in _QUOTED.findall(query)]
    names = [name for name in _NAME.findall(query) if len(_words(name)) > 1]
    words = [word for word in map(lowered, _words(query)) if len(word) > 1 or not word.isascii()]
    telling = [word for word in words if word not in _STOP_WORDS] or words
    terms = [Term(lowered(literal)) for literal in (*phrases, *names)]
    terms += [Term(stem_of(word), stem_of) if _is_english(word) else Term(word) for word in telling]
    return list(dict.fromkeys(terms))[:_MOST_TERMS]


def _is_edge(text: str, at: int) -> bool:
    """Whether a word can start or end here."""
    if not 0 < at < len(text):
        return True
    before, after = text[at - 1], text[at]
    if not (before.isalnum() and after.isalnum()):
        return True
    if max(before, after) >= "\u0e00":  # Scripts such as Thai and Chinese put no spaces between words.
        return True
    hump = after.isupper() and (before.islower() or text[at + 1 : at + 2].islower())
    return hump or text[max(at - 2, 0) : at] in ("\\n", "\\t")  # a line break, as JSON spells it


def _words(text: str) -> list[str]:
    """Splits a text into words. In a script with no spaces, each pair of characters counts as a word."""
    words: list[str] = []
    for token in _TOKEN.findall(text):
        if len(token) > 2 and re.match(f"[{_CJK}]", token):
            words += [token[at : at + 2] for at in range(len(token) - 1)]
        elif _is_english(token):
            words += _WORD.findall(token)
        else:
            words.append(token)
    return words


def _is_english(word: str) -> bool:
    return word.isascii() and word.isalpha()


# Ranking

_SATURATION, _LENGTH = 0.6, 0.3  # BM25's k1 and b
# Passages at these distances from a term get these shares of its score. Later ones get more than earlier
# ones, because an answer seldom repeats the words of its question, or an output those of its call.
_NEIGHBOURS = ((-2, 0.3), (-1, 0.4), (0, 1.0), (1, 0.6), (2, 0.4))
# A term in a question says more about the passage that answers it than about its own.
_NEIGHBOURS_OF_QUESTION = ((-2, 0.3), (-1, 0.4), (0, 0.7), (1, 1.0), (2, 0.4))
_QUESTION = regex(r"[^.!?\n。！？]{0,200}+(?:(?<!\s)\?(?!\S)|？)")
_NAMED_SPEAKER = 1.5  # A text's score is multiplied by this if the query names its speaker.
_MOST_EXACT_PLACES = 50  # in one text
_MOST_SPOTS = 4
_CLOSE = 60  # characters; a term at this distance adds half its worth to a spot

Span = tuple[int, int]


class Hit(Struct, frozen=True, order=True):
    # This is 0 if the text lacks the query as a string, and otherwise 1. A match of whole words adds one, and
    # so does a match in the same case.
    exactness: int
    score: float
    index: int  # of its text


class Search:
    """One query over the texts of a conversation, in order. Passage numbers run on from text to text."""

    def __init__(self, originals: Sequence[Original], query: str) -> None:
        self._texts = texts = [one.text for one in originals]
        self._lowered = [one.lower for one in originals]
        self._speakers = speakers = [one.author for one in originals]
        self._terms = terms_of(query)
        passages = [len(text) // _PASSAGE + 1 for text in texts]
        self._first_passages = [0, *accumulate(passages)]
        self._text_of = [index for index, many in enumerate(passages) for _ in range(many)]  # by passage
        self._rarities: list[float] = []  # by term
        self._scores: defaultdict[int, float] = defaultdict(float)  # by passage
        self._naming = {  # the terms that name each speaker
            name: {term for term in self._terms if _is_named_by(name, term)} for name in set(speakers)
        }
        self._scanned: dict[str, dict[int, int]] = {}  # the answers of `_having`
        for root in sorted((term.root for term in self._terms), key=len):
            self._having(root)
        self._exact = self._exact_matches(query)
        for term in self._terms:
            self._score(*self._occurrences(term))

    def hits(self) -> list[Hit]:
        """Returns the best hit first, and the newest in a tie. A text that occurs twice counts once."""
        best = dict.fromkeys(self._exact, 0.0)
        for passage, score in self._scores.items():
            if score > best.get(index := self._text_of[passage], 0.0):
                best[index] = score
        hits = []
        for index, score in best.items():
            exactness = self._exact[index][0][0] if index in self._exact else 0
            if self._naming[self._speakers[index]]:
                score *= _NAMED_SPEAKER
            hits.append(Hit(exactness, score, index))
        distinct: dict[tuple[str, str], Hit] = {}
        for hit in sorted(hits, reverse=True):
            distinct.setdefault((self._speakers[hit.index], self._texts[hit.index]), hit)
        return list(distinct.values())

    def spots(self, index: int) -> list[Span]:
        """Returns the few places in a text that answer the query best, the best first."""
        if index in self._exact:
            spans = [span for _, span in self._exact[index]]
        else:
            first, end = self._first_passages[index : index + 2]
            scores = [self._scores.get(passage, 0.0) for passage in range(first, end)]
            ranked = sorted(range(len(scores)), key=lambda number: -scores[number])[: 2 * _MOST_SPOTS]
            good = (number for number in ranked if scores[number] >= 0.7 * scores[ranked[0]])
            spans = [span for number in good for span in self._densest(self._texts[index], number)]
        apart: list[Span] = []
        for span in spans:
            if all(abs(span[0] - other[0]) > _PASSAGE // 2 for other in apart):
                apart.append(span)
        return apart[:_MOST_SPOTS] or [(0, 0)]

    def _having(self, wanted: str) -> dict[int, int]:
        """Returns the texts that have a string in lower case, each with its first place.

        Only those are scanned that are known to have a piece of it, as a name's texts have each of its words.
        """
        if wanted not in self._scanned:
            pieces = (having for piece, having in self._scanned.items() if piece in wanted)
            texts, among = self._lowered, min([range(len(self._texts)), *pieces], key=len)
            self._scanned[wanted] = {index: at for index in among if (at := texts[index].find(wanted)) >= 0}
        return self._scanned[wanted]

    def _exact_matches(self, query: str) -> dict[int, list[tuple[int, Span]]]:
        """Returns the places of the whole query by text, the most exact one first."""
        found = defaultdict[int, list[tuple[int, Span]]](list)
        # The query is also looked for as JSON spells it, which is how a call's arguments hold it.
        for needle in dict.fromkeys((query, json.dumps(query, ensure_ascii=False)[1:-1])):
            for index in self._having(lowered(needle)):
                found[index] += _exact_places(needle, self._texts[index], self._lowered[index])
        return {index: sorted(places, key=lambda place: -place[0]) for index, places in found.items()}

    def _occurrences(self, term: Term) -> tuple[dict[int, float], set[int]]:
        """Returns how often the term is in each passage, and the passages that have it outside a question."""
        counts, stated = defaultdict[int, float](float), set[int]()
        named = {name for name, terms in self._naming.items() if term in terms}
        spoken = {index for index, name in enumerate(self._speakers) if name in named} if named else set()
        having = self._having(term.root)
        for index in sorted(spoken.union(having)):
            text, first = self._texts[index], self._first_passages[index]
            for at, worth in term.places(text, self._lowered[index], having.get(index, len(text))):
                passage = first + at // _PASSAGE
                counts[passage] += worth
                if passage not in stated and not (len(text) - at < _PASSAGE and _QUESTION.match(text, at)):
                    stated.add(passage)
            if index in spoken:  # The speaker's name counts as if the text began with it.
                counts[first] += 1
                stated.add(first)
        return counts, stated

    def _score(self, counts: dict[int, float], stated: set[int]) -> None:
        total = self._first_passages[-1]
        having = sum([count if count < 1 else 1 for count in counts.values()])
        rarity = math.log(1 + (total - having + 0.5) / (having + 0.5))
        self._rarities.append(rarity)
        # A passage keeps only its best score for a term, so neighbours mostly supply terms that it lacks.
        best: dict[int, float] = {}
        for passage, count in counts.items():
            length = min(len(self._texts[self._text_of[passage]]) / _PASSAGE, 1)
            own = rarity * count / (count + _SATURATION * (1 - _LENGTH + _LENGTH * length))
            for distance, share in _NEIGHBOURS if passage in stated else _NEIGHBOURS_OF_QUESTION:
                near = passage + distance
                if 0 <= near < total and own * share > best.get(near, 0):
                    best[near] = own * share
        for passage, score in best.items():
            self._scores[passage] += score

    def _densest(self, text: str, passage: int) -> list[Span]:
        """Returns the one place in a passage with the rarest terms around it, or none if it has no term."""
        start = max(passage * _PASSAGE - _CLOSE, 0)
        piece = text[start : (passage + 1) * _PASSAGE + _CLOSE]
        lower = lowered(piece)
        places = {term: list(term.places(piece, lower)) for term in self._terms}

        def around(middle: int) -> float:
            return sum(
                rarity * max((worth / (1 + abs(at - middle) / _CLOSE) for at, worth in found), default=0)
                for rarity, found in zip(self._rarities, places.values(), strict=True)
            )

        spans = [(at, at + len(term.text)) for term, found in places.items() for at, _ in found]
        best = max(spans, key=lambda span: around(span[0]), default=None)
        return [(start + best[0], start + best[1])] if best else []


def _is_named_by(speaker: str, term: Term) -> bool:
    return any(worth == 1 for _, worth in term.places(speaker, lowered(speaker)))


def _exact_places(needle: str, text: str, lower: str) -> Iterator[tuple[int, Span]]:
    """Yields the places of the needle, each with its `Hit.exactness`."""
    # The same case gets a pass of its own, because matches in another case could use up all the places.
    for wanted, within in ((needle, text), (lowered(needle), lower)):
        end = 0
        for _ in range(_MOST_EXACT_PLACES):
            if (at := within.find(wanted, end)) < 0:
                break
            end = at + len(wanted)
            exactness = 2 if text.startswith(needle, at) else 1
            if _is_edge(text, at) and _is_edge(text, end):
                exactness += 1
            yield exactness, (at, end)
