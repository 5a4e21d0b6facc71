"""The window for each request that the relay sees, and what the relay remembers to find it.

A model's window is as configured, listed, stated by its server, assumed, or learned from an overflow.
A server that loads models on demand sets the window itself, and is asked instead. `providers.models` has the
table, and `providers.asking` puts the questions.
"""

from __future__ import annotations

import json
import logging
import math
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeVar

import httpx2

from backfold.clients import client_of, usual_limits
from backfold.phrases import Notice
from backfold.providers.asking import ask_loaded, ask_provider, ask_window, is_hosted
from backfold.providers.base import Loading, Route
from backfold.providers.message import Envelope
from backfold.providers.models import Window, assumption, nearest, window_of, within
from backfold.providers.plain import Json
from backfold.providers.rejections import Rejection
from backfold.relay.channel import Channel
from backfold.relay.logins import subscription
from backfold.relay.upstream import headers_for_own_calls
from backfold.session.config import Config
from backfold.store.client import StoreClient
from backfold.text import one_line

log = logging.getLogger("backfold")

# These times are in seconds. A server may be restarted with another window, so nothing is kept for long.
_KEEP = 3600
_ASK_AGAIN = 60  # A local server may know the window only once it has loaded the model.
_KEEP_LOADED = 300
_LOAD_AGAIN = 10  # This applies after a question that got no answer.
_MOST = 10_000  # entries in each cache

Key = TypeVar("Key")
Value = TypeVar("Value")
Alias = tuple[bytes, str]  # a caller, whatever its token, and its own name for a model, such as a deployment


@dataclass(frozen=True, slots=True)
class WindowQuestion:
    """A request whose window is wanted, and the means to ask its server."""

    tenant: bytes
    alias: Alias
    settings: Config
    channel: Channel
    request: httpx2.Request
    route: Route
    body: Json
    envelope: Envelope
    now: float


@dataclass(slots=True)
class _ModelFacts:
    window: Window | None
    made_at: float
    ask_at: float = -math.inf  # when a local server may be asked next
    provider_asked: bool = False
    stated: bool = False  # The server stated the window.
    learned: bool = False  # An overflow showed the window.
    guess: bool = False  # That overflow named no limit.
    accepted: int = 0  # the largest prompt that the provider took


class Windows:
    """It keeps windows by tenant, since limits differ between accounts. Without `probe` it asks no server."""

    def __init__(self, store_client: StoreClient | None, *, probe: bool = True) -> None:
        self.rules = usual_limits()  # by client
        self._probe = probe
        self._store_client = store_client
        self._lane = store_client and store_client.lane()
        self._known: OrderedDict[tuple[bytes, str], _ModelFacts] = OrderedDict()
        self._loaded: OrderedDict[tuple[bytes, str, Window], tuple[int, float]] = (
            OrderedDict()
        )  # size, expiry
        self._served: OrderedDict[Alias, str] = OrderedDict()
        self._listed = lru_cache(256)(window_of)
        self._nearest = lru_cache(256)(nearest)
        self._told: set[object] = set()

    async def find(self, asked: WindowQuestion) -> Window | None:
        """The window, or None if it is unknown or the request is bound to fail."""
        url, requested = asked.request.url, asked.envelope.window
        if requested and (loading := asked.route.form.loading(url.host, url.path, asked.body)):
            return await self._of_server(asked, requested, loading)
        return await self._of_model(asked)

    def is_guess(self, tenant: bytes, model: str) -> bool:
        known = self._known.get((tenant, model))
        return known is not None and (known.guess or known.window is None)

    def served(self, alias: Alias, model: str) -> None:
        """Notes the model that a reply names."""
        if model != alias[1]:
            _remember(self._served, alias, model[:200])

    def accepted(self, tenant: bytes, model: str, tokens: int) -> None:
        if known := self._known.get((tenant, model)):
            known.accepted = max(known.accepted, tokens)

    def learn(self, tenant: bytes, model: str, limit: int, rejection: Rejection, now: float) -> None:
        """Notes an overflow. `limit` is the one that it names, or else a guess from the request's size.

        It can only lower a window that is known, but it replaces one that was assumed.
        """
        if known := self._known.get((tenant, model)):
            old, known.guess = known.window or Window(10**12, 10**12), not rejection.limit
            size = old.size if rejection.input_only or known.guess else min(old.size, limit)
            known.window, known.learned = Window(size, min(old.input_limit, limit)), True
            value = json.dumps({"size": size, "input_limit": known.window.input_limit, "guess": known.guess})
            if self._lane:
                key = _key(tenant, model)
                self._lane.submit(lambda store: store.learn_window(key, now, value.encode()), "write")

    async def _of_server(self, asked: WindowQuestion, requested: Window, loading: Loading) -> Window | None:
        """The server may cap the window that a request sets, so it is asked even then."""
        model, now = asked.envelope.model, asked.now
        key = asked.tenant, model, requested
        size, until = self._loaded.get(key, (0, now))
        if self._probe and not now < until <= now + _KEEP_LOADED:  # The clock may have been set back.
            url, headers = asked.request.url, headers_for_own_calls(asked.request.headers)
            stated = await ask_loaded(asked.channel.fetch, url, headers, asked.body, loading, model)
            if stated is None and not size:
                return None
            size = stated or size
            _remember(self._loaded, key, (size, now + (_KEEP_LOADED if stated else _LOAD_AGAIN)))
        window = within(within(requested, size), asked.settings.window)
        if window.assumed_from and self._is_news(model):
            log.warning(assumption(model, window))
        return replace(window, compacts_at=asked.settings.compacts_at or 0)

    async def _of_model(self, asked: WindowQuestion) -> Window | None:
        model, settings, headers = asked.envelope.model, asked.settings, asked.request.headers
        known = await self._facts(asked)
        if self._probe and not (settings.window or known.learned):
            with suppress(httpx2.TransportError):  # The request itself will meet this error, and report it.
                await _ask(asked, known)
        client = client_of(headers)
        rule = self.rules.get(client)
        believed = rule(model, headers) if rule else None  # what the client takes the window to be
        served = None if settings.window else self._of_served(asked.alias, known)
        window = served or known.window
        if window is None:
            window = self._assume(model, known, believed and replace(believed, assumed_from=client))
        compacts_at = settings.compacts_at or (believed.compacts_at if believed else 0)
        if window and client and 0 < compacts_at < window.input_limit and self._is_news(client, compacts_at):
            log.info(Notice("notice.compacts_at", client=client, tokens=f"{compacts_at:,}"))
        return window and replace(window, compacts_at=compacts_at)

    async def _facts(self, asked: WindowQuestion) -> _ModelFacts:
        key = asked.tenant, asked.envelope.model
        known = self._known.get(key)
        is_stale = (
            known is None or abs(asked.now - known.made_at) >= _KEEP
        )  # The clock may have been set back.
        if known is None or is_stale:
            window = window_of(asked.envelope.model, asked.settings.window)
            known = _ModelFacts(window, asked.now, accepted=known.accepted if known else 0)
            _remember(self._known, key, known)
        if is_stale or known.window is None:  # Another replica may have learned it from an overflow.
            await self._recall(asked, known)
        return known

    def _of_served(self, alias: Alias, known: _ModelFacts) -> Window | None:
        """The listed window of the model that answered last, unless the server has shown another."""
        if known.learned or known.stated or not (model := self._served.get(alias)):
            return None
        window = self._listed(model)
        if window is None or window.input_limit < known.accepted:
            return None
        if window != known.window and self._is_news(alias[1], "served", model):
            names = {"name": one_line(alias[1], 100), "model": one_line(model, 100)}
            log.info(Notice("notice.served", tokens=f"{window.size:,}", **names))
        return window

    def _assume(self, model: str, known: _ModelFacts, believed: Window | None) -> Window | None:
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

    async def _recall(self, asked: WindowQuestion, known: _ModelFacts) -> None:
        if self._store_client and self._lane:
            key, since = _key(asked.tenant, asked.envelope.model), asked.now - _KEEP
            reading = self._store_client.read(self._lane, lambda store: store.window(key, since))
            if stored := await asked.channel.wait(reading):
                known.made_at, found = stored[0], json.loads(stored[1])
                new = Window(found["size"], found["input_limit"])
                old = known.window or new
                known.window = Window(min(old.size, new.size), min(old.input_limit, new.input_limit))
                known.guess, known.learned = found["guess"], True


async def _ask(asked: WindowQuestion, known: _ModelFacts) -> None:
    request, model, fetch = asked.request, asked.envelope.model, asked.channel.fetch
    if subscription(request, asked.route):
        return
    hosted = is_hosted(request.url.host, model)
    if hosted and known.window is None and not known.provider_asked:
        try:
            known.window = await ask_provider(fetch, request, headers_for_own_calls(request.headers), model)
            known.stated = known.window is not None
        finally:
            known.provider_asked = True
    if (known.window is None or not hosted) and asked.now >= known.ask_at:
        url, headers = request.url.copy_remove_param("alt"), headers_for_own_calls(request.headers)
        try:
            if stated := await ask_window(fetch, url, headers, model):
                known.window, known.ask_at, known.stated = Window(stated, stated), math.inf, True
        finally:
            known.ask_at = max(known.ask_at, asked.now + _ASK_AGAIN)


def _key(tenant: bytes, model: str) -> bytes:
    return tenant + ascii(model).encode()


def _remember(cache: OrderedDict[Key, Value], key: Key, value: Value) -> None:
    """Sync clients share these caches between threads with no lock, which `cachetools` would not allow."""
    cache[key] = value
    if len(cache) > _MOST:
        cache.popitem(last=False)
