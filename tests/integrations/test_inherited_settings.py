"""A framework's model, as the summarizer, keeps the rules for data that the agent's calls have."""

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from support.errands import Errand, read
from support.frameworks import LangChain, OpenAIAgents, PydanticAI, serving
from support.fronts import summaries
from support.provider import Provider

from backfold import ModelSummarizer, Policy
from backfold.integrations.langchain import BackfoldMiddleware
from backfold.integrations.openai_agents import BackfoldFilter
from backfold.integrations.pydantic_ai import BackfoldCapability

OPTIONS = {"window": 6_000, "policy": Policy(soft=0.8)}
ROUTING = {"only": ["a"], "zdr": True}
SETTINGS = {
    "extra_body": {"provider": ROUTING, "min_p": 0.1},
    "extra_headers": {"x-gateway-log": "off", "x-gateway-key": "the-agents-key"},
    "top_p": 0.5,
}


def langchain(model, summarizer):
    @wrap_model_call
    def with_rules(request, handler):
        return handler(request.override(model_settings=SETTINGS | {"store": False}))

    summarizer = summarizer.with_retry() if hasattr(summarizer, "with_retry") else summarizer
    middleware = [with_rules, BackfoldMiddleware(summarizer=summarizer, **OPTIONS)]
    create_agent(model, [read], middleware=middleware).invoke({"messages": ["Read them all."]})


def pydantic(model, summarizer):
    agent = pydantic_ai.Agent(
        model, tools=[read], capabilities=[BackfoldCapability(summarizer=summarizer, **OPTIONS)]
    )
    agent.run_sync("Read them all.", model_settings=SETTINGS | {"openai_store": False})


def agents_sdk(model, summarizer):
    """The agent has some of the settings, and the run has the others."""
    backfold = BackfoldFilter(summarizer=summarizer, **OPTIONS)
    tools, settings = [agents.function_tool(read), backfold.recall_tool], agents.ModelSettings(store=False)
    config = agents.RunConfig(
        call_model_input_filter=backfold,
        model_settings=agents.ModelSettings(**SETTINGS),
        tracing_disabled=True,
    )
    agent = agents.Agent("reader", model=model, tools=tools, model_settings=settings)
    agents.Runner.run_sync(agent, "Read them all.", run_config=config, max_turns=99)


every_framework = pytest.mark.parametrize(
    ("framework", "run"), [(LangChain, langchain), (PydanticAI, pydantic), (OpenAIAgents, agents_sdk)]
)


@every_framework
@pytest.mark.parametrize("format", ["openai", "responses"])
@pytest.mark.parametrize("own", [True, False], ids=["own model", "another model"])
def test_a_summary_keeps_the_rules_of_the_agents_call(framework, run, format, own):
    with serving(Errand(8)) as provider:
        model = framework.model(format, "gpt-4o")
        run(model, model if own else framework.model(format, "gpt-4o-mini"))
    assert summaries(provider) and provider.rejected == []
    for call in summaries(provider):
        assert (call.body["provider"], call.body["store"]) == (ROUTING, False)
        assert call.body.keys().isdisjoint({"min_p", "top_p"}) and not call.body.get("tools")
        assert (call.headers["x-gateway-log"], "x-gateway-key" in call.headers) == ("off", own)


@every_framework
@pytest.mark.parametrize("same_server", [True, False])
def test_a_summarizer_of_ours_keeps_them_at_the_agents_server(framework, run, same_server):
    with Provider(reply="<summary>It read on.</summary>") as other, serving(Errand(8)) as provider:
        writer = provider if same_server else other
        run(
            framework.model("openai", "gpt-4o"),
            ModelSummarizer("openai:gpt-4o-mini", base_url=f"{writer.url}/v1"),
        )
    assert summaries(writer) and writer.rejected == []
    for call in summaries(writer):
        rules = call.body.get("provider"), call.body.get("store"), call.headers.get("x-gateway-log")
        assert rules == ((ROUTING, False, "off") if same_server else (None, None, None))
        assert call.body.keys().isdisjoint({"min_p", "top_p"}) and "x-gateway-key" not in call.headers


@every_framework
def test_a_model_at_another_provider_gets_none(framework, run):
    with serving(Errand(8)) as provider:
        run(framework.model("openai"), framework.model("anthropic"))
    assert {("provider" in call.body, "x-gateway-log" in call.headers) for call in summaries(provider)} == {
        (False, False)
    }
