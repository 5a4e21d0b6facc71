"""A diff as the model reads it: with line numbers, in parts that leave room to work."""

from __future__ import annotations

import re

from backfold.agents.errors import AgentError
from backfold.agents.review.changes import Change
from backfold.transcript.counting import estimate

_SHARE = 0.25  # of the budget; a part is frozen, so no fold makes it smaller
_MOST_PARTS = 20


def split(change: Change, budget: int) -> list[str]:
    """Whole hunks where they fit. A larger one, such as a long new file, is cut between lines."""
    room = int(budget * _SHARE)
    if estimate(change.hunks) > room * _MOST_PARTS:
        raise AgentError("reason.too_large")
    parts: list[list[str]] = [[]]
    used = 0
    for hunk in _numbered(change):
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
    numbers = (line.partition("\t")[0] for hunk in _numbered(change)[-1:] for line in hunk)
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def _numbered(change: Change) -> list[list[str]]:
    """Numbers are those of the new file, or of the old one if it was deleted."""
    deleted = change.kind == "deleted"
    hunks: list[list[str]] = []
    number = 0
    for line in change.hunks.removesuffix("\n").split("\n"):
        if header := re.match(r"@@ -(\d+)\S* \+(\d+)", line):
            number = int(header[1 if deleted else 2])
            hunks.append([line])
        elif line.startswith((" ", "-" if deleted else "+")):
            hunks[-1].append(f"{number}\t{line}")
            number += 1
        else:
            hunks[-1].append(f"\t{line}")
    return hunks
