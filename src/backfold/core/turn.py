"""One call of `prepare`: its state from step to step, and how its events are told."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from backfold.core.conversation import Conversation, Scene, Taken
from backfold.core.events import Event
from backfold.core.feedback import Sent
from backfold.core.folding import Draft, Plan
from backfold.core.names import Tally
from backfold.core.rewrite import Rewrite


@dataclass(frozen=True, slots=True)
class Failure:
    reason: str
    detail: str | None = None

    @property
    def counts(self) -> bool:
        """For the breaker."""
        return self.reason != "cancelled"


@dataclass(frozen=True, slots=True)
class Written:
    summaries: Sequence[str]
    tally: Tally
    draft: Draft | None = None  # saves the turn on which it lands from making one


@dataclass(frozen=True, slots=True)
class Ticket:
    """What another session needs to take a job up."""

    name: bytes  # the same for all who would write the same summary
    cut: int
    key: bytes
    budget: int
    focus: str | None
    reason: str
    failures: int  # the breaker's, when it began
    started_at: float


@dataclass(slots=True, eq=False)
class Job:
    plan: Plan
    ticket: Ticket
    owner: object  # the ladder that started it; its copies may use the outcome, but not cancel it
    resumed: bool = False  # another session started it
    outcome: Written | Failure | None = None


@dataclass(slots=True)
class Turn:
    request: Any
    manual: bool = False
    focus: str | None = None
    events: list[Event] = field(default_factory=list)
    awaited: Job | None = None
    expired: bool = False  # set by the driver when the caller has waited long enough
    jobs: int = 0
    satisfied: bool = False  # a manual turn got its fold
    waited: float = 0  # seconds
    taken: Taken | None = None
    resumes: Ticket | None = None  # the job that a store says is running
    ready: bool = False  # and that job's outcome is stored
    scene: Scene | None = None
    sent: Sent | None = None  # what the provider's answer will be about


class Step:
    """A turn between two waits, during which nobody else touches the conversation."""

    def __init__(self, conversation: Conversation, turn: Turn, scene: Scene) -> None:
        self.conversation = conversation
        self.turn = turn
        self.scene = turn.scene = scene
        self.layout = scene.layout
        self.limits = scene.limits
        self._measured: tuple[Rewrite, int] | None = None

    @property
    def rewrite(self) -> Rewrite:
        return self.conversation.rewrite

    @property
    def size(self) -> int:
        if self._measured is None or self._measured[0] is not self.rewrite:
            self._measured = self.rewrite, self.layout.size(self.rewrite)
        return self._measured[1]

    def change(self, new: Rewrite, kind: str, reason: str | None, *, before: int = 0, **facts: Any) -> None:
        before = before or self.size
        self.conversation.commit(new)
        self.tell(kind, reason, before=before, **facts)

    def tell(self, kind: str, reason: str | None, *, before: int = 0, after: int = 0, **facts: Any) -> Event:
        """`before` and `after` are units, and default to the view's size now."""
        size, tokens = self.size, self.scene.gauge.tokens
        event = Event(
            kind=kind,
            reason=reason,
            tokens_before=tokens(before or size),
            tokens_after=tokens(after or size),
            estimated=self.conversation.estimated,
            budget=self.limits.budget_tokens,
            frozen_tokens=tokens(self.layout.frozen.tokens),
            **facts,
        )
        self.turn.events.append(event)
        return event
