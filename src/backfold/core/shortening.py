"""Shortening one text. It keeps its two ends and its errors, and is cut between lines or between records."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise

from backfold.clients.outputs import tells_of_trouble
from backfold.text import Count, fitting
from backfold.transcript.notes import LEFT_OUT

_SEARCHED = 4_000_000  # characters at each end. The middle of a longer text would take too long.
_LINE = 300  # characters that are always worth keeping in one piece
_BEFORE, _AFTER = 2, 3  # lines of context for an error
_RANKED = 2_000  # errors that are tried, which is more than fit
# A string's closing quote is optional, or each quote in an unclosed string would start a new scan.
_TOKEN = r'"(?:[^"\\\n]++|\\.)*+"?|[\[\]{}]|\n+|, ?'

Span = tuple[int, int]


def cut_down(text: str, tokens: int, count: Count, note: Callable[[int], str] = LEFT_OUT.format) -> str:
    """The text in about `tokens`. Each gap gets a note on its length, and `note` writes the first."""
    if len(text) <= tokens * 8 and count(text) <= tokens:
        return text
    longest = max(tokens, _LINE)  # in characters, so it is about a quarter of the room
    edges = _edges(text, longest)
    errors = _errors(text, edges, longest, (tokens - count(note(len(text)))) // 2, count)

    def shown(length: int) -> str:
        head, tail = length * 3 // 5, len(text) - length * 2 // 5
        before, after = edges[bisect_right(edges, head) - 1], edges[bisect_left(edges, tail)]
        head = before if before and head - before <= longest else head
        tail = after if after < len(text) and after - tail <= longest else tail
        return _joined(text, [(0, head), *errors, (tail, len(text))], note)

    return shown(fitting(shown, len(text), tokens, count))


def _edges(text: str, longest: int) -> list[int]:
    """Where the text may be cut, in order, with its start and its end."""
    is_huge = len(text) > 2 * _SEARCHED
    spans = [(0, _SEARCHED), (len(text) - _SEARCHED, len(text))] if is_huge else [(0, len(text))]
    inner = (edge for span in spans for edge in _edges_in(text, span, longest) if edge < len(text))
    return [0, *inner, len(text)]


def _edges_in(text: str, span: Span, longest: int) -> list[int]:
    """The starts of lines, and of the items of an overlong line.

    Brackets that hold little enough to be kept whole have no edge inside, so a record stays in one piece.
    """

    def is_overlong(line: int) -> bool:
        return len(text) - line > longest and text.find("\n", line, line + longest + 1) < 0

    edges, opened, overlong = list[int](), list[tuple[int, int]](), is_overlong(span[0])
    for token in re.compile(_TOKEN).finditer(text, *span):
        start, end = token.span()
        if (mark := text[start]) == "\n":
            edges.append(end)
            overlong = is_overlong(end)
        elif mark in "[{":
            opened.append((start, len(edges)))
        elif mark in "]}" and opened:
            since, known = opened.pop()
            if end - since <= longest:
                del edges[known:]
        elif mark == "," and overlong:
            edges.append(end)
        elif end - start > longest:  # a string that holds a whole log, or more JSON
            inner = re.compile(r"\\.|\}, ?").finditer(text, start, end)
            edges += [one.end() for one in inner if one[0] == "\\n" or one[0][0] == "}"]
    return edges


def _errors(text: str, edges: list[int], longest: int, tokens: int, count: Count) -> list[Span]:
    """The lines or records that tell of trouble, and then those around them, as far as they fit."""
    kept: dict[int, Span] = {}
    gap, used = count(f"\n{LEFT_OUT.format(len(text))}\n"), 0

    def keep(at: int, most: int) -> bool:
        nonlocal used
        if at not in kept and 0 <= at < len(edges) - 1 and used < most:
            start, end = edges[at : at + 2]
            end = end if end - start <= longest else start + _LINE
            size = count(text[start:end]) + (0 if at - 1 in kept or at + 1 in kept else gap)
            if used + size <= most:
                kept[at], used = (start, end), used + size
        return at in kept

    ranked = [at for *_, at in sorted(_troubles(text, edges, longest))[:_RANKED]]
    for share in (tokens * 2 // 3, tokens):  # so a third is left for context, however many errors there are
        for at in [at for at in ranked if keep(at, share)]:
            for side in (range(at + 1, at + _AFTER + 1), range(at - 1, at - _BEFORE - 1, -1)):
                all(keep(near, tokens) for near in side)
    return list(kept.values())


def _troubles(text: str, edges: list[int], longest: int) -> Iterator[tuple[int, int, int]]:
    """For each error: how many before it differ only in numbers, how many start alike, and its index.

    In that order, one error of another kind comes before a thousand repeats.
    """
    wordings, kinds = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    for at, (start, end) in enumerate(pairwise(edges)):
        lines = text[start : min(end, start + longest)].replace("\\n", "\n").splitlines()
        if line := next(filter(tells_of_trouble, lines), ""):
            words = tuple(re.findall(r"\b[^\W\d]+\b", line[:_LINE]))
            yield wordings[words], kinds[words[:2]], at
            wordings[words] += 1
            kinds[words[:2]] += 1


def _joined(text: str, spans: list[Span], note: Callable[[int], str]) -> str:
    """The spans in order, with a note on a line of its own for each gap."""
    pieces, first, done = list[str](), 0, 0
    for start, end in sorted(spans):
        if start > done:
            done -= text.endswith("\n", first, done)
            pieces += [text[first:done], (LEFT_OUT.format if pieces else note)(start - done)]
            first = start
        done = max(done, end)
    return "\n".join([*pieces, text[first:done]])
