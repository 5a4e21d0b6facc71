"""Reads what the user types, and hears Esc and Ctrl-C during a turn."""

from __future__ import annotations

import asyncio
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory
from prompt_toolkit.input.typeahead import get_typeahead, store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPress
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

_LONE_ESCAPE = 0.05  # seconds; the arrow keys start with the same byte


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
        with suppress(OSError):  # saving the conversation reports a full disk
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
            with suppress(KeyboardInterrupt):  # drops the line, as in a shell
                return await self._prompt.prompt_async([("ansicyan", prompt)])

    @contextmanager
    def listening(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Other keys are kept for the next prompt."""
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
