"""The latest view by part, and what each fold is about."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from backfold.core.rewrite import Fold
from backfold.memory import names, working
from backfold.memory.text import Memory, pin_lines, said_lines
from backfold.providers.plain import Json
from backfold.store.reading import StoredFold
from backfold.store.records import StoredTurn
from backfold.text import headline
from backfold.transcript.counting import estimate
from backfold.watch.reader import Reader

_TOPIC = 90  # characters, for the request and again for the work


@dataclass(frozen=True, slots=True)
class Outline:
    """What the list of folds shows of one."""

    first: int
    cut: int
    topic: str


def outline_of(fold: StoredFold) -> Outline:
    """The topic is what the newest summary says was done, and the user's latest request."""
    memory = fold.parts
    asked = next((said.shown for said in memory.words if said.latest), "")
    summary = memory.summaries[-1] if memory.summaries else ""
    done = re.search(r"(?m)^[\s#*-]*(?:Done|Changed|Concluded|修改|结论)\b[\s:：*-]*(\S.*)", summary)
    lines = (
        line
        for line in summary.split("\n")
        if re.search(r"\w.*[^:：\s]\s*$", line[:400]) and " …/ " not in line
    )
    did = done[1] if done else next(lines, "").lstrip("#*- ")
    return Outline(
        fold.first, fold.cut, " · ".join(headline(text, _TOPIC) for text in (did, asked) if text.strip())
    )


def parts_of(turn: StoredTurn, fold: Fold | None, reader: Reader) -> list[Json]:
    """The memory text's tokens are shared out by the estimate of each section."""
    if not turn.tag:  # version 1 kept no sizes
        return []
    sections = [(name, text, estimate(text)) for name, text in _sections(fold.memory) if text] if fold else []
    whole = max(estimate(fold.texts[0]) if fold else 0, sum(size for *_, size in sections), 1)
    inside = [(name, text, turn.memory * size // whole) for name, text, size in sections if turn.memory]
    rows = [
        ("frozen", "frozen", "", turn.frozen),
        *(("memory", *section) for section in inside),
        ("memory", "frame", "", turn.memory - sum(tokens for *_, tokens in inside)),
        ("active", "active", "", max(turn.tokens - turn.frozen - turn.memory, 0)),
    ]
    return [
        {
            "zone": zone,
            "part": name,
            "label": reader.say(f"part_{name}"),
            "tokens": tokens,
            "text": reader.text(text),
        }
        for zone, name, text, tokens in rows
        if tokens or zone != "memory"
    ]


def _sections(memory: Memory) -> Iterator[tuple[str, str]]:
    yield "summaries", "\n\n".join(memory.summaries)
    yield "pins", "\n".join(map(pin_lines, memory.pins))
    yield "names", names.written(memory.names) if memory.names else ""
    yield from working.by_section(memory.working)
    yield "words", "\n".join(said_lines(said, outdated=memory.current == "below") for said in memory.words)
