"""Keeps a session and its store in step: a turn first loads what others did, and last saves what it did."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256

from backfold.core.conversation import Scene
from backfold.core.ladder import Ladder
from backfold.core.transcript import Transcript
from backfold.core.turn import Job, Turn
from backfold.formats.plain import plain
from backfold.session.lease import Lease
from backfold.session.link import Call, Link
from backfold.session.shelf import Found, Saving, Scope, Shelf, reach
from backfold.session.waiting import Waits
from backfold.stores import records
from backfold.stores.records import StoredMessage, StoredTurn


class Keeper:
    """`load` takes the session's lock itself, and `saved` needs none. The others are called with it held."""

    def __init__(
        self,
        link: Link,
        id: str,
        scope: Scope,
        ladder: Ladder,
        lock: AbstractContextManager[object],
        now: Callable[[], float],
    ) -> None:
        self.link = link
        self.shelf = Shelf(id, scope, ladder.conversation.count)
        self._loaded = False
        self._lane = link.lane()
        self._ladder = ladder
        self._conversation = ladder.conversation
        self._lock = lock
        self._now = now
        self._saved: Call[None] | None = None  # the last save
        self._prefix = 0, b""  # and its request's length and key
        self._behind = False  # the store has missed a turn

    def load(self, turn: Turn | None) -> Waits[None]:
        """With no turn, only the pins and the originals."""
        link, conversation = self.link, self._conversation
        yield from link.probe()
        first, keys, shapes, taken = 0, [], {}, None
        with self._lock:
            saved = self._saved
            if turn:
                if conversation.held_by_server(turn.request):
                    return
                taken = turn.taken = conversation.take(turn.request)
                first = self._in_step()
                keys = conversation.transcript.keys[first:]
                shapes = _shapes(conversation.transcript, first, collapsed=True)
        if shapes:
            whole = yield from link.outcome(
                self._lane.submit(partial(self.shelf.whole_keys, shapes), writes=False)
            )
            with self._lock:
                if whole and conversation.taken is taken:
                    conversation.transcript.rekey(whole)
                    keys = conversation.transcript.keys[first:]
        found = yield from link.outcome(
            self._lane.submit(partial(self.shelf.load, first, keys), writes=False)
        )
        with self._lock:
            self._loaded = found is not None
            if found:
                conversation.pins = list(dict.fromkeys([*found.pins, *conversation.pins]))
                if found.archive:
                    conversation.archive.extend(found.archive)
                if saved is self._saved:  # or else another turn has overtaken this one
                    self._adopt(found, turn)

    def save(self, turn: Turn, scene: Scene, *, ended: bool) -> Call[None] | None:
        if not self._loaded or self.link.problem:  # saving blindly could hide a fold that is stored
            self._behind = True
            return None
        transcript, rewrite, job = scene.layout.transcript, self._conversation.rewrite, self._ladder.job
        keys, end = transcript.keys, reach(rewrite)
        # The opening of a stored view holds our memory text, and is no original.
        least = min(scene.layout.frozen.end, end) if scene.layout.frozen.inherited else 0
        start = next((at for at in range(end, least, -1) if keys[at] in self.shelf.reached), least)
        form, entries = transcript.form.name, transcript.entries
        saving = Saving(
            now=self._now(),
            length=len(transcript),
            key=keys[-1],
            rewrite=rewrite,
            tally=replace(rewrite.fold.tally) if rewrite.fold else None,
            ticket=job.ticket if job and job.plan.stands(scene.layout) else None,
            state=records.dump_state(self._ladder),
            pins=self._conversation.pins,
            originals=[
                (keys[at], keys[at + 1], StoredMessage(form, entries[at].key, plain(scene.messages[at])))
                for at in range(start, end)
            ],
            reach=keys[end],
            collapsible=[
                (shape, entries[at].key) for at, shape in _shapes(transcript, self._in_step()).items()
            ],
            turn=self._record(turn, scene) if ended else None,
        )
        self._saved = self._lane.submit(partial(self.shelf.save, saving), writes=True)
        self._prefix, self._behind = (saving.length, saving.key), False
        return self._saved

    def saved(self) -> Waits[None]:
        if self._saved:
            yield from self.link.outcome(self._saved)

    def amend(self) -> None:
        """After usage, an error or a summary's failure. Nobody waits for it."""
        if self._saved:
            self._lane.submit(partial(self.shelf.amend, records.dump_state(self._ladder)), writes=True)

    def pin(self) -> None:
        self._lane.submit(partial(self.shelf.pin, self._now(), self._conversation.pins), writes=True)

    def lease(self, job: Job) -> Lease:
        key = partial(self.shelf.key, job.ticket.name)
        return Lease(self.link, self._lane, key, self.shelf.id, job, self._conversation.count, self._now)

    @property
    def _missed(self) -> bool:
        return self._behind or bool(self._saved and self._saved.done.is_set() and not self._saved.ok)

    def _in_step(self) -> int:
        """How many leading messages the store need not be asked about."""
        length, key = self._prefix
        return length if not self._missed and self._conversation.transcript.keys[length:][:1] == [key] else 0

    def _adopt(self, found: Found, turn: Turn | None) -> None:
        ladder, conversation = self._ladder, self._conversation
        if self.link.database.lasting:
            conversation.references = found.references
        ours = conversation.extended if turn else None
        if self._missed and ours and found.length <= ours:
            return
        if found.state:
            with suppress(*records.DAMAGE):
                records.load_state(found.state, ladder)
        if found.fold:
            conversation.remember_fold(found.fold)
        job, ticket = ladder.job, found.ticket
        if job and ticket and (job.ticket.name, job.ticket.failures) == (ticket.name, ticket.failures):
            found.ticket = job.ticket  # two sessions started it at once
        if found.rewrite is not None:
            conversation.remember(found.length, found.key, found.rewrite, latest=found.latest)
            fold = found.rewrite.fold
            landed = job and fold and job.plan.cut <= fold.cut
            if job and job.ticket != found.ticket and (landed or (ours is not None and found.length >= ours)):
                ladder.cancel()  # another session has dealt with it
        job = ladder.job
        if turn and (found.rewrite is not None or (job and job.ticket == found.ticket)):
            turn.resumes, turn.ready = found.ticket, found.ready

    def _record(self, turn: Turn, scene: Scene) -> StoredTurn:
        sent, fold = turn.sent, self._conversation.rewrite.fold
        # With nothing sent, the last event says why.
        tokens = sent.gauge.tokens(sent.units) if sent else turn.events[-1].tokens_after
        return StoredTurn(
            self._now(),
            scene.layout.transcript.form.name,
            scene.envelope.model[:200],
            len(scene.messages),
            tokens,
            sent.original_tokens if sent else tokens,
            *scene.thresholds,
            waited=round(turn.waited, 3),
            events=tuple(turn.events),
            fold=fold.key if fold else None,
            shadow=self.shelf.scope.shadow,
        )


def _shapes(transcript: Transcript, first: int, *, collapsed: bool = False) -> dict[int, bytes]:
    """By message: what still identifies its results once the client has collapsed them."""
    shapes = {}
    for index in range(max(first, 1), len(transcript)) if transcript.form.collapses_results else ():
        parts = transcript.entries[index].message.parts
        if any(part.collapsed if collapsed else part.kind == "result" for part in parts):
            shape = ascii((index, [part.id if part.kind == "result" else part.text for part in parts]))
            call = transcript.entries[index - 1].key
            shapes[index] = sha256(transcript.keys[1] + call + shape.encode()).digest()
    return shapes
