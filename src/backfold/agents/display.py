"""Text and numbers as both agents show them."""

from __future__ import annotations

import re

# Control codes but newline and tab, the marks that reorder a line, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """Text that cannot drive a terminal. It works by character, so a stream may be cut anywhere."""
    return _UNSAFE.sub(lambda code: "" if code[0] == "\r" else ascii(code[0])[1:-1], text)


def inert_line(text: str) -> str:
    return inert(text.replace("\r", "\\r").replace("\n", "\\n").replace("\t", "\\t"))


def gauge(tokens: int, budget: int) -> str:
    filled = min(10, round(10 * tokens / budget))
    return f"{'█' * filled}{'░' * (10 - filled)} {tokens / budget:.0%}"
