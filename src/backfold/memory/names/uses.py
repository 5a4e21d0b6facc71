"""What is counted about a name."""

from __future__ import annotations

from typing import NamedTuple


class Use(NamedTuple):
    """How a name was used, in one part or in all. Whole numbers are stored exactly, and in few bytes."""

    calls: int = 0  # calls that had it
    aimed: int = 0  # those that had it in a short argument, such as a path or a command
    mentions: int = 0  # other parts that had it
    repeats: int = 0  # further occurrences in the same part
    salience: int = 0  # one of few names in a part stands out more than one of hundreds
    last: int = 0  # the clock when it was last seen

    def then(self, later: Use, clock: int) -> Use:
        return Use(
            self.calls + later.calls,
            self.aimed + later.aimed,
            self.mentions + later.mentions,
            self.repeats + later.repeats,
            max(self.salience, later.salience),
            clock,
        )


def salience_among(names: int) -> int:
    return max(0, 12 - (names + 3).bit_length())
