"""Clients that do more to their history than append to it."""

import logging

import pytest
from support.conversations import Agent
from support.fronts import post, proxy, settle, summaries, turns
from support.provider import Provider
from support.summarizers import Recorder
from support.users import User, prose, said
from support.views import CLEARED, grown, kinds, memory_of, play, text_of, with_messages
from support.watching import id_of

from backfold import Policy, Session
from backfold.store import originals
from backfold.store.database import database_at
from backfold.store.store import Store
from backfold.watch import reading

WINDOW = 10_000


def last_rounds(messages, turn):
    return [*messages[:2], *messages[2:][-50:]]


def masked(messages, turn):
    old = [one | {"content": "[omitted]"} if one["role"] == "tool" else one for one in messages[:-44]]
    return [*old, *messages[-44:]]


def new_opening(messages, turn):
    return [messages[0], {"role": "user", "content": f"Fix it. This is turn {turn}."}, *messages[2:]]


EDITS = {"drops_rounds": last_rounds, "edits_history": masked, "edits_opening": new_opening}


def outputs_in(request):
    return {one["content"] for one in request["messages"] if one["role"] == "tool"}


def requests(edit, count=80):
    agent = Agent("openai", plain=True)
    for turn in range(count):
        yield agent, with_messages(agent, edit(agent.step().messages, turn))


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("cause", EDITS)
@pytest.mark.broad
def test_a_session_stops_buying_summaries_that_go_unused(cause, restarts, sqlite, caplog):
    summarizer, events = Recorder(), []

    def start():
        return Session(window=WINDOW, summarizer=summarizer, store=sqlite, id="one", on_event=events.append)

    session = start()
    for _, request in requests(EDITS[cause], 45 if restarts else 80):
        view = session.prepare(request)
        assert view.tokens <= WINDOW and session.wait(20)
        if restarts:
            session.close()
            session = start()
    session.close()
    assert 0 < len(summarizer.requests) <= 8
    assert [event.reason for event in events if event.kind == "unused"] == [cause]
    assert view.events[-1].summarizer == "digest"
    assert sum(record.levelno == logging.WARNING for record in caplog.records) == 1


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("cause", EDITS)
@pytest.mark.broad
def test_the_proxy_does_too_and_its_store_stays_small_with_all_that_was_folded(
    cause, replicas, sqlite, caplog
):
    with (
        Provider() as provider,
        proxy(provider.url, store=sqlite, window=WINDOW) as first,
        proxy(provider.url, store=sqlite, window=WINDOW) as second,
    ):
        ids, hidden = [], set()
        for turn, (agent, request) in enumerate(requests(EDITS[cause], 60)):
            ids.append(id_of(post(client := [first, second][turn % replicas], agent, request=request)))
            settle(client.relay)
            hidden |= outputs_in(request) - outputs_in(turns(provider)[-1].body)
    assert 0 < len(summaries(provider)) <= 8 and len(set(ids)) <= 8
    assert [record.event.reason for record in caplog.records if record.levelno == logging.WARNING] == [cause]
    with Store(database_at(sqlite)) as opened:
        kept = {id: [found.message for found in originals.exported(opened, id)] for id in ids}
        assert hidden and hidden <= outputs_in({"messages": [one for id in kept for one in kept[id]]})
        calls = [one["tool_calls"][0]["id"] for one in kept[ids[-1]] if one.get("tool_calls")]
        assert calls == sorted(set(calls)) != []
        assert opened.run("SELECT COUNT(*) FROM backfold_items")[0][0] < 4 * len(agent.messages)


@pytest.mark.parametrize("habit", ["four rounds a request", "side requests", "a note with a reply"])
@pytest.mark.broad
def test_other_habits_do_not_hide_the_edits(habit):
    agent, note = (
        Agent("openai", plain=True),
        [{"role": "assistant", "content": "Noted."}, {"role": "user", "content": "Go."}],
    )
    with Provider() as provider, proxy(provider.url, window=WINDOW) as client:
        for turn in range(50):
            messages = last_rounds(agent.run(4 if "four" in habit else 1).messages, turn)
            post(client, agent, request=with_messages(agent, messages + note * ("note" in habit)))
            if "side" in habit:
                post(
                    client,
                    agent,
                    request=with_messages(agent, [*messages, {"role": "user", "content": "A title?"}]),
                )
            settle(client.relay)
    assert 0 < len(summaries(provider)) <= 8


def test_a_trimming_clients_export_keeps_an_answer_each_time_that_it_was_given(sqlite):
    with Provider() as provider, proxy(provider.url, store=sqlite, window=6_000) as client:
        user = User("A", [said("user", "hi")], provider)
        for turn in range(45):
            user.go_on([said("assistant", f"Offer {turn}: {prose(400, turn)}"), said("user", "yes")])
            user.ask(client, [user.messages[0], *user.messages[1:][-30:]])
    with Store(database_at(sqlite)) as opened:
        kept = [found.message for found in originals.exported(opened, user.ids[-1])]
    start = user.messages.index(kept[1])
    assert kept[1:] == user.messages[start : start + len(kept) - 1] and len(kept) > 40


def test_summaries_come_back_once_the_edits_stop():
    with Session(window=WINDOW, summarizer=Recorder()) as session:
        for agent, request in requests(new_opening, 30):  # noqa: B007
            session.prepare(request)
            assert session.wait(20)
        views = play(session, agent, 30)
    writers = [event.summarizer for view in views for event in view.events if event.kind == "compressed"]
    assert (writers[0], writers[-1]) == ("digest", "Recorder")


def test_edits_that_spare_the_folds_cost_nothing():
    def masks_early(messages, turn):
        return [
            one | {"content": prose} if one["role"] == "tool" and one not in messages[-4:] else one
            for one in messages
        ]

    prose, events = "It was shortened by the client. " * 25, []
    with Session(window=WINDOW, summarizer=Recorder(), on_event=events.append) as session:
        for _, request in requests(masks_early):
            session.prepare(request)
            assert session.wait(20)
    assert {(event.kind, event.summarizer) for event in events} == {
        ("started", "Recorder"),
        ("compressed", "Recorder"),
    }


def test_a_caller_that_stores_its_views_uses_every_summary():
    with Session(window=4_000, summarizer=Recorder()) as session:
        views = play(session, Agent("openai", plain=True), 40, store=True)
    assert "unused" not in {kind for view in views for kind in kinds(view)}
    assert "Summary number 6." in "".join(map(memory_of, views))


def apart(messages, turn):
    return [*messages, {"role": "user", "content": f"It is now 12:{turn:02}."}]


def inside(messages, turn):
    return [*messages[:-1], messages[-1] | {"content": f"{messages[-1]['content']} It is now 12:{turn:02}."}]


@pytest.mark.parametrize("note", [apart, inside])
def test_a_trailing_note_that_the_client_does_not_keep(note, sqlite):
    calls = []
    for edit, store in ((lambda messages, turn: messages, "memory"), (note, sqlite)):
        with Provider() as provider, proxy(provider.url, store=store, window=WINDOW) as client:
            ids = []
            for agent, request in requests(edit, 50):
                ids.append(id_of(post(client, agent, request=request)))
                settle(client.relay)
        calls.append(len(summaries(provider)))
    assert len(set(ids[0 if note is apart else 2 :])) == 1
    assert calls[1] - calls[0] in (0, 1)  # the notes take room, which may bring one fold forward
    assert "previous_review_summary" in text_of(turns(provider)[-1].body)
    with Store(database_at(sqlite)) as opened:
        assert opened.run("SELECT COUNT(*) FROM backfold_items WHERE kind = 'message'")[0][0] < 100
        assert reading.count(opened) == len(set(ids))


@pytest.mark.parametrize("restarts", [False, True])
def test_what_was_cleared_stays_cleared_past_a_trailing_note(restarts, sqlite):
    agent, options = grown("openai", 8_200), {"summarizer": Recorder("error"), "policy": Policy(soft=0.8)}
    session, views = Session(window=WINDOW, store=sqlite, id="one", **options), []
    for turn in range(2):
        views.append(session.prepare(with_messages(agent, apart(agent.step().messages, turn))))
        if restarts or turn:
            session.close()
            session = Session(window=WINDOW, store=sqlite, id="one", **options)
    session.close()
    first, second = (view.request["messages"] for view in views)
    assert CLEARED in text_of(first) and (second[: len(first) - 1], views[1].events) == (first[:-1], [])
