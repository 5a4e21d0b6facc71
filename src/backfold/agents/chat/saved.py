"""Saved chats: one file for each, which only its owner can read.

`SavedChat` is the file's format. `SavedChats` writes, lists and opens the files.
"""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import platformdirs

from backfold.agents.choice import Choice, default
from backfold.agents.display import AgentError, explain, inert_line
from backfold.files import write_private
from backfold.providers.plain import Json, get
from backfold.text import printable

# Every later release must open what this one writes: add fields with defaults, and change none.
VERSION = 1
_ID = re.compile(r"[0-9a-f]{8}")


def new_id() -> str:
    return os.urandom(4).hex()


@dataclass(kw_only=True)
class SavedChat:
    model: str
    folder: str
    session: str  # the id of its folds in the store
    title: str = ""
    messages: list[Json] = field(default_factory=list)  # in the model's format
    unanswered: bool = False
    unsent: str = ""  # a message that could not be sent, and so is not in the transcript
    pins: list[str] = field(default_factory=list)
    pins_said: int = 0  # how many of them the transcript holds
    tokens: int = 0
    choice: Choice | None = None  # None if a URL held a credential, and in the first release's files
    # This lists every text that was ever pinned with a key. Pins in the first release's files have no key.
    keyed: list[str] = field(default_factory=list)
    withdrawn: list[str] = field(default_factory=list)  # removed pins that the model is yet to be told of

    def choice_to_resume(self, given: Choice) -> Choice:
        """The model and the server that this chat had, unless the flags in `given` say otherwise."""
        held, earlier = Choice(self.model), self.choice
        if given.model and given.format != held.format:
            raise AgentError("saved.other_format", format=held.format, model=held.model)
        if earlier is None and not (given.model or given.base_url):
            # A guess at its server could send a local conversation to a provider.
            earlier = default()
            if earlier.model != held.model:
                raise AgentError("saved.no_server", model=held.model)
        return given.over(earlier or held)


Resumed = tuple[str, SavedChat]  # a saved chat with its id


class SavedChats:
    def __init__(self) -> None:
        self.folder = platformdirs.user_data_path("backfold", appauthor=False).absolute() / "chat"
        self.history, self.store = self.folder / "history", self.folder / "sessions.db"
        self._seen: dict[str, tuple[int, int] | None] = {}  # each file's stamp when it was last used here

    def make_folder(self) -> None:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.history.touch(mode=0o600)
        except OSError as error:
            raise AgentError("saved.folder", path=self.folder, detail=error.strerror) from None

    def save(self, id: str, saved: SavedChat) -> str:
        """Gives the id, which is a new one if another chat has written to this one in the meantime."""
        if self._stamp(id) not in (None, self._seen.get(id)):
            id = new_id()
        text = json.dumps({"version": VERSION} | vars(saved), default=msgspec.to_builtins)
        write_private(self.path(id), text.encode())
        self._seen[id] = self._stamp(id)
        return id

    def open(self, id: str) -> SavedChat:
        """Reads a conversation to go on with, and notes its stamp, to notice another chat's writes."""
        stamp = self._stamp(id)
        saved = self.read(id)
        self._seen[id] = stamp
        return saved

    def read(self, id: str) -> SavedChat:
        try:
            found = json.loads(self.path(id).read_bytes())
            if get(found, "version") > VERSION:
                raise AgentError("saved.newer", id=id)
            return msgspec.convert(found, SavedChat)
        except (OSError, ValueError, TypeError, RecursionError, msgspec.ValidationError):
            raise AgentError("saved.damaged", path=self.path(id)) from None

    def ids(self) -> list[tuple[str, float]]:
        """The saved conversations with their times, the newest last."""
        files = (file for file in self.folder.glob("*.json") if _ID.fullmatch(file.stem))
        stamps = ((file.stem, self._stamp(file.stem)) for file in files)
        return sorted(((id, stamp[0] / 1e9) for id, stamp in stamps if stamp), key=lambda pair: pair[1])

    def listing(self, lang: str, current: str = "", most: int | None = None) -> Iterator[str]:
        """A line for each of the `most` newest conversations, the newest last."""
        found = self.ids()
        if most:
            found = found[-most:]
        for id, saved_at in found:
            try:
                saved = self.read(id)
                title = " ".join(printable(saved.title).split())[:50]
                about = f"{saved.model}  {Path(saved.folder).name}/  {title}"
            except AgentError as error:
                about = explain(error, lang)
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(saved_at))
            yield inert_line(f"{'*' if id == current else ' '} {id}  {when}  {about}")

    def find(self, start: str) -> str:
        """The only id that starts like this."""
        matching = [id for id, _ in self.ids() if id.startswith(start)]
        if len(matching) != 1:
            raise AgentError("saved.several" if matching else "saved.unknown", id=start)
        return matching[0]

    def path(self, id: str) -> Path:
        return self.folder / f"{id}.json"

    def _stamp(self, id: str) -> tuple[int, int] | None:
        """A value that changes whenever the file is replaced."""
        try:
            found = self.path(id).stat()
        except OSError:
            return None
        return found.st_mtime_ns, found.st_ino
