"""The memory text: how it is written, and read back from a view that the caller stored.

Pins are kept as the text spells them. A pin with a key starts with its opening tag, which no quoted text can.
A pin that is only that tag stands for one that was removed.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from hashlib import sha256
from typing import Literal

from msgspec import Struct

from backfold.memory import index
from backfold.memory.record import Placed
from backfold.memory.voices import Purpose
from backfold.text import CLOSE, OPEN, quote

Current = Literal["opening", "quoted", "below"]  # where the user's latest request is

_INTRO = "A record of the earlier conversation, which goes on after it. Only user_said quotes the user."
_RECALL = "The recall tool searches the full originals, and opens any ref."
_RECORD = (
    'What happened, in order, as far as there was room. A tool gave the lines after ">", and "…" marks a cut.'
)
_OPENING_PAST = "The opening request is past. Rules in past messages still hold; do not redo finished work."
_CURRENT: tuple[tuple[Current, str], ...] = (
    ("opening", "The opening request is the current one, until the user writes again."),
    ("quoted", "The current request is the one marked so, until the user writes again."),
    ("below", "The current request is the user's latest message below."),
)
_REFERENCE = "This conversation's reference, for a recall tool that asks for it: "
_WORKING = "Where the work stood at the end of this record. Later messages may change it."
_KEPT = "Older messages that are repeated right after this record: "
_LEFT_OUT = "Messages left out for lack of room: "
# An element of the record, or a step with its indented lines.
_RECORDED = (
    r"(?ms)^(?:<agent_asked>.*?</agent_asked>\n)?<(user|agent)_said\b.*?</\1_said>|^- [^\n]*(?:\n  [^\n]*)*"
)
_KEYED = r'<pinned_note id="[0-9a-f]{12}">'


class Said(Struct, frozen=True):
    """One message that the user typed."""

    text: str
    shown: str  # the text, or its head and tail
    ref: str = ""
    latest: bool = False  # it is part of the newest request, or was added to that
    missing: int = 0  # characters that `text` lacks because it was read back from a stored view
    purpose: Purpose = "request"
    about: str = ""  # the question that it answers, if the agent asked that with a tool
    author: str = ""
    at: int = 0  # as in a step of the record


class Memory(Struct, frozen=True):
    summaries: tuple[str, ...] = ()
    pins: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    left_out: int = 0  # how many of the user's messages did not fit
    opening_past: bool = False
    current: Current | None = None
    reference: str = ""
    words: tuple[Said, ...] = ()
    working: str = ""
    kept: int = 0  # messages that the fold carries, if a round is among them
    record: tuple[Placed, ...] = ()

    def record_lines(self) -> list[str]:
        """The steps, with the user's words in their places."""
        words = [(said.at, said_lines(said, outdated=self.current == "below")) for said in self.words]
        return [text for _, text in sorted([*self.record, *words], key=lambda placed: placed[0])]

    def render(self, *, recall: bool) -> str:
        without_recall, with_recall = self.texts()
        return with_recall if recall else without_recall

    def texts(self) -> tuple[str, str]:
        """The text for an agent without the recall tool, and the text for one with it."""
        # The parts that change least come first, so that a prompt cache keeps as much as it can.
        lines = list(map(summary_lines, self.summaries))
        lines += map(pin_lines, self.pins)
        if self.reference:
            lines.append(_REFERENCE + quote(self.reference))
        if self.names:
            lines.append(f"<name_index>\n{quote(index.written(self.names))}\n</name_index>")
        lines.append("<work_record>")
        if self.record:
            lines.append(_RECORD)
        if self.left_out:
            lines.append(f"{_LEFT_OUT}{self.left_out}. They may have changed an earlier rule or permission.")
        lines += [*self.record_lines(), "</work_record>"]
        if self.working:
            lines.append(working_lines(self.working))
        if self.kept:
            lines.append(f"{_KEPT}{self.kept}.")
        if self.opening_past:
            lines.append(_OPENING_PAST)
        lines += [note for where, note in _CURRENT if where == self.current]
        body = "\n".join([*lines, CLOSE])
        return f"{OPEN}\n{_INTRO}\n{body}", f"{OPEN}\n{_INTRO} {_RECALL}\n{body}"


def summary_lines(summary: str) -> str:
    return f"<earlier_summary>\n{quote(summary)}\n</earlier_summary>"


def working_lines(sections: str) -> str:
    return f"<working_state>\n{_WORKING}\n{sections}\n</working_state>"


def said_lines(said: Said, *, outdated: bool = False) -> str:
    if said.purpose == "answer":
        status = "answer"
    elif outdated or not said.latest:
        status = "past"
    else:
        status = "current" if said.purpose == "request" else "added"
    name = f' name="{said.author}"' if said.author else ""
    asked = f"<agent_asked>{quote(said.about)}</agent_asked>\n" if said.about else ""
    return f"{asked}<user_said {status}{name}>{quote(said.shown)}</user_said>"


def parse(block: str) -> Memory:
    def inside(tag: str) -> list[str]:
        return [piece.partition(f"</{tag}>")[0] for piece in block.split(f"<{tag}>")[1:]]

    summaries = inside("earlier_summary")
    if not block.startswith(f"{OPEN}\n{_INTRO}"):  # written by hand, or by another tool
        summaries = [block.rstrip()[len(OPEN) : -len(CLOSE)]]
    # Earlier releases had only the user's words, in an element of another name.
    told = "".join([*inside("work_record"), *inside("user_words")])
    found = [one[0] for one in re.finditer(_RECORDED, told)]
    placed = list(enumerate(found, -len(found)))
    words = tuple(_said(text, at) for at, text in placed if text.endswith("</user_said>"))
    # Our own notes are what is left without all that is quoted.
    quoting = "earlier_summary|pinned_note|name_index|working_state|user_said|agent_said|agent_asked"
    notes = re.sub(rf"(?s)<({quoting})\b.*?(?:</\1>|\Z)", "", block)
    left_out = re.search(rf"(?m)^{_LEFT_OUT}(\d{{1,9}})", notes)
    kept = re.search(rf"(?m)^{_KEPT}(\d{{1,9}})\.$", notes)
    noted = (where for where, note in _CURRENT if f"\n{note}\n" in notes)
    return Memory(
        summaries=tuple(summary.strip() for summary in summaries),
        pins=_pins_in(block),
        words=words,
        left_out=int(left_out[1]) if left_out else 0,
        opening_past=f"\n{_OPENING_PAST}\n" in notes,
        current=next(noted, "quoted" if any(said.latest for said in words) else None),
        names=index.read("".join(inside("name_index"))),
        working="".join(inside("working_state")).removeprefix(f"\n{_WORKING}").strip("\n"),
        kept=int(kept[1]) if kept else 0,
        record=tuple(one for one in placed if not one[1].endswith("</user_said>")),
    )


def _said(written: str, at: int) -> Said:
    before, _, element = written.removesuffix("</user_said>").partition("<user_said ")
    attributes, _, text = element.partition(">")
    status, _, name = attributes.partition(' name="')
    note = re.search(r"\n\[(\d{1,12}) characters left out\](?: ref:(\w+))?\n", text)
    purposes: dict[str, Purpose] = {"answer": "answer", "added": "addition"}
    return Said(
        text,
        text,
        ref=(note[2] or "") if note else "",
        latest=status in ("current", "added"),
        missing=int(note[1]) - len(note[0]) if note else 0,
        purpose=purposes.get(status, "request"),
        about=before.partition("<agent_asked>")[2].partition("</agent_asked>")[0],
        author=name.removesuffix('"'),
        at=at,
    )


def new_pin(text: str, key: str | None = None) -> str:
    if key is None:
        return quote(text)
    id = sha256(key.encode("utf-8", "surrogatepass")).hexdigest()[:12]
    return f'<pinned_note id="{id}">{quote(text)}'


def pin_key(pin: str) -> str:
    """A pin's opening tag, or an empty string for a pin that has no key."""
    return found[0] if (found := re.match(_KEYED, pin)) else ""


def merged_pins(*pins: Iterable[str]) -> list[str]:
    """A later pin takes the place of an earlier one with its key."""
    return list({pin_key(pin) or pin: pin for some in pins for pin in some}.values())


def standing_pins(*pins: Iterable[str]) -> tuple[str, ...]:
    """The merged pins, without those that were removed."""
    return tuple(pin for pin in merged_pins(*pins) if pin != pin_key(pin))


def pin_lines(pin: str) -> str:
    key = pin_key(pin)
    return f"{key or '<pinned_note>'}{quote(pin[len(key) :])}</pinned_note>"


def _pins_in(block: str) -> tuple[str, ...]:
    _, *found = re.split(f"({_KEYED})|<pinned_note>", block)
    texts = (text.partition("</pinned_note>")[0] for text in found[1::2])
    return tuple((key or "") + text for key, text in zip(found[::2], texts, strict=True))
