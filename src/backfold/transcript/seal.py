"""Who may see what. There is one rule, and `Seal.admits` applies it at every use of a summary:

    A request may use what was made from text that it holds itself, or what belongs to its own named owner.

Nothing here depends on a conversation's id, on a relayed reply or on what a store has recorded. An edit
or a reference needs no seal: each carries a hash of the very text that it stands for.

Equal prefix keys do not show that two requests hold the same text. Keys leave out the system text, reasoning
and speakers' names, so that an owner's folds survive a change to those. This *unkeyed* text can be private,
so a seal has hashes of it.
"""

from __future__ import annotations

from hashlib import sha256

from msgspec import Struct

from backfold.transcript.transcript import Transcript


class Seal(Struct, frozen=True, array_like=True):
    """All that a summary was made from, also through the earlier summaries that it builds on.

    With no `zone`, only the owner may use the summary, since its sources cannot be checked.
    """

    # The messages that the summarizer was shown, as a prefix. It may reach past the fold's cut.
    length: int
    key: bytes
    view: bytes = b""  # if it was shown a whole view: a hash of its system text, tools and messages
    zone: bytes = b""  # a hash of the unkeyed text from `start` to `cut`
    start: int = 0
    cut: int = 0

    @classmethod
    def of(cls, transcript: Transcript, preamble: bytes, start: int, cut: int, earlier: Seal | None) -> Seal:
        """For a summary from a transcript of the messages up to `cut`, which adds to the `earlier` fold."""
        checkable = transcript.whose != "conversation" and (
            earlier is None or earlier.is_held_by(transcript, preamble)
        )
        zone = transcript.unkeyed_hash(start, cut) if checkable else b""
        seal = cls(cut, transcript.keys[cut], b"", zone, start, cut)
        return (
            seal.widened(transcript, preamble, earlier.length, view=bool(earlier.view)) if earlier else seal
        )

    def widened(self, transcript: Transcript, preamble: bytes, length: int, *, view: bool) -> Seal:
        """For a summarizer that is also shown text from before `length`, or with `view` all of that."""
        length = max(length, self.length)
        hash = _view_hash(transcript, preamble, length) if self.zone and (view or self.view) else b""
        return Seal(length, transcript.keys[length], hash, self.zone, self.start, self.cut)

    def starts(self, transcript: Transcript) -> bool:
        """Whether the request has these messages, going by their keys alone."""
        return transcript.has(self.length, self.key)

    def admits(self, transcript: Transcript, preamble: bytes) -> bool:
        """Whether a request may use the summary. Even an owner's must still hold its messages."""
        if transcript.whose == "anyone":
            return self.is_held_by(transcript, preamble)
        return self.starts(transcript)

    def is_held_by(self, transcript: Transcript, preamble: bytes) -> bool:
        """Whether a request holds all the text, keyed or not."""
        return (
            self.starts(transcript)
            and self.zone == transcript.unkeyed_hash(self.start, self.cut)
            and (not self.view or self.view == _view_hash(transcript, preamble, self.length))
        )

    def covers(self, other: Seal, transcript: Transcript) -> bool:
        """Whether a summary that is made from `other` may go under this seal. Both admit the transcript."""
        if self.length < other.length or (self.cut and self.start != other.start):
            return False
        return transcript.whose != "anyone" or bool(self.view) or not other.view


def _view_hash(transcript: Transcript, preamble: bytes, length: int) -> bytes:
    return sha256(preamble + transcript.wire_hash(length)).digest()[:12]
