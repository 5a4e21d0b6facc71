"""What git says has changed in the working folder."""

from __future__ import annotations

import codecs
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from backfold.agents.errors import AgentError
from backfold.core.text import one_line

_LARGEST_NEW_FILE = 16 << 20
# The user's settings must change neither what a patch looks like nor what program makes it.
_GIT = ("git", "--no-optional-locks", "--literal-pathspecs", "-c", "diff.suppressBlankEmpty=false")
_DIFF = ("diff", "--no-color", "--no-ext-diff", "--no-textconv", "--no-prefix", "--submodule=short", "-U3")


@dataclass(frozen=True)
class Change:
    path: str
    kind: str  # "added", "modified", "deleted" or "renamed"
    hunks: str = ""
    old_path: str | None = None
    obstacle: str | None = None  # why there are no hunks


def repository_prefix() -> str:
    """The working folder's own path within the repository."""
    return os.fsdecode(_git("rev-parse", "--show-prefix")).removesuffix("\n")


def find_changes(arguments: Sequence[str]) -> list[Change]:
    """The first argument is a revision range if git knows it as one, and the others are paths."""
    revisions = arguments[0] if arguments and _is_range(arguments[0]) else None
    paths = arguments[1:] if revisions else arguments
    changes = _read(_git(*_DIFF, "-M", "--relative", revisions or _head(), "--", *paths))
    if revisions is None:
        untracked = _git("ls-files", "-z", "--others", "--exclude-standard", "--", *paths)
        changes += [_untracked(os.fsdecode(name)) for name in untracked.split(b"\0") if name]
    for path in paths:
        whole = Path(os.path.abspath(path))
        if not whole.is_relative_to(Path.cwd()):
            raise AgentError("review.outside", path=path)
        changed = any(Path(change.path).absolute().is_relative_to(whole) for change in changes)
        if not changed and not os.path.lexists(path):
            raise AgentError("review.unknown", path=path)
    return sorted(changes, key=lambda change: change.path)


def _git(*arguments: str, accept: Sequence[int] = (0,)) -> bytes:
    try:
        done = subprocess.run([*_GIT, *arguments], capture_output=True, stdin=subprocess.DEVNULL, check=False)
    except FileNotFoundError:
        raise AgentError("review.no_git") from None
    if done.returncode not in accept:
        raise AgentError("review.git", detail=one_line(os.fsdecode(done.stderr).partition("\n")[0]))
    return done.stdout


def _is_range(argument: str) -> bool:
    try:
        return not argument.startswith("-") and argument != ".." and bool(_git("rev-parse", argument, "--"))
    except AgentError:
        return False


def _head() -> str:
    """HEAD, or the empty tree if there is no commit yet."""
    return "HEAD" if _is_range("HEAD") else _git("hash-object", "-t", "tree", "--stdin").decode().strip()


def _untracked(path: str) -> Change:
    if path.endswith("/"):
        return Change(path, "added", obstacle="repository")
    try:
        if os.lstat(path).st_size > _LARGEST_NEW_FILE:
            return Change(path, "added", obstacle="too_large")
        if os.path.islink(path):  # git would take a link to a folder for the folder
            return Change(path, "added", f"@@ -0,0 +1 @@ symbolic link\n+{os.readlink(path)}\n")
        (change,) = _read(_git(*_DIFF, "--no-index", "--", "/dev/null", f"./{path}", accept=(0, 1)))
    except (OSError, AgentError, ValueError):
        return Change(path, "added", obstacle="unreadable")
    return replace(change, path=path)


def _read(patch: bytes) -> list[Change]:
    """Every line of content has a sign in front, so none can pass for a header."""
    if re.search(rb"(?m)^diff --(cc|combined) ", patch):
        raise AgentError("review.merge")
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
