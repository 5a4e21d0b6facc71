"""Bedrock, Vertex and Azure through the proxy and the transport, and what the relay cannot read."""

import json
import logging
from contextlib import contextmanager

import openai
import pytest
from google import genai
from google.oauth2.credentials import Credentials
from support.clouds import TOKEN, Cloud, claude_client, frame, offline
from support.conversations import Agent
from support.fronts import KEY, is_summary, post, proxy, summaries, turns
from support.provider import Provider
from support.users import faithful, prose
from support.views import grown, text_of

import backfold
from backfold import providers
from backfold.providers import GEMINI
from backfold.providers.framing import AWS_FRAMES, Framer

OPUS = "claude-opus-5-5"
ARN = "arn:aws:bedrock:us-east-1:1:application-inference-profile/abc"
DEPLOYMENTS = {"big": "gpt-4o", "small": "gpt-4o-mini"}


@pytest.fixture(autouse=True)
def no_real_cloud(monkeypatch, tmp_path):
    offline(monkeypatch, tmp_path)


@pytest.fixture(params=["proxy", "transport"])
def front(request):
    """Opens one before a provider, and gives the URL and the HTTP client for an SDK."""

    @contextmanager
    def opened(provider, **settings):
        if request.param == "proxy":
            with proxy(provider.url, **settings) as client:
                yield str(client.base_url).rstrip("/"), client
        else:
            with backfold.http_client(**settings) as client:
                yield provider.url, client

    return opened


def reply(call):
    return "<summary>Work was done.</summary>" if is_summary(call) else "ok"


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("cloud", ["Bedrock", "BedrockMantle", "AWS"])
def test_a_signed_request_passes_untouched_with_one_warning(front, cloud, caplog):
    body = grown("anthropic", 9_000).request()
    with Cloud(signed=True) as provider, front(provider, window=5_000) as (url, client):
        headers = {"x-backfold-id": "a", "host": provider.url.removeprefix("http://")}  # both are signed
        sdk = claude_client(cloud, url, http_client=client, default_headers=headers)
        answers = [sdk.messages.with_raw_response.create(**body) for _ in range(3)]
    assert [answer.headers["x-backfold"] for answer in answers] == ["passed"] * 3
    assert [call.body["messages"] for call in provider.calls] == [body["messages"]] * 3
    (warning,) = warnings(caplog)
    assert "BackfoldMiddleware" in warning


@pytest.mark.parametrize(
    ("query", "headers"), [("", {"authorization": "AWS4-HMAC-SHA256 x"}), ("?X-Amz-Signature=0", {})]
)
def test_a_signed_body_is_not_edited_on_either_front(front, provider, query, headers):
    raw = json.dumps(grown("openai", 9_000).request()).encode()
    with front(provider, window=5_000) as (url, client):
        client.post(f"{url}/v1/chat/completions{query}", content=raw, headers=headers)
    assert [call.raw for call in provider.calls] == [raw]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1beta/interactions", '{"input": "Hi."}', "Interactions"),
        ("/v1/projects/p/locations/l/publishers/mistralai/models/m:rawPredict", "{}", "rawPredict"),
        ("/model/amazon.nova-pro-v1:0/invoke", '{"messages": []}', "InvokeModel"),
        ("/v1/messages", '{"messages": [', "not a JSON object"),
        ("/v1/messages", '{"messages": [{"role": "robotN", "content": ""}]}', "messages[0]"),
        ("/v1/messages", '{"prompt": "Hi."}', "no 'messages' field"),
        ("/model/amazon.titan-embed-text-v2:0/invoke", '{"inputText": "Hi."}', None),
        ("/v1/projects/p/locations/l/publishers/anthropic/models/count-tokens:rawPredict", "{}", None),
        ("/v1/embeddings", "{}", None),
    ],
)
@pytest.mark.broad
def test_a_conversation_that_cannot_be_read_gets_one_warning(front, provider, caplog, path, body, words):
    sent = [body.replace("N", letter).encode() for letter in "abc"]
    with front(provider, window=5_000) as (url, client):
        for raw in sent:
            client.post(url + path, content=raw)
    assert [call.raw for call in provider.calls] == sent
    assert [words in warning for warning in warnings(caplog)] == [True] * bool(words)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("cloud", "model"), [("Vertex", f"{OPUS}@20260101"), ("Bedrock", f"us.anthropic.{OPUS}-v1:0")]
)
@pytest.mark.broad
def test_claude_outlives_its_window_with_a_bearer_token(front, cloud, model, stream):
    agent = Agent("anthropic", model=model, plain=True, thinking="adaptive")
    # The provider counts more than backfold's estimate, so only its usage keeps the requests in the window.
    with (
        Cloud(window=9_000, reply=reply, count=lambda text: len(text) // 2) as provider,
        front(provider, window=9_000) as (url, client),
    ):
        sdk = claude_client(
            cloud, url, http_client=client, **{"api_key": TOKEN} if cloud == "Bedrock" else {}
        )
        for _ in range(24):
            answer = sdk.messages.create(**agent.request(), stream=stream)
            assert list(answer)[-1].type == "message_stop" if stream else answer.content[0].text == "ok"
            agent.step(sent=turns(provider)[-1].body)
    assert (provider.rejected, provider.denied) == ([], [])
    assert "Work was done." in text_of(turns(provider)[-1].body)
    assert {(call.model, call.headers["authorization"]) for call in summaries(provider)} == {
        (model, f"Bearer {TOKEN}")
    }


@pytest.mark.parametrize("late", [False, True])
def test_an_overflow_on_bedrock_is_cured_unseen(front, late):
    body = grown("anthropic", 12_000).request() | {"model": ARN}
    with (
        Cloud(window=6_000, reply=reply, late_errors=late) as provider,
        front(provider, window=50_000) as (url, client),
    ):
        events = list(
            claude_client("Bedrock", url, http_client=client, api_key=TOKEN).messages.create(
                **body, stream=True
            )
        )
    assert (events[-1].type, len(provider.rejected)) == ("message_stop", 1)
    assert {call.model for call in provider.calls} == {ARN}


def test_frames_are_read_however_they_are_cut():
    data = frame("event", "chunk", {"bytes": "e30="}) + frame(
        "exception", "validationException", {"message": "No."}
    )
    framer, found = Framer(AWS_FRAMES), []
    for byte in data:
        found += map(json.loads, framer.feed(bytes([byte])))
    assert found == [{}, {"type": "error", "error": {"message": "No."}}]
    with pytest.raises(ValueError, match="not an event stream"):
        list(Framer(AWS_FRAMES).feed(bytes(16)))


@pytest.mark.parametrize("cloud", ["Vertex", "Bedrock"])
def test_another_claude_writes_the_summary_without_the_agents_betas(front, cloud):
    headers = {
        "anthropic-beta": "a-1,oauth-2025-04-20",
        "x-client-request-id": "1",
        "x-claude-code-request-class": "main",
    }
    with (
        Cloud(reply=reply) as provider,
        front(provider, window=5_000, summarizer="anthropic:claude-haiku-4-5") as (url, client),
    ):
        sdk = claude_client(
            cloud, url, http_client=client, **{"api_key": TOKEN} if cloud == "Bedrock" else {}
        )
        sdk.messages.create(**grown("anthropic", 4_500).request(), extra_headers=headers)
    (summary,) = summaries(provider)
    kept = {name: summary.headers[name] for name in headers if name in summary.headers}
    assert summary.model == "claude-haiku-4-5"
    assert kept == ({"anthropic-beta": "oauth-2025-04-20"} if cloud == "Vertex" else {})
    assert "anthropic_beta" not in summary.body


@pytest.mark.parametrize(
    ("base", "resource", "flash"),
    [
        ("/v1/projects/p/locations/l", "endpoints/12", "publishers/google/models/flash"),
        ("/v1/projects/p/locations/l", "publishers/google/models/pro", "publishers/google/models/flash"),
        ("/v1beta", "tunedModels/mine", "models/flash"),
    ],
)
def test_tuned_gemini_models_are_read(base, resource, flash):
    path = f"{base}/{resource}:streamGenerateContent"
    route = providers.route("POST", path)
    assert route.summary_path(path, GEMINI, route.model) == f"{base}/{resource}:generateContent"
    assert route.summary_path(path, GEMINI, "flash") == f"{base}/{flash}:generateContent"


@pytest.mark.parametrize("model", ["gemini-2.5-pro", "projects/p/locations/us-east5/endpoints/12"])
@pytest.mark.broad
def test_gemini_on_vertex_keeps_its_fold_under_the_next_token(front, model):
    history = [{"role": "user", "parts": [{"text": "Start."}]}]
    with Cloud(reply=faithful) as provider, front(provider, window=6_000) as (url, client):

        def ask(token):
            options = {"base_url": url, "httpx_client": client}
            where = {"vertexai": True, "project": "p", "location": "us-east5"}
            sdks.append(genai.Client(**where, credentials=Credentials(token), http_options=options))
            answer = "".join(
                chunk.text or ""
                for chunk in sdks[-1].models.generate_content_stream(model=model, contents=history)
            )
            history.append({"role": "model", "parts": [{"text": answer}]})
            history.append({"role": "user", "parts": [{"text": prose(300, len(history))}]})
            return turns(provider)[-1].body["contents"]

        sdks = []  # one that is collected may close the shared client
        while "previous_review_summary" not in text_of(before := ask("ya29.a")):
            pass
        paid = len(summaries(provider))
        assert ask("ya29.b")[: len(before)] == before
    assert (len(summaries(provider)), provider.rejected) == (paid, [])


def azure(url, client, dated):
    if dated:
        return openai.AzureOpenAI(
            azure_endpoint=url, api_version="2025-04-01", api_key=KEY, http_client=client
        )
    return openai.OpenAI(base_url=f"{url}/openai/v1", api_key=KEY, http_client=client)


@pytest.mark.parametrize("dated", [True, False], ids=["dated", "v1"])
@pytest.mark.parametrize("summarizer", [None, "openai:small", "responses:small"])
@pytest.mark.parametrize("format", ["openai", "responses"])
@pytest.mark.broad
def test_azure_summaries_go_to_the_named_deployment(front, format, summarizer, dated):
    body = grown(format, 4_500).request() | {"model": "big"}
    with (
        Cloud(deployments=DEPLOYMENTS, reply=reply) as provider,
        front(provider, window=5_000, summarizer=summarizer) as (url, client),
    ):
        sdk = azure(url, client, dated)
        (sdk.responses if format == "responses" else sdk.chat.completions).create(**body)
    assert {call.model for call in summaries(provider)} == {"gpt-4o-mini" if summarizer else "gpt-4o"}
    assert ([call.model for call in turns(provider)], provider.denied) == (["gpt-4o"], [])


def test_a_summarizers_base_url_may_have_a_query():
    with Cloud(deployments=DEPLOYMENTS, reply=reply) as provider:
        url = f"{provider.url}/openai/deployments/small/?api-version=2025-04-01"
        summarizer = backfold.ModelSummarizer(
            "openai:small", base_url=url, api_key="", headers={"api-key": KEY}
        )
        with backfold.Session(window=5_000, summarizer=summarizer) as session:
            view = session.prepare(grown("openai", 4_500).request())
    assert "Work was done." in text_of(view.request)
    assert {call.query for call in provider.arrived} == {"api-version=2025-04-01"}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", ["prod", "gpt-4.1"])
@pytest.mark.broad
def test_a_deployments_window_is_that_of_the_model_that_answers(front, name, stream):
    with (
        Cloud(deployments={name: "gpt-4"}, window=8_192) as provider,
        front(provider, summarizer="digest") as (url, client),
    ):
        create = azure(url, client, True).chat.completions.create
        for tokens in (500, 12_000):
            list(create(**grown("openai", tokens).request() | {"model": name}, stream=stream))
    assert not provider.rejected
    assert "previous_review_summary" in text_of(turns(provider)[-1].body)


@pytest.mark.parametrize("cause", ["fault", "unknown window", "shadow"])
@pytest.mark.broad
def test_thinking_made_over_a_fold_is_dropped_when_the_original_goes_out(monkeypatch, cause):
    agent = Agent("anthropic", model=OPUS, plain=True, thinking="adaptive")
    with Provider() as provider:
        with proxy(provider.url, window=6_000, summarizer="digest") as client:
            for _ in range(24):
                post(client, agent)
                agent.step(sent=provider.calls[-1].body)
        monkeypatch.setattr("backfold.core.ladder.climb", lambda *arguments: 1 / 0)
        if cause == "unknown window":
            monkeypatch.setattr("backfold.relay.windows.window_of", lambda *arguments: None)
            monkeypatch.setattr("backfold.relay.windows.nearest", lambda model: None)
        with proxy(provider.url, shadow=cause == "shadow") as client:
            response = post(client, agent)
    assert (response.status_code, len(provider.rejected)) == (400 if cause == "shadow" else 200, 1)
    assert len(provider.calls[-1].body["messages"]) == len(agent.messages)


def test_thinking_made_over_a_fold_is_dropped_once_after_a_new_key(provider):
    agent = Agent("anthropic", model=OPUS, plain=True, thinking="adaptive")

    def turn(client, key):
        response = client.post("/v1/messages", json=agent.request(), headers={"x-api-key": key})
        agent.step(sent=provider.calls[-1].body)
        return response

    with proxy(provider.url, window=6_000, summarizer="digest") as client:
        for _ in range(24):
            turn(client, "old")
    with proxy(provider.url, window=100_000, summarizer="digest") as client:
        assert [turn(client, "new").status_code for _ in range(3)] == [200] * 3
    assert len(provider.rejected) == 1
