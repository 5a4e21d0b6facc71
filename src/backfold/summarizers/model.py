"""Summaries from a model, over any of the four APIs."""

from __future__ import annotations

import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from backfold import formats
from backfold.errors import SettingError
from backfold.formats.base import Format
from backfold.formats.models import window_of
from backfold.formats.plain import Json, dumps, get
from backfold.summarizers.request import SummaryError, SummaryRequest
from backfold.summarizers.retries import backoff, pause_after

if TYPE_CHECKING:
    import httpx2

_FIRST_LIMIT = 8192  # nearly every model allows this much output


Post = Callable[..., Awaitable["httpx2.Response"]]


def split_name(name: str) -> tuple[Format, str]:
    format, _, model = name.partition(":")
    if format not in formats.FORMATS or not model:
        known = ", ".join(formats.FORMATS)
        raise SettingError(f"summarizer {name!r}: expected FORMAT:MODEL, where FORMAT is one of {known}")
    return formats.FORMATS[format], model


class ModelSummarizer:
    """Asks the model named by "FORMAT:MODEL".

    The key and the base URL default to the variables that the provider's own SDK reads; a server with a
    URL of its own needs no key. `params` is merged into each request body, and None removes a field.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        window: int | None = None,
        headers: Mapping[str, str] | None = None,
        params: Mapping[str, Any] | None = None,
        max_retries: int = 2,
    ) -> None:
        self.name = model
        self._form, self._model = split_name(model)
        api = self._form.api
        self._url = (base_url or os.environ.get(api.url_variable) or api.url).rstrip("/")
        if not re.match(r"https?://[^/\s]", self._url):
            raise SettingError(f"summarizer {model!r}: the base URL must start with http:// or https://")
        from_environment = next(filter(None, map(os.environ.get, api.key_variables)), "")
        self._key = (from_environment if api_key is None else api_key).strip()
        if not self._key and not headers and self._url == api.url:
            raise SettingError(f"summarizer {model!r} needs a key: set {api.key_variables[0]}")
        self._window = window
        self._headers = {name.lower(): value for name, value in (headers or {}).items()}
        self._secrets = [self._key, *self._headers.values()]
        self._params = dict(params or {})
        self._max_retries = max_retries

    def __repr__(self) -> str:
        return f"ModelSummarizer({self.name!r})"

    @cached_property
    def window(self) -> int | None:
        """As given, or else from the model table. None: the session's is used."""
        return self._window or ((listed := window_of(self._model)) and listed.input_limit) or None

    def __call__(self, request: SummaryRequest) -> str:
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as pool:  # the caller's thread may already run a loop
            return pool.submit(asyncio.run, self.acall(request)).result()

    async def acall(self, request: SummaryRequest) -> str:
        """Sessions use this one, because cancelling it closes the connection."""
        # Limits count reasoning too, and the length of the answer itself is checked afterwards.
        limit = min(4 * request.max_tokens, max(_FIRST_LIMIT, request.max_tokens))
        async with self._connection() as post:
            answer = self._form.answer(await self._ask(post, request, limit))
            if answer.stop == "cut_off" and len(answer.text) < 4 * request.max_tokens:
                # Reasoning took the room. An answer that was itself too long would only get longer.
                try:
                    answer = self._form.answer(await self._ask(post, request, limit + _FIRST_LIMIT))
                except SummaryError:
                    raise SummaryError("cut_off") from None
        if answer.stop != "done":
            raise SummaryError(answer.stop)
        return answer.text

    async def _ask(self, post: Post, request: SummaryRequest, limit: int) -> Json:
        import httpx2

        # The task comes last as well: after a long text, models tend to continue it.
        text = f"{request.transcript}\n\nNow write the summary, inside <summary></summary> tags."
        path, body = self._form.summary_call(self._model, request.instructions, text, limit)
        body = _merged(body, self._params)
        url = self._endpoint(path)
        headers = self._form.headers(self._key) | self._headers
        retries, respelled = 0, False
        while True:
            try:
                response = await post(url, json=body, headers=headers)
            except httpx2.TransportError as error:
                problem = f"no answer from {httpx2.URL(url).netloc.decode()}: {type(error).__name__}"
                pause = backoff(retries)
            else:
                found = _json(response)
                if response.is_success and found and not found.get("error"):
                    return found
                problem = f"HTTP {response.status_code}: {_complaint(found) or response.text[:300]}"
                if (
                    not respelled
                    and response.is_client_error
                    and (other := self._form.respell(body, problem))
                ):
                    body, respelled = other, True
                    continue
                pause = pause_after(response, retries)
            if pause is None or retries >= self._max_retries:
                for secret in self._secrets:
                    problem = problem.replace(secret, "***") if len(secret) > 7 else problem
                raise SummaryError("error", problem)
            retries += 1
            await self._sleep(pause)

    def _endpoint(self, path: str) -> str:
        version = path.split("/")[1]
        return self._url.removesuffix(f"/{version}") + path  # users give it with or without the version

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[Post]:
        import httpx2

        async with httpx2.AsyncClient(timeout=httpx2.Timeout(600, connect=10)) as client:
            yield client.post

    async def _sleep(self, seconds: float) -> None:
        import asyncio

        await asyncio.sleep(seconds)


def _json(response: httpx2.Response) -> Json:
    try:
        found = response.json()
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def _complaint(body: Json) -> str:
    error = body.get("error")
    return dumps(get(error, "message") or error or "")[:600]


def _merged(body: Json, params: Json) -> Json:
    merged = dict(body)
    for name, value in params.items():
        nested = isinstance(value, dict) and isinstance(body.get(name), dict)
        merged[name] = _merged(body[name], value) if nested else value
    return {name: value for name, value in merged.items() if value is not None}
