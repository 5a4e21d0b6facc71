"""What the agent has started and not yet collected, and the conclusions of its subagents."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from backfold.clients import background
from backfold.clients.calls import Call
from backfold.memory.section import Item, Items, Section, Work, line
from backfold.memory.voices import Piece, is_error

_SUBAGENT = "subagent"
_CONCLUSION = 1200  # characters
_HEADING = (
    r"(?im)^(?:#{1,4} |\*\*)?(?:\d\. )?(?:in |final |overall |executive )?(?:conclusions?|verdict"
    r"|summary|root cause"
    r"|bottom line|tl;dr|recommendations?|answer|结论|总结)\b(?:\*\*)?(?:[:：,]|\s*$)"
)


def _update(work: Work, piece: Piece) -> None:
    call, running = piece.call, work.of(RUNNING)
    if piece.voice in ("client", "appended", "system"):
        if running and background.is_notice(piece.text):
            _collect(work, piece, [id for id in map(_id, running) if _names(piece.text[:1000], id)])
    elif piece.voice != "tool":
        return
    elif asked := _asked_about(call, running):
        _collect(work, piece, asked)
    elif (id := background.started(call, piece.text)) is not None:
        kind = _SUBAGENT if background.delegates(call) else "command" if call.command else call.name
        if not piece.failed:
            work.put(RUNNING, Item(line(f"{id or '?'} ({kind}): {_what(call)}", 200), place=piece.place))
    # A report may well start with "Could not reproduce".
    elif background.delegates(call) and not (piece.part.failed or piece.refused or is_error(piece.text)):
        _report(work, _what(call), background.report_in(piece.text), piece)


def _asked_about(call: Call, running: Items) -> list[str]:
    """An id that is a path may be given by its last part."""
    given = set(_values(call.arguments)) if running else set()
    return [
        id for id in map(_id, running) if id in given or (id[:1] == "/" and id.rpartition("/")[2] in given)
    ]


def _collect(work: Work, piece: Piece, ids: list[str]) -> None:
    for head in [head for head in work.of(RUNNING) if _id(head) in ids]:
        news = background.news_of(_id(head), ids, piece.text)
        if background.has_ended(piece.call, news):
            del work.of(RUNNING)[head]
            if f" ({_SUBAGENT}): " in head and not background.stops(piece.call):
                _report(work, head.partition("): ")[2], background.report_in(news), piece)


def _report(work: Work, task: str, report: str, source: Piece) -> None:
    """Two subagents may have one description, so the head is made distinct."""
    heads = (line(task, 120) + f" ({number})" * (number > 1) for number in range(1, 1000))
    work.put(
        REPORTS,
        Item.of(next(head for head in heads if head not in work.of(REPORTS)), conclusion(report), source),
    )


def conclusion(report: str, length: int = _CONCLUSION) -> str:
    """The part that a report marks as its conclusion, or else its two ends."""
    report = report.strip()
    if len(report) <= length:
        return report
    marked = [found.start() for found in re.finditer(_HEADING, report[-20_000:])]
    if marked:
        rest = report[-20_000:][marked[-1] :]
        return rest if len(rest) <= length else f"{rest[:length].rpartition(' ')[0] or rest[:length]}…"
    start, end = report[: length * 2 // 5], report[-length * 3 // 5 :]
    return f"{start.rpartition(' ')[0] or start} […] {end.partition(' ')[2] or end}"


def _what(call: Call) -> str:
    return call.command or call.get("description taskname title task prompt message instruction query input")


def _id(head: str) -> str:
    return head.partition(" ")[0]


def _names(text: str, id: str) -> bool:
    return bool(re.search(rf"(?<![\w-]){re.escape(id)}(?![\w-])", text))


def _values(arguments: Any) -> Iterator[str]:
    """What a call gives as ids. A command such as `kill 4711` names one too."""
    for key, value in arguments.items():
        if re.search(r"(?i)ids?$|target|handle|name$|agent|job|task|session|process", key):
            yield from (str(one) for one in (value if isinstance(value, list) else [value]))
        elif isinstance(value, str) and value.startswith("kill "):
            yield from value[:200].split()


RUNNING = Section("Started, and not yet collected:", _update)
REPORTS = Section("What subagents concluded:", None)
