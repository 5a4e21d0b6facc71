"""What `backfold sessions list` and `show` print. The figures are those of the page's rows."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from unicodedata import east_asian_width

from backfold.phrases import phrase
from backfold.providers.plain import Json
from backfold.store.store import Store
from backfold.text import headline, one_line, printable
from backfold.watch import facts, reading
from backfold.watch.facts import Story, Viewer
from backfold.watch.reading import Listed

_COLUMNS = ("id", "last_request", "model", "requests", "context", "tokens_saved", "against", "state", "title")


def summaries(store: Store, limit: int, lang: str, owner: str | None = None) -> list[Json]:
    viewer = _viewer(store, lang)
    found = reading.conversations(store, limit) if owner is None else reading.owned(store, owner, limit)
    return [_summary(listed, viewer) for listed in found]


def table(summaries: Sequence[Json], lang: str) -> Iterator[str]:
    rows = [[_heading(name, lang) for name in _COLUMNS], *(_cells(one, lang) for one in summaries)]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(_padded, row, widths)).rstrip() for row in rows)


def details(store: Store, listed: Listed, lang: str) -> Json:
    """One conversation's summary, with its events and memory texts."""
    viewer = _viewer(store, lang)
    story = Story(reading.turns(store, listed.id), reading.outcomes(store, listed.id))
    events = [facts.event_row(number, *event, viewer) for number, event in enumerate(story.events(), 1)]
    folds = [
        {"first": one.first, "cut": one.cut, "memory": one.memory} for one in reading.folds(store, listed.id)
    ]
    more = {"failed_requests": story.failed_requests, "events": events, "folds": folds}
    return _summary(listed, viewer) | more


def lines(details: Json, lang: str) -> Iterator[str]:
    shown = dict(zip(_COLUMNS, _cells(details, lang), strict=True))
    shown |= {"title": printable(details["title"] or "-"), "asked": printable(details["asked"] or "-")}
    if failed := details["failed_requests"]:
        shown["requests"] += f" ({phrase('page.failed_requests', lang, count=f'{failed:,}')})"
    for name, value in shown.items():
        yield _padded(_heading(name, lang), 20) + value
    for state in details["states"]:
        yield f"\n{state['label']}: {one_line(state['message'], 600)}"
    yield "\n" + phrase("page.events" if details["events"] else "page.no_events", lang)
    for event in details["events"]:
        yield f"  {_local(event['time'])}  {one_line(event['message'], 600)}"
    for number, fold in enumerate(details["folds"], 1):
        yield "\n" + phrase("listing.fold", lang, number=number, first=fold["first"] + 1, last=fold["cut"])
        yield from (f"  {printable(line)}" for line in fold["memory"].split("\n"))


def _viewer(store: Store, lang: str) -> Viewer:
    """Whoever can open the store can read its text."""
    now = time.time()
    return Viewer(lang, now, with_text=True, summarizing=reading.summarizing(store, now))


def _summary(listed: Listed, viewer: Viewer) -> Json:
    return facts.row(listed, viewer) | {"bytes": listed.size}


def _cells(summary: Json, lang: str) -> list[str]:
    sizes = {name: f"{summary[name] or 0:,}" for name in ("tokens", "budget")}
    against = summary["against"] or "-"
    if unfit := summary["requests_unfit"]:
        against = phrase("listing.unfit", lang, against=against, count=f"{unfit:,}")
    return [
        printable(summary["id"]),
        _local(summary["updated"]),
        one_line(summary["model"] or "", 40) or "-",
        f"{summary['requests']:,}",
        phrase("page.of", lang, **sizes) if summary["budget"] else "-",
        f"{summary['tokens_saved']:,}" if summary["against"] else "-",
        printable(against),
        phrase(f"page.state_{summary['state']}", lang),
        " → ".join(headline(text, 40) for text in (summary["title"], summary["asked"]) if text) or "-",
    ]


def _heading(name: str, lang: str) -> str:
    return phrase(f"listing.{name}", lang)


def _width(text: str) -> int:
    """A Chinese character takes two columns of a terminal."""
    return sum(2 if east_asian_width(character) in "WF" else 1 for character in text)


def _padded(text: str, width: int) -> str:
    return text + " " * (width - _width(text))


def _local(iso: str) -> str:
    return f"{datetime.fromisoformat(iso).astimezone():%Y-%m-%d %H:%M:%S}"
