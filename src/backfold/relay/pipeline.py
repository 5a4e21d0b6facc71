"""The relay: whether a request is passed on, refused, or read for an exchange."""

from __future__ import annotations

import httpx2

from backfold import providers
from backfold.errors import NestingError, SettingError
from backfold.providers.base import Route, model_of
from backfold.providers.plain import Json
from backfold.relay import accounts, bodies, naming
from backfold.relay.bodies import HEADER, answer, read_body, with_body
from backfold.relay.channel import Channel
from backfold.relay.common import Common
from backfold.relay.exchange import Exchange
from backfold.relay.logins import subscription
from backfold.waiting import aside


class Relay(Common):
    async def handle(
        self, request: httpx2.Request, channel: Channel, route: Route | None = None
    ) -> httpx2.Response:
        """The response, with its body unread. `route` is for a front that knows more than the path tells."""
        route = route or providers.route(request.method, request.url.path, request.url.params)
        if route is None and (api := providers.unread_api(request.method, request.url.path)):
            self.notices.passed_on("unread_route", self.now(), api)
        if accounts.is_signed(request):  # The signature covers the headers too, so even ours stay.
            if route is None:
                return await channel.send(request)
            self.notices.passed_on("signed", self.now())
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
            if not isinstance(body, dict):  # The provider will report what is wrong with it.
                self.notices.once("notice.unread_json", format=route.form.name)
                return await channel.send(with_body(request, raw))
            if route.form.is_empty(body):
                return await channel.send(with_body(request, raw))
            if route.is_foreign(body):
                if "messages" in body:  # Other bodies ask for an embedding or a picture.
                    self.notices.passed_on("unread_route", self.now(), "InvokeModel")
                return await channel.send(with_body(request, raw))
            self._tell_of_subscription(request, route, body)
            return await Exchange(self, channel, request, route, raw, body, size, (id, owner)).run()
        except (bodies.TooLargeError, NestingError) as error:
            if self.settings.shadow and raw:
                return await channel.send(with_body(request, raw))
            status = 400 if isinstance(error, NestingError) else 413
            return answer(request, status, route.error(status, f"backfold: {error}"))

    def _tell_of_subscription(self, request: httpx2.Request, route: Route, body: Json) -> None:
        chosen = self.settings.of(route.model or model_of(body)).summarizer
        if chosen is None and not self.settings.shadow and (name := subscription(request, route)):
            self.notices.once("notice.subscription", name=name)

    async def _passed(self, request: httpx2.Request, channel: Channel) -> httpx2.Response:
        self.totals.update(["requests", "passed"])
        if self.metrics:
            self.metrics.request("passed", [], None, 0.0)
        response = await channel.send(request)
        response.headers[HEADER] = "passed"
        return response
