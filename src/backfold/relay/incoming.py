"""A request that carries a conversation, as the pipeline hands it on."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import httpx2

from backfold.providers.base import Route
from backfold.providers.plain import Json
from backfold.relay import logins
from backfold.relay.channel import Channel


@dataclass
class Incoming:
    request: httpx2.Request
    channel: Channel  # the way to its server
    route: Route
    raw: bytes
    body: Json
    size: int  # tells how much work the body is
    tenant: bytes
    token_subject: bytes | None
    model: str = ""  # It is set once the body proves to hold a whole conversation.

    @cached_property
    def subscription(self) -> str | None:
        return logins.subscription(self.request, self.route)
