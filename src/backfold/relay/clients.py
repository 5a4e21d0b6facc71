"""The in-process front: HTTP clients to hand to a provider's SDK."""

from __future__ import annotations

from functools import partial
from typing import Any

import httpx2

from backfold.relay import accounts
from backfold.relay.channel import AsyncChannel, SyncChannel, finish
from backfold.relay.pipeline import Relay
from backfold.relay.settings import Settings
from backfold.session.sessions import FrontSettings, configured
from backfold.summarizers.request import Summarizer
from backfold.waiting import adrive, drive


def new_relay(summarizer: str | Summarizer | None, settings: FrontSettings) -> Relay:
    if not settings.get("store"):  # such as the "" of an environment variable that is not set
        settings = settings | {"store": None}
    config, pool = configured(summarizer, settings)
    return Relay(Settings(config), pool)


def _attach_account(
    client: httpx2.Client | httpx2.AsyncClient, request: httpx2.Request, auth: object
) -> None:
    """An `Auth` adds its credentials after the relay has seen the request. SDKs pass a plain one for none."""
    source = auth if isinstance(auth, httpx2.Auth) else client.auth
    if source is not None and type(source) is not httpx2.Auth:
        accounts.attach(request, accounts.Account.of(accounts.holder_of(source, client)))


class RelayClient(httpx2.Client):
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


class AsyncRelayClient(httpx2.AsyncClient):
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
