"""What the user of `backfold run` sees while the terminal is the program's: notices, and a status line.

`NoticeHandler` picks what is worth telling from the log. `shown_during` decides where that is shown.
"""

from __future__ import annotations

import logging
import os
import shlex
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from backfold import clients
from backfold.cli.proxying import said
from backfold.clients import launching
from backfold.clients.client import Headers
from backfold.core import handover
from backfold.core.folding import Failure
from backfold.files import private_file, write_private
from backfold.phrases import phrase
from backfold.providers.plain import Json
from backfold.text import printable
from backfold.watch.baseline import short, verdict

if TYPE_CHECKING:
    from backfold.clients.launching import Wiring
    from backfold.core.feedback import Sent
    from backfold.relay.pipeline import Relay
    from backfold.session.driver import Driver


_REFRESH = 0.5  # seconds
_NOTICE_SECONDS = 120
_MOST = 20  # different lines; more would drown the program's own output
# Save the cursor, write in reverse video from the top corner, and put the cursor back.
_OVERLAY = "\x1b7\x1b[H\x1b[0;7m{}\x1b[0m\x1b[K\x1b8"


class NoticeHandler(logging.Handler):
    """Tells each warning, and each kind of failed summary, once."""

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
    """Writes over the top row, since a printed line would shift all that a full-screen program has drawn."""
    sys.stderr.write(_OVERLAY.format(f" backfold: {line} "))
    sys.stderr.flush()


class StatusLine:
    """The line is kept in a file, so that a client can show it without starting Python or asking a server."""

    def __init__(self, relay: Relay, page: str, lang: str) -> None:
        self._relay, self._page, self._lang = relay, page, lang
        self._file = Path(private_file(b"", "status"))
        self._fill = phrase("line.ready", lang)
        self._notices: list[tuple[float, str]] = []
        self._driver: Driver | None = None
        self._written = ""
        self._session = ""  # of the agent's last turn
        # The client tells the command which conversation is on the screen. No request shows a `/clear`.
        self._input, self._told = self._file.with_name("input"), Json()
        files = (shlex.quote(file.as_posix()) for file in (self._input, self._file))
        self.command = "[ -t 0 ] || cat > {}; cat {}".format(*files)
        relay.on_sent = self.sent

    def sent(self, headers: Headers, body: Json, view: Sent | None, driver: Driver | None) -> None:
        """Only the agent's own turns count: not a subagent's, nor a request for a title."""
        if not body.get("tools") or clients.is_subagent(headers):
            return
        self._driver, self._session = driver, clients.session_of(headers)
        if view is None:
            self._fill = phrase("line.passing", self._lang)
        elif handover.is_asked_for(view.layout.transcript):
            self._fill = phrase("line.ready", self._lang)
        else:
            full = view.layout.limits.full_tokens
            self._fill = phrase(
                "line.fill", self._lang, percent=100 * view.tokens // full, tokens=short(full)
            )

    def session(self) -> str:
        """The id of the conversation on the screen if that can be resumed, or else of the last turn's."""
        shown = self._on_screen()
        return (
            shown
            if shown and os.path.isfile(launching.text(self._told, "transcript_path"))
            else self._session
        )

    def _on_screen(self) -> str:
        self._told = launching.parsed(launching.read(self._input)) or self._told  # It may be half written.
        return launching.text(self._told, "session_id")

    def notice(self, line: str) -> None:
        self._notices = [*self._notices[-1:], (self._relay.now() + _NOTICE_SECONDS, line)]

    def text(self) -> str:
        relay, lang, now = self._relay, self._lang, self._relay.now()
        is_left = self._session and self._on_screen() not in ("", self._session)
        state = self._driver.state if self._driver and not is_left else None
        fill = phrase("line.ready", lang) if is_left else self._fill
        parts = [fill, phrase("line.folds", lang, count=relay.totals["compressed"])]
        if any(driver.is_waited_for for driver in relay.pool.drivers()):
            parts.append(phrase("state.waiting", lang))
        elif state and (job := state.job) and not isinstance(job.outcome, Failure):
            parts.append(phrase("state.started" if job.outcome is None else "line.summary_ready", lang))
        if is_paused := state and state.learned.breaker.is_open(now):
            parts.append(phrase("state.degraded", lang))
        if relay.tokens.saved or relay.tokens.unfit:
            parts.append(verdict(relay.tokens, relay.compacting, lang))
        name = f"backfold {phrase('command.shadow', lang)}" if relay.settings.shadow else "backfold:"
        notices = [line for until, line in self._notices if now < until]
        if is_paused and (cure := phrase("notice.summaries_refused", lang)) not in notices:
            notices.insert(0, cure)
        return "\n".join([f"{name} {' · '.join(parts)}", self._page, *notices])

    def refresh(self) -> None:
        if (text := self.text()) != self._written:
            with suppress(OSError):  # Windows does not replace a file while it is being read
                write_private(self._file, text.encode())
                self._written = text

    @contextmanager
    def shown(self) -> Iterator[None]:
        done = threading.Event()

        def keep_fresh() -> None:
            while not done.wait(_REFRESH):
                self.refresh()

        self.refresh()
        thread = threading.Thread(target=keep_fresh, name="backfold-status", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


@contextmanager
def shown_during(wiring: Wiring, status: StatusLine | None, told: NoticeHandler) -> Iterator[None]:
    """While a program draws the terminal, notices go to its status line, or else over its top row."""
    if not (status and wiring.full_screen and (wiring.has_status_line or sys.stderr.isatty())):
        yield
        return
    told.show = status.notice if wiring.has_status_line else overlay
    for line in told.lines:  # the program may wipe what was printed
        status.notice(line)
    with status.shown() if wiring.has_status_line else nullcontext():
        yield
    told.show = echo
    for line in told.lines:
        echo(line)
