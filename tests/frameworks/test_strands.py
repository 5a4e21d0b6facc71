"""Strands' real agent loop, against the strict providers."""

import asyncio
import json
import threading

import pytest
from support.bedrock import API_KEY, CREDENTIALS, Bedrock
from support.errands import RULE, SUMMARY, Errand, password, read
from support.fronts import is_summary, summaries, turns
from support.offline import CLEARED, IN_STEP, MEMORY, WINDOW, manual, need
from support.provider import Provider, Raw, Reply
from support.summarizers import PATIENCE, Recorder
from support.validator import messages_of
from support.web import stored_text

from backfold import ContextOverflowError, ModelSummarizer, Sessions

BackfoldPlugin = need("backfold.integrations.strands").BackfoldPlugin
strands, models, boto3 = need("strands"), need("strands.models"), need("boto3")
FileSessionManager = need("strands.session").FileSessionManager
ContextInjector = need("strands.vended_plugins.context_injector").ContextInjector

each_format = pytest.mark.parametrize("format", ["converse", "openai", "anthropic"])


def serving(format, window=WINDOW, **options):
    return (Bedrock if format == "converse" else Provider)(window=window, **options)


def model(provider, format="converse"):
    if format == "converse":
        session = boto3.Session(**dict(CREDENTIALS))
        name = "us.anthropic.claude-opus-5-5"
        return models.BedrockModel(boto_session=session, endpoint_url=provider.url, model_id=name)
    client = {"base_url": provider.url + "/v1" * (format == "openai"), "api_key": "test"}
    if format == "openai":
        return models.OpenAIModel(client_args=client, model_id="gpt-4o")
    return models.AnthropicModel(client_args=client, model_id="claude-opus-5-5", max_tokens=500)


def plugin(**options):
    return BackfoldPlugin(**{"window": WINDOW, "policy": IN_STEP} | options)


def reader(model, *plugins, **options):
    options = {"tools": [strands.tool(read)], "callback_handler": None, "context_manager": False} | options
    return strands.Agent(model, system_prompt="You read shelves.", plugins=list(plugins), **options)


def recalled(call):
    return json.dumps(messages_of(call.body)[-1])


@each_format
def test_it_folds_and_recalls_and_the_history_stays_whole(format):
    async def stream():
        return "".join([event.get("data", "") async for event in agent.stream_async(RULE)])

    window = WINDOW * (2 if format == "converse" else 1)  # or every turn would fold, and drop its thinking
    with serving(format, window, reply=Errand(12, thinks="always")) as provider:
        own = model(provider, format)
        agent = reader(own, plugin(summarizer=own, window=window))
        assert (asyncio.run(stream()), provider.rejected) == ("Done", [])
    last, history = provider.calls[-1], repr(agent.messages)
    assert SUMMARY.encode() in last.raw and RULE.encode() in last.raw and password(0) in recalled(last)
    assert not any(b"Read one shelf" in call.raw for call in summaries(provider))
    assert all(f"password of shelf {number} is" in history for number in range(1, 13))
    assert SUMMARY not in history and MEMORY.decode() not in history
    if format != "openai":  # what was thought after a fold is sent back
        assert any(MEMORY in call.raw and b"TestSig0" in call.raw for call in turns(provider))


def model_with(provider, kind, params):
    if kind == "gemini":
        client = {"api_key": "test", "http_options": {"base_url": provider.url}}
        return models.GeminiModel(client_args=client, model_id="gemini-3-pro-preview", params=params)
    if kind == "litellm":
        client = {"api_key": "test", "api_base": provider.url + "/v1"}
        return models.LiteLLMModel(client_args=client, model_id="openai/gpt-4o", params=params)
    (made := model(provider, kind)).update_config(params=params)
    return made


@pytest.mark.parametrize("kind", ["openai", "anthropic", "gemini", "litellm"])
@pytest.mark.parametrize("named", [True, False], ids=["named", "model object"])
@pytest.mark.parametrize("same_server", [True, False])
def test_a_summary_keeps_the_agents_rules_at_the_agents_server(kind, named, same_server):
    rule, value = ("inference_geo", "us") if kind == "anthropic" else ("store", False)
    with Provider(WINDOW, reply=Errand(8)) as provider, Provider(WINDOW, reply=Errand(8)) as other:
        writer, format = provider if same_server else other, kind.replace("litellm", "openai")
        url, plain = writer.url + "/v1" * (format == "openai"), model_with(writer, kind, {})
        summarizer = ModelSummarizer(f"{format}:small", base_url=url, api_key="its-own") if named else plain
        reader(model_with(provider, kind, {rule: value}), plugin(summarizer=summarizer))(RULE)
    assert writer.rejected == [] and plain.get_config()["params"] == {}
    assert {call.body.get(rule) for call in summaries(writer)} == {value if same_server else None}


@pytest.mark.parametrize("named", [True, False], ids=["named", "model object"])
def test_a_summary_keeps_the_agents_guardrail_on_bedrock(named):
    with serving("converse", reply=Errand(8)) as provider:
        (own := model(provider)).update_config(guardrail_id="mask", guardrail_version="1")
        ours = ModelSummarizer("converse:amazon.nova-lite-v1:0", base_url=provider.url, api_key=API_KEY)
        reader(own, plugin(summarizer=ours if named else model(provider)))(RULE)
    assert provider.rejected == [] and SUMMARY.encode() in provider.calls[-1].raw
    assert all(b'"mask"' in call.raw for call in summaries(provider))


@each_format
def test_outputs_are_cleared_while_summaries_fail(format):
    with serving(format, 9000, reply=Errand(14, thinks="always", outage=range(99))) as provider:
        own = model(provider, format)
        (agent := reader(own, plugin(summarizer=own, window=9000)))(RULE)
    assert provider.rejected == [] and CLEARED in provider.calls[-1].raw
    assert CLEARED.decode() not in repr(agent.messages)


@pytest.mark.parametrize("format", ["converse", "anthropic"])
@pytest.mark.parametrize(("finish", "reason"), [("length", "cut_off"), ("refusal", "refused")])
def test_a_summary_that_stopped_early_is_not_used(format, finish, reason):
    errand, events, early = Errand(6), [], Reply(SUMMARY, finish=finish)
    with serving(format, reply=lambda call: early if is_summary(call) else errand(call)) as provider:
        own = model(provider, format)
        reader(own, plugin(summarizer=own, on_event=events.append))(RULE)
    assert next(event.reason for event in events if event.kind == "degraded") == reason


@each_format
def test_usage_anchors_the_count(format):
    with serving(format, 12_000, count=lambda text: len(text) * 2 // 3, reply=Errand(8)) as provider:
        reader(model(provider, format), plugin(window=12_000))(RULE)
    assert provider.rejected == [] and MEMORY in provider.calls[-1].raw


@pytest.mark.parametrize(
    ("format", "options"),
    [("converse", {}), ("converse", {"late_errors": True}), ("openai", {}), ("anthropic", {})],
)
def test_an_overflow_is_sent_again(format, options):
    with serving(format, reply=Errand(8), **options) as provider:
        assert str(reader(model(provider, format), plugin(window=100_000))(RULE)) == "Done\n"
    assert provider.rejected and MEMORY in provider.calls[-1].raw


def test_an_opening_that_cannot_fit_is_not_sent_for_ever():
    with serving("openai") as provider, pytest.raises(ContextOverflowError):
        reader(model(provider, "openai"), plugin(window=100_000))(read("run0shelf1") * 10)
    assert len(provider.calls) == 1


def test_any_other_error_reaches_the_caller_at_once():
    refusal = Raw(404, {"error": {"message": "no such model"}})
    with serving("openai", reply=refusal) as provider, pytest.raises(Exception, match="404"):
        reader(model(provider, "openai"), plugin())(RULE)
    assert len(provider.calls) == 1


def test_an_agent_that_drops_messages_by_itself_is_refused(provider):
    with pytest.raises(ValueError, match="context_manager=False"):
        reader(model(provider), plugin(), context_manager=None)


@pytest.mark.parametrize("named", [False, True], ids=["no id", "one id"])
def test_two_users_with_one_opening_stay_apart(named, tmp_path):
    abreast = threading.Barrier(2, timeout=PATIENCE)
    errand = Errand(8, before=lambda run, step: abreast.wait())
    shared = plugin(owner=lambda state: state["user"] if named else None)

    async def run(user):
        manager = FileSessionManager("s", str(tmp_path / user)) if named else None
        agent = reader(model(provider), shared, session_manager=manager)
        await agent.invoke_async(RULE, invocation_state={"user": user})

    async def both():
        await asyncio.gather(run("ann"), run("bob"))

    with serving("converse", reply=errand) as provider:
        asyncio.run(both())
    for own, other in ((0, 1), (1, 0)):
        assert password(own) in recalled(errand.last[own])
        assert password(other).encode() not in errand.last[own].raw


def test_a_restart_with_a_store_costs_no_summary(sqlite, tmp_path):
    def started(**options):
        manager = FileSessionManager("s", str(tmp_path))
        return reader(model(provider), plugin(store=sqlite, **options), session_manager=manager)

    with serving("converse", None, reply=Errand(8, thinks="always")) as provider:
        started()(RULE)
        started(summarizer=(summarizer := Recorder()), window=7000)("Anything else?")
    assert (provider.rejected, summarizer.requests) == ([], []) and MEMORY in provider.calls[-1].raw


def test_a_run_is_its_owners_conversation_also_with_injected_text(sqlite, tmp_path):
    summarizer, redact = Recorder(), lambda text: text.replace("walrus", "[animal]")
    injector = ContextInjector(lambda context: f"It is {len(provider.calls)} o'clock.", trigger="everyTurn")
    with Sessions(store=sqlite, summarizer=summarizer, redact=redact) as sessions:
        for owner in ("ann", "bob"):
            sessions.get("s", owner=owner).pin(f"This is {owner}.")
        with serving("converse", reply=Errand(8)) as provider:
            ours, manager = (
                plugin(sessions=sessions, owner=lambda state: "ann"),
                FileSessionManager("s", str(tmp_path)),
            )
            reader(model(provider), ours, injector, session_manager=manager)(RULE)
        assert provider.rejected == [] and b"This is ann." in provider.calls[-1].raw
        assert all(call.raw.count(b"o'clock") == 1 for call in provider.calls)
        assert "[animal]" in summarizer.read and "walrus" not in summarizer.read + stored_text(sqlite)


def test_the_manuals_code():
    with serving("converse", 16_000, reply=Errand(20)) as provider:
        names = {"model": model(provider), "tools": [strands.tool(read)], "task": RULE}
        exec(manual("Strands Agents")[0], names)
    assert names["answer"] == "Done\n" and SUMMARY.encode() in turns(provider)[-1].raw
