"""A store in PostgreSQL, for many replicas."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from types import MappingProxyType
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from backfold.errors import SettingError, StoreDownError
from backfold.text import one_line

_LOCK = int.from_bytes(b"backfold")
# These timeouts notice a server that has gone away. The URL can override them.
_DEFAULTS = MappingProxyType(
    {"connect_timeout": 3, "tcp_user_timeout": 10_000, "keepalives_idle": 5, "application_name": "backfold"}
)


class PostgreSQL:
    lasting = True
    lanes = 4
    serial = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
    binary = "BYTEA"

    def __init__(self, url: str) -> None:
        try:
            given = conninfo_to_dict(url)
            # With a bare @ or / in it, part of a password would be read, and shown, as something else.
            readable = "@" not in f"{given.get('host')}{given.get('dbname')}"
            readable = readable and bool(re.fullmatch(r"[\d,]*", str(given.get("port", ""))))
        except (psycopg.Error, ValueError):  # the error is not shown, since it quotes the URL
            readable = False
        if not readable:
            raise SettingError("the PostgreSQL URL cannot be read; percent-encode any sign in its password")
        options: dict[str, Any] = {**_DEFAULTS, **given}
        self._address = make_conninfo("", **options)
        place = ":".join(str(given[part]) for part in ("host", "port") if part in given)
        self.name = f"postgresql://{place}/{given.get('dbname', '')}"

    def connect(self, *, create: bool) -> PostgreSQLConnection:
        with _translated(self.name):
            # Nothing is kept in the server's session, so a transaction pooler can stand in between.
            native = psycopg.connect(self._address, autocommit=True, prepare_threshold=None)
            # At a stricter level, a transaction would not see what was stored while it waited for its lock.
            native.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        return PostgreSQLConnection(native, self.name)


class PostgreSQLConnection:
    def __init__(self, native: psycopg.Connection[Any], name: str) -> None:
        self._native = native
        self._name = name

    @property
    def broken(self) -> bool:
        return self._native.closed

    @cached_property
    def skew(self) -> float:
        before = time.time()
        there = float(self.run("SELECT extract(epoch FROM clock_timestamp())")[0][0])
        return there - min(max(there, before), time.time())

    def run(self, sql: str, *values: object) -> list[Any]:
        with _translated(self._name):
            statement = sql.replace("?", "%s"), values or None
            try:
                cursor = self._native.execute(*statement)
            except psycopg.errors.SerializationFailure:  # a lone statement runs at the server's own level
                with self._native.transaction():
                    cursor = self._native.execute(*statement)
            return cursor.fetchall() if cursor.description else []

    def run_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        with _translated(self._name), self._native.cursor() as cursor:
            cursor.executemany(sql.replace("?", "%s"), rows)

    @contextmanager
    def transaction(self, *, alone: bool = False) -> Iterator[None]:
        with _translated(self._name), self._native.transaction():
            # A replica that freezes must not hold the others up.
            self.run(
                "SELECT set_config('idle_in_transaction_session_timeout', '1s', true),"
                " set_config('lock_timeout', '4s', true),"
                f" pg_advisory_xact_lock{'' if alone else '_shared'}({_LOCK})"
            )
            yield

    def version(self) -> int:
        # A query of the catalogue, unlike to_regclass, sees a table that was made while it waited.
        if not self.run(
            "SELECT 1 FROM pg_class WHERE relname = 'backfold_meta' AND pg_table_is_visible(oid)"
        ):
            return 0
        found = self.run("SELECT value FROM backfold_meta WHERE name = 'version'")
        if not (found and found[0][0].isdigit()):
            raise SettingError(
                f"{self._name} is damaged: it states no version. It was left as it is: use an empty database"
            )
        return int(found[0][0])

    def set_version(self, version: int) -> None:
        self.run("DELETE FROM backfold_meta WHERE name = 'version'")
        self.run("INSERT INTO backfold_meta VALUES ('version', ?)", str(version))

    def reclaim(self) -> None:
        """Autovacuum does it."""

    def close(self) -> None:
        self._native.close()


@contextmanager
def _translated(name: str) -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        cause = error.diag.message_primary or str(error).partition("\n")[0]  # the details may quote a row
        raise StoreDownError(f"{name}: {one_line(cause)}") from None
