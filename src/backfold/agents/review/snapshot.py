"""The files under a folder, as one side of the comparison has them."""

from __future__ import annotations

import io
import os
import posixpath
from collections.abc import Generator
from typing import BinaryIO

from backfold.agents.folder import Folder
from backfold.agents.review.comparison import INDEX, WORKING_TREE
from backfold.agents.review.git import git_fields, object_start, object_starts
from backfold.agents.review.skipping import Skipping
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
        self._decided: dict[str, str | None] = {}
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
        if name != "." and name not in self._objects and not self.names(name):
            raise ToolError("the reviewed revision holds no such path in the working folder")
        return name

    def open(self, name: str) -> BinaryIO:
        if name not in self._objects:
            raise ToolError("that is not a regular file")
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

    def names(self, name: str) -> list[str]:
        """This file, or the files in this folder, without the links that git holds."""
        start = "" if name == "." else f"{name}/"
        found = (each for each in self._objects if each == name or each.startswith(start))
        return sorted(each for each in found if each not in self._links)

    def contents(self, name: str, most: int) -> Generator[tuple[str, bytes], None, None]:
        names = self.names(name)
        if self._on_disk:
            yield from ((each, self._disk.start_of(each, most)) for each in names)
        else:
            ids = (self._objects[each] or "" for each in names)
            yield from zip(names, object_starts(ids, most), strict=True)

    def why_withheld(self, name: str, head: bytes) -> str | None:
        kind = self._decided[name] if name in self._decided else self._skipping.reason(name, head)
        return kind and f"that file is left out of the review ({kind})"

    def decide(self, name: str, kind: str | None) -> None:
        """Whether the tools withhold a changed file, which its name and its start alone do not tell."""
        self._decided[name] = kind

    def read(self, name: str, most: int = _LARGEST) -> bytes:
        """For our own use, so withheld files too. A link gives its target's path, as it does in git."""
        if id := self._objects.get(name):
            return object_start(id, most)
        if name not in self._objects:
            return b""
        if (self.root / name).is_symlink():
            return os.fsencode(os.readlink(self.root / name))
        return self._disk.start_of(name, most)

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
