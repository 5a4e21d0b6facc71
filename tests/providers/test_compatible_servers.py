"""What other makers' servers and gateways put in places of their own."""

import asyncio
import logging

import pytest
from support.billed import Billed, caching_agent
from support.fronts import KEY, post, proxy
from support.provider import Reply
from support.replies import stopped
from support.views import grown

from backfold import ModelSummarizer, Session
from backfold.providers import OPENAI, usage_of
from backfold.providers.client import connect
from backfold.providers.endpoint import resolve

THOUGHT = "The cart may round twice. " * 400
HELLO = {"role": "user", "content": "Hello."}


def streamed(provider, model):
    """The response, and the text that the user was shown."""

    async def ask():
        async with connect(resolve(f"openai:{model}", f"{provider.url}/v1", KEY, None)) as client:
            return await client.call(
                OPENAI.path, {"model": model, "messages": [HELLO], "stream": True}, shown.append
            )

    shown = []
    return asyncio.run(ask()), "".join(shown)


def test_reasoning_in_chunks_is_kept_and_not_shown(provider):
    provider.reply = Reply("It is twelve.", thinking="Six and six.")
    response, shown = streamed(provider, "magistral-medium")
    reply = OPENAI.reply(response)
    assert shown == reply.text == "It is twelve."
    assert reply.messages[0]["content"] == [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Six and six."}]},
        {"type": "text", "text": "It is twelve."},
    ]


def test_usage_inside_a_streams_choice_is_read(provider):
    assert usage_of(streamed(provider, "kimi-k2-instruct")[0]).prompt == provider.calls[0].tokens
    provider.count, agent = len, grown("openai", 2_000, model="kimi-k2-instruct")
    with proxy(provider.url, window=100_000) as client:
        headers = [post(client, agent, stream=True).headers["x-backfold"] for _ in range(2)]
    assert f"tokens={provider.calls[-1].tokens};" in headers[1]


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_details": [{"type": "reasoning.text", "text": THOUGHT}]},
        {"reasoning_details": [{"type": "reasoning.text", "text": THOUGHT}], "reasoning": THOUGHT},
        {"reasoning_details": [{"type": "reasoning.summary", "summary": THOUGHT}]},
        {"reasoning_details": [{"type": "reasoning.encrypted", "data": "A" * 17_000}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": THOUGHT, "signature": "A" * 300}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "", "signature": "A" * 15_000}]},
    ],
)
def test_reasoning_counts_once_wherever_a_gateway_keeps_it(fields):
    def tokens(fields):
        messages = [HELLO, {"role": "assistant", "content": "Hi."} | fields, HELLO]
        return Session(window=100_000, format="openai").prepare(messages).tokens

    assert tokens(fields) == pytest.approx(tokens({"reasoning_content": THOUGHT}), rel=0.2)


@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        *(
            (name, "cut_off")
            for name in ("model_length", "network_error", "insufficient_system_resource", "abort")
        ),
        ("sensitive", "refused"),
    ],
)
def test_a_summary_that_stopped_early_is_not_kept(provider, finish, reason):
    provider.reply = lambda call: stopped("openai", "The agent read the cart and", finish)
    session = Session(window=20_000, summarizer=ModelSummarizer("openai:m", base_url=f"{provider.url}/v1"))
    assert session.compress(grown("openai", 5_000).request()).events[-1].reason == reason


DROPS = [("responses", "prefix_mismatch"), ("anthropic", "prefix_binding_mismatch")]


@pytest.mark.parametrize(("format", "reason"), [*DROPS, ("responses", "turn_boundary")])
def test_reasoning_that_a_fold_has_cost_is_told_once_for_each_fold(provider, format, reason):
    provider.reply = lambda call: (
        "<summary>It read on.</summary>" if call.summary else Reply("ok", dropped=reason)
    )
    run = Billed(provider, format)
    run.until("compressed", 2)
    run.turn()
    told = [event.kind for event in run.events if event.kind != "started"]
    assert told == (["compressed", "stripped"] if "prefix" in reason else ["compressed"]) * 2


@pytest.mark.parametrize(("format", "reason"), DROPS)
def test_the_proxy_reads_that_from_a_stream(provider, caplog, format, reason):
    caplog.set_level(logging.WARNING, "backfold")
    provider.reply, agent = Reply("ok", dropped=reason), caching_agent(format)
    with proxy(provider.url, window=20_000, summarizer="digest") as client:
        post(client, agent.run(2), stream=True)
        assert not caplog.messages
        post(client, agent.run(20, output_chars=4_000), stream=True)
    (message,) = caplog.messages
    assert "left out earlier reasoning" in message
