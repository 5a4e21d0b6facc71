"""Where `backfold run` sends each client. The clients themselves run in `real_clients/run.py`."""

import json
import os
import stat
import sys
import tomllib
from pathlib import Path
from subprocess import CompletedProcess

import pytest

from backfold.clients.claude import launch as claude
from backfold.clients.codex import launch as codex
from backfold.clients.launching import Wiring, merged, wire
from backfold.errors import SettingError

ASK = Wiring.ask
ORIGIN, TOKEN = "http://127.0.0.1:1", "f00d" * 6
PROXY = f"{ORIGIN}/{TOKEN}"
GATEWAY = "https://gateway.example"
OTHER = "https://other.example"
SERVER = ['C:\\my "tools" 🐍\\python', "-m", "backfold", "mcp"]
BEDROCK_RUNTIME = """model_provider = "amazon-bedrock-runtime"
model_providers.amazon-bedrock-runtime.aws.region = "us-east-1"
"""
BROKEN = [
    b"",
    b"{",
    b"[]",
    b"\xff\xfe",
    b'{"env": 3, "projects": []}',
    b"model_providers = 3",
    b"[" * 100_000,
]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(codex, "SYSTEM_FILE", tmp_path / "absent")
    monkeypatch.setattr(claude, "MANAGED_FOLDERS", (str(tmp_path / "managed"),))
    return tmp_path / "home"


@pytest.fixture
def wired(home):
    def wired(*command, upstream=None, server=(), status="", **variables):
        variables |= {"HOME": str(home), "USERPROFILE": str(home)}
        return wire(command, variables, PROXY, upstream, server, status)

    return wired


@pytest.fixture(autouse=True)
def answers(monkeypatch):
    """What the program prints, by subcommand, so that no installed client is ever started."""
    answers = {}
    monkeypatch.setattr(
        Wiring, "ask", lambda _, *words: CompletedProcess(words, 0, answers.get(words[0], ""), "")
    )
    return answers


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def behind(wiring, url):
    assert url.startswith(PROXY)
    return wiring.upstreams[url.removeprefix(PROXY)]


def by_variable(wiring, name):
    return behind(wiring, wiring.environment[name])


def test_any_program_gets_the_sdks_variables(wired):
    wiring = wired("python", "agent.py", ANTHROPIC_BASE_URL=GATEWAY)
    assert wiring.command == ["python", "agent.py"]
    assert by_variable(wiring, "ANTHROPIC_BASE_URL") == GATEWAY
    assert by_variable(wiring, "OPENAI_BASE_URL") == "https://api.openai.com/v1"
    assert by_variable(wiring, "GOOGLE_GEMINI_BASE_URL") == "https://generativelanguage.googleapis.com"


@pytest.mark.parametrize(("given", "used"), [("/", "/v1"), ("/api/v2", "/api/v2")])
def test_an_upstream_with_no_path_gets_the_version(wired, given, used):
    assert by_variable(wired("python", upstream=GATEWAY + given), "OPENAI_BASE_URL") == GATEWAY + used


def test_a_forward_proxy_is_skipped_for_loopback(wired):
    assert "NO_PROXY" not in wired("python").environment
    assert wired("python", https_proxy=OTHER, NO_PROXY="a").environment["no_proxy"] == "a,127.0.0.1"


@pytest.mark.parametrize("content", BROKEN, ids=range(len(BROKEN)))
@pytest.mark.parametrize("client", ["claude", "codex", "gemini"])
def test_broken_settings_leave_the_default(wired, home, client, content):
    expected = wired(client).upstreams
    for name in (
        ".claude.json",
        ".claude/settings.json",
        ".codex/config.toml",
        ".gemini/settings.json",
        ".env",
    ):
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_bytes(content)
    assert wired(client, server=SERVER).upstreams == expected


def test_a_program_is_asked_and_may_be_missing():
    def ask(program):
        return ASK(Wiring(PROXY, [program, "ignored"], dict(os.environ), None), "-c", "print('said')")

    assert ask(sys.executable).stdout == "said\n"
    assert ask("no-such-program").stdout == ""


def claude_settings(url):
    return {"env": {"ANTHROPIC_BASE_URL": url}}


def added_settings(wiring):
    """What `run` lays over Claude Code's settings, which is taken out of the command."""
    if "--settings" not in wiring.command:
        return {}
    place = wiring.command.index("--settings")
    _, file = wiring.command.pop(place), wiring.command.pop(place)
    return json.loads(Path(file).read_text())


def test_claude_is_routed_by_its_variable(wired):
    wiring = wired("/opt/bin/claude", "-p", "hi")
    assert added_settings(wiring) == {"autoCompactWindow": 400_000}
    assert wiring.command == ["/opt/bin/claude", "-p", "hi"]
    assert by_variable(wiring, "ANTHROPIC_BASE_URL") == "https://api.anthropic.com"
    assert "OPENAI_BASE_URL" not in wiring.environment


def test_claude_settings_beat_the_variable_and_are_overridden(wired, home):
    write(home / ".claude/settings.json", claude_settings(GATEWAY))
    wiring = wired("claude", "Hi.", ANTHROPIC_BASE_URL=OTHER)
    _, flag, file, prompt = wiring.command
    assert (flag, prompt) == ("--settings", "Hi.")
    assert behind(wiring, json.loads(Path(file).read_text())["env"]["ANTHROPIC_BASE_URL"]) == GATEWAY
    assert GATEWAY not in wired("claude", "--setting-sources", "project").upstreams.values()


def test_claude_keeps_the_users_own_settings_flag_and_its_keys_private(wired, home):
    write(home / "mine.json", {"model": "m", "env": {"ANTHROPIC_BASE_URL": GATEWAY, "KEY": "secret"}})
    wiring = wired("claude", f"--settings={home / 'mine.json'}")
    _, _, file = wiring.command
    assert json.loads(Path(file).read_text()) == {
        "model": "m",
        "autoCompactWindow": 400_000,
        "env": {"ANTHROPIC_BASE_URL": f"{PROXY}/0", "KEY": "secret"},
    }
    assert os.name == "nt" or stat.S_IMODE(Path(file).parent.stat().st_mode) == 0o700


def test_claude_follows_a_project_only_once_it_is_trusted(wired, home):
    write(Path(".claude/settings.json"), claude_settings(OTHER))
    write(Path(".claude/settings.local.json"), claude_settings(GATEWAY))
    assert by_variable(wired("claude"), "ANTHROPIC_BASE_URL") == "https://api.anthropic.com"
    assert by_variable(wired("claude", "-p"), "ANTHROPIC_BASE_URL") == GATEWAY
    write(home / ".claude.json", {"projects": {Path.cwd().as_posix(): {"hasTrustDialogAccepted": True}}})
    assert by_variable(wired("claude"), "ANTHROPIC_BASE_URL") == GATEWAY


@pytest.mark.parametrize(
    ("words", "place"), [("", 1), ("Fix.", 1), ("-p hi --mcp-config a b", 1), ("new-subcommand x", 2)]
)
def test_claude_gets_the_server_in_options_that_take_no_further_word(wired, words, place):
    wiring = wired("claude", *words.split(), server=SERVER)
    added_settings(wiring)
    command = wiring.command
    config, allowed = command[place : place + 2]
    assert command[:place] + command[place + 2 :] == ["claude", *words.split()]
    (server,) = json.loads(Path(config.removeprefix("--mcp-config=")).read_text())["mcpServers"].values()
    assert [server["command"], *server["args"]] == SERVER
    assert allowed == "--allowedTools=mcp__backfold__recall"


def test_claude_may_call_the_fold_tool_without_asking(wired):
    command = wired("claude", server=[*SERVER, "--fold-tool"]).command
    assert "--allowedTools=mcp__backfold__recall,mcp__backfold__fold_context" in command


@pytest.mark.parametrize("words", ["mcp list", "logs x"])
def test_claude_subcommands_are_left_as_typed(wired, home, words):
    write(home / ".claude/settings.json", claude_settings(GATEWAY))
    assert wired("claude", *words.split(), server=SERVER).command == ["claude", *words.split()]


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("home/.claude.json", {"mcpServers": {"backfold": {}}}, ""),
        (".mcp.json", {"mcpServers": {"backfold": {}}}, ""),
        ("work/b.json", {"mcpServers": {"backfold": {}}}, "--mcp-config a.json b.json"),
        ("work/a.json", {}, "--mcp-config a.json --strict-mcp-config"),
        ("managed/managed-mcp.json", {}, ""),
        ("managed/managed-settings.d/a.json", {"disableSideloadFlags": True}, ""),
    ],
)
def test_claude_gets_no_server_against_its_own_settings(wired, tmp_path, caplog, file, content, words):
    write(tmp_path / file, content)
    wiring = wired("claude", *words.split(), server=SERVER)
    added_settings(wiring)
    assert wiring.command == ["claude", *words.split()]
    assert ("has no recall tool" in caplog.text) == ("mcpServers" not in content)


def point(wiring, model, **headers):
    return wiring.rule(model, headers).compacts_at


@pytest.mark.parametrize(
    ("words", "variables", "settings", "expected", "fixed"),
    [
        ("", {}, {}, 367_000, True),
        ("--autocompact 200", {}, {"autoCompactWindow": 300_000}, 167_000, False),
        ("--autocompact=0.5m", {}, {}, 467_000, False),
        ("-c", {}, {}, 367_000, False),
        ("--resume=7f8f", {}, {}, 367_000, False),
        ("-- --continue", {}, {}, 367_000, True),
        ("--autocompact auto", {}, {"autoCompactWindow": 300_000}, 367_000, False),
        ("--autocompact 200", {"CLAUDE_CODE_AUTO_COMPACT_WINDOW": "250k"}, {}, 217_000, False),
        ("", {}, {"env": {"CLAUDE_CODE_AUTO_COMPACT_WINDOW": "300"}}, 67_000, False),
        ("", {"CLAUDE_CODE_AUTO_COMPACT_WINDOW": "nan"}, {}, 367_000, True),
        ("", {}, {"autoCompactWindow": 800_000}, 767_000, False),
        ("", {"CLAUDE_AUTOCOMPACT_PCT_OVERRIDE": "50"}, {}, 190_000, True),
        ("", {"CLAUDE_CODE_DISABLE_1M_CONTEXT": "1"}, {}, 167_000, True),
        ("", {"DISABLE_AUTO_COMPACT": "true"}, {}, 967_000, False),
        ("", {}, {"autoCompactEnabled": False}, 967_000, False),
    ],
)
def test_claudes_limit_is_the_users_or_else_fixed(wired, home, words, variables, settings, expected, fixed):
    write(home / ".claude/settings.json", settings)
    wiring = wired("claude", *words.split(), **variables)
    assert point(wiring, "claude-opus-5-6") == expected
    assert ("autoCompactWindow" in added_settings(wiring)) == fixed


def test_claude_keeps_a_limit_that_was_chosen_for_one_model(wired, home):
    own = {"claude-opus-5-6": {"autoCompactWindow": 300_000}}
    write(home / ".claude/settings.json", {"modelSettings": own | {"other": {"effort": "low"}, "odd": 3}})
    wiring = wired("claude", CLAUDE_CODE_MAX_CONTEXT_TOKENS="150000")
    assert added_settings(wiring) == {"autoCompactWindow": 400_000, "modelSettings": own}
    models = ("claude-opus-5-6-20261201", "claude-sonnet-5-6", "claude-sonnet-4-6", "glm-9")
    assert [point(wiring, model) for model in models] == [267_000, 367_000, 167_000, 117_000]


def test_claude_gets_a_status_line_and_its_files_stay_as_they_are(wired, home):
    write(home / ".claude/settings.json", {"model": "m"})
    wiring = wired("claude", status="cat line")
    assert (wiring.has_status_line, added_settings(wiring)["statusLine"]["command"]) == (True, "cat line")
    assert [file.read_text() for file in home.parent.rglob("*.json")] == ['{"model": "m"}']


@pytest.mark.parametrize(
    ("file", "key", "words"),
    [
        ("home/.claude/settings.json", "statusLine", ""),
        ("work/.claude/settings.local.json", "statusLine", ""),
        ("managed/managed-settings.json", "statusLine", ""),
        ("work/mine.json", "statusLine", "--settings mine.json"),
        ("home/.claude/settings.json", "disableAllHooks", ""),
        ("unused.json", "", "-p"),
    ],
)
def test_claude_gets_no_status_line_over_its_own_or_where_none_shows(wired, tmp_path, file, key, words):
    write(tmp_path / file, {key: {"command": "mine"}})
    wiring = wired("claude", *words.split(), status="cat line")
    assert not wiring.has_status_line and "cat line" not in str(added_settings(wiring))


@pytest.mark.parametrize(
    ("command", "file", "content", "cause"),
    [
        ("claude", "home/.claude/settings.json", {"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}, "USE_BEDROCK"),
        ("claude", "home/.claude/settings.json", {"env": {"CLAUDE_CODE_USE_MANTLE": "1"}}, "USE_MANTLE"),
        ("claude", "home/.claude/settings.json", {"env": {"CLAUDE_CODE_USE_ANTHROPIC_AWS": "1"}}, "_AWS"),
        ("claude", "managed/managed-settings.json", claude_settings(OTHER), "Managed settings"),
        ("codex", "home/.codex/config.toml", 'model_provider="amazon-bedrock"', "amazon-bedrock"),
        ("codex", "home/.codex/config.toml", BEDROCK_RUNTIME, "amazon-bedrock-runtime"),
        ("codex", "home/.codex/.env", "export OPENAI_PROJECT=proj_1", "OPENAI_PROJECT"),
        ("gemini", "work/.env", f"GOOGLE_GEMINI_BASE_URL={OTHER}", "project's .env"),
    ],
)
def test_what_is_not_routed_is_said(wired, tmp_path, caplog, command, file, content, cause):
    write(tmp_path / file, content)
    wired(command)
    (said,) = caplog.messages
    assert "not sent through the proxy" in said and cause in said


def codex_override(wiring):
    """The key that is overridden, and the upstream behind it."""
    key, _, value = next(word for word in wiring.command if ORIGIN in word).partition("=")
    return key, wiring.upstreams[tomllib.loads(f"url={value}")["url"].removeprefix(ORIGIN)]


def codex_settings(wiring):
    return merged(*(tomllib.loads(option.value) for option in wiring.options("-c")))


@pytest.mark.parametrize(
    "words",
    [
        "claude",
        "codex",
        "codex -c model_provider=a",
        "codex -c model_provider=ollama",
        "gemini",
        "opencode",
        "x",
    ],
)
def test_no_command_line_holds_the_token_or_names_a_file_that_others_can_read(wired, home, answers, words):
    write(home / ".claude/settings.json", claude_settings(GATEWAY))
    write(home / ".codex/config.toml", f'[model_providers.a]\nbase_url="{GATEWAY}"')
    answers |= {"debug": '{"a": 1}', "models": listing(("mine", "m", {"url": OTHER}))}
    wiring = wired(*words.split(), server=SERVER)
    assert TOKEN in str(wiring.environment) and TOKEN not in str(wiring.command)
    for file in (Path(word.rpartition("=")[2]) for word in wiring.command if word.endswith(".json")):
        assert os.name == "nt" or stat.S_IMODE(file.parent.stat().st_mode) == 0o700


def test_codex_keeps_its_provider_and_its_commands_keep_the_users_project(wired, home):
    wiring = wired("codex", OPENAI_PROJECT="proj_1")
    assert wiring.environment["OPENAI_PROJECT"] == f"{TOKEN} proj_1"
    assert codex_settings(wiring) == {
        "openai_base_url": f"{ORIGIN}/0",
        "shell_environment_policy": {"set": {"OPENAI_PROJECT": "proj_1"}},
    }
    write(home / ".codex/config.toml", 'shell_environment_policy.set.OPENAI_PROJECT = "proj_2"')
    assert list(codex_settings(wired("codex"))) == ["openai_base_url"]


def test_a_custom_provider_of_codex_sends_the_token_from_a_variable(wired, home):
    write(home / ".codex/config.toml", 'model_provider="vertex"\nmodel_providers.vertex.name="Mine"')
    wiring = wired("codex")
    headers = codex_settings(wiring)["model_providers"]["vertex"]["env_http_headers"]
    assert wiring.environment[headers["x-backfold-token"]] == TOKEN


@pytest.mark.parametrize("provider", ["openai", "mine", "ollama"])
def test_codexs_commands_get_no_variable_with_the_token(wired, home, provider):
    write(home / ".codex/config.toml", f'model_provider="{provider}"\nmodel_providers.mine.name="Mine"')
    wiring = wired("codex")
    for_commands = wiring.environment | codex_settings(wiring)["shell_environment_policy"]["set"]
    assert TOKEN in str(wiring.environment) and TOKEN not in str(for_commands)


def test_codex_goes_where_its_login_would(wired, answers):
    assert codex_override(wired("codex")) == ("openai_base_url", "https://api.openai.com/v1")
    answers["login"] = "Logged in using ChatGPT"
    assert codex_override(wired("codex"))[1] == "https://chatgpt.com/backend-api/codex"
    assert codex_override(wired("codex", "exec", CODEX_API_KEY="k"))[1] == "https://api.openai.com/v1"
    assert codex_override(wired("codex", upstream=GATEWAY))[1] == f"{GATEWAY}/v1"


def test_codex_layers_its_file_a_profile_and_overrides(wired, home):
    write(home / ".codex/config.toml", f'model_provider="a"\n[model_providers.a]\nbase_url="{GATEWAY}"')
    write(home / ".codex/p.config.toml", f'model_provider="b"\n[model_providers.b]\nbase_url="{OTHER}"')
    assert codex_override(wired("codex")) == ("model_providers.a.base_url", GATEWAY)
    assert codex_override(wired("codex", "-p", "p")) == ("model_providers.b.base_url", OTHER)
    assert codex_override(wired("codex", "-pp", "--config=model_provider=a"))[1] == GATEWAY
    assert codex_override(wired("codex", "exec", "--ignore-user-config"))[0] == "openai_base_url"


@pytest.mark.parametrize(
    ("words", "place"), [("exec resume --last", 1), ("-c a=1 exec -c b=2 hi", 6), ("exec -- -c a=1", 1)]
)
def test_codex_gets_its_override_beside_the_users_last(wired, words, place):
    command = wired("codex", *words.split()).command
    assert command[place : place + 2] == ["-c", f'openai_base_url="{ORIGIN}/0"']
    assert command[:place] + command[place + 4 :] == ["codex", *words.split()]


def test_codex_gets_the_server_with_the_names_of_its_variables(wired):
    *_, flag, setting, subcommand = wired(
        "codex", "exec", server=SERVER, PGPASSWORD="secret", KEY="k"
    ).command
    server = tomllib.loads(setting)["mcp_servers"]["backfold"]
    assert (flag, subcommand, [server["command"], *server["args"]]) == ("-c", "exec", SERVER)
    assert (server["env_vars"], "secret" in setting) == (["PGPASSWORD"], False)


@pytest.mark.parametrize(
    ("folder", "content"),
    [
        ("home", "[mcp_servers.backfold]"),
        ("work", "[mcp_servers.backfold]"),
        ("home", 'model_provider="amazon-bedrock"'),
    ],
)
def test_codex_gets_no_server_if_it_has_its_own_or_is_not_routed(wired, tmp_path, folder, content):
    write(tmp_path / folder / ".codex/config.toml", content)
    assert "mcp_servers" not in str(wired("codex", server=SERVER).command)


def test_codexs_limit_comes_from_its_catalogue_and_the_users_settings(wired, home, answers):
    def entry(slug, context, **more):
        return {"slug": slug, "context_window": context, "max_context_window": 800_000, **more}

    answers["debug"] = json.dumps({"models": [entry("a", 500_000), entry("a-b", 100_000), entry("c", 1), 3]})
    write(
        home / ".codex/models_cache.json", {"models": [entry("c", 300_000, auto_compact_token_limit=99_000)]}
    )
    models = ("a", "gateway/a-b-new", "c", "other")
    assert [point(wired("codex"), model) for model in models] == [450_000, 90_000, 99_000, 244_800]
    assert point(wired("codex", "-c", "model_auto_compact_token_limit=50000"), "a") == 50_000
    write(home / ".codex/config.toml", "model_context_window = 1000000")
    assert point(wired("codex"), "a") == 720_000
    write(Path(".codex/config.toml"), "model_context_window = 200000")
    assert point(wired("codex"), "a") == 180_000


def test_codex_local_providers_take_a_variable(wired):
    wiring = wired("codex", "--oss", "--local-provider", "ollama")
    assert wiring.environment["CODEX_OSS_BASE_URL"] == f"{PROXY}/0/v1"
    assert wiring.upstreams == {"/0": "http://localhost:11434"}


@pytest.mark.parametrize(
    ("variables", "host"),
    [
        ({}, "aiplatform"),
        ({"GOOGLE_CLOUD_LOCATION": "global"}, "aiplatform"),
        ({"GOOGLE_CLOUD_LOCATION": "us-east5"}, "us-east5-aiplatform"),
        ({"GOOGLE_CLOUD_LOCATION": "us-east5", "GOOGLE_API_KEY": "k"}, "aiplatform"),
        ({"GOOGLE_CLOUD_LOCATION": "eu"}, "aiplatform.eu.rep"),
        ({"GOOGLE_CLOUD_LOCATION": "other.example/"}, "aiplatform"),
    ],
)
def test_gemini_has_an_upstream_for_each_login(wired, variables, host):
    wiring = wired("gemini", **variables)
    assert by_variable(wiring, "GOOGLE_VERTEX_BASE_URL") == f"https://{host}.googleapis.com"
    assert by_variable(wiring, "CODE_ASSIST_ENDPOINT") == "https://cloudcode-pa.googleapis.com"


def test_gemini_follows_a_projects_dotenv_only_when_trusted(wired, home):
    name = "GOOGLE_GEMINI_BASE_URL"
    write(home / ".gemini/.env", f'export {name}="{GATEWAY}" # ours')
    assert by_variable(wired("gemini"), name) == GATEWAY
    write(Path(".env"), f"{name}={OTHER}")
    assert name not in wired("gemini").environment
    assert by_variable(wired("gemini", "--skip-trust"), name) == OTHER
    assert by_variable(wired("gemini", "--skip-trust", **{name: GATEWAY}), name) == GATEWAY


def test_gemini_keeps_the_login_that_it_would_have_chosen(wired, home):
    name = "GEMINI_CLI_AUTH_OVERRIDE"
    assert wired("gemini", "-p", "hi", GEMINI_API_KEY="k").environment[name] == "gemini-api-key"
    assert (
        name
        not in wired("gemini", "-p", "hi", GEMINI_API_KEY="k", GOOGLE_GENAI_USE_VERTEXAI="true").environment
    )
    write(home / ".gemini/settings.json", {"security": {"auth": {"selectedType": "oauth-personal"}}})
    assert name not in wired("gemini", "-p", "hi", GEMINI_API_KEY="k").environment


def test_geminis_threshold_is_read_from_settings_with_comments(wired, home):
    assert point(wired("gemini"), "gemini-9-pro") == 524_288
    settings = '{"a": "http://b", // "compressionThreshold": 0.9\n"model": {"compressionThreshold": 0.25}}'
    write(home / ".gemini/settings.json", settings)
    assert point(wired("gemini"), "gemini-9-pro") == 262_144


def test_gemini_is_told_how_to_get_recall_until_it_has_it(wired, home, caplog):
    wired("gemini", server=SERVER)
    write(home / ".gemini/settings.json", {"mcpServers": {"backfold": {}}})
    wired("gemini", server=SERVER)
    assert caplog.text.count("gemini mcp add") == 1


def test_opencodes_limit_comes_from_its_list_of_models(wired, answers):
    limits = {
        "a": {"context": 200_000, "output": 64_000},
        "b": {"context": 400_000, "input": 272_000},
        "c": {},
    }
    answers["models"] = "\n".join(
        json.dumps(
            {"id": "alias" + id, "providerID": "p", "api": {"id": id, "url": OTHER}, "limit": limit}, indent=2
        )
        for id, limit in limits.items()
    )
    for settings, points in (
        ({}, [168_000, 252_000]),
        ({"reserved": 72_000}, [168_000, 200_000]),
        ({"auto": False}, [0, 0]),
    ):
        answers["debug"] = json.dumps({"compaction": settings})
        wiring = wired("opencode")
        assert ([point(wiring, model) for model in "ab"], wiring.rule("c", {})) == (points, None)


def listing(*models):
    return "".join(
        f"{provider}/{id}\n{json.dumps({'id': id, 'providerID': provider, 'api': api}, indent=2)}\n"
        for provider, id, api in models
    )


def test_opencode_routes_the_providers_that_it_lists(wired, answers, caplog):
    options = {"baseURL": GATEWAY, "apiKey": "secret"}
    answers["debug"] = json.dumps({"provider": {"mine": {"options": options}}})
    answers["models"] = listing(
        ("anthropic", "m", {"npm": "@ai-sdk/anthropic", "url": ""}),
        ("mine", "m", {"url": OTHER}),
        ("mixed", "a", {"url": f"{OTHER}/a"}),
        ("mixed", "b", {"url": f"{OTHER}/b"}),
        ("amazon-bedrock", "m", {"url": OTHER}),
        ("templated", "m", {"url": "https://${HOST}/v1"}),
        ("unknown", "m", {"npm": "other", "url": ""}),
    )
    wiring = wired("opencode", OPENCODE_CONFIG_CONTENT='{"provider": {"mine": {"name": "Mine"}}}')
    content = wiring.environment["OPENCODE_CONFIG_CONTENT"]
    providers = json.loads(content)["provider"]
    assert set(providers) == {"anthropic", "mine", "mixed"}
    assert behind(wiring, providers["anthropic"]["options"]["baseURL"]) == "https://api.anthropic.com/v1"
    assert behind(wiring, providers["mine"]["options"]["baseURL"]) == GATEWAY
    assert behind(wiring, providers["mixed"]["models"]["b"]["provider"]["api"]) == f"{OTHER}/b"
    assert providers["mine"]["name"] == "Mine"
    assert "secret" not in content
    assert "when it uses amazon-bedrock, templated, unknown," in caplog.text


def test_opencode_gets_the_server_beside_its_own(wired, answers):
    def servers(name):
        answers["debug"] = own = json.dumps({"mcp": {name: {"command": ["own"]}}})
        wiring = wired("opencode", server=SERVER, OPENCODE_CONFIG_CONTENT=own)
        found = json.loads(wiring.environment["OPENCODE_CONFIG_CONTENT"])["mcp"]
        return {name: server["command"] for name, server in found.items()}

    answers["models"] = listing(("mine", "m", {"url": OTHER}))
    assert servers("mine") == {"mine": ["own"], "backfold": SERVER}
    assert servers("backfold") == {"backfold": ["own"]}


@pytest.mark.parametrize("variables", [{}, {"OPENCODE_CONFIG_CONTENT": "{ // a comment\n}"}])
def test_opencode_is_left_alone_when_its_settings_cannot_be_known(wired, caplog, variables):
    wiring = wired("opencode", **variables)
    assert wiring.environment.get("OPENCODE_CONFIG_CONTENT") == variables.get("OPENCODE_CONFIG_CONTENT")
    assert "not sent through the proxy" in caplog.text


@pytest.mark.parametrize(
    "arguments", [("--bg", "Go."), ("Go.", "--background"), ("agents",), ("attach", "a1")]
)
def test_a_background_session_gets_nothing_that_ends_with_us(wired, caplog, arguments):
    wiring = wired("claude", *arguments, server=SERVER, status="cat line")
    assert wiring.is_left_alone and wiring.command == ["claude", *arguments]
    assert PROXY not in str(wiring.environment) and "outlives" in caplog.text
    with pytest.raises(SettingError, match="backfold serve"):
        wired("claude", *arguments, upstream=OTHER)


def test_a_session_behind_the_proxy_cannot_be_sent_to_the_background(wired):
    assert wired("claude").environment["CLAUDE_CODE_DISABLE_AGENT_VIEW"] == "1"
