"""`backfold chat` in a pseudo-terminal, against the strict provider."""

import json
import re
import signal
import threading
from contextlib import contextmanager

import pytest
from support import agents
from support.agents import DOWN, prose, reads, terminal
from support.fronts import summaries, turns
from support.provider import Raw, Reply
from support.summarizers import PATIENCE

folder, model = agents.folder, agents.model
ESC, CTRL_C, UP = "\x1b", "\x03", "\x1b[A"
MARKS = "✓⚠✗"


@pytest.fixture
def chat(folder, model):
    for name in "abcdefgh":
        (folder / name).write_text(prose(330, f"file_{name}"))

    @contextmanager
    def start(*more, format="openai"):
        with terminal("chat", *model.options(format), *more) as screen:
            screen.prompt()
            yield screen
        assert model.provider.rejected == []

    return start


def burst(model):
    """A turn whose tool outputs jump from under the soft threshold to over the hard one."""
    model.script += [*map(reads, "abcd"), reads(*"efgh")]


def fill_with_talk(screen, model):
    """The next turn starts over the hard threshold, with no tool output to clear."""
    model.script += [prose(1500, "first"), prose(1400, "second")]
    screen.enter("Tell me a lot.")
    screen.enter("Tell me more.")


def marks(text):
    return [mark for mark in text if mark in MARKS]


@pytest.mark.parametrize(
    ("lang", "waiting", "words"),
    [
        ("en", "Waiting for a summary", r"Folded the conversation from about ([\d,]+) to about ([\d,]+)"),
        ("zh", "正在等待对话摘要", r"对话已折叠：从 约 ([\d,]+) 降至 约 ([\d,]+)"),
    ],
)
@pytest.mark.broad
def test_it_says_that_it_waits_and_then_that_it_compressed(chat, model, lang, waiting, words):
    burst(model)
    model.gate.clear()
    with chat("--lang", lang) as screen:
        screen.type("Read everything.\r")
        assert marks(screen.until(waiting)) == []
        model.gate.set()
        shown = screen.prompt()
    before, after = (int(figure.replace(",", "")) for figure in re.search(words, shown).groups())
    assert before > after
    assert marks(shown) == ["✓"]
    assert "All done." in shown


@pytest.mark.parametrize(
    ("lang", "words"),
    [
        ("en", ("Cleared old tool outputs", "cleared: 4", "Run /compress")),
        ("zh", ("腾出空间", "已清除 4 条", "运行 /compress")),
    ],
)
@pytest.mark.broad
def test_light_mode(chat, model, lang, words):
    burst(model)
    model.summary = lambda call: DOWN
    with chat("--lang", lang) as screen:
        shown = screen.enter("Read everything.")
    assert [word for word in (*words, "All done.") if word not in shown] == []
    assert marks(shown) == ["⚠"]
    assert turns(model.provider)[-1].raw.count(b"Tool output was cleared") == 4


@pytest.mark.parametrize(
    ("locale", "words"),
    [("C.UTF-8", ("The fold failed", "message is kept")), ("zh_CN.UTF-8", ("折叠失败", "消息已保留"))],
)
@pytest.mark.broad
def test_a_failure_stops_the_turn_and_keeps_the_message(chat, model, monkeypatch, locale, words):
    monkeypatch.setenv("LC_ALL", locale)
    working, model.summary = model.summary, lambda call: DOWN
    with chat() as screen:
        fill_with_talk(screen, model)
        shown = screen.enter("My third question.")
        expected = (*words, "no summaries today", "/compress", "/session new")
        assert [word for word in expected if word not in shown] == []
        assert marks(shown) == ["✗"]
        assert len(turns(model.provider)) == 2
        model.summary = working
        assert "All done." in screen.enter()
    assert turns(model.provider)[-1].body["messages"][-1]["content"] == "My third question."


def test_the_timeout(chat, model):
    model.gate.clear()
    with chat("--summary-timeout", "0.2") as screen:
        fill_with_talk(screen, model)
        shown = screen.enter("Go on.")
    assert re.search(
        "Waiting for a summary.*✗ The fold failed, because the summary took too long", shown, re.S
    )


def test_the_open_breaker_and_then_a_manual_compress(chat, model):
    working, model.summary = model.summary, lambda call: DOWN
    with chat() as screen:
        fill_with_talk(screen, model)
        for line in ("Go on.", "", ""):
            assert "the summarizer raised an error" in screen.enter(line)
        model.summary = working
        shown = screen.enter()
        assert "paused after 3 failures in a row" in shown
        assert "Waiting" not in shown
        assert len(summaries(model.provider, "transcript")) == 3
        assert marks(screen.enter("/compress the ledger")) == ["✓"]
        assert b"Give most room to: the ledger" in summaries(model.provider)[-1].raw
        assert "All done." in screen.enter()


@pytest.mark.parametrize("format", ["openai", "gemini"])  # Gemini demands that the two sides alternate
@pytest.mark.one_format
def test_esc_during_a_summary_leaves_it_running(chat, model, format):
    model.gate.clear()
    model.script += [prose(1300, "first"), prose(1600, "second")]
    with chat(format=format) as screen:
        screen.enter("Tell me a lot.")
        screen.enter("Tell me more.")
        screen.type("Go on.\r")
        screen.until("Waiting for a summary")
        screen.type(ESC)
        assert "The summary goes on in the background" in screen.prompt()
        assert "A summary is being written" in screen.enter("/context")
        screen.type("Something else.\r")
        screen.until("Waiting for a summary")  # for the same one, so no event announced it
        model.gate.set()
        shown = screen.prompt()
    assert marks(shown) == ["✓"]
    assert "All done." in shown
    assert len(summaries(model.provider)) == 1


@pytest.mark.broad
def test_ctrl_c_during_a_tool_call_leaves_the_history_valid(chat, model, folder, format):
    (folder / "slow").write_text("a" * 80 + "!")
    endless = ("search_file_content", {"pattern": "(a+)+$", "path": "slow"})
    model.script.append(Reply(calls=[*reads("a").calls, endless, *reads("b").calls], thinking="Look."))
    with chat(format=format) as screen:
        screen.type("Search.\r")
        screen.until("→ search_file_content")
        screen.type(CTRL_C)
        assert "Interrupted." in screen.prompt()
        assert "All done." in screen.enter("Never mind.")
    sent = turns(model.provider)[-1].raw
    assert (sent.count(b"interrupted this call"), b"file_a" in sent) == (2, True)


def stalling(release):
    def chunks():
        yield b'data: {"choices": [{"delta": {"content": "The first half"}}]}\n\n'
        release.wait(PATIENCE)

    return Raw(200, chunks())


def test_an_answer_streams_and_only_a_lone_esc_ends_it(chat, model):
    release = threading.Event()
    model.script.append(stalling(release))
    with chat() as screen:
        screen.type("Talk.\r")
        screen.until("The first half")
        screen.type("ahad\x1b[D\x1b[De" + ESC)
        assert "Interrupted." in screen.prompt()
        screen.enter()
    release.set()
    said = [message["content"] for message in turns(model.provider)[-1].body["messages"][1:]]
    assert said == ["Talk.", "The first half\n\n[This answer was not finished.]", "ahead"]


def test_a_closed_terminal_saves_the_turn(chat, model, tmp_path):
    release = threading.Event()
    model.script += [reads("a"), stalling(release)]
    with chat() as screen:
        screen.type("Talk.\r")
        screen.until("The first half")
        screen.child.kill(signal.SIGHUP)
        screen.end()
    release.set()
    (file,) = tmp_path.glob("home/**/*.json")
    roles = [message["role"] for message in json.loads(file.read_text())["messages"]]
    assert roles == ["user", "assistant", "tool", "assistant"]


def test_the_gauge_and_the_history(chat, model):
    model.script.append(prose(1500))
    with chat() as screen:
        assert "░░░░░░░░░░ 0% >" in screen.enter("An old question.")
        assert re.search(r"█████░░░░░ (4[5-9]|5[0-4])% >", screen.until("% >"))
        screen.type("half a line" + CTRL_C)
        screen.prompt()
        screen.type("\x04")
        assert "backfold chat --resume" in screen.end()
        assert screen.child.exitstatus == 0
    with chat() as screen:
        screen.until("% >")
        screen.type(UP)
        screen.until("An old question.")
        screen.enter()
    assert turns(model.provider)[-1].body["messages"][1:] == [{"role": "user", "content": "An old question."}]


def test_control_codes_cannot_drive_the_terminal(chat, model, folder):
    codes = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e"
    (folder / "a").write_text(f"needle {codes}\n" + prose(330))
    burst(model)
    model.script += [Reply(codes, [(f"tool{codes}", {"path": codes})]), Raw(400, {"error": codes})]
    with chat() as screen:
        assert r"\x1b]0;title\x07" in screen.enter("Read everything.")
        assert r"needle \x1b]0;title" in screen.enter("/recall needle")
    assert [code for code in ("\x1b]", "\x07", "\x1b[2J", "\x9b", "\u202e") if code in screen.raw] == []
