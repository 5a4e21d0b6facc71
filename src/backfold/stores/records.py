"""The stored format's records: the core's objects as JSON, and back.

Fields are spelled out, so that a change to the core cannot change the format unnoticed.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from backfold import formats
from backfold.core.events import Event
from backfold.core.ladder import Ladder
from backfold.core.memory import Memory, Said
from backfold.core.names import Tally, Use
from backfold.core.recall import Archive
from backfold.core.rewrite import Edit, Fold, Rewrite
from backfold.core.text import Count
from backfold.core.transcript import Entry
from backfold.core.turn import Failure, Ticket
from backfold.formats.plain import Json

DAMAGE = (ValueError, LookupError, TypeError, AttributeError)  # what a damaged record raises

_SAID = ("text", "shown", "ref", "latest", "missing")
_MEMORY = ("left_out", "opening_past", "current", "reference")
_USE = ("calls", "mentions", "salience", "defined", "changed", "last", "worth")
_GAUGE = ("smallest", "latest", "window", "input_limit", "ceiling", "binds_reasoning")
_TICKET = ("cut", "budget", "focus", "reason", "failures", "started_at")
_EVENT = (
    *("kind", "reason", "tokens_before", "tokens_after", "cleared_count", "estimated", "budget"),
    *("frozen_tokens", "summarizer", "detail"),
)
_TURN = ("at", "format", "model", "messages", "tokens", "original", "budget", "soft", "hard", "waited")


@dataclass(frozen=True, slots=True)
class StoredTurn:
    at: float
    format: str
    model: str
    messages: int
    tokens: int
    original: int  # what they would have been
    budget: int
    soft: int
    hard: int
    waited: float  # seconds
    events: tuple[Event, ...]
    fold: bytes | None  # the key of the one that it was sent under
    shadow: bool


@dataclass(frozen=True, slots=True)
class StoredMessage:
    format: str
    key: bytes
    message: Any


def dump(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), skipkeys=True, default=_as_sent)
    return text.encode("utf-8", "surrogatepass")


def _as_sent(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes | bytearray) else str(value)


def _pick(source: object, names: Iterable[str]) -> Json:
    return {name: getattr(source, name) for name in names}


def _only(found: Mapping[str, Any], names: Iterable[str]) -> Json:
    return {name: found[name] for name in names}


def _hex(value: bytes | None) -> str | None:
    return value.hex() if value else None


def _bytes(value: str | None) -> bytes | None:
    return bytes.fromhex(value) if value else None


def dump_mark(rewrite: bytes | None, ticket: Ticket | None) -> bytes:
    job = ticket and {"name": ticket.name.hex(), "key": ticket.key.hex(), **_pick(ticket, _TICKET)}
    return dump({"rewrite": _hex(rewrite), "job": job})


def load_mark(data: bytes) -> tuple[bytes | None, Ticket | None]:
    found = json.loads(data)
    job = found["job"]
    ticket = job and Ticket(
        name=bytes.fromhex(job["name"]), key=bytes.fromhex(job["key"]), **_only(job, _TICKET)
    )
    return _bytes(found["rewrite"]), ticket


def dump_rewrite(rewrite: Rewrite, fold: bytes | None) -> bytes:
    edits = [[*place, edit.kind, edit.text] for place, edit in rewrite.edits.items()]
    return dump({"fold": _hex(fold), "edits": edits, "stale": rewrite.stale})


def load_rewrite(data: bytes, count: Count) -> tuple[Rewrite, bytes | None]:
    """Without its fold, and that fold's hash."""
    found = json.loads(data)
    edits = {(index, at): Edit(kind, text, count(text)) for index, at, kind, text in found["edits"]}
    return Rewrite(None, edits, found["stale"]), _bytes(found["fold"])


def dump_fold(fold: Fold, tally: bytes) -> bytes:
    memory = fold.memory
    return dump(
        {
            **_pick(fold, ("start", "cut", "carried", "budget", "texts")),
            "key": fold.key.hex(),
            "tally": tally.hex(),
            "memory": _pick(memory, ("summaries", "pins", "names", *_MEMORY))
            | {"words": [_pick(said, _SAID) for said in memory.words]},
        }
    )


def load_fold(data: bytes, count: Count) -> tuple[Fold, bytes]:
    """With an empty tally, and its own tally's hash. The texts are kept as sent, never written anew."""
    found = json.loads(data)
    kept, (bare, with_recall) = found["memory"], found["texts"]
    memory = Memory(
        summaries=tuple(kept["summaries"]),
        pins=tuple(kept["pins"]),
        names=tuple(kept["names"]),
        words=tuple(Said(**_only(said, _SAID)) for said in kept["words"]),
        **_only(kept, _MEMORY),
    )
    fold = Fold(
        key=bytes.fromhex(found["key"]),
        carried=tuple(found["carried"]),
        memory=memory,
        texts=(bare, with_recall),
        tokens=(count(bare), count(with_recall)),
        tally=Tally(),
        **_only(found, ("start", "cut", "budget")),
    )
    return fold, bytes.fromhex(found["tally"])


def dump_tally(tally: Tally) -> bytes:
    uses = {name: [getattr(use, field) for field in _USE] for name, use in tally.uses.items()}
    return dump({"uses": uses, "clock": tally.clock, "ranked": tally.ranked})


def load_tally(data: bytes) -> Tally:
    found = json.loads(data)
    uses = {name: Use(**dict(zip(_USE, values, strict=True))) for name, values in found["uses"].items()}
    return Tally(uses, found["clock"], [(name, tokens) for name, tokens in found["ranked"]])


def dump_state(ladder: Ladder) -> bytes:
    breaker = ladder.breaker
    return dump(
        {
            "gauges": {model: _pick(gauge, _GAUGE) for model, gauge in ladder.conversation.gauges.items()},
            "breaker": _pick(breaker, ("failures", "failed_at")) | {"open_until": max(breaker.open_until, 0)},
            "active_at": ladder.active_at,
            "latency": ladder.latency,
            "remedy": ladder.feedback.remedy,
        }
    )


def load_state(data: bytes, ladder: Ladder) -> None:
    """In place, since requests in flight hold the gauges."""
    found, conversation = json.loads(data), ladder.conversation
    for model, learned in found["gauges"].items():
        gauge = conversation.gauge(model, conversation.transcript.form)
        for name, value in _only(learned, _GAUGE).items():
            setattr(gauge, name, tuple(value) if isinstance(value, list) else value)
    ladder.breaker.failures = found["breaker"]["failures"]
    ladder.breaker.failed_at = found["breaker"]["failed_at"]
    ladder.active_at, ladder.latency = found["active_at"], found["latency"]
    ladder.feedback.remedy = found["remedy"]


def load_breaker(data: bytes | None) -> tuple[int, float]:
    """Failures in a row, and until when it is open."""
    found = json.loads(data)["breaker"] if data else {}
    return found.get("failures", 0), found.get("open_until", 0)


def dump_outcome(outcome: Iterable[str] | Failure) -> bytes:
    if isinstance(outcome, Failure):
        return dump({"failure": _pick(outcome, ("reason", "detail"))})
    return dump({"summaries": list(outcome)})


def load_outcome(data: bytes) -> list[str] | Failure:
    found = json.loads(data)
    return (
        Failure(**_only(found["failure"], ("reason", "detail"))) if "failure" in found else found["summaries"]
    )


def dump_turn(turn: StoredTurn) -> bytes:
    events = [_pick(event, _EVENT) for event in turn.events]
    return dump(_pick(turn, _TURN) | {"events": events, "fold": _hex(turn.fold), "shadow": turn.shadow})


def load_turn(data: bytes) -> StoredTurn:
    found = json.loads(data)
    events = tuple(Event(**_only(event, _EVENT)) for event in found["events"])
    return StoredTurn(
        events=events, fold=_bytes(found["fold"]), shadow=found["shadow"], **_only(found, _TURN)
    )


def dump_message(stored: StoredMessage) -> bytes:
    return dump({"format": stored.format, "key": stored.key.hex(), "message": stored.message})


def load_message(data: bytes) -> StoredMessage:
    found = json.loads(data)
    return StoredMessage(found["format"], bytes.fromhex(found["key"]), found["message"])


def entries_of(messages: Iterable[StoredMessage]) -> list[Entry]:
    entries, tools = [], {}
    for stored in messages:
        message = formats.named(stored.format).read(stored.message, "a stored message")
        for part in message.parts:
            if part.kind == "call":
                tools[part.id] = part.name
            elif part.kind == "result":
                part.name = tools.get(part.id, part.name)
        entries.append(Entry(message, stored.key))
    return entries


def archive_of(messages: Iterable[StoredMessage]) -> Archive:
    archive = Archive()
    for entry in entries_of(messages):
        archive.add(entry)
    return archive
