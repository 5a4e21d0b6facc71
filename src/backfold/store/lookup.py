"""Recognising a request by what the store knows: the conversations whose label it may keep, and the keys that
its tool results had before the client collapsed them.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from hashlib import sha256

from msgspec import Struct
from msgspec.structs import replace

from backfold.store import records
from backfold.store.client import Lane, StoreClient
from backfold.store.scope import Scope
from backfold.store.store import Head, Store
from backfold.transcript.labels import Tip
from backfold.transcript.request import Request
from backfold.transcript.succession import Recent, turn_ends
from backfold.transcript.transcript import Transcript
from backfold.waiting import Waits

_RECENT = 64  # messages in which to look for an earlier request's mark


class Candidates(Struct, frozen=True):
    heads: dict[str, Head] = {}  # by label, like `tips`
    tips: dict[str, Tip] = {}
    askers: dict[bytes, str] = {}  # the label that last sent some messages, by their key

    def asked_under_another(self, key: bytes, label: str) -> bool:
        return self.askers.get(key, label) != label


def candidates(scope: Scope, recent: Recent, known: list[Tip], store: Store) -> Candidates:
    """The rows of the `known` tips are read too, since another process may have taken them further."""
    transcript, key = recent.transcript, scope.keys(store)
    settled = [key(transcript.keys[end]) for end in turn_ends(transcript, 2)]
    heads = store.heads(id=[tip.label for tip in known], settled=settled)
    if not any(head.settled in settled for head in heads):
        # The client may have skipped turns, edited its history or gone back.
        places = {transcript.keys[length]: length for length in range(len(transcript) + 1)[-_RECENT:]}
        earlier = [
            mark.conversation for _, mark in sorted(scope.marks(places, store)) if mark.kind == "request"
        ]
        settled = [key(transcript.keys[end]) for end in recent.ends]
        heads += store.heads(id=earlier[-1:], settled=settled, round=list(map(key, recent.rounds)))
    tips = {}
    for head in heads:
        with suppress(*records.DAMAGE):  # a row with no tip is never continued
            tips[head.id] = records.load(head.tip or b"", Tip)
    every = [*known, *tips.values()]
    asked = [tip.last.key for tip in every if not tip.relayed]
    if asked or not every:  # once a relayed reply has come back, it does not matter who else asked
        asked.append(transcript.keys[-1])
    marks = scope.marks({one: at for at, one in enumerate(asked)}, store)
    askers = {asked[at]: mark.conversation for at, mark in marks if mark.kind == "request"}
    return Candidates({head.id: head for head in heads}, tips, askers)


def with_whole_keys(request: Request, client: StoreClient, lane: Lane, scope: Scope) -> Waits[Request]:
    """Gives results that the client has collapsed the keys they had when whole, which the store knows."""
    transcript = request.transcript
    entries = transcript.entries
    collapsed = (at for at in transcript.changed if any(part.collapsed for part in entries[at].message.parts))
    if shapes := shapes_of(transcript, collapsed):
        marks = yield from client.read(lane, partial(scope.marks, shapes))
        if keys := {at: mark.value for at, mark in marks or () if mark.value != transcript.entries[at].key}:
            return replace(request, transcript=transcript.rekeyed(keys))
    return request


def shapes_of(transcript: Transcript, indexes: Iterable[int]) -> dict[bytes, int]:
    """What still identifies each message's results once the client has collapsed them."""
    if not transcript.form.collapses_results:
        return {}
    shapes = {}
    for index in indexes:
        parts = transcript.entries[index].message.parts
        if index and any(map(transcript.identifies, parts)):
            shape = ascii((index, [part.id if transcript.identifies(part) else part.text for part in parts]))
            before = transcript.keys[1] + transcript.entries[index - 1].key
            shapes[sha256(before + shape.encode()).digest()] = index
    return shapes
