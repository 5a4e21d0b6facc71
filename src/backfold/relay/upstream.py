"""A caller's credentials: whose request it is, and how a summary is asked for in that caller's name."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from hashlib import sha256

import httpx2

from backfold.providers.calling.endpoint import Endpoint, Send, resolve, split_name
from backfold.providers.inheritance import betas_for_another_model, inherited, is_inherited_header
from backfold.providers.plain import Json
from backfold.providers.routes import Route
from backfold.relay import accounts, bodies
from backfold.relay.channel import Channel
from backfold.relay.http import with_body
from backfold.relay.logins import subscription
from backfold.relay.tokens import claimed_holder
from backfold.session.config import Config
from backfold.summarizers.model import LateSummarizer, ModelSummarizer, inheriting
from backfold.summarizers.request import Summarizer

_CREDENTIAL = re.compile(
    r"(?!.*(?:idempotency|cache|trace|request))(?:.*[-_])?"
    r"(?:auth|authorization|(?:api)?key|token|secret|organization|project|account)(?:[-_]id)?"
)
_UNKNOWN_SERVER = ".invalid"  # ends the host of a request whose SDK picks the real one later


def is_credential(name: str) -> bool:
    return bool(_CREDENTIAL.fullmatch(name.lower()))


def credentials(request: httpx2.Request) -> list[tuple[str, str]]:
    pairs = (*request.headers.multi_items(), *request.url.params.multi_items())
    found = sorted((name, value) for name, value in pairs if _CREDENTIAL.fullmatch(name))
    # Cookies count only when there is no key. Beside a key they are a load balancer's, and keep changing.
    return found or [pair for pair in pairs if pair[0] == "cookie"]


def secrets_of(request: httpx2.Request) -> list[str]:
    return [value.rpartition(" ")[2] for _, value in credentials(request)]


def is_signed(request: httpx2.Request) -> bool:
    """By AWS's SigV4, which covers the body and differs for each request."""
    signed = request.headers.get("authorization", "").startswith("AWS4-")
    return signed or "X-Amz-Signature" in request.url.params


def tenant(request: httpx2.Request, header: str | None) -> bytes:
    """Conversations are matched only within one upstream and one credential, or one value of `header`."""
    named = request.headers.get_list(header) if header else None
    who = ("named", named) if named and any(named) else credentials(request)
    account = accounts.attached(request)
    return sha256(repr((request.url.netloc, who)).encode() + (account.tenant if account else b"")).digest()


def kin(request: httpx2.Request, header: str | None) -> bytes | None:
    """What stays of a tenant when its token rotates. It proves nothing: it only narrows where to look."""
    if account := accounts.attached(request):
        shown = repr(("kin", request.url.netloc, credentials(request))).encode()
        return account.kin and sha256(shown + account.kin).digest()
    holder = None if header and request.headers.get(header) else claimed_holder(request)
    if holder is None:
        return None
    others = [pair for pair in credentials(request) if pair[0] != "authorization"]
    return sha256(repr(("kin", request.url.netloc, holder, others)).encode()).digest()


def headers_for_own_calls(sent: httpx2.Headers) -> dict[bytes, bytes]:
    """All that the caller's request has, since any of them may tell a gateway where to send or keep text."""
    kept: dict[bytes, bytes] = {}
    for name, value in ((name.lower(), value) for name, value in sent.raw):
        if is_inherited_header(name.decode("latin-1")):
            separator = b"; " if name == b"cookie" else b","
            kept[name] = kept[name] + separator + value if name in kept else value
    return kept


def summarizer_for(
    settings: Config, channel: Channel, request: httpx2.Request, route: Route, body: Json, model: str
) -> Summarizer | None:
    """A named model is asked at the same upstream when that speaks its API, and it has no URL of its own."""
    if settings.summarizer is None and subscription(request, route):
        return None
    chosen = settings.summarizer or f"{route.form.name}:{model or 'default'}"
    if isinstance(chosen, ModelSummarizer):
        return _with_own_key(chosen, request, route, body, model)
    if not isinstance(chosen, str):
        return chosen
    if chosen == "digest":
        return None
    form, name = split_name(chosen)
    own = name == (model or "default")
    path = None if settings.summarizer_url else route.summary_path(request.url.path, form, name, own=own)
    if path is None:
        # The key is looked for at the call. With none, each summary fails and says so, and the agent goes on.
        late = LateSummarizer(chosen, partial(resolve, chosen, settings.summarizer_url))
        return _with_own_key(late, request, route, body, model)
    fields = inherited(body, own_model=own) | form.settings_for_summaries(body, name)
    send = partial(_reshaped, channel, partial(route.summary_body, body))
    endpoint = partial(_same_upstream, chosen, send, request.url, request.headers, path, fields, own=own)
    summarizer = LateSummarizer(chosen, endpoint, fields)
    if settings.summarizer is None:
        summarizer.window = None  # The session's window applies, and may be smaller than the table's.
    return summarizer


def _with_own_key(
    summarizer: ModelSummarizer, request: httpx2.Request, route: Route, body: Json, model: str
) -> ModelSummarizer:
    """It inherits the request's rules if it calls the same server, but not the caller's account or name."""
    if subscription(request, route):  # the API is another service, and takes none of a login's fields
        return summarizer
    personal = {*(name for name, _ in credentials(request)), "user-agent", "alt"}
    headers = {name: value for name, value in request.headers.items() if name not in personal}
    query = {name: request.url.params.get_list(name) for name in request.url.params if name not in personal}
    server = None if request.url.host.endswith(_UNKNOWN_SERVER) else request.url.netloc.decode()
    return inheriting(summarizer, route.form, model, body, headers, query, server)


def _same_upstream(
    name: str, send: Send, url: httpx2.URL, sent: httpx2.Headers, path: str, fields: Json, *, own: bool
) -> Endpoint:
    """The caller's own upstream, client and headers. This runs only when a summary is asked for."""
    form, model = split_name(name)
    headers = {header.encode(): value.encode() for header, value in form.headers("").items()}
    headers |= headers_for_own_calls(sent)
    if not own:
        headers.pop(b"x-claude-code-request-class", None)
        if betas := betas_for_another_model(headers.pop(b"anthropic-beta", b"").decode("latin-1"), fields):
            headers[b"anthropic-beta"] = betas.encode("latin-1")
    address = url.copy_with(path=path).copy_remove_param("alt")
    secrets = secrets_of(httpx2.Request("POST", url, headers=sent))
    return Endpoint(form, model, str(address), headers, secrets, send=send)


async def _reshaped(
    channel: Channel, shape: Callable[[Json], Json], request: httpx2.Request
) -> httpx2.Response:
    body = bodies.loads(request.content)
    shaped = shape(body)
    return await channel.fetch(request if shaped is body else with_body(request, bodies.dumps(shaped)))
