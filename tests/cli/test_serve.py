"""`backfold serve` and `backfold run`, as real processes."""

import io
import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner
from support.commands import BACKFOLD, serving
from support.fronts import KEY, is_summary, post
from support.provider import Provider, Raw
from support.views import grown
from support.watching import id_of

from backfold import Event, Policy
from backfold.cli import main, proxying
from backfold.relay.settings import settings_from


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    with Provider() as provider:
        config = f'upstream = "{provider.url}"\nwindow = 1\nlang = "en"\n'
        config += 'summarizer = "digest"\n[policy]\nidle = false\n'
        config += '[models."claude-*"]\nwindow = 2\nhard = 0.2\nsoft = 0.2\ntarget = 0.1\n'
        (tmp_path / "b.toml").write_text(config, encoding="utf-8-sig", newline="\r\n")
        options = ["--config", tmp_path / "b.toml", "--window", "6k", "--log-format", "json"]
        with serving(*options, BACKFOLD_WINDOW="2", BACKFOLD_LANG="zh") as client:
            post(client, grown("openai", 5_000))
            post(client, grown("anthropic", 3_000))
    lines = [json.loads(line) for line in client.log.splitlines()]
    assert [(line["kind"], line["budget"]) for line in lines[1::2]] == [
        ("compressed", 6_000),
        ("compressed", 5_500),
    ]
    assert "对话已折叠" in lines[1]["message"]
    assert KEY not in client.log


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_the_file_as_windows_saves_it(tmp_path, encoding):
    file = tmp_path / "settings.toml"
    file.write_bytes('\r\nwindow = 8000\r\n\r\n[policy]\r\ninstructions = "保留"\r\n'.encode(encoding))
    found = proxying.configure({"config": str(file)})[1].default
    assert (found.window, found.policy.instructions) == (8_000, "保留")


def test_economy_as_a_flag_beats_the_file():
    file = {"policy": {"economy": False, "keep_recent": 9}}
    assert settings_from(file, {"economy": True}).of("m").policy == Policy(economy=True, keep_recent=9)
    assert settings_from(file, {"keep_recent": 0}).of("m").policy == Policy(keep_recent=0)


def test_never_wait_as_a_flag_beats_the_file():
    file = {"policy": {"never_wait": False}, "models": {"m": {"never_wait": False}}}
    settings = settings_from(file, {"never_wait": True})
    assert settings.of("m").policy.never_wait and settings.of("another").policy.never_wait


ODD = "模型\x1b[31m\x9b0m\r\nnext\u2028line\u202e\ud800"


def is_plain(text):
    """Whether all of it prints, and nothing of ODD starts a line."""
    return all(line.isprintable() and not line.startswith("next") for line in text.split("\n"))


def test_an_events_message_is_one_short_plain_line():
    for event in (Event(kind="compressed", summarizer=ODD * 999), Event(kind="failed", detail=ODD)):
        assert event.message().isprintable() and "模型" in event.message() and len(event.message()) < 400


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_models_name_stays_text_in_the_log_and_the_listings(log_format, sqlite):
    agent = grown("openai", 5_000)
    with Provider(reply="<summary>Half is done.</summary>") as provider:
        options = ["--upstream", provider.url, "--window", 6_000, "--log-format", log_format]
        with serving(*options, "--store", sqlite) as client:
            id = id_of(post(client, agent, request=agent.request() | {"model": ODD[:-1]}))
    commands = ("list", "list --json", f"show {id}", f"show {id} --json")
    shown = [CliRunner().invoke(main, f"sessions {one}", env={"BACKFOLD_STORE": sqlite}) for one in commands]
    for text in (client.log, *(result.stdout for result in shown)):
        assert is_plain(text) and "模型" in text
    assert json.loads(shown[1].stdout)[0]["model"] == ODD[:-1]


@pytest.mark.parametrize("log_format", ["text", "json"])
@pytest.mark.parametrize("source", ["backfold", "uvicorn", "asyncio"])
def test_a_traceback_that_quotes_a_request_is_one_entry(source, log_format, monkeypatch, caplog):
    for name in ("backfold", "uvicorn", "asyncio"):  # so that they are put back afterwards
        monkeypatch.setattr(logging.getLogger(name), "handlers", [])
        monkeypatch.setattr(logging.getLogger(name), "propagate", False)  # pytest cannot report a surrogate
        caplog.set_level(logging.NOTSET, name)
    output = io.StringIO()
    proxying.log_to(logging.StreamHandler(output), {"lang": "en", "log_format": log_format})
    logging.getLogger(source).error("Cannot read %s", ODD, exc_info=ValueError(ODD))
    first, *rest = output.getvalue().splitlines()
    assert is_plain(output.getvalue()) and "ValueError: 模型" in output.getvalue()
    assert "Cannot read" in first and all(line.startswith("    ") for line in rest)


def test_run_prints_its_warnings_as_plain_lines():
    with Provider(
        reply=lambda call: Raw(400, {"error": {"message": ODD}}) if is_summary(call) else "ok"
    ) as provider:
        options = ["--window", "6000", "--upstream", provider.url]
        done = subprocess.run(
            [*BACKFOLD, "run", *options, "--", sys.executable, "-c", CHILD, "x"],
            input=json.dumps(grown("openai", 5_000).request() | {"model": ODD[:-1]}),
            capture_output=True,
            encoding="utf-8",
            timeout=60,
        )
    assert is_plain(done.stderr) and "模型" in done.stderr


def test_one_line_for_each_event_in_shadow():
    with Provider() as provider, serving("--upstream", provider.url, "--window", 6_000, "--shadow") as client:
        post(client, grown("openai", 5_000))
    assert re.fullmatch(r"(\S+ \w+ \[shadow: nothing was changed\] .* \[\w+: hard\]\n){2}", client.log)


@pytest.mark.parametrize(
    ("arguments", "config", "cause"),
    [
        (["--host", "0.0.0.0"], "", "needs a token"),
        (["--upstream", "api.example.com"], "", "must be a URL"),
        (["--summarizer", "gpt-4o"], "", "FORMAT:MODEL"),
        ([], "windw = 5", "b.toml: unknown setting windw"),
        ([], 'window = "big"', "window must be a whole number"),
        ([], "window = ", "b.toml: not valid TOML"),
        ([], '[models."a*"]\nsoft = 2', 'models."a*": Policy.soft must be'),
        ([], "keep_days = false", "b.toml: keep_days must be a number from 0, or inf for no limit"),
        (["--keep-mb", "5"], "keep_mb = nan", "keep_mb must be a number"),
        ([], "keep_mb = -1", "keep_mb must be a number"),
        ([], "keep_days = 1" + "0" * 400, "keep_days must be a number"),
        ([], "port = true", "port must be a whole number"),
        ([], "port = 70000", "port must be a whole number from 0 to 65535"),
        ([], "max_summaries = true", "max_summaries must be a whole number"),
        ([], "forget_after = 0", "forget_after must be a whole number above 0"),
        ([], "shadow = 1", "shadow must be true or false"),
        ([], "token = 2026-01-01", "token must be a string"),
        ([], 'lang = "fr"', "lang must be en or zh"),
        ([], "log_format = []", "log_format must be text or json"),
        ([], "policy = 1", "policy must be a table"),
        ([], "policy.timeout = nan", "Policy.timeout must be"),
        ([], "policy.idle = true", "Policy.idle must be"),
        ([], "policy.idle_full = false", "found False"),
        ([], 'policy.protect_tools = [["a"]]', "policy.protect_tools must be a list of tool names"),
        ([], "models.m = 1", 'models."m" must be a table'),
        ([], "models.m.windw = 1", 'unknown setting models."m".windw'),
        ([], "models.m.clear_tools = {a = false}", 'models."m".clear_tools must be a list'),
        (["--window", "8k"], "models.m.window = true", 'models."m".window must be a whole number'),
    ],
)
def test_a_bad_setting_gets_one_line(arguments, config, cause, tmp_path):
    (tmp_path / "b.toml").write_text(config)
    options = ["serve", "--upstream", "http://127.0.0.1:9", "--config", str(tmp_path / "b.toml"), *arguments]
    result = CliRunner().invoke(main, options, catch_exceptions=False)
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert cause in result.stderr


@pytest.mark.parametrize("value", ["nan", "-1", "false"])
@pytest.mark.parametrize(
    ("command", "flag", "variable"),
    [
        ("serve", "--keep-days", "BACKFOLD_KEEP_DAYS"),
        ("sessions prune", "--keep-mb", "BACKFOLD_KEEP_MB"),
        ("replay x", "--turn-seconds", None),
        ("chat", "--summary-timeout", None),
    ],
)
def test_a_bad_number_in_a_flag_or_variable_is_refused(command, flag, variable, value):
    results = [CliRunner().invoke(main, f"{command} {flag}={value}")]
    results += [CliRunner().invoke(main, command, env={variable: value})] if variable else []
    for result in results:
        assert (result.exit_code, f"Invalid value for '{flag}'" in result.stderr) == (2, True)


CHILD = """
import json, os, sys, urllib.request
body = sys.stdin.buffer.read()
print(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body).status, sys.argv[1])
sys.exit(7)
"""


@pytest.mark.parametrize("by_flag", [False, True])
def test_run_points_the_child_at_a_private_proxy(by_flag):
    with Provider(window=6_000) as provider:
        options = ["--window", "6000", "--summarizer", "digest", *["--upstream", provider.url] * by_flag]
        done = subprocess.run(
            [*BACKFOLD, "run", *options, "--", sys.executable, "-c", CHILD, "--window"],
            input=json.dumps(grown("openai", 9_000).request()),
            env=os.environ | ({} if by_flag else {"OPENAI_BASE_URL": f"{provider.url}/v1"}),
            capture_output=True,
            text=True,
            timeout=60,
        )
    assert (done.returncode, done.stdout) == (7, "200 --window\n")
    assert re.fullmatch(r"backfold: requests: 1, folds: 1, .*\n", done.stderr)


CODEX = """#!{python}
import os, re, sys, httpx2
if url := re.search(r'openai_base_url="(.*?)"', " ".join(sys.argv)):
    for project in ("", "proj_guessed", os.environ["OPENAI_PROJECT"]):
        headers = dict([("OpenAI-Project", project)])
        body = dict(model="gpt-4o", messages=[dict(role="user", content="Hi.")])
        print(httpx2.post(url[1] + "/chat/completions", json=body, headers=headers).status_code)
"""


@pytest.mark.parametrize("project", ["", "proj_1"])
def test_codexs_command_line_admits_nobody_and_the_token_stays_out_of_the_upstream(
    provider, tmp_path, project
):
    (tmp_path / "codex").write_text(CODEX.format(python=sys.executable))
    (tmp_path / "codex").chmod(0o700)
    done = subprocess.run(
        [*BACKFOLD, "run", "--upstream", provider.url, "--", tmp_path / "codex", "exec"],
        env=os.environ | {"CODEX_HOME": str(tmp_path), "OPENAI_PROJECT": project},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.stdout.split() == ["401", "401", "200"]
    (call,) = provider.calls
    assert (call.headers.get("openai-project"), call.headers.get("x-backfold-token")) == (
        project or None,
        None,
    )


AGENT = """#!{python}
import os, sys, httpx2
if body := sys.stdin.read():
    url, headers = os.environ["GOOGLE_GEMINI_BASE_URL"], dict(authorization=os.environ["KEY"])
    reply = httpx2.post(url + "/v1beta/models/m:generateContent", content=body, headers=headers)
    print(reply.headers["x-backfold"].partition(";")[0])
"""


@pytest.mark.parametrize(("program", "resumed"), [("gemini", "rewritten"), ("my-server", "compressed")])
def test_only_a_coding_agent_keeps_its_folds_under_another_credential(provider, tmp_path, program, resumed):
    (tmp_path / program).write_text(AGENT.format(python=sys.executable))
    (tmp_path / program).chmod(0o700)
    options = ["--upstream", provider.url, "--window", "6000", "--summarizer", "digest"]
    told = [
        subprocess.check_output(
            [*BACKFOLD, "run", *options, "--", tmp_path / program],
            input=json.dumps(grown("gemini", 7_000).request()),
            env=os.environ | {"KEY": key, "HOME": str(tmp_path)},
            text=True,
            timeout=60,
        ).strip()
        for key in ("Bearer one", "Bearer another")
    ]
    assert told == ["compressed", resumed]


def test_runs_log_file_is_private(tmp_path):
    command = [*BACKFOLD, "run", "--log-file", tmp_path / "log", "--", sys.executable, "-c", ""]
    subprocess.run(command, umask=0, capture_output=True, timeout=60, check=True)
    assert (tmp_path / "log").stat().st_mode & 0o777 == 0o600


def test_run_leaves_ctrl_c_to_the_child_and_passes_on_a_termination():
    child = "import sys; print('ready', flush=True); print(input(), flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*BACKFOLD, "run", sys.executable, "-c", child], text=True, bufsize=1, **pipes
    ) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        process.stdin.write("alive\n")
        assert process.stdout.readline() == "alive\n"
        process.terminate()
        assert process.wait(20) == 128 + signal.SIGTERM
        assert "no conversation came through" in process.stderr.read()


def test_a_port_in_use_names_its_cure():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = ["serve", "--upstream", "http://127.0.0.1:9", "--port", str(taken.getsockname()[1])]
        done = subprocess.run([*BACKFOLD, *arguments], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n"), "choose another with --port" in done.stderr) == (
        1,
        1,
        True,
    )


def test_run_names_a_missing_program():
    done = subprocess.run([*BACKFOLD, "run", "no-such-program"], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (127, "Error: no-such-program: No such file or directory\n")


def test_a_summarizer_never_inherits_anothers_url():
    file = {"summarizer": "openai:local", "summarizer_url": "http://127.0.0.1:1"}
    file["models"] = {"big*": {"summarizer": "anthropic:claude-haiku-4-5"}}
    assert settings_from(file, {}).of("big").summarizer_url is None
    assert settings_from(file, {"summarizer": "gemini:m"}).of("small").summarizer_url is None
    assert settings_from(file, {"summarizer": "digest"}).of("big").summarizer == "digest"
