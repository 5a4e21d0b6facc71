"""One conversation's part of a store. Everything here runs on the conversation's lane, in order."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import sha256

from backfold.core.names import Tally
from backfold.core.recall import Archive
from backfold.core.rewrite import Fold, Rewrite
from backfold.core.text import Count
from backfold.core.turn import Ticket
from backfold.stores import records
from backfold.stores.records import DAMAGE, StoredMessage, StoredTurn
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
    latest: bool = False  # no request of the conversation has come after that one
    ticket: Ticket | None = None
    ready: bool = False  # the ticket's job has an outcome
    fold: Fold | None = None  # one that reaches further than the rewrite's
    state: bytes | None = None
    references: Callable[[bytes], str] | None = None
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
        self._salt = self._namespace = b""
        self._created: float | None = None  # of the conversation's row, which may be deleted and made again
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
        self._created = other._created

    def key(self, key: bytes, store: Store) -> bytes:
        """Keys are hashed with the tenant, so no request can reach another tenant's rows."""
        if self._salt != store.salt:  # at first, and when the store has been replaced
            owner = self.scope.tenant or b"id:" + self.id.encode()
            self._salt, self._namespace = store.salt, store.salted(owner + b"shadow" * self.scope.shadow)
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
        id, head = self.id, self._identify(mark, found, keys[-1] if keys else b"", store)
        remade = head is not None and id == self.id and self._created not in (None, head.created)
        self._created = head and head.created
        if head is None or id != self.id:
            self.forget()
        if head and head.state != self._state:
            found.state = self._state = head.state
        found.latest = bool(mark and head and head.stamp and head.stamp.startswith(mark.key))
        try:
            self._load_marks(found, mark, None if found.latest else marks.get("fold"), lengths, store)
            if found.rewrite and mark and mark.conversation == self.id:
                end, fold = reach(found.rewrite), found.rewrite.fold
                self.reached.add(keys[end - first] if end >= first else fold.key if fold else b"")
        except DAMAGE:  # or deleted meanwhile: it is folded anew
            found.rewrite = found.ticket = found.fold = None
            self.forget()
        if self.scope.tenant:
            found.references = store.references(self.id)
        elif head:
            with suppress(*DAMAGE):
                self._load_items(found, store, all_new=remade or not keys)
        if remade:
            self.forget()
        return found

    def save(self, saving: Saving, store: Store) -> None:
        batch = self._batch(saving.now, saving.pins, store)
        key = self.key(saving.key, store)
        batch.length, batch.state, batch.stamp = saving.length, saving.state, key + os.urandom(8)
        for before, after, message in saving.originals:
            batch.add("message", records.dump_message(message), after, before)
        rewrite, fold = self._rewrite, self._fold
        new = saving.rewrite
        if new.fold and saving.tally and not (fold and fold[0] is new.fold):
            tally = batch.add("tally", records.dump_tally(saving.tally))
            fold = new.fold, batch.add("fold", records.dump_fold(new.fold, tally), parent=new.fold.key)
            batch.reference = new.fold.memory.reference
            batch.marks.append(Mark(self.key(new.fold.key, store), "fold", self.id, fold[1]))
        if not (new or new.stale):
            rewrite = None
        elif not (rewrite and rewrite[0] is new):
            rewrite = (
                new,
                batch.add("rewrite", records.dump_rewrite(new, fold[1] if fold and new.fold else None)),
            )
        value = records.dump_mark(rewrite[1] if rewrite else None, saving.ticket)
        mark = Mark(key, "request", self.id, value)
        batch.marks.append(mark)
        batch.marks += [
            Mark(self.key(s, store), "collapsed", self.id, whole) for s, whole in saving.collapsible
        ]
        if saving.turn:
            batch.turn, batch.tokens = (
                records.dump_turn(saving.turn),
                (saving.turn.tokens, saving.turn.original),
            )
        self._save(batch, store)
        self._mark, self._rewrite, self._fold = mark, rewrite, fold
        self._state, self._stamp = saving.state, batch.stamp
        self._pins.update(saving.pins)
        self.reached.add(saving.reach)

    def amend(self, state: bytes, store: Store) -> None:
        store.amend(self.id, self._stamp, state)
        self._state = state

    def pin(self, now: float, pins: Sequence[str], store: Store) -> None:
        self._save(self._batch(now, pins, store), store)
        self._pins.update(pins)

    def _save(self, batch: Batch, store: Store) -> None:
        store.save(batch)
        if self._created is None:
            self._created = (head := store.head(self.id)) and head.created

    def _batch(self, now: float, pins: Sequence[str], store: Store) -> Batch:
        batch = Batch(self.id, store.salted(self.scope.tenant).hex() if self.scope.tenant else "", now)
        for pin in pins:
            if pin not in self._pins:
                batch.add("pin", records.dump(pin))
        return batch

    def _identify(self, mark: Mark | None, found: Found, key: bytes, store: Store) -> Head | None:
        """Settles the id of the request with this key. None if nothing is stored under that id."""
        if self.scope.tenant and mark is None and self._created is None:
            self.id = self.key(key, store)[:8].hex()  # so that replicas which get it at once agree
        elif self.scope.tenant and mark and (head := store.head(mark.conversation)):
            ours = True
            # Many conversations can open with one request. If that needed a fold, they are forks of one.
            if found.length == head.opening and not records.load_mark(mark.value)[0]:
                if key == found.key:
                    ours = head.origin is None
                else:
                    ours = head.origin == key if head.origin else store.go_on(mark.conversation, key)
            if ours:
                self.id = mark.conversation
                return head
            if self.id == mark.conversation:
                self.id = os.urandom(8).hex()
        return store.head(self.id)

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

    def _load_items(self, found: Found, store: Store, *, all_new: bool) -> None:
        """Messages are read only after a sign that another session has been at work, or with `all_new`."""
        pins = store.items(self.id, "pin", self._read["pin"])
        foreign = all_new or found.state or found.rewrite is not None or found.fold
        messages = store.items(self.id, "message", self._read["message"]) if foreign else []
        self._read |= {item.kind: item.number for item in (*pins, *messages)}
        found.pins = list(map(json.loads, store.contents([item.hash for item in pins])))
        self._pins.update(found.pins)
        originals = store.contents([item.hash for item in messages])
        found.archive = records.archive_of(map(records.load_message, originals))


def reach(rewrite: Rewrite) -> int:
    """How many leading messages hold all that the rewrite replaces."""
    return max([rewrite.fold.cut if rewrite.fold else 0, *(index + 1 for index, _ in rewrite.edits)])
