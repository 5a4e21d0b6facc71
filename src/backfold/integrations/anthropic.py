"""A middleware for the Anthropic SDK. It runs before the SDK signs a request, so it works on every cloud."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from types import MappingProxyType
from typing import Any, TypeVar, Unpack, cast

import httpx2

from backfold import providers
from backfold.integrations._extras import missing
from backfold.providers.base import Route
from backfold.providers.plain import decode_json, encode_json
from backfold.relay import accounts, bodies, naming
from backfold.relay.accounts import secrets_of
from backfold.relay.channel import AsyncChannel, SyncChannel, finish
from backfold.relay.clients import new_relay
from backfold.session.sessions import FrontSettings
from backfold.summarizers.request import Summarizer
from backfold.waiting import adrive, drive

try:
    import anthropic
    from anthropic import APIRequest, APIResponse, AsyncAPIResponse

    from backfold.integrations._anthropic_account import account_of, client_behind
except ImportError as error:
    raise missing("anthropic", error) from error

__all__ = ["BackfoldMiddleware"]

_Call = Callable[[APIRequest], Awaitable[APIResponse[Any] | AsyncAPIResponse[Any]]]
_Wrapper = TypeVar("_Wrapper", APIResponse[Any], AsyncAPIResponse[Any])

_NO_NAMES = MappingProxyType(dict.fromkeys((naming.ID, naming.OWNER), anthropic.omit))  # not for the provider
_PATH = "/v1/messages"
_URL = f"https://anthropic-sdk.invalid{_PATH}"  # the SDK picks the real one later; nothing is sent here
_SHORTEST_SECRET = 8  # characters; hiding a shorter text would garble an error


class BackfoldMiddleware(anthropic.Middleware):
    """Compresses every conversation of a sync or async client: `AnthropicBedrock(middleware=[…])`.

    By default the request's own model writes the summaries, through that client, and those calls are billed.
    The arguments are those of `backfold.http_client`.
    """

    def __init__(
        self,
        *,
        summarizer: str | Summarizer | None = None,
        **settings: Unpack[FrontSettings],
    ) -> None:
        self._relay = new_relay(summarizer, settings)

    def handle(self, request: APIRequest, call_next: anthropic.CallNext) -> APIResponse[Any]:
        if (attempt := finish(self._attempt(request, call_next))) is None:
            return call_next(_unnamed(request))

        async def call(one: APIRequest) -> APIResponse[Any]:
            return call_next(one)

        channel = SyncChannel(lambda one, **how: finish(attempt.send(call, one, **how)))
        response = finish(self._relay.handle(attempt.request, channel, attempt.route))
        return attempt.wrapped(response, APIResponse)

    async def handle_async(
        self, request: APIRequest, call_next: anthropic.AsyncCallNext
    ) -> AsyncAPIResponse[Any]:
        if (attempt := await self._attempt(request, call_next)) is None:
            return await call_next(_unnamed(request))
        channel = AsyncChannel(partial(attempt.send, call_next))
        response = await self._relay.handle(attempt.request, channel, attempt.route)
        return attempt.wrapped(response, AsyncAPIResponse)

    def close(self) -> None:
        """Stop the running summaries, and finish writing to the store. Given `sessions` stay open."""
        drive(self._relay.close())

    async def aclose(self) -> None:
        await adrive(self._relay.close())

    async def _attempt(self, request: APIRequest, call_next: object) -> _Attempt | None:
        if request.method.upper() != "POST" or request.path != _PATH:
            return None
        if (client := client_behind(call_next)) is None:
            self._relay.notices.once("notice.unknown_account")
            return None
        try:
            attempt = _Attempt(request)
        except (TypeError, ValueError, RecursionError) as error:  # another middleware's objects, perhaps
            self._relay.notices.unread_body(
                providers.ANTHROPIC.name, f"it is not plain JSON ({type(error).__name__})"
            )
            return None
        accounts.attach(attempt.request, await account_of(client, attempt.request))
        return attempt


class _Attempt:
    """Translates one of the SDK's attempts for the relay, and the relay's requests back for the SDK."""

    def __init__(self, original: APIRequest) -> None:
        self._original = original
        self._answer: APIResponse[Any] | AsyncAPIResponse[Any] | None = None
        headers = {name: value for name, value in original.headers.items() if isinstance(value, str)}
        query = {name: value for name, value in original.query_params.items() if isinstance(value, str)}
        content = encode_json(original.json)
        self.request = httpx2.Request("POST", _URL, params=query, headers=headers, content=content)
        # Bedrock may report an overflow as a stream's first event. The SDK has made that an SSE by then.
        self.route = Route(providers.ANTHROPIC, late_errors=original.stream)

    async def send(
        self, call: _Call, request: httpx2.Request, *, stream: bool = False, **_: object
    ) -> httpx2.Response:
        """A channel sets `stream` for the caller's request, and not for the relay's own calls."""
        if stream:
            self._answer = await call(self._turn(request))
            return self._answer.http_response
        if request.method != "POST":  # a question about the window, for which the clouds have no route
            return httpx2.Response(404, request=request)
        try:
            return _without_keys((await call(self._summary(request))).http_response)
        except anthropic.APIConnectionError as error:
            raise httpx2.ConnectError(type(error).__name__) from None

    def wrapped(self, response: httpx2.Response, kind: type[_Wrapper]) -> _Wrapper:
        if self._answer and self._answer.http_response is response:
            return cast(_Wrapper, self._answer)
        # Our own refusal. The SDK raises its error from the response alone, so it needs no client.
        client: Any = None
        options = self._original.options
        return kind(
            raw=response, cast_to=object, client=client, stream=False, stream_cls=None, options=options
        )

    def _turn(self, request: httpx2.Request) -> APIRequest:
        original, changed = self._original, request.content != self.request.content
        headers = {**original.headers, **_NO_NAMES}
        if original.stream:  # usage is read from the raw stream, so it must not come in br
            headers["accept-encoding"] = bodies.readable(self.request.headers.get("accept-encoding", "gzip"))
        return original.copy(headers=headers, body=decode_json(request.content) if changed else original.json)

    def _summary(self, request: httpx2.Request) -> APIRequest:
        # The client adds its own defaults again, such as the version that its cloud wants.
        headers: dict[str, str | anthropic.Omit] = {
            name: request.headers[name] if isinstance(value, str) else value
            for name, value in self._original.headers.items()
            if name in request.headers or not isinstance(value, str)
        }
        headers["anthropic-beta"] = request.headers.get("anthropic-beta") or anthropic.omit
        timeout = httpx2.Timeout(**request.extensions["timeout"])
        copy = self._original.copy(
            headers={**headers, **_NO_NAMES}, body=decode_json(request.content), timeout=timeout
        )
        copy.options.idempotency_key = None
        return APIRequest(options=copy.options, cast_to=copy.cast_to)


def _unnamed(request: APIRequest) -> APIRequest:
    named = any(name.lower() in _NO_NAMES for name in request.headers)
    return request.copy(headers={**request.headers, **_NO_NAMES}) if named else request


def _without_keys(response: httpx2.Response) -> httpx2.Response:
    """A failed summary's error is logged. When AWS refuses a signature, it quotes the session token."""
    if response.is_success:
        return response
    text = response.text
    for secret in secrets_of(response.request):
        text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
    headers = {name: value for name, value in response.headers.items() if not name.startswith("content-")}
    return httpx2.Response(response.status_code, headers=headers, text=text, request=response.request)
