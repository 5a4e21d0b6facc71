"""Sessions that share a store: restarts, and replicas that run side by side."""

import asyncio
import json
import os
import random

import pytest
from support.conversations import Agent
from support.summarizers import ClockedSession, Recorder
from support.validator import validate
from support.views import CLEARED, grow, grown, kinds, memory_of, play, text_of

from backfold import Policy, Session
from backfold.store import originals
from backfold.store.database import database_at
from backfold.store.lease import LEASE_SECONDS
from backfold.store.retention import delete
from backfold.store.store import Store

SEEDS = range(int(os.environ.get("BACKFOLD_SEEDS", 2)))


@pytest.fixture
def start(store):
    sessions = []

    def start(summarizer=None, id="one", window=6_000, **options):
        sessions.append(ClockedSession(window=window, summarizer=summarizer, store=store, id=id, **options))
        return sessions[-1]

    yield start
    for session in sessions:
        session.close()


def exported(store, id="one"):
    with Store(database_at(store)) as opened:
        return [original.message for original in originals.exported(opened, id)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.broad
def test_a_restart_on_every_turn_sends_what_one_long_session_sends(store, format, seed):
    agent, steady, restarted = Agent(format, seed), Recorder(), Recorder()
    with Session(window=8_000, summarizer=steady) as control:
        for turn in range(45):
            steady.fault = restarted.fault = "error" if 20 <= turn < 28 else None
            expected = control.prepare(agent.request())
            with Session(window=8_000, summarizer=restarted, store=store, id="one") as session:
                view = session.prepare(agent.request())
                for each in (control, session):
                    assert each.wait(20)
                    if turn == 30:
                        each.pin("Never touch the billing code.")
            assert (json.dumps(view.request), view.events) == (json.dumps(expected.request), expected.events)
            agent.step(sent=view.request, output_chars=1_500 if turn % 2 else None)
    assert restarted.requests == steady.requests
    assert "Never touch the billing code." in memory_of(view)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.broad
def test_replicas_that_take_turns_at_random_write_each_summary_once(start, format, seed):
    agent, alone, shared = Agent(format, seed), Recorder(), Recorder()
    replicas, choose = [start(shared, window=8_000) for _ in range(3)], random.Random(seed).choice
    with Session(window=8_000, summarizer=alone) as control:
        for _ in range(45):
            replica = choose(replicas)
            view = replica.prepare(agent.request())
            assert view.request == control.prepare(agent.request()).request
            validate(format, view.request)
            assert replica.wait(20) and control.wait(20)
            agent.step(sent=view.request, output_chars=1_500)
    assert shared.requests == alone.requests != []


def test_a_running_summary_is_awaited_by_the_others(start):
    writer, idle, agent = Recorder(gated=True), Recorder(), grown("openai", 3_800)
    assert kinds(start(writer).prepare(agent.request())) == ["started"]
    assert writer.entered.wait(20)
    second = start(idle)
    assert kinds(second.prepare(agent.step().request())) == []
    writer.gate.set()
    assert "Summary number 1." in memory_of(second.prepare(grow(agent, 4_900).request()))
    assert (len(writer.requests), idle.requests) == (1, [])


@pytest.mark.parametrize("end", ["dies", "closes"])
def test_another_takes_over_from_a_writer_that_is_gone(start, end):
    stuck, heir, agent = Recorder(gated=True), Recorder(), grown("openai", 3_800)
    first, second = start(stuck), start(heir)
    first.prepare(agent.request())
    assert stuck.entered.wait(20)
    second.prepare(agent.step().request())
    if end == "dies":
        second.now += LEASE_SECONDS  # the first's clock stands still, so it renews nothing
    else:
        first.close()
    assert second.wait(20)
    assert kinds(second.prepare(agent.step().request())) == ["compressed"]
    assert heir.requests == stuck.requests
    stuck.gate.set()


def test_the_breaker_and_the_clearings_survive_and_a_failure_counts_once(start):
    failing, agent = Recorder("error"), grown("openai", 3_000)
    view = [play(start(failing), agent, 1, output_chars=1_000)[0] for _ in range(25)][-1]
    assert len(failing.requests) == 3
    again = start(failing).prepare(agent.request())
    assert text_of(again.request).count(CLEARED) >= text_of(view.request).count(CLEARED) > 0
    assert len(failing.requests) == 3


def test_what_usage_taught_survives(start):
    request = grown("openai", 2_000).request()
    with start() as first:
        first.prepare(request)
        first.observe({"usage": {"prompt_tokens": 3_000}})
    assert start().prepare(request).tokens == 3_000


def test_stripped_thinking_and_a_stated_window_survive(start):
    agent, first = (
        Agent("anthropic", model="claude-opus-5-5", plain=True, thinking="adaptive"),
        start(window=50_000),
    )
    play(first, agent, 20, output_chars=1_000)
    first.prepare(agent.request())
    assert first.observe_error("prompt is too long: 9000 tokens > 6000 maximum")
    first.close()
    view = start(window=50_000).prepare(agent.request())
    assert (kinds(view)[-1], view.events[-1].budget) == ("compressed", 5_500)
    assert '"thinking": "' not in json.dumps(view.request["messages"])
    assert start(window=50_000).prepare(agent.request()).request == view.request


def test_an_edit_after_the_cut_keeps_the_fold_and_one_before_it_does_not(start):
    summarizer, agent = Recorder(), grown("openai", 6_000)
    folded = memory_of(start(summarizer).prepare(agent.request()))
    agent.messages[-1] = agent.messages[-1] | {"content": "Another output."}
    assert memory_of(start(summarizer).prepare(agent.request())) == folded
    calls = len(summarizer.requests)
    agent.messages[3] = agent.messages[3] | {"content": "Edited."}
    assert memory_of(start(summarizer).prepare(agent.request())) != folded
    assert len(summarizer.requests) > calls


def test_originals_are_recalled_after_a_restart_by_that_id_alone(start, format):
    agent = grown(format, 5_000)
    start(Recorder()).prepare(agent.request())
    marker = agent.output_markers[0]
    assert marker in start().recall(marker).partition("\n")[2]
    assert marker in asyncio.run(start().arecall(marker)).partition("\n")[2]
    other = start(summarizer := Recorder(), id="two")
    assert other.recall(marker).startswith("No match")
    other.prepare(agent.request())
    assert summarizer.requests


def test_a_cleared_outputs_reference_opens_after_a_restart(start):
    agent = grown("openai", 5_000)
    view = start(Recorder("error")).prepare(agent.request())
    reference = view.request["messages"][3]["content"].rpartition(" ")[2]
    assert agent.messages[3]["content"][:200] in start().recall(reference)


@pytest.mark.one_format
def test_the_originals_are_the_callers_messages_unchanged(start, store, format):
    agent = Agent(format, 1, images=True, unknown=True, wide=True, cache=False)
    agent.step(say="A lone surrogate \ud83d, a NUL \0, and the same twice.").step(say="Go.").step(say="Go.")
    play(start(window=8_000), agent, 30, output_chars=2_000)
    found = exported(store)
    assert len(found) > 30
    assert json.dumps(found) == json.dumps(agent.messages[: len(found)])


def test_a_caller_that_stores_its_views_loses_no_original(start, store):
    agent = Agent("openai", plain=True)
    for _ in range(30):
        play(start(Recorder()), agent, 1, store=True, output_chars=2_000)
    everything = text_of([exported(store), agent.messages])
    assert all(marker in everything for marker in agent.markers)
    assert "previous_review_summary" not in text_of(exported(store))


def test_stored_views_export_each_original_once_and_none_of_our_notes(start, store):
    agent, summarizer = Agent("openai", plain=True), Recorder()
    session = start(summarizer)
    for turn in range(40):
        summarizer.fault = "error" if turn % 12 < 6 else None
        session.now += 400
        play(session, agent, 1, store=True, output_chars=2_000)
    texts = list(map(text_of, exported(store)))
    assert {sum(marker in text for text in texts) for marker in agent.markers[:50]} == {1}
    assert not any(CLEARED in text for text in texts)


def test_recall_finds_what_another_replica_has_just_folded(start):
    agent, first = grown("openai", 2_000), start()
    first.prepare(agent.request())
    start().prepare(grow(agent, 5_000).request())
    assert first.recall(agent.output_markers[0]).startswith("Matches")


def test_a_live_session_stores_everything_again_after_a_delete(start, store):
    agent, session = grown("openai", 5_000), start()
    session.prepare(agent.request())
    with Store(database_at(store)) as opened:
        delete(opened, ["one"])
    session.now += 1
    session.pin("This makes the row again.")
    play(session, agent, 12)
    found = exported(store)
    assert found == agent.messages[: len(found)] != []


def test_a_pin_is_kept_with_no_turn_at_all(start):
    with start() as first:
        first.pin("Keep the old API.")
    assert "Keep the old API." in memory_of(start().prepare(grown("openai", 5_000).request()))


def test_a_cancelled_summary_lands_nowhere(start):
    summarizer, agent = Recorder(), grown("openai", 3_800)
    with start(summarizer) as first:
        first.prepare(agent.request())
        assert first.wait(20)
        first.cancel()
    assert "Summary number 1." not in memory_of(start(summarizer).prepare(grow(agent, 4_900).request()))


def test_the_pause_before_a_restart_counts_for_idle_clearing(start):
    agent, policy = grown("openai", 3_000), Policy(idle=100)
    start(policy=policy).prepare(agent.request())
    later = start(policy=policy)
    later.now = 100.0
    assert kinds(later.prepare(agent.step().request())) == ["cleared"]


def test_tasks_share_one_async_session(store):
    summarizer, request = Recorder(), grown("openai", 5_000).request()

    async def main():
        async with Session(window=6_000, summarizer=summarizer, store=store, id="one") as session:
            return await asyncio.gather(*(session.aprepare(request) for _ in range(5)))

    first = asyncio.run(main())
    calls = len(summarizer.requests)
    assert {json.dumps(view.request) for view in first + asyncio.run(main())} == {
        json.dumps(first[0].request)
    }
    assert len(summarizer.requests) == calls


def test_an_event_names_the_summarizer_that_wrote_the_fold(start):
    agent, first = grown("openai", 3_800), start(Recorder())
    first.prepare(agent.request())
    assert first.wait(20)
    (event,) = start().prepare(agent.step().request()).events
    assert (event.kind, event.summarizer) == ("compressed", "Recorder")


def test_a_live_session_sees_a_pin_that_was_made_after_a_delete(start, store):
    agent, live = grown("openai", 500), start()
    with start() as first:
        first.pin("Keep the old API.")
    live.prepare(agent.request())
    with Store(database_at(store)) as opened:
        delete(opened, ["one"])
    with start() as second:
        second.now = 1.0
        second.pin("Drop the cache.")
    assert "Drop the cache." in memory_of(live.prepare(grow(agent, 5_000).request()))
