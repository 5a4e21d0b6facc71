"""One conversation's part of a store. Its methods block, and run in order on the conversation's lane."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from backfold.core.history import refs_of
from backfold.core.labels import Tip
from backfold.core.rewrite import Fold, Rewrite
from backfold.core.state import Learned, Ticket
from backfold.memory.text import pin_key
from backfold.recall.archive import Archive
from backfold.recall.reference import reference_of
from backfold.store import originals, records, retention
from backfold.store.contents import DamagedRecordError
from backfold.store.journal import About, Outcome
from backfold.store.records import DAMAGE, Inner, StoredMessage, StoredTurn
from backfold.store.scope import Scope
from backfold.store.store import Batch, DeletedError, Head, Item, Mark, Store
from backfold.text import Count
from backfold.transcript.request import Request
from backfold.transcript.transcript import Transcript

Original = tuple[bytes, bytes, StoredMessage]  # with the prefix keys before and after it


class Line(Struct, frozen=True):
    """What may be recalled, by the latest request that is stored."""

    refs: set[str]
    is_newer: bool  # that request is not our own last one


class Found(Struct):
    """What the store knows of a request's prefixes, and this process does not."""

    rewrite: Rewrite | None = None  # the longest earlier request's; None if that was our own last request
    ticket: Ticket | None = None
    ready: bool = False  # the ticket's job has an outcome
    fold: Fold | None = None  # one that reaches further than the rewrite's
    news: bool = False  # that fold is this conversation's own, and was made beside its latest request
    foreign: bool = False  # these come from another conversation
    source: Learned | None = None  # what that conversation has learned


class Saving(Struct, frozen=True):
    """One turn, in objects that later turns do not change."""

    batch: Batch  # with the originals and the pins
    length: int
    key: bytes
    rewrite: Rewrite
    tally: bytes | None  # its hash, if the fold is new to the store
    edited: set[bytes]  # the prefix keys after the messages that the rewrite edits
    ticket: Ticket | None
    learned: bytes
    tip: Tip | None
    inner: Inner | None  # of its edits, if they are redacted
    collapsible: Sequence[tuple[bytes, bytes]]  # a result's shape, and its message's key
    turn: StoredTurn | None  # None while the turn is waiting
    about: About


class StoredConversation:
    def __init__(self, id: str, scope: Scope, count: Count) -> None:
        self.id = id
        self.scope = scope
        self.stamp = b""  # identifies our last save
        self.reference_of: Callable[[bytes], str] | None = None
        self.suffix_of: Callable[[bytes], str] | None = None
        self._count = count
        self._tenant = ""
        self._created: float | None = None  # when its row was made; a change shows that it was deleted
        self._deleted = False
        self._forget()

    def _forget(self) -> None:
        """Assume that nothing is stored, so that the next save holds everything."""
        self.reached: set[bytes] = set()  # prefix keys up to which the originals are stored
        self.viewed: bytes | None = None  # the hash of the rewrite of the agent's latest view
        self._mark: Mark | None = None
        self._rewrite: tuple[Rewrite, bytes] | None = None
        self._fold: tuple[Fold, bytes] | None = None
        self._refs: dict[bytes, set[str]] = {}  # of each original that was read, by its prefix key
        self.newest: bytes | None = None  # the hash of the conversation's newest fold that we know of
        self._edited: set[bytes] = set()  # prefix keys whose suffixes are stored
        self._read = {"pin": 0, "message": 0}  # the last item's number, which SQLite may give out again

    def check(self, store: Store) -> tuple[Head | None, list[str], bool]:
        """The conversation's row, the pins that are new to us, and whether it was deleted meanwhile."""
        head, pins = store.head(self.id), []
        deleted, self._deleted = self._deleted or self._created not in (None, head and head.created), False
        if head is None or deleted:
            self._forget()
        self._created = head and head.created
        if self.scope.tenant:
            self._tenant = store.salted(self.scope.tenant).hex()
            self.reference_of = partial(reference_of, self.scope.keys(store)(b"reference"))
            self.suffix_of = store.suffixes(self._tenant)
        if head and self.scope.id:
            with suppress(*DAMAGE):
                pins = [records.load(data, str) for _, data in self._new("pin", store)]
        return head, pins, deleted

    def load(
        self,
        request: Request,
        sent: Mark | None,
        folded: tuple[int, Mark] | None,
        newest: bytes | None,
        store: Store,
    ) -> Found:
        """`sent` is the mark of the longest earlier request, and `folded` that of the longest fold."""
        found, transcript = Found(), request.transcript
        try:
            if sent:
                hash, found.ticket = records.load_mark(sent.value)
                claim = found.ticket and store.lease(self.lease_key(found.ticket, store))
                found.ready = bool(claim and claim.outcome)
                if sent != self._mark:
                    found.rewrite = self._load_rewrite(hash, transcript, store) if hash else Rewrite()
            cut = found.rewrite.fold.cut if found.rewrite and found.rewrite.fold else 0
            if folded and folded[0] > cut:
                found.fold = self._load_fold(folded[1].value, store)
            if newest and newest != self.newest and not found.fold:
                used = self._fold
                found.fold, found.news, self._fold = self._load_fold(newest, store), True, used
            self.newest = newest or self.newest
            source = sent or (folded[1] if folded else None)
            found.foreign = bool(source and source.conversation != self.id)
            if source and not self.scope.id:
                self._replace_denied(found, source.conversation, request, store)
            if source and found.foreign:
                self._forget()  # store our own copy, so that deleting the other cannot harm this one
                head = store.head(source.conversation)
                found.source = records.load(head.state, Learned) if head and head.state else None
        except DAMAGE:  # a record is damaged or was just deleted, so the conversation folds anew
            self._forget()
            return Found()
        return found

    def _replace_denied(self, found: Found, source: str, request: Request, store: Store) -> None:
        """Where the request may not use what was found, an earlier fold may still save it a summary."""

        def admits(fold: Fold) -> bool:
            return fold.seal.admits(request.transcript, request.preamble.hash)

        sent_with = found.rewrite.fold if found.rewrite else None
        if sent_with and found.foreign and not admits(sent_with):
            found.rewrite = None
        if (furthest := found.fold or sent_with) and not admits(furthest):
            keys = set(request.transcript.keys)
            items = (item for item in reversed(store.items(source, "fold")) if item.parent in keys)
            found.fold = next(filter(admits, (self._load_fold(item.hash, store) for item in items)), None)

    def originals(self, head: Head, store: Store) -> tuple[Archive, Line | None]:
        """The originals that were stored since the last call. A conversation of version 1 has no line."""
        new, archive = self._new("message", store), Archive()
        entries = records.entries_of(records.load_message(data) for _, data in new)
        for (item, _), entry in zip(new, entries, strict=True):
            archive.add(entry)
            self._refs[item.key] = refs_of([entry])
        if not (line := head.state and records.load(head.state, Learned).line):
            return archive, None
        held = (self._refs.get(item.key, ()) for item in originals.held(store, self.id, line[0]))
        return archive, Line({*line[1]}.union(*held), head.stamp != self.stamp)

    def latest(self, head: Head, store: Store) -> Rewrite:
        """The fold of the latest request, as a rewrite with no edits. A stored view's is the newest one."""
        hash = head.mark and records.load_mark(head.mark)[0]
        fold = hash and records.load_rewrite(store.contents([hash])[0], self._count)[1]
        line = head.state and records.load(head.state, Learned).line
        if not fold and line and line[0] and head.fold:
            fold = (originals.is_stored_view(store, self.id, line[0]) and head.fold) or b""
        return Rewrite(records.load_fold(store.contents([fold])[0], self._count)[0] if fold else None)

    def lease_key(self, ticket: Ticket, store: Store) -> bytes:
        return self.scope.keys(store)(ticket.name)

    def batch(self, now: float, originals: Iterable[Original] = (), pins: Sequence[str] = ()) -> Batch:
        """Builds a batch without the store, so that work on large originals can be kept off the lane."""
        batch = Batch(self.id, self._tenant, now)
        for before, after, message in originals:
            batch.add("message", records.dump_message(message), after, before)
        for pin in pins:
            batch.add("pin", records.dump(pin), parent=pin_key(pin).encode())
        return batch

    def add_tally(self, batch: Batch, fold: Fold | None) -> bytes | None:
        """A tally is large, so it too is made ready off the lane. Returns its hash, unless it is stored."""
        stored = self._fold
        return (
            batch.add("tally", records.dump_tally(fold.tally))
            if fold and not (stored and stored[0] is fold)
            else None
        )

    def write(self, batch: Batch, store: Store) -> bool:
        """False if it was refused. A named conversation that is deleted stays so, whatever is in flight."""
        batch.labels, batch.created = self.scope.labels(store), self._created if self.scope.name else None
        try:
            store.save(batch)
        except DeletedError:
            return False
        self.reached.update([item.key for item in batch.items if item.kind == "message"][-1:])
        if self._created is None:
            self._created = (head := store.head(self.id)) and head.created
        return True

    def pin(self, batch: Batch, store: Store) -> bool:
        """A pin that is made after a deletion begins the conversation anew."""
        if not self.write(batch, store):
            self._created, self._deleted = None, True
            self.write(batch, store)
        return True

    def save(self, saving: Saving, store: Store) -> bool:
        batch, key = saving.batch, self.scope.keys(store)
        rewrite, fold, new = self._rewrite, self._fold, saving.rewrite
        if new.fold and saving.tally and not (fold and fold[0] is new.fold):
            fold = new.fold, batch.add("fold", records.dump_fold(new.fold, saving.tally), parent=new.fold.key)
            batch.references += filter(None, [new.fold.memory.reference])
            batch.marks.append(Mark(key(new.fold.key), "fold", self.id, fold[1]))
        if not (new or new.stale):
            rewrite = None
        elif not (rewrite and rewrite[0] is new):
            data = records.dump_rewrite(new, fold[1] if fold and fold[0] is new.fold else None, saving.inner)
            rewrite = new, batch.add("rewrite", data)
        batch.mark = records.dump_mark(rewrite[1] if rewrite else None, saving.ticket)
        mark = Mark(key(saving.key), "request", self.id, batch.mark)
        batch.marks += [
            mark,
            *(Mark(key(shape), "collapsed", self.id, whole) for shape, whole in saving.collapsible),
        ]
        batch.length, batch.state, batch.stamp = saving.length, saving.learned, mark.key + os.urandom(8)
        if tip := saving.tip:
            batch.tip = records.dump(tip), key(tip.last.settled_key), key(tip.last.round)
        if turn := saving.turn:
            batch.turn = records.dump_turn(turn)
            batch.tokens = (0, 0) if turn.refused else (turn.tokens, turn.original)
            if not turn.side:
                batch.latest, self.viewed = batch.turn, rewrite[1] if rewrite else None
        batch.about, batch.side = self._dump(saving.about), saving.about.side
        if self.suffix_of:
            batch.references += map(self.suffix_of, saving.edited - self._edited)
        if not self.write(batch, store):
            return False
        self._edited, self.newest = saving.edited, next(iter(batch.folds), self.newest)
        self._mark, self._rewrite, self._fold, self.stamp = mark, rewrite, fold, batch.stamp
        return True

    def amend(self, learned: bytes, tip: Tip | None, about: About, store: Store) -> None:
        store.amend(self.id, self.stamp, learned, records.dump(tip) if tip else None, self._dump(about))

    def add_outcome(self, outcome: Outcome, tokens: tuple[int, int], store: Store) -> None:
        if self._created is not None:
            store.add_outcome(self.id, self._created, records.dump(outcome), tokens)

    def trim(self, store: Store) -> None:
        with store.connection.transaction(alone=True):
            aside = {item.hash for item in store.items(self.id, "trimmed")}
            more = originals.added_by(store.items(self.id, "message"), aside)
            retention.keep_only_trimmed(store, self.id, more)
        self._forget()

    def _dump(self, about: About) -> bytes:
        return records.dump(replace(about, rewrite=self.viewed))

    def _new(self, kind: Literal["pin", "message"], store: Store) -> list[tuple[Item, bytes]]:
        items = store.items(self.id, kind, self._read[kind])
        found = list(zip(items, store.contents([item.hash for item in items]), strict=True))
        self._read[kind] = items[-1].number if items else self._read[kind]
        return found

    def _load_rewrite(self, hash: bytes, transcript: Transcript, store: Store) -> Rewrite:
        if transcript.redact or not (self._rewrite and self._rewrite[1] == hash):
            rewrite, fold = records.load_rewrite(store.contents([hash])[0], self._count, transcript)
            self._rewrite = replace(rewrite, fold=self._load_fold(fold, store) if fold else None), hash
        return self._rewrite[0]

    def _load_fold(self, hash: bytes, store: Store) -> Fold:
        if not (self._fold and self._fold[1] == hash):
            fold, tally = records.load_fold(store.contents([hash])[0], self._count)
            with suppress(DamagedRecordError):  # only the newest folds keep their tallies
                fold = replace(fold, tally=records.load_tally(store.contents([tally])[0]))
            self._fold = fold, hash
        return self._fold[0]
