"""The official SDKs through both fronts, against a provider that rejects what the real ones do."""

import asyncio
import inspect
import threading
from contextlib import ExitStack

import httpx2
import openai
import pytest
from support.conversations import Agent
from support.fronts import KEY, is_summary, proxy, sdk_call, settle, summaries, turns
from support.provider import Provider
from support.views import grown, text_of

import backfold

MODELS = {"anthropic": "claude-opus-5-5", "gemini": "gemini-3-pro-preview", "responses": "gpt-5"}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("front", ["proxy", "transport"])
@pytest.mark.broad
def test_an_agent_outlives_its_window(format, front, is_async, stream):
    thinking = "adaptive" if format == "anthropic" else format == "responses"
    agent = Agent(format, model=MODELS.get(format), plain=True, thinking=thinking).step(say="Never push.")

    async def main(provider, stack):
        if front == "proxy":
            url, client = str(stack.enter_context(proxy(provider.url, window=5_000)).base_url), None
        else:
            url = provider.url
            client = (backfold.async_http_client if is_async else backfold.http_client)(window=5_000)
        call = sdk_call(format, url, client, is_async=is_async)
        for _ in range(24):
            answer = call(agent.request(), stream)
            answer = await answer if inspect.isawaitable(answer) else answer
            if stream:
                answer = [event async for event in answer] if is_async else list(answer)
            assert "§" in repr(answer)
            agent.step(sent=turns(provider)[-1].body | {"model": agent.model})
        if client:
            await client.aclose() if is_async else client.close()

    def reply(call):
        return "<summary>Work was done.</summary>" if is_summary(call) else "§"

    with Provider(window=5_000, reply=reply) as provider, ExitStack() as stack:
        asyncio.run(main(provider, stack))
    assert not provider.rejected
    assert all(text in text_of(turns(provider)[-1].body) for text in ("Work was done.", "Never push."))
    assert all(KEY in str(call.headers) and call.model == agent.model for call in summaries(provider))


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_an_overflow_after_a_status_of_200_is_cured_unseen(is_async):
    async def main(provider):
        client = (backfold.async_http_client if is_async else backfold.http_client)(summarizer="digest")
        answer = sdk_call("responses", provider.url, client, is_async=is_async)(
            grown("responses", 8_000).request(), True
        )
        return [event async for event in await answer] if is_async else list(answer)

    with Provider(window=6_000) as provider:
        kinds = [event.type for event in asyncio.run(main(provider))]
    assert (kinds.count("response.created"), kinds[-1], len(provider.calls)) == (1, "response.completed", 2)


def test_a_failed_ladder_is_the_sdks_own_error():
    with Provider() as provider, pytest.raises(openai.BadRequestError, match="leave no room") as raised:
        client = openai.OpenAI(
            api_key=KEY, base_url=f"{provider.url}/v1", http_client=backfold.http_client(window=100)
        )
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": "word " * 500}])
    assert raised.value.code == "context_length_exceeded"


def test_summaries_go_through_the_callers_own_transport():
    seen, events = [], []

    def handler(request):
        seen.append(request)
        return httpx2.Response(200, json={"choices": [{"message": {"content": "A summary."}}]})

    options = {"window": 5_000, "on_event": events.append, "transport": httpx2.MockTransport(handler)}
    with backfold.http_client(**options) as client:
        url = "http://127.0.0.1:9/openai/deployments/d/chat/completions?api-version=1"
        response = client.post(url, json=grown("openai", 4_100).request(), headers={"api-key": KEY})
    assert response.json()["choices"]
    assert {(str(request.url), request.headers["api-key"]) for request in seen} == {(url, KEY)}
    assert b"A summary." in seen[-1].content
    assert [event.kind for event in events] == ["started", "compressed"]


@pytest.mark.parametrize("hooks", [[], [httpx2.Response.read]])
def test_raw_responses_and_hooks_that_read_them(hooks):
    client = backfold.http_client(window=50_000, summarizer="digest", event_hooks={"response": hooks})
    with Provider(window=6_000) as provider:
        sdk = openai.OpenAI(api_key=KEY, base_url=f"{provider.url}/v1", http_client=client, timeout=20)
        raw = sdk.chat.completions.with_raw_response.create(**grown("openai", 8_000).request())
    assert (raw.parse().choices[0].message.content, len(provider.rejected)) == ("ok", 1)
    assert raw.elapsed.total_seconds() > 0


def test_a_loop_that_closes_under_a_summary_does_not_count_for_the_breaker():
    gate, events, agent = threading.Event(), [], grown("openai", 3_100)
    policy = backfold.Policy(max_failures=1)
    client = backfold.async_http_client(
        window=5_000, policy=policy, on_event=events.append, limits=httpx2.Limits(max_keepalive_connections=0)
    )
    with Provider(reply=lambda call: (not is_summary(call) or gate.wait(20)) and "Fine.") as provider:
        asyncio.run(client.post(f"{provider.url}/v1/chat/completions", json=agent.request()))
        settle(client._relay)  # noqa: SLF001
        gate.set()
        asyncio.run(client.post(f"{provider.url}/v1/chat/completions", json=agent.run(3).request()))
    assert [event.reason for event in events[:2]] == ["soft", "cancelled"]
    assert events[-1].kind == "compressed"


def test_an_empty_store_url_means_no_store():
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, json={}))
    body = {"model": "m", "messages": [{"role": "user", "content": "Hello."}]}
    with backfold.http_client(window=6_000, store="", transport=transport) as client:
        response = client.post("http://127.0.0.1/v1/chat/completions", json=body)
    assert response.headers["x-backfold"].startswith("unchanged")
