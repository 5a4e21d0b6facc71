"""Standard output that says so when it cannot be written, whichever command or library is writing."""

from __future__ import annotations

import errno
import io
import os
import sys
from typing import Any

import click


class _Checked(io.RawIOBase):
    """Passes bytes on to the real stream, which is None if the shell has closed it."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._failed = False

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._stream is not None and bool(self._stream.isatty())

    def fileno(self) -> int:
        return super().fileno() if self._stream is None else int(self._stream.fileno())

    def write(self, data: Any) -> Any:
        if self._failed:  # Python flushes again as it exits, and would report the same error once more
            return len(data)
        try:
            if self._stream is None:
                raise OSError(errno.EBADF, os.strerror(errno.EBADF))
            if (written := self._stream.write(data)) is None:
                raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
            return written
        except OSError as error:
            self._failed = True
            if isinstance(error, BrokenPipeError):  # a reader such as `head` has had enough
                raise SystemExit(1) from None
            raise click.ClickException(f"standard output: {error.strerror}") from None


def check_standard_output() -> None:
    """Also makes a character that the terminal's encoding lacks a "?", and not an error."""
    old = sys.stdout
    if old is sys.__stdout__:
        # The buffer repeats a write that was only partly done, which `python -u` alone would not.
        checked = _Checked(old and getattr(old.buffer, "raw", old.buffer))
        encoding = old.encoding if old else "utf-8"
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(checked), encoding, "replace", line_buffering=True)
