"""Lays a log's own times and counts over the requests that were made of it."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct

from backfold.clients.logs import LoggedReply, mark
from backfold.core.calibration import plausible
from backfold.providers.prices import CACHE_LEAST
from backfold.transcript.transcript import Entry

_SHRUNK = 0.75  # a prompt under this share of the one before has lost some of its history
_TELLING = 5_000  # units of growth, summed over the requests; less says nothing of the tokenizer


class Logged(Struct):
    """What the log says of one request."""

    at: float | None = None  # seconds since 1970
    gap: float | None = None  # seconds since the request before
    model: str = ""
    prompt: int = 0
    cached: int = 0
    output: int = 0
    hits: float | None = None  # of the prompt before, the share that was read from the cache
    shrunk: bool = False  # the client had taken history out
    compacted: bool = False  # with a summary
    by_hand: bool = False


def matched(turns: Sequence[Sequence[Entry]], replies: Sequence[LoggedReply]) -> list[Logged]:
    """One for each of the model's turns. Replies that were rewound belong to none."""
    places: defaultdict[str, list[int]] = defaultdict(list)
    for number, reply in enumerate(replies):
        for one in filter(None, reply.marks):
            places[one].append(number)
    found, after, before = [], 0, LoggedReply()
    for position, turn in enumerate(turns):
        parts = [part for entry in turn for part in entry.message.parts]
        # An id is surer than a text, which a model may repeat.
        marks = [p.id for p in parts if p.kind == "call"] + [p.text for p in parts if p.kind == "text"]
        lists = (places.get(mark(one), []) for one in marks)
        numbers = (n for known in lists for n in known[bisect_left(known, after) :][:1])
        # The last request has no turn, since a log's last reply is left out of it.
        last = after if position == len(turns) - 1 and not turn and after < len(replies) else None
        if (at := next(numbers, last)) is None:
            found.append(Logged())
            continue
        found.append(_logged(before, replies[after : at + 1]))
        after, before = at + 1, replies[at]
    return found


def _logged(before: LoggedReply, since: Sequence[LoggedReply]) -> Logged:
    reply, compacted = since[-1], any(one.compacted for one in since)
    shrunk = compacted or 0 < reply.prompt < before.prompt * _SHRUNK
    repeated = min(before.prompt, reply.prompt)
    return Logged(
        reply.at,
        None if reply.at is None or before.at is None else max(reply.at - before.at, 0),
        reply.model,
        reply.prompt,
        min(reply.cached or 0, reply.prompt),
        reply.output,
        None if shrunk or reply.cached is None or repeated < CACHE_LEAST else min(reply.cached / repeated, 1),
        shrunk,
        compacted,
        any(one.by_hand for one in since),
    )


def fitted(units: Sequence[int], logged: Sequence[Logged], density: float) -> tuple[float, int]:
    """The model's tokens for each of our units, and the units of the tools and system text that logs omit.

    They are chosen so that the requests add up to what the provider counted.
    """
    starts = [0, *(at for at, one in enumerate(logged) if one.shrunk), len(logged)]
    stretches = [
        [(units[at], logged[at].prompt) for at in range(start, end) if logged[at].prompt]
        for start, end in pairwise(starts)
    ]
    grown = sum(size - points[0][0] for points in stretches for size, _ in points)
    counted = sum(tokens - points[0][1] for points in stretches for _, tokens in points)
    if grown >= _TELLING:
        density = plausible(counted / grown)
    opening = stretches[0] or stretches[min(1, len(stretches) - 1)][:1]  # a log may open with a compaction
    unseen = sum(tokens / density - size for size, tokens in opening) / max(len(opening), 1)
    return density, max(round(unseen), 0)
