"""What all the requests through one relay share: its pool, its windows, and what it has seen and said."""

from __future__ import annotations

import logging
import re
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import httpx2

from backfold.clients import client_of
from backfold.clients.client import Headers
from backfold.core.feedback import Sent
from backfold.phrases import Notice
from backfold.providers.message import Envelope
from backfold.providers.plain import Json
from backfold.relay.settings import Settings
from backfold.relay.windows import Windows
from backfold.session.config import Runtime
from backfold.session.driver import Driver
from backfold.session.jobs import JobQueue
from backfold.session.pool import Pool
from backfold.store.scope import Scope
from backfold.text import one_line
from backfold.waiting import Waits

if TYPE_CHECKING:
    from backfold.watch.metrics import Metrics


log = logging.getLogger("backfold")

_MOST_PROBLEMS = 100
_BESIDE = 600  # seconds
_TENANTS = 10_000
_OPENING = 3  # messages
_LOCAL = b"local"  # the tenant of a `local_owner`


class Passed(NamedTuple):
    """Requests that went on as they came."""

    cause: str  # names a phrase
    subject: str  # such as the model
    requests: int
    last_at: float


class Notices:
    """Warnings about what the relay passes on without acting. Each is given once."""

    def __init__(self) -> None:
        self.passed: dict[tuple[str, str], Passed] = {}
        self._said: set[object] = set()
        self._problems: set[tuple[str, str]] = set()

    def count(self, cause: str, subject: str, now: float) -> None:
        """For the live page, where nothing else would show them."""
        key = cause, one_line(subject, 100)
        if (known := self.passed.get(key)) or len(self.passed) < _MOST_PROBLEMS:
            self.passed[key] = Passed(*key, known.requests + 1 if known else 1, now)

    def passed_on(self, cause: str, now: float, api: str = "") -> None:
        """Says why once, and counts every time."""
        self.once(f"notice.{cause}", api=api)
        self.count(cause, api, now)

    def solved(self, cause: str, subject: str) -> None:
        if self.passed:
            self.passed.pop((cause, one_line(subject, 100)), None)

    def once(self, key: str, **facts: str) -> None:
        if (news := (key, *facts.values())) not in self._said:
            self._said.add(news)
            log.warning(Notice(key, **facts))

    def unread_body(self, format: str, problem: str) -> None:
        """Problems that differ only in a position, or in a value that they quote, count as one."""
        kind = format, re.sub(r"""\d+|["'].*["']""", "", one_line(problem))
        if kind not in self._problems and len(self._problems) < _MOST_PROBLEMS:
            self._problems.add(kind)
            log.warning(Notice("notice.unread_body", format=format, problem=one_line(problem)))


class Origins:
    """Tells which client sent a request, and whether that is only an errand beside an agent's work."""

    def __init__(self) -> None:
        self._working: OrderedDict[bytes, tuple[tuple[str, bool], float]] = OrderedDict()  # by tenant

    def of(
        self, tenant: bytes, headers: Headers, envelope: Envelope, messages: int, now: float
    ) -> tuple[str, bool]:
        """The client's name, and whether it is an errand.

        An errand has no tools. It comes from a coding agent, or differs from what its sender is doing.
        """
        agent, shape = client_of(headers), (envelope.model[:200], bool(envelope.tools))
        usual, at = self._working.get(tenant, (shape, now))
        side = not envelope.tools and bool(agent or (usual != shape and now - at < _BESIDE))
        if envelope.tools or (messages > _OPENING and not side):
            self._working[tenant] = shape, now
            self._working.move_to_end(tenant)
            if len(self._working) > _TENANTS:
                self._working.popitem(last=False)
        return agent or one_line(headers.get("user-agent", "").partition(" ")[0], 40), side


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
