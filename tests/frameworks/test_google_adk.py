"""Google ADK's real runner, against the strict provider."""

import asyncio
import json
import threading

import pytest
from support.errands import RULE, SUMMARY, Errand, password, read
from support.fronts import is_summary, summaries, turns
from support.offline import CLEARED, IN_STEP, MEMORY, WINDOW, manual, need
from support.provider import Provider, Raw, Reply
from support.summarizers import PATIENCE, Recorder
from support.validator import messages_of
from support.web import stored_text

from backfold import ContextOverflowError, ModelSummarizer, Sessions

BackfoldCallbacks = need("backfold.integrations.google_adk").BackfoldCallbacks
agents, models, runners = (need(f"google.adk.{name}") for name in ("agents", "models", "runners"))
LiteLlm = need("google.adk.models.lite_llm").LiteLlm
StreamingMode = need("google.adk.agents.run_config").StreamingMode
AgentTool = need("google.adk.tools.agent_tool").AgentTool
genai = need("google.genai")

each_format = pytest.mark.parametrize("format", ["gemini", "openai", "anthropic"])


@pytest.fixture(autouse=True)
def key(monkeypatch, no_real_provider):
    monkeypatch.setenv("GOOGLE_API_KEY", "test")


def model(provider, format="gemini"):
    if format == "gemini":
        return models.Gemini(model="gemini-3-pro-preview", base_url=provider.url)
    name, path = ("openai/gpt-4o", "/v1") if format == "openai" else ("anthropic/claude-opus-5-5", "")
    return LiteLlm(name, api_base=provider.url + path, api_key="test")


def reader(model, name="reader", **options):
    return agents.LlmAgent(
        **{"name": name, "model": model, "instruction": "Read.", "tools": [read]} | options
    )


def attached(agent, **options):
    return BackfoldCallbacks(**{"window": WINDOW, "policy": IN_STEP} | options).attach(agent)


async def arun(agent, prompt=RULE, user="ann", app="library", service=None, stream=False):
    """Returns the last text, and the session's events, printed."""
    service = service or need("google.adk.sessions").InMemorySessionService()
    runner = runners.Runner(agent=agent, app_name=app, session_service=service, auto_create_session=True)
    config = agents.RunConfig(streaming_mode=StreamingMode.SSE if stream else StreamingMode.NONE)
    message = genai.types.UserContent(prompt)
    run = runner.run_async(user_id=user, session_id="s", new_message=message, run_config=config)
    events = [event async for event in run]
    session = await service.get_session(app_name=app, user_id=user, session_id="s")
    text = "".join(part.text or "" for part in events[-1].content.parts if not part.thought)
    return text, repr([events, session.events])


def run(*arguments, **options):
    return asyncio.run(arun(*arguments, **options))


def recalled(call):
    return json.dumps(messages_of(call.body)[-1])


@each_format
@pytest.mark.parametrize("stream", [False, True])
def test_it_folds_and_recalls_and_the_session_stays_whole(format, stream):
    with Provider(WINDOW, reply=Errand(12, thinks="always")) as provider:
        own = model(provider, format)
        text, history = run(attached(reader(own), summarizer=own), stream=stream)
    assert (text, provider.rejected) == ("Done", [])
    assert SUMMARY.encode() in provider.calls[-1].raw and RULE.encode() in provider.calls[-1].raw
    assert password(0) in recalled(provider.calls[-1])
    assert not any(call.body.get("tools") for call in summaries(provider))
    assert all(f"password of shelf {number} is" in history for number in range(1, 13))
    assert SUMMARY not in history and MEMORY.decode() not in history
    if format != "openai":  # what was thought after a fold is sent back
        assert any(MEMORY in call.raw and b"TestSig0" in call.raw for call in turns(provider))


def test_a_summary_keeps_the_agents_rules_for_its_data():
    options = {"headers": {"x-gateway-log": "off"}, "extra_body": {"madeUpResidency": "eu"}}
    config = genai.types.GenerateContentConfig(store=False, temperature=0.5, http_options=options)
    with Provider(WINDOW, reply=Errand(8)) as provider:
        own = model(provider)
        run(attached(reader(own, generate_content_config=config), summarizer=own))
    assert provider.rejected == [] and summaries(provider)
    for call in summaries(provider):
        assert (call.body["store"], call.body["madeUpResidency"]) == (False, "eu")
        assert call.headers["x-gateway-log"] == "off" and b"temperature" not in call.raw


@pytest.mark.parametrize("format", ["gemini", "openai"])
@pytest.mark.parametrize("same_server", [True, False])
def test_a_named_summarizer_keeps_those_rules_at_the_agents_server(format, same_server):
    options = {"headers": {"x-gateway-log": "off"}, "extra_body": {"madeUpResidency": "eu"}}
    config = genai.types.GenerateContentConfig(store=False, labels={"team": "a"}, http_options=options)
    with Provider(WINDOW, reply=Errand(8)) as provider, Provider(WINDOW, reply=Errand(8)) as other:
        own, writer = model(provider), provider if same_server else other
        if format == "openai":
            own = LiteLlm("openai/gpt-4o", api_base=provider.url + "/v1", api_key="test", store=False)
        url = writer.url + "/v1" * (format == "openai")
        summarizer = ModelSummarizer(f"{format}:small", base_url=url, api_key="its-own")
        run(attached(reader(own, generate_content_config=config), summarizer=summarizer))
    assert writer.rejected == [] and summaries(writer)
    for call in summaries(writer):
        rules = call.body.get("store"), call.body.get("madeUpResidency"), call.headers.get("x-gateway-log")
        assert rules == ((False, "eu", "off") if same_server else (None, None, None))
        assert b"labels" not in call.raw  # Gemini's own API refuses them, so ADK sends none there


@pytest.mark.parametrize(("format", "store"), [("openai", False), ("anthropic", None)])
def test_another_litellm_model_keeps_the_rules_of_the_agents_at_its_provider(format, store):
    with Provider(WINDOW, reply=Errand(8)) as provider:
        own = LiteLlm("openai/gpt-4o", api_base=provider.url + "/v1", api_key="test", store=False)
        run(attached(reader(own), summarizer=model(provider, format)))
    assert {call.body.get("store") for call in summaries(provider)} == {store}


@each_format
def test_outputs_are_cleared_while_summaries_fail(format):
    with Provider(9000, reply=Errand(14, thinks="always", outage=range(99))) as provider:
        own = model(provider, format)
        _, history = run(attached(reader(own), summarizer=own, window=9000))
    assert provider.rejected == [] and CLEARED in provider.calls[-1].raw and CLEARED.decode() not in history


@pytest.mark.parametrize("format", ["gemini", "anthropic"])
@pytest.mark.parametrize(("finish", "reason"), [("length", "cut_off"), ("refusal", "refused")])
def test_a_summary_that_stopped_early_is_not_used(format, finish, reason):
    errand, events, early = Errand(6), [], Reply(SUMMARY, finish=finish)
    with Provider(WINDOW, reply=lambda call: early if is_summary(call) else errand(call)) as provider:
        run(attached(reader(model(provider)), summarizer=model(provider, format), on_event=events.append))
    assert next(event.reason for event in events if event.kind == "degraded") == reason


@each_format
@pytest.mark.parametrize("stream", [False, True])
def test_usage_anchors_the_count(format, stream):
    with Provider(12_000, lambda text: len(text) * 2 // 3, Errand(8)) as provider:
        run(attached(reader(model(provider, format)), window=12_000), stream=stream)
    assert provider.rejected == [] and MEMORY in provider.calls[-1].raw


@each_format
@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_sent_again(format, stream):
    with Provider(WINDOW, reply=Errand(8)) as provider:
        text, _ = run(attached(reader(model(provider, format)), window=100_000), stream=stream)
    assert text == "Done" and provider.rejected and MEMORY in provider.calls[-1].raw


def test_an_opening_that_cannot_fit_is_not_sent_for_ever():
    with Provider(WINDOW) as provider, pytest.raises(ContextOverflowError):
        run(attached(reader(model(provider)), window=100_000), read("run0shelf1") * 10)
    assert len(provider.calls) == 1


def test_any_other_error_reaches_the_caller_at_once():
    refusal = Raw(404, {"error": {"message": "no such model"}})
    with Provider(reply=refusal) as provider, pytest.raises(genai.errors.ClientError, match="404"):
        run(attached(reader(model(provider))))
    assert len(provider.calls) == 1


@pytest.mark.parametrize("other", [{"user": "bob"}, {"app": "shop"}], ids=["user", "app"])
def test_sessions_with_one_id_and_one_opening_stay_apart(other, sqlite):
    abreast = threading.Barrier(2, timeout=PATIENCE)
    errand = Errand(8, before=lambda run, step: abreast.wait())

    async def both():
        await asyncio.gather(arun(agent), arun(agent, **other))

    with Provider(WINDOW, reply=errand) as provider:
        agent = attached(reader(model(provider)), store=sqlite)
        asyncio.run(both())
    for own, others in ((0, 1), (1, 0)):
        assert password(own) in recalled(errand.last[own])
        assert password(others).encode() not in errand.last[own].raw


def test_two_apps_second_histories_under_one_id_stay_apart(sqlite):
    errand = Errand(8)
    with Provider(WINDOW, reply=errand) as provider, Sessions(store=sqlite) as sessions:
        agent = attached(reader(model(provider)), sessions=sessions)
        for app in ("library", "shop"):
            provider.script.append("Hello.")
            run(agent, "Hello.", app=app)
            run(agent, app=app)
        assert sessions.delete(owner="ann") == 4
    first, second = errand.last
    assert password(first).encode() not in errand.last[second].raw


def test_a_restart_with_a_store_costs_no_summary(sqlite):
    summarizer, service = Recorder(), need("google.adk.sessions").InMemorySessionService()
    with Provider(reply=Errand(8, thinks="always")) as provider:
        run(attached(reader(model(provider)), store=sqlite), service=service)
        again = attached(reader(model(provider)), store=sqlite, summarizer=summarizer, window=7000)
        run(again, "Anything else?", service=service)
    assert (provider.rejected, summarizer.requests) == ([], []) and MEMORY in provider.calls[-1].raw


def test_a_run_is_its_owners_conversation(sqlite):
    summarizer, redact = Recorder(), lambda text: text.replace("shelf", "[place]")
    with Sessions(store=sqlite, summarizer=summarizer, redact=redact) as sessions:
        for owner in ("ann", "bob"):
            sessions.get("s", owner=owner).pin(f"This is {owner}.")
        with Provider(WINDOW, reply=Errand(8)) as provider:
            run(attached(reader(model(provider)), sessions=sessions, owner=lambda context: context.user_id))
        assert b"This is ann." in provider.calls[-1].raw
        assert "[place]" in summarizer.read and "shelf" not in summarizer.read + stored_text(sqlite)


def test_another_agents_turns_are_folded_and_never_taken_for_the_users_words():
    summarizer = Recorder()
    with Provider(WINDOW, reply=Errand(8)) as provider, Provider(WINDOW) as second:
        # ADK sends them as a row of user messages, which the scripted Gemini is too strict for.
        team = [reader(model(provider)), reader(model(second, "openai"), "checker")]
        run(attached(agents.SequentialAgent(name="team", sub_agents=team), summarizer=summarizer))
    (call,) = second.calls
    memory = json.dumps(call.body["messages"][1])
    assert provider.rejected + second.rejected == [] and "Summary number" in memory
    assert RULE in memory and password(0) not in memory and "For context" not in memory


def test_an_agent_that_is_a_tool_is_covered():
    with Provider(WINDOW) as provider, Provider(WINDOW, reply=Errand(8)) as inner:
        provider.script.append(Reply(calls=[("reader", {"request": RULE})]))
        run(attached(reader(model(provider), "boss", tools=[AgentTool(reader(model(inner)))])))
    assert inner.rejected == [] and password(0) in recalled(inner.calls[-1])
    assert MEMORY in inner.calls[-1].raw and MEMORY not in provider.calls[-1].raw


def test_the_manuals_code():
    with Provider(16_000, reply=Errand(20)) as provider:
        exec(manual("Google ADK")[0], names := {"model": model(provider), "tools": [read]})
        assert run(names["root_agent"])[0] == "Done"
    assert SUMMARY.encode() in turns(provider)[-1].raw
