"""What the user sees of a turn. Everything that is printed passes through `inert`."""

from __future__ import annotations

import os
import sys

import click

from backfold import BackfoldError, CompressionError, Event, View
from backfold.agents.chat.pacing import Paced
from backfold.agents.display import inert, inert_line
from backfold.agents.errors import explain
from backfold.phrases import phrase
from backfold.providers.message import Role
from backfold.providers.replies import Reply, ToolCall

_RECAP_LENGTH = 500  # characters


def _markdown_writer() -> Paced | None:
    """None for a pipe, a file, or a terminal that cannot move its cursor."""
    if not sys.stdout.isatty():
        return None
    from rich.console import Console

    from backfold.agents.chat.markdown import MarkdownWriter

    console = Console()
    return None if console.is_dumb_terminal or console.legacy_windows else Paced(MarkdownWriter(console))


class Screen:
    def __init__(self, lang: str) -> None:
        self.lang = lang
        self._mid_line = False
        self._markdown = _markdown_writer()
        self._failure: Event | None = None  # how to tell it depends on whether the turn goes on

    def line(self, text: str, colour: str | None = None) -> None:
        self.end_line()
        text = inert(text)
        click.echo(click.style(text, fg=colour) if colour and not os.environ.get("NO_COLOR") else text)

    def tell(self, key: str, colour: str | None = "bright_black", **facts: object) -> None:
        self.line(phrase(key, self.lang, **facts), colour)

    def end_line(self) -> None:
        if self._markdown:
            self._markdown.finish()
        if self._mid_line:
            self._mid_line = False
            click.echo()

    def error(self, error: BackfoldError) -> None:
        event = error.event if isinstance(error, CompressionError) else None
        if event is self._failure:
            self._failure = None
        self.settle()
        self.line(f"✗ {explain(error, self.lang)}", "red")
        if event and event.reason != "frozen_zone":  # that message has its own advice
            self.tell("chat.advice", "red")

    def settle(self) -> None:
        """Tell of a failed summary that stopped nothing."""
        if failure := self._failure:
            self._failure = None
            self.tell("chat.background_failure", "yellow", message=failure.message(self.lang))

    def event(self, event: Event) -> None:
        self.settle()
        message = event.message(self.lang)
        if event.kind == "failed":
            self._failure = event
        elif event.degraded:
            self.line(f"⚠ {message if event.success else self._light_mode(event)}", "yellow")
            self.tell("chat.light_hint", "yellow")
        elif event.kind == "compressed" and event.success:
            self.line(f"✓ {message}", "green")
        elif event.success or event.kind not in ("compressed", "cleared", "shortened"):
            self.line(message, "bright_black")
        else:
            self.tell("chat.no_smaller")

    def _light_mode(self, event: Event) -> str:
        return phrase("chat.light", self.lang, count=event.cleared_count)

    def waiting(self) -> None:
        self.settle()
        self.tell("chat.waiting", "cyan")

    def sending(self, view: View) -> None:
        self.settle()

    def text(self, piece: str) -> None:
        if self._markdown:
            self._markdown.write(piece)
        elif piece := inert(piece):
            click.echo(piece, nl=False)
            self._mid_line = not piece.endswith("\n")

    def answered(self, view: View, reply: Reply) -> None:
        """It was shown as it came."""

    def recap(self, said: list[tuple[Role, str]]) -> None:
        """Shows earlier messages. Of each but a last answer, only the start."""
        for number, (role, text) in enumerate(said, 1):
            is_whole = len(text) <= _RECAP_LENGTH or (role == "model" and number == len(said))
            shown = text if is_whole else f"{text[:_RECAP_LENGTH]}…"
            if role == "model":
                self.text(shown)
            else:
                self.line("> " + shown.replace("\n", "\n  "), "cyan")
            self.end_line()

    def calling(self, call: ToolCall) -> None:
        shown = inert_line(" ".join([call.name, *map(str, call.arguments.values())]))
        self.line(f"  → {shown[:150]}{'…' * (len(shown) > 150)}", "bright_black")
