"""Attaches backfold to a boto3 or aioboto3 client of Bedrock. It acts before the client signs a request."""

from __future__ import annotations

import os
import re
from base64 import b64decode
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing
from functools import wraps
from typing import Any, TypeVar, Unpack

import httpx2

from backfold import providers
from backfold.errors import SettingError
from backfold.integrations import missing
from backfold.providers import converse
from backfold.providers.framing import LINES
from backfold.providers.plain import Json, decode_json, encode_json, get
from backfold.relay import accounts, naming
from backfold.relay.bodies import HEADER
from backfold.relay.channel import AsyncChannel, SyncChannel, finish
from backfold.relay.clients import new_relay
from backfold.relay.pipeline import Relay
from backfold.session.sessions import FrontSettings
from backfold.summarizers.request import Summarizer
from backfold.waiting import adrive, drive

try:
    from botocore.credentials import RefreshableCredentials
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.serialize import create_serializer
except ImportError as error:
    raise missing("boto3", error) from error

__all__ = ["attach"]

Client = TypeVar("Client")

_SERVICE = "bedrock-runtime"
_METHODS = (("Converse", "converse"), ("ConverseStream", "converse_stream"))


def attach(
    client: Client,
    *,
    summarizer: str | Summarizer | None = None,
    **settings: Unpack[FrontSettings],
) -> Client:
    """Makes this client's `converse` and `converse_stream` fold their conversations, and returns it.

    By default the request's own model writes the summaries, through this client, and those calls are billed.
    The arguments are those of `backfold.http_client`. In `requestMetadata`, the entries `x-backfold-id` and
    `x-backfold-owner` name a conversation.
    """
    service = getattr(getattr(getattr(client, "meta", None), "service_model", None), "service_name", None)
    if service != _SERVICE:
        found = f"one of {service!r}" if service else type(client).__name__
        raise SettingError(f"attach takes a boto3 or an open aioboto3 client of {_SERVICE!r}, found {found}")
    if isinstance(vars(client).get("_backfold"), _Attachment):
        raise SettingError("backfold is attached to this client already")
    relay = new_relay(summarizer, settings)
    vars(client)["_backfold"] = _Attachment(client, relay)
    return client


class _Attachment:
    """botocore's events cannot send a request again with another body, so the methods are wrapped."""

    def __init__(self, client: Any, relay: Relay) -> None:
        self._client, self._relay = client, relay
        self._is_async = hasattr(client, "__aenter__")
        self._methods = {operation: getattr(client, name) for operation, name in _METHODS}
        self._close = client.close
        for operation, name in _METHODS:
            setattr(client, name, self._wrapped(operation))
        client.close = self._aclose_both if self._is_async else self._close_both
        for operation in ("InvokeModel", "InvokeModelWithResponseStream"):
            client.meta.events.register(f"before-call.{_SERVICE}.{operation}", self._invoked)

    def _wrapped(self, operation: str) -> Callable[..., Any]:
        def method(**params: Any) -> Json:
            return finish(self._call(operation, params))

        async def async_method(**params: Any) -> Json:
            return await self._call(operation, params)

        # botocore builds a method's docstring when it is read, which is slow.
        return wraps(self._methods[operation], ("__name__",))(async_method if self._is_async else method)

    async def _call(self, operation: str, params: Json) -> Json:
        try:
            call = ConverseCall(self._client, self._operate, operation, params)
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            result = await self._operate(operation, unnamed(params))  # it usually raises, and says why
            problem = f"its parameters cannot be serialized ({type(error).__name__})"
            self._relay.notices.unread_body(providers.CONVERSE.name, problem)
            return result
        if self._is_async:
            return call.outcome(await self._relay.handle(call.request, AsyncChannel(call.send)))
        channel = SyncChannel(lambda request, **how: finish(call.send(request, **how)))
        return call.outcome(await self._relay.handle(call.request, channel))

    async def _operate(self, operation: str, params: Json) -> Json:
        called = self._methods[operation](**params)
        result: Json = await called if self._is_async else called
        return result

    def _invoked(self, params: Json, **_: object) -> None:
        if isinstance(body := get(params, "body"), bytes) and b'"messages"' in body:
            self._relay.notices.once("notice.unread_route", api="InvokeModel")

    def _close_both(self) -> None:
        drive(self._relay.close())
        self._close()

    async def _aclose_both(self) -> None:
        await adrive(self._relay.close())
        await self._close()


# The rest of this file turns the client's call into HTTP for the relay, and the relay's requests into calls.


# Calls one of the client's own methods, by its operation's name.
Operate = Callable[[str, Json], Awaitable[Json]]

_URL = "https://bedrock-sdk.invalid"  # the client picks the real one later; nothing is sent here
_NAMES = (naming.ID, naming.OWNER)
_MACHINES_ROLE = ("iam-role", "container-role")  # botocore's names for where it found credentials


def unnamed(params: Json) -> Json:
    """Without the entries that name a conversation, which are not for the provider."""
    metadata = params.get("requestMetadata")
    if not isinstance(metadata, dict) or metadata.keys().isdisjoint(_NAMES):
        return params
    rest = {name: value for name, value in metadata.items() if name not in _NAMES}
    others = {name: value for name, value in params.items() if name != "requestMetadata"}
    return others | ({"requestMetadata": rest} if rest else {})  # an empty one is refused


class ConverseCall:
    def __init__(self, client: Any, operate: Operate, operation: str, params: Json) -> None:
        self._client, self._operate, self._operation = client, operate, operation
        self._params = unnamed(params)
        self._result: Json | ClientError | None = None
        self._answer: httpx2.Response | None = None
        self._lines: _EventLines | None = None
        model = client.meta.service_model.operation_model(operation)
        wire = create_serializer("rest-json", include_validation=False).serialize_to_request(
            self._params, model
        )
        given = params.get("requestMetadata") or {}
        names = [(name.encode(), _text(given[name]).encode()) for name in _NAMES if name in given]
        self.request = httpx2.Request("POST", _URL + wire["url_path"], headers=names, content=wire["body"])
        accounts.attach(self.request, _account_of(client))

    async def send(self, request: httpx2.Request, *, stream: bool = False, **_: object) -> httpx2.Response:
        """A channel sets `stream` for the caller's request, and not for the relay's own calls."""
        if not stream:
            return await self._summary(request)
        params = self._params
        if request.content != self.request.content:
            params = params | self._decoded({"messages": decode_json(request.content)["messages"]})
        try:
            self._result = result = await self._operate(self._operation, params)
        except ClientError as error:
            self._result, self._answer = error, _failure(error, request)
            return self._answer
        if "stream" in result:
            self._lines = _EventLines(result["stream"])
            self._answer = httpx2.Response(200, headers={"content-type": LINES}, stream=self._lines)
        else:
            self._answer = httpx2.Response(200, content=_encoded(result))
        return self._answer

    def outcome(self, response: httpx2.Response) -> Json:
        """What the client's method returns or raises, given the relay's response."""
        if response is not self._answer:
            raise self._refusal(response)
        if isinstance(self._result, ClientError):
            raise self._result
        result: Any = self._result
        headers = result.setdefault("ResponseMetadata", {}).setdefault("HTTPHeaders", {})
        headers[HEADER] = response.headers.get(HEADER, "passed")
        if self._lines:
            result["stream"] = _Events(self._lines, response.stream)
        return dict(result)

    def _refusal(self, response: httpx2.Response) -> Exception:
        said = decode_json(response.read())
        error = {"Code": said["__type"], "Message": said["message"]}
        metadata = {"HTTPStatusCode": response.status_code, "HTTPHeaders": {HEADER: response.headers[HEADER]}}
        parsed = {"Error": error, "message": said["message"], "ResponseMetadata": metadata}
        refusal: Exception = self._client.exceptions.from_code(said["__type"])(parsed, self._operation)
        return refusal

    async def _summary(self, request: httpx2.Request) -> httpx2.Response:
        if not (path := converse.ROUTE.search(request.url.path)):  # a question about the window
            return httpx2.Response(404, request=request)
        params = self._decoded(decode_json(request.content)) | {"modelId": path[1]}
        try:
            result = await self._operate("Converse", params)
        except ClientError as error:
            return _failure(error, request)
        except BotoCoreError as error:  # its text may quote the request
            return _final(503, type(error).__name__, request)
        return httpx2.Response(200, content=_encoded(result), request=request)

    def _decoded(self, body: Json) -> Json:
        return dict(
            _with_bytes(body, self._client.meta.service_model.operation_model("Converse").input_shape)
        )


class _EventLines(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """A stream's events as lines of JSON. Each event also waits in `read`, until the caller takes it."""

    def __init__(self, events: Any) -> None:
        self.events = events
        self.read: deque[Json | ClientError] = deque()

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from map(self._line, self.events)
        except ClientError as error:
            yield self._line(error)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async with aclosing(aiter(self.events)) as events:
                async for event in events:
                    yield self._line(event)
        except ClientError as error:
            yield self._line(error)

    def close(self) -> None:
        self.events.close()

    async def aclose(self) -> None:
        self.events.close()

    def _line(self, event: Json | ClientError) -> bytes:
        self.read.append(event)
        return _encoded({"error": str(event)} if isinstance(event, ClientError) else event) + b"\n"


class _Events:
    """In place of botocore's `EventStream`. The relay sees each event before the caller does."""

    def __init__(self, lines: _EventLines, relayed: Any) -> None:
        self._lines, self._relayed = lines, relayed

    def __iter__(self) -> Iterator[Json]:
        for _ in self._relayed:
            yield self._take()

    async def __aiter__(self) -> AsyncIterator[Json]:
        async for _ in self._relayed:
            yield self._take()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lines.events, name)

    def _take(self) -> Json:
        if isinstance(event := self._lines.read.popleft(), ClientError):
            raise event
        return event


def _account_of(client: Any) -> accounts.Account | None:
    """Whose credentials the client will sign with. None for the machine's own role."""
    place, source = client.meta.endpoint_url, client._get_credentials()  # noqa: SLF001 (it has no public name)
    if source is None or source.method in _MACHINES_ROLE:
        account = None
    elif isinstance(source, RefreshableCredentials):  # reading its keys would fetch new ones
        account = accounts.Account.of((place, accounts.holder_of(source, client)))
    else:
        in_environment = source.method == "env"
        account = accounts.aws_keys(
            place, source.access_key, source.secret_key, from_environment=in_environment
        )
    # Which of the two botocore uses depends on how the client was made, so both count.
    api_key = os.environ.get("AWS_BEARER_TOKEN_BEDROCK")
    return accounts.Account.of((place, api_key, account)) if api_key else account


def _with_bytes(value: Any, shape: Any) -> Any:
    """botocore wants the bytes that the wire has in base64."""
    if shape.type_name == "blob":
        return b64decode(value)
    if shape.type_name == "list":
        return [_with_bytes(item, shape.member) for item in value]
    if shape.type_name == "structure" and shape.members:  # a document has none, and is free JSON
        members = shape.members
        return {
            name: _with_bytes(item, members[name]) if name in members else item
            for name, item in value.items()
        }
    return value


def _encoded(result: Json) -> bytes:
    return encode_json({name: value for name, value in result.items() if name != "ResponseMetadata"})


def _text(name: object) -> str:
    return "" if name is None else str(name)  # an empty name is refused, since it may be a lost login


def _failure(error: ClientError, request: httpx2.Request) -> httpx2.Response:
    """A failed summary's error is logged. When AWS refuses a signature, it quotes the session token."""
    message = re.sub(r"(?i)(x-amz-security-token:)\S+", r"\1***", str(error))
    status = get(error.response, "ResponseMetadata", "HTTPStatusCode")
    return _final(status if isinstance(status, int) and status >= 400 else 400, message, request)


def _final(status: int, message: str, request: httpx2.Request) -> httpx2.Response:
    """The client has had its own retries."""
    return httpx2.Response(
        status, headers={"x-should-retry": "false"}, json={"message": message}, request=request
    )
