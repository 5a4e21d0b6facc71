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
from copy import copy
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from backfold.core.caching import CacheUse
from backfold.core.calibration import Calibration
from backfold.core.folding import Failure, Plan, Written
from backfold.core.history import History
from backfold.core.policy import Policy
from backfold.core.rewrite import Fold, Layout, Rewrite, in_view
from backfold.errors import RedactionError
from backfold.recall.archive import Archive
from backfold.transcript.seal import Seal
from backfold.transcript.succession import Fingerprint, Succession
from backfold.transcript.transcript import Transcript, within

TALLIES = 3  # only this many folds keep their large tally; older ones fall back on their name index
_UNUSED = 3  # after edits have wasted this many summaries, no more are bought
_CALM = 10  # calm turns after which wasted summaries are forgotten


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


class Job(Struct, eq=False):
    plan: Plan
    ticket: Ticket
    resumed: bool = False  # another process started it
    free: bool = False  # the digest writes it, whatever the summarizer is
    outcome: Written | Failure | None = None


class Breaker(Struct, frozen=True):
    """Stops summary calls that keep failing. After the cool-down, the conversation's one job is the probe."""

    failures: int = 0
    failed_at: float = 0.0
    open_until: float = 0

    def is_open(self, now: float) -> bool:
        """A clock that was set back to before the failure cannot time the cool-down, so a probe is due."""
        return self.failed_at <= now < self.open_until

    def failed(self, now: float, before: int, policy: Policy) -> Breaker:
        """`before` is the count when the job began, so a failure that several sessions see counts once."""
        if self.failures > before:
            return self
        return Breaker(before + 1, now, now + policy.cooldown if before + 1 >= policy.max_failures else 0)


class Waste(Struct, frozen=True, array_like=True):
    """Summaries that were paid for, and then made void by the client's edits to its history."""

    latest: Seal | None = None  # of the latest paid summary
    count: int = 0
    calm: int = 0  # turns since the last waste, or since the last edit once summaries have stopped
    told: bool = False

    @property
    def stops_summaries(self) -> bool:
        return self.count >= _UNUSED

    def after(self, layout: Layout, *, edited: bool, chunked: bool) -> Waste:
        if edited and self.latest and not self.latest.admits(layout.transcript, layout.frozen.preamble):
            return Waste(None, self.count + 1 + chunked, 0, self.told)
        calm = 0 if edited and self.stops_summaries else self.calm + 1
        return replace(self, calm=calm, count=self.count * (calm < _CALM)) if self.count else self


class Learned(Struct):
    """What requests, usage and errors have taught."""

    calibrations: dict[str, Calibration] = field(default_factory=dict, name="gauges")  # by model
    breaker: Breaker = Breaker()
    active_at: float | None = None
    latency: float | None = None  # seconds that a job takes
    remedy: Literal["bytes", "signature"] | None = None  # what the provider's last error calls for
    last: Fingerprint | None = None
    last_units: int = 0  # of that request's messages, unfolded
    waste: Waste = Waste()
    cache: CacheUse = field(default_factory=CacheUse)
    unseen: int = 0  # the first message in which no call of the fold tool has been looked for
    due_after: int = -1  # where the active zone began when a request was last told that a fold is due
    # For a conversation with its own id: the prefix key up to which its last request is stored, and the refs
    # in the notes after that. They tell another process what may be recalled.
    line: tuple[bytes, tuple[str, ...]] | None = None
    known_fold: bytes | None = None  # the hash of the newest stored fold that its last turn knew of

    def calibration(self, model: str) -> Calibration:
        return self.calibrations.get(model) or self.calibrations.setdefault(model, Calibration())

    def inherited(self, *, successor: bool) -> Learned:
        """A copy for a new conversation. Unless it is our `successor`, it gets only the models' facts."""
        calibrations = {model: copy(known) for model, known in list(self.calibrations.items())}
        cache = copy(self.cache) if successor else CacheUse(hits=self.cache.hits, misses=self.cache.misses)
        ours = self if successor else Learned(latency=self.latency)
        return replace(ours, calibrations=calibrations, cache=cache)


class Filed(Struct, frozen=True):
    length: int  # of the prefix
    rewrite: Rewrite


class State(Struct):
    learned: Learned = field(default_factory=Learned)
    rewrite: Rewrite = field(default_factory=Rewrite)  # the one that holds for the latest request
    sent: dict[bytes, Filed] = {}  # how each request was sent
    folds: dict[bytes, Fold] = {}  # the newest last
    pins: list[str] = []
    archive: Archive = field(default_factory=Archive)
    history: History = field(default_factory=History)
    job: Job | None = None
    news: Fold | None = None  # a fold that was made elsewhere, and filed since the last request
    growth: float = 0  # units that the conversation gains while one summary is written
    grown_at: float = 0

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
        """Of its job and its folds, the newest first."""
        job, folds = self.job, [fold.seal for fold in self._folds()]
        return [job.ticket.seal, *folds] if job else folds

    def furthest(self, transcript: Transcript) -> int:
        """How many leading messages the newest fold, the edits or the job cover."""
        made = [(fold.cut, fold.key) for fold in self._folds()[:1]]
        made += [(self.job.ticket.cut, self.job.ticket.key)] if self.job else []
        filed = self.sent.get(transcript.keys[-1])
        return max(
            [filed.rewrite.reach if filed else 0, *(cut for cut, key in made if transcript.has(cut, key))]
        )

    def archive_hidden(self, rewrite: Rewrite, transcript: Transcript) -> None:
        for entry in transcript.redacted[rewrite.fold.start : rewrite.fold.cut] if rewrite.fold else ():
            self.archive.add(entry)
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
            older.tracked.sections = None

    def rewrite_for(self, layout: Layout, succession: Succession | None) -> Rewrite:
        """The rewrite of the longest earlier request that this one starts with, as far as it still stands."""
        transcript, frozen = layout.transcript, layout.frozen
        keys, last = transcript.keys, self.learned.last
        seen = next((length for length in range(len(transcript), 0, -1) if keys[length] in self.sent), 0)
        old = self.sent[keys[seen]].rewrite if seen else Rewrite()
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
        elif self.news:
            fold = self._furthest(layout, fold, [self.news])
        edits = {
            at: edit
            for at, edit in old.edits.items()
            if at[0] >= frozen.end and in_view(at, fold) and layout.holds_source(at, edit)
        }
        first_change = len(transcript)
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
            if limits.like(other.budget) or layout.size(Rewrite(fold)) >= limits.soft:
                return other if fold is None or other.cut > fold.cut else fold
        return fold

    def _folds(self) -> list[Fold]:
        """The newest first."""
        return list(self.folds.values())[::-1]
