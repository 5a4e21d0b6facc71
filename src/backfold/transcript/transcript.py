"""A request's messages, indexed. The next request costs one comparison, plus work on what changed."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from hashlib import sha256
from typing import Any, Literal, overload

from msgspec import Struct
from msgspec.structs import replace

from backfold.clients import kinds
from backfold.clients.calls import Call
from backfold.clients.markers import pattern
from backfold.errors import InvalidRequestError, NestingError
from backfold.providers.base import Provider
from backfold.providers.message import MARKERS, Message, Part
from backfold.providers.plain import plain_and_snapshot, values_in
from backfold.text import Count
from backfold.transcript.counting import message_tokens
from backfold.transcript.redaction import Redact, cleaned, cleaned_message

Place = tuple[int, int]  # a message, and a position among its parts
_BATCH = 128  # messages compared at once, in C
# These differ between two spellings of one message, such as a string and a lone text block.
_SPELLING = frozenset({"type", "cachePoint", *MARKERS})
_LONGEST = 100_000_000  # characters in one message
# Whose requests these are: one named conversation's, those of one named owner, or anyone's who has the key.
Whose = Literal["conversation", "owner", "anyone"]
# A call's message index, its tool's name, and the earlier call that had the same id.
_Call = tuple[int, str, "_Call | None"]


class OpenCall(Struct, frozen=True):
    """A call that stays open while the model goes on, such as a running command, or that once did.

    A cut may fall between such a call and its results. The fold then carries the call's round.
    """

    at: int  # its message
    since: int  # the message which says that it stays open
    results: tuple[Place, ...] = ()
    ended: bool = False  # by its last result

    def before(self, length: int) -> OpenCall:
        """As it stood after this many messages."""
        results = tuple(place for place in self.results if place[0] < length)
        return self if results == self.results else OpenCall(self.at, self.since, results)

    def is_answered_from(self, index: int) -> bool:
        return bool(self.results) and self.results[-1][0] >= index


class Entry(Struct, gc=False):
    """One message of a transcript."""

    message: Message
    key: bytes  # of this message alone
    unkeyed: bytes = b""  # a hash of the text that the key leaves out, if there is any
    length: int = 0  # of its texts and media
    names: Any = None  # `Finder.shown` caches its result here
    calls: dict[int, Call] | None = None  # likewise, `call`
    redacted: Entry | None = None  # and `Transcript.redacted`
    wire: bytes = b""  # and `Transcript.wire_hash`
    kept_refs: Sequence[str] = ()  # and `refs`. A redacted entry has the original's

    @property
    def refs(self) -> Sequence[str]:
        """The short reference by which each part is recalled."""
        kept, parts = self.kept_refs, self.message.parts
        if len(kept) < len(parts):  # The text is hashed too, since the key may leave it out.
            texts = (part.text.encode("utf-8", "surrogatepass") for part in parts[len(kept) :])
            self.kept_refs = (*kept, *(sha256(self.key + text).hexdigest()[:10] for text in texts))
        return self.kept_refs

    def ref(self, position: int) -> str:
        return self.refs[position]

    def call(self, position: int) -> Call:
        """The call in one part. It is the same object each time, so that it is parsed only once."""
        calls = self.calls = self.calls or {}
        if position not in calls:
            calls[position] = Call(self.message.parts[position].name, self.message.parts[position].text)
        return calls[position]

    def release(self) -> None:
        """Frees what was read from it for a fold that has now landed."""
        self.names = self.calls = None
        if self.redacted:
            self.redacted.release()


class Transcript:
    """It never changes once it is made, so any thread may read it."""

    def __init__(
        self, form: Provider, count: Count, *, whose: Whose = "conversation", redact: Redact | None = None
    ) -> None:
        self.form = form
        self.count = count
        self.whose = whose
        self.redact = redact
        self.model = ""
        self.entries: list[Entry] = []
        self.keys = [b""]  # keys[n] stands for the first n messages
        # Sorted message indexes:
        self.changed: list[int] = []  # since the transcript that this one was made from
        self.starts: list[int] = []  # of model turns
        self.compactions: list[int] = []
        self.signed: list[int] = []
        self.marked: list[int] = []
        self.unkeyed: list[int] = []
        self.loading: list[int] = []
        self.with_media: list[int] = []
        self.open_calls: dict[tuple[int, str], OpenCall] = {}  # by their message's index and their id
        self._tokens: list[Any] = []  # None until counted; messages under a stored fold are never counted
        self._copies: list[Any] = []
        self._calls: dict[str, _Call] = {}  # the latest with each id, since ids get reused
        self._late: list[tuple[int, int]] = []  # a call, and what needs it in a later model turn

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def redacted(self) -> Sequence[Entry]:
        """The entries from which text may be derived or kept. Reading one can raise `RedactionError`."""
        return _Redacted(self, self.redact) if self.redact else self.entries

    def cleaned(self, text: str) -> str:
        return cleaned(text, self.redact) if self.redact else text

    def differences(self, messages: list[Any]) -> list[int]:
        """The indexes of the messages that are new, or differ in any way from ours."""
        known, found = min(len(messages), len(self._copies)), []
        for start in range(0, known, _BATCH):
            end = min(start + _BATCH, known)
            if self._copies[start:end] != messages[start:end]:
                found += [index for index in range(start, end) if self._copies[index] != messages[index]]
        return [*found, *range(known, len(messages))]

    def likeness(self, messages: list[Any]) -> int:
        """A quick guess at how many of the messages are the same as ours, from a few of them."""
        known = min(len(messages), len(self._copies))
        samples = (known - 1, known - 2, known - 3, known // 2, 1, 0)
        return known * sum(self._copies[index] == messages[index] for index in samples if 0 <= index < known)

    def updated(self, messages: list[Any], changed: list[int], model: str) -> Transcript:
        """The transcript of these messages, which differ from ours at the `changed` indexes."""
        fresh = {index: read_entry(self.form, messages[index], index) for index in changed}
        common = min(len(self), len(messages))
        common = next((at for at in changed if at < common and not self._is_same(at, fresh[at][0])), common)
        new: Transcript = self._copy(changed)
        new._unindex(common)
        for values in (new.entries, new._tokens, new._copies):
            values[len(messages) :] = ()
            values += [None] * (len(messages) - len(values))
        for index, (entry, private) in fresh.items():
            if index < common:
                new._respell(index, entry)
            new.entries[index], new._tokens[index], new._copies[index] = entry, None, private
        for index in range(common, len(messages)):
            new._index(index)
        if model != self.model:
            new._switch_to(model)
        return new

    def rekeyed(self, keys: Mapping[int, bytes]) -> Transcript:
        """A copy in which collapsed results have the keys that they had when they were whole."""
        new = self._copy(self.changed)
        for index in range(min(keys), len(self)):
            if index in keys:
                new.entries[index] = replace(new.entries[index], key=keys[index], redacted=None, kept_refs=())
            new.keys[index + 1] = sha256(new.keys[index] + new.entries[index].key).digest()
        return new

    def tokens(self, start: int, end: int | None = None) -> int:
        """The tokens of a range of messages. Counting a message also sets `tokens` on each of its parts."""
        with suppress(TypeError):
            return int(sum(self._tokens[start:end]))
        return sum(map(self.tokens_at, range(len(self))[start:end]))

    def counted(self) -> int:
        """The tokens of all messages, or 0 if some have not been counted."""
        with suppress(TypeError):
            return int(sum(self._tokens))
        return 0

    def tokens_at(self, index: int) -> int:
        if self._tokens[index] is None:
            self._tokens[index] = message_tokens(
                self.entries[index].message, self.form, self.model, self.count
            )
        return int(self._tokens[index])

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def last_calls(self) -> dict[str, int]:
        """The index of the latest call of each tool."""
        return {name: index for index, name in sorted(call[:2] for call in self._calls.values())}

    def has(self, length: int, key: bytes) -> bool:
        """Whether it starts with the prefix of this length and key."""
        return length < len(self.keys) and self.keys[length] == key

    def unkeyed_hash(self, start: int, end: int) -> bytes:
        """A hash of the text that the keys of these messages leave out."""
        return hash_of_unkeyed([self.entries[index].unkeyed for index in within(self.unkeyed, start, end)])

    def wire_hash(self, end: int) -> bytes:
        """A hash of all that these messages hold on the wire, also in the fields that no format reads."""
        entries = self.entries[:end]
        for index in [index for index, entry in enumerate(entries) if not entry.wire]:
            values = "\0".join(map(str, values_in(self._copies[index], _SPELLING)))
            entries[index].wire = sha256(values.encode("utf-8", "surrogatepass")).digest()[:12]
        return sha256(b"".join([entry.wire for entry in entries])).digest()

    def is_cut(self, index: int) -> bool:
        """Whether a round starts here: a model turn, with no call before it answered after it.

        Open calls do not count, since a fold carries them.
        """
        at = bisect_left(self.starts, index)
        return self.starts[at : at + 1] == [index] and not any(a < index <= b for a, b in self._late)

    def cuts(self, start: int) -> list[int]:
        return [index for index in within(self.starts, start, len(self)) if self.is_cut(index)]

    def newest_round(self) -> int:
        return next((index for index in reversed(self.starts) if self.is_cut(index)), len(self))

    def identifies(self, part: Part) -> bool:
        """Whether a result that the client has collapsed may stand for the whole one.

        Only an owner's may, since the request no longer holds the whole text. Where an owner has several
        conversations, their calls may look alike, so the result must also have a call id of its own.
        """
        if part.kind != "result" or self.whose == "anyone":
            return False
        return self.whose == "conversation" or part.id != part.name

    def _is_same(self, index: int, new: Entry) -> bool:
        before, after = self.entries[index].message.parts, new.message.parts
        if _ties(before) != _ties(after):
            return False
        if not any(part.collapsed and self.identifies(part) for part in after):
            return self.entries[index].key == new.key
        return len(before) == len(after) and all(
            (a.kind, a.id) == (b.kind, b.id) and ((b.collapsed and self.identifies(b)) or a.text == b.text)
            for a, b in zip(before, after, strict=True)
        )

    # The methods below change the transcript, so they are called only on a copy that is not yet shared.

    def _copy(self, changed: list[int]) -> Transcript:
        new = Transcript.__new__(Transcript)
        new.__dict__ = {k: v.copy() if type(v) in (list, dict) else v for k, v in vars(self).items()}
        new.changed = changed
        return new

    def _switch_to(self, model: str) -> None:
        """Messages with media are counted again, since each model prices media differently."""
        self.model = model
        for index in self.with_media:
            entry = self.entries[index]
            message = replace(entry.message, parts=list(map(copy, entry.message.parts)))
            self.entries[index], self._tokens[index] = replace(entry, message=message, redacted=None), None

    def _respell(self, index: int, entry: Entry) -> None:
        """Takes a message that has changed only in what its key leaves out, such as a cache marker."""
        old = self.entries[index]
        entry.key = old.key
        self._pair(index, entry.message)
        tools = {part.id: part.name for part in old.message.parts if part.kind == "result"}
        for part in entry.message.parts:
            part.name = part.name or tools.get(part.id, "")
        for indexes, member in self._listings(entry):
            at = bisect_left(indexes, index)
            if indexes[at : at + 1] == [index]:
                del indexes[at]
            if member:
                indexes.insert(at, index)

    def _listings(self, entry: Entry) -> tuple[tuple[list[int], object], ...]:
        """Each list of indexes, and whether this entry belongs in it."""
        return (
            (self.compactions, entry.message.compaction),
            (self.signed, entry.message.signed),
            (self.marked, entry.message.marker),
            (self.unkeyed, entry.unkeyed),
            (self.loading, entry.message.loads),
            (self.with_media, [part for part in entry.message.parts if part.media]),
        )

    def _index(self, index: int) -> None:
        entry = self.entries[index]
        message = entry.message
        self.keys.append(sha256(self.keys[-1] + entry.key).digest())
        self._pair(index, message)
        if message.role == "model" and (
            not self.form.merges_neighbours or self._role_before(index) != "model"
        ):
            self.starts.append(index)
        for indexes, member in self._listings(entry):
            if member:
                indexes.append(index)
        for position, part in enumerate(message.parts):
            if part.kind == "call":
                self._calls[part.id] = index, part.name, self._calls.get(part.id)
                if part.stays_open:
                    self.open_calls[index, part.id] = OpenCall(index, index)
                if part.program and (program := self._calls.get(part.program)):
                    self._tie(program[0], index)
            elif part.kind == "result" and (call := self._calls.get(part.id)):
                called_at, part.name, _ = call
                self._answer(called_at, part, (index, position))

    def _pair(self, index: int, message: Message) -> None:
        """Gives each result its call's id, in a format where it need not have that."""
        if not self.form.pairs_loosely:
            return
        for part in message.parts:
            if part.kind == "result":
                self.form.pair(part, (self.entries[at].message for at in reversed(range(index))))

    def _answer(self, called_at: int, result: Part, place: tuple[int, int]) -> None:
        call = self.open_calls.get((called_at, result.id))
        if call is None or call.ended:
            self._tie(called_at, place[0])
        if call is None and result.stays_open:
            call = OpenCall(called_at, place[0])
        if call and not call.ended:
            answered = replace(call, results=(*call.results, place), ended=not result.stays_open)
            self.open_calls[called_at, result.id] = answered

    def _tie(self, called_at: int, index: int) -> None:
        """Forbids a cut between a call and this later message, which needs it."""
        if self.starts and called_at < self.starts[-1]:
            self._late.append((called_at, index))

    def _role_before(self, index: int) -> str:
        # Where one turn is many items, a notice from the server may stand among them. It is skipped.
        while index and self.form.item_per_message and self.entries[index - 1].message.expired:
            index -= 1
        return self.entries[index - 1].message.role if index else ""

    def _unindex(self, start: int) -> None:
        """Undoes `_index` for the messages from `start` on."""
        if start == len(self):
            return
        for entry in self.entries[start:]:
            for part in entry.message.parts:
                if part.kind == "call" and (earlier := self._calls.pop(part.id)[2]):
                    self._calls[part.id] = earlier
        del self.keys[start + 1 :]
        for indexes in (self.starts, *(indexes for indexes, _ in self._listings(self.entries[start]))):
            del indexes[bisect_left(indexes, start) :]
        self._late = [pair for pair in self._late if pair[1] < start]
        self.open_calls = {
            key: one.before(start) for key, one in self.open_calls.items() if one.since < start
        }


class _Redacted(Sequence[Entry]):
    """Redacting can be slow, so it is done when a message is first needed."""

    def __init__(self, transcript: Transcript, redact: Redact) -> None:
        self._transcript, self._redact = transcript, redact

    def __len__(self) -> int:
        return len(self._transcript)

    @overload
    def __getitem__(self, at: int) -> Entry: ...

    @overload
    def __getitem__(self, at: slice) -> list[Entry]: ...

    def __getitem__(self, at: int | slice) -> Entry | list[Entry]:
        if isinstance(at, slice):
            return [self[index] for index in range(len(self))[at]]
        entry = self._transcript.entries[at]
        if entry.redacted is None:
            self._transcript.tokens_at(at)
            entry.redacted = Entry(
                cleaned_message(entry.message, self._redact), entry.key, kept_refs=entry.refs
            )
        return entry.redacted


def read_entry(form: Provider, message: Any, index: int) -> tuple[Entry, Any]:
    """Returns the entry, and a private copy of the message with which later changes are noticed."""
    place = f"{form.list_field}[{index}]"
    try:
        data, private = plain_and_snapshot(message)
        read = form.read(data, place)
    except RecursionError:
        raise NestingError(place) from None
    if (length := sum([len(part.text) for part in read.parts])) > _LONGEST:
        raise InvalidRequestError(f"{place}: {length:,} characters of text; the limit is {_LONGEST:,}")
    if form.collapses_results:
        for part in read.parts:
            part.collapsed = part.kind == "result" and bool(pattern(kinds.COLLAPSED).search(part.text))
    length += sum([len(media.data) for part in read.parts for media in part.media])
    return Entry(read, *keys_of(read), length), private


def within(indexes: list[int], start: int, end: int) -> list[int]:
    return indexes[bisect_left(indexes, start) : bisect_left(indexes, end)]


def _ties(parts: list[Part]) -> list[tuple[str, bool, str]]:
    """What decides where a cut may fall, and is not in the key."""
    return [(part.id, part.stays_open, part.program) for part in parts if part.stays_open or part.program]


def keys_of(message: Message) -> tuple[bytes, bytes]:
    """The message's key, and a hash of the text that the key leaves out.

    A key leaves out what clients change between turns: system text, reasoning, markers, trailing space.
    """
    keyed = bytearray(f"{message.role}{message.settings}", "ascii")
    unkeyed = bytearray(message.author, "utf-8", "replace")
    system = message.role == "system" and not message.settings
    for part in message.parts:
        if not (system or is_unkeyed(part)):
            keyed += _spelled(part.keyed or part)
        elif part.text or part.media:
            unkeyed += _spelled(part.keyed or part)
    return sha256(keyed).digest(), sha256(unkeyed).digest() if unkeyed else b""


def hash_of_unkeyed(hashes: list[bytes]) -> bytes:
    return sha256(b"".join(hashes)).digest()[:12]


def is_unkeyed(part: Part) -> bool:
    return part.kind == "reasoning" or (
        part.kind == "text" and bool(pattern(kinds.REGENERATED).match(part.text))
    )


def _spelled(part: Part) -> bytes:
    """Each field follows its length in bytes, so that different parts never give the same bytes."""
    fields = part.kind, part.name, part.id, "!" if part.failed else "", part.text.rstrip()
    kind, name, id, failed, text = fields
    spelled = f"{len(kind)}:{kind}{len(name)}:{name}{len(id)}:{id}{len(failed)}:{failed}{len(text)}:{text}"
    if spelled.isascii() and not part.media:  # the usual case, where characters are bytes
        return spelled.encode()
    every = (*fields, *(media.data or media.source for media in part.media))
    encoded = (one if isinstance(one, bytes) else one.encode("utf-8", "surrogatepass") for one in every)
    return b"".join(b"%d:%b" % (len(data), data) for data in encoded)
