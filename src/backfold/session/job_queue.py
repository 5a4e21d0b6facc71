"""Limits how many summary jobs of one front run at once."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class Queued(Protocol):
    is_awaited: bool  # by a request
    is_cancelled: bool


class JobQueue:
    def __init__(self, most: float = math.inf) -> None:
        self.answered_at = -math.inf  # when a summarizer last answered any job, on the monotonic clock
        self._free = most
        self._waiting: list[Queued] = []
        self._changed = threading.Condition()

    def note_answer(self) -> None:
        self.answered_at = time.monotonic()

    def wake(self) -> None:
        """Call this when a job has become awaited or cancelled."""
        with self._changed:
            self._changed.notify_all()

    @contextmanager
    def place(self, job: Queued) -> Iterator[None]:
        """Waits for a job's turn. Those that a request is waiting for go first."""
        with self._changed:
            self._waiting.append(job)
            self._changed.wait_for(lambda: job.is_cancelled or (self._free > 0 and self._next() is job))
            self._waiting.remove(job)
            self._free -= 1
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._free += 1
                self._changed.notify_all()

    def _next(self) -> Queued:
        return next((job for job in self._waiting if job.is_awaited), self._waiting[0])
