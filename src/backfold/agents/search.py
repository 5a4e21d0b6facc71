"""The search tool's process: a job as JSON in, the hits as JSON out. It needs the standard library only."""

from __future__ import annotations

import json
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

MOST_HITS = 200
_LARGEST_FILE = 8 << 20
_SKIPPED = frozenset(
    {".git", ".hg", ".svn", "node_modules", "__pycache__", ".mypy_cache", ".ruff_cache", ".pytest_cache"}
)


def files(start: str) -> Iterator[str]:
    if os.path.isfile(start):
        yield start
    for folder, folders, names in os.walk(start):
        if "pyvenv.cfg" in names and folder != start:
            folders.clear()
            continue
        folders[:] = sorted(set(folders) - _SKIPPED)
        paths = (os.path.join(folder, name) for name in sorted(set(names) - _SKIPPED))
        # A link leads either outside, or to a file that the search meets under its own name.
        yield from (path for path in paths if not os.path.islink(path) and os.path.isfile(path))


def hits(pattern: re.Pattern[str], root: str, start: str) -> Iterator[str]:
    for path in files(start):
        data = b""
        with suppress(OSError), open(path, "rb") as file:
            data = file.read(_LARGEST_FILE)
        if not data or b"\0" in data[:8000]:
            continue
        for number, line in enumerate(data.decode(errors="replace").split("\n"), 1):
            if found := pattern.search(line.removesuffix("\r")):
                excerpt = line[max(0, found.start() - 100) :][:300].rstrip()
                yield f"{os.path.relpath(path, root)}:{number}: {excerpt}"


def main() -> None:
    pattern, root, start, seconds = json.load(sys.stdin)
    if hasattr(signal, "alarm"):  # in case the agent is killed before it can stop this process
        signal.alarm(seconds + 5)
    try:
        compiled = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        sys.exit(f"the pattern is not a regular expression: {error}")
    json.dump(list(islice(hits(compiled, root, start), MOST_HITS)), sys.stdout)


if __name__ == "__main__":
    main()
