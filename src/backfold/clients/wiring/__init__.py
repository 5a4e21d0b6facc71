"""Pointing a program at a private proxy, without editing its configuration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from types import MappingProxyType

from backfold.clients import compaction
from backfold.clients.wiring import claude, codex, gemini, opencode
from backfold.clients.wiring.base import Wiring
from backfold.providers import ANTHROPIC, GEMINI, OPENAI

_CLIENTS = MappingProxyType(
    {
        "claude": (compaction.CLAUDE, claude.wire),
        "codex": (compaction.CODEX, codex.wire),
        "gemini": (compaction.GEMINI, gemini.wire),
        "opencode": (compaction.OPENCODE, opencode.wire),
    }
)


def wire(
    command: Sequence[str],
    environment: Mapping[str, str],
    proxy: str,
    upstream: str | None,
    server: Sequence[str] = (),
    status_command: str = "",
) -> Wiring:
    wiring = Wiring(proxy, list(command), dict(environment), upstream, list(server), status_command)
    wiring.client, point = _CLIENTS.get(PurePath(command[0]).stem.lower(), ("", _any_program))
    point(wiring)
    _skip_forward_proxy(wiring.environment)
    return wiring


def _any_program(wiring: Wiring) -> None:
    variables = wiring.environment
    for api, version in ((OPENAI.api, "/v1"), (ANTHROPIC.api, ""), (GEMINI.api, "")):
        variables[api.url_variable] = wiring.through_proxy(
            variables.get(api.url_variable) or api.url, version
        )


def _skip_forward_proxy(variables: dict[str, str]) -> None:
    """A company's proxy cannot reach our loopback port."""
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in variables):
        hosts = variables.get("no_proxy") or variables.get("NO_PROXY")
        if hosts != "*":
            variables["no_proxy"] = variables["NO_PROXY"] = f"{hosts},127.0.0.1" if hosts else "127.0.0.1"
