"""The tools that read a project's files."""

from __future__ import annotations

import asyncio
import io
import json
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TextIO

from backfold.agents import search
from backfold.agents.folder import Files
from backfold.agents.tools import Parameter, Tool, ToolError
from backfold.core.counting import estimate
from backfold.core.text import head

_SEARCH_SECONDS = 20
_PIECE = 100_000  # characters that are held in memory; more than any page has
_LONGEST_ANSWER = 1 << 20  # bytes, of the search's hits in one file


class Workspace:
    def __init__(self, files: Files, output_tokens: int) -> None:
        self._files, self.root = files, files.root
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

    async def read_file(self, path: str, start_line: int = 1, start_column: int = 1) -> str:
        page = await asyncio.to_thread(self._read, path, max(start_line, 1), max(start_column, 1))
        return self._files.shown(page)

    async def list_directory(self, path: str = ".") -> str:
        names = await asyncio.to_thread(lambda: self._files.entries(self._files.name_of(path)))
        return self._page(names, lambda shown: f"[{len(names) - shown} more entries]") or "[Empty folder]"

    async def search(self, pattern: str, path: str = ".") -> str:
        """Searches in another process, since a pattern that backtracks cannot be interrupted here."""
        name = await asyncio.to_thread(self._files.name_of, path)
        job = json.dumps([pattern, name, self._files.sources(name), _SEARCH_SECONDS]).encode()
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-IS", search.__file__),
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            cwd=self.root,
            limit=_LONGEST_ANSWER,
        )
        try:
            hits = await asyncio.wait_for(self._hits(process, job), _SEARCH_SECONDS)
        except TimeoutError:
            raise ToolError("the search took too long: use a simpler pattern or a narrower path") from None
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()
        more = "[More matches: narrow the search]"
        cut = [more] if len(hits) >= search.MOST_HITS else []
        return self._page(hits[: search.MOST_HITS] + cut, lambda shown: more) or "[No match]"

    async def _hits(self, process: asyncio.subprocess.Process, job: bytes) -> list[str]:
        assert process.stdin and process.stdout and process.stderr
        process.stdin.write(job)
        process.stdin.close()
        hits: list[str] = []
        async for line in process.stdout:
            name, found = json.loads(line)
            if not await asyncio.to_thread(self._files.is_withheld, name):
                hits += [self._files.shown(f"{name}:{number}: {text}") for number, text in found]
            if len(hits) >= search.MOST_HITS:
                return hits
        problem = await process.stderr.read()
        if await process.wait():
            raise ToolError(problem.decode(errors="replace").strip()[-300:] or "the search was stopped")
        return hits

    def _read(self, path: str, number: int, column: int) -> str:
        kept: list[str] = []
        room = self._tokens
        file = self._files.open(self._files.name_of(path))
        with io.TextIOWrapper(file, encoding="utf-8", errors="replace", newline="\n") as text:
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
