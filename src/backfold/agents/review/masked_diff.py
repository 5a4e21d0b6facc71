"""A diff with its secrets masked, and the lines at which it adds one."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from backfold.agents.review.changes import Change
from backfold.agents.secrets.masking import MASK, find_secrets, mask, masked

_HEADER = re.compile(r"@@ -(\d+)\S* \+(\d+)\S* @@ ?")


def masked_diff(change: Change, before: str, after: str) -> Change:
    """Each side is masked whole, since a hunk may start in the middle of a secret, such as a private key."""
    old, new = _Side(before, change.old_path or change.path), _Side(after, change.path)
    lines: list[str] = []
    secret_lines: list[int] = []
    for line, old_number, new_number in _numbered(change.hunks):
        sign, text = line[:1], line[1:]
        if header := _HEADER.match(line):
            # git adds the start of an earlier line, which it may cut in the middle of a secret.
            heading = line[header.end() :]
            is_safe = not old.starts_a_secret_line(heading) and masked(heading, change.path) == heading
            lines.append(line if is_safe else header[0].rstrip())
        elif sign == "+":
            lines.append(sign + new.masked_line(text, new_number))
            if not new.secrets_at(text, new_number) <= old.secrets:
                secret_lines.append(new_number)
        elif sign == "-":
            lines.append(sign + old.masked_line(text, old_number))
        elif sign == " ":  # Either side may be the one that tells that it is a secret.
            shown = new.masked_line(text, new_number)
            lines.append(sign + (old.masked_line(text, old_number) if shown == text else shown))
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
        # Lines that hold nothing but more of the secret above them.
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
