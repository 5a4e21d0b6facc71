"""Calls that stay open while the model goes on: Anthropic's `running` results, and OpenAI's `async` calls."""

import json

import openai
import pytest
from support.conversations import Agent
from support.provider import Provider, Reply
from support.rules.anthropic import WAIT
from support.summarizers import Recorder
from support.validator import Rejected, messages_of, validate
from support.views import CLEARED, kinds, memory_of, open_calls, play, text_of

from backfold import Policy, Session

WINDOW = 10_000
ALL_BUT_THE_NEWEST = Policy(target=0.001)


class Builder(Agent):
    """An agent that starts builds, and hears from them later."""

    def __init__(self, format):
        claude = format == "anthropic"
        model, thinking = ("claude-opus-5-5", "adaptive") if claude else ("gpt-5.5", True)
        super().__init__(format, model=model, plain=True, thinking=thinking)
        self.parameters["tools"] = [WAIT] if claude else []

    def start(self, *ids, script="make"):
        arguments = {"script": script}
        if self.format == "responses":
            call = {
                "type": "function_call",
                "name": "build",
                "arguments": json.dumps(arguments),
                "async": True,
            }
            self.messages += [call | {"call_id": id} for id in ids]
            self.messages.append({"role": "user", "content": "Meanwhile, read the docs."})
            return self
        calls = [{"type": "tool_use", "id": id, "name": "build", "input": arguments} for id in ids]
        results = [result(id, "Started.", "running") for id in ids]
        self.messages += [{"role": "assistant", "content": calls}, {"role": "user", "content": results}]
        return self

    def hear(self, id, text, status="completed"):
        if self.format == "responses":
            self.messages.append({"type": "function_call_output", "call_id": id, "output": text})
        else:
            last = self.messages.pop()
            self.messages.append(last | {"content": [*last["content"], result(id, text, status)]})
        return self


def result(id, text, status):
    return {"type": "tool_result", "tool_use_id": id, "content": text, "status": status}


@pytest.fixture(params=["anthropic", "responses"])
def builder(request):
    return Builder(request.param)


def sent(session, agent):
    view = session.prepare(agent.request())
    validate(agent.format, view.request)
    return view


@pytest.mark.parametrize("store", [False, True])
def test_open_calls_outlive_folds_and_leave_once_they_have_ended(builder, store):
    session = Session(window=WINDOW, summarizer=Recorder())
    views = play(session, builder.start("first", "second"), 40, store=store)
    assert sum("compressed" in kinds(view) for view in views) >= 3
    assert all(open_calls(view.request) == {"first", "second"} for view in views)
    assert "Meanwhile" not in text_of(messages_of(views[-1].request)[1:])  # it would seem to be the newest

    views = play(session, builder.hear("first", "The first build passed."), 20, store=store)
    assert "The first build passed." in text_of(views[0].request) and memory_of(views[0])
    assert all(open_calls(view.request) == {"second"} for view in views)

    views = play(session, builder.hear("second", "It broke.", "failed"), 20, store=store)
    assert "script" not in json.dumps(messages_of(views[-1].request)[1:])


def test_the_newest_report_of_progress_stays_in_view():
    builder, summarizer = Builder("anthropic").start("slow"), Recorder()
    session = Session(window=WINDOW, summarizer=summarizer)
    for number in range(6):
        views = play(session, builder.hear("slow", f"Stage {number} is done.", "running"), 10)
        assert all(f"Stage {number} is done." in text_of(view.request) for view in views)
    assert "Stage 1" not in text_of(views[-1].request["messages"][1:])
    assert '<turn_result tool="build" running>\nStage 1' in summarizer.read


def test_clearing_spares_the_newest_report_and_ends_no_call():
    builder = Builder("anthropic").start("slow").run(2).hear("slow", "old " * 300, "running")
    builder.run(2).hear("slow", "new " * 300, "running").run(12)
    view = sent(Session(window=WINDOW, summarizer=Recorder("error")), builder)
    blocks = [block for message in view.request["messages"][1:] for block in message["content"]]
    reports = [block for block in blocks if block.get("tool_use_id") == "slow"]
    assert [block["content"][:8] for block in reports] == ["Started.", CLEARED[:8], "new new "]
    assert {block["status"] for block in reports} == {"running"}


def test_a_late_result_after_a_restart_costs_no_summary(builder, store):
    with Session(window=WINDOW, summarizer=Recorder(), store=store, id="one") as session:
        play(session, builder.start("slow"), 25)
        memory = memory_of(session.compress(builder.request()))
    summarizer = Recorder()
    with Session(window=WINDOW, summarizer=summarizer, store=store, id="one") as session:
        view = sent(session, builder.hear("slow", "Passed."))
    assert (memory_of(view), summarizer.requests, view.events) == (memory, [], [])


def test_a_late_result_in_a_history_that_is_new_to_the_session(builder):
    view = sent(Session(window=WINDOW), builder.start("slow").run(60).hear("slow", "Passed."))
    assert view.tokens < WINDOW * 0.6 and "Passed." in text_of(view.request)


def test_calls_that_never_end_do_not_fill_the_window_and_come_back_when_answered(builder, sqlite):
    summarizer = Recorder()
    options = {"window": WINDOW, "summarizer": summarizer, "store": sqlite, "id": "one"}
    with Session(**options) as session:
        for number in range(30):
            play(session, builder.start(f"b{number}", script="make all " * 100), 1)
        view = session.compress(builder.request())
        assert "b29" in open_calls(view.request) and "b0" not in open_calls(view.request)
        calls = len(summarizer.requests)
        view = sent(session, builder.hear("b0", "Passed."))
        assert (view.events[0].kind, view.events[0].reason) == ("restored", "open_call")
        assert view.tokens < WINDOW * 0.8 and "compressed" not in kinds(view)
        session.wait()
    with Session(**options) as session:
        assert "Passed." in text_of(sent(session, builder).request)
    assert len(summarizer.requests) <= calls + 1


def test_open_calls_give_way_to_a_newest_round_that_would_not_fit(builder):
    builder.start("slow", script="make all " * 900).run(10)
    session = Session(window=WINDOW, summarizer=Recorder())
    assert open_calls(session.compress(builder.request()).request) == {"slow"}
    view = sent(
        session,
        builder.step(
            sent=sent(session, builder).request,
            calls=[("run", {"a": "go on " * (2_400 if builder.format == "anthropic" else 5_100)})],
        ),
    )
    assert "shortened" in kinds(view) and not open_calls(view.request)
    assert "Passed." in text_of(
        play(session, builder.step(sent=view.request).hear("slow", "Passed."), 1)[0].request
    )


def test_a_carried_round_shows_nothing_of_a_call_that_is_gone(builder):
    builder.start("gone").run(2).start("slow").hear("gone", "The other build passed.").run(10)
    view = Session(window=40_000, policy=ALL_BUT_THE_NEWEST).compress(builder.request())
    validate(builder.format, view.request)
    assert open_calls(view.request) == {"slow"} and "gone" not in json.dumps(messages_of(view.request)[1:])
    assert view.tokens == pytest.approx(Session(window=10**6).prepare(view.request).tokens, abs=6)


def test_a_rewind_to_before_the_result_opens_the_call_again(builder):
    session = Session(window=WINDOW, summarizer=Recorder())
    play(session, builder.start("slow"), 20)
    point = builder.save()
    play(session, builder.hear("slow", "Passed."), 20)
    builder.restore(point)
    view = sent(session, builder)
    assert open_calls(view.request) == {"slow"} and "Passed." not in text_of(view.request)


def test_a_failed_status_is_a_failure():
    builder, summarizer = Builder("anthropic").start("slow").run(1), Recorder()
    Session(window=40_000, summarizer=summarizer).compress(
        builder.hear("slow", "No.", "failed").run(12).request()
    )
    assert '<turn_result tool="build" failed>' in summarizer.read


def test_the_sdks_own_objects_say_that_a_call_is_open():
    tools = [{"type": "function", "name": name, "async": name == "build"} for name in ("build", "read")]
    request = {"model": "gpt-5.5", "tools": tools, "input": [{"role": "user", "content": "Start."}]}
    with Provider(6_000, reply=Reply(calls=[("read", {})])) as provider, Session(window=6_000) as session:
        provider.script.append(Reply(calls=[("build", {}), ("read", {})]))
        client = openai.OpenAI(api_key="test", base_url=f"{provider.url}/v1")
        for number in range(20):
            output = client.responses.create(**session.prepare(request).request).output
            answer = {"type": "function_call_output", "output": f"line {number} of the file\n" * 80}
            request["input"] += [*output, answer | {"call_id": output[-1].call_id}]
    last = provider.calls[-1]
    assert b"previous_review_summary" in last.raw and open_calls(last.body) == {"call_p0_0"}


def test_the_calls_that_a_program_makes_stay_with_it():
    agent = Agent("anthropic", plain=True).run(10)
    program = {"type": "server_tool_use", "id": "code", "name": "code_execution", "input": {}}
    start = len(agent.messages)
    for message in agent.run(4).messages[start::2]:
        message["content"][-1]["caller"] = {"type": "code_execution_20260120", "tool_id": "code"}
    agent.messages[start]["content"].insert(1, program)
    view = Session(window=40_000, policy=ALL_BUT_THE_NEWEST).compress(agent.request())
    assert view.request["messages"][1:] == agent.messages[start:]


def test_the_validator_knows_which_calls_are_open(builder):
    validate(builder.format, builder.start("slow").run(1).hear("slow", "Passed.").request())
    with pytest.raises(Rejected, match="slow"):
        validate(builder.format, builder.run(1).hear("slow", "Passed again.").request())
