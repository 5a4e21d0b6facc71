"""The tools that read the working folder, and nothing outside it."""

from __future__ import annotations

import asyncio
import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TextIO

from backfold.agents import search
from backfold.agents.tools import Parameter, Tool, ToolError
from backfold.core.counting import estimate
from backfold.core.text import head

_SEARCH_SECONDS = 20
_PIECE = 100_000  # characters that are held in memory; more than any page has


class Workspace:
    def __init__(self, output_tokens: int) -> None:
        self.root = Path(os.path.realpath(os.getcwd()))
        self._tokens = max(200, min(10_000, output_tokens))

    def tools(self) -> list[Tool]:
        start = Parameter("Default: 1.", int, required=False)
        read = {
            "path": Parameter("Relative to the working folder."),
            "start_line": start,
            "start_column": start,
        }
        where = {"path": Parameter("Default: the working folder.", required=False)}
        find = {"pattern": Parameter("A Python regular expression.")} | where
        return [
            Tool("read_file", "Read a text file.", read, self.read_file),
            Tool("search_file_content", "Find matching lines.", find, self.search),
            Tool("list_directory", "List a folder.", where, self.list_directory),
        ]

    def inside(self, path: str) -> Path:
        try:
            # Resolving is strict, since the lenient way stops at a loop of links and leaves later ones.
            real = Path(os.path.realpath(self.root / path, strict=True))
        except (OSError, ValueError, RecursionError):
            real = None
        if real is None or not real.is_relative_to(self.root):
            raise ToolError("the working folder holds no such path, and nothing outside it is read")
        if ".git" in (part.lower() for part in real.relative_to(self.root).parts):
            raise ToolError("the .git folder is not read, since it can hold credentials")
        return real

    async def read_file(self, path: str, start_line: int = 1, start_column: int = 1) -> str:
        return await asyncio.to_thread(
            self._read, self.inside(path), max(start_line, 1), max(start_column, 1)
        )

    async def list_directory(self, path: str = ".") -> str:
        with os.scandir(self.inside(path)) as entries:
            names = sorted(entry.name + "/" * entry.is_dir(follow_symlinks=False) for entry in entries)
        return self._page(names, lambda shown: f"[{len(names) - shown} more entries]") or "[Empty folder]"

    async def search(self, pattern: str, path: str = ".") -> str:
        """Searches in another process, since a pattern that backtracks cannot be interrupted here."""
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

    def _read(self, file: Path, number: int, column: int) -> str:
        if not file.is_file():  # opening a pipe would block for good
            raise ToolError("that is not a regular file")
        kept: list[str] = []
        room = self._tokens
        with file.open(encoding="utf-8", errors="replace", newline="\n") as text:
            if "\0" in text.read(8000):
                raise ToolError("that is a binary file")
            _seek(text, number, column)
            while line := text.readline(_PIECE):
                line = line.rstrip("\r\n")
                short = head(line, room, estimate)
                if kept and (short != line or room <= 0):
                    return "\n".join([*kept, f"[More follows: use start_line={number}]"])
                kept.append(f"{number}\t{short}")
                if short != line:
                    rest = f"start_line={number}, start_column={column + len(short)}"
                    return f"{kept[0]}\n[More follows: use {rest}]"
                number, room = number + 1, room - estimate(kept[-1]) - 1
        return "\n".join(kept) or f"[The file has no line {number}]"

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


def _seek(text: TextIO, number: int, column: int) -> None:
    text.seek(0)
    while number > 1 and (piece := text.readline(_PIECE)):
        number -= piece.endswith("\n")
    while column > 1 and (piece := text.readline(min(column - 1, _PIECE))):
        if piece.endswith("\n"):
            raise ToolError("start_column is past the end of that line")
        column -= len(piece)
