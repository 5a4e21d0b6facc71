"""Gathers a stream's pieces, since a fast model sends them quicker than Markdown can be redrawn."""

from __future__ import annotations

import asyncio
import time
from typing import Protocol

_REST = 3  # times as long as the last drawing took


class Writer(Protocol):
    def write(self, piece: str) -> None: ...

    def finish(self) -> None: ...


class Paced:
    """A piece is drawn at once, or with all the others that came while it rested."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._pieces: list[str] = []
        self._resting: asyncio.TimerHandle | None = None

    def write(self, piece: str) -> None:
        self._pieces.append(piece)
        if self._resting is None:
            self._draw()

    def finish(self) -> None:
        if self._resting:
            self._resting.cancel()
        self._flush()
        self._writer.finish()

    def _draw(self) -> None:
        began = time.monotonic()
        if self._flush():
            rest = (time.monotonic() - began) * _REST
            self._resting = asyncio.get_running_loop().call_later(rest, self._draw)

    def _flush(self) -> str:
        text, self._pieces, self._resting = "".join(self._pieces), [], None
        if text:
            self._writer.write(text)
        return text
