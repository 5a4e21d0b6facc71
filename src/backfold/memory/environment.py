"""Injected blocks that replace one in the frozen zone, such as a new working directory."""

from __future__ import annotations

import re

from backfold.clients import markers
from backfold.memory.section import Item, Section, Work
from backfold.memory.voices import Piece


def _update(work: Work, piece: Piece) -> None:
    if piece.voice != "client":
        return
    about, known = markers.setting_of(piece.text)
    if not (known or (about and about in work.given.frozen)):
        return
    # A block may give only the fields that changed, so it replaces an older one only if it has all of them.
    items, fields = work.of(ENVIRONMENT), _fields(piece.text)
    for head, item in list(items.items()):
        if head.partition(":")[0] == about and _fields(item.body) <= fields:
            del items[head]
    others = any(head.partition(":")[0] == about for head in items)
    if others or piece.text != work.given.frozen.get(about):
        named = f"{about}: {', '.join(sorted(fields))}" if others else about
        work.put(ENVIRONMENT, Item.of(named, piece.text, piece))


def _fields(block: str) -> set[str]:
    return (
        set(re.findall(r"(?m)^ {0,4}<(\w{1,40})>", block[1:5000]))
        if block.startswith("<environment_c")
        else set()
    )


ENVIRONMENT = Section("The client's newer notes, which replace its earlier ones:", _update, replaceable=True)
