"""Random tokens, and keeping one in a private file so that it outlasts the process."""

from __future__ import annotations

import errno
import os
import re
import secrets
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Token(NamedTuple):
    text: str
    file: Path | None = None  # where it should be kept
    problem: str = ""  # why it is not


def new_token() -> str:
    return secrets.token_hex(12)


def lasting_token(name: str, *, keep: bool) -> Token:
    """Without `keep` it lasts only for this process, since a store in memory promises to write nothing."""
    if not keep:
        return Token(new_token())
    file = token_file(name)
    try:
        return Token(kept_token(file), file)
    except OSError as error:
        return Token(new_token(), file, error.strerror or str(error))


def token_file(name: str) -> Path:
    from platformdirs import user_data_path

    return user_data_path("backfold", appauthor=False).absolute() / name


def kept_token(file: Path) -> str:
    """The token in the file, which is made if there is none. Raises `OSError` if it cannot be trusted."""
    if not file.exists():
        _create(file)
    status = file.stat()
    if sys.platform != "win32" and (status.st_uid != os.geteuid() or status.st_mode & 0o077):
        raise OSError(errno.EPERM, "other accounts have access to it")
    token = file.read_bytes().strip() if file.is_file() else b""
    if not re.fullmatch(rb"[\w.~-]{16,}", token):
        raise OSError(errno.EINVAL, "it holds no token")
    return token.decode()


def _create(file: Path) -> None:
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", encoding="ascii", dir=file.parent, prefix=".backfold-") as draft:
        draft.write(f"{new_token()}\n")
        draft.flush()
        os.fsync(draft.fileno())
        # Unlike a rename, a link replaces nothing. So proxies that start at once all read the first token.
        with suppress(FileExistsError):
            os.link(draft.name, file)
