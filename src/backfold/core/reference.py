"""The name by which a recall tool outside the session finds a conversation's originals."""

from __future__ import annotations

from dataclasses import dataclass, field
from hashlib import sha256


@dataclass(frozen=True, slots=True)
class References:
    """Unlike the id, which logs and headers show, a reference cannot be guessed.

    It is tied to the first fold, so runs that parted before that fold cannot reach each other.
    """

    conversation: str
    secret: bytes = field(repr=False)

    def of(self, fold: bytes, earlier: str = "") -> str:
        """For the fold with this key. `earlier` is the reference of the fold that it adds to."""
        if conversation_of(earlier) == self.conversation:
            return earlier
        return f"{self.conversation}-{sha256(self.secret + fold).hexdigest()[:24]}"


def conversation_of(reference: str) -> str:
    return reference.rpartition("-")[0]
