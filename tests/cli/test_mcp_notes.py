"""Recall over MCP with no fold: the long ref in a note opens its output, and names the conversation."""

import os
import re
import sys
from contextlib import ExitStack

import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from support.fronts import KEY, is_summary, post, proxy, turns
from support.provider import Provider
from support.users import SECRET, User, prose, said
from support.views import grown, text_of

from backfold.store import retention
from backfold.store.database import database_at
from backfold.store.store import Store
from backfold.watch import reading

WINDOW = 6_000


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def provider(stack):
    """Its summaries are empty, so nothing is ever folded."""
    return stack.enter_context(Provider(WINDOW, reply=lambda call: "" if is_summary(call) else "ok"))


@pytest.fixture
def start(stack, provider, store):
    return lambda: stack.enter_context(proxy(provider.url, store=store, window=WINDOW))


@pytest.fixture
def recall(stack, store):
    portal = stack.enter_context(start_blocking_portal())
    arguments = ["-m", "backfold", "mcp", "--store", store]
    server = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
    client = Client(server, read_timeout_seconds=60)
    client = stack.enter_context(portal.wrap_async_context_manager(client))

    def recall(query, **more):
        result = portal.call(client.call_tool, "recall", {"query": query, **more})
        return "failed: " * result.is_error + result.content[0].text

    return recall


def refs_in(view):
    assert "previous_review_summary" not in text_of(view)
    return re.findall(r"\] (ref:\w+)", text_of(view))


def reads(label, count=10, **more):
    messages = []
    for n in range(count):
        call = {"id": f"{label}{n}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
        output = said("tool", f"{label}_{n} {prose(500, n)}", tool_call_id=call["id"])
        messages += [said("assistant", None, tool_calls=[call], **more), output]
    return messages


@pytest.mark.broad
def test_cleared_outputs_are_opened_and_searched(provider, start, recall, format):
    agent = grown(format, 5_500)
    post(start(), agent)
    view = turns(provider)[-1].body
    refs, lost = refs_in(view), [one for one in agent.output_markers if one not in text_of(view)]
    assert len(refs) == len(lost) > 1
    for ref, marker in zip(refs, lost, strict=True):
        assert marker in recall(ref)
        assert marker in recall(ref, conversation="unknown")
        assert marker in recall(marker, conversation=refs[-1])
        assert marker in recall(ref[:14], conversation=refs[-1].removeprefix("ref:"))
    assert re.match("No match.* give the last such note's ref", recall(lost[-1], conversation=refs[0]))


def test_a_shortened_output_is_paged_back_whole(provider, start, recall):
    agent, pages = grown("openai", 0).step(output_chars=30_000), []
    post(start(), agent)
    (query,) = refs_in(turns(provider)[-1].body)
    while query:
        header, _, page = recall(query).partition("\n")
        pages.append(page)
        query = (found := re.search(r'Next: "(.*)"', header)) and found[1]
    assert "".join(pages) == agent.messages[-1]["content"]


@pytest.mark.parametrize("lead", ["OBSERVATION:\n", "Here is my log:\n"])
def test_cleared_observations_and_shortened_texts_are_opened(provider, start, recall, lead):
    texts = [
        *(f"OBSERVATION:\nseen_{n} {prose(500, n)}" for n in range(5)),
        f"{lead}seen_5 {prose(7_000, 5)}",
    ]
    rounds = [one for text in texts for one in (said("assistant", "Next."), said("user", text))]
    user = User("A", [said("user", "hi"), *rounds], provider).ask(start())
    refs = refs_in(user.views)
    assert "seen_0" in recall(refs[0]) and "seen_5" in recall(refs[-1])


def test_content_that_is_put_back_is_opened_by_its_note(provider, start, recall):
    messages = reads("first")
    messages[0]["tool_calls"][0]["function"]["arguments"] = '{"path": "a.py"}'
    again = reads("again", 1)
    again[0]["tool_calls"][0]["function"]["arguments"] = '{"path": "a.py"}'
    again[1]["content"] = "File unchanged since the last read."
    client = start()
    user = User("A", [said("user", "hi"), *messages], provider).ask(client)
    user.go_on(again).ask(client)
    (ref,) = re.findall(r"here it is again\] (ref:\w+)", text_of(user.views[-1]))
    assert "first_0" in recall(ref)


def test_only_the_whole_of_a_long_ref_opens_anything(provider, start, recall):
    agent, client, refs = grown("openai", 5_500), start(), []
    for key in (KEY, "sk-another-tenant"):
        post(client, agent, key)
        refs.append(refs_in(turns(provider)[-1].body)[0])
    ref, marker = refs[0], agent.output_markers[0]
    assert ref[:14] == refs[1][:14] and ref != refs[1]
    for wrong in (ref[:14], ref[:-1], ref[:14] + "0" * 20, ref[14:]):
        assert recall(wrong).startswith("failed: No conversation has that reference.")
        assert recall(marker, conversation=wrong).startswith("failed: No conversation has that reference.")


@pytest.mark.parametrize("replicas", [1, 2])
def test_users_with_one_opening_reach_only_what_they_sent(provider, start, recall, store, replicas):
    clients, users = [start() for _ in range(replicas)], []
    for name, client in zip("AB", clients * 2, strict=False):
        opening = [
            said("system", f"SECRET_{name}_system"),
            said("user", "hi", name=f"SECRET_{name}_name"),
            *reads("common", reasoning_content="SECRET_A_thought" * (name == "A" and replicas == 2)),
        ]
        users.append(User(name, opening, provider).ask(client))
        users[-1].go_on(reads(f"SECRET_{name}")).ask(client)
    for user, other in (users, users[::-1]):
        refs = dict.fromkeys(refs_in(user.views))
        theirs = [ref[:14] for ref in refs_in(other.views)]
        queries = [f"SECRET_{other.name}_", "hi", "common_0", theirs[-1]]
        reached = "\n".join(recall(query, conversation=ref) for ref in refs for query in queries)
        assert f"SECRET_{user.name}_0" in reached
        assert all(any(own.startswith(one) for own in user.secrets) for one in SECRET.findall(reached))

    common = refs_in(users[1].views)[0]
    with Store(database_at(store)) as opened:
        retention.delete(opened, users[0].ids)
        assert "common_0" in recall(common)
        retention.delete(opened, users[1].ids)
        assert recall(common).startswith("failed") and reading.count(opened) == 0


def test_a_note_is_the_same_after_a_restart_and_still_opens(provider, start, recall):
    user = User("A", [said("user", "hi"), *reads("first")], provider).ask(start())
    user.go_on(reads("second", 1)).ask(start())
    before, after = map(refs_in, user.views)
    assert after[: len(before)] == before and "first_0" in recall(after[0])
