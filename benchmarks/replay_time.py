"""How long `backfold replay` takes over a home folder that holds many logs.

    python benchmarks/replay_time.py LOG... [--count 100] [--beside COMMIT]

The logs, of Claude Code, Codex or Gemini CLI, are copied in turn into a scratch home until there are enough.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import cycle
from pathlib import Path

from common import print_table, source_of

from backfold.replay.files import read

PLACES = {
    "Claude Code": ".claude/projects/project/{}.jsonl",
    "Codex": ".codex/sessions/2026/01/01/rollout-{}.jsonl",
    "Gemini CLI": ".gemini/tmp/project/chats/session-{}.json",
}


def fill(home, logs, count):
    size = 0
    for number, (client, data) in zip(range(count), cycle(logs), strict=False):
        path = Path(home, PLACES[client].format(number))
        path.parent.mkdir(parents=True, exist_ok=True)
        size += path.write_bytes(data)
    return size


def timed(home, count, source):
    homes = ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME")
    variables = {name: value for name, value in os.environ.items() if name not in homes}
    variables |= {"HOME": home, "PYTHONPATH": source}
    before = os.times()
    command = [sys.executable, "-m", "backfold", "replay", "--json", f"--last={count}"]
    report = json.loads(subprocess.check_output(command, env=variables))
    _, _, user, system, wall = (now - then for now, then in zip(os.times(), before, strict=True))
    return report, user + system, wall


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", metavar="LOG")
    parser.add_argument("--count", type=int, default=100, metavar="N")
    parser.add_argument("--beside", metavar="COMMIT")
    given = parser.parse_args()
    logs = [(read(data, print).client, data) for data in (Path(file).read_bytes() for file in given.files)]
    with tempfile.TemporaryDirectory() as home:
        size = fill(home, logs, given.count)
        sources = {given.beside: source_of(given.beside, home)} if given.beside else {}
        rows = []
        for name, source in (sources | {"now": str(Path(__file__).parents[1] / "src")}).items():
            report, cpu, wall = timed(home, given.count, source)
            folds = sum(score["folds"] for score in report["total"].values())
            counts = (
                len(report["files"]),
                f"{size / 1e6:.0f} MB",
                f"{report['total']['backfold']['requests']:,}",
                folds,
            )
            rows.append((name, *counts, f"{cpu:.1f} s", f"{wall:.1f} s"))
    print_table(["", "logs", "size", "requests", "folds", "CPU time", "wall time"], rows)
