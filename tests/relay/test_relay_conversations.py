"""Telling conversations apart by their content."""

import copy
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.client_edits import claude_code, codex, gemini_cli, opencode
from support.conversations import Agent
from support.fronts import is_summary, post, proxy, settle, summaries, turns
from support.provider import Provider
from support.users import User, faithful, said
from support.views import grown, text_of, with_messages


@pytest.fixture
def provider():
    """Each summary names the first round that it was shown."""

    def reply(call):
        return (
            f"Summary of {re.findall(r'MK[RT][0-9]+Z', text_of(call.body))[:1]}."
            if is_summary(call)
            else "ok"
        )

    with Provider(window=6_000, reply=reply) as provider:
        yield provider
    assert not provider.rejected


@pytest.fixture
def client(provider):
    with proxy(provider.url, window=6_000) as client:
        yield client


def folded(provider):
    return "<previous_review_summary>" in text_of(turns(provider)[-1].body)


@pytest.mark.parametrize(
    ("format", "change"),
    [("anthropic", claude_code), ("responses", codex), ("openai", opencode), ("gemini", gemini_cli)],
)
def test_what_real_clients_change_costs_no_summary(provider, client, format, change):
    agent = grown(format, 5_000, call_ids=True)
    if format == "gemini":  # its collapsed results lack the text of the whole ones
        client.headers["x-backfold-owner"] = "ann"
    post(client, agent)
    calls = len(summaries(provider))
    assert post(client, agent, request=change(agent.step())).headers["x-backfold"].startswith("rewritten")
    assert (len(summaries(provider)), folded(provider)) == (calls, True)


def test_another_credential_shares_nothing(provider, client):
    agent = grown("openai", 5_000)
    ids = {post(client, agent, key=key).headers["x-backfold"].rpartition("=")[2] for key in "aba"}
    assert len(ids) == 2
    assert {call.headers["authorization"] for call in summaries(provider)} == {"Bearer a", "Bearer b"}


def test_side_requests_neither_disturb_a_running_summary_nor_get_the_fold(provider, client):
    gate, agent = threading.Event(), grown("openai", 3_700)
    answer, provider.reply = (
        provider.reply,
        lambda call: (not is_summary(call) or gate.wait(20)) and answer(call),
    )
    post(client, agent)
    sides = [
        with_messages(agent, agent.messages[:2]),
        Agent("openai", 7, plain=True).run(2).request(),
        with_messages(agent, [*agent.messages[:2], *Agent("openai", 8, plain=True).run(2).messages[2:]]),
    ]
    for side in sides:
        post(client, agent, request=side)
    post(
        client,
        agent,
        request=with_messages(agent, [*agent.messages, {"role": "user", "content": "A title?"}]),
    )
    post(client, agent.step())
    gate.set()
    settle(client.relay)
    post(client, agent.step())
    assert (folded(provider), len(summaries(provider))) == (True, 1)
    for side in sides:
        post(client, agent, request=side)
        assert turns(provider)[-1].body == side


def test_forks_and_rewinds_keep_the_fold_and_their_own_thinking(provider, client):
    def turn(agent, **step):
        post(client, agent)
        settle(client.relay)
        agent.step(sent=turns(provider)[-1].body, output_chars=100, **step)
        return turns(provider)[-1].body["messages"]

    agent = grown("anthropic", 5_000, model="claude-opus-5-5", thinking="adaptive")
    early = agent.request() | {"messages": agent.messages[:5]}
    turn(agent)
    calls, fork = len(summaries(provider)), copy.deepcopy(agent)
    views = [(turn(agent), turn(fork, say="Another way.")) for _ in range(4)]
    assert len(summaries(provider)) == calls
    for branch in (0, 1):
        earlier, later = views[-2][branch], views[-1][branch]
        assert later[: len(earlier)] == earlier
        assert "signature" in str(later)
    post(client, agent, request=early)
    assert turns(provider)[-1].body == early


def test_many_conversations_with_one_opening_do_not_mix(provider, client):
    def talk(number):
        agent = Agent("openai", plain=True).step(calls=[("tag", {"x": f"talk_{number}_end"})])
        for _ in range(5):
            assert post(client, agent.run(4, calls=[("tag", {"x": f"talk_{number}_end"})])).status_code == 200

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(talk, range(12)))
    assert all(len(set(re.findall(r"talk_\d+_end", text_of(call.body)))) == 1 for call in provider.calls)
    assert len(client.relay.pool.drivers()) == 12
    assert summaries(provider)


def test_side_requests_stay_in_their_conversation_which_leaves_memory_when_idle(provider, client):
    provider.reply = faithful
    user, pool = User("A", [said("user", "hi")], provider).talk(client, 3), client.relay.pool
    for number in range(30):
        user.ask(client, [*user.messages, said("user", f"{number}?")])
    user.talk(client, 1)
    assert len(pool.drivers()) == 1
    later = client.relay.now() + 7_200
    client.relay.clock.now = lambda: later
    pool.forget_idle()
    assert pool.drivers() == []


@pytest.mark.parametrize("refused", [False, True])
@pytest.mark.parametrize("tokens", [2_000, 2_900], ids=["soft", "hard"])
def test_a_side_request_with_a_smaller_budget_leaves_the_conversation_whole(
    provider, client, refused, tokens
):
    agent = grown("openai", tokens)
    provider.reply = (lambda call: "") if refused else provider.reply
    post(client, agent)
    side = with_messages(agent, [*agent.messages, {"role": "user", "content": "A title?"}])
    post(client, agent, request=side | {"max_tokens": 3_000})
    settle(client.relay)
    post(client, agent.step())
    assert summaries(provider)
    assert turns(provider)[-1].body == agent.request()


def test_conversations_that_share_only_a_greeting_are_not_one(provider, client):
    greeting = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}]
    agents = [Agent("openai", seed, plain=True, system=False) for seed in range(20)]
    headers = []
    for _ in range(12):
        for agent in agents:
            response = post(client, agent, request=with_messages(agent, greeting + agent.step().messages))
            headers.append(response.headers["x-backfold"])
        settle(client.relay)
    assert len({header.rpartition("=")[2] for header in headers[-20:]}) == len(summaries(provider)) == 20
    assert not any("reason=hard" in header for header in headers)


def test_only_credentials_tell_callers_apart(provider, client):
    def id_with(headers):
        request = Agent("openai", plain=True).request()
        response = client.post("/v1/chat/completions", json=request, headers=headers)
        return response.headers["x-backfold"].rpartition("=")[2]

    traced = [{"api-key": "a", "x-portkey-trace-id": n, "idempotency-key": n, "cookie": n} for n in "12"]
    assert len(set(map(id_with, traced))) == 1
    assert len(set(map(id_with, [{"cookie": "1"}, {"cookie": "2"}, {"x-auth-token": "1"}]))) == 3
