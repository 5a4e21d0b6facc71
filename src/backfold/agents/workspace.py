"""The tools that read the working folder, and nothing outside it."""

from __future__ import annotations

import asyncio
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

from backfold.agents import search
from backfold.agents.tools import Parameter, Tool, ToolError
from backfold.core.counting import estimate
from backfold.core.text import head

_SEARCH_SECONDS = 20
_LONGEST_LINE = 100_000  # characters that are held in memory


class Workspace:
    def __init__(self, budget: int) -> None:
        self.root = Path(os.path.realpath(os.getcwd()))
        # Half the gap between the thresholds, so that one output leaves a summary time to be written.
        self._tokens = max(200, min(10_000, budget // 10))

    def tools(self) -> list[Tool]:
        path = Parameter("Relative to the working folder.")
        start = Parameter("Default: 1.", int, required=False)
        where = Parameter("A file or folder. Default: all.", required=False)
        pattern = Parameter("A Python regular expression.")
        return [
            Tool("read_file", "Read a text file.", {"path": path, "start_line": start}, self.read_file),
            Tool(
                "search_file_content",
                "Find matching lines.",
                {"pattern": pattern, "path": where},
                self.search,
            ),
            Tool("list_directory", "List a folder.", {"path": path}, self.list_directory),
        ]

    def inside(self, path: str) -> Path:
        try:
            # Strictly, since at a loop of links the lenient way gives up and leaves later links unresolved.
            real = Path(os.path.realpath(self.root / path, strict=True))
        except (OSError, ValueError, RecursionError):
            real = None
        if real is None or not real.is_relative_to(self.root):
            raise ToolError("the working folder holds no such path, and nothing outside it is read")
        if ".git" in (part.lower() for part in real.relative_to(self.root).parts):
            raise ToolError("the .git folder is not read, since it can hold credentials")
        return real

    async def read_file(self, path: str, start_line: int = 1) -> str:
        return await asyncio.to_thread(self._read, self.inside(path), min(max(start_line, 1), 10**9))

    async def list_directory(self, path: str) -> str:
        with os.scandir(self.inside(path)) as entries:
            names = sorted(entry.name + "/" * entry.is_dir(follow_symlinks=False) for entry in entries)
        return self._page(names, lambda shown: f"[{len(names) - shown} more entries]") or "[Empty folder]"

    async def search(self, pattern: str, path: str = ".") -> str:
        """In a process of its own: nothing can interrupt a pattern that backtracks in this one."""
        job = json.dumps([pattern, str(self.root), str(self.inside(path)), _SEARCH_SECONDS]).encode()
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-IS", search.__file__, stdin=pipe, stdout=pipe, stderr=pipe
        )
        try:
            found, problem = await asyncio.wait_for(process.communicate(job), _SEARCH_SECONDS)
        except TimeoutError:
            raise ToolError("the search took too long: use a simpler pattern or a narrower path") from None
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if process.returncode:
            raise ToolError(problem.decode(errors="replace").strip()[-300:] or "the search was stopped")
        hits, more = json.loads(found), "[More matches: narrow the search]"
        cut = [more] if len(hits) == search.MOST_HITS else []
        return self._page(hits + cut, lambda shown: more) or "[No match]"

    def _read(self, file: Path, start: int) -> str:
        if file.exists() and not file.is_file():  # opening a pipe would block for good
            raise ToolError("that is not a regular file")
        with file.open(encoding="utf-8", errors="replace", newline="\n") as text:
            if "\0" in text.read(8000):
                raise ToolError("that is a binary file")
            text.seek(0)
            lines = (f"{n}\t{line}" for n, line in islice(enumerate(_lines(text), 1), start - 1, None))
            page = self._page(lines, lambda shown: f"[More follows: use start_line={start + shown}]")
        return page or f"[The file has no line {start}]"

    def _page(self, lines: Iterable[str], more: Callable[[int], str]) -> str:
        kept: list[str] = []
        room = self._tokens
        for line in lines:
            short = head(line, self._tokens // 2, estimate)
            room -= estimate(short) + 1
            if room < 0:
                return "\n".join([*kept, more(len(kept))])
            kept.append(line if short == line else f"{short} [rest of line left out]")
        return "\n".join(kept)


def _lines(text: TextIO) -> Iterator[str]:
    while line := text.readline(_LONGEST_LINE):
        yield line.rstrip("\r\n")
        while line and not line.endswith("\n"):
            line = text.readline(_LONGEST_LINE)
