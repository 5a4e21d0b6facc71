"""Which of the changes go to the model, and in what form.

A change cannot exempt itself. Its author chooses names, markers and attributes, so these count only where the
base revision had them already. Any other text is reviewed, or else leaves the review incomplete.
"""

from __future__ import annotations

import codecs
import difflib
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace

from backfold.agents.review.changes import Change
from backfold.agents.review.git import git, git_fields
from backfold.agents.review.masked_diff import added_lines, masked_diff
from backfold.agents.review.skipping import Skipping, is_installed
from backfold.agents.review.snapshot import Snapshot
from backfold.agents.secrets.files import HEAD_BYTES, is_named_as_text

_LARGEST_RECODED = 1 << 20
_LARGEST_MASKED = 64 << 20
_MARKS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1f\ufffd]")
_TEXT_SHARE = 0.9  # of a file's characters


def text_of(data: bytes) -> str:
    """UTF-8, or what a byte order mark says."""
    return data.decode(next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig"), "replace")


def marked_generated(names: Sequence[str], revision: str) -> frozenset[str]:
    """The names to which this revision gives GitHub's `linguist-generated` attribute."""
    given = "".join(f"{name}\0" for name in names).encode(errors="surrogateescape")
    with tempfile.TemporaryDirectory() as folder:  # Before 2.40, git reads attributes only from an index.
        index = os.path.join(folder, "index")
        git(
            "-c",
            "core.splitIndex=false",
            "-c",
            f"core.hooksPath={folder}",
            "read-tree",
            revision,
            index=index,
        )
        asked = ("check-attr", "--cached", "-z", "--stdin", "linguist-generated")
        fields = git_fields(*asked, given=given, index=index)
    return frozenset(
        name for name, value in zip(fields[::3], fields[2::3], strict=True) if value in ("set", "true")
    )


def is_never_read(name: str, skipping: Skipping) -> bool:
    """Whether a new file's name alone keeps it from the model."""
    kind = skipping.reason(name)
    return kind == "excluded" or (kind is not None and is_installed(name))


def select(change: Change, skipping: Skipping, old: Snapshot | None, new: Snapshot) -> Change:
    """The change as the model may see it, or with the reason why it may not."""
    old_name = change.old_path or change.path

    def sides(most: int) -> tuple[bytes, bytes]:
        before = old.read(old_name, most) if old and change.kind != "added" else b""
        return before, b"" if change.kind == "deleted" else new.read(change.path, most)

    old_head, new_head = sides(HEAD_BYTES)
    was = None if change.kind == "added" else skipping.reason(old_name, old_head)
    kind = was if change.kind == "deleted" else skipping.reason(change.path, new_head)
    if kind == "excluded":
        return _withheld(change, new, kind, is_exempt=True)
    if "secret" in (was, kind):  # A secret that is moved stays one.
        lines = _added_to_secret_file(change, was_secret=was == "secret", is_empty=not new_head)
        return replace(_withheld(change, new, "secret", is_exempt=not lines), secret_lines=lines)
    if change.hunks:  # A secret is a finding also in a file that the model will not see.
        change = masked_diff(change, *map(_readable, sides(_LARGEST_MASKED)))
    if kind and was and not change.old_path:
        return _withheld(change, new, kind, is_exempt=True)
    if kind and is_installed(change.path):
        return _withheld(change, new, "installed", is_exempt=False)

    new.decide(change.path, None)
    if change.obstacle == "binary":
        if not any(_is_text(name, head) for name, head in ((old_name, old_head), (change.path, new_head))):
            return replace(change, is_exempt=True)
        change = _as_text(change, *sides(_LARGEST_RECODED + 1))
    return replace(change, is_exempt=change.obstacle == "no_text")


def _withheld(change: Change, new: Snapshot, kind: str, *, is_exempt: bool) -> Change:
    new.decide(change.path, kind)
    return replace(change, hunks="", obstacle=kind, is_exempt=is_exempt)


def _added_to_secret_file(change: Change, *, was_secret: bool, is_empty: bool) -> tuple[int, ...]:
    """The first line that the change adds, if it adds any."""
    if change.hunks and was_secret:
        return tuple(added_lines(change.hunks)[:1])
    is_unchanged = was_secret and change.obstacle == "no_text"
    is_gone = change.kind == "deleted" or (is_empty and change.obstacle != "unreadable")
    return () if is_unchanged or is_gone else (1,)


def _is_text(name: str, head: bytes) -> bool:
    """git calls text binary if it is UTF-16, has the `-diff` attribute, or has one zero byte in a comment."""
    if not head:
        return False
    if b"\0" not in head or head.startswith(b"#!") or is_named_as_text(name):
        return True
    text = text_of(head)
    return len(_NOT_TEXT.sub("", text)) >= _TEXT_SHARE * len(text)


def _readable(data: bytes) -> str:
    return text_of(data).replace("\0", "")


def _as_text(change: Change, old: bytes, new: bytes) -> Change:
    if max(len(old), len(new)) > _LARGEST_RECODED:
        return replace(change, obstacle="too_large")
    before, after = _readable(old), _readable(new)
    lines = [text.removesuffix("\n").split("\n") if text else [] for text in (before, after)]
    hunks = "\n".join(list(difflib.unified_diff(lines[0], lines[1], lineterm=""))[2:])
    return masked_diff(replace(change, hunks=hunks, obstacle=None if hunks else "no_text"), before, after)
