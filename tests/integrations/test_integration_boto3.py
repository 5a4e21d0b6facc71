"""Converse through real boto3 and aioboto3 clients, and through the proxy, to a Bedrock that checks them."""

import asyncio
import base64
import copy
import json
import threading
from contextlib import closing
from functools import partial

import boto3
import pytest
import uvicorn
from botocore.exceptions import EventStreamError, ParamValidationError
from support import sigv4
from support.bedrock import API_KEY, CREDENTIALS, FRAMED, Bedrock, client_of, said, self_signed
from support.clouds import frame, offline
from support.conversations import Agent
from support.dialects import PNG
from support.fronts import is_summary, proxy, settle, summaries, turns
from support.provider import Raw, Reply
from support.views import CLEARED, grown, kinds, memory_of, text_of

import backfold
from backfold.integrations.boto3 import attach

ARN = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/abc123"
SUMMARY = "Work was done."
methods = pytest.mark.parametrize("method", ["converse", "converse_stream"])


@pytest.fixture(autouse=True)
def no_real_cloud(monkeypatch, tmp_path):
    offline(monkeypatch, tmp_path)


def reply(call):
    return f"<summary>{SUMMARY}</summary>" if is_summary(call) else "ok"


@pytest.fixture
def bedrock():
    with Bedrock(window=8_000, reply=reply) as provider:
        yield provider


@pytest.fixture
def keyed_client(monkeypatch, tmp_path):
    """A client with an API key. botocore sends one only over HTTPS, so proxies get a certificate."""
    certificate = self_signed(tmp_path / "loopback.pem")
    monkeypatch.setattr(uvicorn, "Config", partial(uvicorn.Config, ssl_certfile=certificate))
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", API_KEY)
    return lambda front: boto3.Session().client(
        "bedrock-runtime",
        sigv4.REGION,
        endpoint_url=f"https://127.0.0.1:{front.base_url.port}",
        verify=certificate,
    )


def outcome(response):
    return response["ResponseMetadata"]["HTTPHeaders"]["x-backfold"]


@methods
@pytest.mark.parametrize("model", ["global.anthropic.claude-opus-5-5", "us.meta.llama3-3-70b-instruct-v1:0"])
@pytest.mark.broad
def test_a_long_run_is_folded_before_it_is_signed(bedrock, method, model):
    agent = Agent("converse", model=model, plain=True, cache=True, thinking="claude" in model and "adaptive")
    with backfold.Sessions(window=8_000) as sessions:
        client = attach(client_of(bedrock.url), sessions=sessions)
        for _ in range(32):
            request = agent.request()
            before = copy.deepcopy(request)
            assert said(getattr(client, method)(**request)) == "ok"
            assert request == before
            agent.step(sent=turns(bedrock)[-1].body | {"modelId": model})
            assert sessions.drain(20)
    assert (bedrock.denied, bedrock.rejected) == ([], [])
    assert SUMMARY in text_of(turns(bedrock)[-1].body)
    # Only Claude's summaries can be read from its cache.
    expected = "appended" if "claude" in model else "transcript"
    assert {(call.summary, call.model) for call in summaries(bedrock)} == {(expected, model)}


@methods
def test_usage_anchors_the_count(bedrock, method):
    bedrock.count = lambda text: len(text) // 2
    client, request = attach(client_of(bedrock.url), window=8_000), grown("converse", 1_500).request()
    said(getattr(client, method)(**request))
    assert f"tokens={bedrock.calls[-1].tokens};" in outcome(client.converse(**request))


@pytest.mark.parametrize(
    ("method", "late"), [("converse", False), ("converse_stream", False), ("converse_stream", True)]
)
def test_an_overflow_is_resent_even_under_an_unknown_arn(bedrock, method, late):
    bedrock.late_errors, client = late, attach(client_of(bedrock.url))
    request = grown("converse", 13_000).request() | {"modelId": ARN}
    assert said(getattr(client, method)(**request)) == "ok"
    assert [call.error is None for call in turns(bedrock)] == [False, True]
    assert ({call.model for call in bedrock.calls}, bedrock.denied) == ({ARN}, [])


def test_bytes_reach_the_model_as_they_were(bedrock):
    request = grown("converse", 9_000).request()
    free = {"source": {"bytes": "not base64"}}  # in a call's own JSON
    request["messages"][-2]["content"][-1]["toolUse"]["input"] = free
    request["messages"][0]["content"] += [
        {"image": {"format": "png", "source": {"bytes": base64.b64decode(PNG)}}},
        {"document": {"format": "txt", "name": "notes", "source": {"bytes": "plain text"}}},
    ]
    attach(client_of(bedrock.url), window=8_000).converse(**request)
    first, *_, call, _ = bedrock.calls[-1].body["messages"]
    assert first["content"][1]["image"]["source"] == {"bytes": PNG}
    assert base64.b64decode(first["content"][2]["document"]["source"]["bytes"]) == b"plain text"
    assert (SUMMARY in first["content"][3]["text"], call["content"][-1]["toolUse"]["input"]) == (True, free)


def test_a_named_conversation_in_a_store_with_another_summarizer(bedrock, store):
    guardrail = {"guardrailIdentifier": "g1", "guardrailVersion": "1"}
    request = grown("converse", 9_000).request() | {
        "requestMetadata": {"x-backfold-id": "ticket-1", "x-backfold-owner": 42, "team": "a"},
        "guardrailConfig": guardrail | {"streamProcessingMode": "sync"},
    }
    for _ in range(2):
        with backfold.Sessions(window=8_000, store=store) as sessions:
            client = attach(
                client_of(bedrock.url), sessions=sessions, summarizer="converse:amazon.nova-lite-v1:0"
            )
            said(client.converse_stream(**request))
            with sessions.get("ticket-1", owner=42) as session:
                assert "MKT0001Z" in session.recall("MKT0001Z")
    [summary] = summaries(bedrock)
    assert (summary.model, summary.body["guardrailConfig"]) == ("amazon.nova-lite-v1:0", guardrail)
    assert [call.body["requestMetadata"] for call in bedrock.calls] == [{"team": "a"}] * 3
    assert SUMMARY in text_of(bedrock.calls[-1].body)


def test_a_failed_summary_clears_outputs_and_hides_the_session_token(bedrock, caplog):
    denial = Raw(403, {"message": "The Canonical String was 'x-amz-security-token:dummy-session-token\n'"})
    bedrock.reply, events = lambda call: denial if is_summary(call) else "ok", []
    client = attach(
        client_of(bedrock.url, aws_session_token="dummy-session-token"), window=8_000, on_event=events.append
    )
    assert said(client.converse(**grown("converse", 9_000).request())) == "ok"
    assert CLEARED in text_of(bedrock.calls[-1].body)
    assert "HTTP 403" in events[-1].detail
    assert "dummy-session-token" not in caplog.text + repr(events)


def test_errors_are_botocores_own(bedrock, caplog):
    client, request = attach(client_of(bedrock.url), window=8_000), Agent("converse", plain=True).request()
    bedrock.script.append(
        Raw(429, {"message": "Too many tokens"}, {"x-amzn-errortype": "ThrottlingException"})
    )
    with pytest.raises(client.exceptions.ThrottlingException):
        client.converse(**request)
    frames = [
        frame("event", "messageStart", {"role": "assistant"}),
        frame("exception", "throttlingException", {}),
    ]
    bedrock.script.append(Raw(200, iter(frames), dict(FRAMED)))
    events = iter(client.converse_stream(**request)["stream"])
    assert next(events) == {"messageStart": {"role": "assistant"}}
    with pytest.raises(EventStreamError, match="throttlingException"):
        next(events)
    for wrong in ({"max_tokens": 5}, {"messages": [{"role": "user", "content": "Hi."}]}, {"modelId": None}):
        with pytest.raises(ParamValidationError):
            client.converse(**request | wrong)
    with pytest.raises(client.exceptions.ValidationException, match=r"Input is too long.*backfold"):
        client.converse_stream(**request | {"system": [{"text": "Many words. " * 9_000}]})
    with pytest.raises(client.exceptions.ValidationException, match="x-backfold-owner"):
        client.converse(**request, requestMetadata={"x-backfold-owner": None})
    assert len(bedrock.calls) == 2


def test_a_stream_is_not_held_back(bedrock):
    read = threading.Event()

    def frames():
        yield frame("event", "contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": "o"}})
        assert read.wait(20)

    bedrock.script.append(Raw(200, frames(), dict(FRAMED)))
    stream = attach(client_of(bedrock.url)).converse_stream(**Agent("converse", plain=True).request())[
        "stream"
    ]
    assert "contentBlockDelta" in next(iter(stream))
    read.set()
    stream.close()


def test_what_cannot_be_attached_or_folded_is_said(bedrock, caplog):
    client = attach(client_of(bedrock.url))
    for wrong, words in (
        (client, "already"),
        (boto3.client("bedrock", **dict(CREDENTIALS)), "'bedrock'"),
        (None, "NoneType"),
    ):
        with pytest.raises(backfold.BackfoldError, match=words):
            attach(wrong)
    bedrock.routes["/model/m/invoke"] = Raw(200, {})
    for body in ({"inputText": "An embedding."}, {"messages": []}, {"messages": []}):
        client.invoke_model(modelId="m", body=json.dumps(body))
        assert caplog.text.count("InvokeModel") == ("messages" in body)
    client.close()


@methods
def test_aioboto3(bedrock, method):
    aioboto3 = pytest.importorskip(
        "aioboto3", reason="aioboto3 pins an older botocore, so it is tested apart"
    )
    bedrock.late_errors, request = True, grown("converse", 13_000).request() | {"modelId": ARN}

    async def main():
        session = aioboto3.Session(**dict(CREDENTIALS))
        async with session.client("bedrock-runtime", endpoint_url=bedrock.url) as client:
            response = await getattr(attach(client), method)(**request)
            streamed = (
                {"stream": [event async for event in response["stream"]]} if "stream" in response else {}
            )
            assert said(streamed or response) == "ok"
            tokens = bedrock.calls[-1].tokens
            assert f"tokens={tokens};" in outcome(await client.converse(**request))
            await client.close()

    asyncio.run(main())
    assert [call.error is None for call in turns(bedrock)] == [False, True, True]
    assert (SUMMARY in text_of(bedrock.calls[-1].body), bedrock.denied) == (True, [])


@pytest.mark.parametrize(
    ("method", "late"), [("converse", False), ("converse_stream", False), ("converse_stream", True)]
)
def test_the_proxy_with_an_api_key(bedrock, keyed_client, method, late):
    bedrock.late_errors, request = late, grown("converse", 13_000).request() | {"modelId": ARN}
    with proxy(bedrock.url) as front, closing(keyed_client(front)) as client:
        assert said(getattr(client, method)(**request)) == "ok"
        tokens = bedrock.calls[-1].tokens
        assert f"tokens={tokens};" in outcome(client.converse(**request))
        settle(front.relay)
    assert [call.error is None for call in turns(bedrock)] == [False, True, True]
    assert {(call.model, call.headers["authorization"]) for call in bedrock.calls if call.format} == {
        (ARN, f"Bearer {API_KEY}")
    }
    assert SUMMARY in text_of(bedrock.calls[-1].body)


def test_the_proxys_refusal_is_a_validation_exception(bedrock, keyed_client):
    request = Agent("converse", plain=True).request() | {"system": [{"text": "Words. " * 2_000}]}
    with (
        proxy(bedrock.url, window=1_000) as front,
        closing(keyed_client(front)) as client,
        pytest.raises(client.exceptions.ValidationException, match="Input is too long"),
    ):
        client.converse(**request)


@pytest.mark.parametrize("way", ["key", "signature", "nothing"])
def test_a_sessions_summarizer(bedrock, monkeypatch, way):
    variables = {
        "key": {"AWS_BEARER_TOKEN_BEDROCK": API_KEY},
        "signature": {"AWS_ACCESS_KEY_ID": sigv4.ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": sigv4.SECRET_KEY},
    }
    for name, value in variables.get(way, {}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(backfold.BackfoldError, match="AWS_REGION"):
        backfold.ModelSummarizer(f"converse:{ARN}")
    monkeypatch.setenv("AWS_REGION", sigv4.REGION)
    monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", bedrock.url)
    request = grown("converse", 11_000).request()
    with backfold.Session(window=12_000, summarizer=f"converse:{ARN}") as session:
        view = session.prepare(request)
        if way == "nothing":
            assert (kinds(view)[-1], bedrock.calls) == ("degraded", [])
            assert "no AWS credentials" in view.events[-1].detail
            return
        monkeypatch.delenv("AWS_BEARER_TOKEN_BEDROCK", raising=False)  # the agent itself signs
        session.observe(client_of(bedrock.url).converse(**view.request))
        assert session.prepare(request).tokens == bedrock.calls[-1].tokens
    assert SUMMARY in memory_of(view)
    assert ({call.model for call in summaries(bedrock)}, bedrock.denied) == ({ARN}, [])


def test_a_summary_call_suits_itself_to_the_model(bedrock):
    def strict(call):
        if "system" in call.body:
            return Raw(400, {"message": "This model doesn't support system messages."})
        if "inferenceConfig" in call.body:
            return Raw(400, {"message": "The maximum tokens you requested exceeds the model limit of 2048."})
        return Reply("<summary>Short.</summary>")

    bedrock.reply = strict
    summarizer = backfold.ModelSummarizer("converse:m", base_url=bedrock.url, api_key=API_KEY)
    assert "Short." in summarizer(backfold.SummaryRequest("Sum it up.", "A story.", 1_000))
    assert "Sum it up." in text_of(bedrock.calls[-1].body)
