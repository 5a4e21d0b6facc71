"""Where a model is served, and with which credentials."""

from __future__ import annotations

import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlencode

from backfold.errors import SettingError
from backfold.providers import CONVERSE, FORMATS
from backfold.providers.base import Format
from backfold.providers.calling.aws import Account

if TYPE_CHECKING:
    import httpx2

Headers = Mapping[str, str] | Mapping[bytes, bytes]
Send = Callable[["httpx2.Request"], Awaitable["httpx2.Response"]]

_REAL_KEY = 20  # characters; a shorter key may be a placeholder, such as "lm-studio", that any text can hold


class EndpointError(SettingError):
    """The message is for a summarizer's user. The agents word their own from `kind` and `facts`."""

    def __init__(self, name: str, problem: str, kind: str, **facts: str) -> None:
        super().__init__(f"summarizer {name!r}{problem}")
        self.kind, self.facts = kind, facts


@dataclass(frozen=True, repr=False)
class Endpoint:
    form: Format
    model: str
    url: str  # a base URL, or with `send` the whole URL of the call
    headers: Headers
    secrets: Sequence[str]
    key_variable: str = ""
    send: Send | None = None  # a caller's own client, to use in place of a connection of ours
    sign: Callable[[httpx2.Request], None] | None = None  # in place of a key

    def url_for(self, path: str) -> str:
        if self.send:
            return self.url
        base, _, query = self.url.partition("?")  # Azure's has its api-version there.
        version = path.split("/")[1]  # Users give the base URL with or without it.
        url = base.rstrip("/").removesuffix(f"/{version}") + path
        return f"{url}{'&' if '?' in path else '?'}{query}" if query else url

    @property
    def server(self) -> str:
        return server_of(self.url)

    def adding(self, headers: Mapping[str, str], query: Mapping[str, Any]) -> Endpoint:
        """With more headers and query parameters. Its own come first, and the two lists of betas add up."""
        merged: dict[Any, Any] = {**headers, **self.headers}
        if (betas := headers.get("anthropic-beta")) and merged["anthropic-beta"] != betas:
            merged["anthropic-beta"] += f",{betas}"
        own = dict(parse_qsl(self.url.partition("?")[2]))
        added = urlencode({name: query[name] for name in query if name not in own}, doseq=True)
        url = f"{self.url}{'&' if '?' in self.url else '?'}{added}" if added else self.url
        return replace(self, url=url, headers=merged)

    def without_key(self, text: str, shortest: int = _REAL_KEY) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "***") if len(secret) >= shortest else text
        return text


def server_of(url: str) -> str:
    """A URL's host and port."""
    import httpx2

    return httpx2.URL(url).netloc.decode()


def split_name(name: str) -> tuple[Format, str]:
    format, _, model = name.partition(":")
    if format not in FORMATS or not model:
        known = ", ".join(FORMATS)
        raise EndpointError(name, f": expected FORMAT:MODEL, where FORMAT is one of {known}", "name")
    return FORMATS[format], model


def resolve(
    name: str, base_url: str | None, key: str | None = None, headers: Mapping[str, str] | None = None
) -> Endpoint:
    """The endpoint of "FORMAT:MODEL". What is not given comes from the provider's usual variables."""
    form, model = split_name(name)
    url = form.base_url(base_url or os.environ.get(form.api.url_variable) or form.api.url).rstrip("/")
    variable = next(filter(os.environ.get, form.api.key_variables), form.api.key_variables[0])
    is_token = key is None and variable == form.api.token_variable
    key = (os.environ.get(variable, "") if key is None else key).strip()
    account, usual = Account() if form is CONVERSE else None, url == form.api.url
    signs = account if account and not key and not headers and account.can_sign else None
    if account and usual:
        if not re.fullmatch(r"[a-z0-9-]+", account.region):
            raise EndpointError(name, " needs a region: set AWS_REGION", "no_key", variable="AWS_REGION")
        url = url.format(region=account.region)
    if not _is_http(url):
        raise EndpointError(name, ": the base URL must start with http:// or https://", "url", url=url)
    if usual and form.api.needs_key and not (key or headers or signs):
        raise EndpointError(name, f" needs a key: set {variable}", "no_key", variable=variable)
    if not (key.isascii() and key.isprintable()):
        raise EndpointError(name, ": the key has characters that no key has", "bad_key", variable=variable)
    given = {header.lower(): value for header, value in (headers or {}).items()}
    in_query = [value for name, value in parse_qsl(url.partition("?")[2]) if name != "api-version"]
    if signs:
        return Endpoint(form, model, url, {}, signs.secrets, variable, sign=signs.sign)
    sent = form.headers("") | Format.headers(form, key) if is_token else form.headers(key)
    return Endpoint(form, model, url, sent | given, [key, *given.values(), *in_query], variable)


def _is_http(url: str) -> bool:
    import httpx2  # It is slow to load, and every session imports this file.

    try:
        address = httpx2.URL(url)
        return address.scheme in ("http", "https") and bool(address.host) and 0 <= (address.port or 0) < 65536
    except (httpx2.InvalidURL, ValueError):
        return False
