"""How one request follows another.

Most clients only append. Others add a note for one request and drop it in the next, or send a side
request, so what comes after the last model turn is allowed to change. A few edit the history itself.
"""

from __future__ import annotations

from msgspec import Struct

from backfold.core.transcript import Transcript

_TURNS = 8  # how many model turns may come between two requests
EDITED_TURNS = 3  # the same, where the history before them was edited


class Succession(Struct, frozen=True):
    turns: int  # model turns since the earlier request; 0 for a retry or a side request
    whole: bool  # the earlier request is a prefix of this one
    edited: bool  # something changed before the earlier request's last model turn


class Fingerprint(Struct, frozen=True, array_like=True):
    """What is kept of a request to recognise the next one. It holds no text."""

    length: int
    key: bytes
    settled: int  # messages up to the end of its last model turn
    settled_key: bytes
    turn: bytes  # the key of that turn's last message alone
    opening: bytes  # the key of its first message that is not the system's

    @classmethod
    def of(cls, transcript: Transcript) -> Fingerprint:
        settled, keys = turn_ends(transcript, 1)[0], transcript.keys
        turn, opening = (
            transcript.entries[end - 1].key if end else b"" for end in (settled, opened(transcript))
        )
        return cls(len(transcript), keys[-1], settled, keys[settled], turn, opening)

    def followed_by(self, transcript: Transcript) -> Succession | None:
        if transcript.has(self.settled, self.settled_key):
            turns = sum(end > self.settled for end in turn_ends(transcript, _TURNS, self.settled))
            return Succession(turns, transcript.has(self.length, self.key), edited=False)
        for turns, end in enumerate(turn_ends(transcript, EDITED_TURNS + 1)):
            if turns and self.turn != self.opening and transcript.entries[end - 1].key == self.turn:
                return Succession(turns, whole=False, edited=True)
        return None

    def edit_in(self, later: Fingerprint) -> str:
        """What the client did to its history, as an event's reason."""
        if later.length <= self.length:
            return "drops_rounds"
        return "edits_history" if later.opening == self.opening else "edits_opening"


def turn_ends(transcript: Transcript, most: int = _TURNS, after: int = 0) -> list[int]:
    """Where the last answered model turns end, the newest first. The opening message counts as one."""
    entries, first = transcript.entries, opened(transcript)
    ends: list[int] = []
    for end in range(len(entries) - 1, max(first, after), -1):
        if entries[end - 1].message.role == "model" != entries[end].message.role:
            ends.append(end)
            if len(ends) == most:
                return ends
    return [*ends, first]


def opened(transcript: Transcript) -> int:
    """Where the first message that is not the system's ends."""
    roles = (entry.message.role for entry in transcript.entries)
    return next((end for end, role in enumerate(roles, 1) if role != "system"), len(transcript))
