"""The originals of everything that was folded, cleared or shortened, and the names that lead to them.

An `Archive` holds each `Original` under its ref, which a note in the view shows. A recall tool outside the
session needs a name that cannot be guessed: a fold's reference, or a long ref. Those are made at the end of
this file. `answering.py` answers queries about the originals.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from functools import cached_property
from hashlib import sha256

from msgspec import Struct
from msgspec.structs import replace

from backfold.clients import markers
from backfold.clients.calls import RECALL_TOOL, is_our_tool
from backfold.clients.outputs import wrapped
from backfold.providers.message import Part
from backfold.text import printable, regex
from backfold.transcript import notes
from backfold.transcript.transcript import Entry

# Each result that `answering.py` writes begins like this.
_RESULT_START = regex(
    r"Matches: \d+, shown: \d+\. Recall a ref|ref:[0-9a-f]{10} \(.{1,250}\), page \d+ of \d"
)
_ESCAPES = regex(r"(?:\\u(?!00[0-7])[0-9a-fA-F]{4})+")


class Original(Struct, frozen=True, dict=True):
    ref: str
    role: str
    part: Part
    author: str = ""

    @cached_property
    def text(self) -> str:
        """The text that is searched."""
        return unescaped(self.part.text)

    @cached_property
    def lower(self) -> str:
        """It is kept from the first search on, since one query is mostly followed by others."""
        return lowered(self.text)

    @cached_property
    def is_recall(self) -> bool:
        """Whether this is a call or a result of the recall tool.

        A text-only agent's results do not name their tool, so they are known by how they begin.
        """
        text = self.part.text
        if self.part.kind != "text" or self.role != "user":
            return is_our_tool(self.part.name, RECALL_TOOL)
        if not (header := _RESULT_START.search(text, 0, 1000)):
            return False
        wrapper = wrapped(text, after_call=True)
        body_start = wrapper.body[0] if wrapper else 0
        return not text[body_start : header.start()].strip()

    @cached_property
    def label(self) -> str:
        what = self._what()
        if self.author and not what.startswith("output"):
            what += f" from {printable(self.author[:80])}"
        return f"ref:{self.ref} ({what}, {len(self.part.text)} characters)"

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
    """The originals by ref. It keeps them even if the caller replaces its history with a view."""

    def __init__(self) -> None:
        self._originals: dict[str, Original] = {}
        self._folded: list[Entry] = []  # what `add_folded` was last given
        self._copies = 1  # of each text; a search leaves a second one, in lower case

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> Archive:
        archive = cls()
        archive.add_folded(list(entries))
        return archive

    def add_folded(self, entries: list[Entry]) -> None:
        """Each recall gives all of a fold's entries, which are mostly those of the recall before."""
        if entries != self._folded:
            for entry in entries:
                self.add(entry)
            self._folded = entries

    def add(self, entry: Entry, positions: Iterable[int] | None = None) -> None:
        parts, role, author = entry.message.parts, entry.message.role, entry.message.author
        refs, originals = entry.refs, self._originals
        for position in range(len(parts)) if positions is None else positions:
            ref, part = refs[position], parts[position]
            if part.text:
                # An output that was cleared earlier is added again when it is folded. It then moves to its
                # place among the folded texts, because a search scores a text by its neighbours too.
                known = originals.pop(ref, None)
                originals[ref] = known or Original(ref, role, self.restore(part, role), author)

    def restore(self, part: Part, role: str) -> Part:
        """Returns the part with its full text, if it comes from a view that had cleared or shortened it."""
        for note in notes.found_in(part.text):
            original = self._originals.get(note["ref"])
            if not original or (original.role, original.part.kind) != (role, part.kind):
                continue
            if part.kind == "result":
                is_same = original.part.id == part.id
            else:
                is_same = notes.was_made_from(note, original.part.text)
            if is_same:
                return replace(part, text=original.part.text)
        return part

    def extend(self, other: Archive) -> None:
        self._originals = other._originals | self._originals

    def size(self) -> int:
        """The characters that it holds."""
        return self._copies * sum(len(original.part.text) for original in self._originals.values())

    def originals(self) -> list[Original]:
        self._copies = 2
        return list(self._originals.values())


def lowered(text: str) -> str:
    """Keeps each character in its place. `lower` alone would turn a dotted capital I into two."""
    return text.replace("\u0130", "i").lower()


def unescaped(text: str) -> str:
    """Decodes the escapes in which JSON often spells Chinese and other text beyond ASCII."""
    return _ESCAPES.sub(lambda run: json.loads(f'"{run[0]}"'), text) if "\\u" in text else text


# Names for a recall tool outside the session

# A ref is short, and anyone who knows a message can work it out. A long ref adds a secret suffix to it.
# The groups are the word "ref", the ref, the suffix and a page number.
REF = r"\[?(ref:? ?)?([0-9a-f]{10})([0-9a-f]{20})?\]?(?:\W+(?:page\W*)?(\d{1,9}))?"


def reference_of(secret: bytes, sources: bytes) -> str:
    """Returns a fold's reference. Nobody can guess it, and only a request with the fold's sources sees it."""
    return sha256(secret + sources).hexdigest()[:24]


def suffix_of(secret: bytes, prefix: bytes) -> str:
    """Returns the suffix for the refs of a prefix's last message. Only a sender of that prefix sees it."""
    return sha256(secret + prefix).hexdigest()[:20]


def suffix_in(text: str) -> str:
    """Returns the suffix if the text is a long ref, and otherwise an empty string."""
    found = re.fullmatch(REF, text.strip(), re.IGNORECASE)
    return found[3].lower() if found and found[3] else ""
