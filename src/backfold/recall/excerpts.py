"""Showing the best hits of a search within an allowance: whole where they fit, or else their best lines."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from backfold.recall.search import Hit, Search, Span
from backfold.text import Count, head, quote

_RIVALS = 6  # a hit shares what is left with this many, itself included
_LEAST = 40  # tokens; a shorter excerpt tells nothing
_PER_SPOT = 100  # tokens
_WEAK = 0.02  # of the best hit's weight; weaker hits get only what the others cannot use
_MISFITS = 8  # hits that may be passed over for a shorter one, when little is left
_SPARSEST = 12  # characters in a token; a text that is longer by this measure is not even counted
_BREAKS = ("\n", "\\n")  # the second is how a call's arguments spell the first


def shown(
    search: Search, hits: Sequence[Hit], entry: Callable[[int], tuple[str, str]], tokens: int, count: Count
) -> list[str]:
    """One block for each hit that is shown. `entry` gives the label and the text that have an index."""

    def block(hit: Hit, room: int, most: int) -> tuple[str, int, bool]:
        """It takes `room`, or up to `most` if it is then whole. Returns it, its tokens, and whether it is."""
        label, text = entry(hit.index)
        if len(text) <= most * _SPARSEST and (size := count(whole := quote(f"\n\n{label}\n{text}"))) <= most:
            return whole, size, True
        room -= count(f"\n\n{label}\n") + 1
        if room < _LEAST and hit is not hits[0]:
            return "", 0, False
        cut = quote(f"\n\n{label}\n{_excerpt(text, search.spots(hit.index), max(room, _LEAST), count)}")
        return cut, count(cut), False

    weights = [8**hit.exact * (hit.score + 0.01) ** 2 for hit in hits]
    strong = next((rank for rank, weight in enumerate(weights) if weight < _WEAK * weights[0]), len(hits))
    blocks: dict[int, tuple[str, int, bool]] = {}
    left, misfits = tokens, 0
    for ranks in (range(strong), range(strong, len(hits))):
        for rank in ranks:
            if misfits == _MISFITS:
                break
            share = weights[rank] / sum(weights[rank : min(rank + _RIVALS, ranks.stop)])
            room = min(left, max(int(left * share), 2 * _LEAST))
            blocks[rank] = block(hits[rank], room, min(left, 2 * room))
            left, misfits = left - blocks[rank][1], misfits + (not blocks[rank][0])
        for rank, (text, size, whole) in blocks.items():  # what is left goes to the best that were cut
            if text and not whole and left > _LEAST:
                blocks[rank] = block(hits[rank], size + left, size + left)
                left -= blocks[rank][1] - size
    return [text for text, _, _ in blocks.values() if text]


def _excerpt(text: str, spots: list[Span], tokens: int, count: Count) -> str:
    """As much around the spots as fits."""
    spots = spots[: max(1, tokens // _PER_SPOT)]
    best, low, high = "", 0, min(len(text), tokens * _SPARSEST)
    while high - low > 16:
        width = (low + high) // 2
        if count(quote(found := _joined(text, [_around(text, spot, width) for spot in spots]))) <= tokens:
            best, low = found, width
        else:
            high = width
    start = spots[0][0]
    return best or f"{'…' * bool(start)}{head(text[start : start + tokens * _SPARSEST], tokens - 2, count)}…"


def _around(text: str, spot: Span, width: int) -> Span:
    """The spot and up to `width` more characters, in whole lines, or else in whole words."""
    # What follows a match usually says more than what leads up to it.
    start = max(0, min(spot[0] - width // 3, len(text) - width - (spot[1] - spot[0])))
    end = min(len(text), start + width + spot[1] - spot[0])
    for marks in (_BREAKS, (" ",)) if start else ():
        found = [at + len(mark) for mark in marks if (at := text.find(mark, start - 1, spot[0])) >= 0]
        if found:
            start = min(found)
            break
    for marks in (_BREAKS, (" ",)) if end < len(text) else ():
        if (at := max(text.rfind(mark, spot[1], end + 1) for mark in marks)) >= 0:
            end = at
            break
    return start, end


def _joined(text: str, spans: list[Span]) -> str:
    """The spans in order, with an ellipsis for each gap. Between lines, it has a line of its own."""
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start > done + 2:
            pieces.append("\n" * bool(done) + "…" + "\n" * (text[start - 1] == "\n"))
            done = start
        pieces.append(text[done:end])
        done = max(done, end)
    return "".join(pieces) + ("" if done == len(text) else "\n…" if text[done] == "\n" else "…")
