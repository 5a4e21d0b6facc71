"""Who may see the page, its API and the metrics."""

from __future__ import annotations

import hmac
import ipaddress
import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

TOKEN_HEADER = b"x-backfold-token"
_FORWARDED = (b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip", b"via")


class Sight(IntEnum):
    """What a viewer may see. Each level includes those before it."""

    HEALTH = 0
    METRICS = 1
    FIGURES = 2  # the page, without any text of a conversation
    STORE_PROBLEM = 3  # why the store is down, which names its address
    TEXT = 4


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_foreign(headers: Mapping[bytes, bytes]) -> bool:
    """Whether another site's page sent it. Another port of this host is another site."""
    origin = headers.get(b"origin")
    return origin is not None and origin.lower().partition(b"://")[2] != headers.get(b"host", b"?").lower()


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

    @property
    def guards_figures(self) -> bool:
        return bool(self._token or self._operator_token)

    def opens_text(self, given: bytes) -> bool:
        return _matches(given, self._operator_token) or _matches(given, self._page_token)

    def sight(self, scope: Mapping[str, Any], in_path: str) -> Sight:
        headers = dict(scope["headers"])
        given = in_path.encode("utf-8", "replace") or headers.get(TOKEN_HEADER, b"")
        if self.opens_text(given):
            return Sight.TEXT
        # DNS rebinding lets another site reach loopback, but its name still shows in the Host header.
        host = re.fullmatch(rb"\[?(.*?)\]?(?::\d+)?", headers.get(b"host", b"").lower(), re.DOTALL)
        address = (scope.get("server") or [""])[0]
        local = is_loopback(address) and bool(host and is_loopback(host[1].decode("latin-1")))
        if not (_matches(given, self._token) if self._token else local and not in_path):
            return Sight.HEALTH
        if self._operator_token:
            return Sight.METRICS
        relayed = self._behind_gateway or any(name in headers for name in _FORWARDED)
        return Sight.STORE_PROBLEM if local and not relayed else Sight.FIGURES


def _matches(given: bytes, token: str | None) -> bool:
    return bool(token and hmac.compare_digest(given, token.encode()))
