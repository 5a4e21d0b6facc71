"""One conversation's part of a store. Everything here runs on the conversation's lane, in order."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256

from backfold.core.names import Tally
from backfold.core.recall import Archive
from backfold.core.rewrite import Fold, Rewrite
from backfold.core.text import Count
from backfold.core.turn import Ticket
from backfold.stores import records
from backfold.stores.records import StoredMessage, StoredTurn
from backfold.stores.store import Batch, Head, Mark, Store


@dataclass(frozen=True, slots=True)
class Scope:
    """Whose conversation it is. With a tenant it is recognised by its content, and otherwise by its id."""

    tenant: bytes | None = None  # a hash of credentials, which is stored only salted
    shadow: bool = False


@dataclass(slots=True)
class Found:
    """What the store knows and this session does not."""

    length: int = 0  # of the longest earlier request that this one starts with
    key: bytes = b""
    rewrite: Rewrite | None = None  # None: that request was our own last, or there is none
    ticket: Ticket | None = None
    ready: bool = False  # the ticket's job has an outcome
    fold: Fold | None = None  # one that reaches further than the rewrite's
    state: bytes | None = None
    reference: str = ""
    pins: list[str] = field(default_factory=list)
    archive: Archive | None = None


@dataclass(frozen=True, slots=True)
class Saving:
    """One turn, in objects that later turns do not change."""

    now: float
    length: int
    key: bytes
    rewrite: Rewrite
    tally: Tally | None
    ticket: Ticket | None
    state: bytes
    pins: Sequence[str]
    originals: Sequence[tuple[bytes, bytes, StoredMessage]]  # each with the prefix keys before and after it
    reach: bytes  # the prefix key after the last of all originals
    collapsible: Sequence[tuple[bytes, bytes]]  # a result's shape, and its message's key
    turn: StoredTurn | None  # None while the turn is waiting


class Shelf:
    def __init__(self, id: str, scope: Scope, count: Count) -> None:
        self.id = id
        self.scope = scope
        self._count = count
        self._namespace = b""
        self._state: bytes | None = None
        self._stamp = b""
        self._read = {"pin": 0, "message": 0}  # the last item's number
        self.forget()

    def forget(self) -> None:
        """Assume that nothing is stored, so that the next save holds everything."""
        self.reached: set[bytes] = set()  # prefix keys up to which the originals are stored
        self._mark: Mark | None = None
        self._rewrite: tuple[Rewrite, bytes] | None = None
        self._fold: tuple[Fold, bytes] | None = None
        self._pins: set[str] = set()

    def copy_from(self, other: Shelf) -> None:
        self.reached, self._rewrite, self._fold = set(other.reached), other._rewrite, other._fold

    def key(self, key: bytes, store: Store) -> bytes:
        """Keys are hashed with the tenant, so no request can reach another tenant's rows."""
        if not self._namespace:
            owner = self.scope.tenant or b"id:" + self.id.encode()
            self._namespace = store.salted(owner + b"shadow" * self.scope.shadow)
        return sha256(self._namespace + key).digest()[:20]

    def whole_keys(self, shapes: dict[int, bytes], store: Store) -> dict[int, bytes]:
        places = {self.key(shape, store): index for index, shape in shapes.items()}
        return {places[mark.key]: mark.value for mark in store.marks(list(places))}

    def load(self, first: int, keys: Sequence[bytes], store: Store) -> Found:
        """`keys` are a request's prefix keys, from `first` messages on."""
        lengths = {self.key(key, store): length for length, key in enumerate(keys, first)}
        marks = {mark.kind: mark for mark in sorted(store.marks(list(lengths)), key=lambda m: lengths[m.key])}
        found, mark = Found(), marks.get("request")
        if mark:
            found.length = lengths[mark.key]
            found.key = keys[found.length - first]
        after = keys[found.length - first + 1 :][:1]
        head = self._identify(mark, found.length, after[0] if after else None, store)
        if head is None:
            self.forget()
        elif head.state != self._state:
            found.state = self._state = head.state
        try:
            self._load_marks(found, mark, marks.get("fold"), lengths, store)
        except (ValueError, LookupError, TypeError):  # deleted meanwhile, or damaged: it is folded anew
            found.rewrite = found.ticket = found.fold = None
            self.forget()
        if found.rewrite and mark and mark.conversation == self.id:
            end, fold = reach(found.rewrite), found.rewrite.fold
            self.reached.add(keys[end - first] if end >= first else fold.key if fold else b"")
        if head and self.scope.tenant is None:
            self._load_items(found, store)
        if self.scope.tenant:
            found.reference = store.reference(self.id)
        return found

    def save(self, saving: Saving, store: Store) -> None:
        batch = self._batch(saving.now, saving.pins, store)
        batch.length, batch.state, batch.stamp = saving.length, saving.state, os.urandom(8)
        for before, after, message in saving.originals:
            batch.add("message", records.dump_message(message), after, before)
        rewrite, fold = self._rewrite, self._fold
        new = saving.rewrite
        if new.fold and saving.tally and not (fold and fold[0] is new.fold):
            tally = batch.add("tally", records.dump_tally(saving.tally))
            fold = new.fold, batch.add("fold", records.dump_fold(new.fold, tally), parent=new.fold.key)
            batch.marks.append(Mark(self.key(new.fold.key, store), "fold", self.id, fold[1]))
        if not (new or new.stale):
            rewrite = None
        elif not (rewrite and rewrite[0] is new):
            rewrite = (
                new,
                batch.add("rewrite", records.dump_rewrite(new, fold[1] if fold and new.fold else None)),
            )
        value = records.dump_mark(rewrite[1] if rewrite else None, saving.ticket)
        mark = Mark(self.key(saving.key, store), "request", self.id, value)
        batch.marks.append(mark)
        batch.marks += [Mark(self.key(s, store), "collapsed", self.id, key) for s, key in saving.collapsible]
        if saving.turn:
            batch.turn, batch.tokens = (
                records.dump_turn(saving.turn),
                (saving.turn.tokens, saving.turn.original),
            )
        store.save(batch)
        self._mark, self._rewrite, self._fold = mark, rewrite, fold
        self._state, self._stamp = saving.state, batch.stamp
        self._pins.update(saving.pins)
        self.reached.add(saving.reach)

    def amend(self, state: bytes, store: Store) -> None:
        store.amend(self.id, self._stamp, state)
        self._state = state

    def pin(self, now: float, pins: Sequence[str], store: Store) -> None:
        store.save(self._batch(now, pins, store))
        self._pins.update(pins)

    def _batch(self, now: float, pins: Sequence[str], store: Store) -> Batch:
        batch = Batch(self.id, store.salted(self.scope.tenant).hex() if self.scope.tenant else "", now)
        for pin in pins:
            if pin not in self._pins:
                batch.add("pin", records.dump(pin))
        return batch

    def _identify(self, mark: Mark | None, length: int, after: bytes | None, store: Store) -> Head | None:
        """Settles the id. None if nothing is stored under it."""
        if self.scope.tenant is None or mark is None:
            return store.head(self.id)
        head = store.head(mark.conversation)
        if head and length == head.opening:  # which many conversations may have in common
            if after is None:
                ours = head.origin is None
            else:
                ours = head.origin == after if head.origin else store.go_on(mark.conversation, after)
            if not ours:
                self.id = new_id() if self.id == mark.conversation else self.id
                return store.head(self.id)
        if head and self.id != mark.conversation:
            self.id = mark.conversation
            self.forget()
        return head

    def _load_marks(
        self, found: Found, mark: Mark | None, folded: Mark | None, lengths: dict[bytes, int], store: Store
    ) -> None:
        if mark:
            hash, found.ticket = records.load_mark(mark.value)
            if found.ticket:
                claim = store.lease(self.key(found.ticket.name, store))
                found.ready = bool(claim and claim.outcome)
            if mark == self._mark:
                return
            found.rewrite = self._load_rewrite(hash, store) if hash else Rewrite()
        cut = found.rewrite.fold.cut if found.rewrite and found.rewrite.fold else 0
        if folded and lengths[folded.key] > cut:
            found.fold = self._load_fold(folded.value, store)
        if any(source and source.conversation != self.id for source in (mark, folded)):
            self.forget()  # each conversation owns what it uses, so that deleting another cannot harm it

    def _load_rewrite(self, hash: bytes, store: Store) -> Rewrite:
        if not (self._rewrite and self._rewrite[1] == hash):
            rewrite, fold = records.load_rewrite(store.contents([hash])[0], self._count)
            self._rewrite = replace(rewrite, fold=self._load_fold(fold, store) if fold else None), hash
        return self._rewrite[0]

    def _load_fold(self, hash: bytes, store: Store) -> Fold:
        if not (self._fold and self._fold[1] == hash):
            fold, tally = records.load_fold(store.contents([hash])[0], self._count)
            self._fold = replace(fold, tally=records.load_tally(store.contents([tally])[0])), hash
        return self._fold[0]

    def _load_items(self, found: Found, store: Store) -> None:
        pins = store.items(self.id, "pin", self._read["pin"])
        foreign = found.state or found.rewrite is not None or found.fold
        messages = store.items(self.id, "message", self._read["message"]) if foreign else []
        found.pins = list(map(json.loads, store.contents([item.hash for item in pins])))
        found.archive = records.archive_of(
            map(records.load_message, store.contents([m.hash for m in messages]))
        )
        self._pins.update(found.pins)
        self._read |= {item.kind: item.number for item in (*pins, *messages)}


def reach(rewrite: Rewrite) -> int:
    """How many leading messages hold all that the rewrite replaces."""
    return max([rewrite.fold.cut if rewrite.fold else 0, *(index + 1 for index, _ in rewrite.edits)])


def new_id() -> str:
    return os.urandom(8).hex()
