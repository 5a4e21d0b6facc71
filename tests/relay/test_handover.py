"""Claude Code's own compaction behind the proxy, which must not lose the memory text."""

import json
import re

import pytest
from support.conversations import Agent
from support.fronts import post, proxy, settle, turns
from support.provider import Reply
from support.views import text_of

from backfold.cli.mcp import recall_in
from backfold.store.database import database_at
from backfold.store.store import Store

ASKS = "CRITICAL: Respond with TEXT ONLY. Do NOT call any tools.\n\nCreate a detailed summary of "
SUMMARY = "<summary>The client's own.</summary>"
CLAUDE = {"user-agent": "claude-cli/2.1.358"}


@pytest.fixture
def client(provider, sqlite):
    provider.reply = SUMMARY
    with proxy(provider.url, window=12_000, summarizer="digest", store=sqlite) as client:
        client.headers.update(CLAUDE)
        client.relay.local_owner = "me"
        yield client


def worked(client, agent):
    for _ in range(12):
        post(client, agent.step(output_chars=4_000))
        settle(client.relay)
    return agent


def compacted(client, agent, *, stream=True, what="the conversation"):
    """The text of the answer to the client's request for a summary."""
    *earlier, last = agent.messages
    said = (
        [{"type": "text", "text": last["content"]}] if isinstance(last["content"], str) else last["content"]
    )
    asked = last | {"content": [*said, {"type": "text", "text": ASKS + what}]}
    response = post(client, agent, request=agent.request() | {"messages": [*earlier, asked]}, stream=stream)
    if not stream:
        return response.json()["content"][-1]["text"]
    events = [json.loads(data) for data in re.findall("data: (.*)", response.text)]
    assert [event["type"] for event in events[-3:]] == ["content_block_stop", "message_delta", "message_stop"]
    return "".join(event.get("delta", {}).get("text", "") for event in events)


def going_on_from(summary, seed):
    agent = Agent("anthropic", seed, plain=True, tools=True)
    text = (
        f"This session is being continued from a previous conversation.\n{summary}\n\nRead the log for more."
    )
    agent.messages[:] = [{"role": "user", "content": text}]
    return agent


@pytest.mark.parametrize("stream", [True, False])
def test_the_summary_gets_the_memory_text_of_the_whole_conversation(client, sqlite, stream):
    agent = worked(client, Agent("anthropic", plain=True, tools=True)).step(say="Never push.")
    counted = client.relay.tokens.requests
    answer = compacted(client, agent, stream=stream)
    assert answer.startswith(f"{SUMMARY}\n\n<previous_review_summary>")
    assert f"<user_said past>{agent.user_texts[0]}" in answer and "<user_said current>Never push." in answer
    assert client.relay.tokens.requests == counted + 1
    with Store(database_at(sqlite), create=False) as store:
        for marker in (agent.output_markers[0], agent.output_markers[-1]):
            assert "ref:" in recall_in(store, re.search(r"asks for it: (\S+)", answer)[1], marker)


def test_later_folds_and_compactions_add_to_it(client, provider):
    first = worked(client, Agent("anthropic", plain=True, tools=True).step(say="Never push."))
    answer = compacted(client, first)
    reference = re.search(r"asks for it: (\S+)", answer)[1]
    second = worked(client, going_on_from(answer, 1).step(say="Use tabs."))
    view = text_of(turns(provider)[-1].body["messages"][0])
    assert "Read the log for more." in view
    for text in (view, compacted(client, second)):
        assert text.count("<previous_review_summary>") == 1 and f"give the reference {reference}" in text
        assert "<user_said past>Never push." in text and "<user_said current>Use tabs." in text


def test_a_compaction_that_the_client_drops_changes_no_view(client, provider):
    agent = worked(client, Agent("anthropic", plain=True, tools=True))
    post(client, agent)
    before = turns(provider)[-1].body["messages"]
    compacted(client, agent)
    post(client, agent.step(output_chars=50))
    assert turns(provider)[-1].body["messages"][: len(before)] == before


def test_other_answers_stay_as_they_are(client, provider):
    agent = Agent("anthropic", plain=True, tools=True).run(3)
    assert compacted(client, agent, what="the RECENT portion") == SUMMARY
    provider.script.append(Reply("<summary>Half", finish="length"))
    assert compacted(client, agent) == "<summary>Half"
    assert post(client, agent.step(output=lambda marker, chars: ASKS)).json()["content"][0]["text"] == SUMMARY
    client.headers["user-agent"] = "another/1"
    assert compacted(client, agent) == SUMMARY
