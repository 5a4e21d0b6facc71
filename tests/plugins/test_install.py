"""`backfold install` and `uninstall`, where no client has to be run."""

import json
import sys

import pytest
from support.commands import run
from support.shims import Shim

OWN_HOOK = {"matcher": "startup", "hooks": [{"type": "command", "command": "echo 你好"}]}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))  # so that no real client is found
    for name in ("PI_CODING_AGENT_DIR", "XDG_CONFIG_HOME", "CODEX_HOME", "CLAUDE_CONFIG_DIR"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.fixture
def hooks(home):
    """Codex's file of hooks. Its user has the recall server already, so `codex` need not add it."""
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text('[mcp_servers.backfold]\ncommand = "backfold"\n')
    return home / ".codex/hooks.json"


def state_of(client):
    return next(line for line in run("install").stdout.splitlines() if line.startswith(client))


@pytest.mark.parametrize("client", ["pi", "opencode"])
def test_one_file_is_written_renewed_and_removed(client, home):
    assert "not installed" in state_of(client)
    said = run("install", client).stdout
    (file,) = home.rglob("*.js")
    assert str(file) in said and "not yet loaded" in said
    assert "Nothing had to be changed" in run("install", client).stdout
    with Shim(client) as shim:
        shim.call("recall", session="s", query="cart")
    assert "working" in state_of(client)

    file.write_text(file.read_text().replace(sys.executable, "/gone/python"))
    assert f"Run `backfold install {client}` again" in state_of(client)
    run("install", client, "--lang", "zh")
    assert "working" in state_of(client)
    assert str(file) in run("uninstall", client).stdout and not file.exists()
    assert "Nothing had to be changed" in run("uninstall", client).stdout


@pytest.mark.parametrize("command", ["install", "uninstall"])
def test_a_file_of_the_users_own_is_left(command, home):
    (file := home / ".pi/agent/extensions/backfold.js").parent.mkdir(parents=True)
    file.write_text("mine")
    done = run(command, "pi")
    assert done.exit_code == 1 and "not written by backfold" in done.stderr and file.read_text() == "mine"


def test_codex_keeps_its_users_hooks_and_the_user_is_told_to_trust_ours(hooks):
    before = {"description": "mine", "hooks": {"SessionStart": [OWN_HOOK], "Stop": [OWN_HOOK]}}
    hooks.write_text(json.dumps(before, indent=4), "utf-8-sig", newline="\r\n")
    assert "until you trust it" in run("install", "codex").stdout
    assert "Nothing had to be changed" in run("install", "codex").stdout
    own, ours = json.loads(hooks.read_text())["hooks"]["SessionStart"]
    assert own == OWN_HOOK and ours["matcher"] == "compact"
    with hooks.with_name("config.toml").open("a") as config:
        config.write(f'[hooks.state."{hooks}:session_start:1:0"]\ntrusted_hash = "sha256:1"\n')
    assert "not yet loaded" in state_of("Codex")
    run("uninstall", "codex")
    assert json.loads(hooks.read_text()) == before


@pytest.mark.parametrize("text", ['{"hooks": ', "[]", '{"hooks": {"SessionStart": {}}}'])
def test_a_broken_file_of_hooks_is_named_and_left(hooks, text):
    hooks.write_text(text)
    done = run("install", "codex")
    assert done.exit_code == 1 and str(hooks) in done.stderr and hooks.read_text() == text


@pytest.mark.parametrize(
    ("client", "name", "text"),
    [
        ("claude", ".claude/settings.json", '{"enabledPlugins":\n{"backfold@backfold-local": true,}}'),
        ("codex", ".codex/config.toml", "[mcp_servers.backfold]\ncommand\xa0= 'mine'"),
    ],
)
@pytest.mark.parametrize("command", ["install", "uninstall"])
def test_settings_that_cannot_be_read_do_not_count_as_empty(command, client, name, text, home):
    (file := home / name).parent.mkdir()
    file.write_text(text, "utf-8")
    done = run(command, client)
    assert (done.exit_code, done.stdout) == (1, "") and str(file) in done.stderr and "line 2" in done.stderr


def test_one_clients_broken_settings_hide_no_other_client(hooks):
    hooks.write_text("// mine\n{}")
    assert str(hooks) in state_of("Codex") and "not installed" in state_of("pi")


def test_a_client_that_is_missing_is_named():
    done = run("install", "claude")
    assert done.exit_code == 1 and "claude is not on the PATH" in done.stderr
    assert "Wrote" not in done.stdout
    assert "not installed" in state_of("Claude Code")
