"""Ollama's real Python client, through the transport and the proxy, to a server that drops old messages."""

import asyncio
import json
import os
import socket
from contextlib import contextmanager

import ollama
import pytest
from support.agents import prose
from support.conversations import Agent
from support.fronts import is_summary, proxy, summaries, turns
from support.ollama_server import TOO_LONG, Ollama
from support.provider import Raw
from support.views import CLEARED, grown, memory_of, text_of

import backfold
from backfold.integrations.ollama import BackfoldTransport
from backfold.providers.endpoint import resolve
from backfold.waiting import drive

SUMMARY = "Work was done."
HELLO = ({"role": "user", "content": "Hello."},)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


def reply(call):
    return f"<summary>{SUMMARY}</summary>" if is_summary(call) else "ok"


@pytest.fixture
def server():
    with Ollama(reply=reply) as provider:
        yield provider


@pytest.fixture(params=["transport", "proxy"])
def front(request, server):
    """Opens a client. Its `settle` waits for the background summaries."""

    @contextmanager
    def opened(**settings):
        if request.param == "proxy":
            with proxy(server.url, **settings) as http, ollama.Client(str(http.base_url)) as client:
                client.settle = lambda: drive(http.relay.pool.drain(20))
                yield client
            return
        with (
            backfold.Sessions() as sessions,
            ollama.Client(server.url, transport=BackfoldTransport(sessions=sessions, **settings)) as client,
        ):
            client.settle = lambda: sessions.drain(20)
            yield client

    return opened


def said(client, request, stream=False):
    answer = client.chat(**request, stream=stream)
    return "".join(part.message.content for part in (answer if stream else [answer]))


@streamed_or_not
@pytest.mark.parametrize("options", [{"num_gpu": 1}, {"num_gpu": 1, "num_ctx": 6_000, "stop": ["\n"]}])
@pytest.mark.broad
def test_a_long_run_loses_nothing_and_loads_the_model_once(server, front, stream, options):
    server.count = lambda text: len(text) // 3  # denser than the estimate, so only usage keeps it inside
    agent = Agent("ollama", plain=True, tools=True, thinking=True)
    agent.parameters |= {"options": options, "keep_alive": "1h", "think": False}
    with front() as client:
        for _ in range(20):
            assert said(client, agent.step().request(), stream) == "ok"
            assert client.settle()
    assert (server.dropped, server.rejected, server.loads) == ([], [], 1)
    assert SUMMARY in text_of(turns(server)[-1].body)
    assert max(call.tokens for call in turns(server)) > 0.55 * options.get("num_ctx", 4_096)
    for call in summaries(server):
        assert (call.body["keep_alive"], call.body["think"], call.body["truncate"]) == ("1h", False, False)
        assert "stop" not in call.body["options"]


def test_without_backfold_the_server_drops_messages_in_silence(server):
    assert said(ollama.Client(server.url), grown("ollama", 6_000).request()) == "ok"
    assert server.dropped == server.calls


@pytest.mark.parametrize(
    ("options", "window", "budget"),
    [({}, None, 5_000), ({}, 30_000, 5_000), ({}, 4_500, 4_500), ({"num_ctx": 30_000}, None, 6_000)],
)
def test_the_window_is_the_one_that_the_model_is_loaded_with(server, options, window, budget):
    server.window, server.trained, events = 5_000, 6_000, []
    server.loaded["qwen3:8b"] = {"num_ctx": 30_000}  # by another caller
    client = ollama.Client(server.url, transport=BackfoldTransport(window=window, on_event=events.append))
    said(client, grown("ollama", 7_000).request() | {"options": options})
    assert (events[-1].budget, server.dropped, server.loads) == (budget, [], 1)


def test_a_server_that_hides_its_window_gets_the_least_and_one_warning(server, front, caplog):
    server.window, server.routes["/api/ps"] = 30_000, Raw(403, {})
    agent = grown("ollama", 6_000)
    with front() as client:
        said(client, agent.request())
        assert SUMMARY in text_of(turns(server)[-1].body)
        said(
            client,
            {"model": agent.model, "messages": [{"role": "system", "content": "Words. " * 4_000}, *HELLO]},
        )
    assert caplog.text.count("num_ctx, and Ollama") == 1


@streamed_or_not
def test_a_view_that_was_counted_too_low_is_resent_and_not_cut_down(server, front, stream):
    server.window, server.count = 8_000, lambda text: len(text) * 10 // 16
    with front() as client:
        assert said(client, grown("ollama", 4_100).request(), stream) == "ok"
    assert ([call.error for call in turns(server)], server.dropped) == ([TOO_LONG, None], [])
    assert SUMMARY in text_of(turns(server)[-1].body)


def test_an_overflow_that_only_backfold_asked_for_does_not_reach_the_client(server, front):
    server.count = len
    with front() as client:
        assert (
            said(client, {"model": "m", "messages": [{"role": "system", "content": prose(2_500)}, *HELLO]})
            == "ok"
        )
    assert [call.body.get("truncate") for call in turns(server)] == [False, None]


def test_a_failed_summary_clears_outputs(server, front):
    server.reply = lambda call: Raw(400, {"error": "no"}) if is_summary(call) else "ok"
    with front() as client:
        said(client, grown("ollama", 5_000).request())
    assert (CLEARED in text_of(server.calls[-1].body), server.dropped) == (True, [])


def test_other_calls_and_errors_are_the_clients_own(server, front, caplog):
    with front() as client:
        client.chat("m", keep_alive=0)
        assert (client.ps().models, len(server.calls)) == ([], 1)
        lines = [b'{"message":{"role":"assistant","content":"o"}}\n', b'{"error":"the runner stopped"}']
        server.script.append(Raw(200, iter(lines), {"content-type": "application/x-ndjson"}))
        with pytest.raises(ollama.ResponseError, match="the runner stopped"):
            said(client, {"model": "m", "messages": HELLO}, stream=True)
        assert caplog.text == ""
        with pytest.raises(ollama.ResponseError, match="exceeds the context length") as raised:
            client.chat("m", [{"role": "system", "content": "Words. " * 9_000}, *HELLO])
        assert raised.value.status_code == 400


def test_a_server_that_is_down(caplog):
    with socket.socket() as silent:  # it holds the port, and does not listen
        silent.bind(("127.0.0.1", 0))
        client = ollama.Client(f"127.0.0.1:{silent.getsockname()[1]}", transport=BackfoldTransport())
        with pytest.raises(ConnectionError, match="Failed to connect to Ollama"):
            client.chat("m", HELLO)
    assert caplog.text == ""


def test_the_proxy_streams_by_default_and_leaves_a_small_request_as_it_is(server):
    body = json.dumps({"model": "m", "messages": HELLO}, indent=1).encode()
    with proxy(server.url) as client:
        lines = client.post("/api/chat", content=body).text.splitlines()
    assert (server.calls[-1].raw, json.loads(lines[-1])["done"], len(lines)) == (body, True, 3)


@streamed_or_not
def test_the_async_client_with_a_name_and_a_store(server, store, stream):
    request = grown("ollama", 5_000).request()

    async def main():
        async with backfold.Sessions(store=store) as sessions:
            options = {"transport": BackfoldTransport(sessions=sessions), "headers": {"x-backfold-id": "t"}}
            async with ollama.AsyncClient(server.url, **options) as client:
                answer = await client.chat(**request, stream=stream)
                assert ([part async for part in answer] if stream else [answer])[-1].done
            return await sessions.get("t").amemory(), len(summaries(server))

    first = asyncio.run(main())
    assert SUMMARY in first[0]
    assert asyncio.run(main()) == first
    assert not any("x-backfold-id" in call.headers for call in server.calls)


@pytest.mark.parametrize(("model", "kept"), [("qwen3:8b", {"num_gpu": 1}), ("small", {})])
def test_a_sessions_summarizer_keeps_the_options(server, monkeypatch, model, kept):
    monkeypatch.setenv("OLLAMA_HOST", server.url.removeprefix("http://"))
    options = ollama.Options(num_ctx=6_000, num_gpu=1)
    request = grown("ollama", 12_000).request() | {"options": options, "keep_alive": -1}
    with backfold.Session(summarizer=f"ollama:{model}") as session:
        view = session.prepare(request)
        session.observe(ollama.Client().chat(**view.request))
        assert session.prepare(request).tokens == server.calls[-1].tokens
    assert (SUMMARY in memory_of(view), server.rejected, server.dropped) == (True, [], [])
    for body in (call.body for call in summaries(server)):
        del body["options"]["num_predict"]
        assert (body["options"], body["keep_alive"]) == ({"num_ctx": 6_000} | kept, -1)


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434"),
        (":8000", "http://127.0.0.1:8000"),
        ("box/ollama", "http://box:11434/ollama"),
        ("[::1]", "http://[::1]:11434"),
        ("https://box/api", "https://box"),
    ],
)
def test_ollama_host(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert resolve("ollama:m", None).url_for("/api/chat") == f"{url}/api/chat"


@pytest.mark.skipif(
    not os.environ.get("BACKFOLD_OLLAMA"), reason="no real Ollama: set BACKFOLD_OLLAMA to MODEL@URL"
)
@pytest.mark.parametrize("summarizer", [None, "digest"])
def test_a_real_ollama(summarizer):
    """A small model's summary may be rejected, and then outputs are cleared."""
    model, _, url = os.environ["BACKFOLD_OLLAMA"].partition("@")
    agent, events, window = grown("ollama", 2_300), [], 2_048
    agent.parameters = {"model": model, "options": {"num_ctx": window, "num_predict": 4, "temperature": 0}}
    policy = backfold.Policy(timeout=600, keep_tool_outputs=1)
    transport = BackfoldTransport(summarizer=summarizer, on_event=events.append, policy=policy)
    with ollama.Client(url, transport=transport) as client:
        *_, last = client.chat(**agent.request(), stream=True)
        assert window in [loaded.context_length for loaded in client.ps().models]
    print(*(event.message() for event in events), last.prompt_eval_count, sep="\n")
    assert (events[-1].success, events[-1].budget) == (True, window - 4)
    assert events[-1].reason not in ("error", "timeout")
    assert 0.5 * events[-1].tokens_after < last.prompt_eval_count < window
