"""Claude Code's status line. It is kept in a file, so that showing it starts no Python and asks no server."""

from __future__ import annotations

import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from backfold.clients import compaction
from backfold.clients.wiring.base import private_file
from backfold.core.folding import Failure
from backfold.phrases import phrase
from backfold.providers.plain import Json

if TYPE_CHECKING:
    from backfold.core.feedback import Sent
    from backfold.relay.pipeline import Relay
    from backfold.session.driver import Driver

_REFRESH = 0.5  # seconds
_NOTICE_SECONDS = 120


class StatusLine:
    def __init__(self, relay: Relay, page: str, lang: str) -> None:
        self._relay, self._page, self._lang = relay, page, lang
        self._file = Path(private_file(b"", "status"))
        self._fill = phrase("line.ready", lang)
        self._notices: list[tuple[float, str]] = []
        self._driver: Driver | None = None
        self._written = ""
        self.command = f"cat {shlex.quote(self._file.as_posix())}"

    def sent(self, headers: compaction.Headers, body: Json, view: Sent | None, driver: Driver | None) -> None:
        """Only the agent's own turns count: not a subagent's, nor a request for a title."""
        if not body.get("tools") or compaction.is_subagent(headers):
            return
        self._driver = driver
        if view is None:
            self._fill = phrase("line.passing", self._lang)
            return
        full = view.layout.limits.full_tokens
        self._fill = phrase("line.fill", self._lang, percent=100 * view.tokens // full, tokens=_short(full))

    def notice(self, line: str) -> None:
        self._notices = [*self._notices[-1:], (self._relay.now() + _NOTICE_SECONDS, line)]

    def text(self) -> str:
        relay, lang, now = self._relay, self._lang, self._relay.now()
        totals, state = relay.totals, self._driver.state if self._driver else None
        parts = [self._fill, phrase("line.folds", lang, count=totals["compressed"])]
        if state and (job := state.job) and not isinstance(job.outcome, Failure):
            parts.append(phrase("state.started" if job.outcome is None else "line.summary_ready", lang))
        if state and state.learned.breaker.is_open(now):
            parts.append(phrase("state.degraded", lang))
        if (saved := totals["original_tokens"] - totals["sent_tokens"]) > 0:
            parts.append(phrase("line.saved", lang, tokens=_short(saved)))
        name = f"backfold {phrase('command.shadow', lang)}" if relay.settings.shadow else "backfold:"
        notices = (line for until, line in self._notices if now < until)
        return "\n".join([f"{name} {' · '.join(parts)}", self._page, *notices])

    def refresh(self) -> None:
        if (text := self.text()) != self._written:
            draft = self._file.with_suffix(".new")
            with suppress(OSError):  # on Windows, while it is being read
                draft.write_bytes(text.encode())
                draft.replace(self._file)
                self._written = text

    @contextmanager
    def shown(self) -> Iterator[None]:
        done = threading.Event()

        def keep_fresh() -> None:
            while not done.wait(_REFRESH):
                self.refresh()

        self._relay.on_sent = self.sent
        self.refresh()
        thread = threading.Thread(target=keep_fresh, name="backfold-status", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def _short(tokens: int) -> str:
    if tokens >= 999_500:
        return f"{tokens / 1e6:.1f}M"
    return f"{tokens / 1e3:.0f}k" if tokens >= 1_000 else str(tokens)
