"""The in-process front: HTTP clients to hand to a provider's SDK."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import httpx2

from backfold.core.events import Event
from backfold.core.policy import Policy
from backfold.relay.channel import AsyncChannel, SyncChannel, finish
from backfold.relay.pipeline import Relay
from backfold.relay.settings import ModelSettings, Settings
from backfold.session.session import IN_MEMORY, check_arguments
from backfold.summarizers.request import Summarizer
from backfold.waiting import adrive, drive


def new_relay(
    window: int | None,
    summarizer: str | Summarizer | None,
    policy: Policy | None,
    on_event: Callable[[Event], object] | None,
    store: str | None,
) -> Relay:
    check_arguments(policy, summarizer=None if isinstance(summarizer, str) else summarizer, on_event=on_event)
    return Relay(
        Settings(
            ModelSettings(window, summarizer, None, policy or Policy()),
            on_event=on_event,
            store=None if store in IN_MEMORY else store,
        )
    )


class Client(httpx2.Client):
    def __init__(self, relay: Relay, **options: Any) -> None:
        super().__init__(**options)
        self.relay = relay

    def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        response = finish(self.relay.handle(request, SyncChannel(partial(super().send, **options))))
        if not stream:
            try:
                response.read()
            finally:
                response.close()
        return response

    def close(self) -> None:
        drive(self.relay.close())
        super().close()

    def __exit__(self, *error: Any) -> None:
        self.close()


class AsyncClient(httpx2.AsyncClient):
    def __init__(self, relay: Relay, **options: Any) -> None:
        super().__init__(**options)
        self.relay = relay

    async def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        response = await self.relay.handle(request, AsyncChannel(partial(super().send, **options)))
        if not stream:
            try:
                await response.aread()
            finally:
                await response.aclose()
        return response

    async def aclose(self) -> None:
        await adrive(self.relay.close())
        await super().aclose()

    async def __aexit__(self, *error: Any) -> None:
        await self.aclose()
