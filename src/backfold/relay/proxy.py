"""The proxy front: an ASGI application."""

from __future__ import annotations

import asyncio
import gc
import hmac
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from http.cookiejar import DefaultCookiePolicy
from typing import Any

import httpx2

from backfold import providers
from backfold.errors import SettingError
from backfold.providers.base import Route
from backfold.relay.bodies import answer
from backfold.relay.channel import AsyncChannel
from backfold.relay.pipeline import Relay
from backfold.store.retention import prune, remember
from backfold.store.store import Store
from backfold.waiting import adrive
from backfold.watch.monitor import TOKEN_HEADER, Access, Monitor, is_loopback, is_ours
from backfold.watch.page import Watched

log = logging.getLogger("backfold")

Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[Mapping[str, Any]], Awaitable[None]]

_ONE_HOP = (
    b"connection",
    b"keep-alive",
    b"te",
    b"trailer",
    b"upgrade",
    b"proxy-authorization",
    b"proxy-connection",
)
_SWEEP_SECONDS = 60


def upstream_url(text: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL):
        url = httpx2.URL(text.rstrip("/"))
        if url.scheme in ("http", "https") and url.host and not url.query and not url.userinfo:
            return url
    raise SettingError("an upstream must be a URL like https://api.openai.com, with no query and no password")


class Proxy:
    """`upstreams` maps the start of a path to the server behind it; "" takes every path.

    `token` is the clients'. `Access` says what each token opens of the page.
    """

    def __init__(
        self,
        relay: Relay,
        upstreams: Mapping[str, str],
        token: str | None = None,
        operator_token: str | None = None,
        page_token: str | None = None,
    ) -> None:
        if not re.fullmatch(r"[\w.~-]*", f"{token or ''}{operator_token or ''}", re.ASCII):
            raise SettingError("a token can hold letters, digits and . _ ~ -")
        self.relay = relay
        behind_gateway = bool(relay.settings.tenant_header)
        self._access = Access(token, operator_token, page_token, behind_gateway=behind_gateway)
        watched = Watched(relay.store_client, relay.now, relay.pool.drivers, relay.notices.passed.values)
        self._monitor = Monitor(self._access, watched)
        relay.metrics = self._monitor.metrics
        self._upstreams = {start.encode(): upstream_url(url) for start, url in upstreams.items()}
        self._token = token.encode() if token else None
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=32)
        try:
            self._client = httpx2.AsyncClient(limits=limits, follow_redirects=False)
        except (ImportError, ValueError) as error:
            raise SettingError(f"cannot use the proxy that the environment names: {error}") from None
        # Cookies belong to the clients, and only pass through.
        self._client.cookies.jar.set_policy(DefaultCookiePolicy(allowed_domains=[]))
        # There is no read timeout: clients have their own, and hanging up cancels the call.
        self._extensions = {"timeout": httpx2.Timeout(None, connect=15).as_dict()}

    async def __call__(self, scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
            return
        body = _Body(receive)
        serving = asyncio.create_task(self._serve(scope, body, send))
        watching = asyncio.create_task(body.hung_up())
        try:
            await asyncio.wait([serving, watching], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            pass  # the server is shutting down, and would log it as a fault
        finally:
            watching.cancel()
            if not body.answered:
                serving.cancel()
            await asyncio.wait([serving])
        if not serving.cancelled():
            serving.result()

    async def _serve(self, scope: Mapping[str, Any], body: _Body, send: Send) -> None:
        response = await self._respond(scope, body)
        try:
            headers = _passed(response.headers.raw, b"transfer-encoding")
            await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            assert isinstance(response.stream, httpx2.AsyncByteStream)
            async for chunk in response.stream:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            body.answered = True
            await send({"type": "http.response.body"})
        except httpx2.TransportError as error:
            # The response is left unfinished, so that the client's connection is cut as the upstream's was.
            log.warning("The upstream broke off a response: %s", type(error).__name__)
        finally:
            await response.aclose()

    async def _respond(self, scope: Mapping[str, Any], body: _Body) -> httpx2.Response:
        if is_ours(scope["path"]):
            return await self._monitor.respond(scope)
        received = list(self._with_token_apart(scope["headers"]))
        method, headers = scope["method"], dict(received)
        route = providers.route(method, scope["path"]) or Route(providers.DEFAULT)

        def refuse(status: int, problem: str) -> httpx2.Response:
            return answer(httpx2.Request(method, "/"), status, route.error(status, f"backfold: {problem}"))

        path = self._admitted(scope["raw_path"], headers)
        if path is None and self._token:
            problem = "send the token in an x-backfold-token header, or as the first part of the path"
            return refuse(401, problem)
        if path is None:
            return refuse(403, "requests from other sites' pages need a token")
        if self._access.opens_text(path[1:].partition(b"/")[0]):  # a mistyped address must not go upstream
            return refuse(404, "the page is at /TOKEN/_backfold/")
        if headers.get(b"upgrade", b"").lower() == b"websocket":
            return refuse(426, "WebSocket is not relayed; use HTTP")  # This status makes a client fall back.
        url = self._target(path, scope["query_string"])
        if url is None:
            return refuse(404, "no upstream serves this path")
        passed = [(b"host", url.netloc), *_passed(received, b"host", b"expect", TOKEN_HEADER)]
        request = httpx2.Request(method, url, headers=passed, stream=body, extensions=self._extensions)
        try:
            return await self.relay.handle(request, AsyncChannel(self._client.send))
        except httpx2.TransportError as error:
            problem = f"no answer from {url.netloc.decode()}: {type(error).__name__}"
            log.warning("%s", problem.capitalize())
            return refuse(502, problem)

    def _with_token_apart(self, headers: Iterable[tuple[bytes, bytes]]) -> Iterator[tuple[bytes, bytes]]:
        """A client that takes no new header sends the token as `OpenAI-Project: TOKEN PROJECT`."""
        for name, value in headers:
            first, _, project = value.partition(b" ")
            if name == b"openai-project" and self._token and hmac.compare_digest(first, self._token):
                yield TOKEN_HEADER, first
                if project:
                    yield name, project
            else:
                yield name, value

    def _admitted(self, path: bytes, headers: Mapping[bytes, bytes]) -> bytes | None:
        """The path without its token, or None for a request that may not come in."""
        if self._token is None:  # any page in a browser can post to a loopback port
            page = re.fullmatch(rb"null|https?://\[?(.*?)\]?(?::\d+)?", headers.get(b"origin", b""))
            return None if page and not is_loopback((page[1] or b"").decode("latin-1")) else path
        first, _, rest = path[1:].partition(b"/")
        if hmac.compare_digest(first, self._token):
            return b"/" + rest
        return path if hmac.compare_digest(headers.get(TOKEN_HEADER, b""), self._token) else None

    def _target(self, path: bytes, query: bytes) -> httpx2.URL | None:
        """Only the path and the query come from the request, never the host."""
        start = next((start for start in self._upstreams if (path + b"/").startswith(start + b"/")), None)
        if start is None or re.search(rb"(?i)/(\.|%2e){2}(/|$)", path):
            return None
        base, rest = self._upstreams[start], path[len(start) :]
        prefix = base.raw_path.rstrip(b"/")
        if version := re.match(rb"/v\d\w*(?=/)", rest):  # the client's base URL may end in it too
            prefix = prefix.removesuffix(version[0])
        try:
            return base.copy_with(raw_path=(prefix + rest or b"/") + (b"?" + query if query else b""))
        except (httpx2.InvalidURL, UnicodeError):
            return None

    async def _live(self, receive: Receive, send: Send) -> None:
        relay = self.relay

        def tidy(store: Store) -> None:
            remember(store, relay.settings.retention)
            prune(store, relay.settings.retention, relay.now())

        async def sweep() -> None:
            while True:
                if relay.store_client:
                    relay.store_client.spare.submit(tidy, "write")
                await asyncio.sleep(min(_SWEEP_SECONDS, relay.settings.forget_after))
                relay.pool.forget_idle()
                gc.collect()  # A conversation is held by cycles, and a tuned process seldom looks for those.
                if relay.store_client:  # An idle proxy may still hold requests from an outage.
                    await adrive(relay.store_client.probe())

        await receive()
        sweeping = asyncio.create_task(sweep())
        await send({"type": "lifespan.startup.complete"})
        await receive()
        sweeping.cancel()
        await adrive(self.relay.close())
        await self._client.aclose()
        await send({"type": "lifespan.shutdown.complete"})


class _Body(httpx2.AsyncByteStream):
    """A request's body. Once it is read, the same `receive` tells when the client hangs up."""

    def __init__(self, receive: Receive) -> None:
        self.answered = False
        self._receive = receive
        self._read = asyncio.Event()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while not self._read.is_set():
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise asyncio.CancelledError
            if not message.get("more_body"):
                self._read.set()
            yield message.get("body", b"")

    async def hung_up(self) -> None:
        await self._read.wait()
        while (await self._receive())["type"] != "http.disconnect":
            pass


def _passed(headers: Iterable[tuple[bytes, bytes]], *dropped: bytes) -> list[tuple[bytes, bytes]]:
    headers = [(name.lower(), value) for name, value in headers]
    named = b",".join(value for name, value in headers if name == b"connection").lower().replace(b" ", b"")
    unwanted = {*_ONE_HOP, *dropped, *named.split(b",")}
    return [(name, value) for name, value in headers if name not in unwanted]
