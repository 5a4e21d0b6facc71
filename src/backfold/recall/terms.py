"""A query's terms, and where a text has them.

Texts are scanned for each query and never indexed: a scan is quick, and an index would outweigh them.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import cache

from msgspec import Struct

PASSAGE = 600  # characters

_MOST_TERMS = 32
_TRIES = 8  # places looked at in one passage, so that a repetitive text costs no more than any other
_PART = 0.3  # the worth of a term inside a longer word, as "limit" is in "ratelimit"
_LEAST_PART = 4  # characters
_CJK = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_TOKEN = rf"[{_CJK}]+|[^\W_{_CJK}]+"  # slow to compile, so not at import
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")  # also one hump of a name in camel case
_QUOTED = re.compile(r'"([^"\n]+)"|`([^`\n]+)`|“([^”\n]+)”')
_NAME = re.compile(r"\w+(?:(?:[./\\-]|::)\w+)*", re.ASCII)
_STOP_WORDS = (
    " a about after again all also am an and any are as at be because been before being both but by can could"
    " did didn do does doesn doing don during each for from had hadn has hasn have having he her here hers"
    " herself him himself his how i if in into is isn it its itself just ll many me might more most much must"
    " my no nor not of off on only or other our ours out over own re same shall she should so some such than"
    " that the their theirs them then there these they this those through to too under until up us ve very"
    " was wasn we were what when where which while who whom whose why will with would you your yours "
)


class Term(Struct, frozen=True):
    """A word in any of its English forms if it has `stem_of`, and otherwise a literal string."""

    text: str  # in lower case; a word's stem
    stem_of: Callable[[str], str] | None = None

    def places(self, text: str, lower: str) -> Iterator[tuple[int, float]]:
        """Where the text has it, each with its worth."""
        # Forms differ in a stem's last letter: "happi" stands for "happy" too.
        root = self.text[:-1] if self.stem_of and self.text[2:].endswith("i") else self.text
        at, passage, tries = lower.find(root), 0, 0
        while at >= 0:
            tries = tries + 1 if at // PASSAGE == passage else 1
            passage = at // PASSAGE
            if self._is_whole(text, at):
                yield at, 1.0
            elif len(self.text) >= _LEAST_PART and lower.startswith(self.text, at):
                yield at, _PART
            at = lower.find(root, at + len(root) if tries < _TRIES else (passage + 1) * PASSAGE)

    def _is_whole(self, text: str, at: int) -> bool:
        if not is_edge(text, at):
            return False
        if not self.stem_of:
            return is_edge(text, at + len(self.text))
        word = _WORD.match(text, at, at + 40)
        return bool(word and self.stem_of(word[0].lower()) == self.text)


def terms_of(query: str) -> list[Term]:
    """Quoted phrases and names as they stand, then words. Scripts with no spaces give pairs of characters."""
    import Stemmer

    stem_of = cache(Stemmer.Stemmer("english", 0).stemWord)  # one for each query, as it is not thread-safe
    phrases = ["".join(groups) for groups in _QUOTED.findall(query)]
    names = [name for name in _NAME.findall(query) if len(_words(name)) > 1]
    words = [word for word in map(lowered, _words(query)) if len(word) > 1 or not word.isascii()]
    telling = [word for word in words if f" {word} " not in _STOP_WORDS] or words
    terms = [Term(lowered(literal)) for literal in (*phrases, *names)]
    terms += [Term(stem_of(word), stem_of) if _is_english(word) else Term(word) for word in telling]
    return list(dict.fromkeys(terms))[:_MOST_TERMS]


def lowered(text: str) -> str:
    """Each character keeps its place. Only the dotted capital I would grow."""
    return text.replace("\u0130", "i").lower()


def is_edge(text: str, at: int) -> bool:
    """Whether a word can start or end here."""
    if not 0 < at < len(text):
        return True
    before, after = text[at - 1], text[at]
    if not (before.isalnum() and after.isalnum()) or max(before, after) >= "\u0e00":  # Thai, CJK: no spaces
        return True
    hump = after.isupper() and (before.islower() or text[at + 1 : at + 2].islower())
    return hump or text[max(at - 2, 0) : at] in ("\\n", "\\t")  # a line break, as JSON spells it


def _words(text: str) -> list[str]:
    words: list[str] = []
    for token in re.findall(_TOKEN, text):
        if len(token) > 2 and re.match(f"[{_CJK}]", token):
            words += [token[at : at + 2] for at in range(len(token) - 1)]
        else:
            words += _WORD.findall(token) if _is_english(token) else [token]
    return words


def _is_english(word: str) -> bool:
    return word.isascii() and word.isalpha()
