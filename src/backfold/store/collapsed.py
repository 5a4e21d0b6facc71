"""Recognising tool results that a client has collapsed, by what the store knows of them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from hashlib import sha256

from msgspec.structs import replace

from backfold.store.client import Lane, StoreClient
from backfold.store.scope import Scope
from backfold.transcript.request import Request
from backfold.transcript.transcript import Transcript
from backfold.waiting import Waits


def with_whole_keys(request: Request, client: StoreClient, lane: Lane, scope: Scope) -> Waits[Request]:
    """Gives results that the client has collapsed the keys they had when whole, which the store knows."""
    transcript = request.transcript
    changed = transcript.changed if transcript.form.collapses_results else ()
    collapsed = (at for at in changed if any(part.collapsed for part in transcript.entries[at].message.parts))
    if shapes := shapes_of(transcript, collapsed):
        marks = yield from client.read(lane, partial(scope.marks, shapes))
        if keys := {at: mark.value for at, mark in marks or () if mark.value != transcript.entries[at].key}:
            return replace(request, transcript=transcript.rekeyed(keys))
    return request


def shapes_of(transcript: Transcript, indexes: Iterable[int]) -> dict[bytes, int]:
    """What still identifies each message's results once the client has collapsed them."""
    shapes = {}
    for index in indexes if transcript.form.collapses_results else ():
        parts = transcript.entries[index].message.parts
        if index and any(map(transcript.identifies, parts)):
            shape = ascii((index, [part.id if transcript.identifies(part) else part.text for part in parts]))
            before = transcript.keys[1] + transcript.entries[index - 1].key
            shapes[sha256(before + shape.encode()).digest()] = index
    return shapes
