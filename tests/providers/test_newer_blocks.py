"""Blocks and fields with rules of their own: loaded tools, browsers, sound, task budgets and fallbacks."""

import base64
import json

import pytest
from support.conversations import Agent
from support.replies import reference
from support.summarizers import Recorder
from support.validator import Rejected, messages_of, validate
from support.views import CLEARED, grown, kinds, memory_of, play, text_of

from backfold import Policy, Session
from backfold.providers import usage_of

ALL_BUT_THE_NEWEST = Policy(target=0.001)
BINDING = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."


def cleared(request):
    view = Session(window=20_000, summarizer=Recorder("error")).prepare(request)
    assert kinds(view)[-1] == "degraded"
    return view.request


def search(agent, how, name="weather"):
    """Adds a round that loads a tool, and returns the block or item that does so."""
    messages, id = agent.step().messages, f"search_{len(agent.messages)}"
    if agent.format == "responses":
        shared = {"call_id": id if how == "client" else None, "execution": how}
        block = {"type": "tool_search_output", "tools": [{"type": "function", "name": name}], **shared}
        at = max(at for at, item in enumerate(messages) if item.get("type") == "function_call")
        messages[at:at] = [{"type": "tool_search_call", "arguments": {"paths": [name]}, **shared}, block]
    elif how == "client":
        block = reference(name)
        (messages[-1] if agent.format == "openai" else messages[-1]["content"][0])["content"] = [block]
    elif how == "listing":
        block = {"type": "mcp_tool_listing", "mcp_server_name": "maps", "tools": [{"name": name}]}
        messages[-2]["content"].insert(-1, block)
    else:
        found = {"type": "tool_search_tool_search_result", "tool_references": [reference(name)]}
        block = {"type": "tool_search_tool_result", "tool_use_id": id, "content": found}
        call = {"type": "server_tool_use", "id": id, "name": "tool_search_tool_bm25", "input": {}}
        messages[-2]["content"][-1:-1] = [call, block]
    return json.dumps(block)


@pytest.mark.parametrize("store", [False, True])
@pytest.mark.parametrize(
    ("format", "how", "thinking"),
    [
        *(("anthropic", how, "enabled") for how in ("client", "server", "listing")),
        *(("responses", how, True) for how in ("client", "server")),
        ("openai", "client", False),
    ],
)
def test_a_loaded_tool_outlives_folds_and_later_turns(format, how, thinking, store):
    agent = Agent(format, plain=True, thinking=thinking).run(2)
    search(agent, how)
    block = search(agent, how)  # the same tool again
    session = Session(window=8_000, summarizer=Recorder())
    views = play(session, agent.step(say="Now the rest."), 35, store=store)
    assert sum("compressed" in kinds(view) for view in views) > 2
    assert all(block in json.dumps(view.request) for view in views)
    assert json.dumps(messages_of(views[-1].request)[1:]).count('name": "weather"') == 1


def test_a_search_from_before_thinking_was_switched_on_cannot_open_the_turn():
    agent = Agent("anthropic", plain=True)
    search(agent, "client")
    thinker = Agent("anthropic", plain=True, thinking="enabled")
    thinker.output_markers += agent.output_markers
    thinker.messages = agent.step(say="Think now.").messages
    assert memory_of(play(Session(window=8_000), thinker, 25)[-1])


def test_the_tools_that_were_called_last_stay_when_not_all_fit():
    agent = Agent("anthropic", plain=True)
    blocks = [search(agent, "client", f"tool_{number}") for number in range(40)]
    agent.step(calls=[("tool_0", {})]).run(3)
    view = Session(window=8_000, policy=ALL_BUT_THE_NEWEST).compress(agent.request())
    assert [blocks[at] in json.dumps(view.request) for at in (0, 1, 39)] == [True, False, True]
    assert view.tokens < 4_000


def test_a_browsers_tabs_keep_their_shape():
    agent = grown("anthropic", 17_000)
    tabs = [{"tab_id": str(n), "title": f"Page {n}", "url": f"https://example.com/{n}"} for n in range(20)]
    state = {"type": "browser_state", "tabs": tabs}
    for at, name, content in (
        (1, "list_tabs", [state]),
        (3, "read_page", [{"type": "text", "text": "A."}, state]),
    ):
        agent.messages[at]["content"][-1] |= {"name": name, "toolset_name": "browser"}
        agent.messages[at + 1]["content"][0] |= {"content": content, "toolset_name": "browser"}
    request = cleared(agent.request())
    validate("anthropic", request)
    assert request["messages"][4]["content"][0]["content"].startswith(CLEARED)
    agent.messages[2]["content"][0]["content"] = "Two tabs."
    with pytest.raises(Rejected, match="browser_state"):
        validate("anthropic", agent.request())


def test_a_cleared_screenshot_keeps_what_geminis_computer_use_demands():
    agent = grown("gemini", 17_000)
    demanded = {"url": "https://example.com", "safety_acknowledgement": "true"}
    screenshot = {"inlineData": {"mimeType": "image/png", "data": "AAAA"}}
    agent.messages[2]["parts"][0]["functionResponse"] |= {"response": demanded, "parts": [screenshot]}
    result = cleared(agent.request())["contents"][2]["parts"][0]["functionResponse"]
    assert "parts" not in result and result["response"].items() >= demanded.items()


@pytest.mark.parametrize("in_output", [False, True])
def test_sound_counts_by_its_length_and_can_be_removed(in_output):
    def request(size):
        data = base64.b64encode(bytes(size)).decode()
        sound = [{"type": "input_audio", "input_audio": {"data": data, "format": "mp3"}}]
        agent = Agent("responses", plain=True).step()
        if in_output:
            agent.messages[-1]["output"] = sound
        else:
            agent.messages.append({"role": "user", "content": sound})
        return agent.step().request()

    session = Session(window=400_000)
    short, long = (session.prepare(request(size)).tokens for size in (100_000, 8_000_000))
    assert long - short > 2_000
    assert session.observe_error("request_too_large")
    assert "input_audio" not in json.dumps(session.prepare(request(8_000_000)).request)


def test_the_pass_that_a_fallback_model_served_gives_the_prompts_size():
    passes = [{"type": "message", "input_tokens": 900}, {"type": "fallback_message", "input_tokens": 700}]
    assert usage_of({"usage": {"input_tokens": 1600, "iterations": passes}}).prompt == 700


@pytest.mark.parametrize("given", [{}, {"remaining": 50_000}])
def test_a_task_budget_loses_what_was_folded_of_the_current_turn_only(given):
    agent, session = Agent("anthropic", model="claude-opus-4-8", plain=True), Session(window=60_000)
    budget = {"type": "tokens", "total": 80_000} | given
    agent.parameters["output_config"] = {"effort": "low", "task_budget": budget}
    turn = -session.prepare(agent.run(10).step(say="Next task.").request()).tokens
    turn += session.prepare(agent.run(20).request()).tokens
    config = session.compress(agent.request()).request["output_config"]
    spent = given.get("remaining", 80_000) - config["task_budget"]["remaining"]
    assert turn / 3 < spent < turn and config["effort"] == "low"
    assert session.prepare(agent.step().request()).request["output_config"] == config  # so the cache holds
    view = session.prepare(agent.step(say="Another task.").request())
    assert memory_of(view) and view.request["output_config"]["task_budget"] == budget


@pytest.mark.parametrize("restart", [False, True])
def test_thinking_that_was_signed_over_a_lost_fold_is_removed_once(restart, sqlite):
    agent = grown("anthropic", 6_000, model="claude-opus-5-5", thinking="adaptive")
    lost = Session(window=40_000)
    lost.compress(agent.request())
    play(lost, agent, 4)
    options = {"window": 40_000, "store": sqlite, "id": "one"}
    with Session(**options) as session:
        with pytest.raises(Rejected) as raised:
            validate("anthropic", session.prepare(agent.request()).request)
        assert session.observe_error(raised.value.message)
        assert [kinds(view) for view in play(session, agent, 2)] == [["stripped"], []]
        with Session(**options) as other:
            views = play(other if restart else session, agent, 5)
    assert '"signature"' in json.dumps(views[-1].request) and not memory_of(views[-1])


def test_a_gateways_signed_thinking_is_removed_after_a_binding_error():
    agent, session = (
        Agent("openai", model="anthropic/claude-opus-5-5", plain=True).run(2),
        Session(window=40_000),
    )
    agent.messages[2] |= {"reasoning": "Hm.", "reasoning_details": [{"text": "Hm.", "signature": "abc"}]}
    session.prepare(agent.request())
    assert session.observe_error(BINDING)
    assert "Hm." not in text_of(session.prepare(agent.request()).request)
    assert not session.observe_error(BINDING)
