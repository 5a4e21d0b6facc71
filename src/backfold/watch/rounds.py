"""A fold's memory text, beside the start of each message that it replaced."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from backfold.providers.message import Part
from backfold.providers.plain import Json
from backfold.store import contents, records
from backfold.store.reading import StoredFold
from backfold.watch.finding import CHARACTERS
from backfold.watch.paging import Paging

_MOST_BYTES = 1 << 20  # of a message that is parsed; a larger one would hold up every turn meanwhile


def fold(id: str, stored: StoredFold, packed_starts: Sequence[bytes], paging: Paging) -> Json:
    shown = enumerate(
        zip(paging.part(stored.originals), packed_starts, strict=True), stored.first + paging.start + 1
    )
    messages = [
        {"number": number, "key": item.key.hex(), **_message(start)} for number, (item, start) in shown
    ]
    return {
        "fold": {
            "conversation": id,
            "key": stored.key.hex(),
            "first": stored.first,
            "cut": stored.cut,
            "memory": stored.memory,
        },
        "messages": paging.holding(messages),
    }


def _message(packed_start: bytes) -> Json:
    unpacking = contents.unpacker()
    try:
        data = unpacking.decompress(packed_start, _MOST_BYTES)
    except zlib.error:
        raise ValueError("a stored text is damaged") from None
    if not unpacking.eof:
        start = data.partition(b'"message":')[2][:CHARACTERS].decode("utf-8", "ignore")
        return {"role": None, "parts": [_part(Part("other", start))], "too_large": True}
    message = records.entries_of([records.load_message(data)])[0].message
    return {"role": message.role, "parts": list(map(_part, message.parts)), "too_large": False}


def _part(part: Part) -> Json:
    return {
        "kind": part.kind,
        "name": part.name,
        "text": part.text[:CHARACTERS],
        "left_out": max(len(part.text) - CHARACTERS, 0),
        "media": [media.mime for media in part.media],
    }
