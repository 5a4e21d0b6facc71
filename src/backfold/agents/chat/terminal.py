"""The chat's output and input.

`Screen` shows a turn, and passes all that it prints through `inert`. Lines come from a `Keyboard`, which also
hears Esc and Ctrl-C during a turn, or from a `Pipe`.
"""

from __future__ import annotations

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory
from prompt_toolkit.input.typeahead import get_typeahead, store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPress
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from backfold import BackfoldError, CompressionError, Event, View
from backfold.agents.display import explain, inert, inert_line
from backfold.agents.loop import Listener
from backfold.phrases import phrase
from backfold.providers.message import Role
from backfold.providers.replies import ToolCall

if TYPE_CHECKING:
    from backfold.agents.chat.markdown import Paced

_RECAP_LENGTH = 500  # characters
_CALL_LENGTH = 150  # characters
_LONE_ESCAPE = 0.05  # Esc counts after this many seconds, since the arrow keys start with the same byte.


def _markdown_writer() -> Paced | None:
    """There is none for a pipe, a file, or a terminal that cannot move its cursor."""
    if not sys.stdout.isatty():
        return None
    from rich.console import Console

    from backfold.agents.chat.markdown import MarkdownWriter, Paced

    console = Console()
    return None if console.is_dumb_terminal or console.legacy_windows else Paced(MarkdownWriter(console))


class Screen(Listener):
    def __init__(self, lang: str) -> None:
        self.lang = lang
        self.failed = False  # something went wrong, which a script learns from the exit code
        self._mid_line = False
        self._markdown = _markdown_writer()
        # A failed summary is held back, since its message depends on whether the turn goes on.
        self._failure: Event | None = None

    def line(self, text: str, colour: str | None = None) -> None:
        self.end_line()
        text = inert(text)
        if colour and not os.environ.get("NO_COLOR"):
            text = click.style(text, fg=colour)
        click.echo(text)

    def tell(self, key: str, colour: str | None = "bright_black", **facts: object) -> None:
        self.line(phrase(key, self.lang, **facts), colour)

    def fail(self, key: str, colour: str, **facts: object) -> None:
        self.failed = True
        self.tell(key, colour, **facts)

    def end_line(self) -> None:
        if self._markdown:
            self._markdown.finish()
        if self._mid_line:
            self._mid_line = False
            click.echo()

    def error(self, error: BackfoldError) -> None:
        self.failed = True
        event = error.event if isinstance(error, CompressionError) else None
        if event is self._failure:
            self._failure = None
        self.tell_held_failure()
        self.line(f"✗ {explain(error, self.lang)}", "red")
        if event and event.reason != "frozen_zone":  # That reason's message has its own advice.
            self.tell("chat.advice", "red")

    def tell_held_failure(self) -> None:
        """Tells of a failed summary that did not stop the turn."""
        if failure := self._failure:
            self._failure = None
            self.tell("chat.background_failure", "yellow", message=failure.message(self.lang))

    def event(self, event: Event) -> None:
        self.tell_held_failure()
        message = event.message(self.lang)
        if event.kind == "failed":
            self._failure = event
        elif event.degraded:
            if not event.success:
                message = phrase("chat.cleared", self.lang, count=event.cleared_count)
            self.line(f"⚠ {message}", "yellow")
            self.tell("chat.after_clearing", "yellow")
        elif event.kind == "compressed" and event.success:
            self.line(f"✓ {message}", "green")
        elif event.success or event.kind not in ("compressed", "cleared", "shortened"):
            self.line(message, "bright_black")
        else:
            self.tell("chat.no_smaller")

    def waiting(self) -> None:
        self.tell_held_failure()
        self.tell("chat.waiting", "cyan")

    def sending(self, view: View) -> None:
        self.tell_held_failure()

    def text(self, piece: str) -> None:
        if self._markdown:
            self._markdown.write(piece)
        elif piece := inert(piece):
            click.echo(piece, nl=False)
            self._mid_line = not piece.endswith("\n")

    def recap(self, said: list[tuple[Role, str]]) -> None:
        """Shows the start of each earlier message. If the last is an answer, it is shown whole."""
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
        if len(shown) > _CALL_LENGTH:
            shown = f"{shown[:_CALL_LENGTH]}…"
        self.line(f"  → {shown}", "bright_black")


class Pipe:
    """Input that is not a terminal: a message or a command on each line."""

    async def read(self, prompt: str) -> str:
        # This read blocks the event loop, whose own signal handlers could not run.
        numbers = (signal.SIGINT, signal.SIGTERM)
        handlers = [signal.signal(number, signal.default_int_handler) for number in numbers]
        try:
            line = sys.stdin.buffer.readline()
        finally:
            for number, handler in zip(numbers, handlers, strict=True):
                signal.signal(number, handler)
        if not line:
            raise EOFError
        return line.decode(errors="replace")

    @contextmanager
    def listening(self, interrupt: Callable[[], object]) -> Iterator[None]:
        yield


class _History(FileHistory):
    def __init__(self, file: Path, without_key: Callable[[str], str]) -> None:
        super().__init__(file)
        self._without_key = without_key

    def store_string(self, string: str) -> None:
        with suppress(OSError):  # A full disk is reported when the conversation is saved.
            super().store_string(self._without_key(string).encode(errors="replace").decode())


class Keyboard:
    def __init__(self, history: Path, commands: Sequence[str], without_key: Callable[[str], str]) -> None:
        bindings = KeyBindings()
        bindings.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._prompt: PromptSession[str] = PromptSession(
            history=_History(history, without_key),
            completer=WordCompleter(list(commands), sentence=True),
            complete_while_typing=False,
            reserve_space_for_menu=0,
            key_bindings=bindings,
            output=create_output(always_prefer_tty=True),
        )
        # With a longer timeout, an Esc just after a turn would join the next key, as if it were Alt.
        self._prompt.app.ttimeoutlen = self._prompt.app.timeoutlen = _LONE_ESCAPE

    async def read(self, prompt: str) -> str:
        while True:
            with suppress(KeyboardInterrupt):  # Ctrl-C drops the line, as in a shell.
                return await self._prompt.prompt_async([("ansicyan", prompt)])

    @contextmanager
    def listening(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Calls `interrupt` on Esc or Ctrl-C. Other keys are kept for the next prompt."""
        terminal, loop = self._prompt.input, asyncio.get_running_loop()
        timer: asyncio.TimerHandle | None = None

        def take(presses: list[KeyPress]) -> None:
            for press in presses:
                if press.key in (Keys.Escape, Keys.ControlC):
                    interrupt()
                elif press.key != Keys.CPRResponse:
                    store_typeahead(terminal, [press])

        def ready() -> None:
            nonlocal timer
            take(terminal.read_keys())
            if timer:
                timer.cancel()
            timer = loop.call_later(_LONE_ESCAPE, lambda: take(terminal.flush_keys()))

        with terminal.raw_mode(), terminal.attach(ready):
            take(get_typeahead(terminal))
            ready()
            try:
                yield
            finally:
                if timer:
                    timer.cancel()
