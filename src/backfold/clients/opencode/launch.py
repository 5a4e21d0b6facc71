"""Starts opencode behind the proxy, with OPENCODE_CONFIG_CONTENT laid over its configuration.

It is asked for its providers, since they come from many files, remote settings and its own catalogue.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from types import MappingProxyType

from backfold.clients.client import Headers, LimitRule
from backfold.clients.launching import SERVER, Launcher, Wiring, merged, number, parsed, table, text
from backfold.providers import ANTHROPIC, GEMINI, OPENAI
from backfold.providers.models import Window
from backfold.providers.plain import Json
from backfold.text import one_line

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
        wiring.warn("not_json", variable=_VARIABLE)
        return
    pure = ["--pure"] if wiring.has("--pure") else []
    config = parsed(wiring.ask("debug", "config", *pure).stdout)
    if not config:  # a guess could send a key past the user's gateway
        wiring.warn("no_config")
        return
    listed, providers = _models(wiring.ask("models", "--verbose", *pure).stdout), {}
    for name, models in listed.items():
        configured = text(config, "provider", name, "options", "baseURL")
        if not _LEFT_ALONE.search(name) and (provider := _provider(wiring, configured, models)):
            providers[name] = provider
    if left_out := [name for name in listed if name not in providers]:
        wiring.warn("not_routed", way=one_line(", ".join(left_out)))
    wiring.resume = ("--continue",)
    wiring.full_screen = not wiring.has("run", "serve", "web", "acp")
    wiring.rule = _limit_rule(wiring, config, [one for name in providers for one in listed[name].values()])
    ours: Json = {"provider": providers}
    if wiring.server and wiring.upstreams and SERVER not in table(config, "mcp"):
        ours["mcp"] = {SERVER: {"type": "local", "command": wiring.server}}
    wiring.environment[_VARIABLE] = json.dumps(merged(parsed(inline), ours))


def _limit_rule(wiring: Wiring, config: Json, models: list[Json]) -> LimitRule:
    most_output = int(number(wiring.environment.get("OPENCODE_EXPERIMENTAL_OUTPUT_TOKEN_MAX"))) or 32_000
    windows = defaultdict(list)
    for model in models:
        if window := _window(table(model, "limit"), table(config, "compaction"), most_output):
            windows[text(model, "api", "id") or text(model, "id")].append(window)

    def rule(model: str, headers: Headers) -> Window | None:
        """Several providers may serve one model, and the lowest limit is safe with all."""
        return min(windows.get(model, ()), key=lambda window: window.compacts_at, default=None)

    return rule


def _window(limit: Json, settings: Json, most_output: int) -> Window | None:
    """opencode has no figures of its own. They come from the model's `limit` in its catalogue."""
    context, input_limit, output = (int(number(limit.get(name))) for name in ("context", "input", "output"))
    if not context:
        return None
    if settings.get("auto") is False:
        return Window(context, input_limit or context)
    output = min(output, most_output) or most_output
    if not input_limit:
        return Window(context, context, context - output)
    reserved = int(number(settings["reserved"])) if "reserved" in settings else min(output, 20_000)
    return Window(context, input_limit, input_limit - reserved)


def _models(listing: str) -> dict[str, dict[str, Json]]:
    """Each usable model, by provider. Each is listed as a name and then an indented object."""
    found: dict[str, dict[str, Json]] = defaultdict(dict)
    for model in map(parsed, re.findall(r"^\{$.*?^\}$", listing, re.MULTILINE | re.DOTALL)):
        found[text(model, "providerID")][text(model, "id")] = model
    return found


def _provider(wiring: Wiring, configured: str, models: dict[str, Json]) -> Json:
    targets = {}
    for name, model in models.items():
        variable, default, version = _PACKAGES.get(text(model, "api", "npm"), ("", "", "/v1"))
        url = configured or text(model, "api", "url") or wiring.environment.get(variable) or default
        targets[name] = url, version
    usable = (target for target in dict.fromkeys(targets.values()) if _PLAIN_URL.fullmatch(target[0]))
    ours = {target: wiring.through_proxy(*target) for target in usable}
    if not ours:
        return {}
    if configured or len(set(targets.values())) == 1:
        return {"options": {"baseURL": next(iter(ours.values()))}}
    urls = {name: ours[target] for name, target in targets.items() if target in ours}
    return {"models": {name: {"provider": {"api": url}} for name, url in urls.items()}}


LAUNCHER = Launcher(wire)
