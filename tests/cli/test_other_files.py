"""A file is read whole, or the user is told what it seems to be."""

import gzip
import json
import os
import re
import subprocess
import sys

import pytest
from support import agent_logs as logs
from support.agent_logs import document, lines, text
from support.commands import run
from support.logs import CLAUDE, CODEX, GEMINI, HEADER, load

from backfold import InvalidRequestError

HI = {"role": "user", "content": "Hello there."}
LONG = "Many words. " * 200
SAID = {"role": "assistant", "content": LONG}
CURSOR = lines({"role": role, "message": {"content": [text("ok")]}} for role in ("user", "assistant"))
COPILOT = lines([{"type": "session.start", "data": {}}, {"type": "user.message", "data": {"content": "hi"}}])
OTHERS = [
    ("a Cursor transcript", CURSOR),
    ("a Copilot CLI event log", COPILOT),
    ("a ChatGPT export", document([{"title": "t", "mapping": {"a": {"message": None}}}])),
    ("a Claude export", document([{"uuid": "u", "chat_messages": [{"sender": "human", "text": LONG}]}])),
    ("ShareGPT data", document({"conversations": [{"from": "human", "value": LONG}]})),
    ("Alpaca data", document({"instruction": LONG, "input": "a b", "output": LONG})),
    ("an ATIF trajectory", document({"schema_version": "ATIF-v1.4", "steps": []})),
    ("an Aider chat history", b"\n# aider chat started at 2026-03-01 09:00:00\n\n#### hi\n"),
    ("a response body", document({"choices": [{"message": SAID}]})),
    ("a response body", document(SAID | {"type": "message", "stop_reason": "end_turn"})),
    ("a response body", document({"object": "response", "previous_response_id": "r", "output": [SAID]})),
    ("a streamed response", b'data: {"choices": []}\n\n'),
    ("Cline's ui_messages.json", document([{"ts": 1, "type": "say", "say": "text", "text": LONG}])),
    ("the output of `codex exec --json`", lines([{"type": "thread.started"}, {"type": "turn.started"}])),
    ("the output of `qwen", lines([{"type": "system", "qwen_code_version": "1"}, CLAUDE[2]])),
    ("a list of LangChain messages", document([{"type": "human", "data": {"content": LONG}}])),
    ("a collection of 2 requests", lines([{"messages": [HI]}] * 2)),
    ("an SQLite database", b"SQLite format 3\x00\x10\xff"),
    ("compressed with gzip", gzip.compress(CURSOR, mtime=0)),
    ("plain text", b"Dear diary"),
    # No rule knows these.
    ("a JSON object of an unknown kind, with 'turns'", document({"turns": [HI]})),
    ("a JSON object of an unknown kind", document({"conversation": [HI, SAID]})),
    ("a JSON object of an unknown kind", document({"input": "A question?", "steps": [SAID]})),
    ("a JSON object of an unknown kind", document({"messages": [{"speaker": "me", "words": LONG}]})),
    ("a list of records", lines([{"type": "said", "words": LONG}] * 2)),
    ("a list of records", document([SAID, {"role": "user", "words": "Only this is lost."}])),
    ("a list of records", document([{"role": "user", "content": [{"type": "text", "value": LONG}]}])),
    ("a list of records", document([{"role": "user", "content": [text("a b"), {"type": "x", "y": LONG}]}])),
    ("a request that cannot be read", document([HI, {"role": "robot", "content": LONG}])),
]


@pytest.mark.parametrize(("kind", "data"), OTHERS, ids=range(len(OTHERS)))
def test_the_error_says_what_it_seems_to_be_and_what_is_read(kind, data):
    with pytest.raises(InvalidRequestError) as caught:
        load(data, pytest.fail)
    cause, _, kinds = str(caught.value).partition(". backfold reads ")
    assert cause.startswith(f"it seems to be {kind}")
    assert all(name in kinds for name in ("Claude Code", "opencode", "pi", "Qwen Code", "Cline", "mini-swe"))
    fields = re.findall(r"(?:(?<=['.\]])|\b(?=\w+\[))(messages|input|contents|role|content|text)\b", cause)
    assert all(f'"{field}"'.encode() in data for field in fields)


def test_a_foreign_format_is_named_and_what_is_read_is_said_once():
    with pytest.raises(InvalidRequestError) as caught:
        load(document([HI, {"role": "assistant", "content": [{"type": "tool-call"}]}]), pytest.fail)
    assert "in the format of the Vercel AI SDK. backfold reads a request body" in str(caught.value)


@pytest.mark.parametrize("command", ["inspect", "compress", "replay"])
@pytest.mark.parametrize(("data", "kind"), [(CURSOR, "Cursor"), (COPILOT, "Copilot")], ids=range(2))
@pytest.mark.parametrize("options", [[], ["--format", "responses"]])
def test_each_command_refuses(command, data, kind, options, saved):
    result = run(command, saved(data), "--window", 3000, *options)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert kind in result.stderr and result.stderr.rstrip().endswith("Qwen Code")


def later_versions(words):
    """Each client's log, with these words in a place that its reader does not know."""
    pi, qwen, opencode, cline, mini = logs.pi(), logs.qwen(), logs.opencode(), logs.cline(), logs.mini()
    pi.append({"type": "novel", "novel": words})
    qwen[0]["message"]["parts"].append({"novel": words})
    opencode["messages"][0]["parts"].append({"type": "novel", "novel": words})
    cline[0]["content"].append({"type": "novel", "novel": words})
    mini["messages"][1]["novel"] = words
    claude = [*CLAUDE, {"type": "user", "message": {"role": "user", "novel": words}}]
    codex = [*CODEX, {"type": "event_msg", "payload": {"type": "user_message", "message": words}}]
    gemini = [HEADER, *GEMINI, {"id": "9", "type": "novel", "content": words}]
    return [*map(lines, (pi, qwen, claude, codex, gemini)), *map(document, (opencode, cline, mini))]


@pytest.mark.parametrize("data", later_versions(LONG), ids=range(8))
def test_a_reader_that_leaves_most_of_the_text_refuses(data):
    with pytest.raises(InvalidRequestError, match=r"a log like .*% of its text would not be read"):
        load(data, pytest.fail)


@pytest.mark.parametrize("data", [*later_versions("a few"), document([HI | {"note": "a b"}])], ids=range(9))
def test_a_reader_that_leaves_some_of_it_warns(data):
    warnings = []
    load(data, warnings.append)
    assert ["% of its text is not read" in warning for warning in warnings] == [True]


def test_joined_logs_are_not_taken_for_one():
    for data in lines(logs.pi()) * 2, document(logs.opencode()) * 2, document(logs.mini()) * 2:
        with pytest.raises(InvalidRequestError, match="it seems to be"):
            load(data, pytest.fail)


def test_damage_inside_a_document_is_not_taken_for_its_end():
    with pytest.raises(InvalidRequestError, match="not valid JSON"):
        load(document(logs.opencode()).replace(b'"summary": true', b'"summary": oops'), pytest.fail)


def test_settings_and_providers_own_blocks_are_no_cause_for_a_warning():
    found = {"type": "search_result", "title": "A page", "content": [text(LONG)]}
    cited = {"role": "assistant", "content": [text("So it is.", citations=[{"cited_text": LONG * 2}])]}
    messages = [{"role": "user", "content": [found]}, cited, HI]
    request = {"system": LONG * 3, "tools": [{"name": "a", "description": LONG * 4}], "messages": messages}
    assert load(json.dumps(request).encode(), pytest.fail) == request


def test_a_log_is_not_read_in_another_format(saved):
    result = run("inspect", saved(lines(logs.pi())), "--format", "openai")
    assert (result.exit_code, "is read as 'anthropic'" in result.stderr) == (1, True)


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
@pytest.mark.parametrize("command", ["inspect", "compress", "replay"])
@pytest.mark.broad
def test_standard_output_need_not_be_utf8(command, encoding, tmp_path):
    file = tmp_path / "对话.jsonl"
    file.write_bytes(lines(logs.qwen("通义")).replace(b'"read"', json.dumps("读" * 40).encode()))
    arguments = [sys.executable, "-m", "backfold", command, file, "--window", "3000"]
    result = subprocess.run(arguments, capture_output=True, env=os.environ | {"PYTHONIOENCODING": encoding})
    assert (result.returncode, b"Traceback" in result.stderr) == (0, False)
    assert command != "compress" or json.loads(result.stdout)["model"] == "通义"
