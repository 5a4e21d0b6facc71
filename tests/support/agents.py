"""A scripted model, a working folder and a terminal for the two agents."""

import os
import random
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pexpect
import pytest

from backfold.transcript.counting import estimate
from support.fronts import is_summary
from support.prose import Prose
from support.provider import Provider, Raw, Reply
from support.summarizers import PATIENCE

COMMAND = (sys.executable, "-m", "backfold")
# The strictest of each format: their reasoning is signed, or must be sent back.
MODELS = {
    "openai": "openai:deepseek-reasoner",
    "responses": "responses:gpt-5.2",
    "anthropic": "anthropic:claude-fable-5-2",
    "gemini": "gemini:gemini-3.6-flash",
}
DOWN = Raw(400, {"error": {"message": "no summaries today"}})
_PROMPT = "\x1b[?2004h"  # each new prompt turns bracketed paste on


def prose(tokens, marker="text"):
    text = Prose(random.Random(marker), wide=0).output(marker, tokens * 4)
    return text[: len(text) * tokens // estimate(text)]


def reads(*paths):
    return Reply(calls=[("read_file", {"path": path}) for path in paths], thinking="I need these.")


def git(*arguments):
    subprocess.run(["git", "-c", "user.name=T", "-c", "user.email=t@example.com", *arguments], check=True)


class Model:
    """A strict provider, whose turns come from `script` and then `turn`, and summaries from `summary`."""

    def __init__(self):
        self.provider = Provider(count=estimate, reply=self._reply)
        self.script = []
        self.turn = lambda call: "All done."
        self.summary = lambda call: "<summary>It read some files.</summary>"
        self.summary_asked, self.gate = threading.Event(), threading.Event()
        self.gate.set()

    def options(self, format="openai", window=4000):
        self.provider.window = window
        url = self.provider.url + "/v1" * (format != "gemini")
        return ["--model", MODELS[format], "--base-url", url, "--window", str(window)]

    def _reply(self, call):
        if not is_summary(call):
            answer = self.script.pop(0) if self.script else self.turn
            return answer(call) if callable(answer) else answer
        self.summary_asked.set()
        assert self.gate.wait(PATIENCE)
        return self.summary(call)


@pytest.fixture
def model():
    scripted = Model()
    with scripted.provider:
        yield scripted
        scripted.gate.set()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with a home of its own beside it."""
    work = tmp_path / "work"
    work.mkdir()
    monkeypatch.chdir(work)
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    for name in ("HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    return work


class Terminal:
    """Each method gives what was printed since the last one, without styles. `raw` has everything."""

    def __init__(self, arguments):
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        self.child = pexpect.spawn(
            COMMAND[0],
            [*COMMAND[1:], *arguments],
            env=environment,
            encoding="utf-8",
            dimensions=(40, 160),
            # A run in the background inherits that Ctrl-C is ignored, and under nohup a hang-up too.
            preexec_fn=lambda: [signal.signal(one, signal.SIG_DFL) for one in (signal.SIGINT, signal.SIGHUP)],
        )
        self.child.delaybeforesend, self.child.timeout = None, PATIENCE
        self.raw = ""

    def until(self, text):
        self.child.expect_exact(text)
        fresh = self.child.before + ("" if text is pexpect.EOF else text)
        self.raw += fresh
        return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]|\r", "", fresh)

    def prompt(self):
        return self.until(_PROMPT)

    def type(self, keys):
        self.child.send(keys)

    def enter(self, line=""):
        self.type(line + "\r")
        return self.prompt()

    def end(self):
        printed = self.until(pexpect.EOF)
        self.child.wait()
        return printed


@contextmanager
def terminal(*arguments):
    opened = Terminal(arguments)
    try:
        yield opened
    finally:
        opened.child.close(force=True)
    assert "Traceback" not in opened.raw
