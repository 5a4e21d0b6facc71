"""One load: what the store knows of a request's prefixes, where this process did not take the last turn.

`find_marks` looks for the longest earlier request and the longest fold, `read_records` reads their records,
and `file` puts those into the conversation's state.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from backfold.core.learned import Learned
from backfold.core.rewrite import Fold, Rewrite
from backfold.core.state import State, Ticket
from backfold.core.turn import Turn
from backfold.store import records
from backfold.store.contents import DamagedRecordError
from backfold.store.records import DAMAGE, Bookmark
from backfold.store.scope import Scope
from backfold.store.store import Head, Mark, Store
from backfold.transcript.request import Request
from backfold.waiting import Waits

_KEYS_AT_ONCE = 2_000  # other conversations share the lane, so a large one is looked up in small calls


class Known(Struct):
    """What the store is known to hold of a conversation, so that it is neither written nor read twice.

    A new one takes the place of the old whenever that is in doubt. The next save then holds everything.
    """

    reached: set[bytes] = set()  # the prefix keys up to which the originals are stored
    mark: Mark | None = None  # of our last save
    rewrite: tuple[Rewrite, bytes] | None = None  # with its hash
    fold: tuple[Fold, bytes] | None = None  # likewise
    newest: bytes | None = None  # the hash of the newest fold that we have seen, whoever made it
    edited: set[bytes] = set()  # the prefix keys whose suffixes are stored
    refs: dict[bytes, set[str]] = {}  # of each original that was read, by its prefix key
    read_up_to: dict[str, int] = {}  # for each kind of item, the number of the last that was read


class StoreLoad:
    def __init__(self, id: str, scope: Scope, request: Request, head: Head | None, *, ours: bytes) -> None:
        """`head` is the conversation's row, and `ours` is the stamp of this process's last save."""
        self._id, self._scope, self._request, self._head = id, scope, request, head
        self._transcript = request.transcript
        # If another process took the last turn, these are what it saved.
        self.learned: Learned | None = None
        self._bookmark: Bookmark | None = None
        if head and head.state and head.stamp != ours:
            with suppress(*DAMAGE):
                self.learned = records.load(head.state, Learned)
                self._bookmark = records.load(head.state, Bookmark)

        # `find_marks` sets these.
        self._length, self._key = 0, b""  # of the longest earlier request
        self._sent: Mark | None = None  # its mark
        self._folded: tuple[int, Mark] | None = None  # the longest fold's cut and mark
        self._forget_records()

    def _forget_records(self) -> None:
        """`read_records` sets these."""
        self._rewrite: Rewrite | None = None  # of the longest earlier request, unless we sent that last
        self._ticket: Ticket | None = None  # of the job that was running then
        self._job_finished = False
        self._fold: Fold | None = None  # one that reaches further than the rewrite's
        self._side_fold: tuple[Fold, bytes] | None = None  # one that a worker made beside the latest request
        self._foreign = False  # the records are another conversation's
        self._foreign_learned: Learned | None = None

    def find_marks(self, learned: Learned, read: Callable[[Any], Waits[Any]]) -> Waits[bool]:
        """False if the store did not answer. `learned` is our own, and `read` makes a call on the lane."""
        head, transcript, keys = self._head, self._transcript, self._transcript.keys
        last, first, latest = (self.learned or learned).last, 0, None
        goes_on = last and transcript.has(last.settled, last.settled_key)
        if last and goes_on and head and head.mark and isinstance(head.stamp, bytes):
            # The request goes on from the latest one, whose mark is in the row. No shorter prefix matters.
            first, latest = last.settled, Mark(head.stamp[:-8], "request", head.id, head.mark)

        found: list[tuple[int, Mark]] = []
        for start in range(first, len(keys), _KEYS_AT_ONCE):
            lengths = {keys[length]: length for length in range(start, min(start + _KEYS_AT_ONCE, len(keys)))}
            if (marks := (yield from read(partial(self._scope.marks, lengths)))) is None:
                return False
            # Only a new conversation takes over from others.
            found += [
                (length, mark) for length, mark in marks if head is None or mark.conversation == head.id
            ]
        longest = {mark.kind: (length, mark) for length, mark in sorted(found)}
        self._length, self._sent = longest.get("request", (0, None))
        self._key, self._folded = keys[self._length], longest.get("fold")

        if last and latest:
            # A client may end a request with a note that it does not keep. Then the latest is no prefix.
            is_prefix = transcript.has(last.length, last.key)
            if not self._sent or (is_prefix and self._length <= last.length):
                self._length, self._key, self._sent, self._folded = last.length, last.key, latest, None
        return True

    def read_records(self, known: Known, newest: bytes | None, store: Store) -> bool:
        """Returns whether `known` still holds. `newest` is the hash of the conversation's newest fold."""
        try:
            self._read_records(known, newest, store)
        except DAMAGE:  # a record is damaged or was just deleted, so the conversation folds anew
            self._forget_records()
            return False
        return not self._foreign  # we store our own copy, so that deleting the other cannot harm this one

    def _read_records(self, known: Known, newest: bytes | None, store: Store) -> None:
        if sent := self._sent:
            hash, self._ticket = records.load_mark(sent.value)
            claim = self._ticket and store.lease(self._scope.keys(store)(self._ticket.name))
            self._job_finished = bool(claim and claim.outcome)
            if sent != known.mark:
                self._rewrite = self._read_rewrite(hash, known, store) if hash else Rewrite()
        cut = self._rewrite.fold.cut if self._rewrite and self._rewrite.fold else 0
        if self._folded and self._folded[0] > cut:
            self._fold = self._read_fold(self._folded[1].value, known, store)
        elif newest and newest != known.newest:
            # It is read with a copy of `known`, which goes on naming the fold that is in use.
            self._side_fold = self._read_fold(newest, replace(known), store), newest
        known.newest = newest or known.newest

        source = sent or (self._folded[1] if self._folded else None)
        if source is None:
            return
        self._foreign = source.conversation != self._id
        if not self._scope.id:
            self._replace_denied(source.conversation, known, store)
        if self._foreign and (head := store.head(source.conversation)) and head.state:
            self._foreign_learned = records.load(head.state, Learned)

    def _replace_denied(self, source: str, known: Known, store: Store) -> None:
        """Where the request may not use what was found, an earlier fold may still save it a summary."""

        def admits(fold: Fold) -> bool:
            return fold.seal.admits(self._transcript, self._request.preamble.hash)

        sent_with = self._rewrite.fold if self._rewrite else None
        if sent_with and self._foreign and not admits(sent_with):
            self._rewrite = None
        if (furthest := self._fold or sent_with) and not admits(furthest):
            keys = set(self._transcript.keys)
            items = (item for item in reversed(store.items(source, "fold")) if item.parent in keys)
            folds = (self._read_fold(item.hash, known, store) for item in items)
            self._fold = next(filter(admits, folds), None)

    def _read_rewrite(self, hash: bytes, known: Known, store: Store) -> Rewrite:
        transcript = self._transcript
        # A redacted edit is completed from the request's own text, so it is read anew for each request.
        if transcript.redact or not (known.rewrite and known.rewrite[1] == hash):
            rewrite, fold = records.load_rewrite(store.contents([hash])[0], transcript.count, transcript)
            known.rewrite = replace(rewrite, fold=self._read_fold(fold, known, store) if fold else None), hash
        return known.rewrite[0]

    def _read_fold(self, hash: bytes, known: Known, store: Store) -> Fold:
        if not (known.fold and known.fold[1] == hash):
            fold, tally = records.load_fold(store.contents([hash])[0], self._transcript.count)
            with suppress(DamagedRecordError):  # only the newest folds keep their tallies
                fold = replace(fold, tally=records.load_tally(store.contents([tally])[0]))
            known.fold = fold, hash
        return known.fold[0]

    def file_side_fold(self, state: State, ours: Bookmark) -> None:
        """Offers a worker's fold to the next step, unless the last turn knew of it and did without it."""
        if self._side_fold:
            fold, hash = self._side_fold
            state.file_fold(fold)
            if hash != (self._bookmark or ours).known_fold:
                state.fold_from_peer = fold

    def file(self, turn: Turn, state: State, known: Known, *, is_behind: bool) -> None:
        """Files what was read in the state, and tells the turn of a job that it should follow."""
        transcript, last, job, ticket = self._transcript, state.learned.last, state.job, self._ticket
        # The length of our own last request, if this one goes on from it.
        ours = last.length if last and transcript.has(last.length, last.key) else None
        if is_behind and ours and self._length <= ours:  # we know more than the store
            return
        if self.learned:
            state.learned = self.learned
        elif self._foreign_learned and not last:
            state.learned = self._foreign_learned.inherited(successor=False)
        if job and ticket and (job.ticket.name, job.ticket.failures) == (ticket.name, ticket.failures):
            ticket = job.ticket  # two processes started it at once
        if self._fold:
            state.file_fold(self._fold)

        if self._rewrite is not None:
            fold = self._rewrite.fold
            if fold:
                state.file_fold(fold)
            state.file(self._length, self._key, self._rewrite)
            if not self._foreign:
                settled = state.learned.last.settled if state.learned.last else 0
                shared = self._length if transcript.has(self._length, self._key) else settled
                known.reached.add(transcript.keys[min(self._rewrite.reach, shared)])
            if job and job.ticket != ticket:
                landed = fold is not None and job.plan.cut <= fold.cut
                if landed or (ours is not None and self._length >= ours):
                    state.job = None  # another process has dealt with it
        elif not (job and job.ticket == ticket):
            return
        turn.peer_job, turn.peer_job_finished = ticket, self._job_finished
