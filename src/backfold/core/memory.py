"""The memory text: how it is written, and read back from a view that the caller stored."""

from __future__ import annotations

import re
from typing import Literal

from msgspec import Struct

from backfold.core.text import MEMORY_TAG, quote

Current = Literal["opening", "quoted", "below"]  # where the user's latest request is

OPEN, CLOSE = f"<{MEMORY_TAG}>", f"</{MEMORY_TAG}>"

_INTRO = "A record of the earlier conversation, which goes on after it. Only user_said quotes the user."
_RECALL = "The recall tool searches the full originals, and opens any ref."
_OPENING_PAST = "The opening request is past. Rules in past messages still hold; do not redo finished work."
_CURRENT: tuple[tuple[Current, str], ...] = (
    ("opening", "The opening request is the current one, until the user writes again."),
    ("quoted", "That is the current request, until the user writes again."),
    ("below", "The current request is the user's latest message below."),
)
_REFERENCE = "This conversation's reference, for a recall tool that asks for it: "
_LEFT_OUT = "Messages left out for lack of room: "


class Said(Struct, frozen=True):
    """One message that the user typed."""

    text: str
    shown: str  # the text, or its head and tail
    ref: str = ""
    latest: bool = False  # the model has had no turn between this and the last of the user's words
    missing: int = 0  # characters that `text` lacks because it was read back from a stored view


class Memory(Struct, frozen=True):
    summaries: tuple[str, ...] = ()
    pins: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    left_out: int = 0  # how many of the user's messages did not fit
    opening_past: bool = False
    current: Current | None = None
    reference: str = ""
    words: tuple[Said, ...] = ()

    def render(self, *, recall: bool) -> str:
        """The parts that change least come first, so that a prompt cache keeps as much as it can."""
        lines = [OPEN, f"{_INTRO} {_RECALL}" if recall else _INTRO]
        lines += map(summary_lines, self.summaries)
        lines += [f"<pinned_note>{quote(pin)}</pinned_note>" for pin in self.pins]
        lines += [_REFERENCE + self.reference] if self.reference else []
        if self.names:
            lines.append(f"<name_index>\n{quote(' '.join(self.names))}\n</name_index>")
        lines.append("<user_words>")
        lines += [_OPENING_PAST] if self.opening_past else []
        lines += [f"{_LEFT_OUT}{self.left_out}."] if self.left_out else []
        lines += [
            said_line(said.shown, current=said.latest and self.current == "quoted") for said in self.words
        ]
        lines += [note for where, note in _CURRENT if where == self.current]
        return "\n".join([*lines, "</user_words>", CLOSE])


def summary_lines(summary: str) -> str:
    return f"<earlier_summary>\n{quote(summary)}\n</earlier_summary>"


def said_line(text: str, *, current: bool = False) -> str:
    return f"<user_said {'current' if current else 'past'}>{quote(text)}</user_said>"


def block_in(text: str) -> str:
    """The memory text that ends this text, or nothing."""
    if not text[-len(CLOSE) - 8 :].rstrip().endswith(CLOSE):
        return ""
    start = text.rfind(OPEN)
    return text[start:] if start == 0 or text[start - 1 : start] == "\n" else ""


def parse(block: str) -> Memory:
    def inside(tag: str) -> list[str]:
        return [piece.partition(f"</{tag}>")[0] for piece in block.split(f"<{tag}>")[1:]]

    summaries = inside("earlier_summary")
    if not block.startswith(f"{OPEN}\n{_INTRO}"):  # written by hand, or by another tool
        summaries = [block.rstrip()[len(OPEN) : -len(CLOSE)]]
    ending = f"</user_words>\n{CLOSE}"
    notes = "".join(inside("user_words")).partition("<user_said")[0]
    left_out = re.search(rf"{_LEFT_OUT}(\d{{1,9}})", notes)
    return Memory(
        summaries=tuple(summary.strip() for summary in summaries),
        pins=tuple(inside("pinned_note")),
        words=tuple(_said(piece.partition("</user_said>")[0]) for piece in block.split("<user_said ")[1:]),
        left_out=int(left_out[1]) if left_out else 0,
        opening_past=_OPENING_PAST in notes,
        current=next(
            (where for where, note in _CURRENT if block.rstrip().endswith(f"{note}\n{ending}")), None
        ),
        names=tuple("".join(inside("name_index")).split()),
    )


def _said(element: str) -> Said:
    status, _, text = element.partition(">")
    note = re.search(r"\n\[(\d{1,12}) characters left out\] ref:(\w+)\n", text)
    missing = int(note[1]) - len(note[0]) if note else 0
    return Said(text, text, note[2] if note else "", status == "current", missing)
