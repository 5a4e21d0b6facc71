"""Deleting conversations: one by its id, or the oldest by age and size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING

from backfold.errors import SettingError

if TYPE_CHECKING:
    from backfold.stores.store import Store

_A_DAY = 86_400
_DEFAULTS = MappingProxyType({"keep_days": 30.0, "keep_mb": 1024.0})


@dataclass(frozen=True, slots=True)
class Retention:
    """None stands for what a proxy last told this store, or else for the default."""

    keep_days: float | None = None  # since a conversation's last request
    keep_mb: float | None = None  # over all conversations

    def __post_init__(self) -> None:
        if not all(limit >= 0 for limit in self.given.values()):
            raise SettingError("keep_days and keep_mb must be 0 or more")

    @property
    def given(self) -> dict[str, float]:
        return {name: limit for name in _DEFAULTS if (limit := getattr(self, name)) is not None}


def remember(store: Store, retention: Retention) -> None:
    """So that a command with no limits of its own does not cut a large store down to the defaults."""
    for name, limit in retention.given.items():
        store.run(
            "INSERT INTO backfold_meta VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value",
            *(name, str(limit)),
        )


def prune(store: Store, retention: Retention, now: float) -> list[str]:
    """The ids of what was deleted."""
    told = store.run("SELECT name, value FROM backfold_meta WHERE name IN (?, ?)", *_DEFAULTS)
    limits = _DEFAULTS | {name: float(value) for name, value in told} | retention.given
    oldest, most = now - limits["keep_days"] * _A_DAY, limits["keep_mb"] * 2.0**20
    # One that is too large by itself goes, but takes no other with it.
    rows = store.run(
        "SELECT id FROM (SELECT id, updated, size,"
        " SUM(CASE WHEN size > ? THEN 0 ELSE size END) OVER (ORDER BY updated DESC, id) AS filled"
        " FROM backfold_conversations) AS sized WHERE updated < ? OR size > ? OR filled > ? ORDER BY updated",
        *(most, oldest, most, most),
    )
    ids = [id for (id,) in rows]
    store.run("DELETE FROM backfold_windows WHERE learned < ?", oldest)
    # Of a summary that ended after its conversation was deleted.
    store.run(
        "DELETE FROM backfold_leases WHERE expires < ?"
        " AND NOT EXISTS (SELECT 1 FROM backfold_conversations WHERE id = conversation)",
        now,
    )
    delete(store, ids)
    return ids


def delete(store: Store, ids: Sequence[str]) -> None:
    for id in ids:
        with store.connection.transaction(alone=True):  # one each, so that turns get in between
            delete_text(store, id)
            store.run("DELETE FROM backfold_turns WHERE conversation = ?", id)
            store.run("DELETE FROM backfold_conversations WHERE id = ?", id)
    if ids:
        store.connection.reclaim()


def delete_text(store: Store, id: str) -> None:
    """A conversation's originals, and all that was made from them. It needs a transaction that is alone."""
    store.run(
        "DELETE FROM backfold_contents"
        " WHERE hash IN (SELECT hash FROM backfold_items WHERE conversation = ?) AND NOT EXISTS"
        " (SELECT 1 FROM backfold_items AS other"
        " WHERE other.hash = backfold_contents.hash AND other.conversation <> ?)",
        *(id, id),
    )
    for table in ("items", "marks", "leases", "references"):
        store.run(f"DELETE FROM backfold_{table} WHERE conversation = ?", id)
    store.run("UPDATE backfold_conversations SET size = 0 WHERE id = ?", id)
