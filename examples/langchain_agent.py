"""A LangChain agent that outgrows its window. Needs `backfold[langchain]`, langchain-openai and a key."""

import sysconfig
from pathlib import Path

from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langgraph.checkpoint.memory import InMemorySaver

from backfold.integrations.langchain import BackfoldMiddleware


def read(module: str) -> str:
    """Read the source of a standard module, such as heapq."""
    return Path(sysconfig.get_path("stdlib"), f"{Path(module).stem}.py").read_text(encoding="utf-8")


model = init_chat_model("openai:gpt-5.4-mini")
backfold = BackfoldMiddleware(window=16_000, summarizer=model, on_event=lambda event: print(event.message()))
agent = create_agent(model, [read], middleware=[backfold], checkpointer=InMemorySaver())

task = "Read heapq, queue, sched, shlex and textwrap, one at a time. Which is the easiest to follow?"
result = agent.invoke({"messages": [task]}, {"configurable": {"thread_id": "1"}})
print(result["messages"][-1].text)
