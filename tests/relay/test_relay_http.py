"""The proxy as an HTTP server: what passes, what is refused, and what is cured."""

import gc
import gzip
import json
import logging
import socket
import threading
import weakref

import httpx2
import pytest
import zstandard
from support.conversations import Agent
from support.fronts import KEY, is_summary, post, proxy, settle, summaries, turns
from support.provider import Provider, Raw
from support.views import CLEARED, grown, text_of

from backfold import Session
from backfold.providers import OPENAI
from backfold.providers.base import Route
from backfold.providers.models import window_of
from backfold.relay import exchange
from backfold.relay.channel import SyncChannel, finish
from backfold.relay.incoming import Incoming
from backfold.relay.windows import Windows
from backfold.session.config import Config

CHAT = "/v1/chat/completions"
SSE = {"content-type": "text/event-stream"}
ENCODERS = {"gzip": gzip.compress, "zstd": zstandard.compress}

HUGE_CALL = [("run", {"command": "word " * 9_000})]


@pytest.fixture
def client(provider):
    with proxy(provider.url, window=6_000, summarizer="digest") as client:
        yield client


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, b'{ "model":"m",  "messages": [{"content": "\\u0068i", "role": "user"}], "n": 1.0 }'),
        (CHAT, b'{"messages": [{"role": '),
        (CHAT, b'{"messages": [{"role": "robot"}]}'),
        ("/v1/responses", json.dumps(grown("responses", 9_000).request() | {"conversation": "c"}).encode()),
        ("/v1/messages/count_tokens", json.dumps(grown("anthropic", 9_000).request()).encode()),
        ("/v1/files/a%2Fb", bytes(range(256)) * 2_000),
    ],
    ids=["small", "malformed", "unreadable", "server-held", "count", "upload"],
)
def test_what_needs_no_change_passes_byte_for_byte(provider, client, path, body):
    client.post(
        f"{path}?beta=true&x=%20", content=body, headers={"anthropic-beta": "a,b", "x-codex-turn-state": "s"}
    )
    (call,) = provider.calls
    assert (call.path, call.query, call.raw) == (path, "beta=true&x=%20", body)
    assert (call.headers["anthropic-beta"], call.headers["x-codex-turn-state"]) == ("a,b", "s")


def test_a_rewritten_request_keeps_every_other_value(provider, client):
    agent = grown("openai", 5_000)
    agent.messages[-1]["content"] += " \ud83d"
    response = post(client, agent, request=agent.request() | {"seed": 2**70})
    assert response.headers["x-backfold"].startswith("compressed; reason=hard; before=5")
    assert (provider.calls[0].body["seed"], provider.calls[0].body["messages"][-1]) == (
        2**70,
        agent.messages[-1],
    )


@pytest.mark.parametrize("status", [307, 401, 429, 529])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.broad
def test_statuses_bodies_and_headers_arrive_unchanged(provider, client, status, stream):
    headers = {"retry-after": "9", "anthropic-ratelimit-unified-status": "rejected", "location": "/elsewhere"}
    provider.reply = Raw(status, b'{"error":  "slow down"}', headers)
    response = post(client, grown("anthropic", 5_000), stream=stream)
    assert (response.status_code, response.content, len(provider.calls)) == (
        status,
        b'{"error":  "slow down"}',
        1,
    )
    assert headers.items() <= response.headers.items()


@pytest.mark.parametrize("encoding", ENCODERS)
@pytest.mark.parametrize("tokens", [500, 5_000])
def test_encodings_work_both_ways(provider, client, encoding, tokens):
    encode, answer = ENCODERS[encoding], json.dumps({"usage": {"prompt_tokens": 2_345}}).encode()
    provider.reply = Raw(200, encode(answer), {"content-encoding": encoding})
    body = encode(json.dumps(grown("openai", tokens).request()).encode())
    for _ in range(2):
        with client.stream("POST", CHAT, content=body, headers={"content-encoding": encoding}) as response:
            assert (b"".join(response.iter_raw()), response.headers["content-encoding"]) == (
                provider.reply.body,
                encoding,
            )
    assert "tokens=2345" in response.headers["x-backfold"]
    assert not provider.rejected
    assert (provider.calls[0].raw == body) == (tokens == 500)


def test_usage_is_read_from_every_kind_of_stream(provider, client, format):
    provider.count = lambda text: len(text) // 2
    agent = grown(format, 1_500)
    request = agent.request() | ({"stream_options": {"include_usage": True}} if format == "openai" else {})
    post(client, agent, request=request, stream=True)
    assert f"tokens={provider.calls[0].tokens};" in post(client, agent).headers["x-backfold"]


@pytest.mark.parametrize("format", ["openai", "responses"])
def test_a_stream_is_relayed_as_it_arrives_even_if_cut_inside_a_character(
    provider, client, format, monkeypatch
):
    monkeypatch.setattr(exchange, "HOLD_SECONDS", 0.01)
    gate, first, rest = (
        threading.Event(),
        b'data: {"type": "response.created"}\n\n',
        'data: {"usage": "你'.encode()[:-1],
    )

    def chunks():
        yield first
        assert gate.wait(20)
        yield rest
        raise ConnectionError

    provider.reply = Raw(200, chunks(), SSE)
    path = CHAT if format == "openai" else "/v1/responses"
    with client.stream("POST", path, json=Agent(format, plain=True).request() | {"stream": True}) as response:
        arriving = response.iter_raw()
        assert next(arriving) == first
        gate.set()
        assert next(arriving) == rest
        with pytest.raises(httpx2.RemoteProtocolError):
            next(arriving)


def test_a_websocket_upgrade_gets_426(provider, client):
    response = client.get("/v1/responses", headers={"connection": "Upgrade", "upgrade": "websocket"})
    assert (response.status_code, provider.calls) == (426, [])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("window", [None, 500_000], ids=["unknown", "wrong"])
@pytest.mark.broad
def test_an_overflow_is_cured_and_remembered(provider, format, window, stream, caplog):
    provider.window = 6_000
    with proxy(provider.url, window=window, summarizer="digest") as client:
        for seed in range(2):
            agent = Agent(format, seed, model="my-model", plain=True)
            for _ in range(7):
                response = post(client, agent.run(4), stream=stream)
                assert response.status_code == 200
                assert b"context_length_exceeded" not in response.content
    # An overflow that states no limit does not overrule a window for other conversations.
    assert len(provider.rejected) == (2 if format == "responses" and window else 1)
    assert caplog.text.count("is unknown") == (window is None)


def test_it_resends_only_once(provider, client):
    provider.reply = Raw(400, {"error": {"message": "Input is too long for requested model."}})
    response = post(client, grown("anthropic", 3_000))
    assert (response.status_code, response.json(), len(provider.calls)) == (400, provider.reply.body, 2)


def test_a_signature_that_our_edit_broke_is_cured(provider, client, monkeypatch):
    monkeypatch.setattr("backfold.providers.anthropic.binds_reasoning", lambda model: False)
    agent = Agent("anthropic", model="claude-opus-5-5", plain=True, thinking="adaptive")
    for _ in range(30):
        assert post(client, agent).status_code == 200
        agent.step(sent=provider.calls[-1].body)
    assert len(provider.rejected) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.one_format
def test_a_failed_ladder_gives_the_providers_own_overflow(provider, client, format, stream):
    response = post(client, Agent(format, plain=True).step(calls=HUGE_CALL), stream=stream)
    assert response.status_code == (200 if stream and format == "responses" else 400)
    assert "only tool outputs and pasted text can be shortened" in response.text
    assert Session().observe_error(response.text)
    assert not provider.calls


def test_a_fault_of_ours_forwards_the_original(provider, client, monkeypatch, caplog):
    agent = grown("openai", 5_000)
    monkeypatch.setattr("backfold.core.ladder.climb", lambda *arguments: 1 / 0)
    assert post(client, agent).status_code == 200
    assert provider.calls[0].body == agent.request()
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("path", "page"),
    [
        ("/props", {"default_generation_settings": {"n_ctx": 4096}}),
        (
            "/v1/models",
            {"data": [{"id": "other", "max_model_len": 99}, {"id": "mine", "max_model_len": 4096}]},
        ),
        ("/api/ps", {"models": [{"name": "mine:latest", "context_length": 4096}]}),
        ("/api/v0/models", {"data": [{"id": "mine", "loaded_context_length": 4096}]}),
    ],
)
def test_a_local_server_is_asked_for_its_window(provider, path, page):
    provider.window, provider.routes[path] = 4096, Raw(200, page)
    with proxy(f"{provider.url}/v1", summarizer="digest") as client:
        assert [post(client, grown("openai", 9_000, model="mine")).status_code for _ in range(2)] == [
            200,
            200,
        ]
    assert not provider.rejected
    assert [call.path for call in provider.calls].count(path) == 1


def test_shadow_changes_nothing_and_calls_nobody(provider):
    agent = grown("openai", 5_000)
    with proxy(provider.url, window=6_000, shadow=True) as client:
        assert post(client, agent).headers["x-backfold"].startswith("compressed; shadow")
        assert post(client, agent.step(calls=HUGE_CALL)).headers["x-backfold"].startswith("failed; shadow")
    assert [call.body["messages"] for call in provider.calls] == [agent.messages[:-2], agent.messages]


def test_windows_that_may_not_probe_ask_nobody(provider):
    provider.routes["/props"] = Raw(200, {"default_generation_settings": {"n_ctx": 4096}})
    request = httpx2.Request("POST", provider.url + CHAT)
    with httpx2.Client() as client:

        def find(probe):
            channel = SyncChannel(client.send)
            call = Incoming(request, channel, Route(OPENAI), b"", {}, 0, b"tenant", None, "gpt-oss-20b")
            return finish(Windows(None, lambda: 0, probe=probe).find(call, Config(), None))

        assert (find(probe=False), provider.calls) == (window_of("gpt-oss-20b"), [])
        assert find(probe=True).size == 4096


@pytest.mark.parametrize(("window", "line"), [(None, "is unknown"), (6_000, "summarizer:")])
def test_a_models_name_cannot_break_a_log_line(provider, caplog, window, line):
    provider.reply = "<summary>It read some files.</summary>"
    with caplog.at_level(logging.DEBUG, "backfold"), proxy(provider.url, window=window) as client:
        post(client, grown("openai", 5_000, model="mine\n\x1b[2J"))
    assert line in caplog.text
    assert all(message.isprintable() for message in caplog.messages)


def test_a_named_summarizer_shares_the_upstream_but_never_gives_the_key_to_another(provider):
    with proxy(provider.url, window=6_000, summarizer="anthropic:claude-haiku-4-5") as client:
        post(client, grown("anthropic", 5_000))
    assert [(call.model, KEY in str(call.headers)) for call in summaries(provider)] == [
        ("claude-haiku-4-5", True)
    ]
    with (
        Provider() as other,
        proxy(provider.url, window=6_000, summarizer="openai:m", summarizer_url=f"{other.url}/v1") as client,
    ):
        post(client, grown("openai", 5_000))
    assert {KEY in str(call.headers) for call in other.calls} == {False}


def test_a_summarizer_of_another_provider_with_no_key_degrades_and_says_so(provider, caplog):
    caplog.set_level(logging.DEBUG, "backfold")
    with proxy(provider.url, window=6_000, summarizer="anthropic:claude-haiku-4-5") as client:
        assert post(client, grown("openai", 5_000)).headers["x-backfold"].startswith("degraded")
    assert "needs a key: set ANTHROPIC_API_KEY" in caplog.text


def test_a_login_that_refuses_summaries_degrades_and_the_key_is_not_logged(provider, caplog):
    key = "plainlookingcredential"
    provider.reply = lambda call: Raw(403, {"error": {"message": f"No: {key}"}}) if is_summary(call) else "ok"
    with caplog.at_level(logging.DEBUG, "backfold"), proxy(provider.url, window=6_000) as client:
        assert post(client, grown("anthropic", 5_000), key=key).headers["x-backfold"].startswith("degraded")
    assert CLEARED in text_of(turns(provider)[0].body)
    assert "HTTP 403" in caplog.text
    assert key not in caplog.text


def raw_request(client, body):
    connection = socket.create_connection((client.base_url.host, client.base_url.port), timeout=20)
    head = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {KEY}\r\n"
    head += f"content-length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def test_hanging_up_cancels_the_upstream_call():
    with socket.create_server(("127.0.0.1", 0)) as upstream:
        url = f"http://127.0.0.1:{upstream.getsockname()[1]}"
        with proxy(url, window=6_000) as client:
            caller = raw_request(client, json.dumps(grown("openai", 500).request()).encode())
            with upstream.accept()[0] as call:
                call.settimeout(20)
                assert call.recv(4) == b"POST"
                caller.close()
                while call.recv(1 << 16):
                    pass


def test_hanging_up_spares_the_summary_and_its_wait_delays_nobody(provider):
    entered, gate, agent = threading.Event(), threading.Event(), grown("openai", 5_000)
    provider.script.append(lambda call: (entered.set(), gate.wait(20), "The first summary.")[2])
    with proxy(provider.url, window=6_000) as client:
        with raw_request(client, json.dumps(agent.request()).encode()):
            assert entered.wait(20)
            assert post(client, Agent("openai", 1, plain=True)).status_code == 200
        gate.set()
        settle(client.relay)
        calls = len(summaries(provider))
        post(client, agent)
    assert len(summaries(provider)) == calls
    assert "The first summary." in text_of(turns(provider)[-1].body)


def test_summary_jobs_have_a_limit(provider):
    gate, entered = threading.Event(), threading.Semaphore(0)
    provider.reply = lambda call: (
        (entered.release(), gate.wait(20), "A summary.")[2] if is_summary(call) else "ok"
    )
    with proxy(provider.url, window=6_000, max_summaries=2) as client:
        for seed in range(5):
            assert post(client, grown("openai", 3_700, seed=seed)).headers["x-backfold"].startswith("started")
        assert [entered.acquire(timeout=20) for _ in range(2)] == [True, True]
        assert len(summaries(provider)) == 2
        gate.set()
        settle(client.relay)
    assert len(summaries(provider)) == 5


@pytest.mark.parametrize(
    ("body", "encoding", "status"),
    [
        (lambda: b" " * (65 << 20), "identity", 413),
        (lambda: gzip.compress(bytes(1 << 20), 1) * 500, "gzip", 413),
        (lambda: zstandard.compress(bytes(1 << 20)) * 5_000, "zstd", 413),
        (lambda: b"[" * 100_000, "identity", 400),
        (lambda: b'{"messages": [{"role": "user", "x": %b}]}' % (b"[" * 201 + b"]" * 201), "identity", 400),
    ],
    ids=["large", "gzip", "zstd", "deep", "deep message"],
)
def test_what_is_too_large_or_too_deep_is_refused(provider, client, body, encoding, status):
    response = client.post(CHAT, content=body(), headers={"content-encoding": encoding})
    assert (response.status_code, provider.calls) == (status, [])
    assert ("64 MiB" if status == 413 else "nested too deeply") in response.json()["error"]["message"]


def test_a_token_is_demanded_and_not_forwarded(provider):
    with proxy(provider.url, token="secret") as client:
        assert client.get("/v1/models", headers={"x-backfold-token": "wrong"}).status_code == 401
        assert not provider.calls
        client.get("/v1/models", headers={"x-backfold-token": "secret"})
        client.get("/secret/v1/models")
    assert [(call.path, "secret" in str(call.headers)) for call in provider.calls] == [
        ("/v1/models", False)
    ] * 2


def test_a_request_cannot_choose_its_upstream_and_other_sites_cannot_use_it(provider, client):
    with Provider() as other:
        address = other.url.removeprefix("http://")
        client.get(f"{client.base_url}//{address}/x", headers={"host": address, "x-forwarded-host": address})
    assert (other.calls, provider.calls[0].headers["host"]) == ([], provider.url.removeprefix("http://"))
    assert client.post(CHAT, headers={"origin": "https://example.com"}).status_code == 403
    assert client.post(CHAT, headers={"origin": "http://localhost:3000"}).status_code == 400


def test_an_upstream_that_is_down_gives_502():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with proxy(f"http://127.0.0.1:{unused.getsockname()[1]}", window=6_000) as client:
            response = post(client, Agent("anthropic", plain=True))
    assert (response.status_code, response.json()["error"]["type"]) == (502, "api_error")


def test_gemini_clis_wrapped_requests_are_folded_too(provider, client):
    provider.routes["/v1internal:generateContent"] = Raw(200, {"response": {}})
    inner = {"contents": grown("gemini", 5_000).messages, "session_id": "s"}
    client.post(
        "/v1internal:generateContent", json={"model": "gemini-2.5-pro", "project": "p", "request": inner}
    )
    body = provider.calls[0].body
    assert (set(body), set(body["request"])) == ({"model", "project", "request"}, set(inner))
    assert "<previous_review_summary>" in text_of(body)


def test_an_offered_upgrade_and_a_header_beyond_ascii_do_no_harm(provider, client):
    headers = {b"connection": b"Upgrade", b"upgrade": b"h2c", b"x-title": "Café".encode()}
    response = client.post(CHAT, json=grown("openai", 500).request(), headers=headers)
    assert response.status_code == 200
    with proxy(provider.url, window=6_000) as client:
        response = client.post(CHAT, json=grown("openai", 5_000).request(), headers=headers)
    assert response.headers["x-backfold"].startswith("compressed")


@pytest.mark.parametrize("window", [None, 50_000])
def test_an_overflow_of_a_tiny_request_teaches_nothing(provider, window):
    provider.script.append(refusal := Raw(400, {"error": {"message": "It exceeds the context window."}}))
    with proxy(provider.url, window=window) as client:
        assert post(client, Agent("responses", model="mine", plain=True)).json() == refusal.body
        agent = grown("responses", 5_000, model="mine")
        post(client, agent)
    assert turns(provider)[-1].body == agent.request()


def test_a_local_servers_window_beats_the_table(provider):
    provider.routes["/api/ps"] = Raw(200, {"models": [{"name": "deepseek-r1", "context_length": 4096}]})
    with proxy(provider.url, summarizer="digest") as client:
        post(client, grown("openai", 9_000, model="deepseek-r1"))
    assert turns(provider)[-1].tokens < 4096


def test_shadow_does_not_ask_a_local_server_for_its_window(provider):
    with proxy(provider.url, shadow=True) as client:
        post(client, grown("openai", 100, model="in-house"))
    assert [call.method for call in provider.calls] == ["POST"]


def test_the_sweep_frees_what_only_cycles_hold(provider, monkeypatch):
    class Cycle:
        pass

    monkeypatch.setattr("backfold.relay.proxy._SWEEP_SECONDS", 0.05)
    freed, garbage = threading.Event(), Cycle()
    garbage.itself = garbage
    weakref.finalize(garbage, freed.set)
    gc.disable()
    try:
        del garbage
        with proxy(provider.url):
            assert freed.wait(30)
    finally:
        gc.enable()
