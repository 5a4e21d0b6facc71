"""Deleting conversations: by id or owner, or the oldest by age and size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from backfold.errors import SettingError
from backfold.store.scope import Scope
from backfold.store.store import ROW_BYTES, Item, Store
from backfold.text import printable

_A_DAY = 86_400
_DEFAULTS = MappingProxyType({"keep_days": 30.0, "keep_mb": 1024.0})


@dataclass(frozen=True, slots=True)
class Retention:
    """A limit of None means the one that the store remembers, or else the default."""

    keep_days: float | None = None  # since a conversation's last request
    keep_mb: float | None = None  # over all conversations

    def __post_init__(self) -> None:
        for name, limit in self.given.items():
            if not _is_limit(str(limit)):
                raise SettingError(f"{name} must be a number from 0, found {limit!r}")

    @property
    def given(self) -> dict[str, float]:
        return {name: limit for name in _DEFAULTS if (limit := getattr(self, name)) is not None}


def remember(store: Store, retention: Retention) -> None:
    """Stores the limits, so that a command given none does not cut a large store down to the defaults."""
    for name, limit in retention.given.items():
        store.run(
            "INSERT INTO backfold_meta VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value",
            *(name, str(limit)),
        )


def _remembered(store: Store) -> dict[str, float]:
    """A stored limit that is no number from 0 is deleted, so that the default applies."""
    limits = {}
    for name, text in store.run("SELECT name, value FROM backfold_meta WHERE name IN (?, ?)", *_DEFAULTS):
        if _is_limit(text):
            limits[name] = float(text)
        else:
            store.run("DELETE FROM backfold_meta WHERE name = ? AND value = ?", name, text)
    return limits


def _is_limit(text: str) -> bool:
    try:
        return float(text) >= 0
    except ValueError:
        return False


def oldest(limits: Mapping[str, float], now: float) -> float:
    """The earliest time of last use with which a conversation is kept."""
    return now - {**_DEFAULTS, **limits}["keep_days"] * _A_DAY


def prune(store: Store, retention: Retention, now: float) -> list[str]:
    """Deletes the conversations beyond the limits, and returns their ids."""
    limits = _DEFAULTS | _remembered(store) | retention.given
    since, most = oldest(limits, now), limits["keep_mb"] * 2.0**20
    # A conversation that is over the size limit by itself is deleted, and does not count against the others.
    rows = store.run(
        "SELECT id FROM (SELECT id, updated, size,"
        " SUM(CASE WHEN size > ? THEN 0 ELSE size END) OVER (ORDER BY updated DESC, id) AS filled"
        " FROM backfold_conversations) AS sized WHERE updated < ? OR size > ? OR filled > ? ORDER BY updated",
        *(most, since, most, most),
    )
    ids = [id for (id,) in rows]
    store.run("DELETE FROM backfold_windows WHERE learned < ?", since)
    # A summary that ended after its conversation was deleted leaves its lease behind.
    store.run(
        "DELETE FROM backfold_leases WHERE expires < ?"
        " AND NOT EXISTS (SELECT 1 FROM backfold_conversations WHERE id = conversation)",
        now,
    )
    delete(store, ids)
    return ids


def delete_of(name: str, owner: str, store: Store) -> list[str]:
    """Deletes an owner's conversations with this name, or with no name all. Returns their ids."""
    scope, query = Scope.named(name, owner), "SELECT id FROM backfold_conversations WHERE"
    of_owner, of_name = scope.hashed_names(store)
    rows = (
        store.run(f"{query} name = ? OR id = ?", of_name, printable(scope.id))
        if name
        else store.run(f"{query} owner = ?", of_owner)
    )
    delete(store, ids := [id for (id,) in rows])
    return ids


def delete(store: Store, ids: Sequence[str]) -> None:
    for id in ids:
        with store.connection.transaction(alone=True):  # one transaction each, so that turns get in between
            _delete_text(store, id)
            for table in ("turns", "outcomes"):
                store.run(f"DELETE FROM backfold_{table} WHERE conversation = ?", id)
            store.run("DELETE FROM backfold_conversations WHERE id = ?", id)
    if ids:
        store.connection.reclaim()


def keep_only_trimmed(store: Store, id: str, more: Sequence[Item]) -> None:
    """For a client that has trimmed its history: `more` messages are set aside for the export. All else goes.

    It needs an `alone` transaction.
    """
    store.add_items(id, [item._replace(kind="trimmed") for item in more], {})
    _delete_text(store, id, spared="trimmed")
    store.run(
        "UPDATE backfold_conversations SET about = NULL, size = (SELECT COALESCE(SUM(length(data) + ?), 0)"
        " FROM backfold_items JOIN backfold_contents USING (hash) WHERE conversation = ?) WHERE id = ?",
        *(ROW_BYTES, id, id),
    )


def _delete_text(store: Store, id: str, spared: str = "") -> None:
    """Deletes a conversation's items and what was made from them, except the items of the `spared` kind."""
    store.run(
        "DELETE FROM backfold_contents"
        " WHERE hash IN (SELECT hash FROM backfold_items WHERE conversation = ? AND kind <> ?) AND NOT EXISTS"
        " (SELECT 1 FROM backfold_items AS other"
        " WHERE other.hash = backfold_contents.hash AND (other.conversation <> ? OR other.kind = ?))",
        *(id, spared, id, spared),
    )
    store.run("DELETE FROM backfold_items WHERE conversation = ? AND kind <> ?", id, spared)
    for table in ("marks", "leases", "references"):
        store.run(f"DELETE FROM backfold_{table} WHERE conversation = ?", id)
