"""Tells a subscription's login from an API credential.

A subscription is for its provider's own client, and its terms may forbid other calls, so backfold makes none
with it. The access tokens of Google Cloud, Entra ID and AWS are API credentials.
"""

from __future__ import annotations

import httpx2

from backfold import clients
from backfold.clients.client import Login
from backfold.providers.base import Route
from backfold.relay.accounts import claims_of


def subscription_of_token(token: str) -> str | None:
    """The name of the subscription that a token, or an `Authorization` header, belongs to."""
    token = _without_scheme(token)
    return _subscription_of(Login((token,), (claims_of(token),)))


def subscription(request: httpx2.Request, route: Route) -> str | None:
    """The name of the subscription that a request is made under, if any."""
    headers = request.headers
    tokens = tuple(_without_scheme(headers.get(name, "")) for name in ("authorization", "x-api-key"))
    login = Login(
        tokens,
        tuple(map(claims_of, tokens)),
        headers,
        request.url.host,
        request.url.path,
        has_key="x-api-key" in headers or bool(route.cloud),
        code_assist=route.wrapped,
    )
    return _subscription_of(login)


def _subscription_of(login: Login) -> str | None:
    known = (client.subscription for client in clients.CLIENTS if client.subscription)
    return next((one.name for one in known if one.is_used_by(login)), None)


def _without_scheme(header: str) -> str:
    return header.strip().rpartition(" ")[2]
