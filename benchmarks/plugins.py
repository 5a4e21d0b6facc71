"""What a plugin adds to the pause between two requests, in the real clients. Linux only.

python benchmarks/plugins.py [CLIENT ...]
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

TESTS = Path(__file__).parents[1] / "tests"
sys.path[:1] = [str(TESTS / "real_clients"), str(TESTS)]

import isolation  # noqa: E402
from hosts import HOSTS  # noqa: E402
from plugins import PROMPT, Installed  # noqa: E402
from task import MEMORY  # noqa: E402


def pauses(name, folder, rounds, *, installed, output_chars):
    """Each of the agent's requests, with the milliseconds since the provider answered the one before."""
    HOSTS[name].window = 1_000_000
    trial, found, answered = Installed(HOSTS[name], folder), [], [time.perf_counter()]
    trial.task.output_chars, respond = output_chars, trial.provider._respond  # noqa: SLF001

    def timed(*request):
        pause, number = time.perf_counter() - answered[0], len(trial.provider.calls)
        response = respond(*request)
        if any(call.number == number for call in trial.task.turns[-1:]):
            answered[0] = time.perf_counter()
            found.append((trial.task.turns[-1], 1000 * pause))
        return response

    trial.provider._respond = timed  # noqa: SLF001
    with trial.provider:
        trial.install() if installed else trial.set_up(trial.provider.url)
        trial.variables.pop("CLAUDE_CODE_AUTO_COMPACT_WINDOW", None)
        trial.work_on(PROMPT, rounds)
    assert not trial.problems, trial.problems
    return found


def warm_request(name, scratch):
    medians = []
    for installed in (False, True):
        found = pauses(name, scratch / f"{name}-{installed}", 110, installed=installed, output_chars=4_000)
        medians.append(median(pause for call, pause in found if 90_000 < call.tokens < 110_000))
    alone, inside = medians
    print(f"{name}, at 100,000 tokens: {alone:.0f} ms alone, {inside:.0f} ms with the plugin")


def hand_over(scratch):
    found = pauses("claude", scratch / "claude", 105, installed=True, output_chars=36_000)
    memory, before = "", None
    for call, pause in found:
        if (now := MEMORY.search(str(call.body))) and now[0] != memory:
            memory = now[0]
            print(f"claude, a fold from {before.tokens:,} to {call.tokens:,} tokens: {pause:.0f} ms")
        before = call
    print(f"claude, any request: {median(pause for _, pause in found):.0f} ms")


if __name__ == "__main__":
    isolation.enter()
    scratch = Path(tempfile.mkdtemp(prefix="backfold-plugins-"))
    for name in sys.argv[1:] or ("pi", "opencode", "claude"):
        hand_over(scratch) if name == "claude" else warm_request(name, scratch)
    shutil.rmtree(scratch)
