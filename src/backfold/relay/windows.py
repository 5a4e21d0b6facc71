"""Each model's window: as configured, listed, stated by a local server, or learned from an overflow."""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

import httpx2

from backfold.core.text import one_line
from backfold.formats.models import Window, window_of
from backfold.relay.upstream import ask_window, is_local
from backfold.relay.wire import Wire

log = logging.getLogger("backfold")

_ASK_AGAIN = 60  # seconds; Ollama can only tell once the model is loaded
_MOST = 10_000


@dataclass(slots=True)
class _Known:
    window: Window | None
    asked_at: float | None = None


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
        if known is None:
            known = self._known[tenant, model] = _Known(Window(given, given) if given else window_of(model))
            if len(self._known) > _MOST:
                self._known.popitem(last=False)
        due = known.asked_at is None or now - known.asked_at >= _ASK_AGAIN
        if known.window is None and due and is_local(request.url.host):
            known.window = await ask_window(wire, request, model) or known.window
            known.asked_at = now
        if known.window is None and model not in self._warned and len(self._warned) < _MOST:
            self._warned.add(model)
            log.warning(
                "The window of model %r is unknown, so its requests pass through until one overflows. "
                "Set a window to avoid that.",
                one_line(model, 100),
            )
        return known.window

    def learn(self, tenant: Hashable, model: str, limit: int, *, input_only: bool) -> None:
        known = self._known.setdefault((tenant, model), _Known(None))
        old = known.window or Window(10**12, 10**12)
        known.window = Window(old.size if input_only else min(old.size, limit), min(old.input_limit, limit))
