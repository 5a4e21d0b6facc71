"""Each step of the ladder."""

import logging

import pytest
from support.conversations import Agent
from support.summarizers import FAULTS, REASONS, ClockedSession, Recorder
from support.users import prose
from support.validator import messages_of, validate
from support.views import CLEARED, grow, grown, kinds, memory_of, play, text_of, with_messages

from backfold import CompressionError, ContextOverflowError, Policy, Session
from backfold.core import folding
from backfold.session.jobs import JobThread
from backfold.transcript.counting import estimate

WINDOW = 20_000


def test_under_the_soft_threshold_the_view_equals_the_request(format):
    agent, summarizer = grown(format, 11_000), Recorder()
    view = Session(window=WINDOW, summarizer=summarizer).prepare(agent.request())
    assert (view.request, view.events, summarizer.requests) == (agent.request(), [], [])


def test_the_soft_threshold_starts_one_job_and_does_not_wait(format):
    agent, summarizer = grown(format, 12_100), Recorder(gated=True)
    with Session(window=WINDOW, summarizer=summarizer) as session:
        assert kinds(session.prepare(agent.request())) == ["started"]
        view = session.prepare(agent.step().request())
        assert (view.request, view.events) == (agent.request(), [])
        summarizer.gate.set()
        assert session.wait(20)
        view = session.prepare(agent.step().request())
    assert (kinds(view), len(summarizer.requests)) == (["compressed"], 1)
    assert "Summary number 1." in memory_of(view)
    assert messages_of(view.request)[-6:] == agent.messages[-6:]


def test_the_hard_threshold_folds_now_and_lands_near_the_target(format):
    agent = grown(format, 16_100)
    view = Session(window=WINDOW, summarizer=Recorder()).prepare(agent.request())
    assert kinds(view) == ["started", "compressed"]
    assert 0.25 < view.tokens / WINDOW <= 0.35
    assert "<previous_review_summary>" in text_of(messages_of(view.request)[format == "openai"])
    assert messages_of(view.request)[-1] is agent.messages[-1]


def test_the_hard_threshold_waits_for_the_running_job(monkeypatch):
    agent, summarizer = grown("openai", 12_100), Recorder(gated=True)
    session = Session(window=WINDOW, summarizer=summarizer)
    session.prepare(agent.request())
    wait = JobThread.wait
    monkeypatch.setattr(JobThread, "wait", lambda *given: summarizer.gate.set() or wait(*given))
    assert kinds(session.prepare(grow(agent, 16_100).request())) == ["compressed"]
    assert len(summarizer.requests) == 1


def test_a_late_summary_of_an_edited_prefix_does_not_land():
    agent, summarizer = grown("openai", 12_100), Recorder()
    session = Session(window=WINDOW, summarizer=summarizer)
    session.prepare(agent.request())
    session.wait()
    agent.messages[3]["content"] += " and one more thing"
    view = session.prepare(agent.request())
    assert (view.request, kinds(view)) == (agent.request(), ["started"])


def test_a_rewind_and_a_fork_use_the_folds_that_stand(format):
    agent, summarizer = Agent(format, plain=True), Recorder()
    session = Session(window=8_000, summarizer=summarizer)
    requests = []
    for _ in range(45):
        requests.append((agent.request(), play(session, agent, 1)[0]))
    calls = len(summarizer.requests)
    landed = [(request, view) for request, view in requests if "compressed" in kinds(view)]
    assert len(landed) > 2
    for request, view in [*reversed(landed), requests[2], landed[-1]]:
        assert session.prepare(request).request == view.request
    assert len(summarizer.requests) == calls


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.one_format
def test_a_failed_summary_degrades_to_clearing(format, fault, caplog):
    agent = grown(format, 16_100)
    with caplog.at_level(logging.INFO, "backfold"):
        view = Session(window=WINDOW, summarizer=Recorder(fault)).prepare(agent.request())
    event, text = view.events[-1], text_of(view.request)
    assert (event.kind, event.success, event.degraded, event.reason) == (
        "degraded",
        True,
        True,
        REASONS[fault],
    )
    assert event.cleared_count == text.count(CLEARED) == len(agent.output_markers) - 3
    assert all(marker in text for marker in agent.output_markers[-3:] + agent.round_markers)
    assert not memory_of(view)
    assert [record.levelname for record in caplog.records] == ["INFO"]
    assert f"cleared: {event.cleared_count}" in caplog.text
    assert event.reason in caplog.text


def test_a_failed_background_summary_changes_nothing(caplog):
    agent = grown("openai", 12_100)
    session = Session(window=WINDOW, summarizer=Recorder("error"), policy=Policy(stop_on_failure=True))
    session.prepare(agent.request())
    assert session.wait(20)
    view = session.prepare(agent.request())
    assert (view.request, kinds(view)) == (agent.request(), ["failed"])
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_clearing_spares_the_whole_newest_round(format):
    agent = grown(format, 14_500).step(calls=6)
    text = text_of(Session(window=WINDOW, summarizer=Recorder("error")).prepare(agent.request()).request)
    assert [marker in text for marker in agent.output_markers[-7:]] == [False] + [True] * 6


@pytest.mark.parametrize(
    ("policy", "cleared"),
    [
        ({}, "ab"),
        ({"protect_tools": ["a"]}, "b"),
        ({"clear_tools": ["a"]}, "a"),
        ({"min_clear_tokens": 2000}, ""),
    ],
)
def test_what_is_cleared_can_be_chosen(format, policy, cleared):
    agent = Agent(format, plain=True).run(26, calls=[("a", {}), ("b", {})]).step(calls=[("b", {})] * 3)
    agent.step(calls=[("a", {})], output_chars=40).run(3)
    session = Session(window=24_000, summarizer=Recorder("error"), policy=Policy(**policy, hard=0.61))
    text = text_of(session.prepare(agent.request()).request)
    assert (
        "".join(tool for tool, marker in zip("ab", agent.output_markers, strict=False) if marker not in text)
        == cleared
    )
    assert agent.output_markers[-4] in text  # too small to be worth it


def test_the_breaker_opens_probes_and_closes():
    agent, summarizer = grown("openai", 16_100), Recorder("error")
    session = ClockedSession(window=WINDOW, summarizer=summarizer, policy=Policy(clear_tools=[]))

    def turn():
        return session.prepare(agent.request()).events[-1].reason, len(summarizer.requests)

    assert [turn() for _ in range(4)] == [("error", 1), ("error", 2), ("error", 3), ("circuit_breaker:3", 3)]
    session.now += 299
    assert turn() == ("circuit_breaker:3", 3)
    session.now += 1
    assert [turn(), turn()] == [("error", 4), ("circuit_breaker:3", 4)]
    summarizer.fault = None
    assert kinds(session.compress(agent.request()))[-1] == "compressed"
    summarizer.fault = "empty"
    agent.run(35)
    assert turn()[0] == "empty"


def test_with_nothing_to_clear_the_request_is_sent_if_it_fits():
    agent = grown("openai", 16_100)
    options = {"window": WINDOW, "summarizer": Recorder("error")}
    view = Session(**options, policy=Policy(clear_tools=[])).prepare(agent.request())
    assert (view.request, kinds(view)[-1], view.events[-1].success) == (agent.request(), "failed", False)
    with pytest.raises(CompressionError, match="the server is down") as raised:
        Session(**options, policy=Policy(clear_tools=[], stop_on_failure=True)).prepare(agent.request())
    assert type(raised.value) is CompressionError
    with pytest.raises(ContextOverflowError) as raised:
        Session(**options, policy=Policy(clear_tools=[])).prepare(grow(agent, 21_000).request())
    assert (raised.value.event.kind, raised.value.event.reason) == ("failed", "error")


def test_an_oversized_newest_round_keeps_head_and_tail(format):
    agent, summarizer = grown(format, 6_000).step(calls=2, output_chars=200_000), Recorder()
    session = Session(window=WINDOW, summarizer=summarizer)
    view = session.prepare(agent.request())
    validate(format, view.request)
    assert kinds(view)[-2:] == ["shortened", "compressed"]
    assert 0.5 * WINDOW < view.tokens < 0.8 * WINDOW
    assert [text_of(view.request).count(marker) for marker in agent.output_markers[-2:]] == [2, 2]
    session.compress(agent.run(2).request())
    assert len(summarizer.read) > 400_000  # the originals, not the shortened ones


def test_call_arguments_are_never_edited(format):
    agent = grown(format, 2_000).step(calls=[("write", {"content": "one line of a patch\n" * 6_000})])
    with pytest.raises(ContextOverflowError, match="only tool outputs and pasted text can be shortened"):
        Session(window=WINDOW).prepare(agent.request())


def test_a_frozen_zone_with_no_room_names_the_sizes():
    agent, summarizer = grown("openai", 3_000), Recorder()
    agent.messages[0]["content"] = "Follow these rules. " * 6_000
    with pytest.raises(ContextOverflowError, match=r"take about \d\d,\d\d\d tokens.*budget of 20,000"):
        Session(window=WINDOW, summarizer=summarizer).prepare(agent.request())
    assert not summarizer.requests


@pytest.mark.parametrize("share", [0.4, 0.62, 0.82])
def test_a_large_frozen_zone_does_not_fold_on_every_turn(share):
    agent = Agent("openai", plain=True)
    agent.messages[0]["content"] = "word " * int(50_000 * share)
    views = play(Session(window=50_000, summarizer=Recorder()), agent, 80)
    assert 1 <= sum("compressed" in kinds(view) for view in views) <= 20
    assert max(view.tokens for view in views) < 50_000


@pytest.mark.parametrize(
    ("tokens", "pause", "cleared"),
    [
        (5_000, 3599, False),
        (5_000, 3600, True),
        (13_000, 400, False),
        (14_500, 359, False),
        (14_500, 360, True),
    ],
)
def test_clearing_after_a_pause(tokens, pause, cleared):
    agent = grown("openai", tokens)
    with ClockedSession(window=WINDOW, policy=Policy(soft=0.8)) as session:
        session.prepare(agent.request())
        session.now += pause
        assert kinds(session.prepare(agent.request())) == ["cleared"] * cleared


def test_the_clearing_boundary_moves_only_under_pressure():
    session = Session(window=WINDOW, summarizer=Recorder("error"))
    views = play(session, grown("openai", 16_100), 15)
    assert sum("degraded" in kinds(view) for view in views) == 1


def test_a_tiny_conversation_is_not_summarized():
    summarizer, agent = Recorder(), Agent("openai", plain=True).run(3, output_chars=40)
    view = Session(window=WINDOW, summarizer=summarizer).compress(agent.request())
    assert (view.request, kinds(view), summarizer.requests) == (agent.request(), ["skipped"], [])


def test_a_fold_that_saves_nothing_is_discarded(monkeypatch):
    agent, long = Agent("openai", plain=True).run(4), prose(300, 1)
    monkeypatch.setattr(folding.record, "written", lambda *_, **__: ((1, prose(900, 2)),))
    view = Session(window=WINDOW, summarizer=lambda request: long).compress(agent.request())
    assert (view.request, view.events[-1].reason) == (agent.request(), "not_smaller")


def test_manual_compression_passes_on_the_focus_and_the_profile():
    summarizer, policy = Recorder(), Policy(profile="review", instructions="Keep ticket numbers.")
    session = Session(window=WINDOW, summarizer=summarizer, policy=policy)
    view = session.compress(grown("openai", 4_000).request(), focus="the parser")
    assert view.events[-1].success
    for wanted in ("the parser", "by severity", "Keep ticket numbers.", "conversation's own language"):
        assert wanted in summarizer.requests[0].instructions
    assert "MKT0001Z" in summarizer.read


@pytest.mark.parametrize(("frozen", "kept"), [(0, 1), (1, 1), (2, 2), (3, 4), (6, 6)])
def test_the_frozen_zone_is_adjustable(frozen, kept):
    agent = grown("openai", 8_000)
    view = Session(window=WINDOW, policy=Policy(frozen_messages=frozen)).compress(agent.request())
    validate("openai", view.request)
    messages = view.request["messages"]
    assert messages[2:kept] == agent.messages[2:kept]
    assert agent.messages[kept] not in messages
    assert agent.user_texts[0] in messages[1]["content"]


def test_a_greeting_is_frozen_and_a_run_with_no_user_still_folds():
    agent = grown("openai", 8_000)
    system, user, *rounds = agent.messages
    greeting = {"role": "assistant", "content": "How can I help?"}
    greeted = Session(window=WINDOW).compress(with_messages(agent, [system, greeting, user, *rounds]))
    assert greeted.request["messages"][1] is greeting
    assert "<previous_review_summary>" in greeted.request["messages"][2]["content"]
    alone = Session(window=WINDOW).compress(with_messages(agent, [system, *rounds]))
    assert alone.request["messages"][1] == {"role": "user", "content": memory_of(alone)}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fresh_session", [False, True])
@pytest.mark.broad
def test_a_caller_may_store_the_view(format, seed, fresh_session):
    agent, summarizer = Agent(format, seed, cache=False), Recorder()
    session = Session(window=12_000, summarizer=summarizer, policy=Policy(soft=0.8))
    for _ in range(8):
        session = (
            Session(window=12_000, summarizer=summarizer, policy=Policy(soft=0.8))
            if fresh_session
            else session
        )
        play(session, agent, 10, store=True)
    text = text_of(session.prepare(agent.request()).request)
    assert text.count("<previous_review_summary>") == 1
    assert len(summarizer.requests) > 1
    assert all(text.count(f"Summary number {n + 1}.") == 1 for n in range(len(summarizer.requests)))
    assert all(text.count(said) >= 1 for said in agent.user_texts)


def test_the_summarizer_reads_originals_that_a_stored_view_lost():
    agent, summarizer = grown("openai", 16_100), Recorder("error")
    session = Session(window=WINDOW, summarizer=summarizer)
    play(session, agent, 1, store=True)
    summarizer.fault, summarizer.requests = None, []
    session.compress(agent.request())
    assert "MKT0001Z" not in text_of(agent.messages)
    assert "MKT0001Z" in summarizer.read


def test_the_index_gives_way_to_a_round_that_fits_no_other_way():
    content = "word " * (18_800 * 1000 // estimate("word " * 1000))
    agent = grown("openai", 8_000).step(calls=[("write", {"content": content})], output_chars=20)
    view = Session(window=WINDOW, summarizer=Recorder()).prepare(agent.request())
    assert kinds(view)[-1] == "compressed"
    assert "<name_index>" not in memory_of(view)
    assert view.tokens <= WINDOW
