"""Asks a server for a model's window."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Sequence
from contextlib import suppress

import httpx2

from backfold.providers.calling.endpoint import Headers, Send
from backfold.providers.models import Window
from backfold.providers.routes import WINDOW_FIELDS, WINDOW_PAGES, route, stated_window
from backfold.providers.turns.base import as_object

_HOSTED_ONLY = re.compile(r"claude|gemini|gpt-\d|\bo\d")  # behind a local address, these mean a gateway


async def ask_window(send: Send, url: httpx2.URL, headers: Headers, model: str) -> int:
    """The model's window at a local server, or 0. An unreachable one raises `httpx2.TransportError`.

    Such a server often runs a model with far less than the table says.
    """
    if not is_local(url.host):
        return 0
    with suppress(httpx2.ReadTimeout):  # A busy server would be as slow with the other pages.
        for path, field in WINDOW_PAGES:
            request = httpx2.Request("GET", url.copy_with(path=path), headers=headers)
            request.extensions["timeout"] = httpx2.Timeout(3).as_dict()
            with suppress(httpx2.DecodingError):
                page = await (await send(request)).aread()
                if window := stated_window(as_object(page), field, model):
                    return window
    return 0


async def ask_provider(
    send: Send, like: httpx2.Request, headers: Headers | Sequence[tuple[str, str]], model: str
) -> Window | None:
    """What the models route states, asked at the upstream of the request `like`, with its query."""
    found = route(like.method, like.url.path)
    query = like.url.params.remove("alt").remove("beta")  # these two pick the shape of a model's answer
    own_path = like.url.raw_path.partition(b"?")[0].decode()
    for path in found.models_paths(own_path, model) if found else ():
        url = like.url.copy_with(raw_path=path.encode()).copy_merge_params(query)
        request = httpx2.Request("GET", url, headers=headers)
        request.extensions["timeout"] = httpx2.Timeout(3).as_dict()
        with suppress(httpx2.DecodingError):
            response = await send(request)
            page = as_object(await response.aread()) if response.is_success else {}
            for field in WINDOW_FIELDS:
                if stated := stated_window(page, field, model):
                    return Window(stated, stated)
    return None


def is_hosted(host: str, model: str) -> bool:
    return bool(_HOSTED_ONLY.search(model)) or not is_local(host)


def is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".local", ".internal", ".lan", ".localhost"))
