"""The search tool's own process, which can be killed if a pattern backtracks for too long.

It is given masked text only, so no pattern can tell anything of a secret. Input and output are lines of JSON.
The first line in has the pattern and the time limit, and each later one has a file's name and text. Each line
out has one file's hits. The process starts with the standard library only.
"""

from __future__ import annotations

import json
import re
import signal
import sys
from collections.abc import Iterator
from itertools import islice

MOST_HITS = 200


def hits(pattern: re.Pattern[str], text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if found := pattern.search(line.removesuffix("\r")):
            yield number, line[max(0, found.start() - 100) :][:300].rstrip()


def main() -> None:
    pattern, seconds = json.loads(sys.stdin.readline())
    if hasattr(signal, "alarm"):  # The agent may be killed before it can stop this process.
        signal.alarm(seconds + 5)
    try:
        compiled = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        sys.exit(f"the pattern is not a regular expression: {error}")
    for name, text in map(json.loads, sys.stdin):
        if found := list(islice(hits(compiled, text), MOST_HITS)):
            print(json.dumps([name, found]), flush=True)


if __name__ == "__main__":
    main()
