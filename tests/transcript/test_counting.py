"""Counts, budgets, usage and the providers' errors."""

import base64
import json
import random
import struct

import anthropic
import httpx2
import pytest
from support.conversations import Agent
from support.provider import Provider, path_for
from support.summarizers import Recorder
from support.validator import validate
from support.views import grown, kinds, play, text_of

from backfold import InvalidRequestError, Session
from backfold.providers import usage_of
from backfold.providers.media import image_size, pages
from backfold.providers.message import Media
from backfold.providers.rejections import rejection
from backfold.transcript.counting import estimate


def tokens(request, **options):
    return Session(window=10**8, **options).prepare(request).tokens


def budget(request, session=None):
    return (session or Session()).compress(request).events[-1].budget


def png(width, height, noise=0):
    data = (
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
        + struct.pack(">II", width, height)
        + random.Random(0).randbytes(noise)
    )
    return base64.b64encode(data).decode()


def with_image(format, data):
    url = f"data:image/png;base64,{data}"
    block = {
        "openai": {"type": "image_url", "image_url": {"url": url}},
        "responses": {"type": "input_image", "image_url": url},
        "anthropic": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        "gemini": {"inlineData": {"mimeType": "image/png", "data": data}},
    }[format]
    return {"role": "user", "parts" if format == "gemini" else "content": [block]}


def test_an_image_has_a_bounded_cost(format):
    assert 500 < tokens([with_image(format, png(1200, 1600, 3_000_000))]) < 3_000


def test_so_has_one_in_a_tool_result_or_an_unknown_block():
    image = with_image("anthropic", png(560, 280, 1_000_000))["content"][0]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    assert 200 <= tokens([{"role": "user", "content": [result]}]) < 300
    assert tokens([{"role": "user", "content": [{"type": "hologram", "data": png(1, 1, 1_000_000)}]}]) < 2_000


@pytest.mark.parametrize(
    "data",
    [
        b"GIF89a" + struct.pack("<HH", 300, 200),
        b"\xff\xd8\xff\xe0\0\4ab\xff\xc0\0\x11\x08" + struct.pack(">HH", 200, 300),
        b"RIFF\0\0\0\0WEBPVP8X" + bytes(8) + (299).to_bytes(3, "little") + (199).to_bytes(3, "little"),
    ],
)
def test_image_sizes_come_from_headers(data):
    assert image_size(Media("image", base64.urlsafe_b64encode(data).decode())) == (300, 200)
    assert image_size(Media("image", data[:9])) == (1024, 1024)


def test_pages_are_counted():
    assert pages(Media("application/pdf", b"<</Type /Pages>>" + b"<</Type/Page>>" * 7)) == 7


def test_chinese_is_not_undercounted():
    text = "请阅读这个文件，找出其中的错误，然后修改代码并运行全部测试。" * 50
    assert 0.6 < estimate(text) / len(text) < 1


@pytest.mark.parametrize(
    ("shown", "signature", "least", "most"),
    [(0, 40_000, 6_000, 7_500), (50, 40_000, 6_000, 7_500), (200, 1_560, 190, 230), (200, 0, 190, 230)],
    ids=["omitted", "summarized", "whole", "unsigned"],
)
def test_thinking_counts_once_at_its_full_length(shown, signature, least, most):
    def request(thinking, signature):
        block = {"type": "thinking", "thinking": thinking, "signature": signature}
        return [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": [block]}]

    assert least < tokens(request("word " * shown, "E" * signature)) - tokens(request("", "")) < most


@pytest.mark.parametrize(
    ("model", "rate"), [("claude-sonnet-4-5", 1.15), ("claude-opus-4-7", 1.5), ("glm-5", 1)]
)
def test_claude_starts_from_a_denser_count(model, rate):
    messages = grown("anthropic", 5_000).messages
    found = tokens({"model": model, "messages": messages}, format="anthropic")
    assert found == pytest.approx(rate * tokens(messages, format="anthropic"), rel=0.01)


def test_system_text_and_tools_count(format):
    bare, system, both = (
        tokens(Agent(format, plain=True, system=system, tools=tools).request())
        for system, tools in ((False, False), (True, False), (True, True))
    )
    assert bare + 5 < system < both - 50


@pytest.mark.parametrize(
    ("fields", "window", "expected"),
    [
        ({"max_tokens": 30_000}, 131_072, 101_072),
        ({"max_completion_tokens": 100_000}, 131_072, 65_536),
        ({}, 16_000, 16_000),
        ({"model": "gpt-4o"}, None, 128_000),
        ({"model": "gpt-5", "max_completion_tokens": 1_000}, None, 272_000),
        ({"model": "claude-sonnet-4-5", "max_tokens": 64_000}, None, 136_000),
        ({"model": "anthropic/claude-sonnet-4.5"}, None, None),
        ({"model": "gemini-2.5-pro"}, None, 1_048_576),
        ({"model": "gpt-4o"}, 9_000, 9_000),
    ],
)
def test_the_budget(fields, window, expected):
    found = budget(fields | {"messages": [{"role": "user", "content": "Hi"}]}, Session(window=window))
    assert found == expected if expected else found >= 200_000


def test_an_unknown_window_is_a_clear_error():
    with pytest.raises(InvalidRequestError, match=r"'my-model' is unknown.*window="):
        Session().prepare({"model": "my-model", "messages": []})


def test_a_switch_to_a_smaller_model_folds_in_chunks():
    request, summarizer = grown("openai", 40_000).request(), Recorder()
    session = Session(summarizer=summarizer)
    assert not session.prepare(request).events
    view = session.prepare(request | {"model": "gpt-4"})
    assert view.tokens < 0.4 * 8_192
    assert max(estimate(r.instructions + r.transcript) + r.max_tokens for r in summarizer.requests) < 8_192


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ({"usage": {"prompt_tokens": 185, "prompt_tokens_details": {"cached_tokens": 184}}}, 185),
        ({"input_tokens": 185, "input_tokens_details": {"cached_tokens": 184}}, 185),
        (
            {"usage": {"input_tokens": 1, "cache_read_input_tokens": 180, "cache_creation_input_tokens": 4}},
            185,
        ),
        ({"usageMetadata": {"promptTokenCount": 185, "cachedContentTokenCount": 184}}, 185),
        (
            {
                "input_tokens": 900,
                "iterations": [{"type": "message", "input_tokens": 185}, {"type": "compaction"}],
            },
            185,
        ),
        ({"input_tokens": 900, "server_tool_use": {"web_search_requests": 2}}, 0),
        ({"output": [{"type": "web_search_call"}], "usage": {"input_tokens": 900, "total_tokens": 901}}, 0),
        (
            {"type": "response.completed", "response": {"usage": {"input_tokens": 185, "total_tokens": 190}}},
            185,
        ),
        ({"usage": None}, 0),
        (None, 0),
    ],
)
def test_usage_is_read_per_api(response, expected):
    assert usage_of(response).prompt == expected


@pytest.mark.parametrize(("rate", "unseen"), [(1.6, 0), (0.7, 0), (1.0, 6_000)])
def test_usage_anchors_and_recalibrates(rate, unseen):
    agent, session, errors = Agent("openai", plain=True), Session(window=30_000, summarizer=Recorder()), []
    for _ in range(110):
        (view,) = play(session, agent, 1)
        real = round(tokens(view.request) * rate) + unseen
        errors.append(abs(view.tokens / real - 1))
        session.observe({"prompt_tokens": real})
    assert max(errors[8:]) < 0.03


def test_usage_of_the_view_before_a_fold_starts_no_second_one():
    agent, summarizer = grown("openai", 11_000), Recorder()
    session = Session(window=20_000, summarizer=summarizer)
    usage = {"prompt_tokens": round(session.prepare(agent.request()).tokens * 1.5)}
    session.observe(usage)
    folded = session.prepare(agent.request())
    assert folded.events[-1].tokens_before == usage["prompt_tokens"]
    session.observe(usage)
    assert session.prepare(agent.request()).tokens == folded.tokens < 8_000
    assert len(summarizer.requests) == 1


OVERFLOWS = [
    "This model's maximum context length is 8192 tokens. However, your messages resulted in 10250 tokens.",
    "Input tokens exceed the configured limit of 8,192 tokens. Your messages resulted in 10,250 tokens.",
    {"type": "response.failed", "response": {"error": {"message": "Your input exceeds the context window"}}},
    {"type": "error", "error": {"message": "prompt is too long: 10250 tokens > 8192 maximum"}},
    "input length and `max_tokens` exceed context limit: 10250 + 500 > 8192",
    "Input is too long for requested model.",
    "The input token count (10250) exceeds the maximum number of tokens allowed (8192).",
    "The input token count exceeds the maximum number of tokens allowed 8192.",
    "This endpoint's maximum context length is 8192 tokens. However, you requested about 10750 tokens",
    "maximum context length is 8192 tokens. However, your prompt contains at least 7693 input tokens",
    {"error": {"type": "exceed_context_size_error", "n_prompt_tokens": 10250, "n_ctx": 8192}},
    {"error": "the model is loaded with context length of only 8192 tokens"},
    b"The number of tokens to keep from the initial prompt is greater than the context length",
    RuntimeError("prompt too long; exceeded max context length by 2058 tokens"),
    "Request too large for gpt-4o in organization o on tokens per min (TPM): Limit 8192, Requested 10250.",
    httpx2.Response(413, text="Too big"),
    {"error": {"code": 400, "message": "Request payload size exceeds the limit: 20971520 bytes."}},
    {"error": "the prompt is longer than the context length currently available to the model"},
    "prompt tokens (10250) exceed model maximum (8192) for this model",
    "The input (10250 tokens) is longer than the model's context length (8192 tokens).",
    "Please reduce the length of the messages or completion. Current length is 10250 while limit is 8192",
    "This model's maximum prompt length is 8192 but the request contains 10250 tokens.",
    "prompt token count of 10250 exceeds the limit of 8192",
]


@pytest.mark.parametrize("error", OVERFLOWS, ids=range(len(OVERFLOWS)))
def test_after_an_overflow_the_next_view_is_smaller(error):
    request, session = grown("openai", 10_000).request(), Session(window=100_000)
    session.prepare(request)
    assert session.observe_error(error)
    assert session.prepare(request).tokens < 5_000


@pytest.mark.parametrize("error", OVERFLOWS[-5:], ids=range(5))
def test_an_overflow_teaches_the_limit_and_the_size(error):
    assert (rejection(error).limit, rejection(error).prompt) == (8192, 10250)


@pytest.mark.parametrize(
    "error",
    [
        "Too much media: 0 document pages + 101 images > 100",
        "too many images and documents: 21 + 0 > 20",
        "At least one of the image dimensions exceed max allowed size for many-image requests: 2000 pixels",
    ],
)
def test_too_many_pictures_cost_the_old_ones_and_teach_no_limit(error):
    request, session = grown("anthropic", 10_000, images=True).request(), Session(window=100_000)
    assert '"image"' in json.dumps(session.prepare(request).request["messages"][1:-2])
    assert session.observe_error(error)
    view = session.prepare(request)
    assert kinds(view) == ["stripped"] and '"image"' not in json.dumps(view.request["messages"][1:-2])
    assert not session.observe_error(error)  # the rest are not ours to remove
    assert session.prepare(request).request == view.request


@pytest.mark.parametrize(
    "error",
    [
        "Too many tokens, please wait before trying again.",
        "Requests to the API have exceeded token rate limit of your current pricing tier.",
        "Rate limit reached for gpt-4o on tokens per min (TPM): Limit 30000, Used 29000, Requested 2000.",
        "max_tokens: 90000 > 64000, which is the maximum allowed number of output tokens",
        "Invalid `signature` in `thinking` block. The block is bound to a different conversation",
        {"choices": [{"message": {"content": "It said: prompt is too long"}}]},
        TimeoutError(),
        None,
    ],
)
def test_look_alikes_change_nothing(error):
    request, session = grown("anthropic", 10_000).request(), Session(window=100_000)
    session.prepare(request)
    assert not session.observe_error(error)
    assert session.prepare(request).request == request


def test_a_wrong_window_is_learned_from_the_provider(format):
    agent, session = Agent(format, plain=True), Session(window=1_000_000)
    with Provider(window=6_000) as provider, httpx2.Client(base_url=provider.url) as client:
        for _ in range(50):
            view = session.prepare(agent.request())
            response = client.post(path_for(format, agent.model), json=view.request)
            if response.is_error:
                assert session.observe_error(response)
            else:
                session.observe(response.json())
                agent.step()
    assert len(provider.rejected) == 1


def test_overflows_with_no_progress_come_to_an_end():
    request, session = grown("openai", 400_000 // 8).request(), Session(window=10**6)
    answers = []
    for _ in range(4):
        session.prepare(request)
        answers.append(session.observe_error("Input is too long for requested model."))
    assert answers == [True, True, True, False]


def test_a_body_too_large_loses_its_old_media(format):
    agent = Agent(format, plain=True).step(say="Look.")
    agent.messages[-1] = with_image(format, png(10, 10, 999))
    agent.step(say="And this.").messages[-1] = newest = with_image(format, png(20, 20, 999))
    session = Session(window=100_000)
    session.prepare(agent.request())
    assert session.observe_error({"error": {"type": "request_too_large"}})
    view = session.prepare(agent.request())
    validate(format, view.request)
    assert kinds(view) == ["stripped"]
    assert png(10, 10, 999) not in text_of(view.request)
    assert text_of(newest) in text_of(view.request)


def test_binding_is_learned_from_the_first_signature_error():
    agent = grown("anthropic", 6_000, model="claude-opus-5-5", thinking="adaptive")
    session = Session(window=20_000)
    with Provider() as provider:
        client = anthropic.Anthropic(api_key="test", base_url=provider.url)

        def send(view):  # a bare list does not tell the session its model
            return client.messages.create(**agent.request() | {"messages": view.request})

        with pytest.raises(anthropic.BadRequestError) as raised:
            send(session.compress(agent.messages))
        assert session.observe_error(raised.value)
        send(view := session.prepare(agent.messages))
        assert kinds(view) == ["stripped"]
        for _ in range(8):
            agent.step(sent=session.prepare(agent.messages).request)
        send(session.compress(agent.messages))
    assert len(provider.rejected) == 1


def test_a_body_too_large_for_its_newest_media_teaches_no_budget():
    request, session = [with_image("openai", png(10, 10, 999))], Session(window=100_000)
    session.prepare(request)
    assert not session.observe_error(httpx2.Response(413))
    assert budget(request, session) == 100_000


@pytest.mark.parametrize("counter", [len, lambda text: len(text) / 4, lambda text: len(text.split())])
def test_any_counter_works(counter):
    agent, session = Agent("openai", plain=True), Session(window=6_000, counter=counter)
    views = play(session, agent, 60) + play(session, agent, 2, output_chars=90_000)
    assert {kind for view in views for kind in kinds(view)} == {"started", "compressed", "shortened"}


@pytest.mark.parametrize("limit", [500, 500.0, "500"])
def test_an_output_limit_counts_in_any_spelling(limit):
    events = Session(window=9_000).compress(grown("openai", 300).request() | {"max_tokens": limit}).events
    assert events[-1].budget == 8_500
