"""`backfold replay`: its answer, what it says was lost, and what each fold replaced."""

import json
import re

import pytest
from support.commands import run
from support.conversations import Agent
from support.logs import with_a_long_paste

from backfold.replay.readers import Typed, Words, missing
from backfold.replay.score import finds


def replayed(*arguments):
    return json.loads(run("replay", *arguments, "--json").stdout)


@pytest.mark.broad
def test_a_long_message_that_a_fold_cut_is_counted_and_listed(saved, format):
    file = saved(with_a_long_paste(format))
    report = replayed(file, "--window", 16_000)
    ours, whole = report["total"]["backfold"], report["total"]["no compression"]
    counts = [ours[f"user_messages{end}"] for end in ("", "_kept", "_cut", "_dropped")]
    assert (counts, whole["user_messages_kept"]) == ([3, 2, 1, 0], 3)
    (cut,) = (loss for loss in report["files"][0]["losses"]["backfold"] if loss["kind"] == "cut")
    assert cut["text"].startswith("Here is the log")
    assert 0 < cut["missing"] < cut["characters"]
    assert cut["recalled"]
    assert cut["request"] in [fold["request"] for fold in report["files"][0]["folds"]["backfold"]]
    shown = run("replay", file, "--window", 16_000, "--full").stdout
    assert "2 of 3 whole, 1 cut, 0 dropped" in shown
    assert (
        f"cut by {cut['missing']:,} of {cut['characters']:,} characters · request {cut['request']}" in shown
    )


def test_messages_that_no_longer_fit_are_dropped_and_all_are_counted(saved):
    agent = Agent("openai", plain=True)
    for number in range(120):
        agent.step(say=f"Rule {number}: " + " ".join(f"w{number}x{word}" for word in range(30)))
    report = replayed(saved(agent.request()), "--window", 8_000)
    ours, losses = report["total"]["backfold"], report["files"][0]["losses"]["backfold"]
    assert ours["user_messages"] == 121
    assert ours["user_messages_dropped"] == sum(loss["kind"] == "dropped" for loss in losses) > 50
    assert ours["user_messages_kept"] + ours["user_messages_cut"] + ours["user_messages_dropped"] == 121


def test_one_yes_in_view_does_not_keep_three():
    typed = [Typed(at, "yes") for at in (1, 3, 5)]
    assert [one.at for one, _ in missing(typed, [Words(["yes"], "yes")])] == [3, 1]


def test_recall_that_only_repeats_the_query_has_found_nothing():
    assert not finds(lambda query: f"Nothing matches {query}\n", "the lost line")
    assert finds(lambda query: "1 hit\nbefore the lost line and after", "the lost line")


def test_each_fold_takes_up_where_the_last_ended(saved):
    report = replayed(saved(with_a_long_paste("openai")), "--window", 12_000)
    folds = report["files"][0]["folds"]["backfold"]
    assert len(folds) == report["total"]["backfold"]["folds"] > 1
    assert [fold["first_message"] for fold in folds[1:]] == [fold["last_message"] + 1 for fold in folds[:-1]]
    assert folds[0]["user_messages"][0].startswith("Never touch prod.")
    assert all(fold["calls"] for fold in folds[1:])


@pytest.mark.parametrize(
    ("rounds", "window", "advice", "flags"),
    [
        (3, 1_000_000, "it would not have helped", None),
        (40, 12_000, "so that more requests fit", ["--window=12000"]),
        (250, 1_000_000, "to lower the bill", ["--window=1000000", "--economy"]),
    ],
)
@pytest.mark.broad
def test_it_opens_with_the_answer(saved, rounds, window, advice, flags):
    agent = Agent("anthropic", plain=True)
    for _ in range(rounds):
        agent.step(output_chars=2_000)
    file = saved(agent.request())
    report = replayed(file, "--window", window)
    assert advice in report["answer"]
    assert (report["recommended"] and report["recommended"]["flags"]) == flags
    assert run("replay", file, "--window", window).stdout.startswith(report["answer"])
    assert report["saved"]["economy"] == report["baseline"]["cost"] - report["total"]["economy"]["cost"]


def test_each_file_has_its_own_figures(saved):
    files = [saved(Agent("openai", plain=True).run(n).request(), f"{n}.json") for n in (5, 40)]
    both = replayed(*files, "--window", 12_000)
    assert both["files"] == [replayed(file, "--window", 12_000)["files"][0] for file in files]
    shown = run("replay", *files, "--window", 12_000, "--full").stdout
    assert re.findall(r"\d\. (\d+)\.json +(\d+) ", shown) == [("5", "6"), ("40", "41")]


def test_chinese(saved, tmp_path):
    page = tmp_path / "page.html"
    shown = run(
        "replay", saved(with_a_long_paste("openai")), "--window", 16_000, "--lang", "zh", "--html", page
    )
    for text in (shown.stdout, page.read_text(encoding="utf-8")):
        assert "用户消息" in text
        assert not re.search("would have|user messages|time waiting|recall finds", text)
