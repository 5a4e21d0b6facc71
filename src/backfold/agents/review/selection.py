"""What a review's model may see.

`Skipping` names the files that are kept from it: likely secrets, and text that nobody wrote by hand. A
`Snapshot` gives the tools one revision's files, less those. `select` decides about each changed file.

A change cannot exempt itself. Its author chooses names, markers and attributes, so these count only where the
base revision had them already. Any other text is reviewed, or else leaves the review incomplete.
"""

from __future__ import annotations

import difflib
import io
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import BinaryIO

from pathspec import GitIgnoreSpec

from backfold.agents.display import AgentError
from backfold.agents.review.changes import UNTRACKED, Change, added_lines, masked_diff
from backfold.agents.review.git import INDEX, WORKING_TREE, git, git_fields, object_start, object_starts
from backfold.agents.secrets.files import HEAD_BYTES, is_named_as_text, is_secret_file
from backfold.agents.tools import Folder, ToolError
from backfold.files import decode

SKIPPED_BY_DEFAULT = ("secret", "lock", "minified", "generated")

_LOCKS = (
    *("*.lock", "*.lockb", "*.lockfile", "*-lock.json", "*-lock.yaml", "*.lock.json", "*.lock.hcl"),
    *("npm-shrinkwrap.json", "go.sum", "go.work.sum", "package.resolved", "pylock.toml", "pylock.*.toml"),
)
_MINIFIED = ("*.min.*js", "*.min.css", "*-min.js", "*.js.map", "*.mjs.map", "*.css.map", "*.ts.map")
_GENERATED = (
    *("*_pb2.py", "*_pb2.pyi", "*_pb2_grpc.py", "*.pb.go", "*.pb.cc", "*.pb.h", "*_pb.js", "*_pb.d.ts"),
    *("*.generated.*", "*.g.dart", "*.freezed.dart", "*.designer.cs", "*.tsbuildinfo", "zz_generated*.go"),
    *("node_modules/", "__generated__/", "__pycache__/"),
)
_MINIFIABLE = (".js", ".mjs", ".cjs", ".css")
_MINIFIED_LINE = 500  # bytes, on average
_HEADER_LINES = 5
_COMMENT = r"""^\s*(?://|/?\*|#|--|;|<!--|"{3})"""
_GENERATED_MARK = re.compile(
    rf"{_COMMENT}.{{0,200}}(?:@generated\b|<auto-?generated|generated\b.{{0,200}}\bdo not (?:edit|modify))",
    re.IGNORECASE,
)

_LINK, _SUBMODULE = "120000", "160000"  # git's modes
_MOST_LINKS = 8
_LARGEST = 64 << 20  # bytes of one file that are held in memory
_LARGEST_RECODED = 1 << 20  # bytes of a file whose diff is made here, since git calls it binary

_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1f\ufffd]")
_TEXT_SHARE = 0.9  # of a file's characters


class Skipping:
    """Globs are in the style of `.gitignore`. `exclude` wins over `include`, and that over the defaults."""

    def __init__(self, exclude: Sequence[str] = (), include: Sequence[str] = ()) -> None:
        self._exclude, self._include = _user_globs(exclude), _user_globs(include)
        defaults = {"lock": _LOCKS, "minified": _MINIFIED, "generated": _GENERATED}
        self._defaults = {kind: GitIgnoreSpec.from_lines(globs) for kind, globs in defaults.items()}
        self.generated: frozenset[str] = frozenset()  # the files that git's attributes mark as generated

    def reason(self, name: str, head: bytes = b"") -> str | None:
        """Why a file that starts with `head` is skipped: "excluded", one of `SKIPPED_BY_DEFAULT`, or None."""
        if self._exclude.match_file(name):
            return "excluded"
        if self._include.match_file(name):
            return None
        start = head.removeprefix(b"\xef\xbb\xbf")
        if is_secret_file(name, start):
            return "secret"
        for kind, globs in self._defaults.items():
            if globs.match_file(name.lower()):
                return kind
        if name.endswith(_MINIFIABLE) and len(start) > _MINIFIED_LINE * (start.count(b"\n") + 1):
            return "minified"
        header = start.decode(errors="replace").splitlines()[:_HEADER_LINES]
        if name in self.generated or any(map(_GENERATED_MARK.match, header)):
            return "generated"
        return None


def _is_installed(name: str) -> bool:
    """Whether a package manager put the file there, with thousands of others."""
    return "node_modules" in name.split("/")[:-1]


def _user_globs(globs: Sequence[str]) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(re.sub(r"\A\./", "/", glob) for glob in globs)
    except (ValueError, re.error) as error:
        raise AgentError("review.glob", detail=error) from None


class Snapshot:
    """The `Files` under a folder, as one side of the comparison has them.

    It holds only what git would commit: an ignored file is no part of a change, and is often a secret.
    """

    def __init__(self, revision: str, skipping: Skipping, root: str = ".") -> None:
        self._disk = Folder(root)
        self.root, self._skipping = self._disk.root, skipping
        self._on_disk = revision == WORKING_TREE
        self._objects: dict[str, str | None] = {}  # each file's id in git, or None if it is read from disk
        self._links: set[str] = set()
        self._decided: dict[str, str | None] = {}
        if self._on_disk:
            listed = git_fields(*UNTRACKED, "--cached", folder=self.root)
            self._objects = {name: None for name in listed if self._is_there(name)}
            return
        listing = ("ls-files", "-z", "--stage") if revision == INDEX else ("ls-tree", "-z", "-r", revision)
        for line in git_fields(*listing, folder=self.root):
            facts, _, name = line.partition("\t")
            mode, second, third = facts.split()  # The two commands put the id in different places.
            if mode != _SUBMODULE:
                self._objects[name] = second if revision == INDEX else third
            if mode == _LINK:
                self._links.add(name)

    def name_of(self, path: str) -> str:
        name = self._disk.name_of(path) if self._on_disk else self._without_links(path)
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
        steps = (each.partition("/") for each in below)
        return sorted({first + slash for first, slash, _ in steps})

    def names(self, name: str) -> list[str]:
        """This file, or the files in this folder, without the links that git holds."""
        start = "" if name == "." else f"{name}/"
        found = (each for each in self._objects if each == name or each.startswith(start))
        return sorted(each for each in found if each not in self._links)

    def contents(self, name: str, most: int) -> Iterator[tuple[str, bytes]]:
        names = self.names(name)
        if self._on_disk:
            yield from ((each, self._disk.start_of(each, most)) for each in names)
        else:
            ids = (self._objects[each] or "" for each in names)
            yield from zip(names, object_starts(ids, most), strict=True)

    def why_withheld(self, name: str, head: bytes) -> str | None:
        kind = self._decided[name] if name in self._decided else self._skipping.reason(name, head)
        return f"that file is left out of the review ({kind})" if kind else None

    def decide(self, name: str, kind: str | None) -> None:
        """Overrules `Skipping` for a changed file, whose past counts too. None lets the tools read it."""
        self._decided[name] = kind

    def read(self, name: str, most: int = _LARGEST) -> bytes:
        """Reads withheld files too, so it is not for tools. A link gives its target's path, as in git."""
        if id := self._objects.get(name):
            return object_start(id, most)
        if name not in self._objects:
            return b""
        if (self.root / name).is_symlink():
            return os.fsencode(os.readlink(self.root / name))
        return self._disk.start_of(name, most)

    def _is_there(self, name: str) -> bool:
        path = os.path.join(self.root, name)
        return os.path.islink(path) or os.path.isfile(path)

    def _without_links(self, path: str) -> str:
        name = posixpath.relpath(posixpath.join(self.root.as_posix(), path), self.root.as_posix())
        for _ in range(_MOST_LINKS):
            if name not in self._links:
                return name
            name = posixpath.normpath(posixpath.join(posixpath.dirname(name), os.fsdecode(self.read(name))))
        raise ToolError("that is a loop of links")


def text_of(data: bytes) -> str:
    """Only a byte order mark counts, or a zero byte could make a script's code unreadable to the model."""
    return decode(data, "replace", only_marks=True)


def marked_generated(names: Sequence[str], revision: str) -> frozenset[str]:
    """The names to which this revision gives GitHub's `linguist-generated` attribute."""
    given = "".join(f"{name}\0" for name in names).encode(errors="surrogateescape")
    with tempfile.TemporaryDirectory() as folder:  # Before 2.40, git reads attributes only from an index.
        index = os.path.join(folder, "index")
        without_side_effects = ("-c", "core.splitIndex=false", "-c", f"core.hooksPath={folder}")
        git(*without_side_effects, "read-tree", revision, index=index)
        asked = ("check-attr", "--cached", "-z", "--stdin", "linguist-generated")
        fields = git_fields(*asked, given=given, index=index)
    return frozenset(
        name for name, value in zip(fields[::3], fields[2::3], strict=True) if value in ("set", "true")
    )


def is_never_read(name: str, skipping: Skipping) -> bool:
    """Whether a new file's name alone keeps it from the model."""
    kind = skipping.reason(name)
    return kind == "excluded" or (kind is not None and _is_installed(name))


def select(change: Change, skipping: Skipping, old: Snapshot | None, new: Snapshot) -> Change:
    """The change as the model may see it, or with the reason why it may not."""
    old_name = change.old_path or change.path

    def sides(most: int) -> tuple[bytes, bytes]:
        before = old.read(old_name, most) if old and change.kind != "added" else b""
        after = new.read(change.path, most) if change.kind != "deleted" else b""
        return before, after

    old_head, new_head = sides(HEAD_BYTES)
    old_reason = None if change.kind == "added" else skipping.reason(old_name, old_head)
    new_reason = old_reason if change.kind == "deleted" else skipping.reason(change.path, new_head)
    if new_reason == "excluded":
        return _withheld(change, new, new_reason, is_exempt=True)
    if "secret" in (old_reason, new_reason):  # A secret that is moved stays one.
        lines = _added_to_secret_file(change, was_secret=old_reason == "secret", is_empty=not new_head)
        return replace(_withheld(change, new, "secret", is_exempt=not lines), secret_lines=lines)
    if change.hunks:  # A secret is a finding also in a file that the model will not see.
        change = masked_diff(change, *map(_readable, sides(_LARGEST)))
    if new_reason and old_reason and not change.old_path:
        return _withheld(change, new, new_reason, is_exempt=True)
    if new_reason and _is_installed(change.path):
        return _withheld(change, new, "installed", is_exempt=False)

    new.decide(change.path, None)
    if change.obstacle == "binary":
        if not any(_is_text(name, head) for name, head in ((old_name, old_head), (change.path, new_head))):
            return replace(change, is_exempt=True)
        change = _as_text(change, *sides(_LARGEST_RECODED + 1))
    return replace(change, is_exempt=change.obstacle == "no_text")


def _withheld(change: Change, new: Snapshot, reason: str, *, is_exempt: bool) -> Change:
    new.decide(change.path, reason)
    return replace(change, hunks="", obstacle=reason, is_exempt=is_exempt)


def _added_to_secret_file(change: Change, *, was_secret: bool, is_empty: bool) -> tuple[int, ...]:
    """The first line that the change adds, if it adds any."""
    if change.hunks and was_secret:
        return tuple(added_lines(change.hunks)[:1])
    is_unchanged = was_secret and change.obstacle == "no_text"
    is_gone = change.kind == "deleted" or (is_empty and change.obstacle != "unreadable")
    return () if is_unchanged or is_gone else (1,)


def _is_text(name: str, head: bytes) -> bool:
    """Git calls text binary if it is UTF-16, has the `-diff` attribute, or has one zero byte in a comment."""
    if not head:
        return False
    if b"\0" not in head or head.startswith(b"#!") or is_named_as_text(name):
        return True
    text = text_of(head)
    return len(_NOT_TEXT.sub("", text)) >= _TEXT_SHARE * len(text)


def _readable(data: bytes) -> str:
    return text_of(data).replace("\0", "")


def _as_text(change: Change, old: bytes, new: bytes) -> Change:
    """Makes the diff of a text file that git calls binary."""
    if max(len(old), len(new)) > _LARGEST_RECODED:
        return replace(change, obstacle="too_large")
    before, after = _readable(old), _readable(new)
    lines = [text.removesuffix("\n").split("\n") if text else [] for text in (before, after)]
    hunks = "\n".join(list(difflib.unified_diff(lines[0], lines[1], lineterm=""))[2:])
    return masked_diff(replace(change, hunks=hunks, obstacle=None if hunks else "no_text"), before, after)
