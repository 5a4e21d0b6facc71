"""Excerpts: the most telling lines and sentences of a text, word for word and in their order."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from math import fsum, log, sqrt
from typing import Literal

from backfold.clients.outputs import tells_of_trouble
from backfold.text import regex

Genre = Literal["prose", "output", "document", "diff"]

GAP = "…"
_READ = 40_000  # characters at each end of a text
_LONGEST = 260  # characters of a passage
_LEAST = 48  # characters; a passage is not cut to fewer
_SENTENCE_END = regex(r"(?<=[^\s][^\s][.!?] )(?<!\d\d\. )(?<!e\.g\. )(?<!i\.e\. )|(?<=[。！？；])|(?<=\}, )")
_WORD = regex(r"[^\W\d]\w{3,}|\d[\d.]*\d|[\u4e00-\u9fff]{2}")
_ITEM = r"\W{0,6}(?:\w+ )?(?:\d{1,3}|[A-Za-z])[.):]\W"  # the label of a list's item
_NOT_BLANK = regex(r"\w")
_DEFINES = regex(
    r"[\W\d]{0,16}(?:(?:export|pub|public|async|static|default) )*"
    r"(?:def|class|func|fn|function|interface|type|struct|enum|const [A-Z_]+)\b|[\s\d|→+-]{0,12}(?:#+|//) \w"
)
# A sentence like this only cheers, or says what the agent is about to do. One that gives a reason says more.
_ANNOUNCES = regex(
    r"(?i)\W*(?:(?:now|next|first|then|so|also|ok(?:ay)?|finally"
    r"|perfect|great|excellent|good|done|ah|i see)\b\W*)*"
    r"(?:$|let(?: me|[’']s| us)\b|i(?:[’']ll| will|[’']m \w+ing| am \w+ing| (?:also )?need to)\b"
    r"|(?:update|add|fix|run|check)\b|现在|让我|接下来|我将|我来|我需要)"
    r"(?!.*(?:\b(?:because|since|so|instead|rather)\b|因为))"
)


def claims_in(text: str) -> str:
    """The agent's words without the sentences that only announce."""
    return " ".join(one for _, one in _passages(text[:3000], 0) if not _ANNOUNCES.match(one))


def words_in(text: str) -> set[str]:
    return set(_WORD.findall(text.lower()))


class Excerpts:
    """A text's passages, ranked once, so that excerpts of many lengths are cheap."""

    def __init__(self, text: str, genre: Genre, topics: Collection[str] = ()) -> None:
        """`topics` are the words that the conversation has used, which mark the lines that mattered."""
        if len(text) > 2 * _READ:
            text = f"{text[:_READ]}\n{GAP}\n{text[-_READ:]}"
        self._passages = list(_passages(text, 0 if genre == "prose" else _LONGEST))
        scores = _prose_scores(self._passages) if genre == "prose" else _scores(self._passages, genre, topics)
        self._items = sum(bool(re.match(_ITEM, one)) for _, one in self._passages) if genre == "prose" else 0
        self._ranked = sorted((at for at, score in enumerate(scores) if score), key=lambda at: -scores[at])

    def within(self, characters: int) -> str:
        chosen, longest = {}, min(max(characters // max(self._items, 1) - 6, _LEAST), _LONGEST)
        for at in self._ranked:
            if characters < _LEAST // 3:
                break
            text = self._passages[at][1]
            if len(text) > (most := min(characters, longest)):
                if most < _LEAST:
                    continue
                text = (
                    text[:most].rpartition(" ")[0] if " " in text[most // 2 : most] else text[:most]
                ) + GAP
            chosen[at] = text
            characters -= len(text) + 4
        return self._joined(chosen)

    def _joined(self, chosen: dict[int, str]) -> str:
        text, last = "", -1
        for at in sorted(chosen):
            line = self._passages[at][0]
            if at > last + 1 and not text.endswith(GAP):
                text = f"{text.rstrip()} {GAP}".lstrip()
            if last >= 0 and line != self._passages[last][0]:
                text = text.rstrip() + "\n"
            elif text.endswith(GAP):
                text += " "
            text, last = text + chosen[at], at
        is_cut = text and last < len(self._passages) - 1 and not text.endswith(GAP)
        return f"{text.rstrip()} {GAP}" if is_cut else text.rstrip()


def _passages(text: str, whole: int) -> Iterator[tuple[int, str]]:
    """Each line with its number, and one that is longer than `whole` as its sentences."""
    for number, line in enumerate(text.splitlines()):
        if len(line) > whole:
            yield from ((number, one) for one in _SENTENCE_END.split(line) if re.search(r"\w|```", one))
        elif _NOT_BLANK.search(line):
            yield number, line


def _prose_scores(passages: Sequence[tuple[int, str]]) -> list[float]:
    """The start of every line comes first, so that a list loses its details before it loses an item."""
    scores, in_code, place = [], False, 0
    for at, (line, text) in enumerate(passages):
        place = place + 1 if at and passages[at - 1][0] == line else 0
        if not in_code and _ANNOUNCES.match(text):
            scores.append(0.1)
            place -= 1
            continue
        is_fence = text.lstrip().startswith("```")
        in_code ^= is_fence
        score = 0.2 if in_code or is_fence else 1 / (1 + max(place, 0) / 3)
        if not in_code and re.match(_ITEM, text):
            score += 1
        if re.search(r"[`\d/?？]", text):
            score += 0.3
        # A text opens with its answer, and ends with its conclusion or its question.
        scores.append(score + 0.6 / (1 + min(at, len(passages) - 1 - at)))
    return scores


def _scores(passages: Sequence[tuple[int, str]], genre: Genre, topics: Collection[str]) -> list[float]:
    """A line tells more if its words are rare in this text, and if the conversation has used them."""
    words = [words_in(text[:_LONGEST]) for _, text in passages]
    lines_with = Counter(chain.from_iterable(words))
    worth = {word: (2.5 if word in topics else 1) / (1 + log(lines)) for word, lines in lines_with.items()}
    scores, seen = list[float](), set[str]()
    for at, ((_, text), some) in enumerate(zip(passages, words, strict=True)):
        if text in seen:
            scores.append(0)
            continue
        seen.add(text)
        told = fsum(map(worth.__getitem__, some))  # A plain sum would vary with the order of the set.
        score = (0.1 + told) / sqrt(min(len(text), _LONGEST) + 30) * (1.6 if _DEFINES.match(text) else 1)
        if genre == "diff":
            score *= 0.6 if text.startswith("-") else 1
        elif genre == "document":
            score += 0.8 / (1 + at)
        else:
            score += 2 if tells_of_trouble(text) else 0
            # An output says at its start what it is, and at its end how it went.
            score += 0.5 / (1 + at) + 0.8 / (len(passages) - at)
        scores.append(score)
    return scores
