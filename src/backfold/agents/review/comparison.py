"""What a review compares with what, worked out from its arguments."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from backfold.agents.errors import AgentError
from backfold.agents.review.git import git, git_fields, git_line

INDEX, WORKING_TREE = "index", "working_tree"


@dataclass(frozen=True)
class Revision:
    id: str  # an object's, or INDEX or WORKING_TREE
    name: str = ""  # as the user wrote it


@dataclass(frozen=True)
class Comparison:
    base: Revision | None  # None before the first commit
    head: Revision
    paths: tuple[str, ...] = ()
    untracked: bool = False  # whether untracked files count as changes

    @property
    def is_committed(self) -> bool:
        return self.head.id not in (INDEX, WORKING_TREE)

    @property
    def sides(self) -> tuple[str, ...]:
        """The arguments of `git diff`."""
        base = self.base.id if self.base else git_line("hash-object", "-t", "tree", "--stdin")
        return {INDEX: ("--cached", base), WORKING_TREE: (base,)}.get(self.head.id, (base, self.head.id))

    def commits(self) -> tuple[int, int]:
        """How many commits only the base has, and how many only the head."""
        if not (span := self._span("...")):
            return 0, 0
        behind, ahead = git_line("rev-list", "--count", "--left-right", span, "--").split()
        return int(behind), int(ahead)

    def messages(self, most: int) -> list[str]:
        """Those of the commits under review, the newest first."""
        plain = (
            "--no-show-signature",
            "--no-follow",
            "--encoding=UTF-8",
            "--format=%B",
            f"--max-count={most}",
        )
        span = self._span("..")
        return [text.strip() for text in git_fields("log", "-z", *plain, span, "--")] if span else []

    def _span(self, dots: str) -> str | None:
        head = commit_id(self.head.id if self.is_committed else "HEAD")
        if self.base is None:
            return head
        base = commit_id(self.base.id)
        return f"{base}{dots}{head}" if base and head else None


def compare(arguments: Sequence[str], commit: str | None, staged: bool) -> Comparison:
    """Leading arguments are revisions if git knows them as such, and the others are paths."""
    rest = list(arguments)
    if commit is not None:
        found = _one_commit(commit)
    elif rest and (ids := _parsed(rest[0])):
        found = _named(rest.pop(0), ids)
        if found.base and not found.is_committed and rest and (second := _second(rest[0], found.base)):
            found = Comparison(found.base, Revision(second, rest.pop(0)))
    else:
        head = commit_id("HEAD")
        found = Comparison(Revision(head, "HEAD") if head else None, Revision(WORKING_TREE), untracked=True)
    if staged:
        if found.is_committed:
            raise AgentError("review.staged_range")
        if git("ls-files", "--unmerged"):  # git leaves them out of the diff
            raise AgentError("review.unmerged")
        found = Comparison(found.base, Revision(INDEX))
    for path in rest:
        if not Path(os.path.abspath(path)).is_relative_to(Path.cwd()):
            raise AgentError("review.outside", path=path)
    return replace(found, paths=tuple(rest))


def commit_id(name: str) -> str | None:
    # In two steps, since a suffix would become part of a name such as ":/fix".
    ids = _parsed(name)
    peeled = _parsed(f"{ids[0]}^{{commit}}") if len(ids) == 1 and not ids[0].startswith("^") else []
    return peeled[0] if peeled else None


def _parsed(argument: str) -> list[str]:
    """The objects that it names. A range's excluded ends have a caret in front."""
    if argument.startswith("-") or argument == "..":
        return []
    try:
        return git_line("rev-parse", argument, "--").split()[:-1]
    except AgentError:
        return []


def _named(argument: str, ids: list[str]) -> Comparison:
    if argument.endswith("^!"):
        return _one_commit(argument.removesuffix("^!"))
    ends = [commit_id(id.lstrip("^")) or id.lstrip("^") for id in ids]
    for end in ends:  # git takes any whole id for a name, even of an object that it lacks
        if not _parsed(f"{end}^{{tree}}"):
            raise AgentError("review.no_commit", name=end)
    excluded = [end for end, id in zip(ends, ids, strict=True) if id.startswith("^")]
    if len(ids) == 1 and not excluded:
        return Comparison(Revision(ends[0], argument), Revision(WORKING_TREE))
    left, dots, right = re.split(r"(\.\.\.?)", argument, maxsplit=1) if ".." in argument else ("", "", "")
    if dots == "..." and not excluded:
        raise AgentError("review.no_ancestor", range=argument)
    if not excluded or len(ids) == len(excluded):
        raise AgentError("review.merge", range=argument)
    base = Revision(excluded[0], (left or "HEAD") if dots == ".." else "")
    return Comparison(base, Revision(ends[0], (right or "HEAD") if dots else ""))


def _second(argument: str, base: Revision) -> str | None:
    """A branch with the name of a path stands for the path."""
    found = None if os.path.lexists(argument) else commit_id(argument)
    return None if found is None or _parsed(f"{base.id}:./{argument}") else found


def _one_commit(name: str) -> Comparison:
    if not (id := commit_id(name)):
        raise AgentError("review.no_commit", name=name)
    # The object itself is read, since a shallow clone's oldest commit passes for a first one elsewhere.
    header = git("cat-file", "commit", id).partition(b"\n\n")[0]
    parent = re.search(r"(?m)^parent (\w+)$", header.decode("ascii", "replace"))
    if parent and not commit_id(parent[1]):
        raise AgentError("review.shallow", name=name)
    return Comparison(Revision(parent[1]) if parent else None, Revision(id, name))
