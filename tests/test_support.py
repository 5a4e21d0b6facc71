"""The test doubles must be right before anything is judged by them."""

import base64
import gzip
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import openai
import pytest
import zstandard
from google import genai
from support.broken import BROKEN, TOLERATED
from support.conversations import Agent
from support.models import binds_thinking
from support.provider import Provider, Raw, Reply, path_for
from support.validator import FORMATS, MEDIA_TOKENS, Rejected, messages_of, size, validate

every_format = pytest.mark.parametrize("format", FORMATS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])
LOOKUP = Reply(
    "Let me look.", [("read_file", {"path": "a.py"}), ("run", {"command": "ls"})], "Hmm.", cached=1
)
HELLO = {"role": "user", "content": "Hello there, model."}


@pytest.mark.parametrize(("format", "wording", "body"), BROKEN, ids=[f"{c[0]}: {c[1]}" for c in BROKEN])
def test_each_rule_rejects_a_broken_body(format, wording, body):
    with pytest.raises(Rejected, match=re.escape(wording)):
        validate(format, body)


@pytest.mark.parametrize(("format", "body"), TOLERATED)
def test_odd_but_legal_bodies_pass(format, body):
    validate(format, body)


def thinker(model="claude-opus-5-5", rounds=4):
    """An agent whose every turn opens with one thinking block."""
    agent = Agent("anthropic", model=model, plain=True, thinking="enabled")
    for _ in range(rounds):
        agent.step(say="Go on.")
    if binds_thinking(model):
        agent.parameters["thinking"] = {"type": "adaptive"}
    return agent


def without_thinking(body, turns):
    body = json.loads(json.dumps(body))
    for turn in turns:
        del body["messages"][2 * turn + 1]["content"][0]
    return body


@pytest.mark.parametrize("turns", [[0], [0, 1], [3], [2, 3], [0, 3], [0, 1, 2, 3]])
def test_thinking_may_be_dropped_from_either_end(turns):
    validate("anthropic", without_thinking(thinker().request(), turns))


def test_thinking_may_not_be_dropped_from_the_middle_or_restored():
    agent = thinker()
    with pytest.raises(Rejected, match="bound to a different"):
        validate("anthropic", without_thinking(agent.request(), [1]))
    agent.step(sent=without_thinking(agent.request(), [0]), say="Go on.")
    validate("anthropic", without_thinking(agent.request(), [0]))
    with pytest.raises(Rejected, match="bound to a different"):
        validate("anthropic", agent.request())


@pytest.mark.parametrize("change", [{"system": "New."}, {"tools": [{"name": "new"}]}, None])
def test_only_binding_models_notice_an_edited_prefix(change):
    def edited(model):
        body = thinker(model).request()
        return body | (change or {"messages": [HELLO, *body["messages"][1:]]})

    validate("anthropic", edited("claude-sonnet-4-5"))
    with pytest.raises(Rejected, match="bound to a different"):
        validate("anthropic", edited("claude-fable-5-1"))
    dropping = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    validate("anthropic", edited("claude-fable-5-1") | {"thinking": dropping})


def test_respelling_a_prefix_is_not_an_edit():
    body = json.loads(json.dumps(thinker().request(), sort_keys=True))
    first = body["messages"][0]
    first["content"] = [{"text": first["content"], "type": "text", "cache_control": {"type": "ephemeral"}}]
    validate("anthropic", body | {"system": [{"type": "text", "text": body["system"]}], "max_tokens": 9})


@every_format
@pytest.mark.one_format
def test_generated_conversations_are_valid_and_hold_their_markers(format):
    for seed in range(60):
        agent = Agent(format, seed)
        for _ in range(12):
            validate(format, agent.step().request())
        text = json.dumps(agent.request(), ensure_ascii=False)
        assert set(re.findall(r"MK\w+?Z", text)) == set(agent.markers)
        assert all(text.count(marker) == 1 + (marker in agent.output_markers) for marker in agent.markers)
        assert all(said in text for said in agent.user_texts)


@every_format
def test_a_seed_gives_one_conversation_and_old_requests_never_change(format):
    for seed in range(10):
        agent = Agent(format, seed).run(5)
        request = agent.request()
        assert messages_of(request)[-1] is agent.messages[-1]
        agent.run(5)
        assert request == Agent(format, seed).run(5).request()


@every_format
def test_a_plain_agent_grows_evenly_and_obeys(format):
    agent = Agent(format, 1, plain=True).run(10)
    assert len(agent.user_texts) == 1
    assert 3000 < size(format, agent.request()) < 3500
    before = size(format, agent.request(), len)
    agent.step(calls=3, output_chars=5000).step(say="Stop there.")
    assert 15_000 < size(format, agent.request(), len) - before < 15_600
    assert "Stop there." in json.dumps(agent.messages[-1])
    validate(format, agent.request())


def test_size_charges_a_flat_cost_for_media_and_nothing_for_signatures():
    image = {"type": "image", "source": {"type": "base64", "data": "A" * 9000}}
    thought = {"type": "thinking", "thinking": "abc", "signature": "S" * 9000}
    messages = [{"role": "user", "content": [image]}, {"role": "assistant", "content": [thought]}]
    assert size("anthropic", {"system": "de", "messages": messages}, len) == MEDIA_TOKENS + 5


def test_the_image_is_a_png():
    agent = Agent("gemini", 0, images=True).run(20)
    data = re.search(r'"data": "(.+?)"', json.dumps(agent.messages))[1]
    assert base64.b64decode(data).startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def http():
    with httpx2.Client(trust_env=False) as client:
        yield client


def post(http, provider, format, body, stream=False):
    extra = {"stream": True} if stream and format != "gemini" else {}
    return http.post(provider.url + path_for(format, body.get("model"), stream), json=body | extra)


def sdk(kind, url):
    # Strict validation makes the SDK check every answer against its own types.
    return kind(
        base_url=url,
        api_key="test",
        max_retries=0,
        http_client=httpx2.Client(trust_env=False),
        _strict_response_validation=True,
    )


@streamed_or_not
def test_the_openai_sdk_runs_a_chat_round(provider, stream):
    provider.script.append(LOOKUP)
    request = {"model": "gpt-4o", "messages": [HELLO]}
    with sdk(openai.OpenAI, provider.url + "/v1") as client:
        if stream:
            with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
                reply = events.get_final_completion()
        else:
            reply = client.chat.completions.create(**request)
        message = reply.choices[0].message
        assert (message.content, reply.usage.prompt_tokens) == (LOOKUP.text, provider.calls[0].tokens)
        assert [
            (c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls
        ] == LOOKUP.calls
        results = [{"role": "tool", "tool_call_id": call.id, "content": "x"} for call in message.tool_calls]
        client.chat.completions.create(model="gpt-4o", messages=[HELLO, message, *results])
        with pytest.raises(openai.BadRequestError, match="must be followed by tool messages"):
            client.chat.completions.create(model="gpt-4o", messages=[HELLO, message], stream=stream)


@streamed_or_not
def test_the_openai_sdk_runs_a_responses_round(provider, stream):
    provider.script.append(LOOKUP)
    with sdk(openai.OpenAI, provider.url + "/v1") as client:
        if stream:
            with client.responses.stream(model="gpt-5.5", input=[HELLO]) as events:
                reply = events.get_final_response()
        else:
            reply = client.responses.create(model="gpt-5.5", input=[HELLO])
        assert (reply.output_text, reply.usage.input_tokens) == (LOOKUP.text, provider.calls[0].tokens)
        results = [
            {"type": "function_call_output", "call_id": c.call_id, "output": "x"} for c in reply.output[2:]
        ]
        client.responses.create(model="gpt-5.5", input=[HELLO, *reply.output, *results])
        with pytest.raises(openai.BadRequestError, match="without its required 'reasoning' item"):
            client.responses.create(model="gpt-5.5", input=[HELLO, *reply.output[1:], *results])


@streamed_or_not
def test_the_anthropic_sdk_runs_a_round(provider, stream):
    provider.script.append(LOOKUP)
    request = {"model": "claude-fable-5-2", "max_tokens": 100}
    with sdk(anthropic.Anthropic, provider.url) as client:
        if stream:
            with client.messages.stream(**request, messages=[HELLO]) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**request, messages=[HELLO])
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == provider.calls[0].tokens
        assert reply.content[1].text == LOOKUP.text
        assert [(block.name, block.input) for block in reply.content[2:]] == LOOKUP.calls
        results = [{"type": "tool_result", "tool_use_id": b.id, "content": "x"} for b in reply.content[2:]]
        rest = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
        client.messages.create(**request, messages=[HELLO, *rest])
        with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
            client.messages.create(**request, messages=[HELLO | {"content": "Edited."}, *rest])


@streamed_or_not
def test_the_gemini_sdk_runs_a_round(provider, http, stream):
    provider.script.append(LOOKUP)
    options = {"base_url": provider.url, "httpx_client": http}
    client = genai.Client(api_key="test", vertexai=False, http_options=options)
    request = {
        "model": "gemini-3.6-flash",
        "contents": [{"role": "user", "parts": [{"text": "Hello there."}]}],
    }
    models = client.models
    chunks = (
        list(models.generate_content_stream(**request)) if stream else [models.generate_content(**request)]
    )
    parts = [part for chunk in chunks for part in chunk.candidates[0].content.parts]
    assert "".join(part.text for part in parts if part.text and not part.thought) == LOOKUP.text
    assert chunks[-1].usage_metadata.prompt_token_count == provider.calls[0].tokens
    results = [{"function_response": {"name": name, "response": {"output": "x"}}} for name, _ in LOOKUP.calls]
    request["contents"] += [{"role": "model", "parts": parts}, {"role": "user", "parts": results}]
    assert models.generate_content(**request).text == "ok"
    parts[-2].thought_signature = None
    with pytest.raises(genai.errors.ClientError, match="missing a thought_signature"):
        models.generate_content(**request)


@every_format
def test_the_provider_accepts_what_agents_send(provider, http, format):
    for seed in range(20):
        assert post(http, provider, format, Agent(format, seed).run(4).request(), seed % 2).status_code == 200
    assert not provider.rejected


@streamed_or_not
@pytest.mark.parametrize(
    ("format", "overflow", "cut_off", "refused"),
    [
        ("openai", "maximum context length is 500 tokens", '"length"', '"refusal": "I can'),
        ("responses", "exceeds the context window", "max_output_tokens", "content_filter"),
        ("anthropic", "tokens > 500 maximum", '"max_tokens"', '"refusal"'),
        ("gemini", "maximum number of tokens allowed (500)", "MAX_TOKENS", "SAFETY"),
    ],
)
def test_bad_endings_use_the_providers_words(provider, http, format, overflow, cut_off, refused, stream):
    body = Agent(format, plain=True).run(3).request()
    provider.script += [Reply("Half a", finish="length"), Reply(finish="refusal")]
    provider.window = 500
    response = post(http, provider, format, body, stream)
    late = stream and format == "responses"
    assert (response.status_code, "response.failed" in response.text) == (200 if late else 400, late)
    assert overflow in response.text
    assert provider.rejected == provider.calls
    provider.window = None
    assert cut_off in post(http, provider, format, body, stream).text
    assert refused in post(http, provider, format, body, stream).text


@pytest.mark.parametrize(
    ("format", "change", "wording"),
    [
        ("anthropic", {"max_tokens": None}, "max_tokens: Field required"),
        ("anthropic", {"model": "claude-opus-4-7", "temperature": 0}, "`temperature` is deprecated"),
        ("anthropic", {"thinking": {"type": "adaptive", "block_binding": {}}}, "block_binding"),
        ("anthropic", {"model": "claude-sonnet-4-20250514", "max_tokens": 999}, "exceed context limit"),
        ("openai", {"model": "gpt-5.2", "max_tokens": 9}, "Use 'max_completion_tokens'"),
        ("openai", {"max_tokens": 999}, "you requested"),
        ("responses", {"model": "gpt-5.5", "temperature": 0}, "'temperature' is not supported"),
    ],
)
def test_parameters_are_checked(provider, http, format, change, wording):
    provider.window = 1000
    response = post(http, provider, format, Agent(format, plain=True).request() | change)
    assert response.status_code == 400
    assert wording in response.json()["error"]["message"]


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstandard.compress)])
def test_compressed_and_chunked_bodies_are_read(provider, http, encoding, compress):
    body = {"model": "m", "input": "Half an emoji: \ud83d"}
    raw = compress(json.dumps(body).encode())
    headers = {"content-encoding": encoding}
    assert http.post(
        provider.url + "/v1/responses", content=iter([raw[:9], raw[9:]]), headers=headers
    ).is_success
    assert (provider.calls[0].raw, provider.calls[0].body) == (raw, body)
    assert http.post(provider.url + "/v1/responses", content=b"junk", headers=headers).status_code == 400


def test_a_blocked_answer_delays_nobody_else(provider, http):
    entered, release = threading.Event(), threading.Event()
    provider.script.append(lambda call: (entered.set(), release.wait(30)) and "late")
    body = Agent("openai", plain=True).request()
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(post, http, provider, "openai", body)
        assert entered.wait(30)
        assert post(http, provider, "openai", body).is_success
        assert not slow.done()
        release.set()
        assert "late" in slow.result().text


def test_routes_send_chunks_as_they_come_and_can_cut_them_off(provider, http):
    release = threading.Event()

    def chunks():
        yield b"one"
        release.wait(30)
        raise ConnectionError

    assert http.get(provider.url + "/feed").status_code == 404
    provider.routes["/feed"] = Raw(201, chunks(), {"X-Note": "kept"})
    with http.stream("GET", provider.url + "/feed?page=1") as response:
        received = response.iter_raw()
        assert (response.status_code, response.headers["x-note"], next(received)) == (201, "kept", b"one")
        release.set()
        with pytest.raises(httpx2.RemoteProtocolError):
            next(received)


def test_a_failing_callback_fails_the_test(http):
    with (
        pytest.raises(ZeroDivisionError),
        Provider(reply=lambda call: 1 / 0) as provider,
        pytest.raises(httpx2.TransportError),
    ):
        post(http, provider, "responses", {"model": "m", "input": "Hello."})
