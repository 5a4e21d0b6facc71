"""What a store keeps for whoever watches a conversation. No view depends on any of it.

A turn is stored before its request is sent. What comes later, the provider's answer or the end of a
summary, is added as an *outcome*.
"""

from __future__ import annotations

import dataclasses
import json
from contextlib import suppress
from typing import Literal

from msgspec import Struct, convert
from msgspec.structs import replace

from backfold.clients import markers
from backfold.core.events import Event
from backfold.core.feedback import Sent
from backfold.core.folding import Failure, Spent, Written
from backfold.core.rewrite import Layout
from backfold.core.turn import Turn
from backfold.errors import RedactionError
from backfold.providers.plain import plain
from backfold.providers.prices import Lifetime
from backfold.providers.replies import Usage
from backfold.store import records
from backfold.store.store import Batch, LoggedOutcome
from backfold.text import headline, one_line
from backfold.transcript.transcript import Place

_TITLE_LENGTH = 120
_TITLE_REACH = 20  # messages after the opening, since that may be all a client's own
_IN_FLIGHT = 32  # requests of one conversation whose answers are still recorded


class StoredTurn(Struct, frozen=True, omit_defaults=True):
    at: float
    format: str
    model: str
    messages: int
    tokens: int
    original: int  # the tokens that the request itself has
    budget: int
    soft: int
    hard: int
    waited: float  # seconds
    events: tuple[Event, ...]
    fold: bytes | None  # the key of the fold that the view used
    shadow: bool
    tag: int = 0  # by which its answer names it
    frozen: int = 0  # tokens, like `memory`
    memory: int = 0
    edited: tuple[Place, ...] = ()  # what this turn cleared or shortened
    lifetime: Lifetime | None = None  # of the prompt cache, unless it is the usual one
    side: bool = False  # not the agent's own request, but one for another model or without its tools
    refused: bool = False


class About(Struct, frozen=True, omit_defaults=True):
    """Where a conversation stands. It holds text, and so is deleted with the originals."""

    title: str = ""
    client: str = ""
    project: str = ""
    side: bool = False  # all its requests were side requests
    shape: tuple[str, bool] | None = None  # the agent's model, and whether it has tools
    last: tuple[int, tuple[str, bool]] | None = None  # of any last request: its settled messages and shape
    # The agent's latest view:
    reach: tuple[int, bytes] = (0, b"")  # the prefix up to which its messages are stored
    rewrite: bytes | None = None  # its hash
    frozen: int = 0  # messages
    inherited: bool = False  # the caller sent a stored view
    stripped: int = 0  # reasoning before this message was left out
    waiting_since: float | None = None
    trouble: Literal["refused", "error"] | None = None
    status: int = 0  # the provider's; 0 if it gave none
    count: int = 0  # of such requests in a row


class Answered(Struct, frozen=True, array_like=True, tag="a"):
    turn: int  # its tag
    error: int | None  # the provider's status, or 0 if it gave none
    prompt: int = 0
    cached: int | None = None
    output: int = 0
    written: int = 0

    @property
    def usage(self) -> Usage:
        return Usage(self.prompt, self.cached, self.output, self.written)


class Summarized(Struct, frozen=True, array_like=True, tag="s"):
    at: float
    summarizer: str
    spent: Spent
    reason: str | None = None  # why it failed
    detail: str | None = None


Outcome = Answered | Summarized


def dump_turn(turn: StoredTurn) -> bytes:
    events = tuple(dataclasses.replace(event, conversation=None) for event in turn.events)
    return records.packed(records.dump(replace(turn, events=events), fold=turn.fold))


def load_turn(data: bytes) -> StoredTurn:
    return records.load(records.unpacked(data), StoredTurn, "fold")


def load_outcome(data: bytes) -> Outcome:
    found: Outcome = convert(json.loads(data), Outcome)
    return found


class _InFlight(Struct):
    tokens: tuple[int, int]  # sent, and without backfold
    side: bool
    counted: bool  # in the conversation's totals
    answered: bool = False


class Journal:
    """Works out one conversation's records. Its caller holds the conversation's lock, and stores them."""

    def __init__(self, *, shadow: bool) -> None:
        self._shadow = shadow
        self.clear()

    def clear(self) -> None:
        self.about = About()
        self._titled = 0, b"?"  # the prefix from which the title was read
        self._waiting: dict[int, float] = {}  # since when, by tag
        self._in_flight: dict[int, _InFlight] = {}

    def take_over(self, about: bytes) -> None:
        """Goes on from what another process has stored."""
        with suppress(*records.DAMAGE):
            self.about = records.load(about, About)

    def dump_about(self) -> bytes:
        return records.dump(self.about)

    def record(
        self, turn: Turn, sent: Sent | None, batch: Batch, rewrite: bytes | None, *, ended: bool
    ) -> None:
        """Adds one step to its batch. A turn that has `ended` with nothing `sent` was refused."""
        if ended:
            stored = self._end(turn, sent, rewrite)
            batch.turn = dump_turn(stored)
            if sent:
                batch.tokens = stored.tokens, stored.original
            if not stored.side:
                batch.columns["latest"] = batch.turn
        else:
            self._waiting.setdefault(turn.tag, turn.now)
            self.about = replace(self.about, waiting_since=min(self._waiting.values()))
            if self.about.shape is None:
                self._name(turn)
        batch.columns |= {"about": self.dump_about(), "side": int(self.about.side)}

    def stop_waiting(self, tag: int) -> bool:
        """Returns whether that turn was waiting."""
        waited = self._waiting.pop(tag, None) is not None
        self.about = replace(self.about, waiting_since=min(self._waiting.values(), default=None))
        return waited

    def answered(self, tag: int, usage: Usage, error: int | None) -> LoggedOutcome | None:
        """The outcome of a turn's request, unless that is no news."""
        known, taken = self._in_flight.get(tag), error is None
        if known is None or (known.answered and known.counted and taken):
            return None
        # A request that failed saved nothing, so it leaves the totals until a retry succeeds.
        change = (0, 0)
        if taken != known.counted:
            change = known.tokens if taken else (-known.tokens[0], -known.tokens[1])
        known.answered, known.counted = True, taken
        if not known.side:
            self._note_trouble(None if taken else "error", error or 0)
        outcome = Answered(tag, error, usage.prompt, usage.cached, usage.output, usage.written)
        return LoggedOutcome(records.dump(outcome), change)

    def summarized(self, now: float, summarizer: str, outcome: Written | Failure) -> LoggedOutcome | None:
        if not outcome.spent:
            return None
        why = (outcome.reason, outcome.detail) if isinstance(outcome, Failure) else ()
        return LoggedOutcome(records.dump(Summarized(now, summarizer, outcome.spent, *why)))

    def _end(self, turn: Turn, sent: Sent | None, rewrite: bytes | None) -> StoredTurn:
        self.stop_waiting(turn.tag)
        side, advanced = self._follow(turn)
        if not side:
            self._name(turn)
            self._note_view(turn, rewrite)
            if sent is None:
                self._note_trouble("refused", 0)
            elif advanced or self.about.trouble == "refused":
                self._note_trouble(None, 0)
        stored = _stored_turn(turn, sent, side=side, shadow=self._shadow)
        self._in_flight[turn.tag] = _InFlight((stored.tokens, stored.original), side, counted=bool(sent))
        if len(self._in_flight) > _IN_FLIGHT:
            del self._in_flight[next(iter(self._in_flight))]
        return stored

    def _follow(self, turn: Turn) -> tuple[bool, bool]:
        """Whether it is a side request, and whether it has a new model turn.

        Another model counts as the agent's once the conversation has gone on with it.
        """
        about, envelope, last = self.about, turn.request.envelope, turn.state.learned.last
        settled, shape = last.settled if last else 0, (envelope.model[:200], bool(envelope.tools))
        advanced = bool(about.last and settled > about.last[0])
        went_on = bool(advanced and about.last and about.last[1] == shape)
        is_agents = about.shape in (None, shape) or went_on or (about.side and not turn.errand)
        only_errands = turn.errand and (about.last is None or (about.side and not went_on))
        agents_shape = shape if is_agents else about.shape
        self.about = replace(about, side=only_errands, shape=agents_shape, last=(settled, shape))
        return not is_agents, advanced

    def _name(self, turn: Turn) -> None:
        """Notes what tells the conversation from others at a glance."""
        transcript = turn.layout.transcript
        self.about = replace(self.about, client=turn.client or self.about.client)
        if not transcript.has(*self._titled):
            self.about = replace(self.about, title="", project="")
            with suppress(RedactionError):
                title, length = _title(turn.layout)
                self.about = replace(self.about, title=title, project=_project(turn))
                if length <= len(transcript):
                    self._titled = length, transcript.keys[length]

    def _note_view(self, turn: Turn, rewrite: bytes | None) -> None:
        layout, inherited = turn.layout, bool(turn.layout.frozen.inherited)
        reach = max(turn.rewrite.reach, layout.frozen.end if inherited else 0)
        self.about = replace(
            self.about,
            reach=(reach, layout.transcript.keys[reach]),
            rewrite=rewrite,
            frozen=layout.frozen.end,
            inherited=inherited,
            stripped=turn.rewrite.stale if layout.binds_reasoning else 0,
        )

    def _note_trouble(self, trouble: Literal["refused", "error"] | None, status: int) -> None:
        before = self.about.count if trouble == self.about.trouble else 0
        self.about = replace(self.about, trouble=trouble, status=status, count=before + 1 if trouble else 0)


def _stored_turn(turn: Turn, sent: Sent | None, *, side: bool, shadow: bool) -> StoredTurn:
    layout, rewrite = turn.layout, turn.rewrite
    transcript, fold, lifetime = layout.transcript, rewrite.fold, turn.warmth.lifetime
    # A refused turn's last event has its size.
    tokens = sent.tokens if sent else turn.events[-1].tokens_after
    old = turn.arrived.edits if turn.arrived is not None and turn.events else rewrite.edits
    inherited = layout.inherited_tokens()
    return StoredTurn(
        turn.now,
        transcript.form.name,
        transcript.model[:200],
        len(transcript),
        tokens,
        sent.original_tokens if sent else tokens,
        *layout.thresholds,
        waited=round(turn.waited, 3),
        events=tuple(turn.events),
        fold=fold.key if fold else None,
        shadow=shadow,
        tag=turn.tag,
        frozen=layout.scale.tokens(layout.frozen.tokens - inherited),
        memory=layout.scale.tokens(fold.tokens_for(recall=layout.has_recall) if fold else inherited),
        edited=tuple(place for place, edit in rewrite.edits.items() if old.get(place) != edit),
        lifetime=None if lifetime == Lifetime() else lifetime,
        side=side,
        refused=sent is None,
    )


def _title(layout: Layout) -> tuple[str, int]:
    """The first words that the user typed, and how many leading messages decide that."""
    frozen = layout.frozen
    for end in (frozen.end, frozen.end + _TITLE_REACH):
        for piece in layout.redacted.read(frozen.live, end):
            if piece.voice == "user" and (title := headline(piece.text, _TITLE_LENGTH)):
                return title, piece.place[0] + 1
    return "", end


def _project(turn: Turn) -> str:
    """The name of the folder in which a coding agent says that it works."""
    transcript, frozen = turn.layout.transcript, turn.layout.frozen
    texts = [text for text in transcript.form.system_texts(plain(turn.request.envelope.system)) if text]
    texts += (part.text for entry in transcript.entries[: frozen.end] for part in entry.message.parts)
    folder = transcript.cleaned(next(filter(None, map(markers.folder_in, texts)), ""))
    return one_line(folder.replace("\\", "/").rstrip("/").rpartition("/")[2], 60)
