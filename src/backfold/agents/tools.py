"""The tools that a model can call.

`run_call` checks a call's arguments and runs its `Tool`. `Workspace` has the three tools that read a project,
and masks a file's text before it pages or searches it. It gets the text from `Files`: the working `Folder` in
a chat, or the reviewed revision in a review.
"""

from __future__ import annotations

import asyncio
import io
import json
import os
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol, TextIO

from backfold import Session
from backfold.agents import search
from backfold.agents.secrets.files import HEAD_BYTES, is_secret_file
from backfold.agents.secrets.masking import masked
from backfold.providers.plain import Json
from backfold.providers.replies import ToolCall
from backfold.text import head
from backfold.transcript.counting import estimate

_UNSEARCHED = frozenset(
    {".git", ".hg", ".svn", "node_modules", "__pycache__", ".mypy_cache", ".ruff_cache", ".pytest_cache"}
)
_SEARCH_SECONDS = 20
_SEARCHED_BYTES = 8 << 20  # of each file
_LONGEST_ANSWER = 8 << 20  # bytes, of the search's hits in one batch
_BLOCK = 1 << 20  # characters that are read and masked at once
_OVERLAP = 300  # lines that are masked again with the next block, since a secret may span both
_LONGEST_PAGE = 100_000  # characters, which is more than any page holds


class ToolError(Exception):
    """The model made a mistake in a call. It gets the message as the call's result."""


@dataclass(frozen=True)
class Parameter:
    description: str
    type: type[str | int] = str
    required: bool = True
    choices: tuple[str, ...] = ()

    @property
    def schema(self) -> Json:
        schema: Json = {"type": "integer" if self.type is int else "string", "description": self.description}
        if self.choices:
            schema["enum"] = list(self.choices)
        return schema

    def read(self, name: str, value: object) -> object:
        if self.type is int and isinstance(value, str | float):  # Models also write 3 as "3" or as 3.0.
            digits = str(value).removesuffix(".0")
            if digits.isdecimal():
                value = int(digits[:18])
        if type(value) is not self.type:
            raise ToolError(f"{name} must be {'a whole number' if self.type is int else 'a string'}")
        return value


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Parameter]
    run: Callable[..., Awaitable[str]]

    @property
    def schema(self) -> Json:
        properties = {name: one.schema for name, one in self.parameters.items()}
        required = [name for name, one in self.parameters.items() if one.required]
        return {"type": "object", "properties": properties, "required": required}


async def run_call(call: ToolCall, tools: Sequence[Tool], session: Session) -> str:
    try:
        if call.name == "recall":
            if not isinstance(query := call.arguments.get("query"), str):
                raise ToolError("query must be a string")
            return await session.arecall(query)
        tool = next((tool for tool in tools if tool.name == call.name), None)
        if tool is None:
            raise ToolError(f"there is no tool named {call.name!r:.100}")
        arguments = {
            name: parameter.read(name, call.arguments.get(name))
            for name, parameter in tool.parameters.items()
            if parameter.required or call.arguments.get(name) is not None
        }
        return await tool.run(**arguments)
    except ToolError as error:
        return f"Error: {error}."
    except OSError as error:
        return f"Error: {error.strerror}."


class Files(Protocol):
    """What the tools may read. A name comes from `name_of`, and is relative to `root`. Calls may block."""

    root: Path

    def name_of(self, path: str) -> str:
        """Raises a `ToolError` unless the path leads to a file or folder under `root`."""

    def open(self, name: str) -> BinaryIO: ...

    def entries(self, name: str) -> list[str]:
        """What a folder holds, with a slash after each folder."""

    def contents(self, name: str, most: int) -> Iterator[tuple[str, bytes]]:
        """What a search reads: the name and the first bytes of this file, or of each one in this folder."""

    def why_withheld(self, name: str, head: bytes) -> str | None:
        """Why the model may see nothing of a file that starts with `head`."""


class Folder:
    """The `Files` of a folder on disk."""

    def __init__(self, root: str = ".") -> None:
        self.root = Path(os.path.realpath(root))

    def name_of(self, path: str) -> str:
        try:
            # Without `strict`, a loop of links would leave the later links in the path unresolved.
            real = Path(os.path.realpath(self.root / path, strict=True))
        except (OSError, ValueError, RecursionError):
            real = None
        if real is None or not real.is_relative_to(self.root):
            raise ToolError("the working folder holds no such path, and nothing outside it is read")
        if ".git" in (part.lower() for part in real.relative_to(self.root).parts):
            raise ToolError("the .git folder is not read, since it can hold credentials")
        return real.relative_to(self.root).as_posix()

    def open(self, name: str) -> BinaryIO:
        if not (self.root / name).is_file():  # Opening a pipe would block for good.
            raise ToolError("that is not a regular file")
        return (self.root / name).open("rb")

    def entries(self, name: str) -> list[str]:
        with os.scandir(self.root / name) as entries:
            return sorted(
                f"{one.name}/" if one.is_dir(follow_symlinks=False) else one.name for one in entries
            )

    def start_of(self, name: str, most: int) -> bytes:
        """A file's first bytes. There are none if it cannot be read, or if its path goes through a link."""
        with suppress(OSError, ToolError):
            if self.name_of(name) == name:
                with self.open(name) as file:
                    return file.read(most)
        return b""

    def contents(self, name: str, most: int) -> Iterator[tuple[str, bytes]]:
        # Links are skipped: each leads outside, or to a file that the search meets under its own name.
        return ((each, self.start_of(each, most)) for each in self._walk(name))

    def why_withheld(self, name: str, head: bytes) -> str | None:
        return "that file is withheld, since it likely holds secrets" if is_secret_file(name, head) else None

    def _walk(self, name: str) -> Iterator[str]:
        start = self.root / name
        if start.is_file():
            yield name
        for folder, folders, names in os.walk(start):
            if "pyvenv.cfg" in names and Path(folder) != start:  # It is a virtual environment.
                folders.clear()
                continue
            folders[:] = sorted(set(folders) - _UNSEARCHED)
            for each in sorted(set(names) - _UNSEARCHED):
                yield Path(folder, each).relative_to(self.root).as_posix()


class Workspace:
    def __init__(self, files: Files, output_tokens: int, without_key: Callable[[str], str] = str) -> None:
        """`without_key` blanks out the model's own key, which need not look like a secret."""
        self._files, self.root = files, files.root
        self._tokens = max(200, min(10_000, output_tokens))
        self._without_key = without_key

    def tools(self) -> list[Tool]:
        start = Parameter("Default: 1.", int, required=False)
        file = Parameter("Relative to the working folder.")
        read = {"path": file, "start_line": start, "start_column": start}
        where = {"path": Parameter("Default: the working folder.", required=False)}
        find = {"pattern": Parameter("A Python regular expression.")} | where
        return [
            Tool("read_file", "Read a text file.", read, self.read_file),
            Tool("search_file_content", "Find matching lines.", find, self.search),
            Tool("list_directory", "List a folder.", where, self.list_directory),
        ]

    async def read_file(self, path: str, start_line: int = 1, start_column: int = 1) -> str:
        return await asyncio.to_thread(self._read, path, max(start_line, 1), max(start_column, 1))

    async def list_directory(self, path: str = ".") -> str:
        names = await asyncio.to_thread(lambda: self._files.entries(self._files.name_of(path)))
        page = self._page(map(self._shown, names), lambda shown: f"[{len(names) - shown} more entries]")
        return page or "[Empty folder]"

    async def search(self, pattern: str, path: str = ".") -> str:
        """Searches in another process, since a pattern that backtracks cannot be interrupted here."""
        name = await asyncio.to_thread(self._files.name_of, path)
        if await asyncio.to_thread(self._why_link_is_withheld, path, name):
            return "[No match]"
        command, pipe = (sys.executable, "-IS", search.__file__), asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=pipe, limit=_LONGEST_ANSWER
        )
        cut: list[str] = []
        try:
            hits = await asyncio.wait_for(self._hits(process, pattern, name, cut), _SEARCH_SECONDS)
        except TimeoutError:
            raise ToolError("the search took too long: use a simpler pattern or a narrower path") from None
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()
        more = "[More matches: narrow the search]"
        if len(hits) >= search.MOST_HITS:
            hits = [*hits[: search.MOST_HITS], more]
        notes = [
            f"[Only the first {_SEARCHED_BYTES >> 20} MB of {self._shown(one)} were searched]" for one in cut
        ]
        return self._page([*(hits or ["[No match]"]), *notes], lambda shown: more)

    def _shown(self, text: str, name: str = "") -> str:
        return self._without_key(masked(text, name))

    def _why_link_is_withheld(self, path: str, name: str) -> str | None:
        """A link that is named like a secret file is withheld, whatever its target is called."""
        written = os.path.relpath(self.root / path, self.root).replace(os.sep, "/")
        return None if written == name else self._files.why_withheld(written, b"")

    async def _hits(
        self, process: asyncio.subprocess.Process, pattern: str, name: str, cut: list[str]
    ) -> list[str]:
        assert process.stdin and process.stdout and process.stderr
        process.stdin.write(f"{json.dumps([pattern, _SEARCH_SECONDS])}\n".encode())
        hits: list[str] = []
        batches = self._batches(name, cut)
        while len(hits) < search.MOST_HITS and (batch := await asyncio.to_thread(next, batches, None)):
            process.stdin.write(f"{batch}\n".encode())
            if not (answer := await process.stdout.readline()):
                problem = (await process.stderr.read()).decode(errors="replace")
                raise ToolError(problem.strip()[-300:] or "the search was stopped")
            hits += [f"{self._shown(file)}:{number}: {text}" for file, number, text in json.loads(answer)]
        return hits

    def _batches(self, name: str, cut: list[str]) -> Iterator[str]:
        """The masked files, as input for `search.py`. Batches are small, so a search can stop soon.

        The names of files that are too long to be searched whole are added to `cut`.
        """
        texts, size = {}, 0
        for each, data in self._files.contents(name, _SEARCHED_BYTES):
            size += len(data) + HEAD_BYTES
            start = data[:HEAD_BYTES]
            if data and b"\0" not in start and not self._files.why_withheld(each, start):
                if len(data) == _SEARCHED_BYTES:  # A secret that was cut in two might not be recognised.
                    data = data.rpartition(b"\n")[0] or data.rpartition(b" ")[0]
                    cut.append(each)
                texts[each] = self._shown(data.decode(errors="replace"), each)
            if size >= _BLOCK:
                yield json.dumps(texts)
                texts, size = {}, 0
        yield json.dumps(texts)

    def _read(self, path: str, number: int, column: int) -> str:
        name = self._files.name_of(path)
        with self._files.open(name) as file:
            start = file.read(HEAD_BYTES)
            if reason := self._files.why_withheld(name, start) or self._why_link_is_withheld(path, name):
                raise ToolError(reason)
            if b"\0" in start:
                raise ToolError("that is a binary file")
            file.seek(0)
            text = io.TextIOWrapper(file, encoding="utf-8", errors="replace", newline="\n")
            return self._numbered(self._lines(text, name, number), number, column)

    def _lines(self, text: TextIO, name: str, first: int) -> Iterator[str]:
        """The masked lines from number `first` on. A long file is not read whole to get them."""
        earlier: list[str] = []
        unwanted = first - 1
        while block := text.readlines(_BLOCK):
            if unwanted < len(block):
                lines = self._shown("".join(earlier + block), name).split("\n")
                yield from lines[len(earlier) + unwanted : len(earlier) + len(block)]
            earlier, unwanted = block[-_OVERLAP:], max(0, unwanted - len(block))

    def _numbered(self, lines: Iterable[str], number: int, column: int) -> str:
        """One page of a file, which says where the next starts. Only a page's first line is ever cut."""
        kept: list[str] = []
        room = self._tokens
        for line in lines:
            if not kept:
                if column - 1 > len(line):
                    raise ToolError("start_column is past the end of that line")
                line = line[column - 1 :]
            line = line[:_LONGEST_PAGE].rstrip("\r")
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
        """The lines that fit in one output. If some do not, `more(the number shown)` ends it."""
        kept: list[str] = []
        room = self._tokens
        for line in lines:
            short = head(line, self._tokens // 2, estimate)
            room -= estimate(short) + 1
            if room < 0:
                return "\n".join([*kept, more(len(kept))])
            kept.append(line if short == line else f"{short} [rest of line left out]")
        return "\n".join(kept)
