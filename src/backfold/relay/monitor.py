"""The routes under /_backfold/, which the proxy answers itself."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

import httpx2

from backfold.phrases import LANGUAGES, phrase
from backfold.relay import metrics
from backfold.relay.access import Access, Sight, is_foreign
from backfold.relay.pipeline import Relay
from backfold.waiting import adrive

if TYPE_CHECKING:
    from backfold.relay.page_data import PageData
    from backfold.watch.live import Live

_ROOT = "_backfold"
_NEEDS = (("", Sight.FIGURES), ("api", Sight.FIGURES), ("health", Sight.HEALTH), ("metrics", Sight.METRICS))
_HEADERS = (
    ("cache-control", "no-store"),
    ("referrer-policy", "no-referrer"),  # the path may hold a token
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
)
_POLICY = "default-src 'none'; base-uri 'none'; frame-ancestors 'none'"
_PAGES = ("page", "fold_page", "side_page")
_JSON = "application/json"


@dataclass(frozen=True, slots=True)
class _Answer:
    status: int
    body: bytes = b""
    kind: str = "text/plain; charset=utf-8"
    headers: tuple[tuple[str, str], ...] = ()
    allowed: str = ""  # what the content security policy lets it use


def is_ours(path: str) -> bool:
    """Whether the path has `_backfold` at any depth, so that a mistyped address takes no token upstream."""
    return _ROOT in path and _ROOT in path.split("/")


class Monitor:
    def __init__(self, relay: Relay, access: Access) -> None:
        self._relay = relay
        self._access = access
        self._metrics = relay.metrics = metrics.Metrics()
        self._page: tuple[PageData, Live] | None = None
        # Pages are built one at a time, so that many viewers cannot slow the turns down.
        self._one_at_a_time = asyncio.Lock()

    async def respond(self, scope: Mapping[str, Any]) -> httpx2.Response:
        answer = await self._answer(scope)
        headers = [
            *_HEADERS,
            *answer.headers,
            ("content-security-policy", _POLICY + answer.allowed),
            ("content-type", answer.kind),
            ("content-length", str(len(answer.body))),
        ]
        return httpx2.Response(answer.status, headers=headers, stream=httpx2.ByteStream(answer.body))

    async def _answer(self, scope: Mapping[str, Any]) -> _Answer:
        headers, query = dict(scope["headers"]), dict(parse_qsl(scope["query_string"].decode("latin-1")))
        before, _, after = f"{scope['path']}/".partition(f"/{_ROOT}/")
        route, lang = after.rstrip("/"), _language(query, headers)
        sight, needs = self._access.sight(scope, before[1:]), dict(_NEEDS).get(route)

        def refuse(status: int, problem: str, *more: tuple[str, str]) -> _Answer:
            text = phrase(f"page.{problem}", lang)
            if route == "api":
                return _Answer(status, _json({"error": problem, "message": text}), _JSON, more)
            return _Answer(status, f"backfold: {text}\n".encode(), headers=more)

        if is_foreign(headers):
            return refuse(403, "foreign_origin")
        if needs is None:
            return refuse(404, "no_route")
        if before and sight < Sight.TEXT and not self._access.guards_figures:
            return refuse(404, "wrong_token")
        if sight < needs:
            if not self._access.guards_figures:
                return refuse(403, "foreign_host")
            return refuse(401, "needs_operator_token" if sight else "needs_token")
        if scope["method"] not in ("GET", "HEAD"):
            return refuse(405, "read_only", ("allow", "GET, HEAD"))
        if not after:  # the page's links are relative
            rest = httpx2.QueryParams(query)
            return _Answer(308, headers=(("location", f"{_ROOT}/?{rest}" if rest else f"{_ROOT}/"),))
        if route == "health":
            return await self._health(sight)
        if route == "metrics":
            return _Answer(200, await asyncio.to_thread(self._scrape), metrics.CONTENT_TYPE)
        if not all(re.fullmatch(r"[1-9][0-9]{0,8}", query.get(name, "1")) for name in _PAGES):
            return refuse(400, "bad_page")
        if not all(re.fullmatch(r"[0-9]{1,10}", query.get(name, "0")) for name in ("part", "at")):
            return refuse(400, "bad_place")
        async with self._one_at_a_time:
            page_data, live = self._page = self._page or await asyncio.to_thread(self._load)
            status, facts = await page_data.facts(query, lang, with_text=sight == Sight.TEXT)
            if route == "api":
                return _Answer(status, await asyncio.to_thread(live.as_json, facts), _JSON)
            page = await asyncio.to_thread(live.as_html, facts, query, lang)
        return _Answer(status, page, "text/html; charset=utf-8", allowed=live.allowed)

    async def _health(self, sight: Sight) -> _Answer:
        """A store that is down is no reason to take a replica out: it goes on from memory."""
        store_client = self._relay.store_client
        if store_client:
            await adrive(store_client.probe())
        problem = store_client.problem if store_client else None
        facts = {"status": "ok", "store": "down" if problem else "up"}
        if problem and sight >= Sight.STORE_PROBLEM:
            facts["problem"] = problem
        return _Answer(200, _json(facts), _JSON)

    def _scrape(self) -> bytes:
        relay = self._relay
        drivers, now = relay.pool.drivers(), relay.now()
        return self._metrics.text(
            conversations=len(drivers),
            open_breakers=sum(driver.state.learned.breaker.is_open(now) for driver in drivers),
            store_up=not (relay.store_client and relay.store_client.problem),
        )

    def _load(self) -> tuple[PageData, Live]:
        from backfold.relay.page_data import PageData
        from backfold.watch.live import Live

        return PageData(self._relay), Live()


def _language(query: Mapping[str, str], headers: Mapping[bytes, bytes]) -> str:
    accepted = headers.get(b"accept-language", b"").decode("latin-1").split(",")
    wanted = (name.strip()[:2].lower() for name in (query.get("lang", ""), *accepted))
    return next((name for name in wanted if name in LANGUAGES), LANGUAGES[0])


def _json(value: object) -> bytes:
    return json.dumps(value).encode()
