"""`Policy(never_wait=True)`: folding at once with the record, and adding the summary later."""

import pytest
from support.conversations import Agent
from support.promises import MARKER
from support.summarizers import Recorder
from support.validator import validate
from support.views import CLEARED, grow, grown, kinds, memory_of, text_of

from backfold import Policy, Session

WINDOW = 20_000
NEVER = Policy(never_wait=True)


def outcomes(view):
    return [(event.kind, event.reason, event.summarizer) for event in view.events]


def test_it_folds_at_once_and_adds_the_summary_when_the_view_next_changes(format):
    agent, summarizer = grown(format, 12_100), Recorder(gated=True)
    with Session(window=WINDOW, summarizer=summarizer, policy=NEVER) as session:
        assert kinds(session.prepare(agent.request())) == ["started"]
        folded = session.prepare(grow(agent, 16_100).request())
        validate(format, folded.request)
        assert outcomes(folded) == [("compressed", "hard", "digest")]
        assert folded.tokens < 0.4 * WINDOW and "<work_record>" in memory_of(folded)

        summarizer.gate.set()
        assert session.wait(20)
        late = session.prepare(agent.request())
        assert outcomes(late) == [("skipped", "late", "Recorder")]
        assert late.request == folded.request

        later = session.compress(agent.run(4).request())
        assert "Summary number 1." in memory_of(later) and "Summary number 2." in memory_of(later)


def test_a_jump_past_the_budget_does_not_wait():
    summarizer = Recorder(gated=True)
    with Session(window=WINDOW, summarizer=summarizer, policy=NEVER) as session:
        view = session.prepare(grown("openai", 22_000).request())
        summarizer.gate.set()
    assert kinds(view) == ["started", "compressed"] and view.tokens < 0.4 * WINDOW


@pytest.mark.parametrize("slow_turns", [0, 9, 40])
def test_in_the_end_the_summarizer_has_read_every_folded_round(slow_turns):
    agent, summarizer = Agent("openai", plain=True), Recorder(gated=True)
    with Session(window=8_000, summarizer=summarizer, policy=NEVER) as session:
        for turn in range(80):
            session.prepare(agent.step().request())
            if turn % (slow_turns + 1) == slow_turns:
                summarizer.gate.set()
                assert session.wait(20)
                summarizer.gate.clear()
        summarizer.gate.set()
        assert session.wait(20)
        view = session.compress(agent.run(3).request())
    gone = set(MARKER.findall(text_of(agent.request()))) - set(MARKER.findall(text_of(view.request)))
    assert len(gone) > 50 and gone <= set(MARKER.findall(summarizer.read))
    assert CLEARED not in summarizer.read


def test_a_manual_fold_still_waits():
    session = Session(window=WINDOW, summarizer=Recorder(), policy=NEVER)
    assert "Summary number 1." in memory_of(session.compress(grown("openai", 16_100).request()))


def test_a_failing_summarizer_opens_the_breaker_and_the_record_goes_on():
    agent, summarizer, events = Agent("openai", plain=True), Recorder("error"), []
    session = Session(window=8_000, summarizer=summarizer, policy=NEVER, on_event=events.append)
    for _ in range(80):
        assert session.prepare(agent.step().request()).tokens < 0.8 * 8_000
        assert session.wait(20)
    assert len(summarizer.requests) == 3
    assert [event.reason for event in events if event.kind == "failed"] == ["error"] * 3
    assert sum(event.kind == "compressed" for event in events) > 3
