"""The agent chooses the moment for a fold."""

import pytest
from support.scenes import Scene
from support.summarizers import Recorder
from support.validator import validate
from support.views import kinds, text_of

from backfold import Session

ASK = "fold_context", {"focus": "the billing schema"}


def told(view):
    return [(event.kind, event.reason) for event in view.events]


@pytest.mark.parametrize(
    "call",
    [
        ASK,
        ("mcp__backfold__fold_context", ASK[1]),
        ("backfold_fold_context", ASK[1]),
        ("exec", {"input": "text(await tools.mcp__backfold__fold_context({focus: `the billing schema`}))"}),
    ],
)
@pytest.mark.one_format
def test_a_call_starts_one_fold_in_the_background(format, call):
    scene, summarizer = Scene(format).work(60), Recorder(gated=True)
    session = Session(window=1_000_000, summarizer=summarizer)
    assert told(session.prepare(scene.call(*call).request())) == [("started", "agent")]
    summarizer.gate.set()
    session.wait()
    view = session.prepare(scene.work(1).request())
    validate(format, view.request)
    assert told(view) == [("compressed", "agent")]
    assert "Give most room to: the billing schema" in summarizer.requests[0].instructions
    assert kinds(session.prepare(scene.work(1).request())) == []


def test_it_is_skipped_once_when_it_would_free_little():
    scene, session = Scene().work(4).call(*ASK), Session(window=200_000, summarizer=Recorder())
    assert told(session.prepare(scene.request())) == [("skipped", "nothing_to_compress")]
    assert kinds(session.prepare(scene.work(60).request())) == []


@pytest.mark.parametrize(
    "scene",
    [
        lambda scene: scene.call(*ASK, "The user doesn't want to proceed with this tool use."),
        lambda scene: scene.call("read_file", {"path": "fold_context"}, "Call fold_context({})."),
        lambda scene: scene.call(*ASK).work(2),
    ],
)
def test_a_refused_a_quoted_or_an_old_call_asks_nothing(scene):
    assert kinds(Session(window=200_000).prepare(scene(Scene().work(60)).request())) == []


def test_a_call_on_a_turn_that_has_another_event_is_not_lost():
    scene, session = Scene().work(60), Session(window=200_000, summarizer=Recorder())
    session.compress(scene.request())
    session.prepare(scene.work(60).request())
    session.pin("Use port 81.")
    assert kinds(session.prepare(scene.call(*ASK).request())) == ["pinned"]
    assert told(session.prepare(scene.work(1).request())) == [("started", "agent")]


def test_the_tool_and_its_result_fit_each_format(format):
    scene, session = Scene(format).call(*ASK), Session(window=20_000)
    turn = scene.messages[-2]
    holder = {"openai": "tool_calls", "anthropic": "content", "gemini": "parts"}.get(format)
    result = session.fold_result(turn[holder][-1] if holder else turn)
    scene.messages[-1] = {"role": "user", holder: [result]} if format in ("anthropic", "gemini") else result
    validate(format, scene.request() | {"tools": [session.fold_tool(format)]})
    assert "in the background" in text_of(result)
