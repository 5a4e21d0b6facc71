"""Whole conversations on disk, readable by their owner only."""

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

from backfold.agents.choice import Choice
from backfold.agents.display import inert_line
from backfold.agents.errors import AgentError, explain
from backfold.files import write_private
from backfold.providers.plain import Json, get
from backfold.text import printable

# Every later release must open what this one writes: add fields with defaults, and change none.
VERSION = 1
_ID = re.compile(r"[0-9a-f]{8}")


def new_id() -> str:
    return os.urandom(4).hex()


@dataclass(kw_only=True)
class Saved:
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
    # Every text that was ever pinned with a key. The first release gave its pins none.
    keyed: list[str] = field(default_factory=list)
    withdrawn: list[str] = field(default_factory=list)  # pins that the transcript has yet to take back


class SavedChats:
    def __init__(self) -> None:
        self.folder = platformdirs.user_data_path("backfold", appauthor=False).absolute() / "chat"
        self.history, self.store = self.folder / "history", self.folder / "sessions.db"
        self._seen: dict[str, tuple[int, int] | None] = {}

    def make_folder(self) -> None:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.history.touch(mode=0o600)
        except OSError as error:
            raise AgentError("saved.folder", path=self.folder, detail=error.strerror) from None

    def save(self, id: str, saved: Saved) -> str:
        """Gives the id, which is a new one if another chat has written to this one in the meantime."""
        if self._stamp(id) not in (None, self._seen.get(id)):
            id = new_id()
        text = json.dumps({"version": VERSION} | vars(saved), default=msgspec.to_builtins)
        write_private(self.path(id), text.encode())
        self._seen[id] = self._stamp(id)
        return id

    def open(self, id: str) -> Saved:
        """Reads a conversation to go on with, and notes its version, to notice another chat's writes."""
        stamp = self._stamp(id)
        saved = self.read(id)
        self._seen[id] = stamp
        return saved

    def read(self, id: str) -> Saved:
        try:
            found = json.loads(self.path(id).read_bytes())
            if get(found, "version") > VERSION:
                raise AgentError("saved.newer", id=id)
            return msgspec.convert(found, Saved)
        except (OSError, ValueError, TypeError, RecursionError, msgspec.ValidationError):
            raise AgentError("saved.damaged", path=self.path(id)) from None

    def ids(self) -> list[tuple[str, float]]:
        """The saved conversations with their times, the newest last."""
        files = (file for file in self.folder.glob("*.json") if _ID.fullmatch(file.stem))
        stamps = ((file.stem, self._stamp(file.stem)) for file in files)
        return sorted(((id, stamp[0] / 1e9) for id, stamp in stamps if stamp), key=lambda pair: pair[1])

    def listing(self, lang: str, current: str = "", most: int | None = None) -> Iterator[str]:
        """A line for each of the `most` newest conversations, the newest last."""
        for id, saved_at in self.ids()[-most if most else 0 :]:
            try:
                saved = self.read(id)
                title = " ".join(printable(saved.title).split())[:50]
                about = f"{saved.model}  {Path(saved.folder).name}/  {title}"
            except AgentError as error:
                about = explain(error, lang)
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(saved_at))
            yield inert_line(f"{'*' if id == current else ' '} {id}  {when}  {about}")

    def find(self, start: str) -> str:
        matching = [id for id, _ in self.ids() if id.startswith(start)]
        if len(matching) != 1:
            raise AgentError("saved.several" if matching else "saved.unknown", id=start)
        return matching[0]

    def path(self, id: str) -> Path:
        return self.folder / f"{id}.json"

    def _stamp(self, id: str) -> tuple[int, int] | None:
        try:
            found = self.path(id).stat()
        except OSError:
            return None
        return found.st_mtime_ns, found.st_ino
