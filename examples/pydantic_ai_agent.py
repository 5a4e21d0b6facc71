"""A Pydantic AI agent that outgrows its window. Needs `backfold[pydantic-ai]`, openai and a key."""

import sysconfig
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIResponsesModel

from backfold.integrations.pydantic_ai import BackfoldCapability


def read(module: str) -> str:
    """Read the source of a standard module, such as heapq."""
    return Path(sysconfig.get_path("stdlib"), f"{Path(module).stem}.py").read_text(encoding="utf-8")


model = OpenAIResponsesModel("gpt-5.4-mini")
backfold = BackfoldCapability(window=16_000, summarizer=model, on_event=lambda event: print(event.message()))
agent = Agent(model, tools=[read], capabilities=[backfold])

task = "Read heapq, queue, sched, shlex and textwrap, one at a time. Which is the easiest to follow?"
print(agent.run_sync(task).output)
