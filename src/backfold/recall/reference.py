"""The names by which a recall tool outside the session finds originals: a fold's reference, or a long ref."""

from __future__ import annotations

import re
from hashlib import sha256

# A ref is short, and anyone who knows a message can work it out. A long ref adds a suffix to it.
REF = r"\[?(ref:? ?)?([0-9a-f]{10})([0-9a-f]{20})?\]?(?:\W+(?:page\W*)?(\d{1,9}))?"


def reference_of(secret: bytes, sources: bytes) -> str:
    """Only a request that holds a fold's sources is shown its reference, and nobody can guess it."""
    return sha256(secret + sources).hexdigest()[:24]


def suffix_of(secret: bytes, prefix: bytes) -> str:
    """For the refs of the message that ends this prefix. Only those who sent all of it are shown this."""
    return sha256(secret + prefix).hexdigest()[:20]


def suffix_in(text: str) -> str:
    """The suffix, if the text is a long ref."""
    found = re.fullmatch(REF, text.strip(), re.IGNORECASE)
    return (found[3] or "").lower() if found else ""
