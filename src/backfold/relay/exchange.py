"""One request that was read: prepare its view, send that, and resend once if that helps."""

from __future__ import annotations

import logging
import time
from asyncio import CancelledError
from functools import partial
from urllib.parse import quote

import httpx2

from backfold import providers
from backfold.core.events import CompressionError, Event
from backfold.core.feedback import Sent
from backfold.core.turn import Turn
from backfold.errors import InvalidRequestError, NestingError
from backfold.providers.base import Route
from backfold.providers.message import Part
from backfold.providers.plain import Json, decode_json, encode_json
from backfold.providers.rejections import Rejection
from backfold.providers.replies import Usage
from backfold.relay import accounts, bodies, upstream
from backfold.relay.bodies import HEADER, refusal, with_body
from backfold.relay.channel import Channel, Relayed
from backfold.relay.common import Common
from backfold.relay.tap import Tap
from backfold.relay.windows import Alias, WindowQuestion
from backfold.session.driver import Driver
from backfold.session.pool import Caller
from backfold.summarizers.model import is_own_model
from backfold.transcript.request import Request

log = logging.getLogger("backfold")

# A stream's empty opening events are held back this long at most, in case an overflow error follows them.
HOLD_SECONDS = 2.0
_LEAST_GUESS = 2_000  # tokens; a smaller request overflowed for another reason
_HOLD_BYTES = 1 << 20


class Exchange:
    def __init__(
        self,
        relay: Common,
        channel: Channel,
        request: httpx2.Request,
        route: Route,
        raw: bytes,
        body: Json,
        size: int,
        names: tuple[str, str],
    ) -> None:
        self.relay = relay
        self.channel = channel
        self.request = request
        self.route = route
        self.raw = raw
        self.body = body
        self.size = size
        self.shadow = relay.settings.shadow
        self.tenant = accounts.tenant(request, relay.settings.tenant_header)
        self.token_subject = accounts.token_subject(request, relay.settings.tenant_header)
        self.scope = relay.scope(self.tenant, *names)
        self.fold_due = False
        self.model = ""
        self.found: tuple[Driver, Turn] | None = None
        self.sent: Sent | None = None
        self.tag = 0  # of the turn that the next answer is about
        self.events: list[Event] = []
        self.outcome = "passed"
        self.tokens: tuple[int, int] | None = None  # of the request, and of its view
        self.waited = 0.0
        self.unknown_window = False
        self.may_help = False
        self.overflowed = False
        self.stale_thinking = False  # the provider says that it was made over another history

    async def run(self) -> httpx2.Response:
        try:
            first = await self._prepare()
            strict = self._strict(first)
            response = await self._send(strict or first, hold=not self.shadow)
            if self.may_help or (strict and self.overflowed):  # an error that we asked for stays with us
                try:
                    second = await self._second() if self.may_help else first
                except BaseException:
                    await self._close(response)
                    raise
                if second != (strict or first):
                    await self._close(response)
                    response = await self._send(second, hold=False)
        except CompressionError as error:
            self.outcome = "refused"
            self._note_answer(given=False)
            response = refusal(self.request, self.route, self.body, error.event, self.model)
        except BaseException:
            self._note_answer(given=False)
            raise
        finally:  # also when the client hangs up, or the upstream does not answer
            if self.relay.metrics:
                self.relay.metrics.request(self.outcome, self.events, self.tokens, self.waited)
        self._tell(response)
        return response

    def _strict(self, view: bytes | None) -> bytes | None:
        """The body for a first try, if our count may be low enough for the server to cut the view down."""
        fields, sent = self.route.form.strictness(self.body), self.sent
        if self.shadow or not (fields and sent and 2 * sent.tokens > sent.layout.limits.budget_tokens):
            return None
        return encode_json((decode_json(view) if view else self.body) | fields)

    async def _second(self) -> bytes | None:
        """The body to resend."""
        if self.sent or not self.stale_thinking:
            return await self._prepare()
        # No view was prepared, and thinking that was made over a fold does not fit the original.
        if (bare := self.route.form.without_thinking(self.route.request(self.body))) is None:
            return None
        self.outcome = "rewritten"
        return encode_json(self.route.body(self.body, bare))

    async def _prepare(self) -> bytes | None:
        """The body to send, or None for the original."""
        self.sent, self.tokens, self.outcome = None, None, "passed"
        self.tag = 0
        try:
            return await self._view()
        except NestingError:
            if not self.shadow:
                raise
        except CompressionError:
            # If the window was only guessed, the request is forwarded and the provider decides.
            if not (
                self.shadow or self.unknown_window or self.relay.windows.is_guess(self.tenant, self.model)
            ):
                raise
        except InvalidRequestError as error:
            self.relay.notices.unread_body(self.route.form.name, str(error))
            self.relay.notices.count("unread_body", self.route.form.name, self.relay.now())
        except Exception:
            log.exception("A fault in backfold; the original request is forwarded")
            self.relay.notices.count("fault", "", self.relay.now())
        self.sent = None
        return None

    async def _view(self) -> bytes | None:
        relay, form = self.relay, self.route.form
        request = self.route.request(self.body)
        body, messages = providers.unpack(request, form)
        envelope = form.envelope(body or {})
        if envelope.server_held:
            relay.notices.passed_on("server_held", relay.now())
            return None
        self.model, settings, now = envelope.model, relay.settings.of(envelope.model), relay.now()
        asked = WindowQuestion(
            self.tenant,
            self._alias,
            settings,
            self.channel,
            self.request,
            self.route,
            self.body,
            envelope,
            now,
        )
        window = await relay.windows.find(asked)
        self.unknown_window = window is None or bool(window.assumed_from)
        if window is None:
            relay.notices.count("unknown_window", self.model, now)
            return None
        relay.notices.solved("unknown_window", self.model)
        summarizer = None  # a shadow makes no calls, and so uses the digest
        if not self.shadow:
            summarizer = upstream.summarizer_for(
                settings, self.channel, self.request, self.route, self.body, self.model
            )
        client, errand = relay.origins.of(self.tenant, self.request.headers, envelope, len(messages), now)
        try:
            driver, turn = self.found = self.found or await self._find(request)  # a resend keeps its own
            turn.policy, turn.window, turn.loop = settings.policy, window, self.channel.loop
            turn.summarizer, turn.client, turn.errand = summarizer, client, errand
            turn.own_model = not settings.summarizer_url and is_own_model(summarizer, form, self.model)
            try:
                view, sent = await self.channel.wait(driver.take(turn))
            finally:
                self.events += turn.events
                self.waited += turn.waited
                self.tag = turn.tag
        except CancelledError:
            self.outcome = "hung_up"
            raise
        self.sent, self.tokens = sent, (sent.original_tokens, view.tokens)
        self.fold_due = view.fold_due
        self.outcome = "rewritten" if sent.rewritten else "unchanged"
        if self.shadow or not sent.rewritten:
            return None
        return encode_json(self.route.body(self.body, view.request))

    async def _find(self, request: object) -> tuple[Driver, Turn]:
        by_credential = self.scope.tenant == self.tenant
        subject = self.token_subject if by_credential else None
        on_loop = bool(self.channel.loop)
        caller = Caller(self.scope, self.route.form, self.size, on_loop=on_loop, token_subject=subject)
        return await self.channel.wait(self.relay.pool.find(caller, request))

    async def _send(self, body: bytes | None, *, hold: bool) -> httpx2.Response:
        request = with_body(self.request, self.raw if body is None else body, encoded=body is None)
        if not self.shadow and "accept-encoding" in request.headers:
            request.headers["accept-encoding"] = bodies.readable(request.headers["accept-encoding"])
        self._note_answer(given=True)
        ended = partial(self._ended, self.tag, self._measures_view)
        try:
            response = await self.channel.send(request)
        except httpx2.TransportError:
            ended(Usage(), 0)
            raise
        replies = self._replied if self.found and self.found[1].needs_reply else None
        tap = Tap(response, self.route.form, self._usage, self._rejected, replies, self._served, ended)
        if response.is_closed:  # an event hook, or a mock transport, has read it already
            tap.feed(response.content)
            tap.feed(b"")
        else:
            response.stream = Relayed(
                response.stream, self.channel.reader(response.stream), tap.feed, tap.end
            )
        deadline = None if response.is_error else time.monotonic() + HOLD_SECONDS
        hold = hold and (response.is_error or self.route.may_fail_late(self.body))
        held = 0
        try:
            # Finish saving first, since the client's next request may go to another replica.
            if self.found:
                await self.channel.wait(self.found[0].saved())
                await self.channel.wait(self.found[0].rest())
            while hold and tap.opening and held < _HOLD_BYTES and isinstance(response.stream, Relayed):
                length = await response.stream.hold(deadline and max(0.0, deadline - time.monotonic()))
                hold, held = length > 0, held + length
        except BaseException:
            await self._close(response)
            raise
        return response

    @property
    def _measures_view(self) -> bool:
        """A shadow's usage is that of the original, and not of the view that it would have sent."""
        return bool(self.sent and not (self.shadow and self.sent.rewritten))

    def _usage(self, usage: Usage) -> None:
        self.relay.windows.accepted(self.tenant, self.model, usage.prompt)
        if self.found and self._measures_view:
            self.found[0].measured(usage, self.sent)

    def _ended(self, tag: int, measures_view: bool, usage: Usage, error: int | None) -> None:
        if error is not None:
            self._note_answer(given=False)
        if self.found and tag:
            self.found[0].ended(tag, usage if measures_view else None, error)

    def _note_answer(self, *, given: bool) -> None:
        if self.found:
            self.found[0].note_answer(self.found[1], given=given)

    @property
    def _alias(self) -> Alias:
        return self.token_subject or self.tenant, self.route.deployment or self.model

    def _served(self, model: str) -> None:
        # Anyone can give a deployment the name of another model.
        if self.model and (
            self.route.cloud == "azure" or self.relay.windows.is_guess(self.tenant, self.model)
        ):
            self.relay.windows.served(self._alias, model)

    def _replied(self, reply: list[Part]) -> None:
        if self.found:
            self.found[0].note_reply(self.found[1], reply)

    def _rejected(self, rejection: Rejection) -> None:
        limit, sent = rejection.limit, self.sent
        if self.unknown_window and rejection.kind == "overflow" and not limit:
            read = Request.blank(self.route.form).read(self.route.request(self.body))
            units = sum(read.preamble.tokens) + read.transcript.tokens(0)
            limit = int(0.9 * (sent.tokens if sent else units * self.route.form.density(self.model)))
            limit = limit if limit >= _LEAST_GUESS else 0
        if limit:
            self.relay.windows.learn(self.tenant, self.model, limit, rejection, self.relay.now())
        self.overflowed = rejection.kind == "overflow"
        self.stale_thinking = rejection.kind == "signature"
        helps = self.stale_thinking or (self.unknown_window and bool(limit))
        if self.found and sent and not self.shadow:
            helps = self.found[0].rejected(rejection, sent)
        self.may_help = helps and not self.shadow

    def _tell(self, response: httpx2.Response) -> None:
        event = self.events[-1] if self.events else None
        fields = [event.kind if event else self.outcome]
        if self.shadow:
            fields.append("shadow")
        if event:
            fields += [f"reason={event.reason}", f"before={event.tokens_before}"]
        if self.tokens:
            fields.append(f"tokens={self.tokens[1]}")
            self.relay.totals.update(original_tokens=self.tokens[0], sent_tokens=self.tokens[1])
        if self.fold_due:
            fields.append("fold_due")
        if self.found:
            fields.append(f"conversation={quote(self.found[0].id, safe='@:/')}")
        response.headers[HEADER] = "; ".join(fields)
        self.relay.totals.update(["requests", self.outcome, *(event.kind for event in self.events)])
        if self.relay.on_sent:
            self.relay.on_sent(
                self.request.headers, self.body, self.sent, self.found[0] if self.found else None
            )

    @staticmethod
    async def _close(response: httpx2.Response) -> None:
        if isinstance(response.stream, Relayed):
            await response.stream.aclose()
