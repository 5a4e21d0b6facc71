"""Our own calls in a caller's name: which summarizer serves a request, and what it takes from that request.

By default the request's own model writes the summary, at the same upstream and with the same headers.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import httpx2

from backfold.providers.endpoint import Endpoint, Send, resolve, split_name
from backfold.providers.inheritance import headers_for_another_model, inherited, is_inherited_header
from backfold.providers.plain import Json, decode_json, encode_json
from backfold.relay.accounts import credentials, secrets_of
from backfold.relay.bodies import with_body
from backfold.relay.channel import Channel
from backfold.relay.incoming import Incoming
from backfold.session.config import Config
from backfold.summarizers.model import LateSummarizer, ModelSummarizer, inheriting
from backfold.summarizers.request import Summarizer

_UNKNOWN_SERVER = ".invalid"  # A host ends in this if the request's SDK picks the real one later.


def headers_for_own_calls(sent: httpx2.Headers) -> dict[bytes, bytes]:
    """Nearly all of the caller's headers, since any may tell a gateway where to send or keep text."""
    kept: dict[bytes, bytes] = {}
    for name, value in ((name.lower(), value) for name, value in sent.raw):
        if is_inherited_header(name.decode("latin-1")):
            separator = b"; " if name == b"cookie" else b","
            kept[name] = kept[name] + separator + value if name in kept else value
    return kept


def summarizer_for(call: Incoming, settings: Config) -> Summarizer | None:
    """A named model is asked at the same upstream when that speaks its API, and it has no URL of its own."""
    if settings.summarizer is None and call.subscription:
        return None
    request, route, body, model = call.request, call.route, call.body, call.model or "default"
    chosen = settings.summarizer or f"{route.form.name}:{model}"
    if isinstance(chosen, ModelSummarizer):
        return _with_own_key(chosen, call)
    if not isinstance(chosen, str):
        return chosen
    if chosen == "digest":
        return None
    form, name = split_name(chosen)
    own = name == model
    path = None
    if form.api is route.form.api and not settings.summarizer_url:
        path = route.summary_path(request.url.path, form, name, own=own)
    if path is None:
        # The key is looked for at the call. With none, each summary fails and says so, and the agent goes on.
        late = LateSummarizer(chosen, partial(resolve, chosen, settings.summarizer_url))
        return _with_own_key(late, call)
    fields = inherited(body, own_model=own) | form.settings_for_summaries(body, name)
    send = partial(_reshaped, call.channel, partial(route.summary_body, body))
    endpoint = partial(_same_upstream, chosen, send, request.url, request.headers, path, fields, own=own)
    summarizer = LateSummarizer(chosen, endpoint, fields)
    if settings.summarizer is None:
        summarizer.window = None  # The session's window applies, and may be smaller than the table's.
    return summarizer


def _with_own_key(summarizer: ModelSummarizer, call: Incoming) -> ModelSummarizer:
    """It inherits the request's rules if it calls the same server, but not the caller's account or name."""
    if call.subscription:  # The API is another service, and takes none of a login's fields.
        return summarizer
    request = call.request
    personal = {*(name for name, _ in credentials(request)), "user-agent", "alt"}
    headers = {name: value for name, value in request.headers.items() if name not in personal}
    query = {name: request.url.params.get_list(name) for name in request.url.params if name not in personal}
    server = None if request.url.host.endswith(_UNKNOWN_SERVER) else request.url.netloc.decode()
    return inheriting(summarizer, call.route.form, call.model, call.body, headers, query, server)


def _same_upstream(
    name: str, send: Send, url: httpx2.URL, sent: httpx2.Headers, path: str, fields: Json, *, own: bool
) -> Endpoint:
    """An endpoint with the caller's own upstream, client and headers. It is made only when it is needed."""
    form, model = split_name(name)
    headers = {header.encode(): value.encode() for header, value in form.headers("").items()}
    headers |= headers_for_own_calls(sent)
    if not own:
        headers.pop(b"x-claude-code-request-class", None)
        as_text = {name.decode("latin-1"): value.decode("latin-1") for name, value in headers.items()}
        kept = headers_for_another_model(as_text, fields)
        headers = {name.encode("latin-1"): value.encode("latin-1") for name, value in kept.items()}
    address = url.copy_with(path=path).copy_remove_param("alt")
    secrets = secrets_of(httpx2.Request("POST", url, headers=sent))
    return Endpoint(form, model, str(address), headers, secrets, send=send)


async def _reshaped(
    channel: Channel, shape: Callable[[Json], Json], request: httpx2.Request
) -> httpx2.Response:
    body = decode_json(request.content)
    shaped = shape(body)
    return await channel.fetch(request if shaped is body else with_body(request, encode_json(shaped)))
