"""Finding the stored conversations that a request may belong to."""

from __future__ import annotations

import os

from backfold.core import identity
from backfold.core.request import Request
from backfold.core.succession import EDITED_TURNS, turn_ends
from backfold.core.transcript import Transcript
from backfold.stores.conversation import Scope
from backfold.stores.store import Head, Store

_RECENT = 64  # messages that may have come since a conversation's last request in a store of version 1


def candidates(
    scope: Scope, request: Request, user: bytes, known: list[str], store: Store
) -> tuple[dict[str, Head], str]:
    """Returns the rows of the candidates and of the `known` ids, and the id for a new conversation."""
    transcript, key = request.transcript, scope.keys(store)
    ends = turn_ends(transcript)
    # The id is made from the request, so that replicas which get a first request at once agree on it.
    id = key(transcript.keys[-1] + identity.unkeyed(request, len(transcript)) + user)[:8].hex()
    settled = [key(transcript.keys[end]) for end in ends]
    found = {head.id: head for head in store.heads(id=[id, *known], settled=settled)}
    if not any(head.settled in settled[:2] for head in found.values()):
        if old := _from_version_1(scope, transcript, store):
            return found | {old.id: old}, old.id
        if turns := [key(transcript.entries[end - 1].key) for end in ends[1 : EDITED_TURNS + 1]]:
            found |= {head.id: head for head in store.heads(turn=turns)}  # the client may edit its history
    return found, os.urandom(8).hex() if id in found else id


def _from_version_1(scope: Scope, transcript: Transcript, store: Store) -> Head | None:
    """A version 1 conversation may hold several users, so only a request that has all of it continues it."""
    places = {transcript.keys[length]: length for length in range(len(transcript) + 1)[-_RECENT:]}
    requests = [found for found in scope.marks(places, store) if found[1].kind == "request"]
    for _, mark in sorted(requests)[-1:]:
        head = store.head(mark.conversation)
        if head and not head.tip and (head.stamp or b"").startswith(mark.key):
            return (
                head if {item.key for item in store.items(head.id, "message")} <= {*transcript.keys} else None
            )
    return None
