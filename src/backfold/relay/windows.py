"""Each model's window: as configured, listed, stated by a local server, or learned from an overflow."""

from __future__ import annotations

import json
import logging
import math
import re
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass

import httpx2

from backfold.core.text import one_line
from backfold.formats.models import Window, window_of
from backfold.formats.rejections import Rejection
from backfold.models.windows import ask_window
from backfold.relay.channel import Channel
from backfold.relay.upstream import credentials
from backfold.stores.client import StoreClient

log = logging.getLogger("backfold")

_ASK_AGAIN = 60  # seconds; Ollama can only tell once the model is loaded
_KEEP = 3600  # seconds; a server may have been restarted with a larger context
_HOSTED_ONLY = re.compile(r"claude|gemini|gpt-\d|\bo\d")  # behind a local address, these mean a gateway
_MOST = 10_000


@dataclass(slots=True)
class _Known:
    window: Window | None
    made_at: float
    ask_at: float = -math.inf  # when the upstream may be asked next
    guess: bool = False
    learned: bool = False


class Windows:
    """Kept per tenant, since limits differ between accounts. Without `probe`, no upstream is asked."""

    def __init__(self, store_client: StoreClient | None, *, probe: bool = True) -> None:
        self._probe = probe
        self._store_client = store_client
        self._lane = store_client and store_client.lane()
        self._known: OrderedDict[tuple[bytes, str], _Known] = OrderedDict()
        self._warned: set[str] = set()

    async def find(
        self,
        tenant: bytes,
        model: str,
        given: int | None,
        channel: Channel,
        request: httpx2.Request,
        now: float,
    ) -> Window | None:
        known = self._known.get((tenant, model))
        fresh = known is None or now - known.made_at >= _KEEP
        if known is None or fresh:
            known = self._known[tenant, model] = _Known(
                Window(given, given) if given else window_of(model), now
            )
            if len(self._known) > _MOST:
                self._known.popitem(last=False)
        if fresh or known.window is None:  # Another replica may have learned it from an overflow.
            await self._recall(tenant, model, known, channel, now)
        unsure = known.window is None or not (given or _HOSTED_ONLY.search(model))
        if self._probe and unsure and not known.learned and now >= known.ask_at:
            headers = {name: value for name, value in credentials(request) if name in request.headers}
            with suppress(httpx2.TransportError):  # The request itself will meet this error, and report it.
                if stated := await ask_window(channel.fetch, request.url, headers, model):
                    known.window, known.ask_at = Window(stated, stated), math.inf
            known.ask_at = max(known.ask_at, now + _ASK_AGAIN)
        if known.window is None and model not in self._warned and len(self._warned) < _MOST:
            self._warned.add(model)
            log.warning(
                "The window of model %r is unknown, so its requests pass through until one overflows. "
                "Set a window to avoid that.",
                one_line(model, 100),
            )
        return known.window

    def is_guess(self, tenant: bytes, model: str) -> bool:
        known = self._known.get((tenant, model))
        return known is not None and known.guess

    def learn(self, tenant: bytes, model: str, limit: int, rejection: Rejection, now: float) -> None:
        """`limit` is the rejection's own, or else a guess from the request's size."""
        if known := self._known.get((tenant, model)):
            old, known.guess = known.window or Window(10**12, 10**12), not rejection.limit
            size = old.size if rejection.input_only or known.guess else min(old.size, limit)
            known.window = Window(size, min(old.input_limit, limit))
            value = json.dumps({"size": size, "input_limit": known.window.input_limit, "guess": known.guess})
            if self._lane:
                key = _key(tenant, model)
                self._lane.submit(lambda store: store.learn_window(key, now, value.encode()), writes=True)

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


def _key(tenant: bytes, model: str) -> bytes:
    return tenant + ascii(model).encode()
