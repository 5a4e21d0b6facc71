"""Where and when a log was written. Clients differ little in how they say so."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import UTC, datetime

from backfold.providers.plain import Json, get, items

_FOLDERS = (
    *(("cwd",), ("payload", "cwd"), ("directories", 0), ("info", "directory")),
    *(("info", "location", "directory"), ("info", "path", "cwd"), ("info", "config", "environment", "cwd")),
)
_TIMES = (
    *(("timestamp",), ("ts",), ("lastUpdated",), ("$set", "lastUpdated"), ("updated_at",)),
    *(("info", "time", "updated"), ("info", "time", "created"), ("time", "created"), ("extra", "timestamp")),
)
_CLINE_FOLDER = r"# Current (?:Working|Workspace) Directory \((.+)\) Files|Working Directory: (.+)"
_EARLIEST = 10**9  # seconds; a smaller number is a counter
_MILLISECONDS = 10**11  # a larger number of seconds is thousands of years away


def folder(records: list[Json]) -> str | None:
    """The first one, since a later record follows the agent's `cd`."""
    found = (get(record, *path) for record in records for path in _FOLDERS)
    if name := next((name for name in found if name and isinstance(name, str)), None):
        return name
    opening = [get(records, 0, "system_prompt"), *(get(b, "text") for b in items(get(records, 0, "content")))]
    told = re.search(_CLINE_FOLDER, "\n".join(map(str, opening)))
    return (told[1] or told[2]) if told else None


def time(records: list[Json]) -> datetime | None:
    """The last one."""
    for record in reversed([*items(get(records, 0, "messages")), *records]):
        for path in _TIMES:
            stamp = get(record, *path)
            with suppress(ValueError, OverflowError, OSError):
                if isinstance(stamp, str):
                    moment = datetime.fromisoformat(stamp)
                    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
                if isinstance(stamp, int | float) and stamp > _EARLIEST:
                    return datetime.fromtimestamp(stamp / 1000 if stamp > _MILLISECONDS else stamp, UTC)
    return None
