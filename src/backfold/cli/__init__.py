"""The command line.

`main` gathers the commands. Each loads its feature only when it runs, so that `--help` starts quickly.
Standard output is wrapped here, so that a failed write is an error whichever command or library is writing.
"""

from __future__ import annotations

import errno
import io
import logging
import os
import sys
from typing import Any

import click

from backfold import __version__
from backfold.cli.agents import chat, review
from backfold.cli.compress import compress
from backfold.cli.exam import exam
from backfold.cli.inspect import inspect
from backfold.cli.install import install, plugin, uninstall
from backfold.cli.mcp import mcp
from backfold.cli.replay import replay
from backfold.cli.run import run
from backfold.cli.serve import serve
from backfold.cli.sessions import sessions


class _CheckedOutput(io.RawIOBase):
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
        if self._failed:  # Python flushes again as it exits, and would report the same error once more.
            return len(data)
        try:
            if self._stream is None:
                raise OSError(errno.EBADF, os.strerror(errno.EBADF))
            if (written := self._stream.write(data)) is None:
                raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
            return written
        except OSError as error:
            self._failed = True
            if isinstance(error, BrokenPipeError):  # A reader such as `head` has had enough.
                raise SystemExit(1) from None
            raise click.ClickException(f"standard output: {error.strerror}") from None


def _check_standard_output() -> None:
    """Wraps standard output. A character that its encoding lacks then becomes "?", and not an error."""
    old = sys.stdout
    if old is sys.__stdout__:
        # The buffer repeats a write that was only partly done, which `python -u` alone would not.
        checked = _CheckedOutput(old and getattr(old.buffer, "raw", old.buffer))
        encoding = old.encoding if old else "utf-8"
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(checked), encoding, "replace", line_buffering=True)


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        """The output is wrapped before any parsing, since help and usage errors are printed too."""
        _check_standard_output()
        return super().main(*args, **kwargs)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="backfold")
def main() -> None:
    """Keep long LLM agent conversations inside the context window."""
    logging.getLogger("backfold").addHandler(logging.NullHandler())  # Each command prints its own events.


for command in (
    chat,
    compress,
    exam,
    inspect,
    install,
    mcp,
    plugin,
    replay,
    review,
    run,
    serve,
    sessions,
    uninstall,
):
    main.add_command(command)
