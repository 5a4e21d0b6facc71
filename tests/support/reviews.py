"""Running `backfold review` on a real repository, and reading what it sent."""

import json
import re

import pytest
from click.testing import CliRunner

from backfold.cli import main
from support.agents import git
from support.provider import Reply


@pytest.fixture
def review(folder, model):
    git("init", "-q")

    def run(*more, format="openai", window=8000):
        result = CliRunner().invoke(
            main, ["review", *model.options(format, window), *more], catch_exceptions=False
        )
        assert model.provider.rejected == []
        return result

    return run


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commit(folder, files, message="A change"):
    write(folder, files)
    git("add", "-A")
    git("commit", "-qm", message)


def finding(line=1, severity="error", message="It is wrong.", **more):
    return Reply(calls=[("record_finding", {"line": line, "severity": severity, "message": message} | more)])


def task(call):
    return call.body["messages"][1]["content"]


def file_of(call):
    return json.loads(re.match(r'Review (".*?"), which', task(call))[1])


def statuses(result):
    return {file["file"]: file["status"] for file in json.loads(result.stdout)["files"]}


def outputs(call):
    """What the tools had answered by this call."""
    return [message["content"] for message in call.body["messages"] if message["role"] == "tool"]


def sent(model):
    return b"\n".join(call.raw for call in model.provider.calls).decode()
