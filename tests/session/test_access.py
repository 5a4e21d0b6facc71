"""A request may use what was made from text that it holds itself, or what belongs to its own named owner."""

import json
from contextlib import ExitStack

import pytest
from support.fronts import is_summary, proxy, settle, summaries
from support.provider import Provider, Raw
from support.users import User, examples, faithful, prose, said
from support.views import text_of

from backfold.cli.mcp import recall_in
from backfold.errors import StoreDownError
from backfold.store.database import database_at
from backfold.store.store import Store

HI = said("user", "hi")
SCRIPT = [[said("assistant", "ok"), said("user", f"Step {n}. {prose(600, n)}")] for n in range(9)]


@pytest.fixture
def provider():
    with Provider(reply=faithful) as provider:
        yield provider


@pytest.fixture
def start(provider, sqlite):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(proxy(provider.url, store=sqlite, window=6_000))


def until_folded(user, client):
    while "previous_review_summary" not in text_of(user.talk(client, 1).views[-1]):
        pass
    return user


def tool(description):
    return [{"type": "function", "function": {"name": "f", "description": description, "parameters": {}}}]


def with_own(place, name):
    """An opening and the fields of a request, with a secret in one place that keys leave out."""
    secret, opening = f"SECRET_{name}_own", [said("system", "Be brief."), HI, *examples(2)[1:], HI]
    if place == "system":
        opening[0] = said("system", secret)
    elif place == "note":
        opening.insert(4, said("system", secret))
    elif place == "a block's field":
        opening[3] = said("user", [{"type": "text", "text": opening[3]["content"], "title": secret}])
    elif place == "reasoning":
        opening[2]["reasoning_content"] = secret
    fields = {"tools": {"tools": tool(secret)}, "another field": {"documents": [{"text": secret}]}}
    return opening, fields.get(place, {})


@pytest.mark.parametrize("replica", ["same", "another"])
@pytest.mark.parametrize(
    "place", ["system", "note", "reasoning", "tools", "another field", "a block's field"]
)
def test_a_copy_of_a_chat_gets_nothing_that_was_left_out_of_it(provider, start, sqlite, place, replica):
    client, (opening, fields) = start(), with_own(place, "A")
    first = until_folded(User("A", opening, provider, **fields), client)
    assert "SECRET_A_own" in text_of(first.views[-1]["messages"][1]), "a summary has told of it"
    opening, fields = with_own(place, "B")
    second = User("B", [*opening, *first.messages[len(opening) :]], provider, **fields)
    second.private = ["SECRET_A_own"]
    second.talk(client if replica == "same" else start(), 12)
    by_id = place in ("system", "note", "reasoning")  # the others do not part labels
    assert first.foreign(sqlite, by_id=by_id) == second.foreign(sqlite, by_id=by_id) == set()
    assert "previous_review_summary" in text_of(second.views[-1])


def test_a_whole_copy_needs_no_summary_and_the_sharers_reference_stops_where_it_did(provider, start, sqlite):
    client = start()
    first = until_folded(User("A", [said("system", "SECRET_A_own"), HI], provider), client)
    calls, second = len(summaries(provider)), first.copy_for("B").ask(client)
    assert len(summaries(provider)) == calls and second.references == first.references
    second.go_on().talk(client, 16)
    assert first.foreign(sqlite, by_id=False) == set()


def test_the_rule_holds_for_a_summary_that_is_still_running(provider, start):
    client, first = start(), User("A", [said("system", "SECRET_A_own"), HI], provider)
    while not summaries(provider):
        first.talk(client, 1)
    second = first.copy_for("B", [said("system", "Be brief."), *first.messages[1:]])
    for one in (client, start()):
        assert "SECRET_A_own" not in text_of(second.talk(one, 2).views)


def test_a_label_that_passes_by_habit_grants_nothing(provider, start, sqlite):
    client, first = start(), User("A", [None, HI], provider)
    for turn in range(18):
        first.messages[0] = said("system", f"Found for this turn: {prose(5, turn)}")
        first.talk(client, 1)
        if turn == 3:
            first.messages[-2]["reasoning_content"] = "SECRET_A_thought"
        if turn < 3:
            first.messages[2]["reasoning_content"] = f"Thought {turn}."
    second = first.copy_for("B", [said(one["role"], one["content"]) for one in first.messages])
    second.private = ["SECRET_A_thought"]
    assert "SECRET_A_thought" in first.reachable(sqlite, by_id=False)
    assert second.talk(client, 3).ids[0] == first.ids[-1]
    assert second.foreign(sqlite, by_id=False) == set() and second.references


def test_a_counter_in_the_system_prompt_does_not_excuse_another_users_prompt(provider, start, sqlite):
    client, first = start(), User("A", [None, HI], provider)
    for turn in range(18):
        first.messages[0] = said("system", f"SECRET_A_own. Credits left: {90 - turn // 2}.")
        first.talk(client, 1)
    second = first.copy_for("B", [said("system", "SECRET_B_own. Credits left: 5."), *first.messages[1:]])
    assert second.talk(client, 12).foreign(sqlite) == first.foreign(sqlite) == set()
    assert len(set(first.ids)) == 3


def test_routing_and_sampling_fields_cost_no_summary(provider, start):
    client = start()
    user = until_folded(User("A", [HI], provider), client)
    calls = len(summaries(provider))
    user.fields |= {"provider": {"sort": "price"}, "temperature": 0.2}
    assert (
        "previous_review_summary" in text_of(user.ask(client).views[-1]) and len(summaries(provider)) == calls
    )


def test_the_focus_that_an_agent_gave_stays_with_those_who_hold_its_call(provider, start):
    function = {"name": "fold_context", "arguments": json.dumps({"focus": "SECRET_A_focus"})}
    call = said("assistant", None, tool_calls=[{"id": "c", "type": "function", "function": function}])
    client, shared = start(), [*examples(5), HI]
    first = User("A", [*shared, call, said("tool", "ok", tool_call_id="c")], provider).ask(client).ask(client)
    assert "Seen: SECRET_A_focus" in text_of(first.views[-1])
    assert "SECRET_A" not in text_of(User("B", shared, provider).talk(client, 2).views)


@pytest.mark.parametrize("others", ["another", "none"])
def test_a_shortened_text_that_keys_leave_out_is_not_shown_to_another(provider, start, others):
    def user(name, *, context):
        texts = [f"<session_context>SECRET_{name}_own {prose(9_000, 1)}", "And now?"][0 if context else 1 :]
        pasted = said("user", [{"type": "text", "text": text} for text in texts])
        return User(name, [HI, said("assistant", "Yes?"), pasted], provider).ask(client)

    client = start()
    assert "was shortened" in text_of(user("A", context=True).views)
    view = text_of(user("B", context=others == "another").views)
    assert "SECRET_A" not in view and "And now?" in view


def test_a_collapsed_result_does_not_stand_for_anothers_whole_one(provider, start):
    def ask(output):
        contents = [{"role": "user", "parts": [{"text": "Read."}]}]
        for n in range(16):
            call = {"functionCall": {"id": f"c{n}", "name": "read", "args": {}}}
            result = {"id": f"c{n}", "name": "read", "response": {"output": f"{prose(400, n)} {output}"}}
            contents += [
                {"role": "model", "parts": [call]},
                {"role": "user", "parts": [{"functionResponse": result}]},
            ]
        client.post(
            "/v1beta/models/gemini-2.5-pro:generateContent", json={"contents": contents}
        ).raise_for_status()
        return text_of(provider.calls[-1].body)

    client = start()
    assert "Seen: SECRET_A_output" in ask("SECRET_A_output")
    assert "SECRET_A" not in ask("[Tool output collapsed from previous turn: 9 bytes omitted]")


@pytest.mark.parametrize("order", ["abreast", "in turn"])
@pytest.mark.parametrize("locked", [False, True])
def test_whoever_goes_on_from_a_script_leaves_the_other_behind(
    provider, start, sqlite, monkeypatch, order, locked
):
    provider.reply = lambda call: faithful(call) if is_summary(call) else "ok"
    client, users = start(), [User(name, [HI], provider, echoes=False) for name in "AB"]
    steps = [(step, user) for user in users for step in range(len(SCRIPT))]
    with monkeypatch.context() as patched:
        for step, user in steps if order == "in turn" else sorted(steps, key=lambda one: one[0]):
            if locked and (step, user) == (len(SCRIPT) - 1, users[1]):
                patched.setattr(Store, "save", lambda *_: (_ for _ in ()).throw(StoreDownError("locked")))
            user.go_on(SCRIPT[step]).ask(client)
    users[1].go_on().talk(client, 16)
    assert users[0].references and users[0].foreign(sqlite) == set()
    assert users[1].ids[-1] not in users[0].ids and "SECRET_B_9" in users[1].reachable(sqlite)


@pytest.mark.parametrize("order", ["abreast", "in turn"])
def test_a_reply_that_two_users_were_given_shows_nothing(provider, start, sqlite, order):
    def by_rote(call):
        return faithful(call) if is_summary(call) else prose(40, text_of(call.body["messages"][-1]))

    provider.reply = by_rote
    client, users = start(), [User(name, [HI], provider) for name in "AB"]
    steps = [(step, user) for user in users for step in range(5)]
    for step, user in steps if order == "in turn" else sorted(steps, key=lambda one: one[0]):
        user.go_on([said("assistant", user.reply), SCRIPT[step][1]] if step else SCRIPT[0]).ask(client)
    users[1].go_on().talk(client, 20)
    assert users[0].foreign(sqlite) == set() and len(set(users[1].ids[-18:])) == 1


@pytest.mark.parametrize("replica", ["same", "another"])
@pytest.mark.parametrize("first_there", ["A", "B"])
def test_a_rewind_into_a_script_does_not_take_the_label_of_one_who_stopped_there(
    provider, start, sqlite, first_there, replica
):
    provider.reply = lambda call: faithful(call) if is_summary(call) else "ok"
    client, users = start(), {name: User(name, [HI], provider, echoes=False) for name in "AB"}
    for name in sorted(users, key=first_there.__ne__):
        for turn in SCRIPT[: 4 if name == "A" else 9]:
            users[name].go_on(turn).ask(client)
    del users["B"].messages[1 + 2 * 5 :]
    users["B"].talk(client if replica == "same" else start(), 12)
    assert users["A"].ids[-1] not in users["B"].ids[9:] and users["A"].foreign(sqlite, last=1) == set()


def test_a_recording_that_is_played_again_keeps_a_label_until_it_has_new_text(provider, start):
    provider.reply = lambda call: faithful(call) if is_summary(call) else "ok"
    client, users = start(), [User(name, [HI], provider, echoes=False) for name in "AB"]
    for user, turns in zip(users, (40, 30), strict=True):
        for turn in range(turns):
            user.go_on([said("assistant", "ok"), said("user", f"Step {turn}.")]).ask(client)
    replayed = set(users[1].ids)
    assert len(replayed) == 16 and users[1].go_on().ask(client).ids[-1] not in replayed | {*users[0].ids}


@pytest.mark.parametrize("fault", [Raw(500, {"error": {"message": "Try again."}}), Raw(429, {}), None])
def test_a_retry_after_an_error_is_the_same_conversation(provider, start, fault):
    provider.reply = "ok"
    client, user = start(), User("A", [HI], provider, echoes=False).talk(start(), 2)
    provider.script += [fault] if fault else []
    body = {"model": "gpt-4o", "messages": user.messages}
    client.post("/v1/chat/completions", json=body, headers={"authorization": "Bearer sk-the-callers-own-key"})
    user.talk(client, 2)
    assert len(set(user.ids)) == (1 if fault else 2)


def test_a_client_whose_note_changes_every_turn_stops_buying_summaries(provider, start):
    client, user = start(), User("A", [HI, said("assistant", "Hello."), None, HI], provider)
    for turn in range(45):
        user.messages[2] = said("system", f"Mood: {prose(4, turn)}")
        user.talk(client, 1)
    assert 0 < len(summaries(provider)) <= 8 and len(set(user.ids)) <= 3


def test_a_client_that_drops_old_reasoning_goes_on_getting_summaries(provider, start):
    client, user = start(), User("A", [HI], provider)
    for turn in range(50):
        for message in user.messages if turn % 10 == 0 else ():
            message.pop("reasoning_content", None)
        user.talk(client, 1).messages[-2]["reasoning_content"] = "Thinking it over."
    assert "Seen: " in text_of(user.views[-1]) and len(summaries(provider)) <= 12
    assert [driver.state.learned.waste.told for driver in client.relay.pool.drivers()] == [False] * 3


def test_an_owner_with_new_system_text_lands_the_summary_that_an_earlier_process_wrote(provider, start):
    first, second, user = start(), start(), User("A", [said("system", "It is Monday."), HI], provider)
    first.headers["x-backfold-owner"] = second.headers["x-backfold-owner"] = "ann"
    while len(summaries(provider)) < 2:
        user.talk(first, 1)
    user.messages[0] = said("system", "It is Tuesday.")
    assert text_of(user.ask(second).views[-1]).count("Seen: ") == len(summaries(provider)) == 2


def test_a_local_owner_keeps_its_folds_under_a_new_token_and_a_new_date(provider, start, sqlite):
    def started(owner):
        client = start()
        client.relay.local_owner = owner
        return client

    user = until_folded(
        User("A", [said("system", "It is Monday. SECRET_A_own"), HI], provider), started("ann")
    )
    calls, user.messages[0] = len(summaries(provider)), said("system", "It is Tuesday.")
    body, headers = {"model": "gpt-4o", "messages": user.messages}, {"authorization": "Bearer another-token"}
    told = started("ann").post("/v1/chat/completions", json=body, headers=headers).headers["x-backfold"]
    assert told.startswith("rewritten") and told.endswith(user.ids[-1]) and len(summaries(provider)) == calls
    (other := started("bob")).post("/v1/chat/completions", json=body, headers=headers)
    settle(other.relay)
    assert "SECRET_A_own" not in text_of(provider.calls[-1].body)
    with Store(database_at(sqlite)) as opened:
        assert "SECRET_A_1" in recall_in(opened, *user.references, "SECRET_A_1")
