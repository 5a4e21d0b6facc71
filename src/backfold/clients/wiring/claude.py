"""Claude Code: the `env` of its settings beats the environment, and `--settings` beats both."""

from __future__ import annotations

import json
import re
from itertools import takewhile
from pathlib import Path

from backfold.clients.our_tools import FOLD_TOOL, RECALL_TOOL
from backfold.clients.wiring.base import (
    FOLD_FLAG,
    SERVER,
    Wiring,
    is_on,
    merged,
    parsed,
    private_file,
    read,
    table,
    text,
)
from backfold.clients.wiring.claude_limits import fix_limit
from backfold.providers import ANTHROPIC
from backfold.providers.plain import Json

_VARIABLE = ANTHROPIC.api.url_variable
_SUBCOMMANDS = (
    *("accept-program", "agents", "attach", "auth", "auto-mode", "doctor", "gateway", "import", "install"),
    *("kill", "logs", "mcp", "plugin", "plugins", "purge", "remote-control", "respawn", "rm", "setup-token"),
    *("stop", "ultrareview", "update", "upgrade"),
)
_CLOUDS = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")
MANAGED_FOLDERS = (
    "/etc/claude-code",
    "/Library/Application Support/ClaudeCode",
    "C:/Program Files/ClaudeCode",
)


def wire(wiring: Wiring) -> None:
    word = "".join(wiring.command[1:2])
    # Our options go after a word that may be a subcommand. Before it, they could make it a prompt.
    start = 2 if re.fullmatch(r"[a-z][a-z-]*", word) else 1
    flag = next(reversed(wiring.options("--settings")), None)
    given = (parsed(flag.value) or parsed(read(flag.value))) if flag else {}
    ours = _route(wiring, given)
    if word in _SUBCOMMANDS:
        return
    wiring.full_screen = not wiring.has("-p", "--print")
    managed = _managed()
    layers = [*_settings(wiring, trusted=True), given, managed]
    variables = wiring.environment | table(merged(*layers), "env")
    if _is_routed(wiring, variables, managed):
        ours |= fix_limit(wiring, layers, variables) | _status_line(wiring, merged(*layers))
    # Claude Code takes one --settings, and reports an unreadable one itself.
    if ours and (given or not flag or flag.value.strip() == "{}"):
        place = slice(flag.start, flag.end) if flag else slice(start, start)
        wiring.command[place] = ["--settings", _file(merged(given, ours))]
        wiring.has_status_line = "statusLine" in ours
    if wiring.server:
        _offer_server(wiring, managed, start)


def _route(wiring: Wiring, given: Json) -> Json:
    """Sets the variable, and returns what --settings must hold where that is not enough."""
    # A checkout must not choose where the key goes before Claude Code would let it.
    layers = (*_settings(wiring, trusted=_is_trusted(wiring)), given)
    urls = [url for layer in layers if (url := text(layer, "env", _VARIABLE))]
    url = urls[-1] if urls else wiring.environment.get(_VARIABLE) or ANTHROPIC.api.url
    ours = wiring.environment[_VARIABLE] = wiring.through_proxy(url)
    return {"env": {_VARIABLE: ours}} if urls else {}


def _is_routed(wiring: Wiring, variables: Json, managed: Json) -> bool:
    if cloud := next((name for name in _CLOUDS if is_on(variables.get(name))), None):
        wiring.warn("not_routed", way=cloud)
    elif text(managed, "env", _VARIABLE):
        wiring.warn("managed_url", variable=_VARIABLE)
    else:
        return True
    return False


def _status_line(wiring: Wiring, settings: Json) -> Json:
    """None where the user has one, or where Claude Code would not run ours."""
    ruled_out = any(map(settings.get, ("statusLine", "disableAllHooks", "allowManagedHooksOnly")))
    if ruled_out or wiring.has("--safe-mode") or not (wiring.status_command and wiring.full_screen):
        return {}
    return {"statusLine": {"type": "command", "command": wiring.status_command, "refreshInterval": 2}}


def _offer_server(wiring: Wiring, managed: Json, start: int) -> None:
    if SERVER in _servers(wiring):
        return
    causes = [flag for flag in ("--strict-mcp-config", "--safe-mode") if wiring.has(flag)]
    # With either of these rules, it would refuse to start with --mcp-config.
    causes += ["disableSideloadFlags"] * bool(managed.get("disableSideloadFlags"))
    causes += ["managed-mcp.json" for folder in _managed_folders() if read(folder / "managed-mcp.json")]
    if causes:
        wiring.warn("recall_forbidden", cause=causes[0])
        return
    server = {"command": wiring.server[0], "args": wiring.server[1:], "alwaysLoad": True}
    tools = [RECALL_TOOL, *[FOLD_TOOL] * (FOLD_FLAG in wiring.server)]
    # Written with a space in place of =, these options would also take the prompt as a value.
    wiring.command[start:start] = [
        f"--mcp-config={_file({'mcpServers': {SERVER: server}})}",
        "--allowedTools=" + ",".join(f"mcp__{SERVER}__{tool}" for tool in tools),
    ]


def _file(settings: Json) -> str:
    return private_file(json.dumps(settings).encode(), "settings.json")


def _managed_folders() -> list[Path]:
    return list(filter(Path.is_absolute, map(Path, MANAGED_FOLDERS)))


def _managed() -> Json:
    """An organization's settings, which beat all others."""
    files = (
        file
        for folder in _managed_folders()
        for file in (folder / "managed-settings.json", *sorted(folder.glob("managed-settings.d/*.json")))
    )
    return merged(*(parsed(read(file)) for file in files))


def _servers(wiring: Wiring) -> set[str]:
    """The names of the MCP servers that the user has set up."""
    state = _state(wiring)
    layers = [state]
    for folder in (Path.cwd(), *Path.cwd().parents):
        layers += [table(state, "projects", folder.as_posix()), parsed(read(folder / ".mcp.json"))]
    for option in wiring.options("--mcp-config"):
        more = takewhile(lambda word: not word.startswith("-"), wiring.command[option.end :])
        layers += [parsed(value) or parsed(read(value)) for value in (option.value, *more)]
    return {name for layer in layers for name in table(layer, "mcpServers")}


def _state(wiring: Wiring) -> Json:
    return parsed(read(wiring.folder("CLAUDE_CONFIG_DIR") / ".claude.json"))


def _is_trusted(wiring: Wiring) -> bool:
    state, here = _state(wiring), Path.cwd()
    projects = [table(state, "projects", folder.as_posix()) for folder in (here, *here.parents)]
    return wiring.has("-p", "--print") or any(project.get("hasTrustDialogAccepted") for project in projects)


def _settings(wiring: Wiring, *, trusted: bool) -> list[Json]:
    """Claude Code's layers of settings, with the project's if `trusted`. A later one beats an earlier one."""
    state, here = _state(wiring), Path.cwd()
    files = {"user": wiring.folder("CLAUDE_CONFIG_DIR", ".claude") / "settings.json"}
    if trusted:
        files |= {"project": here / ".claude/settings.json", "local": here / ".claude/settings.local.json"}
    chosen = wiring.options("--setting-sources")
    sources = [name.strip() for name in chosen[-1].value.split(",")] if chosen else list(files)
    return [state, *(parsed(read(path)) for source, path in files.items() if source in sources)]


def read_own_limit(wiring: Wiring) -> None:
    """Sets the rule by the user's own settings, whatever the project."""
    layers = _settings(wiring, trusted=False)
    fix_limit(wiring, layers, wiring.environment | table(merged(*layers), "env"))
