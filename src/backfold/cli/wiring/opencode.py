"""opencode: OPENCODE_CONFIG_CONTENT is laid over its configuration.

It is asked for its providers, since they come from many files, remote settings and its own catalogue.
"""

from __future__ import annotations

import json
import logging
import re
from collections import defaultdict
from types import MappingProxyType

from backfold.cli.wiring.base import SERVER, Wiring, merged, parsed, table, text
from backfold.formats import ANTHROPIC, GEMINI, OPENAI
from backfold.formats.plain import Json

log = logging.getLogger("backfold")

_VARIABLE = "OPENCODE_CONFIG_CONTENT"
# For models that its catalogue lists with no URL: the package's variable, default and version.
_PACKAGES = MappingProxyType(
    {
        "@ai-sdk/anthropic": (ANTHROPIC.api.url_variable, f"{ANTHROPIC.api.url}/v1", "/v1"),
        "@ai-sdk/openai": (OPENAI.api.url_variable, OPENAI.api.url, "/v1"),
        "@ai-sdk/google": ("", f"{GEMINI.api.url}/v1beta", "/v1beta"),
    }
)
# These sign their requests, or work their URL out later.
_LEFT_ALONE = re.compile(r"bedrock|vertex|azure|copilot")
_PLAIN_URL = re.compile(r"https?://[^\s?@${}]+")


def wire(wiring: Wiring) -> None:
    inline = wiring.environment.get(_VARIABLE, "").strip() or "{}"
    if not parsed(inline) and inline != "{}":
        log.warning("%s is not plain JSON, so opencode is not sent through the proxy.", _VARIABLE)
        return
    pure = ["--pure"] * wiring.has("--pure")
    config = parsed(wiring.ask("debug", "config", *pure).stdout)
    if not config:  # a guess could send a key past the user's gateway
        log.warning("`opencode debug config` failed, so opencode is not sent through the proxy.")
        return
    providers = {}
    for name, models in _models(wiring.ask("models", "--verbose", *pure).stdout).items():
        if not _LEFT_ALONE.search(name):
            providers[name] = _provider(wiring, text(config, "provider", name, "options", "baseURL"), models)
    ours: Json = {"provider": {name: provider for name, provider in providers.items() if provider}}
    if wiring.server and wiring.upstreams and SERVER not in table(config, "mcp"):
        ours["mcp"] = {SERVER: {"type": "local", "command": wiring.server}}
    wiring.environment[_VARIABLE] = json.dumps(merged(parsed(inline), ours))


def _models(listing: str) -> dict[str, dict[str, Json]]:
    """The `api` of each usable model, by provider. Each is listed as a name and then an indented object."""
    found: dict[str, dict[str, Json]] = defaultdict(dict)
    for model in map(parsed, re.findall(r"^\{$.*?^\}$", listing, re.MULTILINE | re.DOTALL)):
        found[text(model, "providerID")][text(model, "id")] = table(model, "api")
    return found


def _provider(wiring: Wiring, configured: str, models: dict[str, Json]) -> Json:
    targets = {}
    for model, api in models.items():
        variable, default, version = _PACKAGES.get(text(api, "npm"), ("", "", "/v1"))
        targets[model] = (
            configured or text(api, "url") or wiring.environment.get(variable) or default,
            version,
        )
    ours = {
        target: wiring.through_proxy(*target)
        for target in dict.fromkeys(targets.values())
        if _PLAIN_URL.fullmatch(target[0])
    }
    if not ours:
        return {}
    if configured or len(set(targets.values())) == 1:
        return {"options": {"baseURL": next(iter(ours.values()))}}
    routed = {
        model: {"provider": {"api": ours[target]}} for model, target in targets.items() if target in ours
    }
    return {"models": routed}
