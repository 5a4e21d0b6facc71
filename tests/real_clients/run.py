"""Real coding agents through backfold, against the strict scripted provider. Linux only.

python tests/real_clients/run.py [CLIENT ...] [--defaults | --logins | --screen] [--llama SERVER MODEL.gguf]
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from itertools import pairwise, product
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1]))

import isolation
import llama
import screen
from agents import CLIENTS, LOGINS, OWN_SERVER
from support.provider import Provider
from task import DETAILS, MEMORY, Task

COLUMNS = (
    *("client", "version", "rounds", "folds", "summary calls", "summaries caused by the resume", "rejected"),
    *("largest prompt / window", "`backfold run`"),
)
DEFAULT_COLUMNS = (
    *(
        "client",
        "version",
        "default model",
        "alone, it compacts at",
        "rounds",
        "transcript",
        "largest prompt",
        "folds",
    ),
    *("its own compactions", "rejected", "recall", "`serve`: folds, its own"),
)
LOGIN_COLUMNS = (
    *("client", "login", "new on the resume", "summaries before", "summaries after", "their prompt tokens"),
    *("of old rounds", "folds after"),
)
# These two zones are 26 hours apart, so their dates always differ.
TODAY, TOMORROW = "Etc/GMT+12", "Etc/GMT-14"
TOKEN = re.compile(r"\b[0-9a-f]{24}\b")
KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key")
LOGIN_ROUNDS = 30
LEAST_FOLDS = 3
SHORT_ROUNDS = 13


class Trial:
    """One client in a scratch home of its own."""

    def __init__(self, client, folder):
        self.client, self.folder, self.problems = client, folder, []
        self.home, self.work = folder / "home", folder / "work"
        self.work.mkdir(parents=True)
        self.task = Task(client, self.work)
        self.provider = Provider(client.window, reply=self.task)

    def expect(self, holds, problem):
        if not holds:
            self.problems.append(f"{self.client.name}: {problem}")

    def set_up(self, url):
        self.variables = isolation.environment(self.home) | self.client.configure(self.home, url)

        self.options = self.client.model_option()

    def set_up_default(self, url=None):
        client, task, url = self.client, self.task, url or self.provider.url
        self.variables = isolation.environment(self.home) | client.configure_default(self.home, url)
        self.options, self.provider.window = [], client.default_window
        task.output_chars, task.remark_chars = client.long_output_chars, client.long_remark_chars
        task.prompt_every = client.prompt_every

    def work_on(self, prompt, rounds, *, resume=False, prefix=()):
        self.task.goal += rounds
        command = [*prefix, *self.client.command(prompt, resume), *self.options]
        with isolation.started(
            command, self.folder / "client.log", cwd=self.work, env=self.variables
        ) as process:
            try:
                code = process.wait(90 + 4 * rounds)
            except subprocess.TimeoutExpired:
                code = "a timeout"
        self.expect(code == 0, f"ended with {code}")
        self.expect(self.task.rounds == self.task.goal, f"did {self.task.rounds} of {self.task.goal} rounds")

    def ask(self, *arguments, prefix=()):
        """What one of its subcommands prints."""
        log = self.folder / "answer.log"
        log.write_text("")
        command = [*prefix, self.client.name, *arguments]
        with isolation.started(command, log, cwd=self.work, env=self.variables) as process:
            self.expect(process.wait(90) == 0, f"`{' '.join(arguments[:2])}` failed")
        return log.read_text()

    def version(self):
        return re.search(r"\d+\.\d+\.\d+", self.ask("--version"))[0]

    def keep_requests(self):
        lines = (json.dumps({"path": c.path, "error": c.error, "body": c.body}) for c in self.provider.calls)
        (self.folder / "requests.jsonl").write_text("\n".join(lines))


def through_serve(trial, rounds, more):
    client, task, provider = trial.client, trial.task, trial.provider
    with provider, isolation.serving(provider.url, trial.folder, "--window", str(client.window)) as url:
        trial.set_up(url)
        trial.variables |= client.for_serve
        version = trial.version()
        trial.work_on("Read the notes in order.", rounds)
        first, turns, repeats = task.rounds, len(task.turns), len(task.repeats)
        trial.work_on("Now read the remaining notes.", more, resume=True)
    events = [json.loads(line) for line in (trial.folder / "proxy.log").read_text().splitlines()]
    folds = sum(event.get("kind") == "compressed" for event in events)
    # The new rounds earn summaries of their own. The resume's are those that read old rounds again.
    calls = task.repeats[repeats:]
    caused = len(set(calls))  # a long one is made in chunks, while one turn waits
    trial.expect(folds >= LEAST_FOLDS, f"only {folds} folds")
    trial.expect(not repeats, f"{repeats} summaries read rounds that were already summarized")
    trial.expect(caused <= client.resume_summaries, f"the resume caused {caused} summaries")
    resumed = str(task.turns[turns].body) if task.turns[turns:] else ""
    trial.expect("<previous_review_summary>" in resumed, "the resume did not start from a fold")
    if client.name == "gemini":
        collapsed = any("Tool output collapsed" in str(call.body) for call in provider.calls)
        trial.expect(collapsed, "its own collapsing did not set in")
    for event in events:
        trial.expect(event["level"] in ("debug", "info") and not event.get("degraded"), event["message"])
    rejected = [call for call in provider.rejected if not client.is_own_fault(call)]
    own = len(provider.rejected) - len(rejected)
    refusals = f"{len(rejected)}, and {own} of its own" if own else len(rejected)
    for call in rejected:
        trial.expect(False, f"request {call.number} was rejected: {call.error}")
    largest = f"{max((call.tokens for call in provider.calls), default=0):,} / {client.window:,}"
    done = f"{first} + {task.rounds - first}"
    cost = f"{caused}, in {len(calls)} calls" if len(calls) > caused else caused
    return client.name, version, done, folds, len(task.summaries), cost, refusals, largest


def through_run(trial):
    """The client's own settings name the provider, so only the closing line shows the route it took."""
    client, task = trial.client, trial.task
    prefix = [*isolation.BACKFOLD, "run", "--window", str(client.window // 2), "--"]
    with trial.provider as provider:
        trial.set_up(provider.url)
        client.add_server(*OWN_SERVER, trial)
        if not client.wired:
            client.add_server("backfold", [*isolation.BACKFOLD, "mcp"], trial)
        task.wanted = DETAILS[0][0]
        trial.work_on("Read the notes in order.", SHORT_ROUNDS, prefix=prefix)
        check_recall(trial, DETAILS[0][1])
        task.wanted, turns = DETAILS[1][0], len(task.turns)
        trial.work_on("Read one more.", 1, resume=True, prefix=prefix)
        check_recall(trial, DETAILS[1][1])
        listed = trial.ask("mcp", "list", prefix=prefix)
    trial.expect(OWN_SERVER[0] in listed, "`mcp list` did not work under `backfold run`")
    resumed = str(task.turns[turns].body) if task.turns[turns:] else ""
    trial.expect("<previous_review_summary>" in resumed, "a new `backfold run` did not start from a fold")
    trial.expect(not task.repeats, "a new `backfold run` summarized old rounds again")
    lines = (trial.folder / "client.log").read_text().splitlines()
    counts = [line.split()[2].rstrip(",") for line in lines if line.startswith("backfold: requests:")]
    relayed = sum(map(int, counts))
    received = sum(bool(call.format) for call in provider.calls) - len(task.summaries)
    trial.expect(relayed == received, f"`backfold run` relayed {relayed} of {received} requests")
    trial.expect(not provider.rejected, "a request was rejected under `backfold run`")
    return "failed" if trial.problems else "ok"


def resumed_with(trial, change):
    """What a new `backfold run` buys for one more round, when the credential or the date has changed."""
    client, task, provider, exposed = trial.client, trial.task, trial.provider, set()
    prefix = [*isolation.BACKFOLD, "run", "--window", str(client.window // 2), "--"]

    def reply(call):
        exposed.update(words for _, words in isolation.processes() if TOKEN.search(words))
        return task(call)

    provider.reply, provider.chatgpt_login = reply, client.login == "ChatGPT"
    with provider:
        trial.set_up(provider.url)
        trial.variables |= client.log_in(trial.home, "first") | {"TZ": TODAY}
        trial.work_on("Read the notes in order.", LOGIN_ROUNDS, prefix=prefix)
        before, repeats, turns = len(task.summaries), len(task.repeats), len(task.turns)
        if change == "credential":
            trial.variables |= client.log_in(trial.home, "second")
        elif change == "date":
            trial.variables["TZ"] = TOMORROW
        trial.work_on("Read one more.", 1, resume=True, prefix=prefix)
    folds = re.findall(r", folds: (\d+)|All passed through", (trial.folder / "client.log").read_text())
    case, after = f"{client.login}, new {change}", task.summaries[before:]
    trial.expect(len(folds) == 2, f"{case}: a run did not go through the proxy")
    found = task.turns[turns:] and "Read the notes in order." in str(task.turns[turns].body)
    trial.expect(found, f"{case}: the resume did not find the session")
    repeated = len(task.repeats) - repeats
    keys = {str([call.headers.get(name) for name in KEY_HEADERS]) for call in task.turns}
    trial.expect(len(keys) == (2 if change == "credential" else 1), f"{case}: it sent {len(keys)} keys")
    trial.expect(not repeated, f"{case}: the resume summarized old rounds again")
    subscribed = client.login in ("subscription", "ChatGPT")
    trial.expect(not (subscribed and task.summaries), f"{case}: a summary was asked for with it")
    trial.expect(not exposed, f"{case}: a token is on a command line")
    leaked = any(TOKEN.search(str(call.headers)) for call in provider.calls)
    trial.expect(not leaked, f"{case}: a token went to the provider")
    tokens = f"{sum(call.tokens for call in after):,}"
    return client.name, client.login, change, before, len(after), tokens, repeated, "".join(folds[1:])


def alone(trial):
    """The last prompt before its own compaction, with no proxy. The task is cut short there."""
    with trial.provider:
        trial.set_up_default()
        trial.work_on("Read the notes in order.", trial.client.long_rounds)
    trial.problems.clear()
    trial.expect(trial.task.compactions, "alone, it did not compact")
    return min(trial.task.compactions[:1], default=0)


def with_no_flags(trial, point):
    """`backfold run -- CLIENT` as a new user types it, well past the `point` where the client compacts."""
    client, task, prefix = trial.client, trial.task, [*isolation.BACKFOLD, "run", "--"]
    with trial.provider as provider:
        trial.set_up_default()
        if not client.wired:
            client.add_server("backfold", [*isolation.BACKFOLD, "mcp"], trial)
        task.wanted = DETAILS[0][0]
        trial.work_on("Read the notes in order.", client.long_rounds, prefix=prefix)
        problems = len(trial.problems)
        check_recall(trial, DETAILS[0][1], own_server=False)
        recalled = "ok" if len(trial.problems) == problems else "failed"
        task.wanted = None
        if client.resumes_by_usage:
            trial.work_on("Read two more.", 2, resume=True, prefix=prefix)
    sizes = [call.tokens for call in task.turns]
    steps = [after - before for before, after in pairwise(sizes)]
    # The growth of a turn on which a fold landed cannot be seen here, so this is a little low.
    whole = sizes[0] + sum(step for step in steps if step > 0)
    folds = sum(map(int, re.findall(r", folds: (\d+)", (trial.folder / "client.log").read_text())))
    rejected = [call for call in provider.rejected if not client.is_own_fault(call)]
    trial.expect(whole > point, f"the task ended at {whole} tokens, before the client's limit")
    trial.expect(folds and not task.compactions, f"{folds} folds, {len(task.compactions)} of its own")
    trial.expect(not rejected, "a request was rejected with no flags")
    figures = (
        f"{number:,}" for number in (point, task.rounds, whole, max(sizes), folds, len(task.compactions))
    )
    return client.name, trial.version(), task.turns[-1].model, *figures, len(rejected), recalled


def served_with_no_flags(trial):
    """The same task through `backfold serve`, which has only the headers to know the client by."""
    client, task = trial.client, trial.task
    with trial.provider as provider, isolation.serving(provider.url, trial.folder) as url:
        trial.set_up_default(url)
        trial.work_on("Read the notes in order.", client.long_rounds)
    events = map(json.loads, (trial.folder / "proxy.log").read_text().splitlines())
    folds = sum(event.get("kind") == "compressed" for event in events)
    trial.expect(folds and not task.compactions, f"served: {folds} folds, {len(task.compactions)} of its own")
    trial.expect(all(map(client.is_own_fault, provider.rejected)), "served: a request was rejected")
    return f"{folds}, {len(task.compactions)}"


def check_recall(trial, detail, *, own_server=True):
    client, task = trial.client, trial.task
    if task.wanted:
        return trial.expect(False, "no memory text gave a reference")
    before, after = task.recalls[-1], task.turns[-1]
    # In a large window the record may quote a short note whole, so it is the copies that are counted.
    outside = MEMORY.sub("", str(before.body))
    trial.expect(detail not in outside, f"{detail!r} was not folded")
    trial.expect(client.offers(before, "backfold"), "the model was not shown the recall tool after a fold")
    if client.name == "claude":
        trial.expect("defer_loading" in str(before.body["tools"]), "it did not load tools on demand")
    if own_server:
        trial.expect(client.knows(before, OWN_SERVER[0]), "the user's own MCP server was hidden")
    is_returned = str(after.body).count(detail) > str(before.body).count(detail)
    trial.expect(is_returned, f"recall did not return {detail!r}")


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clients", nargs="*", metavar="CLIENT", help=f"Default: {', '.join(CLIENTS)}.")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--more", type=int, default=30, help="Rounds after the resume.")
    parser.add_argument("--short", action="store_true", help="Only the task under `backfold run`.")
    parser.add_argument("--defaults", action="store_true", help="The task with no flags, in place of those.")
    parser.add_argument("--logins", action="store_true", help="Resumes with a new credential or date.")
    parser.add_argument("--screen", action="store_true", help="Only Claude Code, on a terminal.")
    parser.add_argument("--llama", nargs=2, metavar=("LLAMA_SERVER", "MODEL"), help="Check llama.cpp.")
    parser.add_argument("--keep", action="store_true", help="Keep logs and requests, also on success.")
    options = parser.parse_args()
    names = options.clients or ([] if options.llama or options.screen else list(CLIENTS))
    for name in names:
        if name not in CLIENTS or not shutil.which(name):
            parser.error(f"{name} is not a known client on PATH")
    isolation.enter()
    scratch, problems = Path(tempfile.mkdtemp(prefix="backfold-clients-")), []
    if names:
        columns = LOGIN_COLUMNS if options.logins else DEFAULT_COLUMNS if options.defaults else COLUMNS
        row(*columns)
        row(*["---"] * len(columns))
    for name in names:
        trials = [Trial(CLIENTS[name], scratch / name / way) for way in ("alone", "serve", "run")]
        direct, served, wrapped = trials
        if options.logins:
            trials = []
            for client, change in product(LOGINS, ("nothing", "credential", "date")):
                if client.name == name:
                    trials.append(Trial(client, scratch / name / str(len(trials))))
                    row(*resumed_with(trials[-1], change))
        elif options.defaults:
            row(*with_no_flags(wrapped, alone(direct)), served_with_no_flags(served))
        elif options.short:
            row(name, *["-"] * (len(COLUMNS) - 2), through_run(wrapped))
        else:
            row(*through_serve(served, options.rounds, options.more), through_run(wrapped))
        for trial in trials:
            problems += trial.problems
            if trial.problems or options.keep:
                trial.keep_requests()
    for check in screen.CHECKS if options.screen else ():
        check(trial := Trial(CLIENTS["claude"], scratch / check.__name__))
        row(check.__name__.replace("_", " "), "failed" if trial.problems else "ok")
        problems += trial.problems
        trial.keep_requests()
    if options.llama:
        problems += llama.check(*options.llama, scratch)
    if problems or options.keep:
        print(*problems, f"Logs are in {scratch}", sep="\n", file=sys.stderr)
    else:
        shutil.rmtree(scratch)
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
