"""What sessions read from a store and write to it.

`schema.py` explains the tables. An item's content is stored once for each tenant, however many conversations
have it. Folds are never shared, since one builds on another. Nor are tallies and keyed pins, which are
deleted early.
"""

from __future__ import annotations

import hmac
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from itertools import chain
from typing import Literal, NamedTuple, Self

from backfold.core.state import TALLIES
from backfold.errors import SettingError
from backfold.recall.archive import suffix_of
from backfold.store import contents, schema
from backfold.store.database import Database

MarkKind = Literal["request", "fold", "collapsed"]
# A "trimmed" item is a message that the client no longer sends.
ItemKind = Literal["message", "trimmed", "pin", "fold", "tally", "rewrite"]
LogTable = Literal["turns", "outcomes"]

_AT_ONCE = 500  # values in one statement
_HEADS = 128  # the most conversations that one request is compared with
_HOLDERS = 16  # the most holders read for one reference; a common opening can have thousands
_OUTCOME_FOLDS = 2  # a summary's outcome outlasts this many folds, for replicas that still wait for it
ROW_BYTES = 150  # a row's keys and index entries


class DeletedError(Exception):
    """The conversation was deleted since it was last read, so nothing from before may be stored."""


class Mark(NamedTuple):
    key: bytes
    kind: MarkKind
    conversation: str
    value: bytes


class Item(NamedTuple):
    kind: ItemKind
    key: bytes  # a message's is the prefix key after it; any other's is its hash
    parent: bytes  # the prefix key before a message, or at a fold's cut; a pin's key
    hash: bytes
    number: int = 0  # in order of storing


class Head(NamedTuple):
    """The columns of a conversation's row that a turn needs."""

    id: str
    created: float
    requests: int
    stamp: bytes | None  # the key of its latest request's mark, and 8 random bytes that identify the save
    state: bytes | None  # what it has learned, and its `Bookmark`
    mark: bytes | None  # a copy of that mark's value, since another conversation may overwrite the mark
    tip: bytes | None  # only a pool's conversations have one
    settled: bytes | None  # the tip's `settled_key`, hashed with its scope
    fold: bytes | None  # the hash of the newest fold, which the latest request may not have known of
    about: bytes | None  # the journal's


class Totals(NamedTuple):
    """A conversation's running totals, or a change to them. Each is a column of its row."""

    requests: int = 0
    sent: int = 0  # tokens of the requests that the provider took
    summaries: int = 0  # tokens of our own summary calls
    baseline: int = 0  # tokens that all of it would have taken without backfold
    unfit: int = 0  # requests that would then have been refused; `baseline` has them as they were sent

    @property
    def saved(self) -> int:
        return self.baseline - self.sent - self.summaries

    def plus(self, other: Totals, times: int = 1) -> Totals:
        return Totals(*(ours + times * theirs for ours, theirs in zip(self, other, strict=True)))


class LogRow(NamedTuple):
    """A row of one of the journal's logs."""

    table: LogTable
    at: float  # the time of a turn; 0 for an outcome
    value: bytes
    totals: Totals


class Claim(NamedTuple):
    """A lease as it is stored. One that is released has expired at 0."""

    holder: bytes
    expires: float
    outcome: bytes | None


@dataclass(slots=True)
class Batch:
    """What one turn adds. It is stored whole or not at all."""

    conversation: str
    tenant: str
    now: float
    created: float | None = None  # if set, `save` raises `DeletedError` unless the row was made at that time
    # New values for the conversation's row. A column that is left out, or None, keeps its value.
    columns: dict[str, bytes | int | None] = field(default_factory=dict)
    log: list[LogRow] = field(default_factory=list)
    # What it starts to use: a fold's reference, and the suffixes of long refs.
    references: list[str] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)
    contents: dict[bytes, bytes] = field(default_factory=dict)  # compressed
    folds: dict[bytes, bytes] = field(default_factory=dict)  # compressed on saving, against the latest one

    def add(self, kind: ItemKind, data: bytes, key: bytes = b"", parent: bytes = b"") -> bytes:
        """Adds an item, and returns its hash. Items with one hash share their content."""
        is_shared = kind not in ("fold", "tally") and not (kind == "pin" and parent)
        owner = self.tenant if is_shared else f"{self.tenant}\0{self.conversation}\0"
        hash = sha256(owner.encode() + data).digest()[:20]
        self.items.append(Item(kind, key or hash, parent, hash))
        if kind == "fold":
            self.folds[hash] = data
        else:
            self.contents[hash] = contents.alone(data)
        return hash


class Store:
    """One connection. Its methods block."""

    def __init__(self, database: Database, *, create: bool = True) -> None:
        self.connection = database.connect(create=create)
        self.run = self.connection.run
        try:
            schema.migrate(database, self.connection, create=create)
            salt = self.run("SELECT value FROM backfold_meta WHERE name = 'salt'")
            if not salt:
                raise SettingError(
                    f"{database.name} is damaged: it has no salt. It was left as it is: use a new store"
                )
            self.salt: bytes = salt[0][0].encode()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.connection.close()

    def salted(self, secret: bytes) -> bytes:
        return hmac.digest(self.salt, secret, "sha256")[:16]

    def suffixes(self, tenant: str) -> Callable[[bytes], str]:
        """The function that gives a long ref's suffix from a prefix key."""
        return partial(suffix_of, self.salted(b"suffix" + tenant.encode()))

    def tenant(self, conversation: str) -> str:
        rows = self.run("SELECT tenant FROM backfold_conversations WHERE id = ?", conversation)
        return str(rows[0][0]) if rows else ""

    def is_owned(self, conversation: str) -> bool:
        query = (
            "SELECT 1 FROM backfold_conversations WHERE id = ? AND (owner IS NOT NULL OR name IS NOT NULL)"
        )
        return bool(self.run(query, conversation))

    def holders(self, reference: str) -> list[str]:
        """The latest conversations that were sent this reference or suffix."""
        rows = self.run(
            "SELECT id FROM backfold_references JOIN backfold_conversations ON id = conversation"
            " WHERE hash = ? ORDER BY updated DESC LIMIT ?",
            *(self._hash(reference), _HOLDERS),
        )
        return [id for (id,) in rows]

    def ping(self) -> None:
        """Tests the store with a write, since a locked or full store can still be read."""
        self.count_up("pings", 1)

    def count_up(self, name: Literal["pings", "unlogged"], more: int) -> None:
        with self.connection.transaction():
            self.run(
                "INSERT INTO backfold_meta VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value ="
                " CAST(CAST(backfold_meta.value AS BIGINT) + CAST(excluded.value AS BIGINT) AS TEXT)",
                *(name, str(more)),
            )

    def marks(self, keys: Sequence[bytes]) -> list[Mark]:
        query = "SELECT key, kind, conversation, value FROM backfold_marks WHERE key IN ({})"
        return [Mark(*row) for places, some in chunks(keys) for row in self.run(query.format(places), *some)]

    def heads(self, **wanted: Sequence[object]) -> list[Head]:
        """The latest conversations that have any of these values, as in `heads(id=["a"])`."""
        tests = (
            f"{column} IN ({', '.join('?' * len(values))})" for column, values in wanted.items() if values
        )
        query = f"SELECT {', '.join(Head._fields)} FROM backfold_conversations WHERE {' OR '.join(tests)}"
        rows = self.run(f"{query} ORDER BY updated DESC LIMIT {_HEADS}", *chain(*wanted.values()))
        return [Head(*row) for row in rows]

    def head(self, conversation: str) -> Head | None:
        return next(iter(self.heads(id=[conversation])), None)

    def items(self, conversation: str, kind: ItemKind, after: int = 0) -> list[Item]:
        query = (
            "SELECT kind, key, parent, hash, number FROM backfold_items"
            " WHERE conversation = ? AND kind = ? AND number > ? ORDER BY number"
        )
        return [Item(*row) for row in self.run(query, conversation, kind, after)]

    def contents(self, hashes: Sequence[bytes]) -> list[bytes]:
        return contents.read(hashes, self._rows)

    def _rows(self, hashes: Sequence[bytes]) -> dict[bytes, bytes]:
        query = "SELECT hash, data FROM backfold_contents WHERE hash IN ({})"
        return dict(row for places, some in chunks(hashes) for row in self.run(query.format(places), *some))

    def save(self, batch: Batch) -> None:
        id = batch.conversation
        with self.connection.transaction():
            self._save_row(batch)
            made = "SELECT 1 FROM backfold_conversations WHERE id = ? AND created = ?"
            if batch.created is not None and not self.run(made, id, batch.created):
                raise DeletedError
            # Rows are written in sorted order, so that two transactions cannot deadlock.
            if batch.folds:
                self._add_with_folds(batch)
            elif batch.items:
                self.add_items(id, batch.items, batch.contents)
            for item in batch.items:
                if item.kind == "pin" and item.parent:  # it replaces the pins that have its key
                    same = {one.key for one in self.items(id, "pin") if one.parent == item.parent}
                    self._drop(id, "pin", sorted(same - {item.key}))
            for mark in sorted(batch.marks):
                self.run(
                    "INSERT INTO backfold_marks VALUES (?, ?, ?, ?) ON CONFLICT (key, kind)"
                    " DO UPDATE SET conversation = excluded.conversation, value = excluded.value",
                    *mark,
                )
            self._insert_log(id, batch.log)
            if batch.references:
                held = sorted((self._hash(reference), id) for reference in batch.references)
                insert = "INSERT INTO backfold_references VALUES (?, ?) ON CONFLICT DO NOTHING"
                self.connection.run_many(insert, held)

    def _save_row(self, batch: Batch) -> None:
        values = [
            *(one.value for one in batch.log),
            *(mark.value for mark in batch.marks),
            *batch.contents.values(),
        ]
        first = {"id": batch.conversation, "tenant": batch.tenant, "created": batch.now}
        given = {"updated": batch.now, "fold": next(iter(batch.folds), None), **batch.columns}
        replaced = {column: value for column, value in given.items() if value is not None}
        added = {**_sum(batch.log)._asdict(), "size": _size(values)}
        row: dict[str, object] = {**first, **replaced, **added}
        changes = [f"{column} = excluded.{column}" for column in replaced]
        changes += [f"{column} = old.{column} + excluded.{column}" for column in added]
        self.run(
            f"INSERT INTO backfold_conversations AS old ({', '.join(row)})"
            f" VALUES ({', '.join('?' * len(row))}) ON CONFLICT (id) DO UPDATE SET {', '.join(changes)}",
            *row.values(),
        )

    def add_items(self, id: str, items: Sequence[Item], rows: dict[bytes, bytes]) -> None:
        many = self.connection.run_many
        many("INSERT INTO backfold_contents VALUES (?, ?) ON CONFLICT DO NOTHING", sorted(rows.items()))
        many(
            "INSERT INTO backfold_items (conversation, kind, key, parent, hash)"
            " VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            [(id, *item[:4]) for item in items],
        )

    def _add_with_folds(self, batch: Batch) -> None:
        """Adds the items, and deletes what a new fold makes needless. The conversation's row is locked."""
        id = batch.conversation
        latest = next((item.hash for item in reversed(self.items(id, "fold"))), b"")
        # Requests that waited for one summary may each bring its fold, which must count only once.
        new = {hash: data for hash, data in batch.folds.items() if hash != latest}
        folds = {hash: contents.delta(data, latest, self._rows) for hash, data in new.items()}
        # A tally that is used again becomes the newest.
        freed = self._drop(id, "tally", [item.key for item in batch.items if item.kind == "tally"])
        self.add_items(id, batch.items, batch.contents | folds)

        # The store keeps the tallies that a conversation keeps in memory, so a restart changes no view.
        freed += self._drop(id, "tally", [item.key for item in self.items(id, "tally")[:-TALLIES]])
        grown = _size([*folds.values()]) - freed
        self.run("UPDATE backfold_conversations SET size = size + ? WHERE id = ?", grown, id)

        if new:
            finished = "conversation = ? AND outcome IS NOT NULL"
            self.run(f"DELETE FROM backfold_leases WHERE {finished} AND folds_since >= ?", id, _OUTCOME_FOLDS)
            self.run(f"UPDATE backfold_leases SET folds_since = folds_since + 1 WHERE {finished}", id)

    def _drop(self, id: str, kind: ItemKind, hashes: Sequence[bytes]) -> int:
        """Returns the bytes that they took."""
        size = _size([*self._rows(hashes).values()])
        for hash in hashes:
            self.run(
                "DELETE FROM backfold_items WHERE conversation = ? AND kind = ? AND key = ?", id, kind, hash
            )
            self.run(
                "DELETE FROM backfold_contents"
                " WHERE hash = ? AND NOT EXISTS (SELECT 1 FROM backfold_items WHERE hash = ?)",
                *(hash, hash),
            )
        return size

    def _hash(self, reference: str) -> bytes:
        return self.salted(reference.encode("utf-8", "replace"))

    def amend(self, conversation: str, stamp: bytes, state: bytes, tip: bytes | None, about: bytes) -> None:
        """Saves what was learned after a turn, unless a later turn has been saved."""
        update = "UPDATE backfold_conversations SET state = ?, tip = ?, about = ? WHERE id = ? AND stamp = ?"
        self.run(update, state, tip, about, conversation, stamp)

    def add_log(self, conversation: str, created: float, log: Sequence[LogRow]) -> None:
        """Adds rows between two saves, unless the conversation that was made then has been deleted."""
        row, at = "WHERE id = ? AND created = ?", max(one.at for one in log)
        added = ", ".join(f"{column} = {column} + ?" for column in (*Totals._fields, "size"))
        with self.connection.transaction():
            self.run(
                f"UPDATE backfold_conversations SET {added},"
                f" updated = CASE WHEN updated < ? THEN ? ELSE updated END {row}",
                *(*_sum(log), _size([one.value for one in log]), at, at, conversation, created),
            )
            if self.run(f"SELECT 1 FROM backfold_conversations {row}", conversation, created):
                self._insert_log(conversation, log)

    def _insert_log(self, id: str, log: Sequence[LogRow]) -> None:
        for row in log:
            self.run(f"INSERT INTO backfold_{row.table} (conversation, value) VALUES (?, ?)", id, row.value)

    def lease(self, key: bytes) -> Claim | None:
        query = "SELECT holder, expires, outcome FROM backfold_leases WHERE key = ?"
        return next((Claim(*row) for row in self.run(query, key)), None)

    def claim(self, key: bytes, conversation: str, seen: Claim | None, new: Claim) -> Claim | None:
        """Replace the lease that was `seen`, unless it has changed since. Returns the one that stands."""
        if seen is None:
            insert = "INSERT INTO backfold_leases VALUES (?, ?, ?, ?, ?, 0) ON CONFLICT DO NOTHING"
            self.run(insert, key, conversation, *new)
        else:
            self.run(
                "UPDATE backfold_leases SET holder = ?, expires = ?, outcome = ?, folds_since = 0"
                " WHERE key = ? AND holder = ? AND expires = ?",
                *(*new, key, seen.holder, seen.expires),
            )
        return self.lease(key)

    def extend(self, leases: Mapping[bytes, bytes], expires: float) -> None:
        """`leases` has each holder's key."""
        for places, holders in chunks(list(leases)):
            self.run(
                "UPDATE backfold_leases SET expires = ? WHERE outcome IS NULL AND expires > 0"
                f" AND key IN ({places}) AND holder IN ({places})",
                *(expires, *(leases[holder] for holder in holders), *holders),
            )

    def release(self, key: bytes, holder: bytes, outcome: bytes | None) -> None:
        """A summary is not stored if its conversation was deleted meanwhile."""
        self.run(
            "UPDATE backfold_leases SET expires = 0, outcome = CASE WHEN"
            " EXISTS (SELECT 1 FROM backfold_conversations WHERE id = conversation) THEN ? ELSE outcome END"
            " WHERE key = ? AND holder = ? AND outcome IS NULL",
            *(outcome, key, holder),
        )

    def withdraw(self, key: bytes) -> None:
        self.run("DELETE FROM backfold_leases WHERE key = ?", key)

    def window(self, key: bytes, since: float) -> tuple[float, bytes] | None:
        query = "SELECT learned, value FROM backfold_windows WHERE key = ? AND learned > ?"
        return next(iter(self.run(query, self.salted(key), since)), None)

    def learn_window(self, key: bytes, now: float, value: bytes) -> None:
        self.run(
            "INSERT INTO backfold_windows VALUES (?, ?, ?)"
            " ON CONFLICT (key) DO UPDATE SET learned = excluded.learned, value = excluded.value",
            *(self.salted(key), now, value),
        )


def _sum(log: Sequence[LogRow]) -> Totals:
    return Totals(*map(sum, zip(*(row.totals for row in log), strict=True)))


def _size(values: Sequence[bytes]) -> int:
    return sum(map(len, values)) + ROW_BYTES * len(values)


def chunks(values: Sequence[bytes]) -> Iterator[tuple[str, Sequence[bytes]]]:
    """Splits the values into groups that fit one statement, each with its placeholders."""
    for start in range(0, len(values), _AT_ONCE):
        some = values[start : start + _AT_ONCE]
        yield ", ".join("?" * len(some)), some
