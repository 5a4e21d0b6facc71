"""Going on with a chat, changing its model and its pins, and the saved default model."""

import json
import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import agents
from support.agents import git, prose, terminal
from support.fronts import summaries, turns

from backfold.agents.chat.saved import SavedChats
from backfold.agents.choice import Choice, default_file
from backfold.cli import main

folder, model = agents.folder, agents.model
pytestmark = pytest.mark.usefixtures("folder")


def run(*arguments, lines=()):
    return CliRunner().invoke(main, arguments, "\n".join(lines), catch_exceptions=False)


def last(model):
    return turns(model.provider)[-1]


def test_continue_takes_this_folders_last_chat_with_its_model_and_server(model, folder, monkeypatch):
    run("chat", *model.options(), lines=["Older."])
    run("chat", *model.options("anthropic"), lines=["Newer."])
    monkeypatch.chdir(folder.parent)
    assert "--resume lists them all" in run("chat", "--continue").stderr
    run("chat", *model.options(), lines=["Elsewhere."])
    monkeypatch.chdir(folder)
    assert run("chat", "--continue", lines=["Go on."]).exit_code == 0
    assert re.findall(r"Older|Newer|Elsewhere|Go on", last(model).raw.decode()) == ["Newer", "Go on"]
    assert "needs" not in run("chat", "-c").output
    assert "--model anthropic:" in run("chat", "-c", *model.options("gemini")).stderr


def test_resume_lists_asks_and_shows_the_last_messages(model):
    assert "Start one with backfold chat" in run("chat", "--resume").stderr
    model.script += ["One.", "Two.", "**Three**."]
    run("chat", *model.options(), lines=["First?", "Second?", "Third?"])
    ((id, _),) = SavedChats().ids()
    on_pipe = run("chat", "--resume")
    assert (on_pipe.exit_code, id in on_pipe.stdout, "--resume ID" in on_pipe.stderr) == (1, True, True)
    with terminal("chat", "--resume") as screen:
        assert "First?" in screen.until(f"[{id}]")
        assert "> Second?\nTwo.\n> Third?\nThree.\n" in screen.enter(id[:3])


def test_a_chat_of_the_first_release_opens_whole_and_needs_no_new_summary(model):
    chats = SavedChats()
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "chat-v1", chats.folder)
    before = json.loads(chats.path("30ac5de9").read_text())
    assert "Add --model anthropic:" in run("chat", "--resume", "30ac").stderr  # its server is not guessed
    result = run(
        "chat", "--resume", "30ac", *model.options("anthropic"), lines=["Go on.", "/recall launch code"]
    )
    assert (result.exit_code, model.provider.rejected, summaries(model.provider)) == (0, [], [])
    assert b"<previous_review_summary>" in last(model).raw and b"xyzzy" not in last(model).raw
    assert "xyzzy" in result.output
    after = json.loads(chats.path("30ac5de9").read_text())
    assert (after["messages"][:-2], after["pins"]) == (before["messages"], before["pins"])

    run("chat", "--resume", "30ac", lines=["/unpin schema", "Now.", "/compress", "And now."])
    assert re.findall(rb"<pinned_note[^>]*>(.*?)<", last(model).raw) == [b"Use tabs."]
    assert model.provider.rejected == []


def test_unpin_takes_a_pin_out_of_the_memory_text_for_good(model):
    model.script.append(prose(1500))
    lines = ["/pin Use tabs.", "/pin Be brief.", "One.", "Two.", "/compress", "/unpin 1", "Three."]
    assert "Unpinned: Use tabs." in run("chat", *model.options(), lines=lines).output
    assert b"This no longer applies: Use tabs." in last(model).raw
    assert "1. Be brief.\n/unpin" in run("chat", "-c", lines=["/pin", "Four."]).output
    for call in turns(model.provider)[-2:]:
        assert re.findall(rb"<pinned_note[^>]*>(.*?)<", call.raw) == [b"Be brief."]


def test_model_changes_the_model_and_keeps_the_conversation(model):
    lines = ["One.", "/model anthropic:claude-fable-5-2 --base-url http://127.0.0.1:9", "/model nonsense"]
    lines += ["/model openai:gpt-4o --window 5000", "Two.", "/model"]
    output = run("chat", *model.options(), lines=lines).output
    assert "run /session new first" in output and "is not FORMAT:MODEL" in output
    assert output.endswith(f"openai:gpt-4o at {model.provider.url}/v1, with a window of 5,000 tokens.\n")
    assert [(call.model, b"One." in call.raw) for call in turns(model.provider)] == [
        ("deepseek-reasoner", True),
        ("gpt-4o", True),
    ]
    run("chat", "-c", lines=["Three."])
    assert last(model).model == "gpt-4o"


def test_a_saved_default_serves_chat_and_review(model, folder):
    missing = run("chat")
    assert (missing.exit_code, "--save-default" in missing.stderr) == (2, True)
    assert "is now the default" in run("chat", *model.options(), "--save-default").stderr
    git("init", "-q")
    (folder / "new").write_text("text\n")
    assert (run("chat", lines=["Hello."]).exit_code, run("review").exit_code) == (0, 0)
    assert [call.model for call in turns(model.provider)] == ["deepseek-reasoner"] * 2
    default_file().write_text("{")
    assert "Save it again" in run("review").stderr
    assert run("review", *model.options()).exit_code == 0


@pytest.mark.parametrize("url", ["http://me:hunter2@127.0.0.1:9/v1", "http://127.0.0.1:9/v1?key=hunter2"])
def test_a_url_with_a_credential_is_never_saved(url, tmp_path):
    options = ("--model", "openai:m", "--base-url", url, "--window", "4000")
    assert run("chat", *options, "--save-default").exit_code == 1
    run("chat", *options, lines=["/pin Something to save."])
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


@pytest.mark.parametrize(
    "given, expected",
    [
        (Choice(), Choice("openai:a", "http://local", 8000)),
        (Choice("openai:b"), Choice("openai:b", "http://local")),
        (Choice("anthropic:c"), Choice("anthropic:c")),
        (Choice(base_url="http://other"), Choice("openai:a", "http://other")),
    ],
)
def test_only_what_still_applies_is_taken_from_an_earlier_choice(given, expected):
    assert given.over(Choice("openai:a", "http://local", 8000)) == expected


def test_sessions_list_shows_the_saved_chats(model):
    run("chat", *model.options(), lines=["About locks."])
    ((id, _),) = SavedChats().ids()
    listed, as_json = run("sessions", "list"), run("sessions", "list", "--json")
    assert re.search(f"--resume ID\n +{id} .* About locks.", listed.stdout)
    assert "No conversation is stored" not in listed.output
    assert (json.loads(as_json.stdout), id in as_json.stderr) == ([], True)
    assert "is a saved chat" in run("sessions", "show", id).stderr
