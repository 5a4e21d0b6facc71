"""The exception tree.

BackfoldError
    InvalidRequestError
    CompressionError
        ContextOverflowError
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from backfold.core.events import Event


class BackfoldError(Exception):
    """The base of every error that backfold raises."""


class InvalidRequestError(BackfoldError, ValueError):
    """The request cannot be read. The message names the place and the cause."""


class NestingError(InvalidRequestError):
    """Too deep to read. The relay refuses it, where it forwards any other unreadable request."""


class UnknownWindowError(InvalidRequestError):
    """Each shell adds its own way of giving the window to `cause`."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.cause}: give the window, as in Session(window=128_000)"


class SettingError(BackfoldError, ValueError):
    """An argument has a value that cannot work. Callers catch it as either of its bases."""


class StoreDownError(BackfoldError):
    """The store cannot be used just now. Sessions go on from memory, so only commands show it."""


class CompressionError(BackfoldError):
    """Compression failed. The transcript is unchanged, and `event` says why."""

    def __init__(self, event: Event) -> None:
        super().__init__(event)
        self.event = event

    def __str__(self) -> str:
        return self.event.message()


class ContextOverflowError(CompressionError):
    """No view of this request fits the budget."""
