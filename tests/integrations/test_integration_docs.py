"""The adapters' examples and manual run, and a missing extra is named."""

import importlib
import re
import runpy
import sys
from pathlib import Path

import agents
import pytest
from support.errands import RULE, SUMMARY, Errand, read
from support.frameworks import FRAMEWORKS, OpenAIAgents, serving
from support.fronts import is_summary, turns
from support.provider import Reply

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/frameworks.md").read_text(encoding="utf-8"), re.S)


@pytest.mark.parametrize("name", ["langchain", "pydantic_ai", "openai_agents"])
def test_the_example(name, capsys):
    modules = ["heapq", "queue", "sched", "shlex", "textwrap"]

    def reply(call):
        if is_summary(call):
            return f"<summary>{SUMMARY}</summary>"
        return Reply(calls=[("read", {"module": modules.pop(0)})]) if modules else "sched"

    with serving(reply, 16_000) as provider:
        runpy.run_path(str(ROOT / "examples" / f"{name}_agent.py"))
    assert capsys.readouterr().out.endswith("\nsched\n")
    assert provider.rejected == [] and SUMMARY.encode() in turns(provider)[-1].raw


@pytest.mark.parametrize(("framework", "code"), list(zip(FRAMEWORKS, BLOCKS, strict=True)), ids=list("lpo"))
def test_the_manuals_code(framework, code):
    with serving(Errand(20), 16_000) as provider:
        tool = agents.function_tool(read) if framework is OpenAIAgents else read
        names = {"model": framework.model("openai"), "tools": [tool], "task": RULE}
        exec(code, names)
    assert names["answer"] == "Done" and SUMMARY.encode() in turns(provider)[-1].raw


@pytest.mark.parametrize(
    ("extra", "package"),
    [("langchain", "langchain"), ("pydantic-ai", "pydantic_ai"), ("openai-agents", "agents")],
)
def test_a_missing_extra_is_named(extra, package, monkeypatch):
    adapter = f"backfold.integrations.{extra.replace('-', '_')}"
    monkeypatch.delitem(sys.modules, adapter)
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=re.escape(f"pip install 'backfold[{extra}]'")):
        importlib.import_module(adapter)
