"""Cutting, quoting and matching text."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import cast

Count = Callable[[str], int]


def regex(source: str, flags: int = 0) -> re.Pattern[str]:
    """Like `re.compile`, but it compiles on first use. Most programs never need most of our patterns."""
    return cast("re.Pattern[str]", _Uncompiled(source, flags))


class _Uncompiled:
    def __init__(self, source: str, flags: int) -> None:
        self._source, self._flags = source, flags

    def __getattr__(self, name: str) -> object:
        found = vars(self)[name] = getattr(re.compile(self._source, self._flags), name)
        return found


MEMORY_TAG = "previous_review_summary"
OPEN, CLOSE = f"<{MEMORY_TAG}>", f"</{MEMORY_TAG}>"
# Our tags have unusual names, so that quoting leaves ordinary text, HTML and XML as they are.
_TAGS = (
    f"{MEMORY_TAG}|earlier_summary|user_words|user_said|pinned_note|name_index"
    "|work_record|agent_said|working_state|state_text|agent_asked"
    "|turn_(?:user|unsure|client|system|model|reasoning|call|result)|already_known"
)
_OUR_TAG = regex(rf"<(?=\s{{0,20}}/?\s{{0,20}}(?:{_TAGS})\b)", re.IGNORECASE)
_SURROGATE = regex("[\ud800-\udfff]")
_SECRET = regex(r"\b(?:sk-|AIza)[\w*-]{8,}|(?<=[Bb]earer )\S+|(?<=key=)[^\s&]+|(?<=://)[^\s/@]+(?=@)")


def quote(text: str) -> str:
    """Text that can neither open nor close our tags, and that any server can decode."""
    text = _OUR_TAG.sub("&lt;", text)
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def block_in(text: str) -> str:
    """The memory text that ends this text, or nothing."""
    if not text[-len(CLOSE) - 8 :].rstrip().endswith(CLOSE):
        return ""
    start = text.rfind(OPEN)
    return text[start:] if start == 0 or text[start - 1 : start] == "\n" else ""


def printable(text: str) -> str:
    """The text with a space for each newline, terminal escape or other character that does not print."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def one_line(text: str, length: int = 300) -> str:
    """Someone else's text as one short line with no credentials, for a log or a terminal."""
    text = _SECRET.sub("***", text[: length * 4])
    return " ".join(printable(text).split())[:length]


def headline(text: str, length: int) -> str:
    """`one_line`, with a mark where it was cut."""
    line = one_line(text.strip(), length + 1)
    return line if len(line) <= length else f"{line[:length]}…"


def head(text: str, tokens: int, count: Count) -> str:
    """About the longest start of the text that fits in `tokens`."""
    return text[: fitting(lambda length: text[:length], len(text), tokens, count)]


def head_and_tail(text: str, tokens: int, count: Count, note: Callable[[int], str]) -> str:
    """The text, or its two ends around `note(characters left out)`."""

    def ends(length: int) -> str:
        if length >= len(text):
            return text
        front = length * 3 // 5
        return f"{text[:front]}\n{note(len(text) - length)}\n{text[len(text) - (length - front) :]}"

    return ends(fitting(ends, len(text), tokens, count))


def fitting(piece: Callable[[int], str], most: int, tokens: int, count: Count) -> int:
    """About the greatest length, up to `most`, whose piece fits in `tokens`."""
    # Starts near the answer, so that a huge text is never counted whole.
    length = min(most, max(tokens, 0) * 8)
    while length and (found := count(piece(length))) > tokens:
        length = min(length - 1, int(length * max(tokens, 0) / found * 0.99))
    return length
