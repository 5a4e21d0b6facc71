"""How one request follows another.

Most clients only append. Others add a note for one request and drop it in the next, or send a side
request, so what comes after the last model turn is allowed to change. A few edit the history itself.
"""

from __future__ import annotations

from functools import cached_property
from hashlib import sha256
from itertools import pairwise

from msgspec import Struct

from backfold.transcript.transcript import Transcript

_TURNS = 32  # how many model turns may come between two requests
_COMMON = 80  # characters; a shorter reply, such as "Done.", occurs in many conversations


class Succession(Struct, frozen=True):
    turns: int  # of the model, since the earlier request. 0 for a retry or a side request
    whole: bool  # the earlier request is a prefix of this one
    edited: bool  # something changed before the end of the earlier request's last model turn


class Fingerprint(Struct, frozen=True, array_like=True):
    """What is kept of a request to recognise the next one. It holds no text."""

    length: int
    key: bytes
    settled: int  # messages up to the end of its last model turn
    settled_key: bytes
    round: bytes  # a hash of its last round but one, which edits elsewhere leave alone
    opening: bytes  # the key of its first message that is not the system's

    @classmethod
    def of(cls, transcript: Transcript) -> Fingerprint:
        ends, first, keys = turn_ends(transcript, 3), opened(transcript), transcript.keys
        round = _hash_of_round(transcript, *ends[1:]) if len(ends) == 3 else b""
        opening = transcript.entries[first - 1].key if first else b""
        return cls(len(transcript), keys[-1], ends[0], keys[ends[0]], round, opening)

    def followed_by(self, later: Recent) -> Succession | None:
        transcript = later.transcript
        if transcript.has(self.settled, self.settled_key):
            turns = sum(end > self.settled for end in turn_ends(transcript, _TURNS, self.settled))
            return Succession(turns, transcript.has(self.length, self.key), edited=False)
        if self.round in later.rounds:
            return Succession(later.rounds.index(self.round), whole=False, edited=True)
        return None

    def edit_in(self, later: Fingerprint) -> str:
        """What the client did to its history, as an event's reason."""
        if later.settled <= self.settled:
            return "drops_rounds"
        return "edits_history" if later.opening == self.opening else "edits_opening"


class Recent:
    """A request's last rounds. They are worked out only if it does not simply extend an earlier request."""

    def __init__(self, transcript: Transcript) -> None:
        self.transcript = transcript

    @cached_property
    def ends(self) -> list[int]:
        return turn_ends(self.transcript, _TURNS)

    @cached_property
    def rounds(self) -> list[bytes]:
        """Their hashes, from the last but one backwards."""
        return [_hash_of_round(self.transcript, end, before) for end, before in pairwise(self.ends[1:])]


def turn_ends(transcript: Transcript, most: int, after: int = 0) -> list[int]:
    """Where the last answered model turns end, the newest first. The opening message counts as one."""
    entries, first = transcript.entries, opened(transcript)
    ends: list[int] = []
    for end in range(len(entries) - 1, max(first, after), -1):
        if entries[end - 1].message.role == "model" != entries[end].message.role:
            ends.append(end)
            if len(ends) == most:
                return ends
    return [*ends, first]


def _hash_of_round(transcript: Transcript, end: int, before: int) -> bytes:
    """A hash of a model turn and the one before. Its answer is added if the turn is as common as "Done."."""
    earlier, turn, answer = (transcript.entries[index] for index in (before - 1, end - 1, end))
    common = all(part.kind != "call" and len(part.text) < _COMMON for part in turn.message.parts)
    return sha256(earlier.key + turn.key + (answer.key if common else b"")).digest()


def opened(transcript: Transcript) -> int:
    """Where the first message that is not the system's ends."""
    roles = (entry.message.role for entry in transcript.entries)
    return next((end for end, role in enumerate(roles, 1) if role != "system"), len(transcript))
