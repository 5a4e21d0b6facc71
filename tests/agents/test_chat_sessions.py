"""`backfold chat` on a pipe: its commands, what it saves, and how it takes a provider's faults."""

import json
import re

import pytest
from click.testing import CliRunner
from support import agents
from support.agents import DOWN, prose, reads, terminal
from support.fronts import summaries, turns
from support.provider import Raw, Reply

from backfold import Event
from backfold.agents.chat.terminal import Screen
from backfold.cli import main

folder, model = agents.folder, agents.model


@pytest.fixture
def chat(folder, model):
    def run(*lines, format="openai", more=()):
        arguments = ["chat", *model.options(format), *more]
        return CliRunner().invoke(main, arguments, "\n".join(lines), catch_exceptions=False)

    return run


@pytest.fixture
def files(tmp_path):
    return lambda: sorted(tmp_path.glob("home/**/chat/*.json"))


def test_a_resume_loses_nothing_and_costs_no_summary(chat, model, folder, files, format):
    (folder / "notes").write_text("the launch code is xyzzy\n" + prose(250))
    model.script += [reads("notes"), Reply(prose(900), thinking="Long."), Reply("Short.", thinking="Brief.")]
    first = chat(
        "Read my notes.", "/pin Never touch the schema.", "Again.", "/compress", "Next.", format=format
    )
    assert (first.exit_code, first.output.count("✓")) == (0, 1)
    before, (file,) = turns(model.provider)[-1], files()
    assert b"xyzzy" not in before.raw
    assert "xyzzy" in file.read_text()

    model.script.append(Reply(calls=[("recall", {"query": "launch code"})]))
    lines = ("/session list", f"/session resume {file.stem[:5]}", "/pin", "/recall launch code", "Once more.")
    second = chat(*lines, format=format)
    assert re.search(f"{file.stem} .* Read my notes.\nResumed", second.output)
    assert "1. Never touch the schema." in second.output
    assert "xyzzy" in second.output
    *_, resumed, recalled = turns(model.provider)
    assert b"<pinned_note " in resumed.raw and b"It read some files." in resumed.raw
    assert (b"xyzzy" in resumed.raw, b"xyzzy" in recalled.raw) == (False, True)
    assert (len(summaries(model.provider)), model.provider.rejected, files()) == (1, [], [file])


def test_without_the_store_a_resume_still_has_the_transcript_and_the_pins(chat, model, files):
    model.script.append(prose(1500))
    chat("One.", "/pin Use tabs.", "Two.", "/compress")
    (file,) = files()
    for part in file.parent.glob("sessions.db*"):
        part.unlink()
    assert "✓" in chat(f"/session resume {file.stem}", "/compress", "Three.").output
    assert re.search(r"<pinned_note[^>]*>Use tabs", turns(model.provider)[-1].body["messages"][1]["content"])


def test_a_pin_reaches_the_model_once_before_any_fold(chat, model):
    result = chat("/pin Use tabs.", "One.", "Two.", "/pin " + prose(2000).replace("\n", " "))
    assert turns(model.provider)[-1].raw.count(b"Use tabs.") == 1
    assert "Not pinned" in result.output


def test_a_new_session_starts_clean(chat, model, files):
    chat("/pin Use tabs.", "First topic.", "/session new", "Second topic.")
    assert turns(model.provider)[-1].body["messages"][1:] == [{"role": "user", "content": "Second topic."}]
    assert len(files()) == 2


def test_what_is_saved_is_private_and_holds_no_key(model, folder, tmp_path, monkeypatch):
    key = "sk-a-key-that-must-stay-secret"
    monkeypatch.setenv("OPENAI_API_KEY", key)
    (folder / "notes").write_text(f"Mine is {key}")
    model.script += [reads("notes"), Raw(401, {"error": {"message": f"Incorrect key {key}"}})]
    with terminal("chat", *model.options()) as screen:
        screen.prompt()
        shown = screen.enter(f"Is {key} in my settings?")
        assert "check OPENAI_API_KEY (HTTP 401: Incorrect key ***)" in shown
    assert model.provider.calls[0].headers["authorization"] == f"Bearer {key}"
    (home,) = tmp_path.glob("home/**/chat")
    assert len(saved := list(home.iterdir())) >= 3
    assert [path for path in (home, *saved) if path.stat().st_mode & 0o077] == []
    assert [path for path in saved if key.encode() in path.read_bytes()] == []


def test_version_1_of_the_file_opens(chat, model, files):
    chat("Hello.")
    files()[0].with_name("0123abcd.json").write_text(
        '{"version": 1, "model": "openai:other", "folder": "/elsewhere", "session": "0123abcd",'
        ' "messages": [{"role": "user", "content": "Hi"}], "unanswered": true, "pins": ["Use tabs."],'
        ' "pins_said": 1, "tokens": 300, "title": "Hi"}'
    )
    result = chat("/session resume 0123abcd", "", "/context")
    assert re.search("held in /elsewhere.*Press Enter.*All done.*Messages: 2. Pins: 1", result.output, re.S)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda saved: "{", "cannot be read"),
        (lambda saved: json.dumps(saved | {"messages": 5}), "cannot be read"),
        (lambda saved: json.dumps(saved | {"version": 2}), "newer backfold"),
        (lambda saved: json.dumps(saved | {"model": "gemini:x"}), "backfold chat --resume"),
    ],
)
def test_a_file_that_cannot_be_resumed_is_left_alone(chat, files, edit, cause):
    chat("Hello.")
    (file,) = files()
    file.write_text(text := edit(json.loads(file.read_text())))
    result = chat("/session list", f"/session resume {file.stem}", "Still here?")
    assert re.search(f"✗ [^\n]*{cause}[^\n]*\nAll done.", result.output)
    assert file.read_text() == text


def test_two_chats_never_overwrite_each_other(chat, model, files):
    with terminal("chat", *model.options()) as screen:
        screen.prompt()
        screen.enter("Shared start.")
        chat(f"/session resume {files()[0].stem}", "From the second.")
        assert "now saved as" in screen.enter("From the first.")
    endings = {json.loads(file.read_text())["messages"][2]["content"] for file in files()}
    assert endings == {"From the first.", "From the second."}


def test_a_failed_save_is_told_and_spares_the_old_file(chat, model, files, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    chat("Hello.")
    (file,) = files()
    text = file.read_text()
    monkeypatch.setattr("os.fsync", full)
    result = chat(f"/session resume {file.stem}", "More.")
    assert result.exit_code == 1 and "No space left on device" in result.output
    assert (file.read_text(), list(file.parent.glob(".*"))) == (text, [])


def test_a_turn_in_light_mode_is_a_failure(chat, model, folder):
    (folder / "notes").write_text(prose(400))
    model.script += [reads("notes")] * 12
    model.summary = lambda call: DOWN
    result = chat("Read on.")
    assert "Cleared old tool outputs" in result.output and "All done." in result.output
    assert result.exit_code == 1


def test_a_failed_compress_is_a_failure(chat, model):
    model.script.append(prose(1500))
    model.summary = lambda call: DOWN
    assert chat("One.", "Two.", "/compress").exit_code == 1


def test_the_saved_default_is_private(chat, tmp_path):
    chat(more=["--save-default"])
    (file,) = tmp_path.glob("home/**/default-model.json")
    assert file.stat().st_mode & 0o077 == 0


def test_no_secret_of_the_folder_is_sent_or_saved(chat, model, folder, tmp_path):
    (folder / ".env").write_text("ANYTHING=HIDDEN1\n")
    (folder / "app.yml").write_text("password: HIDDEN2\nport: 80\n")
    model.script += [reads(".env", "app.yml"), Reply(calls=[("search_file_content", {"pattern": "."})])]
    assert chat("Look around.").exit_code == 0
    last = turns(model.provider)[-1].raw
    assert b"app.yml:2: port: 80" in last and b"HIDDEN" not in last
    assert not any(b"HIDDEN" in path.read_bytes() for path in tmp_path.glob("home/**/chat/*"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("/help", "/session resume ID"),
        ("/context", "0 of 4,000 tokens"),
        ("/compress", "nothing to fold"),
        ("/session list", "No conversation is saved"),
        ("/session resume ../../x", "No saved conversation has the id"),
        ("/session", "Try:\n  /session new"),
        ("/recall anything", "Not found"),
        ("/recall", "Try:\n  /recall QUERY"),
        ("/compres", "Try:\n  /compress"),
        ("/session resume", "Try:\n  /session resume ID"),
        ("/xyzzy", "/help lists them"),
        ("/model a --nope", "Try: /model FORMAT:MODEL"),
        ("/unpin 1", "/pin lists them"),
        ("/etc/hosts is what?", "All done."),
    ],
)
def test_commands(chat, line, words):
    assert words in chat(line).output


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (Reply(""), "was empty"),
        (Reply("Half", [("read_file", {"path": "x"})], thinking="Hm.", finish="length"), "was cut off"),
        (Reply(finish="refusal"), "refused"),
    ],
)
def test_it_never_stops_silently(chat, model, format, reply, words):
    model.script.append(reply)
    result = chat("One.", "Two.", format=format)
    assert re.search(f"{words}.*All done", result.output, re.S)
    assert (result.exit_code, model.provider.rejected) == (1, [])


def test_a_message_that_cannot_be_sent_does_not_spoil_later_turns(chat, model):
    model.script += ["Hello.", Raw(400, {"error": {"message": "filtered"}}), "Second try."]
    result = chat(prose(5000).replace("\n", " "), "One.", "Two.", "", "Three.")
    assert re.search("budget of 4,000.*kept.*filtered.*kept.*Second try.*All done", result.output, re.S)
    said = [message["content"] for message in turns(model.provider)[-1].body["messages"]]
    assert said[1::2] == ["One.", "Two.", "Three."]


def test_a_message_that_was_not_sent_outlives_a_restart(chat, model, files):
    model.script += ["Hello.", Raw(400, {"error": {"message": "busy"}})]
    chat("One.", "Two.")
    assert "kept" in chat(f"/session resume {files()[0].stem}", "", "").output
    assert turns(model.provider)[-1].body["messages"][-1]["content"] == "Two."


def test_a_message_stays_when_only_a_failed_summary_left_it_no_room(chat, model):
    model.script += [prose(1500, "a"), prose(2400, "b")]
    answers = [DOWN, DOWN]  # to the follow-up, and to the transcript
    model.summary = lambda call: answers.pop() if answers else "<summary>It talked.</summary>"
    result = chat("One.", "Two.", "My third question.", "/compress", "Go on.")
    assert re.search("budget is 4,000.*kept.*✓.*All done", result.output, re.S)
    assert b"My third question." in turns(model.provider)[-1].raw


def test_a_file_of_a_sixth_of_the_window_is_read_whole(chat, model, folder):
    (folder / "notes").write_text(prose(650).replace("\n", " ") + " The end.")
    model.script.append(reads("notes"))
    chat("Read.")
    assert turns(model.provider)[-1].body["messages"][-1]["content"].endswith("The end.")


def test_an_overflow_teaches_the_real_window(chat, model, format):
    model.script += [prose(1500, "a"), prose(1500, "b"), prose(1500, "c")]
    result = chat(
        "One.", "Two.", "Three.", "Four.", format=format, more=["--window", "8000", "--summarizer", "digest"]
    )
    assert (result.exit_code, result.output.endswith("All done.\n")) == (0, True)
    assert model.provider.rejected


def test_a_failure_in_the_background_is_not_shown_as_a_stop(capsys):
    screen = Screen("en")
    screen.event(Event(kind="failed", reason="error", detail=DOWN.body["error"]["message"]))
    screen.tell_held_failure()
    assert capsys.readouterr().out.startswith("In the background: The fold failed")


@pytest.mark.parametrize("kind", ["compressed", "degraded", "cleared", "shortened"])
def test_growth_is_never_shown_as_success(capsys, kind):
    Screen("en").event(Event(kind=kind, reason="error", tokens_before=700, tokens_after=900))
    shown = capsys.readouterr().out
    assert shown
    assert not re.search("✓|700|900", shown)
