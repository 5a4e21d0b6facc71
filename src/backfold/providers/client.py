"""Calls a model, tries again where that may help, and keeps keys out of the errors.

Summaries and our own agents both call through `ModelClient`. The rules for retries are at the end.
"""

from __future__ import annotations

import json
import random
import re
import time
from asyncio import sleep
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime

import httpx2

from backfold.errors import BackfoldError
from backfold.providers.endpoint import CredentialsError, Endpoint, Send
from backfold.providers.framing import Framer
from backfold.providers.plain import Json, as_object, as_text, dumps, get
from backfold.providers.rejections import rejection
from backfold.providers.replies import complaint, error_in, is_error

_TIMEOUT = httpx2.Timeout(600, connect=10)
_RESPELLINGS = 2
_SHORTEST_SECRET = 8  # Hiding a text of fewer characters would garble the error.
_LONGEST_PAUSE = 60.0  # A server that asks for more seconds will not answer within a summary's time.
_POINTLESS = re.compile(r"insufficient_quota|spend(?:ing)? (?:cap|limit)|usage limits", re.IGNORECASE)
_TRANSIENT = ("overloaded_error", "api_error", "rate_limit_error", "server_error", "rate_limit_exceeded")


class CallError(BackfoldError):
    """`kind` is unreachable, broken, unreadable or error. `said` is the server's own error, if any."""

    def __init__(self, kind: str, detail: str, said: object = None, pause: float | None = None) -> None:
        super().__init__(detail)
        self.kind, self.said = kind, said
        self.pause = pause  # seconds before another try, if one may help
        self.status = said.status_code if isinstance(said, httpx2.Response) else 0


@asynccontextmanager
async def connect(endpoint: Endpoint, max_retries: int = 2) -> AsyncIterator[ModelClient]:
    if endpoint.send:
        yield ModelClient(endpoint, endpoint.send, max_retries)
        return
    async with httpx2.AsyncClient(limits=httpx2.Limits(max_connections=None)) as http:

        async def send(request: httpx2.Request) -> httpx2.Response:
            for name, value in http.headers.items():  # Some gateways demand a user agent.
                request.headers.setdefault(name, value)
            return await http.send(request, stream=True)

        yield ModelClient(endpoint, send, max_retries)


class ModelClient:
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
        content = json.dumps(body, ensure_ascii=False, default=as_text).encode("utf-8", "replace")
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
        stream, streamed = self.endpoint.form.stream(), False
        framer = Framer(response.headers.get("content-type", ""))
        async for event in self._events(response, framer):
            if event == "[DONE]":
                return stream.response()
            streamed = True
            if text := stream.feed(self._checked(response, event, retries)):
                show(text)
        if stream.ended:
            return stream.response()
        # Some servers do not stream, and some end a stream with an error in plain JSON.
        if whole := self._checked(response, bytes(framer.rest), retries):
            return whole
        detail = self._detail(response, framer.rest.decode("utf-8", "replace").strip())
        broke_off = streamed or not framer.rest
        raise CallError("unreadable", detail, pause=backoff(retries) if broke_off else None)

    async def _events(self, response: httpx2.Response, framer: Framer) -> AsyncIterator[str]:
        try:
            async for chunk in response.aiter_bytes():
                for event in framer.feed(chunk):
                    yield event.decode("utf-8", "replace")
            for event in framer.feed(b"", last=True):
                yield event.decode("utf-8", "replace")
        except ValueError as error:
            raise CallError("unreadable", self._detail(response, str(error))) from None

    def _checked(self, response: httpx2.Response, data: str | bytes, retries: int) -> Json:
        if is_error(found := as_object(data)):
            detail = self._detail(response, complaint(found))
            raise CallError("error", detail, found, pause_after_body(found, retries))
        return found

    def _detail(self, response: httpx2.Response, words: str) -> str:
        return f"HTTP {response.status_code}: {self.endpoint.without_key(words, _SHORTEST_SECRET)[:600]}"


def pause_after(response: httpx2.Response, retries: int) -> float | None:
    """How long to wait before another try, or None if there should be none."""
    status, advice = response.status_code, response.headers.get("x-should-retry")
    transient = _is_transient(status) or advice == "true"
    if not transient or advice == "false" or _POINTLESS.search(response.text) or rejection(response):
        return None
    asked = _asked_pause(response)
    if asked is None:
        return backoff(retries)
    return asked if asked <= _LONGEST_PAUSE else None


def pause_after_body(body: Json, retries: int) -> float | None:
    """The same, for an error that came after status 200, as a whole body or as an event of a stream."""
    error = error_in(body)
    names = [str(get(error, field)) for field in ("code", "type")]
    statuses = (int(name) for name in names if re.fullmatch("[0-9]{3}", name))
    transient = any(name in _TRANSIENT for name in names) or any(map(_is_transient, statuses))
    if not transient or _POINTLESS.search(dumps(error)) or rejection(body):
        return None
    return backoff(retries)


def _is_transient(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def _asked_pause(response: httpx2.Response) -> float | None:
    in_body = re.search(r'"retryDelay":\s*"([\d.]+)s"', response.text)
    after = response.headers.get("retry-after") or (in_body[1] if in_body else "")
    with suppress(ValueError):
        return max(0.0, float(response.headers.get("retry-after-ms", "")) / 1000)
    with suppress(ValueError):
        return max(0.0, float(after))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
    return None


def backoff(retries: int) -> float:
    return min(0.5 * 2.0**retries, 8) * random.uniform(0.75, 1)
