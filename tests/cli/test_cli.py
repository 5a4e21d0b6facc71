"""The commands that work on files."""

import json
import re
from pathlib import Path

import pytest
from support.agent_logs import lines
from support.commands import run
from support.conversations import Agent
from support.logs import CLAUDE
from support.provider import Provider, Raw
from support.validator import validate
from support.views import grown

from backfold.files import decode

EXAMPLE = Path(__file__).parents[2] / "examples" / "conversation.json"


def test_compress_prints_a_valid_smaller_request(format, saved):
    file = saved(Agent(format, 1).run(30).request())
    result = run("compress", file, "--window", "48k")
    validate(format, json.loads(result.stdout))
    assert len(json.dumps(json.loads(result.stdout))) < 0.7 * file.stat().st_size
    assert (result.exit_code, result.stderr.count("\n")) == (0, 2)
    assert "Folded the conversation" in result.stderr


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
    assert "无需折叠" in result.stderr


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


@pytest.mark.parametrize("options", [[], ["-o", "earlier.json"]])
def test_a_failed_summary_is_an_error_although_outputs_could_be_cleared(options, saved, monkeypatch):
    file, earlier = saved(grown("openai", 3_500).request()), saved(b"good", "earlier.json")
    monkeypatch.chdir(file.parent)
    with Provider(reply=Raw(401, {"error": {"message": "No such key"}})) as provider:
        model = ["--summarizer", "openai:m", "--summarizer-url", f"{provider.url}/v1"]
        result = run("compress", file, "--window", 4000, *model, *options)
    assert (result.exit_code, result.stdout, earlier.read_bytes()) == (1, "", b"good")
    assert "No such key" in result.stderr and "Nothing was written" in result.stderr
    assert "Continuing" not in result.stderr


def with_a_huge_last_output():
    request = Agent("openai", plain=True).run(5).step(calls=[("read", {})]).request()
    request["messages"][-1]["content"] = "a long line of output\n" * 5_000
    return request


def with_a_field_that_no_summary_reads():
    request = grown("openai", 6_000).request()
    request["messages"][3]["remark"] = "Never touch prod."
    return request


UNREAD_LOG = lines([*CLAUDE, {"type": "novel", "text": "Stop."}])


@pytest.mark.parametrize(
    "data",
    [with_a_huge_last_output(), with_a_field_that_no_summary_reads(), UNREAD_LOG, lines(CLAUDE)[:-20]],
    ids=["shortened", "folded unseen", "unread", "cut off"],
)
def test_a_request_that_lacks_text_has_its_own_exit_code_and_replaces_no_file(data, saved):
    command = "compress", saved(data), "--window", 8000
    printed, earlier, empty = run(*command), saved(b"good", "earlier.json"), saved(b"", "empty.json")
    assert (printed.exit_code, "messages" in json.loads(printed.stdout)) == (3, True)
    assert (run(*command, "-o", earlier).exit_code, earlier.read_bytes()) == (1, b"good")
    assert (run(*command, "-o", empty).exit_code, empty.read_text()) == (3, printed.stdout)


def test_an_unknown_field_that_is_passed_on_is_no_loss(saved):
    result = run("compress", saved(grown("openai", 6_000).request() | {"remark": "a b"}), "--window", 8000)
    assert (result.exit_code, json.loads(result.stdout)["remark"]) == (0, "a b")


@pytest.mark.parametrize("command", ["inspect", "replay"])
def test_figures_for_part_of_a_log_have_their_own_exit_code(command, saved):
    result = run(command, saved(UNREAD_LOG), "--json")
    assert (result.exit_code, "line 14" in result.stderr, bool(json.loads(result.stdout))) == (3, True, True)


@pytest.mark.parametrize("command", ["compress", "inspect", "replay"])
def test_a_history_that_the_server_holds_is_an_error(command, saved):
    result = run(command, saved({"model": "gpt-5", "previous_response_id": "r", "input": "Go on."}))
    assert (result.exit_code, result.stdout, "the server holds" in result.stderr) == (1, "", True)


def test_a_focus_that_the_digest_cannot_follow_is_pointed_out():
    assert "ignores --focus" in run("compress", EXAMPLE, "--focus", "rounding").stderr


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
