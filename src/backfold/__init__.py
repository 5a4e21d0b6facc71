"""Keeps long LLM agent conversations inside the context window. Only these names are public."""

import importlib
import typing

if typing.TYPE_CHECKING:
    from backfold.core.events import CompressionError, ContextOverflowError, Event, View
    from backfold.core.policy import Policy
    from backfold.errors import BackfoldError, InvalidRequestError
    from backfold.relay.transport import async_http_client, http_client
    from backfold.session.session import Session
    from backfold.session.sessions import Sessions
    from backfold.summarizers.model import ModelSummarizer
    from backfold.summarizers.request import SummaryRequest

__version__ = "0.2.0"

__all__ = [
    "BackfoldError",
    "CompressionError",
    "ContextOverflowError",
    "Event",
    "InvalidRequestError",
    "ModelSummarizer",
    "Policy",
    "Session",
    "Sessions",
    "SummaryRequest",
    "View",
    "async_http_client",
    "http_client",
]

# Each name is imported when first used, and these are tried in order, the lightest first.
_HOMES = (
    "errors",
    "core.events",
    "core.policy",
    "summarizers.request",
    "relay.transport",
    "summarizers.model",
    "session.session",
    "session.sessions",
)

if not typing.TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        homes = (importlib.import_module(f"{__name__}.{home}") for home in _HOMES)
        return next(getattr(home, name) for home in homes if hasattr(home, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
