"""A store as its operator sees it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from backfold.core.learned import Breaker, Learned
from backfold.core.rewrite import Fold
from backfold.memory.text import Memory
from backfold.store import records
from backfold.store.contents import DamagedRecordError
from backfold.store.records import StoredEdit
from backfold.store.store import Item, Store
from backfold.transcript.transcript import Place
from backfold.watch.journal import About, StoredTurn, load_turn

Log = Literal["turns", "outcomes"]

_PACKED_START = 1 << 20  # bytes
_LISTED = (
    "SELECT id, tenant, created, updated, requests, sent, original, size, latest, state, about"
    " FROM backfold_conversations"
)


@dataclass(frozen=True, slots=True)
class Listed:
    id: str
    tenant: str  # a salted hash; empty for the library's sessions
    created: float
    updated: float
    requests: int
    sent: int  # tokens, over all requests
    original: int
    size: int  # bytes, roughly
    latest: StoredTurn | None
    breaker: Breaker
    about: About

    def breaker_state(self, now: float) -> Literal["closed", "open", "half_open"]:
        """After its cool-down it is half open, until a summary succeeds."""
        if self.breaker.is_open(now):
            return "open"
        return "half_open" if self.breaker.open_until else "closed"


@dataclass(frozen=True, slots=True)
class StoredFold:
    key: bytes
    first: int  # the first message that no earlier fold had replaced
    cut: int
    memory: str
    originals: tuple[Item, ...]
    parts: Memory


def count(store: Store, *, side: bool | None = None) -> int:
    """`side` picks those that have had only side requests, or the others."""
    return int(store.run(f"SELECT COUNT(*) FROM backfold_conversations {_only(side)}")[0][0])


def conversations(store: Store, limit: int, offset: int = 0, *, side: bool | None = None) -> list[Listed]:
    """The most recently used first."""
    rows = store.run(f"{_LISTED} {_only(side)} ORDER BY updated DESC LIMIT ? OFFSET ?", limit, offset)
    return list(map(_listed, rows))


def conversation(store: Store, id: str) -> Listed | None:
    return next(map(_listed, store.run(f"{_LISTED} WHERE id = ?", id)), None) if id.isprintable() else None


def named(store: Store, start: str) -> list[Listed]:
    """The conversation with this id, or else up to two whose ids start so."""
    if (exact := conversation(store, start)) or not (start and start.isprintable()):
        return [exact] if exact else []
    return list(map(_listed, store.run(f"{_LISTED} WHERE substr(id, 1, {len(start)}) = ? LIMIT 2", start)))


def summarizing(store: Store, now: float) -> set[str]:
    """The conversations for which a live process is writing a summary."""
    query = "SELECT conversation FROM backfold_leases WHERE outcome IS NULL AND expires > ?"
    return {id for (id,) in store.run(query, now + store.connection.skew)}


def turns(store: Store, id: str) -> list[StoredTurn]:
    query = "SELECT value FROM backfold_turns WHERE conversation = ? ORDER BY number"
    return [load_turn(value) for (value,) in store.run(query, id)]


def rows_after(store: Store, table: Log, id: str, number: int, limit: int) -> list[tuple[int, bytes]]:
    """The turns or outcomes after `number`, each with its own number and not yet parsed."""
    query = f"SELECT number, value FROM backfold_{table} WHERE conversation = ? AND number > ?"
    return store.run(f"{query} ORDER BY number LIMIT ?", id, number, limit)


def rows_up_to(store: Store, table: Log, id: str, number: int) -> int:
    query = f"SELECT COUNT(*) FROM backfold_{table} WHERE conversation = ? AND number <= ?"
    return int(store.run(query, id, number)[0][0])


def fold_keys(store: Store, id: str) -> list[bytes]:
    """The oldest first."""
    return list(dict.fromkeys(item.parent for item in store.items(id, "fold")))


def folds(store: Store, id: str, only: Collection[str] | None = None) -> list[StoredFold]:
    """The folds, oldest first, or `only` those with these hex keys. Each has its latest memory text."""
    latest = {item.parent: item.hash for item in store.items(id, "fold")}
    messages = {item.key: item for item in store.items(id, "message")}
    found = []
    for data in store.contents([hash for key, hash in latest.items() if only is None or key.hex() in only]):
        fold, _ = records.load_fold(data, len)
        items: list[Item] = []
        key = fold.key
        while key in messages and len(items) < fold.cut - fold.start and not (items and key in latest):
            items.append(messages[key])
            key = messages[key].parent
        first = fold.cut - len(items)
        found.append(StoredFold(fold.key, first, fold.cut, fold.texts[0], (*items[::-1],), fold.memory))
    return found


def viewed(store: Store, listed: Listed) -> tuple[Fold | None, dict[Place, StoredEdit]]:
    """The fold and the edits of the agent's latest view. Where only its text is known, the newest fold."""
    about = listed.about
    edits, hash = records.load_edits(store.contents([about.rewrite])[0]) if about.rewrite else ({}, b"")
    if not hash and (about.inherited or not about.last):
        hash = next((item.hash for item in reversed(store.items(listed.id, "fold"))), b"")
    return records.load_fold(store.contents([hash])[0], len)[0] if hash else None, edits


def packed_start(store: Store, hash: bytes) -> bytes:
    """The start of an original, still compressed, so that a huge one takes no longer than any other."""
    rows = store.run(f"SELECT substr(data, 1, {_PACKED_START}) FROM backfold_contents WHERE hash = ?", hash)
    if not rows:
        raise DamagedRecordError("a stored text is missing")
    return bytes(rows[0][0])


def _only(side: bool | None) -> str:
    return "" if side is None else f"WHERE side = {int(side)}"


def _listed(row: Any) -> Listed:
    *facts, latest, state, about = row
    breaker = records.load(state, Learned).breaker if state else Breaker()
    turn, about = latest and load_turn(latest), records.load(about, About) if about else About()
    values: Any = (*facts, turn, breaker, about)
    return Listed(*values)
