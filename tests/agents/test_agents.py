"""What the two agents share: options, the model client, the tools and the messages."""

import ast
import asyncio
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import agents
from support.agents import MODELS, git, prose
from support.fronts import summaries, turns
from support.provider import Provider, Raw, Reply

import backfold
from backfold.agents.display import AgentError
from backfold.agents.model import Model
from backfold.agents.tools import Folder, Workspace, run_call
from backfold.cli import main
from backfold.providers import OPENAI
from backfold.providers.client import ModelClient
from backfold.providers.endpoint import resolve
from backfold.providers.replies import ToolCall

folder, model = agents.folder, agents.model
SOURCES = sorted(Path(backfold.__file__).parent.glob("agents/**/*.py"))


def run(*arguments, input="Hello.\n"):
    return CliRunner().invoke(main, arguments, input, catch_exceptions=False)


def events(*bodies):
    text = "".join(f"data: {json.dumps(body, ensure_ascii=False)}\n\n" for body in bodies).encode()
    return Raw(200, (text[at : at + 7] for at in range(0, len(text), 7)))


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


@pytest.fixture
def tool(folder):
    def call(name, **arguments):
        with backfold.Session(window=4000) as session:
            return asyncio.run(
                run_call(ToolCall(name, arguments, {}), Workspace(Folder(), 400).tools(), session)
            )

    return call


def test_they_compress_through_the_public_names_only():
    nodes = [node for file in SOURCES for node in ast.walk(ast.parse(file.read_text("utf-8")))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    engine = {
        name
        for name in modules
        if name.startswith(("backfold.core", "backfold.memory", "backfold.session", "backfold.transcript"))
    }
    assert engine == {"backfold.transcript.counting"}
    private = [node for node in nodes if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)]
    assert {ast.unparse(node.value) for node in private} == {"self"}


@pytest.mark.parametrize("name", ["gpt-6-astra", "gpt-6.2-astra", "gpt-6.1-sol"])
def test_a_model_that_always_reasons_is_pointed_to_responses(name):
    assert "reasoning_effort" not in OPENAI.turn_request(name, "", [], [], 8_000)
    assert OPENAI.turn_request("gpt-6-sol", "", [], [], 8_000)["reasoning_effort"] == "none"
    with pytest.raises(AgentError) as raised:
        Model(ModelClient(resolve(f"openai:{name}", None, "a-key"), None, 0))
    assert f"--model responses:{name}" in str(raised.value)


def test_help_loads_none_of_it():
    script = "import sys, backfold.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert re.findall(r"backfold\.(?:agents|memory)|prompt_toolkit|httpx2|\brich\b", loaded) == []


@pytest.mark.parametrize("command", ["chat", "review"])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--model anthropic:claude-opus-5", "set ANTHROPIC_API_KEY"),
        ("--model gemini:x --lang zh", "请设置 GOOGLE_API_KEY"),
        ("--model gpt-5", "FORMAT:MODEL"),
        ("--model openai:x --base-url localhost:80", "not an http"),
        ("--model openai:x --base-url http://127.0.0.1:99999", "not an http"),
        ("--model openai:x --base-url http://127.0.0.999", "not an http"),
        ("--model openai:x --base-url {closed}", "Cannot reach 127.0.0.1"),
        ("--model openai:x --base-url {open}", "pass --window"),
        ("--model openai:qwen99:8b --base-url {open}", "pass --window"),
        ("--model openai:x --base-url {open} --window 4k --summarizer nonsense", "'nonsense' is not"),
    ],
)
def test_bad_settings_get_one_clear_line(folder, model, command, options, words):
    git("init", "-q")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = f"http://127.0.0.1:{unused.getsockname()[1]}"
        result = run(command, *options.format(closed=closed, open=model.provider.url).split())
    assert (result.exit_code, result.output.count("\n"), words in result.stderr) == (1, 1, True)


def test_the_window_comes_from_a_local_server_and_then_from_the_table(folder, model):
    options = ("chat", "--model", "openai:gpt-4o", "--base-url", model.provider.url)
    assert "of 128,000 tokens" in run(*options, input="/context").output
    model.provider.routes["/props"] = Raw(200, {"default_generation_settings": {"n_ctx": 2048}})
    assert "of 2,048 tokens" in run(*options, input="/context").output


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("anthropic:claude-opus-99", "/v1/models/claude-opus-99"),
        ("responses:gpt-99", "/models/gpt-99"),
        ("gemini:gemini-99", "/v1beta/models/gemini-99"),
    ],
)
def test_an_unlisted_model_gets_its_providers_window_or_else_its_familys(folder, model, name, path):
    options = ("chat", "--model", name, "--base-url", model.provider.url)
    assumed = run(*options, input="/context")
    assert assumed.exit_code == 0 and "is not listed. Assuming" in assumed.stderr
    model.provider.routes[path] = Raw(200, {"max_input_tokens": 777_000})
    stated = run(*options, input="/context")
    assert re.search(r"of 7[67]\d,\d+ tokens", stated.output) and "Assuming" not in stated.output


def test_where_summaries_go(folder, model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-the-model")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "for-the-summarizer")

    def compress(*options):
        model.script.append(prose(1500))
        assert "✓" in run("chat", *model.options(), *options, input="One.\nTwo.\n/compress").output

    compress()
    compress("--summarizer", "anthropic:small")
    compress("--summarizer", "digest")
    with Provider(reply="<summary>It talked.</summary>") as other:
        compress("--summarizer-url", other.url + "/v1")
    same, small = summaries(model.provider)
    assert [call.model for call in (same, small, *other.calls)] == [same.model, "small", "deepseek-reasoner"]
    assert (small.headers["x-api-key"], "authorization" in small.headers) == ("for-the-summarizer", False)


def test_signed_reasoning_goes_back_intact(folder, model, format):
    calls = [("list_directory", {"path": "."}), ("read_file", {"path": "absent"})]
    model.script += [
        Reply("Let me look.", calls, thinking="A private thought."),
        Reply("Seen.", thinking="So."),
    ]
    result = run("chat", *model.options(format), input="One.\nTwo.")
    assert result.output == "Let me look.\n  → list_directory .\n  → read_file absent\nSeen.\nAll done.\n"
    last = turns(model.provider)[-1]
    assert (last.stream, model.provider.rejected, b"A private thought." in last.raw) == (True, [], True)
    assert re.search(rb'"(reasoning_content|encrypted_content|signature|thoughtSignature)": "[^"]', last.raw)
    assert last.raw.count(b"cache_control") == (format == "anthropic")


def test_the_habits_of_compatible_servers():
    def call(id, arguments, **more):
        return {"index": 0, "id": id, "function": {"name": "f", "arguments": arguments}} | more

    stream, signed = OPENAI.stream(), {"google": {"thought_signature": "abc"}}
    for event in (
        delta(role="assistant", reasoning_details=[{"type": "reasoning.text", "index": 0, "text": "a"}]),
        delta(role="assistant", reasoning_details=[{"index": 0, "text": "b", "signature": "s"}]),
        delta(tool_calls=[call("one", '{"n":', extra_content=signed)]),
        delta(tool_calls=[call("", "1}")]),
        delta("stop", tool_calls=[call("two", "{broken")]),
    ):
        stream.feed(event)
    reply = OPENAI.reply(stream.response())
    (message,) = reply.messages
    assert [found.arguments for found in reply.calls] == [{"n": 1}, {}]
    assert [found["function"]["arguments"] for found in message["tool_calls"]] == ['{"n":1}', "{}"]
    assert message["tool_calls"][0]["extra_content"] == signed
    assert message["reasoning_details"] == [
        {"type": "reasoning.text", "index": 0, "text": "ab", "signature": "s"}
    ]


@pytest.mark.parametrize(
    ("answers", "shown"),
    [
        (lambda: [Raw(529, {}, {"retry-after": 0})] * 2, "All done.\n"),
        (lambda: [Raw(529, "Busy", {"retry-after": 0})] * 3, "✗ .*HTTP 529: Busy.*\n.*kept.*\n"),
        (lambda: [events(delta(content="甲\u2028乙"), delta("stop"))], "甲\u2028乙\n"),
        (lambda: [events(delta(content="Half"))], "Half\n✗ .*broke off.*\n.*kept.*\n"),
        (lambda: [events({"error": {"message": "Overloaded"}})], "✗ .*Overloaded.*\n.*kept.*\n"),
        (lambda: [events(delta(content="a"), delta(content={"a": 1}))], "a\n✗ .*not in this.*\n.*kept.*\n"),
        (lambda: [Raw(200, {"error": {"message": "No credit"}})], "✗ .*No credit.*\n.*kept.*\n"),
    ],
)
def test_a_servers_faults(folder, model, answers, shown):
    model.script += answers()
    assert re.fullmatch(shown, run("chat", *model.options()).output)


HELLO = b"data: " + json.dumps(delta("stop", content="Hello.")).encode()


@pytest.mark.parametrize(
    ("body", "label", "shown"),
    [
        (HELLO + b"\n\n", "application/json", "Hello.\n"),
        (b": ping\r\n\r\n" + HELLO + b"\r\n\r\n", "text/event-stream; charset=latin-1", "Hello.\n"),
        (HELLO, "text/event-stream", "Hello.\n"),
        (HELLO + b" " * (2 << 20) + b"\n\n", "text/event-stream", "Hello.\n"),
        (b'{"choices": [{"message": {"content": "Hello."}}]}', "text/event-stream", "Hello.\n"),
        (b'data: {}\n\n{"error": {"message": "Overloaded"}}', "text/event-stream", "✗ .*Overloaded.*\n.*\n"),
    ],
    ids=["unlabelled", "comments", "no blank line", "long line", "whole", "plain error"],
)
def test_a_stream_is_read_whatever_its_label(folder, model, body, label, shown):
    model.script.append(Raw(200, body, {"content-type": label}))
    assert re.fullmatch(shown, run("chat", *model.options()).output)


CALL = {"name": "list_directory", "arguments": "{}"}
USE = {"type": "tool_use", "id": "c", "name": "list_directory", "input": {}}
SAID = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hi."}]}
PARTS = [{"text": "Hi."}, {"functionCall": {"name": "list_directory", "args": {}}}]
WHOLE = {
    "openai": {"choices": [{"message": {"content": "Hi.", "tool_calls": [{"id": "c", "function": CALL}]}}]},
    "responses": {"output": [SAID, {"type": "function_call", "call_id": "c"} | CALL]},
    "anthropic": {"content": [{"type": "text", "text": "Hi."}, USE]},
    "gemini": {"candidates": [{"content": {"parts": PARTS}}]},
}
SPARSE = {
    "openai": [delta(**WHOLE["openai"]["choices"][0]["message"])],
    "responses": [{"type": "response.completed", "response": WHOLE["responses"]}],
    "anthropic": [
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "H"}},
        {"type": "content_block_delta", "index": 0, "delta": {"text": "i."}},
        {"type": "content_block_start", "index": 1, "content_block": USE},
        {"type": "message_stop"},
    ],
    "gemini": [WHOLE["gemini"]],
}


@pytest.mark.parametrize("streams", [False, True])
def test_a_server_that_does_not_stream_or_gives_no_stop_reason(folder, model, format, streams):
    def stream():
        yield from events(*SPARSE[format]).body
        yield b"data: [DONE]\n\n"
        raise ConnectionError  # nothing after the end is read

    model.script.append(Raw(200, stream() if streams else json.dumps(WHOLE[format], indent=1)))
    name = f"{format}:plain"
    result = run("chat", *model.options(format), "--model", name)
    assert (result.output, model.provider.rejected) == ("Hi.\n  → list_directory\nAll done.\n", [])
    assert b"[Empty folder]" in turns(model.provider)[-1].raw


def test_the_tools_offered(folder, model):
    run("chat", "--model", MODELS["anthropic"], "--base-url", model.provider.url, "--window", "8k")
    names = [tool["name"] for tool in model.provider.calls[0].body["tools"]]
    assert names == ["read_file", "search_file_content", "list_directory", "recall"]


def test_the_tools_stay_in_the_working_folder(tool, folder, tmp_path):
    outside = tmp_path / "work-too"
    outside.mkdir()
    (outside / "secret").write_text("needle outside")
    (folder / ".git").mkdir()
    (folder / ".git/config").write_text("needle token")
    (folder / "mine").write_text("needle inside")
    for name, target in {
        "door": outside,
        "link": outside / "secret",
        "alias": "mine",
        "loop": "loop",
    }.items():
        (folder / name).symlink_to(target)
    paths = ("../work-too/secret", str(outside), "door", "door/secret", "link", "loop/../link", ".git/config")
    for path in (*paths, "a\0b"):
        for name in ("read_file", "list_directory", "search_file_content"):
            assert re.match("Error: .*(outside|credentials)", tool(name, path=path, pattern="n"))
    assert tool("search_file_content", pattern="needle") == "mine:1: needle inside"
    assert (
        tool("read_file", path="alias") == tool("read_file", path=str(folder / "mine")) == "1\tneedle inside"
    )
    assert tool("list_directory", path=".") == ".git/\nalias\ndoor\nlink\nloop\nmine"


def test_a_long_file_is_read_in_pages_and_so_is_a_long_line(tool, folder):
    lines = [*(f"row {n}" for n in range(1, 301)), " ".join(f"word{n}" for n in range(15_000)), "", "last"]
    (folder / "long").write_text("\r\n".join(lines))
    seen, start = {}, {"start_line": "1"}
    while start:
        page = tool("read_file", path="long", **start)
        for number, text in re.findall(r"(?m)^(\d+)\t(.*)", page):
            seen[int(number)] = seen.get(int(number), "") + text
        start = dict(re.findall(r"(start_\w+)=(\d+)", page))
        assert len(page) < 2000
    assert seen == dict(enumerate(lines, 1))
    assert tool("search_file_content", pattern=r"row \d+$").endswith("narrow the search]")


def test_a_models_mistakes_are_told_to_it(tool, folder):
    os.mkfifo(folder / "pipe")
    (folder / "binary").write_bytes(b"\0")
    for name, arguments, words in [
        ("write_file", {}, "no tool named"),
        ("read_file", {}, "path must be a string"),
        ("read_file", {"path": "pipe"}, "not a regular file"),
        ("read_file", {"path": "binary"}, "binary file"),
        ("read_file", {"path": "absent"}, "no such path"),
        ("read_file", {"path": "binary", "start_line": []}, "whole number"),
        ("search_file_content", {"pattern": "("}, "not a regular expression"),
        ("search_file_content", {"pattern": "."}, "No match"),
        ("recall", {}, "query must be a string"),
    ]:
        assert words in tool(name, **arguments)


def test_a_secret_file_is_withheld_under_any_name_that_leads_to_it(tool, folder):
    (folder / ".env").write_text("A=needle")
    (folder / "deploy").write_text("-----BEGIN " + "PRIVATE KEY-----\nneedle")
    (folder / "link").symlink_to(".env")
    assert tool("search_file_content", pattern="needle") == "[No match]"
    (folder / "values").write_text("A=needle")
    (folder / "prod.env").symlink_to("values")
    for path in (".env", "./.env", "deploy", "link", "prod.env"):
        assert "likely holds secrets" in tool("read_file", path=path)
        assert tool("search_file_content", pattern="needle", path=path) == "[No match]"


def test_neither_a_search_nor_a_page_tells_anything_of_a_masked_value(tool, folder):
    def answers(value):
        (folder / "app.ini").write_text(f"password = {value}\n")
        # The last pattern would never end if it met the first value.
        patterns = ("Jd83", "= J", "= .{12}$", "password", "(?=.*Jd83)(.*)*(.*)*(.*)*!")
        pages = [tool("read_file", path="app.ini", start_column=column) for column in (1, 13, 25, 40)]
        return [*pages, *(tool("search_file_content", pattern=pattern) for pattern in patterns)]

    assert answers("Jd83nQx5Wb7r") == answers("another-1-of-another-length")
    assert answers("Jd83nQx5Wb7r")[0] == "1\tpassword = [secret withheld]"


def test_a_search_says_which_files_it_did_not_read_to_the_end(tool, folder):
    (folder / "big.log").write_text("first\n" + ("." * 999 + "\n") * 8_400 + "last\n")
    note = "[Only the first 8 MB of big.log were searched]"
    assert tool("search_file_content", pattern="last") == f"[No match]\n{note}"
    assert tool("search_file_content", pattern="first") == f"big.log:1: first\n{note}"


def test_a_private_key_is_masked_wherever_a_page_or_a_block_starts(tool, folder, monkeypatch):
    monkeypatch.setattr("backfold.agents.tools._BLOCK", 1000)
    key = ["-----BEGIN " + "PRIVATE KEY-----", *["HIDDEN" * 11] * 20, "-----END PRIVATE KEY-----"]
    (folder / "notes").write_text("\n".join(["first", *key, "last"]))
    page = tool("read_file", path="notes", start_line=20)
    assert page.splitlines() == [
        *(f"{n}\t[secret withheld]" for n in (20, 21, 22)),
        f"23\t{key[-1]}",
        "24\tlast",
    ]
    assert tool("search_file_content", pattern="HIDDEN") == "[No match]"
