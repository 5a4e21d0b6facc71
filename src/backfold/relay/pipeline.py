"""The relay: whether a request is passed on, refused, or read for an exchange."""

from __future__ import annotations

import re
import threading
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

import httpx2

from backfold import providers
from backfold.core.events import Event
from backfold.core.feedback import Sent
from backfold.errors import NestingError, SettingError
from backfold.providers.base import Route
from backfold.providers.plain import Json
from backfold.relay import accounts, bodies, naming
from backfold.relay.bodies import HEADER, answer, read_body, with_body
from backfold.relay.channel import Channel
from backfold.relay.exchange import Exchange
from backfold.relay.incoming import Incoming
from backfold.relay.seen import Notices, Origins
from backfold.relay.settings import Settings
from backfold.relay.windows import Windows
from backfold.session.config import Runtime
from backfold.session.driver import Driver
from backfold.session.jobs import JobQueue
from backfold.session.pool import Pool
from backfold.store.scope import LOCAL, Scope
from backfold.store.store import Totals
from backfold.waiting import Waits, aside

if TYPE_CHECKING:
    from backfold.watch.metrics import Metrics


class Relay:
    def __init__(self, settings: Settings, pool: Pool | None = None) -> None:
        """`pool` is an application's own. Its names then hold whatever the credential, and it stays open."""
        self.settings = settings
        self._is_lent = pool is not None
        if pool is None:
            queue = JobQueue(settings.max_summaries)
            runtime = Runtime.open(
                settings.default,
                queue=queue,
                on_summary=self._timed,
                on_totals=self._add_up,
                saves_behind=True,
            )
            pool = Pool(runtime, settings.forget_after)
        self.pool, self.store_client, self.clock = pool, pool.runtime.store_client, pool.runtime.clock
        self.windows = Windows(self.store_client, self.now, probe=not settings.shadow)
        self.notices, self._origins = Notices(self.now), Origins(self.now)
        self.totals: Counter[str] = Counter()  # requests, and their outcomes and events by kind
        self.tokens = Totals()  # of all conversations, as the page counts them
        self.compacting: str | None = None  # the client, if it compacts by itself
        self._adding = threading.Lock()
        self.metrics: Metrics | None = None  # only the proxy has any
        self.on_sent: Callable[[httpx2.Headers, Json, Sent | None, Driver | None], None] | None = None
        # Set where all requests are one person's, as a coding agent's are. It outlasts their credentials.
        self.local_owner = ""

    def now(self) -> float:
        return self.clock.now()

    def close(self) -> Waits[None]:
        if not self._is_lent:
            yield from self.pool.close()

    async def handle(
        self, request: httpx2.Request, channel: Channel, route: Route | None = None
    ) -> httpx2.Response:
        """The response, with its body unread. `route` is for a front that knows more than the path tells."""
        route = route or providers.route(request.method, request.url.path, request.url.params)
        if route is None and (api := providers.unread_api(request.method, request.url.path)):
            self.notices.passed_on("unread_route", api)
        if accounts.is_signed(request):  # The signature covers the headers too, so even ours stay.
            if route is None:
                return await channel.send(request)
            self.notices.passed_on("signed")
            return await self._passed(request, channel)
        try:
            request, id, owner = naming.taken_from(request)
        except SettingError as error:
            message = f"backfold: {error}"
            said = route.error(400, message) if route else {"error": {"message": message}}
            return answer(request, 400, said)
        if route is None:
            return await channel.send(request)
        raw = b""
        try:
            raw = await read_body(request, channel)
            encoding = request.headers.get("content-encoding", "").strip().lower()
            heavy = bool(channel.loop) and len(raw) > (bodies.LIGHT_PACKED if encoding else bodies.LIGHT)
            body, size = await channel.wait(aside(lambda: bodies.request_of(raw, encoding), heavy=heavy))
            if self._is_conversation(route, body):
                header = self.settings.tenant_header
                whose = accounts.tenant(request, header), accounts.token_subject(request, header)
                call = Incoming(request, channel, route, raw, body, size, *whose)
                return await self._exchange(call, id, owner)
        except (bodies.TooLargeError, NestingError) as error:
            if not (self.settings.shadow and raw):
                status = 400 if isinstance(error, NestingError) else 413
                return answer(request, status, route.error(status, f"backfold: {error}"))
        return await channel.send(with_body(request, raw))

    def _is_conversation(self, route: Route, body: object) -> bool:
        if not isinstance(body, dict):  # The provider will report what is wrong with it.
            self.notices.once("notice.unread_json", format=route.form.name)
            return False
        if route.is_foreign(body):
            if "messages" in body:  # Other bodies ask for an embedding or a picture.
                self.notices.passed_on("unread_route", "InvokeModel")
            return False
        return route.form.needs_messages or bool(body.get(route.form.list_field))

    async def _exchange(self, call: Incoming, id: str, owner: str) -> httpx2.Response:
        scope = self._scope(call.tenant, id, owner)
        exchange = Exchange(call, scope, self.settings, self.pool, self.windows, self.notices, self._origins)
        try:
            response = await exchange.run()
        finally:  # also when the client hangs up, or the upstream does not answer
            if self.metrics:
                self.metrics.request(exchange.outcome, exchange.events, exchange.tokens, exchange.waited)
        self.totals.update(["requests", exchange.outcome, *(event.kind for event in exchange.events)])
        if any(map(_refuses_for_good, exchange.events)):
            self.notices.once("notice.summaries_refused")
        if self.on_sent:
            driver = exchange.found[0] if exchange.found else None
            self.on_sent(call.request.headers, call.body, exchange.sent, driver)
        return response

    def _scope(self, tenant: bytes, id: str, owner: str) -> Scope:
        shadow = self.settings.shadow
        if self.local_owner and not (id or owner):
            return Scope(LOCAL, shadow=shadow, owner=self.local_owner)
        if id and not shadow:
            return Scope.named(id, owner, None if self._is_lent else tenant)
        return Scope(tenant, shadow=shadow, owner=owner)

    async def _passed(self, request: httpx2.Request, channel: Channel) -> httpx2.Response:
        self.totals.update(["requests", "passed"])
        if self.metrics:
            self.metrics.request("passed", [], None, 0.0)
        response = await channel.send(request)
        response.headers[HEADER] = "passed"
        return response

    def _add_up(self, more: Totals, compacting: str | None) -> None:
        with self._adding:
            self.tokens = self.tokens.plus(more)
            if compacting is not None:
                self.compacting = compacting

    def _timed(self, seconds: float, written: bool) -> None:
        if self.metrics:
            self.metrics.summary(seconds, written=written)


def _refuses_for_good(event: Event) -> bool:
    """Whether waiting is unlikely to bring summaries back."""
    is_denied = event.reason == "error" and re.match(r"HTTP 40[0-5]", event.detail or "")
    return bool(is_denied) or (event.reason or "").startswith("circuit_breaker")
