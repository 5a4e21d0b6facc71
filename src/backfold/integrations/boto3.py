"""Attaches backfold to a boto3 or aioboto3 client of Bedrock. It acts before the client signs a request."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, Unpack

from backfold import providers
from backfold.errors import SettingError
from backfold.integrations._extras import missing
from backfold.providers.plain import Json, get
from backfold.relay.channel import AsyncChannel, SyncChannel, finish
from backfold.relay.clients import new_relay
from backfold.relay.pipeline import Relay
from backfold.session.sessions import FrontSettings
from backfold.summarizers.request import Summarizer
from backfold.waiting import adrive, drive

try:
    from backfold.integrations._converse_call import ConverseCall, unnamed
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
    """Makes this client's `converse` and `converse_stream` compress their conversations, and returns it.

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
