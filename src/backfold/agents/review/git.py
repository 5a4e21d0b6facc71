"""Calling git."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path

from backfold.agents.errors import AgentError
from backfold.text import one_line

# The user's settings must not change what a patch looks like.
_SETTINGS = ("-c", "diff.suppressBlankEmpty=false", "-c", "diff.relative=false")
_GIT = ("git", "--no-optional-locks", "--literal-pathspecs", *_SETTINGS)


def git(
    *arguments: str,
    accept: Sequence[int] = (0,),
    given: bytes = b"",
    folder: Path | None = None,
    index: str | None = None,
) -> bytes:
    """`index` is a file to use in place of the repository's own index."""
    environment = os.environ | {"LC_ALL": "C"}  # its errors are recognised by their words
    if index:
        environment["GIT_INDEX_FILE"] = index
    try:
        done = subprocess.run(
            [*_GIT, *arguments], capture_output=True, input=given, cwd=folder, env=environment, check=False
        )
    except FileNotFoundError:
        raise AgentError("review.no_git") from None
    if done.returncode not in accept:
        if b"not a git repository" in done.stderr:
            raise AgentError("review.no_repository")
        raise AgentError("review.git", detail=one_line(os.fsdecode(done.stderr), 500))
    return done.stdout


def git_line(*arguments: str) -> str:
    return os.fsdecode(git(*arguments)).removesuffix("\n")


def git_fields(
    *arguments: str, given: bytes = b"", folder: Path | None = None, index: str | None = None
) -> list[str]:
    """The output of a command that was given `-z`."""
    return os.fsdecode(git(*arguments, given=given, folder=folder, index=index)).split("\0")[:-1]


def repository_prefix() -> str:
    """The working folder's own path within the repository."""
    return git_line("rev-parse", "--show-prefix")


def object_start(id: str, most: int) -> bytes:
    """At most so many bytes of a file that git holds, which is never read whole to get them."""
    pipe = subprocess.PIPE
    with subprocess.Popen([*_GIT, "cat-file", "blob", id], stdout=pipe, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        data = process.stdout.read(most)
        if len(data) < most and process.wait():
            raise AgentError("review.git", detail=f"cannot read the object {id}")
        return data


def object_starts(ids: Iterable[str], most: int) -> Generator[bytes, None, None]:
    """`object_start` for many objects, from one process. An object that git lacks gives nothing."""
    pipe = subprocess.PIPE
    with subprocess.Popen([*_GIT, "cat-file", "--batch"], stdin=pipe, stdout=pipe) as process:
        assert process.stdin and process.stdout
        for id in ids:
            process.stdin.write(f"{id}\n".encode())
            process.stdin.flush()
            size = process.stdout.readline().rpartition(b" ")[2].strip()
            if not size.isdigit():
                yield b""
                continue
            data = process.stdout.read(min(int(size), most))
            end = int(size) + 1  # with the newline after it
            for at in range(len(data), end, most):
                process.stdout.read(min(end - at, most))
            yield data
