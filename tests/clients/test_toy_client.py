"""A new coding agent takes one file, `support/toy_client.py`, and one row in the table."""

import json
import logging
import os
import sys

import httpx2
import pytest
from support import toy_client
from support.agent_logs import lines
from support.commands import run
from support.fronts import post, proxy, turns
from support.provider import Provider
from support.scenes import Scene
from support.toy_client import NUDGE

from backfold import clients
from backfold.clients import history

TYPED = "Keep the old endpoint working too."
TOY = {"user-agent": "toy/1.0"}


@pytest.fixture
def add_row(monkeypatch):
    return lambda: monkeypatch.setattr(clients, "CLIENTS", (*clients.CLIENTS, toy_client.CLIENT))


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


def long_scene():
    """It is far below the model's window, and above the toy's usual limit."""
    return Scene().work(1).talk("Done.", TYPED).talk("Done.", NUDGE).work(40)


def last_sent(provider):
    return json.dumps(turns(provider)[-1].body)


def test_the_proxy_folds_at_its_limit(provider, add_row):
    def is_folded():
        with proxy(provider.url, summarizer="digest") as client:
            client.headers.update(TOY)
            assert post(client, long_scene()).status_code == 200
        return "<work_record>" in last_sent(provider)

    assert not is_folded()
    add_row()
    assert is_folded()


def test_its_injected_text_is_not_quoted_as_the_users(provider, add_row):
    def quoted():
        with proxy(provider.url, summarizer="digest", window=8_000) as client:
            assert post(client, long_scene()).status_code == 200
        return [text for text in (TYPED, NUDGE) if f">{text}</user_said>" in last_sent(provider)]

    assert quoted() == [TYPED, NUDGE]
    add_row()
    assert quoted() == [TYPED]


def test_replay_finds_its_log_and_counts_only_what_the_user_typed(add_row, tmp_path, monkeypatch):
    log = [{"speaker": "person", "said": TYPED}]
    for number in range(30):
        log += [
            {"speaker": "model", "said": f"Step {number} went well. " * 80},
            {"speaker": "toy", "said": NUDGE},
        ]
    (tmp_path / ".toy/logs").mkdir(parents=True)
    (tmp_path / ".toy/logs/1.jsonl").write_bytes(lines(log))
    for name in list(os.environ):
        if name.startswith(("CLAUDE_", "CODEX_", "GEMINI_")):
            monkeypatch.delenv(name)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    assert "found no log of Claude Code, " in run("replay").stderr
    add_row()
    report = json.loads(run("replay", "--json", "--window", 6_000).stdout)
    (file,), total = report["files"], report["total"]["backfold"]
    assert (file["client"], bool(file["folds"]["backfold"])) == ("Toy", True)
    assert (total["user_messages"], total["user_messages_kept"]) == (1, 1)


@pytest.mark.parametrize(("own_limit", "is_folded"), [("6000", True), ("90000", False)])
def test_run_sends_it_through_the_proxy_at_the_users_own_limit(
    provider, add_row, monkeypatch, own_limit, is_folded
):
    def toy(command, environment):
        url = f"{environment['TOY_URL']}/chat/completions"
        return httpx2.post(url, json=long_scene().request(), headers=TOY, trust_env=False).status_code

    monkeypatch.setattr(sys.modules["backfold.cli.run"], "run_child", toy)
    monkeypatch.setenv("TOY_LIMIT", own_limit)
    # These would outlast the test, in its process.
    monkeypatch.setattr("backfold.relay.server.tune_process", lambda: None)
    monkeypatch.setattr("backfold.cli.proxying.log_to", lambda handler, values: None)
    monkeypatch.setattr(logging.getLogger("backfold"), "handlers", [])
    add_row()
    result = run("run", "--upstream", provider.url, "--summarizer", "digest", "--store", "memory", "toy")
    assert (result.exit_code, "<work_record>" in last_sent(provider)) == (200, is_folded)


def test_replay_takes_its_usual_limit(add_row):
    assert history.limits("Toy", [], "abacus") is None
    add_row()
    assert history.limits("Toy", [], "abacus").compacts_at == 6_000
