"""Whose conversation a request is, where many users share one key.

Keys leave out system text, reasoning and the like, so that a time in a system prompt costs no summary.
That *unkeyed* text can be private, so equal keys do not prove that two requests have one speaker.
Two rules keep users apart:

1. A conversation is one line of requests. Each follows the one before, and holds all that is stored of it.
   Any other request starts a new conversation. `continued` decides this.
2. A new conversation may take over another's folds, but only those made from text that it sent too, or
   from a prefix that holds a reply which was relayed to that other. `Seals` decides this.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property
from hashlib import sha256
from itertools import accumulate, takewhile

from msgspec import Struct

from backfold.core.request import Request
from backfold.core.succession import Fingerprint, Succession
from backfold.core.transcript import Transcript, within
from backfold.formats.message import Part

# A shorter call id or reply proves nothing, since two users may well get the same one.
_LEAST_ID, _LEAST_TEXT = 16, 80
_SCRIPTED = 5  # model turns; an application's scripted opening is taken to be shorter
_FORKS = 2  # after starting this many conversations in a row, a line of requests is kept as one


class Tip(Struct, array_like=True):
    """A conversation's latest request, and what is known about who sent it."""

    conversation: str
    birth: bytes  # random; it tells a conversation from a deleted one that had its id
    last: Fingerprint
    unkeyed: bytes  # a hash of the system text, and of the unkeyed text up to `last.settled`
    user: bytes  # a hash of the request's user field
    requests: int = 1
    turns: int = 0  # requests that brought a new model turn
    forks: int = 0
    proven: int = 0  # messages up to the end of the first relayed reply; 0 while none has come back
    derived: tuple[int, bytes] = (0, b"")  # the longest prefix that is stored or being summarized
    replies: tuple[bytes, ...] = ()  # the `witnesses` of the replies that were relayed to this request


class Follower(Struct, frozen=True):
    """How a request compares with a tip that it may follow."""

    tip: Tip
    succession: Succession
    same_text: bool
    same_user: bool
    proven: int
    holds_derived: bool
    extends: bool  # it has more messages than the tip
    drops_tail: bool  # the model's reply stands where the tip's last messages stood

    @property
    def rank(self) -> tuple[int, ...]:
        how = self.succession
        evidence = self.same_user, self.same_text, bool(self.proven)
        return (not how.edited, how.turns <= 1, *evidence, how.turns == 1, how.whole, self.tip.last.settled)


def follower(tip: Tip, request: Request, user: bytes) -> Follower | None:
    transcript, last = request.transcript, tip.last
    succession = last.followed_by(transcript)
    if succession is None:
        return None
    reply = (*within(transcript.starts, last.settled, len(transcript)), len(transcript))[0]
    return Follower(
        tip,
        succession,
        same_text=not succession.edited and unkeyed(request, last.settled) == tip.unkeyed,
        same_user=user == tip.user,
        proven=0 if succession.edited else tip.proven or _end_of_relayed(transcript, reply, tip.replies),
        holds_derived=transcript.has(*tip.derived),
        extends=len(transcript) > last.length,
        drops_tail=reply < last.length,
    )


def predecessor(followers: Iterable[Follower]) -> Follower | None:
    """The best match, or None if two are equally good, since the request could then be either's."""
    best, second, *_ = *sorted(followers, key=lambda one: one.rank, reverse=True), None, None
    return None if best and second and best.rank == second.rank else best


def continued(found: Follower) -> bool:
    """Whether the request belongs to the conversation that it follows."""
    tip, how = found.tip, found.succession
    if how.turns == 1 and tip.forks >= _FORKS:  # such as a client that edits its history on every turn
        return True
    if how.edited or not found.holds_derived:
        return False
    if how.turns and not tip.turns and tip.requests > 1:
        return False  # several users may have sent that opening, and each was given its id
    if found.proven:
        return found.same_user or found.same_text  # some clients put a new id in the user field on each run
    if not found.same_user:
        return False
    if not how.turns:  # a retry, or else a side request
        return found.same_text and (tip.turns >= 2 or (how.whole and not found.extends))
    if not (tip.turns or how.whole or found.drops_tail):
        return False  # it shares only examples with that opening
    if found.same_text:
        return True
    # The unkeyed text has changed, and no relayed reply has come back. It may be the time in a system
    # prompt, or another user at the same point of a script, who must not get what was made from this text.
    return how.turns == 1 and not tip.replies and (not tip.derived[0] or tip.turns >= _SCRIPTED)


def next_tip(id: str, birth: bytes, request: Request, user: bytes, found: Follower | None, same: bool) -> Tip:
    last = Fingerprint.of(request.transcript)
    tip = Tip(id, birth, last, unkeyed(request, last.settled), user)
    if found and same:
        before, moved = found.tip, bool(found.succession.turns)
        tip.birth, tip.requests, tip.turns = before.birth, before.requests + 1, before.turns + moved
        tip.forks, tip.proven, tip.replies = before.forks, found.proven, () if moved else before.replies
        tip.derived = before.derived if found.holds_derived else tip.derived
    elif found and found.succession.turns:
        tip.forks = found.tip.forks + 1
    return tip


def users(user: bytes, found: Follower | None) -> list[bytes]:
    """The request's user field, and the one that it had before if it resumes a conversation under another."""
    resumes = found and not found.succession.edited and (found.succession.turns or found.tip.turns)
    return [user, found.tip.user] if found and resumes else [user]


def witnesses(reply: Sequence[Part]) -> tuple[bytes, ...]:
    """Hashes that recognise this reply when its client sends it back: of a call id, and of its text."""
    text = "".join(part.text for part in reply if part.kind == "text")
    start = "".join(text.lstrip()[: 5 * _LEAST_TEXT].split())
    # Some servers make an id from the tool's name and a count.
    ids = [part.id for part in reply if part.kind == "call" and part.name not in part.id]
    telling = [id for id in ids if len(id) >= _LEAST_ID][:1] + [start] * (len(start) >= _LEAST_TEXT)
    return tuple(sha256(one.encode("utf-8", "replace")).digest()[:12] for one in telling)


def unkeyed(request: Request, length: int) -> bytes:
    transcript = request.transcript
    hashes = [transcript.entries[index].unkeyed for index in within(transcript.unkeyed, 0, length)]
    return sha256(request.preamble.system + b"".join(hashes)).digest()[:12]


def _end_of_relayed(transcript: Transcript, start: int, replies: Sequence[bytes]) -> int:
    """Where the model turn at `start` ends, if it is one of these replies. Otherwise 0."""
    following = (transcript.entries[index].message for index in range(start, len(transcript) * bool(replies)))
    turn = list(takewhile(lambda message: message.role == "model", following))
    parts = [part for message in turn for part in message.parts]
    return 0 if set(replies).isdisjoint(witnesses(parts)) else start + len(turn)


class Seals:
    """What is made from a prefix is filed under a seal. Only a request that has the seal may take it over.

    A seal is the user field and a hash of the unkeyed text from `start` on, which is all the unkeyed text
    that a summarizer reads. A summary that is shown the system text too must be sealed with that as well.
    From `proven` messages on the seal is empty, since the prefix itself shows who is speaking.
    """

    def __init__(self, transcript: Transcript, start: int, users: Sequence[bytes], proven: int) -> None:
        """`users` is the request's user field, and then the one that it had before it was resumed, if any."""
        self._transcript = transcript
        self._places = within(transcript.unkeyed, start, len(transcript))
        self._users = users
        self._proven = proven

    def of(self, length: int) -> bytes:
        return b"" if 0 < self._proven <= length else self._users[0] + self._text(length)

    def held(self, length: int) -> set[bytes]:
        return {b"", *(user + self._text(length) for user in self._users)}

    def _text(self, length: int) -> bytes:
        return self._hashes[bisect_left(self._places, length)]

    @cached_property
    def _hashes(self) -> list[bytes]:
        hashes = (self._transcript.entries[index].unkeyed for index in self._places)
        return list(accumulate(hashes, lambda before, one: sha256(before + one).digest()[:12], initial=b""))
