"""A middleware for the Anthropic SDK. It runs before the SDK signs a request, so it works on every cloud."""

from __future__ import annotations

import inspect
import os
from collections.abc import Awaitable, Callable
from functools import partial
from types import MappingProxyType
from typing import Any, TypeVar, Unpack, cast

import httpx2

from backfold import providers
from backfold.integrations import missing
from backfold.providers.base import Route
from backfold.providers.plain import decode_json, encode_json, without
from backfold.relay import accounts, bodies, naming
from backfold.relay.accounts import Account, aws_keys, credentials, holder_of, secrets_of, subject_of
from backfold.relay.channel import AsyncChannel, SyncChannel, finish
from backfold.relay.clients import new_relay
from backfold.session.sessions import FrontSettings
from backfold.summarizers.request import Summarizer
from backfold.waiting import adrive, drive

try:
    import anthropic
    from anthropic import APIRequest, APIResponse, AsyncAPIResponse
    from anthropic._base_client import BaseClient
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
    """Folds every conversation of a sync or async client: `AnthropicBedrock(middleware=[…])`.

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

    async def _attempt(self, request: APIRequest, call_next: object) -> _SdkAttempt | None:
        if request.method.upper() != "POST" or request.path != _PATH:
            return None
        if (client := client_behind(call_next)) is None:
            self._relay.notices.once("notice.unknown_account")
            return None
        try:
            attempt = _SdkAttempt(request)
        except (TypeError, ValueError, RecursionError) as error:  # another middleware's objects, perhaps
            self._relay.notices.unread_body(
                providers.ANTHROPIC.name, f"it is not plain JSON ({type(error).__name__})"
            )
            return None
        accounts.attach(attempt.request, await account_of(client, attempt.request))
        return attempt


class _SdkAttempt:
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
        body = without(decode_json(request.content), "stream")  # The SDK would leave it in AWS's frames.
        copy = self._original.copy(headers={**headers, **_NO_NAMES}, body=body, timeout=timeout)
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


# The rest of this file finds whose credentials the client will add, once the middleware has run.


_AWS_ROLE_VARIABLES = ("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_ROLE_ARN")


def client_behind(call_next: object) -> Any:
    """The SDK does not tell a middleware its client, but the chain of functions after it ends in that."""
    waiting, seen = [call_next], set()
    while waiting:
        function = waiting.pop(0)
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        held = inspect.getclosurevars(function).nonlocals
        # Another middleware may hold some other client, so only the SDK's own function is believed.
        if function.__module__ == BaseClient.__module__ and isinstance(held.get("self"), BaseClient):
            return held["self"]
        waiting += [held["call_next"]] if "call_next" in held else held.values()
    return None


async def account_of(client: Any, request: httpx2.Request) -> Account | None:
    """None if the request shows all of its credentials, or the client uses the machine's own role."""
    shown = credentials(request)
    http = client._client  # noqa: SLF001 (it has no public name)
    defaults = httpx2.Request("POST", request.url, headers=http.headers, params=_query(client, http))
    added: list[object] = [pair for pair in credentials(defaults) if pair not in shown]
    added += [holder_of(auth, client) for auth in (client.custom_auth, http.auth) if auth is not None]
    if (key := getattr(client, "api_key", None)) and not any(key in value for _, value in shown):
        added.append(key)
    fetched, lasting = (None, None) if "authorization" in request.headers else await _token_holder(client)
    # Google's clients learn their project with their first token.
    names = (getattr(client, name, None) for name in ("project_id", "_project", "workspace_id"))
    place = [str(client.base_url), *(name for name in names if isinstance(name, str))]
    if hasattr(client, "aws_access_key") and not key:
        return _aws_account(client, (place, added))
    if not (added or fetched):
        return None
    return Account.of((place, added, fetched), lasting and (place, added, lasting))


def _query(client: Any, http: httpx2.Client) -> dict[str, str]:
    given = {**http.params, **client.default_query}
    return {name: value for name, value in given.items() if isinstance(value, str)}


async def _token_holder(client: Any) -> tuple[object, object]:
    """Whose bearer token a cloud's client sends, and what the token after it would have in common with it.

    This asks for the token as the client is about to, and so loads its default credentials.
    """
    # ruff: disable[SLF001] (the SDK has no public names for these)
    if provider := getattr(client, "_azure_ad_token_provider", None):
        # The application's own function fetched this token, so its claims can be believed.
        token = await _result(client._get_azure_ad_token())
        return subject_of(token) or holder_of(provider, client), None
    if token := getattr(client, "access_token", None):
        return token, "Google"
    if hasattr(client, "_ensure_access_token"):
        await _result(client._ensure_access_token())
        return _google_holder(client.credentials, client), None
    if hasattr(client, "_creds_state") and not client._skip_auth:
        await _result(client._get_token())
        if client._token_provider:
            return holder_of(client._token_provider, client), None
        return _google_holder(client._creds_state.credentials, client), None
    # ruff: enable[SLF001]
    return None, None


def _google_holder(given: Any, client: Any) -> object:
    is_bare_token = getattr(given, "refresh_token", "") is None and not given.refresh_handler
    return given.token if is_bare_token else holder_of(given, client)


def _aws_account(client: Any, place: tuple[list[str], list[object]]) -> Account | None:
    """In the order in which botocore looks for credentials."""
    if client.aws_access_key:
        return aws_keys(place, client.aws_access_key, client.aws_secret_key, from_environment=False)
    if not client.aws_profile and (key := os.environ.get("AWS_ACCESS_KEY_ID")):
        return aws_keys(place, key, os.environ.get("AWS_SECRET_ACCESS_KEY"), from_environment=True)
    role = [client.aws_profile] if client.aws_profile else [*map(os.environ.get, _AWS_ROLE_VARIABLES)]
    is_the_machines = not any(role) and not place[1] and not getattr(client, "workspace_id", None)
    return None if is_the_machines else Account.of((place, role))


async def _result(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
