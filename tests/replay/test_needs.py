"""Replay's measures of what is in view when it matters: open tasks, answers and edited text."""

import json

import pytest
from support.commands import run
from support.conversations import Agent
from support.users import prose
from support.validator import ALL_FORMATS

from backfold.replay.readers import flat
from backfold.replay.recording import Recording
from backfold.replay.score import Scorer

# These tests are about what happens after a request is parsed, which is the same in every format.
pytestmark = pytest.mark.one_format

FIRST, SECOND = 'Rename the "größe" column', "Backfill the old rows"
QUESTION = {"questions": [{"question": "Closed accounts?", "options": [{"label": "Archive them all"}]}]}
OLD = 'def total(cart):\n\treturn sum(cart["prices"])  # in €\n'
NUMBERED = "".join(f"{number:6}→{line}\n" for number, line in enumerate(OLD.splitlines(), 7))
PATCH = "*** Begin Patch\n*** Update File: a.py\n@@ class Till\n {}\n-{}\n+\treturn nothing\n*** End Patch"
PATCH = PATCH.format(*OLD.splitlines())


@pytest.fixture(params=ALL_FORMATS)
def format(request):
    return request.param


def played(format, *calls):
    agent = Agent(format, plain=True)
    for name, arguments, output in calls:
        agent.step(calls=[(name, arguments)], output=lambda *_, output=output: output)
    return agent


def moments(agent):
    return Recording(agent.request(), 100_000).moments


def scored(agent, moment, text):
    """The score of a view that holds only this text."""
    recording = Recording(agent.request(), 100_000)
    scorer = Scorer(recording)
    view = recording.form.finish(agent.request(), [recording.form.user_message(text)])
    scorer.view(recording.moments[moment], view, 0)
    return scorer.finish()


@pytest.mark.parametrize(
    ("tool", "field", "text", "done"),
    [
        ("TodoWrite", "todos", "content", "completed"),
        ("update_plan", "plan", "step", "completed"),
        ("write_todos", "todos", "description", "cancelled"),
        ("task_tracker", "task_list", "title", "done"),
    ],
)
def test_a_list_that_is_rewritten(format, tool, field, text, done):
    def write(*states):
        items = [{text: item, "status": state} for item, state in zip((FIRST, SECOND), states, strict=False)]
        return tool, {field: items}, "Saved."

    agent = played(format, write("in_progress", "pending"), write(done, "in_progress"), write())
    assert [moment.open_tasks for moment in moments(agent)] == [(), (FIRST, SECOND), (SECOND,), ()]


def test_a_markdown_list_and_calls_that_leave_it_alone(format):
    agent = played(
        format,
        ("update_todo_list", {"todos": f"[x] Look around\n[-] {FIRST}\n- [ ] {SECOND}"}, "Saved."),
        ("new_task", {"mode": "code", "message": "Help.", "todos": "[ ] The child's item"}, "Done."),
        ("task_tracker", {"command": "view", "task_list": []}, "Two tasks."),
        ("save_orders", {"orders": [{"title": "A kettle", "status": "pending"}]}, "Saved."),
    )
    assert {moment.open_tasks for moment in moments(agent)[1:]} == {(FIRST, SECOND)}


@pytest.mark.parametrize("created", ["Task #{} created", '{{"task": {{"id": "{}"}}}}', "Created task {}: it"])
def test_items_that_are_updated_one_by_one(format, created):
    agent = played(
        format,
        ("TaskCreate", {"description": "At length.", "subject": FIRST}, created.format(7)),
        ("TaskCreate", {"subject": SECOND}, created.format(8)),
        ("TaskUpdate", {"taskId": "7", "status": "completed"}, "Updated."),
        ("TaskUpdate", {"taskId": "8", "description": "A note."}, "Updated."),
        ("TaskUpdate", {"taskId": "8", "subject": "Backfill all rows"}, "Updated."),
        ("TaskUpdate", {"taskId": "8", "status": "deleted"}, "Updated."),
        ("TaskUpdate", {"taskId": 7, "status": "pending"}, "Updated."),
    )
    expected = [(), (FIRST,), (FIRST, SECOND), (SECOND,), (SECOND,), ("Backfill all rows",), (), (FIRST,)]
    assert [moment.open_tasks for moment in moments(agent)] == expected


def test_a_failed_call_opens_no_task_and_gives_no_answer():
    todos = {"todos": [{"content": FIRST, "status": "pending"}]}
    agent = played(
        "anthropic", ("TodoWrite", todos, "No such tool."), ("ask_user", QUESTION, "No such tool.")
    )
    for message in agent.messages[2::2]:
        message["content"][0]["is_error"] = True
    assert {(moment.open_tasks, moment.answers) for moment in moments(agent)} == {((), ())}


@pytest.mark.parametrize(
    ("tool", "output", "expected"),
    [
        ("AskUserQuestion", f'Answered: "How?"="{FIRST}", "When?"="Today". Go on.', (FIRST, "Today")),
        ("question", 'Answered: "How?"="Unanswered", "When?"="Today".', ("Today",)),
        ("request_user_input", json.dumps({"answers": {"a": {"answers": [FIRST, "Now"]}}}), (FIRST, "Now")),
        ("ask_user", json.dumps({"answers": {"0": FIRST}}), (FIRST,)),
        ("ask_followup_question", f"<user_message>\n{FIRST}\n</user_message>", (FIRST,)),
        ("ask_question", "Keep them\n  for a year", ("Keep them for a year",)),
        ("ask_user", "User dismissed the dialog.", ()),
        ("ask_clarification", "Please tell: What about closed accounts?", ()),
        ("fetch", 'Answered: "How?"="Delete them".', ()),
        ("task_user_lookup", "Three users.", ()),
    ],
)
def test_answers_count_at_every_later_request(format, tool, output, expected):
    agent = played(format, (tool, {"question": "What about closed accounts?"}, output)).run(2)
    assert [moment.answers for moment in moments(agent)] == [(), expected, expected, expected]


def test_an_option_in_the_question_is_not_the_answer(format):
    recording = Recording(played(format, ("ask_user", QUESTION, "Archive them all")).request(), 100_000)
    scorer = Scorer(recording)
    for output, in_view in (("[cleared]", 0), ("Archive them all", 1)):
        scorer.view(recording.moments[1], played(format, ("ask_user", QUESTION, output)).request(), 0)
        assert scorer.score.answers_in_view == in_view


@pytest.mark.parametrize("read", [NUMBERED, json.dumps({"output": OLD}), json.dumps(json.dumps([OLD]))[:-3]])
@pytest.mark.parametrize(
    "edit",
    [
        {"old_string": OLD, "new_string": "pass"},
        {"edits": [{"oldText": OLD, "newText": "pass"}]},
        {"command": ["apply_patch", PATCH]},
        {"patch": "--- a/a.py\n+++ b/a.py\n@@ -7,2 +7,1 @@\n {}\n-{}\n".format(*OLD.splitlines())},
        {"diff": f"<<<<<<< SEARCH\n:start_line:7\n-------\n{OLD}=======\nreturn nothing\n>>>>>>> REPLACE"},
    ],
)
def test_edited_text_is_in_view_only_with_all_its_lines(format, read, edit):
    agent = played(format, ("read", {"path": "a.py"}, read), ("change", edit, "Done."))
    whole, half = scored(agent, 1, read), scored(agent, 1, OLD.splitlines()[0])
    assert (whole.edits, whole.edits_in_view, whole.rereads) == (1, 1, 0)
    assert (half.edits, half.edits_in_view, half.rereads) == (1, 0, 1)
    assert not any(moment.edits for moment in moments(played(format, ("change", edit, read))))


def test_every_format_gives_the_same_needs():
    def needs(format):
        agent = played(
            format,
            ("todowrite", {"todos": [{"content": FIRST, "status": "pending"}]}, "Saved."),
            ("ask_user", QUESTION, "Archive them all"),
            ("read", {"path": "a.py"}, NUMBERED),
            ("edit", {"old_str": OLD, "new_str": ""}, "Done."),
        )
        before_the_edit = moments(agent)[3]
        return before_the_edit.open_tasks, before_the_edit.answers, len(before_the_edit.edits)

    expected = (FIRST,), ("Archive them all",), 1
    assert {format: needs(format) for format in ALL_FORMATS} == dict.fromkeys(ALL_FORMATS, expected)


def test_a_patch_as_free_text():
    call = {"type": "custom_tool_call", "call_id": "a", "name": "apply_patch", "input": PATCH}
    assert len(Recording({"input": [{"role": "user", "content": OLD}, call]}, 9000).moments[0].edits) == 1


def test_a_memory_text_may_collapse_whitespace(format):
    todos = {
        "todos": [{"content": text.replace(" ", "\n ", 1), "status": "pending"} for text in (FIRST, SECOND)]
    }
    score = scored(played(format, ("todowrite", todos, "Saved.")), 1, f"- [ ] {FIRST}")
    assert (score.open_tasks, score.open_tasks_in_view) == (2, 1)


@pytest.mark.parametrize("text", ['a "b"\n\tc', "C:\\new\\users", 'print("\\n") \\\n x', "größe 表 🎉"])
def test_every_spelling_of_a_text_is_the_same(text):
    once = json.dumps(text)[1:-1]
    assert flat(text) == flat(once) == flat(json.dumps(once)[1:-1])


@pytest.mark.parametrize("odd", [None, 3, "", [[]], [{"status": []}], {"a": {}}, "\\u1\\ud800\n@@\n"])
def test_odd_arguments_are_passed_over(odd):
    arguments = dict.fromkeys(("todos", "id", "status", "subject", "question", "old_str", "patch"), odd)
    calls = [(tool, arguments, json.dumps({"answers": odd})) for tool in ("TaskCreate", "todo", "ask_user")]
    assert not any(moment.open_tasks or moment.edits for moment in moments(played("openai", *calls)))


def test_the_table_the_json_and_the_page_have_them(format, saved, tmp_path):
    agent = played(
        format,
        ("todowrite", {"todos": [{"content": FIRST, "status": "pending"}]}, "Saved."),
        ("ask_user", QUESTION, "Archive them all"),
        ("read", {"path": "a.py"}, prose(900, 1) + "\n" + NUMBERED),
    )
    file = saved(agent.run(40).step(calls=[("edit", {"old_str": OLD, "new_str": ""})]).request())
    options = ["--window", 8000, "--summarizer", "blank"]
    total = json.loads(run("replay", file, *options, "--json").stdout)["total"]
    ours, whole = total["backfold"], total["no compression"]
    assert (whole["open_tasks"], whole["answers"], whole["edits"], whole["folds"]) == (44, 43, 1, 0)
    assert (whole["open_tasks_in_view"], whole["answers_in_view"], whole["edits_in_view"]) == (44, 43, 1)
    assert (ours["open_tasks"], ours["answers"], ours["rereads"], whole["rereads"]) == (44, 43, 1, 0)
    table = run("replay", file, *options, "--html", tmp_path / "page.html").stdout
    page = (tmp_path / "page.html").read_text()
    assert page.count("<details>") == ours["folds"] > 0
    for label in ("folds", "open tasks in view", "answers in view", "edited text in view", "re-reads"):
        assert label in table
        assert f"<th>{label}</th>" in page
