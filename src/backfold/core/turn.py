"""One call of `prepare`: what was asked, how far it has come, and how its events are told."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from backfold.core.events import Event
from backfold.core.folding import Spent
from backfold.core.learned import Warmth
from backfold.core.policy import Policy
from backfold.core.rewrite import Layout, Rewrite
from backfold.core.state import Job, State
from backfold.providers.models import Window
from backfold.providers.prices import Prices
from backfold.transcript.request import Request


class Order(Struct, frozen=True):
    """What the ladder is asked to do."""

    request: Request
    policy: Policy
    window: Window | None
    summarizer: str | None  # the summarizer's name; None is the digest
    manual: bool = False
    focus: str | None = None
    own_model: bool = False  # the summarizer is the request's own model, and can be sent its view
    prices_of: Callable[[str], Prices] = lambda model: Prices()
    background: bool = True  # a job may outlive its turn
    conversation: str | None = None  # for events
    # Gives a fold's reference from its key. It is None unless a store can serve recall.
    reference_of: Callable[[bytes], str] | None = None
    suffix_of: Callable[[bytes], str] | None = None  # likewise, a long ref's suffix from a prefix key


class Progress(Struct):
    """How far a turn has come. It carries over from each step to the next."""

    tag: int = 0  # ties the provider's answer to the stored turn
    events: list[Event] = []
    awaited: Job | None = None
    waited: float = 0.0  # seconds
    expired: bool = False  # the caller has waited long enough
    jobs: int = 0
    satisfied: bool = False  # a manual turn got its fold
    arrived: Rewrite | None = None  # the rewrite that held when the turn began
    warmth: Warmth = Warmth()
    fold_due: bool = False  # a job would have started, had it been allowed to run in the background


class Step:
    """A turn between two waits, during which nobody else touches the state."""

    def __init__(self, state: State, order: Order, progress: Progress, now: float) -> None:
        self.state, self.order, self.progress, self.now = state, order, progress, now
        self.policy = order.policy
        calibration = state.learned.calibration(order.request.envelope.model)
        layout = Layout.of(order.request, order.policy, order.window, calibration)
        self.layout = replace(layout, suffix_of=order.suffix_of)
        self.limits = self.layout.limits
        self._measured: tuple[Rewrite, int] | None = None

    @property
    def rewrite(self) -> Rewrite:
        return self.state.rewrite

    @property
    def size(self) -> int:
        if self._measured is None or self._measured[0] is not self.rewrite:
            self._measured = self.rewrite, self.layout.size(self.rewrite)
        return self._measured[1]

    def commit(self, new: Rewrite) -> None:
        self.state.commit(new, self.layout.transcript)

    def change(self, new: Rewrite, kind: str, reason: str | None, *, before: int = 0, **facts: Any) -> None:
        before = before or self.size
        self.commit(new)
        self.tell(kind, reason, before=before, **facts)

    def tell(
        self,
        kind: str,
        reason: str | None,
        *,
        before: int = 0,
        after: int = 0,
        spent: Spent | None = None,
        **facts: Any,
    ) -> Event:
        """`before` and `after` are units, and default to the view's size now."""
        size, tokens = self.size, self.layout.scale.tokens
        if spent:
            facts |= {"duration": spent.seconds, "usage_estimated": spent.estimated}
            facts |= {name: value for name, value in asdict(spent).items() if name.endswith("_tokens")}
        event = Event(
            kind=kind,
            reason=reason,
            tokens_before=tokens(before or size),
            tokens_after=tokens(after or size),
            estimated=self.order.request.estimated,
            budget=self.limits.budget_tokens,
            frozen_tokens=tokens(self.layout.frozen.tokens),
            conversation=self.order.conversation,
            **facts,
        )
        self.progress.events.append(event)
        return event
