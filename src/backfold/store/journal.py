"""What a store keeps for whoever watches a conversation. No view depends on any of it.

A turn is stored before its request is sent. What comes later, the provider's answer or the end of a
summary, is added as an *outcome*.
"""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Literal

from msgspec import Struct, convert
from msgspec.structs import replace

from backfold.core.feedback import Sent
from backfold.core.folding import Spent
from backfold.core.title import project_of, title_of
from backfold.core.turn import Step
from backfold.errors import RedactionError
from backfold.providers.prices import Lifetime
from backfold.providers.replies import Usage
from backfold.store.records import StoredTurn

_IN_FLIGHT = 32  # requests of one conversation whose answers are still recorded


class Origin(Struct, frozen=True):
    """What a front knows of a request beyond its body."""

    client: str = ""
    side: bool = False  # it looks like a client's errand, such as asking for a title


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


def load_outcome(data: bytes) -> Outcome:
    found: Outcome = convert(json.loads(data), Outcome)
    return found


class _InFlight(Struct):
    tokens: tuple[int, int]  # sent, and without backfold
    side: bool
    counted: bool  # in the conversation's totals
    answered: bool = False


class Journal:
    """One conversation's. Its caller holds the conversation's lock."""

    def __init__(self) -> None:
        self.about = About()
        self._titled = 0, b"?"  # the prefix from which the title was read
        self._waiting: dict[int, float] = {}  # since when, by tag
        self._in_flight: dict[int, _InFlight] = {}

    def waits(self, step: Step, origin: Origin) -> None:
        self._waiting.setdefault(step.progress.tag, step.now)
        self.about = replace(self.about, waiting_since=min(self._waiting.values()))
        if self.about.shape is None:
            self._name(step, origin)

    def left(self, tag: int) -> bool:
        """Whether that turn was waiting."""
        waited = self._waiting.pop(tag, None) is not None
        self.about = replace(self.about, waiting_since=min(self._waiting.values(), default=None))
        return waited

    def turn(self, step: Step, sent: Sent | None, origin: Origin, *, shadow: bool) -> StoredTurn:
        """With nothing `sent`, the request was refused."""
        self.left(step.progress.tag)
        side, advanced = self._follow(step, origin)
        if not side:
            self._name(step, origin)
            self._note_view(step)
            if sent is None:
                self._trouble("refused", 0)
            elif advanced or self.about.trouble == "refused":
                self._trouble(None, 0)
        turn = _turn(step, sent, side=side, shadow=shadow)
        self._in_flight[turn.tag] = _InFlight((turn.tokens, turn.original), side, counted=bool(sent))
        if len(self._in_flight) > _IN_FLIGHT:
            del self._in_flight[next(iter(self._in_flight))]
        return turn

    def answered(self, tag: int, usage: Usage, error: int | None) -> tuple[Answered, tuple[int, int]] | None:
        """The outcome if it is news, and its change to the totals: a request that failed saved nothing."""
        known, taken = self._in_flight.get(tag), error is None
        if known is None or (known.answered and known.counted and taken):
            return None
        change = taken - known.counted
        known.answered, known.counted = True, taken
        if not known.side:
            self._trouble(None if taken else "error", error or 0)
        outcome = Answered(tag, error, usage.prompt, usage.cached, usage.output, usage.written)
        return outcome, (change * known.tokens[0], change * known.tokens[1])

    def _follow(self, step: Step, origin: Origin) -> tuple[bool, bool]:
        """Whether it is a side request, and whether it has a new model turn.

        Another model counts as the agent's once the conversation has gone on with it.
        """
        about, envelope, last = self.about, step.order.request.envelope, step.state.learned.last
        settled, shape = last.settled if last else 0, (envelope.model[:200], bool(envelope.tools))
        advanced = bool(about.last and settled > about.last[0])
        went_on = bool(advanced and about.last and about.last[1] == shape)
        own = about.shape in (None, shape) or went_on or (about.side and not origin.side)
        side = origin.side and (about.last is None or (about.side and not went_on))
        self.about = replace(about, side=side, shape=shape if own else about.shape, last=(settled, shape))
        return not own, advanced

    def _name(self, step: Step, origin: Origin) -> None:
        layout, about = step.layout, self.about
        self.about = replace(about, client=origin.client or about.client)
        if not layout.transcript.has(*self._titled):
            self.about = replace(self.about, title="", project="")
            with suppress(RedactionError):
                (title, length), project = title_of(layout), project_of(step.order.request, layout)
                self.about = replace(self.about, title=title, project=project)
                if length <= len(layout.transcript):
                    self._titled = length, layout.transcript.keys[length]

    def _note_view(self, step: Step) -> None:
        layout, rewrite, inherited = step.layout, step.rewrite, bool(step.layout.frozen.inherited)
        reach = max(rewrite.reach, layout.frozen.end * inherited)
        self.about = replace(
            self.about,
            reach=(reach, layout.transcript.keys[reach]),
            frozen=layout.frozen.end,
            inherited=inherited,
            stripped=rewrite.stale * layout.binds_reasoning,
        )

    def _trouble(self, trouble: Literal["refused", "error"] | None, status: int) -> None:
        count = 1 + self.about.count * (trouble == self.about.trouble) if trouble else 0
        self.about = replace(self.about, trouble=trouble, status=status, count=count)


def _turn(step: Step, sent: Sent | None, *, side: bool, shadow: bool) -> StoredTurn:
    layout, progress, rewrite = step.layout, step.progress, step.rewrite
    transcript, fold, lifetime = layout.transcript, rewrite.fold, progress.warmth.lifetime
    # A refused turn's last event has its size.
    tokens = sent.tokens if sent else progress.events[-1].tokens_after
    old = progress.arrived.edits if progress.arrived is not None and progress.events else rewrite.edits
    inherited = layout.inherited_tokens()
    return StoredTurn(
        step.now,
        transcript.form.name,
        transcript.model[:200],
        len(transcript),
        tokens,
        sent.original_tokens if sent else tokens,
        *layout.thresholds,
        waited=round(progress.waited, 3),
        events=tuple(progress.events),
        fold=fold.key if fold else None,
        shadow=shadow,
        tag=progress.tag,
        frozen=layout.scale.tokens(layout.frozen.tokens - inherited),
        memory=layout.scale.tokens(fold.tokens[layout.has_recall] if fold else inherited),
        edited=tuple(place for place, edit in rewrite.edits.items() if old.get(place) != edit),
        lifetime=None if lifetime == Lifetime() else lifetime,
        side=side,
        refused=sent is None,
    )
