"""Choosing the names that a fold lists. It runs as the fold lands, so it has to be quick."""

from __future__ import annotations

from collections.abc import Iterable

from backfold.memory.names.reading import found_in, with_pieces
from backfold.memory.names.tallying import Tally
from backfold.memory.names.writing import read, written
from backfold.text import Count
from backfold.transcript.transcript import Entry


def index(
    counted: Tally, in_view: Iterable[Entry], known: Iterable[str], share: int, count: Count
) -> tuple[str, ...]:
    """The best names that fit once written, less those that the view shows or another name contains."""
    shown = set(with_pieces(known)).union(*(found_in(entry).shown for entry in in_view))
    chosen: dict[str, float] = {}
    left = float(share)
    for name, tokens in counted.ranked:
        if left < 2:
            break
        if name in shown:
            continue
        inner = counted.inner.get(name, ())
        needed = tokens
        for piece in inner:
            needed -= chosen.get(piece, 0)
        if needed <= left:
            for piece in inner:
                chosen.pop(piece, None)
            shown.update(inner)
            chosen[name], left = tokens, left - needed
    # Headings and line ends take room too, so the last names make way for them.
    while chosen and (over := float(count(text := written(chosen)) - share)) > 0:
        while chosen and over > 0:
            over -= max(chosen.popitem()[1], 1)
    return read(text) if chosen else ()
