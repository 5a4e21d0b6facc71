"""Tells the user of `run` what goes wrong, as it happens, on a terminal that is the program's."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from contextlib import suppress

import click

from backfold.cli.proxying import said
from backfold.text import printable

_MOST = 20  # different lines; more would drown the program's own output
# Save the cursor, write in reverse video from the top corner, and put the cursor back.
_OVERLAY = "\x1b7\x1b[H\x1b[0;7m{}\x1b[0m\x1b[K\x1b8"


class Notices(logging.Handler):
    """Each warning, and each kind of failed summary, is told once."""

    def __init__(self, lang: str) -> None:
        super().__init__(logging.INFO)
        self.lines: list[str] = []
        self.show: Callable[[str], None] = echo
        self._lang = lang
        self._told: set[object] = set()

    def emit(self, record: logging.LogRecord) -> None:
        event = getattr(record, "event", None)
        if record.levelno < logging.WARNING and not (event and event.degraded):
            return
        line = printable(said(record, self._lang) or record.getMessage())
        news = (event.kind, event.reason) if event else line
        if news not in self._told and len(self._told) < _MOST:
            self._told.add(news)
            self.lines.append(line)
            with suppress(OSError):  # the terminal may be gone
                self.show(line)


def echo(line: str) -> None:
    click.echo(f"backfold: {line}", err=True)


def overlay(line: str) -> None:
    """For a program that draws the whole screen, where a printed line would shift all that it drew."""
    sys.stderr.write(_OVERLAY.format(f" backfold: {line} "))
    sys.stderr.flush()
