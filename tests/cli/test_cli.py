"""The commands that work on files."""

import json
import re
from pathlib import Path

import pytest
from support.commands import run
from support.conversations import Agent
from support.provider import Provider, Raw
from support.validator import validate
from support.views import CLEARED, grown

from backfold.replay.file_text import decode

EXAMPLE = Path(__file__).parents[2] / "examples" / "conversation.json"


def test_compress_prints_a_valid_smaller_request(format, saved):
    file = saved(Agent(format, 1).run(30).request())
    result = run("compress", file, "--window", "48k")
    validate(format, json.loads(result.stdout))
    assert len(json.dumps(json.loads(result.stdout))) < 0.7 * file.stat().st_size
    assert (result.exit_code, result.stderr.count("\n")) == (0, 2)
    assert "Compressed the conversation" in result.stderr


@pytest.mark.parametrize(
    "spell",
    [
        lambda messages: json.dumps(messages).encode("utf-8-sig"),
        lambda messages: json.dumps(messages, indent=4).replace("\n", "\r\n").encode("utf-16"),
        lambda messages: "\n\n".join(map(json.dumps, messages)).encode(),
    ],
)
def test_files_as_people_save_them(spell):
    messages = grown("openai", 3_000).messages
    clean = run("compress", "-", "--window", 8000, input=json.dumps(messages))
    assert run("compress", "-", "--window", 8000, input=spell(messages)).stdout == clean.stdout != ""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_cut_off_inside_its_last_character_is_read_up_to_it(encoding):
    assert decode('{"text": "你好'.encode(encoding)[:-1]) == '{"text": "你'


def test_a_broken_character_comes_out_as_it_went_in():
    messages = [{"role": "user", "content": "half an emoji: \ud83d"}]
    result = run("compress", "-", "--window", 8000, "--lang", "zh", input=json.dumps(messages))
    assert (json.loads(result.stdout), result.exit_code) == (messages, 0)
    assert "无需压缩" in result.stderr


def test_the_input_is_never_the_output(saved):
    file = saved(EXAMPLE.read_bytes())
    file.with_name("link.json").symlink_to(file)
    assert run("compress", file, "-o", file.with_name("link.json")).exit_code == 1
    assert run("compress", file, "-o", file.with_name("new.json")).stdout == ""
    assert file.read_bytes() == EXAMPLE.read_bytes()
    validate("openai", json.loads(file.with_name("new.json").read_bytes()))


def test_a_model_summary_and_its_failure(tmp_path):
    with Provider(reply="<summary>Half the modules are done.</summary>") as provider:
        options = [
            "--summarizer",
            "openai:m",
            "--summarizer-url",
            f"{provider.url}/v1",
            "--focus",
            "rounding",
        ]
        assert "Half the modules" in run("compress", EXAMPLE, *options).stdout
        assert "rounding" in provider.calls[0].body["messages"][0]["content"]
        provider.reply = Raw(401, {"error": {"message": "No such key"}})
        result = run("compress", EXAMPLE, *options, "-o", tmp_path / "out.json")
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert "No such key" in result.stderr and "Nothing was written" in result.stderr


def test_a_failed_summary_says_that_a_cleared_request_was_written_unless_strict(tmp_path):
    file = tmp_path / "request.json"
    file.write_text(json.dumps(grown("openai", 3_500).request()))
    with Provider(reply=Raw(401, {"error": {"message": "No such key"}})) as provider:
        options = ["--window", "4000", "--summarizer", "openai:m", "--summarizer-url", f"{provider.url}/v1"]
        lenient, strict = run("compress", file, *options), run("compress", file, *options, "--strict")
    assert (lenient.exit_code, CLEARED in lenient.stdout) == (0, True)
    assert "No such key" in lenient.stderr and "written with no summary" in lenient.stderr
    assert (strict.exit_code, strict.stdout, "Nothing was written" in strict.stderr) == (1, "", True)


@pytest.mark.parametrize("command", ["compress", "inspect", "replay"])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "No such file"),
        (b" \n", "the file is empty"),
        (b'{"messages": [\n{"role": }]}', "line 2, column 10: not valid JSON"),
        (b'{"messages": [{"role": "user", "content": "a"}, {"ro', "line 1, column 50: not valid JSON"),
        (b'["caf\xe9", 1]', "line 1: not UTF-8"),
        (b'[{"role": "user", "content": "a"}]\n\xff', "line 2: not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b"42", "JSON without a conversation"),
        (
            b'{"model": "gpt-4o", "messages": [{"role": "user", "content": 5}]}',
            "messages[0].content: expected",
        ),
        (b'{"model": "mine", "messages": []}', "'mine' is unknown: pass --window"),
    ],
    ids=range(10),
)
def test_malformed_input_gets_one_line(command, data, cause, saved, tmp_path):
    result = run(command, saved(data) if data else tmp_path / "request.json")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "request.json: " in result.stderr
    assert cause in result.stderr


@pytest.mark.parametrize("command", ["compress", "inspect"])
def test_an_unlisted_model_gets_its_familys_window(command, saved):
    result = run(command, saved(grown("anthropic", 3_000, model="claude-opus-99").request()))
    assert result.exit_code == 0 and "as for claude-opus-" in result.stderr
    assert "Assuming" not in result.stdout


def test_inspect(format, saved):
    agent = Agent(format, plain=True).run(20, calls=[("[red]odd\x1b[2J", {})])
    file = saved(agent.request())
    facts = json.loads(run("inspect", file, "--window", 8000, "--json").stdout)
    assert sum(zone["tokens"] for zone in facts["zones"].values()) == facts["tokens"]
    assert sum(facts["by_kind"].values()) == facts["tokens"]
    assert sum(zone["rounds"] for zone in facts["zones"].values()) == 20
    picture = run("inspect", file, "--window", 8000).stdout
    assert re.search("█+▒+▓+", picture)
    assert "[red]odd" in picture
    assert "\x1b" not in picture
