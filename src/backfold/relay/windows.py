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
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

import httpx2

from backfold.clients import client_of, usual_limits
from backfold.phrases import Notice
from backfold.providers.asking import ask_loaded, ask_provider, ask_window, is_hosted
from backfold.providers.inheritance import inherited
from backfold.providers.models import Window, assumption, nearest, window_of, within
from backfold.providers.plain import Json
from backfold.providers.rejections import Rejection
from backfold.relay.incoming import Incoming
from backfold.relay.seen import News, remember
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

    def __init__(self, store_client: StoreClient | None, now: Callable[[], float], *, probe: bool) -> None:
        self.rules = usual_limits()  # by client
        self._now = now
        self._probe = probe
        self._store_client = store_client
        self._lane = store_client and store_client.lane()
        self._known: OrderedDict[tuple[bytes, str], _ModelFacts] = OrderedDict()
        self._loaded: OrderedDict[object, tuple[int, float]] = OrderedDict()  # a window, and its expiry
        self._served: OrderedDict[tuple[bytes, str], str] = OrderedDict()  # by `_alias`
        self._listed = lru_cache(256)(window_of)
        self._nearest = lru_cache(256)(nearest)
        self._news = News()

    async def find(self, call: Incoming, config: Config, requested: Window | None) -> Window | None:
        """The window, or None if it is unknown or the request is bound to fail.

        `requested` is the request's own `Envelope.window`. A server may cap that, so it is asked even then.
        """
        url = call.request.url
        if not (requested and (load := call.route.form.load_call(url.host, url.path, call.body))):
            return await self._of_model(call, config)
        size = await self._loaded_size(call, requested, *load)
        if size is None:
            return None
        window = within(within(requested, size), config.window)
        if window.assumed_from and self._news.is_new(call.model):
            log.warning(assumption(call.model, window))
        return replace(window, compacts_at=config.compacts_at or 0)

    def is_guess(self, call: Incoming) -> bool:
        known = self._known.get((call.tenant, call.model))
        return known is not None and (known.guess or known.window is None)

    def served(self, call: Incoming, model: str) -> None:
        """Notes the model that a reply names, if the request's own name for it may tell too little."""
        alias = _alias(call)
        # On Azure, anyone can give a deployment the name of another model.
        if call.model and model != alias[1] and (call.route.cloud == "azure" or self.is_guess(call)):
            remember(self._served, alias, model[:200])

    def accepted(self, call: Incoming, tokens: int) -> None:
        if known := self._known.get((call.tenant, call.model)):
            known.accepted = max(known.accepted, tokens)

    def largest_accepted(self, call: Incoming) -> int:
        known = self._known.get((call.tenant, call.model))
        return known.accepted if known else 0

    def learn(self, call: Incoming, limit: int, rejection: Rejection) -> None:
        """Notes an overflow. `limit` is the one that it names, or else a guess from the request's size.

        It can only lower a window that is known, but it replaces one that was assumed.
        """
        if known := self._known.get((call.tenant, call.model)):
            old, known.guess = known.window or Window(10**12, 10**12), not rejection.limit
            size = old.size if rejection.input_only or known.guess else min(old.size, limit)
            known.window, known.learned = Window(size, min(old.input_limit, limit)), True
            value = json.dumps({"size": size, "input_limit": known.window.input_limit, "guess": known.guess})
            if self._lane:
                key, now = _stored_key(call), self._now()
                self._lane.submit(lambda store: store.learn_window(key, now, value.encode()), "write")

    async def _loaded_size(self, call: Incoming, requested: Window, load: Json, page: str) -> int | None:
        key, now = (call.tenant, call.model, requested), self._now()
        size, until = self._loaded.get(key, (0, now))
        if self._probe and not now < until <= now + _KEEP_LOADED:  # The clock may have been set back.
            url, headers = call.request.url, headers_for_own_calls(call.request.headers)
            body, field = inherited(call.body) | load, call.route.form.window_field
            stated = await ask_loaded(call.channel.fetch, url, headers, body, page, field)
            if stated is None and not size:
                return None
            size = stated or size
            remember(self._loaded, key, (size, now + (_KEEP_LOADED if stated else _LOAD_AGAIN)))
        return size

    async def _of_model(self, call: Incoming, config: Config) -> Window | None:
        known = await self._facts(call, config)
        if self._probe and not (config.window or known.learned or call.subscription):
            with suppress(httpx2.TransportError):  # The request itself will meet this error, and report it.
                await _ask(call, known, self._now())
        client = client_of(call.request.headers)
        rule = self.rules.get(client)
        believed = rule(call.model, call.request.headers) if rule else None  # by the client
        served = None if config.window else self._of_served(_alias(call), known)
        window = served or known.window
        if window is None:
            window = self._assume(call.model, known, believed and replace(believed, assumed_from=client))
        compacts_at = config.compacts_at or (believed.compacts_at if believed else 0)
        compacts_first = window and 0 < compacts_at < window.input_limit
        if client and compacts_first and self._news.is_new(client, compacts_at):
            log.info(Notice("notice.compacts_at", client=client, tokens=f"{compacts_at:,}"))
        return window and replace(window, compacts_at=compacts_at)

    async def _facts(self, call: Incoming, config: Config) -> _ModelFacts:
        key, now = (call.tenant, call.model), self._now()
        known = self._known.get(key)
        if known is None or abs(now - known.made_at) >= _KEEP:  # The clock may have been set back.
            accepted = known.accepted if known else 0
            known = _ModelFacts(window_of(call.model, config.window), now, accepted=accepted)
            remember(self._known, key, known)
        elif known.window:
            return known
        if self._store_client and self._lane:  # Another replica may have learned it from an overflow.
            stored_key, since = _stored_key(call), now - _KEEP
            reading = self._store_client.read(self._lane, lambda store: store.window(stored_key, since))
            if stored := await call.channel.wait(reading):
                known.made_at, found = stored[0], json.loads(stored[1])
                new = Window(found["size"], found["input_limit"])
                old = known.window or new
                known.window = Window(min(old.size, new.size), min(old.input_limit, new.input_limit))
                known.guess, known.learned = found["guess"], True
        return known

    def _of_served(self, alias: tuple[bytes, str], known: _ModelFacts) -> Window | None:
        """The listed window of the model that answered last, unless the server has shown another."""
        if known.learned or known.stated or not (model := self._served.get(alias)):
            return None
        window = self._listed(model)
        if window is None or window.input_limit < known.accepted:
            return None
        if window != known.window and self._news.is_new(alias[1], "served", model):
            names = {"name": one_line(alias[1], 100), "model": one_line(model, 100)}
            log.info(Notice("notice.served", tokens=f"{window.size:,}", **names))
        return window

    def _assume(self, model: str, known: _ModelFacts, believed: Window | None) -> Window | None:
        """The family's window or else the client's, unless the provider has taken a larger prompt."""
        offered = (self._nearest(model), believed)
        window = next((one for one in offered if one and one.input_limit >= known.accepted), None)
        if self._news.is_new(model, window and window.assumed_from):
            unknown = Notice("notice.unknown_window", model=one_line(model, 100))
            log.warning(assumption(model, window) if window else unknown)
        return window


async def _ask(call: Incoming, known: _ModelFacts, now: float) -> None:
    request, model, fetch = call.request, call.model, call.channel.fetch
    hosted = is_hosted(request.url.host, model)
    if hosted and known.window is None and not known.provider_asked:
        try:
            known.window = await ask_provider(fetch, request, headers_for_own_calls(request.headers), model)
            known.stated = known.window is not None
        finally:
            known.provider_asked = True
    if (known.window is None or not hosted) and now >= known.ask_at:
        url, headers = request.url.copy_remove_param("alt"), headers_for_own_calls(request.headers)
        try:
            if stated := await ask_window(fetch, url, headers, model):
                known.window, known.ask_at, known.stated = Window(stated, stated), math.inf, True
        finally:
            known.ask_at = max(known.ask_at, now + _ASK_AGAIN)


def _alias(call: Incoming) -> tuple[bytes, str]:
    """A caller, whatever its token, and its own name for a model, such as a deployment."""
    return call.token_subject or call.tenant, call.route.deployment or call.model


def _stored_key(call: Incoming) -> bytes:
    return call.tenant + ascii(call.model).encode()
