"""The caller's messages, indexed. An update costs one comparison, plus work on what changed."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

from backfold.core.counting import message_tokens
from backfold.core.text import Count
from backfold.errors import InvalidRequestError, NestingError
from backfold.formats.base import Format
from backfold.formats.message import Message
from backfold.formats.plain import plain, snapshot

_BATCH = 128  # messages compared at once, in C
_LONGEST = 100_000_000  # characters in one message


@dataclass(slots=True)
class Entry:
    message: Message
    key: bytes  # of this message alone
    names: Any = None  # filled in by `names`, when a fold first needs them

    def ref(self, position: int) -> str:
        """The short reference by which one part is recalled."""
        text = self.message.parts[position].text  # which the key may leave out
        return sha256(self.key + text.encode("utf-8", "surrogatepass")).hexdigest()[:10]


class Transcript:
    def __init__(self, form: Format, count: Count) -> None:
        self.form = form
        self.count = count
        self.model = ""
        self._clear()

    def _clear(self) -> None:
        self.entries: list[Entry] = []
        self.tokens: list[int] = []
        self.keys = [b""]  # keys[n] stands for the first n messages
        # Sorted message indexes:
        self.starts: list[int] = []  # of model turns
        self.compactions: list[int] = []
        self.signed: list[int] = []
        self.marked: list[int] = []
        self._copies: list[Any] = []
        self._calls: dict[str, list[tuple[int, str]]] = {}  # id -> (message, tool); ids get reused
        self._late: list[tuple[int, int]] = []  # (call, result) with a model turn between them

    def __len__(self) -> int:
        return len(self.entries)

    def changed(self, messages: list[Any]) -> list[int]:
        """The indexes of the messages that are new, or differ in any way from last time."""
        return [*self._differing(messages), *range(len(self._copies), len(messages))]

    def common(self, messages: list[Any], entry_at: Callable[[int], Entry]) -> int:
        """How many leading messages mean the same as ours. It stops at the first that does not."""
        edited = (
            index for index in self._differing(messages) if not _same(self.entries[index], entry_at(index))
        )
        return next(edited, min(len(self), len(messages)))

    def copy(self) -> Transcript:
        """Entries are shared: an update replaces them, and never changes what they mean."""
        twin = copy(self)
        vars(twin).update(
            {name: list(value) for name, value in vars(self).items() if isinstance(value, list)}
        )
        twin._calls = {call: list(places) for call, places in self._calls.items()}
        return twin

    def update(self, messages: list[Any], changed: list[int], model: str) -> None:
        """Take in a request's messages."""
        # Read first, so that a bad message leaves the index as it was.
        fresh = [(index, *self._read(messages[index], index, model)) for index in changed]
        try:
            self._take(len(messages), fresh, model)
        except BaseException:  # such as Ctrl-C, halfway through
            self._clear()
            raise

    def rekey(self, keys: Mapping[int, bytes]) -> None:
        """Give collapsed results the keys that they had when they were whole."""
        if wrong := [index for index, key in keys.items() if self.entries[index].key != key]:
            for index in wrong:
                self.entries[index] = replace(self.entries[index], key=keys[index])
            for index in range(min(wrong), len(self)):
                self.keys[index + 1] = sha256(self.keys[index] + self.entries[index].key).digest()

    def is_cut(self, index: int) -> bool:
        """Whether a round starts here: a model turn, with no call before it answered after it."""
        at = bisect_left(self.starts, index)
        return self.starts[at : at + 1] == [index] and not any(a < index <= b for a, b in self._late)

    def cuts(self, start: int) -> list[int]:
        return [index for index in within(self.starts, start, len(self)) if self.is_cut(index)]

    def newest_round(self) -> int:
        return next((index for index in reversed(self.starts) if self.is_cut(index)), len(self))

    def _take(self, length: int, fresh: list[tuple[int, Any, Entry, int]], model: str) -> None:
        if model != self.model:
            self.model = model
            for index, entry in enumerate(self.entries):
                if any(part.media for part in entry.message.parts):
                    message = replace(entry.message, parts=list(map(copy, entry.message.parts)))
                    self.entries[index] = replace(entry, message=message)
                    self.tokens[index] = message_tokens(message, self.form, model, self.count)
        common = min(len(self), length)
        for index, _, entry, _ in fresh:
            if index < common and not _same(self.entries[index], entry):
                common = index
        self._unindex(common)
        del self.entries[length:], self.tokens[length:], self._copies[length:]
        for index, private, entry, tokens in fresh:
            if index < common:
                self._replace(index, entry)
            self.entries[index : index + 1] = [entry]
            self.tokens[index : index + 1] = [tokens]
            self._copies[index : index + 1] = [private]
        for index in range(common, length):
            self._index(index)

    def _differing(self, messages: list[Any]) -> Iterator[int]:
        known = min(len(messages), len(self._copies))
        for start in range(0, known, _BATCH):
            end = min(start + _BATCH, known)
            if self._copies[start:end] != messages[start:end]:
                yield from (index for index in range(start, end) if self._copies[index] != messages[index])

    def _read(self, message: Any, index: int, model: str) -> tuple[Any, Entry, int]:
        entry = read_entry(self.form, message, index)
        with nesting(f"{self.form.list_field}[{index}]"):
            return snapshot(message), entry, message_tokens(entry.message, self.form, model, self.count)

    def _replace(self, index: int, entry: Entry) -> None:
        """The same message in another form: only its cache marker and its reasoning can have changed."""
        old = self.entries[index]
        entry.key = old.key
        tools = {part.id: part.name for part in old.message.parts if part.kind == "result"}
        for part in entry.message.parts:
            part.name = part.name or tools.get(part.id, "")
        for indexes, member in ((self.marked, entry.message.marker), (self.signed, entry.message.signed)):
            at = bisect_left(indexes, index)
            indexes[at : at + (indexes[at : at + 1] == [index])] = [index] if member else []

    def _index(self, index: int) -> None:
        entry = self.entries[index]
        message = entry.message
        self.keys.append(sha256(self.keys[-1] + entry.key).digest())
        if message.role == "model" and (
            not self.form.merges_neighbours or self._role_before(index) != "model"
        ):
            self.starts.append(index)
        for indexes, member in (
            (self.compactions, message.compaction),
            (self.signed, message.signed),
            (self.marked, message.marker),
        ):
            if member:
                indexes.append(index)
        for part in message.parts:
            if part.kind == "call":
                self._calls.setdefault(part.id, []).append((index, part.name))
            elif part.kind == "result" and (calls := self._calls.get(part.id)):
                called_at, part.name = calls[-1]
                if self.starts and called_at < self.starts[-1]:
                    self._late.append((called_at, index))

    def _role_before(self, index: int) -> str:
        # Where one turn is many items, the server may put a notice of its own among them.
        while index and self.form.item_per_message and self.entries[index - 1].message.expired:
            index -= 1
        return self.entries[index - 1].message.role if index else ""

    def _unindex(self, start: int) -> None:
        if start == len(self):
            return
        for entry in self.entries[start:]:
            for part in entry.message.parts:
                if part.kind == "call":
                    self._calls[part.id].pop()
        del self.keys[start + 1 :]
        for indexes in (self.starts, self.compactions, self.signed, self.marked):
            del indexes[bisect_left(indexes, start) :]
        self._late = [pair for pair in self._late if pair[1] < start]


def read_entry(form: Format, message: Any, index: int) -> Entry:
    with nesting(place := f"{form.list_field}[{index}]"):
        read = form.read(plain(message), place)
    if (length := sum([len(part.text) for part in read.parts])) > _LONGEST:
        raise InvalidRequestError(f"{place}: {length:,} characters of text; the limit is {_LONGEST:,}")
    return Entry(read, _key(read))


@contextmanager
def nesting(place: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise NestingError(f"{place}: nested too deeply, or contains itself") from None


def within(indexes: list[int], start: int, end: int) -> list[int]:
    return indexes[bisect_left(indexes, start) : bisect_left(indexes, end)]


def _key(message: Message) -> bytes:
    """Leaves out what clients change between turns: system text, reasoning, markers, trailing space."""
    digest = sha256(f"{message.role}{message.settings}".encode())
    for part in message.parts if message.role != "system" or message.settings else ():
        if part.kind == "reasoning" or (part.kind == "text" and part.text.startswith("<session_context>")):
            continue
        fields: list[str | bytes] = [part.kind, part.name, part.id, "!" * part.failed, part.text.rstrip()]
        for field in (*fields, *(media.data or media.source for media in part.media)):
            data = field if isinstance(field, bytes) else field.encode("utf-8", "surrogatepass")
            digest.update(b"%d:%b" % (len(data), data))
    return digest.digest()


def _same(old: Entry, new: Entry) -> bool:
    if not any(part.collapsed for part in new.message.parts):
        return old.key == new.key
    before, after = old.message.parts, new.message.parts
    return len(before) == len(after) and all(
        (a.kind, a.id) == (b.kind, b.id) and (b.collapsed or a.text == b.text)
        for a, b in zip(before, after, strict=True)
    )
