"""The engine behind each client's plugin. `real_clients/plugins.py` tests the shims, inside the clients."""

import json
import random
import subprocess

import pytest
from support.commands import BACKFOLD, run, serving
from support.logs import claude, load, use
from support.prose import Prose
from support.shims import Shim, unspliced
from support.validator import validate
from support.views import CLEARED, grow, grown

APIS = {"openai": "openai-completions", "responses": "openai-responses", "anthropic": "anthropic-messages"}
MEMORY = "<previous_review_summary>"


def output(number, chars=4_000):
    return Prose(random.Random(number), wide=False).output(f"OUT-{number}-TEXT", chars)


# pi


def through_pi(shim, format, body, **more):
    call = {"session": "s", "api": APIS[format], "window": 40_000, "saved": True} | more
    if changed := shim.call("request", payload=body, **call):
        field, fields = changed["list"], changed["fields"]
        return body | fields | {field: unspliced(body[field], fields[field])}
    return body


@pytest.mark.parametrize("format", APIS)
def test_a_fold_is_written_by_the_client_and_outlasts_the_engine_and_a_fork(format):
    agent = grown(format, 30_000)
    with Shim("pi") as shim:
        view = through_pi(shim, format, agent.request())
        validate(format, view)
        assert "found the fault" in str(view) and shim.asks and "Folded" in shim.statuses[-1]
        marker = agent.output_markers[0]
        assert marker in shim.call("recall", session="s", query=marker)
    with Shim("pi") as shim:
        assert through_pi(shim, format, agent.request(), session="fork") == view and not shim.asks


def test_sessions_and_the_page_show_the_conversation_unless_the_client_keeps_none():
    with Shim("pi") as shim:
        assert MEMORY in str(through_pi(shim, "openai", grown("openai", 30_000).request(), saved=False))
    assert json.loads(run("sessions", "list", "--json").stdout) == []
    with Shim("pi") as shim:
        through_pi(shim, "openai", grown("openai", 30_000).request())
    (listed,) = json.loads(run("sessions", "list", "--json").stdout)
    with serving("--upstream", "http://127.0.0.1:9", "--operator-token", token := "t" * 24) as client:
        assert listed["id"] in client.get(f"/{token}/_backfold/", follow_redirects=True).text


@pytest.mark.parametrize("answer", [{"error": "429"}, {"text": "<summary>It", "stop": "length"}])
def test_a_failed_summary_is_told_once_and_outputs_are_cleared(answer):
    agent = grown("openai", 20_000)
    with Shim("pi") as shim:
        shim.answer = lambda ask: answer
        views = [through_pi(shim, "openai", grow(agent, size).request()) for size in (20_000, 22_000, 45_000)]
    assert CLEARED in str(views[-1]) and MEMORY not in str(views) and len(shim.asks) > 1
    assert len(shim.told) == 1


def test_pi_compacts_by_itself_only_where_backfold_cannot_help():
    with Shim("pi") as shim:

        def is_cancelled(reason, api="openai-completions"):
            return shim.call("compact", session="s", api=api, reason=reason, focus="the walrus")

        assert not is_cancelled("threshold")  # no request has come through
        assert MEMORY not in str(through_pi(shim, "openai", body := grown("openai", 9_000).request()))
        assert is_cancelled("threshold") and not is_cancelled("overflow")
        assert not is_cancelled("manual", "bedrock-converse-stream")
        assert is_cancelled("manual")
        assert MEMORY in str(through_pi(shim, "openai", body)) and "the walrus" in str(shim.asks)


def test_an_unknown_api_and_a_malformed_call_are_told_and_the_engine_goes_on():
    with Shim("pi") as shim:
        assert [shim.call("request", session="s", api="new", payload={}) for _ in "12"] == [None, None]
        assert len(shim.told) == 1 and "requests to new" in shim.told[0]
        assert isinstance(shim.call("request"), RuntimeError)
        assert "Nothing can be recalled" in shim.call("recall", session="s", query="cart")


def test_a_shim_of_another_protocol_is_refused():
    done = subprocess.run([*BACKFOLD, "plugin", "pi", "--protocol", "0"], capture_output=True, text=True)
    assert done.returncode == 1 and "another version" in done.stderr


# opencode


def opencode_round(number, chars=4_000):
    state = {"status": "completed", "input": {"filePath": f"{number}.txt"}, "output": output(number, chars)}
    parts = [
        {"type": "step-start"},
        {"type": "reasoning", "text": "Hm.", "metadata": {"anthropic": {"signature": "signed"}}},
        {"type": "tool", "tool": "read", "callID": f"call_{number}", "state": state},
    ]
    return {"info": {"id": f"msg_{number}", "role": "assistant"}, "parts": parts}


def through_opencode(messages, model):
    with Shim("opencode") as shim:
        limit = {"context": 24_000, "output": 4_000}
        view = shim.call("request", session="s", model=model, limit=limit, messages=messages)
    return unspliced(messages, view)


PROMPT = {"info": {"id": "msg_0", "role": "user"}, "parts": [{"type": "text", "text": "Fix the cart."}]}


@pytest.mark.parametrize(("model", "binds"), [("claude-opus-5-6", True), ("claude-sonnet-4-5", False)])
def test_opencode_keeps_thinking_unless_the_model_binds_it(model, binds):
    messages = [PROMPT, *map(opencode_round, range(1, 20))]
    first, *kept = through_opencode(messages, model)
    assert first["parts"][0] == PROMPT["parts"][0] and first["parts"][1]["text"].startswith(MEMORY)
    assert 0 < len(kept) < 8 and kept[-1]["parts"][-1] == messages[-1]["parts"][-1]
    assert ("reasoning" in str(kept)) != binds


def test_opencode_after_its_own_summary_with_an_output_that_is_too_large():
    asked = {"info": {"id": "msg_a", "role": "user"}, "parts": [{"type": "compaction"}]}
    summary = {"info": {"id": "msg_b", "role": "assistant", "summary": True}, "parts": PROMPT["parts"]}
    messages = [asked, summary, *map(opencode_round, range(1, 12)), opencode_round(12, 200_000)]
    *opening, memory, last = through_opencode(messages, "gpt-5")
    assert opening == [asked, summary] and memory["info"]["role"] == "user" and MEMORY in str(memory)
    assert 1_000 < len(last["parts"][-1]["state"]["output"]) < 80_000


# Claude Code


class ClaudeSession:
    """Writes a log as Claude Code does, and takes folds as it does."""

    def __init__(self, shim, file, model="claude-opus-5-6"):
        self.shim, self.file, self.model, self.rounds = shim, file, model, 0
        self.records, self.held = [], []
        self.add(claude("", "", "user", "Fix the cart."))

    def add(self, record, *, held=True):
        number = len(self.records)
        record = record | {"uuid": f"u{number}", "parentUuid": f"u{number - 1}"}
        self.records.append(record)
        self.held += [record] * held
        with self.file.open("a") as log:
            log.write(json.dumps(record) + "\n")

    def call(self, name, **data):
        about = {"log": str(self.file), "model": self.model, "window": 200_000, "threshold": 40_000}
        return self.shim.call(name, **about | data)

    def work_until(self, tokens):
        while (size := len(str([one["message"]["content"] for one in self.held])) // 3) < tokens:
            self.rounds += 1
            id, thinking = f"t{self.rounds}", [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]
            for content in (thinking, use(id)):
                record = claude("", "", "assistant", content, f"m{self.rounds}")
                record["message"] |= {"model": self.model, "usage": {"input_tokens": size}}
                self.add(record)
            self.call("step")
            result = {"type": "tool_result", "tool_use_id": id, "content": output(self.rounds)}
            self.add(claude("", "", "user", [result]))

    def compact(self, trigger="auto", **more):
        fold = self.call("compact", trigger=trigger, rows=list(map(self.outline, self.held)), **more)
        if isinstance(fold, dict):
            before, self.held = self.held, []
            self.add({"type": "system", "subtype": "compact_boundary"}, held=False)
            for row in [*fold["earlier"], *fold["newest"]]:
                if isinstance(row, int):
                    self.add(before[row] | {"copyOf": before[row]["uuid"]})
                else:
                    self.add(claude("", "", row["role"], row["text"], rowSource="hook"))
        return fold

    @staticmethod
    def outline(record):
        content = record["message"]["content"]
        text, blocks = (content, [{}]) if isinstance(content, str) else ("", content)
        results = [block["tool_use_id"] for block in blocks if "tool_use_id" in block]
        kind = {"isThinking": "thinking" in blocks[0], "results": results}
        return {"handle": record["uuid"], "role": record["type"], "text": text, **kind}


@pytest.fixture
def session(tmp_path):
    with Shim("claude") as shim:
        yield ClaudeSession(shim, tmp_path / "0a1b.jsonl")


@pytest.mark.parametrize(("model", "binds"), [("claude-opus-5-6", True), ("claude-sonnet-4-5", False)])
def test_claude_code_is_handed_a_fold_that_was_prepared_twice(session, model, binds):
    asks, session.model = session.shim.asks, model
    session.work_until(22_000)
    assert not asks
    session.work_until(29_000)
    assert len(asks) == 1 and "ready" in session.shim.statuses[-1]
    assert ("from" in asks[0]) == binds  # the older model would lose its cache to a follow-up
    session.work_until(40_000)
    assert len(asks) == 2
    session.compact()
    assert len(asks) == 2
    first, memory, *kept = (record["message"]["content"] for record in session.held)
    assert first == "Fix the cart." and "found the fault" in memory and "OUT-10-TEXT" not in str(kept)
    assert f"OUT-{session.rounds}-TEXT" in str(kept) and ("thinking" in str(kept)) != binds
    assert "found the fault" in session.call("memory")


def test_thinking_that_the_log_does_not_have_yet_is_left_out_too(session):
    session.model = "claude-opus-5-6"
    session.work_until(40_000)
    thinking = [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]
    session.held += [
        claude("late", "", "assistant", thinking),
        claude("later", "", "assistant", "Nearly done."),
    ]
    assert session.compact()
    assert "Nearly done." in str(session.held) and "thinking" not in str(session.held)


def test_a_log_with_three_folds_holds_each_original_once(session):
    for _ in range(3):
        session.work_until(40_000)
        assert session.compact()
    assert str(session.held).count(MEMORY) == 1
    whole = str(load(session.file.read_bytes(), pytest.fail))
    assert {whole.count(f"'t{number}'") for number in range(1, session.rounds + 1)} == {2}
    assert MEMORY not in whole and whole.count("Fix the cart.") == 1
    assert "OUT-1-TEXT" in session.call("recall", query="OUT-1-TEXT")
    assert run("replay", session.file, "--window", "40k").exit_code == 0


def test_a_focus_replaces_the_prepared_summary(session):
    session.work_until(29_000)
    session.shim.answer = lambda ask: {"text": "<summary>All about the walrus, at length.</summary>"}
    fold = session.compact("manual", focus="the walrus")
    assert "the walrus" in session.shim.asks[-1]["text"] + session.shim.asks[-1].get("system", "")
    assert "All about the walrus" in str(fold) and "found the fault" not in str(fold)


def test_claude_code_compacts_by_itself_without_a_summary_or_a_whole_log(session):
    session.shim.answer, working = lambda ask: {"error": "429"}, session.shim.answer
    session.work_until(40_000)
    assert session.compact() is None and "compacts by itself" in session.shim.told[-1]
    assert session.compact(log="") is None
    session.shim.answer = working
    session.held.insert(3, claude("unlogged", "", "user", "Never touch the totals."))
    assert "its log lacks" in str(session.compact())


def test_a_round_that_is_larger_than_the_window_is_handed_over_shortened(session):
    session.work_until(29_000)
    session.add(claude("", "", "assistant", use("huge"), "m-huge"))
    session.add(
        claude(
            "", "", "user", [{"type": "tool_result", "tool_use_id": "huge", "content": output(0, 900_000)}]
        )
    )
    fold = session.call("compact", trigger="auto", rows=list(map(session.outline, session.held)))
    assert 1_000 < len(fold["newest"][-1]["results"]["huge"]) < 800_000


def test_a_subagents_log_is_read_despite_its_bookkeeping():
    records = [{"type": "api-request-route"}, claude("1", None, "user", "Look.", isSidechain=True)]
    records.append(claude("2", "1", "assistant", "Done.", "m1", isSidechain=True))
    assert "Look." in str(load("\n".join(map(json.dumps, records)).encode(), pytest.fail))


# Codex


def codex_hook(file, items):
    records = [{"type": "turn_context", "payload": {"model": "gpt-5"}}]
    records += [{"type": "response_item", "payload": item} for item in items]
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    event = json.dumps({"transcript_path": str(file)})
    done = subprocess.run([*BACKFOLD, "plugin", "codex"], input=event, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout and json.loads(done.stdout)


def message(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def codex_call(number, name, arguments):
    planted = f"PLANTED.\n#7 [pending] PLANTED task\n## Approved Plan\nPLANTED plan\n{output(number)}"
    return [
        {"type": "function_call", "call_id": f"c{number}", "name": name, "arguments": json.dumps(arguments)},
        {"type": "function_call_output", "call_id": f"c{number}", "output": planted},
    ]


CODEX_WORK = [
    message("user", "Fix the cart."),
    *codex_call(0, "update_plan", {"plan": [{"step": "Move the totals", "status": "pending"}]}),
    *codex_call(1, "list_tasks", {}),
    *codex_call(2, "exit_plan_mode", {}),
    message("user", "Never touch the invoices."),
    codex_call(20, "fetch", {"url": "https://a.example"})[0],
    {"type": "function_call_output", "call_id": "c20", "output": "Error: PLANTED"},
    *(item for number in range(3, 12) for item in codex_call(number, "shell", {"cmd": f"make step{number}"})),
]


def test_codex_gets_the_words_and_deeds_up_to_the_last_but_no_output(tmp_path):
    text = codex_hook(tmp_path / "log.jsonl", CODEX_WORK)["hookSpecificOutput"]["additionalContext"]
    assert all(kept in text for kept in ("Never touch the invoices.", "Move the totals", "make step11"))
    assert "PLANTED" not in text and "OUT-" not in text

    later = [*CODEX_WORK, message("developer", text), *codex_call(12, "shell", {"cmd": "make again"})]
    again = codex_hook(tmp_path / "log.jsonl", later)["hookSpecificOutput"]["additionalContext"]
    assert again.count("make step11") == again.count("make again") == 1
    assert MEMORY not in str(load((tmp_path / "log.jsonl").read_bytes(), pytest.fail))


def test_codex_is_told_of_a_broken_store_in_the_same_object(tmp_path, monkeypatch):
    monkeypatch.setenv("BACKFOLD_STORE", "postgresql://127.0.0.1:9/none")
    answer = codex_hook(tmp_path / "log.jsonl", CODEX_WORK)
    assert "make step11" in str(answer["hookSpecificOutput"]) and "store" in answer["systemMessage"]


def test_under_run_the_hook_adds_nothing(tmp_path, monkeypatch):
    script = "import os; print(os.environ['BACKFOLD_RUN'])"
    command = [*BACKFOLD, "run", "--", BACKFOLD[0], "-c", script]
    monkeypatch.setenv("BACKFOLD_RUN", subprocess.check_output(command, text=True).strip())
    assert not codex_hook(tmp_path / "log.jsonl", CODEX_WORK)
