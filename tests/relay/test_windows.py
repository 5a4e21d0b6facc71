"""Windows that the table lacks, and folding before a client compacts by itself."""

import json
import logging

import httpx2
import pytest
from support.conversations import Agent
from support.fronts import KEY, post, proxy, turns
from support.provider import Provider, Raw, path_for
from support.views import grown

import backfold
from backfold.clients import client_of, usual_limits
from backfold.providers.models import Window
from backfold.relay.settings import read_toml, settings_from

NEW = "claude-opus-99"
CLAUDE = {"user-agent": "claude-cli/2.1.358 (external, cli)"}
CODEX = {"user-agent": "codex_exec/0.177.3 (Debian 12.0.0; x86_64)"}
GEMINI = {"user-agent": "GeminiCLI/0.72.0/gemini-2.5-pro (linux; x64; terminal)"}


@pytest.fixture
def provider():
    with Provider(reply="<summary>It read on.</summary>") as provider:
        yield provider


def outcome(response):
    assert response.status_code == 200
    return response.headers["x-backfold"].partition(";")[0]


def asked(provider):
    return [call for call in provider.calls if call.method == "GET"]


@pytest.mark.parametrize(
    ("headers", "model", "point"),
    [
        (CLAUDE, "claude-opus-5-6", 367_000),
        (CLAUDE, "claude-opus-4-7", 367_000),
        (CLAUDE, "claude-sonnet-4-6", 167_000),
        (CLAUDE, "claude-opus-4-20250514", 167_000),
        (CLAUDE | {"anthropic-beta": "a,context-1m-2025-08-07"}, "claude-sonnet-4-6", 367_000),
        (CODEX, "gpt-6.3-astra", 244_800),
        ({"user-agent": "an-editor/1", "x-codex-window-id": "a:0"}, "m", 244_800),
        (GEMINI, "gemini-2.5-pro", 524_288),
    ],
)
def test_a_client_is_recognised_with_its_usual_limit(headers, model, point):
    assert usual_limits()[client_of(headers)](model, headers).compacts_at == point


def test_only_a_recognised_client_is_folded_far_below_the_window(provider, caplog):
    caplog.set_level(logging.INFO, "backfold")
    agent = grown("responses", 0, model="gpt-5.4").run(28, output_chars=30_000)
    with proxy(provider.url, summarizer="digest") as client:
        assert outcome(post(client, agent, "sk-another")) == "unchanged"
        client.headers.update(CODEX)
        assert outcome(post(client, agent)) == "compressed"
    whole, view = (call.tokens for call in turns(provider))
    assert view < 0.4 * 244_800 < 0.8 * 244_800 < whole
    assert caplog.text.count("Codex compacts by itself at 244,800") == 1


@pytest.mark.parametrize("where", ["output", "paste", "opening"])
@pytest.mark.broad
def test_nothing_is_shortened_or_refused_for_passing_the_clients_limit(provider, format, where):
    large, agent = "word " * 20_000, Agent(format, plain=True)
    if where == "opening":
        agent.messages[-1] = {"role": "user"} | (
            {"parts": [{"text": large}]} if format == "gemini" else {"content": large}
        )
    agent.step(**{"output": {"output_chars": 100_000}, "paste": {"say": large}, "opening": {}}[where])
    with proxy(provider.url, window=100_000, compacts_at=6_000) as client:
        assert outcome(post(client, agent)) == "unchanged"
    assert provider.calls[-1].tokens > 20_000


@pytest.mark.broad
def test_a_long_conversation_stays_under_the_clients_limit(provider, format):
    agent = Agent(format, plain=True)
    with proxy(provider.url, window=1_000_000, compacts_at=8_000, summarizer="digest") as client:
        outcomes = {outcome(post(client, agent.run(2))) for _ in range(30)}
    assert "compressed" in outcomes and max(call.tokens for call in turns(provider)) < 8_000


def test_the_file_sets_a_clients_limit_for_all_models_or_for_some():
    settings = settings_from(read_toml("compacts_at = 9000\n[models.a]\ncompacts_at = 5000"), {})
    assert [settings.of(model).compacts_at for model in "ab"] == [5_000, 9_000]


@pytest.mark.parametrize(
    ("format", "model", "path", "page"),
    [
        ("anthropic", NEW, f"/v1/models/{NEW}", {"id": NEW, "max_input_tokens": 6_000}),
        ("gemini", "gemini-new", "/v1beta/models/gemini-new", {"inputTokenLimit": 6_000}),
        ("responses", "gpt-99", "/v1/models/gpt-99", {"context_window": 6_000}),
        ("openai", "a/gpt-99", "/v1/models", {"data": [{"id": "a/gpt-99", "context_length": 6_000}]}),
    ],
)
def test_the_models_route_is_asked_once_for_each_caller(provider, caplog, format, model, path, page):
    caplog.set_level(logging.WARNING, "backfold")
    provider.window, provider.routes[path] = 6_000, Raw(200, page)
    with proxy(provider.url, summarizer="digest") as client:
        outcomes = [
            outcome(post(client, grown(format, 9_000, model=model), key)) for key in (KEY, KEY, "sk-b")
        ]
    assert (outcomes, provider.rejected, caplog.messages) == (
        ["compressed", "rewritten", "compressed"],
        [],
        [],
    )
    keys = [call.headers["authorization"] for call in asked(provider) if call.path == path]
    assert keys == [f"Bearer {KEY}", "Bearer sk-b"]


def through_a_mock(url, body, headers, page):
    """The questions that a hosted upstream gets. The mock transport opens no connection."""
    seen = []

    def answer(request):
        seen.append(request)
        return page(request) if request.method == "GET" else httpx2.Response(200, json={})

    with backfold.http_client(transport=httpx2.MockTransport(answer), follow_redirects=True) as client:
        assert client.post(url, content=json.dumps(body), headers=headers).status_code == 200
    return [request for request in seen if request.method == "GET"]


def test_the_question_goes_to_the_callers_upstream_and_follows_no_redirect(caplog):
    headers = {"x-api-key": KEY, "anthropic-version": "2023-06-01", "x-claude-code-session-id": "s"}
    body = grown("anthropic", 500, model=NEW).request()
    moved = httpx2.Response(307, headers={"location": "https://other.example/"})
    own, every = through_a_mock("https://a.example/x/v1/messages?beta=true", body, headers, lambda _: moved)
    assert (own.url, every.url) == (f"https://a.example/x/v1/models/{NEW}", "https://a.example/x/v1/models")
    assert [own.headers.get(name) for name in headers] == [KEY, "2023-06-01", "s"]
    assert "as for claude-opus-" in caplog.text and KEY not in caplog.text


def test_a_key_in_the_query_goes_along_and_a_route_that_hangs_stops_nothing():
    def hang(request):
        raise httpx2.ReadTimeout("")

    url = f"https://a.example{path_for('gemini', 'gemini-99', stream=True)}&key={KEY}"
    (question,) = through_a_mock(url, grown("gemini", 500).request(), {}, hang)
    assert question.url == f"https://a.example/v1beta/models/gemini-99?key={KEY}"


@pytest.mark.parametrize("model", ["..", "a/../../keys", "a?b#c", "a\r\nb", "\ud800", "", "gpt-4o"])
def test_a_models_name_cannot_choose_the_path(model):
    body = grown("openai", 500).request() | {"model": model}
    questions = through_a_mock(
        "https://a.example/v1/chat/completions", body, {}, lambda _: httpx2.Response(404)
    )
    expected = [b"/v1/models/a%3Fb%23c", b"/v1/models"] if "?" in model else []
    assert [question.url.raw_path for question in questions] == expected


@pytest.mark.one_format
def test_the_familys_window_is_assumed_and_an_overflow_lowers_it_for_all(provider, caplog, format):
    provider.window = 5_000
    with proxy(provider.url, summarizer="digest") as client:
        for seed in range(3):
            assert outcome(post(client, grown(format, 15_000, seed=seed, model=NEW))) == "compressed"
    assert (len(provider.rejected), caplog.text.count("as for claude-opus-")) == (1, 1)


def test_a_learned_window_is_not_asked_for_again(provider, monkeypatch):
    monkeypatch.setattr("backfold.relay.windows._ASK_AGAIN", 0)
    provider.window = 6_000
    with proxy(provider.url, summarizer="digest") as client:
        post(client, grown("openai", 9_000, model="mine"))
        provider.routes["/props"] = Raw(200, {"default_generation_settings": {"n_ctx": 99_000}})
        assert outcome(post(client, grown("openai", 9_000, seed=1, model="mine"))) == "compressed"
    assert len(provider.rejected) == 1


@pytest.fixture
def too_low(monkeypatch):
    monkeypatch.setattr("backfold.relay.windows.nearest", lambda model: Window(4_000, 4_000, 0, "small"))

    def agent(words):
        agent = Agent("anthropic", model=NEW, plain=True)
        agent.messages[0] = {"role": "user", "content": "word " * words}
        return agent

    return agent


def test_an_assumption_refuses_nothing_and_is_dropped_once_the_provider_takes_more(provider, too_low, caplog):
    with proxy(provider.url, summarizer="digest") as client:
        post(client, too_low(9_000))
        assert outcome(post(client, grown("anthropic", 6_000, model=NEW))) == "passed"
    assert len(turns(provider)) == 2 and "is unknown" in caplog.text


def test_an_overflow_raises_an_assumed_window(provider, too_low):
    provider.window = 20_000
    with proxy(provider.url, summarizer="digest") as client:
        assert post(client, too_low(30_000)).status_code == 400
        outcomes = [
            outcome(post(client, grown("anthropic", size, seed=size, model=NEW))) for size in (6_000, 19_000)
        ]
    assert outcomes == ["unchanged", "compressed"]


def test_a_model_with_no_family_gets_its_clients_window(provider, caplog):
    with proxy(provider.url, summarizer="digest") as client:
        client.relay.windows.rules = {"Codex": lambda model, headers: Window(9_000, 9_000, 6_000)}
        client.headers.update(CODEX)
        assert outcome(post(client, grown("responses", 5_500, model="mine"))) == "compressed"
    assert "Assuming 9,000 tokens, as for Codex" in caplog.text


def test_a_history_that_the_server_holds_is_said_once(provider, caplog):
    agent = grown("responses", 500)
    with proxy(provider.url, window=6_000) as client:
        for _ in range(2):
            post(client, agent, request=agent.request() | {"previous_response_id": "resp_1"})
    assert caplog.text.count("the server holds its history") == 1
