"""Streams a model's replies, over any of the four APIs."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

import httpx2

from backfold.agents.errors import AgentError
from backfold.core.text import one_line
from backfold.formats import routes
from backfold.formats.plain import Json
from backfold.formats.turns import TURNS
from backfold.formats.turns.base import Reply, Turns, as_object, complaint
from backfold.summarizers.retries import backoff, pause_after

_RETRIES = 2
_REAL_KEY = 20  # characters; a shorter key is a placeholder, such as "lm-studio", that any text may hold


class ModelError(AgentError):
    """`said` is the server's own error, for `Session.observe_error`."""

    said: object = None
    pause: float | None = None  # before another try, if one may help


class Endpoint:
    """Where "FORMAT:MODEL" is served, and its key."""

    def __init__(self, name: str, base_url: str | None) -> None:
        format, _, model = name.partition(":")
        if format not in TURNS or not model or not model.isprintable():
            raise AgentError("model.name", name=name, formats=", ".join(TURNS))
        self.name = name
        self.turns: Turns = TURNS[format](model)
        api = self.turns.form.api
        self.url = (base_url or os.environ.get(api.url_variable) or api.url).rstrip("/")
        try:
            self.address = httpx2.URL(self.url)
        except (httpx2.InvalidURL, ValueError):
            self.address = httpx2.URL()
        port = self.address.port or 0
        if self.address.scheme not in ("http", "https") or not self.address.host or not 0 <= port < 65536:
            raise AgentError("model.url", url=one_line(self.url))
        self.key_variable = next(filter(os.environ.get, api.key_variables), api.key_variables[0])
        self.key = os.environ.get(self.key_variable, "").strip()
        if not self.key and self.url == api.url:
            raise AgentError("model.no_key", name=name, variable=self.key_variable)
        if not (self.key.isascii() and self.key.isprintable()):
            raise AgentError("model.bad_key", variable=self.key_variable)

    def without_key(self, text: str) -> str:
        return text.replace(self.key, "***") if len(self.key) >= _REAL_KEY else text


class Model:
    def __init__(self, endpoint: Endpoint, client: httpx2.AsyncClient) -> None:
        self.endpoint = endpoint
        self.turns = endpoint.turns
        self.has_answered = False
        self._client = client
        self._headers = self.turns.form.headers(endpoint.key)
        self._host = endpoint.address.netloc.decode()

    async def ask(self, request: Json, on_text: Callable[[str], None]) -> Reply:
        shown, retries = False, 0

        def show(text: str) -> None:
            nonlocal shown
            shown = True
            on_text(text)

        while True:
            try:
                reply = await self._ask_once(request, show, retries)
            except ModelError as error:
                if shown or error.pause is None or retries == _RETRIES:  # shown text cannot be taken back
                    raise
                await asyncio.sleep(error.pause)
                retries += 1
            else:
                if not shown:  # it came whole
                    on_text(reply.text)
                return reply

    async def stated_window(self) -> int:
        """The window that a local server says it loaded the model with, or 0."""
        for path, field in routes.WINDOW_PAGES:
            url = self.endpoint.address.copy_with(raw_path=path.encode())
            try:
                with suppress(httpx2.ReadTimeout, httpx2.DecodingError):
                    page = await self._client.get(url, headers=self._headers, timeout=3)
                    if window := routes.stated_window(as_object(page.content), field, self.turns.model):
                        return window
            except httpx2.TransportError as error:
                raise self._error("model.unreachable", type(error).__name__) from None
        return 0

    async def _ask_once(self, request: Json, show: Callable[[str], None], retries: int) -> Reply:
        path, body = self.turns.wire(request)
        url = self.endpoint.url.removesuffix("/" + path.split("/")[1]) + path  # with or without the version
        content = json.dumps(body, ensure_ascii=False).encode("utf-8", "replace")
        headers = self._headers | {"content-type": "application/json"}
        try:
            async with self._client.stream("POST", url, content=content, headers=headers) as response:
                if response.is_success:
                    return await self._read(response, show, retries)
                await response.aread()
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise self._error("model.unreachable", type(error).__name__, backoff(retries)) from None
        except httpx2.RequestError as error:
            raise self._error("model.broken", type(error).__name__, backoff(retries)) from None
        key = {401: "model.unauthorized", 404: "model.not_found"}.get(response.status_code, "model.error")
        words = f"HTTP {response.status_code}: {complaint(as_object(response.content)) or response.text}"
        raise self._error(key, words, pause_after(response, retries), response)

    async def _read(self, response: httpx2.Response, show: Callable[[str], None], retries: int) -> Reply:
        try:
            whole = await self._assemble(response, show)
            reply = self.turns.reply(whole) if self.turns.reply_field in whole else None
        except (TypeError, LookupError, AttributeError):  # events of some other shape
            raise self._error("model.unreadable") from None
        if reply is None:
            raise self._error("model.unreadable", pause=backoff(retries))
        self.has_answered = True
        return reply

    async def _assemble(self, response: httpx2.Response, show: Callable[[str], None]) -> Json:
        stream, others = self.turns.stream(), []
        async with aclosing(_lines(response)) as lines:
            async for line in lines:
                if not line.startswith(b"data:"):
                    others.append(line)
                elif line[5:].strip() == b"[DONE]":
                    return stream.response()
                elif text := stream.feed(self._checked(line[5:])):
                    show(text)
        return stream.response() if stream.ended else self._checked(b"".join(others))  # not all stream

    def _checked(self, data: bytes) -> Json:
        if routes.is_error(found := as_object(data)):
            raise self._error("model.error", complaint(found), said=found)
        return found

    def _error(
        self, key: str, words: str = "", pause: float | None = None, said: object = None
    ) -> ModelError:
        detail = one_line(self.endpoint.without_key(words))
        error = ModelError(key, host=self._host, detail=detail, variable=self.endpoint.key_variable)
        error.pause, error.said = pause, said
        return error


async def _lines(response: httpx2.Response) -> AsyncGenerator[bytes]:
    # Split as bytes: a text reader would also break at U+2028, which JSON strings may hold.
    rest = b""
    async for chunk in response.aiter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield line
    yield rest
