"""The files that the tools may read: what any source of them provides, and the working folder."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Protocol

from backfold.agents.secrets.files import is_secret_file
from backfold.agents.tools import ToolError

_UNSEARCHED = frozenset(
    {".git", ".hg", ".svn", "node_modules", "__pycache__", ".mypy_cache", ".ruff_cache", ".pytest_cache"}
)


class Files(Protocol):
    """A name is relative to `root`, and comes from `name_of`. Any method may block."""

    root: Path

    def name_of(self, path: str) -> str:
        """Raises a `ToolError` unless the path leads to a file or folder under `root`."""

    def open(self, name: str) -> BinaryIO: ...

    def entries(self, name: str) -> list[str]:
        """What a folder holds, with a slash after each folder."""

    def contents(self, name: str, most: int) -> Generator[tuple[str, bytes], None, None]:
        """What a search reads: the name and the first bytes of this file, or of each one in this folder."""

    def why_withheld(self, name: str, head: bytes) -> str | None:
        """Why the model may see nothing of a file that starts with `head`."""


class Folder:
    def __init__(self, root: str = ".") -> None:
        self.root = Path(os.path.realpath(root))

    def name_of(self, path: str) -> str:
        try:
            # Resolving is strict, since the lenient way stops at a loop of links and leaves later ones.
            real = Path(os.path.realpath(self.root / path, strict=True))
        except (OSError, ValueError, RecursionError):
            real = None
        if real is None or not real.is_relative_to(self.root):
            raise ToolError("the working folder holds no such path, and nothing outside it is read")
        if ".git" in (part.lower() for part in real.relative_to(self.root).parts):
            raise ToolError("the .git folder is not read, since it can hold credentials")
        return real.relative_to(self.root).as_posix()

    def open(self, name: str) -> BinaryIO:
        if not (self.root / name).is_file():  # opening a pipe would block for good
            raise ToolError("that is not a regular file")
        return (self.root / name).open("rb")

    def entries(self, name: str) -> list[str]:
        with os.scandir(self.root / name) as entries:
            return sorted(entry.name + "/" * entry.is_dir(follow_symlinks=False) for entry in entries)

    def start_of(self, name: str, most: int) -> bytes:
        """Nothing if the file cannot be read, or if any part of its path is a link."""
        with suppress(OSError, ToolError):
            if self.name_of(name) == name:
                with self.open(name) as file:
                    return file.read(most)
        return b""

    def contents(self, name: str, most: int) -> Generator[tuple[str, bytes], None, None]:
        # A link leads either outside, or to a file that the search meets under its own name.
        return ((each, self.start_of(each, most)) for each in self._walk(name))

    def why_withheld(self, name: str, head: bytes) -> str | None:
        return "that file is withheld, since it likely holds secrets" if is_secret_file(name, head) else None

    def _walk(self, name: str) -> Iterator[str]:
        start = self.root / name
        if start.is_file():
            yield name
        for folder, folders, names in os.walk(start):
            if "pyvenv.cfg" in names and Path(folder) != start:
                folders.clear()
                continue
            folders[:] = sorted(set(folders) - _UNSEARCHED)
            for each in sorted(set(names) - _UNSEARCHED):
                yield Path(folder, each).relative_to(self.root).as_posix()
