"""What git says has changed under the working folder."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from backfold.agents.errors import AgentError
from backfold.agents.review.comparison import Comparison
from backfold.agents.review.git import git, git_fields

_LARGEST_NEW_FILE = 16 << 20
# The user's settings must change neither what a patch looks like nor what program makes it.
DIFF = (
    *("diff", "--no-color", "--no-ext-diff", "--no-textconv", "--no-prefix", "--submodule=short", "-U3"),
    "--ignore-submodules=untracked",  # Otherwise a line in .gitmodules could hide a submodule's change.
)
_UNTRACKED = ("ls-files", "-z", "--others", "--exclude-standard")


@dataclass(frozen=True)
class Change:
    path: str
    kind: str  # "added", "modified", "deleted" or "renamed"
    hunks: str = ""
    old_path: str | None = None
    obstacle: str | None = None  # why there are no hunks
    is_exempt: bool = False  # whether the review is complete without this file
    secret_lines: tuple[int, ...] = ()  # where it adds a secret


def find_changes(comparison: Comparison, is_skipped: Callable[[str], object]) -> list[Change]:
    """An untracked file that `is_skipped` by its name is not read: there can be thousands."""
    paths = comparison.paths
    changes = read_patch(git(*DIFF, "-M", "--relative", *comparison.sides, "--", *paths))
    if comparison.untracked:
        names = git_fields(*_UNTRACKED, "--", *paths)
        changes += (Change(name, "added") if is_skipped(name) else _untracked(name) for name in names)
    for path in paths:
        whole = Path(os.path.abspath(path))
        changed = any(Path(change.path).absolute().is_relative_to(whole) for change in changes)
        if not changed and not os.path.lexists(path):
            raise AgentError("review.unknown", path=path)
    return sorted(changes, key=lambda change: change.path)


def changed_anywhere(comparison: Comparison) -> list[str]:
    """Every changed file of the repository, by its path from the top."""
    names = git_fields("diff", "-z", "--name-only", "--no-renames", *comparison.sides, "--")
    top = os.fsdecode(git("rev-parse", "--show-cdup")).strip() or "."
    return names + (git_fields(*_UNTRACKED, "--full-name", "--", top) if comparison.untracked else [])


def _untracked(path: str) -> Change:
    if path.endswith("/"):
        return Change(path, "added", obstacle="repository")
    try:
        if os.lstat(path).st_size > _LARGEST_NEW_FILE:
            return Change(path, "added", obstacle="too_large")
        if os.path.islink(path):  # git would take a link to a folder for the folder
            return Change(path, "added", f"@@ -0,0 +1 @@ symbolic link\n+{os.readlink(path)}\n")
        (change,) = read_patch(git(*DIFF, "--no-index", "--", "/dev/null", f"./{path}", accept=(0, 1)))
    except (OSError, AgentError, ValueError):
        return Change(path, "added", obstacle="unreadable")
    return replace(change, path=path)


def read_patch(patch: bytes) -> list[Change]:
    """Every line of content has a sign in front, so none can pass for a header."""
    changes: dict[str, Change] = {}
    for section in re.split(rb"(?m)^diff --git ", patch)[1:]:
        header, found, hunks = section.partition(b"\n@@ ")
        names, *lines = header.split(b"\n")
        moved = [_name(line.split(b" ", 2)[2]) for line in lines if line.startswith(b"rename ")]
        # Unless it was renamed the line holds one name twice, and that name may have spaces in it.
        old_path, path = moved or (None, _name(names[: len(names) // 2]))
        marks = ((b"\nrename to ", "renamed"), (b"\nnew file ", "added"), (b"\ndeleted file ", "deleted"))
        kind = next((kind for mark, kind in marks if mark in header), "modified")
        text = (found + hunks)[1:].decode(errors="replace")
        if path in changes:  # a file that became a link, or the reverse, comes as a deletion and an addition
            kind, text = "modified", changes[path].hunks + text
        obstacle = None if text else "binary" if b"\nBinary files " in header else "no_text"
        changes[path] = Change(path, kind, text, old_path, obstacle)
    return list(changes.values())


def _name(written: bytes) -> str:
    return os.fsdecode(codecs.escape_decode(written[1:-1])[0] if written.startswith(b'"') else written)
