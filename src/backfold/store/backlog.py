"""The journal's rows that a store has yet to take.

A conversation's next turn saves all that decides its view, but a request that was made during an outage is
told only once. So each row waits here until a write has carried it, even if its conversation has ended.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from backfold.store.store import LogRow

# A conversation is known by the function that submits its rows.
Submit = Callable[[], None]

MOST_ROWS = 50_000  # a request has two, of a few hundred bytes


class Backlog:
    def __init__(self) -> None:
        self.dropped = 0  # requests that found no room, and that the store has not yet been told of
        self._rows: dict[Submit, list[LogRow]] = {}
        self._count = 0
        self._lock = threading.Lock()

    def add(self, owner: Submit, rows: Sequence[LogRow]) -> None:
        with self._lock:
            if self._count >= MOST_ROWS:
                self.dropped += sum(row.totals.requests for row in rows)
            elif rows:
                self._rows.setdefault(owner, []).extend(rows)
                self._count += len(rows)

    def remove(self, owner: Submit) -> list[LogRow]:
        with self._lock:
            rows = self._rows.pop(owner, [])
            self._count -= len(rows)
            return rows

    @contextmanager
    def writing(self, owner: Submit) -> Iterator[list[LogRow]]:
        """Gives a conversation's rows, and takes them back if the write fails."""
        rows = self.remove(owner)
        try:
            yield rows
        except BaseException:
            with self._lock:
                if rows:
                    self._rows[owner] = rows + self._rows.get(owner, [])
                    self._count += len(rows)
            raise

    def submit_all(self) -> None:
        with self._lock:
            owners = list(self._rows)
        for submit in owners:
            submit()

    def requests(self) -> int:
        with self._lock:
            return sum(row.totals.requests for rows in self._rows.values() for row in rows)
