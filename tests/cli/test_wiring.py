"""Where `backfold run` sends each client. The clients themselves run in `clients/run.py`."""

import json
import os
import stat
import sys
import tomllib
from pathlib import Path
from subprocess import CompletedProcess

import pytest

from backfold.cli.wiring import claude, codex, wire
from backfold.cli.wiring.base import Wiring

ASK = Wiring.ask
PROXY = "http://127.0.0.1:1/token"
GATEWAY = "https://gateway.example"
OTHER = "https://other.example"
SERVER = ['C:\\my "tools" 🐍\\python', "-m", "backfold", "mcp"]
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
    def wired(*command, upstream=None, server=(), **variables):
        variables |= {"HOME": str(home), "USERPROFILE": str(home)}
        return wire(command, variables, PROXY, upstream, server)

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


def test_claude_needs_only_its_variable(wired):
    wiring = wired("/opt/bin/claude", "-p", "hi")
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
    command = wired("claude", *words.split(), server=SERVER).command
    config, allowed = command[place : place + 2]
    assert command[:place] + command[place + 2 :] == ["claude", *words.split()]
    (server,) = json.loads(Path(config.removeprefix("--mcp-config=")).read_text())["mcpServers"].values()
    assert [server["command"], *server["args"]] == SERVER
    assert allowed == "--allowedTools=mcp__backfold__recall"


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
def test_claude_gets_no_server_against_its_own_settings(wired, tmp_path, file, content, words):
    write(tmp_path / file, content)
    assert wired("claude", *words.split(), server=SERVER).command == ["claude", *words.split()]


def codex_override(wiring):
    """The key that is overridden, and the upstream behind it."""
    key, _, value = next(word for word in wiring.command if PROXY in word).partition("=")
    return key, behind(wiring, tomllib.loads(f"url={value}")["url"])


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
    assert command[place : place + 2] == ["-c", f'openai_base_url="{PROXY}/0"']
    assert command[:place] + command[place + 2 :] == ["codex", *words.split()]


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


def listing(*models):
    return "".join(
        f"{provider}/{id}\n{json.dumps({'id': id, 'providerID': provider, 'api': api}, indent=2)}\n"
        for provider, id, api in models
    )


def test_opencode_routes_the_providers_that_it_lists(wired, answers):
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
