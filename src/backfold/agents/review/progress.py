"""Each file's round, context use and compression state, on standard error."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from backfold.agents.display import gauge, inert_line
from backfold.agents.review.reviewer import FileReview
from backfold.phrases import phrase


class Progress:
    """A table in a terminal. In a log, a line whenever a file's state changes."""

    def __init__(self, total: int, lang: str) -> None:
        self._total, self._lang = total, lang
        self._console = Console(stderr=True)
        self._live = sys.stderr.isatty() and self._console.is_interactive
        self._states: dict[FileReview, str] = {}

    @contextmanager
    def shown(self) -> Iterator[None]:
        if not self._live:
            yield
            return
        with Live(console=self._console, get_renderable=self._table, transient=True):
            yield

    def update(self, review: FileReview) -> None:
        state, before = self._state(review), self._states.get(review)
        self._states[review] = state
        # Nothing is printed before a file's first answer, so that a server's failure stands alone.
        if not self._live and state != before and (review.rounds > 1 or review.status != "running"):
            print("  ".join(filter(None, self._cells(review))), file=sys.stderr)

    def warn(self, review: FileReview, text: str) -> None:
        self._console.print(Text(inert_line(f"{review.change.path}: {text}"), style="yellow"), soft_wrap=True)

    def _state(self, review: FileReview) -> str:
        running = review.status == "running"
        return phrase(f"state.{review.compression}" if running else f"status.{review.status}", self._lang)

    def _cells(self, review: FileReview) -> tuple[str, str, str, str]:
        part = f" ({review.part}/{review.parts})" if review.parts > 1 else ""
        rounds = phrase("review.round", self._lang, number=review.rounds) if review.rounds else ""
        used = gauge(review.tokens, review.budget) if review.rounds else ""
        return inert_line(review.change.path) + part, rounds, used, self._state(review)

    def _table(self) -> Table:
        reviews = list(self._states)  # drawn from another thread
        running = [review for review in reviews if review.status == "running"]
        columns = (Column(overflow="fold"), *(Column(no_wrap=True) for _ in range(3)))
        done = phrase("review.progress", self._lang, done=len(reviews) - len(running), total=self._total)
        table = Table.grid(*columns, padding=(0, 2))
        for review in running:
            table.add_row(*map(Text, self._cells(review)))
        table.add_row(Text(done, style="dim"))
        return table
