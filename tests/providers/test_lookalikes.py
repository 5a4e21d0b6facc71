"""Converse and Ollama's format resemble Anthropic's and OpenAI's, and must never be taken for them."""

import base64
import json

import ollama
import pytest
from support.conversations import Agent
from support.dialects import PNG
from support.validator import ALL_FORMATS, Rejected, messages_of, validate
from support.views import CLEARED, grown, kinds, memory_of, play, text_of

from backfold import InvalidRequestError, Policy, Session
from backfold.providers import usage_of
from backfold.providers.base import MEDIA_NOTE
from backfold.providers.replies import Usage
from backfold.transcript.request import Request

both = pytest.mark.parametrize("format", ["converse", "ollama"])
HELLO = {"role": "user", "content": "Hello."}
POINT = {"cachePoint": {"type": "default"}}


def detected(request):
    return Request.blank().read(request).transcript.form.name


def calling(*names, **more):
    calls = [{"function": {"name": name, "arguments": {"n": at}}} | more for at, name in enumerate(names)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def failing(request):
    raise RuntimeError("down")


@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("seed", range(6))
def test_detection_is_the_same_turn_by_turn_and_at_once(format, seed):
    agent, read = Agent(format, seed).step(calls=1), Request.blank()
    for _ in range(10):
        request = agent.step().request()
        validate(format, request)
        read = read.read(request)
        assert read.transcript.form.name == detected(request) == detected(messages_of(request)) == format


@pytest.mark.parametrize(
    ("request_", "format"),
    [
        ([{"role": "user", "content": [{"text": "Hi."}]}], "converse"),
        (
            {"system": [{"text": "Be brief."}], "messages": [{"role": "user", "content": [{"text": "Hi."}]}]},
            "converse",
        ),
        ([HELLO, {"role": "assistant", "content": [{"type": "text", "text": "Hi."}, POINT]}], "openai"),
        ({"model": "m", "messages": [HELLO], "guardrailConfig": {}}, "openai"),
        ({"model": "m", "messages": [HELLO], "keep_alive": 0}, "ollama"),
        ({"model": "m", "messages": [HELLO], "options": {}, "max_tokens": 9}, "openai"),
        ([HELLO | {"images": [PNG]}], "ollama"),
        ([HELLO, calling("a"), {"role": "tool", "content": "x"}], "ollama"),
        ([HELLO, calling("a", type="function"), {"role": "tool", "content": "x"}], "openai"),
        ([HELLO, {"role": "assistant", "content": "", "images": [{"type": "image_url"}]}], "openai"),
    ],
)
def test_what_tells_the_formats_apart(request_, format):
    assert detected(request_) == format


def test_a_late_message_can_show_the_format_or_rule_it_out():
    chat = [HELLO, {"role": "assistant", "content": "Hi."}] * 4 + [HELLO]
    body = {"model": "m", "tools": [{"type": "function", "function": {"name": "a"}}]}
    called = [*chat, calling("a"), {"role": "tool", "content": "x"}]
    blocks = [*called, {"role": "user", "content": [{"type": "text", "text": "Hi."}]}]
    read, found = Request.blank(), []
    for messages in (chat, called, [*called, *chat[1:3]], blocks):
        read = read.read(body | {"messages": messages})
        found.append(read.transcript.form.name)
    assert found == ["openai", "ollama", "ollama", "openai"]


@pytest.mark.parametrize(
    ("format", "request_", "words"),
    [
        (None, {"modelId": "m", "messages": [HELLO]}, r"messages\[0\].content: expected a list"),
        (None, {"model": "m", "input": [{"type": "function_result"}]}, "Interactions"),
        (None, {"model": "m", "input": "Hi.", "previous_interaction_id": "i"}, "Interactions"),
        (None, [{"role": "assistant", "content": [{"type": "tool-call"}]}], "Vercel"),
        (None, [{"role": "user", "parts": [{"type": "text", "text": "Hi."}]}], "framework"),
        (None, {"messages": [{"role": "user", "parts": [{"text": "Hi."}]}]}, "Gemini"),
        ("anthropic", Agent("converse").run(2).request(), "'converse', not 'anthropic'"),
        ("openai", Agent("converse").messages, "'converse', not 'openai'"),
        ("converse", [{"role": "user", "content": [{"type": "text", "text": "Hi."}]}], "another format"),
        ("converse", [{"role": "user", "content": [{"toolResult": {"content": "x"}}]}], "toolResult.content"),
        ("ollama", [{"role": "user", "content": [{"text": "Hi."}]}], "content: expected a string"),
        ("ollama", [HELLO | {"images": "a.png"}], "images: expected a list"),
    ],
)
def test_what_cannot_be_read_is_refused(format, request_, words):
    with pytest.raises(InvalidRequestError, match=words):
        Session(window=10_000, format=format).prepare(request_)


@pytest.mark.parametrize(
    ("format", "spoil", "words"),
    [
        ("converse", lambda m: m[0]["content"].append({"type": "text", "text": "x"}), "Unknown parameter"),
        ("converse", lambda m: m[0].update(content="Hi."), "Invalid type"),
        ("converse", lambda m: m[0]["content"].append({"text": " "}), "blank"),
        ("converse", lambda m: m.pop(0), "must start with a user"),
        ("converse", lambda m: m.pop(1), "must alternate"),
        ("converse", lambda m: m.pop(), "Expected toolResult"),
        ("converse", lambda m: m[1]["content"].pop(), "exceeds the number"),
        ("converse", lambda m: [one["content"].append(POINT) for one in m], "maximum of 4"),
        ("ollama", lambda m: m[1].update(content=[{"type": "text", "text": "x"}]), "unmarshal"),
        ("ollama", lambda m: m[1].update(images=["data:,"]), "base64"),
        ("ollama", lambda m: m[2]["tool_calls"][0]["function"].update(arguments="{}"), "looks like object"),
        ("ollama", lambda m: m.pop(2), "no call"),
    ],
)
def test_the_validators_reject(format, spoil, words):
    request = Agent(format, plain=True).run(2).request()
    spoil(request["messages"])
    with pytest.raises(Rejected, match=words):
        validate(format, request)


@both
@pytest.mark.parametrize("seed", range(4))
def test_a_caller_may_store_its_views(format, seed):
    views = play(Session(window=7_000), Agent(format, seed, limit=None, unknown=False), 30, store=True)
    assert text_of(views[-1].request).count("<previous_review_summary>") == 1


@both
def test_the_recall_tool_and_a_store(format, store):
    agent = grown(format, 6_000, tools=True)
    with Session(window=5_000, id="a", store=store) as session:
        tools = agent.parameters.get("toolConfig", agent.parameters)["tools"]
        tools.append(session.recall_tool(format))
        memory = memory_of(session.prepare(agent.request()))
    agent.step(calls=[("recall", {"query": agent.output_markers[0]})])
    call = agent.messages[-2]["content" if format == "converse" else "tool_calls"][-1]
    with Session(window=5_000, id="a", store=store, summarizer=failing) as session:
        result = session.recall_result(call)
        assert session.recall_result(call.get("toolUse", call)) == result
        agent.messages[-1] = {"role": "user", "content": [result]} if format == "converse" else result
        view = session.prepare(agent.request())
    validate(format, view.request)
    assert ("recall" in memory, memory_of(view)) == (True, memory)
    assert agent.output_markers[0] in text_of(result)


def test_usage():
    usage = {"inputTokens": 5, "cacheReadInputTokens": 90, "cacheWriteInputTokens": 10, "outputTokens": 3}
    for holder in (usage, {"usage": usage, "output": {}}, {"metadata": {"usage": usage}}):
        assert usage_of(holder) == Usage(105, 90, 3, 10)
    reply = {"message": {"role": "assistant", "content": "ok"}, "prompt_eval_count": 40, "eval_count": 3}
    assert usage_of(reply) == usage_of(ollama.ChatResponse(**reply)) == Usage(40, None, 3)


def test_converse_counts_bytes_and_base64_alike():
    def tokens(encode):
        notes = {"document": {"format": "md", "name": "n", "source": {"bytes": encode(b"word " * 500)}}}
        image = {"image": {"format": "png", "source": {"bytes": encode(base64.b64decode(PNG))}}}
        messages = [{"role": "user", "content": [{"text": "Look."}, notes, image, POINT]}]
        return Session(window=10_000).prepare(messages).tokens

    assert 450 < tokens(bytes) == tokens(lambda data: base64.b64encode(data).decode()) < 650


def test_converse_keeps_the_roles_alternating_around_a_carried_picture():
    agent = Agent("converse", plain=True).run(2).step(say="Match this picture.")
    agent.messages[-1]["content"].append({"image": {"format": "png", "source": {"bytes": PNG}}})
    agent.messages[-2]["content"][0]["text"] += " Very well." * 600  # too much to carry with it
    view = Session(window=6_000).compress(agent.run(12).request())
    validate("converse", view.request)
    assert PNG in json.dumps(view.request)


@pytest.mark.parametrize(
    "links",
    [
        [{}, {}, {}],
        [{"tool_name": "keep"}, {"tool_name": "read"}, {"tool_name": "read"}],
        [{"tool_call_id": "lost"}, {"tool_name": "keep"}, {}],
    ],
)
@pytest.mark.parametrize("ids", [False, True])
def test_ollamas_results_find_their_calls_with_or_without_ids(links, ids):
    turn = calling("read", "keep", "read")
    for at, call in enumerate(turn["tool_calls"] if ids else ()):
        call["id"] = f"call_{at}"
    results = [{"role": "tool", "content": "some text " * 400} | link for link in links]
    session = Session(
        window=3_000, summarizer=failing, policy=Policy(protect_tools=["keep"], keep_tool_outputs=0)
    )
    view = session.prepare([HELLO, turn, *results, {"role": "assistant", "content": "Done."}, HELLO])
    kept = [CLEARED not in message["content"] for message in view.request[2:5]]
    assert kept == [at == (0 if links[0].get("tool_name") else 1) for at in range(3)]


def test_the_ollama_clients_own_objects(tmp_path):
    def read_file(path: str) -> str:
        """Read a file."""

    (tmp_path / "a.png").write_bytes(base64.b64decode(PNG))
    messages = [ollama.Message(**message) for message in grown("ollama", 5_000).messages]
    messages[1].images = [ollama.Image(value=tmp_path / "a.png"), ollama.Image(value=base64.b64decode(PNG))]
    request = {
        "model": "qwen3:8b",
        "messages": messages,
        "tools": [read_file],
        "options": ollama.Options(num_ctx=5_000),
    }
    session = Session()
    view = session.prepare(request)
    assert (kinds(view)[-1], view.events[-1].budget) == ("compressed", 5_000)
    sent = [
        ollama.Message.model_validate(one).model_dump(exclude_none=True) for one in view.request["messages"]
    ]
    validate("ollama", {"model": "m", "messages": sent})
    assert sent[1]["images"] == [PNG, PNG]
    call = ollama.Message.ToolCall(function={"name": "recall", "arguments": {"query": "MKT0001Z"}})
    assert "MKT0001Z" in ollama.Message(**session.recall_result(call)).content


@both
def test_old_media_is_removed_when_a_request_is_too_large(format):
    agent = Agent(format, plain=True).step(say="Look.")
    last = agent.messages[-1]
    last |= {"images": [PNG] * 2} if format == "ollama" else {}
    last["content"] += "" if format == "ollama" else [{"image": {"format": "png", "source": {"bytes": PNG}}}]
    session, request = Session(window=50_000), agent.run(2).request()
    session.prepare(request)
    assert session.observe_error("Payload too large")
    view = session.prepare(request)
    validate(format, view.request)
    assert (PNG in text_of(view.request), MEDIA_NOTE in text_of(view.request)) == (False, True)


@pytest.mark.parametrize(
    ("model", "options", "window", "budget", "warned"),
    [
        ("qwen3:8b", {"num_ctx": 6_000, "num_predict": 500}, None, 5_500, False),
        ("qwen3:8b", {"num_ctx": 6_000, "num_predict": -1}, 9_000, 6_000, False),
        ("qwen3:8b", {"num_ctx": 6_000}, 5_000, 5_000, False),
        ("qwen3:8b", {}, 9_000, 9_000, False),
        ("qwen3:8b", {}, None, 4_096, True),  # though the table lists its family with 131,072
        ("gpt-oss:120b-cloud", {}, None, 128_000, False),
    ],
)
def test_ollamas_window_is_num_ctx(model, options, window, budget, warned, caplog):
    request = grown("ollama", 3_000).request() | {"model": model, "options": options}
    assert Session(window=window).compress(request).events[-1].budget == budget
    assert ("num_ctx" in caplog.text) == warned
