"""The Anthropic SDK's middleware, with each cloud's real client. The provider checks signatures."""

import asyncio
import copy
import importlib
import inspect
import logging
import sys
import threading
from itertools import count

import anthropic
import pytest
from support import sigv4
from support.clouds import TOKEN, Cloud, claude_client, offline
from support.conversations import Agent
from support.fronts import is_summary, summaries, turns
from support.provider import Raw
from support.views import grown, text_of

import backfold
from backfold.integrations.anthropic import BackfoldMiddleware
from backfold.providers.models import Window
from backfold.store import originals
from backfold.store.database import database_at
from backfold.store.store import Store
from backfold.watch import reading

SIGNED = ("Bedrock", "BedrockMantle", "AWS")
CLEARED = "[Tool output was cleared to save context]"

every_cloud = pytest.mark.parametrize("cloud", [*SIGNED, "Vertex", "Foundry"])
both_clients = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
both_replies = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(autouse=True)
def no_real_cloud(monkeypatch, tmp_path):
    offline(monkeypatch, tmp_path)


def reply(call):
    return "<summary>Work was done.</summary>" if is_summary(call) else "§"


@pytest.fixture
def aws():
    with Cloud(signed=True, reply=reply) as provider:
        yield provider
        assert provider.denied == []


def bedrock(provider, middleware, **options):
    return claude_client("Bedrock", provider.url, middleware=[middleware], **options)


async def done(value):
    return await value if inspect.isawaitable(value) else value


async def ask(sdk, body, stream):
    answer = await done(sdk.messages.create(**body, stream=stream))
    if stream:
        answer = [event async for event in answer] if hasattr(answer, "__aiter__") else list(answer)
    return repr(answer)


@both_replies
@both_clients
@every_cloud
@pytest.mark.broad
def test_an_agent_outlives_its_window(cloud, is_async, stream):
    agent = Agent("anthropic", model="claude-opus-5-5", plain=True, thinking="adaptive").step(
        say="Never push."
    )
    middleware = BackfoldMiddleware(window=9_000)

    async def main(provider):
        sdk = claude_client(cloud, provider.url, is_async=is_async, middleware=[middleware])
        for _ in range(20):
            before = copy.deepcopy(agent.request())
            assert "§" in await ask(sdk, agent.request(), stream)
            assert agent.request() == before
            agent.step(sent=turns(provider)[-1].body)
        await done(middleware.aclose() if is_async else middleware.close())
        await done(sdk.close())

    # The provider counts more than backfold's estimate, so only its usage keeps the requests in the window.
    with Cloud(
        signed=cloud in SIGNED, window=9_000, reply=reply, count=lambda text: len(text) * 2 // 3
    ) as provider:
        asyncio.run(main(provider))
    assert (provider.rejected, provider.denied) == ([], [])
    assert all(text in text_of(turns(provider)[-1].body) for text in ("Work was done.", "Never push."))
    assert {call.model for call in summaries(provider)} == {agent.model}
    assert len({call.headers.get("anthropic-version") for call in provider.calls}) == 1


@both_replies
@both_clients
@every_cloud
@pytest.mark.broad
def test_an_overflow_is_cured_unseen(cloud, is_async, stream):
    with Cloud(signed=cloud in SIGNED, window=6_000, reply=reply, late_errors=True) as provider:
        sdk = claude_client(cloud, provider.url, is_async=is_async, middleware=[BackfoldMiddleware()])
        assert "§" in asyncio.run(ask(sdk, grown("anthropic", 12_000).request(), stream))
    assert (len(turns(provider)), provider.denied) == (2, [])


@both_replies
@both_clients
def test_a_failed_ladder_is_the_sdks_own_error(aws, is_async, stream):
    sdk = bedrock(aws, BackfoldMiddleware(window=100), is_async=is_async)
    body = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "word " * 500}]}
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long.*leave no room"):
        asyncio.run(ask(sdk, body, stream))
    assert aws.calls == []


def test_a_summary_goes_on_after_its_request_has_returned(aws):
    gate, agent = threading.Event(), grown("anthropic", 6_200)
    aws.reply = lambda call: (not is_summary(call) or gate.wait(20)) and reply(call)
    with backfold.Sessions(window=10_000) as sessions:
        create = bedrock(aws, BackfoldMiddleware(sessions=sessions)).messages.with_raw_response.create
        assert create(**agent.request()).headers["x-backfold"].startswith("started")
        gate.set()
        assert sessions.drain(20)
        assert create(**agent.step().request()).headers["x-backfold"].startswith("compressed; reason=soft")


def test_a_refused_summary_leads_to_clearing_and_no_key_is_logged(aws, caplog):
    def quoting(call):
        return Raw(403, {"message": f"The canonical string had {call.headers['x-amz-security-token']}"})

    caplog.set_level(logging.DEBUG, "backfold")
    aws.reply = lambda call: quoting(call) if is_summary(call) else "ok"
    bedrock(aws, BackfoldMiddleware(window=6_000), aws_session_token=TOKEN).messages.create(
        **grown("anthropic", 5_000).request()
    )
    assert CLEARED in text_of(turns(aws)[0].body)
    assert "The canonical string had ***" in caplog.text
    assert TOKEN not in caplog.text and sigv4.SECRET_KEY not in caplog.text


def test_headers_name_a_conversation_of_the_sessions_and_stay_here(aws, sqlite):
    body = grown("anthropic", 5_000).request()
    with backfold.Sessions(window=6_000, store=sqlite) as sessions:
        sdk = bedrock(aws, BackfoldMiddleware(sessions=sessions), default_headers={"X-Backfold-Owner": "ann"})
        sdk.messages.create(**body, extra_headers={"X-Backfold-Id": "chat-1"})
        with pytest.raises(anthropic.NotFoundError):
            sdk.messages.count_tokens(model=body["model"], messages=body["messages"])
        with sessions.get("chat-1", owner="ann") as session:
            assert "Work was done." in text_of(session.prepare(body).request)
        assert sessions.delete(owner="ann") == 1
    assert [name for call in aws.arrived for name in call.headers if "backfold" in name] == []


def test_redacted_text_and_keys_reach_no_store(aws, tmp_path, sqlite):
    agent = grown("anthropic", 5_000)
    secret = agent.output_markers[0]
    middleware = BackfoldMiddleware(
        window=6_000, store=sqlite, redact=lambda text: text.replace(secret, "[x]")
    )
    bedrock(aws, middleware, aws_session_token=TOKEN).messages.create(**agent.request())
    middleware.close()
    with Store(database_at(sqlite)) as store:
        (conversation,) = reading.conversations(store, 9)
        stored = text_of([found.message for found in originals.exported(store, conversation.id)])
    assert secret not in stored and agent.output_markers[1] in stored
    assert not any(TOKEN.encode() in file.read_bytes() for file in tmp_path.iterdir())


def test_a_fold_outlives_tokens_that_the_client_fetches():
    agent, numbers = grown("anthropic", 5_000), count()
    with Cloud(reply=reply) as provider:
        options = {"azure_ad_token_provider": lambda: f"token-{next(numbers)}"}
        sdk = claude_client("Foundry", provider.url, middleware=[BackfoldMiddleware(window=6_000)], **options)
        answers = [sdk.messages.with_raw_response.create(**agent.step().request()) for _ in range(2)]
    assert [answer.headers["x-backfold"].partition(";")[0] for answer in answers] == [
        "compressed",
        "rewritten",
    ]
    assert len({call.headers["authorization"] for call in provider.calls}) == len(provider.calls)


@pytest.mark.parametrize(("summarizer", "betas"), [(None, ["a-1"]), ("anthropic:claude-haiku-4-5", None)])
def test_betas_go_only_to_the_agents_own_model(aws, summarizer, betas):
    sdk = bedrock(
        aws,
        BackfoldMiddleware(window=6_000, summarizer=summarizer),
        default_headers={"anthropic-beta": "a-1"},
    )
    sdk.beta.messages.create(**grown("anthropic", 5_000).request())
    assert summaries(aws)[0].body.get("anthropic_beta") == betas
    assert turns(aws)[0].body["anthropic_beta"] == ["a-1"]


def test_the_sdks_helpers_and_its_own_objects_in_the_history(aws):
    sdk, body = bedrock(aws, BackfoldMiddleware(window=6_000)), grown("anthropic", 5_000).request()
    with sdk.messages.stream(**body) as stream:
        content = stream.get_final_message().content
    body["messages"] += [{"role": "assistant", "content": content}, {"role": "user", "content": "Go on."}]
    with sdk.messages.with_streaming_response.create(**body) as response:
        assert response.parse().content[0].text == "§"
    assert response.headers["x-backfold"].startswith("rewritten")
    assert aws.rejected == []


def test_the_sdks_retry_sends_the_same_view(aws):
    aws.script += [Raw(529, {}, {"retry-after-ms": "1"})]
    sdk = bedrock(aws, BackfoldMiddleware(window=6_000, summarizer="digest"), max_retries=1)
    sdk.messages.create(**grown("anthropic", 5_000).request())
    first, second = aws.calls
    assert first.body == second.body and "previous_review_summary" in text_of(first.body)


def test_what_another_middleware_makes_unreadable_passes_with_one_warning(aws, caplog):
    def spoil(request, call_next):
        return call_next(
            request.copy(
                body=request.json | {"metadata": anthropic.types.Usage(input_tokens=1, output_tokens=1)}
            )
        )

    sdk = claude_client("Bedrock", aws.url, middleware=[spoil, BackfoldMiddleware()])
    for _ in range(2):
        assert sdk.messages.create(**grown("anthropic", 500).request()).content[0].text == "§"
    assert caplog.text.count("not plain JSON") == 1


def test_a_profiles_window_is_that_of_the_model_that_answers(monkeypatch):
    arn = "arn:aws:bedrock:us-east-1:1:application-inference-profile/abc"
    listed = {"claude-small": Window(6_000, 6_000)}
    monkeypatch.setattr("backfold.relay.windows.window_of", lambda model, *rest: listed.get(model))
    with Cloud(signed=True, window=6_000, reply=reply, deployments={arn: "claude-small"}) as provider:
        sdk = bedrock(provider, BackfoldMiddleware())
        for tokens in (500, 9_000):
            sdk.messages.create(**grown("anthropic", tokens).request() | {"model": arn})
    assert not provider.rejected and "Work was done." in text_of(turns(provider)[-1].body)


def test_owners_keep_two_accounts_apart(aws):
    middleware, body = BackfoldMiddleware(window=6_000), grown("anthropic", 5_000).request()
    paid = []
    for owner in ("ann", "bob", "ann"):
        bedrock(aws, middleware, default_headers={"x-backfold-owner": owner}).messages.create(**body)
        paid.append(len(summaries(aws)))
    assert 0 < paid[0] < paid[1] == paid[2]


def test_the_error_without_the_sdk_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, BackfoldMiddleware.__module__)
    monkeypatch.setitem(sys.modules, "anthropic", None)
    with pytest.raises(ImportError, match=r"pip install 'backfold\[anthropic\]'"):
        importlib.import_module(BackfoldMiddleware.__module__)
