"""The recall tool: its definition, and its answer to a query.

`recall` answers a ref with one page of that original, and any other query with the hits that `search.py`
ranks. The hits share the answer's tokens. Each is shown whole if it fits, and otherwise as an excerpt.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from backfold.clients.calls import RECALL_TOOL
from backfold.providers.base import Provider
from backfold.providers.plain import Json
from backfold.recall.archive import REF, Original, unescaped
from backfold.recall.search import Hit, Search, Span
from backfold.text import Count, head, quote, regex

TOOL_DESCRIPTION = (
    "Search the full originals of earlier messages and tool outputs that were summarized, cleared or "
    "shortened. Use it before repeating work or guessing at an earlier detail."
)
QUERY_DESCRIPTION = (
    'An exact string, a few words, or a reference to read whole: "ref:0a1b2c3d4e", '
    'then "ref:0a1b2c3d4e page 2".'
)
UNAVAILABLE = "Nothing can be recalled now: {}."
BAD_ARGUMENTS = 'The arguments must be like {"query": "some words"}.'

_REFERENCE = regex(REF, re.IGNORECASE)
_QUOTED = regex(r"""(["'`])((?:(?!\1).)+)\1""", re.DOTALL)

_SHARERS = 6  # A hit shares the tokens that are left with the next hits, this many in all.
_SMALLEST_EXCERPT = 40  # tokens; a shorter excerpt tells nothing
_TOKENS_PER_SPOT = 100
_WEAK = 0.02  # A hit is weak if it has less than this share of the best hit's weight.
_MOST_SKIPPED = 8  # When little room is left, this many hits may be skipped in search of a shorter one.
_MOST_CHARS_PER_TOKEN = 12  # A text that is too long even at this rate is not counted.
_LINE_BREAKS = ("\n", "\\n")  # A call's arguments spell a line break in the second way.


def tool(form: Provider) -> Json:
    query = {"type": "string", "description": QUERY_DESCRIPTION}
    schema = {"type": "object", "properties": {"query": query}, "required": ["query"]}
    return form.tool(RECALL_TOOL, TOOL_DESCRIPTION, schema)


def result_tokens(room: int) -> int:
    """Returns the size of one answer, which is small enough that it never has to be shortened."""
    return max(150, min(2500, room // 10))


def recall(originals: list[Original], query: str, tokens: int, count: Count) -> str:
    """Answers in about `tokens` at most: a header line, then the hits or one page of an original."""
    query = query.strip()
    if reference := _REFERENCE.fullmatch(query):
        says_ref, ref, suffix, page = reference.groups("")
        for original in originals:
            if original.ref == ref.lower():
                return _page(original, suffix, int(page or 1), tokens, count)
        if says_ref:
            return "No original has that reference."
    # Earlier answers are not searched, because they only repeat the originals.
    searched = [original for original in originals if not original.is_recall]
    return _hits(searched, query, tokens, count) or f"No match in {len(originals)} earlier originals."


def _page(original: Original, suffix: str, number: int, tokens: int, count: Count) -> str:
    text = original.part.text
    # All pages have one length, so that their number is known. The densest of a few samples sets it.
    samples = [text[at : at + 2000] for at in range(0, len(text), max(2000, len(text) // 50))]
    density = max(count(sample) / max(len(sample), 200) for sample in samples)
    length = max(1, int(max(tokens - 50, 20) / max(density, 0.15)))
    pages = math.ceil(len(text) / length)
    if not 1 <= number <= pages:
        return quote(f"{original.label} has pages 1 to {pages}.")
    header = f"{original.label}, page {number} of {pages}."
    if number < pages:
        header += f' Next: "ref:{original.ref}{suffix} page {number + 1}".'
    return quote(f"{header}\n{text[(number - 1) * length : number * length]}")


def _hits(originals: list[Original], query: str, tokens: int, count: Count) -> str:
    needle = unescaped(query[:2000])
    if quoted := _QUOTED.fullmatch(needle):
        needle = quoted[2]
    if not needle:
        return ""
    search = Search(originals, needle)
    hits = search.hits()
    if not hits:
        return ""

    def header(shown: int) -> str:
        return f"Matches: {len(hits)}, shown: {shown}. Recall a ref to read it whole. These are quotations."

    room = int(tokens * 0.99) - count(header(len(hits)))  # Blocks count a little more once they are joined.
    blocks = _blocks(search, hits, originals, room, count)
    return header(len(blocks)) + "".join(blocks)


# Sharing the tokens among the hits


class _HitBlock(NamedTuple):
    text: str
    tokens: int
    is_whole: bool


def _blocks(
    search: Search, hits: Sequence[Hit], originals: Sequence[Original], tokens: int, count: Count
) -> list[str]:
    """Returns a block of text for each hit that fits, the best first."""

    def block_of(hit: Hit, room: int, room_if_whole: int) -> _HitBlock | None:
        heading, text = f"\n\n{originals[hit.index].label}\n", originals[hit.index].text
        if len(text) <= room_if_whole * _MOST_CHARS_PER_TOKEN:
            whole = quote(heading + text)
            if (size := count(whole)) <= room_if_whole:
                return _HitBlock(whole, size, is_whole=True)
        room -= count(heading) + 1
        if room < _SMALLEST_EXCERPT and hit is not hits[0]:  # The best hit is always shown.
            return None
        cut = quote(heading + _excerpt(text, search.spots(hit.index), max(room, _SMALLEST_EXCERPT), count))
        return _HitBlock(cut, count(cut), is_whole=False)

    weights = [8**hit.exactness * (hit.score + 0.01) ** 2 for hit in hits]
    first_weak = next((rank for rank, weight in enumerate(weights) if weight < _WEAK * weights[0]), len(hits))
    blocks: dict[int, _HitBlock] = {}  # by rank
    left, skipped = tokens, 0
    # The weak hits get only the tokens that the strong ones cannot use.
    for ranks in (range(first_weak), range(first_weak, len(hits))):
        for rank in ranks:
            if skipped == _MOST_SKIPPED:
                break
            share = weights[rank] / sum(weights[rank : min(rank + _SHARERS, ranks.stop)])
            room = min(left, max(int(left * share), 2 * _SMALLEST_EXCERPT))
            if block := block_of(hits[rank], room, min(left, 2 * room)):
                blocks[rank] = block
                left -= block.tokens
            else:
                skipped += 1
        # The tokens that are left go to the best of the hits that were cut.
        for rank, block in blocks.items():
            if not block.is_whole and left > _SMALLEST_EXCERPT:
                room = block.tokens + left
                blocks[rank] = block_of(hits[rank], room, room) or block
                left = room - blocks[rank].tokens
    return [block.text for block in blocks.values()]


# Excerpts


def _excerpt(text: str, spots: list[Span], tokens: int, count: Count) -> str:
    """Returns as much of the text around the spots as fits. A bisection finds the width."""
    spots = spots[: max(1, tokens // _TOKENS_PER_SPOT)]
    most_chars = tokens * _MOST_CHARS_PER_TOKEN
    best, low, high = "", 0, min(len(text), most_chars)
    while high - low > 16:
        width = (low + high) // 2
        excerpt = _joined(text, [_around(text, spot, width) for spot in spots])
        if count(quote(excerpt)) <= tokens:
            best, low = excerpt, width
        else:
            high = width
    if best:
        return best
    # The spots alone are too long, so the best one is cut.
    start = spots[0][0]
    cut = head(text[start : start + most_chars], tokens - 2, count)
    return f"…{cut}…" if start else f"{cut}…"


def _around(text: str, spot: Span, width: int) -> Span:
    """Widens a spot by up to `width` characters, to whole lines if it can, or else to whole words."""
    length = width + spot[1] - spot[0]
    # Two thirds of the width go after the spot, because what follows a match usually says more.
    start = max(0, min(spot[0] - width // 3, len(text) - length))
    end = min(len(text), start + length)
    if start > 0:
        for marks in (_LINE_BREAKS, (" ",)):
            starts = [at + len(mark) for mark in marks if (at := text.find(mark, start - 1, spot[0])) >= 0]
            if starts:
                start = min(starts)
                break
    if end < len(text):
        for marks in (_LINE_BREAKS, (" ",)):
            last = max(text.rfind(mark, spot[1], end + 1) for mark in marks)
            if last >= 0:
                end = last
                break
    return start, end


def _joined(text: str, spans: list[Span]) -> str:
    """Joins the spans in order, with an ellipsis for each gap. Between lines, that gets a line of its own."""
    joined, done = "", 0
    for start, end in sorted(spans):
        if start > done + 2:
            joined += "\n…" if done else "…"
            if text[start - 1] == "\n":
                joined += "\n"
            done = start
        joined += text[done:end]
        done = max(done, end)
    if done < len(text):
        joined += "\n…" if text[done] == "\n" else "…"
    return joined
