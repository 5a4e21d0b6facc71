"""Which of the changes go to the model."""

from __future__ import annotations

import codecs
import difflib
import json
from collections.abc import Sequence
from dataclasses import replace

from backfold.agents.review.changes import Change
from backfold.agents.review.git import git_fields
from backfold.agents.review.skipping import HEAD_BYTES, Skipping, masked
from backfold.agents.review.snapshot import Snapshot

_LARGEST_RECODED = 1 << 20
_PRIVATE = ("excluded", "secret")


def text_of(data: bytes) -> str:
    """UTF-8, or what a byte order mark says."""
    return data.decode(json.detect_encoding(data), "replace")


def marked_generated(names: Sequence[str]) -> frozenset[str]:
    """The names with GitHub's `linguist-generated` attribute."""
    given = "".join(f"{name}\0" for name in names).encode(errors="surrogateescape")
    fields = git_fields("check-attr", "-z", "--stdin", "linguist-generated", given=given)
    return frozenset(
        name for name, value in zip(fields[::3], fields[2::3], strict=True) if value in ("set", "true")
    )


def select(change: Change, skipping: Skipping, old: Snapshot | None, new: Snapshot) -> Change:
    """The change as the model may see it, or with the reason why it may not."""
    old_name = change.old_path or change.path

    def earlier(most: int) -> bytes:
        return old.read(old_name, most) if old and change.kind != "added" else b""

    def reason_before() -> str | None:
        return skipping.reason(old_name, lambda: earlier(HEAD_BYTES))

    if change.kind == "deleted":
        reason = reason_before()
    else:
        reason = skipping.reason(change.path, lambda: new.read(change.path, HEAD_BYTES))
        if reason not in _PRIVATE and change.kind != "added" and (reason or change.old_path):
            # A change can neither hide a file by making it look generated, nor reveal a secret by moving it.
            before = reason_before()
            reason = before if before == "secret" else reason if before else None
        new.decide(change.path, reason)
    if reason:
        return replace(change, hunks="", obstacle=reason)
    if change.obstacle == "binary":
        change = _as_text(change, earlier(_LARGEST_RECODED + 1), new.read(change.path, _LARGEST_RECODED + 1))
    return replace(change, hunks=masked(change.hunks))


def _as_text(change: Change, old: bytes, new: bytes) -> Change:
    """git also calls text binary: if it is UTF-16, or has the `-diff` attribute."""
    marks = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    if not (old or new) or any(b"\0" in data and not data.startswith(marks) for data in (old, new)):
        return change
    if max(len(old), len(new)) > _LARGEST_RECODED:
        return replace(change, obstacle="too_large")
    before, after = (text_of(data).removesuffix("\n").split("\n") if data else [] for data in (old, new))
    hunks = "\n".join(list(difflib.unified_diff(before, after, lineterm=""))[2:])
    return replace(change, hunks=hunks, obstacle=None if hunks else "no_text")
