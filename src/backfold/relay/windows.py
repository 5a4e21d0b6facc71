"""Each model's window: as configured, listed, stated by a local server, or learned from an overflow."""

from __future__ import annotations

import logging
import math
import re
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

import httpx2

from backfold.core.text import one_line
from backfold.formats.models import Window, window_of
from backfold.formats.rejections import Rejection
from backfold.relay.upstream import ask_window, is_local
from backfold.relay.wire import Wire

log = logging.getLogger("backfold")

_ASK_AGAIN = 60  # seconds; Ollama can only tell once the model is loaded
_KEEP = 3600  # seconds; a server may have been restarted with a larger context
_HOSTED_ONLY = re.compile(r"claude|gemini|gpt-\d|\bo\d")  # behind a local address, these mean a gateway
_MOST = 10_000


@dataclass(slots=True)
class _Known:
    window: Window | None
    made_at: float
    asked_at: float | None = None
    guess: bool = False


class Windows:
    """Kept per tenant, since limits differ between accounts."""

    def __init__(self) -> None:
        self._known: OrderedDict[tuple[Hashable, str], _Known] = OrderedDict()
        self._warned: set[str] = set()

    def get(self, tenant: Hashable, model: str) -> Window | None:
        known = self._known.get((tenant, model))
        return known.window if known else None

    async def find(
        self, tenant: Hashable, model: str, given: int | None, wire: Wire, request: httpx2.Request, now: float
    ) -> Window | None:
        known = self._known.get((tenant, model))
        if known is None or now - known.made_at >= _KEEP:
            known = self._known[tenant, model] = _Known(
                Window(given, given) if given else window_of(model), now
            )
            if len(self._known) > _MOST:
                self._known.popitem(last=False)
        # A local server often runs a listed model with far less than the table says.
        unsure = known.window is None or not (given or _HOSTED_ONLY.search(model))
        if (
            unsure
            and (known.asked_at is None or now - known.asked_at >= _ASK_AGAIN)
            and is_local(request.url.host)
        ):
            stated = await ask_window(wire, request, model)
            known.window, known.asked_at = stated or known.window, math.inf if stated else now
        if known.window is None and model not in self._warned and len(self._warned) < _MOST:
            self._warned.add(model)
            log.warning(
                "The window of model %r is unknown, so its requests pass through until one overflows. "
                "Set a window to avoid that.",
                one_line(model, 100),
            )
        return known.window

    def is_guess(self, tenant: Hashable, model: str) -> bool:
        known = self._known.get((tenant, model))
        return known is not None and known.guess

    def learn(self, tenant: Hashable, model: str, limit: int, rejection: Rejection) -> None:
        """`limit` is the rejection's own, or else a guess from the request's size."""
        if known := self._known.get((tenant, model)):
            old, known.guess = known.window or Window(10**12, 10**12), not rejection.limit
            size = old.size if rejection.input_only or known.guess else min(old.size, limit)
            known.window = Window(size, min(old.input_limit, limit))
