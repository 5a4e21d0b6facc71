"""Asks a server for a model's window. `models` has what is known without asking.

A local server states the window that it runs a model with (`ask_window`). A hosted one may list it with its
models (`ask_provider`). A server that loads models on demand knows it only after loading (`ask_loaded`).
"""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import httpx2

from backfold import providers
from backfold.providers.endpoint import Headers, Send
from backfold.providers.models import Window
from backfold.providers.plain import Json, as_object, encode_json, get, items, positive

# Local servers state a model's window on these pages, under these names, whichever API they are called in.
_LOCAL_PAGES = (
    ("/props", "n_ctx"),  # llama.cpp
    ("/v1/models", "max_model_len"),  # vLLM
    ("/api/ps", "context_length"),  # Ollama
    ("/api/v0/models", "loaded_context_length"),  # LM Studio
)
# Compatible servers and gateways state it under these names in their lists of models.
_LISTED_AS = (
    "context_length",  # OpenRouter, Together
    "context_window",  # Groq
    "max_context_length",  # Mistral
    "max_model_len",  # vLLM
)
_HOSTED_ONLY = re.compile(r"claude|gemini|gpt-\d|\bo\d")  # Behind a local address, these mean a gateway.
_QUICK = httpx2.Timeout(3)
_WHILE_LOADING = httpx2.Timeout(300, connect=10)  # Loading a large model takes minutes.


async def ask_window(send: Send, url: httpx2.URL, headers: Headers, model: str) -> int:
    """The model's window at a local server, or 0. An unreachable one raises `httpx2.TransportError`.

    Such a server often runs a model with far less than the table says.
    """
    if not is_local(url.host):
        return 0
    with suppress(httpx2.ReadTimeout):  # A busy server would be as slow with the other pages.
        for path, field in _LOCAL_PAGES:
            page = await _page(send, url.copy_with(path=path), headers)
            if window := _stated(page, field, model):
                return window
    return 0


async def ask_provider(
    send: Send, like: httpx2.Request, headers: Headers | Sequence[tuple[str, str]], model: str
) -> Window | None:
    """What the list of models states, at the upstream of the request `like`, and with its query."""
    route = providers.route(like.method, like.url.path)
    # The model's name comes from a request, and is about to become part of a path.
    if route is None or not re.fullmatch(r"\w[ -~]{0,200}", model, re.ASCII) or ".." in model:
        return None
    names = [form.window_field for form in providers.PROVIDERS.values() if form.window_field]
    query = like.url.params.remove("alt").remove("beta")  # These two pick the shape of a model's answer.
    for path in route.models_paths(like.url.raw_path.partition(b"?")[0].decode(), model):
        page = await _page(send, like.url.copy_with(raw_path=path.encode()).copy_merge_params(query), headers)
        for field in (*names, *_LISTED_AS):
            if stated := _stated(page, field, model):
                return Window(stated, stated)
    return None


async def ask_loaded(
    send: Send, url: httpx2.URL, headers: dict[bytes, bytes], body: Json, page: str, field: str
) -> int | None:
    """Sends a `Provider.load_call`, and reads the model's window from `field` on the `page`.

    It is 0 if the server does not say, and None if the server is down or lacks the model. The list of loaded
    models alone would not do, since another caller may have loaded this one with other options.
    """
    typed = headers | {b"content-type": b"application/json"}
    load = httpx2.Request("POST", url, headers=typed, content=encode_json(body))
    load.extensions["timeout"] = _WHILE_LOADING.as_dict()
    try:
        if not (loaded := await send(load)).is_success:
            return None if loaded.status_code == 404 else 0
        listing = await _page(send, url.copy_with(path=page), headers, _WHILE_LOADING)
    except httpx2.RequestError as error:
        return None if isinstance(error, httpx2.ConnectError) else 0
    return _stated(listing, field, body["model"])


def is_hosted(host: str, model: str) -> bool:
    return bool(_HOSTED_ONLY.search(model)) or not is_local(host)


def is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".local", ".internal", ".lan", ".localhost"))


async def _page(
    send: Send,
    url: httpx2.URL,
    headers: Headers | Sequence[tuple[str, str]],
    timeout: httpx2.Timeout = _QUICK,
) -> Json:
    """The JSON at a URL. It is empty if the server has no such page."""
    request = httpx2.Request("GET", url, headers=headers, extensions={"timeout": timeout.as_dict()})
    with suppress(httpx2.DecodingError):
        response = await send(request)
        content = await response.aread()
        if response.is_success:
            return as_object(content)
    return {}


def _stated(page: Any, field: str, model: str) -> int:
    """The model's window on a page, which may describe that model alone or list several."""
    listed = items(get(page, "data")) or items(get(page, "models"))
    names = (model, f"{model}:latest")
    named = [entry for entry in listed if get(entry, "id") in names or get(entry, "name") in names]
    entry = get(page, "default_generation_settings") or (get(named, 0) if listed else page)
    return positive(get(entry, field))
