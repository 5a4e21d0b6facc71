"""Overflows in other servers' words, and refusals that give no reason that we know."""

import pytest
from support.conversations import Agent
from support.fronts import post, proxy, summaries, turns
from support.provider import Provider, Raw
from support.refusals import HOSTS
from support.views import grown, memory_of

from backfold import ContextOverflowError, ModelSummarizer, Policy, Session
from backfold.providers.rejections import rejection

SUMMARY = "<summary>It read on.</summary>"
NO = {"error": {"code": 400, "message": "That will not do."}}


@pytest.mark.parametrize("host", [host for host in HOSTS if host != "unheard of"])
def test_an_overflow_in_a_known_wording_is_cured_far_below_the_window(host):
    with (
        Provider(5_000, reply=SUMMARY, host=host) as provider,
        proxy(provider.url, window=99_000, summarizer="digest") as client,
    ):
        assert post(client, grown("openai", 7_000, model="qwen-max")).status_code == 200
    assert len(provider.rejected) == 1


def test_the_limit_that_dashscope_states_is_on_the_input():
    found = rejection("Range of input length should be [1, 30720]")
    assert (found.limit, found.input_only) == (30_720, True)
    assert rejection("Range of max_tokens should be [1, 8192]") is None


@pytest.mark.parametrize(("model", "window"), [("qwen-max", None), ("mine", None), ("mine", 40_000)])
def test_a_smaller_view_is_tried_and_its_success_is_remembered(model, window):
    agent = Agent("openai", model=model, plain=True)
    with (
        Provider(21_000, reply=SUMMARY, host="unheard of") as provider,
        proxy(provider.url, window=window) as client,
    ):
        assert {post(client, agent.step(output_chars=9_000)).status_code for _ in range(24)} == {200}
        assert len(provider.rejected) == 1
        if not window:  # A guess at the window is corrected for the caller's other conversations too.
            assert post(client, grown("openai", 30_000, model=model, seed=1)).status_code == 200
            assert len(provider.rejected) == 1


@pytest.mark.parametrize(("model", "window"), [("qwen-max", None), ("mine", None), ("mine", 40_000)])
def test_if_that_fails_too_the_client_gets_the_error_and_nothing_has_changed(model, window):
    agent = grown("openai", 21_000, model=model)
    with (
        Provider(reply=lambda call: SUMMARY if call.summary else Raw(400, NO)) as provider,
        proxy(provider.url, window=window) as client,
    ):
        assert post(client, agent).json() == NO
        whole, smaller = turns(provider)
        paid = len(summaries(provider))
        assert post(client, agent).json() == NO and smaller.tokens < whole.tokens / 2
        provider.reply = "ok"
        assert post(client, agent).status_code == 200
    assert ([call.body for call in turns(provider)[2:]], len(summaries(provider))) == ([whole.body] * 2, paid)


@pytest.mark.parametrize(
    ("status", "tokens", "window"),
    [(400, 5_000, None), (400, 21_000, 99_000), *((status, 21_000, None) for status in (401, 404, 429, 500))],
)
def test_a_small_request_or_another_status_gets_no_second_try(provider, status, tokens, window):
    provider.reply = Raw(status, NO)
    with proxy(provider.url, window=window) as client:
        assert post(client, grown("openai", tokens, model="qwen-max")).status_code == status
    assert (len(turns(provider)), summaries(provider)) == (1, [])


@pytest.mark.parametrize("model", ["qwen-max", "mine"])
def test_nor_does_a_size_that_the_server_has_taken(provider, model):
    provider.script += ["ok", Raw(400, NO)]
    with proxy(provider.url) as client:
        post(client, grown("openai", 30_000, model=model))
        assert post(client, grown("openai", 21_000, model=model, seed=1)).status_code == 400
    assert len(turns(provider)) == 2


def test_where_no_smaller_view_can_be_made_the_error_is_the_providers(provider):
    provider.reply, agent = Raw(400, NO), Agent("openai", plain=True)
    agent.step(calls=[("write_file", {"text": "word " * 21_000})], output_chars=50)
    with proxy(provider.url, window=40_000, summarizer="digest") as client:
        assert post(client, agent).json() == NO
        provider.reply = "ok"
        assert post(client, agent).status_code == 200
    assert len(turns(provider)) == 2


def test_a_session_advises_one_try_and_takes_it_back():
    session, request = Session(window=40_000), grown("openai", 21_000).request()
    session.prepare(request)
    assert session.observe_error(NO) and memory_of(session.prepare(request))
    assert not session.observe_error(NO)
    assert session.prepare(request).request == request and not session.observe_error(NO)


def test_a_session_that_cannot_make_a_smaller_view_is_not_held_to_one():
    session, agent = Session(window=40_000), Agent("openai", plain=True)
    request = agent.step(calls=[("write_file", {"text": "word " * 21_000})], output_chars=50).request()
    session.prepare(request)
    assert session.observe_error(NO)
    with pytest.raises(ContextOverflowError):
        session.prepare(request)
    assert session.prepare(request).request == request


@pytest.mark.parametrize("model", ["qwen-max", "mine"])
def test_a_request_that_cannot_be_read_gets_the_providers_error(provider, model):
    agent = grown("openai", 21_000, model=model)
    agent.messages.append({"role": "narrator", "content": "And so on."})
    with proxy(provider.url) as client:
        response = post(client, agent)
    assert (response.status_code, len(turns(provider))) == (400, 1) and "narrator" in response.text


@pytest.mark.parametrize("summarizer", [None, "digest"])
@pytest.mark.parametrize("model", ["qwen-max", "mine"])
@pytest.mark.parametrize("host", ["unheard of", "DashScope"])
def test_a_request_of_many_times_the_real_window_is_folded(host, model, summarizer):
    agent = grown("openai", 130_000, model=model)
    with (
        Provider(21_000, reply=SUMMARY, host=host) as provider,
        proxy(provider.url, summarizer=summarizer) as client,
    ):
        response = post(client, agent)
        assert (response.status_code, response.headers["x-backfold"].split(";")[0]) == (200, "compressed")
        refusals = len(provider.rejected)
        assert {post(client, agent.step()).status_code for _ in range(3)} == {200}
    assert len(provider.rejected) == refusals
    assert (b"It read on." in turns(provider)[-1].raw) == (summarizer is None)


def test_after_several_tries_in_vain_the_client_gets_the_error_and_nothing_has_changed():
    agent = grown("openai", 130_000, model="qwen-max")
    with (
        Provider(reply=lambda call: SUMMARY if call.summary else Raw(400, NO)) as provider,
        proxy(provider.url) as client,
    ):
        assert [post(client, agent).json() for _ in range(2)] == [NO, NO]
        whole, smaller, smallest, again = turns(provider)
        assert whole.tokens > smaller.tokens > 16_000 > smallest.tokens and again.body == whole.body
    assert sum(call.tokens for call in summaries(provider)) < 1.2 * whole.tokens  # no round is read twice


def test_a_session_advises_smaller_views_while_they_are_large():
    session, request = Session(window=200_000), grown("openai", 110_000).request()
    sizes = [session.prepare(request).tokens]
    while session.observe_error(NO):
        sizes.append(session.prepare(request).tokens)
    assert len(sizes) == 3 and sizes[0] > sizes[1] > 16_000 > sizes[2]
    assert session.prepare(request).request == request and not session.observe_error(NO)


def test_a_summary_that_is_refused_at_any_size_does_not_narrow_later_ones(provider):
    request = grown("openai", 60_000).request()
    summarizer = ModelSummarizer("openai:gpt-5", base_url=f"{provider.url}/v1")
    with Session(window=200_000, summarizer=summarizer, policy=Policy(target=0.05)) as session:
        provider.reply = Raw(400, NO)
        assert session.compress(request).events[-1].kind == "failed"
        provider.reply, refusals = SUMMARY, len(provider.calls)
        assert session.compress(request).events[-1].kind == "compressed"
    assert 1 < refusals < 5 and len(provider.calls) == refusals + 1
