"""What all the requests through one relay share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

import httpx2

from backfold.core.feedback import Sent
from backfold.providers.plain import Json
from backfold.relay.notices import Notices
from backfold.relay.origins import Origins
from backfold.relay.settings import Settings
from backfold.relay.windows import Windows
from backfold.session.config import Runtime
from backfold.session.driver import Driver
from backfold.session.jobs import JobQueue
from backfold.session.pool import Pool
from backfold.store.scope import Scope
from backfold.waiting import Waits

if TYPE_CHECKING:
    from backfold.watch.metrics import Metrics

_LOCAL = b"local"  # the tenant of a `local_owner`


class Common:
    def __init__(self, settings: Settings, pool: Pool | None = None) -> None:
        """`pool` is an application's own. Its names then hold whatever the credential, and it stays open."""
        self.settings = settings
        self.is_lent = pool is not None
        self.pool = pool or self._new_pool()
        self.store_client, self.clock = self.pool.runtime.store_client, self.pool.runtime.clock
        self.windows = Windows(self.store_client, probe=not settings.shadow)
        self.totals: Counter[str] = Counter()  # requests, tokens, and events by kind
        self.metrics: Metrics | None = None  # only the proxy has any
        self.on_sent: Callable[[httpx2.Headers, Json, Sent | None, Driver | None], None] | None = None
        # Set where all requests are one person's, as a coding agent's are. It outlasts their credentials.
        self.local_owner = ""
        self.notices = Notices()
        self.origins = Origins()

    def now(self) -> float:
        return self.clock.now()

    def close(self) -> Waits[None]:
        if not self.is_lent:
            yield from self.pool.close()

    def scope(self, tenant: bytes, id: str, owner: str) -> Scope:
        shadow = self.settings.shadow
        if self.local_owner and not (id or owner):
            return Scope(_LOCAL, shadow=shadow, owner=self.local_owner)
        if id and not shadow:
            return Scope.named(id, owner, None if self.is_lent else tenant)
        return Scope(tenant, shadow=shadow, owner=owner)

    def _new_pool(self) -> Pool:
        settings, queue = self.settings, JobQueue(self.settings.max_summaries)
        runtime = Runtime.open(settings.default, queue=queue, on_summary=self._summarized, saves_behind=True)
        return Pool(runtime, settings.forget_after)

    def _summarized(self, seconds: float, written: bool) -> None:
        if self.metrics:
            self.metrics.summary(seconds, written=written)
