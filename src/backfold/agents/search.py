"""The search tool's process: a job as JSON in, and a line of JSON out for each file that has hits.

It needs the standard library only.
"""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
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


def contents(sources: Iterable[tuple[str, str | None]]) -> Iterator[tuple[str, bytes]]:
    """Each file's start: from git if it has an object's id, and else from the disk."""
    git = None
    for name, id in sources:
        data = b""
        if id:
            pipe = subprocess.PIPE
            git = git or subprocess.Popen(["git", "cat-file", "--batch"], stdin=pipe, stdout=pipe)
            data = _object(git, id)
        elif os.path.realpath(name) == os.path.abspath(name):  # no link, in any part of the path
            with suppress(OSError), open(name, "rb") as file:
                data = file.read(_LARGEST_FILE)
        yield name, data


def _object(git: subprocess.Popen[bytes], id: str) -> bytes:
    assert git.stdin and git.stdout
    git.stdin.write(f"{id}\n".encode())
    git.stdin.flush()
    size = git.stdout.readline().split()[-1]
    left = int(size) + 1 if size.isdigit() else 0  # with the newline after it
    data = git.stdout.read(min(left, _LARGEST_FILE))
    for at in range(len(data), left, _LARGEST_FILE):
        git.stdout.read(min(left - at, _LARGEST_FILE))
    return data[:-1]


def hits(pattern: re.Pattern[str], data: bytes) -> Iterator[tuple[int, str]]:
    if not data or b"\0" in data[:8000]:
        return
    for number, line in enumerate(data.decode(errors="replace").split("\n"), 1):
        if found := pattern.search(line.removesuffix("\r")):
            yield number, line[max(0, found.start() - 100) :][:300].rstrip()


def main() -> None:
    pattern, start, sources, seconds = json.load(sys.stdin)
    if hasattr(signal, "alarm"):  # in case the agent is killed before it can stop this process
        signal.alarm(seconds + 5)
    try:
        compiled = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        sys.exit(f"the pattern is not a regular expression: {error}")
    walked = ((os.path.normpath(name), None) for name in files(start))
    for name, data in contents(walked if sources is None else sources):
        if found := list(islice(hits(compiled, data), MOST_HITS)):
            print(json.dumps([name, found]), flush=True)


if __name__ == "__main__":
    main()
