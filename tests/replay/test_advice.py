"""The advice of `backfold replay`: it follows from the table, against what the user would have had."""

import json
import re
import shlex
from dataclasses import asdict
from functools import partial
from itertools import product

import pytest
from support.agent_logs import lines, pi_entry, text
from support.commands import run
from support.conversations import Agent
from support.logs import claude, use

from backfold.cli import proxying, shared
from backfold.cli.run import run as run_command
from backfold.clients import history
from backfold.replay.advice import advise
from backfold.replay.recording import Recording
from backfold.replay.score import Score
from backfold.replay.simulation import OURS, ReplaySetup, simulate_all

RULE, OUTPUT = "Never touch the production database.", "the cart is full " * 400


def replayed(*arguments):
    return json.loads(run("replay", *arguments, "--json").stdout)


def claude_log(rounds=40, summary=None):
    """With a summary, the client compacts halfway."""
    log = [claude("u0", None, "user", "Mend the cart."), claude("a", "u0", "assistant", "Yes.", "m")]
    log.append(claude("u", "a", "user", RULE))
    for n in range(rounds):
        if summary and n == rounds // 2:
            log.append(claude("s", None, "user", summary, isCompactSummary=True))
        log.append(claude(f"a{n}", log[-1]["uuid"], "assistant", use(f"c{n}"), f"m{n}"))
        output = {"type": "tool_result", "tool_use_id": f"c{n}", "content": OUTPUT}
        log.append(claude(f"r{n}", f"a{n}", "user", [output]))
    return lines(log)


def codex_log(*history):
    def items(agent):
        return [{"type": "response_item", "payload": item} for item in agent.messages]

    agent = Agent("responses", plain=True).run(20, output_chars=4_000)
    before = items(agent)
    compacted = [{"type": "compacted", "payload": {"replacement_history": history}}] if history else []
    after = items(agent.run(20, output_chars=4_000))[len(before) :]
    return lines([{"type": "turn_context", "payload": {"model": "gpt-5"}}, *before, *compacted, *after])


def pi_log(rounds=40, model="claude-sonnet-4-5", extra=None):
    log = [{"type": "session"}, pi_entry("u", None, "user", "Mend the cart.")]
    for n in range(rounds):
        call = {"type": "toolCall", "id": f"c{n}", "name": "read", "arguments": {}}
        log.append(pi_entry(f"a{n}", log[-1].get("id"), "assistant", [call], model=model))
        log.append(pi_entry(f"r{n}", f"a{n}", "toolResult", [text(OUTPUT)], toolCallId=f"c{n}"))
        if extra and n == 3:
            log.append(extra | {"id": "x", "parentId": f"r{n}"})
    return lines(log)


def plain(format):
    return Agent(format, plain=True).run(40, output_chars=4_000).request()


LOGS = {
    "claude": claude_log,
    "claude, compacted": partial(claude_log, summary="We are mending the cart."),
    "codex": codex_log,
    "pi": pi_log,
}
INPUTS = LOGS | {format: partial(plain, format) for format in ("anthropic", "openai", "responses", "gemini")}
NOTHING_FITS = 2
WINDOWS = [NOTHING_FITS, 16_000, 64_000, None]
POLICIES = [[], ["--never-wait"], ["--keep-recent", 2_000]]


def score_of(command, file):
    """Replays the file with the settings that `backfold run` takes from this command line."""
    flags = run_command.make_context("run", shlex.split(command)[2:]).params
    config, loaded = proxying.configure(flags)[1].default, shared.loaded(str(file), None)
    limits = partial(history.limits, loaded.client, loaded.replies)
    recording = Recording(loaded.request, config.window, None, loaded.replies, limits, loaded.client_texts)
    strategy = OURS[config.policy.economy]
    return asdict(simulate_all(recording, [strategy], ReplaySetup(policy=config.policy))[strategy].score)


def check_advice(file, window, policy):
    report = replayed(file, *(["--window", window] if window else []), *policy)
    answer, base, advised = report["answer"], report["baseline"], report["recommended"]
    row = report["total"][advised["strategy"] if advised else "backfold"]
    assert {"client alone": "the client alone", "no compression": "the whole history"}[base["name"]] in answer
    if base["oversized"] or row["oversized"]:
        assert not re.search("saved|do not need", answer)
    if window == NOTHING_FITS:
        assert (advised, row["oversized"]) == (None, row["requests"])
        assert "too small" in answer
    assert re.findall("`(.*?)`", answer) == ([advised["command"]] if advised else [])
    if advised:
        assert score_of(advised["command"], file) == row
        assert any(row[name] < base[name] for name in ("oversized", "cost", "waiting_seconds"))
        is_compared = not (base["oversized"] or row["oversized"])
        assert f"${abs(base['cost'] - row['cost']) if is_compared else row['cost']:,.2f}" in answer or (
            "saved nothing" in answer
        )


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("policy", POLICIES, ids=str)
@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.broad
def test_the_advised_command_gives_the_row_that_is_cited(saved, kind, policy, window):
    check_advice(saved(INPUTS[kind]()), window, policy)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.broad(only_in_full=True)
def test_so_it_does_for_real_conversations(corpus, window):
    files = sorted([*corpus.glob("logs/*"), *corpus.glob("sessions/*-01.json")])
    for number, file in enumerate(files):
        if window or file.parent.name == "logs":  # Some of the others name no model.
            check_advice(file, window, POLICIES[number % len(POLICIES)])


def test_the_command_has_every_flag_and_the_program(saved):
    report = replayed(saved(claude_log(80)), "--window", "150k", "--never-wait", "--keep-recent", 2_000)
    command = "backfold run --window=150000 --economy --keep-recent=2000 --never-wait -- claude"
    assert report["recommended"]["command"] == command


def test_no_column_beats_the_advised_one_in_what_it_is_advised_for():
    scores = [
        Score(oversized=oversized, cost=cost, waiting_seconds=waiting)
        for oversized, cost, waiting in product((0, 3), (5, 6, 6.2, 6.6), (0, 17, 80))
    ]
    for base, *ours in product(scores, repeat=3):
        strategy, reason = advise(base, dict(zip(OURS, ours, strict=True)))
        chosen = ours[OURS.index(strategy)] if strategy else base
        rivals = [one for one in (base, *ours) if one.oversized <= chosen.oversized]
        assert all(one.oversized == chosen.oversized for one in rivals)
        if strategy or not base.oversized:
            assert chosen.cost <= 1.05 * min(one.cost for one in rivals)
        if reason == "waiting":
            assert all(
                one.waiting_seconds >= chosen.waiting_seconds for one in rivals if one.cost <= chosen.cost
            )


@pytest.mark.parametrize("kind", LOGS)
def test_the_window_does_not_change_what_the_user_would_have_had(saved, kind):
    file = saved(LOGS[kind]())
    base = replayed(file)["baseline"]
    assert (base["name"], base["oversized"]) == ("client alone", 0)
    assert replayed(file, "--window", 16_000)["baseline"] == base


def test_the_clients_limit_still_counts_in_a_larger_window(saved):
    file = saved(claude_log(100))
    assert replayed(file, "--window", "1m")["total"]["backfold"]["folds"] > 0


def test_a_client_with_an_unknown_limit_stays_in_its_models_window(saved):
    report = replayed(saved(pi_log(100, "gpt-4o")))
    assert report["total"]["no compression"]["oversized"] > 0
    assert (report["baseline"]["folds"], report["baseline"]["kept"]) == (1, None)


@pytest.mark.parametrize(("summary", "dropped"), [("We are mending the cart.", 2), (f"They said: {RULE}", 1)])
def test_the_clients_own_summary_is_scored(saved, summary, dropped):
    file = saved(claude_log(summary=summary))
    base = replayed(file)["baseline"]
    assert (base["folds"], base["waiting_seconds"], base["kept"]["user_messages_dropped"]) == (1, 40, dropped)
    assert base["tokens_sent"] < 0.6 * replayed(saved(claude_log()))["baseline"]["tokens_sent"]
    shown = run("replay", saved(claude_log(summary=summary))).stdout
    assert re.search(rf"user messages dropped +0 +0 +{dropped}\n", shown)


def test_an_encrypted_summary_is_billed_and_not_scored(saved):
    file = saved(codex_log({"type": "compaction", "encrypted_content": "x"}), "codex.jsonl")
    base, shown = replayed(file)["baseline"], run("replay", file).stdout
    assert (base["folds"], base["kept"], base["unscored_files"]) == (1, None, 1)
    assert re.search(r"user messages dropped +0 +0 +-\n", shown)
    assert "is not scored" in shown
    both = replayed(file, saved(claude_log()))["baseline"]["kept"]
    assert (both["user_messages"], both["user_messages_kept"]) == (2, 2)


@pytest.mark.parametrize("model", ["claude-sonnet-4-5", "gpt-5"])
@pytest.mark.parametrize(
    "hook",
    [
        {"type": "custom_message", "content": "Lint has passed."},
        {"type": "message", "message": {"role": "hookMessage", "content": [text("Lint."), text("Done.")]}},
    ],
    ids=["entry", "message"],
)
def test_a_folded_hook_message_of_pi_is_no_loss(saved, model, hook):
    ours = replayed(saved(pi_log(20, model, hook)), "--window", 16_000)["total"]["backfold"]
    assert ours["folds"] > 0
    assert ours["user_messages"] == ours["user_messages_kept"] == 1


def test_it_prints_the_answer_and_one_table_with_the_baseline(saved):
    files = [saved(claude_log(), "log.jsonl"), saved(plain("openai"))]
    shown = run("replay", *files, "--window", 16_000).stdout
    base = replayed(*files, "--window", 16_000)["baseline"]
    assert (len(re.findall("─+", shown)), base["name"]) == (1, "without backfold")
    assert re.search(rf"\ncost +\S+ +\S+ +\${base['cost']:.2f}\n", shown)
    assert "Fold 1" not in shown
    assert "Fold 1" in run("replay", *files, "--window", 16_000, "--full").stdout
