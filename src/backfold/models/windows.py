"""Asks a local server for its window, since it often runs a model with far less than the table says."""

from __future__ import annotations

import ipaddress
from contextlib import suppress

import httpx2

from backfold.formats.routes import WINDOW_PAGES, stated_window
from backfold.formats.turns.base import as_object
from backfold.models.endpoint import Headers, Send


async def ask_window(send: Send, url: httpx2.URL, headers: Headers, model: str) -> int:
    """The model's window at a local server, or 0. An unreachable one raises `httpx2.TransportError`."""
    if not _is_local(url.host):
        return 0
    with suppress(httpx2.ReadTimeout):  # A busy server would be as slow with the other pages.
        for path, field in WINDOW_PAGES:
            request = httpx2.Request("GET", url.copy_with(raw_path=path.encode()), headers=headers)
            request.extensions["timeout"] = httpx2.Timeout(3).as_dict()
            with suppress(httpx2.DecodingError):
                page = await (await send(request)).aread()
                if window := stated_window(as_object(page), field, model):
                    return window
    return 0


def _is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".local", ".internal", ".lan", ".localhost"))
