"""Starts Claude Code behind the proxy, with our status line, our tools and a known limit.

The `env` of its settings beats the environment, and `--settings` beats both. Its default limit differs by
model, version and account, and cannot be read. So unless the user chose one, it is fixed at the usual value.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path

from backfold.clients.calls import FOLD_TOOL, RECALL_TOOL
from backfold.clients.claude import COMPACT_WINDOW, limit
from backfold.clients.client import Headers
from backfold.clients.launching import (
    FOLD_FLAG,
    SERVER,
    Headless,
    HeadlessError,
    HeadlessReply,
    Launcher,
    Wiring,
    is_on,
    merged,
    number,
    parsed,
    read,
    table,
    text,
)
from backfold.clients.logs import LoggedReply
from backfold.errors import SettingError
from backfold.files import private_file
from backfold.providers import ANTHROPIC
from backfold.providers.models import Window
from backfold.providers.plain import Json, items

_VARIABLE = ANTHROPIC.api.url_variable
_SUBCOMMANDS = (
    "accept-program", "auth", "auto-mode", "doctor", "gateway", "import", "install", "kill", "logs", "mcp",
    "plugin", "plugins", "purge", "remote-control", "rm", "setup-token", "stop", "ultrareview", "update",
    "upgrade",
)  # fmt: skip
_SUPERVISED = ("agents", "attach", "respawn")  # These start sessions that outlive the command.
_CLOUDS = tuple(
    f"CLAUDE_CODE_USE_{name}"
    for name in ("BEDROCK", "MANTLE", "ANTHROPIC_AWS", "VERTEX", "ANTHROPIC_GOOGLE_CLOUD", "FOUNDRY")
)
MANAGED_FOLDERS = (
    "/etc/claude-code",
    "/Library/Application Support/ClaudeCode",
    "C:/Program Files/ClaudeCode",
)
_LIMIT_KEY = "autoCompactWindow"
_LEAST, _MOST = 100_000, 1_000_000
_RESUMING = ("-c", "--continue", "-r", "--resume", "--from-pr", "--teleport")


def wire(wiring: Wiring) -> None:
    word = "".join(wiring.command[1:2])
    if word in _SUPERVISED or wiring.has("--bg", "--background"):
        if wiring.upstream:
            raise SettingError("a background session outlives `run`, so --upstream needs `backfold serve`")
        wiring.is_left_alone = True
        wiring.warn("background")
        return
    # Our options go after a word that may be a subcommand. Before it, they could make it a prompt.
    start = 2 if re.fullmatch(r"[a-z][a-z-]*", word) else 1
    flag = next(reversed(wiring.options("--settings")), None)
    given = _inline_or_file(flag.value) if flag else {}
    ours = _route(wiring, given)
    if word in _SUBCOMMANDS:
        return
    # `/background` would hand the conversation to a supervisor, which goes on after our proxy has ended.
    wiring.environment["CLAUDE_CODE_DISABLE_AGENT_VIEW"] = "1"
    wiring.resume, wiring.resume_by_id = ("--continue",), "--resume"
    wiring.full_screen = not wiring.has("-p", "--print")
    managed = _managed()
    layers = [*_settings(wiring, trusted=True), given, managed]
    variables = wiring.environment | table(merged(*layers), "env")
    if _is_routed(wiring, variables, managed):
        wiring.rule = _limit_rule(wiring, layers, variables)
        ours |= _fixed_limit(wiring, layers, variables) | _status_line(wiring, merged(*layers))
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
    """Gives no setting where the user has a status line, or where Claude Code would not run ours."""
    ruled_out = any(map(settings.get, ("statusLine", "disableAllHooks", "allowManagedHooksOnly")))
    if ruled_out or wiring.has("--safe-mode") or not (wiring.status_command and wiring.full_screen):
        return {}
    return {"statusLine": {"type": "command", "command": wiring.status_command, "refreshInterval": 2}}


def _offer_server(wiring: Wiring, managed: Json, start: int) -> None:
    if SERVER in _servers(wiring):
        return
    causes = [flag for flag in ("--strict-mcp-config", "--safe-mode") if wiring.has(flag)]
    # With either of these rules, it would refuse to start with --mcp-config.
    if managed.get("disableSideloadFlags"):
        causes.append("disableSideloadFlags")
    causes += ["managed-mcp.json" for folder in _managed_folders() if read(folder / "managed-mcp.json")]
    if causes:
        wiring.warn("recall_forbidden", cause=causes[0])
        return
    server = {"command": wiring.server[0], "args": wiring.server[1:], "alwaysLoad": True}
    tools = [RECALL_TOOL, FOLD_TOOL] if FOLD_FLAG in wiring.server else [RECALL_TOOL]
    # Written with a space in place of =, these options would also take the prompt as a value.
    wiring.command[start:start] = [
        f"--mcp-config={_file({'mcpServers': {SERVER: server}})}",
        "--allowedTools=" + ",".join(f"mcp__{SERVER}__{tool}" for tool in tools),
    ]


def _inline_or_file(value: str) -> Json:
    """An option's value is JSON, or the path of a file with JSON."""
    return parsed(value) or parsed(read(value))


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
        layers += map(_inline_or_file, (option.value, *more))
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


def _chosen_limit(wiring: Wiring, layers: Sequence[Json], variables: Json) -> int | str | None:
    """The limit that the user chose for all models with a variable, a flag or a switch, if any."""
    is_off = any(is_on(variables.get(name)) for name in ("DISABLE_AUTO_COMPACT", "DISABLE_COMPACT"))
    if is_off or merged(*layers).get("autoCompactEnabled") is False:
        return _MOST  # it still stops at the end of the window that it believes in
    if size := _size(variables.get("CLAUDE_CODE_AUTO_COMPACT_WINDOW")):
        return size
    if flags := wiring.options("--autocompact"):
        return _size(flags[-1].value, bare=1_000) or "auto"
    return None


def _limit_rule(wiring: Wiring, layers: Sequence[Json], variables: Json) -> Callable[[str, Headers], Window]:
    chosen = _chosen_limit(wiring, layers, variables)
    context = 200_000 if is_on(variables.get("CLAUDE_CODE_DISABLE_1M_CONTEXT")) else _MOST
    custom = int(number(variables.get("CLAUDE_CODE_MAX_CONTEXT_TOKENS")))
    percent = number(variables.get("CLAUDE_AUTOCOMPACT_PCT_OVERRIDE")) or 100

    def rule(model: str, headers: Headers) -> Window:
        size = _size(chosen or _setting(layers, model)) or COMPACT_WINDOW
        believed = custom if custom and "claude" not in model else context
        return limit(model, headers, compact_window=size, context=believed, percent=percent)

    return rule


def _fixed_limit(wiring: Wiring, layers: Sequence[Json], variables: Json) -> Json:
    """The settings that make the usual limit true for this run."""
    # A resumed conversation may have grown under a higher default. Our limit would have it compacted at once.
    resumes = wiring.has(*_RESUMING) or wiring.options(*_RESUMING)
    if resumes or _chosen_limit(wiring, layers, variables) or any(_LIMIT_KEY in layer for layer in layers):
        return {}
    settings: Json = {_LIMIT_KEY: COMPACT_WINDOW}
    # Our layer would hide the limits that the user chose for single models, so it repeats them.
    for model, own in table(merged(*layers), "modelSettings").items():
        if _LIMIT_KEY in table(own):
            settings.setdefault("modelSettings", {})[model] = {_LIMIT_KEY: own[_LIMIT_KEY]}
    return settings


def _logged_limit(wiring: Wiring, model: str, replies: Sequence[LoggedReply]) -> Window:
    """A prompt that is larger than the model's usual window shows that the long one was in use."""
    layers = _settings(wiring, trusted=False)
    rule = _limit_rule(wiring, layers, wiring.environment | table(merged(*layers), "env"))
    usual = rule(model, {})
    if any(reply.prompt > usual.size for reply in replies):
        return rule(model, {"anthropic-beta": "context-1m"})
    return usual


def _setting(layers: Sequence[Json], model: str) -> object:
    """The limit for a model in the last layer that has one."""
    name = re.sub(r"-\d{8}$", "", model)
    holders = (one for layer in reversed(layers) for one in (table(layer, "modelSettings", name), layer))
    return next((holder[_LIMIT_KEY] for holder in holders if _LIMIT_KEY in holder), None)


def _size(value: object, bare: int = 1) -> int:
    """A size such as 250000, 250k or 0.5m, or 0. On the command line, a bare 250 means thousands."""
    found = re.fullmatch(r"([\d.]+)([km]?)", str(value).strip().lower())
    if not found or not (size := number(found[1])):
        return 0
    size *= {"k": 1_000, "m": 1_000_000}.get(found[2], bare if size <= 1_000 else 1)
    return int(min(max(size, _LEAST), _MOST))


def _prepare_question(wiring: Wiring, instructions: Path, question: str) -> str:
    switches = (
        "DISABLE_COMPACT",
        "CLAUDE_CODE_DISABLE_ATTACHMENTS",
        "CLAUDE_CODE_DISABLE_ADVISOR_TOOL",
        # The cached part would end with the name of the temporary folder, so it would be paid for in vain.
        "DISABLE_PROMPT_CACHING",
    )
    # By default it tries a refused key or a spent limit ten more times, with ever longer waits.
    variables = dict.fromkeys(switches, "1") | {"CLAUDE_CODE_MAX_RETRIES": "4"}
    settings = instructions.with_name("settings.json")
    settings.write_text(json.dumps({"language": "", "outputStyle": "default", "env": variables}))
    wiring.command += [
        "--print",
        "--safe-mode",  # unlike --bare, it keeps a subscription's login
        "--tools=",
        "--permission-mode=dontAsk",  # the user's own mode may add instructions, as for planning
        "--strict-mcp-config",
        "--disable-slash-commands",
        "--no-session-persistence",
        f"--settings={settings}",
        f"--system-prompt-file={instructions}",
        "--input-format=stream-json",
        "--output-format=stream-json",
        "--verbose",
    ]
    # Without `client_composed`, a text that starts with a slash is a command, and @ attaches a file.
    message = {"type": "user", "client_composed": True, "message": {"role": "user", "content": question}}
    return json.dumps(message) + "\n"


def _reply(wiring: Wiring, events: Sequence[Json]) -> HeadlessReply | None:
    result = next((event for event in events if event.get("type") == "result"), None)
    if result is None:
        return None
    answer = text(result, "result")
    if result.get("is_error"):
        said = answer or " ".join(map(str, items(result.get("errors")))) or text(result, "subtype")
        raise HeadlessError.quoting(wiring.client, said)
    if result.get("num_turns") == 0:  # it took the text for a command, and answered by itself
        raise HeadlessError("too_old", wiring.client, answer)
    # After a cut it has the model go on in a new turn, and its result is only the last piece.
    replies = [table(event, "message") for event in events if event.get("type") == "assistant"]
    pieces = {
        text(one, "id") for one in replies for block in items(one.get("content")) if text(block, "text")
    }
    if result.get("stop_reason") == "max_tokens" or (number(result.get("num_turns")) > 1 and len(pieces) > 1):
        raise HeadlessError("cut_off", wiring.client)
    usage = table(result, "usage")
    kinds = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    prompt, output = sum(number(usage.get(kind)) for kind in kinds), number(usage.get("output_tokens"))
    return HeadlessReply(answer, int(prompt), int(output), number(result.get("total_cost_usd")) or None)


LAUNCHER = Launcher(wire, _logged_limit, Headless(_prepare_question, _reply))
