"""Every call of backfold's own keeps what the request says about where its text may go and be kept."""

import json

import anthropic
import httpx
import httpx2
import openai
import pytest
from google.genai import types
from support.bedrock import Bedrock, client_of
from support.clouds import Cloud, claude_client, offline
from support.fronts import KEY, is_summary, proxy, summaries, turns
from support.ollama_server import Ollama
from support.provider import Provider, Raw, path_for
from support.views import grown

import backfold
from backfold.integrations.anthropic import BackfoldMiddleware
from backfold.integrations.boto3 import attach
from backfold.integrations.ollama import BackfoldTransport
from backfold.providers.inheritance import inherited

GATEWAYS = {"provider": {"only": ["a"], "zdr": True}, "made_up_residency": ["eu"], "no-log": True}
RULES = {
    "openai": GATEWAYS | {"store": False, "prompt_cache_retention": "in_memory", "user": "ann"},
    "responses": GATEWAYS | {"store": True, "storage_routing": {"routing_key": "eu"}},
    "anthropic": GATEWAYS | {"inference_geo": "us", "metadata": {"user_id": "ann"}},
    "gemini": GATEWAYS | {"store": False, "cacheControl": {"mode": "OFF"}, "labels": {"team": "a"}},
}
HEADERS = {"x-gateway-log": "off"}
OTHER = {
    "openai": "gpt-5-mini",
    "responses": "gpt-5-mini",
    "anthropic": "claude-haiku-4-5",
    "gemini": "gemini-2.5-flash",
}


def reply(call):
    return "<summary>Work was done.</summary>" if is_summary(call) else "ok"


@pytest.fixture
def provider(monkeypatch, tmp_path):
    offline(monkeypatch, tmp_path)
    with Provider(reply=reply) as provider:
        yield provider
        assert provider.rejected == []


def send(client, agent, url="", headers=HEADERS, **fields):
    path = path_for(agent.format, agent.model)
    body = json.dumps(agent.request() | RULES[agent.format] | fields)
    headers = headers | {"authorization": f"Bearer {KEY}"}
    return client.post(f"{url}{path}?region=eu", content=body, headers=headers)


def assert_kept(calls, rules, query="region=eu"):
    assert calls
    for call in calls:
        assert {name: call.body.get(name) for name in rules} == rules
        assert call.headers["x-gateway-log"] == "off" and query in call.query


def base_url(provider, format):
    return provider.url + ("/v1" if format in ("openai", "responses") else "")


@pytest.mark.parametrize("summarizer", ["own", "named", "with a URL"])
@pytest.mark.broad
def test_through_the_proxy_each_chunk_and_retry_keeps_them(provider, format, summarizer):
    provider.script.append(Raw(429, {}, {"retry-after-ms": "1"}))
    settings = {} if summarizer == "own" else {"summarizer": f"{format}:{OTHER[format]}"}
    if summarizer == "with a URL":
        settings["summarizer_url"] = base_url(provider, format)
    with proxy(provider.url, window=6_000, **settings) as client:
        assert send(client, grown(format, 15_000)).headers["x-backfold"].startswith("compressed")
    assert len(summaries(provider)) > (2 if summarizer == "own" else 1)
    assert_kept(summaries(provider), RULES[format])
    assert not any(call.body.get("tools") for call in summaries(provider))
    assert {KEY in str(call.headers) for call in summaries(provider)} == {summarizer != "with a URL"}


@pytest.mark.parametrize(("format", "other"), [("responses", "openai"), ("anthropic", "openai")])
def test_a_summarizer_in_another_format_at_the_same_gateway_keeps_them(provider, format, other):
    summarizer = backfold.ModelSummarizer(f"{other}:m", base_url=f"{provider.url}/v1")
    with backfold.http_client(window=6_000, summarizer=summarizer) as client:
        send(client, grown(format, 5_500), provider.url)
    assert_kept(summaries(provider), GATEWAYS)


def test_a_summarizer_at_another_server_gets_nothing_of_the_request(provider):
    with Provider(reply=reply) as other:
        settings = {"summarizer": "openai:m", "summarizer_url": f"{other.url}/v1"}
        with proxy(provider.url, window=6_000, **settings) as client:
            send(client, grown("openai", 5_500))
    call = other.calls[0]
    assert (call.body.keys(), call.query) == ({"model", "messages", "max_tokens"}, "")
    assert "x-gateway-log" not in call.headers


def test_a_refused_rule_fails_the_summary_but_a_refused_tier_is_left_out(provider):
    def picky(call):
        for name in ("service_tier", "inference_geo"):
            if is_summary(call) and name in call.body:
                return Raw(400, {"error": {"message": f"This model does not support {name}."}})
        return reply(call)

    provider.reply = picky
    with proxy(provider.url, window=6_000, summarizer="anthropic:claude-haiku-4-5") as client:
        response = send(client, grown("anthropic", 5_000), service_tier="auto")
    assert response.headers["x-backfold"].startswith("degraded")
    sent = [(call.body.get("service_tier"), call.body["inference_geo"]) for call in summaries(provider)]
    assert sent == [("auto", "us"), (None, "us")]


def test_another_claude_gets_the_betas_that_an_unknown_field_may_need(provider):
    with proxy(provider.url, window=6_000, summarizer="anthropic:claude-haiku-4-5") as client:
        send(
            client, grown("anthropic", 5_000), headers={"anthropic-beta": "context-1m-2025-08-07,residency-1"}
        )
    assert summaries(provider)[0].headers["anthropic-beta"] == "residency-1"


@pytest.mark.parametrize("host", ["127.0.0.1", "gateway.example"])
def test_a_question_about_the_window_keeps_the_headers_and_the_query(host):
    asked = []

    def answer(request):
        asked.append(request)
        return httpx2.Response(404, json={})

    with backfold.http_client(transport=httpx2.MockTransport(answer)) as client:
        send(client, grown("openai", 500, model="unlisted"), f"http://{host}")
    questions = [request for request in asked if request.method == "GET"]
    assert {(one.headers.get("x-gateway-log"), one.url.query) for one in questions} == {("off", b"region=eu")}


@pytest.mark.parametrize("kind", ["transcript", "appended"])
@pytest.mark.parametrize("format", ["openai", "responses", "anthropic"])
def test_a_session_reads_them_from_an_sdks_arguments(provider, format, kind):
    agent = grown(format, 5_000, cache=True)
    arguments = {
        "extra_body": RULES[format],
        "extra_headers": HEADERS | {"Authorization": f"Bearer {KEY}"},
        "extra_query": {"region": "eu", "api-key": KEY},
        "service_tier": openai.omit,
        "timeout": 5,
    } | ({"workspace_id": "w", "betas": ["a-1"]} if format == "anthropic" else {})
    summarizer = backfold.ModelSummarizer(f"{format}:{agent.model}", base_url=base_url(provider, format))
    with backfold.Session(window=50_000, summarizer=summarizer) as session:
        if kind == "appended":
            session.prepare(agent.request() | arguments)
        session.compress(agent.step().request() | arguments)
    assert_kept(summaries(provider, kind), RULES[format])
    (call,) = provider.calls
    assert call.body.keys().isdisjoint(arguments) and KEY not in repr(call)
    if format == "anthropic":
        assert (call.headers["anthropic-workspace-id"], call.headers["anthropic-beta"]) == ("w", "a-1")


@pytest.mark.parametrize("kind", ["transcript", "appended"])
def test_a_session_reads_them_from_geminis_config(provider, kind):
    agent = grown("gemini", 5_000)
    config = types.GenerateContentConfig(
        store=False,
        temperature=0.5,
        routing_config={"manual_mode": {"model_name": "m"}},
        http_options={"headers": HEADERS, "extra_body": GATEWAYS},
    )
    summarizer = backfold.ModelSummarizer(f"gemini:{agent.model}", base_url=provider.url)
    with backfold.Session(window=50_000, summarizer=summarizer) as session:
        if kind == "appended":
            session.prepare({"model": agent.model, "contents": agent.messages, "config": config})
        session.compress({"model": agent.model, "contents": agent.step().messages, "config": config})
    assert_kept(summaries(provider, kind), GATEWAYS | {"store": False}, query="")
    sent = provider.calls[0].body["generationConfig"]
    assert "routing_config" in sent and ("temperature" in sent) == (kind == "appended")


def test_a_summarizers_params_can_remove_one(provider):
    summarizer = backfold.ModelSummarizer(
        "openai:m", base_url=f"{provider.url}/v1", params={"provider": None}
    )
    with backfold.Session(window=50_000, summarizer=summarizer) as session:
        session.compress(grown("openai", 5_000).request() | RULES["openai"])
    assert "provider" not in provider.calls[0].body and provider.calls[0].body["store"] is False


@pytest.mark.parametrize("summarizer", [None, "anthropic:claude-haiku-4-5"])
@pytest.mark.parametrize("cloud", ["", "Bedrock", "Vertex"])
def test_through_the_middleware(provider, cloud, summarizer):
    middleware = [BackfoldMiddleware(window=6_000, summarizer=summarizer)]
    with Cloud(reply=reply, signed=cloud == "Bedrock") as provider:
        if cloud:
            sdk = claude_client(cloud, provider.url, middleware=middleware)
        else:
            sdk = anthropic.Anthropic(base_url=provider.url, api_key=KEY, middleware=middleware)
        extra = {"extra_body": RULES["anthropic"], "extra_headers": HEADERS, "extra_query": {"region": "eu"}}
        sdk.messages.create(**grown("anthropic", 5_000).request(), **extra)
    assert_kept([call for call in provider.arrived if is_summary(call)], RULES["anthropic"])
    assert (provider.denied, provider.rejected) == ([], [])


@pytest.mark.parametrize("summarizer", [None, "converse:us.amazon.nova-lite-v1:0"])
def test_through_boto3(provider, summarizer):
    rules = {"serviceTier": {"type": "flex"}, "requestMetadata": {"team": "a"}, "projectIdentifier": "p"}
    own_fields = {"additionalModelRequestFields": {"inference_geo": "us", "top_k": 5}}
    with Bedrock(reply=reply) as bedrock:
        client = attach(client_of(bedrock.url), window=6_000, summarizer=summarizer)
        client.converse(**grown("converse", 5_000).request() | rules | own_fields)
    (call,) = summaries(bedrock)
    assert rules.items() <= call.body.items() and bedrock.rejected == []
    assert call.body["additionalModelRequestFields"] == {"inference_geo": "us"}


def test_through_ollamas_transport_the_call_that_loads_the_model_keeps_them_too():
    with Ollama(reply=reply) as server, httpx.Client(transport=BackfoldTransport()) as client:
        body = grown("ollama", 5_000).request() | GATEWAYS | {"options": {"num_ctx": 6_000}, "stream": False}
        client.post(f"{server.url}/api/chat?region=eu", json=body, headers=HEADERS)
    posts = [call for call in server.calls if call.method == "POST"]
    assert len(posts) > len(summaries(server)) > 0 and turns(server)
    assert_kept(posts, GATEWAYS)


def test_what_shapes_the_prompt_or_the_answer_is_left_out_at_any_depth():
    request = {
        "reasoning_effort": "high",
        "cache_control": {"type": "ephemeral"},
        "plugins": [{"id": "web"}, {"id": "file-parser", "enabled": False}],
        "prompt_cache_options": {"prewarm": True, "mode": "explicit"},
        "generation_config": {"responseMimeType": "application/json", "top_k": 3},
        "extra_body": {"min_p": 0.1, "reasoning_retention": "none"},
    }
    assert inherited(request) == {
        "plugins": [{"id": "file-parser", "enabled": False}],
        "prompt_cache_options": {"mode": "explicit"},
        "extra_body": {"reasoning_retention": "none"},
    }
