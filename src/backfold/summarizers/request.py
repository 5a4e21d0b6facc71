"""What a summarizer is given, and how it says that it failed."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from backfold.errors import BackfoldError


@dataclass(frozen=True)
class SummaryRequest:
    instructions: str
    transcript: str
    max_tokens: int


Summarizer = Callable[[SummaryRequest], str | Awaitable[str]]


class SummaryError(BackfoldError):
    """`reason` becomes the event's."""

    def __init__(self, reason: str, detail: str | None = None) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return self.detail or f"the summary was rejected: {self.reason}"
