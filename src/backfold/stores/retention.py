"""Deleting conversations: one by its id, or the oldest by age and size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from backfold.errors import SettingError

if TYPE_CHECKING:
    from backfold.stores.store import Store

_A_DAY = 86_400


@dataclass(frozen=True, slots=True)
class Retention:
    keep_days: float = 30  # since a conversation's last request
    keep_mb: float = 1024  # over all conversations

    def __post_init__(self) -> None:
        if not (self.keep_days >= 0 and self.keep_mb >= 0):
            raise SettingError("keep_days and keep_mb must be 0 or more")


def prune(store: Store, retention: Retention, now: float) -> list[str]:
    """The ids of what was deleted."""
    oldest = now - retention.keep_days * _A_DAY
    rows = store.run(
        "SELECT id FROM (SELECT id, updated, SUM(size) OVER (ORDER BY updated DESC, id) AS filled"
        " FROM backfold_conversations) AS sized WHERE updated < ? OR filled > ? ORDER BY updated",
        oldest,
        retention.keep_mb * 2.0**20,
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
            store.run(
                "DELETE FROM backfold_contents"
                " WHERE hash IN (SELECT hash FROM backfold_items WHERE conversation = ?) AND NOT EXISTS"
                " (SELECT 1 FROM backfold_items AS other"
                " WHERE other.hash = backfold_contents.hash AND other.conversation <> ?)",
                *(id, id),
            )
            for table in ("items", "marks", "turns", "leases"):
                store.run(f"DELETE FROM backfold_{table} WHERE conversation = ?", id)
            store.run("DELETE FROM backfold_conversations WHERE id = ?", id)
    if ids:
        store.connection.reclaim()
