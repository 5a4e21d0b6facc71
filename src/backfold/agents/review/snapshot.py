"""The files under a folder, as one side of the comparison has them."""

from __future__ import annotations

import io
import os
import posixpath
from contextlib import suppress
from typing import BinaryIO

from backfold.agents.folder import Folder, Source
from backfold.agents.review.comparison import INDEX, WORKING_TREE
from backfold.agents.review.git import git_fields, object_start
from backfold.agents.review.skipping import HEAD_BYTES, Skipping, masked
from backfold.agents.tools import ToolError

_LINK, _SUBMODULE = "120000", "160000"
_MOST_LINKS = 8
_LARGEST = 64 << 20  # bytes of one file that are held in memory


class Snapshot:
    """It holds only what git would commit: an ignored file is no part of a change, and often a secret."""

    def __init__(self, revision: str, skipping: Skipping, root: str = ".") -> None:
        self._disk = Folder(root)
        self.root, self._skipping = self._disk.root, skipping
        self._on_disk = revision == WORKING_TREE
        self._objects: dict[str, str | None] = {}
        self._links: set[str] = set()
        self._reasons: dict[str, str | None] = {}
        if self._on_disk:
            names = self._listed("ls-files", "-z", "--cached", "--others", "--exclude-standard")
            self._objects = {name: None for name in names if self._is_there(name)}
            return
        listing = ("ls-files", "-z", "--stage") if revision == INDEX else ("ls-tree", "-z", "-r", revision)
        for line in self._listed(*listing):
            facts, _, name = line.partition("\t")
            mode, second, third = facts.split()
            if mode != _SUBMODULE:
                self._objects[name] = second if revision == INDEX else third
            if mode == _LINK:
                self._links.add(name)

    def name_of(self, path: str) -> str:
        name = self._disk.name_of(path) if self._on_disk else self._followed(path)
        if name != "." and name not in self._objects and not self.sources(name):
            raise ToolError("the reviewed revision holds no such path in the working folder")
        return name

    def open(self, name: str) -> BinaryIO:
        if name not in self._objects:
            raise ToolError("that is not a regular file")
        if self.is_withheld(name):
            raise ToolError(f"that file is left out of the review ({self._reasons[name]})")
        if (id := self._objects[name]) is None:
            return self._disk.open(name)
        if len(data := object_start(id, _LARGEST + 1)) > _LARGEST:
            raise ToolError("that file is too large to read")
        return io.BytesIO(data)

    def entries(self, name: str) -> list[str]:
        if name in self._objects:
            raise ToolError("that is not a folder")
        start = "" if name == "." else f"{name}/"
        below = (each.removeprefix(start) for each in self._objects if each.startswith(start))
        return sorted({"".join(each.partition("/")[:2]) for each in below})

    def sources(self, name: str) -> list[Source]:
        start = "" if name == "." else f"{name}/"
        names = sorted(each for each in self._objects if each == name or each.startswith(start))
        return [(each, self._objects[each]) for each in names if each not in self._links]

    def is_withheld(self, name: str) -> bool:
        if name not in self._reasons:
            self.decide(name, self._skipping.reason(name, lambda: self.read(name, HEAD_BYTES)))
        return self._reasons[name] is not None

    def decide(self, name: str, reason: str | None) -> None:
        """Whether the tools withhold a file, and why."""
        self._reasons[name] = reason

    def shown(self, text: str) -> str:
        return masked(text)

    def read(self, name: str, most: int = _LARGEST) -> bytes:
        """For our own use, so withheld files too. Nothing if it cannot be read, or is a link on disk."""
        if id := self._objects.get(name):
            return object_start(id, most)
        with suppress(OSError, ToolError):
            if name in self._objects and self._disk.name_of(name) == name:
                with self._disk.open(name) as file:
                    return file.read(most)
        return b""

    def _listed(self, *arguments: str) -> list[str]:
        return git_fields(*arguments, folder=self.root)

    def _is_there(self, name: str) -> bool:
        path = os.path.join(self.root, name)
        return os.path.islink(path) or os.path.isfile(path)

    def _followed(self, path: str) -> str:
        name = posixpath.relpath(posixpath.join(self.root.as_posix(), path), self.root.as_posix())
        for _ in range(_MOST_LINKS):
            if name not in self._links:
                return name
            name = posixpath.normpath(posixpath.join(posixpath.dirname(name), os.fsdecode(self.read(name))))
        raise ToolError("that is a loop of links")
