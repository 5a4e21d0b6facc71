"""What holds for every framework, shown through its real agent loop against the strict provider."""

import asyncio
import json
import threading
from dataclasses import replace
from itertools import product

import pytest
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.providers.google import GoogleProvider
from support.errands import RULE, SUMMARY, Errand, password, read
from support.frameworks import FRAMEWORKS, MODELS, LangChain, OpenAIAgents, PydanticAI, serving
from support.fronts import is_summary, summaries, turns
from support.provider import Raw, Reply
from support.replies import stopped
from support.summarizers import PATIENCE, Recorder
from support.validator import messages_of

from backfold import ContextOverflowError, InvalidRequestError, Policy

WINDOW = 5000
MEMORY = b"<previous_review_summary>"
CLEARED = b"[Tool output was cleared to save context]"
# With no background summary, a run does the same every time.
IN_STEP = Policy(soft=0.8)

each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


def recalled(call):
    return json.dumps(messages_of(call.body)[-1])


def with_picture(framework):
    return [{"type": "text", "text": RULE} if framework is LangChain else RULE, framework.picture]


def kinds(events):
    return {event.kind for event in events}


@pytest.mark.parametrize(
    ("framework", "format"), [(LangChain, "openai"), (PydanticAI, "anthropic"), (OpenAIAgents, "responses")]
)
@pytest.mark.broad
def test_150_rounds_with_a_summarizer_that_fails_for_a_while(framework, format):
    events = []
    with serving(Errand(150, outage=range(40, 90)), window=16_000) as provider:
        model = framework.model(format)
        agent = framework(
            model, window=16_000, summarizer=model, policy=Policy(cooldown=0), on_event=events.append
        )
        outcome = agent.run(RULE)
    last = turns(provider)[-1]
    assert (outcome.text, len(turns(provider)), provider.rejected) == ("Done", 152, [])
    assert RULE.encode() in last.raw and SUMMARY.encode() in last.raw
    assert f"shelf 2 is {password(0)}".encode() not in turns(provider)[-2].raw
    assert f"shelf 2 is {password(0)}" in recalled(last)
    assert kinds(events) >= {"compressed", "degraded"}
    assert any(CLEARED in call.raw for call in provider.calls)
    assert all(f"password of shelf {number} is" in outcome.history for number in range(1, 151))
    assert not any(text in outcome.history for text in (SUMMARY, MEMORY.decode(), CLEARED.decode()))


@each_framework
@pytest.mark.parametrize("format", MODELS)
@pytest.mark.broad
def test_reasoning_stays_valid_and_summaries_stay_out_of_the_stream(framework, format):
    with serving(Errand(12, thinks="always"), WINDOW) as provider:
        model = framework.model(format)
        agent = framework(model, window=WINDOW, summarizer=model, policy=IN_STEP)
        can_stream = (framework, format) != (OpenAIAgents, "anthropic")
        outcome = asyncio.run((agent.stream if can_stream else agent.arun)(RULE))
    assert (outcome.text, provider.rejected) == ("Done", [])
    assert SUMMARY.encode() in provider.calls[-1].raw and SUMMARY not in outcome.history
    assert not any(call.body.get("tools") for call in summaries(provider))
    assert password(0) in recalled(provider.calls[-1])
    if format != "openai":  # what was thought after a fold is sent back
        assert any(MEMORY in call.raw and b"TestSig0" in call.raw for call in turns(provider))
        assert outcome.history.count("TestSig0") >= 12


@each_framework
def test_a_turn_that_must_open_with_thinking_still_does_after_a_fold(framework):
    with serving(Errand(8, thinks="first"), WINDOW) as provider:
        thinking = {"type": "enabled", "budget_tokens": 400}
        model = framework.model("anthropic", "claude-haiku-4-5", thinking=thinking)
        framework(model, window=WINDOW, policy=IN_STEP).run(RULE)
    assert provider.rejected == []
    assert all(text in provider.calls[-1].raw for text in (MEMORY, b"Thought 1."))


@each_framework
def test_an_image_counts_as_an_image_and_stays_beside_the_memory_text(framework):
    with serving(Errand(8), WINDOW) as provider:
        agent = framework(framework.model("responses"), window=WINDOW, policy=IN_STEP)
        agent.run(with_picture(framework))
    before, after = (
        next(m for m in messages_of(provider.calls[at].body) if m.get("role") == "user") for at in (0, -1)
    )
    assert provider.rejected == [] and before["content"][1]["type"] == "input_image"
    assert after["content"][:2] == before["content"]
    assert after["content"][2]["text"].startswith(MEMORY.decode())


@each_framework
@pytest.mark.parametrize("threads", [(None, None), ("a", "b")])
def test_parallel_runs_with_one_opening_stay_apart(framework, threads):
    abreast = threading.Barrier(2, timeout=PATIENCE)
    errand, summarizer = Errand(8, before=lambda run, step: abreast.wait()), Recorder()

    async def both():
        return await asyncio.gather(*(agent.arun(RULE, thread) for thread in threads))

    with serving(errand, WINDOW) as provider:
        agent = framework(framework.model("openai"), window=WINDOW, summarizer=summarizer, policy=IN_STEP)
        asyncio.run(both())
    assert provider.rejected == [] and len(summarizer.requests) >= 2
    for run, other in ((0, 1), (1, 0)):
        assert password(run) in recalled(errand.last[run])
        assert password(other).encode() not in errand.last[run].raw


@each_framework
def test_a_later_run_of_a_thread_keeps_its_fold(framework):
    summarizer = Recorder()
    with serving(Errand(8), WINDOW) as provider:
        agent = framework(framework.model("responses"), window=WINDOW, summarizer=summarizer, policy=IN_STEP)
        agent.run(RULE, "thread")
        written = len(summarizer.requests)
        agent.run("Anything else?", "thread")
    assert MEMORY in provider.calls[-1].raw and len(summarizer.requests) == written


@each_framework
@pytest.mark.parametrize(
    ("format", "thread"), [("anthropic", "thread"), ("responses", "odd\tid" * 99)], ids="ar"
)
def test_a_restart_with_a_store_costs_no_summary(framework, format, thread, tmp_path):
    summarizer, errand = Recorder(), Errand(8, thinks="always")
    options = {"policy": IN_STEP, "store": f"sqlite:///{tmp_path / 'store.db'}"}
    with serving(errand) as provider:
        first = framework(framework.model(format), window=WINDOW, **options)
        first.run(with_picture(framework) if format == "responses" else RULE, thread)
        before = messages_of(provider.calls[-1].body)
        errand.rounds = errand.steps[0]  # so it recalls next
        options |= {"window": 7000, "summarizer": summarizer}  # room for that, but not for everything
        second = framework(framework.model(format), memory=first.memory, **options)
        asyncio.run(second.arun("Anything else?", thread))
    assert (provider.rejected, summarizer.requests) == ([], [])
    assert messages_of(provider.calls[-1].body)[: len(before)] == before
    assert MEMORY in provider.calls[-1].raw and password(0) in recalled(provider.calls[-1])


@each_framework
def test_a_restart_without_a_store_costs_a_summary(framework):
    summarizer = Recorder()
    with serving(Errand(8, thinks="always"), WINDOW) as provider:
        first = framework(framework.model("anthropic"), window=WINDOW, policy=IN_STEP)
        first.run(RULE, "thread")
        second = framework(
            framework.model("anthropic"), memory=first.memory, window=WINDOW, summarizer=summarizer
        )
        assert second.run("Anything else?", "thread").text == "Done"
    assert provider.rejected == [] and b"Summary number" in provider.calls[-1].raw


@each_framework
@pytest.mark.filterwarnings("ignore:.*rejected a replayed thinking")  # Pydantic AI mends it itself
def test_a_restart_with_thinking_signed_over_a_fold_that_is_not_yet_due(framework):
    with serving(Errand(8, thinks="always")) as provider:
        first = framework(framework.model("anthropic"), window=WINDOW, policy=IN_STEP)
        first.run(RULE, "thread")
        second = framework(framework.model("anthropic"), memory=first.memory, window=17_000)
        assert second.run("Anything else?", "thread").text == "Done"
    assert len(provider.rejected) == (framework is not OpenAIAgents)


@each_framework
@pytest.mark.parametrize(
    ("format", "how"), [("openai", "arun"), ("anthropic", "run"), ("responses", "stream")]
)
@pytest.mark.one_format
def test_an_overflow_is_recovered_from(framework, format, how):
    with serving(Errand(8), WINDOW) as provider:
        outcome = getattr(framework(framework.model(format), window=100_000), how)(RULE)
        outcome = outcome if how == "run" else asyncio.run(outcome)
    assert outcome.text == "Done" and provider.rejected and MEMORY in provider.calls[-1].raw


@each_framework
def test_an_opening_that_cannot_fit_is_not_sent_for_ever(framework):
    with serving(None, WINDOW) as provider, pytest.raises(ContextOverflowError):
        framework(framework.model("openai"), window=100_000).run(read("run0shelf1") * 10)
    assert len(provider.calls) == 1


@each_framework
def test_any_other_error_reaches_the_caller_at_once(framework):
    with serving(None) as provider, pytest.raises(Exception, match="404"):
        provider.routes["/v1/chat/completions"] = Raw(404, {"error": {"message": "no such model"}})
        framework(framework.model("openai"), window=WINDOW).run(RULE)
    assert len(provider.calls) == 1


@each_framework
def test_usage_anchors_the_count(framework):
    with serving(Errand(8), 12_000) as provider:
        provider.count = lambda text: len(text) * 2 // 3
        framework(framework.model("openai"), window=12_000, policy=IN_STEP).run(RULE)
    assert provider.rejected == [] and MEMORY in provider.calls[-1].raw


@each_framework
def test_tool_definitions_count(framework):
    def wordy() -> str:
        return ""

    wordy.__doc__ = read("run0shelf1") * 10
    with serving(None) as provider, pytest.raises(ContextOverflowError) as caught:
        framework(framework.model("openai"), [wordy], window=WINDOW).run(RULE)
    assert (caught.value.event.reason, provider.calls) == ("frozen_zone", [])


@pytest.mark.parametrize(
    ("framework", "name", "options", "budget"),
    [
        (LangChain, "local", {"profile": {"max_input_tokens": 3000}}, 3000),
        (PydanticAI, "local", {"profile": {"context_window": 3000}}, 3000),
        (PydanticAI, "gpt-5", {}, 272_000),
        (OpenAIAgents, "gpt-4o", {}, 128_000),
    ],
)
def test_the_window_comes_from_the_framework_or_the_table(framework, name, options, budget):
    with serving(None), pytest.raises(ContextOverflowError) as caught:
        framework(framework.model("openai", name, **options), counter=lambda text: 10**6).run(RULE)
    assert caught.value.event.budget == budget


@each_framework
def test_an_unknown_window_is_asked_of_the_adapter(framework):
    with serving(None), pytest.raises(InvalidRequestError, match=r"'local'.*give the adapter a window"):
        framework(framework.model("openai", "local")).run(RULE)


@pytest.mark.parametrize("framework", [LangChain, PydanticAI])
@pytest.mark.parametrize("listed", [2000, 100_000])
@pytest.mark.broad
def test_a_summary_request_fits_both_the_summarizers_profile_and_the_given_window(framework, listed):
    profile = {"max_input_tokens" if framework is LangChain else "context_window": listed}
    errand = Errand(20, outage=range(12))
    with serving(errand, min(listed, WINDOW)) as other:
        summarizer = framework.model("openai", "other", profile=profile)
        with serving(errand) as provider:
            policy = Policy(soft=0.8, max_failures=99)
            framework(framework.model("openai"), window=WINDOW, summarizer=summarizer, policy=policy).run(
                RULE
            )
    assert other.rejected == [] and SUMMARY.encode() in provider.calls[-1].raw


def failures(framework, answer, summarizer):
    """The reasons in a run's events when every summary call gets `answer`, which must not be used."""
    errand, events = Errand(6), []
    with serving(lambda call: answer if is_summary(call) else errand(call), WINDOW) as provider:
        options = {"summarizer": summarizer(provider), "policy": IN_STEP, "on_event": events.append}
        framework(framework.model("openai"), window=WINDOW, **options).run(RULE)
    assert "degraded" in kinds(events) and SUMMARY.encode() not in provider.calls[-1].raw
    return {event.reason for event in events if event.kind == "degraded"} - {"circuit_breaker:3"}


@pytest.mark.parametrize(
    ("framework", "format"),
    [*product(FRAMEWORKS, ["openai", "responses"]), (LangChain, "anthropic"), (PydanticAI, "anthropic")],
)
@pytest.mark.parametrize(("finish", "reason"), [("length", "cut_off"), ("refusal", "refused")])
@pytest.mark.one_format
def test_a_summary_that_stopped_early_is_not_used(framework, format, finish, reason):
    early = Reply(SUMMARY, finish=finish)
    assert failures(framework, early, lambda _: framework.model(format)) == {reason}


@pytest.mark.parametrize(
    ("finish", "reason"), [("RECITATION", "refused"), ("PROHIBITED_CONTENT", "refused"), ("OTHER", "cut_off")]
)
def test_geminis_stop_reasons_count(finish, reason):
    def gemini(provider):
        return GoogleModel("gemini-3-pro", provider=GoogleProvider(api_key="test", base_url=provider.url))

    assert failures(PydanticAI, stopped("gemini", SUMMARY, finish), gemini) == {reason}
    # LangChain's packages hand on the provider's own word, as this one does from a gateway.
    assert failures(LangChain, stopped("openai", SUMMARY, finish), lambda _: LangChain.model("openai")) == {
        reason
    }


@pytest.mark.parametrize(
    ("format", "answer", "reason"),
    [
        ("openai", stopped("openai", "", "length"), "cut_off"),
        ("openai", stopped("openai", "", "content_filter"), "refused"),
        ("responses", Raw(200, {"status": "failed", "error": {"code": "server_error"}}), "error"),
    ],
)
def test_the_agents_sdk_tells_why_an_answer_is_empty(format, answer, reason):
    assert failures(OpenAIAgents, answer, lambda _: OpenAIAgents.model(format)) == {reason}


@each_framework
@pytest.mark.parametrize(
    ("options", "cause"),
    [({"window": 0}, "window"), ({"summarizer": 5}, "summarizer"), ({"store": "nowhere"}, "store")],
)
def test_a_bad_setting_is_refused_at_once(framework, options, cause):
    with pytest.raises(ValueError, match=cause):
        framework(None, **options)


@pytest.mark.parametrize(
    ("framework", "format", "reason"),
    [
        (LangChain, "anthropic", "prefix_binding_mismatch"),
        (PydanticAI, "anthropic", "prefix_binding_mismatch"),
        (PydanticAI, "responses", "prefix_mismatch"),
    ],
)
def test_reasoning_that_a_fold_has_cost_is_told_once_for_each_fold(framework, format, reason):
    errand, events = Errand(12), []
    with serving(lambda call: replace(errand(call), dropped=reason)) as provider:
        framework(framework.model(format), window=WINDOW, policy=IN_STEP, on_event=events.append).run(RULE)
    told = [event.kind for event in events if event.kind in ("compressed", "stripped")]
    assert (told, provider.rejected) == (["compressed", "stripped"] * max(len(told) // 2, 1), [])
