"""The search tool's own process, which can be killed if a pattern backtracks for too long.

It is given masked text only, so no pattern can tell anything of a secret. Input and output are lines of JSON.
The first line in has the pattern and the time limit. Each later one has the names and texts of some files,
and is answered by one line with their hits. The process starts with the standard library only.
"""

from __future__ import annotations

import json
import re
import signal
import sys
from collections.abc import Iterator
from itertools import islice

MOST_HITS = 200


def hits(pattern: re.Pattern[str], files: dict[str, str]) -> Iterator[tuple[str, int, str]]:
    for name, text in files.items():
        for number, line in enumerate(text.split("\n"), 1):
            if found := pattern.search(line.removesuffix("\r")):
                yield name, number, line[max(0, found.start() - 100) :][:300].rstrip()


def main() -> None:
    pattern, seconds = json.loads(sys.stdin.readline())
    if hasattr(signal, "alarm"):  # The agent may be killed before it can stop this process.
        signal.alarm(seconds + 5)
    try:
        compiled = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        sys.exit(f"the pattern is not a regular expression: {error}")
    for files in map(json.loads, sys.stdin):
        print(json.dumps(list(islice(hits(compiled, files), MOST_HITS))), flush=True)


if __name__ == "__main__":
    main()
