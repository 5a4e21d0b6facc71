"""Finding the stored conversations whose label a request may keep."""

from __future__ import annotations

from contextlib import suppress

from msgspec import Struct

from backfold.core.labels import Tip
from backfold.store import records
from backfold.store.scope import Scope
from backfold.store.store import Head, Store
from backfold.transcript.succession import Recent, turn_ends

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
        with suppress(*records.DAMAGE):  # it then has no tip, like a row of an earlier release
            tips[head.id] = records.load(head.tip or b"", Tip)
    every = [*known, *tips.values()]
    asked = [tip.last.key for tip in every if not tip.relayed]
    if asked or not every:  # once a relayed reply has come back, it does not matter who else asked
        asked.append(transcript.keys[-1])
    marks = scope.marks({one: at for at, one in enumerate(asked)}, store)
    askers = {asked[at]: mark.conversation for at, mark in marks if mark.kind == "request"}
    return Candidates({head.id: head for head in heads}, tips, askers)
