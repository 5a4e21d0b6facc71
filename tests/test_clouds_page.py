"""The code in the manual's page on clouds and Ollama runs, and so does the chat agent on them."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import sigv4
from support.bedrock import Bedrock
from support.clouds import TOKEN, Cloud, offline
from support.fronts import is_summary, summaries, turns
from support.ollama_server import Ollama
from support.provider import Reply
from support.views import grown, text_of

import backfold
from backfold.cli import main

PAGE = (Path(__file__).parents[1] / "docs" / "clouds.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.S)
MIDDLEWARE, ATTACHED, CONVERSE, AZURE, SUMMARIZER, TRANSPORT, OLLAMA = BLOCKS


@pytest.fixture(autouse=True)
def no_real_cloud(monkeypatch, tmp_path):
    offline(monkeypatch, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_REGION", sigv4.REGION)
    monkeypatch.setenv("AWS_DEFAULT_REGION", sigv4.REGION)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", sigv4.ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", sigv4.SECRET_KEY)


def reply(call):
    return "<summary>Work was done.</summary>" if is_summary(call) else "ok"


@pytest.fixture
def servers(monkeypatch):
    with Bedrock(reply=reply) as bedrock, Ollama(reply=reply) as ollama:
        monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", bedrock.url)
        monkeypatch.setenv("OLLAMA_HOST", ollama.url)
        monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
        yield {"converse": bedrock, "ollama": ollama}


def test_the_middleware_example(monkeypatch):
    body = grown("anthropic", 12_000).request() | {"model": "us.anthropic.claude-opus-5-5"}
    with Cloud(signed=True, window=8_000, reply=reply) as provider:
        monkeypatch.setenv("ANTHROPIC_BEDROCK_BASE_URL", provider.url)
        exec(MIDDLEWARE, names := {})
        assert names["client"].messages.create(**body).content[0].text == "ok"
    assert provider.denied == []


def test_the_converse_examples(servers):
    messages = [{"role": "user", "content": [{"text": "Hello."}]}]
    exec(ATTACHED + CONVERSE, {"backfold": backfold, "messages": messages})
    assert [call.error for call in servers["converse"].calls] == [None] * 2


def test_the_azure_examples(monkeypatch):
    body = grown("openai", 12_000).request() | {"model": "big"}
    deployments = {"big": "gpt-4", "my-mini-deployment": "gpt-4o-mini"}
    with Cloud(deployments=deployments, window=8_000, reply=reply) as provider:
        monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", provider.url)
        monkeypatch.setenv("OPENAI_API_VERSION", "2025-04-01-preview")
        names = {"backfold": backfold, "token_provider": lambda: TOKEN, "endpoint": provider.url, "key": "k"}
        exec(AZURE + SUMMARIZER, names)
        names["client"].chat.completions.create(**body)
        with backfold.Session(window=5_000, summarizer=names["summarizer"]) as session:
            views = [turns(provider)[-1].body, session.prepare(body).request]
    assert all("Work was done." in text_of(view) for view in views)
    assert {call.model for call in summaries(provider)} == {"gpt-4o-mini"}


def test_the_ollama_examples(servers):
    exec(TRANSPORT + OLLAMA, {"backfold": backfold, "messages": grown("ollama", 18_000).messages})
    assert ["Work was done." in text_of(call.body) for call in turns(servers["ollama"])] == [True, True]
    assert (servers["ollama"].dropped, servers["ollama"].loads) == ([], 1)


@pytest.mark.parametrize("format", ["converse", "ollama"])
def test_the_chat_agent(servers, format, tmp_path):
    (tmp_path / "a.txt").write_text("The word is heron.")
    server = servers[format]
    server.script += [Reply(calls=[("read_file", {"path": "a.txt"})], thinking="Look."), "It is a bird."]
    result = CliRunner().invoke(
        main, ["chat", "--model", f"{format}:m", "--window", "16000"], input="Read it.\n"
    )
    assert ("It is a bird." in result.output, server.rejected) == (True, [])
    assert "heron" in text_of(server.calls[-1].body)
