"""An OpenAI Agents SDK agent that outgrows its window. Needs `backfold[openai-agents]` and a key."""

import sysconfig
from pathlib import Path

from agents import Agent, OpenAIResponsesModel, RunConfig, Runner, function_tool
from openai import AsyncOpenAI

from backfold.integrations.openai_agents import BackfoldFilter


@function_tool
def read(module: str) -> str:
    """Read the source of a standard module, such as heapq."""
    return Path(sysconfig.get_path("stdlib"), f"{Path(module).stem}.py").read_text(encoding="utf-8")


model = OpenAIResponsesModel("gpt-5.4-mini", AsyncOpenAI())
backfold = BackfoldFilter(window=16_000, summarizer=model, on_event=lambda event: print(event.message()))
agent = Agent("reader", model=model, tools=[read, backfold.recall_tool])

task = "Read heapq, queue, sched, shlex and textwrap, one at a time. Which is the easiest to follow?"
config = RunConfig(call_model_input_filter=backfold)
print(Runner.run_sync(agent, task, run_config=config, hooks=backfold, max_turns=20).final_output)
