"""Users who share one key: nobody sees another's text, and nobody pays for that with extra summaries."""

from contextlib import ExitStack
from itertools import count, cycle

import pytest
from support.fronts import is_summary, post, proxy, summaries
from support.provider import Provider, Raw
from support.users import User, examples, faithful, prose, said
from support.views import grown, text_of
from support.watching import id_of

from backfold import Session
from backfold.cli.mcp import recall_in
from backfold.providers import named
from backfold.store import originals, retention
from backfold.store.database import database_at
from backfold.store.store import Store

GREETING = [said("assistant", "Hello! Billing or support?"), said("user", "billing")]
HI = said("user", "hi")


def own(name):
    return f"Customer: SECRET_{name}_account"


def with_reasoning(name):
    first, reply, *rest = examples()
    return [first, reply | {"reasoning_content": own(name)}, *rest, HI]


OPENINGS = {
    "own system prompts": lambda name: [said("system", own(name)), HI],
    "one system prompt": lambda name: [said("system", "Be brief."), HI],
    "long and identical": lambda name: [said("system", "Be brief."), *examples(), HI],
    "long, with own system prompts": lambda name: [said("system", own(name)), *examples(), HI],
    "long, with own notes": lambda name: [*examples()[:6], said("system", own(name)), *examples()[6:], HI],
    "long, with own reasoning": with_reasoning,
    "long, with own names": lambda name: [
        *examples()[:6],
        HI | {"name": f"SECRET_{name}_name"},
        *examples()[7:],
        HI,
    ],
}


@pytest.fixture
def provider():
    with Provider(reply=faithful) as provider:
        yield provider
        assert provider.rejected == []


@pytest.fixture
def start(provider, sqlite):
    with ExitStack() as stack:
        yield lambda store=sqlite: stack.enter_context(proxy(provider.url, store=store, window=6_000))


@pytest.mark.parametrize("order", ["in turn", "abreast", "abreast on two replicas"])
@pytest.mark.parametrize("echoes", [True, False], ids=["relayed", "made up"])
@pytest.mark.parametrize("opening", OPENINGS)
@pytest.mark.broad
def test_users_with_one_opening_and_one_greeting(provider, start, sqlite, opening, echoes, order):
    users = [User(name, OPENINGS[opening](name), provider, echoes=echoes) for name in "AB"]
    clients = cycle(
        [start(), start(), start()][:1] if "replicas" not in order else [one := start(), start(), one]
    )
    steps = [(turn, user) for user in users for turn in range(16)]
    for turn, user in steps if order == "in turn" else sorted(steps, key=lambda step: step[0]):
        user.ask(next(clients)).go_on(None if turn else GREETING)
    for user in users:
        assert user.foreign(sqlite) == set()
        assert f"SECRET_{user.name}_2" in user.reachable(sqlite) and user.references
        assert len(set(user.ids[2:])) == 1
    assert users[0].ids[-1] != users[1].ids[-1]


@pytest.mark.parametrize("opening", [name for name in OPENINGS if "own" in name and "long" in name])
def test_an_opening_that_arrives_whole_and_longer_proves_nothing(provider, start, sqlite, opening):
    client = start()
    first = User("A", OPENINGS[opening]("A"), provider).ask(client)
    second = User("B", [*OPENINGS[opening]("B"), *GREETING], provider).talk(client, 3)
    assert (second.foreign(sqlite), first.foreign(sqlite), first.ids[0] in second.ids) == (
        set(),
        set(),
        False,
    )


def test_a_shared_fold_is_bought_once_and_outlives_its_maker(provider, start, sqlite):
    client = start()
    first = User("A", OPENINGS["long and identical"]("A"), provider).talk(client, 2)
    calls = len(summaries(provider))
    second = User("B", OPENINGS["long and identical"]("B"), provider).talk(start(), 2)
    assert len(summaries(provider)) == calls and second.views[0] == first.views[0]
    with Store(database_at(sqlite)) as opened:
        retention.delete(opened, first.ids)
        assert "Example 3:" in recall_in(opened, *second.references, "Example 3:")


@pytest.mark.parametrize("echoes", [True, False], ids=["relayed", "made up"])
@pytest.mark.parametrize("opening", [[HI], [*examples(), HI]], ids=["short", "long"])
@pytest.mark.broad
def test_a_time_in_the_system_prompt_costs_no_summary(provider, start, opening, echoes):
    calls, ids = [], []
    for name, prompt in (("A", "Be brief."), ("B", "It is 12:{:02}.")):
        first = said("user", name)  # so that the two runs share no fold
        user, clients = (
            User(name, [None, first, *GREETING[:1], *opening], provider, echoes=echoes),
            [start(), start()],
        )
        for turn in range(24):
            user.messages[0] = said("system", prompt.format(turn))
            user.ask(clients[turn % 2]).go_on()
        calls.append(len(summaries(provider)) - sum(calls))
        ids.append(len(set(user.ids[0 if echoes else 5 :])))
    assert (calls[1], ids) == (calls[0], [1, 1]) and calls[0] > 1


@pytest.mark.parametrize("owned", [False, True])
def test_only_an_owner_keeps_a_fold_made_from_reasoning_that_is_gone(provider, start, owned):
    clients, user = [start(), start()], User("A", [HI], provider)
    for client in clients if owned else ():
        client.headers["x-backfold-owner"] = "ann"
    for _ in range(20):
        user.ask(clients[0]).go_on()
        user.messages[-2]["reasoning_content"] = "SECRET_A_thought"
    calls = len(summaries(provider))
    user.ask(clients[1], [said(message["role"], message["content"]) for message in user.messages[:-4]])
    assert "previous_review_summary" in text_of(user.views[-1])
    assert (len(summaries(provider)) == calls, "SECRET_A_thought" in text_of(user.views[-1])) == (
        owned,
        owned,
    )


@pytest.mark.parametrize(
    "field",
    [
        lambda name: {"user": name},
        lambda name: {"safety_identifier": name},
        lambda name: {"metadata": {"user_id": name}},
    ],
)
def test_user_fields_part_the_labels_of_identical_requests_which_share_their_fold(provider, start, field):
    client = start()
    first = User("A", [*examples(), HI], provider, **field("ann")).ask(client)
    calls = len(summaries(provider))
    second = User("B", [*examples(), HI], provider, **field("bo")).ask(client)
    assert first.ids != second.ids and first.ids[0] not in text_of(second.views)
    assert len(summaries(provider)) == calls > 0


@pytest.mark.parametrize("echoes", [True, False], ids=["relayed", "made up"])
@pytest.mark.parametrize(
    "run", ["run-{}", '{{"device_id":"d","account_uuid":"","session_id":"{}"}}'], ids=["any", "Claude Code"]
)
def test_a_new_id_in_the_user_field_costs_a_resumed_conversation_no_fold(provider, start, run, echoes):
    user = User("A", [*examples(), HI], provider, echoes=echoes, user=run.format(1)).talk(start(), 2)
    calls, user.fields["user"] = len(summaries(provider)), run.format(2)
    user.talk(start(), 2)
    assert len(summaries(provider)) == calls
    assert user.views[-1]["messages"][:3] == user.views[0]["messages"][:3]
    assert len(set(user.ids)) == (1 if "device" in run else 2)


def test_a_reference_opens_nothing_that_came_later_and_a_note_opens_what_was_cleared(provider, start, sqlite):
    client, user = start(), User("A", [*examples(), HI], provider)
    user.ask(client)
    provider.reply = lambda call: "" if b"<summary></summary>" in call.raw else "ok"
    for n in range(10):
        call = {"id": f"c{n}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
        output = said("tool", f"SECRET_A_{n} {prose(400, n)}", tool_call_id=f"c{n}")
        user.go_on([said("assistant", None, tool_calls=[call]), output]).ask(client)
    (reference,), ref = user.references, text_of(user.views[-1]).partition("to save context] ")[2][:34]
    with Store(database_at(sqlite)) as opened:
        assert "Example 3:" in recall_in(opened, reference, "Example 3:")
        for query in ("SECRET_A_0", ref[:14]):
            assert "SECRET_A_0" not in recall_in(opened, reference, query)
        assert "SECRET_A_0" in recall_in(opened, reference, ref)
        assert "SECRET_A_0" in recall_in(opened, ref, "SECRET_A_0")


def test_two_trimming_clients_with_one_common_reply_stay_apart(provider, start, sqlite):
    client, users = (
        start(),
        [User(name, [said("system", "Be brief."), HI], provider, echoes=False) for name in "AB"],
    )
    for user, turns in zip(users, (24, 25), strict=True):
        for turn in range(turns):
            user.go_on(
                [said("assistant", "Done."), said("user", f"SECRET_{user.name}_{turn} {prose(500, turn)}")]
            )
            if user.name == "A" or turn == turns - 1:
                user.ask(client, [*user.messages[:2], *user.messages[2:][-20:]])
    assert [user.foreign(sqlite) for user in users] == [set(), set()]
    assert users[1].ids[0] not in users[0].ids and "Seen: SECRET_B" in text_of(users[1].views)


def test_an_answer_to_a_scripted_question_is_not_another_users_side_request(provider, start, sqlite):
    client, script = start(), [said("assistant", "Your name?"), said("user", "Ann")]
    first = User("A", [HI], provider).ask(client).go_on(GREETING).ask(client).go_on(script).ask(client)
    second = User("B", [*first.messages[:-1], said("user", "SECRET_B_name")], provider).ask(client)
    first.go_on().talk(client, 20)
    assert second.foreign(sqlite) == set() and first.references


def test_typed_text_that_the_key_leaves_out_stays_out_of_a_shared_summary(provider, start, sqlite):
    client = start()
    openings = {
        name: said("user", f"<session_context>Today.</session_context> SECRET_{name}_task") for name in "AB"
    }
    users = [
        User(name, [first, *examples()[1:], HI], provider).ask(client) for name, first in openings.items()
    ]
    assert "previous_review_summary" in text_of(users[1].views) and "SECRET_A" not in text_of(users[1].views)


@pytest.mark.parametrize("habit", ["sends twice", "skips turns", "runs a subagent", "rewinds"])
@pytest.mark.broad
def test_one_users_habits_do_not_multiply_conversations(provider, start, habit):
    clients, user = cycle([start(), start()]), User("A", [HI], provider)
    for turn in range(24):
        user.ask(next(clients))
        reply = user.reply
        if habit == "sends twice":
            user.ask(next(clients))
        elif habit == "skips turns":
            user.messages += [
                said(role, f"Line {turn}.{n}") for n in range(9) for role in ("assistant", "user")
            ][:-2]
        elif habit == "runs a subagent" and turn % 4 == 3:
            side = [*user.messages, said("assistant", reply), said("user", "Take notes.")]
            user.ask(next(clients), side).ask(next(clients), [*side, said("assistant", user.reply), HI])
        elif habit == "rewinds" and turn % 4 == 3:
            user.ask(next(clients), user.messages[:-2])
        user.reply = reply
        user.go_on()
    assert len(set(user.ids)) <= 2 and user.references


def test_a_client_that_trims_now_and_then_loses_no_original(provider, start, sqlite):
    client, user = start(), User("A", [HI], provider)
    for _ in range(4):
        user.talk(client, 20)
        user.messages[1:-8] = []
    with Store(database_at(sqlite)) as opened:
        kept = text_of([found.message for id in set(user.ids) for found in originals.exported(opened, id)])
    assert all(f"SECRET_A_{turn} " in kept for turn in (2, 22, 42, 62))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("relayed", [True, False], ids=["relayed", "another reply"])
@pytest.mark.broad
def test_a_reply_in_any_format_passes_a_label_on(provider, start, sqlite, format, stream, relayed):
    agent = grown(format, 5_500, system=False)
    provider.reply = lambda call: "<summary>It read on.</summary>" if is_summary(call) else next(replies)
    replies, ids = (prose(60, seed) for seed in count()), []
    for _ in range(2):
        with proxy(provider.url, store=sqlite, window=6_000) as client:  # closing it saves the reply's hash
            ids.append(id_of(post(client, agent, stream=stream)))
    agent.messages += [named(format).model_message(prose(60, 0 if relayed else 99))]
    agent.messages += [named(format).user_message("Go on.")]
    ids.append(id_of(post(start(), agent)))
    assert [ids.index(id) for id in ids] == [0, 1, 0 if relayed else 2]


@pytest.mark.parametrize(
    ("id", "tells"), [("call_Vq3kT9xPz81LmWd4", True), ("call_0", False), ("functions.read_file:0", False)]
)
def test_a_call_id_tells_answers_apart_only_if_it_cannot_be_guessed(provider, start, id, tells):
    call = {"id": id, "type": "function", "function": {"name": "read_file", "arguments": "{}"}}
    reply = said("assistant", None, tool_calls=[call])
    answer = Raw(200, {"choices": [{"message": reply, "finish_reason": "tool_calls"}]})
    provider.reply = lambda request: faithful(request) if is_summary(request) else answer
    client, user = start(), User("A", [*examples(), HI], provider)
    user.ask(client).ask(client).go_on([reply, said("tool", "Nothing.", tool_call_id=id)]).ask(client)
    # Each answer had a label of its own if it could be told apart. These two are alike, so neither goes on.
    assert [user.ids.index(id) for id in user.ids] == ([0, 1, 2] if tells else [0, 0, 2])


def test_the_same_rounds_under_another_task_do_not_pass_on_a_breaker(provider, start):
    client, first = start(), User("A", [said("user", "Task A")], provider, echoes=False)
    provider.reply = lambda call: "" if is_summary(call) else "ok"
    for turn in range(19):
        first.go_on([said("assistant", prose(120, turn)), said("user", prose(120, -turn))]).ask(client)
    assert len(summaries(provider, "transcript")) == 3
    provider.reply = faithful
    second = User("B", [said("user", "Task B"), *first.messages[1:], *GREETING, *examples(2)], provider).ask(
        client
    )
    assert "Seen: " in text_of(second.views)


def test_what_usage_taught_one_task_does_not_count_another_with_the_same_rounds(provider, start):
    client, agent = start(), grown("openai", 2_000)
    provider.count = lambda text: len(text) // 2
    other = [agent.messages[0], said("user", "Another task."), *agent.messages[2:]]
    post(client, agent)
    counted = post(client, agent, request=agent.request() | {"messages": other}).headers["x-backfold"]
    assert f"tokens={Session(window=6_000).prepare(other).tokens};" in counted
