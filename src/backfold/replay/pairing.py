"""Whether a provider would take a request's messages, for the scorer."""

from __future__ import annotations

from collections import Counter

from backfold.providers.base import Provider
from backfold.providers.message import Message


class Pairing:
    """Is given one message after another. The right side must speak first, and calls and results pair up."""

    def __init__(self, form: Provider) -> None:
        self._opens_with_user = form.opens_with_user
        self._waiting: Counter[str] = Counter()
        self._begun = self._answering = self._broken = False

    @property
    def is_valid(self) -> bool:
        return self._begun and not self._broken and not self._waiting

    def add(self, message: Message) -> None:
        if message.role == "system":
            return
        if not self._begun:
            self._broken = self._opens_with_user and message.role != "user" and not message.compaction
        self._broken |= self._answering and message.role == "model" and bool(self._waiting)
        self._begun, self._answering = True, message.role == "user"
        for part in message.parts:
            if part.kind in ("call", "result"):
                self._waiting[part.id] += 1 if part.kind == "call" else -1
                self._broken |= self._waiting[part.id] < 0
                if self._waiting[part.id] <= 0:
                    del self._waiting[part.id]
