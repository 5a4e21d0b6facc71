"""Keeps a conversation's state and its store in step.

A turn starts by loading what other processes did, and ends by saving. `load` and the other generators
take the conversation's lock themselves, and never hold it while they wait. The rest are called with it held.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from backfold.core.clearing import is_edited
from backfold.core.feedback import Sent
from backfold.core.history import noted_in
from backfold.core.labels import Tip
from backfold.core.rewrite import Rewrite
from backfold.core.state import Job, Learned, State
from backfold.core.turn import Step
from backfold.errors import RedactionError
from backfold.memory.text import merged_pins
from backfold.providers.plain import plain
from backfold.store import records
from backfold.store.client import StoreCall, StoreClient
from backfold.store.collapsed import shapes_of
from backfold.store.conversation import Found, Line, Original, Saving, StoredConversation
from backfold.store.journal import About, Journal, Origin, Outcome
from backfold.store.lease import Lease
from backfold.store.records import Inner, StoredMessage, StoredTurn
from backfold.store.scope import Scope
from backfold.store.store import Head, Mark, Store
from backfold.text import Count
from backfold.transcript.redaction import cleaned_original
from backfold.transcript.request import Request
from backfold.transcript.succession import Fingerprint
from backfold.transcript.transcript import Transcript
from backfold.waiting import Clock, Waits, aside

log = logging.getLogger("backfold")

T = TypeVar("T")

# Other conversations share the lane, so a large one is read and written in small calls.
_KEYS_AT_ONCE = 2_000
_ORIGINALS_AT_ONCE = 200


class StoreSync:
    def __init__(
        self,
        client: StoreClient,
        id: str,
        scope: Scope,
        count: Count,
        lock: AbstractContextManager[object],
        clock: Clock,
    ) -> None:
        self.client = client
        self.stored = StoredConversation(id, scope, count)
        self.lane = client.lane()
        self._count = count
        self._lock = lock
        self._clock = clock
        self._loaded = False
        self._saving: StoreCall[bool] | None = None  # the last save
        self._saved = 0, b""  # the length and key of its request, up to the last model turn
        self._behind = False  # the store has missed a turn
        self._inner: tuple[Rewrite, Inner] | None = None
        self.unsaved_pins: list[str] = []
        self.journal = Journal()

    def load(self, state: State, request: Request, head: Head | None) -> Waits[Found | None]:
        """Take over what other processes did. `head` is the conversation's row, if it has just been read."""
        transcript, saving = request.transcript, self._saving
        if not self._is_ours(head, state, transcript):
            self._loaded, head = yield from self._check(state)
            if not self._loaded:
                return None
        if self._is_ours(head, state, transcript):
            return None
        learned = about = None
        with suppress(*records.DAMAGE):
            learned = (
                records.load(head.state or b"", Learned) if head and head.stamp != self.stored.stamp else None
            )
            about = records.load(head.about, About) if head and learned and head.about else None
        marks = yield from self._marks(transcript, head, learned or state.learned)
        length, key, sent, folded = marks
        newest = head.fold if head and self.stored.scope.id else None
        found = yield from self._read(partial(self.stored.load, request, sent, folded, newest))
        if head and any(is_edited(part) for entry in transcript.entries for part in entry.message.parts):
            yield from self._load_originals(
                state, head
            )  # the caller stored a view, and a summarizer needs them
        with self._lock:
            self._loaded = self._loaded and found is not None
            if found and found.news and found.fold:
                state.file_fold(found.fold)
                if newest != (learned or state.learned).known_fold:  # or the last turn chose to do without it
                    state.news = found.fold
            # The read failed, or another turn saved meanwhile.
            if found is None or saving is not self._saving:
                return None
            if about:
                self.journal.about, self.stored.viewed = about, about.rewrite
            return self._adopt(found, length, key, learned, state, transcript)

    def load_originals(self, state: State) -> Waits[Line | None]:
        """Loads the originals of a conversation with its own id. A tenant's come with each request."""
        head = (yield from self._check(state))[1] if self.stored.scope.id else None
        line = (yield from self._load_originals(state, head)) if head else None
        return replace(line, is_newer=False) if line and self._missed else line

    def load_fold(self, state: State) -> Waits[Rewrite | None]:
        """The fold of the latest request, or None if that request was our own."""
        _, head = yield from self._check(state)
        if not (head and head.stamp) or head.stamp == self.stored.stamp or self._missed:
            return None
        return (yield from self._read(partial(self.stored.latest, head)))

    def load_last(self) -> Waits[Fingerprint | None]:
        head = yield from self._read(lambda store: store.head(self.stored.id))
        with suppress(*records.DAMAGE):
            return records.load(head.state, Learned).last if head and head.state else None
        return None

    def save_ahead(self, request: Request, end: int) -> Waits[None]:
        """Store a large request's originals piece by piece, before the turn that needs them."""
        for start in range(self._stored_up_to(request.transcript, 0, end), end, _ORIGINALS_AT_ONCE):
            if not self._loaded or self.client.problem:
                return
            originals = _originals(request, start, min(start + _ORIGINALS_AT_ONCE, end))
            try:
                batch = yield from aside(partial(self.stored.batch, self._clock.now(), originals), heavy=True)
            except RedactionError:
                return
            yield from self.client.outcome(self.lane.submit(partial(self.stored.write, batch), writes=True))

    def save(
        self, step: Step, tip: Tip | None, sent: Sent | None, origin: Origin, *, ended: bool
    ) -> StoreCall[bool] | None:
        try:
            if self._loaded and not self.client.problem:  # saving blindly could hide a fold that is stored
                if not ended:
                    self.journal.waits(step, origin)
                shadow = self.stored.scope.shadow
                return self._save(
                    step, tip, self.journal.turn(step, sent, origin, shadow=shadow) if ended else None
                )
        except RedactionError as error:
            log.warning("A turn was not stored, because %s", error, extra={"session": self.stored.id})
        self._behind = True
        return None

    def _save(self, step: Step, tip: Tip | None, turn: StoredTurn | None) -> StoreCall[bool]:
        state, layout, fold = step.state, step.layout, step.rewrite.fold
        transcript, job, end = layout.transcript, state.job, step.rewrite.reach
        # The opening of a stored view holds our memory text, and is no original.
        start = self._stored_up_to(
            transcript, min(layout.frozen.end, end) if layout.frozen.inherited else 0, end
        )
        known = self._saved[0] if not self._missed and transcript.has(*self._saved) else 0
        batch = self.stored.batch(step.now, _originals(step.order.request, start, end), self.unsaved_pins)
        if self.stored.scope.id:
            reach = max(end, layout.frozen.end if layout.frozen.inherited else 0)
            state.learned.line = transcript.keys[reach], noted_in(transcript.entries[reach:])
            state.learned.known_fold = self.stored.newest
        if transcript.redact and not (self._inner and self._inner[0] is step.rewrite):
            self._inner = step.rewrite, records.inner_of(step.rewrite, transcript)
        saving = Saving(
            batch=batch,
            length=len(transcript),
            key=transcript.keys[-1],
            rewrite=step.rewrite,
            tally=self.stored.add_tally(batch, fold),
            edited={transcript.keys[index + 1] for index, _ in step.rewrite.edits},
            ticket=job.ticket if job and job.plan.stands(layout) else None,
            learned=records.dump(state.learned),
            tip=tip,
            inner=self._inner[1] if self._inner else None,
            collapsible=[
                (shape, transcript.entries[at].key)
                for shape, at in shapes_of(transcript, range(known, len(transcript))).items()
            ],
            turn=turn,
            about=self.journal.about,
        )
        self._saving = self._with_pins(partial(self.stored.save, saving))
        settled = state.learned.last.settled if state.learned.last else 0
        self._saved, self._behind = (settled, transcript.keys[settled]), False
        return self._saving

    def saved(self) -> Waits[None]:
        if self._saving:
            yield from self.client.outcome(self._saving)

    def trim(self) -> Waits[None]:
        yield from self.client.outcome(self.lane.submit(self.stored.trim, writes=True))

    def amend(self, state: State, tip: Tip | None) -> None:
        """Save what a reply, an error or a summary's failure taught. Nobody waits for it."""
        if self._saving:
            amend = partial(self.stored.amend, records.dump(state.learned), tip, self.journal.about)
            self.lane.submit(amend, writes=True)

    def add_outcome(self, outcome: Outcome, tokens: tuple[int, int] = (0, 0)) -> None:
        if self._saving:
            self.lane.submit(partial(self.stored.add_outcome, outcome, tokens), writes=True)

    def pin(self, pin: str) -> None:
        self.unsaved_pins = merged_pins(self.unsaved_pins, [pin])
        self._with_pins(
            partial(self.stored.pin, self.stored.batch(self._clock.now(), pins=self.unsaved_pins))
        )

    def rest(self) -> Waits[None]:
        if self.unsaved_pins or self.client.brief:
            yield from self.lane.rest()
        if self.client.brief:
            yield from self.client.spare.rest()

    def lease(self, job: Job) -> Lease:
        key = partial(self.stored.lease_key, job.ticket)
        return Lease(self.client, self.lane, key, self.stored.id, job, self._count, self._clock.now)

    @property
    def _missed(self) -> bool:
        return self._behind or bool(self._saving and self._saving.done.is_set() and not self._saving.ok)

    def _read(self, work: Callable[[Store], T]) -> Waits[T | None]:
        return self.client.read(self.lane, work)

    def _with_pins(self, write: Callable[[Store], bool]) -> StoreCall[bool]:
        """Submits a write that holds the unsaved pins."""
        held = self.unsaved_pins

        def work(store: Store) -> bool:
            if (written := write(store)) and held:
                with self._lock:
                    self.unsaved_pins = [pin for pin in self.unsaved_pins if pin not in held]
            return written

        return self.lane.submit(work, writes=True)

    def _check(self, state: State) -> Waits[tuple[bool, Head | None]]:
        """Whether the store answered, and the conversation's row. It takes over new pins, and a deletion."""
        yield from self.client.probe()

        def work(store: Store) -> tuple[bool, Head | None]:
            head, new, deleted = self.stored.check(store)
            if not (deleted or new):  # a heavy turn may hold the lock, and others share the lane
                return True, head
            with self._lock:  # on the lane, so that no caller that gives up waiting loses these
                if deleted and self.stored.scope.name:
                    state.clear()
                    self.journal = Journal()
                elif deleted:
                    self.unsaved_pins = state.pins
                state.pins = merged_pins(new, state.pins, new, self.unsaved_pins)
            return True, head

        return (yield from self._read(work)) or (False, None)

    def _load_originals(self, state: State, head: Head) -> Waits[Line | None]:
        found = (
            (yield from self._read(partial(self.stored.originals, head))) if self.stored.scope.id else None
        )
        if found:
            with self._lock:
                state.archive.extend(found[0])
        return found[1] if found else None

    def _is_ours(self, head: Head | None, state: State, transcript: Transcript) -> bool:
        """Whether the last save was ours, and this request goes on from it. Then the store has no news."""
        last, job = state.learned.last, state.job
        if not (head and head.stamp == self.stored.stamp and last and self._loaded) or (job and job.resumed):
            return False
        news = self.stored.scope.id and head.fold not in (None, self.stored.newest)
        return not news and transcript.has(last.settled, last.settled_key)

    def _stored_up_to(self, transcript: Transcript, least: int, end: int) -> int:
        return next((at for at in range(end, least, -1) if transcript.keys[at] in self.stored.reached), least)

    def _marks(
        self, transcript: Transcript, head: Head | None, learned: Learned
    ) -> Waits[tuple[int, bytes, Mark | None, tuple[int, Mark] | None]]:
        """The longest earlier request's length, key and mark; and the longest fold's length and mark."""
        last, keys, first, latest = learned.last, transcript.keys, 0, None
        if (
            head
            and isinstance(head.stamp, bytes)
            and head.mark
            and last
            and transcript.has(last.settled, last.settled_key)
        ):
            first, latest = last.settled, Mark(head.stamp[:-8], "request", head.id, head.mark)
        found: list[tuple[int, Mark]] = []
        for start in range(first, len(keys), _KEYS_AT_ONCE):
            lengths = range(start, min(start + _KEYS_AT_ONCE, len(keys)))
            places = {keys[n]: n for n in lengths}
            marks = yield from self._read(partial(self.stored.scope.marks, places))
            self._loaded = self._loaded and marks is not None
            # Only a new conversation takes over from others.
            found += [(n, mark) for n, mark in marks or () if head is None or mark.conversation == head.id]
        longest = {mark.kind: (n, mark) for n, mark in sorted(found)}
        length, sent = longest.get("request", (0, None))
        if last and latest and (length <= last.length if transcript.has(last.length, last.key) else not sent):
            return last.length, last.key, latest, None
        return length, keys[length], sent, longest.get("fold")

    def _adopt(
        self,
        found: Found,
        length: int,
        key: bytes,
        learned: Learned | None,
        state: State,
        transcript: Transcript,
    ) -> Found | None:
        """Files what was found in the state. Returns `found` if the turn should follow its job."""
        last, job, ticket = state.learned.last, state.job, found.ticket
        ours = last.length if last and transcript.has(last.length, last.key) else None
        if self._missed and ours and length <= ours:
            return None
        if learned or (found.source and not last):
            state.learned = learned or (found.source or Learned()).inherited(successor=False)
        if job and ticket and (job.ticket.name, job.ticket.failures) == (ticket.name, ticket.failures):
            found.ticket = job.ticket  # two processes started it at once
        if found.fold and not found.news:
            state.file_fold(found.fold)
        if found.rewrite is None:
            return found if job and job.ticket == found.ticket else None
        fold, reach = found.rewrite.fold, found.rewrite.reach
        if fold:
            state.file_fold(fold)
        state.file(length, key, found.rewrite)
        if not found.foreign:
            settled = state.learned.last.settled if state.learned.last else 0
            shared = length if transcript.has(length, key) else settled
            self.stored.reached.add(transcript.keys[min(reach, shared)])
        landed = job and fold and job.plan.cut <= fold.cut
        if job and job.ticket != found.ticket and (landed or (ours is not None and length >= ours)):
            state.job = None  # another process has dealt with it
        return found


def _originals(request: Request, start: int, end: int) -> Iterator[Original]:
    transcript = request.transcript
    for at in range(start, end):
        stored = StoredMessage(transcript.form.name, transcript.entries[at].key, plain(request.messages[at]))
        if transcript.redact:
            clean = cleaned_original(stored.message, transcript.redact)
            stored = replace(stored, message=clean, refs=transcript.redacted[at].refs)
        yield transcript.keys[at], transcript.keys[at + 1], stored
