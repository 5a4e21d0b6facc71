"""Logs whose records link to their parents, so that one file holds every branch."""

from __future__ import annotations

from backfold.providers.plain import Json


def branch(records: list[Json], id: str, parent: str) -> list[Json]:
    """From the root to the last record. One whose link is missing or broken follows the line before it."""
    places: dict[str, int] = {}
    before = []
    for at, record in enumerate(records):
        name, link = str(record.get(id, f"#{at}")), record.get(parent, "")
        # A record may be written in pieces, which share its id.
        before.append(places.get(name, -1 if link is None else places.get(str(link), at - 1)))
        places[name] = at
    path, at = [], len(records) - 1
    while at >= 0:
        path.append(records[at])
        at = before[at]
    return path[::-1]


def other_branches(records: list[Json], live: list[Json], id: str, parent: str) -> list[Json]:
    """The records that a rewind left behind. One with no link, or a broken one, is on no branch at all."""
    names, live_names = ({str(record.get(id)) for record in some} for some in (records, live))
    return [
        record
        for record in records
        if str(record.get(id)) not in live_names
        and parent in record
        and (record[parent] is None or str(record[parent]) in names)
    ]
