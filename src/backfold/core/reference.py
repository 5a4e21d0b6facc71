"""The name by which a recall tool outside the session finds a fold's originals."""

from __future__ import annotations

from hashlib import sha256


def reference_of(conversation: str, secret: bytes, fold: bytes) -> str:
    """Unlike the id, which logs and headers show, a reference cannot be guessed.

    Each fold has its own. Users with one opening may share a fold, but never the references of later ones.
    """
    return f"{conversation}-{sha256(secret + fold).hexdigest()[:24]}"


def conversation_of(reference: str) -> str:
    """The conversation that made the fold."""
    return reference.rpartition("-")[0]
