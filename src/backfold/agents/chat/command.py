"""The prompt of `backfold chat`, and its commands."""

from __future__ import annotations

import asyncio
import re
import sys
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import Any

from msgspec.structs import asdict

from backfold import BackfoldError
from backfold.agents.chat import resuming, usage
from backfold.agents.chat.conversation import Conversation
from backfold.agents.chat.keyboard import Keyboard, Pipe
from backfold.agents.chat.resuming import Resumed
from backfold.agents.chat.saved import SavedChats
from backfold.agents.chat.screen import Screen
from backfold.agents.choice import Choice
from backfold.agents.display import gauge, inert_line
from backfold.agents.errors import AgentError
from backfold.agents.folder import Folder
from backfold.agents.setup import Options, Setup, cancel_on_signals, check, connect
from backfold.phrases import phrase
from backfold.text import one_line

_OUTPUT_SHARE = 0.2  # the gap between the thresholds, so that no one output crosses both
_RECAP_MESSAGES = 4
_COMMAND = re.compile(r"(/session\s+\w+|/[a-z]+|/$)(?:\s+(.*))?", re.DOTALL)  # so "/etc/hosts?" is a message

ReadChoice = Callable[[str], Choice]


async def chat(
    options: Options, chats: SavedChats, screen: Screen, resumed: Resumed | None, read_choice: ReadChoice
) -> int:
    """The exit code: 1 if the input is not a terminal and something failed."""
    cancel_on_signals()
    with suppress(asyncio.CancelledError):
        async with AsyncExitStack() as connections:
            setup = await connections.enter_async_context(connect(options, _OUTPUT_SHARE, Folder()))
            chats.make_folder()
            return await Chat(setup, chats, screen, connections, read_choice).run(resumed)
    return 130


class Chat:
    def __init__(
        self,
        setup: Setup,
        chats: SavedChats,
        screen: Screen,
        connections: AsyncExitStack,
        read_choice: ReadChoice,
    ) -> None:
        self._setup, self._chats, self._screen = setup, chats, screen
        self._connections, self._read_choice = connections, read_choice
        self._interactive = sys.stdin.isatty()
        self._input = (
            Keyboard(chats.history, usage.COMMANDS, self._without_key) if self._interactive else Pipe()
        )
        self._now = Conversation(setup, chats, screen)
        self._failed = False

    async def run(self, resumed: Resumed | None) -> int:
        setup = self._setup
        if self._interactive:
            self._screen.tell("chat.welcome", model=setup.options.model, window=f"{setup.window:,}")
        try:
            if resumed:
                await self._resume(resumed)
            with suppress(EOFError):
                while (line := (await self._input.read(f"{self._gauge()} > ")).strip()) != "/exit":
                    await self._handle(line)
        finally:
            await self._now.agent.session.aclose()
        if self._interactive and self._now.is_saved:
            self._screen.tell("chat.goodbye", id=self._now.id)
        return int(self._failed and not self._interactive)

    def _without_key(self, line: str) -> str:
        if line.lstrip().startswith("/model"):  # its URL may hold a key that is not yet known as one
            line = one_line(line, len(line))
        return self._setup.model.endpoint.without_key(line)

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
            self._save()
        if self._now.agent.degraded:
            self._failed = True
        self._screen.settle()
        self._screen.end_line()

    def _save(self) -> None:
        if not self._now.save():
            self._failed = True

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
            case "/model", "":
                self._tell_model()
            case "/model", _:
                await self._interruptibly(self._change_model(self._read_choice(text)))
            case "/pin" | "/unpin", "" if not now.saved.pins:
                screen.tell("chat.no_pins", None)
            case "/pin" | "/unpin", "":
                for number, pin in enumerate(now.saved.pins, 1):
                    screen.line(f"{number}. {pin}")
                screen.tell("chat.how_to_unpin")
            case "/unpin", _:
                removed = await now.unpin(text)
                self._save()
                screen.tell("chat.unpinned", text=inert_line(removed))
            case "/pin", _:
                try:
                    now.pin(text)
                except ValueError:
                    raise AgentError("chat.pin_too_long") from None
                self._save()
                screen.tell("chat.pinned")
            case "/recall", _ if text:
                found = await now.agent.session.arecall(text)  # a header line, then the hits
                screen.line(found if "\n" in found else phrase("chat.no_hits", screen.lang))
            case "/session new", "":
                await self._switch(Conversation(self._setup, self._chats, screen))
                screen.tell("chat.new")
            case "/session list", "":
                lines = self._chats.listing(screen.lang, now.id)
                screen.line("\n".join(lines) or phrase("saved.none", screen.lang))
            case "/session resume", _ if text:
                await self._resume_by_id(self._chats.find(text))
            case _:
                raise usage.error(name, text, screen.lang)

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

    def _tell_model(self) -> None:
        setup = self._setup
        url = one_line(setup.model.endpoint.without_key(setup.model.endpoint.url, 1))
        self._screen.tell("chat.model", None, model=setup.options.model, url=url, window=f"{setup.window:,}")

    async def _change_model(self, given: Choice) -> None:
        """Nothing changes unless the new model can be set up."""
        old, options = self._now, self._setup.options
        choice = given.over(options.choice)
        check(choice)
        if old.saved.messages and choice.format != options.choice.format:
            raise AgentError("chat.model_format", format=options.choice.format)
        connecting = connect(replace(options, **asdict(choice)), _OUTPUT_SHARE, Folder())
        setup = await self._connections.enter_async_context(connecting)
        self._now = Conversation(setup, self._chats, self._screen, old.id, old.saved)
        self._setup = setup
        self._tell_model()
        await old.agent.session.aclose()

    async def _resume_by_id(self, id: str) -> None:
        if id == self._now.id:
            return self._tell_resumed()
        resumed = resuming.named(self._chats, id)
        if Choice(resumed.saved.model).format != self._setup.options.choice.format:
            raise AgentError("saved.format", id=id, model=resumed.saved.model)
        await self._resume(resumed)

    async def _resume(self, resumed: Resumed) -> None:
        if resumed.saved.folder != str(self._setup.workspace.root):
            self._screen.tell("saved.elsewhere", "yellow", path=inert_line(resumed.saved.folder))
        await self._switch(Conversation(self._setup, self._chats, self._screen, resumed.id, resumed.saved))
        self._tell_resumed()

    def _tell_resumed(self) -> None:
        now = self._now
        self._screen.tell("chat.resumed", id=now.id, messages=len(now.agent.messages))
        if self._interactive:
            said = now.last_said(_RECAP_MESSAGES)
            self._screen.recap([*said, ("user", now.saved.unsent)] if now.saved.unsent else said)
        if now.unfinished:
            self._screen.tell("chat.kept")

    async def _switch(self, conversation: Conversation) -> None:
        old, self._now = self._now, conversation
        await old.agent.session.aclose()
        if old.is_saved:
            self._screen.tell("chat.left", id=old.id)
