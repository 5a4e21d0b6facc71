"""Real coding agents with the plugin installed, against the strict scripted provider. Linux only.

python tests/real_clients/plugins.py [CLIENT ...] [--only TRIAL] [--keep]
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1]))

import isolation
from agents import write
from hosts import FOCUS, HOSTS, Screen
from run import Trial
from support.logs import load
from support.provider import Raw, Reply
from task import DETAILS, MEMORY, SUMMARY, Task

PROMPT, SUBTASK = "Read the notes in order.", "Go through the appendix."
TOLD = "goes on without it"


class Model:
    """`Task`, for a client that may compact by itself and go on, and may have a subagent."""

    def __init__(self, trial):
        self.client, self.task = trial.client, trial.task
        self.subtask = Task(trial.client, trial.work / "appendix")
        self.own = []  # the client's requests for a summary of its own
        self.steps = []  # what the agent calls before it reads on
        self.on_summary = lambda: None

    def __call__(self, call):
        sent = str(call.body)
        task = self.subtask if SUBTASK in sent and PROMPT not in sent else self.task
        if "<summary></summary>" in sent:
            self.on_summary()
        elif self.client.compacts(call):
            self.own.append(call)
            task.rounds = task.asked
            return self.client.own_summary(call, SUMMARY.format("what the client summarized"))
        elif self.client.is_turn(call):
            time.sleep(self.client.pause)
            if task is self.task and self.steps:
                return Reply("One moment.", [self.steps.pop(0)], thinking="That comes first.")
            if task.wanted and task.asked >= task.goal and "asks for it:" not in sent:
                query, task.wanted, task.rounds = task.wanted, None, task.asked
                task.recalls.append(call)
                return self.client.recall(call, {"query": query})
        return task(call)


class Installed(Trial):
    def __init__(self, client, folder):
        super().__init__(client, folder)
        self.provider.reply = self.model = Model(self)

    def backfold(self, *arguments):
        command = [*isolation.BACKFOLD, *map(str, arguments)]
        done = subprocess.run(command, env=self.variables, cwd=self.work, capture_output=True, text=True)
        self.expect(not done.returncode, f"`backfold {arguments[0]}` failed: {done.stderr}")
        return done.stdout

    def install(self):
        self.set_up(self.provider.url)
        self.before = self.settings()
        self.backfold("install", self.client.name)
        self.client.trust(self)

    def settings(self):
        return (self.home / self.client.settings).read_text()

    def memories(self, task=None):
        """Each memory text that the model was sent."""
        found = (MEMORY.search(str(call.body)) for call in (task or self.task).turns)
        return list(dict.fromkeys(one[0] for one in found if one))

    def recalled(self, detail):
        before, after = (
            MEMORY.sub("", str(call.body)) for call in (self.task.recalls[-1], self.task.turns[-1])
        )
        return detail in after and detail not in before

    def excuse_own_thinking(self):
        """Claude Code keeps bound thinking behind its own summary, and drops it when that is refused."""
        self.provider.rejected[:] = [
            one
            for one in self.provider.rejected
            if "signature" not in one.error or MEMORY.search(str(one.body))
        ]

    def said(self):
        return (self.folder / "client.log").read_text()

    def replace_engine(self, script):
        """As if the Python that it was installed from were gone, or had become this script."""
        shim, program = self.home / self.client.shim, self.folder / "python"
        shim.write_text(shim.read_text().replace(sys.executable, str(program)))
        if script:
            write(program, f"#!/bin/sh\n{script}\n")
            program.chmod(0o755)


def engines():
    """Those that this trial's client has started, since nothing else runs in the namespace."""
    return [pid for pid, words in isolation.processes() if "backfold\0plugin\0" in words]


def a_long_task(trial):
    """Three folds, recall, a resume, a manual compaction, what is stored and logged, and uninstalling."""
    client, task, model = trial.client, trial.task, trial.model
    trial.expect("Nothing had to be changed" in trial.backfold("install", client.name), "it installed twice")
    task.wanted = DETAILS[0][0]
    trial.work_on(PROMPT, client.rounds)
    folds = len(trial.memories())
    trial.expect(folds >= 3, f"only {folds} folds")
    trial.expect(trial.recalled(DETAILS[0][1]), "recall did not return the detail")
    trial.expect("working" in trial.backfold("install"), "`backfold install` does not say that it works")

    turns = len(task.turns)
    # A ref from the newest memory text must open its original. Codex's lists no file that was only read.
    refs = re.findall(r"note\d+\.txt\S* (ref:\w+)", trial.memories()[-1])
    task.wanted, found = DETAILS[1] if client.name == "codex" else (refs[-1], f"{refs[-1]} (output of")
    trial.work_on("Read four more.", 4, resume=True)
    trial.expect(MEMORY.search(str(task.turns[turns].body)), "the resume did not start from a fold")
    trial.expect(trial.recalled(found), "recall failed after the resume")
    trial.expect(bool(model.own) == client.compacts_alone, f"it compacted {len(model.own)} times itself")

    memory = trial.memories()[-1]
    client.compact(trial)
    if client.name == "opencode":  # its own summary is made from the view
        trial.expect("previous_review_summary" in str(model.own[-1].body), "/compact lost the memory text")
    else:
        trial.expect(trial.memories()[-1] != memory, "/compact did not fold")
        trial.expect("Read four more." in str(task.turns[-1].body), "/compact lost the user's words")
    if client.name in ("claude", "pi"):
        trial.expect(any(FOCUS in str(call.body) for call in task.summaries), "the focus was not passed on")
        trial.expect(not model.own, "/compact had the client summarize")
    if client.name == "codex":
        quoted = [one for one in trial.memories() if re.search(r"NOTE-\d+-TEXT|Traceback", one)]
        trial.expect(not quoted, "a tool's output was given the developer's role")

    listed = json.loads(trial.backfold("sessions", "list", "--json"))
    trial.expect(len(listed) == 1 or client.name == "opencode", f"{len(listed)} conversations are stored")
    trial.expect(PROMPT in str(listed), "`sessions list` lacks the conversation")
    if log := client.log(trial):
        whole = json.dumps(load(log.read_bytes(), trial.problems.append))
        # Each note has its name at its start and at its end.
        twice = [note for note in range(3, task.rounds + 1) if whole.count(f"NOTE-{note}-TEXT") != 2]
        is_right = len(twice) <= 1 and not MEMORY.search(whole)  # one note was recalled
        trial.expect(is_right, f"its log is misread, at the notes {twice}")
        trial.backfold("replay", log)
    trial.expect(TOLD not in trial.said(), "the plugin failed")

    trial.backfold("uninstall", client.name)
    trial.expect(not (trial.home / client.shim).exists(), "uninstalling left the shim")
    trial.expect("backfold@" not in trial.settings(), "uninstalling left a setting")
    lost = set(re.findall(r"[\w:/.]+", trial.before)).difference(re.findall(r"[\w:/.]+", trial.settings()))
    trial.expect(not lost, f"the user's settings lost {lost}")
    follow_ups = sum(call.summary == "appended" for call in task.summaries)
    return f"{task.rounds} rounds, {folds} folds, {len(task.summaries)} summaries, {follow_ups} as follow-ups"


def a_subagent(trial):
    model = trial.model
    model.steps, model.subtask.goal = [trial.client.delegate(SUBTASK)], trial.client.rounds // 2
    trial.work_on(PROMPT, 1)
    trial.expect(
        model.subtask.rounds == model.subtask.goal, f"the subagent did {model.subtask.rounds} rounds"
    )
    trial.expect(trial.memories(model.subtask) and not model.own, "the subagent was not folded")
    trial.expect(not trial.memories(), "the subagent's memory text reached its parent")
    return f"{len(trial.memories(model.subtask))} folds"


def killed_in_mid_fold(trial):
    killed = []

    def kill():
        if len(trial.task.summaries) >= 1 and not killed:
            killed.extend(engines())
            for pid in killed:
                os.kill(pid, signal.SIGKILL)

    trial.model.on_summary = kill
    trial.work_on(PROMPT, trial.client.rounds * 2 // 3)
    trial.expect(killed, "no engine was killed")
    trial.expect(len(trial.memories()) >= 2 and not trial.model.own, "it did not fold afterwards")
    return f"{len(trial.memories())} folds"


def alone(trial, rounds, *, resume=False):
    trial.work_on(PROMPT, rounds, resume=resume)
    last = str(trial.task.turns[-1].body)
    trial.expect(trial.model.own and not MEMORY.search(last), "it did not compact as it would alone")
    lost = [
        call for call in trial.task.turns if not re.search(f"{PROMPT}|the client summarized", str(call.body))
    ]
    trial.expect(not lost, f"{len(lost)} requests had neither the prompt nor a summary")
    told = trial.said().count(TOLD)
    trial.expect(told == 1 or trial.client.name == "codex", f"the user was told {told} times")
    trial.excuse_own_thinking()
    return f"compactions of its own: {len(trial.model.own)}"


def missing(trial):
    trial.replace_engine(None)
    trial.client.trust(trial)
    return alone(trial, trial.client.rounds * 2 // 3)


def hanging(trial):
    trial.replace_engine("exec sleep 600")
    return alone(trial, trial.client.rounds * 2 // 3)


def changed_api(trial):
    shim = trial.home / trial.client.shim
    old, new = trial.client.api_change
    assert old in shim.read_text()
    shim.write_text(shim.read_text().replace(old, new))
    return alone(trial, trial.client.rounds * 2 // 3)


def gone_after_folds(trial):
    """The history that pi and opencode hold is by then far larger than the window."""
    trial.work_on(PROMPT, trial.client.rounds * 2 // 3)
    trial.replace_engine(None)
    outcome = alone(trial, trial.client.rounds // 3, resume=True)
    if "opencode: ended with 1" in trial.problems:  # for the overflow, although it has done all the work
        trial.problems.remove("opencode: ended with 1")
    overflows, trial.provider.rejected[:] = len(trial.provider.rejected), []
    return f"{outcome}, after requests that were too long: {overflows}"


def told_on_screen(trial):
    trial.replace_engine(None)
    with Screen(trial, trial.client.name) as terminal:
        terminal.wait_for(lambda: re.search("(?i)opus", terminal.text()))
        terminal.settle(2)
        terminal.enter(PROMPT)
        terminal.wait_for("backfold is not working")
    return "told"


def under_run(trial):
    seen = []
    trial.provider.reply = lambda call: seen.extend(engines()) or trial.model(call)
    trial.work_on(PROMPT, 3, prefix=[*isolation.BACKFOLD, "run", "--no-mcp", "--"])
    trial.expect(not seen, "an engine ran")
    trial.expect(
        "recall" not in json.dumps(trial.task.turns[-1].body["tools"]), "the plugin offered its tool"
    )
    return "stands aside"


def a_slow_summary(trial):
    """It takes longer than a shim waits for a silent engine."""
    trial.model.on_summary = lambda: time.sleep(0 if trial.task.summaries else 20)
    trial.work_on(PROMPT, trial.client.rounds // 2)
    trial.expect(trial.memories() and TOLD not in trial.said(), "the plugin gave up")
    return "waited"


def failing_summaries(trial):
    """The rest of the ladder: old outputs are cleared, and the user is told once."""
    refusal = Raw(400, {"type": "error", "error": {"type": "invalid_request_error", "message": "No."}})
    trial.provider.reply = lambda call: (
        refusal if "<summary></summary>" in str(call.body) else trial.model(call)
    )
    trial.work_on(PROMPT, trial.client.rounds * 2 // 3)
    trial.expect("was cleared to save" in str(trial.task.turns[-1].body), "nothing was cleared")
    trial.expect(not trial.model.own, "it compacted by itself")
    trial.expect(trial.said().count("The fold failed") == 1, "the user was not told exactly once")
    return "cleared"


def awkward_rounds(trial):
    """Claude Code with parallel calls, a hook of the user's, a fork, and failing summaries."""
    task, settings = trial.task, json.loads(trial.settings())
    hook = {"matcher": "compact", "hooks": [{"type": "command", "command": "echo Mind the gap."}]}
    write(trial.home / trial.client.settings, settings | {"hooks": {"SessionStart": [hook]}})
    write(trial.work / "same.txt", task.prose.output("SAME", 2_000))
    broken = []

    def reply(call):
        if broken and "<summary></summary>" in str(call.body):
            return Raw(400, {"type": "error", "error": {"type": "invalid_request_error", "message": "No."}})
        answer = trial.model(call)
        if isinstance(answer, Reply) and answer.calls:
            return replace(answer, calls=[*answer.calls, ("Bash", {"command": "cat same.txt"})])
        return answer

    trial.provider.reply = reply
    trial.work_on(PROMPT, 22)
    trial.expect(trial.memories() and not trial.model.own, "it was not folded")
    trial.expect("Mind the gap." in str(task.turns[-1].body), "the user's hook did not run")
    trial.options, folds = ["--fork-session"], len(trial.memories())
    trial.work_on("Go on in a fork.", 14, resume=True)
    trial.expect(len(trial.memories()) > folds and not trial.model.own, "the fork was not folded")
    trial.expect("note1.txt" in trial.memories()[-1], "the fork lost the earlier memory text")
    broken.append(True)
    trial.options = []
    trial.work_on("Go on once more.", 14, resume=True)
    trial.expect(trial.model.own and "compacts by itself" in trial.said(), "it did not compact by itself")
    broken.clear()
    own, folds = len(trial.model.own), len(trial.memories())
    trial.work_on("And to the end.", 22, resume=True)
    trial.expect(len(trial.memories()) > folds and len(trial.model.own) == own, "it did not fold again")
    trial.excuse_own_thinking()
    return f"{len(trial.memories())} folds"


def in_a_terminal(trial):
    """Claude Code in plan mode, with a plan and a skill: its status line, and the command."""
    task, text = trial.task, "Always measure the flour twice."
    write(trial.home / ".claude/skills/baking/SKILL.md", f"---\ndescription: Baking\n---\n{text}")
    trusted = {str(trial.work): {"hasTrustDialogAccepted": True}}
    write(trial.home / ".claude.json", {"hasCompletedOnboarding": True, "projects": trusted})

    def reply(call):
        if not task.turns and (file := re.search(r"/[\w/.-]+/plans/[\w-]+\.md", str(call.body))):
            write(Path(file[0]), "1. Sort the spoons.")
        return trial.model(call)

    trial.provider.reply, trial.model.steps = reply, [("Skill", {"skill": "baking"})]
    command = ("claude", "--permission-mode", "plan", "--allowedTools", "Read,Skill")
    with Screen(trial, *command) as terminal:
        terminal.wait_for("plan mode")
        task.goal = 18
        terminal.enter(PROMPT)
        terminal.wait_for("A fold is ready")
        terminal.wait_for("Finished.")
        terminal.enter("/backfold")
        terminal.wait_for("</previous_review_summary>")
        terminal.enter("/compact")
        terminal.wait_for("Compacted")
        task.goal += 1
        terminal.enter("Go on.")
        terminal.wait_for(lambda: task.rounds == task.goal)
        trial.expect(len(trial.memories()) == 2 and not trial.model.own, "/compact did not fold")
        terminal.settle(1)
        terminal.enter("/clear")
        terminal.wait_for(lambda: "backfold:" not in terminal.text())
    after = MEMORY.sub("", next(sent for call in task.turns if MEMORY.search(sent := str(call.body))))
    for kept in (text, "Sort the spoons", "Plan mode is active", "# Environment"):
        trial.expect(kept in after, f"the first request after the fold lacks {kept!r}")
    return "plan, plan mode and skill kept"


# Each with the clients that it is for.
TRIALS = {
    "long": (a_long_task, HOSTS),
    "subagent": (a_subagent, ("claude", "opencode")),
    "terminal": (in_a_terminal, ("claude",)),
    "awkward": (awkward_rounds, ("claude",)),
    "failing": (failing_summaries, ("pi", "opencode")),
    "patient": (a_slow_summary, ("claude", "pi")),
    "killed": (killed_in_mid_fold, ("claude", "pi", "opencode")),
    "missing": (missing, ("claude", "pi-chat", "opencode", "codex")),
    "screen": (told_on_screen, ("pi", "opencode")),
    "slow": (hanging, ("claude", "pi-chat", "opencode")),
    "changed": (changed_api, ("claude", "pi-chat", "opencode")),
    "gone": (gone_after_folds, ("claude", "pi-chat", "opencode")),
    "run": (under_run, ("claude", "pi", "opencode")),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clients", nargs="*", metavar="CLIENT", help=f"Default: {', '.join(HOSTS)}.")
    parser.add_argument("--only", action="append", choices=TRIALS, help="Default: every trial.")
    parser.add_argument("--keep", action="store_true", help="Keep logs and requests, also on success.")
    options = parser.parse_args()
    for name in options.clients or HOSTS:
        if name not in HOSTS or not shutil.which(HOSTS[name].name):
            parser.error(f"{name} is not a known client on PATH")
    isolation.enter()
    scratch, failed = Path(tempfile.mkdtemp(prefix="backfold-plugins-")), False
    for name in options.clients or HOSTS:
        for title in (one for one in options.only or TRIALS if name in TRIALS[one][1]):
            trial, outcome = Installed(HOSTS[name], scratch / name / title), ""
            try:
                with trial.provider:
                    trial.install()
                    outcome = TRIALS[title][0](trial)
            except Exception:
                trial.expect(False, traceback.format_exc())
            for call in trial.provider.rejected:
                trial.expect(False, f"request {call.number} was rejected: {call.error}")
            print(f"{name}, {title}: {outcome}", *trial.problems, sep="\n  FAILED ", flush=True)
            if trial.problems or options.keep:
                trial.keep_requests()
            failed = failed or bool(trial.problems)
    if failed or options.keep:
        print(f"Logs are in {scratch}", file=sys.stderr)
    else:
        shutil.rmtree(scratch)
    return failed


if __name__ == "__main__":
    sys.exit(main())
