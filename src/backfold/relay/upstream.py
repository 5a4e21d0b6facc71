"""The calls that the relay makes on a caller's behalf: summaries, and asking for the window."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from hashlib import sha256

import httpx2

from backfold.formats.models import Window
from backfold.formats.plain import Json
from backfold.formats.routes import WINDOW_PAGES, Route, stated_window
from backfold.relay import bodies
from backfold.relay.settings import ModelSettings
from backfold.relay.wire import Wire
from backfold.summarizers.model import ModelSummarizer, Post, split_name
from backfold.summarizers.request import Summarizer, SummaryRequest

_CREDENTIAL = re.compile(
    r"(?!.*(?:idempotency|cache|trace|request))(?:.*[-_])?"
    r"(?:auth|authorization|(?:api)?key|token|secret|organization|project|account)(?:[-_]id)?"
)
# About one request or one turn, and wrong on another.
_NOT_FOR_SUMMARIES = re.compile(
    r"host$|content-|accept|transfer-|expect$|.*idempotency|x-codex-|x-stainless-"
)


def credentials(request: httpx2.Request) -> list[tuple[str, str]]:
    pairs = (*request.headers.multi_items(), *request.url.params.multi_items())
    found = sorted((name, value) for name, value in pairs if _CREDENTIAL.fullmatch(name))
    # Beside a key, cookies are a load balancer's, and change by themselves.
    return found or [pair for pair in pairs if pair[0] == "cookie"]


def tenant(request: httpx2.Request, header: str | None) -> bytes:
    """Conversations are matched only within one upstream and one credential, or one value of `header`."""
    named = request.headers.get_list(header) if header else None
    who = ("named", named) if named and any(named) else credentials(request)
    return sha256(repr((request.url.netloc, who)).encode()).digest()


def summarizer_for(
    settings: ModelSettings, wire: Wire, request: httpx2.Request, route: Route, model: str
) -> Summarizer | None:
    """A named model is asked at the same upstream when that speaks its API, and it has no URL of its own."""
    chosen = settings.summarizer or f"{route.form.name}:{model or 'default'}"
    if not isinstance(chosen, str):
        return chosen
    if chosen == "digest":
        return None
    path = None if settings.summarizer_url else route.summary_path(request.url.path, *split_name(chosen))
    if path is not None:
        return _SameUpstream(chosen, wire, request, path, own_window=settings.summarizer is not None)
    if settings.summarizer is None:  # a wrapped login, which takes no calls of ours
        return None
    return _elsewhere(chosen, settings.summarizer_url)


class _SameUpstream(ModelSummarizer):
    def __init__(
        self, name: str, wire: Wire, request: httpx2.Request, path: str, *, own_window: bool
    ) -> None:
        pairs = (
            (name.decode("latin-1").lower(), value.decode("latin-1")) for name, value in request.headers.raw
        )
        headers = {name: value for name, value in pairs if not _NOT_FOR_SUMMARIES.match(name)}
        super().__init__(name, base_url="http://upstream", api_key="", headers=headers)
        self._secrets = [value.rpartition(" ")[2] for _, value in credentials(request)]
        self._wire = wire
        self._request_url = request.url
        self._path = path
        if not own_window:
            self.window = None  # the session's, which may be smaller than the table says

    def _endpoint(self, path: str) -> str:
        return str(self._request_url.copy_with(path=self._path).copy_remove_param("alt"))

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[Post]:
        async def post(url: str, json: Json, headers: dict[str, str]) -> httpx2.Response:
            raw = httpx2.Headers(headers, encoding="latin-1").raw  # the bytes that the caller sent
            timeout = {"timeout": httpx2.Timeout(600, connect=10).as_dict()}
            return await self._wire.fetch(
                httpx2.Request("POST", url, json=json, headers=raw, extensions=timeout)
            )

        yield post


def _elsewhere(name: str, url: str | None) -> Summarizer:
    try:
        return ModelSummarizer(name, base_url=url)
    except ValueError as error:  # no key: each summary fails and says so, and the agent goes on
        problem = error

        def fail(request: SummaryRequest) -> str:
            raise problem

        return fail


def is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".local", ".internal", ".lan", ".localhost"))


async def ask_window(wire: Wire, request: httpx2.Request, model: str) -> Window | None:
    headers = [pair for pair in credentials(request) if pair[0] in request.headers]
    for path, field in WINDOW_PAGES:
        url = request.url.copy_with(raw_path=path.encode())
        asking = httpx2.Request(
            "GET", url, headers=headers, extensions={"timeout": httpx2.Timeout(2).as_dict()}
        )
        with suppress(httpx2.HTTPStatusError, httpx2.DecodingError, ValueError):
            try:
                page = (await wire.fetch(asking)).raise_for_status().content
            except httpx2.TransportError:
                return None
            if size := stated_window(bodies.loads(page), field, model):
                return Window(size, size)
    return None
