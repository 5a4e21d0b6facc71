"""The stored format's records: the core's objects as JSON, and back.

A record has the fields of its Struct, in their order, so a change to one of those is a change of format.
A test compares their bytes with a stored file's. Released records spell their keys in hex.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from operator import attrgetter, eq
from typing import Any, TypeVar

from msgspec import Struct, ValidationError, convert, to_builtins
from msgspec.json import encode
from msgspec.structs import replace

from backfold import providers
from backfold.core.folding import Failure, Spent, Written
from backfold.core.learned import Learned
from backfold.core.rewrite import Edit, EditKind, Fold, Repeat, Rewrite
from backfold.core.state import Ticket
from backfold.memory.index import Tally
from backfold.memory.names import Use
from backfold.memory.text import Memory
from backfold.providers.plain import encode_leniently
from backfold.store import legacy
from backfold.store.contents import DamagedRecordError
from backfold.text import Count
from backfold.transcript.notes import is_gap
from backfold.transcript.seal import Seal
from backfold.transcript.transcript import Entry, Place, Transcript

T = TypeVar("T")

_HUGE = 1 << 20  # bytes
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ValidationError)  # what a damaged record raises

# What most turns say, for zlib to refer to. Stored turns cannot be read without these very bytes.
_USUAL_TURN = (
    b'"format":"gemini","model":"gemini-"format":"responses","model":"gpt-"format":"openai","model":"'
    b'"events":[{"kind":"started","reason":"soft","tokens_before":,"summarizer":null,"detail":null},'
    b'{"kind":"compressed","reason":"hard","tokens_before":,"tokens_after":,"cleared_count":0,'
    b'"estimated":true,"budget":,"frozen_tokens":,"summarizer":"digest","detail":null,"cached":false,'
    b'"conversation":null,"duration":null,"input_tokens":0,"output_tokens":0,"cached_tokens":0,'
    b'"usage_estimated":false}],"fold":null,'
    b'{"at":17,"format":"anthropic","model":"claude-","messages":,"tokens":,"original":,"budget":'
    b'000,"soft":00,"hard":00,"waited":0.0,"events":[],"fold":"","shadow":false,"tag":,"frozen":}'
)


class Bookmark(Struct, frozen=True):
    """It is stored with what a conversation has learned, if that conversation has an id of its own."""

    # The prefix key up to which its last request is stored, and the refs in the notes after that. They tell
    # another process what may be recalled.
    line: tuple[bytes, tuple[str, ...]] | None = None
    known_fold: bytes | None = None  # the hash of the newest stored fold that its last turn knew of


class StoredMessage(Struct, frozen=True):
    format: str
    key: bytes
    message: Any
    refs: Sequence[str] = ()  # if it is redacted, those of the original


class _EditDetails(Struct, frozen=True, omit_defaults=True):
    source: str = ""
    repeat: Repeat | None = None
    # The lines that the text quotes: where each goes in it, and its start and end in the original.
    quotes: Sequence[tuple[int, int, int]] = ()


class StoredEdit(Struct, frozen=True):
    kind: EditKind
    text: str
    head: int  # the characters of the original that go before the text, and after it
    tail: int
    details: _EditDetails

    def shown(self, original: str) -> str:
        """The edit's whole text. `tail` does not count trailing space, which a client may change."""
        end = original[len(original.rstrip()) - self.tail :] if self.tail else ""
        pieces, done = [original[: self.head]], 0
        for at, start, stop in self.details.quotes:
            pieces += [self.text[done:at], original[start:stop]]
            done = at
        return "".join([*pieces, self.text[done:], end])


class StoredOutcome(Struct, omit_defaults=True):
    failure: Failure | None = None
    summaries: tuple[str, ...] = ()
    summarizer: str | None = None
    spent: Spent | None = None


class _MarkRecord(Struct):
    rewrite: str | None  # its hash
    job: dict[str, Any] | None


class _RewriteRecord(Struct, omit_defaults=True):
    fold: str | None  # its hash
    edits: list[tuple[int, int, str, str]]
    stale: int
    ends: Sequence[tuple[int, int]] = ()  # each edit's `head` and `tail`, where they are not stored
    details: Sequence[_EditDetails] = ()  # each edit's, if any has some

    def by_place(self) -> dict[Place, StoredEdit]:
        ends = self.ends or [(0, 0)] * len(self.edits)
        details = self.details or [_EditDetails()] * len(self.edits)
        return {
            (index, at): StoredEdit(convert(legacy.edit_kind(kind), EditKind), text, *kept, more)
            for (index, at, kind, text), kept, more in zip(self.edits, ends, details, strict=True)
        }


class _FoldRecord(Struct, omit_defaults=True):
    start: int
    cut: int
    carried: tuple[int, ...]
    budget: int
    texts: tuple[str, str]  # as they were sent; they are never rendered again
    key: str
    tally: str  # its hash
    memory: Memory
    shown: Seal | None = None
    owed: int = 0


class _TallyRecord(Struct):
    clock: int
    names: list[str]
    columns: list[list[int]]  # one for each field of a use, since like numbers compress better together


def dump(record: object, **in_hex: bytes | None) -> bytes:
    return _json(to_builtins(record) | _hex(in_hex) if in_hex else to_builtins(record))


def _dump_large(record: object) -> bytes:
    """The bytes that `dump` gives, in a fraction of the time. The record must hold no float."""
    try:
        return encode(record)
    except UnicodeEncodeError:
        return dump(record)


def load(data: bytes, kind: type[T], *in_hex: str) -> T:
    return convert(_unhex(json.loads(data), in_hex) if in_hex else json.loads(data), kind)


def _json(value: object) -> bytes:
    """Unlike msgspec's encoder, this one takes the lone surrogates that clients do send."""
    return encode_leniently(value, "surrogatepass")


def _hex(keys: dict[str, bytes | None]) -> dict[str, str | None]:
    return {name: key.hex() if key else None for name, key in keys.items()}


def _unhex(found: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return found | {name: found[name] and bytes.fromhex(found[name]) for name in names}


def dump_state(learned: Learned, bookmark: Bookmark) -> bytes:
    """One record, from which `load` reads either."""
    return _json(to_builtins(learned) | to_builtins(bookmark))


def learned_in(state: bytes | None) -> Learned | None:
    """None if the row has no state, or a damaged one."""
    with suppress(*DAMAGE):
        return load(state, Learned) if state else None
    return None


def line_in(state: bytes | None) -> tuple[bytes, tuple[str, ...]] | None:
    return load(state, Bookmark).line if state else None


def dump_mark(rewrite: bytes | None, ticket: Ticket | None) -> bytes:
    job = to_builtins(ticket) | _hex({"name": ticket.name, "key": ticket.key}) if ticket else None
    return dump(_MarkRecord(rewrite.hex() if rewrite else None, job))


def load_mark(data: bytes) -> tuple[bytes, Ticket | None]:
    """The hash of its rewrite, if it has one, and its job."""
    mark = load(data, _MarkRecord)
    ticket = None
    if mark.job:
        job = _unhex(mark.job, ("name", "key"))
        ticket = convert({"shown": to_builtins(legacy.seal_of(job["cut"], job["key"]))} | job, Ticket)
    return bytes.fromhex(mark.rewrite or ""), ticket


def dump_rewrite(rewrite: Rewrite, fold: bytes | None, transcript: Transcript | None = None) -> bytes:
    """An edit quotes the caller's text. With redaction that is not stored, but only where it stands."""
    edits, ends, details = list[tuple[int, int, str, str]](), [], []
    for place, edit in rewrite.edits.items():
        text, quotes = edit.text, list[tuple[int, int, int]]()
        if transcript and transcript.redact:
            # Without its trailing space, which a client may change.
            original = transcript.entries[place[0]].message.parts[place[1]].text.rstrip()
            head = _alike(original, text)
            rest = text[head:].rstrip()
            tail = _alike(reversed(original), reversed(rest))
            text = rest[:-tail] if tail else text[head:]
            if edit.kind in ("shortened", "paste"):
                text, quotes = _without_quotes(text, original, transcript)
            else:
                text = transcript.cleaned(text)
            ends.append((head, tail))
        edits.append((*place, edit.kind, text))
        details.append(_EditDetails(edit.source, edit.repeat, quotes or ()))
    more = details if any(one != _EditDetails() for one in details) else ()
    return dump(_RewriteRecord(fold.hex() if fold else None, edits, rewrite.stale, ends or (), more))


def _without_quotes(
    text: str, original: str, transcript: Transcript
) -> tuple[str, list[tuple[int, int, int]]]:
    """Redacting the quoted lines would not do, since a pattern misses a secret that was cut in two."""
    own, quotes, done = "", [], 0
    for line in text.split("\n"):
        start = -1
        if (quoted := line.rstrip()) and not is_gap(line):
            start = original.find(quoted, done)
            start = start if start >= 0 else original.find(quoted)
        if start >= 0:
            done, line = start + len(quoted), line[len(quoted) :]
            quotes.append((len(own), start, done))
        own += f"{transcript.cleaned(line)}\n"
    return own[:-1], quotes


def load_rewrite(data: bytes, count: Count, transcript: Transcript | None = None) -> tuple[Rewrite, bytes]:
    """Returns the rewrite without its fold, and that fold's hash, which is empty if there is none."""
    found, edits = load(data, _RewriteRecord), {}
    for (index, at), edit in found.by_place().items():
        text = edit.text
        if transcript and (edit.head or edit.tail or edit.details.quotes):
            text = edit.shown(transcript.entries[index].message.parts[at].text)
        edits[index, at] = Edit(edit.kind, text, count(text), edit.details.source, edit.details.repeat)
    return Rewrite(None, edits, found.stale), bytes.fromhex(found.fold or "")


def load_edits(data: bytes) -> tuple[dict[Place, StoredEdit], bytes]:
    """A rewrite's edits as they are stored, and its fold's hash."""
    found = load(data, _RewriteRecord)
    return found.by_place(), bytes.fromhex(found.fold or "")


def _alike(one: Iterable[str], other: Iterable[str]) -> int:
    """How many characters they start with in common."""
    return sum(takewhile(bool, map(eq, one, other)))


def dump_fold(fold: Fold, tally: bytes) -> bytes:
    return _dump_large(
        _FoldRecord(
            fold.start,
            fold.cut,
            fold.carried,
            fold.budget,
            fold.texts,
            fold.key.hex(),
            tally.hex(),
            fold.memory,
            fold.seal,
            fold.owed,
        )
    )


def load_fold(data: bytes, count: Count) -> tuple[Fold, bytes]:
    """Returns the fold with an empty tally, and the hash under which its tally is stored."""
    it = load(data, _FoldRecord)
    key, tokens = bytes.fromhex(it.key), (count(it.texts[0]), count(it.texts[1]))
    seal = it.shown or legacy.seal_of(it.cut, key)
    fold = Fold(it.start, it.cut, key, it.carried, it.memory, it.texts, tokens, Tally(), it.budget, seal)
    return replace(fold, owed=it.owed), bytes.fromhex(it.tally)


def dump_tally(tally: Tally) -> bytes:
    tally = tally.read()
    names = sorted(tally.uses)  # like names compress better together too
    uses = [tally.uses[name] for name in names]
    columns = [list(map(attrgetter(field), uses)) for field in Use.__struct_fields__] if uses else []
    return _dump_large(_TallyRecord(tally.clock, names, columns))


def load_tally(data: bytes) -> Tally:
    def read() -> Tally:
        with suppress(*DAMAGE):
            if (old := legacy.tally_in(data)) is not None:
                return old
            found = load(data, _TallyRecord)
            return Tally(dict(zip(found.names, map(Use, *found.columns), strict=True)), found.clock)
        return Tally()  # the fold's own index stands in for it

    return Tally(unread=read)


def dump_outcome(outcome: Written | Failure) -> bytes:
    if isinstance(outcome, Failure):
        return dump(StoredOutcome(failure=outcome))
    return packed(dump(StoredOutcome(None, outcome.memory.summaries, outcome.summarizer, outcome.spent)))


def load_outcome(data: bytes) -> StoredOutcome:
    return load(unpacked(data), StoredOutcome)


def packed(data: bytes) -> bytes:
    """Compresses a record that is no item, such as a turn of the journal."""
    packing = zlib.compressobj(zdict=_USUAL_TURN)
    return packing.compress(data) + packing.flush()


def unpacked(data: bytes) -> bytes:
    if legacy.is_plain(data):
        return data
    try:
        return zlib.decompressobj(zdict=_USUAL_TURN).decompress(data)
    except zlib.error:
        raise DamagedRecordError("a stored record is damaged") from None


def dump_message(stored: StoredMessage) -> bytes:
    record = {"format": stored.format, "key": stored.key.hex(), "message": stored.message}
    record |= {"refs": stored.refs} if stored.refs else {}
    # Msgspec is tried first, since `json` blocks other threads on a huge text.
    with suppress(UnicodeEncodeError, TypeError):
        if len(quick := encode(record)) > _HUGE:
            return quick
    return _json(record)


def load_message(data: bytes) -> StoredMessage:
    return load(data, StoredMessage, "key")


def entries_of(messages: Iterable[StoredMessage]) -> list[Entry]:
    entries, tools = [], {}
    for stored in messages:
        message = providers.named(stored.format).read(stored.message, "a stored message")
        for part in message.parts:
            if part.kind == "call":
                tools[part.id] = part.name
            elif part.kind == "result":
                part.name = tools.get(part.id, part.name)
        entries.append(Entry(message, stored.key, kept_refs=stored.refs))
    return entries
