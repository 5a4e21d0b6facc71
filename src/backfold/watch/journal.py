"""What a store keeps for whoever watches a conversation. No view depends on any of it.

A turn is stored before its request is sent. What comes later, the provider's answer or the end of a
summary, is added as an *outcome*.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Literal

from msgspec import Struct, convert
from msgspec.structs import replace

from backfold.clients import markers
from backfold.core.events import Event
from backfold.core.feedback import Sent
from backfold.core.folding import Failure, Spent, Written
from backfold.core.rewrite import Layout, Rewrite
from backfold.core.turn import Turn
from backfold.errors import RedactionError
from backfold.providers.models import window_of
from backfold.providers.plain import plain
from backfold.providers.prices import Lifetime
from backfold.providers.replies import Usage
from backfold.store import records
from backfold.store.store import LogRow, Totals
from backfold.text import headline, one_line
from backfold.transcript.transcript import Place
from backfold.watch.baseline import CLIENT_SUMMARY, Baseline, Course, baseline_of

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
    baseline: Baseline | None = None  # versions 1 and 2 of the store noted none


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
    asked: str = ""  # the user's latest words, unless they are the title
    failure: tuple[str, str | None] | None = None  # the reason and detail of the last summary that failed
    course: Course = Course()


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
    compared: bool = False  # the conversation would have come this far without backfold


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
    totals: Totals
    side: bool
    counted: bool  # in the conversation's totals
    answered: bool = False


class Journal:
    """Works out one conversation's records. Its caller holds the conversation's lock, and stores them."""

    def __init__(self, on_totals: Callable[[Totals, str | None], None] | None, *, shadow: bool) -> None:
        self._on_totals, self._shadow = on_totals, shadow
        self._listed = lru_cache(2)(window_of)
        self.clear()

    def clear(self) -> None:
        self.about = About()
        self._latest: bytes | None = None  # the agent's last turn, if this process took it
        self._baseline: Baseline | None = None  # that turn's
        self._view: dict[str, object] = {}  # what `About` may say of this step's view, once that is stored
        self._titled = 0, b"?"  # the prefix from which the title was read
        self._listened = 0, b"?"  # the prefix in which the user's latest words were looked for
        self._waiting: dict[int, float] = {}  # since when, by tag
        self._in_flight: dict[int, _InFlight] = {}

    def take_over(self, about: bytes) -> None:
        """Goes on from what another process has stored."""
        with suppress(*records.DAMAGE):
            self.about, self._latest = records.load(about, About), None

    def dump_about(self) -> bytes:
        return records.dump(self.about)

    def record(self, turn: Turn, sent: Sent | None, *, ended: bool) -> list[LogRow]:
        """Notes one step, and gives its row of the log. A turn that has `ended` unsent was refused."""
        self._view = {}
        if ended:
            return self._end(turn, sent)
        self._waiting.setdefault(turn.tag, turn.now)
        self.about = replace(self.about, waiting_since=min(self._waiting.values()))
        if self.about.shape is None:
            self._name(turn)
        return []

    def columns(self, rewrite: bytes | None) -> dict[str, bytes | int | None]:
        """Its part of the conversation's row, for the step just recorded, whose rewrite has this hash."""
        if self._view:
            self.about = replace(self.about, rewrite=rewrite, **self._view)
        return {"latest": self._latest, "about": self.dump_about(), "side": int(self.about.side)}

    def columns_without_view(self) -> dict[str, bytes | int | None]:
        """The same where no step was stored."""
        about = _without_view(self.about)
        return {"latest": self._latest, "about": records.dump(about), "side": int(about.side)}

    def forget_view(self) -> None:
        """The agent's latest view did not reach the store."""
        self.about = _without_view(self.about)

    def stop_waiting(self, tag: int) -> bool:
        """Returns whether that turn was waiting."""
        waited = self._waiting.pop(tag, None) is not None
        self.about = replace(self.about, waiting_since=min(self._waiting.values(), default=None))
        return waited

    def answered(self, tag: int, usage: Usage, error: int | None) -> list[LogRow]:
        """The outcome of a turn's request, unless that is no news."""
        known, taken = self._in_flight.get(tag), error is None
        if known is None or (known.answered and known.counted and taken):
            return []
        # A request that failed saved nothing, so it leaves the totals until a retry succeeds.
        change = Totals().plus(known.totals, taken - known.counted)
        known.answered, known.counted = True, taken
        if not known.side:
            self._note_trouble(None if taken else "error", error or 0)
        outcome = Answered(tag, error, usage.prompt, usage.cached, usage.output, usage.written)
        return self._counted(LogRow("outcomes", 0, records.dump(outcome), change))

    def summarized(self, now: float, summarizer: str, outcome: Written | Failure) -> list[LogRow]:
        why: tuple[str | None, str | None] = None, None
        if isinstance(outcome, Failure):
            why = outcome.reason, outcome.detail
            if outcome.counts:
                self.about = replace(self.about, failure=(outcome.reason, outcome.detail))
        if not (spent := outcome.spent):
            return []
        compared = self._baseline is None or self._baseline.fits
        tokens = spent.input_tokens + spent.output_tokens if spent.input_tokens else 0
        value = records.dump(Summarized(now, summarizer, spent, *why, compared))
        change = Totals(summaries=tokens, baseline=0 if compared else tokens)
        return self._counted(LogRow("outcomes", 0, value, change))

    def _counted(self, row: LogRow) -> list[LogRow]:
        if self._on_totals:
            compacts = self._baseline and self._baseline.compacts_at
            self._on_totals(row.totals, self.about.client if compacts else None)
        return [row]

    def _end(self, turn: Turn, sent: Sent | None) -> list[LogRow]:
        self.stop_waiting(turn.tag)
        side, advanced = self._follow(turn)
        stored = _stored_turn(turn, sent, side=side, shadow=self._shadow)
        baseline = self._compare(turn, stored)
        value = dump_turn(replace(stored, baseline=baseline))
        if not side:
            self._name(turn)
            self._listen(turn.layout)
            self._latest, self._baseline, self._view = value, baseline, _view_of(turn.layout, turn.rewrite)
            if sent is None:
                self._note_trouble("refused", 0)
            elif advanced or self.about.trouble == "refused":
                self._note_trouble(None, 0)
        without = baseline.prompt if baseline.fits else stored.tokens
        request = Totals(sent=stored.tokens, baseline=without, unfit=int(not baseline.fits))
        self._in_flight[turn.tag] = _InFlight(request, side, counted=bool(sent))
        if len(self._in_flight) > _IN_FLIGHT:
            del self._in_flight[next(iter(self._in_flight))]
        # The client would have compacted before it sent the request, so that counts even if this one fails.
        always = Totals(requests=1, baseline=baseline.compacted and baseline.compacted + CLIENT_SUMMARY)
        return self._counted(LogRow("turns", turn.now, value, always.plus(request, bool(sent))))

    def _compare(self, turn: Turn, stored: StoredTurn) -> Baseline:
        if self._shadow:  # The client really is alone, and has compacted whenever it would.
            return Baseline(stored.original, 0, turn.window.compacts_at if turn.window else 0)
        baseline, course = baseline_of(turn, stored.original, self.about.course, self._listed)
        if stored.side or stored.refused:
            return replace(baseline, compacted=0)
        self.about = replace(self.about, course=course)
        return baseline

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

    def _listen(self, layout: Layout) -> None:
        """Notes the user's latest words. It reads the rounds that are new, from the last one back."""
        transcript, end = layout.transcript, len(layout.transcript)
        is_known = transcript.has(*self._listened)
        heard, asked = self._listened[0] if is_known else 0, self.about.asked if is_known else ""
        self._listened = end, transcript.keys[end]
        with suppress(RedactionError):
            for start in chain(reversed(transcript.starts), [layout.frozen.live]):
                if end <= max(heard, layout.frozen.live):
                    break
                if words := _last_words(layout, start, end):
                    asked = words
                    break
                end = start
        self.about = replace(self.about, asked="" if asked == self.about.title else asked)

    def _note_trouble(self, trouble: Literal["refused", "error"] | None, status: int) -> None:
        before = self.about.count if trouble == self.about.trouble else 0
        self.about = replace(self.about, trouble=trouble, status=status, count=before + 1 if trouble else 0)


def _without_view(about: About) -> About:
    """No request has this reach, so none passes for the view."""
    return replace(about, reach=(0, b"?"), rewrite=None)


def _view_of(layout: Layout, rewrite: Rewrite) -> dict[str, object]:
    inherited = bool(layout.frozen.inherited)
    reach = max(rewrite.reach, layout.frozen.end if inherited else 0)
    return {
        "reach": (reach, layout.transcript.keys[reach]),
        "frozen": layout.frozen.end,
        "inherited": inherited,
        "stripped": rewrite.stale if layout.binds_reasoning else 0,
    }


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


def _last_words(layout: Layout, start: int, end: int) -> str:
    messages = (entry.message for entry in layout.transcript.entries[start:end])
    if not any(one.role == "user" and part.kind == "text" for one in messages for part in one.parts):
        return ""  # Most rounds have only tool outputs, and are not worth redacting and reading.
    typed = (piece.text for piece in reversed(layout.redacted.read(start, end)) if piece.voice == "user")
    return next(filter(None, (headline(text, _TITLE_LENGTH) for text in typed)), "")


def _project(turn: Turn) -> str:
    """The name of the folder in which a coding agent says that it works."""
    transcript, frozen = turn.layout.transcript, turn.layout.frozen
    texts = [text for text in transcript.form.system_texts(plain(turn.request.envelope.system)) if text]
    texts += (part.text for entry in transcript.entries[: frozen.end] for part in entry.message.parts)
    folder = transcript.cleaned(next(filter(None, map(markers.folder_in, texts)), ""))
    return one_line(folder.replace("\\", "/").rstrip("/").rpartition("/")[2], 60)
