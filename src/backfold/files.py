"""Turning a file's bytes into text, and writing files that only their owner can read."""

from __future__ import annotations

import atexit
import codecs
import errno
import os
import re
import shutil
import stat
import tempfile
from contextlib import suppress

from backfold.errors import InvalidRequestError

_PRIVATE = 0o600
_MOST_LINKS = 40  # Linux follows no longer chain of symbolic links
# No documented call of the standard library tells UTF-8, UTF-16 and UTF-32 apart by their byte order marks.
_MARKED = (
    (rb"\xff\xfe\0\0|\0\0\xfe\xff", "utf-32"),
    (rb"\xff\xfe|\xfe\xff", "utf-16"),
)
# With no mark, the zero bytes of a first character that is ASCII show the encoding (RFC 4627, section 3).
_UNMARKED = (
    (rb"\0\0", "utf-32-be"),
    (rb"\0", "utf-16-be"),
    (rb"(?s).\0\0\0", "utf-32-le"),
    (rb"(?s).\0", "utf-16-le"),
)


def decode(data: bytes | bytearray, errors: str = "surrogatepass", *, only_marks: bool = False) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32. A last character that is cut off is left out."""
    known = _MARKED if only_marks else _MARKED + _UNMARKED
    encoding = next((name for start, name in known if re.match(start, data)), "utf-8-sig")
    try:
        return codecs.getincrementaldecoder(encoding)(errors).decode(data)
    except UnicodeDecodeError as error:
        line, name = error.object.count(b"\n", 0, error.start) + 1, encoding.removesuffix("-sig").upper()
        raise InvalidRequestError(f"line {line}: not {name} text; save it as UTF-8") from None


def write_private(path: str | os.PathLike[str], data: bytes) -> None:
    """Replaces the file whole, or raises `OSError` and leaves it as it was.

    A symbolic link is followed. A pipe, a device or a name such as /dev/stdout is simply written to.
    """
    descriptor = _descriptor_named(os.fspath(path))
    if descriptor is not None:
        # The shell may have opened a file for us, perhaps to append to it, so it must not be replaced.
        with open(descriptor, "wb", closefd=False) as file:
            file.write(data)
    elif os.path.isfile(path):
        if not os.access(path, os.W_OK):  # a rename would ignore that the file is write-protected
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
        _replace(os.path.realpath(path), data, stat.S_IMODE(os.stat(path).st_mode) & _PRIVATE)
    elif os.path.exists(path) or not os.path.basename(path):  # `open` gives the right error for a folder
        with open(path, "wb") as file:
            file.write(data)
    else:
        _replace(os.path.realpath(path), data, _PRIVATE)


def create_private(path: str | os.PathLike[str]) -> None:
    """Makes an empty file if there is none, for a log or a database that is then written bit by bit."""
    # A file that exists is never opened here: closing any descriptor drops this process's locks on it.
    if not os.path.exists(path):
        with suppress(FileExistsError):
            os.close(os.open(os.path.realpath(path), os.O_CREAT | os.O_EXCL, _PRIVATE))


def private_file(content: bytes, name: str) -> str:
    """The path of a new file that lasts until this process ends. Unlike a command line, it is private."""
    folder = tempfile.mkdtemp(prefix="backfold-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = os.path.join(folder, name)
    write_private(path, content)
    return path


def _replace(path: str, data: bytes, mode: int) -> None:
    descriptor, draft = tempfile.mkstemp(dir=os.path.dirname(path), prefix=".backfold-")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)  # some file systems report a full disk only now
        if mode != _PRIVATE:
            os.chmod(draft, mode)
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise


def _descriptor_named(path: str) -> int | None:
    """The open descriptor that the path stands for: 3 for /dev/fd/3, and 1 for /dev/stdout."""
    for _ in range(_MOST_LINKS):
        folder, name = os.path.split(path)
        if name.isdecimal() and os.path.realpath(folder) == os.path.realpath("/dev/fd"):
            return int(name)
        if not os.path.islink(path):
            return None
        path = os.path.join(folder, os.readlink(path))
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
