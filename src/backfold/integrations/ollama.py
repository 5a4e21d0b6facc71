"""A transport for Ollama's Python client, which is built on httpx and so cannot take `http_client`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx2

from backfold.core.events import Event
from backfold.core.policy import Policy
from backfold.integrations import missing
from backfold.relay.channel import AsyncChannel, SyncChannel, finish
from backfold.relay.clients import new_relay
from backfold.session.sessions import FrontSettings, Sessions
from backfold.summarizers.request import Summarizer
from backfold.waiting import adrive, drive

try:
    import httpx
except ImportError as error:
    raise missing("ollama", error) from error

__all__ = ["BackfoldTransport"]


class BackfoldTransport(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """Folds every conversation of a sync or async client: `ollama.Client(transport=…)`.

    By default the request's own model writes the summaries. The arguments are those of
    `backfold.http_client`, and other `options`, such as `verify`, go to `httpx.HTTPTransport`.
    """

    def __init__(
        self,
        *,
        window: int | None = None,
        summarizer: str | Summarizer | None = None,
        policy: Policy | None = None,
        store: str | None = None,
        on_event: Callable[[Event], object] | None = None,
        redact: Callable[[str], str] | None = None,
        sessions: Sessions | None = None,
        **options: Any,
    ) -> None:
        self._sync, self._async = httpx.HTTPTransport(**options), httpx.AsyncHTTPTransport(**options)
        settings = FrontSettings(
            window=window, policy=policy, store=store, on_event=on_event, redact=redact, sessions=sessions
        )
        self._relay = new_relay(summarizer, settings)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return _theirs(finish(self._relay.handle(_ours(request), SyncChannel(self._send))))

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        return _theirs(await self._relay.handle(_ours(request), AsyncChannel(self._asend)))

    def close(self) -> None:
        """Stop the running summaries, and finish writing to the store. Given `sessions` stay open."""
        drive(self._relay.close())
        self._sync.close()

    async def aclose(self) -> None:
        await adrive(self._relay.close())
        await self._async.aclose()

    # A channel sets `stream` for the caller's request, whose errors stay httpx's. Other calls are ours.

    def _send(self, request: httpx2.Request, *, stream: bool = False, **_: object) -> httpx2.Response:
        if stream:
            return _answer(self._sync.handle_request(_outgoing(request)), request)
        with _with_our_errors():
            response = _answer(self._sync.handle_request(_outgoing(request)), request)
            try:
                response.read()
            finally:
                response.close()
        return response

    async def _asend(self, request: httpx2.Request, *, stream: bool = False, **_: object) -> httpx2.Response:
        if stream:
            return _answer(await self._async.handle_async_request(_outgoing(request)), request)
        with _with_our_errors():
            response = _answer(await self._async.handle_async_request(_outgoing(request)), request)
            try:
                await response.aread()
            finally:
                await response.aclose()
        return response


class _Stream(httpx.SyncByteStream, httpx.AsyncByteStream, httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Either library's stream, as the other's."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[bytes]:
        yield from self._stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            yield chunk

    def close(self) -> None:
        self._stream.close()

    async def aclose(self) -> None:
        await self._stream.aclose()


def _ours(request: httpx.Request) -> httpx2.Request:
    return httpx2.Request(request.method, str(request.url), **_contents(request))


def _outgoing(request: httpx2.Request) -> httpx.Request:
    return httpx.Request(request.method, str(request.url), **_contents(request))


def _answer(response: httpx.Response, request: httpx2.Request) -> httpx2.Response:
    return httpx2.Response(response.status_code, request=request, **_contents(response))


def _theirs(response: httpx2.Response) -> httpx.Response:
    return httpx.Response(response.status_code, **_contents(response))


def _contents(message: httpx.Request | httpx.Response | httpx2.Request | httpx2.Response) -> dict[str, Any]:
    extensions = dict(message.extensions)
    return {"headers": message.headers.raw, "stream": _Stream(message.stream), "extensions": extensions}


@contextmanager
def _with_our_errors() -> Iterator[None]:
    try:
        yield
    except httpx.RequestError as error:
        raise getattr(httpx2, type(error).__name__, httpx2.TransportError)(type(error).__name__) from None
