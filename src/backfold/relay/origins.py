"""Which client sent a request, and whether it is only an errand beside an agent's work."""

from __future__ import annotations

from collections import OrderedDict

from backfold.clients import client_of
from backfold.clients.client import Headers
from backfold.providers.message import Envelope
from backfold.store.journal import Origin
from backfold.text import one_line

_BESIDE = 600  # seconds
_TENANTS = 10_000
_OPENING = 3  # messages


class Origins:
    def __init__(self) -> None:
        self._working: OrderedDict[bytes, tuple[tuple[str, bool], float]] = OrderedDict()  # by tenant

    def of(self, tenant: bytes, headers: Headers, envelope: Envelope, messages: int, now: float) -> Origin:
        """An errand has no tools. It comes from a coding agent, or differs from what its sender is doing."""
        agent, shape = client_of(headers), (envelope.model[:200], bool(envelope.tools))
        usual, at = self._working.get(tenant, (shape, now))
        side = not envelope.tools and bool(agent or (usual != shape and now - at < _BESIDE))
        if envelope.tools or (messages > _OPENING and not side):
            self._working[tenant] = shape, now
            self._working.move_to_end(tenant)
            if len(self._working) > _TENANTS:
                self._working.popitem(last=False)
        return Origin(agent or one_line(headers.get("user-agent", "").partition(" ")[0], 40), side)
