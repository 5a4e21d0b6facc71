"""The logs of opencode, pi, Qwen Code, Cline and mini-swe-agent."""

import json
from datetime import UTC, datetime

import pytest
from support import agent_logs as logs
from support.agent_logs import (
    ANSWER,
    ARGUMENTS,
    OUTPUT,
    PICTURE,
    PROMPT,
    SECOND,
    THOUGHT,
    document,
    lines,
    text,
)
from support.commands import run
from support.logs import CLAUDE, CODEX, GEMINI, HEADER, claude, load
from support.validator import validate

from backfold.clients.logs import NO_RESULT
from backfold.memory.voices import Voices
from backfold.replay.files import read
from backfold.transcript.request import Request

SONNET = "claude-sonnet-4-5"
LOGS = {
    "pi": ("pi", "anthropic", SONNET, lines(logs.pi())),
    "pi with gpt": ("pi", "openai", "gpt-5", lines(logs.pi("gpt-5"))),
    "pi 1": ("pi", "anthropic", SONNET, lines(logs.pi_first_version())),
    "qwen": ("Qwen Code", "openai", "qwen3-coder-plus", lines(logs.qwen())),
    "opencode": ("opencode", "anthropic", SONNET, document(logs.opencode())),
    "opencode with gpt": ("opencode", "openai", "gpt-5", document(logs.opencode("gpt-5"))),
    "opencode newer": ("opencode", "openai", "gpt-5", document(logs.opencode_newer())),
    "cline": ("Cline", "anthropic", SONNET, document(logs.cline())),
    "cline cli": ("Cline", "anthropic", "gpt-5", document(logs.cline_cli())),
    "mini": ("mini-swe-agent", "openai", "openai/gpt-5", document(logs.mini())),
    "mini responses": ("mini-swe-agent", "responses", "openai/gpt-5", document(logs.mini_responses())),
}
each_log = pytest.mark.parametrize(("client", "format", "model", "data"), LOGS.values(), ids=LOGS)


def transcript_of(data):
    request = load(data, pytest.fail)
    transcript = Request.blank().read(request).transcript
    validate(transcript.form.name, request if isinstance(request, dict) else {"messages": request})
    return transcript


def parts_of(data, kind):
    return [
        part for entry in transcript_of(data).entries for part in entry.message.parts if part.kind == kind
    ]


def pieces_of(data):
    found = transcript_of(data)
    pieces = Voices(found.entries, None, found.has_calls).read(0, len(found))
    return [(piece.voice, piece.text) for piece in pieces if piece.voice not in ("client", "system")]


@each_log
def test_the_conversation_is_read_whole_and_nothing_else(client, format, model, data):
    loaded = read(data, pytest.fail)
    assert (loaded.client, loaded.request["model"], loaded.folder) == (client, model, "/shop")
    assert loaded.time == datetime(2026, 3, 1, 9, tzinfo=UTC)
    assert transcript_of(data).form.name == format
    assert pieces_of(data) == [
        *(("user", PROMPT), ("reasoning", THOUGHT), ("call", json.dumps(ARGUMENTS))),
        *(("tool", OUTPUT), ("model", ANSWER), ("user", SECOND)),
    ]
    assert "left out" not in json.dumps(loaded.request)


@each_log
def test_a_log_that_is_cut_off_gives_what_comes_before(client, format, model, data):
    warnings = []
    request = load(data[: data.index(b"the last reply")], warnings.append)
    assert request == load(data, pytest.fail)
    assert ["cut off" in warning for warning in warnings] == [True]


@each_log
def test_a_log_saved_on_windows_reads_the_same(client, format, model, data):
    assert load(data.decode().replace("\n", "\r\n").encode("utf-16"), pytest.fail) == load(data, pytest.fail)


@pytest.mark.parametrize("command", ["inspect", "compress", "replay"])
@pytest.mark.parametrize("name", ["pi", "qwen", "opencode", "cline", "mini"])
def test_each_command_takes_each_log(command, name, saved):
    result = run(command, saved(LOGS[name][3]), "--window", 3000)
    assert (result.exit_code, "Warning" in result.stderr) == (0, False)
    assert {"inspect": f"{LOGS[name][0]} log", "compress": SECOND, "replay": "backfold"}[
        command
    ] in result.stdout


def test_lines_gathered_in_a_list_and_an_export_with_its_banner():
    assert load(document(logs.qwen()), pytest.fail) == load(lines(logs.qwen()), pytest.fail)
    export = document(logs.opencode())
    assert load(b"Exporting session: ses_1\n" + export, pytest.fail) == load(export, pytest.fail)


def test_an_interrupted_call_stays_and_gets_a_result():
    pi, opencode, mini = logs.pi(), logs.opencode(), logs.mini()
    del pi[4], mini["messages"][3]
    opencode["messages"][2]["parts"][2] = logs.opencode_tool("a", "running")
    qwen = [record for record in logs.qwen() if record["type"] != "tool_result"]
    cline = logs.cline(text("Stop."))
    for data in lines(pi), lines(qwen), *map(document, (opencode, mini, cline)):
        assert [part.text for part in parts_of(data, "result")] == [NO_RESULT]
        assert pieces_of(data)[0] == ("user", PROMPT)  # a broken link loses nothing before it


def test_results_follow_their_calls_when_ids_repeat_or_are_missing():
    calls = [{"functionCall": {"name": "read", "args": {"n": n}}} for n in range(3)]
    results = [{"functionResponse": {"name": "read", "response": {"output": f"file {n}"}}} for n in range(3)]
    turns = [("user", {"text": PROMPT}), ("assistant", calls[0]), ("user", {"text": "Stop."})]
    turns += [("assistant", *calls[1:]), ("tool_result", results[1]), ("tool_result", results[2])]
    data = lines(logs.qwen_record(str(n), str(n - 1), *turn) for n, turn in enumerate(turns))
    found = {part.id: part.text for part in parts_of(data, "result")}
    assert [found[part.id] for part in parts_of(data, "call")] == [NO_RESULT, "file 1", "file 2"]


@pytest.mark.parametrize("model", [SONNET, "gpt-5"])
def test_a_tools_picture_is_media_and_its_error_is_its_result(model):
    export = logs.opencode(model)
    picture = {"type": "file", "mime": "image/png", "url": f"data:image/png;base64,{PICTURE}"}
    export["messages"][2]["parts"][2:3] = [
        logs.opencode_tool("a", "completed", output="a picture", attachments=[picture]),
        logs.opencode_tool("b", "error", error="No such file"),
    ]
    data = document(export)
    results = parts_of(data, "result")
    assert [part.text for part in results] == ["a picture", "No such file"]
    assert results[1].failed == (model == SONNET)  # Chat Completions has no such mark
    assert [one.data for part in results + parts_of(data, "media") for one in part.media] == [PICTURE]


HEAD = "[read for 'my stock.txt'] Result:"


@pytest.mark.parametrize("blocks", [[text(f"{HEAD}\n{OUTPUT}")], [text(HEAD), text(OUTPUT)]])
def test_clines_result_in_a_text_answers_its_call(blocks):
    data = document(logs.cline(*blocks, logs.ENVIRONMENT))
    assert [part.text for part in parts_of(data, "result")] == [OUTPUT]


def test_clines_cli_returns_json():
    value = [{"query": "ls", "result": OUTPUT}]
    data = document(logs.cline({"type": "tool_result", "tool_use_id": "a", "content": value}))
    assert [json.loads(part.text) for part in parts_of(data, "result")] == [value]


def test_the_users_answer_in_clines_result_is_the_users():
    history = logs.cline(text("[ask_followup_question for 'Which?'] Result:\n<answer>\nthe red\n</answer>"))
    history[1]["content"][1] |= {"name": "ask_followup_question", "input": {"question": "Which?"}}
    assert ("user", "the red") in pieces_of(document(history))


def test_calls_written_as_text_stay_text():
    output = f"<returncode>0</returncode>\n<output>\n{OUTPUT}\n</output>"
    middle = {"role": "assistant", "content": "```bash\ncat stock\n```"}, {"role": "user", "content": output}
    messages = logs.mini(*middle)["messages"][:-2]
    assert ("tool", output) in pieces_of(document(messages))
    assert read(document(messages), pytest.fail).client == "mini-swe-agent"


def test_what_pi_adds_is_sent_but_is_not_the_users():
    tool = {"name": "read", "description": "Reads a file.", "parameters": {"type": "object"}}
    entries = logs.pi_first_version()[:-1]
    entries += [
        {"type": "message", "message": message}
        for message in (
            {"role": "system", "sections": {"a": "Be brief.", "b": "left out"}, "toolsAdded": [tool]},
            {"role": "system", "sections": {"b": None}},
            {"role": "bashExecution", "command": "ls -l", "output": "a shell's output"},
            {"role": "bashExecution", "command": "ls", "output": "left out", "excludeFromContext": True},
        )
    ]
    entries += [
        {"type": "branch_summary", "summary": "we tried"},
        {"type": "custom_message", "content": "a hint"},
    ]
    request = load(lines(entries), pytest.fail)
    assert (request["system"], request["tools"][0]["name"]) == ("Be brief.", "read")
    sent = json.dumps(request)
    assert (
        all(words in sent for words in ("a shell's output", "we tried", "a hint")) and "left out" not in sent
    )
    assert [words for voice, words in pieces_of(lines(entries)) if voice == "user"] == [PROMPT, SECOND]


def test_a_summary_stays_if_the_log_lacks_what_it_stands_for():
    pi, export = logs.pi(), logs.opencode()
    del export["messages"][:3]
    continued = [
        claude("1", None, "user", logs.NOISE, isCompactSummary=True),
        claude("2", "1", "user", SECOND),
    ]
    for data in lines([pi[0], *pi[8:]]), lines(logs.qwen()[8:]), document(export), lines(continued):
        assert logs.NOISE in parts_of(data, "text")[0].text


def test_the_first_shapes_of_qwen_code_and_codex():
    messages = [message | {"type": message["type"].replace("gemini", "qwen")} for message in GEMINI]
    loaded = read(document(HEADER | {"messages": messages}), pytest.fail)
    assert (loaded.client, loaded.request) == ("Qwen Code", load(lines([HEADER, *GEMINI]), pytest.fail))
    bare = [{"id": "s"}, {"record_type": "state"}, *(record["payload"] for record in CODEX[2:])]
    assert load(lines(bare), pytest.fail)["input"] == load(lines(CODEX), pytest.fail)["input"]


def test_each_older_client_is_named():
    found = [read(lines(log), pytest.fail).client for log in (CLAUDE, CODEX, [HEADER, *GEMINI])]
    assert found == ["Claude Code", "Codex", "Gemini CLI"]


def test_sealed_reasoning_is_not_taken_for_unread_text():
    entries = logs.pi("gpt-5")
    entries[3]["message"]["content"][0]["thinkingSignature"] = json.dumps({"summary": logs.NOISE})
    assert [part.text for part in parts_of(lines(entries), "reasoning")] == [THOUGHT]


def test_what_gemini_cli_logged_beside_a_response_is_part_of_it():
    messages = json.loads(json.dumps(GEMINI))
    messages[1]["toolCalls"][0]["result"].append({"text": OUTPUT})
    assert [part.text for part in parts_of(lines([HEADER, *messages]), "result")] == [f"output a\n{OUTPUT}"]
