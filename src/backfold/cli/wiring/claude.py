"""Claude Code: the `env` of its settings beats the environment, and `--settings` beats both."""

from __future__ import annotations

import json
import re
from itertools import takewhile
from pathlib import Path

from backfold.cli.wiring.base import SERVER, Wiring, merged, parsed, private_file, read, table, text
from backfold.core.recall import TOOL_NAME
from backfold.formats import ANTHROPIC
from backfold.formats.plain import Json

_VARIABLE = ANTHROPIC.api.url_variable
_SUBCOMMANDS = (
    *("accept-program", "agents", "attach", "auth", "auto-mode", "doctor", "gateway", "import", "install"),
    *("kill", "logs", "mcp", "plugin", "plugins", "purge", "remote-control", "respawn", "rm", "setup-token"),
    *("stop", "ultrareview", "update", "upgrade"),
)
MANAGED_FOLDERS = (
    "/etc/claude-code",
    "/Library/Application Support/ClaudeCode",
    "C:/Program Files/ClaudeCode",
)


def wire(wiring: Wiring) -> None:
    word = "".join(wiring.command[1:2])
    # Our options go after a word that may be a subcommand. Before it, they could make it a prompt.
    start = 2 if re.fullmatch(r"[a-z][a-z-]*", word) else 1
    settings = _route(wiring)
    if word in _SUBCOMMANDS:
        return
    if settings:
        flag = next(reversed(wiring.options("--settings")), None)
        place = slice(flag.start, flag.end) if flag else slice(start, start)
        wiring.command[place] = ["--settings", _file(settings)]
    if wiring.server and not (wiring.has("--strict-mcp-config") or _managed() or SERVER in _servers(wiring)):
        server = {"command": wiring.server[0], "args": wiring.server[1:], "alwaysLoad": True}
        # Written with a space in place of =, these options would also take the prompt as a value.
        wiring.command[start:start] = [
            f"--mcp-config={_file({'mcpServers': {SERVER: server}})}",
            f"--allowedTools=mcp__{SERVER}__{TOOL_NAME}",
        ]


def _route(wiring: Wiring) -> Json:
    """Sets the variable, and returns what --settings must hold where that is not enough."""
    flag = next(reversed(wiring.options("--settings")), None)
    given = (parsed(flag.value) or parsed(read(flag.value))) if flag else {}
    urls = [url for layer in (*_settings(wiring), given) if (url := text(layer, "env", _VARIABLE))]
    url = urls[-1] if urls else wiring.environment.get(_VARIABLE) or ANTHROPIC.api.url
    ours = wiring.environment[_VARIABLE] = wiring.through_proxy(url)
    # Claude Code takes one --settings, and reports an unreadable one itself.
    return merged(given, {"env": {_VARIABLE: ours}}) if urls and (given or not flag) else {}


def _file(settings: Json) -> str:
    return private_file(json.dumps(settings).encode(), "settings.json")


def _managed() -> bool:
    """Whether an organization's rules would make it refuse to start with --mcp-config."""
    for folder in filter(Path.is_absolute, map(Path, MANAGED_FOLDERS)):
        files = (folder / "managed-settings.json", *folder.glob("managed-settings.d/*.json"))
        forbidden = any(parsed(read(file)).get("disableSideloadFlags") for file in files)
        if forbidden or read(folder / "managed-mcp.json"):
            return True
    return False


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


def _settings(wiring: Wiring) -> list[Json]:
    """Claude Code's layers of settings. A later one beats an earlier one."""
    state = _state(wiring)
    files = {"user": wiring.folder("CLAUDE_CONFIG_DIR", ".claude") / "settings.json"}
    here = Path.cwd()
    projects = [table(state, "projects", folder.as_posix()) for folder in (here, *here.parents)]
    # A checkout must not choose where the key goes before Claude Code would let it.
    if wiring.has("-p", "--print") or any(project.get("hasTrustDialogAccepted") for project in projects):
        files |= {"project": here / ".claude/settings.json", "local": here / ".claude/settings.local.json"}
    chosen = wiring.options("--setting-sources")
    sources = [name.strip() for name in chosen[-1].value.split(",")] if chosen else list(files)
    return [state, *(parsed(read(path)) for source, path in files.items() if source in sources)]
