"""Calls a model, tries again where that may help, and keeps keys out of the errors."""

from __future__ import annotations

import json
import re
from asyncio import sleep
from base64 import b64encode
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import httpx2

from backfold.errors import BackfoldError
from backfold.providers.calling.aws import CredentialsError
from backfold.providers.calling.endpoint import Endpoint, Send
from backfold.providers.calling.retries import backoff, pause_after, pause_after_body
from backfold.providers.plain import Json
from backfold.providers.routes import is_error
from backfold.providers.turns import TURNS
from backfold.providers.turns.base import as_object, complaint

_TIMEOUT = httpx2.Timeout(600, connect=10)
_RESPELLINGS = 2
_SHORTEST_SECRET = 8  # characters; hiding a shorter text would garble the error


class CallError(BackfoldError):
    """`kind` is unreachable, broken, unreadable or error. `said` is the server's own error, if any."""

    def __init__(self, kind: str, detail: str, said: object = None, pause: float | None = None) -> None:
        super().__init__(detail)
        self.kind, self.said = kind, said
        self.pause = pause  # seconds before another try, if one may help
        self.status = said.status_code if isinstance(said, httpx2.Response) else 0


@asynccontextmanager
async def connect(endpoint: Endpoint, max_retries: int = 2) -> AsyncIterator[Client]:
    if endpoint.send:
        yield Client(endpoint, endpoint.send, max_retries)
        return
    async with httpx2.AsyncClient(limits=httpx2.Limits(max_connections=None)) as http:

        async def send(request: httpx2.Request) -> httpx2.Response:
            for name, value in http.headers.items():  # Some gateways demand a user agent.
                request.headers.setdefault(name, value)
            return await http.send(request, stream=True)

        yield Client(endpoint, send, max_retries)


class Client:
    def __init__(self, endpoint: Endpoint, send: Send, max_retries: int) -> None:
        self.endpoint, self.send, self._max_retries = endpoint, send, max_retries
        self.host = endpoint.server

    async def call(self, path: str, body: Json, on_text: Callable[[str], None] = lambda text: None) -> Json:
        """The whole response, streamed or not. `on_text` gets the model's text as it arrives."""
        shown, respelled, retries = False, 0, 0

        def show(text: str) -> None:
            nonlocal shown
            shown = True
            on_text(text)

        while True:
            try:
                response = await self._call_once(path, body, show, retries)
            except CallError as error:
                other = self.endpoint.form.respell(body, str(error)) if 400 <= error.status < 500 else None
                if other and respelled < _RESPELLINGS:
                    body, respelled = other, respelled + 1
                elif shown or error.pause is None or retries >= self._max_retries:
                    raise  # After text was shown, another try would repeat it.
                else:
                    await sleep(error.pause)
                    retries += 1
            else:
                if not shown:  # The text came whole.
                    on_text(self.endpoint.form.answer(response).text)
                return response

    async def _call_once(self, path: str, body: Json, show: Callable[[str], None], retries: int) -> Json:
        content = json.dumps(body, ensure_ascii=False, default=_encoded).encode("utf-8", "replace")
        url = self.endpoint.url_for(path)
        request = httpx2.Request("POST", url, headers=self.endpoint.headers, content=content)
        request.headers.setdefault("content-type", "application/json")
        request.extensions["timeout"] = _TIMEOUT.as_dict()
        try:
            if self.endpoint.sign:
                self.endpoint.sign(request)
            response = await self.send(request)
            try:
                return await self._read(response, show, retries)
            finally:
                if not response.is_closed:  # A sync client's response is closed, and has no async close.
                    await response.aclose()
        except CredentialsError as error:
            raise CallError("error", str(error)) from None
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise CallError("unreachable", type(error).__name__, pause=backoff(retries)) from None
        except httpx2.RequestError as error:
            raise CallError("broken", type(error).__name__, pause=backoff(retries)) from None

    async def _read(self, response: httpx2.Response, show: Callable[[str], None], retries: int) -> Json:
        if not response.is_success:
            words = complaint(as_object(await response.aread())) or response.text
            raise CallError("error", self._detail(response, words), response, pause_after(response, retries))
        stream, received = TURNS[self.endpoint.form.name].stream(), bytearray()
        async for event in _events(response, received):
            if event.data.strip() == "[DONE]":
                return stream.response()
            if text := stream.feed(self._checked(response, event.data, retries)):
                show(text)
        if stream.ended:
            return stream.response()
        # Some servers do not stream, and some end a stream with an error in plain JSON.
        rest, events = re.subn(rb"(?m)^data:.*", b"", received)
        if whole := self._checked(response, rest, retries):
            return whole
        detail = self._detail(response, rest.decode("utf-8", "replace"))
        raise CallError("unreadable", detail, pause=backoff(retries) if events or not rest else None)

    def _checked(self, response: httpx2.Response, data: str | bytes, retries: int) -> Json:
        if is_error(found := as_object(data)):
            detail = self._detail(response, complaint(found))
            raise CallError("error", detail, found, pause_after_body(found, retries))
        return found

    def _detail(self, response: httpx2.Response, words: str) -> str:
        return f"HTTP {response.status_code}: {self.endpoint.without_key(words, _SHORTEST_SECRET)[:600]}"


def _encoded(data: bytes) -> str:
    """Some SDKs hold media and signatures as bytes."""
    return b64encode(data).decode()


def _events(response: httpx2.Response, received: bytearray) -> httpx2.EventSource:
    """A response's events, whatever content type it claims. Its bytes are also added to `received`."""

    async def chunks() -> AsyncIterator[bytes]:
        async for chunk in response.aiter_bytes():
            received.extend(chunk)
            yield chunk
        yield b"\n\n"  # Some servers leave out the blank line that ends the last event.

    label = {"content-type": "text/event-stream"}
    labelled = httpx2.Response(200, headers=label, content=chunks(), request=response.request)
    return httpx2.EventSource(labelled, max_event_size=None)
