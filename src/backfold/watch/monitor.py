"""The routes under /_backfold/, which the proxy answers itself, and who may use them.

`Access` gives each request a `Sight`, and `Monitor` answers as far as that sight allows.
"""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
import json
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from types import MappingProxyType
from typing import Any
from urllib.parse import parse_qsl

import httpx2

from backfold.phrases import LANGUAGES, phrase
from backfold.waiting import adrive
from backfold.watch.facts import chart_points
from backfold.watch.metrics import CONTENT_TYPE, Metrics
from backfold.watch.page import Page, Watched

TOKEN_HEADER = b"x-backfold-token"
_FORWARDED = (b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip", b"via")
_ROOT = "_backfold"
_HEADERS = (
    ("cache-control", "no-store"),
    ("referrer-policy", "no-referrer"),  # The path may hold a token.
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
)
_POLICY = "default-src 'none'; base-uri 'none'; frame-ancestors 'none'"
_JSON = "application/json"


class Sight(IntEnum):
    """What a viewer may see. Each level includes those before it."""

    HEALTH = 0
    METRICS = 1
    FIGURES = 2  # the page, without any text of a conversation
    STORE_PROBLEM = 3  # why the store is down, which names its address
    TEXT = 4


_ROUTES = MappingProxyType(
    {"": Sight.FIGURES, "api": Sight.FIGURES, "health": Sight.HEALTH, "metrics": Sight.METRICS}
)


def is_ours(path: str) -> bool:
    """Whether the path has `_backfold` at any depth, so that a mistyped address takes no token upstream."""
    return _ROOT in path and _ROOT in path.split("/")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Access:
    """Only the operator token or the page token opens conversation text.

    Being local does not, since a machine has other accounts. Nor does `token`, which all clients share.
    The page token opens the text and closes nothing, while an operator token also guards the figures.
    """

    def __init__(
        self, token: str | None, operator_token: str | None, page_token: str | None, *, behind_gateway: bool
    ) -> None:
        self._token = token
        self._operator_token = operator_token
        self._page_token = page_token
        self._behind_gateway = behind_gateway
        self.guards_figures = bool(token or operator_token)

    def opens_text(self, given: bytes) -> bool:
        return _matches(given, self._operator_token) or _matches(given, self._page_token)

    def sight(self, scope: Mapping[str, Any], token_in_path: str) -> Sight:
        headers = dict(scope["headers"])
        given = token_in_path.encode("utf-8", "replace") or headers.get(TOKEN_HEADER, b"")
        if self.opens_text(given):
            return Sight.TEXT
        # DNS rebinding lets another site reach loopback, but its name still shows in the Host header.
        host = re.fullmatch(rb"\[?(.*?)\]?(?::\d+)?", headers.get(b"host", b"").lower(), re.DOTALL)
        address = (scope.get("server") or [""])[0]
        local = is_loopback(address) and bool(host and is_loopback(host[1].decode("latin-1")))
        is_client = _matches(given, self._token) if self._token else (local and not token_in_path)
        if not is_client:
            return Sight.HEALTH
        if self._operator_token:
            return Sight.METRICS
        relayed = self._behind_gateway or any(name in headers for name in _FORWARDED)
        return Sight.STORE_PROBLEM if local and not relayed else Sight.FIGURES


class Monitor:
    def __init__(self, access: Access, watched: Watched) -> None:
        self.metrics = Metrics()
        self._access, self._watched = access, watched
        self._page = Page(watched)
        # One thread builds all pages in turn, so that many viewers cannot slow the agents' requests down.
        self._page_thread = ThreadPoolExecutor(1)

    async def respond(self, scope: Mapping[str, Any]) -> httpx2.Response:
        """Answers an ASGI request for /_backfold/ROUTE or /TOKEN/_backfold/ROUTE."""
        headers, query = dict(scope["headers"]), dict(parse_qsl(scope["query_string"].decode("latin-1")))
        before, _, after = f"{scope['path']}/".partition(f"/{_ROOT}/")
        route, lang = after.rstrip("/"), _language(query, headers)
        sight = self._access.sight(scope, before[1:])

        def refuse(status: int, problem: str, **more: str) -> httpx2.Response:
            text = phrase(f"page.{problem}", lang)
            if route == "api":
                return _response(status, _json({"error": problem, "message": text}), _JSON, **more)
            return _response(status, f"backfold: {text}\n".encode(), **more)

        if _is_foreign(headers):
            return refuse(403, "foreign_origin")
        if route not in _ROUTES:
            return refuse(404, "no_route")
        if before and sight < Sight.TEXT and not self._access.guards_figures:
            return refuse(404, "wrong_token")
        if sight < _ROUTES[route]:
            if not self._access.guards_figures:
                return refuse(403, "foreign_host")
            return refuse(401, "needs_token" if sight == Sight.HEALTH else "needs_operator_token")
        if scope["method"] not in ("GET", "HEAD"):
            return refuse(405, "read_only", allow="GET, HEAD")
        if not after:  # The page's links are relative, so its address must end with a slash.
            return _response(308, b"", location=f"{_ROOT}/?{httpx2.QueryParams(query)}".removesuffix("?"))
        if route == "health":
            return _response(200, await self._health(sight), _JSON)
        if route == "metrics":
            return _response(200, await asyncio.to_thread(self._scrape), CONTENT_TYPE)
        if not _all_match(r"[1-9][0-9]{0,8}", query, "page", "fold_page", "side_page"):
            return refuse(400, "bad_page")
        if not _all_match(r"[0-9]{1,10}", query, "part", "at"):
            return refuse(400, "bad_place")
        return await asyncio.wrap_future(self._page_thread.submit(self._show, route, query, lang, sight))

    def _show(self, route: str, query: Mapping[str, str], lang: str, sight: Sight) -> httpx2.Response:
        page = self._page
        status, facts = page.facts(query, lang, with_text=sight == Sight.TEXT)
        if route == "api":
            return _response(status, json.dumps(facts, default=chart_points).encode(), _JSON)
        return _response(status, page.as_html(facts, query, lang), "text/html; charset=utf-8", page.allowed)

    async def _health(self, sight: Sight) -> bytes:
        """The status is "ok" even while the store is down, since a replica then goes on from memory."""
        if self._watched.store_client:
            await adrive(self._watched.store_client.probe())
        problem = self._watched.store_problem
        facts = {"status": "ok", "store": "down" if problem else "up"}
        if problem and sight >= Sight.STORE_PROBLEM:
            facts["problem"] = problem
        return _json(facts)

    def _scrape(self) -> bytes:
        conversations, now = self._watched.in_memory(), self._watched.now()
        return self.metrics.text(
            conversations=len(conversations),
            open_breakers=sum(one.state.learned.breaker.is_open(now) for one in conversations),
            store_up=not self._watched.store_problem,
        )


def _response(
    status: int, body: bytes, kind: str = "text/plain; charset=utf-8", allowed: str = "", **more: str
) -> httpx2.Response:
    """`allowed` is what the content security policy lets the body use, and `more` are further headers."""
    headers = [
        *_HEADERS,
        *more.items(),
        ("content-security-policy", _POLICY + allowed),
        ("content-type", kind),
        ("content-length", str(len(body))),
    ]
    return httpx2.Response(status, headers=headers, stream=httpx2.ByteStream(body))


def _matches(given: bytes, token: str | None) -> bool:
    return bool(token and hmac.compare_digest(given, token.encode()))


def _is_foreign(headers: Mapping[bytes, bytes]) -> bool:
    """Whether another site's page sent the request. Another port of this host is another site."""
    origin = headers.get(b"origin")
    return origin is not None and origin.lower().partition(b"://")[2] != headers.get(b"host", b"?").lower()


def _all_match(pattern: str, query: Mapping[str, str], *names: str) -> bool:
    return all(re.fullmatch(pattern, query[name]) for name in names if name in query)


def _language(query: Mapping[str, str], headers: Mapping[bytes, bytes]) -> str:
    accepted = headers.get(b"accept-language", b"").decode("latin-1").split(",")
    wanted = (name.strip()[:2].lower() for name in (query.get("lang", ""), *accepted))
    return next((name for name in wanted if name in LANGUAGES), LANGUAGES[0])


def _json(value: object) -> bytes:
    return json.dumps(value).encode()
