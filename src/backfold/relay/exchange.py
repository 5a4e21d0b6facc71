"""One request that was read: prepare its view, send that, and resend if that helps."""

from __future__ import annotations

import logging
import time
from asyncio import CancelledError
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import quote

import httpx2

from backfold import providers
from backfold.clients import client_of
from backfold.core import handover
from backfold.core.events import CompressionError, Event
from backfold.core.feedback import LEAST_SUSPECT, Sent
from backfold.core.turn import Turn
from backfold.errors import InvalidRequestError, NestingError
from backfold.providers.base import NOTED
from backfold.providers.models import Window
from backfold.providers.plain import decode_json, encode_json
from backfold.providers.rejections import Rejection
from backfold.providers.replies import Usage
from backfold.relay import bodies, upstream
from backfold.relay.amending import with_ending
from backfold.relay.bodies import HEADER, refusal, with_body
from backfold.relay.channel import Relayed
from backfold.relay.incoming import Incoming
from backfold.relay.seen import Notices, Origins
from backfold.relay.settings import Settings
from backfold.relay.tap import Tap
from backfold.relay.windows import Windows
from backfold.session.driver import Driver
from backfold.session.pool import Caller, Pool
from backfold.store.scope import Scope
from backfold.summarizers.model import is_own_model
from backfold.transcript.request import Request

log = logging.getLogger("backfold")

# A stream's empty opening events are held back this long at most, in case an overflow error follows them.
HOLD_SECONDS = 2.0
_LEAST_GUESS = 2_000  # tokens; a smaller request overflowed for another reason
_SMALLER = 0.9  # of a refused request, what the window is then guessed to be
_HOLD_BYTES = 1 << 20
_BOUNDLESS = Window(10**12, 10**12, assumed_from="nothing")


@dataclass
class Exchange:
    call: Incoming
    scope: Scope
    settings: Settings
    pool: Pool
    windows: Windows
    notices: Notices
    origins: Origins

    found: tuple[Driver, Turn] | None = None  # A resend stays in its conversation.
    events: list[Event] = field(default_factory=list)
    waited: float = 0.0
    stand_in: Window | None = None  # for an unknown window, while a smaller view is tried

    # These are about the last try.
    outcome: str = "passed"
    sent: Sent | None = None
    tokens: tuple[int, int] | None = None  # of the request, and of its view
    fold_due: bool = False
    tag: int = 0  # of the turn that the next answer is about
    unknown_window: bool = False
    rejected_for: str = ""  # the kind of the provider's rejection
    may_help: bool = False  # Another view may cure that.

    async def run(self) -> httpx2.Response:
        try:
            response = await self._with_memory(await self._try_twice())
        except CompressionError as error:
            self.outcome = "refused"
            self._note_answer(given=False)
            response = refusal(self.call, error.event)
        except BaseException:
            self._note_answer(given=False)
            raise
        response.headers[HEADER] = self._header()
        return response

    async def _try_twice(self) -> httpx2.Response:
        first = await self._prepare()
        strict = self._strict(first)
        response = await self._send(strict or first, hold=not self.settings.shadow)
        try:
            if self.rejected_for == "unexplained":
                return await self._try_smaller(response)
            # An overflow that we asked the server to report stays with us.
            if self.may_help or (strict and self.rejected_for == "overflow"):
                second = await self._second() if self.may_help else first
                if second != (strict or first):
                    await _close(response)
                    return await self._send(second, hold=False)
        except BaseException:
            await _close(response)
            raise
        return response

    async def _try_smaller(self, first: httpx2.Response) -> httpx2.Response:
        """Tells whether a refusal with no known reason was an overflow, by what a smaller view gets."""
        if self.settings.shadow or not (self.sent or self.unknown_window):
            return first
        try:
            limit = self._guessed_limit()
        except InvalidRequestError:  # That is the likely reason for the refusal too.
            return first
        if limit <= _SMALLER * self.windows.largest_accepted(self.call):
            return first
        if not self.found and limit >= _SMALLER * LEAST_SUSPECT:
            self.stand_in = _BOUNDLESS
            await self._prepare()
        if not (self.found and (refused := self.sent)):
            return first
        driver = self.found[0]
        body = await self._prepare() if driver.rejected(Rejection("unexplained"), refused) else None
        if not (body and self.sent and self.sent.units < refused.units):
            self._ended(self.tag, False, Usage(), first.status_code)
            return first
        await _close(first)
        self.rejected_for = ""
        response = await self._send(body, hold=True)
        if response.is_success and self.unknown_window:
            self.windows.learn(self.call, limit, Rejection("overflow"))
        try:  # The request may have been many times too large. The driver limits the number of tries.
            return await self._try_smaller(response) if self.rejected_for == "unexplained" else response
        except BaseException:
            await _close(response)
            raise

    async def _with_memory(self, response: httpx2.Response) -> httpx2.Response:
        """Adds the memory text to a summary that the client asked for, or it would go with the history."""
        call, form = self.call, self.call.route.form
        is_amendable = response.is_success and form is providers.ANTHROPIC and not call.route.cloud
        if not (is_amendable and call.channel.loop and self.found and self.sent) or self.settings.shadow:
            return response
        if not (client_of(call.request.headers) and handover.is_asked_for(self.sent.layout.transcript)):
            return response
        driver, asked = self.found
        # A fold ends before a model turn. This one never happens, so no later request can use that fold.
        request = form.finish(call.body, [*call.body[form.list_field], form.model_message(NOTED)])
        try:
            turn = await call.channel.wait(driver.read(request, form, on_loop=True, size=call.size))
            turn.policy, turn.window, turn.client = asked.policy, asked.window, asked.client
            turn.hands_over = True
            _, whole = await call.channel.wait(driver.take(turn))
            await call.channel.wait(driver.saved())
            assert whole.rewrite.fold
            text = handover.text_of(whole.layout, whole.rewrite.fold)
        except Exception:
            log.exception("The memory text could not be added to the client's own summary")
            return response
        except BaseException:
            await _close(response)
            raise
        return with_ending(response, f"\n\n{text}")

    def _strict(self, view: bytes | None) -> bytes | None:
        """The body for a first try, if our count may be low enough for the server to cut the view down."""
        fields, sent = self.call.route.form.strictness(self.call.body), self.sent
        is_near = sent and 2 * sent.tokens > sent.layout.limits.budget_tokens
        if self.settings.shadow or not (fields and is_near):
            return None
        return encode_json((decode_json(view) if view else self.call.body) | fields)

    async def _second(self) -> bytes | None:
        """The body to resend."""
        if self.sent or self.rejected_for != "signature":
            return await self._prepare()
        # No view was prepared, and thinking that was made over a fold does not fit the original.
        route, body = self.call.route, self.call.body
        if (bare := route.form.without_thinking(route.request(body))) is None:
            return None
        self.outcome = "rewritten"
        return encode_json(route.body(body, bare))

    async def _prepare(self) -> bytes | None:
        """The body to send, or None for the original."""
        self.sent, self.tokens, self.outcome, self.tag = None, None, "passed", 0
        try:
            return await self._view()
        except NestingError:
            if not self.settings.shadow:
                raise
        except CompressionError:
            # If the window was only guessed, the request is forwarded and the provider decides.
            is_guess = self.unknown_window or self.windows.is_guess(self.call)
            if not (self.settings.shadow or is_guess or self.rejected_for == "unexplained"):
                raise
        except InvalidRequestError as error:
            self.notices.unread_body(self.call.route.form.name, str(error))
            self.notices.count("unread_body", self.call.route.form.name)
        except Exception:
            log.exception("A fault in backfold; the original request is forwarded")
            self.notices.count("fault")
        self.sent = None
        return None

    async def _view(self) -> bytes | None:
        call, form, shadow = self.call, self.call.route.form, self.settings.shadow
        request = call.route.request(call.body)
        _, messages = providers.unpack(request, form)
        if form.is_held(request):
            self.notices.passed_on("server_held")
            return None
        envelope = form.envelope(request)
        call.model, config = envelope.model, self.settings.of(envelope.model)
        if config.summarizer is None and not shadow and call.subscription:
            # No model may be asked, and the digest keeps no more than a coding agent's own summary.
            if agent := client_of(call.request.headers):
                self.notices.passed_on("subscription_left", agent)
                return None
            self.notices.once("notice.subscription", name=call.subscription)
        window = await self.windows.find(call, config, envelope.window) or self.stand_in
        self.unknown_window = window is None or bool(window.assumed_from)
        if window is None:
            self.notices.count("unknown_window", call.model)
            return None
        self.notices.solved("unknown_window", call.model)
        summarizer = None if shadow else upstream.summarizer_for(call, config)  # A shadow makes no calls.
        client, errand = self.origins.of(call.tenant, call.request.headers, envelope, len(messages))
        try:
            driver, turn = self.found = self.found or await self._find(request)
            turn.policy, turn.window, turn.loop = config.policy, window, call.channel.loop
            turn.summarizer, turn.client, turn.errand = summarizer, client, errand
            turn.own_model = not config.summarizer_url and is_own_model(summarizer, form, call.model)
            try:
                view, sent = await call.channel.wait(driver.take(turn))
            finally:
                self.events += turn.events
                self.waited += turn.waited
                self.tag = turn.tag
        except CancelledError:
            self.outcome = "hung_up"
            raise
        self.sent, self.tokens, self.fold_due = sent, (sent.original_tokens, view.tokens), view.fold_due
        self.outcome = "rewritten" if sent.rewritten else "unchanged"
        if shadow or not sent.rewritten:
            return None
        return encode_json(call.route.body(call.body, view.request))

    async def _find(self, request: object) -> tuple[Driver, Turn]:
        call, on_loop = self.call, bool(self.call.channel.loop)
        by_credential = self.scope.tenant == call.tenant
        subject = call.token_subject if by_credential else None
        caller = Caller(self.scope, call.route.form, call.size, on_loop=on_loop, token_subject=subject)
        return await call.channel.wait(self.pool.find(caller, request))

    async def _send(self, body: bytes | None, *, hold: bool) -> httpx2.Response:
        call, channel, route = self.call, self.call.channel, self.call.route
        request = with_body(call.request, call.raw if body is None else body, encoded=body is None)
        if not self.settings.shadow and "accept-encoding" in request.headers:
            request.headers["accept-encoding"] = bodies.readable(request.headers["accept-encoding"])
        self._note_answer(given=True)
        ended = partial(self._ended, self.tag, self._measures_view)
        try:
            response = await channel.send(request)
        except httpx2.TransportError:
            ended(Usage(), 0)
            raise
        replied = None
        if self.found and self.found[1].needs_reply:
            replied = partial(self.found[0].note_reply, self.found[1])
        served = partial(self.windows.served, call)
        tap = Tap(response, route.form, self._usage, self._rejected, replied, served, ended)
        if response.is_closed:  # an event hook, or a mock transport, has read it already
            tap.feed(response.content)
            tap.feed(b"")
        else:
            response.stream = Relayed(response.stream, channel, tap.feed, tap.end)
        deadline = None if response.is_error else time.monotonic() + HOLD_SECONDS
        hold = hold and (response.is_error or route.late_errors or route.form.fails_late(call.body))
        held = 0
        try:
            # Finish saving first, since the client's next request may go to another replica.
            if self.found:
                await channel.wait(self.found[0].saved())
                await channel.wait(self.found[0].rest())
            while hold and tap.opening and held < _HOLD_BYTES and isinstance(response.stream, Relayed):
                length = await response.stream.hold(deadline and max(0.0, deadline - time.monotonic()))
                hold, held = length > 0, held + length
        except BaseException:
            await _close(response)
            raise
        return response

    @property
    def _measures_view(self) -> bool:
        """A shadow's usage is that of the original, and not of the view that it would have sent."""
        return bool(self.sent and not (self.settings.shadow and self.sent.rewritten))

    def _usage(self, usage: Usage) -> None:
        self.windows.accepted(self.call, usage.prompt)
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

    def _rejected(self, rejection: Rejection) -> None:
        self.rejected_for, limit = rejection.kind, rejection.limit
        if self.unknown_window and rejection.kind == "overflow" and not limit:
            limit = self._guessed_limit()
        if limit:
            self.windows.learn(self.call, limit, rejection)
        if self.settings.shadow or rejection.kind == "unexplained":
            return
        if self.found and self.sent:
            self.may_help = self.found[0].rejected(rejection, self.sent)
        else:
            self.may_help = rejection.kind == "signature" or (self.unknown_window and bool(limit))

    def _guessed_limit(self) -> int:
        """A little less than what has just overflowed, or 0 if that is too small to be believed."""
        route = self.call.route
        if self.sent:
            tokens: float = self.sent.tokens
        else:
            read = Request.blank(route.form).read(route.request(self.call.body))
            units = sum(read.preamble.tokens) + read.transcript.tokens(0)
            tokens = units * route.form.density(self.call.model)
        limit = int(_SMALLER * tokens)
        return limit if limit >= _LEAST_GUESS else 0

    def _header(self) -> str:
        event = self.events[-1] if self.events else None
        fields = [event.kind if event else self.outcome]
        if self.settings.shadow:
            fields.append("shadow")
        if event:
            fields += [f"reason={event.reason}", f"before={event.tokens_before}"]
        if self.tokens:
            fields.append(f"tokens={self.tokens[1]}")
        if self.fold_due:
            fields.append("fold_due")
        if self.found:
            fields.append(f"conversation={quote(self.found[0].id, safe='@:/')}")
        return "; ".join(fields)


async def _close(response: httpx2.Response) -> None:
    if isinstance(response.stream, Relayed):
        await response.stream.aclose()
