"""One record of all that decides a conversation's views.

Invariants:
- A fold or a rewrite is filed under the key of a prefix, and is used only for a request with that prefix.
  So a rewind or a fork goes on from where its own prefix stood.
- A state may hold folds that a request must not see, so each use of one asks its seal.
- Folds and rewrites never change, so copies of a state share them.
- `Learned` is stored as it stands, on every turn. The rest is stored when it changes.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from backfold.core.folding import Failure, Plan, Written
from backfold.core.learned import Learned
from backfold.core.rewrite import Fold, Layout, Rewrite, in_view
from backfold.errors import RedactionError
from backfold.memory.text import standing_pins
from backfold.recall.archive import Archive, Original
from backfold.transcript.notes import noted_in, own_refs, refs_of
from backfold.transcript.seal import Seal
from backfold.transcript.succession import Succession
from backfold.transcript.transcript import Transcript, within

TALLIES = 3  # only this many folds keep their large tally; older ones fall back on their name index


class History(Struct):
    """Which originals the caller's history still holds. What it has erased is not recalled."""

    layout: Layout | None = None  # of the latest request
    replaced: set[str] = set()  # the refs of what the memory text of a stored view stands for

    def follow(self, layout: Layout, rewrite: Rewrite, archive: Archive) -> None:
        """`rewrite` is how the last request was sent."""
        last, self.layout, memory, fold = self.layout, layout, layout.frozen.inherited, rewrite.fold
        if not (last and memory) or memory == last.frozen.inherited:
            return
        if fold and memory.rstrip() in fold.texts:
            earlier = self.replaced if last.frozen.inherited else set()
            self.replaced = earlier | refs_of(last.transcript.entries[: fold.cut])
        else:  # it is not known what this one replaced
            self.replaced = {original.ref for original in archive.originals()}

    def held(self, originals: list[Original], layout: Layout, stored: set[str]) -> list[Original]:
        """Those of one request. `stored` is the store's answer, which knows of other processes' folds."""
        refs = own_refs(layout.transcript.entries)
        if layout.frozen.inherited:
            refs.update(self.replaced, stored)
        if any(
            original.ref not in refs for original in originals
        ):  # finding notes takes a search of all text
            refs.update(noted_in(layout.transcript.entries))
        return [original for original in originals if original.ref in refs]


class Ticket(Struct, frozen=True):
    """What another process needs to take a job over."""

    name: bytes  # it is the same for all jobs that would write the same summary
    key: bytes
    cut: int
    budget: int
    focus: str | None
    reason: str
    failures: int  # the breaker's count when the job began
    started_at: float
    seal: Seal = field(name="shown")  # its name in stored records
    spare: int = 0  # as in `Plan`


class Job(Struct, eq=False):
    plan: Plan
    ticket: Ticket
    from_peer: bool = False  # another process started it
    by_digest: bool = False  # the digest writes it, whatever the summarizer is
    outcome: Written | Failure | None = None


class Filed(Struct, frozen=True):
    length: int  # of the prefix
    rewrite: Rewrite


class StoredRefs(Struct, frozen=True):
    """What may be recalled, going by the latest request that is stored."""

    refs: set[str]
    is_newer: bool  # that request came after our own last one


class State(Struct):
    learned: Learned = field(default_factory=Learned)
    rewrite: Rewrite = field(default_factory=Rewrite)  # the one that holds for the latest request
    sent: dict[bytes, Filed] = {}  # how each request was sent
    folds: dict[bytes, Fold] = {}  # the newest last
    pins: list[str] = []
    archive: Archive = field(default_factory=Archive)
    history: History = field(default_factory=History)
    job: Job | None = None
    fold_from_peer: Fold | None = None  # one that another process has made since our last request

    def inherited(self, transcript: Transcript, wanted: Callable[[Seal], bool]) -> State:
        """What a new conversation starts with: all that was made of this transcript's prefixes."""
        sent = {
            key: one
            for key, one in list(self.sent.items())
            if transcript.has(one.length, key) and (not one.rewrite.fold or wanted(one.rewrite.fold.seal))
        }
        folds = {key: fold for key, fold in list(self.folds.items()) if wanted(fold.seal)}
        job = self.job
        if job and (isinstance(job.outcome, Failure) or not wanted(job.ticket.seal)):
            job = None
        return State(self.learned.inherited(successor=False), sent=sent, folds=folds, job=job)

    def drop_all_but(self, transcript: Transcript) -> None:
        """Drops the folds and rewrites that a client's edit has broken, or they would pile up."""
        kept = self.inherited(transcript, lambda seal: seal.starts(transcript))
        self.sent, self.folds = kept.sent, kept.folds

    def seals(self) -> list[Seal]:
        """The seals of its job and its folds, the newest first."""
        job, folds = self.job, [fold.seal for fold in self._folds()]
        return [job.ticket.seal, *folds] if job else folds

    def furthest(self, transcript: Transcript) -> int:
        """How many leading messages the newest fold, the edits or the job cover."""
        made = [(fold.cut, fold.key) for fold in self._folds()[:1]]
        if self.job:
            made.append((self.job.ticket.cut, self.job.ticket.key))
        filed = self.sent.get(transcript.keys[-1])
        return max(
            [filed.rewrite.reach if filed else 0, *(cut for cut, key in made if transcript.has(cut, key))]
        )

    def memory_text(self, newer: Rewrite | None) -> str:
        """With the pins as they stand now. Another process's `newer` rewrite takes the place of our own."""
        layout, fold = (self.history.layout, self.rewrite.fold) if newer is None else (None, newer.fold)
        if fold:
            memory = fold.memory
        elif layout and layout.frozen.inherited:
            memory = layout.inherited()
        else:
            return ""
        wanted, has_recall = standing_pins(memory.pins, self.pins), bool(layout and layout.has_recall)
        if fold and wanted == memory.pins:
            return fold.text_for(recall=has_recall)
        return replace(memory, pins=wanted).render(recall=has_recall)

    def recallable(self, view: tuple[Layout, Rewrite] | None, stored: StoredRefs | None) -> list[Original]:
        """The originals of this view's history, or else of the latest, without those that a rewind has left.

        It raises `RedactionError` if `redact` fails.
        """
        held = stored.refs if stored else None
        if self.history.layout:
            layout, rewrite = view or (self.history.layout, self.rewrite)
            self._archive_hidden(rewrite, layout.transcript)  # an inherited fold's are not archived yet
            if view or not (stored and stored.is_newer):
                return self.history.held(self.archive.originals(), layout, held or set())
        originals = self.archive.originals()
        return originals if held is None else [original for original in originals if original.ref in held]

    def _archive_hidden(self, rewrite: Rewrite, transcript: Transcript) -> None:
        if fold := rewrite.fold:
            self.archive.add_folded(list(transcript.redacted[fold.start : fold.cut]))
        for index, position in rewrite.edits:
            self.archive.add(transcript.redacted[index], [position])

    def clear(self) -> None:
        for name, value in asdict(State()).items():
            setattr(self, name, value)

    def commit(self, rewrite: Rewrite, transcript: Transcript) -> None:
        """Make this the current rewrite, and file it under the request's key."""
        fold = rewrite.fold
        if fold and fold is not self.rewrite.fold:
            self.file_fold(fold)
        for place, edit in rewrite.edits.items():
            if self.rewrite.edits.get(place) is not edit:
                with suppress(RedactionError):  # it is tried again when something is recalled
                    self.archive.add(transcript.redacted[place[0]], [place[1]])
        self.rewrite = rewrite
        self.file(len(transcript), transcript.keys[-1], rewrite)

    def file(self, length: int, key: bytes, rewrite: Rewrite) -> None:
        self.sent[key] = Filed(length, rewrite)

    def file_fold(self, fold: Fold) -> None:
        self.folds.pop(fold.key, None)
        self.folds[fold.key] = fold
        for older in self._folds()[TALLIES : TALLIES + 1]:
            older.tally.release()
            older.tracked.gathered = None

    def rewrite_for(self, layout: Layout, succession: Succession | None) -> Rewrite:
        """The rewrite of the longest earlier request that this one starts with, as far as it still stands."""
        transcript, frozen = layout.transcript, layout.frozen
        keys, last = transcript.keys, self.learned.last
        seen = next((length for length in range(len(transcript), 0, -1) if keys[length] in self.sent), 0)
        old = self.sent[keys[seen]].rewrite if seen else Rewrite()
        # In step, the request simply extends the last one, so no other fold needs to be looked at.
        in_step = bool(last and succession and succession.whole and seen == last.length)
        moved_on = succession and succession.turns and not succession.edited
        if last and moved_on and seen < last.settled and last.key in self.sent:
            # The last request ended in a note that the client did not keep.
            seen, old, in_step = last.settled, self.sent[last.key].rewrite, True
            kept = {place: edit for place, edit in old.edits.items() if place[0] < seen}
            old = Rewrite(old.fold, kept, min(old.stale, seen))
        fold = old.fold if old.fold and old.fold.stands(transcript, frozen) else None
        if not in_step or fold is not old.fold:
            fold = self._furthest(layout, fold, self._folds())
        elif self.fold_from_peer:
            fold = self._furthest(layout, fold, [self.fold_from_peer])
        edits = {
            at: edit
            for at, edit in old.edits.items()
            if at[0] >= frozen.end and in_view(at, fold) and layout.holds_source(at, edit)
        }
        first_change = len(transcript)  # where the view starts to differ from what the model has answered
        if fold is not old.fold or len(edits) != len(old.edits):
            first_change = 0
        # Only the first reply after `seen` is known to answer a view made with `old`.
        elif old and not in_step:
            first_change = (*within(transcript.starts, seen + 1, first_change), first_change)[0]
        if first_change == len(transcript):
            return old
        return Rewrite(fold, edits, layout.stale_after(first_change, old.stale))

    def _furthest(self, layout: Layout, fold: Fold | None, others: list[Fold]) -> Fold | None:
        """This fold, or the first of the others that stands, if it replaces more."""
        limits = layout.limits
        for other in others:
            stands = other.stands(layout.transcript, layout.frozen)
            # Skip a fold that lacks its lead. One that landed after its turn had ended carries none, but a
            # rewind into that turn needs it.
            if not stands or {*layout.lead(other.cut)} - {*other.carried}:
                continue
            if not layout.saves(other):  # its gain came from clearing the rounds that it carries
                continue
            # A side request with a small budget may have needed a fold that this request does not.
            if limits.suits(other.budget) or layout.size(Rewrite(fold)) >= limits.soft:
                return other if fold is None or other.cut > fold.cut else fold
        return fold

    def _folds(self) -> list[Fold]:
        """The newest first."""
        return list(self.folds.values())[::-1]
