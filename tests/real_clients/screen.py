"""Claude Code on a terminal under `backfold run`: its status line, its commands and its exit."""

import shlex
import threading

import isolation
from agents import write
from support.provider import Raw
from task import DETAILS, MEMORY
from terminal import Terminal

RUN = [*isolation.BACKFOLD, "run", "--window", "50000", "--"]
RULE = "Never open the cellar."


def set_up(trial):
    trial.set_up(trial.provider.url)
    trial.variables["TMPDIR"] = str(trial.folder)
    write(trial.work / "CLAUDE.md", "Write plainly.")
    trusted = {str(trial.work): {"hasTrustDialogAccepted": True}}
    state = {"hasCompletedOnboarding": True, "customApiKeyResponses": {"approved": ["fake"]}}
    write(trial.home / ".claude.json", state | {"projects": trusted})


def sees(trial, terminal, pattern):
    found = terminal.shows(pattern)
    trial.expect(found, f"the screen never showed {pattern!r}:\n{terminal.text()}")
    return found


def work(trial, terminal, prompt, rounds):
    """Has more notes read, and any wanted detail recalled. Returns the last request's text."""
    trial.task.goal += rounds
    trial.task.last_words = f"Finished with {prompt}"
    terminal.enter(prompt)
    sees(trial, terminal, trial.task.last_words)
    return str(trial.task.turns[-1].body)


def compacts_and_resumes(trial):
    task, command = trial.task, [*RUN, "claude"]
    with trial.provider as provider:
        set_up(trial)
        with Terminal(command, trial.work, trial.variables) as terminal:
            sees(trial, terminal, "backfold: ready")
            work(trial, terminal, f"Read the notes. {RULE}", 13)
            terminal.enter("/background")
            sees(trial, terminal, "Unknown command: /background")
            for number, (wanted, detail) in enumerate(DETAILS):
                sees(trial, terminal, r"backfold: \d+% of")
                terminal.enter("/compact")
                sees(trial, terminal, "backfold: ready")
                task.compactions.clear()
                task.wanted = wanted
                sent = work(trial, terminal, f"Step {number}.", 13 * number)
                memory = MEMORY.findall(sent)
                trial.expect(len(memory) == 1 and RULE in memory[0], "/compact lost the memory text")
                is_recalled = detail in sent and detail not in str(task.recalls[-1].body)
                trial.expect(is_recalled, f"after /compact, recall did not return {detail!r}")
            terminal.enter("/exit")
            again = sees(trial, terminal, r"claude --resume (\S+)[\s\S]*\n(.* run .* --resume \1)")
        if again:
            with Terminal(shlex.split(again[2]), trial.work, trial.variables) as terminal:
                sees(trial, terminal, "backfold: ready")
                sent = work(trial, terminal, "One more.", 1)
                trial.expect(RULE in "".join(MEMORY.findall(sent)), "the resume did not start from a fold")
                sees(trial, terminal, r"backfold: \d+% of")
                terminal.enter("/clear")
                sees(trial, terminal, "backfold: ready")
    trial.expect(not provider.rejected, f"rejected: {[call.error for call in provider.rejected]}")


def waits_and_is_refused(trial):
    gate = threading.Event()

    def reply(call):
        if not call.summary:
            return trial.task(call)
        gate.wait(120)
        return Raw(403, {"error": {"message": "This key is only for Claude Code."}})

    trial.provider.reply, trial.task.goal = reply, 13
    with trial.provider:
        set_up(trial)
        with Terminal([*RUN, "claude"], trial.work, trial.variables) as terminal:
            sees(trial, terminal, "backfold: ready")
            terminal.enter("Read the notes.")
            sees(trial, terminal, "waiting for a summary")
            gate.set()
            sees(trial, terminal, "--summarizer digest")


def goes_to_the_background(trial):
    trial.task.goal = 2
    with trial.provider:
        set_up(trial)
        said = trial.ask("--bg", "Read the notes.", prefix=RUN)
        try:
            isolation.wait_for(lambda: trial.task.rounds == 2)
        finally:
            trial.ask("daemon", "stop", "--any")
    trial.expect("outlives" in said, "--bg gave no notice")


CHECKS = (compacts_and_resumes, waits_and_is_refused, goes_to_the_background)
