"""The prompt of `backfold chat`: it picks the conversation to resume, reads lines, and runs the /commands."""

from __future__ import annotations

import asyncio
import re
import sys
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import click

from backfold import BackfoldError
from backfold.agents.chat.conversation import ChatConversation
from backfold.agents.chat.saved import Resumed, SavedChats
from backfold.agents.chat.terminal import Keyboard, Pipe, Screen
from backfold.agents.choice import Choice
from backfold.agents.display import AgentError, explain, gauge, inert_line
from backfold.agents.model import AgentOptions, AgentSetup, cancel_on_signals, check, connect
from backfold.agents.tools import Folder
from backfold.phrases import phrase
from backfold.text import one_line

_OUTPUT_SHARE = 0.2  # This is the gap between the thresholds, so that no single output crosses both.
_RECAP_MESSAGES = 4
_COMMANDS = (
    *("/compress", "/context", "/model", "/pin", "/unpin", "/recall"),
    *("/session new", "/session list", "/session resume", "/help", "/exit"),
)
# A line such as "/etc/hosts?" does not match, and so is a message.
_COMMAND = re.compile(r"(/session\s+\w+|/[a-z]+|/$)(?:\s+(.*))?", re.DOTALL)

ReadChoice = Callable[[str], Choice]  # It parses the words after /model.


def latest_here(chats: SavedChats, screen: Screen) -> Resumed:
    """The newest conversation that was held in the working folder."""
    here = str(Path().resolve())
    for id, _ in reversed(chats.ids()):
        try:
            saved = chats.open(id)
        except AgentError as error:  # The damaged file may be the one that the user wants.
            screen.line(explain(error, screen.lang), "yellow")
        else:
            if saved.folder == here:
                return id, saved
    raise AgentError("saved.none_here" if chats.ids() else "saved.none_to_resume")


def picked(chats: SavedChats, screen: Screen, start: str) -> Resumed:
    """The conversation whose id starts like this. With no `start`, the user picks one from a list."""
    id = chats.find(start) if start else _ask_which(chats, screen)
    return id, chats.open(id)


def _ask_which(chats: SavedChats, screen: Screen) -> str:
    if not (found := chats.ids()):
        raise AgentError("saved.none_to_resume")
    for line in chats.listing(screen.lang):
        screen.line(line)
    if not sys.stdin.isatty():
        raise AgentError("saved.which_on_pipe")
    newest, _ = found[-1]
    while True:
        start = click.prompt(phrase("saved.which", screen.lang), default=newest).strip()
        try:
            return chats.find(start)
        except AgentError as error:
            screen.error(error)


async def chat(
    options: AgentOptions, chats: SavedChats, screen: Screen, resumed: Resumed | None, read_choice: ReadChoice
) -> int:
    """Runs the chat. The exit code is 1 if something failed and the input is not a terminal."""
    cancel_on_signals()
    with suppress(asyncio.CancelledError):
        async with AsyncExitStack() as connections:
            setup = await connections.enter_async_context(connect(options, _OUTPUT_SHARE, Folder()))
            chats.make_folder()
            return await ChatPrompt(setup, chats, screen, connections, read_choice).run(resumed)
    return 130


class ChatPrompt:
    """Reads lines until the user leaves. Each line is a command, or a message in the current conversation."""

    def __init__(
        self,
        setup: AgentSetup,
        chats: SavedChats,
        screen: Screen,
        connections: AsyncExitStack,
        read_choice: ReadChoice,
    ) -> None:
        self._setup, self._chats, self._screen = setup, chats, screen
        self._connections, self._read_choice = connections, read_choice
        self._interactive = sys.stdin.isatty()
        self._input = Keyboard(chats.history, _COMMANDS, self._without_key) if self._interactive else Pipe()
        self._current = ChatConversation(setup, chats, screen)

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
            await self._current.agent.session.aclose()
        if self._interactive and self._current.is_saved:
            self._screen.tell("chat.goodbye", id=self._current.id)
        return 1 if self._screen.failed and not self._interactive else 0

    def _without_key(self, line: str) -> str:
        if line.lstrip().startswith("/model"):  # Its URL may hold a key that is not yet known as one.
            line = one_line(line, len(line))
        return self._setup.model.endpoint.without_key(line)

    async def _handle(self, line: str) -> None:
        if command := _COMMAND.fullmatch(line):
            try:
                await self._command(" ".join(command[1].split()), command[2] or "")
            except BackfoldError as error:
                self._screen.error(error)
        elif line or self._current.unfinished:
            await self._interruptibly(self._current.turn(line))
            if self._current.unfinished:
                self._screen.tell("chat.kept")

    async def _interruptibly(self, work: Coroutine[Any, Any, object]) -> None:
        """Does work that may wait, and then saves, however it ended."""
        task = asyncio.create_task(work)
        interrupted = False

        def interrupt() -> None:
            nonlocal interrupted
            if not interrupted:  # A second cancellation would cut the first one's tidying short.
                interrupted = True
                # The task must start before it is cancelled, so that it takes the user's message.
                asyncio.get_running_loop().call_soon(task.cancel)

        try:
            with self._input.listening(interrupt):
                await task
        except asyncio.CancelledError:
            if not interrupted:
                raise
            was_waiting = self._current.agent.summarizing
            self._screen.tell("chat.interrupted_wait" if was_waiting else "chat.interrupted")
        except BackfoldError as error:
            self._screen.error(error)
        finally:
            self._current.save()
        if self._current.agent.degraded:
            self._screen.failed = True
        self._screen.tell_held_failure()
        self._screen.end_line()

    async def _command(self, name: str, text: str) -> None:
        current, screen = self._current, self._screen
        match name, text:
            case "/help", _:
                screen.tell("chat.help", None)
            case "/context", _:
                self._context()
            case "/compress", _ if not current.agent.messages:
                screen.tell("chat.empty")
            case "/compress", _:
                await self._interruptibly(current.agent.compress(text or None))
            case "/model", "":
                self._tell_model()
            case "/model", _:
                await self._interruptibly(self._change_model(self._read_choice(text)))
            case "/pin" | "/unpin", "" if not current.saved.pins:
                screen.tell("chat.no_pins", None)
            case "/pin" | "/unpin", "":
                for number, pin in enumerate(current.saved.pins, 1):
                    screen.line(f"{number}. {pin}")
                screen.tell("chat.how_to_unpin")
            case "/unpin", _:
                removed = await current.unpin(text)
                current.save()
                screen.tell("chat.unpinned", text=inert_line(removed))
            case "/pin", _:
                try:
                    current.pin(text)
                except ValueError:
                    raise AgentError("chat.pin_too_long") from None
                current.save()
                screen.tell("chat.pinned")
            case "/recall", _ if text:
                found = await current.agent.session.arecall(text)  # Any hits follow a header line.
                screen.line(found if "\n" in found else phrase("chat.no_hits", screen.lang))
            case "/session new", "":
                await self._switch(ChatConversation(self._setup, self._chats, screen))
                screen.tell("chat.new")
            case "/session list", "":
                lines = self._chats.listing(screen.lang, current.id)
                screen.line("\n".join(lines) or phrase("saved.none", screen.lang))
            case "/session resume", _ if text:
                await self._resume_by_id(self._chats.find(text))
            case _:
                raise _usage_error(name, text, screen.lang)

    def _gauge(self) -> str:
        return gauge(self._current.agent.tokens, self._current.agent.budget)

    def _context(self) -> None:
        current, agent = self._current, self._current.agent
        self._screen.tell(
            "chat.context",
            None,
            id=current.id,
            model=self._setup.options.model,
            gauge=self._gauge(),
            tokens=f"{agent.tokens:,}",
            budget=f"{agent.budget:,}",
            soft=f"{current.policy.soft:.0%}",
            hard=f"{current.policy.hard:.0%}",
            messages=len(agent.messages),
            pins=len(current.saved.pins),
        )
        if agent.summarizing:
            self._screen.tell("chat.summarizing", None)

    def _tell_model(self) -> None:
        setup = self._setup
        url = one_line(setup.model.endpoint.without_key(setup.model.endpoint.url, 1))
        self._screen.tell("chat.model", None, model=setup.options.model, url=url, window=f"{setup.window:,}")

    async def _change_model(self, given: Choice) -> None:
        """Nothing changes unless the new model can be set up."""
        old, options = self._current, self._setup.options
        choice = given.over(options.choice)
        check(choice)
        if old.saved.messages and choice.format != options.choice.format:
            raise AgentError("chat.model_format", format=options.choice.format)
        connecting = connect(replace(options, choice=choice), _OUTPUT_SHARE, Folder())
        setup = await self._connections.enter_async_context(connecting)
        self._current = ChatConversation(setup, self._chats, self._screen, (old.id, old.saved))
        self._setup = setup
        self._tell_model()
        await old.agent.session.aclose()

    async def _resume_by_id(self, id: str) -> None:
        if id == self._current.id:
            self._tell_resumed()
            return
        saved = self._chats.open(id)
        if Choice(saved.model).format != self._setup.options.choice.format:
            raise AgentError("saved.format", id=id, model=saved.model)
        await self._resume((id, saved))

    async def _resume(self, resumed: Resumed) -> None:
        _, saved = resumed
        if saved.folder != str(self._setup.workspace.root):
            self._screen.tell("saved.elsewhere", "yellow", path=inert_line(saved.folder))
        await self._switch(ChatConversation(self._setup, self._chats, self._screen, resumed))
        self._tell_resumed()

    def _tell_resumed(self) -> None:
        current = self._current
        self._screen.tell("chat.resumed", id=current.id, messages=len(current.agent.messages))
        if self._interactive:
            said = current.last_said(_RECAP_MESSAGES)
            if current.saved.unsent:
                said.append(("user", current.saved.unsent))
            self._screen.recap(said)
        if current.unfinished:
            self._screen.tell("chat.kept")

    async def _switch(self, conversation: ChatConversation) -> None:
        old, self._current = self._current, conversation
        await old.agent.session.aclose()
        if old.is_saved:
            self._screen.tell("chat.left", id=old.id)


def _usage_error(name: str, text: str, lang: str) -> AgentError:
    """The error for a line that is no whole command. It quotes the help of those that may be meant."""
    typed = inert_line(f"{name} {text}".strip()[:60])
    meant = (
        [command for command in _COMMANDS if command.startswith(name) or command.endswith(f" {name[1:]}")]
        or [command for command in _COMMANDS if command.split()[0] == name.split()[0]]
        or get_close_matches(name, _COMMANDS, 1)
    )
    lines = [f"  {line}" for line in phrase("chat.help", lang).splitlines() if line.startswith(tuple(meant))]
    if not lines:
        return AgentError("chat.unknown", line=typed)
    return AgentError("chat.usage", line=typed, usage="\n".join(lines))
