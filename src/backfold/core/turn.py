"""One call of `prepare`: the request, what is asked for it, and how far it has come."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from msgspec.structs import replace

from backfold.core.events import Event
from backfold.core.folding import Failure, Spent
from backfold.core.learned import Warmth
from backfold.core.policy import Policy
from backfold.core.rewrite import Layout, Rewrite
from backfold.core.state import Job, State, Ticket
from backfold.providers.models import Window
from backfold.providers.prices import Prices
from backfold.transcript.request import Request


@dataclass(eq=False)
class Turn:
    """A turn is taken in *steps*, with a wait for a summary between two of them.

    Nobody else touches the conversation's state during a step. If the provider rejects the view, the front
    takes the same turn again, and its progress starts afresh.
    """

    request: Request
    _: KW_ONLY

    # Whoever reads the request sets these.
    heavy: bool = False  # it is so large that work on it is kept off the caller's event loop
    number: int = 0  # tells it from a repeat of the same request
    trims: bool = False  # it lacks some of the conversation's stored messages
    needs_reply: bool = False  # the reply to it will show whether the next request keeps its label
    stamp: bytes | None = None  # of the conversation's last save, if that has just been read from the store

    # The front sets these.
    policy: Policy = Policy()  # noqa: RUF009 (it is frozen)
    window: Window | None = None
    summarizer: Callable[[Any], Any] | None = None  # None is the digest
    own_model: bool = False  # the summarizer is the request's own model, and can be sent its view
    manual: bool = False  # the caller wants a fold, whatever the size
    focus: str | None = None
    prepares: bool = False  # the request has been sent as it is, so a fold is only made ready for later
    saves: bool = True  # False if the client has compacted by itself, and only the memory text is used
    hands_over: bool = False  # nothing is sent: all is folded, for a client that compacts by itself
    patience: float | None = None  # seconds for the whole wait, in place of the policy's timeout
    loop: Any = None  # the caller's event loop, on which an async summarizer runs
    client: str = ""  # the program that sent the request, for the page
    errand: bool = False  # it looks like a client's side request, such as asking for a title

    # The driver sets these, since the core has no I/O.
    conversation: str | None = None  # its id, for events
    summarizer_name: str | None = None
    background: bool = True  # a job may outlive the turn
    has_session: bool = True  # see `Layout`
    prices_of: Callable[[str], Prices] = field(init=False, repr=False)
    # Where other processes can recall from the store, these make a fold's reference and a long ref's suffix.
    reference_of: Callable[[bytes], str] | None = None
    suffix_of: Callable[[bytes], str] | None = None

    def __post_init__(self) -> None:
        self.begin(0)

    def begin(self, tag: int) -> None:
        """Resets its progress. The `tag` ties the provider's answer to the turn in the journal."""
        self.tag = tag
        self.events: list[Event] = []
        self.arrived: Rewrite | None = None  # the rewrite that held before the first step
        self.warmth = Warmth()
        self.peer_job: Ticket | None = None  # a job that the store says is running, or has finished
        self.peer_job_finished = False
        self.awaited: Job | None = None
        self.jobs = 0  # that it has started
        self.waited = 0.0  # seconds
        self.expired = False  # the caller has waited long enough
        self.satisfied = False  # a manual turn has got its fold
        self.fold_due = False  # a job would have started, had it been allowed to run in the background

    def begin_step(self, state: State, now: float) -> None:
        """Lays the request out anew, since usage may have changed how it is counted."""
        self.state, self.now = state, now
        calibration = state.learned.calibration(self.request.envelope.model)
        layout = Layout.of(self.request, self.policy, self.window, calibration)
        self.layout = replace(layout, suffix_of=self.suffix_of, has_session=self.has_session)
        self.limits = layout.limits
        self._measured: tuple[Rewrite, int] | None = None

    @property
    def rewrite(self) -> Rewrite:
        return self.state.rewrite

    @property
    def size(self) -> int:
        """The units of the view as it stands."""
        if self._measured is None or self._measured[0] is not self.rewrite:
            self._measured = self.rewrite, self.layout.size(self.rewrite)
        return self._measured[1]

    def commit(self, new: Rewrite) -> None:
        self.state.commit(new, self.layout.transcript)

    def change(self, new: Rewrite, kind: str, reason: str | None, *, before: int = 0, **facts: Any) -> None:
        """Commits a new rewrite, with the event that tells of it."""
        before = before or self.size
        self.commit(new)
        self.tell(kind, reason, before=before, **facts)

    def tell_failure(self, failure: Failure, kind: str = "failed", **facts: Any) -> Event:
        return self.tell(kind, failure.reason, detail=failure.detail, spent=failure.spent, **facts)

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
        """Adds an event. `before` and `after` are units, and default to the view's size now."""
        size, tokens = self.size, self.layout.scale.tokens
        if spent:
            facts |= spent.event_fields()
        event = Event(
            kind=kind,
            reason=reason,
            tokens_before=tokens(before or size),
            tokens_after=tokens(after or size),
            estimated=self.request.estimated,
            budget=self.limits.budget_tokens,
            frozen_tokens=tokens(self.layout.frozen.tokens),
            conversation=self.conversation,
            **facts,
        )
        self.events.append(event)
        return event
