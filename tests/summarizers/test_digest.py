"""What the digest hands over."""

import re

import pytest
from support.scenes import Scene
from support.validator import ALL_FORMATS
from support.views import kinds, memory_of, play

from backfold import Policy, Session
from backfold.memory.text import parse

ROOT = "/home/dev/projects/shop/backend/src/"


def digest(scene):
    """The lines of its summary, with no refs. A large output gives the summary room."""
    scene.call("think", {}, scene.prose.output("x", 20_000)).call("think", {})
    (summary,) = parse(memory_of(scene.folded(100_000, None))).summaries
    return re.sub(r" ref:\w+", "", summary).splitlines()


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_it_tells_what_was_asked_changed_run_and_concluded(format):
    scene = Scene(format).talk("Ready.", "Now fix the parser.")
    scene.call("bash", {"command": "pytest -q 2>&1 | tail -5"}, "Traceback:\nKeyError: 'port'\n1 failed")
    scene.call("Write", {"content": "a\nb", "file_path": "src/parse.py"})
    scene.call("bash", {"command": "pytest -q"}, "....\n4 passed in 0.1s")
    scene.call("bash", {"command": "mypy src"}, "src/a.py:3: error: Name 'x' is not defined")
    scene.call("Grep", {"pattern": "port", "head_limit": 5, "output_mode": "content"}, "a.py:3")
    scene.call(
        "bash", {"command": "git add a b && git commit -m \"$(cat <<'E'\nRead ports\n\nMore.\nE\n)\""}, ""
    )
    lines = digest(scene.talk("Perfect! The parser reads ports now.", "Thanks."))
    assert [line for line in lines if not line.startswith("- Found")][1:] == [
        '- Asked: "Now fix the parser."',
        "- Failed, later passed: `pytest -q` → KeyError: 'port'",
        "- Changed: src/parse.py",
        "- Ran: `pytest -q` → 4 passed in 0.1s",
        "- Failed, not solved: `mypy src` → src/a.py:3: error: Name 'x' is not defined",
        "- Called: Grep(pattern=port) → a.py:3",
        '- Ran: `git commit -m "Read ports"` → ok',
        "- Concluded: The parser reads ports now.",
        '- Asked: "Thanks."',
    ]


def test_it_drops_intentions_and_keeps_findings():
    scene = Scene().call("read_file", {"path": "a.py"})
    scene.messages[-2]["content"] = (
        "Let me read it. The bug is that the cache key lacks the tenant. Now I'll fix it."
    )
    assert digest(scene)[0] == "- Found: The bug is that the cache key lacks the tenant."


def test_a_long_folder_is_said_once():
    scene = Scene()
    for name in "abcd":
        scene.call("Edit", {"file_path": f"{ROOT}{name}.py", "new_string": "x"})
    text = "\n".join(digest(scene))
    assert (text.count(ROOT), "…/a.py, …/b.py, …/c.py, …/d.py" in text) == (1, True)


def test_it_speaks_the_conversations_language():
    assert (
        digest(Scene().talk("好的，我已经看过了。" * 30, "现在修复解析器。"))[1]
        == '- 请求: "现在修复解析器。"'
    )


def test_each_outcome_has_a_ref_that_opens_its_output():
    scene = Scene().call("bash", {"command": "make"}, "the whole log\nerror: no rule").work()
    session = Session(window=100_000, policy=Policy(target=0.01))
    ref = re.search(r"no rule (ref:\w+)", memory_of(session.compress(scene.request())))[1]
    assert "the whole log" in session.recall(ref)


def test_an_unsolved_error_outlasts_merges():
    scene = Scene().call("bash", {"command": "make"}, "error: no rule for target x")
    views = play(Session(window=4_000), scene, 120, calls=[("search", {"pattern": "total"})])
    assert sum("compressed" in kinds(view) for view in views) > 15
    assert "not solved: `make` → error: no rule for target x" in memory_of(views[-1])
