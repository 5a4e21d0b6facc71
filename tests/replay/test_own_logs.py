"""`backfold replay` with no file: the user's own logs, at their clients' limits and their own usage."""

import json
import os
import socket
from pathlib import Path

import pytest
from support.agent_logs import lines
from support.commands import run
from support.logs import CLAUDE, CODEX, GEMINI, HEADER, claude, use

from backfold.clients import history
from backfold.replay import comparison, workers

PLACES = {
    ".claude/projects/shop/1.jsonl": CLAUDE,
    ".codex/sessions/2026/01/02/rollout-2.jsonl": CODEX,
    ".gemini/tmp/shop/chats/session-3.jsonl": [HEADER, *GEMINI],
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes into an empty home. Each file is newer than the one before."""
    for name in list(os.environ):
        if name.startswith(("CLAUDE_", "CODEX_", "DISABLE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    times = iter(range(1, 100))

    def write(name, content):
        path, time = tmp_path / name, next(times)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else lines(content))
        os.utime(path, (time, time))
        return path

    return write


def replayed(*arguments):
    return json.loads(run("replay", "--json", *arguments).stdout)


def billed(rounds, pause=5):
    """A log of Claude Code whose prompt starts at 20,000 tokens and grows by 1,000, and what it cost."""
    log, dollars = [claude("u0", None, "user", "Mend the cart.")], 0
    for n in range(rounds):
        read, written = (19_000 + 1_000 * n, 1_000) if n and pause < 300 else (0, 20_000 + 1_000 * n)
        usage = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written, "output_tokens": 50}
        minutes, seconds = divmod(n * pause, 60)
        time = f"2026-01-01T{minutes // 60:02}:{minutes % 60:02}:{seconds:02}Z"
        log.append(claude(f"a{n}", f"u{n}", "assistant", use(f"c{n}"), f"m{n}", timestamp=time))
        log[-1]["message"]["usage"] = usage
        output = {"type": "tool_result", "tool_use_id": f"c{n}", "content": "the cart is full " * 200}
        log.append(claude(f"u{n + 1}", f"a{n}", "user", [output]))
        dollars += (read * 0.30 + written * 3.75 + 50 * 15) / 1e6
    return log[:-1], dollars


def test_it_finds_each_clients_logs_and_limit_and_opens_no_connection(write, monkeypatch):
    for name, log in PLACES.items():
        write(name, log)
    write(".claude/projects/shop/agent-4.jsonl", CLAUDE)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it connected"))
    found = [(file["client"], file["compacts_at"]) for file in replayed()["files"]]
    assert found == [("Gemini CLI", 524_288), ("Codex", 244_800), ("Claude Code", 167_000)]
    assert [file["client"] for file in replayed("--last", 1)["files"]] == ["Gemini CLI"]
    assert run("replay").stdout.startswith("In these 3 conversations")


def test_the_users_own_limit_counts(write):
    write(".codex/sessions/rollout-1.jsonl", CODEX)
    write(".codex/config.toml", b"model_auto_compact_token_limit = 90000\n")
    assert replayed()["files"][0]["compacts_at"] == 90_000


def test_with_no_log_it_says_where_it_looked(write):
    result = run("replay")
    assert result.exit_code == 1
    assert all(word in result.stderr for word in (".claude", ".codex", ".gemini", "backfold replay FILE"))


def test_a_damaged_log_is_named_and_costs_only_itself(write):
    write(".claude/projects/shop/good.jsonl", CLAUDE)
    write(".claude/projects/shop/bad.jsonl", lines(CLAUDE[:3]) + b"{oops\n" + lines(CLAUDE[3:]))
    result = run("replay")
    assert (result.exit_code, result.stdout[:20]) == (0, "In this conversation")
    assert "bad.jsonl" in result.stderr


def test_the_page_may_not_overwrite_a_log_that_was_found(write):
    log = write(".claude/projects/shop/1.jsonl", CLAUDE)
    assert run("replay", "--html", log).exit_code != 0
    assert log.read_bytes() == lines(CLAUDE)


@pytest.mark.parametrize("pause", [5, 400])
def test_the_bill_without_backfold_is_the_one_that_the_log_states(write, pause):
    log, dollars = billed(40, pause)
    write(".claude/projects/shop/1.jsonl", log)
    (file,) = replayed()["files"]
    assert file["logged_cost"] == pytest.approx(dollars, rel=0.001)
    assert file["baseline"]["cost"] == pytest.approx(dollars, rel=0.02)


def test_several_processes_give_the_same_report(write, monkeypatch):
    for name, log in PLACES.items():
        write(name, log)
    alone = replayed()
    monkeypatch.setattr(workers, "_workers", lambda files: 2)
    monkeypatch.setattr(comparison, "compare", None)  # so that this process cannot do the work
    assert replayed() == alone


def test_the_help_names_the_clients_whose_logs_are_found():
    assert "logs of Claude Code, Codex and Gemini CLI." in " ".join(run("replay", "--help").output.split())


def codex_turn(words):
    said = (("user", "input_text", words), ("assistant", "output_text", "Done."))
    items = (
        {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}
        for role, kind, text in said
    )
    return [{"type": "response_item", "payload": item} for item in items]


def codex_head(id, base=None, kept=(), **more):
    """`kept` are the records of the file `base` that this one goes on from."""
    if base:
        more["history_base"] = {"thread_id": base, "end_byte_offset": len(lines(kept))}
    return [
        {"type": "session_meta", "payload": {"id": id, **more}},
        {"type": "turn_context", "payload": {"model": "gpt-5.4"}},
    ]


@pytest.fixture
def forked(write):
    """Thread a; its fork b, in which a turn was undone; and a subagent. A revert's file has its own id."""
    first = [*codex_head("a"), *codex_turn("One.")]
    fork = [*codex_head("b", "a", first), *codex_turn("Two.")]
    write(".codex/archived_sessions/rollout-1-a.jsonl", [*first, *codex_turn("Only in a.")])
    write(".codex/sessions/2026/01/02/rollout-2-b.jsonl", [*fork, *codex_turn("Undone.")])
    write(
        ".codex/sessions/2026/01/02/rollout-3-s.jsonl",
        [*codex_head("s", source={"subagent": {"other": "review"}}), *codex_turn("Look.")],
    )
    return write(
        ".codex/sessions/2026/01/03/rollout-4-b_c.jsonl", [*codex_head("b", "b", fork), *codex_turn("Three.")]
    )


@pytest.mark.parametrize("in_codex_home", [True, False])
def test_a_codex_log_is_read_with_the_files_that_it_goes_on_from(
    forked, monkeypatch, tmp_path, in_codex_home
):
    if not in_codex_home:
        monkeypatch.setenv("CODEX_HOME", str(tmp_path / "other"))
    done = run("compress", forked)
    texts = [item["content"][0]["text"] for item in json.loads(done.stdout)["input"]]
    assert (done.exit_code, texts) == (0, ["One.", "Done.", "Two.", "Done.", "Three."])


def test_codexs_subagents_and_undone_files_are_not_replayed(forked):
    assert [Path(path).name for path in history.recent(9)] == [forked.name, "rollout-1-a.jsonl"]


@pytest.mark.parametrize("fault", ["gone", "cut", "circle"])
def test_a_codex_log_whose_start_cannot_be_read_says_so(forked, write, tmp_path, fault):
    start = tmp_path / ".codex/archived_sessions/rollout-1-a.jsonl"
    if fault == "gone":
        start.unlink()
    else:
        start.write_bytes(start.read_bytes()[:150] if fault == "cut" else forked.read_bytes())
    done = run("inspect", forked)
    assert done.exit_code == 3 and "goes on from" in done.stderr


def test_inspect_does_not_count_a_clients_text_as_the_users(write):
    reminder = f"<system-reminder>\n{'Use tabs in this folder. ' * 200}\n</system-reminder>"
    log = write("log.jsonl", [claude("1", None, "user", f"{reminder}\nMend the cart.")])
    facts = json.loads(run("inspect", "--json", "--window", "8k", log).stdout)
    assert facts["by_kind"]["user"] < 10 < 1_000 < facts["by_kind"]["client"]
    assert sum(facts["by_kind"].values()) == facts["tokens"]
