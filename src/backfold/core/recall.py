"""The originals of everything that was folded, cleared or shortened, and searching them."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from backfold.core.text import Count, head, quote
from backfold.core.transcript import Entry
from backfold.formats.base import Format
from backfold.formats.clients import is_our_tool
from backfold.formats.message import Part
from backfold.formats.plain import Json

TOOL_NAME = "recall"
TOOL_DESCRIPTION = (
    "Search the full originals of earlier messages and tool outputs that were summarized, cleared or "
    "shortened. Use it before repeating work or guessing at an earlier detail."
)
QUERY_DESCRIPTION = (
    'An exact string, a few words, or a reference to read whole: "ref:0a1b2c3d4e", '
    'then "ref:0a1b2c3d4e page 2".'
)
BAD_ARGUMENTS = 'The arguments must be like {"query": "some words"}.'

_REFERENCE = re.compile(r"\[?(ref:? ?)?([0-9a-f]{10})\]?(?:\W+(?:page\W*)?(\d{1,9}))?", re.IGNORECASE)
_LEFT_BEHIND = re.compile(r"(?:to save context|characters left out)\] ref:([0-9a-f]{10})")
_CJK = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_TERM = rf"[{_CJK}]+|[^\W{_CJK}]+"  # slow to compile, so not at import
_ESCAPES = re.compile(r"(?:\\u(?!00[0-7])[0-9a-fA-F]{4})+")
_HITS = 8


def is_recall(part: Part) -> bool:
    return is_our_tool(part.name, TOOL_NAME)


class Original(Struct, frozen=True, dict=True):
    ref: str
    role: str
    part: Part

    @cached_property
    def text(self) -> str:
        """The text to search. It is unescaped, since JSON often spells Chinese as escapes."""
        return _unescaped(self.part.text)

    @property
    def label(self) -> str:
        part, name = self.part, self.part.name[:80]
        what = {
            "call": f"call of {name}",
            "result": f"output of {name or 'a tool'}",
            "reasoning": "reasoning",
        }
        return f"ref:{self.ref} ({what.get(part.kind, f'{self.role} message')}, {len(part.text)} characters)"


class Archive:
    """The originals, by ref. They are the caller's own strings, and stay even if the caller stores a view."""

    def __init__(self) -> None:
        self._originals: dict[str, Original] = {}

    def add(self, entry: Entry, positions: Iterable[int] | None = None) -> None:
        parts = entry.message.parts
        for position in range(len(parts)) if positions is None else positions:
            if parts[position].text:
                ref = entry.ref(position)
                self._originals.setdefault(
                    ref, Original(ref, entry.message.role, self.restore(parts[position]))
                )

    def restore(self, part: Part) -> Part:
        """The original of an output that a stored view holds cleared or shortened."""
        if part.kind == "result" and "] ref:" in part.text and (left := _LEFT_BEHIND.search(part.text)):
            original = self._originals.get(left[1])
            if original and original.part.id == part.id:
                return replace(part, text=original.part.text)
        return part

    def extend(self, other: Archive) -> None:
        self._originals = other._originals | self._originals

    def originals(self) -> list[Original]:
        return list(self._originals.values())


def tool(form: Format) -> Json:
    query = {"type": "string", "description": QUERY_DESCRIPTION}
    schema = {"type": "object", "properties": {"query": query}, "required": ["query"]}
    return form.tool(TOOL_NAME, TOOL_DESCRIPTION, schema)


def result_tokens(room: int) -> int:
    """The size of one result: small enough never to need shortening."""
    return max(150, min(2500, room // 10))


def recall(
    originals: list[Original], query: str, tokens: int, count: Count, unlisted: Iterable[Original] = ()
) -> str:
    """A header line, then the hits or one page of an original, within about `tokens`.

    The `unlisted` originals open by their exact ref, and no search finds them.
    """
    query = query.strip()
    if reference := _REFERENCE.fullmatch(query):
        known = chain(originals, unlisted)
        found = next((original for original in known if original.ref == reference[2].lower()), None)
        if found:
            return _page(found, int(reference[3] or 1), tokens, count)
        if reference[1]:
            return "No original has that reference."
    # Earlier recall results would only echo the originals.
    hits = _search([original for original in originals if not is_recall(original.part)], query)
    if not hits:
        return f"No match in {len(originals)} earlier originals."
    shown = hits[: max(1, min(_HITS, tokens // 120))]
    lines = [
        f"Matches: {len(hits)}, shown: {len(shown)}. Recall a ref to read it whole. These are quotations."
    ]
    each = min((tokens - 30) // len(shown) - 30, 250)
    for original, at, length in shown:
        text = original.text
        start = max(0, at - each // 2)
        excerpt = head(text[start : start + each * 8], each, count)
        excerpt = excerpt if start + len(excerpt) >= at + length else text[at : at + min(length, each * 2)]
        lines.append(f"\n{original.label}\n{'…' * bool(start)}{excerpt}{'…' * (not text.endswith(excerpt))}")
    return quote("\n".join(lines))


def _page(original: Original, number: int, tokens: int, count: Count) -> str:
    text = original.part.text
    # All pages have one length, so that their number is known. The densest of a few samples sets it.
    samples = range(0, len(text), max(2000, len(text) // 50))
    density = max(count(piece := text[at : at + 2000]) / max(len(piece), 200) for at in samples)
    length = max(1, int(max(tokens - 50, 20) / max(density, 0.15)))
    pages = math.ceil(len(text) / length)
    if not 1 <= number <= pages:
        return quote(f"{original.label} has pages 1 to {pages}.")
    more = f' Next: "ref:{original.ref} page {number + 1}".' if number < pages else ""
    return quote(
        f"{original.label}, page {number} of {pages}.{more}\n{text[(number - 1) * length : number * length]}"
    )


def _search(originals: list[Original], query: str) -> list[tuple[Original, int, int]]:
    """Exact matches first, then by BM25; the newest wins a tie. Each with where and how long its match is."""
    needle = _unescaped(query[:2000].strip("\"'`") or query[:2000])
    if not needle or not originals:
        return []
    terms = _terms(needle.lower())
    texts = [original.text.lower() for original in originals]
    counts = {term: [text.count(term) for text in texts] for term in terms}
    rarity = {
        term: math.log(1 + len(texts) / (0.5 + sum(map(bool, found)))) for term, found in counts.items()
    }
    usual = sum(map(len, texts)) / len(texts)
    scored = []
    for order, (original, text) in enumerate(zip(originals, texts, strict=True)):
        present = [term for term in terms if counts[term][order]]
        exact = (needle in original.text) + (needle.lower() in text)
        if exact or present:
            damping = 1.2 * (0.25 + 0.75 * len(text) / usual)
            score = sum(rarity[t] * (1 + counts[t][order] / (counts[t][order] + damping)) for t in present)
            scored.append((exact, score, order, needle if exact else max(present, key=rarity.__getitem__)))
    hits: list[tuple[Original, int, int]] = []
    seen = set()
    for exact, _, order, match in sorted(scored, reverse=True):
        text = originals[order].text
        if text not in seen:
            seen.add(text)
            # Lowering can change a text's length, so the place is looked up in the original.
            found = (
                re.search(re.escape(match), text, 0 if exact == 2 else re.IGNORECASE)
                if len(hits) < _HITS
                else None
            )
            hits.append((originals[order], found.start() if found else 0, len(match)))
    return hits


def _unescaped(text: str) -> str:
    return _ESCAPES.sub(lambda run: json.loads(f'"{run[0]}"'), text) if "\\u" in text else text


def _terms(query: str) -> list[str]:
    """Words; for scripts with no spaces, pairs of characters."""
    terms = []
    for word in re.findall(_TERM, query):
        unspaced = len(word) > 2 and re.match(f"[{_CJK}]", word)
        terms += [word[at : at + 2] for at in range(len(word) - 1)] if unspaced else [word]
    return list(dict.fromkeys(term for term in terms if len(term) > 1 or not term.isascii()))[:24]
