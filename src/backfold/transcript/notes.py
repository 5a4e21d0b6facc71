"""The notes that mark what was cleared or shortened, and knowing them again in a stored view."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from backfold.clients.outputs import wrapped
from backfold.providers.message import Part
from backfold.text import regex
from backfold.transcript.transcript import Entry

CLEARED = "[Tool output was cleared to save context]"
SHORTENED = "was shortened to save context"
REPEATED = "\n[A later call gave the same lines]"  # it may follow the note on a cleared output
LEFT_OUT = "[{} characters left out]"  # for each gap in a shortened text, after the first

_GAP = r"\n\[\d+ characters left out\](?:\n|$)"
_NOTE = regex(
    rf"(?:(?P<cleared>{re.escape(CLEARED)})|\n\[[\w ]{{1,20}} {SHORTENED}: \d+ characters left out\])"
    r" ref:(?P<ref>[0-9a-f]{10})(?:[0-9a-f]{20})?"
    rf"(?:{re.escape(REPEATED)})?"
)


def found_in(text: str) -> Iterator[re.Match[str]]:
    """Each has the short form of its ref in the group "ref"."""
    return _NOTE.finditer(text) if "] ref:" in text else iter(())


def was_made_from(note: re.Match[str], original: str) -> bool:
    """Whether the text around the note is all the original's, in order. A quotation has other text there."""
    before = note.string[: note.start()]
    if not original.startswith(before):
        return False
    # An edit adds line breaks after the note, and clients trim the end.
    *middle, last = (text.replace("\n", "") for text in re.split(_GAP, note.string[note.end() :]))
    rest, at = original.replace("\n", "").rstrip(), 0
    if not rest.endswith(last.rstrip()):
        return False
    for text in middle:
        if (at := rest.find(text, at)) < 0:
            return False
        at += len(text)
    if not note["cleared"]:
        return bool(before)
    wrapper = wrapped(original, after_call=False)
    return not (wrapper and wrapper.sure) or len(before) == wrapper.body[0]


def is_edited(part: Part) -> bool:
    """Whether a part already holds one of our notes, as it does when the caller has stored a view."""
    return part.kind in ("result", "text") and (
        f"{CLEARED} ref:" in part.text or f" {SHORTENED}: " in part.text
    )


def hides_text(part: Part) -> bool:
    """Whether a part of a stored view lacks text that no later part has."""
    return is_edited(part) and REPEATED not in part.text


def is_gap(line: str) -> bool:
    """Whether a line of a shortened text is just a later gap's note."""
    return bool(re.fullmatch(_GAP, f"\n{line}"))


def refs_of(entries: Sequence[Entry]) -> set[str]:
    return own_refs(entries).union(noted_in(entries))


def own_refs(entries: Iterable[Entry]) -> set[str]:
    """Those of empty parts are among them, and open nothing."""
    return {ref for entry in entries for ref in entry.refs}


def noted_in(entries: Iterable[Entry]) -> tuple[str, ...]:
    """The refs of what a stored view holds cleared or shortened."""
    texts = (part.text for entry in entries for part in entry.message.parts if "] ref:" in part.text)
    return tuple(note["ref"] for text in texts for note in found_in(text))
