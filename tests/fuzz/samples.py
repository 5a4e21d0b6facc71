"""Valid inputs for each parser, which the fuzzer then changes."""

import base64
import gzip
import json
import zlib
from types import SimpleNamespace

import httpx2
import zstandard
from support import agent_logs, bedrock, client_parsers, ollama_server, screens
from support.clouds import frame
from support.conversations import Agent
from support.logs import CLAUDE, CODEX, GEMINI, claude, use
from support.provider import Provider, Reply, path_for
from support.validator import ALL_FORMATS, FORMATS

import backfold
from backfold.exam.history import text_of

REPLY = Reply("Reading it.", [("read_file", {"path": "a.py"})], thinking="It may help.")
COMMANDS = (
    "cd src && sed -i 's/a/b/' orders.py; pytest -q | tail -5",
    "cat > notes.md <<'END'\nrm -rf x\nEND\nnpm run dev &",
    'git mv a.py b.py && git commit -m "$(cat <<EOF\nMove it\nEOF\n)"',
    "apply_patch <<'P'\n*** Begin Patch\n*** Update File: a.py\n@@\n-x\n+y\n*** End Patch\nP",
)
SETTINGS = """upstream = "https://api.anthropic.com"
max_summaries = 16
redact = ["a+"]
[policy]
protect_tools = ["get_policy"]
is_observation = "^RESULT>>"
[models."claude-opus-*"]
window = 200_000
summarizer = "anthropic:claude-haiku-4-5"
soft = 0.5
"""


def request():
    agents = [
        Agent(format, seed).run(4, output_chars=300).run(2) for format in ALL_FORMATS for seed in range(6)
    ]
    requests = [agent.request() for agent in agents]
    return requests + [backfold.Session(window=4_000).compress(each).request for each in requests[::3]]


def log():
    names = "pi pi_first_version qwen opencode opencode_newer cline cline_cli mini mini_responses"
    return [CLAUDE, CODEX, GEMINI, *(getattr(agent_logs, name)() for name in names.split())]


def _answers(*, streamed, **options):
    with Provider(reply=REPLY, **options) as provider:
        for format in FORMATS:
            agent = Agent(format, 0).run(2)
            body = agent.request() | ({"stream": True} if streamed and format != "gemini" else {})
            yield format, httpx2.post(provider.url + path_for(format, agent.model, streamed), json=body)


def stream():
    found = [
        {
            "format": format,
            "events": [json.loads(line[5:]) for line in answer.text.splitlines() if line[:7] == "data: {"],
        }
        for format, answer in _answers(streamed=True)
    ]
    call = SimpleNamespace(body={"messages": []}, model="m", number=0, tokens=900, stream=True)
    converse = bedrock._events(bedrock._response(call, REPLY))  # noqa: SLF001
    lines = b"".join(ollama_server._response(call, REPLY).body).splitlines()  # noqa: SLF001
    return [
        *found,
        {"format": "converse", "events": [{name: payload} for name, payload in converse]},
        {"format": "ollama", "events": list(map(json.loads, lines))},
    ]


def error():
    others = [
        {"message": "Input is too long for requested model."},
        {"error": "the input length exceeds the context length"},
    ]
    return [*(answer.json() for _, answer in _answers(streamed=False, window=100)), *others]


def text():
    said = (
        "Fix src/orders.py, and never touch the schema.",
        "<system-reminder>The date has changed.</system-reminder>\n<command-name>/model</command-name>",
        "OBSERVATION:\n<returncode>1</returncode>\n<output>FAILED tests/test_a.py::test_b</output>",
        "<task-notification><task-id>b1</task-id><status>completed</status></task-notification>",
    )
    wrote = (
        "I will look.\n```bash\nls src\n```",
        "<function=execute_bash>\n<parameter=command>rm a.py</parameter>\n</function>",
        '<tool_call>{"name": "read", "arguments": {"path": "a.py"}}</tool_call>',
        "<read_file>\n<path>src/a.py</path>\n</read_file>",
    )
    outputs = (
        "Command running in background with ID: b1",
        "Exit code 1\nTraceback (most recent call last):\n  File \"a.py\", line 3\nKeyError: 'x'",
        'User has answered your questions: "Which?"="The first". You can now continue.',
        "[Tool output was cleared to save context] ref:0123456789ab",
    )
    tools = ("Bash", "exec_command", "AskUserQuestion", "apply_patch")
    return [
        {
            "said": one,
            "wrote": wrote[at],
            "tool": tools[at],
            "arguments": {"command": COMMANDS[at]},
            "output": outputs[at],
        }
        for at, one in enumerate(said)
    ] + [
        {"tool": "TodoWrite", "arguments": {"todos": [{"content": "Ship it", "status": "pending"}]}},
        {"tool": "Edit", "arguments": {"file_path": "a.py", "old_string": "x", "new_string": "y"}},
    ]


def wire():
    body = json.dumps(Agent("openai", plain=True).request()).encode()
    claims = base64.urlsafe_b64encode(b'{"iss": "a", "sub": "b"}').rstrip(b"=")
    call = {"id": 1, "method": "tools/call", "params": {"name": "fold", "arguments": {"focus": "a"}}}
    found = [
        *(
            ("gzip", gzip.compress(body)),
            ("deflate", zlib.compress(body)),
            ("zstd", zstandard.compress(body)),
        ),
        *(("identity", body), ("token", b"eyJhbGciOiJub25lIn0.%b.c2ln" % claims)),
        ("frames", frame("event", "chunk", {"bytes": "e30="}) + frame("exception", "busy", {"message": "a"})),
        *(
            ("settings", SETTINGS.encode()),
            ("mcp", json.dumps([call, call | {"method": "initialize"}]).encode()),
        ),
    ]
    return [{"kind": kind, "data": data.decode("latin-1")} for kind, data in found]


def patch():
    old = [f"line {n}\n" for n in range(30)]
    return [{"name": "a b.py", "old": old, "new": [*old[:4], "@@ -1 +1 @@\n", *old[6:], "diff --git a b"]}]


def markdown():
    return [screens.ANSWER.splitlines(keepends=True), ["> a\n", "> - b\n\n", "    c\n", "===\n", "<d> 中文"]]


def client():
    return [*_plugin_calls(), *_settings_files(), *_exam_answers(), *_calls()]


def _plugin_calls():
    output = "FAILED tests/test_cart.py::test_total, since the sum is wrong\n" * 40
    apis = ("openai-completions", "openai-responses", "anthropic-messages", "google-vertex")
    for format, api in zip(("openai", "responses", "anthropic", "gemini"), apis, strict=True):
        body = Agent(format, 1).run(6, output_chars=1_500).request()
        about = {"compaction": {"reserveTokens": 200}, "usage": [900, 0, 0, 20], "query": "cart"}
        yield {"pi": {"api": api, "payload": body, "error": None, **about}}

    messages = [{"info": {"id": "m", "role": "user"}, "parts": [{"type": "text", "text": "Fix the cart."}]}]
    records, items = [claude("u", None, "user", "Fix the cart.")], []
    for id in "abcde":
        state = {"status": "completed", "input": {"filePath": f"{id}.py"}, "output": id + output}
        thinking = {"type": "reasoning", "text": "Hm.", "metadata": {"anthropic": {"signature": "s"}}}
        parts = [thinking, {"type": "tool", "tool": "read", "callID": id, "state": state}]
        messages.append({"info": {"id": id, "role": "assistant", "tokens": {"input": 900}}, "parts": parts})
        records.append(claude(id, records[-1]["uuid"], "assistant", use(id), id))
        records[-1]["message"]["usage"] = {"input_tokens": 900}
        result = {"type": "tool_result", "tool_use_id": id, "content": id + output}
        records.append(claude(id * 2, id, "user", [result]))
        items.append({"type": "function_call", "call_id": id * 2, "name": "shell", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": id * 2, "output": id + output})
    yield {"opencode": {"limit": {"context": 3_000, "output": 200}, "messages": messages}}
    yield {"claude": {"records": records, "query": "total"}}
    yield {"codex": {"records": [*CODEX, *({"type": "response_item", "payload": one} for one in items)]}}


def _settings_files():
    group = {"matcher": "startup", "hooks": [{"type": "command", "command": "echo 你好", "timeout": 1.5}]}
    file = {"hooks": {"SessionStart": [group]}, "enabledPlugins": {"backfold@backfold-local": True}}
    return [{"settings": {"file": file}}, {"settings": {"text": json.dumps(file, indent=2)}}]


def _exam_answers():
    history = client_parsers.history()
    asked = [
        {"kind": "changes", "question": f"Which {at}?", "key": "That", "message": at, "quote": text[:60]}
        for at, text in enumerate(map(text_of, history.messages(0, history.recent)), 1)
    ]
    marks = {"1": {"A": "right", "B": "none"}, "2": {"A": "wrong", "B": "wrong"}}
    for answer in (asked, {"1": "The cart", "2": "unknown"}, marks):
        yield {"exam": {"before": "<think>[1]</think>```json\n", "answer": answer, "after": "\n```"}}
    paper = {"length": history.length, "key": history.transcript.keys[history.length].hex()}
    yield {"exam": {"answer": {"version": 1, "papers": [paper | {"questions": asked[:2]}]}}}
    events = [
        {"type": "assistant", "message": {"id": "m", "content": [{"type": "text", "text": "a"}]}},
        {"type": "result", "result": "a", "num_turns": 2, "usage": {"input_tokens": 9}, "total_cost_usd": 1},
        {"type": "item.completed", "item": {"type": "agent_message", "text": "a"}},
        {"type": "turn.completed", "usage": {"input_tokens": 9, "output_tokens": 1}},
        {"type": "turn.failed", "error": {"message": "Not logged in"}},
    ]
    yield {"headless": {"events": events}}


def _calls():
    patch = "*** Begin Patch\n*** Update File: a.py\n@@\n-x\n+y\n*** Add File: b.py\n+z\n*** End Patch"
    scripts = (
        'const l = [["x", "a"], ["y", "b"]]; l.map(async ([n, cmd], i) => tools.shell({cmd, ...{n}}))',
        'for (const f of ["a", "\\u{1F600}"]) if (f) text(await tools.exec_command({cmd: `cat ${f}.py`}));',
        'let c = String.raw`a\\n`; c += [c, "b"].join(" ").trim(); s.replace(/["(]/g, ""); tools["sh"](c)',
        f"await tools.apply_patch({json.dumps(patch)}) // done",
    )
    calls = [
        *(("exec", script) for script in scripts),
        *(("Bash", {"command": command}) for command in COMMANDS),
        ("apply_patch", patch),
        ("patch", {"path": "a.py", "diff": "--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-x\n+y"}),
        ("replace_in_file", {"path": "a.py", "diff": "<<<<<<< SEARCH\nx\n=======\ny\n>>>>>>> REPLACE"}),
        ("MultiEdit", {"file_path": "a.py", "edits": [{"old_string": "x\nz", "new_string": "y\nz"}]}),
    ]
    output = 'Script completed\nWall time 0.1 seconds\nOutput:\n{"exit_code": 1, "output": "a"}'
    return [{"call": {"tool": tool, "arguments": given, "output": output}} for tool, given in calls]
