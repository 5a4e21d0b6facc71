"""Finding the saved conversation to go on with, and its model."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path

import click

from backfold.agents.chat.saved import Saved, SavedChats
from backfold.agents.chat.screen import Screen
from backfold.agents.choice import Choice, default
from backfold.agents.errors import AgentError, explain
from backfold.phrases import phrase


@dataclass(frozen=True)
class Resumed:
    id: str
    saved: Saved

    def choice(self, given: Choice) -> Choice:
        """The model and the server that it was held with, unless the flags say otherwise."""
        held, earlier = Choice(self.saved.model), self.saved.choice
        if given.model and given.format != held.format:
            raise AgentError("saved.other_format", format=held.format, model=held.model)
        if earlier is None and not (given.model or given.base_url):
            # A guess at its server could send a local conversation to a provider.
            earlier = default()
            if earlier.model != held.model:
                raise AgentError("saved.no_server", model=held.model)
        return given.over(earlier or held)


def named(chats: SavedChats, start: str) -> Resumed:
    id = chats.find(start)
    return Resumed(id, chats.open(id))


def latest_here(chats: SavedChats, screen: Screen) -> Resumed:
    here = str(Path().resolve())
    for id, _ in reversed(chats.ids()):
        try:
            saved = chats.open(id)
        except AgentError as error:  # it may be the one that the user wants
            screen.line(explain(error, screen.lang), "yellow")
        else:
            if saved.folder == here:
                return Resumed(id, saved)
    raise AgentError("saved.none_here" if chats.ids() else "saved.none_to_resume")


def ask(chats: SavedChats, screen: Screen) -> str:
    """Lists the conversations, and gives the id of the one that the user picks."""
    if not (found := chats.ids()):
        raise AgentError("saved.none_to_resume")
    for line in chats.listing(screen.lang):
        screen.line(line)
    if not sys.stdin.isatty():
        raise AgentError("saved.which_on_pipe")
    while True:
        start = click.prompt(phrase("saved.which", screen.lang), default=found[-1][0]).strip()
        try:
            return chats.find(start)
        except AgentError as error:
            screen.error(error)
