"""What each provider demands of an edited history."""

import copy
import json

import anthropic
import openai
import pytest
from google import genai
from support.conversations import Agent
from support.provider import Provider, Reply
from support.summarizers import Recorder
from support.validator import messages_of, validate
from support.views import grown, kinds, memory_of, play, text_of

from backfold import InvalidRequestError, Policy, Session, providers

MARKER = {"type": "ephemeral"}
ALL_BUT_THE_NEWEST = Policy(target=0.001)


def folded(request, window=20_000, **options):
    view = Session(window=window, summarizer=Recorder(), **options).compress(request)
    assert view.events[-1].kind == "compressed"
    return view


def thinking_in(request):
    blocks = [b for m in messages_of(request) if isinstance(m["content"], list) for b in m["content"]]
    return [block for block in blocks if "thinking" in block["type"]]


@pytest.mark.parametrize("seed", range(4))
def test_a_bare_list_gives_a_bare_list(format, seed):
    agent = Agent(format, seed, thinking=False).run(25)
    view = folded(agent.messages, 40_000)
    assert isinstance(view.request, list)
    validate(
        format,
        agent.request() | {next(k for k, v in agent.request().items() if v == agent.messages): view.request},
    )


def test_one_prompt_then_only_batches_of_calls(format):
    agent = Agent(format, plain=True).run(5, calls=10)
    view = folded(agent.request(), policy=ALL_BUT_THE_NEWEST)
    validate(format, view.request)
    assert [marker in text_of(messages_of(view.request)[2:]) for marker in agent.output_markers[-11:]] == [
        False
    ] + [True] * 10


def test_bound_thinking_is_stripped_once_and_new_thinking_stays():
    agent = Agent("anthropic", model="claude-opus-5-5", plain=True, thinking="adaptive")
    views = play(Session(window=12_000, summarizer=Recorder()), agent, 50)
    at = next(index for index, view in enumerate(views) if "compressed" in kinds(view))
    assert thinking_in(views[at - 1].request)
    assert not thinking_in(views[at].request)
    assert thinking_in(views[at + 4].request)


def test_a_fork_does_not_send_thinking_signed_under_another_fold():
    agent = Agent("anthropic", model="claude-opus-5-5", plain=True, thinking="adaptive")
    session = Session(window=12_000, summarizer=Recorder())
    play(session, agent, 28)
    fork = copy.deepcopy(agent)
    play(session, agent, 20)
    assert play(session, fork.step(sent=session.prepare(fork.request()).request, say="Stop."), 10)
    assert play(session, agent, 5)


def test_older_models_keep_their_thinking_and_the_round_that_opens_the_turn():
    agent = grown("anthropic", 9_000, thinking="enabled")
    view = folded(agent.request())
    validate("anthropic", view.request)
    assert view.request["messages"][1] is agent.messages[1]
    assert view.request["thinking"] == agent.request()["thinking"]


def test_a_message_of_only_thinking_does_not_become_empty():
    agent = grown("anthropic", 9_000, model="claude-opus-5-5", thinking="adaptive")
    agent.messages += [
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "abc"}]},
        {"role": "user", "content": "Go on."},
    ]
    view = folded(agent.request())
    validate("anthropic", view.request)
    assert not thinking_in(view.request)


@pytest.mark.parametrize(
    ("format", "item"),
    [
        ("openai", {"role": "developer", "content": "From now on, answer in French."}),
        ("anthropic", {"role": "system", "content": "From now on, answer in French."}),
        ("anthropic", {"role": "system", "content": [], "output_config": {"effort": "low"}}),
        ("responses", {"type": "configuration_update", "reasoning": {"effort": "low"}}),
        ("responses", {"type": "additional_tools", "role": "developer", "tools": [{"type": "web_search"}]}),
    ],
)
@pytest.mark.parametrize("store", [False, True])
def test_instructions_and_settings_inside_the_history_outlive_folds(format, item, store):
    agent = Agent(format, model="claude-opus-4-8" if format == "anthropic" else None, plain=True).run(2)
    agent.messages.append(item)
    views = play(Session(window=8_000, summarizer=Recorder()), agent, 45, store=store)
    assert sum("compressed" in kinds(view) for view in views) > 2
    assert messages_of(views[-1].request).count(item) == 1


def test_repeated_and_expired_system_messages_do_not_pile_up():
    agent = Agent("anthropic", model="claude-opus-4-8", plain=True)
    for number in range(30):
        once = {"role": "system", "content": f"Note {number}", "clear_at": "next_user_message"}
        agent.step().messages.append(once if number % 2 else {"role": "system", "content": "Keep a list."})
    view = folded(agent.step().request(), policy=ALL_BUT_THE_NEWEST)
    assert [m["content"] for m in view.request["messages"] if m["role"] == "system"] == ["Keep a list."]


@pytest.mark.parametrize("format", ["anthropic", "responses"])
def test_the_memory_text_follows_the_servers_compaction(format):
    agent = grown(format, 30_000)
    block = {"type": "compaction", "content": "The server's own summary."}
    item = {"type": "compaction", "id": "cmp_1", "encrypted_content": "opaque"}
    compaction = {"role": "assistant", "content": [block]} if format == "anthropic" else item
    agent.messages += [compaction, {"role": "user", "content": "Go on."}]
    assert Session(window=20_000).prepare(agent.request()).tokens < 300  # the rest is not read
    messages = messages_of(folded(agent.run(20).request()).request)
    assert "<previous_review_summary>" in text_of(messages[messages.index(compaction) + 1])


def test_a_cache_marker_in_the_compress_zone_moves_to_the_memory_text():
    agent = grown("anthropic", 9_000)
    long = {"type": "ephemeral", "ttl": "1h"}
    for index, marker in ((2, long), (4, MARKER), (-1, MARKER)):
        agent.messages[index]["content"][-1]["cache_control"] = marker
    view = folded(agent.request())
    validate("anthropic", view.request)
    assert view.request["messages"][0]["content"][-1]["cache_control"] == long
    assert json.dumps(view.request).count("cache_control") == 2


def test_clearing_keeps_a_marker_and_the_other_fields():
    agent = grown("anthropic", 17_000)
    result = agent.messages[2]["content"][0]
    result |= {"is_error": True, "content": [{"type": "text", "text": "bad " * 300, "cache_control": MARKER}]}
    view = Session(window=20_000, summarizer=Recorder("error")).prepare(agent.request())
    cleared = view.request["messages"][2]["content"][0]
    assert cleared == result | {"content": cleared["content"], "cache_control": MARKER}
    assert "bad" not in cleared["content"].split()


@pytest.mark.parametrize(
    ("format", "held"),
    [
        ("responses", {"previous_response_id": "resp_1"}),
        ("responses", {"conversation": "conv_1"}),
        ("anthropic", {"thread": {"type": "continue", "previous_message_id": "msg_1"}}),
    ],
)
def test_a_history_that_the_server_holds_passes_through_and_says_so(format, held, caplog):
    request = grown(format, 9_000).request() | held | {"model": "unknown"}
    session = Session()
    for view in (session.prepare(request), session.compress(request)):
        assert view.request == request
        assert [(event.kind, event.reason) for event in view.events] == [("skipped", "server_held")]
    assert ["the server holds its history" in record.getMessage() for record in caplog.records] == [True]
    assert not session.observe_error("prompt is too long")


def test_a_thread_does_not_excuse_a_request_with_no_messages():
    with pytest.raises(InvalidRequestError, match="has no 'messages'"):
        Session(window=8_000).prepare({"model": "claude-sonnet-4-5", "thread": {"type": "continue"}})


def test_a_tool_with_an_input_schema_shows_messages_whatever_else_it_has():
    tool = {"name": "read", "input_schema": {"type": "object"}, "function": {"name": "read"}}
    messages = [{"role": "user", "content": "Go."}]
    assert providers.evident({"messages": messages, "tools": [tool]}, messages) is providers.ANTHROPIC


def test_a_total_that_a_gateway_adds_to_claudes_usage_does_not_hide_the_cached_tokens():
    usage = {"input_tokens": 50, "cache_read_input_tokens": 900, "output_tokens": 5, "total_tokens": 55}
    for response in ({"type": "message_start", "message": {"usage": usage}}, {"usage": usage}):
        assert providers.usage_of(response).prompt == 950


def test_calls_that_one_reasoning_item_led_are_not_cut_from_it():
    items = [{"role": "user", "content": "Start."}]
    for turn in range(6):
        items.append({"type": "reasoning", "id": f"rs_{turn}", "summary": [], "encrypted_content": "x"})
        for call in (f"{turn}a", f"{turn}b", f"{turn}c"):
            items.append(
                {"type": "function_call", "id": call, "call_id": call, "name": "f", "arguments": "{}"}
            )
            items.append({"type": "function_call_output", "call_id": call, "output": "some words " * 300})
    for target in (0.001, 0.1, 0.2, 0.3):
        assert (
            folded({"input": items}, policy=Policy(target=target)).request["input"][1]["type"] == "reasoning"
        )


def test_what_clients_change_between_turns_costs_no_summary():
    agent, summarizer = grown("gemini", 9_000, call_ids=True, thinking=True), Recorder()
    agent.messages[0]["parts"].insert(0, {"text": "<session_context>Monday</session_context>"})
    session = Session(window=20_000, summarizer=summarizer)
    memory = memory_of(session.compress(agent.request()))
    agent.messages[0]["parts"][0]["text"] = "<session_context>Tuesday</session_context>"
    agent.messages[1]["parts"][-1]["thoughtSignature"] = "skip_thought_signature_validator"
    agent.messages[1]["parts"][-2]["text"] += "\n"
    for omitted in (27952, 91):
        response = {"output": f"start [Tool output collapsed from previous turn: {omitted} bytes omitted]"}
        agent.messages[2]["parts"][0]["functionResponse"]["response"] = response
        view = session.prepare(agent.request() | {"systemInstruction": {"parts": [{"text": "New."}]}})
        assert (memory_of(view), view.events) == (memory, [])
        assert "Tuesday" in text_of(view.request)
    agent.messages[4]["parts"][0]["functionResponse"]["response"] = {"output": "a real edit"}
    assert not memory_of(session.prepare(agent.request()))


def test_broken_characters_are_forwarded_and_never_made(format):
    agent, summarizer = Agent(format, plain=True), Recorder()
    agent.prose.output = lambda marker, chars: "\ud83d" + "😀a" * chars
    view = Session(window=20_000, summarizer=summarizer).prepare(
        agent.run(3).step(output_chars=50_000).request()
    )
    assert "shortened" in kinds(view)
    assert text_of(view.request).count("\ud83d") == 1
    assert summarizer.read.encode()


def sdk_turn(format, url):
    """A function that sends a view through the official SDK, and gives the response and what to append."""
    if format == "gemini":
        client = genai.Client(api_key="test", http_options={"base_url": url})

        def turn(request, output):
            response = client.models.generate_content(**request)
            part = genai.types.Part.from_function_response(name="read", response={"output": output})
            return response, [response.candidates[0].content, genai.types.Content(role="user", parts=[part])]

        config = genai.types.GenerateContentConfig(system_instruction="Be brief.")
        return {"model": "gemini-3-pro-preview", "config": config, "contents": ["Start."]}, turn
    start = [{"role": "user", "content": "Start."}]
    if format == "anthropic":
        client = anthropic.Anthropic(api_key="test", base_url=url)

        def turn(request, output):
            response = client.messages.create(**request)
            result = {"type": "tool_result", "tool_use_id": response.content[-1].id, "content": output}
            return response, [
                {"role": "assistant", "content": response.content},
                {"role": "user", "content": [result]},
            ]

        return {
            "model": "claude-opus-5-5",
            "max_tokens": 500,
            "thinking": {"type": "adaptive"},
            "messages": start,
        }, turn
    client = openai.OpenAI(api_key="test", base_url=f"{url}/v1")

    def turn(request, output):
        if format == "responses":
            response = client.responses.create(**request)
            result = {
                "type": "function_call_output",
                "call_id": response.output[-1].call_id,
                "output": output,
            }
            return response, [*response.output, result]
        response = client.chat.completions.create(**request)
        message = response.choices[0].message
        return response, [
            message,
            {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": output},
        ]

    return (
        {"model": "gpt-5", "input": start}
        if format == "responses"
        else {"model": "deepseek-reasoner", "messages": start}
    ), turn


def test_an_agent_loop_on_the_official_sdk_with_its_own_objects(format):
    summarizer, seen = Recorder(), set()
    reply = Reply("Reading on.", calls=[("read", {"path": "a.py"})], thinking="I should read more.")
    with (
        Provider(window=6_000, reply=reply) as provider,
        Session(window=6_000, summarizer=summarizer) as session,
    ):
        request, turn = sdk_turn(format, provider.url)
        for number in range(45):
            summarizer.fault = "error" if 20 <= number < 28 else None
            before = copy.deepcopy(request)
            view = session.prepare(request)
            assert request == before
            response, new = turn(view.request, f"line {number} of the file\n" * 80)
            session.observe(response)
            messages_of(request).extend(new)
            seen.update(kinds(view))
            session.wait()
    assert not provider.rejected
    assert seen >= {"compressed", "degraded"}


def test_an_edit_to_an_sdk_object_is_noticed():
    agent = grown("openai", 9_000)
    message = agent.messages[2] = openai.types.chat.ChatCompletionMessage(**agent.messages[2])
    session = Session(window=20_000)
    session.compress(agent.request())
    assert memory_of(session.prepare(agent.request()))
    message.tool_calls[0].function.arguments = '{"path": "another.py"}'
    assert session.prepare(agent.request()).request == agent.request()


def test_geminis_content_classes_that_imply_their_role():
    kinds_of_content = [genai.types.UserContent, genai.types.ModelContent] * 20 + [genai.types.UserContent]
    contents = [kind(f"Message {number}. " + "word " * 200) for number, kind in enumerate(kinds_of_content)]
    assert folded(contents).request[0]["role"] == "user"


def test_a_chat_of_many_assistants_folds():
    voices = [
        {"role": "assistant", "name": f"agent{n % 3}", "content": f"{n}: " + "word " * 200} for n in range(60)
    ]
    assert folded([{"role": "user", "content": "Discuss."}, *voices], 8_000).tokens < 3_000


def test_a_bare_list_keeps_the_thinking_that_opens_its_turn():
    agent = grown("anthropic", 9_000, thinking="enabled")
    validate("anthropic", agent.request() | {"messages": folded(agent.messages).request})


def test_a_chat_request_may_hold_what_looks_like_another_format():
    agent, session = Agent("openai", plain=True), Session(window=8_000)
    thought = {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": []}, {"type": "text", "text": "Hm."}],
    }
    for _ in range(12):
        agent.messages += [thought, {"role": "user", "content": "Go on."}]
        for _ in range(2):
            view = session.prepare(agent.request() | {"conversation": "a label of the gateway's"})
            agent.step()
    assert memory_of(view)
