"""What `prepare` gives back or raises."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from backfold.errors import BackfoldError
from backfold.phrases import catalogue, phrase
from backfold.text import printable

if TYPE_CHECKING:  # with a default, a bare `View` is still a whole annotation
    import typing_extensions

    R = typing_extensions.TypeVar("R", default=Any)
else:
    R = TypeVar("R")

_SHRINKING = ("compressed", "degraded", "cleared", "shortened", "stripped")
_LONGEST_NAME = 200


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that happened to the view. Kinds and reasons are open sets."""

    kind: str
    reason: str | None = None
    tokens_before: int = 0
    tokens_after: int = 0
    cleared_count: int = 0
    estimated: bool = True  # False when the counts come from your own counter
    budget: int = 0
    frozen_tokens: int = 0
    summarizer: str | None = None  # who wrote the summary
    detail: str | None = None  # the summarizer's own error, on one line
    cached: bool = False  # the summary is asked for on the cached prefix, or was read from there
    conversation: str | None = field(default=None, compare=False)  # its id
    # What the summary took, once it has landed or failed:
    duration: float | None = field(default=None, compare=False)  # seconds
    input_tokens: int = 0  # with the cached ones
    output_tokens: int = 0
    cached_tokens: int = 0
    usage_estimated: bool = False  # the summarizer did not report these

    @property
    def success(self) -> bool:
        """Whether the view got smaller."""
        return self.kind in _SHRINKING and self.tokens_after < self.tokens_before

    @property
    def degraded(self) -> bool:
        return self.kind == "degraded"

    def message(self, lang: str = "en") -> str:
        """One line for the user, in "en" or "zh"."""
        known = catalogue(lang)
        reason, _, number = (self.reason or "").partition(":")
        cause = phrase(f"cause.{reason}", lang, count=number) if f"cause.{reason}" in known else reason
        outcome = self.kind
        if self.kind == "failed" and 0 < self.budget < self.tokens_after:
            outcome = "overflow"
        elif self.kind == "failed" and self.tokens_after < self.tokens_before:
            outcome = "failed_but_shortened"
        keys = (f"event.{self.kind}.{reason}", f"event.{outcome}", "event.other")

        def tokens(count: int) -> str:
            return phrase("count.about", lang, number=f"{count:,}") if self.estimated else f"{count:,}"

        text = phrase(
            next(key for key in keys if key in known),
            lang,
            kind=self.kind,
            cause=f"{cause} ({self.detail})" if self.detail else cause,
            before=tokens(self.tokens_before),
            after=tokens(self.tokens_after),
            frozen=tokens(self.frozen_tokens),
            budget=f"{self.budget:,}",
            count=self.cleared_count,
            summarizer=str(self.summarizer)[:_LONGEST_NAME],
        )
        return printable(text)  # the summarizer's name and the detail may come from a request


@dataclass(frozen=True, kw_only=True)
class View(Generic[R]):
    """The request to send, in the shape that it was given."""

    request: R
    tokens: int
    events: list[Event]  # this turn's, the outcome last
    estimated: bool = True  # False when `tokens` comes from your own counter
    fold_due: bool = False  # with `Sessions(background=False)`: it is time for a worker to call `compress`


class CompressionError(BackfoldError):
    """A fold failed. The transcript is unchanged, and `event` says why."""

    def __init__(self, event: Event) -> None:
        super().__init__(event)
        self.event = event

    def __str__(self) -> str:
        return self.event.message()


class ContextOverflowError(CompressionError):
    """No view of this request fits the budget."""
