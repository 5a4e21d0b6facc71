"""Tells a subscription's login from an API credential.

A subscription is for its provider's own client, and its terms may forbid other calls, so backfold makes none
with it. The access tokens of Google Cloud, Entra ID and AWS are API credentials.
"""

from __future__ import annotations

import re

import httpx2

from backfold.providers.base import Route
from backfold.providers.plain import get
from backfold.relay.accounts import claims_of

_HOSTS = ((".chatgpt.com", "ChatGPT"), (".githubcopilot.com", "GitHub Copilot"))


def subscription_of_token(token: str) -> str | None:
    """The name of the subscription that a token, or an `Authorization` header, belongs to."""
    token = token.strip().rpartition(" ")[2]
    if token.startswith("sk-ant-oat"):
        return "Claude"
    return "ChatGPT" if get(claims_of(token), "https://api.openai.com/auth", "chatgpt_account_id") else None


def subscription(request: httpx2.Request, route: Route | None) -> str | None:
    """The name of the subscription that a request is made under, if any."""
    headers = request.headers
    if route and route.wrapped:
        return "Google"
    if "chatgpt-account-id" in headers or "/backend-api/codex/" in request.url.path:
        return "ChatGPT"
    for host, name in _HOSTS:
        if f".{request.url.host}".endswith(host):
            return name
    for header in ("authorization", "x-api-key"):
        if found := subscription_of_token(headers.get(header, "")):
            return found
    # Claude's login has a beta of its own, which shows it even if the token's prefix changes.
    has_key = "x-api-key" in headers or bool(route and route.cloud)
    if not has_key and re.search(r"\boauth-\d", headers.get("anthropic-beta", "")):
        return "Claude"
    return None
