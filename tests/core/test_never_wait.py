"""`Policy(never_wait=True)`: bridging a running summary, and starting one early."""

import pytest
from support.conversations import Agent
from support.summarizers import ClockedSession, Recorder
from support.validator import validate
from support.views import CLEARED, grow, grown, kinds, text_of

from backfold import Policy, Session

WINDOW = 20_000
NEVER = Policy(never_wait=True)
PROSE = " ".join(f"fact{number}" for number in range(400))


def talk(*rounds):
    """For each round, the tokens of the model's own text and of its tool's output."""
    messages = [{"role": "user", "content": "Start."}]
    for number, (said, output) in enumerate(rounds):
        call = {
            "id": f"c{number}",
            "type": "function",
            "function": {"name": f"read{number}", "arguments": "{}"},
        }
        messages += [
            {"role": "assistant", "content": "say " * said, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "out " * output},
        ]
    return messages


def words(text):
    return len(text.split())


def test_a_running_summary_is_bridged_and_its_fold_shows_all_that_a_wait_would_have(format):
    agent, summarizer = grown(format, 12_100), Recorder(gated=True)
    with (
        Session(window=WINDOW, summarizer=summarizer, policy=NEVER) as session,
        Session(window=WINDOW, summarizer=Recorder()) as usual,
    ):
        assert kinds(session.prepare(agent.request())) == kinds(usual.prepare(agent.request())) == ["started"]
        view = session.prepare(grow(agent, 16_100).request())
        validate(format, view.request)
        (event,) = view.events
        assert (event.kind, event.reason, event.success) == ("cleared", "bridge", True)
        assert text_of(view.request).count(CLEARED) == event.cleared_count
        assert 0.7 < view.tokens / WINDOW < 0.8
        assert "summary" in event.message() and "摘要" in event.message("zh")
        summarizer.gate.set()
        assert session.wait(20) and usual.wait(20)
        view = session.prepare(agent.request())
        assert (kinds(view), view.request) == (["compressed"], usual.prepare(agent.request()).request)
    assert len(summarizer.requests) == 1
    assert CLEARED not in summarizer.read


def test_a_jump_past_the_hard_threshold_starts_a_summary_and_bridges_it():
    summarizer = Recorder(gated=True)
    with Session(window=WINDOW, summarizer=summarizer, policy=NEVER) as session:
        assert kinds(session.prepare(grown("openai", 22_000).request())) == ["started", "cleared"]
        summarizer.gate.set()


@pytest.mark.parametrize(("rounds", "expected"), [(17, ["started"]), (21, ["started", "compressed"])])
def test_with_nothing_to_clear_it_waits_only_if_the_view_does_not_fit(rounds, expected):
    session = Session(window=WINDOW, summarizer=Recorder(), policy=NEVER, counter=words)
    assert kinds(session.prepare(talk(*[(1000, 1)] * rounds))) == expected


def test_outputs_after_the_cut_come_back_when_the_fold_lands():
    summarizer, prose = Recorder(gated=True), [(1000, 1)] * 12
    with Session(window=WINDOW, summarizer=summarizer, policy=NEVER, counter=words) as session:
        session.prepare(talk(*prose))
        request = talk(*prose, *[(1, 1000)] * 8)
        assert kinds(session.prepare(request)) == ["cleared"]
        summarizer.gate.set()
        session.wait(20)
        view = session.prepare(request)
    assert (kinds(view), view.request[-16:]) == (["compressed"], request[-16:])


def test_a_summary_that_clearing_has_outdone_is_no_failure():
    summarizer, outputs = Recorder(gated=True), [(1, 1500)] * 8
    policy = Policy(never_wait=True, max_failures=1)
    with Session(
        window=WINDOW, summarizer=lambda r: summarizer(r) and PROSE, policy=policy, counter=words
    ) as s:
        s.prepare(talk(*outputs))
        request = talk(*outputs, *[(3000, 1)] * 4)
        assert kinds(s.prepare(request)) == ["cleared"]
        summarizer.gate.set()
        s.wait(20)
        events = s.prepare(request).events
    assert [(event.kind, event.reason) for event in events[:2]] == [
        ("started", "hard"),
        ("skipped", "bridged"),
    ]


def test_a_manual_fold_still_waits():
    session = Session(window=WINDOW, summarizer=Recorder(), policy=NEVER)
    assert kinds(session.compress(grown("openai", 16_100).request())) == ["started", "compressed"]


@pytest.mark.parametrize(
    ("never_wait", "latency", "early"), [(True, 100, True), (True, 5, False), (False, 100, False)]
)
def test_a_slow_summarizer_is_started_before_the_soft_threshold(never_wait, latency, early):
    summarizer, policy = Recorder(gated=True), Policy(never_wait=never_wait)
    session = ClockedSession(window=WINDOW, summarizer=summarizer, policy=policy, counter=words)
    starts = []
    for rounds in range(12, 45):
        session.now += 5
        view = session.prepare(talk(*[(1000, 1)] * rounds))
        if "started" in kinds(view):
            starts.append(view.tokens / WINDOW)
            session.now += 0 if summarizer.gate.is_set() else latency
            summarizer.gate.set()
            assert session.wait(20)
            if len(starts) == 2:
                break
    assert starts[0] >= 0.6
    assert (starts[1] < 0.6) == early


def test_a_failing_summarizer_still_opens_the_breaker():
    agent, reasons = Agent("openai", plain=True), set()
    session = Session(window=8_000, summarizer=Recorder("error"), policy=NEVER)
    while "circuit_breaker:3" not in reasons:
        assert len(agent.messages) < 200
        reasons |= {event.reason for event in session.prepare(agent.step().request()).events}
        session.wait(20)
