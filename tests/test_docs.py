"""The manual's code runs, and its links lead somewhere."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path
from types import SimpleNamespace

import anthropic
import click
import openai
import pytest
from google import genai
from support.commands import run
from support.fronts import is_summary
from support.provider import Provider, Raw, Reply
from support.views import grown, memory_of
from support.web import rows

import backfold
from backfold import Policy
from backfold.cli import main
from backfold.relay.settings import read_toml, settings_from

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
PLAIN_PAGES = ("cost", "how-it-works", "library", "memory", "proxy", "stores")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


def block(page, language):
    return blocks(page, language)[0]


@pytest.mark.parametrize("page", ["README.md", "README.zh.md"])
def test_the_readmes_loop(page, monkeypatch):
    messages = [{"role": "user", "content": "Start."}]

    def reply(call):
        if is_summary(call):
            return "<summary>It read on.</summary>"
        return Raw(402, {}) if len(messages) > 30 else Reply(calls=[("read", {})])

    def run_tools():
        messages.append(
            {"role": "tool", "tool_call_id": messages[-1].tool_calls[0].id, "content": "text " * 12_000}
        )

    with Provider(window=160_000, reply=reply) as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        names = {"client": openai.OpenAI(), "model": "gpt-5", "tools": openai.omit, "messages": messages}
        with pytest.raises(openai.APIStatusError, match="402"):
            exec(block(page, "python").replace("...", "run_tools()"), names | {"run_tools": run_tools})
    assert b"It read on." in provider.calls[-1].raw


def test_the_web_and_privacy_pages(provider, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    messages = [{"role": "user", "content": "Hello."}]
    names = {"backfold": backfold, "OpenAI": openai.OpenAI, "client": openai.OpenAI(), "messages": messages}
    (first, named), (deleting, redacting) = (
        blocks(f"docs/{page}.md", "python") for page in ("web", "privacy")
    )
    exec(f"{first}\nanswer(42, messages)\n{named}", names)
    with names["sessions"]:
        assert [row[0][:12] for row in rows("sqlite:///folds.db")["conversations"]] == ["ticket-4711@"]
        exec(deleting, names)
    assert (len(provider.calls), rows("sqlite:///folds.db")["conversations"]) == (2, [])
    exec(redacting, names := names | {"re": re, "url": "memory"})
    names["sessions"].get("t").pin("Mail a@b.c")
    assert "Mail [email]" in memory_of(names["sessions"].get("t").compress(grown("openai", 9_000).request()))


def test_an_http_client_offers_recall(monkeypatch):
    agent = grown("openai", 9_000)
    marker = agent.output_markers[0]

    def reply(call):
        return (
            "<summary>It read.</summary>"
            if is_summary(call)
            else Reply(calls=[("recall", {"query": marker})])
        )

    with Provider(reply=reply) as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        names = {"backfold": backfold, "OpenAI": openai.OpenAI, "messages": agent.messages}
        with backfold.Sessions(window=10_000) as sessions:
            exec(blocks("docs/web.md", "python")[1], names | {"sessions": sessions})
    assert b"It read." in provider.calls[-1].raw and b'"name":"recall"' in provider.calls[-1].raw
    assert agent.messages[-1]["role"] == "tool" and marker in agent.messages[-1]["content"]


@pytest.mark.parametrize("page", PLAIN_PAGES)
def test_the_code_of_the_other_pages_runs(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    calls = [("recall", {"query": "Hello"}), ("fold_context", {"focus": "the tests"})]
    with Provider(reply=Reply(calls=calls)) as provider:
        for name in ("OPENAI", "ANTHROPIC", "GEMINI"):
            monkeypatch.setenv(f"{name}_API_KEY", "test")
        monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
        for code in blocks(f"docs/{page}.md", "python"):
            messages = [{"role": "user", "content": "Hello."}]
            request = {"model": "gpt-5-mini", "messages": list(messages)}
            names = {
                **{"backfold": backfold, "anthropic": anthropic, "genai": genai, "OpenAI": openai.OpenAI},
                **{
                    "AsyncAnthropic": anthropic.AsyncAnthropic,
                    "tokenizer": SimpleNamespace(encode=str.split),
                },
                **{"messages": messages, "tools": [], "session": backfold.Session(window=9_000)},
                "client": anthropic.Anthropic() if "client.messages" in code else openai.OpenAI(),
                "request": request | {"model": "claude-sonnet-4-5", "max_tokens": 100},
                "reply": openai.OpenAI().chat.completions.create(**request),
            }
            exec(code, names)
            if "tool_calls" in code:
                assert (len(names["tools"]), messages[-1]["role"]) == (1, "tool")
            elif code.startswith("session = "):
                assert names["session"].prepare(request).request == request
            names["session"].close()
    assert provider.calls and provider.rejected == []


def test_no_page_has_code_that_no_test_runs():
    with_own_tests = {"README", "README.zh", "web", "privacy", "clouds", "frameworks"}
    assert {page.stem for page in PAGES if blocks(page, "python")} == {*PLAIN_PAGES, *with_own_tests}


def test_the_manual_stays_short():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    assert len(pages) <= 20
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in pages) <= 20_000


def commands(page):
    text = page.read_text(encoding="utf-8")
    lines = [*"".join(blocks(page, "sh")).splitlines(), *re.findall(r"(?m)^    (backfold .*)", text)]
    found = (re.search(r"(?:^|\.venv/bin/)backfold (.*?)(?: > .*)?$", line) for line in lines)
    return [shlex.split(one[1], comments=True) for one in found if one]


@pytest.mark.parametrize("arguments", [one for page in PAGES for one in commands(page)], ids=" ".join)
def test_each_command_parses_and_those_on_the_example_run(arguments, monkeypatch, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    command, rest = main, arguments
    while isinstance(command, click.Group):
        command, rest = command.get_command(click.Context(command), rest[0]), rest[1:]
    assert command.make_context("backfold", list(rest)).params  # it raises for an unknown flag or a bad value
    if "examples/conversation.json" in arguments:
        assert run(*arguments).exit_code == 0


@pytest.mark.parametrize("name", main.list_commands(click.Context(main)))
def test_every_flag_is_documented(name):
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    command = main.get_command(click.Context(main), name)
    options = (one for each in (command, *getattr(command, "commands", {}).values()) for one in each.params)
    flags = [option.opts for option in options if isinstance(option, click.Option)]
    assert [names for names in flags if not any(re.search(rf"{one}\b(?!-)", text) for one in names)] == []


def test_the_settings_for_codex_start_the_mcp_server():
    server = tomllib.loads(block("docs/clients.md", "toml"))["mcp_servers"]["backfold"]
    assert '"recall"' in run(*server["args"], input='{"id": 1, "method": "tools/list"}').stdout


def test_the_settings_file():
    settings = settings_from(read_toml(block("docs/proxy.md", "toml")), {})
    pattern = re.compile("^RESULT>>").search
    assert settings.of("claude-opus-5").policy == Policy(
        soft=0.5, protect_tools=["get_policy"], is_observation=pattern
    )


def test_every_policy_field_is_documented():
    text = (ROOT / "docs" / "library.md").read_text(encoding="utf-8")
    assert [name for name in vars(Policy()) if f"`{name}`" not in text] == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    targets = [(page.parent / file if file else page, anchor) for file, anchor in links]
    assert [file for file, _ in targets if not file.exists()] == []
    assert [(file.name, anchor) for file, anchor in targets if anchor and anchor not in anchors(file)] == []


def test_the_architecture_names_files_and_definitions_that_exist():
    text, source = (ROOT / "docs" / "architecture.md").read_text("utf-8"), ROOT / "src" / "backfold"
    text = text.partition("\n## Tests")[0]
    paths = re.findall(r"`((?!tests/)\w+/[\w/.]*|\w+\.py)`", text)
    assert [path for path in paths if not (source / path).exists()] == []
    assert {f"{room.name}/" for room in source.glob("[a-z]*/")} <= {*paths}
    steps = re.findall(r"`([\w/]+\.py)`, `(\w+)` \|", text)
    types = [(path, name) for name, path in re.findall(r"\| `(\w+)` \| `([\w/]+\.py)`", text)]
    assert steps and types
    for path, name in steps + types:
        assert re.search(rf"(def|class) {name}\b", (source / path).read_text("utf-8")), (path, name)
