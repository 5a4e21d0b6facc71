"""A changed file's diff, on its way from git to the model.

`find_changes` reads what git says has changed under the working folder. `masked_diff` masks a change's
secrets, and notes the lines at which it adds one. `split` numbers its lines, and cuts it into parts.
"""

from __future__ import annotations

import codecs
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from backfold.agents.display import AgentError
from backfold.agents.review.git import Comparison, git, git_fields, git_line
from backfold.agents.secrets.masking import MASK, find_secrets, mask, masked
from backfold.transcript.counting import estimate

_LARGEST_NEW_FILE = 16 << 20
# The user's settings must change neither what a patch looks like nor what program makes it.
DIFF = (
    *("diff", "--no-color", "--no-ext-diff", "--no-textconv", "--no-prefix", "--submodule=short", "-U3"),
    "--ignore-submodules=untracked",  # Otherwise a line in .gitmodules could hide a submodule's change.
)
UNTRACKED = ("ls-files", "-z", "--others", "--exclude-standard")
_HEADER = re.compile(r"@@ -(\d+)\S* \+(\d+)\S* @@ ?")
_PART_SHARE = 0.25  # A part takes only this much of the budget, since no fold can make it smaller.
_MOST_PARTS = 20


@dataclass(frozen=True)
class Change:
    path: str
    kind: str  # "added", "modified", "deleted" or "renamed"
    hunks: str = ""
    old_path: str | None = None
    obstacle: str | None = None  # why there are no hunks
    is_exempt: bool = False  # whether the review is complete without this file
    secret_lines: tuple[int, ...] = ()  # where it adds a secret


def find_changes(comparison: Comparison, is_skipped: Callable[[str], bool]) -> list[Change]:
    """An untracked file is not read if `is_skipped` says so of its name, since there can be thousands."""
    paths = comparison.paths
    changes = read_patch(git(*DIFF, "-M", "--relative", *comparison.sides, "--", *paths))
    if comparison.untracked:
        names = git_fields(*UNTRACKED, "--", *paths)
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
    if comparison.untracked:
        top = git_line("rev-parse", "--show-cdup") or "."
        names += git_fields(*UNTRACKED, "--full-name", "--", top)
    return names


def _untracked(path: str) -> Change:
    if path.endswith("/"):
        return Change(path, "added", obstacle="repository")
    try:
        if os.lstat(path).st_size > _LARGEST_NEW_FILE:
            return Change(path, "added", obstacle="too_large")
        if os.path.islink(path):  # Git would follow a link to a folder.
            return Change(path, "added", f"@@ -0,0 +1 @@ symbolic link\n+{os.readlink(path)}\n")
        (change,) = read_patch(git(*DIFF, "--no-index", "--", "/dev/null", f"./{path}", accept=(0, 1)))
    except (OSError, AgentError, ValueError):
        return Change(path, "added", obstacle="unreadable")
    return replace(change, path=path)


def read_patch(patch: bytes) -> list[Change]:
    """The changes in a patch. No line of content can pass for a header, since each has a sign in front."""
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
        if path in changes:  # A file that became a link, or the reverse, is a deletion and then an addition.
            kind, text = "modified", changes[path].hunks + text
        obstacle = None
        if not text:
            obstacle = "binary" if b"\nBinary files " in header else "no_text"
        changes[path] = Change(path, kind, text, old_path, obstacle)
    return list(changes.values())


def _name(written: bytes) -> str:
    return os.fsdecode(codecs.escape_decode(written[1:-1])[0] if written.startswith(b'"') else written)


def masked_diff(change: Change, before: str, after: str) -> Change:
    """Each side is masked whole, since a hunk may start in the middle of a secret, such as a private key."""
    old, new = _Side(before, change.old_path or change.path), _Side(after, change.path)
    lines: list[str] = []
    secret_lines: list[int] = []
    for line, old_number, new_number in _numbered(change.hunks):
        sign, text = line[:1], line[1:]
        if header := _HEADER.match(line):
            # Git ends a header with the start of an earlier line, which it may cut in the middle of a secret.
            heading = line[header.end() :]
            is_safe = not old.starts_a_secret_line(heading) and masked(heading, change.path) == heading
            lines.append(line if is_safe else header[0].rstrip())
        elif sign == "+":
            lines.append(sign + new.masked_line(text, new_number))
            if not new.secrets_at(text, new_number) <= old.secrets:
                secret_lines.append(new_number)
        elif sign == "-":
            lines.append(sign + old.masked_line(text, old_number))
        elif sign == " ":
            shown = new.masked_line(text, new_number)
            if shown == text:  # It may be that only the old file shows that this line holds a secret.
                shown = old.masked_line(text, old_number)
            lines.append(sign + shown)
        else:
            lines.append(line)
    # The lines of one private key make one finding.
    first_lines = tuple(number for number in secret_lines if number not in new.continued)
    return replace(change, hunks="\n".join(lines), secret_lines=first_lines or tuple(secret_lines[:1]))


def added_lines(hunks: str) -> list[int]:
    return [number for line, _, number in _numbered(hunks) if line.startswith("+")]


def _numbered(hunks: str) -> Iterator[tuple[str, int, int]]:
    """Each line, with its number in the old file and in the new one."""
    old = new = 0
    for line in hunks.split("\n"):
        if header := _HEADER.match(line):
            old, new = int(header[1]), int(header[2])
        yield line, old, new
        if line.startswith((" ", "-")):
            old += 1
        if line.startswith((" ", "+")):
            new += 1


class _Side:
    """The file before the change, or after it."""

    def __init__(self, text: str, name: str) -> None:
        spans = find_secrets(text, name)
        self._name, self._lines, self._masked = name, text.split("\n"), mask(text, spans).split("\n")
        self._by_line: dict[int, set[str]] = {}
        number, counted = 1, 0
        for start, end in spans:
            number, counted = number + text.count("\n", counted, start), start
            self._by_line.setdefault(number, set()).add(text[start:end])
        self.secrets = {text[start:end] for start, end in spans}
        self._secret_lines = sorted(self._lines[number - 1] for number in self._by_line)
        # These lines hold nothing but more of the secret above them.
        self.continued = {
            number
            for number in self._by_line
            if number - 1 in self._by_line
            and not re.search(r"\w", self._masked[number - 1].replace(MASK, ""))
        }

    def starts_a_secret_line(self, start: str) -> bool:
        at = bisect_left(self._secret_lines, start)
        return any(line.startswith(start) for line in self._secret_lines[at : at + 1])

    def masked_line(self, text: str, number: int) -> str:
        if not self._has(text, number):
            return masked(text, self._name)
        return self._masked[number - 1] if number in self._by_line else text

    def secrets_at(self, text: str, number: int) -> set[str]:
        if self._has(text, number):
            return self._by_line.get(number, set())
        return {text[start:end] for start, end in find_secrets(text, self._name)}

    def _has(self, text: str, number: int) -> bool:
        """False if git converted the file for the diff, or if it has been written to since."""
        return 0 < number <= len(self._lines) and self._lines[number - 1].rstrip("\r") == text.rstrip("\r")


def split(change: Change, budget: int) -> list[str]:
    """The diff in parts that leave the model room to work. Only a hunk too large for a part is cut."""
    room = int(budget * _PART_SHARE)
    if estimate(change.hunks) > room * _MOST_PARTS:
        raise AgentError("reason.too_large")
    parts: list[list[str]] = [[]]
    used = 0
    for hunk in _shown_hunks(change):
        costs = [estimate(line) + 1 for line in hunk]
        if max(costs) > room:
            raise AgentError("reason.long_line")
        if sum(costs) <= room:
            hunk, costs = ["\n".join(hunk)], [sum(costs)]
        for text, cost in zip(hunk, costs, strict=True):
            if used + cost > room:
                parts.append([])
                used = 0
            parts[-1].append(text)
            used += cost
    if len(parts) > _MOST_PARTS:
        raise AgentError("reason.too_large")
    return ["\n".join(part) for part in parts]


def last_line(change: Change) -> int:
    """The highest line number that the model is shown."""
    numbers = (line.partition("\t")[0] for hunk in _shown_hunks(change)[-1:] for line in hunk)
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def _shown_hunks(change: Change) -> list[list[str]]:
    """Each hunk's lines, with their numbers in the new file, or in the old one if it was deleted."""
    hunks: list[list[str]] = []
    for line, old_number, new_number in _numbered(change.hunks.removesuffix("\n")):
        sign, number = ("-", old_number) if change.kind == "deleted" else ("+", new_number)
        if _HEADER.match(line):
            hunks.append([line])
        elif line.startswith((" ", sign)):
            hunks[-1].append(f"{number}\t{line}")
        else:
            hunks[-1].append(f"\t{line}")
    return hunks
