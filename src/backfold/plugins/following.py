"""Reading a client's log while the client writes it."""

from __future__ import annotations

import threading
import time
from pathlib import Path

from backfold.providers.plain import Json, decode_json

_POLL_SECONDS, _POLLS = 0.02, 100  # a client writes its log a moment after the event
_CHECKED = 256  # bytes


class FollowedLog:
    """A file with one record on each line. Only what was appended since the last call is read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._records: list[Json] = []
        self._end, self._ending = 0, b""  # of what was read

    def records(self, until: str = "") -> list[Json]:
        """With `until`, it waits a moment for the record that has this `uuid`."""
        for _ in range(_POLLS):
            with self._lock:
                self._read()
                records = self._records[:]
            if not (until and records) or any(record.get("uuid") == until for record in reversed(records)):
                break
            time.sleep(_POLL_SECONDS)
        return records

    def _read(self) -> None:
        if not self._path.is_file():
            return
        with self._path.open("rb") as file:
            file.seek(self._end - len(self._ending))
            if file.read(len(self._ending)) != self._ending:  # the client has rewritten it
                self._records, self._end, self._ending = [], file.seek(0), b""
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._end, self._ending = self._end + len(line), line[-_CHECKED:]
                if isinstance(record := decode_json(line), dict):
                    self._records.append(record)
