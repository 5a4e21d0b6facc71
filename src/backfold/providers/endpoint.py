"""Where a model is served, and with which credentials.

`resolve` makes an `Endpoint` from "FORMAT:MODEL" and the environment, and `client` calls it. Every session
imports this file, so it loads httpx2 and botocore only when they are needed.
"""

from __future__ import annotations

import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlencode

from backfold import providers
from backfold.errors import SettingError
from backfold.providers.base import Provider, bearer

if TYPE_CHECKING:
    import httpx2

Headers = Mapping[str, str] | Mapping[bytes, bytes]
Send = Callable[["httpx2.Request"], Awaitable["httpx2.Response"]]

# A key of fewer characters may be a placeholder, such as "lm-studio", that any text can hold.
_REAL_KEY = 20


class EndpointError(SettingError):
    """The message is for a summarizer's user. The agents word their own from `kind` and `facts`."""

    def __init__(self, name: str, problem: str, kind: str, **facts: str) -> None:
        super().__init__(f"summarizer {name!r}{problem}")
        self.kind, self.facts = kind, facts


@dataclass(frozen=True, repr=False)
class Endpoint:
    form: Provider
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
        return _with_query(url, query)

    @property
    def server(self) -> str:
        return server_of(self.url)

    def adding(self, headers: Mapping[str, str], query: Mapping[str, Any]) -> Endpoint:
        """A copy with more headers and query parameters. Its own win, but lists of features add up."""
        merged: dict[Any, Any] = {**headers, **self.headers}
        for form in providers.PROVIDERS.values():
            for name in form.list_headers:
                if (listed := headers.get(name)) and merged[name] != listed:
                    merged[name] += f",{listed}"
        own = dict(parse_qsl(self.url.partition("?")[2]))
        added = urlencode({name: query[name] for name in query if name not in own}, doseq=True)
        return replace(self, url=_with_query(self.url, added), headers=merged)

    def without_key(self, text: str, shortest: int = _REAL_KEY) -> str:
        for secret in self.secrets:
            if len(secret) >= shortest:
                text = text.replace(secret, "***")
        return text


def _with_query(url: str, query: str) -> str:
    if not query:
        return url
    return f"{url}&{query}" if "?" in url else f"{url}?{query}"


def server_of(url: str) -> str:
    """A URL's host and port."""
    import httpx2

    return httpx2.URL(url).netloc.decode()


def split_name(name: str) -> tuple[Provider, str]:
    format, _, model = name.partition(":")
    if format not in providers.PROVIDERS or not model:
        known = ", ".join(providers.PROVIDERS)
        raise EndpointError(name, f": expected FORMAT:MODEL, where FORMAT is one of {known}", "name")
    return providers.PROVIDERS[format], model


def resolve(
    name: str, base_url: str | None, key: str | None = None, headers: Mapping[str, str] | None = None
) -> Endpoint:
    """The endpoint of "FORMAT:MODEL". What is not given comes from the provider's usual variables."""
    form, model = split_name(name)
    url = form.base_url(base_url or os.environ.get(form.api.url_variable) or form.api.url).rstrip("/")
    variable = next(filter(os.environ.get, form.api.key_variables), form.api.key_variables[0])
    is_token = key is None and variable == form.api.token_variable
    key = (os.environ.get(variable, "") if key is None else key).strip()
    usual = url == form.api.url
    signer = None
    if form.api.on_aws:
        aws = AwsSigner()
        if usual and not re.fullmatch(r"[a-z0-9-]+", aws.region):
            raise EndpointError(name, " needs a region: set AWS_REGION", "no_key", variable="AWS_REGION")
        if usual:
            url = url.format(region=aws.region)
        if aws.can_sign and not key and not headers:
            signer = aws
    if not _is_http(url):
        raise EndpointError(name, ": the base URL must start with http:// or https://", "url", url=url)
    if usual and form.api.needs_key and not (key or headers or signer):
        raise EndpointError(name, f" needs a key: set {variable}", "no_key", variable=variable)
    if not (key.isascii() and key.isprintable()):
        raise EndpointError(name, ": the key has characters that no key has", "bad_key", variable=variable)
    if signer:
        return Endpoint(form, model, url, {}, signer.secrets, variable, sign=signer.sign)
    given = {header.lower(): value for header, value in (headers or {}).items()}
    in_query = [value for name, value in parse_qsl(url.partition("?")[2]) if name != "api-version"]
    sent = form.headers("") | bearer(key) if is_token else form.headers(key)
    return Endpoint(form, model, url, sent | given, [key, *given.values(), *in_query], variable)


def _is_http(url: str) -> bool:
    import httpx2

    try:
        address = httpx2.URL(url)
        return address.scheme in ("http", "https") and bool(address.host) and 0 <= (address.port or 0) < 65536
    except (httpx2.InvalidURL, ValueError):
        return False


class CredentialsError(Exception):
    """There is nothing to sign with."""


class AwsSigner:
    """Finds the region and signs a call as boto3 would. It loads botocore only if it has to."""

    def __init__(self) -> None:
        self.can_sign = find_spec("botocore") is not None
        self.secrets: list[str] = []  # When AWS refuses a signature, it quotes the session's token.

    @cached_property
    def _session(self) -> Any:
        from botocore.session import Session

        return Session()

    @cached_property
    def region(self) -> str:
        named = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        if named or not self.can_sign:
            return named or ""
        from botocore.exceptions import BotoCoreError

        try:
            return str(self._session.get_config_variable("region") or "")
        except BotoCoreError:  # The profile may not exist, for one.
            return ""

    def sign(self, request: httpx2.Request) -> None:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            found = self._session.get_credentials()
            credentials = found and found.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            raise CredentialsError(f"the AWS credentials cannot be loaded: {type(error).__name__}") from None
        if not credentials:
            raise CredentialsError("there are no AWS credentials, and AWS_BEARER_TOKEN_BEDROCK is not set")
        self.secrets[:] = [*self.secrets[-1:], credentials.token] if credentials.token else []
        host = request.url.host.split(".")
        region = host[host.index("bedrock-runtime") + 1] if "bedrock-runtime" in host[:-1] else self.region
        unsigned = AWSRequest(request.method, str(request.url), data=request.content)
        SigV4Auth(credentials, "bedrock", region).add_auth(unsigned)
        request.headers.update(dict(unsigned.headers))
