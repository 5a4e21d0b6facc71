"""`backfold review` on real repositories, against the strict provider."""

import asyncio
import json
import os
import re
import signal
import threading
from collections import Counter

import pytest
from click.testing import CliRunner
from support import agents, reviews
from support.agents import DOWN, git, prose, reads, terminal
from support.fronts import summaries, turns
from support.provider import Raw, Reply
from support.reviews import commit, file_of, finding, outputs, statuses, task
from support.summarizers import PATIENCE
from support.views import kinds

from backfold import Session
from backfold.agents.loop import Agent
from backfold.agents.review.reviewer import FileReview
from backfold.cli import main

folder, model, review = agents.folder, agents.model, reviews.review


@pytest.mark.one_format
def test_thirty_rounds_pass_through_background_folds_with_no_pause(
    review, model, folder, format, monkeypatch
):
    commit(folder, {f"lib/{n}.txt": prose(380, f"lib{n}") for n in range(30)})
    (folder / "new.py").write_text("x = 1 / 0\n")
    script = [
        finding(message="Early."),
        *(reads(f"lib/{n}.txt") for n in range(28)),
        finding(message="Late."),
    ]
    running, say = [], Agent.say
    monkeypatch.setattr(Agent, "say", lambda agent, text: (running.append(agent), say(agent, text)))

    def turn(call):
        # A summary is written only once the next round has been sent, so a pause for one would never end.
        model.gate.set()
        assert running[0].session.wait(PATIENCE)
        model.gate.clear()
        return script.pop(0) if script else "Fine."

    model.turn = turn
    result = review("--format", "json", format=format)
    report = json.loads(result.stdout)
    (file,) = report["files"]
    assert (result.exit_code, file["rounds"], file["waits"]) == (0, 31, 0)
    assert file["folds"] >= 2
    assert [found["message"] for found in report["findings"]] == ["Early.", "Late."]
    assert b"Findings: by severity" in summaries(model.provider)[0].raw
    assert re.search(r"new.py  round \d+  █+░+ \d+%  summarizing\n.*folded\n", result.stderr)


def test_five_files_fold_at_once_and_no_text_crosses_over(review, model, folder):
    names = [f"topic{n}" for n in range(6)]
    commit(folder, {f"lib/{name}.txt": prose(450, name) for name in names})
    for name in names:
        (folder / name).write_text(f"about {name}\n")
    rounds, together, sixth_began_after = Counter(), threading.Barrier(5), []

    def topics(call):
        return set(re.findall(r"topic\d", re.sub(r"Other changed files: .*?\\n", "", call.raw.decode())))

    def turn(call):
        name = file_of(call)
        rounds[name] += 1
        if name == "topic5":
            sixth_began_after.append(max(rounds.values()))
            return "Fine."
        script = [finding(message=f"In {name}."), *[reads(f"lib/{name}.txt")] * 14, "Fine."]
        return script[rounds[name] - 1]

    def summary(call):
        (name,) = topics(call)
        if name not in folded:
            folded.add(name)
            together.wait(PATIENCE)
        return f"<summary>The notes on {name} were read.</summary>"

    folded, model.turn, model.summary = set(), turn, summary
    report = json.loads(review("--format", "json").stdout)
    assert {len(topics(call)) for call in model.provider.calls} == {1}
    assert sixth_began_after == [16]
    for name in names[:5]:
        last = [call for call in turns(model.provider) if file_of(call) == name][-1]
        assert f"The notes on {name} were read." in task(last)
    assert [(found["file"], found["message"]) for found in report["findings"]] == [
        (name, f"In {name}.") for name in names[:5]
    ]


def test_one_files_failure_leaves_the_others_alone(review, model, folder):
    for name in ("broken", "endless", "fine", "refused"):
        (folder / name).write_text("text\n")

    def turn(call):
        later = {
            "broken": DOWN,
            "endless": reads("fine"),
            "fine": "Fine.",
            "refused": Reply(finish="refusal"),
        }
        return later[file_of(call)] if len(call.body["messages"]) > 2 else finding()

    model.turn = turn
    result = review("--max-rounds", "3")
    assert result.exit_code == 3
    assert re.search(
        "Not reviewed\nbroken: incomplete: .*HTTP 400.*\nendless: incomplete: .*limit of 3 rounds.\n"
        "refused: incomplete: .*refused.*\n\nFiles reviewed: 1 of 4. Findings: 4.",
        result.stdout,
    )
    assert sum(file_of(call) == "endless" for call in turns(model.provider)) == 3


def test_the_severities_are_in_the_schema_and_their_usual_synonyms_count(review, model, folder):
    (folder / "new.py").write_text("x = 1 / 0\n" * 4)
    model.script += [finding(n, word) for n, word in enumerate(("High", "medium", "info", "purple"), 1)]
    found = json.loads(review("--format", "json").stdout)["findings"]
    last = turns(model.provider)[-1].body
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in last["tools"]}
    offered = schemas["record_finding"]["properties"]["severity"]["enum"]
    assert [one["severity"] for one in found] == offered == ["error", "warning", "note"]
    assert "severity must be one of" in last["messages"][-1]["content"]


def test_renames_deletions_binaries_and_odd_names(review, model, folder):
    body = "".join(f"line {n}\n" for n in range(30))
    odd = ["a b.py", '新 "x".py', "new\nline", "-rf", ":(glob)*", "\x1b[2J", "b a", os.fsdecode(b"caf\xe9")]
    files = {"moved": body, "edited": body.upper(), "gone": "one\ntwo\n", "link": "x\n", "picture": "\0old"}
    commit(folder, files | dict.fromkeys(odd, "old\n"))
    git("mv", "moved", "moved to")
    git("mv", "edited", "édité")
    git("config", "diff.external", "false")
    git("config", "color.ui", "always")
    (folder / "édité").write_text(body.upper() + "diff --git x x\n")
    (folder / "gone").unlink()
    (folder / "link").unlink()
    (folder / "link").symlink_to("gone")
    (folder / "picture").write_bytes(b"\0new")
    (folder.parent / "secret").write_text("not for the model")
    (folder / "way out").symlink_to(folder.parent / "secret")
    for name in (*odd, "-", "un\ttracked"):
        (folder / name).write_text("new\n")
    model.turn = lambda call: finding() if len(call.body["messages"]) == 2 else "Fine.\x1b[2J"
    result = review("--format", "json")
    reviewed = [*odd, "-", "un\ttracked", "édité", "gone", "link", "way out"]
    assert statuses(result) == dict.fromkeys(reviewed, "reviewed") | dict.fromkeys(
        ["moved to", "picture"], "skipped"
    )
    assert result.exit_code == 0
    tasks = {file_of(call): task(call) for call in turns(model.provider)}
    assert re.search(r'renamed from "edited".*\n31\t\+diff --git x x$', tasks["édité"], re.S)
    assert tasks["gone"].endswith("1\t-one\n2\t-two")
    assert "not for the model" not in tasks["way out"]
    text = review("--lang", "zh")
    assert (
        "new\\nline:1: 错误: It is wrong." in text.stdout and "picture: 已跳过: 这是二进制文件" in text.stdout
    )
    assert "\\x1b[2J" in text.stdout and "\x1b" not in text.output


def test_a_huge_diff_is_split_by_hunks_or_skipped(review, model, folder):
    lines = [f"value_{n} = {n}\n" for n in range(1200)]
    commit(folder, {"hunks": "".join(lines)})
    lines[::20] = [f"changed_{n} = 0\n" for n in range(60)]
    (folder / "hunks").write_text("".join(lines))
    (folder / "long").write_text("".join(lines[:500]))
    (folder / "huge").write_text("".join(lines) * 20)
    (folder / "minified").write_text("f(x);" * 2000)
    result = review("--format", "json")
    assert statuses(result) == {
        "hunks": "reviewed",
        "long": "reviewed",
        "huge": "skipped",
        "minified": "skipped",
    }
    assert result.exit_code == 3
    assert "too large" in result.stdout and "One line is too long" in result.stdout
    assert {file["skipped"] for file in json.loads(result.stdout)["files"]} == {
        None,
        "too_large",
        "long_line",
    }
    parts = {
        name: [task(c) for c in turns(model.provider) if file_of(c) == name] for name in ("hunks", "long")
    }
    assert min(map(len, parts.values())) > 1
    assert all(part.partition("\n\n")[2].startswith("@@ ") for part in parts["hunks"])
    assert re.findall(r"(\d+)\t\+changed", "\n".join(parts["hunks"])) == [str(n) for n in range(1, 1200, 20)]
    assert re.findall(r"(\d+)\t\+", "\n".join(parts["long"])) == [str(n) for n in range(1, 501)]


def test_sarif_from_a_subfolder(review, model, folder, monkeypatch):
    commit(folder, {"src/a b.py": "1\n", "src/other.py": "1\n" * 7, "top": "1\n"})
    for name, text in {"src/a b.py": "2\n", "top": "2\n", "src/long.c": "f(x);" * 2000}.items():
        (folder / name).write_text(text)
    monkeypatch.chdir(folder / "src")
    model.script += [finding(), finding(), finding(7, "Note", "Too.", file="./other.py")]
    model.script += [finding(0), finding(severity="fatal"), finding(file="../top"), finding(file="absent")]
    log = json.loads(review("--format", "sarif").stdout)
    (run,) = log["runs"]

    def place(note):
        found = note["locations"][0]["physicalLocation"]
        return note["level"], found["artifactLocation"]["uri"], found.get("region")

    assert log["version"] == "2.1.0"
    assert list(map(place, run["results"])) == [
        ("error", "src/a%20b.py", {"startLine": 1}),
        ("note", "src/other.py", {"startLine": 7}),
    ]
    (invocation,) = run["invocations"]
    assert invocation["executionSuccessful"] is False
    notes = list(map(place, invocation["toolExecutionNotifications"]))
    assert notes == [("warning", "src/a%20b.py", None), ("error", "src/long.c", None)]
    assert run["properties"]["compared"]["outside"] == 1
    assert turns(model.provider)[-1].raw.count(b"Error: ") == 4


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.broad
def test_live_progress_and_a_signal_keeps_the_findings(review, model, folder, number):
    (folder / "[red]a.py").write_text("text\n")
    release = threading.Event()
    model.script += [finding(), lambda call: release.wait(PATIENCE) and "Late."]
    with terminal("review", *model.options()) as screen:
        assert re.search(
            r"\[red\]a.py +round 2 +█+░+ \d+% +not folded", screen.until("round 2") + screen.until("done")
        )
        screen.child.kill(number)
        shown = screen.end()
        assert screen.child.exitstatus == 128 + number
    release.set()
    assert "[red]a.py:1: error: It is wrong." in shown and "interrupted" in shown


def test_a_wrong_key_is_one_line_for_all_files(review, model, folder):
    for n in range(8):
        (folder / f"file{n}").write_text("text\n")
    model.turn = lambda call: Raw(401, {"error": {"message": "No key."}})
    result = review()
    assert (result.exit_code, result.output.count("\n"), "OPENAI_API_KEY" in result.stderr) == (1, 1, True)


def test_outside_a_repository(folder, model):
    result = CliRunner().invoke(main, ["review", *model.options()])
    assert (result.exit_code, result.output.count("\n"), "run git init" in result.stderr) == (
        1,
        1,
        True,
    )


def test_a_finding_past_the_end_of_its_file_is_refused_and_not_lost(review, model, folder):
    commit(folder, {"gone": "1\n2\n3\n", "other": "1\n2"})
    (folder / "new").write_text("x = 1 / 0\n")
    model.script += [finding(99999, message="Corrected."), finding(1, message="Corrected.")]
    model.script += [finding(3, file="other", message="Given up."), finding(2, file="other")]
    report = json.loads(review("--format", "json").stdout)
    assert [(one["file"], one["line"]) for one in report["findings"]] == [("new", 1), ("other", 2)]
    assert outputs(turns(model.provider)[-1])[0] == "Error: line must be from 1 to 1, where that file ends."
    (warning,) = report["files"][0]["warnings"]
    assert "other:3" in warning and warning.endswith("Given up.")

    (folder / "gone").unlink()
    model.script += [finding(3), finding(4)]
    assert [one["line"] for one in json.loads(review("--format", "json", "gone").stdout)["findings"]] == [3]


@pytest.mark.parametrize("least, code", [("error", 0), ("warning", 4), ("note", 4), (None, 0)])
def test_fail_on(review, model, folder, least, code):
    (folder / "new").write_text("text\n")
    model.script.append(finding(severity="warning"))
    assert review(*["--fail-on", least] * bool(least)).exit_code == code


def long_review(model, folder):
    commit(folder, {f"lib/{n}.txt": prose(380, f"lib{n}") for n in range(25)})
    (folder / "new.py").write_text("x = 1\n")
    model.script += [reads(f"lib/{n}.txt") for n in range(25)]


@pytest.mark.parametrize("report", ["text", "json", "sarif"])
def test_failed_summaries_leave_their_cause_in_the_report(review, model, folder, report):
    long_review(model, folder)
    model.summary = lambda call: DOWN
    result = review("--format", report)
    assert result.exit_code == 3 and "A summary failed" in result.stdout
    assert "no summaries today" in result.stdout and "no summaries today" in result.stderr
    if report == "json":
        found = json.loads(result.stdout)
        assert (found["degraded"], found["complete"], found["files"][0]["folds"]) == (True, False, 0)
        assert 1 <= found["files"][0]["failed_summaries"] <= len(summaries(model.provider))


def test_a_failed_summary_that_is_made_good_in_time_leaves_the_review_complete(
    review, model, folder, monkeypatch
):
    long_review(model, folder)
    answers, asked = [DOWN, DOWN], Agent._ask  # noqa: SLF001

    async def after_any_summary(agent):
        await asyncio.to_thread(agent.session.wait, PATIENCE)
        return await asked(agent)

    monkeypatch.setattr(Agent, "_ask", after_any_summary)
    model.summary = lambda call: answers.pop() if answers else "<summary>It read.</summary>"
    result = review("--format", "json")
    report = json.loads(result.stdout)
    assert report["files"][0]["failed_summaries"] >= 1
    assert (result.exit_code, report["complete"], report["degraded"]) == (0, True, False)


@pytest.mark.one_format
def test_the_totals_are_what_the_provider_counted(review, model, folder, format, monkeypatch):
    long_review(model, folder)
    asked = Agent._ask  # noqa: SLF001

    async def after_any_summary(agent):
        await asyncio.to_thread(agent.session.wait, PATIENCE)
        return await asked(agent)

    monkeypatch.setattr(Agent, "_ask", after_any_summary)
    model.script += [reads("new.py")]
    report = json.loads(review("--format", "json", format=format).stdout)
    usage, calls = report["usage"], model.provider.calls
    assert (usage["calls"], usage["summaries"]) == (27, len(summaries(model.provider)))
    assert usage["input_tokens"] == sum(call.tokens for call in calls)
    assert usage["output_tokens"] == sum(call.usage.output for call in calls)
    assert (usage["summaries"] > 0, usage["estimated"], report["degraded"]) == (True, False, False)


def test_the_totals_have_a_summary_that_came_too_late_to_use(review, model, folder, monkeypatch):
    long_review(model, folder)
    answered = FileReview.answered

    def end_once_a_summary_is_ready(self, view, reply):
        answered(self, view, reply)
        if kinds(view) == ["started"]:
            raise RuntimeError("the conversation ends here")

    async def leave(session, *error):
        await asyncio.to_thread(session.wait, PATIENCE)
        await session.aclose()

    monkeypatch.setattr(FileReview, "answered", end_once_a_summary_is_ready)
    monkeypatch.setattr(Session, "__aexit__", leave)
    report = json.loads(review("--format", "json").stdout)
    assert (report["usage"]["summaries"], report["files"][0]["folds"]) == (1, 0)
    assert report["usage"]["input_tokens"] == sum(call.tokens for call in model.provider.calls)


def test_the_cost_is_at_list_prices_or_unknown(review, model, folder):
    (folder / "new").write_text("text\n")
    usage = json.loads(review("--format", "json", "--model", "openai:gpt-4o").stdout)["usage"]
    assert usage["cost"] == pytest.approx(
        (usage["input_tokens"] * 2.5 + usage["output_tokens"] * 10) / 1e6, abs=1e-6
    )
    assert re.search(r"Tokens: \d+ in .*\nCost: unknown", review("--model", "openai:local").stdout)
