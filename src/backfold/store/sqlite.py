"""A store in an SQLite file, or in memory."""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from backfold.errors import NoStoreError, SettingError, StoreDownError
from backfold.files import create_private

_OURS = int.from_bytes(b"bkfd")  # the file's application id
BUSY_SECONDS = 2.0
_TURN_SECONDS = 0.1  # enough for another process to load or save a turn
_JOURNAL_BYTES = 1 << 20
_CHECKED_BYTES = 8 << 20  # in a larger file, damage is found when it is met


class _Dialect:
    lanes = 1  # there is one writer at a time anyway
    serial = "INTEGER PRIMARY KEY"
    binary = "BLOB"


class SQLite(_Dialect):
    lasting = True

    def __init__(self, url: str) -> None:
        path = url.removeprefix("sqlite:///")
        if path in (url, "", ":memory:") or "\0" in path:
            raise SettingError("an SQLite store is sqlite:///relative.db or sqlite:////absolute.db")
        self._path = Path(os.path.expanduser(path)).absolute()  # now, since the working folder can change
        self._checked = False
        self.name = str(self._path)

    def connect(self, *, create: bool) -> SQLiteConnection:
        size = self._size(create)
        with _translated(self.name), ExitStack() as undo:
            native = sqlite3.connect(self._path, BUSY_SECONDS, isolation_level=None, check_same_thread=False)
            undo.callback(native.close)
            ours = native.execute(
                "SELECT application_id = ? OR NOT EXISTS (SELECT 1 FROM sqlite_master)"
                " FROM pragma_application_id",
                [_OURS],
            ).fetchone()[0]
            if not ours:
                raise SettingError(
                    f"{self.name} is another program's database. It was left as it is: name another file"
                )
            if not self._checked and size <= _CHECKED_BYTES:
                verdict = native.execute("PRAGMA quick_check(1)").fetchone()[0]
                if verdict != "ok":
                    raise _damaged(self.name, verdict.splitlines()[-1])
            self._checked = True
            if not size:
                _set_up(native)
            # A killed process loses nothing. A power cut may lose the last turns, but never half of one.
            native.executescript(
                "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON; PRAGMA wal_autocheckpoint = 0"
            )
            undo.pop_all()
        return SQLiteConnection(native, self.name)

    def _size(self, create: bool) -> int:
        path = self._path
        try:
            if path.is_dir():
                raise SettingError(f"{self.name} is a folder; a store is a file")
            if not path.exists():
                if not create:
                    raise NoStoreError(self.name)
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
                create_private(path)
            if not (size := path.stat().st_size):
                path.chmod(0o600)  # SQLite gives its journal the same mode
            return size
        except OSError as error:
            raise StoreDownError(f"{self.name}: {error.strerror}") from None


class SQLiteInMemory(_Dialect):
    name = "memory"
    lasting = False

    def __init__(self) -> None:
        native = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        native.execute("PRAGMA auto_vacuum = INCREMENTAL")
        self._connection = _Kept(native, self.name)

    def connect(self, *, create: bool) -> SQLiteConnection:
        return self._connection


class SQLiteConnection:
    skew = 0.0

    def __init__(self, native: sqlite3.Connection, name: str) -> None:
        self._native = native
        self._name = name
        self._file = self._file_now()
        self._journal_limit = _JOURNAL_BYTES
        self._holds_deleted = False  # Deleted text stays on disk until a checkpoint, so each write tries one.

    @property
    def broken(self) -> bool:
        """Whether the file was deleted or replaced. SQLite itself would go on writing to the old one."""
        return self._file != self._file_now()

    def _file_now(self) -> int | None:
        try:
            return os.stat(self._name).st_ino
        except OSError:
            return None

    def run(self, sql: str, *values: object) -> list[Any]:
        try:
            return self._native.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise _problem(self._name, error) from None

    def run_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        with _translated(self._name):
            self._native.executemany(sql, rows)

    @contextmanager
    def transaction(self, *, alone: bool = False) -> Iterator[None]:
        self.run("BEGIN IMMEDIATE")
        try:
            yield
            self.run("COMMIT")
        finally:
            if self._native.in_transaction:
                self.run("ROLLBACK")
        with suppress(OSError):
            size = os.stat(f"{self._name}-wal").st_size
            if size > self._journal_limit or self._holds_deleted:
                self._journal_limit = _JOURNAL_BYTES + (0 if self._checkpoint(0) else size)

    def _checkpoint(self, seconds: float) -> bool:
        """Before 3.51.3, SQLite's own can race with a writer and damage the file. This kind locks it out.

        It would wait for every reader, such as a backup. So it gives up after `seconds`, and returns False.
        """
        self.run(f"PRAGMA busy_timeout = {round(1000 * seconds)}")
        try:
            busy = self.run("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]
        finally:
            self.run(f"PRAGMA busy_timeout = {round(1000 * BUSY_SECONDS)}")
        if not busy:
            self._holds_deleted = False
        return not busy

    def version(self) -> int:
        return int(self.run("PRAGMA user_version")[0][0])

    def set_version(self, version: int) -> None:
        self.run(f"PRAGMA application_id = {_OURS}")
        self.run(f"PRAGMA user_version = {version}")

    def reclaim(self) -> None:
        with _translated(self._name):
            self._native.executescript("PRAGMA incremental_vacuum")
        self._holds_deleted = not self._checkpoint(_TURN_SECONDS)

    def close(self) -> None:
        self._native.close()


class _Kept(SQLiteConnection):
    def _file_now(self) -> None:
        return None

    def close(self) -> None:
        """Closing would lose the tables."""

    def __del__(self) -> None:
        self._native.close()


def _set_up(native: sqlite3.Connection) -> None:
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            # Small pages, since each of the tables and indexes takes at least one, and most rows are short.
            native.executescript(
                "PRAGMA page_size = 1024; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL"
            )
            return
        except sqlite3.OperationalError as error:  # changing the journal does not wait for a lock by itself
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


@contextmanager
def _translated(name: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise _problem(name, error) from None


def _problem(name: str, error: sqlite3.Error) -> Exception:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) or str(error).startswith("no such "):
        return _damaged(name, str(error))
    return StoreDownError(f"{name}: {error}")


def _damaged(name: str, cause: str) -> SettingError:
    return SettingError(
        f"{name} is damaged or is not a store ({cause}). It was left as it is: move it away to start afresh"
    )
