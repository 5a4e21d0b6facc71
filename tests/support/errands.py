"""A scripted model that reads shelf after shelf, for agent loops that a framework runs."""

import random
import re
from collections import Counter

from support.fronts import is_summary
from support.prose import Prose
from support.provider import Raw, Reply

RULE = "Never push to the main branch, whatever happens."
SUMMARY = "Zebras were counted."
QUERY = "password of shelf 2 is"


def read(shelf: str) -> str:
    """Read one shelf."""
    run, number = re.fullmatch(r"run(\d+)shelf(\d+)b?", shelf).groups()
    filler = Prose(random.Random(shelf), wide=False).output("..", 1200)
    return f"{filler}\nThe password of shelf {number} is {password(run)}.\n{filler}"


def password(run):
    """Plain words, which the memory text's index of names does not pick up."""
    return "mauve " + "".join(chr(ord("a") + int(digit)) for digit in str(run)) + " walrus"


class Errand:
    """Reads `rounds` shelves, every fourth with a parallel call, then recalls a detail and says "Done".

    Each run is named after the number of its first call. Summaries fail in the rounds of `outage`.
    `thinks` is "always", "first" (as without interleaved thinking) or None.
    """

    def __init__(self, rounds, *, thinks=None, outage=(), before=lambda run, step: None):
        self.rounds, self.thinks, self.outage, self.before = rounds, thinks, outage, before
        self.steps = Counter()
        self.last = {}  # each run's latest call

    def __call__(self, call):
        if is_summary(call):
            down = any(step in self.outage for step in self.steps.values())
            return Raw(400, {"error": {"message": "down"}}) if down else f"<summary>{SUMMARY}</summary>"
        named = re.findall(rb"run(\d+)shelf", call.raw)
        run = int(named[-1]) if named else call.number
        self.steps[run] += 1
        self.last[run], step = call, self.steps[run]
        self.before(run, step)
        thinking = f"Thought {step}." if self.thinks == "always" or (self.thinks and step == 1) else None
        if thinking is None:
            call.body.pop("thinking", None)  # or the provider adds a block of its own accord
        if step <= self.rounds:
            shelves = [f"run{run}shelf{step}{twin}" for twin in ("", "b")[: 1 + (step % 4 == 0)]]
            return Reply(calls=[("read", {"shelf": shelf}) for shelf in shelves], thinking=thinking)
        if step == self.rounds + 1:
            return Reply(calls=[("recall", {"query": QUERY})], thinking=thinking)
        return Reply("Done", thinking=thinking)
