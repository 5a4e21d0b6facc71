"""What `backfold sessions list` and `show` print. The figures are those of the page's rows."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from datetime import datetime

from backfold.providers.plain import Json
from backfold.store.store import Store
from backfold.text import one_line, printable
from backfold.watch import facts, reading
from backfold.watch.reading import Listed

_COLUMNS = ("id", "last request", "model", "requests", "context", "tokens saved", "breaker")
_FIELDS = (
    *("id", "tenant", "created", "updated", "format", "model", "messages", "tokens", "budget", "requests"),
    *("tokens_saved", "bytes", "failures", "breaker_open"),
)


def summary(listed: Listed) -> Json:
    row = facts.row(listed, facts.Viewer("en", time.time(), with_text=False)) | {"bytes": listed.size}
    return {name: row[name] for name in _FIELDS}


def table(summaries: Sequence[Json]) -> Iterator[str]:
    rows = [_COLUMNS, *map(_cells, summaries)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def details(store: Store, listed: Listed, lang: str) -> Json:
    """One conversation's summary, with its events and memory texts."""
    events = [
        {"time": facts.iso(turn.at), "message": event.message(lang), **vars(event)}
        for turn in reading.turns(store, listed.id)
        for event in turn.events
    ]
    folds = [
        {"first": one.first, "cut": one.cut, "memory": one.memory} for one in reading.folds(store, listed.id)
    ]
    return summary(listed) | {"events": events, "folds": folds}


def lines(details: Json) -> Iterator[str]:
    for name, value in zip(_COLUMNS, _cells(details), strict=True):
        yield f"{name:14}{value}"
    yield "\nEvents" if details["events"] else "\nNo events."
    for event in details["events"]:
        yield f"  {_local(event['time'])}  {one_line(event['message'], 600)}"
    for number, fold in enumerate(details["folds"], 1):
        yield f"\nFold {number}, of messages {fold['first'] + 1} to {fold['cut']}"
        yield from (f"  {printable(line)}" for line in fold["memory"].split("\n"))


def _cells(summary: Json) -> tuple[str, ...]:
    return (
        printable(summary["id"]),
        _local(summary["updated"]),
        one_line(summary["model"] or "", 40) or "-",
        f"{summary['requests']:,}",
        f"{summary['tokens']:,} of {summary['budget']:,}" if summary["budget"] else "-",
        f"{summary['tokens_saved']:,}",
        "open" if summary["breaker_open"] else "closed",
    )


def _local(iso: str) -> str:
    return f"{datetime.fromisoformat(iso).astimezone():%Y-%m-%d %H:%M:%S}"
