"""The protocol that each kind of store implements.

Every method raises `StoreDownError` for what may pass, such as a lock or a full disk, and
`SettingError` for a database that must be left alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from backfold.errors import SettingError


class Connection(Protocol):
    """Used by one thread at a time. Statements mark their values with `?`."""

    @property
    def skew(self) -> float:
        """The seconds by which the database's clock is ahead of ours."""

    @property
    def broken(self) -> bool:
        """Whether a new connection might do better."""

    def run(self, sql: str, *values: object) -> list[Any]: ...

    def run_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None: ...

    def transaction(self, *, alone: bool = False) -> AbstractContextManager[None]:
        """`alone` keeps out every other transaction, as deleting and migrating must."""

    def version(self) -> int:
        """The version of the tables, or 0 when there are none."""

    def set_version(self, version: int) -> None: ...

    def reclaim(self) -> None:
        """Give back the space of what was deleted."""

    def close(self) -> None: ...


class Database(Protocol):
    name: str  # safe to show
    lasting: bool  # whether other processes can read it
    lanes: int  # connections worth using at once
    serial: str  # the type of a key that counts up
    binary: str

    def connect(self, *, create: bool) -> Connection: ...


def database_at(url: object) -> Database:
    """Checks the URL, and touches nothing."""
    scheme = url.partition("://")[0] if isinstance(url, str) else ""
    if url == "memory" or scheme == "sqlite":
        from backfold.store import sqlite

        return sqlite.SQLiteInMemory() if scheme == "memory" else sqlite.SQLite(str(url))
    if scheme in ("postgresql", "postgres"):
        try:
            from backfold.store.postgres import PostgreSQL
        except ImportError:
            raise SettingError("PostgreSQL needs an extra: pip install 'backfold[postgres]'") from None
        return PostgreSQL(str(url))
    # The URL is not quoted, since it may hold a password.
    raise SettingError(
        "a store must be memory, sqlite:///relative.db, sqlite:////absolute.db or postgresql://…"
    )


def default_url() -> str:
    from platformdirs import user_data_path

    return f"sqlite:///{user_data_path('backfold', appauthor=False) / 'conversations.db'}"
