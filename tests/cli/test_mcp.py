"""`backfold mcp` under the official client, and what `backfold run` tells a client about it."""

import io
import json
import logging
import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from anyio.from_thread import start_blocking_portal
from click.testing import CliRunner
from mcp import Client, StdioServerParameters
from support.fronts import post, proxy, turns
from support.provider import Provider
from support.scenes import Scene
from support.views import grown, text_of

from backfold.cli import main
from backfold.cli.mcp import McpTool, serve
from backfold.store.database import database_at
from backfold.store.store import Store
from backfold.transcript.counting import estimate

SERVER = [sys.executable, "-m", "backfold", "mcp"]


def launched(command, env=None, **options):
    variables = os.environ | (env or {})
    return StdioServerParameters(command=command[0], args=command[1:], env=variables, **options)


@contextmanager
def connected(server, mode="auto"):
    """The server's tools, and `recall(conversation, query)`, which gives whether it failed and its text."""
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Client(server, mode=mode, read_timeout_seconds=60)) as client,
    ):

        def recall(conversation, query):
            result = portal.call(client.call_tool, "recall", {"conversation": conversation, "query": query})
            return result.is_error, "".join(block.text for block in result.content)

        yield portal.call(client.list_tools).tools, recall


@contextmanager
def unreachable():
    """A store's URL, with a port that is held and on which nothing listens."""
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        yield f"postgresql://ann:hunter2@127.0.0.1:{silent.getsockname()[1]}/db"


def folded(store, agent, window=6_000):
    """Send it through a proxy. Returns its reference, and all that the provider saw."""
    with Provider(window, reply="<summary>It read on.</summary>") as provider:
        with proxy(provider.url, store=store, window=window) as client:
            assert post(client, agent).status_code == 200
        view = text_of(turns(provider)[-1].body)
    return re.search(r"asks for it: (\S+)", view)[1], view


def lost(agent, view):
    return next(marker for marker in agent.output_markers if marker not in view)


def test_recall_reaches_the_conversation_of_its_reference_and_no_other(store):
    with connected(launched(SERVER, env={"BACKFOLD_STORE": store})) as ((tool,), recall):
        assert (tool.name, tool.annotations.read_only_hint) == ("recall", True)
        assert tool.input_schema["required"] == ["query"]
        failed, text = recall("0a-1b", "anything")
        assert failed and "there is no store at" in text

        references = {}
        for format in ("openai", "responses", "anthropic", "gemini"):
            agent = grown(format, 500).step(calls=[("read", {"note": f"only {format} knows \ud83d"})])
            references[format], view = folded(store, agent.run(16))
            assert f"only {format} knows" not in view
        for format, reference in references.items():
            failed, text = recall(f" {reference}\n", "only knows")
            assert (failed, re.findall(r"only (\w+) knows", text)) == (False, [format])

        mine, other = references["openai"], references["gemini"]
        ref = re.search(r"ref:\w+", recall(mine, "only openai knows")[1])[0]
        assert "only openai knows" in recall(mine, ref)[1]
        assert recall(other, ref)[1].startswith("No original has that reference.")

        id = json.loads(CliRunner().invoke(main, ["sessions", "list", "--json", "--store", store]).stdout)[0][
            "id"
        ]
        wrong = (id, f"{id}-{mine}", mine[:12] + other[12:], mine[:-1], "", "\0-", f"{id}-", "对话-" * 9_000)
        ((failed, text),) = {recall(reference, "only knows") for reference in wrong}
        assert failed and text.startswith("No conversation has that reference.")
        assert recall(mine, 3) == (True, "Give both conversation and query, as strings.")

        with Store(database_at(store)) as opened:
            opened.run("DELETE FROM backfold_contents")
        assert recall(mine, "only knows") == (True, "A stored record of this conversation is damaged.")


@pytest.mark.parametrize("lasting", [True, False])
def test_the_fold_tool_is_offered_when_asked_for_and_its_call_starts_a_fold(sqlite, lasting):
    server = launched([*SERVER, "--fold-tool", "--store", sqlite if lasting else "memory"])
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Client(server)) as client:
        names = [tool.name for tool in portal.call(client.list_tools).tools]
        (result,) = portal.call(client.call_tool, names[-1], {"focus": "the schema"}).content
    assert names == ["recall"] * lasting + ["fold_context"]
    scene = Scene().work(60).call(f"mcp__backfold__{names[-1]}", {"focus": "the schema"}, result.text)
    with Provider(1_000_000) as provider, proxy(provider.url, window=1_000_000) as client:
        response = client.post("/v1/chat/completions", json=scene.request())
    assert response.headers["x-backfold"].startswith("started; reason=agent")


def test_what_one_recall_has_read_is_not_given_once_it_is_deleted(sqlite):
    agent = grown("openai", 500).run(16)
    reference, view = folded(sqlite, agent)
    with connected(launched([*SERVER, "--store", sqlite])) as (_, recall):
        assert lost(agent, view) in recall(reference, lost(agent, view))[1]
        (listed,) = json.loads(
            CliRunner().invoke(main, ["sessions", "list", "--json", "--store", sqlite]).stdout
        )
        CliRunner().invoke(main, ["sessions", "delete", listed["id"], "--store", sqlite])
        assert recall(reference, lost(agent, view))[1].startswith("No conversation has that reference.")


def test_a_result_is_sized_by_the_room_that_its_conversation_has(sqlite):
    sizes = [(6_000, 0, 600), (20_000, 12, 800), (40_000, 0, 2_500)]  # window, thousands frozen, result
    thousand = "Rule. " * (10**6 // estimate("Rule. " * 1_000))
    with connected(launched([*SERVER, "--store", sqlite])) as (_, recall):
        for seed, (window, frozen, expected) in enumerate(sizes):
            agent = grown("openai", 0, seed=seed)
            agent.messages[0] = {"role": "system", "content": f"Work. {thousand * frozen}"}
            reference, _ = folded(sqlite, agent.run(window // 3_000, output_chars=12_000), window)
            ref = re.search(r"ref:\w+", recall(reference, agent.output_markers[0])[1])[0]
            page = recall(reference, ref)[1]
            assert "page 1 of" in page
            assert 0.7 * expected < estimate(page) <= expected


def test_a_store_that_is_down_is_told_in_the_result_and_the_output_is_only_the_protocol():
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    arguments = {"conversation": "0a-1b", "query": "anything"}
    requests = [
        ("initialize", hello),
        ("tools/call", {"name": "recall", "arguments": arguments}),
        ("tools/call", {"name": "forget"}),
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with unreachable() as url, subprocess.Popen([*SERVER, "--store", url], text=True, **pipes) as process:
        answers = []
        for id, (method, params) in enumerate(requests):
            request = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
            print(json.dumps(request), file=process.stdin, flush=True)
            answers.append(json.loads(process.stdout.readline()))
        rest, log = process.communicate(timeout=60)
    assert (process.returncode, rest) == (0, "")
    assert answers[1]["result"]["isError"] and "The store cannot be read" in str(answers[1])
    assert answers[2]["error"]["message"] == "There is no such tool. Use recall."
    assert "hunter2" not in f"{answers}{log}"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--store memory", "cannot be read by another process"),
        ("--store mysql://ann:hunter2@db", "a store must be"),
        ("--store-file absent", "absent: No such file"),
    ],
)
def test_a_store_that_can_never_work_gets_one_line(arguments, cause):
    result = CliRunner().invoke(main, ["mcp", *arguments.split()])
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert cause in result.stderr and "hunter2" not in result.stderr


@pytest.mark.parametrize("mode", ["auto", "legacy", "2026-07-28"])
def test_each_way_of_connecting_works_where_the_sdk_is_not_installed(sqlite, mode):
    agent = grown("openai", 5_500)
    reference, view = folded(sqlite, agent)
    script = "import sys; sys.modules['mcp'] = None; from backfold.cli import main; main()"
    with connected(launched([sys.executable, "-c", script, "mcp", "--store", sqlite]), mode) as (_, recall):
        failed, text = recall(reference, lost(agent, view))
    assert not failed and lost(agent, view) in text


def test_the_server_outlives_bad_messages_and_its_own_faults():
    def request(method, **params):
        return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}

    future = {"io.modelcontextprotocol/protocolVersion": "2099-01-01"}
    messages = [
        3,
        {"jsonrpc": "2.0", "method": "notifications/initialized"},
        request("resources/list"),
        request("server/discover", _meta=future),
        request("tools/call", name="a", arguments=[1]),
        request("tools/call", name="b"),
        [request("ping"), request("tools/call", name="a", arguments={"say": "对"})],
        request("initialize", protocolVersion="2099-01-01"),
    ]
    tools = [McpTool({"name": "a"}, lambda given: given["say"]), McpTool({"name": "b"}, lambda given: 1 / 0)]
    lines, output = [b"\xff{", b"\r\n", *(json.dumps(one).encode() for one in messages)], io.BytesIO()
    serve(tools, lines, output)
    *errors, batch, hello = map(json.loads, output.getvalue().splitlines())
    assert [one["error"]["code"] for one in errors] == [-32700, -32600, -32601, -32022, -32602, -32603]
    assert [one["result"] for one in batch] == [
        {},
        {"content": [{"type": "text", "text": "对"}], "isError": False},
    ]
    assert hello["result"]["protocolVersion"] == "2025-11-25"


@pytest.fixture
def run(monkeypatch, tmp_path):
    """`backfold run -- claude`, with a function of its command and variables in the client's place."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path))
    monkeypatch.setattr("backfold.clients.claude.launch.MANAGED_FOLDERS", ())
    # These would outlast the test, in its process.
    monkeypatch.setattr("backfold.relay.server.tune_process", lambda: None)
    monkeypatch.setattr("backfold.cli.proxying.log_to", lambda handler, values: None)
    monkeypatch.setattr(logging.getLogger("backfold"), "handlers", [])

    def run(client, *options):
        monkeypatch.setattr(sys.modules["backfold.cli.run"], "run_child", lambda *given: client(*given) or 0)
        result = CliRunner().invoke(main, ["run", *options, "claude"], catch_exceptions=False)
        assert result.exit_code == 0
        return result.stderr

    return run


def server_in(command):
    config = json.loads(Path(command[1].removeprefix("--mcp-config=")).read_text())
    server = config["mcpServers"]["backfold"]
    return [server["command"], *server["args"]]


def test_run_keeps_a_password_in_a_private_file(run):
    seen = []
    with unreachable() as url:
        run(lambda *given: seen.extend(given), "--store", url)
    server = server_in(seen[0])
    assert "hunter2" not in f"{seen}{server}"
    assert Path(server[-1]).read_text() == url
    assert os.name == "nt" or Path(server[-1]).parent.stat().st_mode & 0o77 == 0


def test_the_server_that_run_names_works_from_another_folder(run, tmp_path):
    store = "sqlite:///relative.db"
    agent, project, seen = grown("anthropic", 5_500), tmp_path / "project", []
    reference, view = folded(store, agent)
    project.mkdir()
    (project / "click.py").write_text("raise SystemExit('a module of the project')")

    def client(command, variables):
        options = {"cwd": project, "env": {"BACKFOLD_STORE": "sqlite:///another.db"}}
        with connected(launched(server_in(command), **options)) as (_, recall):
            seen.append(recall(reference, lost(agent, view))[1])

    run(client, "--store", store)
    assert lost(agent, view) in seen[0]


@pytest.mark.parametrize("options", [["--no-mcp"], ["--shadow"], ["--store", "memory"]])
def test_run_names_no_server_where_none_is_wanted_or_could_work(run, options):
    said = run(lambda command, variables: print("started", *command, file=sys.stderr), *options)
    before, _, after = said.partition("started claude")
    assert after and "--mcp-config" not in after
    assert ("has no recall tool" in before) == ("memory" in options)
