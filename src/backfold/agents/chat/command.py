"""The prompt of `backfold chat`, and its commands."""

from __future__ import annotations

import asyncio
import re
import signal
import sys
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from backfold import BackfoldError
from backfold.agents.chat.conversation import Conversation
from backfold.agents.chat.keyboard import Keyboard, Pipe
from backfold.agents.chat.saved import SavedChats
from backfold.agents.chat.screen import Screen
from backfold.agents.display import gauge, inert_line
from backfold.agents.errors import AgentError, explain
from backfold.agents.setup import Options, Setup, connect
from backfold.phrases import phrase

_OUTPUT_SHARE = 0.2  # the gap between the thresholds, so that no one output crosses both
_COMMANDS = (
    *("/compress", "/context", "/pin", "/recall"),
    *("/session new", "/session list", "/session resume", "/help", "/exit"),
)
_COMMAND = re.compile(r"(/session\s+\w+|/[a-z]+)(?:\s+(.*))?", re.DOTALL)  # so "/etc/hosts?" is a message


async def chat(options: Options) -> int:
    """The exit code: 1 if the input is not a terminal and something failed."""
    main = asyncio.current_task()
    assert main is not None
    if sys.platform != "win32":  # a closed terminal still saves the turn that it cut short
        for number in (signal.SIGHUP, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, main.cancel)
    with suppress(asyncio.CancelledError):
        async with connect(options, _OUTPUT_SHARE) as setup:
            return await Chat(setup).run()
    return 130


class Chat:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._chats, self._screen = setup, SavedChats(), Screen(setup.options.lang)
        self._interactive = sys.stdin.isatty()
        without_key = setup.model.endpoint.without_key
        self._input = Keyboard(self._chats.history, _COMMANDS, without_key) if self._interactive else Pipe()
        self._now = Conversation(setup, self._chats, self._screen)
        self._failed = False

    async def run(self) -> int:
        setup = self._setup
        if self._interactive:
            self._screen.tell("chat.welcome", model=setup.options.model, window=f"{setup.window:,}")
        try:
            with suppress(EOFError):
                while (line := (await self._input.read(f"{self._gauge()} > ")).strip()) != "/exit":
                    await self._handle(line)
        finally:
            await self._now.agent.session.aclose()
        if self._interactive and self._now.is_saved:
            self._screen.tell("chat.goodbye", id=self._now.id)
        return int(self._failed and not self._interactive)

    async def _handle(self, line: str) -> None:
        if command := _COMMAND.fullmatch(line):
            try:
                await self._command(" ".join(command[1].split()), command[2] or "")
            except BackfoldError as error:
                self._fail(error)
        elif line or self._now.unfinished:
            await self._interruptibly(self._turn(line))
            if self._now.unfinished:
                self._screen.tell("chat.kept")

    async def _turn(self, text: str) -> None:
        if not await self._now.turn(text):
            self._failed = True

    async def _interruptibly(self, work: Coroutine[Any, Any, object]) -> None:
        """Does work that may wait, and then saves, however it ended."""
        task = asyncio.create_task(work)
        interrupted = False

        def interrupt() -> None:
            nonlocal interrupted
            if not interrupted:  # a second cancellation would cut the first one's tidying short
                interrupted = True
                asyncio.get_running_loop().call_soon(task.cancel)  # once it has taken the user's message

        try:
            with self._input.listening(interrupt):
                await task
        except asyncio.CancelledError:
            if not interrupted:
                raise
            self._screen.tell("chat.interrupted_wait" if self._now.agent.summarizing else "chat.interrupted")
        except BackfoldError as error:
            self._fail(error)
        finally:
            self._now.save()
        self._screen.settle()
        self._screen.end_line()

    def _fail(self, error: BackfoldError) -> None:
        self._failed = True
        self._screen.error(error)

    async def _command(self, name: str, text: str) -> None:
        now, screen = self._now, self._screen
        match name, text:
            case "/help", _:
                screen.tell("chat.help", None)
            case "/context", _:
                self._context()
            case "/compress", _ if not now.agent.messages:
                screen.tell("chat.empty")
            case "/compress", _:
                await self._interruptibly(now.agent.compress(text or None))
            case "/pin", "":
                screen.line(
                    "\n".join(f"- {pin}" for pin in now.saved.pins) or phrase("chat.no_pins", screen.lang)
                )
            case "/pin", _:
                try:
                    now.pin(text)
                except ValueError:
                    raise AgentError("chat.pin_too_long") from None
                now.save()
                screen.tell("chat.pinned")
            case "/recall", _ if text:
                found = await now.agent.session.arecall(text)  # a header line, then the hits
                screen.line(found if "\n" in found else phrase("chat.no_hits", screen.lang))
            case "/session new", "":
                await self._switch(Conversation(self._setup, self._chats, screen))
                screen.tell("chat.new")
            case "/session list", "":
                self._list()
            case "/session resume", _ if text:
                await self._resume(self._chats.find(text))
            case _:
                raise AgentError("chat.usage", line=inert_line(f"{name} {text}".strip()[:60]))

    def _gauge(self) -> str:
        return gauge(self._now.agent.tokens, self._now.agent.budget)

    def _context(self) -> None:
        now, agent = self._now, self._now.agent
        self._screen.tell(
            "chat.context",
            None,
            id=now.id,
            model=self._setup.options.model,
            gauge=self._gauge(),
            tokens=f"{agent.tokens:,}",
            budget=f"{agent.budget:,}",
            soft=f"{now.policy.soft:.0%}",
            hard=f"{now.policy.hard:.0%}",
            messages=len(agent.messages),
            pins=len(now.saved.pins),
        )
        if agent.summarizing:
            self._screen.tell("chat.summarizing", None)

    def _list(self) -> None:
        found = self._chats.ids()
        for id, saved_at in found:
            try:
                saved = self._chats.read(id)
                about = f"{saved.model}  {' '.join(saved.title.split())[:50]}"
            except AgentError as error:
                about = explain(error, self._screen.lang)
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(saved_at))
            self._screen.line(f"{'*' if id == self._now.id else ' '} {id}  {when}  {about}")
        if not found:
            self._screen.tell("saved.none")

    async def _resume(self, id: str) -> None:
        if id != self._now.id:
            saved = self._chats.open(id)
            if saved.model.partition(":")[0] != self._setup.model.turns.form.name:
                raise AgentError("saved.format", model=saved.model)
            if saved.folder != str(self._setup.workspace.root):
                self._screen.tell("saved.elsewhere", "yellow", path=inert_line(saved.folder))
            await self._switch(Conversation(self._setup, self._chats, self._screen, id, saved))
        self._screen.tell("chat.resumed", id=id, messages=len(self._now.agent.messages))
        if self._now.unfinished:
            self._screen.tell("chat.kept")

    async def _switch(self, conversation: Conversation) -> None:
        old, self._now = self._now, conversation
        await old.agent.session.aclose()
        if old.is_saved:
            self._screen.tell("chat.goodbye", id=old.id)
