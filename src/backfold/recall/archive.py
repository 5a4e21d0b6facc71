"""The originals of everything that was folded, cleared or shortened, and searching them."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from backfold.clients import markers
from backfold.clients.calls import RECALL_TOOL, is_our_tool
from backfold.clients.outputs import wrapped
from backfold.providers.base import Format
from backfold.providers.message import Part
from backfold.providers.plain import Json
from backfold.recall import excerpts
from backfold.recall.reference import REF
from backfold.recall.search import Search
from backfold.text import Count, printable, quote
from backfold.transcript import notes
from backfold.transcript.transcript import Entry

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

_REFERENCE = re.compile(REF, re.IGNORECASE)
# How a result of ours begins.
_HEADER = re.compile(r"Matches: \d+, shown: \d+\. Recall a ref|ref:[0-9a-f]{10} \(.{1,250}\), page \d+ of \d")
_QUOTED = re.compile(r"""(["'`])((?:(?!\1).)+)\1""", re.DOTALL)
_ESCAPES = re.compile(r"(?:\\u(?!00[0-7])[0-9a-fA-F]{4})+")


class Original(Struct, frozen=True, dict=True):
    ref: str
    role: str
    part: Part
    author: str = ""

    @cached_property
    def text(self) -> str:
        """The text to search. It is unescaped, since JSON often spells Chinese as escapes."""
        return _unescaped(self.part.text)

    @cached_property
    def is_recall(self) -> bool:
        """A text-only agent's results have no tool's name, so they are known by how they begin."""
        text = self.part.text
        if self.part.kind != "text" or self.role != "user":
            return is_our_tool(self.part.name, RECALL_TOOL)
        if not (header := _HEADER.search(text, 0, 1000)):
            return False
        wrapper = wrapped(text, after_call=True)
        return not text[wrapper.body[0] if wrapper else 0 : header.start()].strip()

    @cached_property
    def label(self) -> str:
        what = self._what()
        by = f" from {printable(self.author[:80])}" if self.author and not what.startswith("output") else ""
        return f"ref:{self.ref} ({what}{by}, {len(self.part.text)} characters)"

    def _what(self) -> str:
        part, name = self.part, self.part.name[:80]
        if part.kind == "call":
            return f"call of {name}"
        if part.kind == "result":
            return f"output of {name or 'a tool'}"
        if part.kind == "reasoning":
            return "reasoning"
        if self.role != "user":
            return f"{self.role} message"
        if (wrapper := wrapped(part.text, after_call=False)) and wrapper.sure:
            return f"output of {wrapper.tool or 'a tool'}"
        # Tools and clients write in the user's role too, and a text alone cannot show that a person wrote it.
        return "incoming text" if markers.split(part.text)[0] else "added by the client"


class Archive:
    """The originals, by ref. They are the caller's own strings, and stay even if the caller stores a view."""

    def __init__(self) -> None:
        self._originals: dict[str, Original] = {}

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> Archive:
        archive = cls()
        for entry in entries:
            archive.add(entry)
        return archive

    def add(self, entry: Entry, positions: Iterable[int] | None = None) -> None:
        parts, role = entry.message.parts, entry.message.role
        for position in range(len(parts)) if positions is None else positions:
            if parts[position].text:
                ref = entry.ref(position)
                # An output that was cleared first moves to its place in the fold, since neighbours count.
                known = self._originals.pop(ref, None)
                self._originals[ref] = known or Original(
                    ref, role, self.restore(parts[position], role), entry.message.author
                )

    def restore(self, part: Part, role: str) -> Part:
        """The original of an output or a paste that a stored view holds cleared or shortened."""
        for note in notes.found_in(part.text):
            original = self._originals.get(note["ref"])
            if not original or (original.role, original.part.kind) != (role, part.kind):
                continue
            text = original.part.text
            if original.part.id == part.id if part.kind == "result" else notes.was_made_from(note, text):
                return replace(part, text=text)
        return part

    def extend(self, other: Archive) -> None:
        self._originals = other._originals | self._originals

    def size(self) -> int:
        """Characters."""
        return sum(len(original.part.text) for original in self._originals.values())

    def originals(self) -> list[Original]:
        return list(self._originals.values())


def tool(form: Format) -> Json:
    query = {"type": "string", "description": QUERY_DESCRIPTION}
    schema = {"type": "object", "properties": {"query": query}, "required": ["query"]}
    return form.tool(RECALL_TOOL, TOOL_DESCRIPTION, schema)


def result_tokens(room: int) -> int:
    """The size of one result: small enough never to need shortening."""
    return max(150, min(2500, room // 10))


def recall(originals: list[Original], query: str, tokens: int, count: Count) -> str:
    """A header line, then the hits or one page of an original, within about `tokens`."""
    query = query.strip()
    if reference := _REFERENCE.fullmatch(query):
        found = next((original for original in originals if original.ref == reference[2].lower()), None)
        if found:
            return _page(found, reference[3] or "", int(reference[4] or 1), tokens, count)
        if reference[1]:
            return "No original has that reference."
    # Earlier recall results would only echo the originals.
    searched = [original for original in originals if not original.is_recall]
    return _hits(searched, query, tokens, count) or f"No match in {len(originals)} earlier originals."


def _hits(originals: list[Original], query: str, tokens: int, count: Count) -> str:
    needle = _unescaped(query[:2000])
    if quoted := _QUOTED.fullmatch(needle):
        needle = quoted[2]
    if not needle:
        return ""
    search = Search([one.text for one in originals], [one.author for one in originals], needle)
    if not (hits := search.hits()):
        return ""

    def header(shown: int) -> str:
        return f"Matches: {len(hits)}, shown: {shown}. Recall a ref to read it whole. These are quotations."

    room = int(tokens * 0.99) - count(header(len(hits)))  # blocks count a little more once they are joined
    blocks = excerpts.shown(search, hits, lambda at: (originals[at].label, originals[at].text), room, count)
    return header(len(blocks)) + "".join(blocks)


def _page(original: Original, suffix: str, number: int, tokens: int, count: Count) -> str:
    text = original.part.text
    # All pages have one length, so that their number is known. The densest of a few samples sets it.
    samples = range(0, len(text), max(2000, len(text) // 50))
    density = max(count(piece := text[at : at + 2000]) / max(len(piece), 200) for at in samples)
    length = max(1, int(max(tokens - 50, 20) / max(density, 0.15)))
    pages = math.ceil(len(text) / length)
    if not 1 <= number <= pages:
        return quote(f"{original.label} has pages 1 to {pages}.")
    more = f' Next: "ref:{original.ref}{suffix} page {number + 1}".' if number < pages else ""
    return quote(
        f"{original.label}, page {number} of {pages}.{more}\n{text[(number - 1) * length : number * length]}"
    )


def _unescaped(text: str) -> str:
    return _ESCAPES.sub(lambda run: json.loads(f'"{run[0]}"'), text) if "\\u" in text else text
