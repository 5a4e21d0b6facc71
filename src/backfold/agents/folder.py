"""The files that the tools may read: what any source of them provides, and the working folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import BinaryIO, Protocol

from backfold.agents.tools import ToolError

Source = tuple[str, str | None]  # a file's name, and its git object unless it is on disk


class Files(Protocol):
    """A name is relative to `root`, and comes from `name_of`. Any method may block."""

    root: Path

    def name_of(self, path: str) -> str:
        """Raises a `ToolError` unless the path leads to a file or folder under `root`."""

    def open(self, name: str) -> BinaryIO: ...

    def entries(self, name: str) -> list[str]:
        """What a folder holds, with a slash after each folder."""

    def sources(self, name: str) -> list[Source] | None:
        """What a search reads. With None it walks the disk."""

    def is_withheld(self, name: str) -> bool: ...

    def shown(self, text: str) -> str:
        """Text from these files, as the model may see it."""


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

    def sources(self, name: str) -> list[Source] | None:
        return None

    def is_withheld(self, name: str) -> bool:
        return False

    def shown(self, text: str) -> str:
        return text
