"""Which label a request with no id of its own is listed under.

A label groups requests for the page, `backfold sessions` and the breaker. It grants nothing: `seal.py`
decides what a request may use. So a new label costs no summary, and in doubt a request gets one.

A request keeps the label of the one that it follows, unless
- it differs from that one in more than its new messages, and its client has no habit of doing so; or
- that request was answered twice, perhaps for two users, and no relayed reply shows who is going on.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from itertools import takewhile
from types import MappingProxyType
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from backfold.clients.markers import without_run_id
from backfold.providers.message import Part
from backfold.providers.plain import plain
from backfold.transcript.request import Request
from backfold.transcript.succession import Fingerprint, Recent, Succession, opened
from backfold.transcript.transcript import Transcript, within

# A shorter call id or reply shows nothing, since two users may well get the same one.
_LEAST_ID, _LEAST_TEXT = 16, 80
_RERUN = 16  # requests in a row that repeat another label's, after which they are a rerun and no script
_KEPT = 8  # answers and replies that are remembered for one request, which may be sent again and again
_TIME = re.compile(rb"\d(?:\d?(?::\d\d)+(?:\.\d+)?|\d{3}-\d\d-\d\d)")

# How a request can differ from the one that it follows. "notes" is the unkeyed text after the system text.
# "tail" is what followed the last model turn, and "history" is anything before that. A change to the system
# text's numbers alone is a kind of its own, so that a counter there does not excuse another user's prompt.
Change = Literal["user", "system", "numbers", "notes", "tail", "history"]
# After this many turns with one kind of change, it no longer costs the client its label. A copy of a copy of
# a chat changes the first two, so they take longer.
_HABIT: Mapping[Change, int] = MappingProxyType(
    {"user": 5, "system": 5, "numbers": 2, "notes": 2, "tail": 2, "history": 2}
)
_UP_TO_AN_OWNER: frozenset[Change] = frozenset({"user", "system", "numbers", "notes"})


class Prefix(Struct, frozen=True, array_like=True):
    length: int = 0
    key: bytes = b""
    notes: bytes = b""

    @classmethod
    def of(cls, transcript: Transcript, length: int) -> Prefix:
        return cls(length, transcript.keys[length], transcript.unkeyed_hash(opened(transcript) - 1, length))

    def starts(self, transcript: Transcript) -> bool:
        return transcript.has(self.length, self.key)


class Sender(Struct, frozen=True, array_like=True):
    """Hashes of what a request says about who sent it."""

    user: bytes
    system: bytes  # without its dates and times, which many applications put there
    words: bytes  # the same without any digit

    @classmethod
    def of(cls, request: Request, salt: bytes | None) -> Sender:
        transcript, envelope = request.transcript, request.envelope
        texts = transcript.form.system_texts(plain(envelope.system))
        leading = transcript.entries[: opened(transcript) - 1]
        texts += [part.text for entry in leading for part in entry.message.parts]
        system = _TIME.sub(b"", "\n".join(texts).encode("utf-8", "replace"))
        user = ascii((salt, without_run_id(envelope.user))).encode()
        return cls(_hash(user), _hash(system), _hash(system.translate(None, b"0123456789")))


class Tip(Struct, array_like=True):
    """A label's latest request. It holds no text."""

    label: str
    last: Fingerprint
    sender: Sender
    whole: Prefix
    settled: Prefix  # up to the end of its last model turn
    without_last: bytes  # the key of all its messages but the last
    requests: int = 1
    answers: tuple[int, ...] = ()  # the numbers of the requests since that model turn that have not failed
    replies: tuple[bytes, ...] = ()  # the `witnesses` of what was relayed in answer to them
    asked_before: int = 0  # requests in a row, up to this one, that had been sent under another label
    relayed: Prefix | None = None  # it ends in a reply that was relayed to this label or to one before it
    stored: Prefix = Prefix()  # the longest prefix that is stored or being summarized
    habits: dict[Change, int] = {}  # the turns that had each kind of change

    def note_answer(self, number: int, *, given: bool) -> None:
        others = tuple(one for one in self.answers[-_KEPT:] if one != number)
        self.answers = (*others, number) if given else others

    def note_reply(self, reply: Sequence[Part]) -> None:
        self.replies = (*self.replies[-_KEPT:], *witnesses(reply))

    def note_stored(self, transcript: Transcript, length: int) -> None:
        if length > self.stored.length:
            self.stored = Prefix.of(transcript, length)


class Match(Struct, frozen=True):
    """A request, set against a tip that it may follow."""

    tip: Tip
    succession: Succession | None  # None for a rewind, which only a relayed reply ties to the tip
    relayed: Prefix | None
    changes: frozenset[Change]
    key: bytes  # of the request's messages

    @property
    def turns(self) -> int:
        return self.succession.turns if self.succession else 0

    @property
    def edited(self) -> bool:
        return bool(self.succession and self.succession.edited)

    @property
    def is_same_client(self) -> bool:
        """Whether a new label should start with the tip's breaker and counts, as a fork or a rewind does."""
        goes_on = self.relayed or (self.turns and not self.edited)
        return bool(goes_on) and self.changes.isdisjoint({"user", "system", "numbers"})

    @property
    def closeness(self) -> tuple[int, ...]:
        how = self.succession
        distance = max(how.turns, 1) if how else 2
        whole = bool(how and how.whole)
        return -distance, not self.edited, bool(self.relayed), -len(self.changes), -self.turns, whole

    def keeps_label(self, asked_under_another: Callable[[bytes, str], bool], *, owned: bool) -> bool:
        """`asked_under_another` is given the key of some messages, and a label."""
        tip = self.tip
        unusual = {change for change in self.changes if tip.habits.get(change, 0) < _HABIT[change]}
        if unusual.difference(_UP_TO_AN_OWNER if owned else ()):
            return False
        if self.succession is None:  # a rewind
            return "history" not in self.changes
        if tip.relayed and self.relayed == tip.relayed:
            return True
        if not self.turns:
            # Where replies can be told apart, a second answer gets its own label, which its reply passes on.
            return self.key == tip.last.key and not (tip.answers and tip.replies)
        if len(tip.answers) > 1:  # two users may have been given this label
            return False
        if self.relayed or not (tip.asked_before or asked_under_another(tip.last.key, tip.label)):
            return True
        # A recording that is played again keeps its label until it sends new text. Otherwise each of its
        # turns would get a new label, and be stored once more.
        return tip.asked_before >= _RERUN and asked_under_another(self.key, tip.label)


def match(tip: Tip, recent: Recent, sender: Sender) -> Match | None:
    transcript, last, how = recent.transcript, tip.last, tip.last.followed_by(recent)
    edited = bool(how and how.edited)
    if edited:
        reply = within(transcript.starts, 0, recent.ends[0])[-1]
    else:
        reply = (*within(transcript.starts, last.settled, len(transcript)), len(transcript))[0]
    relayed = tip.relayed if tip.relayed and tip.relayed.starts(transcript) else None
    if how and how.turns and not relayed:
        relayed = _ending_in_reply(transcript, reply, tip.replies)
    if not (how or relayed):
        return None
    common = next((one for one in (tip.whole, tip.settled, tip.stored) if one.starts(transcript)), Prefix())
    # Some clients end each request with a note that they do not keep.
    drops_note = reply == last.length - 1 and transcript.has(reply, tip.without_last)
    differs: dict[Change, bool] = {
        "user": sender.user != tip.sender.user,
        "system": sender.words != tip.sender.words,
        "numbers": sender.words == tip.sender.words and sender.system != tip.sender.system,
        "notes": bool(common.length) and common != Prefix.of(transcript, common.length),
        "tail": not (common is tip.whole or edited or drops_note or relayed),
        "history": not tip.stored.starts(transcript) or (edited and not relayed),
    }
    changes = frozenset(change for change, found in differs.items() if found)
    return Match(tip, how, relayed, changes, transcript.keys[-1])


def closest(matches: Iterable[Match]) -> tuple[Match | None, bool]:
    """The closest match, and whether no other is as close."""
    if not (ranked := sorted(matches, key=lambda one: one.closeness, reverse=True)):
        return None, False
    best, *others = ranked
    is_alone = not (others and others[0].closeness == best.closeness)
    if any(one.relayed and one.succession and one.turns <= 1 and not one.changes for one in others):
        # Two labels were given the same reply, as at temperature 0, so it does not show whose this is.
        best = replace(best, relayed=None)
    return best, is_alone


def next_tip(
    label: str, transcript: Transcript, sender: Sender, found: Match | None, *, asked_before: bool
) -> Tip:
    """`label` is that of the request that was `found`, or a new one."""
    last = Fingerprint.of(transcript)
    whole, settled = Prefix.of(transcript, last.length), Prefix.of(transcript, last.settled)
    tip = Tip(label, last, sender, whole, settled, transcript.keys[max(last.length - 1, 0)])
    tip.asked_before = int(asked_before)
    if found is None:
        return tip
    before, same_label = found.tip, label == found.tip.label
    tip.relayed = found.relayed
    if found.turns:
        more = {change: before.habits.get(change, 0) + 1 for change in found.changes}
        tip.habits = before.habits | more
        if asked_before:
            tip.asked_before += before.asked_before
    elif same_label or not found.changes:
        tip.habits = before.habits
    if same_label:
        tip.requests = before.requests + 1
        tip.stored = before.stored if before.stored.starts(transcript) else Prefix()
        if not found.turns:
            tip.answers, tip.replies = before.answers, before.replies
            tip.asked_before = before.asked_before or tip.asked_before
    return tip


def witnesses(reply: Sequence[Part]) -> tuple[bytes, ...]:
    """Hashes that recognise this reply when its client sends it back: of a call id, and of its text."""
    text = "".join(part.text for part in reply if part.kind == "text")
    start = "".join(text.lstrip()[: 5 * _LEAST_TEXT].split())
    # Some servers make an id from the tool's name and a count.
    ids = [part.id for part in reply if part.kind == "call" and part.name not in part.id]
    telling = [id for id in ids if len(id) >= _LEAST_ID][:1]
    if len(start) >= _LEAST_TEXT:
        telling.append(start)
    return tuple(_hash(one.encode("utf-8", "replace")) for one in telling)


def _ending_in_reply(transcript: Transcript, start: int, replies: Sequence[bytes]) -> Prefix | None:
    """The prefix that ends in the model turn at `start`, if that is one of these replies."""
    if not replies:
        return None
    following = (transcript.entries[index].message for index in range(start, len(transcript)))
    turn = list(takewhile(lambda message: message.role == "model", following))
    if set(replies).isdisjoint(witnesses([part for message in turn for part in message.parts])):
        return None
    return Prefix.of(transcript, start + len(turn))


def _hash(data: bytes) -> bytes:
    return sha256(data).digest()[:12]
