"""`http_client` and its twin. They import the HTTP stack only when called."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from backfold.core.events import Event
from backfold.core.policy import Policy
from backfold.summarizers.request import Summarizer

if TYPE_CHECKING:
    import httpx2

    from backfold.session.sessions import Sessions


def http_client(
    *,
    window: int | None = None,
    summarizer: str | Summarizer | None = None,
    policy: Policy | None = None,
    store: str | None = None,
    on_event: Callable[[Event], object] | None = None,
    redact: Callable[[str], str] | None = None,
    sessions: Sessions | None = None,
    **options: Any,
) -> httpx2.Client:
    """An HTTP client that folds every conversation sent through it: `OpenAI(http_client=…)`.

    By default the request's own model writes the summaries, with its key, and those calls are billed.
    `summarizer="digest"` makes no calls. With `sessions`, their conversations and settings are used, and
    the headers `x-backfold-id` and `x-backfold-owner` name one. Other `options` go to `httpx2.Client`.
    """
    from backfold.relay.clients import RelayClient, new_relay
    from backfold.session.sessions import FrontSettings

    settings = FrontSettings(
        window=window, policy=policy, store=store, on_event=on_event, redact=redact, sessions=sessions
    )
    return RelayClient(new_relay(summarizer, settings), **options)


def async_http_client(
    *,
    window: int | None = None,
    summarizer: str | Summarizer | None = None,
    policy: Policy | None = None,
    store: str | None = None,
    on_event: Callable[[Event], object] | None = None,
    redact: Callable[[str], str] | None = None,
    sessions: Sessions | None = None,
    **options: Any,
) -> httpx2.AsyncClient:
    """The twin of `http_client`, for `AsyncOpenAI(http_client=…)` and the like."""
    from backfold.relay.clients import AsyncRelayClient, new_relay
    from backfold.session.sessions import FrontSettings

    settings = FrontSettings(
        window=window, policy=policy, store=store, on_event=on_event, redact=redact, sessions=sessions
    )
    return AsyncRelayClient(new_relay(summarizer, settings), **options)
