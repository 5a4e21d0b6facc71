"""The in-process front: HTTP clients to hand to a provider's SDK."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import httpx2

from backfold.core.events import Event
from backfold.core.policy import Policy
from backfold.relay import accounts
from backfold.relay.channel import AsyncChannel, SyncChannel, finish
from backfold.relay.pipeline import Relay
from backfold.relay.settings import ModelSettings, Settings
from backfold.session.sessions import shared
from backfold.session.settings import IN_MEMORY, check_arguments
from backfold.summarizers.request import Summarizer
from backfold.transcript.redaction import Redact
from backfold.waiting import adrive, drive


def new_relay(
    window: int | None,
    summarizer: str | Summarizer | None,
    policy: Policy | None,
    on_event: Callable[[Event], object] | None,
    store: str | None,
    redact: Redact | None,
    sessions: object,
) -> Relay:
    function = None if isinstance(summarizer, str) else summarizer
    check_arguments(policy, summarizer=function, on_event=on_event, redact=redact)
    if sessions is None:
        model, store = (
            ModelSettings(window, summarizer, None, policy or Policy()),
            None if store in IN_MEMORY else store,
        )
        return Relay(Settings(model, on_event=on_event, store=store, redact=redact))
    setup, pool = shared(sessions, store=store, on_event=on_event, redact=redact)
    model = ModelSettings(
        window or setup.window, summarizer or setup.given_summarizer, None, policy or setup.policy
    )
    return Relay(Settings(model, redact=setup.redact, counter=setup.counter), pool)


def _attach_account(
    client: httpx2.Client | httpx2.AsyncClient, request: httpx2.Request, auth: object
) -> None:
    """An `Auth` adds its credentials after the relay has seen the request. SDKs pass a plain one for none."""
    source = auth if isinstance(auth, httpx2.Auth) else client.auth
    if source is not None and type(source) is not httpx2.Auth:
        accounts.attach(request, accounts.Account.of(accounts.holder_of(source, client)))


class Client(httpx2.Client):
    def __init__(self, relay: Relay, **options: Any) -> None:
        super().__init__(**options)
        self._relay = relay

    def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        _attach_account(self, request, options.get("auth"))
        response = finish(self._relay.handle(request, SyncChannel(partial(super().send, **options))))
        if not stream:
            try:
                response.read()
            finally:
                response.close()
        return response

    def close(self) -> None:
        drive(self._relay.close())
        super().close()

    def __exit__(self, *error: Any) -> None:
        self.close()


class AsyncClient(httpx2.AsyncClient):
    def __init__(self, relay: Relay, **options: Any) -> None:
        super().__init__(**options)
        self._relay = relay

    async def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        _attach_account(self, request, options.get("auth"))
        response = await self._relay.handle(request, AsyncChannel(partial(super().send, **options)))
        if not stream:
            try:
                await response.aread()
            finally:
                await response.aclose()
        return response

    async def aclose(self) -> None:
        await adrive(self._relay.close())
        await super().aclose()

    async def __aexit__(self, *error: Any) -> None:
        await self.aclose()
