"""The window with which Ollama loads a model, which is its server's setting and not the model's."""

from __future__ import annotations

import logging
from collections import OrderedDict
from dataclasses import replace

import httpx2

from backfold.providers import OLLAMA
from backfold.providers.calling.lookup import assumption, within
from backfold.providers.inheritance import inherited
from backfold.providers.message import Envelope
from backfold.providers.models import Window
from backfold.providers.plain import Json
from backfold.providers.routes import stated_window
from backfold.providers.turns.base import as_object
from backfold.relay import bodies
from backfold.relay.channel import Channel
from backfold.relay.upstream import headers_for_own_calls
from backfold.session.config import Config

log = logging.getLogger("backfold")

_KEEP = 300  # seconds; the server may have been restarted with another default
_ASK_AGAIN = 10  # seconds, after a question that got no answer
_MOST = 10_000
_TIMEOUT = httpx2.Timeout(300, connect=10)  # loading a large model takes minutes


def runs_models_itself(url: httpx2.URL) -> bool:
    """Ollama's own cloud loads nothing on demand, and gives each model its whole window."""
    return not f".{url.host}".endswith(".ollama.com")


class LoadedWindows:
    """Without `probe`, no upstream is asked."""

    def __init__(self, *, probe: bool) -> None:
        self._probe = probe
        self._known: OrderedDict[tuple[bytes, str, Window], tuple[int, float]] = OrderedDict()
        self._told: set[str] = set()

    async def find(
        self,
        tenant: bytes,
        envelope: Envelope,
        body: Json,
        channel: Channel,
        like: httpx2.Request,
        now: float,
    ) -> Window | None:
        """None if the request is bound to fail. The server may cap `num_ctx`, so it is always asked."""
        assert envelope.window
        asked, key = envelope.window, (tenant, envelope.model, envelope.window)
        size, until = self._known.get(key, (0, now))
        if self._probe and not now < until <= now + _KEEP:  # the clock may have been set back
            stated = await _loaded(envelope.model, body, channel, like)
            if stated is None and not size:
                return None
            size = stated or size
            self._known[key] = size, now + (_KEEP if stated else _ASK_AGAIN)
            if len(self._known) > _MOST:
                self._known.popitem(last=False)
        return within(asked, size)

    def within(self, model: str, served: Window, settings: Config) -> Window:
        window = within(served, settings.window)
        if window.assumed_from and model not in self._told and len(self._told) < _MOST:
            self._told.add(model)
            log.warning(assumption(model, window))
        return replace(window, compacts_at=settings.compacts_at or 0)


async def _loaded(model: str, body: Json, channel: Channel, like: httpx2.Request) -> int | None:
    """Loads the model as the request is about to, and reads its window. 0 if the server does not say.

    None if the server is down or lacks the model. The list of loaded models alone would not do, since another
    caller may have loaded this one with other options.
    """
    headers = headers_for_own_calls(like.headers)
    settings = inherited(body) | OLLAMA.settings_for_summaries(body, model)
    settings.pop("keep_alive", None)  # with 0, a request with no messages unloads the model
    content = bodies.dumps(settings | {"model": model, "messages": [], "stream": False})
    listing = like.url.copy_with(path=like.url.path.removesuffix("chat") + "ps")
    options = {"timeout": _TIMEOUT.as_dict()}
    typed = headers | {b"content-type": b"application/json"}
    try:
        load = httpx2.Request("POST", like.url, headers=typed, content=content, extensions=options)
        if not (loading := await channel.fetch(load)).is_success:
            return None if loading.status_code == 404 else 0
        page = await channel.fetch(httpx2.Request("GET", listing, headers=headers, extensions=options))
    except httpx2.RequestError as error:
        return None if isinstance(error, httpx2.ConnectError) else 0
    return stated_window(as_object(page.content), "context_length", model)
