"""What a summarizer is given, and how it says that it failed."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from backfold.core.folding import FollowUp
from backfold.errors import BackfoldError
from backfold.providers.replies import Usage

USUAL_LIMIT = 8192  # Nearly every model allows this many tokens of output.


@dataclass(frozen=True)
class SummaryRequest:
    instructions: str
    transcript: str
    max_tokens: int


@dataclass(frozen=True)
class ChunkRequest(SummaryRequest):
    room: int  # the tokens that the summarizer's window leaves for the answer


@dataclass(frozen=True)
class FollowUpRequest(SummaryRequest):
    """Its instructions are appended to a view, which stands in for the transcript."""

    view: FollowUp


class Summary(str):
    """A model's answer, which also knows what its call used."""

    usage = Usage()


Summarizer = Callable[[SummaryRequest], str | Awaitable[str]]


class SummaryError(BackfoldError):
    """`reason` becomes the event's."""

    def __init__(self, reason: str, detail: str | None = None, status_code: int = 0) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail
        self.status_code = status_code  # of a call that was refused, named as in the SDKs' errors
        self.usage = Usage()  # of a call that was answered, and so billed

    def __str__(self) -> str:
        return self.detail or f"the summary was rejected: {self.reason}"


class ProviderDownError(SummaryError):
    """The provider did not answer or was overloaded, so another kind of call would fare no better."""


def output_limit(request: SummaryRequest) -> int:
    """It counts reasoning too, so it is generous. The answer's length is checked later."""
    limit = min(4 * request.max_tokens, max(USUAL_LIMIT, request.max_tokens))
    return min(limit, request.room) if isinstance(request, ChunkRequest) else limit
