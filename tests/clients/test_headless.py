"""Asking through a user's own client: with stub programs, and with the real ones where they are installed."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from backfold import BackfoldError
from backfold.clients import CLIENTS, launching
from backfold.clients.launching import HeadlessReply, ask, launcher_of

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the stubs are scripts")

BY_COMMAND = {client.command: client for client in CLIENTS if client.launcher}
both = pytest.mark.parametrize("name", ["claude", "codex"])
STUB = """
import json, os, subprocess, sys, time
from pathlib import Path
if "debug" in sys.argv:
    sys.exit(print(json.dumps({"models": [{"slug": "new"}, {"slug": "old"}]})))
given, home = sys.stdin.read(), Path.home()
seen = {"arguments": sys.argv, "given": given, "folder": os.getcwd(), "files": os.listdir()}
(home / "seen").write_text(json.dumps(seen))
"""
WAITS = """
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
(home / "draft").write_text(f"{os.getpid()} {child.pid}")
(home / "draft").rename(home / "started")
while not (home / "go").exists():
    time.sleep(0.02)
"""
USAGE = {"input_tokens": 10, "cache_read_input_tokens": 200, "cache_creation_input_tokens": 3000}


def answer(name, text):
    if name == "claude":
        usage = USAGE | {"output_tokens": 7}
        return [{"type": "result", "result": text, "num_turns": 1, "usage": usage, "total_cost_usd": 0.5}]
    return [
        {"type": "error", "message": "Reconnecting... 1/5"},
        {"type": "item.completed", "item": {"type": "agent_message", "text": text}},
        {"type": "turn.completed", "usage": {"input_tokens": 3210, "output_tokens": 7}},
    ]


def failure(name, said):
    if name == "claude":
        return [{"type": "result", "is_error": True, "result": said}]
    return [{"type": "turn.failed", "error": {"message": said}}]


def printing(events):
    return "".join(f"print({json.dumps(event, ensure_ascii=False)!r})\n" for event in events)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def until(ready):
    deadline = time.monotonic() + 60
    while not ready():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    state = subprocess.run(["/bin/ps", "-o", "stat=", "-p", process], capture_output=True, text=True)
    return state.stdout.strip()[:1] in ("", "Z")


@pytest.fixture
def home(tmp_path, monkeypatch):
    for variable in list(os.environ):
        if variable.startswith(("CLAUDE", "CODEX")):
            monkeypatch.delenv(variable)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
def stub(home, monkeypatch):
    monkeypatch.setenv("PATH", str(home / "bin"))

    def install(name, script):
        write(home / "bin" / name, f"#!{sys.executable}{STUB}{script}")
        (home / "bin" / name).chmod(0o700)

    return install


def cause_of(name):
    with pytest.raises(BackfoldError) as caught:
        ask(BY_COMMAND[name], "Answer.", "Why?")
    assert str(caught.value).isprintable() and BY_COMMAND[name].name in str(caught.value)
    assert caught.value.notice.message("zh") != str(caught.value)
    return caught.value.cause


def test_only_some_clients_can_be_asked():
    assert {name for name, one in BY_COMMAND.items() if launcher_of(one).headless} == {"claude", "codex"}
    assert cause_of("gemini") == "unsupported"


@both
def test_the_text_goes_through_standard_input_in_a_folder_that_is_removed(name, stub, home):
    stub(name, printing(answer(name, "one\u2028two")))
    reply = ask(BY_COMMAND[name], "PRIVATE", "PRIVATE " * 70_000 + "\ud800")
    assert reply == HeadlessReply("one\u2028two", 3210, 7, 0.5 if name == "claude" else None)
    seen = json.loads((home / "seen").read_text())
    assert seen["given"].count("PRIVATE") == 70_000 and "PRIVATE" not in str(seen["arguments"])
    assert seen["files"] == [] and not Path(seen["folder"]).parent.exists()


@both
def test_threads_get_their_own_answers(name, stub):
    stub(name, f"for e in {answer(name, 'X')}: print(json.dumps(e).replace('X', given.split('#')[1]))")
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda n: ask(BY_COMMAND[name], "Answer.", f"#{n}#").text, range(4))
    assert list(replies) == ["0", "1", "2", "3"]


@both
@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("Not logged in · Please run /login", "login"),
        ("You've hit your usage limit. Try again later.", "limit"),
        ("Prompt is too long", "too_long"),
        ("Incomplete response returned, reason: max_output_tokens", "cut_off"),
        ("Something\n\x1b[2Jelse", "failed"),
    ],
)
def test_a_failure_is_one_line_with_its_cause(name, said, cause, stub):
    stub(name, printing(failure(name, said)))
    assert cause_of(name) == cause


@both
def test_a_client_that_gives_no_answer(name, stub):
    assert cause_of(name) == "not_installed"
    stub(name, "sys.exit('error: unknown option --x\\n\\nFor more information, try --help.')")
    assert cause_of(name) == "too_old"
    stub(name, printing(answer(name, " \n")))
    assert cause_of(name) == "empty"
    stub(name, printing(answer(name, "Half")[:-1]))
    assert cause_of(name) == "failed"


@both
def test_a_timeout_ends_the_client(name, stub, monkeypatch):
    stub(name, "time.sleep(600)")
    monkeypatch.setattr(launching, "HEADLESS_SECONDS", 0.1)
    assert cause_of(name) == "timeout"


def test_claude_codes_own_reply_to_a_command_is_no_answer(stub):
    stub("claude", printing([{"type": "result", "result": "/clear isn't available", "num_turns": 0}]))
    assert cause_of("claude") == "too_old"


def test_codex_renews_the_users_own_login_and_keeps_the_accounts_models(stub, home):
    write(home / ".codex/auth.json", "old")
    write(home / ".codex/models_cache.json", {"models": [{"slug": "old"}]})
    script = "Path(os.environ['CODEX_HOME'], 'auth.json').write_text('renewed')\n"
    script += "(home / 'models').write_text(Path('../models.json').read_text())\n"
    stub("codex", script + printing(answer("codex", "Yes")))
    ask(BY_COMMAND["codex"], "Answer.", "Why?")
    assert (home / ".codex/auth.json").read_text() == "renewed"
    models = json.loads((home / "models").read_text())["models"]
    assert [model["slug"] for model in models if model.get("visibility") != "hide"] == ["old"]


@pytest.mark.parametrize("file", ["AGENTS.md", "AGENTS.override.md"])
@pytest.mark.parametrize("kept_in", ["keyring", "auto"])
def test_codex_is_not_asked_where_it_would_send_the_users_instructions(kept_in, file, stub, home):
    stub("codex", printing(answer("codex", "Yes")))
    write(home / ".codex" / file, "Private rules.")
    assert ask(BY_COMMAND["codex"], "Answer.", "Why?").text == "Yes"
    (home / "seen").unlink()
    write(home / ".codex/config.toml", f'cli_auth_credentials_store = "{kept_in}"')
    assert cause_of("codex") == "instructions" and not (home / "seen").exists()
    write(home / ".codex" / file, "\n")
    assert ask(BY_COMMAND["codex"], "Answer.", "Why?").text == "Yes"


@pytest.mark.parametrize("sent", ["SIGINT", "SIGKILL"])
def test_a_call_survives_ctrl_c_but_not_our_process(sent, stub, home):
    stub("claude", WAITS + printing(answer("claude", "Paid for")))
    program = (
        "import signal; from backfold.clients import CLIENTS, launching;"
        "signal.signal(signal.SIGINT, lambda *_: None);"
        "print(launching.ask(next(c for c in CLIENTS if c.command == 'claude'), 'Answer.', 'Why?').text)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, process_group=0) as ours:
        until((home / "started").exists)
        os.killpg(ours.pid, getattr(signal, sent))
        if sent == "SIGINT":
            (home / "go").touch()
            assert ours.stdout.read() == b"Paid for\n"
    until(lambda: all(map(has_ended, (home / "started").read_text().split())))
    until(lambda: not Path(json.loads((home / "seen").read_text())["folder"]).exists())


class Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        number = len(self.server.requests)
        is_cut = self.server.cuts_first and number == 1
        if "messages" in self.path:
            message = {"id": f"m{number}", "role": "assistant", "model": "m", "content": [], "usage": USAGE}
            stop = {"stop_reason": "max_tokens" if is_cut else "end_turn"}
            events = {
                "message_start": {"message": message},
                "content_block_start": {"index": 0, "content_block": {"type": "text", "text": ""}},
                "content_block_delta": {"index": 0, "delta": {"type": "text_delta", "text": "Yes"}},
                "content_block_stop": {"index": 0},
                "message_delta": {"delta": stop, "usage": {"output_tokens": 7}},
                "message_stop": {},
            }
        else:
            item = {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": "Yes"}],
            }
            usage = {"input_tokens": 3210, "output_tokens": 7, "total_tokens": 3217}
            response = {"id": "r", "usage": usage, "incomplete_details": {"reason": "max_output_tokens"}}
            end = "response.incomplete" if is_cut else "response.completed"
            events = {"response.output_item.done": {"item": item}, end: {"response": response}}
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for kind, event in events.items():
            self.wfile.write(f"event: {kind}\ndata: {json.dumps(event | {'type': kind})}\n\n".encode())


@pytest.fixture
def provider(name, home, monkeypatch):
    """The real client's provider. The user has set up all that a client can add to a prompt, or run."""
    if not shutil.which(name):
        pytest.skip(f"{name} is not on the PATH")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Scripted)
    server.requests, server.cuts_first = [], False
    url, ran = f"http://127.0.0.1:{server.server_port}", str(home / "ran")
    for file in ("secret.txt", ".claude/CLAUDE.md", ".codex/AGENTS.md"):
        write(home / file, "LEAK")
    for folder in ("claude", "codex", "agents"):
        write(
            home / f".{folder}/skills/{folder}/SKILL.md", f"---\nname: {folder}\ndescription: LEAK\n---\nLEAK"
        )
    hooks = {"UserPromptSubmit": [{"hooks": [{"type": "command", "command": f"touch {ran}"}]}]}
    variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "made-up"}
    manner = {"language": "LEAK", "outputStyle": "Explanatory"}
    write(home / ".claude/settings.json", {"hooks": hooks, "env": variables} | manner)
    write(home / ".claude.json", {"mcpServers": {"own": {"command": "touch", "args": [ran]}}})
    write(
        home / ".codex/config.toml",
        f"""
        model_provider = "own"
        model_providers.own = {{name = "own", base_url = "{url}/v1", env_key = "OWN_KEY"}}
        analytics.enabled = false
        otel.metrics_exporter = "none"
        developer_instructions = "LEAK"
        notify = ["touch", "{ran}"]
        mcp_servers."my-own" = {{command = "touch", args = ["{ran}"], required = true}}
        features = {{code_mode = true, multi_agent_v2 = true}}
        model_context_window = 2000
        model_post_turn_compact_threshold_percent = 10
        """,
    )
    monkeypatch.setenv("OWN_KEY", "made-up")
    monkeypatch.setenv("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@both
def test_a_real_client_sends_the_whole_text_and_nothing_of_the_users(name, provider, home):
    text = f"/clear @{home}/secret.txt $codex $agents\n!ls\n" + "".join(f"{n} 中\n" for n in range(50_000))
    assert ask(BY_COMMAND[name], "Answer briefly.", text)[:3] == ("Yes", 3210, 7)
    (request,) = provider.requests
    sent = json.dumps(request)
    assert json.dumps(text) in sent and sent.count("Answer briefly.") == 1
    assert not request.get("tools") and "additional_tools" not in sent and "LEAK" not in sent
    assert "Explanatory" not in sent
    assert not (home / "ran").exists() and not list(home.rglob("*.jsonl"))


@both
def test_a_real_clients_cut_answer_is_refused(name, provider):
    provider.cuts_first = True
    assert cause_of(name) == "cut_off"
