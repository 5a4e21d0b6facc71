"""Calls git, and works out from the command's arguments which two revisions a review compares.

`git` runs every short command. `compare` reads the arguments as git would, and gives a `Comparison`.
"""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from backfold.agents.display import AgentError
from backfold.text import one_line

INDEX, WORKING_TREE = "index", "working_tree"  # These are the two revisions that are not commits.

# The user's settings must not change what a patch looks like.
_SETTINGS = ("-c", "diff.suppressBlankEmpty=false", "-c", "diff.relative=false")
_GIT = ("git", "--no-optional-locks", "--literal-pathspecs", *_SETTINGS)


def git(
    *arguments: str,
    accept: Sequence[int] = (0,),
    given: bytes = b"",
    folder: Path | None = None,
    index: str | None = None,
) -> bytes:
    """`accept` lists the exit codes of success, `given` is the input, and `index` replaces git's own."""
    environment = os.environ | {"LC_ALL": "C"}  # Errors are recognised by their English words.
    if index:
        environment["GIT_INDEX_FILE"] = index
    try:
        done = subprocess.run(
            [*_GIT, *arguments], capture_output=True, input=given, cwd=folder, env=environment, check=False
        )
    except FileNotFoundError:
        raise AgentError("review.no_git") from None
    if done.returncode not in accept:
        if b"not a git repository" in done.stderr:
            raise AgentError("review.no_repository")
        raise AgentError("review.git", detail=one_line(os.fsdecode(done.stderr), 500))
    return done.stdout


def git_line(*arguments: str) -> str:
    return os.fsdecode(git(*arguments)).removesuffix("\n")


def git_fields(
    *arguments: str, given: bytes = b"", folder: Path | None = None, index: str | None = None
) -> list[str]:
    """The output of a command that was given `-z`."""
    return os.fsdecode(git(*arguments, given=given, folder=folder, index=index)).split("\0")[:-1]


def object_start(id: str, most: int) -> bytes:
    """The first `most` bytes of a file that git holds. The rest of it is not read."""
    pipe = subprocess.PIPE
    with subprocess.Popen([*_GIT, "cat-file", "blob", id], stdout=pipe, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        data = process.stdout.read(most)
        if len(data) < most and process.wait():
            raise AgentError("review.git", detail=f"cannot read the object {id}")
        return data


def object_starts(ids: Iterable[str], most: int) -> Iterator[bytes]:
    """`object_start` for many objects, from one process. An object that git lacks gives nothing."""
    pipe = subprocess.PIPE
    with subprocess.Popen([*_GIT, "cat-file", "--batch"], stdin=pipe, stdout=pipe) as process:
        assert process.stdin and process.stdout
        for id in ids:
            process.stdin.write(f"{id}\n".encode())
            process.stdin.flush()
            size = process.stdout.readline().rpartition(b" ")[2].strip()
            if not size.isdigit():
                yield b""
                continue
            data = process.stdout.read(min(int(size), most))
            end = int(size) + 1  # The object's rest is skipped, and so is the newline after it.
            for at in range(len(data), end, most):
                process.stdout.read(min(end - at, most))
            yield data


@dataclass(frozen=True)
class Revision:
    id: str  # an object's id, INDEX or WORKING_TREE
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
        if self.head.id == INDEX:
            return "--cached", base
        if self.head.id == WORKING_TREE:
            return (base,)
        return base, self.head.id

    @cached_property
    def commits(self) -> tuple[int, int]:
        """How many commits only the base has, and how many only the head."""
        if not (span := self._span("...")):
            return 0, 0
        behind, ahead = git_line("rev-list", "--count", "--left-right", span, "--").split()
        return int(behind), int(ahead)

    def messages(self, most: int) -> list[str]:
        """The messages of the commits under review, the newest first."""
        if not (span := self._span("..")):
            return []
        plain = ("--no-show-signature", "--no-follow", "--encoding=UTF-8", "--format=%B")
        return [text.strip() for text in git_fields("log", "-z", *plain, f"--max-count={most}", span, "--")]

    def _span(self, dots: str) -> str | None:
        """The commits between the two sides, as a range for git. There is none unless both are commits."""
        head = _commit_id(self.head.id if self.is_committed else "HEAD")
        if self.base is None:
            return head
        base = _commit_id(self.base.id)
        return f"{base}{dots}{head}" if base and head else None


def compare(arguments: Sequence[str], commit: str | None, staged: bool) -> Comparison:
    """Leading arguments are revisions if git knows them as such, and the others are paths."""
    rest = list(arguments)
    if commit is not None:
        found = _one_commit(commit)
    elif rest and (ids := _object_ids(rest[0])):
        found = _named(rest.pop(0), ids)
        base = None if found.is_committed else found.base  # A range takes no second revision.
        if base and rest and (second := _second_revision(rest[0], base)):
            found = Comparison(base, Revision(second, rest.pop(0)))
    else:
        head = _commit_id("HEAD")
        found = Comparison(Revision(head, "HEAD") if head else None, Revision(WORKING_TREE), untracked=True)
    if staged:
        if found.is_committed:
            raise AgentError("review.staged_range")
        if git("ls-files", "--unmerged"):  # Files with conflicts would be missing from the diff.
            raise AgentError("review.unmerged")
        found = Comparison(found.base, Revision(INDEX))
    for path in rest:
        if not Path(os.path.abspath(path)).is_relative_to(Path.cwd()):
            raise AgentError("review.outside", path=path)
    return replace(found, paths=tuple(rest))


def _commit_id(name: str) -> str | None:
    # The name is resolved before it is peeled, since a suffix would become part of a name such as ":/fix".
    ids = _object_ids(name)
    if len(ids) != 1 or ids[0].startswith("^"):
        return None
    peeled = _object_ids(f"{ids[0]}^{{commit}}")
    return peeled[0] if peeled else None


def _object_ids(argument: str) -> list[str]:
    """The objects that an argument names. A range's excluded ends have a caret in front."""
    if argument.startswith("-") or argument == "..":
        return []
    try:
        return git_line("rev-parse", argument, "--").split()[:-1]
    except AgentError:
        return []


def _named(argument: str, ids: list[str]) -> Comparison:
    """The comparison that one revision or one range stands for."""
    if argument.endswith("^!"):
        return _one_commit(argument.removesuffix("^!"))
    ends = [_commit_id(id.lstrip("^")) or id.lstrip("^") for id in ids]
    for end in ends:  # Git accepts any whole id as a name, even if it lacks that object.
        if not _object_ids(f"{end}^{{tree}}"):
            raise AgentError("review.no_commit", name=end)
    excluded = [end for end, id in zip(ends, ids, strict=True) if id.startswith("^")]
    if len(ids) == 1 and not excluded:
        return Comparison(Revision(ends[0], argument), Revision(WORKING_TREE))
    left = dots = right = ""
    if ".." in argument:
        left, dots, right = re.split(r"(\.\.\.?)", argument, maxsplit=1)
    if dots == "..." and not excluded:
        raise AgentError("review.no_ancestor", range=argument)
    if not excluded or len(ids) == len(excluded):
        raise AgentError("review.merge", range=argument)
    base_name = (left or "HEAD") if dots == ".." else ""  # With three dots, the base is a common ancestor.
    head_name = (right or "HEAD") if dots else ""
    return Comparison(Revision(excluded[0], base_name), Revision(ends[0], head_name))


def _second_revision(argument: str, base: Revision) -> str | None:
    """The commit that a second argument names, unless it is also a path, either now or in the base."""
    if os.path.lexists(argument) or _object_ids(f"{base.id}:./{argument}"):
        return None
    return _commit_id(argument)


def _one_commit(name: str) -> Comparison:
    if not (id := _commit_id(name)):
        raise AgentError("review.no_commit", name=name)
    # The parent is read from the object, since other commands hide it in a shallow clone's oldest commit.
    header = git("cat-file", "commit", id).partition(b"\n\n")[0]
    parent = re.search(r"(?m)^parent (\w+)$", header.decode("ascii", "replace"))
    if parent and not _commit_id(parent[1]):
        raise AgentError("review.shallow", name=name)
    return Comparison(Revision(parent[1]) if parent else None, Revision(id, name))
