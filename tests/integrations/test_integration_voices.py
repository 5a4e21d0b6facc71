"""Observations, pastes and the working state, through each framework's real loop."""

import pytest
from support.errands import read
from support.frameworks import FRAMEWORKS, MODELS, serving
from support.fronts import turns
from support.provider import Reply
from support.scenes import down
from support.views import CLEARED, text_of

each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


def write_todos(todos: str) -> str:
    """Set the task list."""
    return "Saved."


def ask_user(question: str) -> str:
    """Ask the user."""
    return "Use port 81."


@each_framework
def test_the_task_list_and_an_answer_outlast_a_fold(framework):
    script = [("write_todos", {"todos": "- [ ] tell the team"}), ("ask_user", {"question": "Which port?"})]
    script += [("read", {"shelf": f"run1shelf{number}"}) for number in range(14)]
    with serving(lambda call: Reply(calls=[script.pop(0)]) if script else Reply("Done")) as provider:
        tools = (read, write_todos, ask_user)
        framework(framework.model("openai"), tools, window=4_000, summarizer=lambda request: "Fine.").run(
            "Go."
        )
    sent = text_of(turns(provider)[-1].body)
    assert "- [pending] tell the team" in sent
    assert "Which port?</agent_asked>\n<user_said answer>Use port 81.</user_said>" in sent


@each_framework
@pytest.mark.parametrize("format", MODELS)
@pytest.mark.one_format
def test_observations_are_cleared_and_a_paste_is_shortened(framework, format):
    script = ['<tool_call>\n{"name": "read"}\n</tool_call>'] * 9 + ["Done.", "Because."]
    with serving(lambda call: Reply(script.pop(0))) as provider:
        agent = framework(framework.model(format), window=5_000, summarizer=down)
        agent.run("Go.", "thread")
        for number in range(9):
            agent.run(f"<tool_response>\n{read(f'run1shelf{number}')}\n</tool_response>", "thread")
        agent.run(f"Why? {'A long log. ' * 3_000} The end.", "thread")
    sent = text_of(turns(provider)[-1].body)
    assert provider.rejected == []
    assert f"<tool_response>\n{CLEARED} ref:" in sent
    assert all(text in sent for text in ("Why? A long", "This text was shortened", "log.  The end."))
