"""Whose credentials a client of the Anthropic SDK will add to a request, after the middleware has run."""

from __future__ import annotations

import inspect
import os
from typing import Any

import httpx2
from anthropic._base_client import BaseClient

from backfold.relay.accounts import Account, aws_keys, credentials, holder_of, subject_of

_AWS_ROLE_VARIABLES = ("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_ROLE_ARN")


def client_behind(call_next: object) -> Any:
    """The SDK does not tell a middleware its client, but the chain of functions after it ends in that."""
    waiting, seen = [call_next], set()
    while waiting:
        function = waiting.pop(0)
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        held = inspect.getclosurevars(function).nonlocals
        # Another middleware may hold some other client, so only the SDK's own function is believed.
        if function.__module__ == BaseClient.__module__ and isinstance(held.get("self"), BaseClient):
            return held["self"]
        waiting += [held["call_next"]] if "call_next" in held else held.values()
    return None


async def account_of(client: Any, request: httpx2.Request) -> Account | None:
    """None if the request shows all of its credentials, or the client uses the machine's own role."""
    shown = credentials(request)
    http = client._client  # noqa: SLF001 (it has no public name)
    defaults = httpx2.Request("POST", request.url, headers=http.headers, params=_query(client, http))
    added: list[object] = [pair for pair in credentials(defaults) if pair not in shown]
    added += [holder_of(auth, client) for auth in (client.custom_auth, http.auth) if auth is not None]
    if (key := getattr(client, "api_key", None)) and not any(key in value for _, value in shown):
        added.append(key)
    fetched, lasting = (None, None) if "authorization" in request.headers else await _token_holder(client)
    # Google's clients learn their project with their first token.
    names = (getattr(client, name, None) for name in ("project_id", "_project", "workspace_id"))
    place = [str(client.base_url), *(name for name in names if isinstance(name, str))]
    if hasattr(client, "aws_access_key") and not key:
        return _aws_account(client, (place, added))
    if not (added or fetched):
        return None
    return Account.of((place, added, fetched), lasting and (place, added, lasting))


def _query(client: Any, http: httpx2.Client) -> dict[str, str]:
    given = {**http.params, **client.default_query}
    return {name: value for name, value in given.items() if isinstance(value, str)}


async def _token_holder(client: Any) -> tuple[object, object]:
    """Whose bearer token a cloud's client sends, and what the token after it would have in common with it.

    This asks for the token as the client is about to, and so loads its default credentials.
    """
    # ruff: disable[SLF001] (the SDK has no public names for these)
    if provider := getattr(client, "_azure_ad_token_provider", None):
        # The application's own function fetched this token, so its claims can be believed.
        token = await _result(client._get_azure_ad_token())
        return subject_of(token) or holder_of(provider, client), None
    if token := getattr(client, "access_token", None):
        return token, "Google"
    if hasattr(client, "_ensure_access_token"):
        await _result(client._ensure_access_token())
        return _google_holder(client.credentials, client), None
    if hasattr(client, "_creds_state") and not client._skip_auth:
        await _result(client._get_token())
        if client._token_provider:
            return holder_of(client._token_provider, client), None
        return _google_holder(client._creds_state.credentials, client), None
    # ruff: enable[SLF001]
    return None, None


def _google_holder(given: Any, client: Any) -> object:
    is_bare_token = getattr(given, "refresh_token", "") is None and not given.refresh_handler
    return given.token if is_bare_token else holder_of(given, client)


def _aws_account(client: Any, place: tuple[list[str], list[object]]) -> Account | None:
    """In the order in which botocore looks for credentials."""
    if client.aws_access_key:
        return aws_keys(place, client.aws_access_key, client.aws_secret_key, from_environment=False)
    if not client.aws_profile and (key := os.environ.get("AWS_ACCESS_KEY_ID")):
        return aws_keys(place, key, os.environ.get("AWS_SECRET_ACCESS_KEY"), from_environment=True)
    role = [client.aws_profile] if client.aws_profile else [*map(os.environ.get, _AWS_ROLE_VARIABLES)]
    is_the_machines = not any(role) and not place[1] and not getattr(client, "workspace_id", None)
    return None if is_the_machines else Account.of((place, role))


async def _result(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
