"""Pointing a program at a private proxy, without editing its configuration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from backfold.formats import ANTHROPIC, GEMINI, OPENAI


@dataclass
class Wiring:
    proxy: str  # its URL
    command: list[str]
    environment: dict[str, str]
    upstreams: dict[str, str] = field(default_factory=dict)

    def through_proxy(self, upstream: str) -> str:
        """The base URL that leads to `upstream`."""
        start = f"/{len(self.upstreams)}"
        self.upstreams[start] = upstream
        return self.proxy + start


def wire(command: Sequence[str], environment: Mapping[str, str], proxy: str, upstream: str | None) -> Wiring:
    wiring = Wiring(proxy, list(command), dict(environment))
    for api in (OPENAI.api, ANTHROPIC.api, GEMINI.api):
        url = environment.get(api.url_variable) or api.url
        if upstream:  # OpenAI's base URL ends in a version, and the others' do not
            url = (
                upstream
                if urlsplit(upstream).path.strip("/")
                else upstream.rstrip("/") + urlsplit(api.url).path
            )
        wiring.environment[api.url_variable] = wiring.through_proxy(url)
    return wiring
