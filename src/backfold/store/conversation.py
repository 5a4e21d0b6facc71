"""Keeps one conversation's state and its store in step: each turn has a `load`, and each step a `save`.

A method that yields takes the conversation's lock itself, and never holds it while it waits. A method that is
given a `Store` blocks, and runs on the conversation's lane. All others are called with the lock held.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Literal, Protocol, TypeVar

from msgspec.structs import replace

from backfold.core.learned import Learned
from backfold.core.rewrite import Fold, Rewrite
from backfold.core.state import Job, State, StoredRefs
from backfold.core.turn import Turn
from backfold.errors import RedactionError
from backfold.memory.text import merged_pins, pin_key
from backfold.providers.plain import plain
from backfold.recall.archive import Archive, reference_of
from backfold.store import lookup, originals, records, retention
from backfold.store.client import StoreCall, StoreClient
from backfold.store.lease import Lease
from backfold.store.loading import Known, StoreLoad
from backfold.store.records import DAMAGE, Bookmark, StoredMessage
from backfold.store.scope import Scope
from backfold.store.store import Batch, DeletedError, Head, Item, LogRow, Mark, Store
from backfold.text import Count
from backfold.transcript.labels import Tip
from backfold.transcript.notes import is_edited, noted_in, refs_of
from backfold.transcript.redaction import cleaned_original
from backfold.transcript.request import Request
from backfold.transcript.transcript import Transcript
from backfold.waiting import Clock, Waits, aside

log = logging.getLogger("backfold")

T = TypeVar("T")
Columns = dict[str, bytes | int | None]

_ORIGINALS_AT_ONCE = 200  # other conversations share the lane, so a large one is written in small calls


class Journalled(Protocol):
    """The journal, whose part of the conversation's row is stored with each step."""

    def columns(self, rewrite: bytes | None) -> Columns: ...
    def columns_without_view(self) -> Columns: ...
    def forget_view(self) -> None: ...
    def take_over(self, about: bytes) -> None: ...
    def clear(self) -> None: ...


class StoredConversation:
    def __init__(
        self,
        client: StoreClient,
        id: str,
        scope: Scope,
        count: Count,
        lock: AbstractContextManager[object],
        clock: Clock,
        journal: Journalled,
    ) -> None:
        self.client = client
        self.unsaved_pins: list[str] = []
        self._id = id
        self._scope = scope
        self._count = count
        self._lock = lock
        self._clock = clock
        self._journal = journal
        self._lane = client.lane()
        self._known = Known()

        # These come from the store's salt, so they are set when the row is first checked.
        self._tenant = ""
        self._key: Callable[[bytes], bytes] = bytes
        self._reference_of: Callable[[bytes], str] | None = None
        self._suffix_of: Callable[[bytes], str] | None = None

        self._created: float | None = None  # when its row was made; a change shows that it was deleted
        self._deleted = False  # a pin has found that it was, and the next check must act on that
        self._loaded = False  # the last load worked. Saving without that could hide a fold that is stored
        self._skipped = False  # the last step was not saved
        self._saving: StoreCall[bool] | None = None  # the last save
        self._stamp = b""  # identifies our last save that worked
        self._bookmark = Bookmark()  # of the last save
        self._settled = 0, b""  # the length and key of that save's request, up to its last model turn

    @property
    def _is_behind(self) -> bool:
        """Whether the store has missed our last step."""
        return self._skipped or self._save_failed

    @property
    def _save_failed(self) -> bool:
        return bool(self._saving and self._saving.done.is_set() and not self._saving.ok)

    # Loading

    def load(self, turn: Turn, state: State) -> Waits[None]:
        """Takes over what other processes did."""
        yield from self._catch_up(turn, state)
        if self.client.database.lasting:  # other processes can recall only from such a store
            turn.reference_of, turn.suffix_of = self._reference_of, self._suffix_of

    def _catch_up(self, turn: Turn, state: State) -> Waits[None]:
        transcript, saving = turn.request.transcript, self._saving
        if self._goes_on_from(turn.stamp, state, transcript):
            return
        self._loaded, head = yield from self._check(state)
        if not self._loaded:
            return
        newest = head.fold if head and self._scope.id else None
        has_side_fold = newest not in (None, self._known.newest)
        if head and self._goes_on_from(head.stamp, state, transcript) and not has_side_fold:
            return

        loading = StoreLoad(self._id, self._scope, turn.request, head, ours=self._stamp)
        if not (
            (yield from loading.find_marks(state.learned, self._read))
            and (yield from self._read(partial(self._read_records, loading, newest)))
        ):
            self._loaded = False
            return
        if head and any(is_edited(part) for entry in transcript.entries for part in entry.message.parts):
            yield from self._load_originals(state, head)  # the caller stored a view, so a summary needs them
        with self._lock:
            loading.file_side_fold(state, self._bookmark)
            if saving is not self._saving:  # another turn has saved meanwhile, so what we read is outdated
                return
            if loading.learned and head and head.about:
                self._journal.take_over(head.about)
            loading.file(turn, state, self._known, is_behind=self._is_behind)

    def _goes_on_from(self, stamp: bytes | None, state: State, transcript: Transcript) -> bool:
        """Whether the save with this stamp was our own last, and the request continues what it saved."""
        last, job = state.learned.last, state.job
        if not (self._loaded and last and stamp == self._stamp) or (job and job.from_peer):
            return False
        return transcript.has(last.settled, last.settled_key)

    def _read_records(self, loading: StoreLoad, newest: bytes | None, store: Store) -> bool:
        if not loading.read_records(self._known, newest, store):
            self._known = Known()
        return True

    def _check(self, state: State) -> Waits[tuple[bool, Head | None]]:
        """Whether the store answered, and the conversation's row. It takes over new pins, and a deletion."""
        yield from self.client.probe()
        return (yield from self._read(partial(self._check_row, state))) or (False, None)

    def _check_row(self, state: State, store: Store) -> tuple[bool, Head | None]:
        head, new_pins = store.head(self._id), []
        created = head.created if head else None
        deleted = self._deleted or self._created not in (None, created)
        self._created, self._deleted = created, False
        if head is None or deleted:
            self._known = Known()
        self._take_salt(store)
        if head and self._scope.id:
            with suppress(*DAMAGE):
                new_pins = [records.load(data, str) for _, data in self._new_items("pin", store)]
        # The state is changed here on the lane, so that nothing is lost if the caller gives up waiting. The
        # lock is taken only for news, since a heavy turn may hold it and others share the lane.
        if deleted or new_pins:
            with self._lock:
                if deleted:
                    self.forget_log()
                    if self._scope.name:
                        state.clear()
                    else:  # a `Session` goes on, and stores itself again
                        self.unsaved_pins = state.pins
                state.pins = merged_pins(new_pins, state.pins, new_pins, self.unsaved_pins)
        return True, head

    def _take_salt(self, store: Store) -> None:
        self._key = self._scope.keys(store)
        if self._scope.tenant:
            self._tenant = store.salted(self._scope.tenant).hex()
            self._reference_of = partial(reference_of, self._key(b"reference"))
            self._suffix_of = store.suffixes(self._tenant)

    def _new_items(self, kind: Literal["pin", "message"], store: Store) -> list[tuple[Item, bytes]]:
        """The items that were stored since the last call, each with its content."""
        read_up_to = self._known.read_up_to
        items = store.items(self._id, kind, read_up_to.get(kind, 0))
        found = list(zip(items, store.contents([item.hash for item in items]), strict=True))
        if items:
            read_up_to[kind] = items[-1].number
        return found

    def _read(self, work: Callable[[Store], T]) -> Waits[T | None]:
        return self.client.read(self._lane, work)

    # Saving

    def save(self, turn: Turn, tip: Tip | None, rows: Sequence[LogRow]) -> StoreCall[bool] | None:
        """Submits all that one step has changed, as one batch. None if the store cannot take it now."""
        known, was_behind, self._skipped = self._known, self._is_behind, True
        if not self._loaded or self.client.problem:
            self.add_to_log(rows)
            return None
        try:
            batch, on_written = self._batch_for(turn, tip, known, was_behind=was_behind)
        except RedactionError as error:
            log.warning("A turn was not stored, because %s", error, extra={"session": self._id})
            self.add_to_log(rows)
            return None
        self.client.backlog.add(self._submit_log, rows)

        def write(store: Store) -> bool:
            if written := self._write(batch, known, store):
                on_written()
            return written

        settled = turn.state.learned.last.settled if turn.state.learned.last else 0
        self._settled = settled, turn.request.transcript.keys[settled]
        self._saving, self._skipped = self._submit_with_pins(write), False
        return self._saving

    def _batch_for(
        self, turn: Turn, tip: Tip | None, known: Known, *, was_behind: bool
    ) -> tuple[Batch, Callable[[], None]]:
        """The batch, and the function that notes what the store holds once it is written."""
        key, layout, rewrite = self._key, turn.layout, turn.rewrite
        transcript, job, reach = layout.transcript, turn.state.job, rewrite.reach
        # The opening of a stored view holds our memory text, and is no original.
        first_original = layout.frozen.end if layout.frozen.inherited else 0
        start = self._stored_up_to(transcript, min(first_original, reach), reach)
        batch = self._batch(turn.now, turn.request, range(start, reach), self.unsaved_pins)

        fold_hash = self._add_fold(batch, rewrite.fold, known) if rewrite.fold else None
        rewrite_hash = None  # a rewrite that changes nothing is not stored
        if (stored := known.rewrite) and stored[0] is rewrite:
            rewrite_hash = stored[1]
        elif rewrite or rewrite.stale:
            rewrite_hash = batch.add("rewrite", records.dump_rewrite(rewrite, fold_hash, transcript))
        edited = {transcript.keys[index + 1] for index, _ in rewrite.edits}
        if self._suffix_of:
            batch.references += map(self._suffix_of, edited - known.edited)

        ticket = job.ticket if job and job.plan.stands(layout) else None
        mark = Mark(key(transcript.keys[-1]), "request", self._id, records.dump_mark(rewrite_hash, ticket))
        batch.marks.append(mark)
        shapes_from = self._settled[0] if not was_behind and transcript.has(*self._settled) else 0
        for shape, index in lookup.shapes_of(transcript, range(shapes_from, len(transcript))).items():
            batch.marks.append(Mark(key(shape), "collapsed", self._id, transcript.entries[index].key))

        if self._scope.id:
            end = max(reach, first_original)
            self._bookmark = Bookmark(
                (transcript.keys[end], noted_in(transcript.entries[end:])), known.newest
            )
        stamp, state = mark.key + os.urandom(8), records.dump_state(turn.state.learned, self._bookmark)
        batch.columns |= {"stamp": stamp, "state": state, "mark": mark.value}
        if tip:
            batch.columns["tip"] = records.dump(tip)
            batch.columns |= {"settled": key(tip.last.settled_key), "round": key(tip.last.round)}
        if self._save_failed:  # The journal names that save's records, and this step may not store them.
            self._journal.forget_view()
        batch.columns |= self._journal.columns(rewrite_hash)

        def on_written() -> None:
            self._stamp, known.mark, known.edited = stamp, mark, edited
            known.newest = next(iter(batch.folds), known.newest)
            known.rewrite = (rewrite, rewrite_hash) if rewrite_hash else None
            if rewrite.fold and fold_hash:
                known.fold = rewrite.fold, fold_hash

        return batch, on_written

    def _add_fold(self, batch: Batch, fold: Fold, known: Known) -> bytes:
        """Adds the fold unless it is stored, and returns its hash."""
        if (stored := known.fold) and stored[0] is fold:
            return stored[1]
        tally = batch.add("tally", records.dump_tally(fold.tally))
        hash = batch.add("fold", records.dump_fold(fold, tally), parent=fold.key)
        batch.marks.append(Mark(self._key(fold.key), "fold", self._id, hash))
        if fold.memory.reference:
            batch.references.append(fold.memory.reference)
        return hash

    def save_ahead(self, request: Request, end: int) -> Waits[None]:
        """Stores a large request's originals piece by piece, before the step that needs them."""
        known = self._known
        for start in range(self._stored_up_to(request.transcript, 0, end), end, _ORIGINALS_AT_ONCE):
            if not self._loaded or self.client.problem:
                return
            indexes = range(start, min(start + _ORIGINALS_AT_ONCE, end))
            try:
                batch = yield from aside(
                    partial(self._batch, self._clock.now(), request, indexes), heavy=True
                )
            except RedactionError:
                return
            yield from self.client.outcome(self._lane.submit(partial(self._write, batch, known), "write"))

    def _stored_up_to(self, transcript: Transcript, least: int, end: int) -> int:
        reached = self._known.reached
        return next((at for at in range(end, least, -1) if transcript.keys[at] in reached), least)

    def _batch(
        self, now: float, request: Request | None, indexes: Sequence[int], new_pins: Sequence[str] = ()
    ) -> Batch:
        """A batch with the originals of these messages, and these pins."""
        batch = Batch(self._id, self._tenant, now)
        if request:
            keys = request.transcript.keys
            for at in indexes:
                batch.add("message", records.dump_message(_original(request, at)), keys[at + 1], keys[at])
        for pin in new_pins:
            batch.add("pin", records.dump(pin), parent=pin_key(pin).encode())
        return batch

    def _write(self, batch: Batch, known: Known, store: Store) -> bool:
        """False if it was refused. A request in flight stores nothing once its conversation is deleted."""
        batch.columns["owner"], batch.columns["name"] = self._scope.hashed_names(store)
        batch.created = self._created
        with self.client.backlog.writing(self._submit_log) as batch.log:
            try:
                store.save(batch)
            except DeletedError:
                return False
        known.reached.update([item.key for item in batch.items if item.kind == "message"][-1:])
        if self._created is None and (head := store.head(self._id)):
            self._created = head.created
        return True

    def _submit_with_pins(self, write: Callable[[Store], bool]) -> StoreCall[bool]:
        """Submits a write that holds the unsaved pins."""
        held = self.unsaved_pins

        def work(store: Store) -> bool:
            if (written := write(store)) and held:
                with self._lock:
                    self.unsaved_pins = [pin for pin in self.unsaved_pins if pin not in held]
            return written

        return self._lane.submit(work, "write")

    def saved(self) -> Waits[None]:
        if self._saving:
            yield from self.client.outcome(self._saving)

    def rest(self) -> Waits[None]:
        if self.unsaved_pins or self.client.brief:
            yield from self._lane.rest()
        if self.client.brief:
            yield from self.client.spare.rest()

    # Between turns. Nobody waits for these writes, but for `trim`.

    def amend(self, learned: Learned, tip: Tip | None, about: bytes) -> None:
        """Saves what a reply, an error or a summary's failure has taught since the last step."""
        if not (saving := self._saving):
            return
        values = records.dump_state(learned, self._bookmark), records.dump(tip) if tip else None, about

        def write(store: Store) -> None:
            if saving.value:  # after a save that failed, the journal names records that the store lacks
                store.amend(self._id, self._stamp, *values)

        self._lane.submit(write, "write")

    def add_to_log(self, rows: Sequence[LogRow]) -> None:
        """If the store is down, they are written when it is back."""
        if rows:
            self.client.backlog.add(self._submit_log, rows)
            self._submit_log()

    def forget_log(self) -> None:
        self._journal.clear()
        self.client.backlog.remove(self._submit_log)

    def _submit_log(self) -> None:
        self._lane.submit(self._write_log, "write")

    def _write_log(self, store: Store) -> None:
        created = self._created
        with self.client.backlog.writing(self._submit_log) as rows:
            if created is None and any(row.totals.requests for row in rows):
                created = self._made_at(rows[0].at, store)
            if rows and created is not None:
                store.add_log(self._id, created, rows)

    def _made_at(self, now: float, store: Store) -> float | None:
        """When its row was made. One that began while the store was down gets its row here."""
        if not store.head(self._id):
            self._take_salt(store)
            batch = Batch(self._id, self._tenant, now, columns=self._journal.columns_without_view())
            batch.columns["owner"], batch.columns["name"] = self._scope.hashed_names(store)
            store.save(batch)
        head = store.head(self._id)
        self._created = head.created if head else None
        return self._created

    def pin(self, pin: str) -> None:
        self.unsaved_pins = merged_pins(self.unsaved_pins, [pin])
        batch = self._batch(self._clock.now(), None, (), self.unsaved_pins)

        def write(store: Store) -> bool:
            if not self._write(batch, self._known, store):  # a pin that is made after a deletion begins anew
                self._created, self._deleted = None, True
                self._write(batch, self._known, store)
            return True

        self._submit_with_pins(write)

    def trim(self) -> Waits[None]:
        """For a client that has dropped its oldest messages. They are kept only for the export."""

        def work(store: Store) -> None:
            with store.connection.transaction(alone=True):
                set_aside = {item.hash for item in store.items(self._id, "trimmed")}
                more = originals.added_by(store.items(self._id, "message"), set_aside)
                retention.keep_only_trimmed(store, self._id, more)
            self._known = Known()

        yield from self.client.outcome(self._lane.submit(work, "write"))

    def lease(self, job: Job) -> Lease:
        return Lease(self.client, self._lane, self._scope, self._id, job, self._count, self._clock.now)

    # Reading back, outside a turn

    def with_whole_keys(self, request: Request) -> Waits[Request]:
        return lookup.with_whole_keys(request, self.client, self._lane, self._scope)

    def learned(self) -> Waits[Learned | None]:
        head = yield from self._read(lambda store: store.head(self._id))
        return records.learned_in(head.state) if head else None

    def newer_rewrite(self, state: State) -> Waits[Rewrite | None]:
        """If another process took the latest turn, a rewrite with that turn's fold and no edits."""
        _, head = yield from self._check(state)
        if not (head and head.stamp) or head.stamp == self._stamp or self._is_behind:
            return None
        return (yield from self._read(partial(self._read_fold, head)))

    def _read_fold(self, head: Head, store: Store) -> Rewrite:
        rewrite = head.mark and records.load_mark(head.mark)[0]
        fold = rewrite and records.load_edits(store.contents([rewrite])[0])[1]
        line = records.line_in(head.state)
        # A stored view is sent with no fold, and its memory text is that of the newest one.
        if not fold and line and line[0] and originals.is_stored_view(store, self._id, line[0]):
            fold = head.fold
        return Rewrite(records.load_fold(store.contents([fold])[0], self._count)[0] if fold else None)

    def load_originals(self, state: State) -> Waits[StoredRefs | None]:
        """Loads the originals of a conversation with its own id. Any other's come with each request."""
        head = (yield from self._check(state))[1] if self._scope.id else None
        refs = (yield from self._load_originals(state, head)) if head else None
        if refs is None or head is None:
            return None
        return StoredRefs(refs, is_newer=head.stamp != self._stamp and not self._is_behind)

    def _load_originals(self, state: State, head: Head) -> Waits[set[str] | None]:
        """Adds those that are new to the archive. Returns the refs that the latest request may recall."""
        found = (yield from self._read(partial(self._read_originals, head))) if self._scope.id else None
        if found is None:
            return None
        with self._lock:
            state.archive.extend(found[0])
        return found[1]

    def _read_originals(self, head: Head, store: Store) -> tuple[Archive, set[str] | None]:
        new, archive, refs = self._new_items("message", store), Archive(), self._known.refs
        entries = records.entries_of(records.load_message(data) for _, data in new)
        for (item, _), entry in zip(new, entries, strict=True):
            archive.add(entry)
            refs[item.key] = refs_of([entry])
        if not (line := records.line_in(head.state)):
            return archive, None
        key, noted = line
        return archive, {*noted}.union(
            *(refs.get(one.key, ()) for one in originals.held(store, self._id, key))
        )


def _original(request: Request, index: int) -> StoredMessage:
    transcript = request.transcript
    stored = StoredMessage(
        transcript.form.name, transcript.entries[index].key, plain(request.messages[index])
    )
    if not transcript.redact:
        return stored
    clean = cleaned_original(stored.message, transcript.redact)
    return replace(stored, message=clean, refs=transcript.redacted[index].refs)
