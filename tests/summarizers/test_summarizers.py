"""Model summaries over each API, chunks, and the judging of answers."""

import logging
import os
import socket

import pytest
from support.conversations import Agent
from support.provider import Provider, Raw, Reply
from support.replies import stopped
from support.summarizers import Recorder
from support.validator import validate
from support.views import grown, memory_of, play

from backfold import BackfoldError, ModelSummarizer, Policy, Session, SummaryRequest
from backfold.summarizers.answers import accepted
from backfold.summarizers.request import SummaryError
from backfold.transcript.counting import estimate

MODELS = {"openai": "gpt-5", "responses": "gpt-5", "anthropic": "claude-opus-5-5", "gemini": "gemini-3-pro"}
REQUEST = SummaryRequest("Summarize.", "A conversation.", 200)
KEY = "a-very-secret-key"


@pytest.fixture
def provider():
    with Provider(reply="<summary>What the model wrote.</summary>") as provider:
        yield provider


def summarizer_for(provider, format="openai", model=None, **options):
    url = provider.url + "/v1" * (format in ("openai", "responses"))
    return ModelSummarizer(f"{format}:{model or MODELS[format]}", base_url=url, api_key=KEY, **options)


@pytest.fixture(autouse=True)
def paused(monkeypatch):
    """The pauses between tries, which are noted and not taken."""
    seconds = []

    async def note(pause):
        seconds.append(pause)

    monkeypatch.setattr("backfold.providers.client.sleep", note)
    return seconds


def test_each_api_is_asked_plainly(provider, format):
    agent = grown("anthropic", 6_000, tools=True, thinking="enabled")
    view = Session(window=20_000, summarizer=summarizer_for(provider, format)).compress(agent.request())
    (call,) = provider.calls
    assert "What the model wrote." in memory_of(view)
    assert view.events[-1].summarizer == f"{format}:{MODELS[format]}"
    assert not {"tools", "temperature", "thinking", "reasoning"} & set(call.body)
    assert KEY in str(call.headers)
    assert "MKT0001Z" in str(call.body)


def test_the_usual_variables_are_read(provider, monkeypatch):
    with pytest.raises(BackfoldError, match="ANTHROPIC_API_KEY"):
        Session(summarizer="anthropic:claude-haiku-4-5")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    assert "model wrote" in ModelSummarizer("anthropic:claude-haiku-4-5")(REQUEST)
    assert provider.calls[0].headers["x-api-key"] == KEY


@pytest.mark.parametrize(("finish", "reason"), [("length", "cut_off"), ("refusal", "refused")])
def test_the_stop_reason_is_checked(provider, format, finish, reason):
    provider.reply = Reply("It read the", finish=finish)
    view = Session(window=20_000, summarizer=summarizer_for(provider, format)).compress(
        grown("openai", 6_000).request()
    )
    assert (view.events[-1].reason, memory_of(view)) == (reason, "")


def test_a_model_that_reasoned_its_room_away_gets_more(provider):
    provider.script.append(Reply("", finish="length"))
    assert "model wrote" in summarizer_for(provider)(REQUEST)
    assert [call.body["max_completion_tokens"] for call in provider.calls] == [800, 8992]


def test_a_higher_limit_that_is_refused_leaves_the_answer_cut_off(provider):
    provider.script += [Reply("", finish="length"), Raw(400, {"error": {"message": "Too many tokens."}})]
    with pytest.raises(SummaryError) as raised:
        summarizer_for(provider)(REQUEST)
    assert raised.value.reason == "cut_off"


@pytest.mark.parametrize(
    ("format", "finish", "reason"),
    [
        ("gemini", "RECITATION", "refused"),
        ("gemini", "IMAGE_PROHIBITED_CONTENT", "refused"),
        ("gemini", "A_REASON_OF_NEXT_YEAR", "cut_off"),
        ("openai", "content_filter: RECITATION", "refused"),
        ("openai", "eos", None),
        ("openai", "tool_calls", None),
    ],
)
def test_rarer_stop_reasons(provider, format, finish, reason):
    provider.reply = stopped(format, "It read the parser.", finish)
    session = Session(window=20_000, summarizer=summarizer_for(provider, format))
    event = session.compress(grown("openai", 6_000).request()).events[-1]
    assert (None if event.success else event.reason) == reason


def test_a_key_is_hidden_even_where_a_long_error_is_cut(provider):
    provider.reply = Raw(401, {"error": {"message": f"{KEY} " * 200}})
    with pytest.raises(SummaryError) as raised:
        summarizer_for(provider)(REQUEST)
    assert set(str(raised.value).removeprefix("HTTP 401:")) == {"*", " "}


def test_the_other_name_of_the_output_limit_is_tried_and_params_are_merged(provider):
    complaint = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    provider.script.append(Raw(400, {"error": {"message": complaint}}))
    summarizer_for(provider, model="my-deployment", params={"seed": 7})(REQUEST)
    assert set(provider.calls[1].body) == {"model", "messages", "max_completion_tokens", "seed"}


@pytest.mark.parametrize(
    ("answer", "pauses"),
    [
        (Raw(429, {}, {"retry-after": "7"}), [7]),
        (Raw(529, {}, {"retry-after-ms": "1500", "retry-after": "2"}), [1.5]),
        (Raw(503, {}, {"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}), [0]),
        (Raw(429, {"error": {"details": [{"retryDelay": "12s"}]}}), [12]),
    ],
)
def test_retry_after_is_obeyed(provider, paused, answer, pauses):
    provider.script.append(answer)
    assert "model wrote" in summarizer_for(provider)(REQUEST)
    assert paused == pauses


@pytest.mark.parametrize(
    ("answer", "calls"),
    [
        (Raw(500, b"<html>oops"), 3),
        (Raw(500, {}, {"x-should-retry": "false"}), 1),
        (Raw(429, {}, {"retry-after": "3600"}), 1),
        (Raw(429, {"error": {"code": "insufficient_quota"}}), 1),
        (Raw(401, {"error": {"message": f"Wrong key \x1b[2J{KEY}"}}), 1),
        (Raw(200, {"error": {"message": "upstream failed"}}), 1),
        (Raw(200, {"error": {"code": 502, "message": "upstream failed"}}), 3),
        (Raw(200, b'data: {"type": "error", "error": {"type": "overloaded_error"}}\n\n'), 3),
        (Raw(200, {"error": {"code": 400, "message": "no such model"}}), 1),
        (Raw(200, {"error": {"code": 429, "type": "insufficient_quota"}}), 1),
        (Raw(307, b"", {"location": "/elsewhere"}), 1),
    ],
)
def test_retries_are_bounded_and_errors_never_become_the_summary(provider, answer, calls, caplog):
    provider.reply, request = answer, grown("openai", 6_000).request()
    with caplog.at_level(logging.DEBUG):
        view = Session(window=20_000, summarizer=summarizer_for(provider)).compress(request)
    assert (view.request, view.events[-1].reason, len(provider.calls)) == (request, "error", calls)
    assert f"HTTP {answer.status}" in view.events[-1].message()
    assert KEY not in caplog.text + repr(view.events)
    assert "\x1b" not in view.events[-1].message()


@pytest.mark.parametrize(
    ("format", "variables", "sent"),
    [
        ("anthropic", {"ANTHROPIC_AUTH_TOKEN": "token"}, {"authorization": "Bearer token"}),
        ("anthropic", {"ANTHROPIC_API_KEY": "", "ANTHROPIC_AUTH_TOKEN": "t"}, {"authorization": "Bearer t"}),
        ("anthropic", {"ANTHROPIC_API_KEY": "key", "ANTHROPIC_AUTH_TOKEN": "token"}, {"x-api-key": "key"}),
        ("gemini", {"GEMINI_API_KEY": "one"}, {"x-goog-api-key": "one"}),
        ("gemini", {"GEMINI_API_KEY": "one", "GOOGLE_API_KEY": "two"}, {"x-goog-api-key": "two"}),
    ],
)
def test_credentials_come_from_the_variables_of_the_sdks(provider, monkeypatch, format, variables, sent):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    ModelSummarizer(f"{format}:{MODELS[format]}", base_url=provider.url)(REQUEST)
    headers = provider.calls[0].headers.items()
    assert {name: value for name, value in headers if name.endswith(("api-key", "authorization"))} == sent


def test_a_key_that_is_given_is_not_taken_for_a_token(provider, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "token")
    summarizer_for(provider, "anthropic")(REQUEST)
    assert provider.calls[0].headers["x-api-key"] == KEY and "authorization" not in provider.calls[0].headers


def test_an_unreachable_server_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(BackfoldError, match=f"no answer from {address}"):
            ModelSummarizer("openai:m", base_url=f"http://{address}", max_retries=0)(REQUEST)


def test_cancel_closes_the_connection():
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        session = Session(window=20_000, summarizer=ModelSummarizer("openai:m", base_url=url))
        session.prepare(grown("openai", 12_100).request())
        connection, _ = server.accept()
        with connection:
            connection.settimeout(20)
            assert connection.recv(4) == b"POST"
            session.cancel()
            while connection.recv(1 << 16):
                pass


@pytest.mark.parametrize("told", [True, False])
@pytest.mark.one_format
def test_a_small_summarizer_reads_everything_in_chunks(provider, format, told):
    provider.window = 3_000
    agent = grown("openai", 8_000).step(output_chars=40_000).step()
    summarizer = summarizer_for(provider, format, window=3_000 if told else None)
    view = Session(window=100_000, summarizer=summarizer, policy=Policy(target=0.01)).compress(
        agent.request()
    )
    read = "".join(str(call.body) for call in provider.calls if not call.error)
    assert view.events[-1].success
    assert {read.count(marker) for marker in agent.output_markers[:-1]} == {2}
    assert len(provider.rejected) <= (0 if told else 3)


def test_finished_chunks_are_kept_when_a_later_one_fails():
    seen = []

    def summarizer(request):
        seen.append(request.transcript)
        if len(seen) == 3:
            raise ConnectionError
        return f"Chunk {len(seen)}."

    session, request = Session(window=6_000, summarizer=summarizer), grown("openai", 20_000).request()
    session.compress(request)
    assert "Chunk 1." in memory_of(session.compress(request))
    assert len(seen) == len(set(seen)) + 1


def test_a_later_summary_is_told_what_is_known():
    summarizer, agent = Recorder(), Agent("openai", plain=True)
    play(Session(window=8_000, summarizer=summarizer), agent, 35)
    known = summarizer.requests[1].transcript.partition("</already_known>")[0]
    assert "Summary number 1." in known
    assert agent.user_texts[0] in known


@pytest.mark.parametrize(
    ("answer", "summary"),
    [
        ("Here it is:\n<summary>\nIt read a.py.\n</summary>\nAnything else?", "It read a.py."),
        ("<think>Let me see <summary></think><summary>Done.</summary>", "Done."),
        ("<summary>It added <details><summary>x</summary></details>.</summary>", None),
        ("It added a <summary> tag to the page.", None),
        ("I cannot reproduce the bug on Linux; the next step is Windows.", None),
        ('The model said "I can\'t help with that", so the user rephrased.', None),
        ("I cannot create the release branch until CI passes.", None),
        ("我们发现解析器无法处理空文件，已修复。", None),
        ("It added:\n<details>\n<summary>Shipping</summary>\n</details>", None),
        ("Next step: <summary> comments are missing.", None),
        ("Sorry-state page: fixed its layout.", None),
        ("我无法复现这个错误，下一步检查日志。", None),
        ("\n".join(f"- Read src/module_{n}.py and found nothing unusual in it." for n in range(30)), None),
    ],
)
def test_real_summaries_are_accepted(answer, summary):
    assert accepted(answer, 1000, estimate) == (
        summary or answer.removeprefix("<summary>").removesuffix("</summary>")
    )


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ("<think>Hmm", "empty"),
        ("...", "empty"),
        ("Sure:\n<summary>It read", "cut_off"),
        ("<summary>I can’t summarize this conversation.</summary>", "refused"),
        (
            "I apologize, but I am unable to provide a summary. " + "There are many reasons for it. " * 2,
            "refused",
        ),
        ("As an AI language model, I cannot assist with that.", "refused"),
        ("I don't see any conversation to summarize.", "refused"),
        ("抱歉，我无法总结这段对话。", "refused"),
        ("It began well and fixed the parser. " + "Then it ran the tests again. " * 40, "looping"),
        ("读取文件，" * 100, "looping"),
    ],
)
def test_others_are_rejected(answer, reason):
    with pytest.raises(SummaryError) as raised:
        accepted(answer, 1000, estimate)
    assert raised.value.reason == reason


@pytest.mark.skipif("BACKFOLD_LLAMA_URL" not in os.environ, reason="opt-in: set BACKFOLD_LLAMA_URL")
@pytest.mark.parametrize("api", ["openai", "responses", "anthropic"])
def test_a_real_llama_cpp_server(api):
    """A small model may well write a bad summary. Either way the view is valid and fits."""
    model = ModelSummarizer(f"{api}:local", base_url=os.environ["BACKFOLD_LLAMA_URL"] + "/v1")
    session = Session(window=2_400, summarizer=model, policy=Policy(timeout=300))
    view = session.prepare(grown("openai", 2_000).request())
    print(view.events[-1].message(), memory_of(view).partition("<name_index>")[0])
    validate("openai", view.request)
    assert view.tokens < 2_000
    assert view.events[-1].reason not in ("error", "timeout")
