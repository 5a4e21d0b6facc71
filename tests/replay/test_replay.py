"""`backfold replay`: its comparison of strategies, and its page."""

import json
import re

from support.commands import run
from support.conversations import Agent


def test_replay_compares_the_strategies(saved):
    agent = Agent("anthropic", plain=True).step(say="Never touch prod.")
    agent.step(calls=[("read", {"path": "lib/early_file.py"})]).run(70)
    file = saved(agent.step(calls=[("read", {"path": "lib/early_file.py"})]).request())
    options = ["--window", 12_000, "--summarizer", "blank", "--summary-seconds", 20, "--json"]
    total = json.loads(run("replay", file, *options).stdout)["total"]
    ours, blocking, whole = total["backfold"], total["blocking-only"], total["no compression"]
    assert (ours["requests"], ours["invalid"], ours["oversized"], ours["waiting_seconds"]) == (74, 0, 0, 0)
    assert blocking["waiting_seconds"] == 20 * blocking["folds"] > 0
    assert whole["oversized"] > 20
    assert ours["tokens_sent"] < whole["tokens_sent"] / 2
    assert ours["older_names_in_view"] + ours["older_names_recalled"] == whole["older_names_in_view"] > 0
    assert ours["user_messages_kept"] == 2
    slow = json.loads(run("replay", file, "--window", 12_000, "--summary-seconds", 110, "--json").stdout)
    assert slow["total"]["backfold"]["waiting_seconds"] > 0
    options = ["--window", 12_000, "--summary-seconds", 110, "--never-wait", "--json"]
    at_once = json.loads(run("replay", file, *options).stdout)["total"]
    assert at_once["backfold"]["waiting_seconds"] == 0 < slow["total"]["backfold"]["waiting_seconds"]
    assert at_once["blocking-only"] == slow["total"]["blocking-only"]


def test_replay_notices_an_invalid_request_and_goes_on_after_a_bad_file(saved):
    agent = Agent("openai", plain=True).run(3)
    del agent.messages[-3]
    result = run("replay", saved(b"{", "bad.json"), saved(agent.request()), "--json")
    assert (result.exit_code, json.loads(result.stdout)["total"]["backfold"]["invalid"]) == (1, 2)


def test_the_replay_page_is_self_contained_and_text_stays_text(saved, tmp_path):
    agent = Agent("openai", plain=True).step(say="</pre><script>alert(1)</script>").run(30)
    result = run("replay", saved(agent.request()), "--window", 8000, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "older names in view" in result.stdout
    assert "&lt;script&gt;alert(1)" in page
    assert not re.search(r"<script|src=|href=\"http", page)
    assert page.count('<a href="#fold') == page.count("<details>") > 0
