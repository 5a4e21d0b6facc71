"""Starts Codex behind the proxy, and finds its limit in its catalogue of models and the user's settings.

Codex ignores OPENAI_BASE_URL, so its provider's URL is overridden with `-c`. Every account can read a command
line, so that URL has no token. Codex reads the token from a variable, and sends it in a header.
"""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType

from backfold.clients.client import Headers
from backfold.clients.codex import limit
from backfold.clients.launching import (
    SERVER,
    Headless,
    HeadlessError,
    HeadlessReply,
    Launcher,
    Wiring,
    assignments,
    merged,
    number,
    parsed,
    read,
    table,
    text,
)
from backfold.clients.logs import LoggedReply
from backfold.providers import OPENAI
from backfold.providers.models import Window
from backfold.providers.plain import Json, items
from backfold.text import one_line

_CHATGPT = "https://chatgpt.com/backend-api/codex"
SYSTEM_FILE = Path("/etc/codex/config.toml")
_LOCAL_PORTS = MappingProxyType({"ollama": "11434", "lmstudio": "1234"})
_TOKEN_VARIABLE = "BACKFOLD_RUN_TOKEN"
_PROJECT_VARIABLE = "OPENAI_PROJECT"
# The features that are on by default and give the model a tool, or run or add something of the user's.
_EXTRAS = (
    "shell_tool", "shell_snapshot", "view_image", "image_generation", "sleep_tool", "goals", "multi_agent",
    "apps", "plugins", "tool_suggest", "browser_use", "computer_use", "hooks", "memories",
    "daemon_auto_start", "unbounded_connection_retries", "incremental_tools",
)  # fmt: skip
_SKILL_DEPTH = 7
_PLAIN_SETTINGS = (
    'approval_policy="never"',
    'web_search="disabled"',
    "tools.experimental_request_user_input.enabled=false",
    "agents.enabled=false",
    "skills.include_instructions=false",
    "skills.bundled.enabled=false",
    "project_root_markers=[]",
    "project_doc_max_bytes=0",
    'developer_instructions=""',
    "include_permissions_instructions=false",
    "include_environment_context=false",
    "notify=[]",
    "model_auto_compact_token_limit=1000000000",
    "model_post_turn_compact_threshold_percent=0",
)


def wire(wiring: Wiring) -> None:
    config, variables = _config(wiring), wiring.environment
    name = text(config, "model_provider") or "openai"
    if wiring.has("--oss"):
        chosen = wiring.options("--local-provider")
        name = chosen[-1].value if chosen else text(config, "oss_provider")
    if name in _LOCAL_PORTS:
        port = variables.get("CODEX_OSS_PORT") or _LOCAL_PORTS[name]
        url = variables.get("CODEX_OSS_BASE_URL") or f"http://localhost:{port}/v1"
        # Codex finds the server's own API by cutting this ending off.
        ours = wiring.through_proxy(url.rstrip("/").removesuffix("/v1")) + "/v1"
        _set_secret(wiring, config, "CODEX_OSS_BASE_URL", ours)
    elif name == "openai" and _PROJECT_VARIABLE in assignments(read(_home(wiring) / ".env")):
        # That file beats the environment, so the token would not reach the proxy.
        name = f"{_PROJECT_VARIABLE} from its .env file"
    elif name == "openai":
        _route_built_in(wiring, config)
    elif (provider := table(config, "model_providers", name)) and not _is_built_in_cloud(name, provider):
        _route_custom(wiring, config, name, provider)
    if not wiring.upstreams:
        wiring.warn("not_routed", way=one_line(name, 100) or "--oss")
        return
    projects = _projects(wiring)
    wiring.resume = ("resume", "--last")
    wiring.full_screen = not wiring.has("exec", "e", "review")
    wiring.rule = _limit_rule(wiring, config, projects)
    if wiring.server and not any(SERVER in table(layer, "mcp_servers") for layer in (config, *projects)):
        _offer_server(wiring)


def _route_built_in(wiring: Wiring, config: Json) -> None:
    """The token goes in front of the user's project, and the proxy takes it off again.

    Codex lets nobody add a header to this provider. A provider of our own could have one, but Codex
    resumes only the sessions of the provider in use, so the user's sessions would be split in two.
    """
    _override(wiring, "openai_base_url", text(config, "openai_base_url") or _by_login(wiring))
    project = wiring.environment.get(_PROJECT_VARIABLE, "").strip()
    _set_secret(wiring, config, _PROJECT_VARIABLE, f"{wiring.token} {project}".strip(), for_commands=project)


def _is_built_in_cloud(name: str, provider: Json) -> bool:
    """Codex refuses to add a header from a variable to these. A provider of the user's own has a `name`."""
    return "name" not in provider and bool(re.search("bedrock|vertex", name))


def _route_custom(wiring: Wiring, config: Json, name: str, provider: Json) -> None:
    default = _by_login(wiring) if provider.get("requires_openai_auth") else OPENAI.api.url
    _override(wiring, f"model_providers.{name}.base_url", text(provider, "base_url") or default)
    _set(wiring, f'model_providers.{name}.env_http_headers.x-backfold-token="{_TOKEN_VARIABLE}"')
    _set_secret(wiring, config, _TOKEN_VARIABLE, wiring.token)


def _set_secret(wiring: Wiring, config: Json, variable: str, value: str, for_commands: str = "") -> None:
    """Sets a variable for Codex alone. It saves its commands' variables in a file that others can read."""
    wiring.environment[variable] = value
    if variable not in table(config, "shell_environment_policy", "set"):
        _set(wiring, f"shell_environment_policy.set.{variable}={json.dumps(for_commands)}")


def _home(wiring: Wiring) -> Path:
    return wiring.folder("CODEX_HOME", ".codex")


def _projects(wiring: Wiring) -> list[Json]:
    """The settings of the working folder and those above it, nearest first."""
    chosen = wiring.options("-C", "--cd")
    here = Path.cwd() / (chosen[-1].value if chosen else "")
    folders = (folder / ".codex" for folder in (here, *here.parents))
    return [parsed(read(one / "config.toml"), tomllib.loads) for one in folders if one != _home(wiring)]


def _offer_server(wiring: Wiring) -> None:
    server = {
        "command": wiring.server[0],
        "args": wiring.server[1:],
        # Codex hands a server only the variables that are named. These are libpq's and Python's.
        "env_vars": sorted(name for name in wiring.environment if name.startswith(("PG", "PYTHON"))),
        # Without this Codex does not wait, and a resumed conversation starts without the tool.
        "required": True,
        "startup_timeout_sec": 60,
        # Otherwise the model must search for the tool, and its results are those of a script.
        "omit_tools_from": ["deferred", "code_mode"],
    }
    fields = ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in server.items())
    _set(wiring, f"mcp_servers.{SERVER}={{{fields}}}")


def _override(wiring: Wiring, key: str, url: str) -> None:
    without_token = wiring.through_proxy(url, "/v1").replace(f"/{wiring.token}", "")
    _set(wiring, f"{key}={json.dumps(without_token)}")


def _set(wiring: Wiring, setting: str) -> None:
    # The last -c wins, so ours follows the user's.
    place = max((option.end for option in wiring.options("-c", "--config")), default=1)
    wiring.command[place:place] = ["-c", setting]


def _by_login(wiring: Wiring) -> str:
    """Codex is asked, since the login may be in the system's keyring."""
    if wiring.upstream or (wiring.environment.get("CODEX_API_KEY") and wiring.has("exec", "e")):
        return OPENAI.api.url
    status = wiring.ask("login", "status")
    return _CHATGPT if "using ChatGPT" in status.stdout + status.stderr else OPENAI.api.url


def _config(wiring: Wiring) -> Json:
    """A project's own file cannot choose the provider, so it is not read."""
    home = _home(wiring)
    files = [SYSTEM_FILE] if wiring.has("--ignore-user-config") else [SYSTEM_FILE, home / "config.toml"]
    files += [home / f"{profile.value}.config.toml" for profile in wiring.options("-p", "--profile")]
    overrides = [_setting(option.value) for option in wiring.options("-c", "--config")]
    return merged(*(parsed(read(file), tomllib.loads) for file in files), *overrides)


def _setting(pair: str) -> Json:
    """A value that is not TOML is a string."""
    key, _, value = pair.partition("=")
    return parsed(pair, tomllib.loads) or parsed(f"{key}={json.dumps(value.strip())}", tomllib.loads)


def _logged_limit(wiring: Wiring, model: str, replies: Sequence[LoggedReply]) -> Window:
    """The user's settings count, unless the log states that another window was in use."""
    window = _limit_rule(wiring, _config(wiring), ())(model, {})
    stated = next((reply.window for reply in reversed(replies) if reply.window), 0)
    # Older logs state the whole window, and newer ones a little less.
    if stated and not 0.94 < window.size / stated < 1.01:
        return limit(model, {}, context=stated)
    return window


def _limit_rule(wiring: Wiring, config: Json, projects: Sequence[Json]) -> Callable[[str, Headers], Window]:
    catalogue = _catalogue(wiring, config)
    with_projects = merged(config, *reversed(projects))

    def rule(model: str, headers: Headers) -> Window:
        slugs = [slug for slug in catalogue if slug and model.rpartition("/")[2].startswith(slug)]
        entry = catalogue[max(slugs, key=len)] if slugs else {}
        # Codex may not trust the project, so the project's settings count only where they are lower.
        windows = (_window(model, headers, entry, layer) for layer in (config, with_projects))
        return min(windows, key=lambda window: window.compacts_at)

    return rule


def _window(model: str, headers: Headers, entry: Json, config: Json) -> Window:
    context = number(config.get("model_context_window")) or number(entry.get("context_window"))
    context = min(context, number(entry.get("max_context_window")) or context)
    compacts_at = number(config.get("model_auto_compact_token_limit", entry.get("auto_compact_token_limit")))
    return limit(model, headers, context=int(context), compacts_at=int(compacts_at))


def _catalogue(wiring: Wiring, config: Json) -> dict[str, Json]:
    return {slug: entry for models in _catalogues(wiring, config) for slug, entry in models.items()}


def _catalogues(wiring: Wiring, config: Json) -> list[dict[str, Json]]:
    """Without --bundled it would wait for the network, so what it last fetched is read from its cache."""
    home = _home(wiring)
    if own := text(config, "model_catalog_json"):
        sources = [read(home / own)]
    else:
        sources = [wiring.ask("debug", "models", "--bundled").stdout, read(home / "models_cache.json")]
    lists = filter(None, (items(parsed(source).get("models")) for source in sources))
    return [{text(entry, "slug"): table(entry) for entry in entries} for entries in lists]


def _prepare_question(wiring: Wiring, instructions: Path, question: str) -> str:
    """Codex has no switch for all tools, so each source of them is closed."""
    config = _config(wiring)
    catalogue = instructions.with_name("models.json")
    catalogue.write_text(json.dumps({"models": _models_without_tools(wiring, config)}))
    # What the user has switched on goes too, unless it is needed to reach the provider.
    chosen = [name for name in table(config, "features") if not re.search("auth|identity|proxy|xaa", name)]
    servers = ", ".join(f"{_quoted(name)}={{enabled=false}}" for name in table(config, "mcp_servers"))
    # A login in the system's keyring is found by the path of the home folder, which must then stay.
    if text(config, "cli_auth_credentials_store") not in ("keyring", "auto"):
        _borrow_home(wiring, instructions.with_name("home"))
    for file in (_home(wiring) / name for name in ("AGENTS.override.md", "AGENTS.md")):
        if file.is_file() and file.read_bytes().strip():
            raise HeadlessError("instructions", wiring.client, str(file))
    skills = ", ".join(f"{{path={_quoted(path)}, enabled=false}}" for path in _skills(wiring))
    settings = [
        *(f"features.{name}=false" for name in (*_EXTRAS, *chosen)),
        *_PLAIN_SETTINGS,
        f"mcp_servers={{{servers}}}",
        f"skills.config=[{skills}]",
        f"model_catalog_json={_quoted(catalogue)}",
        f"model_instructions_file={_quoted(instructions)}",
    ]
    wiring.command += ["exec", "--json", "--ephemeral", "--skip-git-repo-check", "--sandbox=read-only"]
    wiring.command += [*(f"--config={setting}" for setting in settings), "-"]
    return question


def _quoted(value: object) -> str:
    return json.dumps(str(value), ensure_ascii=False)


def _models_without_tools(wiring: Wiring, config: Json) -> list[Json]:
    """A model's entry in the catalogue gives it tools that no setting takes away."""
    catalogues = _catalogues(wiring, config)
    if not catalogues:
        raise HeadlessError("too_old", wiring.client, "codex debug models --bundled")
    plain: Json = dict.fromkeys(
        ("tool_mode", "multi_agent_version", "apply_patch_tool_type", "model_messages")
    )
    plain |= {"experimental_supported_tools": [], "supports_search_tool": False, "base_instructions": ""}
    # The last catalogue is the account's. A model that it lacks must not become the default.
    return [
        entry | plain | ({} if slug in catalogues[-1] else {"visibility": "hide"})
        for slug, entry in merged(*catalogues).items()
    ]


def _skills(wiring: Wiring) -> list[Path]:
    """`$name` in a prompt adds that skill's file to it, unless the skill is switched off by itself."""
    roots = (_home(wiring), wiring.folder("", ".agents"), SYSTEM_FILE.parent)
    # Unlike `**`, these patterns follow links, as Codex does.
    patterns = [f"skills/{'*/' * depth}SKILL.md" for depth in range(_SKILL_DEPTH + 1)]
    return [path for root in roots for pattern in patterns for path in root.absolute().glob(pattern)]


def _borrow_home(wiring: Wiring, ours: Path) -> None:
    """No setting keeps out the AGENTS.md in Codex's home, so it gets a home of links to the rest.

    A copy would not do, since Codex must save a renewed login in the user's own file.
    """
    with suppress(OSError):  # Windows may allow no links
        ours.mkdir()
        for entry in _home(wiring).absolute().glob("*"):
            if not re.search(r"^agents.*\.md$|^skills$|sessions$|\.sqlite", entry.name, re.IGNORECASE):
                (ours / entry.name).symlink_to(entry, entry.is_dir())
        wiring.environment["CODEX_HOME"] = str(ours)


def _reply(wiring: Wiring, events: Sequence[Json]) -> HeadlessReply | None:
    last = {text(event, "type"): event for event in events}
    if "turn.completed" not in last:
        if said := text(last, "turn.failed", "error", "message") or text(last, "error", "message"):
            raise HeadlessError.quoting(wiring.client, said)
        return None
    # Earlier messages are remarks on the way, or attempts that broke off.
    answers = [text(one, "item", "text") for one in events if text(one, "item", "type") == "agent_message"]
    usage = table(last, "turn.completed", "usage")
    prompt, output = (int(number(usage.get(kind))) for kind in ("input_tokens", "output_tokens"))
    return HeadlessReply("".join(answers[-1:]), prompt, output, None)


LAUNCHER = Launcher(wire, _logged_limit, Headless(_prepare_question, _reply))
