"""What the user of `backfold run` sees while the program runs: notices, and Claude Code's status line."""

import json
import os
import re
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pexpect
import pytest
from support.commands import BACKFOLD
from support.conversations import Agent
from support.fronts import is_summary, post, proxy, settle
from support.provider import Provider, Raw
from support.views import grow, grown

from backfold.cli.run_screen import StatusLine

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs a POSIX shell and terminal")

PAGE = "http://127.0.0.1:1/page/_backfold/"
# It sends the request in a file, says so, and lives until it is given a line.
PROGRAM = """#!{python}
import json, os, re, subprocess, sys, urllib.request
if sys.argv[1:2] in (["debug"], ["login"]):
    sys.exit()
if "--settings" in sys.argv:
    settings = json.load(open(sys.argv[sys.argv.index("--settings") + 1]))
    subprocess.run(settings["statusLine"]["command"], shell=True)
url = re.search(r"http://127[^\\"]*", " ".join(sys.argv) + os.environ.get("OPENAI_BASE_URL", ""))
if url:
    headers = dict([("OpenAI-Project", os.environ.get("OPENAI_PROJECT", ""))])  # as Codex does
    body = open("request.json", "rb").read()
    urllib.request.urlopen(urllib.request.Request(url[0] + "/chat/completions", body, headers)).read()
print("answered", flush=True)
input()
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    """`backfold run` on a stand-in program of that name, whose model has no known window."""
    monkeypatch.chdir(tmp_path)
    for name in ("CLAUDE_CONFIG_DIR", "CODEX_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    (tmp_path / "request.json").write_text(json.dumps(grown("openai", 500, model="mine\x1b[2J").request()))
    with Provider() as provider:

        def command(name, *options):
            (tmp_path / name).write_text(PROGRAM.format(python=sys.executable))
            (tmp_path / name).chmod(0o700)
            return [*BACKFOLD, "run", "--upstream", provider.url, *options, "--", str(tmp_path / name)]

        yield command


def on_a_terminal(command):
    """What is shown until the program has its answer, and what after."""
    with pexpect.spawn(command[0], command[1:], encoding="utf-8", timeout=60) as terminal:
        terminal.expect("answered")
        before = terminal.before
        terminal.sendline()
        return before, terminal.read()


@pytest.mark.parametrize(
    ("lang", "notice", "closing"),
    [("en", "is unknown", "requests: 1. All passed through"), ("zh", "窗口大小未知", "已全部原样转发")],
)
@pytest.mark.broad
def test_a_notice_is_printed_while_the_program_runs(command, lang, notice, closing):
    before, after = on_a_terminal(command("agent", "--lang", lang))
    assert notice in before and "\x1b" not in before
    assert closing in after and notice not in after and " 0 " not in after


def test_over_a_full_screen_program_it_leaves_the_cursor_and_is_repeated_at_the_end(command):
    before, after = on_a_terminal(command("codex"))
    (shown,) = re.findall(r"\x1b7\x1b\[H\x1b\[0;7m(.*)\x1b\[0m\x1b\[K\x1b8", before)
    assert "is unknown" in shown and shown.isprintable() and shown.strip() in after


def test_claude_code_can_show_the_line_at_once_with_what_was_said_before_it_started(command):
    before, _ = on_a_terminal(command("claude", "--store", "memory"))
    assert re.search(r"backfold: ready · folds: 0\s+http://\S+/_backfold/\s+The agent has no recall", before)


def working(tokens, **options):
    return grow(Agent("anthropic", plain=True, tools=True, **options), tokens)


def shown(status, told=""):
    status.refresh()
    line = subprocess.check_output(status.command, shell=True, input=told, encoding="utf-8", timeout=60)
    return line.split("\n")


def test_the_line_follows_a_fold():
    gate, agent = threading.Event(), working(6_500)

    def reply(call):
        return (gate.wait(20) and "<summary>It read on.</summary>") if is_summary(call) else "ok"

    settings = {"window": 99_000, "compacts_at": 10_000, "store": "memory"}
    with Provider(reply=reply) as provider, proxy(provider.url, **settings) as client:
        client.headers["user-agent"] = "claude-cli/2.1.0"
        status = StatusLine(client.relay, PAGE, "en")
        post(client, agent)
        line, page = shown(status)
        assert re.fullmatch(r"backfold: [67]\d% of 10k · folds: 0 · summarizing", line) and page == PAGE
        gate.set()
        settle(client.relay)
        loss = r"about \dk tokens more than Claude Code alone"  # the summary has yet to pay for itself
        assert re.search(f"a summary is ready for the next turn · {loss}$", shown(status)[0])
        post(client, agent.step())
        line = shown(status)[0]
        assert re.fullmatch(r"backfold: [2-4]\d% of 10k · folds: 1 · about .* Claude Code alone", line)

        other = working(500, seed=1)
        post(client, other, request=other.request() | {"tools": []})
        client.headers["x-claude-code-agent-id"] = "a1"
        post(client, other)
        assert shown(status)[0].partition(" · ")[0] == line.partition(" · ")[0]


def test_the_line_says_when_backfold_cannot_act_and_notices_expire(monkeypatch):
    def reply(call):
        return Raw(403, {}) if is_summary(call) else "ok"

    with Provider(reply=reply) as provider, proxy(provider.url, compacts_at=6_000) as client:
        status = StatusLine(client.relay, PAGE, "en")
        post(client, working(500, model="mine"))
        status.notice("A notice.")
        assert shown(status) == ["backfold: passing requests through · folds: 0", PAGE, "A notice."]
        later = client.relay.now() + 200
        monkeypatch.setattr(client.relay, "now", lambda: later)
        agent = working(5_500, seed=1)
        for _ in range(6):
            post(client, agent.run(5))
        line, _, cure = shown(status)
        assert "clearing" in line and "--summarizer digest" in cure


def test_a_summary_that_is_denied_is_told_with_its_cure_at_once(caplog):
    with (
        Provider(reply=lambda call: Raw(403, {}) if is_summary(call) else "ok") as provider,
        proxy(provider.url, compacts_at=6_000) as client,
    ):
        post(client, working(5_500))
    assert caplog.text.count("--summarizer digest") == 1


def test_the_line_says_when_the_agent_waits():
    gate, asked = threading.Event(), threading.Event()

    def reply(call):
        return (
            (asked.set() or (gate.wait(20) and "<summary>It read on.</summary>"))
            if is_summary(call)
            else "ok"
        )

    with (
        Provider(reply=reply) as provider,
        proxy(provider.url, compacts_at=6_000) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        status = StatusLine(client.relay, PAGE, "en")
        answer = pool.submit(post, client, working(5_500))
        assert asked.wait(20)
        while "waiting for a summary" not in status.text():
            assert not answer.done()
        gate.set()
        answer.result()
        assert "waiting" not in status.text()


def test_the_line_and_the_resume_follow_the_conversation_on_the_screen(provider, tmp_path):
    log = tmp_path / "new.jsonl"
    with proxy(provider.url) as client:
        status = StatusLine(client.relay, PAGE, "en")
        client.headers["x-claude-code-session-id"] = "old"
        post(client, working(500))
        shown(status, json.dumps({"session_id": "old"}))
        assert "% of" in shown(status)[0]
        shown(status, json.dumps({"session_id": "new", "transcript_path": str(log)}))
        assert shown(status)[0].startswith("backfold: ready") and status.session() == "old"
        log.touch()
        assert status.session() == "new"


def test_the_command_that_resumes_is_printed_without_secrets(command, tmp_path):
    summarizer = ("--summarizer", "openai:m", "--summarizer-url", "http://127.0.0.1:1/v1?key=hush")
    _, after = on_a_terminal(command("codex", "--window", "9000", "--redact", r"key=\S+ b", *summarizer))
    words = shlex.split(after.splitlines()[-1])
    assert words[-4:] == ["--", str(tmp_path / "codex"), "resume", "--last"] and "hush" not in after
    assert words[words.index("--window") :][:4] == ["--window", "9000", "--redact", r"key=\S+ b"]
