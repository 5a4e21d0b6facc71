"""The stored format's records: the core's objects as JSON, and back.

A record has the fields of its Struct, in their order, so a change to one of those is a change of format.
A test compares their bytes with a stored file's. Released records spell their keys in hex.
Turns and outcomes are no items, so they are compressed here.
"""

from __future__ import annotations

import base64
import dataclasses
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from operator import eq
from typing import Any, TypeVar

from msgspec import Struct, ValidationError, convert, to_builtins
from msgspec.json import encode
from msgspec.structs import replace

from backfold import providers
from backfold.core.events import Event
from backfold.core.folding import Failure, Spent, Written
from backfold.core.rewrite import Edit, EditKind, Fold, Rewrite
from backfold.core.state import Ticket
from backfold.memory.name_finding import Use, names_in, salience_among
from backfold.memory.names import Tally
from backfold.memory.text import Memory
from backfold.providers.prices import Lifetime
from backfold.text import Count
from backfold.transcript.open_calls import Place
from backfold.transcript.seal import Seal
from backfold.transcript.transcript import Entry, Transcript

T = TypeVar("T")
Inner = Mapping[Place, tuple[int, str, int]]  # an edit's own text, between the lengths of the original's ends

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


class StoredTurn(Struct, frozen=True, omit_defaults=True):
    at: float
    format: str
    model: str
    messages: int
    tokens: int
    original: int  # the tokens that the request itself has
    budget: int
    soft: int
    hard: int
    waited: float  # seconds
    events: tuple[Event, ...]
    fold: bytes | None  # the key of the fold that the view used
    shadow: bool
    # Version 1 has none of these.
    tag: int = 0  # by which its answer names it
    frozen: int = 0  # tokens, like `memory`
    memory: int = 0
    edited: tuple[Place, ...] = ()  # what this turn cleared or shortened
    lifetime: Lifetime | None = None  # of the prompt cache, unless it is the usual one
    side: bool = False  # not the agent's own request, but one for another model or without its tools
    refused: bool = False


class StoredMessage(Struct, frozen=True):
    format: str
    key: bytes
    message: Any
    refs: Sequence[str] = ()  # if it is redacted, those of the original


class StoredEdit(Struct, frozen=True):
    kind: EditKind
    text: str
    head: int  # the characters of the original that go before the text, and after it
    tail: int

    def shown(self, original: str) -> str:
        return original[: self.head] + self.text + (original.rstrip()[-self.tail :] if self.tail else "")


class StoredOutcome(Struct, omit_defaults=True):
    failure: Failure | None = None
    summaries: tuple[str, ...] = ()
    summarizer: str | None = None
    spent: Spent | None = None


class _Mark(Struct):
    rewrite: str | None  # its hash
    job: dict[str, Any] | None


class _Rewrite(Struct, omit_defaults=True):
    fold: str | None  # its hash
    edits: list[tuple[int, int, EditKind, str]]
    stale: int
    ends: Sequence[
        tuple[int, int]
    ] = ()  # for each edit, the characters of the original that go around its text


class _Fold(Struct):
    start: int
    cut: int
    carried: tuple[int, ...]
    budget: int
    texts: tuple[str, str]  # as they were sent; they are never rendered again
    key: str
    tally: str  # its hash
    memory: Memory
    shown: Seal | None = None  # before version 3, only a follow-up's fold has one


class _Tally(Struct):
    clock: int
    names: list[str]
    columns: list[list[int]]  # one for each field of a use, since like numbers compress better together


class _FirstTally(Struct):
    """As version 1 wrote it: calls, mentions, salience, defined, changed, last and worth."""

    clock: int
    uses: dict[str, tuple[int, int, float, bool, bool, int, float]]


def dump(record: object, **in_hex: bytes | None) -> bytes:
    return _json(to_builtins(record) | _hex(in_hex) if in_hex else to_builtins(record))


def load(data: bytes, kind: type[T], *in_hex: str) -> T:
    return convert(_unhex(json.loads(data), in_hex) if in_hex else json.loads(data), kind)


def _json(value: object) -> bytes:
    """Unlike msgspec's encoder, this one takes the lone surrogates that clients do send."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), skipkeys=True, default=_as_sent)
    return text.encode("utf-8", "surrogatepass")


def _as_sent(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes | bytearray) else str(value)


def _hex(keys: dict[str, bytes | None]) -> dict[str, str | None]:
    return {name: key.hex() if key else None for name, key in keys.items()}


def _unhex(found: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return found | {name: found[name] and bytes.fromhex(found[name]) for name in names}


def dump_mark(rewrite: bytes | None, ticket: Ticket | None) -> bytes:
    job = to_builtins(ticket) | _hex({"name": ticket.name, "key": ticket.key}) if ticket else None
    return dump(_Mark(rewrite.hex() if rewrite else None, job))


def load_mark(data: bytes) -> tuple[bytes, Ticket | None]:
    """The hash of its rewrite, if it has one, and its job."""
    mark = load(data, _Mark)
    ticket = None
    if mark.job:
        job = _unhex(mark.job, ("name", "key"))
        ticket = convert({"shown": (job["cut"], job["key"])} | job, Ticket)  # as for a fold with no seal
    return bytes.fromhex(mark.rewrite or ""), ticket


def dump_rewrite(rewrite: Rewrite, fold: bytes | None, inner: Inner | None = None) -> bytes:
    edits = [(*at, edit.kind, inner[at][1] if inner else edit.text) for at, edit in rewrite.edits.items()]
    ends = [(inner[at][0], inner[at][2]) for at in rewrite.edits] if inner else ()
    return dump(_Rewrite(fold.hex() if fold else None, edits, rewrite.stale, ends))


def inner_of(rewrite: Rewrite, transcript: Transcript) -> Inner:
    """An edit keeps the ends of the caller's text. With redaction those are not stored, but only counted."""
    inner = {}
    for place, edit in rewrite.edits.items():
        original = _original(transcript, place)
        head = _alike(original, edit.text)
        rest = edit.text[head:].rstrip()
        tail = _alike(reversed(original), reversed(rest))
        inner[place] = head, transcript.cleaned(rest[: len(rest) - tail] if tail else edit.text[head:]), tail
    return inner


def load_rewrite(data: bytes, count: Count, transcript: Transcript | None = None) -> tuple[Rewrite, bytes]:
    """Returns the rewrite without its fold, and that fold's hash, which is empty if there is none."""
    found, edits = load(data, _Rewrite), {}
    for number, (index, at, kind, text) in enumerate(found.edits):
        if found.ends and transcript:
            (head, tail), whole = found.ends[number], transcript.entries[index].message.parts[at].text
            text = whole[:head] + text + (whole[len(whole.rstrip()) - tail :] if tail else "")
        edits[index, at] = Edit(kind, text, count(text))
    return Rewrite(None, edits, found.stale), bytes.fromhex(found.fold or "")


def load_edits(data: bytes) -> tuple[dict[Place, StoredEdit], bytes]:
    """A rewrite's edits as they are stored, and its fold's hash."""
    found = load(data, _Rewrite)
    ends = found.ends or [(0, 0)] * len(found.edits)
    edits = {
        (index, at): StoredEdit(kind, text, *kept)
        for (index, at, kind, text), kept in zip(found.edits, ends, strict=True)
    }
    return edits, bytes.fromhex(found.fold or "")


def _alike(one: Iterable[str], other: Iterable[str]) -> int:
    """How many characters they start with in common."""
    return sum(takewhile(bool, map(eq, one, other)))


def _original(transcript: Transcript, place: Place) -> str:
    """Without its trailing space, which a client may change."""
    return transcript.entries[place[0]].message.parts[place[1]].text.rstrip()


def dump_fold(fold: Fold, tally: bytes) -> bytes:
    return dump(
        _Fold(
            fold.start,
            fold.cut,
            fold.carried,
            fold.budget,
            fold.texts,
            fold.key.hex(),
            tally.hex(),
            fold.memory,
            fold.seal,
        )
    )


def load_fold(data: bytes, count: Count) -> tuple[Fold, bytes]:
    """Returns the fold with an empty tally, and the hash under which its tally is stored."""
    it = load(data, _Fold)
    key, tokens = bytes.fromhex(it.key), (count(it.texts[0]), count(it.texts[1]))
    seal = it.shown or Seal(it.cut, key)
    fold = Fold(it.start, it.cut, key, it.carried, it.memory, it.texts, tokens, Tally(), it.budget, seal)
    return fold, bytes.fromhex(it.tally)


def dump_tally(tally: Tally) -> bytes:
    tally = tally.read()
    uses = dict(sorted(tally.uses.items()))  # like names compress better together too
    columns = [list(map(int, column)) for column in zip(*uses.values(), strict=True)]
    return dump(_Tally(tally.clock, list(uses), columns))


def load_tally(data: bytes) -> Tally:
    def read() -> Tally:
        with suppress(*DAMAGE):
            if data.startswith(b'{"uses"'):
                return _upgraded(load(data, _FirstTally))
            found = load(data, _Tally)
            return Tally(dict(zip(found.names, map(Use, *found.columns), strict=True)), found.clock)
        return Tally()  # the fold's own index stands in for it

    return Tally(unread=read)


def _upgraded(old: _FirstTally) -> Tally:
    uses = {}
    for name, (calls, mentions, salience, _, _, last, _) in old.uses.items():
        if name in names_in(name):  # version 1 took more for a name
            stood_out = salience_among(round(1 / max(salience, 1e-6)))
            uses[name] = Use(calls, calls, mentions, 0, stood_out, last)
    return Tally(uses, old.clock)


def dump_outcome(outcome: Written | Failure) -> bytes:
    if isinstance(outcome, Failure):
        return dump(StoredOutcome(failure=outcome))
    return _packed(dump(StoredOutcome(None, outcome.memory.summaries, outcome.summarizer, outcome.spent)))


def load_outcome(data: bytes) -> StoredOutcome:
    return load(_unpacked(data), StoredOutcome)


def dump_turn(turn: StoredTurn) -> bytes:
    events = tuple(dataclasses.replace(event, conversation=None) for event in turn.events)
    return _packed(dump(replace(turn, events=events), fold=turn.fold))


def load_turn(data: bytes) -> StoredTurn:
    return load(_unpacked(data), StoredTurn, "fold")


def _packed(data: bytes) -> bytes:
    packing = zlib.compressobj(zdict=_USUAL_TURN)
    return packing.compress(data) + packing.flush()


def _unpacked(data: bytes) -> bytes:
    with suppress(zlib.error):  # version 1 wrote plain JSON
        return zlib.decompressobj(zdict=_USUAL_TURN).decompress(data)
    return data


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
        entries.append(Entry(message, stored.key, refs=stored.refs))
    return entries
