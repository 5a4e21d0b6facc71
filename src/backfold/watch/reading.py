"""The queries by which the page and `backfold sessions` read a store. None of them writes."""

from __future__ import annotations

import zlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from backfold.core.learned import Breaker, Learned
from backfold.core.rewrite import Fold
from backfold.memory.text import Memory
from backfold.store import contents, records
from backfold.store.records import StoredEdit
from backfold.store.scope import Scope
from backfold.store.store import Item, LogTable, Store, Totals
from backfold.transcript.transcript import Place
from backfold.watch.journal import About, Outcome, StoredTurn, load_outcome, load_turn

_LISTED = (
    f"SELECT id, tenant, created, updated, size, latest, state, about, {', '.join(Totals._fields)}"
    " FROM backfold_conversations"
)


@dataclass(frozen=True, slots=True)
class Listed:
    """One conversation, as far as its own row describes it."""

    id: str
    tenant: str  # a salted hash; empty for the library's sessions
    created: float
    updated: float
    totals: Totals
    size: int  # bytes, roughly
    latest: StoredTurn | None
    breaker: Breaker
    about: About


@dataclass(frozen=True, slots=True)
class StoredFold:
    key: bytes
    first: int  # the first message that no earlier fold had replaced
    cut: int
    memory: str
    originals: list[Item]  # the messages from `first` to `cut`
    parts: Memory


@dataclass(frozen=True, slots=True)
class LatestView:
    """How the agent's latest request was rewritten."""

    fold: Fold | None
    edits: dict[Place, StoredEdit]
    reach: tuple[int, bytes]  # the length and key of the prefix whose messages are stored


def count(store: Store, *, side: bool | None = None) -> int:
    """`side` picks the conversations that have had only side requests, or the others. None picks all."""
    return int(store.run(f"SELECT COUNT(*) FROM backfold_conversations {_only(side)}")[0][0])


def conversations(store: Store, limit: int, offset: int = 0, *, side: bool | None = None) -> list[Listed]:
    """The most recently used come first."""
    rows = store.run(f"{_LISTED} {_only(side)} ORDER BY updated DESC LIMIT ? OFFSET ?", limit, offset)
    return list(map(_listed, rows))


def owned(store: Store, owner: str, limit: int) -> list[Listed]:
    """The same, for one owner."""
    hashed, _ = Scope(owner=owner).hashed_names(store)
    return list(
        map(_listed, store.run(f"{_LISTED} WHERE owner = ? ORDER BY updated DESC LIMIT ?", hashed, limit))
    )


def abouts(store: Store, after: str, limit: int) -> list[tuple[str, float, int, bytes | None]]:
    """The next ids in order, each with its time of last use, its `side` and its `About`, not yet parsed."""
    query = "SELECT id, updated, side, about FROM backfold_conversations WHERE id > ? ORDER BY id LIMIT ?"
    return store.run(query, after, limit)


def conversation(store: Store, id: str) -> Listed | None:
    if id.isprintable() and (rows := store.run(f"{_LISTED} WHERE id = ?", id)):
        return _listed(rows[0])
    return None


def named(store: Store, start: str) -> list[Listed]:
    """The conversation with this id, or else up to two whose ids start with it."""
    if exact := conversation(store, start):
        return [exact]
    if not start.isprintable():
        return []
    return list(map(_listed, store.run(f"{_LISTED} WHERE substr(id, 1, {len(start)}) = ? LIMIT 2", start)))


def summarizing(store: Store, now: float) -> set[str]:
    """The conversations for which a live process is writing a summary."""
    query = "SELECT conversation FROM backfold_leases WHERE outcome IS NULL AND expires > ?"
    return {id for (id,) in store.run(query, now + store.connection.skew)}


def turns(store: Store, id: str) -> list[StoredTurn]:
    query = "SELECT value FROM backfold_turns WHERE conversation = ? ORDER BY number"
    return [load_turn(value) for (value,) in store.run(query, id)]


def outcomes(store: Store, id: str) -> list[Outcome]:
    query = "SELECT value FROM backfold_outcomes WHERE conversation = ? ORDER BY number"
    return [load_outcome(value) for (value,) in store.run(query, id)]


def unlogged(store: Store) -> int:
    """The requests that outages have kept out of the journal for good."""
    return sum(
        int(value) for (value,) in store.run("SELECT value FROM backfold_meta WHERE name = 'unlogged'")
    )


def rows_after(store: Store, table: LogTable, id: str, number: int, limit: int) -> list[tuple[int, bytes]]:
    """The turns or outcomes after `number`, each with its own number and not yet parsed."""
    query = f"SELECT number, value FROM backfold_{table} WHERE conversation = ? AND number > ?"
    return store.run(f"{query} ORDER BY number LIMIT ?", id, number, limit)


def count_up_to(store: Store, table: LogTable, id: str, number: int) -> int:
    query = f"SELECT COUNT(*) FROM backfold_{table} WHERE conversation = ? AND number <= ?"
    return int(store.run(query, id, number)[0][0])


def fold_keys(store: Store, id: str) -> list[bytes]:
    """The oldest comes first."""
    return list(dict.fromkeys(item.parent for item in store.items(id, "fold")))


def folds(store: Store, id: str, only: Collection[str] | None = None) -> list[StoredFold]:
    """The folds, oldest first, or `only` those with these hex keys. Each has its latest memory text."""
    hashes = {item.parent: item.hash for item in store.items(id, "fold")}
    messages = {item.key: item for item in store.items(id, "message")}
    found = []
    for data in store.contents([hash for key, hash in hashes.items() if only is None or key.hex() in only]):
        fold, _ = records.load_fold(data, len)
        items: list[Item] = []
        key = fold.key
        while key in messages and len(items) < fold.cut - fold.start:
            items.append(messages[key])
            key = messages[key].parent
            if key in hashes:  # An earlier fold ends here.
                break
        first = fold.cut - len(items)
        found.append(StoredFold(fold.key, first, fold.cut, fold.texts[0], items[::-1], fold.memory))
    return found


def content_start(store: Store, hash: bytes, most: int) -> tuple[bytes, bool]:
    """At most `most` bytes of a stored message, and whether that is all. The rest is never fetched."""
    ((packed,),) = store.run(f"SELECT substr(data, 1, {most}) FROM backfold_contents WHERE hash = ?", hash)
    unpacker = contents.unpacker()
    try:
        return unpacker.decompress(packed, most), unpacker.eof
    except zlib.error:
        raise contents.DamagedRecordError("a stored text is damaged") from None


def latest_view(store: Store, listed: Listed) -> LatestView:
    about, predates_journal = listed.about, listed.about.last is None
    edits, hash = records.load_edits(store.contents([about.rewrite])[0]) if about.rewrite else ({}, b"")
    # A view that the caller stored has only its fold's text, so the newest fold is taken to be that one.
    if not hash and (about.inherited or predates_journal):
        hash = next((item.hash for item in reversed(store.items(listed.id, "fold"))), b"")
    if not hash:
        return LatestView(None, edits, about.reach)
    fold, _ = records.load_fold(store.contents([hash])[0], len)
    return LatestView(fold, edits, (fold.cut, fold.key) if predates_journal else about.reach)


def _only(side: bool | None) -> str:
    return "" if side is None else f"WHERE side = {int(side)}"


def _listed(row: Any) -> Listed:
    id, tenant, created, updated, size, latest, state, about, *totals = row
    turn = load_turn(latest) if latest else None
    breaker = records.load(state, Learned).breaker if state else Breaker()
    about = records.load(about, About) if about else About()
    return Listed(id, tenant, created, updated, Totals(*totals), size, turn, breaker, about)
