"""The user's own logs: where they are kept, where and when each was written, and under which limit.

Only files are read. No client is started, since it might use the network.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path
from pkgutil import resolve_name

from backfold import clients
from backfold.clients.client import Client, LogFolder
from backfold.clients.launching import Wiring, launcher_of
from backfold.clients.logs import LoggedReply, LogHeader, LogReader
from backfold.providers.models import Window, window_of
from backfold.providers.plain import Json, as_object, get, items

_LONGEST_HEADER = 1 << 20  # bytes
_EARLIEST = 10**9  # seconds; a smaller number is a counter
_MILLISECONDS = 10**11  # a larger number of seconds is thousands of years away


def readers() -> dict[str, LogReader]:
    """Each reader of logs by its client's name, in the order of the table."""
    return {client.name: resolve_name(client.log) for client in clients.CLIENTS if client.log}


def keepers() -> list[Client]:
    """The clients whose logs are looked for, in the order of their names."""
    return sorted((one for one in clients.CLIENTS if one.log_folders), key=lambda one: one.name.lower())


def places(some: Iterable[Client] = ()) -> list[tuple[Path, LogFolder]]:
    home = _unstarted().folder
    folders = (folder for client in some or keepers() for folder in client.log_folders)
    return [(home(folder.variable, folder.default) / folder.subfolder, folder) for folder in folders]


def recent(most: int) -> list[str]:
    """The paths of the newest logs, the newest first."""
    logs = (log for client in keepers() for log in islice(_conversations(client), most))
    return [str(path) for _, path in sorted(logs, reverse=True)[:most]]


def _conversations(client: Client) -> Iterator[tuple[float, Path]]:
    """A client's logs, the newest first, without its subagents' and those that a rewind has replaced."""
    header_of, rewritten = resolve_name(client.log).header, set()
    for time, path in sorted(_logs(client), reverse=True):
        header = LogHeader()
        if header_of:
            with suppress(OSError), path.open("rb") as file:
                header = header_of(as_object(file.readline(_LONGEST_HEADER)))
        if not (header.by_subagent or header.id in rewritten):
            yield time, path
        if header.base:
            rewritten.add(header.id)


def _logs(client: Client) -> Iterator[tuple[float, Path]]:
    for place, folder in places([client]):
        with suppress(OSError):
            for path in place.glob(folder.files):
                with suppress(OSError):
                    status = path.stat()
                    has_content = stat.S_ISREG(status.st_mode) and status.st_size
                    if has_content and not path.name.startswith(folder.skipped):
                        yield status.st_mtime, path


def base_of(name: str, header: LogHeader, log: Path | None) -> bytes | None:
    """The bytes that a log of this client goes on from, or None if they are not found.

    They are looked for beside the log, in the client's folder that it lies in, and in the user's own.
    """
    client = next(one for one in clients.CLIENTS if one.name == name)
    found: list[Iterable[Path]] = []
    if log:
        subfolders = [folder.subfolder for folder in client.log_folders]
        homes = [folder.parent for folder in log.absolute().parents if folder.name in subfolders][:1]
        found.append(log.parent.glob(header.base))
        found += [(home / subfolder).rglob(header.base) for home in homes for subfolder in subfolders]
    found += [place.rglob(header.base) for place, _ in places([client])]
    for path in chain.from_iterable(found):
        with suppress(OSError):
            if path.is_file() and path.stat().st_size >= header.base_bytes:
                with path.open("rb") as file:
                    return file.read(header.base_bytes)
    return None


def working_folder(reader: LogReader, records: list[Json]) -> str | None:
    """The first folder in the log, since a later record follows the agent's `cd`."""
    return next((name for name in map(reader.folder, records) if name and isinstance(name, str)), None)


def last_time(reader: LogReader, records: list[Json]) -> datetime | None:
    messages = [one for one in items(get(records, 0, "messages")) if isinstance(one, dict)]
    for stamp in map(reader.time, reversed([*messages, *records])):
        with suppress(ValueError, OverflowError, OSError):
            if isinstance(stamp, str):
                moment = datetime.fromisoformat(stamp)
                return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
            if isinstance(stamp, int | float) and stamp > _EARLIEST:
                return datetime.fromtimestamp(stamp / 1000 if stamp > _MILLISECONDS else stamp, UTC)
    return None


def replies(reader: LogReader, records: list[Json]) -> tuple[LoggedReply, ...]:
    """What the log says of each reply, with its time."""
    found = list(reader.replies(records))
    for record, reply in found:
        if moment := last_time(reader, [record]):
            reply.at = moment.timestamp()
    return tuple(reply for _, reply in found)


def limits(name: str | None, replies: Sequence[LoggedReply], model: str) -> Window | None:
    """The window under which a client wrote a log. It holds at least the largest prompt that was sent."""
    client = next((one for one in clients.CLIENTS if one.name == name), None)
    if client is None:
        return None
    if client.launcher and (logged_limit := launcher_of(client).logged_limit):
        window = logged_limit(_unstarted(), model, replies)
    elif client.usual_limit and (usual := client.usual_limit(model, {})):
        window = usual
    else:
        return None
    largest = max((reply.prompt for reply in replies), default=0)
    listed = window_of(model)
    if listed and largest <= listed.input_limit < window.input_limit:
        window = replace(listed, compacts_at=min(window.compacts_at, listed.input_limit))
    return replace(window, size=max(window.size, largest), input_limit=max(window.input_limit, largest))


def _unstarted() -> Wiring:
    """This finds the user's settings, and has no command that it could run."""
    return Wiring(proxy="", command=[], environment=dict(os.environ), upstream=None)
