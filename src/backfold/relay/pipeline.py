"""One request through the relay: read it, prepare its view, send that, and resend once if that helps."""

from __future__ import annotations

import logging
import threading
import time
from asyncio import CancelledError
from collections import Counter
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

import httpx2

from backfold import formats
from backfold.core.events import CompressionError, Event
from backfold.core.policy import Policy
from backfold.core.text import one_line
from backfold.core.turn import Turn
from backfold.errors import InvalidRequestError, NestingError
from backfold.formats import routes
from backfold.formats.plain import Json
from backfold.formats.rejections import Rejection
from backfold.relay import bodies, upstream
from backfold.relay.branches import Branch, Branches
from backfold.relay.settings import Settings
from backfold.relay.tap import Tap
from backfold.relay.windows import Windows
from backfold.relay.wire import Relayed, Wire
from backfold.session.link import Link
from backfold.session.session import Session
from backfold.session.shelf import Scope
from backfold.session.waiting import Waits

if TYPE_CHECKING:
    from backfold.relay.metrics import Metrics

log = logging.getLogger("backfold")

HEADER = "x-backfold"
_HOLD_SECONDS = 2.0  # the longest that a stream's contentless opening events wait for an overflow after them
_LEAST_GUESS = 2_000  # tokens; a smaller request overflowed for another reason
_HOLD_BYTES = 1 << 20


class Relay:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.link = Link(settings.store, shared=True) if settings.store else None
        self.branches = Branches(settings.forget_after, stored=self.link is not None)
        self.windows = Windows(self.link)
        self.totals: Counter[str] = Counter()  # requests, tokens, and events by kind
        self.metrics: Metrics | None = None  # only the proxy has any
        self.slots = threading.Semaphore(settings.max_summaries)

    def now(self) -> float:
        return time.time()

    def close(self) -> Waits[None]:
        self.branches.close()
        if self.link:
            yield from self.link.close()

    async def handle(self, request: httpx2.Request, wire: Wire) -> httpx2.Response:
        """The response, with its body unread."""
        route = routes.route(request.method, request.url.path)
        if route is None:
            return await wire.send(request)
        raw = b""
        try:
            raw = await _read(request, wire)
            data = bodies.inflated(raw, request.headers.get("content-encoding", "").strip().lower())
            body = None if data is None else bodies.loads(data)
            if not isinstance(body, dict):  # the provider's own error says it best
                return await wire.send(_with_body(request, raw))
            return await _Exchange(self, wire, request, route, raw, body).run()
        except (bodies.TooLargeError, NestingError) as error:
            if self.settings.shadow and raw:
                return await wire.send(_with_body(request, raw))
            status = 400 if isinstance(error, NestingError) else 413
            return answer(request, status, route.error(status, f"backfold: {error}"))


class _Exchange:
    def __init__(
        self, relay: Relay, wire: Wire, request: httpx2.Request, route: routes.Route, raw: bytes, body: Json
    ) -> None:
        self.relay = relay
        self.wire = wire
        self.request = request
        self.route = route
        self.raw = raw
        self.body = body
        self.shadow = relay.settings.shadow
        self.tenant = upstream.tenant(request, relay.settings.tenant_header)
        self.model = ""
        self.branch: Branch | None = None
        self.turn: Turn | None = None
        self.events: list[Event] = []
        self.outcome = "passed"
        self.tokens: tuple[int, int] | None = None  # of the request, and of its view
        self.waited = 0.0
        self.unknown_window = False
        self.may_help = False

    async def run(self) -> httpx2.Response:
        try:
            first = await self._prepare()
            response = await self._send(first, hold=not self.shadow)
            if self.may_help:
                try:
                    second = await self._prepare()
                except BaseException:
                    await self._close(response)
                    raise
                if second != first:
                    await self._close(response)
                    response = await self._send(second, hold=False)
        except CompressionError as error:
            self.outcome, response = "refused", self._refusal(error.event)
        finally:  # also when the client hangs up, or the upstream does not answer
            if self.relay.metrics:
                self.relay.metrics.request(self.outcome, self.events, self.tokens, self.waited)
        self._tell(response)
        return response

    async def _prepare(self) -> bytes | None:
        """The body to send, or None for the original."""
        self.turn, self.tokens, self.outcome = None, None, "passed"
        try:
            return await self._view()
        except NestingError:
            if not self.shadow:
                raise
        except CompressionError:
            # On a window that was only guessed, the provider has the last word.
            if not self.shadow and not self.relay.windows.is_guess(self.tenant, self.model):
                raise
        except InvalidRequestError as error:
            log.warning("Forwarded a request unread: %s", one_line(str(error)))
        except Exception:
            log.exception("A fault in backfold; the original request is forwarded")
        self.turn = None
        return None

    async def _view(self) -> bytes | None:
        relay, form = self.relay, self.route.form
        request = self.route.request(self.body)
        body, messages = formats.unpack(request, form)
        envelope = form.envelope(body or {})
        if envelope.server_held:
            return None
        self.model, settings, now = envelope.model, relay.settings.of(envelope.model), relay.now()
        window = await relay.windows.find(
            self.tenant, self.model, settings.window, self.wire, self.request, now
        )
        self.unknown_window = window is None
        if window is None:
            return None
        if self.branch is None:
            new = partial(self._new_branch, settings.policy)
            self.branch = relay.branches.find(
                self.tenant, form, messages, settings.policy, new, len(self.raw), now
            )
        if not self.shadow:  # which makes no calls, and so uses the digest
            summarizer = upstream.summarizer_for(settings, self.wire, self.request, self.route, self.model)
            self.branch.summarize_with(summarizer)
        turn = self.turn = Turn(request)
        began = time.monotonic()
        try:
            view = await self.wire.wait(self.branch.take(turn, self.wire.loop))
        except CancelledError:
            self.outcome, turn.waited = "hung_up", time.monotonic() - began if turn.awaited else 0
            raise
        finally:
            self.events += turn.events
            self.waited += turn.waited
        assert turn.sent is not None
        self.tokens = turn.sent.original_tokens, view.tokens
        self.outcome = "rewritten" if turn.sent.rewritten else "unchanged"
        if self.shadow or not turn.sent.rewritten:
            return None
        return bodies.dumps(self.route.body(self.body, view.request))

    def _new_branch(self, policy: Policy, id: str | None) -> Branch:
        relay = self.relay
        lookup = partial(relay.windows.get, self.tenant)
        options = {"format": self.route.form.name, "policy": policy, "on_event": relay.settings.on_event}
        scope = Scope(self.tenant, self.shadow)
        return Branch(lookup, relay.slots, relay.link, scope, relay.metrics, id=id, **options)

    async def _send(self, body: bytes | None, *, hold: bool) -> httpx2.Response:
        request = _with_body(self.request, self.raw if body is None else body, encoded=body is None)
        if not self.shadow and "accept-encoding" in request.headers:
            request.headers["accept-encoding"] = bodies.readable(request.headers["accept-encoding"])
        response = await self.wire.send(request)
        tap = Tap(response, self._usage, self._rejected)
        if response.is_closed:  # an event hook, or a mock transport, has read it already
            tap.feed(response.content)
            tap.feed(b"")
            return response
        stream = response.stream = Relayed(response.stream, self.wire.reader(response.stream), tap.feed)
        deadline = None if response.is_error else time.monotonic() + _HOLD_SECONDS
        hold = hold and (response.is_error or self.route.fails_late(self.body))
        held = 0
        try:
            if self.branch:  # before the client can send its next request, perhaps to another replica
                await self.wire.wait(self.branch.saved())
            while hold and tap.opening and held < _HOLD_BYTES:
                length = await stream.hold(deadline and max(0.0, deadline - time.monotonic()))
                hold, held = length > 0, held + length
        except BaseException:
            await stream.aclose()
            raise
        return response

    def _usage(self, tokens: int) -> None:
        sent = self.turn and self.turn.sent
        if self.branch and sent and not (self.shadow and sent.rewritten):
            self.branch.measured(sent, tokens)

    def _rejected(self, rejection: Rejection) -> None:
        limit, sent = rejection.limit, self.turn and self.turn.sent
        if self.unknown_window and rejection.kind == "overflow" and not limit:
            reader = Session(window=10**12, format=self.route.form.name)
            limit = reader.prepare(self.route.request(self.body)).tokens * 9 // 10
            limit = limit if limit >= _LEAST_GUESS else 0
        if limit:
            self.relay.windows.learn(self.tenant, self.model, limit, rejection, self.relay.now())
        helps = self.unknown_window and bool(limit)
        if self.branch and sent and not self.shadow:
            helps = self.branch.rejected(sent, rejection)
        self.may_help = helps and not self.shadow

    def _refusal(self, event: Event) -> httpx2.Response:
        error = self.route.overflow(event.tokens_after, event.budget, event.message())
        if not self.route.fails_late(self.body):
            return answer(self.request, 400, error)
        events = routes.late_failure(error, self.model)
        data = b"".join(b"event: %b\ndata: %b\n\n" % (e["type"].encode(), bodies.dumps(e)) for e in events)
        return answer(self.request, 200, data, "text/event-stream")

    def _tell(self, response: httpx2.Response) -> None:
        event = self.events[-1] if self.events else None
        fields = [event.kind if event else self.outcome, *["shadow"] * self.shadow]
        if event:
            fields += [f"reason={event.reason}", f"before={event.tokens_before}"]
        if self.tokens:
            fields.append(f"tokens={self.tokens[1]}")
            self.relay.totals.update(original_tokens=self.tokens[0], sent_tokens=self.tokens[1])
        if self.branch:
            fields.append(f"conversation={self.branch.id}")
        response.headers[HEADER] = "; ".join(fields)
        self.relay.totals.update(["requests", *(event.kind for event in self.events)])

    @staticmethod
    async def _close(response: httpx2.Response) -> None:
        if isinstance(response.stream, Relayed):
            await response.stream.aclose()


def answer(
    request: httpx2.Request, status: int, body: Json | bytes, kind: str = "application/json"
) -> httpx2.Response:
    """A response of our own, unread like any other."""
    data = body if isinstance(body, bytes) else bodies.dumps(body)
    headers = {"content-type": kind, "content-length": str(len(data)), HEADER: "refused"}
    response = httpx2.Response(status, headers=headers, stream=httpx2.ByteStream(data), request=request)
    response.elapsed = timedelta()
    return response


async def _read(request: httpx2.Request, wire: Wire) -> bytes:
    length = request.headers.get("content-length", "")
    if length.isdigit() and int(length) > bodies.MAX_BODY:
        raise bodies.TooLargeError
    reader, chunks, size = wire.reader(request.stream), [], 0
    while chunk := await reader.read():
        if (size := size + len(chunk)) > bodies.MAX_BODY:
            raise bodies.TooLargeError
        chunks.append(chunk)
    return b"".join(chunks)


def _with_body(request: httpx2.Request, body: bytes, *, encoded: bool = True) -> httpx2.Request:
    stale = (b"content-length", b"transfer-encoding", *(() if encoded else (b"content-encoding",)))
    headers = [(name, value) for name, value in request.headers.raw if name.lower() not in stale]
    headers.append((b"content-length", b"%d" % len(body)))
    return httpx2.Request(
        request.method, request.url, headers=headers, content=body, extensions=request.extensions
    )
