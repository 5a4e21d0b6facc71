"""Each model's window: as configured, listed, stated by its server, assumed, or learned from an overflow."""

from __future__ import annotations

import json
import logging
import math
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

import httpx2

from backfold.clients import client_of, usual_limits
from backfold.phrases import Notice
from backfold.providers.calling.lookup import assumption
from backfold.providers.calling.windows import ask_provider, ask_window, is_hosted
from backfold.providers.families import nearest
from backfold.providers.models import Window, window_of
from backfold.providers.rejections import Rejection
from backfold.providers.routes import route
from backfold.relay.channel import Channel
from backfold.relay.logins import subscription
from backfold.relay.settings import ModelSettings
from backfold.relay.upstream import headers_for_own_calls
from backfold.store.client import StoreClient
from backfold.text import one_line

log = logging.getLogger("backfold")

_ASK_AGAIN = 60  # seconds; Ollama can only tell once the model is loaded
_KEEP = 3600  # seconds; a server may have been restarted with a larger context
_MOST = 10_000

# A caller, whatever its token, and the name under which it asks for a model: a deployment's, say.
Alias = tuple[bytes, str]


@dataclass(slots=True)
class _Known:
    window: Window | None
    made_at: float
    ask_at: float = -math.inf  # when a local server may be asked next
    provider_asked: bool = False
    guess: bool = False
    learned: bool = False
    stated: bool = False  # by its server
    accepted: int = 0  # the largest prompt that the provider took


class Windows:
    """Kept per tenant, since limits differ between accounts. Without `probe`, no upstream is asked."""

    def __init__(self, store_client: StoreClient | None, *, probe: bool = True) -> None:
        self.rules = usual_limits()  # by client
        self._probe = probe
        self._store_client = store_client
        self._lane = store_client and store_client.lane()
        self._known: OrderedDict[tuple[bytes, str], _Known] = OrderedDict()
        self._served: OrderedDict[Alias, str] = OrderedDict()
        self._listed = lru_cache(256)(window_of)
        self._nearest = lru_cache(256)(nearest)
        self._told: set[object] = set()

    async def find(
        self,
        tenant: bytes,
        model: str,
        settings: ModelSettings,
        channel: Channel,
        request: httpx2.Request,
        now: float,
        alias: Alias | None = None,
    ) -> Window | None:
        known = self._known.get((tenant, model))
        fresh = known is None or abs(now - known.made_at) >= _KEEP  # the clock may have been set back
        if known is None or fresh:
            accepted = known.accepted if known else 0
            known = _Known(window_of(model, settings.window), now, accepted=accepted)
            self._known[tenant, model] = known
            if len(self._known) > _MOST:
                self._known.popitem(last=False)
        if fresh or known.window is None:  # Another replica may have learned it from an overflow.
            await self._recall(tenant, model, known, channel, now)
        if self._probe and not (settings.window or known.learned):
            with suppress(httpx2.TransportError):  # The request itself will meet this error, and report it.
                await _ask(model, known, channel, request, now)
        client = client_of(request.headers)
        rule = self.rules.get(client)
        believed = rule(model, request.headers) if rule else None
        served = None if settings.window else self._of_served(alias, known)
        window = (
            served
            or known.window
            or self._assume(model, known, believed and replace(believed, assumed_from=client))
        )
        compacts_at = settings.compacts_at or (believed.compacts_at if believed else 0)
        if window and client and 0 < compacts_at < window.input_limit and self._is_news(client, compacts_at):
            log.info(Notice("notice.compacts_at", client=client, tokens=f"{compacts_at:,}"))
        return window and replace(window, compacts_at=compacts_at)

    def is_guess(self, tenant: bytes, model: str) -> bool:
        known = self._known.get((tenant, model))
        return known is not None and (known.guess or known.window is None)

    def served(self, alias: Alias, model: str) -> None:
        """Notes the model that a reply names."""
        if model != alias[1]:
            self._served[alias] = model[:200]
            if len(self._served) > _MOST:
                self._served.popitem(last=False)

    def accepted(self, tenant: bytes, model: str, tokens: int) -> None:
        if known := self._known.get((tenant, model)):
            known.accepted = max(known.accepted, tokens)

    def learn(self, tenant: bytes, model: str, limit: int, rejection: Rejection, now: float) -> None:
        """`limit` is the rejection's own, or else a guess from the request's size.

        It can only lower a window that is known, but it replaces one that was assumed.
        """
        if known := self._known.get((tenant, model)):
            old, known.guess = known.window or Window(10**12, 10**12), not rejection.limit
            size = old.size if rejection.input_only or known.guess else min(old.size, limit)
            known.window, known.learned = Window(size, min(old.input_limit, limit)), True
            value = json.dumps({"size": size, "input_limit": known.window.input_limit, "guess": known.guess})
            if self._lane:
                key = _key(tenant, model)
                self._lane.submit(lambda store: store.learn_window(key, now, value.encode()), writes=True)

    def _of_served(self, alias: Alias | None, known: _Known) -> Window | None:
        """The listed window of the model that answered last, unless the server has shown another."""
        if not alias or known.learned or known.stated or not (model := self._served.get(alias)):
            return None
        window = self._listed(model)
        if window is None or window.input_limit < known.accepted:
            return None
        if window != known.window and self._is_news(alias[1], "served", model):
            names = {"name": one_line(alias[1], 100), "model": one_line(model, 100)}
            log.info(Notice("notice.served", tokens=f"{window.size:,}", **names))
        return window

    def _assume(self, model: str, known: _Known, believed: Window | None) -> Window | None:
        """The family's window or else the client's, unless the provider has taken a larger prompt."""
        offered = (self._nearest(model), believed)
        window = next((one for one in offered if one and one.input_limit >= known.accepted), None)
        if self._is_news(model, window and window.assumed_from):
            unknown = Notice("notice.unknown_window", model=one_line(model, 100))
            log.warning(assumption(model, window) if window else unknown)
        return window

    def _is_news(self, *news: object) -> bool:
        if news in self._told or len(self._told) >= _MOST:
            return False
        self._told.add(news)
        return True

    async def _recall(self, tenant: bytes, model: str, known: _Known, channel: Channel, now: float) -> None:
        if self._store_client and self._lane:
            key, since = _key(tenant, model), now - _KEEP
            reading = self._store_client.read(self._lane, lambda store: store.window(key, since))
            if stored := await channel.wait(reading):
                known.made_at, found = stored[0], json.loads(stored[1])
                new = Window(found["size"], found["input_limit"])
                old = known.window or new
                known.window = Window(min(old.size, new.size), min(old.input_limit, new.input_limit))
                known.guess, known.learned = found["guess"], True


async def _ask(model: str, known: _Known, channel: Channel, request: httpx2.Request, now: float) -> None:
    if subscription(request, route(request.method, request.url.path)):
        return
    hosted = is_hosted(request.url.host, model)
    if hosted and known.window is None and not known.provider_asked:
        try:
            known.window = await ask_provider(
                channel.fetch, request, headers_for_own_calls(request.headers), model
            )
            known.stated = known.window is not None
        finally:
            known.provider_asked = True
    if (known.window is None or not hosted) and now >= known.ask_at:
        url, headers = request.url.copy_remove_param("alt"), headers_for_own_calls(request.headers)
        try:
            if stated := await ask_window(channel.fetch, url, headers, model):
                known.window, known.ask_at, known.stated = Window(stated, stated), math.inf, True
        finally:
            known.ask_at = max(known.ask_at, now + _ASK_AGAIN)


def _key(tenant: bytes, model: str) -> bytes:
    return tenant + ascii(model).encode()
